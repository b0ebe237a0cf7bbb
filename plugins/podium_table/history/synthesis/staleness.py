"""Simulates, in validation, the gap between the end of a side table and the test rows."""

from dataclasses import dataclass

import numpy as np

from podium.arrays import Array

PHASE_COUNT = 8
"""The number of staggered snapshot schedules. Consecutive row times use different ones."""


@dataclass(frozen=True)
class Staleness:
    """How far the test rows lie after the last event of a table, in the unit of the times.

    Attributes:
        min_lag: The lag of the first test row.
        max_lag: The lag of the last test row.
        start_time: The time of the table's first event.
        usual_lag: The median time from the latest event to a training row.
    """

    min_lag: float
    max_lag: float
    start_time: float
    usual_lag: float

    @classmethod
    def from_times(
        cls, event_times: Array, row_times: Array, test_span: tuple[float, float]
    ) -> Staleness | None:
        """Return the staleness, or None unless test lags far exceed training lags.

        Args:
            event_times: [E] the table's times.
            row_times: [N] the times of training rows.
            test_span: The first and last test time.
        """
        event_times = np.sort(event_times[np.isfinite(event_times)])
        earlier_counts = event_times.searchsorted(row_times)
        lags = (
            (row_times - event_times[earlier_counts - 1])[(earlier_counts > 0) & np.isfinite(row_times)]
            if len(event_times)
            else row_times[:0]
        )
        if not len(lags) or np.mean(test_span) - event_times[-1] <= 3 * np.quantile(lags, 0.9):
            return None
        return cls(
            test_span[0] - event_times[-1],
            test_span[1] - event_times[-1],
            event_times[0],
            float(np.median(lags)),
        )

    def compute_snapshot_times(self, row_times: Array) -> Array:
        """Return the [N] times as of which rows with the [N] `row_times` see the table.

        Snapshots recur with the length of the test span as their period, so their lags match the test's.
        """
        phases = np.unique(row_times, return_inverse=True)[1] * 3 % PHASE_COUNT
        period = self.max_lag - self.min_lag
        snapshot = row_times - self.min_lag
        if period:
            snapshot = snapshot - (snapshot - self.start_time + period * phases / PHASE_COUNT) % period
        # At least half of the history stays visible, or a short table would give no signal.
        return np.minimum(row_times, np.maximum(snapshot, (row_times + self.start_time) / 2))
