"""The feature families. Each yields names with values that broadcast to [targets, rows].

Values in a target's units are normalized by the row's baseline and scale. Window lengths are in steps.
Feature names are part of the bundle format.
"""

from collections.abc import Callable

import numpy as np

from podium.arrays import Array
from podium.formulas import DAY
from podium_forecast.data.config import PROFILE_CYCLES, RECENT_CYCLES, WIND_COMPONENTS
from podium_forecast.data.nan_statistics import fill_nan, get_last_valid, nanmean, nanmedian, nanquantiles
from podium_forecast.data.neighbors import DIRECTIONS, NEAREST
from podium_forecast.features.history_window import HistoryWindow, NamedColumns
from podium_forecast.features.retail import (
    compute_group_features,
    compute_intermittency_features,
    compute_last_year_features,
    compute_promotion_features,
)
from podium_forecast.features.smoothing import POWERS, format_feature_name
from podium_forecast.task import SMOOTHING_METHODS, Family

SEASONAL_NAIVE = "season_lag_1"
SEASONAL_MEDIAN = "season_median_long"
MAX_DETAILED_COVARIATES = 12
MAX_SCALED_FORECAST = 50


def _compute_lag_features(window: HistoryWindow) -> NamedColumns:
    """Yield the latest steps, and the values at the row's phase in the latest cycles."""
    for lag in window.config.lags:
        yield f"lag_{lag}", window.normalize(window.expand_to_rows(window.history[..., -lag]))
    yield SEASONAL_NAIVE, window.normalize(window.select_row_phase(get_last_valid(window.cycles)))
    for cycle in range(2, min(3, window.cycles.shape[-1]) + 1):
        yield f"season_lag_{cycle}", window.normalize(window.select_row_phase(window.cycles[..., -cycle]))


def _compute_window_features(window: HistoryWindow) -> NamedColumns:
    """Yield the means, extremes and slope of trailing windows."""
    season = window.config.season
    history = window.history
    last_cycle = history[..., -max(season, 6) :]
    levels = {
        f"mean_{steps}": nanmean(history[..., -steps:])
        for steps in _list_window_lengths(window, 6, 1, 3, RECENT_CYCLES)
    }
    levels |= {"latest": get_last_valid(history), "mean_long": window.level}
    levels |= {
        "window_min": np.fmin.reduce(last_cycle, axis=-1),
        "window_max": np.fmax.reduce(last_cycle, axis=-1),
    }
    for name, values in levels.items():
        yield name, window.normalize(window.expand_to_rows(values))
    yield "slope", _scale_to_rows(window, history[..., -1] - history[..., -min(3, history.shape[-1])])
    yield "level", window.expand_to_rows(window.level)
    yield "scale", window.row_scale


def _compute_profile_features(window: HistoryWindow) -> NamedColumns:
    """Yield statistics at the row's phase, such as its time of day, and the latest residuals from them."""
    season = window.config.season
    cycles = window.cycles
    low, high = nanquantiles(cycles, 0.25, 0.75)
    by_phase = {
        "season_median_3": nanmedian(cycles[..., -3:]),
        "season_median_7": window.recent_profile,
        SEASONAL_MEDIAN: window.profile,
        "season_mean_7": nanmean(cycles[..., -RECENT_CYCLES:]),
        "season_mean_long": nanmean(cycles),
        "season_low": low,
        "season_high": high,
        "season_median_7_smooth": _smooth_profile(window.recent_profile),
        "season_median_long_smooth": _smooth_profile(window.profile),
    }
    for name, values in by_phase.items():
        yield name, window.normalize(window.select_row_phase(values))
    yield "season_lag_1_before", window.normalize(window.select_row_phase(cycles[..., -1], -1))
    yield "season_lag_1_after", window.normalize(window.select_row_phase(cycles[..., -1], 1))
    yield "profile_at_level", window.normalize(window.compute_baseline("profile_at_level"))
    residuals = window.compute_residuals(window.history, window.profile)
    yield from _summarize_residuals(window, "surprise_long", residuals, 1, 3)
    yield from _summarize_residuals(window, "surprise_7", window.recent_residuals, 1)
    residual_slope = nanmean(residuals[..., -2:]) - nanmean(residuals[..., -6:-2])
    yield "surprise_slope", _scale_to_rows(window, residual_slope)
    residual_size = nanmean(abs(window.recent_residuals[..., -max(season, 3) :]))
    yield "surprise_size", _scale_to_rows(window, residual_size)
    yield from _compute_seasonal_differences(window, "season", season)


