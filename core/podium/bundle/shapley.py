"""Estimates interventional Shapley values of any prediction function, by antithetic permutation sampling.

A path starts at a background row and replaces its columns with the explained row's, one at a time. Each
change in the prediction is credited to the replaced column, so the credits of a path sum to the difference
between the two predictions. Each order is also run in reverse, which is exact for pairwise interactions.
"""

from collections.abc import Callable

import numpy as np

from podium.arrays import Array, Rows, count_rows, iterate_batches

PERMUTATION_COUNT = 16
MAX_BATCH_CELLS = 4_000_000
"""The limit on rows times columns of the intermediate arrays, which bounds the memory."""


def estimate_shapley_values(
    predict: Callable[[Rows], Array],
    rows: Rows,
    background: Rows,
    permutation_count: int = PERMUTATION_COUNT,
) -> tuple[Array, Array]:
    """Attribute each row's prediction to its columns. A row's result does not depend on the other rows.

    Args:
        predict: Returns [M] or [M, K] predictions for M rows.
        rows: The N rows to explain.
        background: At least one reference row. Its D columns are the ones that get a contribution.
        permutation_count: The minimum number of column orders. Each background row gets an equal share.

    Returns:
        The mean prediction of `background`, [] or [K], and the contributions, [N, D] or [N, D, K].

    >>> rows, background = {"a": np.array([3.0]), "b": np.array([2.0])}, {"a": np.zeros(1), "b": np.zeros(1)}
    >>> estimate_shapley_values(lambda x: x["a"] * x["b"] + x["a"], rows, background)[1]
    array([[6., 3.]])
    """
    background_count = count_rows(background)
    permutation_count += -permutation_count % background_count
    ranks = np.random.default_rng(0).random((permutation_count, len(background))).argsort(axis=1)
    ranks = np.vstack([ranks, len(background) - 1 - ranks])
    starts = np.arange(len(ranks)) % background_count
    background_predictions = predict(background).astype(float)
    batch_rows = max(1, MAX_BATCH_CELLS // (ranks.size * background_predictions[0].size))
    start_rows = {name: values[starts] for name, values in background.items()}
    contributions = [
        _average_paths(predict, batch, start_rows, background_predictions[starts], ranks)
        for batch in iterate_batches(rows, batch_rows)
    ]
    return background_predictions.mean(axis=0), np.concatenate(contributions)


def _average_paths(
    predict: Callable[[Rows], Array], rows: Rows, start_rows: Rows, start_predictions: Array, ranks: Array
) -> Array:
    """Return the mean credits of P paths. `ranks` [P, D] is the step at which each column is replaced."""
    path_count, column_count = ranks.shape
    orders = ranks.argsort(axis=1)
    # Replacing a value with an equal one changes nothing, so only the other steps are scored.
    differs = np.stack([_compare_values(rows[name], start_rows[name]) for name in start_rows], axis=2)
    row_indices, paths, steps = np.nonzero(np.take_along_axis(differs, orders[None], axis=2))
    contributions = np.zeros((count_rows(rows), column_count, *start_predictions.shape[1:]))
    if not len(steps):
        return contributions

    def build_points(part: slice) -> Rows:
        is_replaced = ranks[paths[part]] <= steps[part, None]
        return {
            name: np.where(is_replaced[:, index], rows[name][row_indices[part]], values[paths[part]])
            for index, (name, values) in enumerate(start_rows.items())
        }

    size = max(1, MAX_BATCH_CELLS // column_count)
    predictions = np.concatenate(
        [predict(build_points(slice(start, start + size))) for start in range(0, len(steps), size)]
    ).astype(float)
    previous = np.roll(predictions, 1, axis=0)
    is_first = np.diff(row_indices * path_count + paths, prepend=-1) != 0
    previous[is_first] = start_predictions[paths[is_first]]
    np.add.at(contributions, (row_indices, orders[paths, steps]), predictions - previous)
    return contributions / path_count


def _compare_values(values: Array, references: Array) -> Array:
    """Return [N, P]: whether each of `values` [N] differs from each of `references` [P]. NaN equals NaN."""
    differs = values[:, None] != references
    if values.dtype != object:
        differs &= ~(np.isnan(values)[:, None] & np.isnan(references))
    return differs
