"""Decision rules, which convert a blend's class probabilities to the labels that the metric rewards."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce
from typing import override

import numpy as np

from podium.arrays import Array, select_top_class
from podium.engine.context.subsampling import sample_units
from podium.examples import Examples
from podium.onnx_graph import Graph

MAX_TUNING_UNITS = 30_000
RARE_CLASS_FRACTION = 0.01
"""Below this, the best threshold may lie outside the default range."""


class DecisionRule(ABC):
    """Selects labels from probabilities, identically in NumPy and in the graph."""

    @abstractmethod
    def adjust_probabilities(self, probabilities: Array) -> Array:
        """Return `probabilities` [N, width] as `Examples.judge` must receive them to score this rule."""

    def predict_labels(self, probabilities: Array, classes: list[str]) -> Array:
        """Return the labels [N], among `classes`, for `probabilities` [N, width]."""
        return np.array(classes, object)[select_top_class(self.adjust_probabilities(probabilities))]

    @abstractmethod
    def emit_labels(self, graph: Graph, probabilities: str, classes: list[str]) -> str:
        """Add `predict_labels` to `graph`, given the node `probabilities` [N, K]. Return the labels' node."""


@dataclass(frozen=True)
class ClassMultipliers(DecisionRule):
    """Selects the class with the highest probability after scaling. With two classes, this is a threshold.

    Attributes:
        multipliers: [K], the factor of each probability.
    """

    multipliers: Array

    @override
    def adjust_probabilities(self, probabilities: Array) -> Array:
        if probabilities.shape[1] > 1:
            return probabilities * self.multipliers
        positive = probabilities * self.multipliers[1]
        return positive / (positive + (1 - probabilities) * self.multipliers[0])

    @override
    def emit_labels(self, graph: Graph, probabilities: str, classes: list[str]) -> str:
        return _emit_top_label(graph, graph.op("Mul", probabilities, self.multipliers), classes)


@dataclass(frozen=True)
class CutPoints(DecisionRule):
    """Selects, among over two ordered classes, the interval that holds the expected class index.

    Attributes:
        cut_points: [K - 1], ascending.
    """

    cut_points: Array

    @override
    def adjust_probabilities(self, probabilities: Array) -> Array:
        indexes, offsets = self._get_coefficients()
        return (probabilities @ indexes)[:, None] * indexes - offsets

    @override
    def emit_labels(self, graph: Graph, probabilities: str, classes: list[str]) -> str:
        indexes, offsets = self._get_coefficients()
        expected_index = graph.op("MatMul", probabilities, indexes[:, None])
        scores = graph.op("Sub", graph.op("Mul", expected_index, indexes), offsets)
        return _emit_top_label(graph, scores, classes)

    def _get_coefficients(self) -> tuple[Array, Array]:
        """Return the slope and offset of a line for each class. Consecutive lines cross at a cut point."""
        return np.arange(len(self.cut_points) + 1.0), np.cumsum([0, *self.cut_points])


@dataclass(frozen=True)
class TopLabels(DecisionRule):
    """Selects the `count` most probable labels, best first and separated by spaces."""

    count: int

    @override
    def adjust_probabilities(self, probabilities: Array) -> Array:
        return probabilities

    @override
    def predict_labels(self, probabilities: Array, classes: list[str]) -> Array:
        if probabilities.shape[1] == 1:
            probabilities = np.hstack([1 - probabilities, probabilities])
        indexes = np.argsort(-probabilities, axis=1, kind="stable")[:, : self.count]
        return np.array([" ".join(labels) for labels in np.array(classes, object)[indexes]], object)

    @override
    def emit_labels(self, graph: Graph, probabilities: str, classes: list[str]) -> str:
        class_indexes = np.arange(len(classes))
        labels = []
        for rank in range(self.count):
            index = graph.op("ArgMax", probabilities, axis=1, keepdims=0)
            spellings = [f" {label}" if rank else label for label in classes]
            labels.append(graph.op("Gather", np.array(spellings, object), index))
            is_selected = graph.op("Equal", graph.op("Unsqueeze", index, [1]), class_indexes)
            probabilities = graph.op("Where", is_selected, -1.0, probabilities)
        return reduce(lambda first, second: graph.op("StringConcat", first, second), labels)


