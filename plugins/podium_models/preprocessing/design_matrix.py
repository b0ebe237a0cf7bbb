"""Expands preprocessed features into one dense matrix without missing values."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from podium.arrays import Array, sample_by_stride
from podium.models import Data
from podium.onnx_graph import Graph
from podium_models.preprocessing.scaling import SAMPLE_ROW_COUNT, Preprocessor

MAX_RAMP_COLUMNS = 384
MAX_ONE_HOT_COLUMNS = 512
MAX_CELLS = 30_000_000
MIN_RAMP_WIDTH = 1e-3


@dataclass(frozen=True)
class DesignMatrix:
    """Four blocks of columns: scaled numbers (0 where missing), missing indicators, ramps and one-hot codes.

    A ramp is a piecewise-linear encoding: it rises from -1/2 to 1/2 between adjacent quantiles of a number.

    Attributes:
        preprocessor: Scales the numbers and indexes the codes.
        ramp_columns: The index among the numbers of each ramp's input, [R].
        ramp_centers: Each ramp's midpoint, in scaled units, [R].
        ramp_slopes: The reciprocal of each ramp's width, [R].
        one_hot_columns: The index among the codes of each one-hot column's input, [H].
        one_hot_values: The embedding row that each one-hot column tests for, [H].
    """

    preprocessor: Preprocessor
    ramp_columns: Array
    ramp_centers: Array
    ramp_slopes: Array
    one_hot_columns: Array
    one_hot_values: Array

    @classmethod
    def fit(cls, data: Data, ramps: int = 0, most_levels: int = 32, limit: float = 3.0) -> DesignMatrix:
        """Return the design matrix for `data`, within the limits on columns and cells.

        Args:
            data: The training rows.
            ramps: The maximum number of ramps per numeric feature.
            most_levels: Categorical features with more levels are not one-hot encoded.
            limit: The bound on scaled numbers, in standard deviations.
        """
        preprocessor = Preprocessor.fit(data, limit=limit)
        sample = preprocessor.transform_numbers(sample_by_stride(data.x, SAMPLE_ROW_COUNT))
        max_block_width = MAX_CELLS // len(data.x) // 2
        ramp_columns, starts, ends = _fit_ramps(sample, ramps, min(max_block_width, MAX_RAMP_COLUMNS))
        sizes = preprocessor.sizes
        by_size = np.argsort(sizes, kind="stable")
        is_within_limit = np.cumsum(sizes[by_size]) <= min(max_block_width, MAX_ONE_HOT_COLUMNS)
        encoded_columns = by_size[is_within_limit & (sizes[by_size] <= most_levels)]
        column_by_row = np.repeat(np.arange(len(sizes)), sizes)
        one_hot_values = np.flatnonzero(np.isin(column_by_row, encoded_columns))
        return cls(
            preprocessor,
            ramp_columns,
            (starts + ends) / 2,
            1 / (ends - starts),
            column_by_row[one_hot_values],
            one_hot_values,
        )

    @property
    def indicator_columns(self) -> Array:
        """The indices of the numbers that have a missing indicator."""
        return np.flatnonzero(self.preprocessor.has_missing)

    @property
    def block_widths(self) -> list[int]:
        """The column counts of the numbers, indicators, ramps and one-hot codes."""
        number_columns = self.preprocessor.number_columns
        return list(
            map(len, (number_columns, self.indicator_columns, self.ramp_columns, self.one_hot_values))
        )

    @property
    def width(self) -> int:
        """The total column count. With no other columns, there is one of zeros."""
        return max(sum(self.block_widths), 1)

    def transform(self, x: Array) -> Array:
        """Return the design matrix, float32 [N, width], of the feature matrix `x`, [N, F]."""
        matrix = np.zeros((len(x), self.width), np.float32)
        imputed, indicators, ramps, one_hot, _ = np.split(matrix, np.cumsum(self.block_widths), axis=1)
        numbers = self.preprocessor.transform_numbers(x)
        imputed[:] = np.where(np.isnan(numbers), 0, numbers)
        indicators[:] = np.isnan(numbers[:, self.indicator_columns])
        offsets = imputed.take(self.ramp_columns, axis=1) - self.ramp_centers
        np.clip(offsets * self.ramp_slopes, -0.5, 0.5, ramps)
        one_hot[:] = (
            self.preprocessor.transform_codes(x).take(self.one_hot_columns, axis=1) == self.one_hot_values
        )
        return matrix

    def emit(self, graph: Graph, x: str) -> str:
        """Add the nodes of `transform` to `graph`, for the node `x`."""
        blocks = self._emit_numeric_blocks(graph, x) if len(self.preprocessor.number_columns) else []
        if len(self.one_hot_values):
            codes = graph.op("Gather", self.preprocessor.emit_codes(graph, x), self.one_hot_columns, axis=1)
            blocks.append(graph.cast(graph.op("Equal", codes, self.one_hot_values), np.float32))
        if not blocks:
            return graph.op("Mul", graph.op("Gather", x, [0], axis=1), np.float32(0))
        return graph.op("Concat", *blocks, axis=1)

    def _emit_numeric_blocks(self, graph: Graph, x: str) -> list[str]:
        numbers = self.preprocessor.emit_numbers(graph, x)
        is_missing = graph.op("IsNaN", numbers)
        blocks = [graph.op("Where", is_missing, np.float32(0), numbers)]
        if len(self.indicator_columns):
            indicators = graph.op("Gather", is_missing, self.indicator_columns, axis=1)
            blocks.append(graph.cast(indicators, np.float32))
        if len(self.ramp_columns):
            # A product with a 0/1 matrix selects columns exactly, and faster than Gather.
            selector = np.eye(self.block_widths[0], dtype=np.float32)[:, self.ramp_columns]
            offsets = graph.op("Sub", graph.op("MatMul", blocks[0], selector), self.ramp_centers)
            unclipped = graph.op("Mul", offsets, self.ramp_slopes)
            blocks.append(graph.op("Clip", unclipped, np.float32(-0.5), np.float32(0.5)))
        return blocks


def _fit_ramps(numbers: Array, count_per_column: int, max_count: int) -> tuple[Array, Array, Array]:
    """Return each ramp's column, start and end. `count_per_column` is reduced until `max_count` holds."""
    columns = [np.sort(column[~np.isnan(column)]) for column in numbers.T] if count_per_column else []
    while count_per_column > 1:
        ramps = [
            (index, *interval)
            for index, column in enumerate(columns)
            if len(knots := _find_knots(column, count_per_column)) > 2
            for interval in pairwise(knots)
        ]
        if len(ramps) <= max_count:
            indices, starts, ends = np.array(ramps, np.float32).reshape(-1, 3).T
            return indices.astype(np.int64), starts, ends
        count_per_column = min(count_per_column - 1, count_per_column * max_count // len(ramps) + 1)
    return np.zeros(0, np.int64), np.zeros(0, np.float32), np.zeros(0, np.float32)


def _find_knots(sorted_values: Array, interval_count: int) -> Array:
    """Return quantiles, with each value's count capped at one interval so that a mode cannot dominate."""
    values, counts = np.unique(sorted_values, return_counts=True)
    if len(values) > interval_count + 1:
        max_count = float(len(sorted_values))
        for _ in range(8):
            max_count = np.minimum(counts, max_count).sum() / interval_count
        cumulative = np.cumsum(np.minimum(counts, max(max_count, 1)))
        quantiles = np.linspace(0, cumulative[-1], interval_count + 1)
        values = np.unique(values[np.searchsorted(cumulative, quantiles)])
    return values[np.diff(values, prepend=-np.inf) > MIN_RAMP_WIDTH]
