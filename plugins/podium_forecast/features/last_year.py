"""Forecasts from the previous year, with moving holidays matched, for daily and weekly series."""

from dataclasses import dataclass

import numpy as np

from podium.arrays import Array
from podium_forecast.data.nan_statistics import fill_nan, nanmean

RECENT_DAYS = 91
MAX_GROWTH = 2.0
GROWTH_DAMPING = 0.75
"""The exponent of the latest year-on-year ratio, which includes noise."""


@dataclass(frozen=True)
class YearComparison:
    """Some origins' series or groups, in the latest steps and a year earlier.

    Attributes:
        recent: [targets, origins, steps] The values before each anchor.
        growth: [targets, origins] The damped ratio of `recent` to its comparable steps; 1 if unknown.
        year_ago: [targets, rows] The value at each row's comparable step.
    """

    recent: Array
    growth: Array
    year_ago: Array


def compute_growth(recent: Array, earlier: Array) -> Array:
    """Return the damped [...] ratio of [..., steps] `recent` to `earlier`, over the steps that both have."""
    count = np.isfinite(recent + earlier).sum(axis=-1)
    ratio = divide_means(recent, earlier).clip(1 / MAX_GROWTH, MAX_GROWTH)
    return fill_nan(ratio ** (GROWTH_DAMPING * count / (count + 1)), 1)


def divide_means(numerator: Array, denominator: Array) -> Array:
    """Return the [...] ratio of two [..., steps] arrays' means over shared steps, or NaN."""
    mean = nanmean(denominator + 0 * numerator)
    return nanmean(numerator + 0 * denominator) / np.where(mean > 0, mean, np.nan)
