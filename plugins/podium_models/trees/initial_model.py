"""Boosting from the predictions of another model, which is trained in the same fold.

Out-of-fold predictions of another trial would come from models that saw this fold's validation rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, override

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.models import Data, Scorer, Trained
from podium.onnx_graph import Graph

InitialModel = Literal["linear", "mlp"]
"""Models that accept every feature, and whose training residuals resemble their validation residuals."""
INITIAL_TIME_FRACTION = 0.5


@dataclass(frozen=True)
class SumScorer:
    """Adds the raw scores of `first` and `second`."""

    first: Scorer
    second: Scorer

    def emit(self, graph: Graph, x: str) -> str:
        """Add nodes to `graph` that map the matrix `x`, [N, F], to raw scores, [N, width]."""
        return graph.op("Add", self.first.emit(graph, x), self.second.emit(graph, x))


class TrainedSum(Trained):
    """Adds the raw scores of `booster` to those of `initial`, from which it was trained."""

    def __init__(self, initial: Trained, booster: Trained) -> None:
        self.initial = initial
        self.booster = booster
        self.rounds = booster.rounds
        self.tolerance = max(initial.tolerance, booster.tolerance)

    @override
    def predict(self, data: Data) -> Array:
        return np.add(self.initial.predict(data), self.booster.predict(data))

    @override
    def export(self) -> Scorer:
        return SumScorer(self.initial.export(), self.booster.export())


def boost_from_model(
    name: str,
    fit_booster: Callable[[Data, Data | None], Trained],
    train: Data,
    valid: Data | None,
    effort: Effort,
) -> Trained:
    """Train a model with its first recipe, and then a booster that starts from its scores.

    Args:
        name: The registered name of the initial model.
        fit_booster: Trains on its first argument from `Data.initial_scores`, and stops early on its second.
        train: The training rows.
        valid: The rows for early stopping, or None in a refit.
        effort: Shared by both models.
    """
    model = effort.registry.get("models", name)
    settings = {**model.defaults, **model.portfolio(train.examples)[0].settings}
    initial = model.fit(train, valid, settings, effort.share(INITIAL_TIME_FRACTION))

    def add_scores(data: Data) -> Data:
        return replace(data, initial_scores=initial.predict(data))

    return TrainedSum(initial, fit_booster(add_scores(train), valid and add_scores(valid)))
