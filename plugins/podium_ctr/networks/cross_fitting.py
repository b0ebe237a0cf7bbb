"""Scores of a model for its own training rows, each from a fit that excluded the row."""

import math

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.inner_folds import InnerFolds
from podium.models import Data, Model, Settings

INNER_FOLD_COUNT = 3


def cross_fit_scores(model: Model, data: Data, settings: Settings, effort: Effort) -> tuple[Array, int]:
    """Train a model on inner folds. Each fit stops early on the rows that it scores.

    Args:
        model: A model with one score for each row.
        data: The N training rows.
        settings: The model's complete settings.
        effort: Shared by the fits.

    Returns:
        The out-of-fold raw scores [N], and the mean number of rounds that early stopping selected.
    """
    fold_ids = InnerFolds.from_examples(data.examples).merge_folds(data.rows, INNER_FOLD_COUNT).fold_ids
    if np.ptp(fold_ids) == 0:  # All rows share one group or period.
        fold_ids = np.arange(len(fold_ids)) % INNER_FOLD_COUNT
    masks = [fold_ids == fold for fold in np.unique(fold_ids)]
    scores = np.empty(len(fold_ids))
    rounds = []
    for index, is_held_out in enumerate(masks):
        held_out = data.take(is_held_out)
        trained = model.fit(
            data.take(~is_held_out), held_out, settings, effort.share(1 / (len(masks) - index))
        )
        scores[is_held_out] = trained.predict(held_out)[:, 0]
        rounds.append(trained.rounds or 1)
    return scores, math.ceil(np.mean(rounds))
