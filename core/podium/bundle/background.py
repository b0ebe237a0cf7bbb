"""The background of explanations: the reference rows that a prediction is compared with."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, concatenate_rows, count_rows
from podium.manifest import Input

BACKGROUND_ROWS = 16
MAX_SAMPLE_ROWS = 10_000
SHUFFLE_COUNT = 16
MIN_VALUE_COUNT = 5
"""A string that fewer sampled rows hold, such as a name or a text, is stored as missing."""


def build_background(inputs: Sequence[Input], columns: Rows, row_count: int = BACKGROUND_ROWS) -> Rows:
    """Build synthetic rows that follow each column's distribution: a Latin hypercube sample.

    Each column holds evenly spaced quantiles and is shuffled separately, so no row of `columns` is copied.

    Args:
        inputs: The columns to build. Those that `columns` lacks are left out.
        columns: The training values of each column, [N].
        row_count: The number of rows to build.
    """
    rng = np.random.default_rng(0)
    background = {}
    for column in inputs:
        if (values := columns.get(column.name)) is not None:
            sample = values[rng.choice(len(values), min(len(values), MAX_SAMPLE_ROWS), replace=False)]
            ordered = np.sort(sample.astype(float) if column.is_numeric else _mask_rare_values(sample))
            indices = ((np.arange(row_count) + 0.5) / row_count * len(ordered)).astype(int)
            background[column.name] = rng.permutation(ordered[indices])
    return background


def select_shuffle(background: Rows, predict: Callable[[Rows], Array], sample: Rows) -> Rows:
    """Reshuffle the columns of a background, so that its mean prediction is near that of real rows.

    Shuffling removes the correlations between columns, which can bias the base value.

    Args:
        background: The result of `build_background`.
        predict: Returns [M] or [M, K] predictions for M rows.
        sample: Real rows.

    Returns:
        The best of `SHUFFLE_COUNT` shuffles.
    """
    rng = np.random.default_rng(0)
    candidates = [
        {name: rng.permutation(values) for name, values in background.items()} for _ in range(SHUFFLE_COUNT)
    ]
    predictions = predict(concatenate_rows(candidates)).reshape(SHUFFLE_COUNT, count_rows(background), -1)
    biases = predictions.mean(axis=1) - predict(sample).mean(axis=0)
    return candidates[np.abs(biases).sum(axis=1).argmin()]


def complete_background(inputs: Sequence[Input], background: Rows) -> Rows:
    """Return the columns `inputs` of `background` in order, with missing values for those that it lacks."""
    row_count = count_rows(background) if background else 1
    blanks = {True: np.full(row_count, np.nan), False: np.full(row_count, "", object)}
    return {column.name: background.get(column.name, blanks[column.is_numeric]) for column in inputs}


def _mask_rare_values(values: Array) -> Array:
    codes, _ = pd.factorize(values)
    return np.where(np.bincount(codes)[codes] >= MIN_VALUE_COUNT, values, "")
