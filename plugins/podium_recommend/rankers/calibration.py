"""Shifts a ranker's scores to approximate log probabilities, so that rankers can be blended."""

from dataclasses import dataclass
from typing import override

from podium.arrays import Array
from podium.models import Data, Scorer, Trained
from podium.onnx_graph import Graph
from podium_recommend.rankers.queries import compute_log_sum_exp, select_answered_queries

CALIBRATION_ROW_COUNT = 10_000


@dataclass(frozen=True)
class ShiftedScorer:
    """The ONNX export of a `ShiftedRanker`, whose attributes it shares."""

    ranker: Scorer
    shift: float

    def emit(self, graph: Graph, x: str) -> str:
        """Add the ranker to `graph`, and return the name of the [N, 1] scores for the features `x`."""
        return graph.op("Add", self.ranker.emit(graph, x), self.shift)


@dataclass
class ShiftedRanker(Trained):
    """A trained ranker whose scores are shifted.

    Attributes:
        ranker: Gives the scores.
        shift: A constant added to each score.
    """

    ranker: Trained
    shift: float

    def __post_init__(self) -> None:
        self.tolerance = self.ranker.tolerance

    @override
    def predict(self, data: Data) -> Array:
        return self.ranker.predict(data) + self.shift

    @override
    def export(self) -> ShiftedScorer:
        return ShiftedScorer(self.ranker.export(), self.shift)


def calibrate_ranker(ranker: Trained, train: Data) -> ShiftedRanker:
    """Return `ranker`, shifted so that a query's probabilities in `train` sum to about 1."""
    data, query = select_answered_queries(train.take(slice(CALIBRATION_ROW_COUNT)))
    return ShiftedRanker(ranker, -float(compute_log_sum_exp(ranker.predict(data)[:, 0], query).mean()))
