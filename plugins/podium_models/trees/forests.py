"""Random forests and extra trees, built from scikit-learn's single trees."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any, override

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.examples import Examples
from podium.features import Feature
from podium.models import Data, Knob, Recipe, Settings, Trained
from podium.settings import Fraction, NonNegativeFloat, PositiveInt, SettingTypes
from podium.trees import Forest, Tree
from podium_models.calibration import AveragingModel
from podium_models.heuristics import (
    ROW_SHARE_KNOB,
    check_row_limit,
    has_many_classes,
    is_high_cardinality,
    is_plain_table,
)
from podium_models.preprocessing.scaling import normalize_weights
from podium_models.tree_nodes import build_tree
from podium_models.trees.compiled_predictions import predict_fastest

MIN_TREES = 4
MIN_COMPILED_ROWS = 6000
MAX_EARLY_CLASSES = 50
"""One tree serves all classes, but each leaf stores a value for each of them."""
MAX_FEATURE_VALUE = 1e30
"""scikit-learn detects NaN by summing a column in float32, which larger values could overflow."""


class TrainedForest(Trained):
    """Predicts the mean of `trees`, which are the `tree_` objects of scikit-learn regressors."""

    def __init__(self, trees: Sequence[Any]) -> None:
        self.trees = trees

    @override
    def predict(self, data: Data) -> Array:
        x = np.ascontiguousarray(data.x)
        sums = predict_fastest(x, MIN_COMPILED_ROWS, self._sum_with_kernels, self._sum_with_library)
        return sums / len(self.trees)

    @override
    def export(self) -> Forest:
        trees = [replace(tree, values=tree.values / len(self.trees)) for tree in self._converted_trees]
        return Forest(trees, self.trees[0].n_outputs)

    def _sum_with_library(self, x: Array) -> Array:
        return np.asarray(sum(tree.value[tree.apply(x), :, 0] for tree in self.trees))

    def _sum_with_kernels(self, x: Array) -> Array:
        return Forest(self._converted_trees, self.trees[0].n_outputs).sum_leaves(x)

    @cached_property
    def _converted_trees(self) -> list[Tree]:
        return [
            build_tree(
                tree.children_left,
                tree.children_right,
                tree.feature,
                tree.threshold,
                tree.missing_go_to_left,
                tree.value[:, :, 0],
            )
            for tree in self.trees
        ]


class ForestModel(AveragingModel):
    """Deep regression trees. On one-hot classes, their squared error equals the Gini criterion.

    Attributes:
        splitter: scikit-learn's split strategy, "best" or "random".
    """

    splitter: str
    setting_types: SettingTypes = {
        "trees": PositiveInt,
        "feature_share": Fraction,
        "leaf_rows": PositiveInt,
        "most_leaves": PositiveInt,
        "bootstrap": NonNegativeFloat,
    }
    averages_refits = True
    scale_factors: Mapping[str, float] = {"trees": 2, "most_leaves": 2}
    knobs = (
        Knob("feature_share", (0.15, 0.3, 0.5, 0.8)),
        Knob("leaf_rows", (1, 2, 4, 8, 16, 32)),
        Knob("trees", (64, 128, 256)),
        Knob("most_leaves", (2000, 4000, 8000)),
        ROW_SHARE_KNOB,
    )

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        return check_row_limit(examples, 300_000)

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        return not is_high_cardinality(feature)

    @override
    def fit_regressor(self, train: Data, targets: Array, settings: Settings, effort: Effort) -> Trained:
        from sklearn.tree import DecisionTreeRegressor

        x = np.asfortranarray(np.clip(train.x, -MAX_FEATURE_VALUE, MAX_FEATURE_VALUE))
        weights = normalize_weights(train)
        has_missing = bool(np.isnan(x).any())
        # Every node is exported and loaded, so a large table gets larger leaves rather than more.
        min_leaf_rows = max(settings["leaf_rows"], round(len(x) / settings["most_leaves"] / 2))

        def fit_tree(index: int) -> Any:
            rng = np.random.default_rng([effort.seed, index])
            tree = DecisionTreeRegressor(
                splitter=self.splitter,
                max_features=math.ceil(settings["feature_share"] * x.shape[1]),
                min_samples_leaf=min_leaf_rows,
                random_state=rng.integers(1 << 31),
            )
            counts = rng.poisson(settings["bootstrap"], len(x)) if settings["bootstrap"] else 1
            sample_weights = weights * counts if (weights * counts).any() else weights
            return tree.fit(x, targets, sample_weights.astype(np.float64), check_input=has_missing).tree_

        # `buffersize` consumes the indices lazily and in this thread, so that decisions replay in order.
        indices = takewhile(
            lambda index: index < MIN_TREES or not effort.should_stop("forest_tree"), range(settings["trees"])
        )
        with ThreadPoolExecutor(effort.threads) as pool:
            return TrainedForest(list(pool.map(fit_tree, indices, buffersize=effort.threads)))


class ExtraTrees(ForestModel):
    """The "extra_trees" model: random thresholds, with every row in every tree."""

    libraries = ("sklearn.tree",)
    splitter = "random"
    defaults: Settings = {
        "trees": 64,
        "feature_share": 0.4,
        "leaf_rows": 1,
        "most_leaves": 2000,
        "bootstrap": 0,
    }

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        if has_many_classes(examples) and examples.width <= MAX_EARLY_CLASSES:
            return [Recipe(rank=6, share=0.2)]
        # It does best where each row can have its own leaf.
        if is_plain_table(examples) and len(examples) < 10_000:
            return [Recipe(rank=11, share=0.15)]
        return [Recipe(rank=20 if examples.classes and len(examples) < 10_000 else 64, share=0.15)]


class RandomForest(ForestModel):
    """The "random_forest" model: optimal thresholds, on Poisson bootstrap samples."""

    libraries = ("sklearn.tree",)
    default = False
    splitter = "best"
    defaults: Settings = {**ExtraTrees.defaults, "feature_share": 0.25, "bootstrap": 0.8}

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe(rank=58 if len(examples) < 10_000 else 85, share=0.15)]
