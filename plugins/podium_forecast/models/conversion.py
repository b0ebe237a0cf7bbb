"""Wraps a model that was trained on a function of the scaled target."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import override

from podium.arrays import Array
from podium.effort import Effort
from podium.expressions import Column, Expr, evaluate
from podium.models import Data, Scorer, Settings, Trained
from podium.onnx_graph import Graph
from podium_forecast.features.columns import BASELINE, SCALE

type FitFunction = Callable[[Data, Data | None, Settings, Effort], Trained]
type Conversion = Callable[[Expr], Expr]
"""Maps a model's scores to the scaled target. It may read the baseline and the scale, and must pickle."""


class ConvertedModel(Trained):
    """Applies `convert` to the scores of `model`."""

    def __init__(self, model: Trained, convert: Conversion) -> None:
        self._model = model
        self._convert = convert
        self.rounds = model.rounds
        self.tolerance = model.tolerance

    @override
    def predict(self, data: Data) -> Array:
        columns = {name: data.examples.columns[name][data.rows] for name in (BASELINE, SCALE)}
        scores = self._model.predict(data)[:, 0]
        return evaluate(self._convert(Column("score")), columns | {"score": scores})[:, None]

    @override
    def export(self) -> Scorer:
        return ConvertedScorer(self._model.export(), self._convert)


@dataclass
class ConvertedScorer:
    """The exported form of `ConvertedModel`."""

    scorer: Scorer
    convert: Conversion

    def emit(self, graph: Graph, x: str) -> str:
        """Add the model to `graph`, and return the [N, 1] score tensor for the [N, features] tensor `x`."""
        scores = graph.op("Gather", self.scorer.emit(graph, x), 0, axis=1)
        graph.bind(Column(scores), scores)
        return graph.op("Unsqueeze", graph.value(self.convert(Column(scores))), [1])
