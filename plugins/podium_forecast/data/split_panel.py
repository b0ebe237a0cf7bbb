"""A panel whose latest steps are held in a second panel, so that adding steps does not copy the others."""

from collections.abc import Callable
from functools import cached_property
from typing import override

import numpy as np

from podium.arrays import Array
from podium_forecast.data.nan_statistics import fill_nan
from podium_forecast.data.panel import Panel


class SplitPanel(Panel):
    """The cells of one panel before a step, and those of another from that step on.

    Reading values takes no time in proportion to `head`. Any other use copies both into one `values`.

    Args:
        head: The earlier steps. It may lack the last series, and its cells from `split_step` on are ignored.
        tail: The steps from `split_step` on.
        split_step: The first step of `tail`.
        get_moments: Returns `head.compute_moments(split_step)`, which the caller may cache.
    """

    def __init__(
        self, head: Panel, tail: Panel, split_step: int, get_moments: Callable[[], Array] | None = None
    ) -> None:
        self._head = head
        self._tail = tail
        self._split_step = split_step
        self._get_moments = get_moments

    @cached_property
    def first_steps(self) -> Array:
        """[series + 1] The step of each series' first cell."""
        return np.where(
            self._head_lengths > 0, self._head.first_steps[self._head_series], self._tail.first_steps
        )

    @cached_property
    def lengths(self) -> Array:
        """[series + 1] Each series' number of cells."""
        tail = self._tail
        return np.where(
            tail.lengths > 0, tail.first_steps + tail.lengths - self.first_steps, self._head_lengths
        )

    @cached_property
    def values(self) -> Array:
        """[channels, cells + 1] The observations, with NaN for gaps."""
        return np.hstack([self.read_values(self.series, self.steps), self._tail.values[:, -1:]])

    @override
    def read_values(self, series: Array, steps: Array) -> Array:
        earlier = self._head.read_values(self._find_head_series(series), steps)
        return np.where(steps < self._split_step, earlier, self._tail.read_values(series, steps))

    @override
    def read_last_before(self, series: Array, steps: Array) -> Array:
        earlier = self._head.read_last_before(
            self._find_head_series(series), np.minimum(steps, self._split_step)
        )
        return fill_nan(self._tail.read_last_before(series, steps), earlier)

    @cached_property
    @override
    def standardized(self) -> Panel:
        return SplitPanel(self._head.standardized, self._standardized_tail, self._split_step)

    @cached_property
    @override
    def cross_series_mean(self) -> Panel:
        means = self._standardized_tail.average_by_step()
        return SplitPanel(self._head.cross_series_mean, means, self._split_step)

    @cached_property
    def _standardized_tail(self) -> Panel:
        moments = self._get_moments() if self._get_moments else self._head.compute_moments(self._split_step)
        return self._tail.standardize_values(moments[:, self._head_series])

    @cached_property
    def _head_series(self) -> Array:
        return self._find_head_series(np.arange(len(self._tail.lengths)))

    @cached_property
    def _head_lengths(self) -> Array:
        """[series + 1] Each series' number of cells before the split."""
        head = self._head
        return (self._split_step - head.first_steps).clip(0, head.lengths)[self._head_series]

    def _find_head_series(self, series: Array) -> Array:
        return np.where(series < len(self._head.lengths) - 1, series, -1)
