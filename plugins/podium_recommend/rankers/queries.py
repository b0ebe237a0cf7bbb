"""Per-query helpers that the rankers share."""

import numpy as np

from podium.arrays import Array, find_runs
from podium.examples import Examples
from podium.models import Data


def explain_unsuitable(examples: Examples) -> str | None:
    """Return why a ranker cannot train on `examples`, or None for a recommend task."""
    return None if examples.task.kind == "recommend" else 'it ranks the candidates of kind = "recommend"'


def compute_log_sum_exp(scores: Array, query: Array) -> Array:
    """Return the [Q] log-sum-exp of each query's scores.

    Args:
        scores: [N] candidate scores.
        query: [N] each candidate's query, with equal values adjacent.
    """
    starts, sizes = find_runs(query)
    maxima = np.maximum.reduceat(scores, starts)
    shifted = scores - np.repeat(maxima, sizes)
    return maxima + np.log(np.add.reduceat(np.exp(shifted), starts))


def select_answered_queries(data: Data, negatives: float = np.inf, seed: int = 0) -> tuple[Data, Array]:
    """Select the queries whose true item was retrieved, and subsample their negatives.

    Args:
        data: The training rows.
        negatives: The expected number of negative candidates to keep per query.
        seed: The seed of the subsample.

    Returns:
        The selected rows (all of `data` if no query qualifies), and each row's query.
    """
    assert data.examples.query is not None
    query = data.examples.query[data.rows]
    is_sampled = np.random.default_rng(seed).random(len(query)) < negatives / data.examples.fan_out
    kept = np.isin(query, query[data.y > 0]) & (is_sampled | (data.y > 0))
    return (data.take(kept), query[kept]) if kept.any() else (data, query)


def spread_answer_weights(data: Data, query: Array) -> Array | None:
    """Return for each of N rows the mean weight of its query's true items, or None without weights.

    Args:
        data: The rows from `select_answered_queries`.
        query: [N] each row's query, with equal values adjacent.
    """
    if data.weight is None or not data.y.any():
        return data.weight
    starts, sizes = find_runs(query)
    return np.repeat(np.add.reduceat(data.weight * data.y, starts) / np.add.reduceat(data.y, starts), sizes)
