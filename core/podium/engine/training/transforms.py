"""The settings that the engine applies for any model: row sampling, feature selection and target scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from podium.arrays import Array, softmax
from podium.examples import Examples
from podium.expressions import Column, Expr, evaluate
from podium.features import Feature
from podium.formulas import apply_box_cox, invert_box_cox, sigmoid
from podium.models import Model, Settings
from podium.onnx_graph import Graph


def choose_features(features: Sequence[Feature], model: Model, settings: Settings, seed: int) -> list[int]:
    """Return the ascending indexes of the features that a model trains on.

    Args:
        features: The stage's features.
        model: Its `accepts` filters them.
        settings: "without" and "column_share" are applied.
        seed: The seed of the "column_share" sample.
    """
    excluded_tags = set(settings.get("without", ()))
    indexes = [
        index
        for index, feature in enumerate(features)
        if not feature.tags & excluded_tags and model.accepts(feature, settings)
    ]
    count = int(np.ceil(len(indexes) * settings.get("column_share", 1)))
    return sorted(np.random.default_rng(seed).permutation(indexes)[:count].tolist())


def choose_rows(examples: Examples, rows: Array, settings: Settings, seed: int) -> Array:
    """Return a mask [N] of the rows that a model trains on.

    Args:
        examples: Supplies times and queries. "row_share" samples whole queries.
        rows: [N], the fold's training indexes.
        settings: "recent_share" and "row_share" are applied.
        seed: The seed of the "row_share" sample.
    """
    mask = np.ones(len(rows), bool)
    if (fraction := settings.get("recent_share", 1)) < 1:
        order = rows if examples.time is None else examples.time[rows]
        mask &= order >= np.nanquantile(order, 1 - fraction)
    if (fraction := settings.get("row_share", 1)) < 1:
        units = rows if examples.query is None else examples.query[rows]
        mask &= np.random.default_rng(seed).random(units.max() + 1)[units] < fraction
    return mask


@dataclass(frozen=True)
class TargetTransform:
    """Converts between the scale on which a model is fitted, and probabilities or target values.

    Attributes:
        problem: "binary", "multiclass" or "regression".
        width: The number of scores for each example.
        class_weights: [classes], from the "balance" setting.
        power: The Box-Cox power, from the "power" setting.
        shift: Added to the target before the Box-Cox transform, to make it positive.
    """

    problem: str
    width: int
    class_weights: Array | None
    power: float | None
    shift: float

    @classmethod
    def from_settings(cls, settings: Settings, examples: Examples, train_rows: Array) -> Self:
        """Return the transform for `settings`, with class weights from `train_rows` [N] of `examples`."""
        target = examples.target[train_rows]
        weights = None
        if examples.classes and (balance := settings.get("balance")):
            fractions = (np.bincount(target.astype(int), minlength=len(examples.classes)) + 1) / len(target)
            weights = fractions**-balance / (fractions ** (1 - balance)).sum()
        power = None if examples.classes else settings.get("power")
        shift = 0.0 if power is None or examples.target.min() > 0 else 1 - float(examples.target.min())
        return cls(examples.problem, examples.width, weights, power, shift)

    def compute_target(self, examples: Examples, rows: Array) -> Array:
        """Return the training target [N] for `rows` [N] of `examples`."""
        if self.power is None:
            return examples.target[rows]
        return evaluate(apply_box_cox(Column("y") + self.shift, self.power), {"y": examples.target[rows]})

    def compute_weight(self, examples: Examples, rows: Array) -> Array | None:
        """Return the sample weights [N] for `rows` [N] of `examples`, or None if they are uniform."""
        weight = None if examples.fit_weight is None else examples.fit_weight[rows]
        if self.class_weights is None:
            return weight
        return self.class_weights[examples.target[rows].astype(int)] * (1 if weight is None else weight)

    def invert_scores(self, raw: Array) -> Array:
        """Convert `raw` scores [N, width + hidden factors] to predictions. Hidden factors pass through."""
        scores, hidden = np.hsplit(np.asarray(raw, np.float64).reshape(len(raw), -1), [self.width])
        if self.problem == "multiclass":
            return np.hstack([softmax(scores + self._logit_offsets), hidden])
        return np.hstack([evaluate(self._build_inverse(Column("raw")), {"raw": scores}), hidden])

    def emit_inverse(self, graph: Graph, raw: str, has_hidden_factors: bool) -> str:
        """Add `invert_scores` to a graph, and return its output node.

        Args:
            graph: The graph under construction.
            raw: The node of the raw scores.
            has_hidden_factors: Whether `raw` has more than `width` columns.
        """
        scores = graph.op("Slice", raw, [0], [self.width], [1]) if has_hidden_factors else raw
        if self.problem == "multiclass":
            scores = graph.op("Softmax", graph.op("Add", scores, self._logit_offsets), axis=1)
        else:
            graph.bind(Column(scores), scores)
            scores = graph.value(self._build_inverse(Column(scores)))
        if not has_hidden_factors:
            return scores
        return graph.op("Concat", scores, graph.op("Slice", raw, [self.width], [1 << 30], [1]), axis=1)

    @property
    def _logit_offsets(self) -> Array:
        """The terms that cancel the class weights' effect on the logits."""
        return np.zeros(max(2, self.width)) if self.class_weights is None else -np.log(self.class_weights)

    def _build_inverse(self, raw: Expr) -> Expr:
        if self.problem == "binary":
            offset = self._logit_offsets[1] - self._logit_offsets[0]
            return sigmoid(raw + offset if offset else raw)
        return raw if self.power is None else invert_box_cox(raw, self.power) - self.shift
