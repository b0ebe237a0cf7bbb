"""The built-in metrics. Each accepts row weights, and returns NaN where it is undefined."""

import numpy as np

from podium.arrays import Array, find_runs
from podium.metrics import Metric

EPSILON = 1e-15


def auc(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the area under the ROC curve: for over two classes, the mean one-vs-rest area of those present.

    Args:
        truth: [N] class indices.
        prediction: [N] scores of class 1, or [N, K] scores of each class.
        weight: [N] row weights.

    >>> auc(np.array([0, 1, 0, 1]), np.array([0.1, 0.3, 0.4, 0.8]))
    0.75
    """
    if prediction.ndim == 2:
        return float(np.mean([auc(truth == k, prediction[:, int(k)], weight) for k in np.unique(truth)]))
    order = np.argsort(prediction)
    tie_starts = np.flatnonzero(np.diff(prediction[order], prepend=-np.inf))
    sorted_weight = np.ones(len(order)) if weight is None else weight[order]
    positive = np.add.reduceat(sorted_weight * truth[order], tie_starts)
    negative = np.add.reduceat(sorted_weight, tie_starts) - positive
    pair_weight = positive.sum() * negative.sum()
    return float(positive @ (np.cumsum(negative) - negative / 2) / pair_weight) if pair_weight else np.nan


def logloss(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the mean negative log-probability of the true class, in nats.

    Args:
        truth: [N] class indices.
        prediction: [N] probabilities of class 1, or [N, K] probabilities of each class.
        weight: [N] row weights.
    """
    if prediction.ndim == 2:
        probability = prediction[np.arange(len(truth)), truth.astype(int)]
    else:
        probability = np.where(truth, prediction, 1 - prediction)
    return -compute_mean(np.log(np.maximum(probability, EPSILON)), weight)


def accuracy(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the `weight`ed fraction of rows whose class indices `truth` and `prediction`, [N], are equal."""
    return compute_mean(truth == prediction, weight)


def f1(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the F1 score of class 1 for two classes, and otherwise the macro average.

    Args:
        truth: [N] class indices.
        prediction: [N] predicted class indices.
        weight: [N] row weights.
    """
    truth = truth.astype(int)
    class_count = max(int(truth.max()), int(prediction.max()), 1) + 1
    weight = np.ones(len(truth)) if weight is None else weight
    true_positives = np.bincount(truth, weight * (truth == prediction), class_count)
    totals = np.bincount(truth, weight, class_count) + np.bincount(prediction, weight, class_count)
    scores = 2 * true_positives / np.maximum(totals, EPSILON)
    return float(scores[1] if class_count == 2 else scores[totals > 0].mean())


def rmse(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the root mean squared error of `prediction` against `truth`. All arrays have shape [N]."""
    return compute_mean((truth - prediction) ** 2, weight) ** 0.5


def rmsle(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the `rmse` of log(1 + x), with a negative `prediction` clipped to 0. Arrays have shape [N]."""
    return rmse(np.log1p(truth), np.log1p(np.maximum(prediction, 0)), weight)


def mae(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the mean absolute error of `prediction` against `truth`. All arrays have shape [N]."""
    return compute_mean(np.abs(truth - prediction), weight)


def mape(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the mean of |1 - `prediction` / `truth`| over rows whose `truth` is not 0. Arrays are [N]."""
    is_nonzero = truth != 0
    errors = np.abs(1 - prediction[is_nonzero] / truth[is_nonzero])
    return compute_mean(errors, None if weight is None else weight[is_nonzero])


def smape(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the symmetric relative error of `prediction`, in [0, 2], with 0/0 as 0. Arrays are [N]."""
    errors = 2 * np.abs(truth - prediction) / np.maximum(np.abs(truth) + np.abs(prediction), 1e-300)
    return compute_mean(errors, weight)


def ndcg(truth: Array, prediction: Array, query: Array, k: int, weight: Array | None = None) -> float:
    """Return the mean over queries of DCG@k divided by the ideal DCG@k.

    A row's gain is 2^truth - 1 (0 for a negative grade), and its discount 1 / log2(rank + 1), with ranks
    from 1. Rows with tied scores get their mean gain. Queries without a positive grade are excluded.
    On the others, this equals `sklearn.metrics.ndcg_score(2**truth - 1, prediction, k=k)`.

    Args:
        truth: [N] relevance grades.
        prediction: [N] scores. The highest ranks first.
        query: [N] query ids, integers from 0.
        k: The rank cutoff.
        weight: [N] row weights. A query has the weight of its first row.
    """

    def compute_dcg(scores: Array) -> Array:
        order, starts, ranks = _rank_within_queries(scores, query)
        tie_starts = np.flatnonzero((ranks == 0) | (scores[order] != np.roll(scores[order], 1)))
        tie_sizes = np.diff(tie_starts, append=len(order))
        gains = np.add.reduceat(2.0 ** np.maximum(truth[order], 0) - 1, tie_starts) / tie_sizes
        return np.add.reduceat(np.repeat(gains, tie_sizes) / np.log2(ranks + 2) * (ranks < k), starts)

    return _average_over_queries(compute_dcg(prediction), compute_dcg(truth), query, weight)


def mean_average_precision(
    truth: Array, prediction: Array, query: Array, k: int, weight: Array | None = None
) -> float:
    """Return the mean over queries of AP@`k`. Queries with no relevant row are excluded.

    Args:
        truth: [N] relevance grades. A row with a positive grade is relevant.
        prediction: [N] scores. The highest ranks first.
        query: [N] query ids, integers from 0.
        k: The rank cutoff.
        weight: [N] row weights. A query has the weight of its first row.
    """
    order, starts, ranks = _rank_within_queries(prediction, query)
    hits = (truth[order] > 0).astype(int)
    cumulative_hits = np.cumsum(hits)
    cumulative_hits -= (cumulative_hits - hits)[np.arange(len(hits)) - ranks]
    precision = np.add.reduceat(hits * cumulative_hits / (ranks + 1) * (ranks < k), starts)
    return _average_over_queries(precision, np.minimum(np.add.reduceat(hits, starts), k), query, weight)


def _rank_within_queries(scores: Array, query: Array) -> tuple[Array, Array, Array]:
    """Return the row order by query and descending score, each query's start, and each rank from 0."""
    # A fixed pseudo-random order breaks ties, so that the file's row order cannot raise the score.
    tie_breaker = np.arange(len(scores), dtype=np.uint32) * np.uint32(2_654_435_761)
    order = np.lexsort((tie_breaker, -scores, query))
    starts, sizes = find_runs(query[order])
    return order, starts, np.arange(len(order)) - np.repeat(starts, sizes)


def _average_over_queries(actual: Array, ideal: Array, query: Array, weight: Array | None) -> float:
    is_scored = ideal > 0
    query_weight = None if weight is None else weight[np.unique(query, return_index=True)[1]][is_scored]
    return compute_mean(actual[is_scored] / ideal[is_scored], query_weight)


def compute_mean(values: Array, weight: Array | None) -> float:
    """Return the mean of `values` [N] under `weight` [N], or NaN if the total weight is 0."""
    total = len(values) if weight is None else weight.sum()
    return float((values.sum() if weight is None else values @ weight) / total) if total else np.nan


AUC = Metric(auc, "probability", greater_is_better=True, loss="auc")
LOGLOSS = Metric(logloss, "probability", loss="logloss")
ACCURACY = Metric(accuracy, "label", greater_is_better=True, loss="logloss")
F1 = Metric(f1, "label", greater_is_better=True, loss="logloss")
RMSE = Metric(rmse)
RMSLE = Metric(rmsle, log_target=True)
MAE = Metric(mae, loss="l1")
MAPE = Metric(mape, loss="l1", relative=True)
SMAPE = Metric(smape, loss="l1", log_target=True)
NDCG = Metric(ndcg, "rank", greater_is_better=True, loss="rank")
MAP = Metric(mean_average_precision, "rank", greater_is_better=True, loss="rank")
