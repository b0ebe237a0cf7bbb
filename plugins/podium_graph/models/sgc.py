"""Simple graph convolution: logistic regression on diffused features. It needs no PyTorch."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from podium.arrays import Array, sample_by_stride
from podium.effort import Effort
from podium.examples import Examples
from podium.features import Feature
from podium.models import Data, Model, Recipe, Settings, Trained
from podium.onnx_graph import Graph
from podium.settings import PositiveFloat, SettingTypes
from podium_graph.architectures import NOT_A_GRAPH
from podium_graph.data.nodes import DIFFUSED
from podium_graph.examples import NodeExamples

DEFAULTS: Settings = {"penalty": 0.15}
ABSENT_CLASS_LOGIT = -20.0
MAX_ROWS = 50_000


class SGC(Model):
    """Logistic regression on the diffused components. The setting `penalty` is the L2 strength."""

    libraries = ("sklearn.linear_model",)
    defaults = DEFAULTS
    setting_types: SettingTypes = {"penalty": PositiveFloat}

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        if not isinstance(examples, NodeExamples):
            return NOT_A_GRAPH
        return None if examples.column_names[DIFFUSED] else "the nodes have no features"

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe(rank=1), Recipe({"penalty": 0.5}, rank=12), Recipe({"penalty": 0.05}, rank=13)]

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        """Accept no feature: SGC reads all components, unscaled so that the minor ones are shrunk most."""
        return False

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        sample = sample_by_stride(np.arange(len(train.y)), MAX_ROWS)
        x = train.examples.columns[DIFFUSED][train.rows[sample]]
        y = train.y[sample].astype(int)
        class_count = len(train.examples.classes)
        present_classes = np.unique(y)
        coefficients = np.zeros((x.shape[1], class_count))
        intercepts = np.full(class_count, ABSENT_CLASS_LOGIT)
        intercepts[present_classes] = 0
        if len(present_classes) > 1:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                regression = LogisticRegression(alpha=settings["penalty"])
                regression.fit(x, y, None if train.weight is None else train.weight[sample])
            fitted_classes = present_classes if len(present_classes) > 2 else present_classes[1:]
            coefficients[:, fitted_classes] = regression.coef_.T
            intercepts[fitted_classes] = regression.intercept_
        if class_count > 2:
            return TrainedSGC(coefficients, intercepts)
        return TrainedSGC(np.diff(coefficients), np.diff(intercepts))


@dataclass
class TrainedSGC(Trained):
    """A linear map from the diffused components to logits: one for each class, or one for two classes.

    Attributes:
        coefficients: [components, logits].
        intercepts: [logits].
    """

    coefficients: Array
    intercepts: Array

    @override
    def predict(self, data: Data) -> Array:
        return data.examples.columns[DIFFUSED][data.rows] @ self.coefficients + self.intercepts

    @override
    def export(self) -> TrainedSGC:
        return self

    def emit(self, graph: Graph, x: str) -> str:
        """Add the model to `graph` and return the name of its logits. The matrix `x` is not read."""
        components = graph.cast(graph.input(DIFFUSED), np.float64)
        return graph.op("Gemm", components, self.coefficients, self.intercepts)
