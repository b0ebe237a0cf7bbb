"""Airbnb's hybrid: a network over the leaves of boosted trees and the score of a factorisation machine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Annotated, Any, override

import numpy as np
from pydantic import Field

from podium.arrays import Array
from podium.effort import Effort
from podium.expressions import Column, Vocabulary
from podium.features import Feature
from podium.models import Data, Knob, Scorer, Settings, Trained
from podium.onnx_graph import Graph
from podium.settings import PositiveInt, SettingTypes
from podium.trees import Forest
from podium_ctr.fm.models import FM
from podium_ctr.networks.cross_fitting import cross_fit_scores
from podium_ctr.networks.models import OptionalNetwork
from podium_models.trees.lightgbm import LightGBM
from podium_models.trees.lightgbm_booster import TrainedLightGBM, train_booster

TREE_SETTINGS = MappingProxyType({"learning_rate": 0.1, "min_data_in_leaf": 50})
"""The network trains on the trees' own training rows, so no leaf may be small enough to memorize them."""


@dataclass(frozen=True)
class LeafScorer:
    """The exported form of a `TrainedLeafNetwork`.

    Attributes:
        leaves: Outputs each tree's leaf index.
        fm: The factorisation machine.
        fm_columns: The indices of the matrix columns that it reads.
        network: Reads the leaf indices, followed by the factorisation machine's score.
    """

    leaves: Forest
    fm: Scorer
    fm_columns: Array
    network: Scorer

    def emit(self, graph: Graph, x: str) -> str:
        """Add nodes to `graph` that map the matrix `x`, [N, F], to raw scores, [N, 1]."""
        fm_outputs = self.fm.emit(graph, graph.op("Gather", x, self.fm_columns, axis=1))
        fm_score = graph.op("Slice", fm_outputs, [0], [1], [1])
        inputs = graph.op("Concat", self.leaves.emit(graph, x), fm_score, axis=1)
        return self.network.emit(graph, graph.cast(inputs, np.float32))


@dataclass(frozen=True)
class LeafEncoder:
    """Replaces a feature matrix by the network's inputs.

    Attributes:
        trees: The boosted trees.
        leaf_count: The maximum number of leaves of a tree.
        fm: The factorisation machine.
        fm_columns: The indices of the matrix columns that it reads.
    """

    trees: TrainedLightGBM
    leaf_count: int
    fm: Trained
    fm_columns: Array

    def encode_inputs(self, data: Data, fm_scores: Array | None = None) -> Data:
        """Return `data` with a code for each tree, and `fm_scores` [N], by default those of `fm`."""
        if fm_scores is None:
            fm_scores = self.fm.predict(_select_columns(data, self.fm_columns))[:, 0]
        leaves = self.trees.booster.predict(
            data.x, pred_leaf=True, num_iteration=self.trees.iteration_count, num_threads=self.trees.threads
        ).reshape(len(data.x), -1)
        leaf = Vocabulary(Column("leaf"), np.arange(self.leaf_count, dtype=float))
        features = [Feature(f"leaf({tree})", leaf) for tree in range(leaves.shape[1])]
        features.append(Feature("score(fm)", Column("fm"), frozenset(["scores"])))
        return replace(data, x=np.column_stack([leaves, fm_scores]).astype(np.float32), features=features)

    def export_leaves(self) -> Forest:
        """Return the trees with one output each: the index of the row's leaf."""
        forest = replace(self.trees, offset=0.0).export()
        assert isinstance(forest, Forest)  # Their objectives have no link function.
        trees = forest.trees
        indices = np.concatenate([np.arange(count) for count in trees.leaves])
        nodes = replace(trees.nodes, values=indices)
        return Forest(replace(trees, nodes=nodes, targets=np.arange(len(trees.leaves))), len(trees.leaves))


class TrainedLeafNetwork(Trained):
    """Applies `network` to the outputs of `encoder`."""

    def __init__(self, encoder: LeafEncoder, network: Trained) -> None:
        self.encoder = encoder
        self.network = network
        self.rounds = network.rounds
        self.tolerance = network.tolerance

    @override
    def predict(self, data: Data) -> Array:
        return self.network.predict(self.encoder.encode_inputs(data))

    @override
    def export(self) -> LeafScorer:
        encoder = self.encoder
        return LeafScorer(
            encoder.export_leaves(), encoder.fm.export(), encoder.fm_columns, self.network.export()
        )


class LeafNetwork(OptionalNetwork):
    """An MLP over an embedding of each tree's leaf, and a factorisation machine's out-of-fold score."""

    libraries = ("lightgbm",)
    defaults = MappingProxyType({**OptionalNetwork.defaults, "size": 4, "trees": 40, "leaves": 12})
    setting_types: SettingTypes = {
        **OptionalNetwork.setting_types,
        "trees": PositiveInt,
        "leaves": Annotated[int, Field(ge=2, le=1024)],
    }
    knobs: Sequence[Knob] = (
        Knob("trees", (20, 40, 100)),
        Knob("leaves", (6, 12, 31)),
        *OptionalNetwork.knobs,
    )

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        return True

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        tree_settings: dict[str, Any] = {
            **LightGBM.defaults,
            **TREE_SETTINGS,
            "objective": "binary" if train.examples.classes else "regression",
            "rounds": settings["trees"],
            "num_leaves": settings["leaves"],
        }
        trees = train_booster(train, None, tree_settings, effort.share(0.2))
        fm = FM()
        fm_columns = np.flatnonzero([fm.accepts(feature, fm.defaults) for feature in train.features])
        fm_data = _select_columns(train, fm_columns)
        # Its scores for its own training rows would be far more accurate than those for new rows.
        fm_scores, rounds = cross_fit_scores(fm, fm_data, fm.defaults, effort.share(0.35))
        trained_fm = fm.fit(fm_data, None, {**fm.defaults, "rounds": rounds}, effort.share(0.25))
        encoder = LeafEncoder(trees, settings["leaves"], trained_fm, fm_columns)
        network = super().fit(
            encoder.encode_inputs(train, fm_scores), valid and encoder.encode_inputs(valid), settings, effort
        )
        return TrainedLeafNetwork(encoder, network)


def _select_columns(data: Data, columns: Array) -> Data:
    return replace(data, x=data.x[:, columns], features=[data.features[index] for index in columns])
