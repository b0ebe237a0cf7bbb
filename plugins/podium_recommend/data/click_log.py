"""The click log, and the part of it that a query can see."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np
import pandas as pd

from podium.arrays import Array, touch_pages
from podium.state import StateDirectory, stored_as
from podium_recommend.sparse.csr import CsrMatrix, compute_offsets, expand_runs
from podium_table.history.storage.database import MIN_MAPPED_ROWS
from podium_table.history.timeline import Timeline, argsort_events

MAX_VIEW_LENGTH = 50
SESSION_HALF_LIFE = 2
VISIT_HALF_LIFE = 12
"""The half-lives of a click's weight, in median gaps between clicks: within a session, and across visits."""
PURCHASE_HALF_LIFE = 20
"""The half-life of a click's weight in the view "decayed", in median gaps between trips."""

_RANKS = np.arange(MAX_VIEW_LENGTH + 1)
_WEIGHTS_BY_RANK = {
    "last": _RANKS == 0,
    "recent": 0.6**_RANKS * (_RANKS < 12),
    "mixed": (_RANKS < 40) / (1 + _RANKS),
    "all": (_RANKS < MAX_VIEW_LENGTH) / np.sqrt(1 + _RANKS),
    "session": _RANKS < 30,
}
VIEWS = (*_WEIGHTS_BY_RANK, "anyone", "decayed", "last_basket")


def encode_ids(values: Array, known: Array) -> tuple[Array, Array]:
    """Return the numbers of the ids in `values`, and `known` followed by the ids that it lacks."""
    numbers, names = pd.factorize(np.concatenate([known, values]))
    return numbers[len(known) :], names


