"""LightGBM's DART mode, which drops and rescales earlier trees in each round."""

from collections.abc import Callable
from typing import Any

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.models import Settings


def train_dart(
    dataset: Any, parameters: Settings, round_count: int, effort: Effort, objective: Callable[..., Any] | None
) -> Any:
    """Train a DART booster. It has no early stopping, as its first N trees are not the model after N rounds.

    LightGBM keeps the intercept in the first tree, so dropout would shrink every prediction towards 0.
    Here the intercept is the initial score in training, and is added to the first tree afterwards.

    Args:
        dataset: A `lightgbm.Dataset` of the training rows.
        parameters: LightGBM's parameters, under canonical names.
        round_count: The maximum number of rounds.
        effort: Gives the deadline.
        objective: A custom objective for `Booster.update`, which has no intercept.

    Returns:
        The `lightgbm.Booster`.
    """
    if objective or not parameters.get("boost_from_average", True):
        return _run_rounds(dataset, parameters, round_count, effort, objective)
    intercepts = _fit_intercepts(dataset, parameters)
    dataset.set_init_score(np.repeat(intercepts, dataset.num_data()))
    booster = _run_rounds(dataset, parameters, round_count, effort, None)
    for index, tree in enumerate(booster.dump_model(num_iteration=1)["tree_info"]):
        for leaf in range(tree["num_leaves"]):
            booster.set_leaf_output(index, leaf, booster.get_leaf_output(index, leaf) + intercepts[index])
    return booster


def _fit_intercepts(dataset: Any, parameters: Settings) -> Array:
    """Return the library's initial raw scores, [width], as the prediction of trees that cannot split."""
    import lightgbm

    booster = lightgbm.Booster({**parameters, "boosting": "gbdt", "min_gain_to_split": 1e300}, dataset)
    booster.update()
    return np.ravel(booster.predict(np.zeros((1, booster.num_feature())), raw_score=True))


def _run_rounds(
    dataset: Any, parameters: Settings, round_count: int, effort: Effort, objective: Callable[..., Any] | None
) -> Any:
    import lightgbm

    booster = lightgbm.Booster(dict(parameters), dataset)
    for completed_count in range(round_count):
        if booster.update(fobj=objective):
            # A round that finds no split leaves its dropped trees negated, so train again up to that round.
            return (
                _run_rounds(dataset, parameters, completed_count, effort, objective)
                if completed_count
                else booster
            )
        if effort.should_stop("boosting_round"):
            break
    return booster
