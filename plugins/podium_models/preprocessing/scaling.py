"""Scales features, targets and row weights, for every model that is not a tree."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import override

import numpy as np

from podium.arrays import Array, Rows, sample_by_stride
from podium.expressions import Column, Expr, evaluate, log, maximum, sqrt
from podium.models import Data
from podium.onnx_graph import Graph

SAMPLE_ROW_COUNT = 10_000
CHUNK_CELLS = 1 << 15
"""The size of a matrix chunk that stays in the CPU cache."""
WINSORIZED_FRACTION = 0.005
"""The fraction at each end of a column that is clipped before its statistics are computed."""
MIN_LOG_SKEWNESS = 1.0


class PerColumn(Expr):
    """A constant expression with one of `values`, [F], for each column of a matrix."""

    def __init__(self, values: Array) -> None:
        self.values = values.astype(np.float64)
        super().__init__((), self.values)

    @override
    def compute(self, rows: Rows, *inputs: Array) -> Array:
        return self.values

    @override
    def emit(self, graph: Graph) -> str:
        return graph.constant(self.values)


def apply_formula(formula: Callable[[Expr], Expr], matrix: Array, dtype: type = np.float64) -> Array:
    """Evaluate an elementwise formula in float64.

    Args:
        formula: Builds the expression from the expression of one element.
        matrix: [N, F].
        dtype: The result's dtype.

    Returns:
        An array of shape [N, F].
    """
    expression = formula(Column("x"))
    result: Array = np.empty(matrix.shape, dtype)
    chunk_size = CHUNK_CELLS // max(matrix.shape[1], 1) + 1
    for start in range(0, len(matrix), chunk_size):
        chunk = slice(start, start + chunk_size)
        result[chunk] = evaluate(expression, {"x": matrix[chunk]})
    return result


def emit_formula(graph: Graph, formula: Callable[[Expr], Expr], matrix: str) -> str:
    """Add nodes to `graph` that apply the elementwise `formula` to the node `matrix`, in float64."""
    graph.bind(Column(matrix), graph.cast(matrix, np.float64))
    return graph.value(formula(Column(matrix)))


@dataclass(frozen=True)
class NumericScaler:
    """Standardizes columns and clips outliers smoothly. NaN stays NaN. Every attribute has shape [F].

    A right-skewed column is first mapped to ln(1 + (x - minimum) / unit).

    Attributes:
        minimum: The winsorized minimum.
        unit: The median distance from the minimum.
        is_skewed: 1 where the logarithm applies, otherwise 0.
        mean: The mean after the logarithm.
        std: The standard deviation after the logarithm. It is infinite for a constant column.
        limit: The bound on the output, in standard deviations.
    """

    minimum: Array
    unit: Array
    is_skewed: Array
    mean: Array
    std: Array
    limit: Array

    @classmethod
    def fit(cls, x: Array, limit: float, is_linear: Array | bool = False) -> NumericScaler:
        """Return the scaler for `x`.

        Args:
            x: Numeric columns, [N, F].
            limit: The bound on the output, in standard deviations.
            is_linear: Marks columns, [F], that get no logarithm and ten times the limit.
        """
        sample = sample_by_stride(x, SAMPLE_ROW_COUNT).astype(np.float64)
        linear_mask = np.broadcast_to(is_linear, x.shape[1])
        statistics = np.array(list(map(_compute_statistics, sample.T, linear_mask, strict=True)))
        minimum, unit, is_skewed, mean, std = statistics.reshape(-1, 5).T
        return cls(minimum, unit, is_skewed, mean, std, np.where(linear_mask, 10 * limit, limit))

    def transform(self, x: Array) -> Array:
        """Return `x`, [N, F], scaled, as float32."""
        return apply_formula(self._build_formula, x, np.float32)

    def emit(self, graph: Graph, x: str) -> str:
        """Add the nodes of `transform` to `graph`, for the node `x`."""
        return graph.cast(emit_formula(graph, self._build_formula, x), np.float32)

    def _build_formula(self, x: Expr) -> Expr:
        logarithm = log(maximum(x - PerColumn(self.minimum), 0) / PerColumn(self.unit) + 1)
        transformed = logarithm * PerColumn(self.is_skewed) + x * PerColumn(1 - self.is_skewed)
        z_score = (transformed - PerColumn(self.mean)) / PerColumn(self.std)
        return z_score / sqrt(z_score * z_score / PerColumn(self.limit**2) + 1)


def _compute_statistics(column: Array, is_linear: bool) -> tuple[float, float, float, float, float]:
    """Return one column's minimum, unit, is_skewed, mean and std, ignoring NaN."""
    values = np.sort(column[~np.isnan(column)])
    if not len(values) or values[0] == values[-1]:
        return 0, 1, False, values[0] if len(values) else 0, np.inf
    tail_count = int(WINSORIZED_FRACTION * len(values))
    if values[tail_count] < values[-1 - tail_count]:
        values = np.clip(values, values[tail_count], values[-1 - tail_count])
    minimum = values[0]
    unit = np.median(values[values > minimum] - minimum)
    z_scores = (values - values.mean()) / values.std()
    is_skewed = not is_linear and (z_scores * z_scores * z_scores).mean() > MIN_LOG_SKEWNESS
    transformed = np.log1p((values - minimum) / unit) if is_skewed else values
    return minimum, unit, bool(is_skewed), transformed.mean(), transformed.std()


