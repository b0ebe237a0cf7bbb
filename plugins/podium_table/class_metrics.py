"""Further metrics of classification. Each accepts row weights, and returns NaN where it is undefined.

Throughout, `truth` is [N] class indices and `weight` is [N] row weights.
"""

from dataclasses import replace

import numpy as np

from podium.arrays import Array
from podium.metrics import Metric
from podium_table.metrics import ACCURACY, MAP, accuracy, auc, compute_mean


def qwk(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return Cohen's kappa with quadratic weights, for [N] predicted class indices `prediction`.

    >>> qwk(np.array([0, 1, 2, 2]), np.array([0, 1, 2, 1]))
    0.8
    """
    truth_mean = compute_mean(truth, weight)
    prediction_mean = compute_mean(prediction, weight)
    variances = compute_mean((truth - truth_mean) ** 2 + (prediction - prediction_mean) ** 2, weight)
    chance_error = variances + (truth_mean - prediction_mean) ** 2
    return 1 - compute_mean((truth - prediction) ** 2, weight) / chance_error if chance_error else np.nan


def mcc(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the Matthews correlation of [N] class indices `prediction`, or 0 if either side is constant."""
    correct, actual, predicted = _count_classes(truth, prediction, weight)
    total = actual.sum()
    variances = (actual @ (total - actual)) * (predicted @ (predicted.sum() - predicted))
    return float((correct.sum() * total - actual @ predicted) / variances**0.5) if variances > 0 else 0.0


def balanced_accuracy(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the mean recall of the classes in `truth`, for [N] predicted class indices `prediction`."""
    correct, actual, _ = _count_classes(truth, prediction, weight)
    return compute_mean(correct[actual > 0] / actual[actual > 0], None)


def f1_macro(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the mean F1 score of the classes that occur in `truth` or in the [N] indices `prediction`."""
    return compute_mean(_compute_f1_scores(truth, prediction, weight)[0], None)


def f1_weighted(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the classes' F1 scores for [N] class indices `prediction`, weighted by their true counts."""
    return compute_mean(*_compute_f1_scores(truth, prediction, weight))


def average_precision(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the area under the stepwise precision-recall curve.

    Args:
        truth: [N] class indices.
        prediction: [N] scores of class 1, or [N, K] scores, for the mean over the classes in `truth`.
        weight: [N] row weights.
    """
    if prediction.ndim == 2:
        scores = [average_precision(truth == k, prediction[:, int(k)], weight) for k in np.unique(truth)]
        return float(np.mean(scores))
    ranks = np.unique(-prediction, return_inverse=True)[1]
    weight = np.ones(len(truth)) if weight is None else weight
    positive = np.bincount(ranks, weight * truth)
    selected = np.cumsum(np.bincount(ranks, weight))
    return compute_mean(np.cumsum(positive) / np.where(selected > 0, selected, 1), positive)


def gini(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the normalized Gini coefficient, which is 2 * `auc` - 1 for the same arguments."""
    return 2 * auc(truth, prediction, weight) - 1


def brier(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the mean squared error of probabilities: [N] of class 1, or [N, K] summed over the classes."""
    if prediction.ndim == 1:
        return compute_mean((truth - prediction) ** 2, weight)
    is_true = truth[:, None] == np.arange(prediction.shape[1])
    return compute_mean(((prediction - is_true) ** 2).sum(axis=1), weight)


def label_average_precision(truth: Array, prediction: Array, k: int, weight: Array | None = None) -> float:
    """Return MAP@`k` for one true class a row: the mean of 1 / its rank, which is 0 below rank `k`.

    Args:
        truth: [N] class indices.
        prediction: [N] probabilities of class 1, or [N, K] scores, with NaN for a class that is not ranked.
            Of tied classes, the one with the lower index ranks first.
        k: The rank cutoff.
        weight: [N] row weights.
    """
    scores = np.column_stack([1 - prediction, prediction]) if prediction.ndim == 1 else prediction
    indices = truth.astype(int)[:, None]
    true_scores = np.take_along_axis(scores, indices, axis=1)
    is_ahead = (scores > true_scores) | ((scores == true_scores) & (np.arange(scores.shape[1]) < indices))
    ranks = 1 + is_ahead.sum(axis=1)
    return compute_mean(((ranks <= k) & ~np.isnan(true_scores[:, 0])) / ranks, weight)


def _count_classes(truth: Array, prediction: Array, weight: Array | None) -> tuple[Array, Array, Array]:
    """Return each class's weight of correct rows, of true rows and of predicted rows."""
    truth = truth.astype(int)
    prediction = prediction.astype(int)
    weight = np.ones(len(truth)) if weight is None else weight
    class_count = max(truth.max(), prediction.max()) + 1
    return (
        np.bincount(truth, weight * (truth == prediction), class_count),
        np.bincount(truth, weight, class_count),
        np.bincount(prediction, weight, class_count),
    )


def _compute_f1_scores(truth: Array, prediction: Array, weight: Array | None) -> tuple[Array, Array]:
    """Return the F1 score and the true weight of each class that occurs."""
    correct, actual, predicted = _count_classes(truth, prediction, weight)
    occurs = actual + predicted > 0
    return 2 * correct[occurs] / (actual + predicted)[occurs], actual[occurs]


QWK = replace(ACCURACY, function=qwk, postprocess="cut_points")
MCC = replace(ACCURACY, function=mcc)
BALANCED_ACCURACY = replace(ACCURACY, function=balanced_accuracy)
F1_MACRO = replace(ACCURACY, function=f1_macro)
F1_MICRO = replace(ACCURACY, function=accuracy)
F1_WEIGHTED = replace(ACCURACY, function=f1_weighted)
AVERAGE_PRECISION = Metric(average_precision, "probability", greater_is_better=True, loss="logloss")
GINI = Metric(gini, "probability", greater_is_better=True, loss="auc")
BRIER = Metric(brier, "probability", loss="logloss")
LABEL_MAP = Metric(
    label_average_precision, "probability", greater_is_better=True, loss="logloss", postprocess="top_k"
)
QUERY_OR_LABEL_MAP = replace(MAP, without_query=LABEL_MAP)
