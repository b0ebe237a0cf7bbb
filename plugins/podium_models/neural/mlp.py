"""A small multi-layer perceptron in NumPy, which avoids the import time of PyTorch."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, override

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.examples import Examples
from podium.models import Data, Knob, Model, Recipe, Settings, Trained
from podium.onnx_graph import Graph
from podium.settings import (
    DropoutRate,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SettingTypes,
)
from podium_models.heuristics import (
    BALANCE_KNOB,
    COLUMN_SHARE_KNOB,
    POWER_KNOB,
    check_row_limit,
    has_few_rows,
    has_many_classes,
    suggest_training_settings,
)
from podium_models.losses import (
    POINTWISE_LOSSES,
    PointwiseLoss,
    build_target_matrix,
    compute_gradient,
    compute_validation_loss,
    resolve_loss,
)
from podium_models.neural.layers import DenseLayers, Dropout
from podium_models.neural.optimizers import OptimizerName
from podium_models.neural.schedule import count_batches
from podium_models.neural.training import train_layers
from podium_models.preprocessing.design_matrix import DesignMatrix
from podium_models.preprocessing.scaling import TargetScale, normalize_weights

MAX_LOSS_RATIO = 1.005
"""A later epoch is kept up to this multiple of the lowest validation loss, as its weights are less noisy."""

MLP_LOSSES = (*POINTWISE_LOSSES, "quantile")


@dataclass
class TrainedMLP(Trained):
    """A trained MLP, which is also its own `Scorer`.

    Attributes:
        design: Builds the network's input.
        layers: The network.
        scale: Maps its outputs to raw scores.
    """

    design: DesignMatrix
    layers: DenseLayers
    scale: TargetScale
    tolerance = 1e-4

    @override
    def predict(self, data: Data) -> Array:
        return self.scale.inverse_transform(self.layers(self.design.transform(data.x)))

    @override
    def export(self) -> TrainedMLP:
        return self

    def emit(self, graph: Graph, x: str) -> str:
        """Add nodes to `graph` that map the matrix `x`, [N, F], to raw scores, [N, width]."""
        return self.scale.emit(graph, self.layers.emit(graph, self.design.emit(graph, x)))


class MLP(Model):
    """ReLU layers on scaled numbers, their ramps and one-hot codes."""

    stacks = True
    defaults: Settings = {
        "ramps": 16,
        "width": 128,
        "depth": 2,
        "rate": 0.01,
        "decay": 0.5,
        "dropout": 0.1,
        "epochs": 16,
        "batch_size": 256,
        "optimizer": "muon",
    }
    setting_types: SettingTypes = {
        "ramps": NonNegativeInt,
        "width": PositiveInt,
        "depth": NonNegativeInt,
        "rate": PositiveFloat,
        "decay": NonNegativeFloat,
        "dropout": DropoutRate,
        "epochs": PositiveInt,
        "batch_size": PositiveInt,
        "rounds": PositiveInt,
        "loss": PointwiseLoss,
        "optimizer": OptimizerName,
    }
    averages_refits = True
    scale_factors: Mapping[str, float] = {"epochs": 2.5}
    knobs = (
        Knob("rate", (0.003, 0.01, 0.02)),
        Knob("decay", (0.05, 0.15, 0.5, 1.5)),
        Knob("ramps", (0, 4, 8, 16, 32, 64)),
        Knob("epochs", (3, 6, 10, 16, 25, 40, 64, 100, 200)),
        Knob("dropout", (0.0, 0.1, 0.25)),
        Knob("depth", (1, 2, 3)),
        Knob("width", (64, 128, 256)),
        Knob("optimizer", ("muon", "soap")),
        BALANCE_KNOB,
        POWER_KNOB,
        COLUMN_SHARE_KNOB,
    )

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        return check_row_limit(examples, 1_000_000)

    @override
    def check_settings(self, settings: Settings, examples: Examples) -> None:
        resolve_loss(examples, settings.get("loss"), MLP_LOSSES)

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        first, *others = self.list_stack_recipes(examples)
        if not has_few_rows(examples):  # SOAP fits noise sooner than Muon, so it needs enough rows.
            soap = {"optimizer": "soap", "rate": 0.02, "decay": 0.3, "ramps": 10}
            first = replace(first, settings={**first.settings, **soap})
        return [first, *others]

    @override
    def list_stack_recipes(self, examples: Examples) -> Sequence[Recipe]:
        deeper = suggest_training_settings(examples, 2) | {"depth": 3, "ramps": 32, "seed": 1}
        first: dict[str, Any] = dict(suggest_training_settings(examples))
        if has_few_rows(examples):
            first |= {"ramps": 0, "decay": 1.5}
            if examples.problem == "regression" and examples.metric.loss == "l2":
                first["loss"] = "huber"
        recipes = [Recipe(first, 12), Recipe(deeper, 44, 0.25)]
        if has_many_classes(examples):
            # Its hidden layers serve all classes at once. Strong decay would leave the logits too small.
            wide = {"width": 256, "ramps": 0, "rate": 0.02, "decay": 0.05, "dropout": 0.05}
            recipes.append(Recipe(suggest_training_settings(examples) | wide | {"optimizer": "soap"}, 0, 0.4))
        return recipes

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        rng = np.random.default_rng(effort.seed)
        design = DesignMatrix.fit(train, settings["ramps"])
        scale = TargetScale.fit(train)
        loss = resolve_loss(train.examples, settings.get("loss"), MLP_LOSSES)
        quantile = train.examples.metric.quantile_level
        weights = normalize_weights(train)[:, None]
        is_regression = train.examples.problem == "regression"
        targets, offset = scale.split_targets(build_target_matrix(train), is_regression)

        def compute_batch_gradient(scores: Array, batch: Array) -> Array:
            return (
                compute_gradient(loss, scores + offset, targets[batch], quantile)
                * weights[batch]
                / len(batch)
            )

        layers = DenseLayers([design.width, *[settings["width"]] * settings["depth"], len(offset)], rng)
        # Ramp weights start at zero, so that each numeric effect is linear until the data says otherwise.
        layers.weights[0][slice(*np.cumsum(design.block_widths)[1:3])] = 0
        model = TrainedMLP(design, layers, scale)
        batch_count = count_batches(len(train.y), settings["batch_size"])
        train_layers(
            layers,
            design.transform(train.x),
            compute_batch_gradient,
            step_count=batch_count * settings.get("rounds", settings["epochs"]),
            batch_count=batch_count,
            learning_rate=settings["rate"],
            weight_decay=settings["decay"],
            rng=rng,
            effort=effort,
            dropout=Dropout(settings["dropout"], 2 * settings["batch_size"] * settings["width"], rng),
            on_epoch_end=None if valid is None else _make_checkpoint_callback(model, valid),
            optimizer=settings["optimizer"],
        )
        return model


def _make_checkpoint_callback(model: TrainedMLP, valid: Data) -> Callable[[int], None]:
    """Return a callback that stores in `model` a copy of its training layers whenever they validate best."""
    layers = model.layers
    valid_x = model.design.transform(valid.x)
    min_loss = math.inf

    def save_if_best(epoch_count: int) -> None:
        nonlocal min_loss
        loss = compute_validation_loss(valid, model.scale.inverse_transform(layers(valid_x)))
        min_loss = min(min_loss, loss)
        if loss <= MAX_LOSS_RATIO * min_loss:
            model.layers = deepcopy(layers)
            model.rounds = epoch_count

    return save_if_best