def fit_decision_rule(examples: Examples, rows: Array, predictions: Array) -> DecisionRule | None:
    """Tune the decision rule that the metric declares.

    Args:
        examples: Supplies the metric and the truth.
        rows: [N], the indexes of the examples to tune on.
        predictions: [N, width], their out-of-fold probabilities.

    Returns:
        The rule, or None if the submission holds no labels.
    """
    metric = examples.metric
    if metric.postprocess == "top_k":
        return TopLabels(min(metric.k or 1, len(examples.classes)))
    if metric.takes != "label":
        return None
    if metric.postprocess == "cut_points" and examples.width > 1:
        is_sampled = np.isin(rows, sample_units(examples, rows, MAX_TUNING_UNITS))
        return _tune_cut_points(examples, rows[is_sampled], predictions[is_sampled])
    return _tune_multipliers(examples, rows, predictions)


def _emit_top_label(graph: Graph, scores: str, classes: list[str]) -> str:
    return graph.op("Gather", np.array(classes, object), graph.op("ArgMax", scores, axis=1, keepdims=0))


def _compute_errors(examples: Examples, rows: Array, predictions: Array, rules: list[DecisionRule]) -> Array:
    score = examples.judge(rows)
    return np.array(
        [examples.metric.compute_error(score(rule.adjust_probabilities(predictions))) for rule in rules]
    )


def _smooth_errors(errors: Array) -> Array:
    return np.convolve(np.pad(errors, 1, mode="edge"), [0.3, 0.4, 0.3], mode="valid")


def _tune_multipliers(examples: Examples, rows: Array, predictions: Array) -> ClassMultipliers:
    """Search a threshold for two classes, or an exponent of the class frequencies for more."""
    counts = np.bincount(examples.target.astype(int), minlength=len(examples.classes)) + 1.0
    if examples.width == 1:
        max_logit = 10 if counts.min() < RARE_CLASS_FRACTION * counts.sum() else 5
        thresholds = 1 / (1 + np.exp(-np.linspace(-max_logit, max_logit, 10 * max_logit + 1)))
        candidates = [np.array([threshold, 1 - threshold]) for threshold in thresholds]
    else:
        candidates = [counts**-power for power in np.linspace(-0.5, 1, 7)]
    errors = _compute_errors(examples, rows, predictions, [*map(ClassMultipliers, candidates)])
    # Ties go to the candidate that changes the probabilities least.
    distortions = [np.log(candidate).std() for candidate in candidates]
    return ClassMultipliers(candidates[np.lexsort((distortions, _smooth_errors(errors).round(9)))[0]])


def _tune_cut_points(examples: Examples, rows: Array, predictions: Array) -> DecisionRule:
    """Search the spacing and the offset of equally spaced cut points.

    Quadratic kappa is maximized by rounding a linear function of the expected index. A separate search for
    each cut point would only fit the noise of the rare classes.
    """
    mean_index = examples.target[rows].mean()
    midpoints = np.arange(examples.width - 1) + 0.5 - mean_index
    spacings = np.geomspace(1, 0.1, 16)
    offsets = np.array([0, -0.1, 0.1, -0.2, 0.2])
    rules: list[DecisionRule] = [
        CutPoints(mean_index + (midpoints + offset) * spacing) for offset in offsets for spacing in spacings
    ]
    errors = _compute_errors(examples, rows, predictions, rules).reshape(len(offsets), -1)
    return rules[int(np.apply_along_axis(_smooth_errors, 1, errors).argmin())]
