"""Series that have settled at a constant value, as a discontinued product's sales do at 0."""

import math

import numpy as np

from podium.arrays import Array
from podium.formulas import DAY
from podium_forecast.data.nan_statistics import get_last_valid, nanmean
from podium_forecast.data.time_grid import TimeGrid

MIN_OBSERVATIONS = 12
TOLERANCE = 0.05
"""A run's maximum distance from the latest value, as a fraction of the history's mean distance from it."""
MIN_RUN_RATIO = 2
"""A run must be this many times as long as any earlier one, unlike seasonal or intermittent zeros."""


def compute_min_flat_run(grid: TimeGrid, season: int, lookback: int) -> int:
    """Return the number of observations in the shortest run that outlasts a holiday or a stock-out."""
    if grid.unit == "second":
        length = math.ceil((28 if grid.size >= DAY else 7) * DAY / grid.size)
    else:
        length = 2 * season if grid.unit == "number" else 0
    return max(min(length, lookback // 2), MIN_OBSERVATIONS)


def mask_before_flat_runs(history: Array, min_run: int) -> Array:
    """Hide the history before a final run of nearly equal values, so that the run sets level and scale.

    Such changes are too rare for a model to learn, and their former level would dominate the forecast.

    Args:
        history: [targets, origins, steps] Observations, with NaN for gaps. It is modified in place.
        min_run: The minimum number of observations in the run.

    Returns:
        `history`, with NaN before each run.
    """
    distances = abs(history - get_last_valid(history)[..., None])
    is_break = distances > TOLERANCE * nanmean(distances)[..., None]
    is_candidate = ~is_break[..., -min_run:].any(axis=-1) & is_break.any(axis=-1)
    values = history[is_candidate]
    is_break = is_break[is_candidate]
    counts = np.cumsum(~np.isnan(values), axis=-1)
    run_lengths = counts - np.maximum.accumulate(np.where(is_break, counts, 0), axis=-1)
    is_earlier = np.logical_or.accumulate(is_break[:, ::-1], axis=-1)[:, ::-1]
    longest_earlier = np.where(is_earlier, run_lengths, 0).max(axis=-1)
    is_settled = run_lengths[:, -1] >= np.maximum(min_run, MIN_RUN_RATIO * longest_earlier)
    history[is_candidate] = np.where(is_earlier & is_settled[:, None], np.nan, values)
    return history
