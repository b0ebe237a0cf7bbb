"""The numba kernels of the field-wise logistic or linear regression."""

import numpy as np
from numba import njit

from podium.arrays import Array

_compile_kernel = njit(cache=True, nogil=True, fastmath=True, error_model="numpy")

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@_compile_kernel
def update_table(
    codes: Array, table: Array, state: Array, y: Array, weight: Array, penalty: float, is_logistic: bool
) -> float:
    """Take one Newton step on a field's table. The Hessian is diagonal, since a row reads only one entry.

    Args:
        codes: [N] each row's index into `table`.
        table: [levels] the field's weights, updated in place.
        state: [N] each row's odds, which saves an `exp` per row, or its linear prediction. Updated in place.
        y: [N] targets.
        weight: [N] row weights.
        penalty: The L2 penalty.
        is_logistic: Whether the loss is logistic rather than squared.

    Returns:
        The effective number of parameters in `table`, under `penalty`.
    """
    sums = np.zeros((len(table), 2))
    for row in range(len(codes)):
        mean = state[row] / (1 + state[row]) if is_logistic else state[row]
        sums[codes[row], 0] += weight[row] * (y[row] - mean)
        sums[codes[row], 1] += weight[row] * (mean * (1 - mean) if is_logistic else 1.0)
    parameter_count = 0.0
    for code in range(len(table)):
        step = (sums[code, 0] - penalty * table[code]) / (sums[code, 1] + penalty)
        if is_logistic:
            step /= 1 + abs(step) / 2  # A full step overshoots where a class is rare.
        table[code] += step
        sums[code, 0] = np.exp(step) if is_logistic else step
        parameter_count += sums[code, 1] / (sums[code, 1] + penalty)
    for row in range(len(codes)):
        state[row] = state[row] * sums[codes[row], 0] if is_logistic else state[row] + sums[codes[row], 0]
    return parameter_count


@_compile_kernel
def score_candidates(
    codes: Array,
    candidates: Array,
    statistics: Array,
    train_count: int,
    valid_count: int,
    penalty: float,
    is_logistic: bool,
) -> Array:
    """Fit a hashed table for each candidate on top of fixed scores, and evaluate it on validation rows.

    Args:
        codes: [fields, M] field values.
        candidates: [C, 3] indices into `codes`.
        statistics: [5, M] each row's score, target, weight, weighted residual and Hessian.
        train_count: The number of leading rows to fit on.
        valid_count: The number of trailing rows to evaluate on.
        penalty: The L2 penalty.
        is_logistic: Whether the loss is logistic rather than squared.

    Returns:
        [C, 2] the negative gradient and the Hessian of the validation loss along each candidate's table.
    """
    scores = statistics[0]
    y = statistics[1]
    weight = statistics[2]
    residual = statistics[3]
    hessian = statistics[4]
    bits = 4
    while 1 << bits < 2 * train_count:
        bits += 1
    table = np.empty((1 << bits, 2), np.float32)
    shift = np.uint64(64 - bits)
    derivatives = np.zeros((len(candidates), 2))
    for index in range(len(candidates)):
        first = codes[candidates[index, 0]]
        second = codes[candidates[index, 1]]
        third = codes[candidates[index, 2]]
        table[:] = 0
        for step in range(train_count + valid_count):
            row = step if step < train_count else len(y) - 1 - (step - train_count)
            key = (
                (np.uint64(first[row]) << np.uint64(42))
                ^ (np.uint64(second[row]) << np.uint64(21))
                ^ np.uint64(third[row])
            )
            key *= _HASH_MULTIPLIER
            slot = ((key ^ (key >> np.uint64(32))) * _HASH_MULTIPLIER) >> shift
            effect = table[slot, 0]
            if step < train_count:
                mean = 1 / (1 + np.exp(-scores[row] - effect)) if is_logistic else scores[row] + effect
                table[slot, 1] += weight[row] * (mean * (1 - mean) if is_logistic else 1.0)
                table[slot, 0] += weight[row] * (y[row] - mean) / (table[slot, 1] + penalty)
            else:
                derivatives[index, 0] += residual[row] * effect
                derivatives[index, 1] += hessian[row] * effect * effect
    return derivatives
