"""Ridge and logistic regression on scaled numbers, their ramps and one-hot codes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from podium.arrays import Array, sample_by_stride
from podium.effort import Effort
from podium.examples import Examples
from podium.models import Data, Knob, Model, Recipe, Settings, Trained
from podium.onnx_graph import Graph
from podium.settings import NonNegativeInt, PositiveInt, SettingTypes
from podium_models.heuristics import check_row_limit, has_few_rows
from podium_models.losses import (
    build_target_matrix,
    compute_log_losses,
    compute_probabilities,
    compute_validation_loss,
)
from podium_models.preprocessing.design_matrix import DesignMatrix
from podium_models.preprocessing.scaling import TargetScale, normalize_weights
from podium_models.sklearn_export import OnnxEstimator, convert_estimator

MAX_PENALTY = 300.0
PENALTY_DIVISORS = (1, 3, 10, 30, 100, 300, 1000, 3000)
"""The regularization path, as divisors of `MAX_PENALTY`. `Trained.rounds` is the one that validated best."""
DEFAULT_PENALTY_DIVISOR = 100
MAX_STANDARD_SCORE = 6.0
"""Wider than a network's bound, since a linear model cannot undo the distortion that clipping causes."""


@dataclass(frozen=True)
class LinearScorer:
    """The exported form of `TrainedLinear`.

    Attributes:
        design: Builds the dense inputs.
        dense_model: The intercept and the dense coefficients.
        code_coefficients: [embedding rows, width].
    """

    design: DesignMatrix
    dense_model: OnnxEstimator
    code_coefficients: Array

    def emit(self, graph: Graph, x: str) -> str:
        """Add nodes to `graph` that map the matrix `x`, [N, F], to raw scores, [N, width]."""
        scores = self.dense_model.emit(graph, graph.cast(self.design.emit(graph, x), np.float64))
        if not len(self.code_coefficients):
            return scores
        # Equal to a product with one-hot columns, without building them.
        effects = graph.op("Gather", self.code_coefficients, self.design.preprocessor.emit_codes(graph, x))
        return graph.op("Add", scores, graph.op("ReduceSum", effects, [1], keepdims=0))


@dataclass
class TrainedLinear(Trained):
    """A trained linear model.

    Attributes:
        design: Builds the dense inputs.
        values: [1 + design.width + embedding rows, width], with the intercept first.
        rounds: The divisor of `MAX_PENALTY` that it was fitted with.
    """

    design: DesignMatrix
    values: Array
    rounds: int | None = None

    @override
    def predict(self, data: Data) -> Array:
        intercept, dense, code_coefficients = self._split_values()
        effects = code_coefficients[self.design.preprocessor.transform_codes(data.x)].sum(axis=1)
        return intercept + self.design.transform(data.x) @ dense + effects

    @override
    def export(self) -> LinearScorer:
        from sklearn.linear_model import LinearRegression

        intercept, dense, code_coefficients = self._split_values()
        estimator = LinearRegression()
        estimator.coef_ = dense.T
        estimator.intercept_ = intercept[0]
        estimator.n_features_in_ = len(dense)
        dense_model = convert_estimator(estimator, np.zeros((1, len(dense))))
        return LinearScorer(self.design, dense_model, code_coefficients)

    def _split_values(self) -> list[Array]:
        return np.split(self.values, [1, 1 + self.design.width])


