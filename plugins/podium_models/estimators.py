"""Wraps any scikit-learn estimator that skl2onnx converts as a Podium model."""

from dataclasses import dataclass
from typing import Any, override

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.examples import Examples
from podium.expressions import Expr, log, maximum
from podium.models import ENGINE_SETTING_TYPES, Data, Model, Settings, Trained
from podium.onnx_graph import Graph
from podium.settings import SettingTypes
from podium_models.library_parameters import wrap_library_errors
from podium_models.links import OffsetModel, compute_target_offset
from podium_models.preprocessing.design_matrix import DesignMatrix
from podium_models.preprocessing.scaling import apply_formula, emit_formula, normalize_weights
from podium_models.sklearn_export import OnnxEstimator, convert_estimator

PROBABILITY_FLOOR = 1e-3
"""Added to probabilities, which may be zero, and whose float32 rounding a logarithm would magnify."""


def _build_log_probability(probability: Expr) -> Expr:
    return log(maximum(probability, 0) + PROBABILITY_FLOOR)


@dataclass(frozen=True)
class ClassMapping:
    """Maps the probabilities of the classes in one fold to the logits of all classes.

    Attributes:
        seen_classes: The index of each class that the estimator was trained on, [S].
        class_count: The number of classes in the task.
    """

    seen_classes: Array
    class_count: int

    def compute_logits(self, probabilities: Array) -> Array:
        """Return the logits, [N, width], of `probabilities`, [N, S]."""
        return apply_formula(_build_log_probability, probabilities @ self._scatter) @ self._contrast

    def emit(self, graph: Graph, probabilities: str) -> str:
        """Add the nodes of `compute_logits` to `graph`, for the node `probabilities`."""
        scattered = graph.op("MatMul", probabilities, self._scatter)
        return graph.op("MatMul", emit_formula(graph, _build_log_probability, scattered), self._contrast)

    @property
    def _scatter(self) -> Array:
        return np.eye(self.class_count)[self.seen_classes]

    @property
    def _contrast(self) -> Array:
        return np.eye(self.class_count) if self.class_count > 2 else np.array([[-1.0], [1.0]])


@dataclass(frozen=True)
class EstimatorScorer:
    """The exported form of a `TrainedEstimator`, with the same fields."""

    design: DesignMatrix
    estimator: OnnxEstimator
    classes: ClassMapping | None

    def emit(self, graph: Graph, x: str) -> str:
        """Add nodes to `graph` that map the matrix `x`, [N, F], to raw scores, [N, width]."""
        output = self.estimator.emit(graph, self.design.emit(graph, x))
        return self.classes.emit(graph, output) if self.classes else graph.op("Reshape", output, [-1, 1])


@dataclass
class TrainedEstimator(Trained):
    """A fitted scikit-learn estimator.

    Attributes:
        design: Builds the estimator's input.
        estimator: The fitted classifier or regressor.
        classes: None for a regressor.
    """

    design: DesignMatrix
    estimator: Any
    classes: ClassMapping | None
    tolerance = 1e-4

    @override
    def predict(self, data: Data) -> Array:
        x = self.design.transform(data.x)
        if self.classes:
            return self.classes.compute_logits(self.estimator.predict_proba(x))
        return self.estimator.predict(x).astype(np.float64).reshape(-1, 1)

    @override
    def export(self) -> EstimatorScorer:
        sample = np.zeros((1, self.design.width), np.float32)
        return EstimatorScorer(self.design, convert_estimator(self.estimator, sample), self.classes)


class Estimator(Model):
    """A model from scikit-learn estimators, as in `{"svr": Estimator(SVR())}`.

    They receive scaled, imputed numbers and one-hot codes. Settings that name their parameters are passed
    on. They do not check the deadline, so a fit that overruns it is killed.

    Args:
        *estimators: An unfitted classifier with `predict_proba`, an unfitted regressor, or one of each.
    """

    libraries = ("sklearn", "skl2onnx")

    def __init__(self, *estimators: Any) -> None:
        self.estimators = estimators

    @override
    def get_setting_types(self) -> SettingTypes:
        return {name: Any for estimator in self.estimators for name in estimator.get_params()}

    @override
    def check_settings(self, settings: Settings, examples: Examples) -> None:
        from sklearn.base import clone

        estimator = clone(self._select_estimator(examples))
        parameters = {name: value for name, value in settings.items() if name not in ENGINE_SETTING_TYPES}
        with wrap_library_errors(type(estimator).__name__, parameters, ValueError):
            estimator.set_params(**parameters)
            # Only `fit` checks values in the public API, and it may need more rows than a sample has.
            for component in [estimator, *estimator.get_params().values()]:
                if hasattr(component, "_parameter_constraints"):
                    component._validate_params()

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        estimator = self._select_estimator(examples)
        if estimator is None:
            return "it has no regressor" if examples.problem == "regression" else "it has no classifier"
        name = type(estimator).__name__
        if examples.problem != "regression" and not hasattr(estimator, "predict_proba"):
            return f"{name} has no predict_proba. Wrap it in CalibratedClassifierCV"
        if examples.fit_weight is not None and not _find_weight_parameter(estimator):
            return f"{name}.fit has no sample_weight parameter, and this task has row weights"
        return None

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        from sklearn.base import clone

        estimator = clone(self._select_estimator(train.examples))
        parameters = estimator.get_params()
        seeds = {
            name: effort.seed
            for name, value in parameters.items()
            if name.endswith("random_state") and value is None
        }
        estimator.set_params(**seeds | {name: settings[name] for name in settings if name in parameters})
        design = DesignMatrix.fit(train)
        weight_parameter = _find_weight_parameter(estimator) or "sample_weight"
        weights = {} if train.weight is None else {weight_parameter: normalize_weights(train)}
        if train.examples.problem == "regression":
            offset = compute_target_offset(train)  # skl2onnx computes in float32.
            estimator.fit(design.transform(train.x), train.y - offset, **weights)
            trained = TrainedEstimator(design, estimator, None)
            return OffsetModel(trained, offset) if offset else trained
        estimator.fit(design.transform(train.x), train.y.astype(np.int64), **weights)
        classes = ClassMapping(estimator.classes_, max(train.examples.width, 2))
        return TrainedEstimator(design, estimator, classes)

    def _select_estimator(self, examples: Examples) -> Any:
        from sklearn.base import is_classifier

        needs_classifier = examples.problem != "regression"
        matches = (estimator for estimator in self.estimators if is_classifier(estimator) == needs_classifier)
        return next(matches, None)


def _find_weight_parameter(estimator: Any) -> str | None:
    """Return the parameter of `fit` that takes row weights. A pipeline passes them to its last step."""
    from sklearn.pipeline import Pipeline
    from sklearn.utils.validation import has_fit_parameter

    if isinstance(estimator, Pipeline):
        name, last_step = estimator.steps[-1]
        parameter = _find_weight_parameter(last_step)
        return parameter and f"{name}__{parameter}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None
