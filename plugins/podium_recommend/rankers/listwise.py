"""A small network that learns a softmax over each query's candidates. It needs no PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import override

import numpy as np

from podium.arrays import Array, find_runs, sample_by_stride
from podium.effort import Effort
from podium.examples import Examples
from podium.features import Feature
from podium.models import Data, Knob, Model, Recipe, Settings, Trained
from podium.onnx_graph import Graph
from podium.settings import NonNegativeFloat, PositiveFloat, PositiveInt, SettingTypes
from podium_models.heuristics import is_high_cardinality
from podium_models.neural.layers import DenseLayers
from podium_models.neural.schedule import count_batches
from podium_models.neural.training import train_layers
from podium_recommend.rankers.queries import compute_log_sum_exp, explain_unsuitable, select_answered_queries

FIT_ROW_COUNT = 20_000
BATCH_ROW_COUNT = 8192
QUERIES_PER_BATCH = 32
MIN_STEP_COUNT = 200
ZERO = np.float32(0)


@dataclass(frozen=True)
class LogScaler:
    """Standardizes signed logarithms, because walk scores span many orders of magnitude.

    Attributes:
        linear_threshold: [F] the magnitude below which the transform is nearly linear.
        mean: [F] the mean of the logarithms.
        inverse_std: [F] the reciprocal of their standard deviation, or 0 for a constant column.
    """

    linear_threshold: Array
    mean: Array
    inverse_std: Array

    @classmethod
    def fit(cls, x: Array) -> LogScaler:
        """Return the scaler fitted on a sample of `x`, [N, F]."""
        x = sample_by_stride(x, FIT_ROW_COUNT)
        magnitudes = [column[column > 1e-20] for column in np.abs(x).T]
        linear_threshold = np.array(
            [np.quantile(magnitude, 0.25) / 2 if len(magnitude) else 1 for magnitude in magnitudes],
            np.float32,
        )
        logs = cls(linear_threshold, 0 * linear_threshold, 1 + 0 * linear_threshold)(x).astype(float)
        std = logs.std(axis=0)
        inverse_std = (std > 1e-4) / np.maximum(std, 0.05)
        return cls(linear_threshold, logs.mean(axis=0).astype(np.float32), inverse_std.astype(np.float32))

    def __call__(self, x: Array) -> Array:
        """Return `x`, [N, F], scaled. NaN counts as 0."""
        x = np.where(np.isnan(x), ZERO, x)
        return (
            np.sign(x) * (np.log(np.abs(x) + self.linear_threshold) - np.log(self.linear_threshold))
            - self.mean
        ) * self.inverse_std

    def emit(self, graph: Graph, x: str) -> str:
        """Add the transform of the [N, F] tensor `x` to `graph`, and return the result's name."""
        x = graph.op("Where", graph.op("IsNaN", x), ZERO, x)
        magnitude = graph.op(
            "Sub",
            graph.op("Log", graph.op("Add", graph.op("Abs", x), self.linear_threshold)),
            np.log(self.linear_threshold),
        )
        return graph.op(
            "Mul",
            graph.op("Sub", graph.op("Mul", graph.op("Sign", x), magnitude), self.mean),
            self.inverse_std,
        )


@dataclass
class ListwiseEnsemble(Trained):
    """The mean of networks that were trained with a listwise softmax loss.

    Attributes:
        scaler: The input transform.
        members: The networks.
        shift: A constant added to each score.
    """

    scaler: LogScaler
    members: list[DenseLayers]
    shift: float = 0.0
    tolerance = 1e-4

    def predict_scaled(self, scaled: Array) -> Array:
        """Return [N, 1] scores for `scaled`, the [N, F] output of `scaler`."""
        return np.mean([member(scaled) for member in self.members], axis=0, dtype=float) + self.shift

    @override
    def predict(self, data: Data) -> Array:
        starts = range(0, max(len(data.x), 1), BATCH_ROW_COUNT)
        return np.vstack(
            [self.predict_scaled(self.scaler(data.x[start : start + BATCH_ROW_COUNT])) for start in starts]
        )

    @override
    def export(self) -> ListwiseEnsemble:
        return self

    def emit(self, graph: Graph, x: str) -> str:
        """Add the ensemble to `graph`, and return the name of the [N, 1] scores for the features `x`."""
        scaled = self.scaler.emit(graph, x)
        scores = [graph.cast(member.emit(graph, scaled), np.float64) for member in self.members]
        mean = graph.op("Div", reduce(partial(graph.op, "Add"), scores), float(len(scores)))
        return graph.op("Add", mean, self.shift)


class Listwise(Model):
    """A one-hidden-layer ranker. It scores about 50 times faster than a booster, so it trains first."""

    defaults: Settings = {"width": 64, "epochs": 6, "rate": 0.006, "decay": 0.05, "members": 1}
    setting_types: SettingTypes = {
        "width": PositiveInt,
        "epochs": PositiveInt,
        "rate": PositiveFloat,
        "decay": NonNegativeFloat,
        "members": PositiveInt,
    }
    knobs = (
        Knob("epochs", [3, 6, 10, 16]),
        Knob("decay", [0.01, 0.05, 0.3, 1.0]),
        Knob("width", [32, 64, 128]),
        Knob("rate", [0.003, 0.006, 0.012]),
    )

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        return explain_unsuitable(examples)

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe({}, 0, 0.3), Recipe({"members": 3, "width": 96, "seed": 1}, 5, 0.35, finishes=True)]

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        return not is_high_cardinality(feature)

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> ListwiseEnsemble:
        data, query = select_answered_queries(train)
        networks = ListwiseEnsemble(LogScaler.fit(data.x), [])
        rng = np.random.default_rng(effort.seed)
        x = np.empty(data.x.shape, np.float32)
        for start in range(0, len(x), BATCH_ROW_COUNT):
            x[start : start + BATCH_ROW_COUNT] = networks.scaler(data.x[start : start + BATCH_ROW_COUNT])
        targets = data.y * (1 if data.weight is None else data.weight)
        for remaining_count in range(settings["members"], 0, -1):
            networks.members.append(
                _train_member(x, targets, query, settings, rng, effort.share(1 / remaining_count))
            )
        # A softmax ignores any shift. This one makes scores approximate log probabilities, for the blend.
        networks.shift = -float(
            compute_log_sum_exp(
                networks.predict_scaled(x[:FIT_ROW_COUNT])[:, 0], query[:FIT_ROW_COUNT]
            ).mean()
        )
        return networks


def _train_member(
    x: Array, targets: Array, query: Array, settings: Settings, rng: np.random.Generator, effort: Effort
) -> DenseLayers:
    """Train one network. `targets` is the query's weight for its true item, and 0 for other candidates."""
    layers = DenseLayers([x.shape[1], settings["width"], 1], rng)
    batch_count = count_batches(len(find_runs(query)[0]), QUERIES_PER_BATCH)
    train_layers(
        layers,
        x,
        lambda scores, batch: _compute_gradient(scores[:, 0], targets[batch], query[batch])[:, None],
        step_count=max(batch_count * settings["epochs"], MIN_STEP_COUNT),
        batch_count=batch_count,
        learning_rate=settings["rate"],
        weight_decay=settings["decay"],
        rng=rng,
        effort=effort,
        groups=query,
    )
    return layers


def _compute_gradient(scores: Array, targets: Array, query: Array) -> Array:
    starts, sizes = find_runs(query)
    probabilities = np.exp(np.maximum(scores - np.repeat(compute_log_sum_exp(scores, query), sizes), -30))
    return (probabilities * np.repeat(np.add.reduceat(targets, starts), sizes) - targets).astype(np.float32)
