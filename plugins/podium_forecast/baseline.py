"""Selects the simple forecast that the models predict the difference from."""

from typing import Any, get_args

import numpy as np

from podium.arrays import Array
from podium_forecast.data.config import Baseline
from podium_forecast.data.nan_statistics import fill_nan, nanmean
from podium_forecast.holdout import Holdout
from podium_forecast.origin_sampling import OriginSample

MAX_ERROR_RATIO = 0.75
"""A seasonal baseline adds noise, so its error must be below this fraction of the level's."""


def select_baseline(sample: OriginSample, holdout: Holdout) -> dict[str, Any]:
    """Compare the baselines by absolute error, outside the held-out cells and the masked cycles.

    Returns:
        The changes to the configuration: `baseline`, and `groups` with the best predictor of a year first.
    """
    window = sample.window
    config = window.config
    is_anomalous = np.isin(window.steps // config.season, config.anomalous_cycles)
    is_held_out = holdout.contains(window.row_series, window.steps)
    targets = np.where(is_anomalous | is_held_out, np.nan, sample.targets)

    def compute_error(forecast: Array) -> float:
        return float(nanmean(abs(targets - fill_nan(forecast, window.compute_baseline("level"))).ravel()))

    excluded = ["last_year"] if "smoothing" in config.families else ["last_year", "smoothing"]
    methods = [method for method in get_args(Baseline) if method not in excluded]
    errors = {method: compute_error(window.compute_baseline(method)) for method in methods}
    errors["level"] *= MAX_ERROR_RATIO
    groups = config.groups
    if "last_year" in config.families and config.steps_per_year:
        groups = sorted(groups, key=lambda name: compute_error(window.forecast_from_group(name)))
        errors["last_year"] = compute_error(window.forecast_from_last_year(groups))
    return {"baseline": min(errors, key=errors.__getitem__), "groups": groups}
