"""Detects the season lengths, and sets the window lengths that depend on them."""

import math
from dataclasses import replace

import numpy as np

from podium.arrays import Array
from podium_forecast.data.config import PROFILE_CYCLES
from podium_forecast.data.nan_statistics import nanmean
from podium_forecast.data.panel import Panel
from podium_forecast.data.series_store import SeriesStore
from podium_forecast.preprocessing.flat_runs import compute_min_flat_run
from podium_forecast.task import ForecastTask

SAMPLE_CELLS = 50_000
MAX_SEARCHED_LAG = 400
MAX_DEFAULT_LOOKBACK = 4096
MAX_SEASONAL_ERROR_RATIO = 0.85
"""A lag is a season only if its seasonal naive error is below this fraction of the median lag's."""


def configure_seasons(store: SeriesStore, task: ForecastTask, targets: Panel) -> SeriesStore:
    """Set the seasons, the lookback and the minimum flat run.

    Args:
        store: The training observations.
        task: The task, whose `season` and `lookback` take precedence.
        targets: The targets to detect a season in, with the held-out cells masked.

    Returns:
        `store` with the updated configuration.
    """
    grid = store.config.grid
    season, long_season = grid.get_calendar_seasons() or (task.season or _detect_season(targets), 0)
    season = task.season or season
    if long_season <= season or long_season % season:
        long_season = 0
    default_lookback = min(
        max(PROFILE_CYCLES * season, 4 * long_season, 56),
        max(MAX_DEFAULT_LOOKBACK, 2 * season),
        2 * int(store.targets.lengths.max()),
    )
    lookback = season * math.ceil(max(task.lookback or default_lookback, *task.lags, 6) / season)
    min_flat_run = compute_min_flat_run(grid, season, lookback)
    return store.replace_config(
        season=season, long_season=long_season, lookback=lookback, min_flat_run=min_flat_run
    )


def _detect_season(targets: Panel) -> int:
    """Return the shortest lag at which the first differences repeat nearly best, or 1 if there is none."""
    series = targets.series[-SAMPLE_CELLS:]
    steps = targets.steps[-SAMPLE_CELLS:]
    lags = np.arange(2, min(MAX_SEARCHED_LAG, targets.lengths.max() // 3) + 1)
    if len(lags) < 3:
        return 1
    standardized = targets.standardized
    differences = standardized.read_values(series, steps) - standardized.read_values(series, steps - 1)
    errors = np.array([nanmean(abs(differences[:, lag:] - differences[:, :-lag]).ravel()) for lag in lags])
    if not errors.min() < MAX_SEASONAL_ERROR_RATIO * np.median(errors):
        return 1
    return int(lags[errors <= errors.min() + 0.2 * (np.median(errors) - errors.min())][0])


def has_long_season(targets: Panel, season: int, long_season: int, anomalous_cycles: Array) -> bool:
    """Return whether a tenth of the series repeat clearly better at `long_season` than at nearby lags.

    Without this check, trees would use a weekday that has no effect to memorize individual days.

    Args:
        targets: The target values. Only the first target is read.
        season: The short season in steps.
        long_season: The candidate long season in steps.
        anomalous_cycles: The indices of the short cycles to ignore.
    """
    if long_season > 7 * season:
        return bool(targets.lengths.max() > 1.5 * long_season)
    if targets.lengths.max() < 3 * long_season:
        return True
    is_anomalous = np.append(np.isin(targets.steps // season, anomalous_cycles), True)
    normal = replace(targets, values=np.where(is_anomalous, np.nan, targets.values[:1]))
    nearby_errors = np.fmin.reduce(
        [_compute_lag_errors(normal, long_season + cycles * season) for cycles in (-2, -1, 1, 2)]
    )
    is_better = _compute_lag_errors(normal, long_season) < 0.97 * nearby_errors
    is_varying = nearby_errors > 0
    return bool(is_better[is_varying].sum() >= 0.1 * is_varying.sum())


def _compute_lag_errors(targets: Panel, lag: int) -> Array:
    """Return [series] mean absolute errors of predicting the first target by its value `lag` steps ago."""
    series = targets.series[: 20 * SAMPLE_CELLS]
    steps = targets.steps[: 20 * SAMPLE_CELLS]
    errors = abs(targets.read_values(series, steps)[0] - targets.read_values(series, steps - lag)[0])
    is_observed = ~np.isnan(errors)
    totals = np.bincount(series, np.where(is_observed, errors, 0))
    counts = np.bincount(series, is_observed)
    return totals / np.where(counts, counts, np.nan)
