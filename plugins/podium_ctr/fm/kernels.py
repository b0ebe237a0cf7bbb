"""The compiled training loop of FFM, of which FM is the case with a single field.

libffm visits each pair of features, k floats at a time. Here a row's vectors are first summed by field:
`pooled[f, g]` is the sum of field f's vectors for field g. The score is then half the dot product of
`pooled` with its transpose, minus each feature's self-interaction, and a feature's gradient is one row
of that transpose. So every loop runs over contiguous memory, 16 floats at a time.
"""

import numpy as np
from numba import njit

from podium.arrays import Array
from podium_ctr.fm.simd import (
    divide_by_sqrt,
    enable_approximate_sqrt,
    load_vector,
    prefetch,
    store_vector,
    sum_lanes,
)

CACHE_LINE = 16
"""In floats. A feature's row of vectors is padded to a multiple of it."""
_LINE = (0,) * CACHE_LINE

type Size = tuple[int, ...]
"""A tuple with the length of a feature's vector, so that the loop is compiled for that length."""

_compiled = njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
_inlined = njit(forceinline=True, fastmath=True, error_model="numpy", no_cpython_wrapper=True)


@_inlined
def _pool_feature(
    pooled: Array, latent: Array, feature_id: int, next_id: int, field: int, size: Size, x: float
) -> float:
    """Add a feature's vectors to its field's sums, and return its self-interaction."""
    for j in range(0, pooled.shape[1], CACHE_LINE):
        prefetch(latent, next_id, j)
        store_vector(
            pooled,
            field,
            j,
            load_vector(pooled, field, j, _LINE) + load_vector(latent, feature_id, j, _LINE) * x,
        )
    vector = load_vector(latent, feature_id, field * len(size), size) * x
    return sum_lanes(vector * vector)


@_inlined
def _transpose_and_dot(pooled: Array, transposed: Array, size: Size) -> float:
    """Write the transpose of `pooled` to `transposed`, and return the dot product of the two."""
    k = len(size)
    product = load_vector(pooled, 0, 0, size) * 0
    for f in range(len(pooled)):
        across = load_vector(pooled, 0, 0, size) * 0
        for g in range(f):
            first = load_vector(pooled, f, g * k, size)
            second = load_vector(pooled, g, f * k, size)
            store_vector(transposed, f, g * k, second)
            store_vector(transposed, g, f * k, first)
            across = across + first * second
        within = load_vector(pooled, f, f * k, size)
        product = product + across * 2 + within * within
    return sum_lanes(product)


@_inlined
def _apply_adagrad(
    latent: Array,
    feature_id: int,
    next_id: int,
    transposed: Array,
    field: int,
    gradient_scale: float,
    rate: float,
    penalty: float,
) -> None:
    """Update the vectors of one feature with AdaGrad."""
    width = transposed.shape[1]
    for j in range(0, width, CACHE_LINE):
        prefetch(latent, next_id, width + j)
        weights = load_vector(latent, feature_id, j, _LINE)
        gradient = weights * penalty + load_vector(transposed, field, j, _LINE) * gradient_scale
        squares = load_vector(latent, feature_id, width + j, _LINE) + gradient * gradient
        store_vector(latent, feature_id, width + j, squares)
        store_vector(latent, feature_id, j, weights - divide_by_sqrt(gradient * rate, squares))


@_compiled
def score_and_update(
    ids: Array,
    values: Array,
    labels: Array,
    order: Array,
    field_indices: Array,
    latent: Array,
    linear: Array,
    field_count: int,
    size: Size,
    intercept: float,
    rate: float,
    penalty: float,
    is_logistic: bool,
    scores: Array,
) -> None:
    """Score rows and, unless `rate` is 0, take an AdaGrad step on each. Threads may share the weights.

    Args:
        ids: Feature ids, int32 [N, S].
        values: Feature values, float32 [N, S], with 0 in unused slots.
        labels: Targets and row weights, float32 [N, 2].
        order: The row indices to process.
        field_indices: The field of each feature id [V].
        latent: [V, 2 * W]: the vectors, then their sums of squared gradients. Updated in place.
        linear: [V, 2]: the linear weight and its sum of squared gradients. Updated in place.
        field_count: The number of fields, which is 1 for FM.
        size: A tuple of length k.
        intercept: The constant term of the score.
        rate: The learning rate.
        penalty: The L2 penalty.
        is_logistic: Whether the loss is log loss rather than squared error.
        scores: The output [N]: each row's score before its update.
    """
    enable_approximate_sqrt()
    pooled = np.zeros((field_count, latent.shape[1] // 2), np.float32)
    transposed = np.zeros_like(pooled)
    last = len(order) - 1
    for step in range(len(order)):
        row = order[step]
        next_row = order[min(step + 1, last)]
        prefetch_row = order[min(step + 2, last)]
        prefetch(labels, prefetch_row, 0)
        for slot in range(0, ids.shape[1] + CACHE_LINE, CACHE_LINE):
            prefetch(ids, prefetch_row, slot)
            prefetch(values, prefetch_row, slot)
        pooled.fill(0)
        score = intercept
        for slot in range(ids.shape[1]):
            feature_id = ids[row, slot]
            x = values[row, slot]
            if x:
                self_interaction = _pool_feature(
                    pooled, latent, feature_id, ids[next_row, slot], field_indices[feature_id], size, x
                )
                score += x * linear[feature_id, 0] - self_interaction / 2
        score += _transpose_and_dot(pooled, transposed, size) / 2
        scores[row] = score
        mean = 1 / (1 + np.exp(-min(max(score, -30), 30))) if is_logistic else score
        error = np.float32((mean - labels[row, 0]) * labels[row, 1])
        for slot in range(ids.shape[1] if rate else 0):
            feature_id = ids[row, slot]
            x = values[row, slot]
            if x:
                field = field_indices[feature_id]
                field_offset = field_indices[feature_id] * len(size)
                other_features = (
                    load_vector(pooled, field, field_offset, size)
                    - load_vector(latent, feature_id, field_offset, size) * x
                )
                store_vector(transposed, field, field_offset, other_features)
                prefetch(linear, ids[next_row, slot], 0)
                _apply_adagrad(
                    latent, feature_id, ids[next_row, slot], transposed, field, error * x, rate, penalty
                )
                gradient = penalty * linear[feature_id, 0] + error * x
                linear[feature_id, 1] += gradient * gradient
                linear[feature_id, 0] -= rate * gradient / np.sqrt(linear[feature_id, 1])
