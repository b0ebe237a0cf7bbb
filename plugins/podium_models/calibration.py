"""The base of models that average targets (forests, k-NN, kernels), and their probability calibration."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import override

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.expressions import Expr, log, maximum
from podium.models import Data, Model, Scorer, Settings, Trained
from podium.onnx_graph import Graph
from podium_models.links import OffsetModel, compute_target_offset
from podium_models.losses import build_target_matrix, compute_validation_loss
from podium_models.preprocessing.scaling import PerColumn, apply_formula, emit_formula

HOLDOUT_FRACTION = 0.15
MIN_HOLDOUT_ROWS = 20
INITIAL_PARAMETERS = np.array([1.0, 0.0, -3.0, 0.0])
"""The fields of `Calibration` after `prior`."""


@dataclass(frozen=True)
class Calibration:
    """Maps a class fraction p to the logit `log_weight * ln(p + floor * prior) + linear_weight * p`.

    With two classes, the result is the difference of their logits, plus `intercept`.

    Attributes:
        prior: The class frequencies in training, [width].
        log_weight: The coefficient of the logarithm.
        linear_weight: The coefficient of p.
        log_floor: ln(floor).
        intercept: Used only with two classes.
    """

    prior: Array
    log_weight: float
    linear_weight: float
    log_floor: float
    intercept: float

    @classmethod
    def fit(cls, prior: Array, fractions: Array, holdout: Data) -> Calibration:
        """Return the calibration with the lowest log loss on `holdout`.

        Args:
            prior: The class frequencies in training, [width].
            fractions: The predicted class fractions of `holdout`, [N, width].
            holdout: Rows that the model did not train on.
        """
        from scipy.optimize import minimize

        def compute_loss(parameters: Array) -> float:
            penalty = 0.1 * np.square(parameters - INITIAL_PARAMETERS).sum() / len(fractions)
            return compute_validation_loss(holdout, cls(prior, *parameters).apply(fractions)) + penalty

        bounds = [(0.05, 5), (0, 20), (-6, 3), (-10, 10)]
        return cls(prior, *minimize(compute_loss, INITIAL_PARAMETERS, bounds=bounds, tol=1e-5).x)

    def build_formula(self, fraction: Expr) -> Expr:
        """Return the logit as an expression of the class `fraction`."""
        logit = self._build_logit(fraction, self.prior)
        if len(self.prior) > 1:
            return logit
        return logit - self._build_logit(1 - fraction, 1 - self.prior) + self.intercept

    def apply(self, fractions: Array) -> Array:
        """Return the logits, [N, width], of class `fractions` of that shape."""
        return apply_formula(self.build_formula, fractions)

    def _build_logit(self, fraction: Expr, prior: Array) -> Expr:
        floor = PerColumn(np.exp(self.log_floor) * np.maximum(prior, 1e-4))
        return self.log_weight * log(maximum(fraction, 0) + floor) + self.linear_weight * fraction


@dataclass(frozen=True)
class CalibratedScorer:
    """Applies `calibration` to the class fractions that `scorer` gives."""

    scorer: Scorer
    calibration: Calibration

    def emit(self, graph: Graph, x: str) -> str:
        """Add nodes to `graph` that map the matrix `x`, [N, F], to logits, [N, width]."""
        return emit_formula(graph, self.calibration.build_formula, self.scorer.emit(graph, x))


class CalibratedModel(Trained):
    """Applies `calibration` to the class fractions that `trained` predicts."""

    def __init__(self, trained: Trained, calibration: Calibration) -> None:
        self.trained = trained
        self.calibration = calibration
        self.tolerance = trained.tolerance

    @override
    def predict(self, data: Data) -> Array:
        return self.calibration.apply(self.trained.predict(data))

    @override
    def export(self) -> Scorer:
        return CalibratedScorer(self.trained.export(), self.calibration)


class AveragingModel(Model, ABC):
    """A model that predicts a weighted mean of training targets. Class fractions are calibrated to logits."""

    @abstractmethod
    def fit_regressor(self, train: Data, targets: Array, settings: Settings, effort: Effort) -> Trained:
        """Fit a multi-output regression.

        Args:
            train: The training rows.
            targets: Values or one-hot classes, [N, width].
            settings: The trial's settings.
            effort: Gives the deadline, seed and thread count.

        Returns:
            A model that predicts the columns of `targets`, with no link function.
        """

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        targets = build_target_matrix(train)
        if train.examples.problem == "regression":
            offset = compute_target_offset(train)
            trained = self.fit_regressor(train, targets - offset, settings, effort.share(0.85))
            return OffsetModel(trained, offset) if offset else trained
        prior = np.average(targets, axis=0, weights=train.weight)
        if valid is not None:
            trained = self.fit_regressor(train, targets, settings, effort.share(0.8))
            return CalibratedModel(trained, Calibration.fit(prior, trained.predict(valid), valid))
        calibration = self._calibrate_on_holdout(train, prior, settings, effort.share(0.4))
        return CalibratedModel(self.fit_regressor(train, targets, settings, effort.share(0.95)), calibration)

    def _calibrate_on_holdout(
        self, train: Data, prior: Array, settings: Settings, effort: Effort
    ) -> Calibration:
        """Calibrate a refit, which has no validation rows, by a preliminary fit that holds some out."""
        units, unit_indices = np.unique(train.examples.units[train.rows], return_inverse=True)
        is_holdout = (np.random.default_rng(effort.seed).random(len(units)) < HOLDOUT_FRACTION)[unit_indices]
        if min(is_holdout.sum(), (~is_holdout).sum()) < MIN_HOLDOUT_ROWS:
            return Calibration(prior, *INITIAL_PARAMETERS)
        remainder = train.take(~is_holdout)
        holdout = train.take(is_holdout)
        trained = self.fit_regressor(remainder, build_target_matrix(remainder), settings, effort.share(0.8))
        return Calibration.fit(prior, trained.predict(holdout), holdout)
