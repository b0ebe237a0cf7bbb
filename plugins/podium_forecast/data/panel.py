"""Series of different lengths, indexed by series and step."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.errors import InputError
from podium_forecast.data.nan_statistics import fill_nan

MAX_EMPTY_CELLS = 50_000_000
MAX_Z_SCORE = 5
MIN_GROUP_COVERAGE = 0.6


def check_cell_count(observation_count: int, lengths: Array) -> None:
    """Raise `InputError` if series of `lengths` steps are too sparse for `observation_count` observations."""
    max_cell_count = observation_count + max(MAX_EMPTY_CELLS, 10 * observation_count)
    if lengths.sum() > max_cell_count:
        raise InputError(
            f"`time`: {observation_count:,} observations span {lengths.sum():,} steps, expected at most "
            f"{max_cell_count:,}. Look for a mistyped time, or set a longer `frequency`."
        )


def find_step_ranges(series_count: int, series: Array, steps: Array) -> tuple[Array, Array]:
    """Return `Panel.first_steps` and `Panel.lengths` for observations of [N] `series` at [N] `steps`."""
    first_steps = np.full(series_count + 1, steps.max(initial=0))
    last_steps = np.full(series_count + 1, steps.min(initial=0) - 1)
    np.minimum.at(first_steps, series, steps)
    np.maximum.at(last_steps, series, steps)
    lengths = np.maximum(last_steps - first_steps + 1, 0)
    first_steps[lengths == 0] = 0
    return first_steps, lengths


@dataclass(frozen=True)
class Panel:
    """The concatenation of each series' steps, from its first to its last. A cell is one series at one step.

    Series -1 and cell -1 are empty, so an unknown series or step reads as NaN.

    Attributes:
        first_steps: [series + 1] The step of each series' first cell.
        lengths: [series + 1] Each series' number of cells.
        values: [channels, cells + 1] The observations, with NaN for gaps.
    """

    first_steps: Array
    lengths: Array
    values: Array

    @classmethod
    def from_observations(cls, series_count: int, series: Array, steps: Array, values: Array) -> Self:
        """Build a panel. Of two observations of one cell, the later is kept.

        Args:
            series_count: The number of series, including those without observations.
            series: [N] Series indices.
            steps: [N] Steps.
            values: [channels, N] The observed values.

        Raises:
            InputError: If the observations are too sparse to store densely.
        """
        first_steps, lengths = find_step_ranges(series_count, series, steps)
        check_cell_count(len(steps), lengths)
        panel = cls(first_steps, lengths, np.full((len(values), lengths.sum() + 1), np.nan))
        panel.values[:, panel.find_cells(series, steps)] = values
        return panel

    @cached_property
    def offsets(self) -> Array:
        """[series + 1] The index of each series' first cell."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def series(self) -> Array:
        """[cells] Each cell's series index."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def steps(self) -> Array:
        """[cells] Each cell's step."""
        return np.arange(len(self.series)) + (self.first_steps - self.offsets)[self.series]

    def find_cells(self, series: Array, steps: Array) -> Array:
        """Return the cell index, or -1, for `series` and `steps`, which broadcast together."""
        positions = steps - self.first_steps[series]
        is_in_range = (positions >= 0) & (positions < self.lengths[series])
        return np.where(is_in_range, positions + self.offsets[series], -1)

    def read_values(self, series: Array, steps: Array) -> Array:
        """Return [channels, *shape] values, for `series` and `steps` that broadcast to `shape`."""
        return self.values.take(self.find_cells(series, steps), axis=1)

    def read_last_before(self, series: Array, steps: Array) -> Array:
        """Return [channels, N] values: the last observation of each of [N] `series` before its `steps`."""
        last_steps = np.minimum(steps, self.first_steps[series] + self.lengths[series]) - 1
        return self._forward_filled.read_values(series, last_steps)

    def carry_forward(self, step_count: int) -> Panel:
        """Return a panel in which each value also fills up to `step_count` following gaps or later steps."""
        lengths = self.lengths + step_count * (self.lengths > 0)
        panel = Panel(self.first_steps, lengths, self.values[:, -1:])
        values = self.read_values(panel.series, panel.steps).T
        return panel._replace_values(panel._group_by_series(values).ffill(limit=step_count).to_numpy())

    def select_channels(self, channels: slice) -> Panel:
        """Return a view that has only `channels`."""
        return Panel(self.first_steps, self.lengths, self.values[channels])

    def sum_by_group(self, groups: Array) -> tuple[Panel, Array]:
        """Sum the series of each group.

        Args:
            groups: [series] Each series' group, from 0, or -1 for none.

        Returns:
            A panel with a series for each group, which is NaN where no member is observed, and the number of
            observed members in the shape of its `values`.
        """
        members = np.flatnonzero((groups >= 0) & (self.lengths[:-1] > 0))
        group_count = int(groups.max(initial=-1)) + 1
        ends = np.concatenate([self.first_steps[members], (self.first_steps + self.lengths)[members] - 1])
        totals = Panel.from_observations(
            group_count, np.tile(groups[members], 2), ends, np.zeros((len(self.values), len(ends)))
        )
        shifts = np.zeros(len(self.lengths), np.int64)
        shifts[members] = (
            totals.find_cells(groups[members], self.first_steps[members]) - self.offsets[members]
        )
        cells = np.arange(self.values.shape[1] - 1) + shifts.repeat(self.lengths)
        is_member = (groups >= 0).repeat(self.lengths[:-1])
        counts = np.empty(totals.values.shape)
        for channel, values in enumerate(self.values[:, :-1]):
            is_observed = is_member & ~np.isnan(values)
            observed_cells = cells[is_observed]
            counts[channel] = np.bincount(observed_cells, minlength=counts.shape[1])
            totals.values[channel] = np.bincount(observed_cells, values[is_observed], counts.shape[1])
        totals.values[counts == 0] = np.nan
        return totals, counts

    def average_by_group(self, groups: Array, earlier_counts: Array | None = None) -> Panel:
        """Return each group's mean, for `groups` as in `sum_by_group`.

        The mean is NaN where under `MIN_GROUP_COVERAGE` of the most members so far are observed, as after a
        refresh of a few series. `earlier_counts` is `count_most_members` of any steps before this panel's.
        """
        totals, counts = self.sum_by_group(groups)
        counts = counts[:, :-1].T
        most_counts = totals._group_by_series(counts).cummax().to_numpy()
        if earlier_counts is not None:
            most_counts = np.maximum(most_counts, earlier_counts[totals.series])
        is_covered = counts >= MIN_GROUP_COVERAGE * most_counts
        return totals._replace_values(totals.values[:, :-1].T / np.where(is_covered, counts.clip(1), np.nan))

    def count_most_members(self, groups: Array, stop_step: int) -> Array:
        """Return [groups + 1, channels]: the most members of `groups` at one step before `stop_step`."""
        totals, counts = self.sum_by_group(groups)
        cells = np.flatnonzero(totals.steps < stop_step)
        most_counts = np.zeros((len(totals.lengths), len(counts)))
        np.maximum.at(most_counts, totals.series[cells], counts.T[cells])
        return most_counts

    def compute_moments(self, stop_step: int) -> Array:
        """Summarize each series' values before `stop_step`.

        Returns:
            [4, series + 1, channels] The first value or NaN, and the count, the sum and the sum of squares of
            the differences from it.
        """
        moments = np.full((4, len(self.lengths), len(self.values)), np.nan)
        for channel, values in enumerate(self.values[:, :-1]):
            cells = np.flatnonzero((self.steps < stop_step) & ~np.isnan(values))
            series = self.series[cells]
            is_first = np.diff(series, prepend=-1) > 0
            moments[0, series[is_first], channel] = values[cells[is_first]]
            differences = values[cells] - moments[0, series, channel]
            for index, weights in enumerate((None, differences, differences**2), 1):
                moments[index, :, channel] = np.bincount(series, weights, len(self.lengths))
        return moments

    @cached_property
    def standardized(self) -> Panel:
        """The result of `standardize_values`."""
        return self.standardize_values()

    def standardize_values(self, earlier_moments: Array | None = None) -> Panel:
        """Return the clipped z-score of each value, by its series' expanding mean and standard deviation.

        Args:
            earlier_moments: The result of `compute_moments` for any steps before this panel's.
        """
        values = self.values[:, :-1].T
        first_values = self._group_by_series(values).transform("first").to_numpy()
        earlier = (np.nan, 0, 0, 0) if earlier_moments is None else earlier_moments[:, self.series]
        values = values - fill_nan(np.asarray(earlier[0]), first_values)
        count, total, squares = (
            self._group_by_series(part).cumsum().to_numpy() + earlier[index]
            for index, part in enumerate((values * 0 + 1, values, values**2), 1)
        )
        deviation = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
        scores = (values - total / count) / np.where(deviation > 0, deviation, 1)
        return self._replace_values(scores.clip(-MAX_Z_SCORE, MAX_Z_SCORE))

    @cached_property
    def cross_series_mean(self) -> Panel:
        """A panel of one series: the mean of all standardized series at each step."""
        return self.standardized.average_by_step()

    def average_by_step(self) -> Panel:
        """Return a panel of one series: the mean of all series at each step."""
        means = pd.DataFrame(self.values[:, :-1].T).groupby(self.steps).mean()
        series = np.zeros(len(means), int)
        return Panel.from_observations(1, series, means.index.to_numpy(), means.to_numpy().T)

    @cached_property
    def _forward_filled(self) -> Panel:
        return self._replace_values(self._group_by_series(self.values[:, :-1].T).ffill().to_numpy())

    def _group_by_series(self, values: Array) -> pd.api.typing.DataFrameGroupBy:
        return pd.DataFrame(values).groupby(self.series, sort=False)

    def _replace_values(self, values: Array) -> Panel:
        """Return a panel of the same cells with [cells, channels] `values`."""
        return Panel(self.first_steps, self.lengths, np.hstack([values.T, self.values[:, -1:]]))
