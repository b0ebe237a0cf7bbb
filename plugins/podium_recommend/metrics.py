"""Metrics of recommended lists, for Q queries that have T true items in total.

A metric function takes `ranks` first, and any of the other arguments by name:

    ranks: [T] the zero-based rank of each true item, or infinity if it was not retrieved.
    queries: [T] the query of each true item, ascending. With one true item per query, T equals Q.
    k: The list length.
    degrees: [T] the click counts of the true items.
    lists: [Q, k] the recommended item numbers, padded with -1.
    counts: [I] the click count of every item.
"""

from collections.abc import Callable

import numpy as np

from podium.arrays import Array
from podium.metrics import Metric

type Accuracy = Callable[[Array, int, Array | None], float]


def _list_hits(ranks: Array, k: int, queries: Array | None) -> tuple[Array, Array, Array, int]:
    """Describe the H true items whose rank is below `k`. With `queries` None, each is its own query.

    Returns:
        [H] their ranks, [H] the number of hits before each in its list, [H] the number of true items of
        each one's query, and the number of queries.
    """
    if queries is None:
        queries = np.arange(len(ranks))
    true_counts = np.bincount(queries)
    hits = np.flatnonzero(ranks < k)
    hit_queries, hit_ranks = np.divmod(np.sort(queries[hits] * k + ranks[hits].astype(np.int64)), k)
    indices = np.arange(len(hits))
    first_indices = np.maximum.accumulate(indices * (np.diff(hit_queries, prepend=-1) != 0))
    return hit_ranks, indices - first_indices, true_counts[hit_queries], max(int((true_counts > 0).sum()), 1)


def ndcg(ranks: Array, k: int, queries: Array | None = None) -> float:
    """Return the mean normalized discounted cumulative gain of `ranks` at depth `k`, over `queries`.

    >>> ndcg(np.array([0, 2, np.inf]), k=3)
    0.5
    """
    hit_ranks, _, true_counts, query_count = _list_hits(ranks, k, queries)
    gains = 1 / np.log2(np.arange(k) + 2)
    return float(np.sum(gains[hit_ranks] / gains.cumsum()[np.minimum(true_counts, k) - 1]) / query_count)


def hit(ranks: Array, k: int, queries: Array | None = None) -> float:
    """Return the fraction of `queries` with one of `ranks` below `k`."""
    _, earlier_counts, _, query_count = _list_hits(ranks, k, queries)
    return float(np.sum(earlier_counts == 0) / query_count)


def recall(ranks: Array, k: int, queries: Array | None = None) -> float:
    """Return the mean over `queries` of the fraction of their `ranks` that are below `k`."""
    _, _, true_counts, query_count = _list_hits(ranks, k, queries)
    return float(np.sum(1 / true_counts) / query_count)


def mrr(ranks: Array, k: int, queries: Array | None = None) -> float:
    """Return the mean over `queries` of the reciprocal of their best of `ranks`, at depth `k`."""
    hit_ranks, earlier_counts, _, query_count = _list_hits(ranks, k, queries)
    return float(np.sum((earlier_counts == 0) / (hit_ranks + 1)) / query_count)


def mean_average_precision(ranks: Array, k: int, queries: Array | None = None) -> float:
    """Return the MAP of `ranks` over `queries`. A query's divisor is its true item count, at most `k`.

    >>> mean_average_precision(np.array([0, 3, np.inf]), k=4, queries=np.array([0, 0, 0]))
    0.5
    """
    hit_ranks, earlier_counts, true_counts, query_count = _list_hits(ranks, k, queries)
    return float(np.sum((earlier_counts + 1) / (hit_ranks + 1) / np.minimum(true_counts, k)) / query_count)


def coverage(ranks: Array, lists: Array, counts: Array) -> float:
    """Return the fraction of the items in `counts` that occur in `lists`. `ranks` is unused."""
    return len(np.unique(lists[lists >= 0])) / len(counts)


def popularity(ranks: Array, lists: Array, counts: Array) -> float:
    """Return the mean of `counts` over the items in `lists`. `ranks` is unused."""
    return float(counts[lists[lists >= 0]].mean())


def compute_rare_limit(degrees: Array) -> int:
    """Return the upper median of `degrees`: the largest degree that counts as rare."""
    return int(np.partition(degrees, len(degrees) // 2)[len(degrees) // 2])


def make_rank_metric(function: Callable[..., float]) -> Metric:
    """Return `function`, which takes ranks, as a metric where greater is better."""
    return Metric(function, takes="rank", greater_is_better=True, loss="rank")


def make_rare_half_metric(accuracy: Accuracy) -> Metric:
    """Return a metric that applies `accuracy` only to the true items that are rare."""

    def score_rare_items(ranks: Array, degrees: Array, k: int, queries: Array | None = None) -> float:
        is_rare = degrees <= compute_rare_limit(degrees)
        return accuracy(ranks[is_rare], k, None if queries is None else queries[is_rare])

    return make_rank_metric(score_rare_items)


NDCG = make_rank_metric(ndcg)
HIT = make_rank_metric(hit)
MRR = make_rank_metric(mrr)
MAP = make_rank_metric(mean_average_precision)
RECALL = make_rank_metric(recall)
COVERAGE = make_rank_metric(coverage)
NDCG_HALF, HIT_HALF, MRR_HALF, MAP_HALF, RECALL_HALF = map(
    make_rare_half_metric, (ndcg, hit, mrr, mean_average_precision, recall)
)
POPULARITY = Metric(popularity, takes="rank", loss="rank")
