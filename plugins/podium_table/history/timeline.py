"""Point-in-time aggregates: sort events once, then answer each row from those strictly before its time.

>>> timeline, order = Timeline.of(np.array([0, 0, 0]), np.array([3.0, 1.0, 2.0]))
>>> spans = timeline.before(np.array([0, 0, -1]), np.array([2.0, 9.0, 9.0]))
>>> spans.aggregate(np.array([100.0, 1.0, 10.0])[order], "sum")
array([[  1.],
       [111.],
       [  0.]])
"""

import math
import sys
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium_table.history import kernels
from podium_table.history.kernels import SUMMARY_STATISTICS, as_read_only

ORDER_STATISTICS = {
    "distinct": (kernels.DISTINCT, 0.0),
    "mode": (kernels.MODE, 0.0),
    "median": (kernels.QUANTILE, 0.5),
    **{f"q{percent}": (kernels.QUANTILE, percent / 100) for percent in range(1, 100)},
}


@dataclass(frozen=True)
class Timeline:
    """Events sorted by key and then time. Both arrays may be memory maps.

    Attributes:
        offsets: [K + 1] key k has the events `offsets[k]:offsets[k + 1]`.
        times: [E] event times.
    """

    offsets: Array
    times: Array

    @classmethod
    def of(cls, keys: Array, times: Array) -> tuple[Timeline, Array]:
        """Sort events stably by key and time.

        Args:
            keys: [E] integers from 0. Events with the key -1 are dropped.
            times: [E] event times. Events with NaN are dropped.

        Returns:
            The timeline, and the indices that put any column of the events into its order.
        """
        valid = np.flatnonzero((keys >= 0) & ~np.isnan(times))
        offsets = np.concatenate([[0], np.cumsum(np.bincount(keys[valid]))])
        order = valid[argsort_events(keys[valid], times[valid])]
        return cls(offsets, times[order].astype(np.float64, copy=False)), order

    def before(self, keys: Array, times: Array, within: float = math.inf, last: int = sys.maxsize) -> Spans:
        """Return each row's events in [time - within, time).

        Args:
            keys: [N] row keys. An unknown key has no events.
            times: [N] row times. NaN has no events.
            within: The window length, in the unit of the times.
            last: The maximum number of events per row. The latest are kept.
        """
        return Spans(self, self.find_bounds(keys, times, np.array([within]), np.array([last])), times)

    def find_bounds(self, keys: Array, times: Array, lengths: Array, counts: Array) -> Array:
        """Find the events of several windows at once.

        Args:
            keys: [N] row keys.
            times: [N] the exclusive upper limits on event times, from which windows are measured back.
            lengths: [W] maximum window lengths.
            counts: [W] maximum event counts.

        Returns:
            [2 + W, N] event indices: the key's first, the exclusive end, and each window's start.
        """
        bounds = np.empty((2 + len(lengths), len(keys)), np.int64)
        rows = as_read_only(keys, np.int64), as_read_only(times, np.float64)
        kernels.find_bounds(
            *self._arrays, *rows, as_read_only(lengths, np.float64), as_read_only(counts, np.int64), bounds
        )
        return bounds

    @cached_property
    def _arrays(self) -> tuple[Array, Array]:
        return as_read_only(self.offsets, np.int64), as_read_only(self.times, np.float64)


@dataclass(frozen=True)
class Spans:
    """A range of a timeline's events for each row: `start[i]:stop[i]`, oldest first.

    Attributes:
        timeline: The events.
        bounds: [3, N] from `Timeline.find_bounds`.
        cutoffs: [N] row times.
    """

    timeline: Timeline
    bounds: Array
    cutoffs: Array

    @property
    def start(self) -> Array:
        """[N] the index of each row's first event."""
        return self.bounds[2]

    @property
    def stop(self) -> Array:
        """[N] the index after each row's last event."""
        return self.bounds[1]

    @property
    def count(self) -> Array:
        """[N] the number of events of each row."""
        return self.stop - self.start

    def positions(self, length: int) -> Array:
        """Return the indices of each row's latest events, newest first: [N, length], padded with -1."""
        positions = self.stop[:, None] - 1 - np.arange(length)
        return np.where(positions >= self.start[:, None], positions, -1)

    def aggregate(self, values: Array, *names: str) -> Array:
        """Compute statistics of a column over each row's events.

        As in SQL, statistics skip missing values, "deviation" is the sample standard deviation, and "trend"
        is the regression slope against time. "first" and "last" are the oldest and newest event's value, even
        if missing. An empty count or sum is 0. "events", "since_first" and "since_last" read only the times.

        Args:
            values: [E] the column, in the timeline's order.
            *names: Any of `SUMMARY_STATISTICS`, "distinct", "mode", "median", and quantiles such as "q90".

        Returns:
            [N, len(names)].
        """
        if unknown := set(names) - {*SUMMARY_STATISTICS, *ORDER_STATISTICS}:
            raise ValueError(
                f"Unknown aggregate names {sorted(unknown)}. Expected one of {SUMMARY_STATISTICS}, "
                "'distinct', "
                "'mode', 'median', or 'q1' to 'q99'."
            )
        if len(values) != len(self.timeline.times):
            raise ValueError(
                f"values must have one entry per event ({len(self.timeline.times)}), got {len(values)}. "
                "Index it with the order that Timeline.of returns."
            )
        rows = np.lexsort((self.start, self.stop))
        bounds = self.bounds.take(rows, axis=1)
        out = np.empty((len(names), len(rows)))
        job = [0, 0, *(names.index(name) if name in names else -1 for name in SUMMARY_STATISTICS)]
        if max(job[2:]) >= 0:
            events = as_read_only(values[None], np.float64), as_read_only(self.timeline.times, np.float64)
            cutoffs = as_read_only(self.cutoffs[rows], np.float64)
            kernels.compute_summaries(
                *events, bounds, cutoffs, rows, as_read_only(np.array([job]), np.int64), out
            )
        if order_statistic_indices := [
            output_index for output_index, name in enumerate(names) if name in ORDER_STATISTICS
        ]:
            low = self.start.min(initial=len(values))
            high = self.stop.max(initial=0)
            ranks = rank_values(values[low:high])
            for output_index in order_statistic_indices:
                kernels.compute_order_statistics(
                    *ranks,
                    bounds[2] - low,
                    bounds[1] - low,
                    rows,
                    *ORDER_STATISTICS[names[output_index]],
                    out[output_index],
                )
        return out[[names.index(name) for name in names]].T


def argsort_events(keys: Array, times: Array) -> Array:
    """Return the indices that sort events stably by key and then time.

    Args:
        keys: [E] integers from -1.
        times: [E] event times.
    """
    if len(keys) < 1000:
        return np.lexsort((times, keys))
    counts = np.bincount(keys + 1)
    order = np.empty(len(keys), np.int64)
    by_time = np.argsort(times, kind="stable")
    kernels.counting_sort(as_read_only(keys + 1, np.int64), by_time, np.cumsum(counts) - counts, order)
    return order


def rank_values(values: Array) -> tuple[Array, Array]:
    """Return the dense rank of each of `values` (-1 if not finite), and the sorted distinct values."""
    codes, levels = pd.factorize(np.where(np.isfinite(values), values, np.nan), sort=True)
    return as_read_only(codes, np.int32), as_read_only(levels, np.float64)
