"""A robust autoregression whose coefficients vary with the lead and the target."""

from dataclasses import dataclass
from typing import Self, override

import numpy as np

from podium.arrays import Array, sample_by_stride
from podium.expressions import Column, Expr, equal, evaluate, exp
from podium.models import Data, Trained
from podium.onnx_graph import Graph
from podium_forecast.data.nan_statistics import fill_nan, nanmean
from podium_forecast.features.columns import LEAD, TARGET
from podium_forecast.models.losses import SMAPE, compute_smape_gradient, get_half_scales
from podium_models.preprocessing.scaling import normalize_weights

MAX_Z_SCORE = 6.0
MAX_FIT_ROWS = 25_000
MAX_GATED_TARGETS = 4
ITERATIONS_BY_LOSS = {"l2": 1, SMAPE: 6}


@dataclass
class GatedRegression(Trained):
    """A sum of linear functions of the standardized features, each multiplied by a gate.

    Attributes:
        center: [features] Weighted means.
        spread: [features] Weighted standard deviations; infinity for a constant feature.
        gates: Expressions of the lead and the target index.
        weights: [features + 1, gates] Coefficients, with the intercepts last.
    """

    center: Array
    spread: Array
    gates: list[Expr]
    weights: Array

    @classmethod
    def fit(cls, data: Data, ridge: float, loss: str) -> Self:
        """Fit by iteratively reweighted least squares.

        Args:
            data: The training examples, with numeric features only.
            ridge: The L2 penalty, relative to weights that sum to 1.
            loss: "l2", "l1", "huber" or "smape".
        """
        sample = sample_by_stride(np.arange(len(data.y)), MAX_FIT_ROWS)
        x = data.x[sample].astype(np.float64)
        y = data.y[sample]
        half_scale = get_half_scales(data)[sample]
        irls_weight = weight = normalize_weights(data)[sample].astype(np.float64) + 1e-30
        observed_weight = nanmean(x.T * 0 + weight)
        center = fill_nan(nanmean(x.T * weight) / observed_weight, 0)
        spread = np.sqrt(nanmean((x - center).T ** 2 * weight) / observed_weight)
        spread = np.where(spread > 1e-9 * abs(center), spread, np.inf)
        model = cls(center, spread, _build_gates(data), np.zeros(0))
        gate_values = model._evaluate_gates(data)[sample]
        terms = (gate_values[:, :, None] * model._standardize(x)[:, None]).reshape(len(x), -1)
        penalty = np.diag(np.tile(np.append(np.full(x.shape[1], ridge), 1e-6), len(model.gates)))
        for _ in range(ITERATIONS_BY_LOSS.get(loss, 4)):
            root_weight = np.sqrt(irls_weight / irls_weight.sum())
            weighted = terms * root_weight[:, None]
            solution = np.linalg.solve(weighted.T @ weighted + penalty, weighted.T @ (y * root_weight))
            errors = abs(y - terms @ solution)
            irls_weight = weight / np.maximum(errors, 0.3 * np.median(errors) + 1e-9)
            irls_weight *= compute_smape_gradient(errors, half_scale) + 1e-9 if loss == SMAPE else 1
        model.weights = solution.reshape(len(model.gates), -1).T
        return model

    @override
    def predict(self, data: Data) -> Array:
        linear_outputs = self._standardize(data.x) @ self.weights
        return (linear_outputs * self._evaluate_gates(data)).sum(axis=1, keepdims=True)

    @override
    def export(self) -> Self:
        return self

    def emit(self, graph: Graph, x: str) -> str:
        """Add the model to `graph`, and return the [N, 1] score tensor for the [N, features] tensor `x`."""
        x = graph.cast(x, np.float64)
        standardized = graph.op("Div", graph.op("Sub", x, self.center), self.spread)
        filled = graph.op("Where", graph.op("IsNaN", x), 0.0, standardized)
        terms = graph.op("Clip", filled, -MAX_Z_SCORE, MAX_Z_SCORE)
        linear_outputs = graph.op("Add", graph.op("MatMul", terms, self.weights[:-1]), self.weights[-1])
        gates = graph.op("Concat", *(graph.op("Unsqueeze", graph.value(g), [1]) for g in self.gates), axis=1)
        return graph.op("ReduceSum", graph.op("Mul", linear_outputs, gates), [1])

    def _standardize(self, x: Array) -> Array:
        standardized = fill_nan((x - self.center) / self.spread, 0).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        return np.column_stack([standardized, np.ones(len(x))])

    def _evaluate_gates(self, data: Data) -> Array:
        columns = {name: data.examples.columns[name][data.rows] for name in (LEAD, TARGET)}
        return np.column_stack([evaluate(gate, columns) for gate in self.gates])


def _build_gates(data: Data) -> list[Expr]:
    """Return a constant gate, one that decays with the lead, and one per target if there are few."""
    leads, targets = (data.examples.columns[name][data.rows] for name in (LEAD, TARGET))
    gated_target_count = int(targets.max()) + 1 if 0 < targets.max() < MAX_GATED_TARGETS else 0
    decay = exp(Column(LEAD) / -(float(leads.max()) / 4 + 1))
    return [
        Column(LEAD) * 0 + 1,
        decay,
        *(0.7 * equal(Column(TARGET), index) for index in range(gated_target_count)),
    ]
