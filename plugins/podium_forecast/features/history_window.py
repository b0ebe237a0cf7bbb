"""The history that is visible from some origins, and the rows that are forecast from them.

Arrays have a target (or another channel) on their first axis, then an origin or a row, then steps.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from podium.arrays import Array
from podium.formulas import DAY
from podium_forecast.data.config import PROFILE_CYCLES, RECENT_CYCLES, Baseline, ForecastConfig
from podium_forecast.data.nan_statistics import (
    compute_winsorized_mean,
    fill_nan,
    forward_fill,
    get_last_valid,
    nanmean,
    nanmedian,
)
from podium_forecast.data.panel import Panel
from podium_forecast.data.series_store import SeriesStore
from podium_forecast.features.last_year import RECENT_DAYS, YearComparison, compute_growth, divide_means
from podium_forecast.features.smoothing import compute_smoothing_forecasts
from podium_forecast.preprocessing.flat_runs import mask_before_flat_runs

type NamedColumns = Iterator[tuple[str, Array]]


@dataclass(frozen=True)
class Origins:
    """Forecast origins, each a series at a cut-off. Every array is [origins].

    Attributes:
        series: Series indices; -1 for an unknown series.
        cutoff: Values of the time column. Only earlier observations are visible.
        anchor: The first step that is not yet observed. Leads count from it.
        start: The first step of the horizon, which is after `anchor` if the latest steps are missing.
    """

    series: Array
    cutoff: Array
    anchor: Array
    start: Array

    def select(self, index: Array | slice) -> Self:
        """Return the origins at `index`."""
        return type(self)(**{name: values[index] for name, values in vars(self).items()})


@dataclass(frozen=True)
class HistoryWindow:
    """The last `lookback` steps before each origin, with cached statistics on the transformed scale.

    Attributes:
        store: The stored series.
        origins: The distinct origins.
        origin_indices: [rows] Each row's index in `origins`.
        steps: [rows] The step that each row forecasts.
        future_covariates: [covariates, origins, horizon] The covariates from each origin's `start` on.
        unavailable_steps: [origins, lookback] A mask of the steps to hide because the test lacks them.
    """

    store: SeriesStore
    origins: Origins
    origin_indices: Array
    steps: Array
    future_covariates: Array
    unavailable_steps: Array | None = None

    @property
    def config(self) -> ForecastConfig:
        """The store's configuration."""
        return self.store.config

    @property
    def row_series(self) -> Array:
        """[rows] Each row's series index."""
        return self.origins.series[self.origin_indices]

    @cached_property
    def lead(self) -> Array:
        """[rows] The number of steps from each row's anchor to the row, from 0."""
        return self.steps - self.origins.anchor[self.origin_indices]

    @cached_property
    def position(self) -> Array:
        """[rows] Each row's index in its origin's horizon."""
        return (self.steps - self.origins.start[self.origin_indices]).clip(0, self.config.horizon - 1)

    def read_history(self, panel: Panel, series: Array, length: int) -> Array:
        """Read the steps before each anchor. Every feature reads through here, so none can leak.

        Args:
            panel: The values to read.
            series: [..., origins] The series to read at each origin.
            length: The number of steps, which is capped at `lookback`.

        Returns:
            [channels, ..., origins, length] Values, with NaN for gaps and masked steps.
        """
        length = min(length, self.config.lookback)
        values = panel.read_values(series[..., None], self.origins.anchor[:, None] + np.arange(-length, 0))
        return values if self._step_mask is None else np.where(self._step_mask[:, -length:], np.nan, values)

    @cached_property
    def history(self) -> Array:
        """[targets, origins, lookback] The targets before each anchor."""
        history = self.read_history(self.store.targets, self._history_series, self.config.lookback)
        if self.config.min_launch_run:
            self._mask_before_launch(history)
        min_run = self.config.min_flat_run
        return mask_before_flat_runs(history, min_run) if min_run else history

    @cached_property
    def cycles(self) -> Array:
        """[targets, origins, season, cycles] The latest cycles of `history`."""
        return self.reshape_by_phase(self.history)

    def reshape_by_phase(self, history: Array) -> Array:
        """Return the latest cycles of `history` as [channels, origins, season, cycles].

        `history` is [channels, origins, steps], in whole cycles. Phase 0 is the anchor's.
        """
        season = self.config.season
        recent = history[..., -PROFILE_CYCLES * season :]
        by_cycle = recent.reshape(*history.shape[:2], recent.shape[-1] // season, season)
        return np.ascontiguousarray(by_cycle.swapaxes(-1, -2))

    def expand_to_rows(self, by_origin: Array) -> Array:
        """Return [targets, rows, ...] from `by_origin`, which is [targets, origins, ...]."""
        return by_origin.take(self.origin_indices, axis=1)

    def select_row_phase(self, by_phase: Array, shift: int = 0) -> Array:
        """Return [targets, rows, ...] from [targets, origins, season, ...], at each phase plus `shift`."""
        flat = by_phase.reshape(len(by_phase), by_phase.shape[1] * by_phase.shape[2], *by_phase.shape[3:])
        return flat.take(self._compute_phase_indices(shift) if shift else self._phase_indices, axis=1)

    def read_lag(self, lags: Array) -> Array:
        """Return [targets, rows] values at [rows] `lags` before each row's step; NaN outside `history`."""
        lookback = self.config.lookback
        indices = lookback + self.lead - lags
        values = self.history[:, self.origin_indices, indices.clip(0, lookback - 1)]
        return np.where((indices >= 0) & (indices < lookback), values, np.nan)

    @cached_property
    def level(self) -> Array:
        """[targets, origins] The mean of `cycles`, or else the last observation, or else the default."""
        level = nanmean(self.history[..., -PROFILE_CYCLES * self.config.season :])
        if np.isnan(level).any():
            last_values = self.store.targets.read_last_before(self._history_series, self.origins.anchor)
            level = fill_nan(level, last_values)
        return fill_nan(level, np.array(self.config.default_levels)[:, None])

    @cached_property
    def profile(self) -> Array:
        """[targets, origins, season] The median at each phase."""
        return fill_nan(nanmedian(self.cycles), self.level[..., None])

    @cached_property
    def recent_profile(self) -> Array:
        """[targets, origins, season] The median at each phase of the last `RECENT_CYCLES` cycles."""
        if self.cycles.shape[-1] <= RECENT_CYCLES:
            return self.profile
        return fill_nan(nanmedian(self.cycles[..., -RECENT_CYCLES:]), self.profile)

    def compute_residuals(self, history: Array, profile: Array) -> Array:
        """Return the last `RECENT_CYCLES` cycles of [..., steps] `history` minus [..., season] `profile`."""
        recent = history[..., -RECENT_CYCLES * self.config.season :]
        return recent - np.tile(profile, recent.shape[-1] // self.config.season)

    @cached_property
    def recent_residuals(self) -> Array:
        """[targets, origins, steps] The residuals from `recent_profile`."""
        return self.compute_residuals(self.history, self.recent_profile)

    @cached_property
    def has_day_types(self) -> bool:
        """Whether the season is a day, and days off differ from working days."""
        config = self.config
        return config.has_dates and config.grid.size * config.season == DAY and bool(config.long_season)

    @cached_property
    def day_type_profiles(self) -> Array:
        """[targets, origins, season, day types] The profiles of working days and days off, or `profile`."""
        if not self.has_day_types:
            return self.profile[..., None]
        is_day_type = self._is_history_day_off[..., None, :] == [[False], [True]]
        by_day_type = np.where(is_day_type, self.cycles[..., None, :], np.nan)
        return fill_nan(compute_winsorized_mean(by_day_type), self.profile[..., None])

    @cached_property
    def day_type_residuals(self) -> Array:
        """[targets, origins, season] The last cycle's residuals from `day_type_profiles`."""
        expected = self.day_type_profiles[..., 0]
        if self.has_day_types:
            expected = np.where(self._is_history_day_off[..., -1], self.day_type_profiles[..., 1], expected)
        return self.cycles[..., -1] - expected

    def select_row_day_type(self, by_day_type: Array) -> Array:
        """Return [targets, rows] from `by_day_type`, which is [targets, origins, season, day types]."""
        values = self.select_row_phase(by_day_type)
        if not self.has_day_types:
            return values[..., 0]
        return np.where(self._is_row_day_off, values[..., -1], values[..., 0])

    @cached_property
    def smoothing_forecasts(self) -> Array:
        """[powers, methods, targets, rows] The forecasts of exponential smoothing and Theta."""
        return compute_smoothing_forecasts(self.history, self.config, self.origin_indices, self.lead)

    def compute_baseline(self, method: Baseline) -> Array:
        """Return the [targets, rows] simple forecast that `method` names."""
        if method == "level":
            return self.expand_to_rows(self.level)
        if method == "last_year":
            return self.forecast_from_last_year(self.config.groups)
        if method == "smoothing":
            return fill_nan(np.median(self.smoothing_forecasts[:, 0], axis=0), self.compute_baseline("level"))
        if method == "profile":
            return self.select_row_day_type(self.day_type_profiles)
        if method == "profile_half_way":
            offset = fill_nan(nanmean(self.day_type_residuals[..., -4:]), 0)
            return self.compute_baseline("profile") + self.expand_to_rows(offset) / 2
        summarize = nanmean if method == "profile_at_level" else get_last_valid
        offset = fill_nan(summarize(self.recent_residuals[..., -max(self.config.season, 3) :]), 0)
        return self.select_row_phase(self.recent_profile) + self.expand_to_rows(offset)

    @cached_property
    def baseline(self) -> Array:
        """[targets, rows] The configured simple forecast. Models predict the scaled difference from it."""
        return self.compute_baseline(self.config.baseline)

    @cached_property
    def scale(self) -> Array:
        """[targets, origins] The mean absolute deviation of the history from the baseline; never 0."""
        season = self.config.season
        spread = nanmean(abs(self.history - self.level[..., None]))
        if self.config.baseline == "last_year":
            spread = np.fmax(nanmean(abs(np.diff(self.history))), 0.1 * spread)
        elif self.config.baseline != "level":
            # A median of few cycles overfits them, so the seasonal differences set a lower bound.
            differences = nanmean(abs(self.history[..., season:] - self.history[..., :-season]))
            spread = np.fmax(nanmean(abs(self.recent_residuals)), np.fmax(0.5 * differences, 0.01 * spread))
        magnitude = np.where(self.level == 0, 1, abs(self.level))
        return np.where(spread > self.config.min_relative_scale * magnitude, spread, 0.01 * magnitude)

    @cached_property
    def row_scale(self) -> Array:
        """[targets, rows] The `scale` of each row's origin."""
        return self.expand_to_rows(self.scale)

    def normalize(self, values: Array) -> Array:
        """Return [targets, rows] `values` minus the baseline, in units of the scale."""
        return (values - self.baseline) / self.row_scale

    @cached_property
    def covariate_sequence(self) -> Array:
        """[covariates, origins, steps] The covariates up to each anchor and over its horizon, gaps filled."""
        length = RECENT_CYCLES * max(self.config.season, 2)
        steps = self.origins.start[:, None] + np.arange(self.config.horizon)
        future = np.concatenate(
            [*self._read_tables(self.origins.series[:, None], steps), self.future_covariates]
        )
        sequence = forward_fill(np.concatenate([self.read_covariate_history(length), future], -1))
        return forward_fill(sequence[..., ::-1])[..., ::-1]

    def read_covariate_history(self, length: int) -> Array:
        """Return the `sequence_covariates` before each anchor, as [covariates, origins, length]."""
        history = self.read_history(self.store.covariates, self.origins.series, length)
        steps = self.origins.anchor[:, None] + np.arange(-history.shape[-1], 0)
        return np.concatenate([*self._read_tables(self.origins.series[:, None], steps), history])

    @cached_property
    def row_covariates(self) -> Array:
        """[covariates, rows] The `sequence_covariates` at each row's step."""
        values = self.covariate_sequence[:, self.origin_indices, self.position - self.config.horizon]
        # A table also has the steps beyond the horizon.
        if tables := self._read_tables(self.row_series, self.steps):
            known = np.concatenate(tables)
            values[: len(known)] = fill_nan(known, values[: len(known)])
        return values

    def select_group(self, name: str) -> tuple[Panel, Array]:
        """Return the means by the categorical attribute `name`, and the [origins] indices into them."""
        return self.store.get_group_means(name), self.store.get_group_codes(name, self.origins.series)

    @cached_property
    def own_year(self) -> YearComparison:
        """Each series beside its previous year, without the steps before a launch or a flat run."""
        return self._compare_years(self.store.targets, self._history_series, self.history)

    def forecast_from_group(self, name: str) -> Array:
        """Return [targets, rows]: the previous year of each row's group, times the series' recent share."""
        panel, groups = self.select_group(name)
        group = self._compare_years(panel, groups, self.read_history(panel, groups, self._recent_length))
        share = divide_means(self.own_year.recent, group.recent)
        return group.year_ago * self.expand_to_rows(group.growth * share)

    def forecast_from_last_year(self, groups: list[str]) -> Array:
        """Return [targets, rows]: the mean of the forecasts from the series and the first of `groups`."""
        own = self.own_year
        forecasts = [own.year_ago * self.expand_to_rows(own.growth)]
        forecasts += [self.forecast_from_group(name) for name in groups[:1]]
        level = self.expand_to_rows(fill_nan(nanmean(own.recent), self.level))
        return fill_nan(nanmean(np.stack(forecasts, axis=-1)), level)

    @property
    def _recent_length(self) -> int:
        return min(int(RECENT_DAYS * DAY // self.config.grid.size), self.config.lookback)

    def _compare_years(self, panel: Panel, series: Array, history: Array) -> YearComparison:
        anchor = self.origins.anchor
        first_steps = anchor - self.config.lookback + np.isnan(self.history).argmin(axis=-1)

        def read_year_ago(origins: Array, steps: Array) -> Array:
            """Interpolate where a holiday falls on another day of a weekly step than a year earlier."""
            grid = self.config.grid
            positions = steps - self.config.workdays.compute_year_lags(grid.to_times(steps)) * DAY / grid.size
            earlier, later = (
                panel.read_values(series[origins], rounded.astype(np.int64))
                for rounded in (np.floor(positions), np.ceil(positions))
            )
            values = earlier + (later - earlier) * (positions % 1)
            is_visible = (np.ceil(positions) < anchor[origins]) & (positions >= first_steps[:, origins])
            return np.where(is_visible, fill_nan(values, np.fmax(earlier, later)), np.nan)

        recent = history[..., -self._recent_length :]
        steps = anchor[:, None] + np.arange(-self._recent_length, 0)
        growth = compute_growth(recent, read_year_ago(np.arange(len(anchor))[:, None], steps))
        return YearComparison(recent, growth, read_year_ago(self.origin_indices, self.steps))

    def _read_tables(self, series: Array, steps: Array) -> list[Array]:
        return [table.read_covariates(series, steps) for table in self.store.table_panels]

    def _mask_before_launch(self, history: Array) -> None:
        """Hide the zeros before a series' first sale, if that sale precedes the anchor."""
        anchor = self.origins.anchor
        launches = self.store.launch_steps[:, self._history_series]
        zero_counts = launches - self.store.targets.first_steps[self._history_series]
        is_launched = (launches < anchor) & (zero_counts >= self.config.min_launch_run)
        hidden_counts = np.where(is_launched, launches - anchor + history.shape[-1], 0)
        history[np.arange(history.shape[-1]) < hidden_counts[..., None]] = np.nan

    @cached_property
    def _history_series(self) -> Array:
        return self.store.find_history_series(self.origins.series, self.origins.cutoff)

    @cached_property
    def _is_history_day_off(self) -> Array:
        """[origins, season, cycles] Whether each entry of `cycles` is on a day off."""
        steps = self.origins.anchor[:, None] + np.arange(-self.cycles.shape[-1] * self.config.season, 0)
        is_day_off = self.config.workdays.is_day_off(self.config.grid.to_times(steps))
        return self.reshape_by_phase(is_day_off[None])[0]

    @cached_property
    def _is_row_day_off(self) -> Array:
        return self.config.workdays.is_day_off(self.config.grid.to_times(self.steps))

    @cached_property
    def _step_mask(self) -> Array | None:
        """[origins, lookback] The steps that are unavailable or in an anomalous cycle."""
        config = self.config
        if not config.anomalous_cycles:
            return self.unavailable_steps
        anchor = self.origins.anchor[:, None]
        offsets = np.arange(-config.lookback, 0)
        cycles = (anchor + offsets) // config.season
        # A cycle is known to be anomalous only after it ends, and the latest steps are never masked.
        has_ended = (cycles < anchor // config.season) & (offsets < -max(config.season // 4, 1))
        mask = np.isin(cycles, config.anomalous_cycles) & has_ended
        return mask if self.unavailable_steps is None else mask | self.unavailable_steps

    def _compute_phase_indices(self, shift: int) -> Array:
        return self.origin_indices * self.config.season + (self.lead + shift) % self.config.season

    @cached_property
    def _phase_indices(self) -> Array:
        return self._compute_phase_indices(0)
