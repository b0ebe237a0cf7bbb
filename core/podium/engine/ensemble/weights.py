"""Optimizers of blend weights."""

from collections.abc import Callable

import numpy as np

from podium.arrays import Array, softmax
from podium.examples import ScoreFunction

BAG_COUNT = 6
LINE_SEARCH_STEP_SIZES = 0.4 ** np.arange(1, 5)


def fit_greedy_weights(
    predictions: Array,
    loss: ScoreFunction,
    steps: int = 30,
    is_feasible: Callable[[Array], bool] | None = None,
) -> Array:
    """Run Caruana's ensemble selection: repeatedly add, with replacement, the member that helps most.

    Args:
        predictions: [members, N, width].
        loss: Scores a blend [N, width]. Lower is better.
        steps: The maximum number of additions.
        is_feasible: Returns whether the members with the given indexes may be exported together.

    Returns:
        [members], non-negative weights that sum to 1, or zeros if no member is feasible.

    >>> fit_greedy_weights(np.array([[[-1.0]], [[1.0]], [[9.0]]]), lambda blend: abs(blend.item()))
    array([0.5, 0.5, 0. ])
    """
    counts = np.zeros(len(predictions))
    total = np.zeros_like(predictions[0])
    best_weights = counts
    best_loss = np.inf
    best_step = 0
    for step in range(1, steps + 1):
        selected = np.flatnonzero(counts)
        candidates = [
            index
            for index in range(len(counts))
            if not is_feasible or is_feasible(np.union1d(selected, [index]))
        ]
        if not candidates or step > 2 * best_step + 6:
            break
        step_loss, member = min((loss((total + predictions[index]) / step), index) for index in candidates)
        total = total + predictions[member]
        counts[member] += 1
        if step == 1 or step_loss < best_loss - 1e-12:
            best_weights = counts / step
            best_loss = step_loss
            best_step = step
    return best_weights


def fit_bagged_weights(predictions: Array, loss: ScoreFunction) -> Array:
    """Average `fit_greedy_weights` over random subsets of the members, which is more stable on few rows.

    Args:
        predictions: [members, N, width].
        loss: Scores a blend [N, width].

    Returns:
        [members], non-negative weights that sum to 1.
    """
    weights = fit_greedy_weights(predictions, loss)
    if len(predictions) < 4:
        return weights
    rng = np.random.default_rng(0)
    for _ in range(BAG_COUNT - 1):
        bag = rng.permutation(len(predictions))[: int(np.ceil(0.7 * len(predictions)))]
        weights[bag] += fit_greedy_weights(predictions[bag], loss, steps=15)
    return weights / BAG_COUNT


def fit_convex_weights(predictions: Array, loss: ScoreFunction, initial_weights: Array) -> Array:
    """Refine weights by line searches towards and away from each member. `loss` needs no gradient.

    Args:
        predictions: [members, N, width].
        loss: Scores a blend [N, width].
        initial_weights: [members].

    Returns:
        [members], non-negative weights that sum to 1.
    """
    weights = initial_weights.copy()
    blend = np.tensordot(initial_weights, predictions, 1)
    best_loss = loss(blend)
    for step_size in LINE_SEARCH_STEP_SIZES:
        for member in np.tile(np.arange(len(weights)), 2):
            backward_step = min(step_size, weights[member] / max(1 - weights[member], 1e-9))
            for step in (step_size, -backward_step) if 0 < weights[member] < 1 else (step_size,):
                candidate = (1 - step) * blend + step * predictions[member]
                if (candidate_loss := loss(candidate)) < best_loss - 1e-12:
                    blend = candidate
                    best_loss = candidate_loss
                    weights = (1 - step) * weights
                    weights[member] += step
                    break
    weights = np.where(weights > 1e-9, weights, 0)
    # A sum short of 1 would shift the predictions of a target with a large offset.
    return weights / weights.sum()


def fit_log_pool_weights(
    logits: Array, target: Array, sample_weight: Array, initial_weights: Array, penalty: float
) -> Array:
    """Minimize the log loss of a weighted sum of log-probabilities, by Newton's method.

    SciPy's L-BFGS-B takes up to twice as long on large inputs, and its import alone would use most of the
    time reserved for blending.

    Args:
        logits: [members, N, classes], log-probabilities.
        target: [N], class indexes.
        sample_weight: [N], summing to 1.
        initial_weights: [members].
        penalty: The L2 penalty on the distance from `initial_weights`.

    Returns:
        [members], non-negative weights. Their sum is unconstrained, which calibrates the blend.
    """
    weights = initial_weights.copy()
    target_logits = logits[:, np.arange(len(target)), target] @ sample_weight
    for _ in range(8):
        probabilities = softmax(np.tensordot(weights, logits, 1))
        means = np.einsum("mnk,nk->mn", logits, probabilities)
        gradient = means @ sample_weight - target_logits + penalty * (weights - initial_weights)
        deviations = (logits - means[:, :, None]) * np.sqrt(probabilities * sample_weight[:, None])
        deviations = deviations.reshape(len(weights), -1)
        hessian = deviations @ deviations.T + (penalty + 1e-9) * np.eye(len(weights))
        previous = weights.copy()
        for member in np.tile(np.arange(len(weights)), 60):
            derivative = gradient[member] + hessian[member] @ (weights - previous)
            weights[member] = max(0, weights[member] - derivative / hessian[member, member])
        if np.abs(weights - previous).max() < 3e-3:
            break
    return weights