@dataclass(frozen=True)
class ClickLog:
    """N clicks, sorted by user and then time. Users and items are numbered from 0.

    Attributes:
        users: [N] int32 user numbers.
        items: [N] int32 item numbers.
        times: [N] click times.
        user_offsets: [U + 1] user u has the clicks `user_offsets[u]:user_offsets[u + 1]`.
        by_item: [N] click indices, sorted by item and then time.
        item_offsets: [I + 1] each item's range in `by_item`.
        median_gap: The median time between a user's clicks, or 0 if times only order the clicks.
    """

    users: Annotated[Array, stored_as("users")]
    items: Annotated[Array, stored_as("items")]
    times: Annotated[Array, stored_as("times")]
    user_offsets: Annotated[Array, stored_as("offsets")]
    by_item: Annotated[Array, stored_as("by_item")]
    item_offsets: Annotated[Array, stored_as("item_offsets")]
    median_gap: float

    @classmethod
    def from_arrays(
        cls, users: Array, items: Array, times: Array, shape: tuple[int, int], median_gap: float
    ) -> ClickLog:
        """Sort and index clicks. Clicks with equal times keep their order.

        Args:
            users: [N] user numbers.
            items: [N] item numbers.
            times: [N] click times.
            shape: The user count and the item count.
            median_gap: The median time between a user's clicks, or 0.
        """
        order = argsort_events(users, times)
        users = users[order].astype(np.int32)
        items = items[order].astype(np.int32)
        times = times[order]
        return cls._from_sorted(
            users, items, times.astype(float), argsort_events(items, times), shape, median_gap
        )

    @classmethod
    def _from_sorted(
        cls,
        users: Array,
        items: Array,
        times: Array,
        by_item: Array,
        shape: tuple[int, int],
        median_gap: float,
    ) -> ClickLog:
        lengths = np.bincount(users, minlength=shape[0])
        counts = np.bincount(items, minlength=shape[1])
        return cls(
            users, items, times, compute_offsets(lengths), by_item, compute_offsets(counts), median_gap
        )

    @classmethod
    def load(cls, state: StateDirectory, median_gap: float) -> ClickLog:
        """Return the log with `median_gap` whose fields are in `state`. A large log is memory-mapped."""
        log = state.read_fields(cls, memory_map=True, median_gap=median_gap)
        return log if log.is_large else state.read_fields(cls, median_gap=median_gap)

    def preload_arrays(self) -> None:
        """Read the arrays that requests use from disk, if they are memory-mapped."""
        for array in (self.items, self.times, self.user_offsets, self.item_offsets):
            touch_pages(array)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def is_large(self) -> bool:
        """Whether the log and its graphs are memory-mapped on load, so that a refresh does not read them."""
        return len(self) >= MIN_MAPPED_ROWS

    @property
    def shape(self) -> tuple[int, int]:
        """The user count and the item count."""
        return len(self.user_offsets) - 1, self.item_count

    @property
    def item_count(self) -> int:
        """The number of items, including those without clicks."""
        return len(self.item_offsets) - 1

    @cached_property
    def user_counts(self) -> Array:
        """[U] the number of clicks by each user."""
        return np.diff(self.user_offsets)

    @cached_property
    def item_counts(self) -> Array:
        """[I] the number of clicks on each item: its degree."""
        return np.diff(self.item_offsets)

    @cached_property
    def time_range(self) -> tuple[float, float]:
        """The times of the first and the last click."""
        return float(self.times.min()), float(self.times.max())

    @cached_property
    def user_timeline(self) -> Timeline:
        """The click times, keyed by user."""
        return Timeline(self.user_offsets, self.times)

    @cached_property
    def item_timeline(self) -> Timeline:
        """The click times, keyed by item."""
        return Timeline(self.item_offsets, self.times[self.by_item])

    @cached_property
    def trips(self) -> Array:
        """[N] ascending trip numbers from 0. A trip is all of a user's clicks that have one time."""
        starts_trip = (np.diff(self.users, prepend=-1) != 0) | (np.diff(self.times, prepend=np.nan) != 0)
        return np.cumsum(starts_trip) - 1

    def compute_median_gap(self) -> float:
        """Return the median of the positive times between a user's consecutive clicks, or 0."""
        gaps = np.diff(self.times)[np.diff(self.users) == 0]
        return float(np.median(gaps[gaps > 0])) if (gaps > 0).any() else 0.0

    def add_clicks(self, users: Array, items: Array, times: Array, shape: tuple[int, int]) -> ClickLog:
        """Return the log with more clicks.

        Args:
            users: [M] user numbers.
            items: [M] item numbers.
            times: [M] click times.
            shape: The new user count and item count.
        """
        stored = [self.users, self.items, self.times]
        added = [users, items, times]
        users, items, times = (np.concatenate(parts) for parts in zip(stored, added, strict=True))
        return self.from_arrays(users, items, times, shape, self.median_gap)

    def select_clicks(self, mask: Array) -> ClickLog:
        """Return the log of the clicks where the [N] boolean `mask` is set."""
        by_item = (np.cumsum(mask) - 1)[self.by_item[mask[self.by_item]]]
        return self._from_sorted(
            self.users[mask], self.items[mask], self.times[mask], by_item, self.shape, self.median_gap
        )

    def get_history(self, users: Array, times: Array, *, inclusive: bool = False) -> QueryHistory:
        """Return each query's earlier clicks.

        Args:
            users: [Q] user numbers. -1 has no clicks.
            times: [Q] query times. NaN selects all of the user's clicks.
            inclusive: Whether clicks at exactly the query's time count.
        """
        cutoffs = np.nextafter(times, np.inf) if inclusive else times
        spans = self.user_timeline.before(users, np.where(np.isnan(times), np.inf, cutoffs))
        return self.slice_history(spans.stop, spans.count, times)

    def slice_history(self, stops: Array, lengths: Array, times: Array) -> QueryHistory:
        """Return the clicks in one index range per query.

        Args:
            stops: [Q] the exclusive end of each range.
            lengths: [Q] the length of each range.
            times: [Q] query times. NaN means just after the range's last click.
        """
        latest = np.where(lengths > 0, self.times[np.maximum(stops - 1, 0)], self.time_range[1])
        query_times = np.where(np.isnan(times), np.nextafter(latest, np.inf), times)
        query_indices, ranks = expand_runs(lengths)
        indices = stops[query_indices] - 1 - ranks
        return QueryHistory(
            lengths,
            self.items[indices],
            query_times[query_indices] - self.times[indices],
            query_times,
            self.median_gap,
        )


