"""Networks that learn from the task's `training_only` columns, which a request never has."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import override

import numpy as np
import pandas as pd
from scipy.special import expit

from podium.arrays import Array
from podium.effort import Effort
from podium.errors import InputError
from podium.examples import Examples
from podium.expressions import Column
from podium.features import Feature
from podium.models import Data, Knob, Settings, Trained
from podium.settings import NonNegativeFloat, SettingTypes
from podium_ctr.networks.cross_fitting import cross_fit_scores
from podium_ctr.networks.models import OptionalNetwork
from podium_models.preprocessing.scaling import NumericScaler, TargetScale, normalize_weights
from podium_models.trees.lightgbm import LightGBM

MAX_STANDARD_SCORE = 3.0
MAX_LEVELS = 16
"""A categorical column gives an indicator for each of this many most frequent values."""
TEACHER_SETTINGS = MappingProxyType({"learning_rate": 0.1, "num_leaves": 15, "feature_fraction": 0.8})


def encode_training_only_columns(data: Data) -> tuple[Array, Array]:
    """Encode the `training_only` columns of the N rows of `data`.

    The levels come from all examples, so that each head has the same index and meaning in every fold.

    Returns:
        Indicators and standardized numbers, float32 [N, K] with NaN for missing, and a mask [K] of the
        indicators. A column with two values gives one indicator.
    """
    columns = []
    is_binary = []
    for name in _list_training_only_columns(data.examples):
        all_values = pd.Series(data.examples.training_only[name])
        all_values = all_values.mask(all_values == "")
        levels = all_values.value_counts().index
        values = all_values.iloc[data.rows]
        if len(levels) > 2 and values.dtype.kind == "f":
            matrix = values.to_numpy()[:, None]
            columns.append(NumericScaler.fit(matrix, MAX_STANDARD_SCORE).transform(matrix)[:, 0])
            is_binary.append(False)
            continue
        for level in levels[: MAX_LEVELS if len(levels) > 2 else 1]:
            columns.append(np.where(values.isna(), np.nan, values == level))
            is_binary.append(True)
    if not columns:
        names = _list_training_only_columns(data.examples)
        raise InputError(
            f"training_only={names} has no value in `train`. Fill those columns, or remove the key."
        )
    return np.column_stack(columns).astype(np.float32), np.array(is_binary)


class TrainingOnlyNetwork(OptionalNetwork):
    """A network with a second loss, whose weight relative to the target's is `auxiliary_weight`."""

    setting_types: SettingTypes = {**OptionalNetwork.setting_types, "auxiliary_weight": NonNegativeFloat}
    knobs: Sequence[Knob] = (Knob("auxiliary_weight", (0.1, 0.3, 1.0, 3.0, 10.0)), *OptionalNetwork.knobs)

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        if not _list_training_only_columns(examples):
            return 'it needs kind = "ctr" and the key `training_only`'
        return super().unsuitable(examples)


class MultiTask(TrainingOnlyNetwork):
    """Shared hidden layers, with one head for the target and others for the `training_only` columns."""

    defaults = MappingProxyType({**OptionalNetwork.defaults, "auxiliary_weight": 1.0})

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        from torch import Tensor

        from podium_ctr.networks.head_network import HeadNetwork, compute_head_loss
        from podium_deep.network import Network
        from podium_deep.training import to_tensor

        targets, is_binary = map(to_tensor, encode_training_only_columns(train))
        weight = to_tensor(settings["auxiliary_weight"] * normalize_weights(train))

        def compute_loss(outputs: Tensor, indices: Tensor) -> Tensor:
            return compute_head_loss(outputs[:, 1:], targets[indices], is_binary, weight[indices])

        build = partial(HeadNetwork, settings=settings, head_count=1 + len(is_binary))
        return Network(build, train, valid, settings, effort, auxiliary_loss=compute_loss)


class PrivilegedStudent(TrainingOnlyNetwork):
    """An MLP that also fits the scores of a LightGBM teacher, which reads the `training_only` columns."""

    libraries = ("lightgbm",)
    defaults = MappingProxyType({**OptionalNetwork.defaults, "auxiliary_weight": 3.0})

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        from torch import Tensor

        from podium_ctr.networks.head_network import HeadNetwork, compute_head_loss
        from podium_deep.network import Network
        from podium_deep.training import to_tensor

        scores = _compute_teacher_scores(train, effort.share(0.5))[:, None]
        is_classifier = bool(train.examples.classes)
        soft_targets = expit(scores) if is_classifier else scores
        targets, offset = map(
            to_tensor, TargetScale.fit(train).split_targets(soft_targets, not is_classifier)
        )
        is_binary = to_tensor(np.array([is_classifier]))
        weight = to_tensor(settings["auxiliary_weight"] * normalize_weights(train))

        def compute_loss(outputs: Tensor, indices: Tensor) -> Tensor:
            return compute_head_loss(outputs + offset, targets[indices], is_binary, weight[indices])

        build = partial(HeadNetwork, settings=settings)
        return Network(build, train, valid, settings, effort, auxiliary_loss=compute_loss)


def _compute_teacher_scores(train: Data, effort: Effort) -> Array:
    """Return raw scores [N] for `train`. They are out of fold, or they would only repeat the labels."""
    columns, _ = encode_training_only_columns(train)
    names = [f"training_only({index})" for index in range(columns.shape[1])]
    features = [*train.features, *(Feature(name, Column(name)) for name in names)]
    data = replace(train, x=np.hstack([train.x, columns]), features=features)
    objective = "binary" if train.examples.classes else "regression"
    settings = {**LightGBM.defaults, **TEACHER_SETTINGS, "objective": objective}
    return cross_fit_scores(LightGBM(), data, settings, effort)[0]


def _list_training_only_columns(examples: Examples) -> Sequence[str]:
    """Return the task's own list. `Examples.training_only` also holds the validator's columns."""
    return getattr(examples.task, "training_only", ())
