"""Converts a model's matrix to fields: columns of small integers, each of which indexes a weight table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from podium.arrays import Array, sample_by_stride
from podium.expressions import Expr
from podium.models import Data
from podium.onnx_graph import Graph
from podium.trees import Forest, build_search_tree

MAX_SAMPLE_ROWS = 20_000
LEARNER_BIN_COUNTS = (3,)
"""For features fitted in the fold: finer bins would learn how training values differ from test values."""


def compute_bin_edges(values: Array, bin_counts: Sequence[int]) -> list[Array]:
    """Compute quantile bins.

    Args:
        values: [N] numbers. Those that are not finite are ignored.
        bin_counts: The requested numbers of bins.

    Returns:
        The ascending upper edges of all but the last bin, for each distinct number of bins that results.

    >>> compute_bin_edges(np.array([1.0, 2.0, 3.0]), [4, 8])
    [array([1., 2.])]
    """
    sample = sample_by_stride(values, MAX_SAMPLE_ROWS)
    ordered = np.sort(sample[np.isfinite(sample)]).astype(np.float64)
    distinct = np.unique(ordered)
    edges_by_count = {}
    for bin_count in bin_counts:
        edges = distinct
        if len(distinct) > bin_count:
            edges = np.unique(ordered[np.arange(1, bin_count) * len(ordered) // bin_count])
        edges = edges[edges < distinct.max(initial=-np.inf)]
        edges_by_count[len(edges)] = edges
    return list(edges_by_count.values())


@dataclass(frozen=True)
class FieldBinner:
    """Maps features to fields: first the codes unchanged, then each number at each bin count.

    Attributes:
        code_columns: [C] the matrix columns that hold codes.
        number_columns: [B] the matrix column of each binned field.
        edges: The bin edges of each binned field. One further, last bin is for NaN.
        sizes: [C + B] the number of values of each field.
    """

    code_columns: Array
    number_columns: Array
    edges: Sequence[Array]
    sizes: Array

    @classmethod
    def fit(cls, data: Data, bin_counts: Sequence[int]) -> FieldBinner:
        """Fit quantile bins to the numeric features of `data`, at each of `bin_counts`."""
        levels = np.array([feature.levels for feature in data.features], np.int64)
        number_columns = []
        all_edges = []
        for column, feature in enumerate(data.features):
            if not feature.levels:
                counts = bin_counts if isinstance(feature.source, Expr) else LEARNER_BIN_COUNTS
                column_edges = compute_bin_edges(data.x[:, column], counts)
                number_columns += [column] * len(column_edges)
                all_edges += column_edges
        sizes = np.array([*levels[levels > 0], *(len(edges) + 2 for edges in all_edges)], np.int64)
        return cls(np.flatnonzero(levels), np.array(number_columns, np.int64), all_edges, sizes)

    def transform(self, x: Array) -> Array:
        """Return the int32 field values [fields, N] of the feature matrix `x` [N, F]."""
        codes = np.empty((len(self.sizes), len(x)), np.int32)
        code_count = len(self.code_columns)
        codes[:code_count] = x[:, self.code_columns].T
        for bins, column, edges in zip(codes[code_count:], self.number_columns, self.edges, strict=True):
            bins[:] = np.where(np.isnan(x[:, column]), len(edges) + 1, np.searchsorted(edges, x[:, column]))
        return codes

    def emit(self, graph: Graph, x: str) -> str:
        """Add the binning of tensor `x` [N, F] to `graph`, and return the int64 tensor [N, fields]."""
        parts = []
        if len(self.code_columns):
            parts.append(graph.cast(graph.op("Gather", x, self.code_columns, axis=1), np.int64))
        if len(self.number_columns):
            parts.append(self._emit_bins(graph, graph.op("Gather", x, self.number_columns, axis=1)))
        return graph.op("Concat", *parts, axis=1)

    def _emit_bins(self, graph: Graph, numbers: str) -> str:
        trees = [
            replace(tree, feature=np.full(len(tree.feature), index), target=index)
            for index, tree in enumerate(map(build_search_tree, self.edges))
        ]
        bins = graph.cast(Forest(trees, width=len(trees)).emit(graph, numbers), np.int64)
        return graph.op("Where", graph.op("IsNaN", numbers), self.sizes[len(self.code_columns) :] - 1, bins)
