"""Held-out clicks as queries. Each round retrieves from graphs that were built without its clicks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from podium.arrays import Array
from podium_recommend.data.click_log import ClickLog, QueryHistory
from podium_recommend.data.windows import Window
from podium_recommend.sparse.csr import expand_runs

ROUND_COUNT = 6
WINDOW_ROUND_COUNT = 8
MIN_HISTORY_FRACTION = 0.25
"""The fraction of the log's duration that precedes the earliest held-out window."""
MAX_QUERIES_PER_USER = 12
"""The maximum number of one user's clicks that become queries."""
WINDOW_FRACTION = 0.06
MIN_TIE_RATIO = 0.25
"""The fraction of test queries tied with a click, divided by that fraction among the users' last clicks."""


@dataclass(frozen=True)
class HoldoutRound:
    """One set of held-out clicks.

    Attributes:
        hidden_mask: [N] the clicks that the round's graphs must not contain.
        query_indices: [Q] the indices of the hidden clicks that become queries.
        window: The start and the exclusive end of the period whose items are all true. With None, only the
            query's own click is true.
    """

    hidden_mask: Array
    query_indices: Array
    window: tuple[float, float] | None = None


def split_by_last_clicks(
    clicks: ClickLog, query_count: int, rng: np.random.Generator
) -> Iterator[HoldoutRound]:
    """Yield rounds that each hide the last clicks of a few users, so the graphs stay nearly complete.

    Args:
        clicks: The whole log.
        query_count: The approximate total number of queries.
        rng: Selects the users.
    """
    users = rng.permutation(np.flatnonzero(clicks.user_counts > 1))
    clicks_per_user = np.clip(round(query_count / max(len(users), 1)), 1, MAX_QUERIES_PER_USER)
    click_indices = np.arange(len(clicks))
    is_recent = (clicks.user_offsets[1:][clicks.users] - click_indices <= clicks_per_user) & (
        click_indices > clicks.user_offsets[clicks.users]
    )
    chosen = users[:query_count]
    for group in np.array_split(chosen, -(-ROUND_COUNT * len(chosen) // len(users))) if len(users) else ():
        if (hidden_mask := is_recent & np.isin(clicks.users, group)).any():
            yield HoldoutRound(hidden_mask, np.flatnonzero(hidden_mask))


def split_by_time(clicks: ClickLog, query_count: int, rng: np.random.Generator) -> Iterator[HoldoutRound]:
    """Yield rounds that each hide all clicks from a cutoff on, latest cutoff first.

    A query is a user's first click in the window after the cutoff.

    Args:
        clicks: The whole log.
        query_count: The approximate total number of queries.
        rng: Samples the queries.
    """
    cuts = np.unique(
        np.quantile(clicks.times, 1 - WINDOW_FRACTION * np.arange(1, ROUND_COUNT + 1), method="lower")
    )
    for start, end in reversed(list(zip(cuts, [*cuts[1:], np.inf], strict=True))):
        hidden_mask = clicks.times >= start
        if not hidden_mask.all():
            yield HoldoutRound(
                hidden_mask, _sample_first_clicks(clicks, (start, end), query_count // len(cuts) + 1, rng)
            )


def split_by_windows(
    clicks: ClickLog, query_count: int, rng: np.random.Generator, window: Window
) -> Iterator[HoldoutRound]:
    """Yield rounds for consecutive windows, latest first. A query is a user with a click in the window.

    Args:
        clicks: The whole log.
        query_count: The approximate total number of queries.
        rng: Samples the queries.
        window: The length of the windows.
    """
    first_time = clicks.time_range[0]
    log_end = window.get_start(clicks)
    earliest_start = first_time + MIN_HISTORY_FRACTION * (log_end - first_time)
    # Windows without clicks have no queries, so they do not count towards the limit.
    offsets = np.unique((clicks.time_range[1] + window.resolution / 2 - clicks.times) // window.length)
    starts = log_end - window.length * (offsets[:WINDOW_ROUND_COUNT] + 1)
    starts = starts[starts >= earliest_start]
    for start in starts:
        period = (float(start), float(start + window.length))
        query_indices = _sample_first_clicks(clicks, period, query_count // len(starts) + 1, rng)
        if len(query_indices):
            yield HoldoutRound(clicks.times >= start, query_indices, period)


def _sample_first_clicks(
    clicks: ClickLog, period: tuple[float, float], max_count: int, rng: np.random.Generator
) -> Array:
    """Return the ascending indices of up to `max_count` users' first clicks in `period`."""
    indices = np.flatnonzero((clicks.times >= period[0]) & (clicks.times < period[1]))
    first_clicks = indices[np.diff(clicks.users[indices], prepend=-1) != 0]
    return np.sort(rng.permutation(first_clicks)[:max_count])


def should_split_ties(clicks: ClickLog, users: Array, times: Array) -> bool:
    """Return whether the test's queries fall among clicks with equal times, as held-out clicks would.

    Args:
        clicks: The whole log.
        users: [Q], each query's user number, or -1.
        times: [Q], each query's time, in the unit of `clicks.times`.

    Returns:
        False where the log has ties but the test has few, as when it asks for whole baskets.
    """
    counts = [clicks.user_timeline.before(users, end).count for end in (times, np.nextafter(times, np.inf))]
    last = clicks.user_offsets[1:][clicks.user_counts > 1] - 1
    log_tie_fraction = np.mean(clicks.times[last] == clicks.times[last - 1])
    return bool(np.sum(counts[1] > counts[0]) >= MIN_TIE_RATIO * log_tie_fraction * np.sum(users >= 0))


@dataclass(frozen=True)
class HeldOutQueries:
    """Turns held-out clicks into queries like the test's.

    Attributes:
        clicks: The whole log.
        queries_have_time: Whether the test's queries have a time.
        splits_ties: Whether clicks at a held-out click's time, earlier in the file, are its history.
        window: The `HoldoutRound.window` of the queries.
    """

    clicks: ClickLog
    queries_have_time: bool
    splits_ties: bool
    window: tuple[float, float] | None = None

    def list_true_items(self, query_indices: Array) -> tuple[Array, Array]:
        """Return the distinct true items of the clicks in `query_indices`, [Q].

        Returns:
            [T] ascending indices into `query_indices`, and [T] item numbers.
        """
        clicks = self.clicks
        if self.window is None:
            return np.arange(len(query_indices)), clicks.items[query_indices]
        ends = np.full(len(query_indices), self.window[1])
        stops = clicks.user_timeline.before(clicks.users[query_indices], ends).stop
        queries, offsets = expand_runs(stops - query_indices)
        pairs = np.unique(queries * clicks.item_count + clicks.items[query_indices[queries] + offsets])
        return np.divmod(pairs, clicks.item_count)

    def build_history(self, query_indices: Array) -> QueryHistory:
        """Return the history of each click in `query_indices`, which excludes that click."""
        users = self.clicks.users[query_indices]
        if self.window:
            return self.clicks.get_history(users, np.full(len(users), self.window[0]))
        times = self.clicks.times[query_indices]
        if self.queries_have_time and not self.splits_ties:
            return self.clicks.get_history(users, times)
        times = times if self.queries_have_time else np.full(len(query_indices), np.nan)
        return self.clicks.slice_history(
            query_indices, query_indices - self.clicks.user_offsets[users], times
        )
