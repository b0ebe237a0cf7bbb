"""Clicks that are kept beside a `ClickLog`, so that adding them does not sort the stored clicks again."""

import math
from collections.abc import Callable
from typing import Self, override

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, concatenate_ranges, concatenate_rows, take_rows
from podium_recommend.data.click_log import ClickLog, QueryHistory
from podium_table.history.storage import key_hashing
from podium_table.history.storage.buffers import KeyedBuffer, Snapshot


def count_clicks_to_fit(fitted_count: int, recent_count: int, refit_fraction: float) -> int:
    """Return how many of `recent_count` clicks a fit adds to `fitted_count`, or 0 if no fit is due.

    A fit ends where the log has grown by exactly `refit_fraction`, one or more times. The fitted clicks
    therefore depend only on the order of the clicks, and not on their batches or on when a step is saved.

    >>> [count_clicks_to_fit(100, recent_count, 0.5) for recent_count in (49, 50, 124, 130)]
    [0, 50, 50, 125]
    """
    if not refit_fraction:
        return recent_count
    count = 0
    while (next_count := count + math.ceil(refit_fraction * (fitted_count + count))) <= recent_count:
        count = next_count
    return count


class RecentClicks(Snapshot[Rows]):
    """The clicks that were added to a log. A batch has the columns "users", "items" (ids) and "times".

    Args:
        stored: The indexed clicks.
        find_users: Returns the number in `stored` of each of [N] user ids, or -1.
        find_items: The same for item ids.

    Attributes:
        end_time: The time of the last stored or recent click.
        row_count: The number of recent clicks.
    """

    def __init__(
        self, stored: ClickLog, find_users: Callable[[Array], Array], find_items: Callable[[Array], Array]
    ) -> None:
        super().__init__()
        self.end_time = stored.time_range[1]
        self.row_count = 0
        self._stored = stored
        self._find_users = find_users
        self._find_items = find_items
        self._buffer = KeyedBuffer()
        self._ids: dict[str, set[str]] = {"users": set(), "items": set()}

    def add_clicks(self, users: Array, items: Array, times: Array) -> Self:
        """Return a snapshot with those of M clicks that are neither stored nor recent.

        Args:
            users: [M] user ids.
            items: [M] item ids.
            times: [M] click times.
        """
        codes, distinct_users = pd.factorize(users)
        stored = self._select_stored_clicks(distinct_users)
        is_known = _find_equal_rows((codes, self._find_items(items), times), stored)
        is_known |= _find_equal_rows((codes, items, times), self._select_recent_clicks(distinct_users))
        return self.add_new_clicks(take_rows({"users": users, "items": items, "times": times}, ~is_known))

    def add_new_clicks(self, batch: Rows) -> Self:
        """Return a snapshot with all the clicks of `batch`, without a search for duplicates."""
        with self._lock_buffers() as snapshot:
            return snapshot._add_batch(batch)

    def match_ids(self, column: str, ids: Array) -> Array:
        """Return whether a recent click has each of [N] `ids` in `column`, which is "users" or "items"."""
        return np.fromiter(map(self._ids[column].__contains__, ids), bool, len(ids))

    def get_history(self, users: Array, times: Array, *, inclusive: bool = False) -> QueryHistory:
        """Return `ClickLog.get_history` of [Q] `users` ids. Items that `find_items` lacks are left out."""
        codes, distinct_users = key_hashing.factorize(users)
        recent_users, recent_items, recent_times = self._select_recent_clicks(distinct_users)
        recent_items = self._find_items(recent_items)
        if not (is_known := recent_items >= 0).any():
            return self._stored.get_history(self._find_users(users), times, inclusive=inclusive)
        parts = zip(
            self._select_stored_clicks(distinct_users),
            (recent_users, recent_items, recent_times),
            strict=True,
        )
        click_users, click_items, click_times = (np.append(old, new[is_known]) for old, new in parts)
        shape = len(distinct_users), 0
        clicks = ClickLog.from_arrays(click_users, click_items, click_times, shape, self._stored.median_gap)
        # A user without clicks is answered as of the log's end, which must not depend on the other queries.
        vars(clicks)["time_range"] = self._stored.time_range
        return clicks.get_history(codes, times, inclusive=inclusive)

    @override
    def merge_batches(self) -> Rows:
        return concatenate_rows(self._list_batches())

    @override
    def _create_empty(self) -> Self:
        return type(self)(self._stored, self._find_users, self._find_items)

    @override
    def _index_batch(self, batch: Rows, batch_number: int) -> None:
        self.end_time = batch["times"].max(initial=self.end_time)
        self.row_count += len(batch["times"])
        for column, ids in self._ids.items():
            ids.update(batch[column])
        hashes = _hash_ids(batch["users"])
        self._buffer.add_rows(hashes, batch["times"], {"items": batch["items"]}, batch_number)

    def _select_stored_clicks(self, users: Array) -> tuple[Array, Array, Array]:
        """Return the stored clicks of [K] distinct `users`: indices into those, item numbers and times."""
        stored = self._stored
        numbers = self._find_users(users)
        counts = np.where(numbers >= 0, stored.user_counts[numbers], 0)
        rows = concatenate_ranges(stored.user_offsets[numbers], counts)
        return np.arange(len(users)).repeat(counts), stored.items[rows], stored.times[rows]

    def _select_recent_clicks(self, users: Array) -> tuple[Array, Array, Array]:
        """Return the recent clicks of [K] distinct `users`: indices into those, item ids and times."""
        if self.batch_count and (found := self._buffer.find_rows(_hash_ids(users), self.batch_count)):
            return found[0], found[1]["items"], found[1]["times"]
        return np.zeros(0, int), np.zeros(0, object), np.zeros(0)


def _hash_ids(ids: Array) -> Array:
    """Return [N] key hashes. The prefix keeps an id such as "null" from counting as missing."""
    codes, distinct = key_hashing.factorize(ids)
    return key_hashing.hash_labels("id:" + distinct)[codes]


def _find_equal_rows(clicks: tuple[Array, Array, Array], known: tuple[Array, Array, Array]) -> Array:
    """Return whether each of `clicks` is among the `known` ones. Both are users, items and times."""
    # Tuples are slow, so only rows with equal times become tuples.
    is_equal = pd.Index(clicks[2]).isin(known[2])
    may_match = pd.Index(known[2]).isin(clicks[2][is_equal])
    known_rows = set(zip(*(values[may_match].tolist() for values in known), strict=True))
    rows = zip(*(values[is_equal].tolist() for values in clicks), strict=True)
    is_equal[is_equal.copy()] = [row in known_rows for row in rows]
    return is_equal
