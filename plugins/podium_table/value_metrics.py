"""Further metrics of regression. Each returns NaN where it is undefined.

Throughout, `truth` and `prediction` are [N] values, and `weight` is [N] row weights.
"""

import numpy as np

from podium.arrays import Array, compute_pinball_losses
from podium.expressions import Expr, maximum
from podium.metrics import Metric
from podium_table.metrics import EPSILON, compute_mean, mae

MIN_PREDICTION_FRACTION = 1e-3
"""A deviance is infinite at 0, so predictions are at least this fraction of the mean target."""


def mse(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the mean squared error of `prediction` against `truth`."""
    return compute_mean((truth - prediction) ** 2, weight)


def r2(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the fraction of the variance of `truth` that `prediction` explains."""
    variance = compute_mean((truth - compute_mean(truth, weight)) ** 2, weight)
    return 1 - mse(truth, prediction, weight) / variance if np.ptp(truth) and variance else np.nan


def median_absolute_error(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the weighted median of |`truth` - `prediction`|: with an even split, the mean of two errors."""
    errors = np.abs(truth - prediction)
    if weight is None:
        return float(np.median(errors))
    if not weight.any():
        return np.nan
    lower, negated_upper = (
        np.quantile(x, 0.5, weights=weight, method="inverted_cdf") for x in (errors, -errors)
    )
    return float(lower - negated_upper) / 2


def pinball(truth: Array, prediction: Array, weight: Array | None = None, quantile: float = 0.5) -> float:
    """Return the mean pinball loss of `prediction` as the level `quantile` of `truth`.

    >>> pinball(np.array([2.0]), np.array([1.0]), quantile=0.9)
    0.9
    """
    errors = truth - prediction
    return compute_mean(compute_pinball_losses(errors, quantile), weight)


def poisson(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the mean Poisson deviance. `truth` must not be negative, and `prediction` is clipped above 0."""
    prediction = np.maximum(prediction, EPSILON)
    log_ratios = np.log(np.where(truth > 0, truth / prediction, 1))
    return 2 * compute_mean(truth * log_ratios - truth + prediction, weight)


def tweedie(
    truth: Array, prediction: Array, weight: Array | None = None, variance_power: float = 1.5
) -> float:
    """Return the mean Tweedie deviance for a `variance_power` in (1, 2), with the ranges of `poisson`."""
    prediction = np.maximum(prediction, EPSILON)
    first, second = 1 - variance_power, 2 - variance_power
    deviances = (
        truth**second / (first * second) - truth * prediction**first / first + prediction**second / second
    )
    return 2 * compute_mean(deviances, weight)


def pearson(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the linear correlation of `truth` and `prediction`, or 0 if `prediction` is constant."""
    if not np.ptp(truth):
        return np.nan
    x = truth - compute_mean(truth, weight)
    y = prediction - compute_mean(prediction, weight)
    scale = (compute_mean(x**2, weight) * compute_mean(y**2, weight)) ** 0.5
    return compute_mean(x * y, weight) / scale if np.ptp(prediction) and scale else 0.0


def spearman(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return `pearson` of the ranks of `truth` and `prediction`. Tied values share their mean rank."""
    return pearson(_compute_ranks(truth, weight), _compute_ranks(prediction, weight), weight)


def _compute_ranks(values: Array, weight: Array | None) -> Array:
    indices = np.unique(values, return_inverse=True)[1]
    counts = np.bincount(indices, weight)
    return (np.cumsum(counts) - counts / 2)[indices]


def _clip_to_positive(prediction: Expr, truth: Array, out_of_fold: Array) -> Expr:
    return maximum(prediction, MIN_PREDICTION_FRACTION * float(truth.mean()))


MSE = Metric(mse)
R2 = Metric(r2, greater_is_better=True)
MEDIAN_ABSOLUTE_ERROR = Metric(median_absolute_error, loss="l1")
WMAE = Metric(mae, loss="l1")
PINBALL = Metric(pinball, loss="quantile")
POISSON = Metric(poisson, loss="poisson", postprocess=_clip_to_positive)
TWEEDIE = Metric(tweedie, loss="tweedie", postprocess=_clip_to_positive)
PEARSON = Metric(pearson, greater_is_better=True)
SPEARMAN = Metric(spearman, greater_is_better=True, rank_target=True)
