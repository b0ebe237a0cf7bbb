"""The scale-free forecast metrics, and the naive errors that scale them."""

import numpy as np

from podium.arrays import Array, compute_pinball_losses
from podium.metrics import Metric
from podium_forecast.data.panel import Panel
from podium_forecast.data.series_store import SERIES, SeriesStore


def mase(
    truth: Array, prediction: Array, weight: Array | None = None, naive_error: Array | None = None
) -> float:
    """Return the mean absolute scaled error.

    Args:
        truth: [N] observed values.
        prediction: [N] forecasts.
        weight: [N] row weights.
        naive_error: [N] the mean absolute seasonal difference of each row's series. NaN excludes the row.

    >>> mase(np.array([10.0, 500.0]), np.array([11.0, 400.0]), naive_error=np.array([2.0, 50.0]))
    1.25
    """
    return _average_scaled_errors(truth - prediction, 1, weight, naive_error)


def rmsse(
    truth: Array, prediction: Array, weight: Array | None = None, naive_error: Array | None = None
) -> float:
    """Return the root mean squared scaled error, pooled over all series.

    Args:
        truth: [N] observed values.
        prediction: [N] forecasts.
        weight: [N] row weights.
        naive_error: [N] the root mean squared seasonal difference of each row's series. NaN excludes the row.
    """
    return _average_scaled_errors(truth - prediction, 2, weight, naive_error) ** 0.5


def wql(truth: Array, prediction: Array, weight: Array | None = None, level: float = 0.5) -> float:
    """Return the weighted quantile loss: twice the total pinball loss, divided by the total of |`truth`|.

    Args:
        truth: [N] observed values.
        prediction: [N] forecasts of the quantile.
        weight: [N] row weights.
        level: The quantile level. A point forecast is scored as the median.
    """
    weight = np.ones(len(truth)) if weight is None else weight
    errors = truth - prediction
    total = weight @ np.abs(truth)
    return float(2 * weight @ compute_pinball_losses(errors, level) / total) if total else np.nan


def _average_scaled_errors(errors: Array, power: int, weight: Array | None, scale: Array | None) -> float:
    losses = np.abs(errors if scale is None else errors / scale) ** power
    is_scored = np.ones(len(errors), bool) if scale is None else ~np.isnan(scale)
    weight = is_scored * (1.0 if weight is None else weight)
    return float(weight[is_scored] @ losses[is_scored] / weight.sum()) if weight.any() else np.nan


def compute_naive_errors(store: SeriesStore, metric: Metric) -> Array:
    """Compute the in-sample error of the seasonal naive forecast.

    Args:
        store: The training observations, with their season.
        metric: Its `loss` selects the mean absolute error ("l1") or the root mean squared error.

    Returns:
        [targets, series + 1] errors. A series with no two values a season apart uses adjacent values. The
        error is NaN where it is 0 or unknown, as for series -1.
    """
    power = 1 if metric.loss == "l1" else 2
    values = np.array([store.observations[target.name] for target in store.config.targets])
    panel = Panel.from_observations(len(store.names), store.observations[SERIES], store.steps, values)
    errors = np.full((len(values), len(store.names) + 1), np.nan)
    for lag in (1, store.config.season):
        differences = panel.values[:, :-1] - panel.read_values(panel.series, panel.steps - lag)
        for target_errors, losses in zip(errors, np.abs(differences) ** power, strict=True):
            series = panel.series[np.isfinite(losses)]
            totals = np.bincount(series, losses[np.isfinite(losses)], len(target_errors))
            counts = np.bincount(series, minlength=len(target_errors))
            np.divide(totals, counts, out=target_errors, where=counts > 0)
    return np.where(errors > 0, errors, np.nan) ** (1 / power)


MASE = Metric(mase, loss="l1")
RMSSE = Metric(rmsse)
WQL = Metric(wql, loss="l1")
