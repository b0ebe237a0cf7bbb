"""The statistics of stored observations that new ones are checked against."""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.state import stored_as
from podium_forecast.data.panel import find_step_ranges

OUTER_STEP_COUNT = 1000


@dataclass(frozen=True)
class ObservationSummary:
    """A summary whose size does not depend on the number of steps, so that a refresh reads no observation.

    Attributes:
        row_count: The number of observations.
        first_steps: [series + 1] The step of each series' first observation.
        lengths: [series + 1] The number of steps from that one to its last, or 0 without observations.
        outer_steps: The first and the last `OUTER_STEP_COUNT` distinct steps, ascending.
        last_time: The latest value of the time column.
    """

    row_count: Annotated[int, stored_as("row_count")]
    first_steps: Annotated[Array, stored_as("first_steps")]
    lengths: Annotated[Array, stored_as("lengths")]
    outer_steps: Annotated[Array, stored_as("outer_steps")]
    last_time: Annotated[float, stored_as("last_time")]

    @classmethod
    def create_empty(cls) -> Self:
        """Return the summary of no observations."""
        no_steps = np.zeros(0, np.int64)
        return cls(0, no_steps, no_steps, no_steps, -np.inf)

    def add_observations(self, series: Array, steps: Array, times: Array, levels: list[Array]) -> Self:
        """Return the summary with N more observations.

        Args:
            series: [N] Series indices.
            steps: [N] Steps.
            times: [N] Values of the time column.
            levels: For each level of `totals`, the [series] index of each series' total, or -1. A total spans
                the steps of its series.
        """
        ranges = [(self.first_steps, self.lengths), find_step_ranges(series.max() + 1, series, steps)]
        end_series = np.concatenate([np.tile(np.flatnonzero(lengths), 2) for _, lengths in ranges])
        end_steps = np.concatenate(
            [np.stack([first, first + lengths - 1])[:, lengths > 0].ravel() for first, lengths in ranges]
        )
        groups = np.concatenate([end_series, *(parents[end_series] for parents in levels)])
        end_steps = np.tile(end_steps, 1 + len(levels))[groups >= 0]
        first_steps, lengths = find_step_ranges(groups.max() + 1, groups[groups >= 0], end_steps)
        distinct = np.union1d(self.outer_steps, pd.unique(steps))
        outer_steps = np.delete(distinct, slice(OUTER_STEP_COUNT, -OUTER_STEP_COUNT))
        last_time = max(self.last_time, float(times.max()))
        return type(self)(self.row_count + len(steps), first_steps, lengths, outer_steps, last_time)