@dataclass(frozen=True)
class QueryHistory:
    """The earlier clicks of Q queries, concatenated, each query's newest first.

    Attributes:
        lengths: [Q] the number of clicks of each query.
        items: [M] the clicked items.
        ages: [M] the time from each click to its query.
        query_times: [Q] the time of each query.
        median_gap: As in `ClickLog`.
    """

    lengths: Array
    items: Array
    ages: Array
    query_times: Array
    median_gap: float

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def seen(self) -> CsrMatrix:
        """[Q, I] an entry of 1 for each click."""
        return CsrMatrix.from_row_sizes(self.lengths, self.items, np.ones(len(self.items)))

    @cached_property
    def _click_ranks(self) -> tuple[Array, Array]:
        return expand_runs(self.lengths)

    def append_clicks(self, fresh: list[list[int]], lag: float, is_basket: bool = False) -> QueryHistory:
        """Return the history with newer clicks, spaced `median_gap` apart.

        Args:
            fresh: The new item numbers of each query, oldest first.
            lag: The age of each query's newest click.
            is_basket: Whether a query's new clicks have one time instead.
        """
        sizes = np.array([len(items) for items in fresh], int)
        indices = np.repeat(self.seen.offsets[:-1], sizes)
        items = np.insert(
            self.items, indices, np.array([item for items in fresh for item in items[::-1]], int)
        )
        ages = np.insert(
            self.add_lags((sizes > 0 if is_basket else sizes) * self.median_gap).ages,
            indices,
            lag + expand_runs(sizes)[1] * (0 if is_basket else self.median_gap),
        )
        return QueryHistory(self.lengths + sizes, items, ages, self.query_times, self.median_gap)

    def add_lags(self, lags: Array) -> QueryHistory:
        """Return the history with each query's click ages increased by its entry in `lags`, [Q]."""
        return replace(self, ages=self.ages + np.repeat(lags, self.lengths))

    def take_latest(self, values: Array, count: int, fill_value: float) -> Array:
        """Return the values of each query's latest clicks, newest first.

        Args:
            values: [M] values aligned with `items`.
            count: The number of clicks per query.
            fill_value: The padding for shorter histories.

        Returns:
            [Q, count].
        """
        ranks = np.arange(count)
        indices = np.where(ranks < self.lengths[:, None], self.seen.offsets[:-1, None] + ranks, len(values))
        return np.append(values, np.array([fill_value], values.dtype))[indices]

    def compute_weights(self, view: str) -> Array:
        """Return the [M] weight of each click in `view`, by its rank and its age."""
        if view == "decayed":
            return 0.5 ** (self.ages / (PURCHASE_HALF_LIFE * (self.median_gap or 1)))
        if view == "last_basket":
            return 1.0 * (self.ages == self.ages[self.seen.offsets[self._click_ranks[0]]])
        weights = _WEIGHTS_BY_RANK[view][np.minimum(self._click_ranks[1], MAX_VIEW_LENGTH)].astype(float)
        if self.median_gap and view == "session":
            return weights / (1 + self.ages / (SESSION_HALF_LIFE * self.median_gap))
        if self.median_gap and view in ("recent", "mixed"):
            return weights * (0.2 + 0.8 / (1 + self.ages / (VISIT_HALF_LIFE * self.median_gap)))
        return weights

    def build_view(self, name: str) -> CsrMatrix:
        """Return [Q, I] item weights for the view `name`. In "anyone", each query has only item 0."""
        if name == "anyone":
            return CsrMatrix.from_row_sizes(np.ones(len(self), int), np.zeros(len(self)), np.ones(len(self)))
        weights = self.compute_weights(name)
        kept = weights > 0
        sizes = np.bincount(self._click_ranks[0][kept], minlength=len(self))
        return CsrMatrix.from_row_sizes(sizes, self.items[kept], weights[kept])
