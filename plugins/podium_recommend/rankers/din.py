"""The Deep Interest Network of `podium_ctr`, trained as a ranker of each query's candidates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import override

from podium.arrays import Array
from podium.effort import Effort
from podium.examples import Examples
from podium.expressions import Code
from podium.features import Feature
from podium.models import Data, Knob, Recipe, Scorer, Settings, Trained
from podium.onnx_graph import Graph
from podium.settings import PositiveInt, SettingTypes
from podium_ctr.networks.models import DIN
from podium_recommend.rankers.calibration import calibrate_ranker
from podium_recommend.rankers.listwise import LogScaler
from podium_recommend.rankers.queries import (
    explain_unsuitable,
    select_answered_queries,
    spread_answer_weights,
)


@dataclass(frozen=True)
class ScaledScorer:
    """The ONNX export of a `ScaledNetwork`, whose attributes it shares."""

    scaler: LogScaler
    network: Scorer

    def emit(self, graph: Graph, x: str) -> str:
        """Add the network to `graph`, and return the name of the [N, 1] scores for the features `x`."""
        return graph.op("Gather", self.network.emit(graph, self.scaler.emit(graph, x)), [0], axis=1)


@dataclass
class ScaledNetwork(Trained):
    """A network that reads the logarithms of the features.

    Attributes:
        scaler: The input transform.
        network: The trained network. Only its score is used, and no hidden factors.
    """

    scaler: LogScaler
    network: Trained
    tolerance = 1e-4

    @override
    def predict(self, data: Data) -> Array:
        return self.network.predict(replace(data, x=self.scaler(data.x)))[:, :1]

    @override
    def export(self) -> ScaledScorer:
        return ScaledScorer(self.scaler, self.network.export())


class DinRanker(DIN):
    """DIN with the LambdaRank loss over each query's true items and a sample of its "negatives"."""

    defaults = MappingProxyType(
        {**DIN.defaults, "loss": "rank", "negatives": 15, "epochs": 2, "size": 8, "rate": 5e-3, "decay": 1.0}
    )
    setting_types: SettingTypes = {**DIN.setting_types, "negatives": PositiveInt}
    knobs = (Knob("epochs", (1, 2, 4)), Knob("decay", (0.1, 1.0, 3.0)), Knob("negatives", (8, 15, 30)))

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        return explain_unsuitable(examples) or super().unsuitable(examples)

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe({}, 10, 0.35, finishes=True)]

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        # Item attributes reach the network as tokens, and a logarithm of their codes has no meaning.
        return super().accepts(feature, settings) and not isinstance(feature.source, Code)

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        data, query = select_answered_queries(train, settings["negatives"], effort.seed)
        scaler = LogScaler.fit(data.x)
        data = replace(data, x=scaler(data.x), weight=spread_answer_weights(data, query))
        return calibrate_ranker(ScaledNetwork(scaler, super().fit(data, None, settings, effort)), train)
