"""LightGBM on item-to-item samples: one for each history item that is linked to a candidate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, override

import numpy as np

from podium.arrays import Array, find_runs
from podium.effort import Effort
from podium.examples import Examples
from podium.models import Data, Recipe, Scorer, Settings, Trained
from podium.onnx_graph import Graph
from podium.settings import NonNegativeInt, PositiveInt, SettingTypes
from podium_models.trees.lightgbm_booster import TrainedLightGBM
from podium_recommend.data.schema import LINKS
from podium_recommend.rankers.boosted import BoostedRanker
from podium_recommend.rankers.calibration import calibrate_ranker
from podium_recommend.rankers.link_crosses import LinkCrosses, select_crosses
from podium_recommend.rankers.queries import select_answered_queries
from podium_recommend.retrieval.links import DEFAULT_LINK_COUNT

BATCH_ROW_COUNT = 20_000
SELECTION_SETTINGS = {"trees": 12, "learning_rate": 0.25}


@dataclass(frozen=True)
class LinkScorer:
    """The ONNX export of a `LinkRanker`, whose attributes it shares."""

    forest: Scorer
    crosses: LinkCrosses
    link_count: int
    aggregate: str

    def emit(self, graph: Graph, x: str) -> str:
        """Add the ranker to `graph`, and return the name of the [N, 1] scores for the features `x`."""
        links = graph.op("Slice", graph.input(LINKS), [0], [self.link_count], [1])
        exists = graph.op("Gather", links, -1, axis=2)
        indices = graph.op("Transpose", graph.op("NonZero", exists))
        candidates = graph.op("Gather", indices, 0, axis=1)
        samples = graph.op(
            "Concat", graph.op("Gather", x, candidates, axis=0), graph.op("GatherND", links, indices), axis=1
        )
        scores = graph.op("Reshape", self.forest.emit(graph, self.crosses.emit(graph, samples)), [-1])
        exists = graph.cast(exists, np.float64)
        if self.aggregate == "max":
            padded = graph.op("ScatterND", graph.op("Sub", exists, 1e300), indices, scores)
            return graph.op("ReduceMax", padded, [1])
        total = graph.op("ReduceSum", graph.op("ScatterND", exists, indices, scores), [1])
        return graph.op("Div", total, graph.op("ReduceSum", exists, [1]))


@dataclass
class LinkRanker(Trained):
    """Scores each link of a candidate, and aggregates the scores.

    Attributes:
        forest: The booster.
        crosses: The second-order features that it reads after a sample's own.
        link_count: The maximum number of links per candidate.
        aggregate: "max" or "mean".
    """

    forest: Trained
    crosses: LinkCrosses
    link_count: int
    aggregate: str

    @override
    def predict(self, data: Data) -> Array:
        starts = range(0, len(data.x), BATCH_ROW_COUNT)
        parts = [self._predict_batch(data.take(slice(start, start + BATCH_ROW_COUNT))) for start in starts]
        return np.concatenate([np.zeros(0), *parts])[:, None]

    def _predict_batch(self, data: Data) -> Array:
        samples, candidates = _expand_links(data, self.link_count)
        scores = self.forest.predict(replace(samples, x=self.crosses.append_to(samples.x)))[:, 0]
        starts, sizes = find_runs(candidates)
        if self.aggregate == "max":
            return np.maximum.reduceat(scores, starts)
        return np.add.reduceat(scores, starts) / sizes

    @override
    def export(self) -> LinkScorer:
        return LinkScorer(self.forest.export(), self.crosses, self.link_count, self.aggregate)


class ItemPairs(BoostedRanker):
    """Classifies, with weighted log loss, the links from history items to candidates.

    By default a candidate gets the score of its best link, so one strong link can rank a rare item highly.
    The setting "links" limits the links per candidate, and "crosses" the automatic features.
    """

    defaults: Settings = {
        **BoostedRanker.defaults,
        "trees": 80,
        "negatives": 20,
        "aggregate": "max",
        "links": DEFAULT_LINK_COUNT,
        "crosses": 8,
    }
    setting_types: SettingTypes = {
        **BoostedRanker.setting_types,
        "aggregate": Literal["max", "mean"],
        "links": PositiveInt,
        "crosses": NonNegativeInt,
    }

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe({}, 12, 0.3)]

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        def measure_gains(data: Data) -> Array:
            forest = self.train_booster(data, {**settings, **SELECTION_SETTINGS}, effort)
            assert isinstance(forest, TrainedLightGBM)
            return np.asarray(forest.booster.feature_importance("gain"))

        data, _ = select_answered_queries(train, settings["negatives"], effort.seed)
        samples, _ = _expand_links(data, settings["links"])
        crosses = select_crosses(
            samples, samples.x.shape[1] - data.x.shape[1], settings["crosses"], measure_gains
        )
        forest = self.train_booster(replace(samples, x=crosses.append_to(samples.x)), settings, effort)
        return calibrate_ranker(LinkRanker(forest, crosses, settings["links"], settings["aggregate"]), train)


def _expand_links(data: Data, link_count: int) -> tuple[Data, Array]:
    """Return one row per link, with the candidate's features and then the link's, and its row in `data`."""
    links = data.examples.columns[LINKS][data.rows, :link_count]
    candidates, slots = np.nonzero(links[:, :, -1])
    samples = data.take(candidates)
    return replace(samples, x=np.hstack([samples.x, links[candidates, slots]])), candidates