@dataclass(frozen=True)
class Preprocessor:
    """Splits a feature matrix into scaled numbers, and row indices into one shared embedding table.

    A feature's rare and unseen codes share its first row, so that a new value has a trained embedding.

    Attributes:
        number_columns: The indices of the numeric features.
        scaler: Scales them.
        has_missing: Whether each numeric feature had NaN in training.
        code_columns: The indices of the categorical features.
        code_offsets: Where each categorical feature's codes start in `row_by_code`.
        row_by_code: The embedding row of every code.
        sizes: The number of embedding rows of each categorical feature.
    """

    number_columns: Array
    scaler: NumericScaler
    has_missing: Array
    code_columns: Array
    code_offsets: Array
    row_by_code: Array
    sizes: Array

    @classmethod
    def fit(cls, data: Data, min_count: int = 2, limit: float = 3.0) -> Preprocessor:
        """Return the preprocessor for `data`.

        Args:
            data: The training rows.
            min_count: Codes with fewer occurrences are rare.
            limit: The bound on scaled numbers, in standard deviations.
        """
        levels = np.array([feature.levels for feature in data.features], np.int64)
        number_columns = np.flatnonzero(levels == 0)
        code_columns = np.flatnonzero(levels)
        frequent_masks = [
            np.bincount(data.x[:, column].astype(int), minlength=levels[column]) >= min_count
            for column in code_columns
        ]
        local_rows = [np.cumsum(is_frequent) * is_frequent for is_frequent in frequent_masks]
        sizes = np.array([rows.max() + 1 for rows in local_rows], np.int64)
        table_rows = map(np.add, local_rows, np.cumsum(sizes) - sizes, strict=True)
        x = data.x[:, number_columns]
        # In a stack, other models' scores are already linear in the prediction.
        is_score = np.array(["scores" in feature.tags for feature in data.features], np.bool_)
        return cls(
            number_columns=number_columns,
            scaler=NumericScaler.fit(x, limit, is_score[number_columns]),
            has_missing=np.isnan(x).sum(axis=0) > 0,
            code_columns=code_columns,
            code_offsets=np.cumsum(levels[code_columns]) - levels[code_columns],
            row_by_code=np.concatenate([np.zeros(0, np.int64), *table_rows]),
            sizes=sizes,
        )

    @property
    def embedding_row_count(self) -> int:
        """The row count of the embedding table."""
        return int(self.sizes.sum())

    def transform_numbers(self, x: Array) -> Array:
        """Return the scaled numeric features of `x`, float32 [N, len(number_columns)], with NaN kept."""
        return self.scaler.transform(x[:, self.number_columns])

    def transform_codes(self, x: Array) -> Array:
        """Return the embedding rows of the categorical features of `x`, int64 [N, len(code_columns)]."""
        return np.ascontiguousarray(self.row_by_code[x[:, self.code_columns].astype(int) + self.code_offsets])

    def emit_numbers(self, graph: Graph, x: str) -> str:
        """Add nodes to `graph` that give the scaled numeric features of the node `x`."""
        return self.scaler.emit(graph, graph.op("Gather", x, self.number_columns, axis=1))

    def emit_codes(self, graph: Graph, x: str) -> str:
        """Add nodes to `graph` that give the embedding rows of the categorical features of the node `x`."""
        codes = graph.cast(graph.op("Gather", x, self.code_columns, axis=1), np.int64)
        return graph.op("Gather", self.row_by_code, graph.op("Add", codes, self.code_offsets))


@dataclass(frozen=True)
class TargetScale:
    """The map `scores * spread + centre` from a model's standardized outputs to raw scores.

    Attributes:
        centre: The target's mean, or the prior logits, [width].
        spread: The target's standard deviation, or 1 for logits.
    """

    centre: Array
    spread: float | Array

    @classmethod
    def fit(cls, data: Data) -> TargetScale:
        """Return the scale of the weighted targets of `data`."""
        if data.examples.problem == "regression":
            return cls(np.array([np.average(data.y, weights=data.weight)]), float(data.y.std()) or 1.0)
        counts = np.bincount(data.y.astype(int), normalize_weights(data), max(data.examples.width, 2))
        log_prior = np.log((counts + 0.5) / counts.sum())
        return cls(log_prior if data.examples.width > 1 else log_prior[1:] - log_prior[0], 1.0)

    def split_targets(self, targets: Array, is_regression: bool) -> tuple[Array, Array]:
        """Prepare targets for a float32 loss.

        Args:
            targets: Values or classes, [N] or [N, width].
            is_regression: Whether to standardize them. That is done in float64, since float32 would round
                away the variation of a target that is far from zero.

        Returns:
            The float32 targets, and the offset, [width], to add to scores in the loss.
        """
        if is_regression:
            return ((targets - self.centre) / self.spread).astype(np.float32), np.zeros(1, np.float32)
        return targets.astype(np.float32), self.centre.astype(np.float32)

    def inverse_transform(self, scores: Array) -> Array:
        """Return the raw scores, float64 [N, width], of standardized `scores`."""
        return scores.astype(np.float64) * self.spread + self.centre

    def emit(self, graph: Graph, scores: str) -> str:
        """Add the nodes of `inverse_transform` to `graph`, for the node `scores`."""
        return graph.op("Add", graph.op("Mul", graph.cast(scores, np.float64), self.spread), self.centre)


def normalize_weights(data: Data) -> Array:
    """Return the row weights of `data`, float32 [N], with a mean of 1, so that their unit has no effect."""
    if data.weight is None:
        return np.ones(len(data.y), np.float32)
    return (data.weight / (data.weight.mean() or 1)).astype(np.float32)