def _compute_long_season_features(window: HistoryWindow) -> NamedColumns:
    """Yield values at the same weekday and time in earlier weeks or, for daily series, in earlier years."""
    period = window.config.long_season
    if not period:
        return
    latest = (window.lead // period + 1) * period
    earlier = np.stack([window.read_lag(latest + cycle_count * period) for cycle_count in range(4)], axis=-1)
    adjacent = np.stack([window.read_lag(latest + shift) for shift in (-1, 0, 1)], axis=-1)
    levels = {
        "long_season_lag_1": earlier[..., 0],
        "long_season_lag_2": earlier[..., 1],
        "long_season_median": nanmedian(earlier),
        "long_season_lag_1_smooth": nanmean(adjacent),
        "like_days_mean": window.select_row_day_type(window.day_type_profiles),
        "like_days_mean_smooth": window.select_row_day_type(_smooth_profile(window.day_type_profiles)),
    }
    for name, values in levels.items():
        yield name, window.normalize(values)
    yield from _compute_seasonal_differences(window, "long_season", period)
    if window.has_day_types:
        yield from _summarize_residuals(window, "surprise_like_days", window.day_type_residuals, 1)


def _compute_analogue_features(window: HistoryWindow) -> NamedColumns:
    """Yield the continuations of earlier cycles, weighted by their similarity to the latest steps."""
    cycles = window.cycles
    season = window.config.season
    if cycles.shape[-1] < 3:
        return
    for steps in sorted({min(6, season), season}):
        differences = (cycles[..., -steps:, -1:] - cycles[..., -steps:, :-1]).swapaxes(-1, -2)
        shift = nanmean(differences)
        distance = nanmean(abs(differences - shift[..., None] / 2))
        nearest = np.fmin.reduce(distance, axis=-1, keepdims=True)
        similarity = np.exp(-2 * (distance - nearest) / (nearest + 0.1 * window.scale[..., None]))
        continuations = window.select_row_phase(cycles)[..., 1:]
        weight = window.expand_to_rows(similarity) + 0 * continuations
        total = nanmean(weight) + 1e-300
        yield f"analogue_{steps}", window.normalize(nanmean(weight * continuations) / total)
        mean_shift = nanmean(weight * window.expand_to_rows(shift)) / total
        yield f"analogue_{steps}_shift", mean_shift / window.row_scale


def _compute_calendar_features(window: HistoryWindow) -> NamedColumns:
    """Yield the calendar features that the graph cannot compute from the time alone."""
    config = window.config
    if config.season > 1:
        yield "phase", window.steps % config.season
    if not config.has_dates or config.grid.unit == "month":
        return
    times = config.grid.to_times(window.steps)
    anchors = config.grid.to_times(window.origins.anchor - 1)
    if config.workdays.holidays or (config.long_season and config.grid.size < DAY):
        yield "is_day_off", config.workdays.is_day_off(times)
        yield "origin_is_day_off", config.workdays.is_day_off(anchors)[window.origin_indices]
    if config.workdays.holidays:
        days_since, days_until = config.workdays.compute_holiday_distances(times)
        yield "days_since_holiday", days_since
        yield "days_to_holiday", days_until


def _compute_past_covariate_features(window: HistoryWindow) -> NamedColumns:
    """Yield standardized recent values of the series' targets and past covariates."""
    config = window.config
    if len(columns := config.targets + config.past_covariates) == 1:
        return
    history = window.read_history(window.store.panel, window.origins.series, PROFILE_CYCLES * config.season)
    history = history - nanmean(history)[..., None]
    spread = nanmean(abs(history))
    summaries = {"latest": get_last_valid(history), "mean": nanmean(history[..., -max(config.season, 3) :])}
    for name, values in summaries.items():
        for column, score in zip(columns, values / np.where(spread > 0, spread, np.nan), strict=True):
            yield f"{name}({column.name})", score[window.origin_indices]


def _compute_spatial_features(window: HistoryWindow) -> NamedColumns:
    """Yield the mean of all standardized series and, with coordinates, the differences from neighbors."""
    store = window.store
    config = window.config
    series = window.origins.series
    length = PROFILE_CYCLES * config.season
    mean_series = window.read_history(store.targets.cross_series_mean, np.zeros_like(series), length)
    residuals = window.compute_residuals(mean_series, nanmedian(window.reshape_by_phase(mean_series)))
    yield from _summarize_recent_steps(window, "region", residuals, 1)
    slope = mean_series[..., -1] - mean_series[..., -min(4, mean_series.shape[-1])]
    yield "region_slope", window.expand_to_rows(slope)
    if NEAREST[0] not in store.attributes:
        return
    neighbors = [store.get_attribute(name, series, -1) for name in NEAREST + DIRECTIONS]
    history = window.read_history(store.targets.standardized, np.array([series, *neighbors]), 3)
    recent_means = nanmean(history).swapaxes(1, 2)
    gaps = recent_means[..., 1:] - recent_means[..., :1]
    yield "nearest_gap", window.expand_to_rows(gaps[..., 0])
    yield "nearest_3_gap", window.expand_to_rows(nanmean(gaps[..., : len(NEAREST)]))
    directional_gaps = np.moveaxis(window.expand_to_rows(gaps[..., len(NEAREST) :]), -1, 0)
    yield from ((f"{name[1:]}_gap", gap) for name, gap in zip(DIRECTIONS, directional_gaps, strict=True))
    if config.wind:
        wind = window.covariate_sequence[-len(WIND_COMPONENTS) :]
        east, north = wind[:, window.origin_indices, window.position - config.horizon]
        pairs = zip((east, north, -east, -north), directional_gaps, strict=True)
        upwind_gap = sum((np.maximum(speed, 0) * fill_nan(gap, 0) for speed, gap in pairs), np.zeros(1))
        yield "upwind_gap", upwind_gap


def _compute_covariate_features(window: HistoryWindow) -> NamedColumns:
    """Yield each numeric covariate at the row's time, and its means and changes around that time."""
    if not (names := window.config.sequence_covariates):
        return
    sequence = window.covariate_sequence
    cycle = max(window.config.season, 3)
    totals = np.pad(sequence.cumsum(axis=-1), ((0, 0), (0, 0), (1, 0)))
    start = np.full(len(window.steps), sequence.shape[-1] - window.config.horizon)
    current = start + window.position

    def read_values(steps: Array) -> Array:
        return sequence[:, window.origin_indices, np.maximum(steps, 0)]

    def compute_mean(first: Array, last: Array) -> Array:
        first = np.maximum(first, 0)
        stop = np.minimum(last + 1, sequence.shape[-1])
        total = totals[:, window.origin_indices, stop] - totals[:, window.origin_indices, first]
        return total / (stop - first)

    short_length = max(cycle // 8, 2)
    change_length = max(cycle // 4, 1)
    columns = {
        "at_time({})": window.row_covariates,
        "unusual({})": read_values(current) - compute_mean(start * 0, start - 1),
        f"mean_{cycle}_before({{}})": compute_mean(current - cycle + 1, current),
    }
    if len(names) <= MAX_DETAILED_COVARIATES:
        for length in (short_length, cycle // 3 + 1, 2 * cycle):
            columns[f"mean_{length}_before({{}})"] = compute_mean(current - length + 1, current)
        for length in (change_length, cycle):
            columns[f"change_{length}({{}})"] = read_values(current) - read_values(current - length)

        columns[f"mean_{change_length}_after({{}})"] = compute_mean(current, current + change_length)
        columns["mean_since_origin({})"] = compute_mean(start, current)
        columns["change_since_origin({})"] = read_values(current) - read_values(start - 1)
    for pattern, values in columns.items():
        for name, column in zip(names, values, strict=True):
            yield pattern.format(name), column


def _compute_smoothing_features(window: HistoryWindow) -> NamedColumns:
    """Yield the forecasts of exponential smoothing and Theta, at each Box-Cox power."""
    # A trend on the logarithms of a short history can grow without bound.
    scaled = window.normalize(window.smoothing_forecasts).clip(-MAX_SCALED_FORECAST, MAX_SCALED_FORECAST)
    for power, forecasts in zip(POWERS, scaled, strict=True):
        for method, values in zip(SMOOTHING_METHODS, forecasts, strict=True):
            yield format_feature_name(method, power), values


FEATURE_FAMILIES: dict[Family, Callable[[HistoryWindow], NamedColumns]] = {
    "lags": _compute_lag_features,
    "windows": _compute_window_features,
    "profiles": _compute_profile_features,
    "long_season": _compute_long_season_features,
    "analogues": _compute_analogue_features,
    "calendar": _compute_calendar_features,
    "others": _compute_past_covariate_features,
    "space": _compute_spatial_features,
    "covariates": _compute_covariate_features,
    "intermittency": compute_intermittency_features,
    "promotions": compute_promotion_features,
    "groups": compute_group_features,
    "last_year": compute_last_year_features,
    "smoothing": _compute_smoothing_features,
}


def _list_window_lengths(window: HistoryWindow, steps: int, *cycles: int) -> list[int]:
    return sorted({steps, *(count * window.config.season for count in cycles)})


def _scale_to_rows(window: HistoryWindow, by_origin: Array) -> Array:
    return window.expand_to_rows(by_origin / window.scale)


def _smooth_profile(profile: Array) -> Array:
    return (np.roll(profile, 1, axis=2) + 2 * profile + np.roll(profile, -1, axis=2)) / 4


def _summarize_recent_steps(window: HistoryWindow, name: str, values: Array, *cycles: int) -> NamedColumns:
    yield f"{name}_latest", window.expand_to_rows(get_last_valid(values))
    for steps in sorted({3, *_list_window_lengths(window, 6, *cycles)} - {1}):
        yield f"{name}_mean_{steps}", window.expand_to_rows(nanmean(values[..., -steps:]))


def _summarize_residuals(window: HistoryWindow, name: str, residuals: Array, *cycles: int) -> NamedColumns:
    return _summarize_recent_steps(window, name, residuals / window.scale[..., None], *cycles)


def _compute_seasonal_differences(window: HistoryWindow, name: str, period: int) -> NamedColumns:
    """Yield the latest differences at lag `period`, and their mean absolute value."""
    if window.config.lookback <= period:
        return
    season = window.config.season
    changes = (window.history[..., period:] - window.history[..., :-period])[..., -RECENT_CYCLES * season :]
    yield f"{name}_change_latest", _scale_to_rows(window, get_last_valid(changes))
    yield f"{name}_change_mean", _scale_to_rows(window, nanmean(changes[..., -max(season, 3) :]))
    yield f"{name}_repeat_error", _scale_to_rows(window, nanmean(abs(changes)))
