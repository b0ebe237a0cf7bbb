"""Predicts a fold's validation rows in the compiled kernels, where they are faster than the library."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from podium.arrays import Array
from podium.compiled.loading import are_kernels_loaded
from podium.compiled.parsing import UnsupportedTreesError

COMPARED_ROW_COUNT = 32


def predict_fastest(
    x: Array,
    min_row_count: int,
    predict_with_kernels: Callable[[Array], Array],
    predict_with_library: Callable[[Array], Array],
) -> Array:
    """Return the library's scores for `x`, [N, F], bit for bit, so that a replay may use either function.

    Args:
        x: The feature matrix.
        min_row_count: For fewer rows, arranging the trees for the kernels takes longer than it saves.
        predict_with_kernels: Is used only if the process has loaded the kernels, and its first rows match.
        predict_with_library: Returns [N, width].
    """
    if len(x) >= min_row_count and are_kernels_loaded():
        with suppress(UnsupportedTreesError):
            scores = predict_with_kernels(x)
            if np.array_equal(scores[:COMPARED_ROW_COUNT], predict_with_library(x[:COMPARED_ROW_COUNT])):
                return scores
    return predict_with_library(x)
