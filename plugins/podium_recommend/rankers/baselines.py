"""Plain baselines as models. They are candidates for every blend, which is chosen on validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.examples import Examples
from podium.features import Feature
from podium.models import Data, Model, Recipe, Settings, Trained
from podium.onnx_graph import Graph
from podium.settings import SettingTypes
from podium_recommend.examples import RankingExamples
from podium_recommend.rankers.queries import explain_unsuitable

MIN_ODDS = 1e-6


@dataclass
class ScaledScore(Trained):
    """Treats a retrieval score as odds, which keeps its order.

    Attributes:
        scale: The factor from the score to the odds.
    """

    scale: float

    @override
    def predict(self, data: Data) -> Array:
        return np.log(np.abs(data.x.astype(float)) * self.scale + MIN_ODDS)

    @override
    def export(self) -> ScaledScore:
        return self

    def emit(self, graph: Graph, x: str) -> str:
        """Add the score to `graph`, and return the name of the [N, 1] logits for the one feature in `x`."""
        odds = graph.op("Mul", graph.op("Abs", graph.cast(x, np.float64)), self.scale)
        return graph.op("Log", graph.op("Add", odds, MIN_ODDS))


class Baseline(Model):
    """Ranks the candidates by the score of one source.

    Attributes:
        columns: The names of that score in logs of baskets and of sequences. A task has one at most.
    """

    columns: tuple[str, ...]
    setting_types: SettingTypes = {}
    is_random = False

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        has_score = any(np.ptp(examples.columns[name]) > 0 for name in self.columns if name in examples.roles)
        return explain_unsuitable(examples) or (None if has_score else "its source scores no candidate")

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        # With one true item per query, the baselines are far behind, so they follow the rankers.
        has_several_items = isinstance(examples, RankingExamples) and examples.retrieval.index.window
        return [Recipe({}, 1 if has_several_items else 13, 0.05, finishes=True)]

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        return feature.name in self.columns

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> ScaledScore:
        return ScaledScore(float((train.y.sum() + 1) / (np.abs(train.x).sum(dtype=float) + 1e-9)))


class OwnHistory(Baseline):
    """The decayed count of the user's own clicks on the item."""

    columns = ("own_items(decayed)", "repeat(mixed)")


class RecentPopularity(Baseline):
    """The item's decayed share of all clicks."""

    columns = ("popular(anyone)",)


class ItemCF(Baseline):
    """Item-based collaborative filtering: the summed similarity of the item to the user's history."""

    columns = ("item_cf(decayed)", "click(mixed)")