class Objective:
    """The summed squared or log loss with an L2 penalty, over a dense and a sparse block of columns.

    Args:
        design: Builds the dense block.
        data: The training rows.

    Attributes:
        dense: A column of ones, then the design matrix, float32 [N, D].
        sparse: One-hot codes, CSR [N, S].
        weight: Row weights with a mean of 1, [N, 1].
        targets: Standardized values or one-hot classes, float32 [N, width].
        is_value: Whether the problem is a regression.
        counts: The approximate Hessian diagonal of the sparse block, [S, 1].
    """

    def __init__(self, design: DesignMatrix, data: Data) -> None:
        from scipy.sparse import csr_array

        self.design = design
        self.scale = TargetScale.fit(data)
        codes = design.preprocessor.transform_codes(data.x)
        row_starts = np.arange(len(codes) + 1) * codes.shape[1]
        shape = (len(codes), design.preprocessor.embedding_row_count)
        self.sparse = csr_array((np.ones(codes.size, np.float32), codes.ravel(), row_starts), shape)
        self.dense = np.column_stack([np.ones(len(codes), np.float32), design.transform(data.x)])
        self.weight = normalize_weights(data)[:, None]
        self.is_value = data.examples.problem == "regression"
        self.targets, self.offset = self.scale.split_targets(build_target_matrix(data), self.is_value)
        curvature = 1.0 if self.is_value else float(self.targets.var(axis=0).mean())
        sample = sample_by_stride(self.dense, 5000).astype(np.float64)
        self._dense_hessian = np.linalg.eigh(sample.T @ sample * (curvature * len(codes) / len(sample)))
        self.counts = curvature * (self.sparse.T @ self.weight)

    def minimize(self, initial_values: Array, penalty: float, max_iterations: int, effort: Effort) -> Array:
        """Run L-BFGS, preconditioned by the approximate Hessian so that few iterations are needed.

        Args:
            initial_values: Coefficients on the standardized scale, [D + S, width].
            penalty: The L2 coefficient. The intercept is not penalized.
            max_iterations: The iteration limit.
            effort: Gives the deadline.

        Returns:
            The new coefficients, [D + S, width].
        """
        from scipy.optimize import minimize

        eigenvalues, eigenvectors = self._dense_hessian
        whitening = eigenvectors / np.sqrt(np.maximum(eigenvalues, 0) + penalty)
        sparse_scale = (self.counts + penalty) ** -0.5

        def apply_step(flat_step: Array) -> Array:
            dense_step, sparse_step = np.split(flat_step.reshape(initial_values.shape), [len(whitening)])
            return initial_values + np.vstack([whitening @ dense_step, sparse_scale * sparse_step])

        def evaluate_step(flat_step: Array) -> tuple[float, Array]:
            loss, gradient = self._compute_loss_and_gradient(apply_step(flat_step), penalty)
            dense_gradient, sparse_gradient = np.split(gradient, [len(whitening)])
            return loss, np.vstack([whitening.T @ dense_gradient, sparse_scale * sparse_gradient]).ravel()

        def check_deadline(intermediate_result: object) -> None:
            if effort.should_stop("lbfgs_iteration"):
                raise StopIteration

        result = minimize(
            evaluate_step,
            np.zeros(initial_values.size),
            jac=True,
            method="L-BFGS-B",
            callback=check_deadline,
            options={"maxiter": max_iterations, "ftol": 1e-5, "maxcor": 6, "maxls": 8},
        )
        return apply_step(result.x)

    def build_model(self, values: Array, rounds: int | None) -> Trained:
        """Return the model with the standardized coefficients `values`, at the penalty divisor `rounds`."""
        return TrainedLinear(self.design, self.unscale_coefficients(values), rounds)

    def unscale_coefficients(self, values: Array) -> Array:
        """Return the standardized coefficients `values`, [D + S, width], on the scale of the target."""
        restored = values * self.scale.spread
        restored[0] += self.scale.centre
        return restored

    def _compute_loss_and_gradient(self, values: Array, penalty: float) -> tuple[float, Array]:
        dense_values, sparse_values = np.split(values.astype(np.float32), [self.dense.shape[1]])
        scores = self.dense @ dense_values + self.sparse @ sparse_values + self.offset
        residuals = (scores if self.is_value else compute_probabilities(scores)) - self.targets
        losses = np.square(residuals[:, 0]) / 2 if self.is_value else compute_log_losses(scores, self.targets)
        residuals *= self.weight
        penalized = np.vstack([0 * values[:1], values[1:]])
        loss = (losses * self.weight[:, 0]).sum(dtype=np.float64) + penalty * np.square(penalized).sum() / 2
        gradient = np.vstack([self.dense.T @ residuals, self.sparse.T @ residuals]) + penalty * penalized
        return float(loss), gradient


class Linear(Model):
    """Ridge or logistic regression. Each fit selects its own penalty on the validation rows."""

    libraries = ("sklearn.linear_model", "skl2onnx")
    stacks = True
    is_random = False
    defaults: Settings = {"ramps": 0, "iterations": 25}
    setting_types: SettingTypes = {"ramps": NonNegativeInt, "iterations": PositiveInt}
    knobs = (Knob("ramps", (0, 4, 8, 16, 32)),)

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        return check_row_limit(examples, 2_000_000)

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        is_promising = has_few_rows(examples) or not examples.named("number")
        return [
            Recipe({"without": ["target_mean"]}, 5 if is_promising else 42, 0.1),
            Recipe({"ramps": 12}, 24 if is_promising else 46, 0.1),
        ]

    @override
    def list_stack_recipes(self, examples: Examples) -> Sequence[Recipe]:
        if not examples.prefers_stack:
            return self.portfolio(examples)
        # One penalty serves all inputs, so many weak features would also shrink the scores' coefficients.
        return [Recipe({"without": ["inherited"]}, 4, 0.1), Recipe({"without": ["target_mean"]}, 25, 0.1)]

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        design = DesignMatrix.fit(train, settings["ramps"], most_levels=0, limit=MAX_STANDARD_SCORE)
        return fit_regularization_path(Objective(design, train), valid, settings, effort)


def fit_regularization_path(
    objective: Objective, valid: Data | None, settings: Settings, effort: Effort
) -> Trained:
    """Fit decreasing penalties with warm starts, until the validation loss rises.

    Args:
        objective: The training objective.
        valid: The validation rows. Without them, the path ends near the divisor `settings["rounds"]`.
        settings: "iterations" is the L-BFGS limit per penalty.
        effort: Gives the deadline.

    Returns:
        The model with the lowest validation loss, or without `valid` the last one.
    """
    values = np.zeros((objective.dense.shape[1] + objective.sparse.shape[1], len(objective.offset)))
    best_model = objective.build_model(values, None)
    min_loss = math.inf
    effort = effort.share(0.9)
    max_divisor = 1.7 * settings.get("rounds", DEFAULT_PENALTY_DIVISOR) if valid is None else math.inf
    for divisor in (divisor for divisor in PENALTY_DIVISORS if divisor <= max_divisor):
        values = objective.minimize(values, MAX_PENALTY / divisor, settings["iterations"], effort)
        model = objective.build_model(values, divisor)
        if valid is not None:
            loss = compute_validation_loss(valid, model.predict(valid))
            if loss >= min_loss:
                break
            min_loss = loss
        best_model = model
        if effort.should_stop("regularization_path"):
            break
    return best_model
