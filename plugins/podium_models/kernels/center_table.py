"""Exports a kernel's centers once for all of its components.

With a component's projection P, the squared distance from x to the center c is
`|xP|^2 + |cP|^2 - 2 (xPP')c`. So the graph stores c itself, in the design matrix's float32, and one norm for
each component, which is about a quarter of the size of every component's projected centers in float64.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from podium.arrays import Array
from podium.onnx_graph import Graph
from podium_models.kernels.components import KernelComponent

MIN_BINARY_COLUMNS = 8
"""Fewer columns do not save enough bytes to justify a second table, which takes time to read."""
MIN_SPLIT_CENTERS = 5000
"""A smaller table that is read whole is not split, since onnxruntime would join its parts in every call."""


@dataclass(frozen=True)
class CenterTable:
    """Adds the nodes that compute squared distances to a set of centers.

    Attributes:
        components: The kernels, each of which has its own metric.
        centers: Rows of the design matrix, [M, F].
    """

    components: Sequence[KernelComponent]
    centers: Array

    @property
    def columns(self) -> Array:
        """The indices of the U columns that the table stores: those that a component reads, and the first."""
        is_read = np.hstack([component.projection for component in self.components]).any(axis=1)
        return np.union1d(np.flatnonzero(is_read), 0)

    def emit_queries(self, graph: Graph, matrix: str) -> list[str]:
        """Return the node of each component's queries, [N, U + 1], for the design `matrix`, [N, F]."""
        columns = self.columns
        if len(columns) < self.centers.shape[1]:
            matrix = graph.op("Gather", matrix, columns, axis=1)
        queries = []
        for component in self.components:
            projection = component.projection[columns]
            points = graph.op("MatMul", graph.cast(matrix, np.float64), projection)
            weights = graph.op("Gemm", points, projection, alpha=-2.0, transB=1)
            queries.append(graph.op("Concat", weights, graph.op("ReduceSumSquare", points, [1]), axis=1))
        return queries

    def emit_squared_distances(
        self, graph: Graph, queries: Sequence[str], indices: str | None = None
    ) -> list[str]:
        """Return the node of each component's squared distances, [N, centers].

        Args:
            graph: Receives the nodes and the table.
            queries: The nodes of `emit_queries`, or of some of their rows.
            indices: The node of the indices of the centers to use. By default, all are used.
        """

        def select_rows(values: Array) -> str:
            return graph.op("Gather", values, indices) if indices else graph.constant(values)

        ones = np.ones(len(self.centers), self.centers.dtype)
        values = np.column_stack([self.centers[:, self.columns], ones])
        blocks = _split_binary_columns(values) if indices or len(values) >= MIN_SPLIT_CENTERS else [values]
        parts = [graph.cast(select_rows(block), np.float64) for block in blocks]
        table = graph.op("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
        squared_norms = [component.project_centers(self.centers)[:, -2] for component in self.components]
        return [
            graph.op("Gemm", query, table, select_rows(norms), transB=1)
            for query, norms in zip(queries, squared_norms, strict=True)
        ]


def _split_binary_columns(values: Array) -> list[Array]:
    """Return `values` as blocks of columns, with the trailing one-hot columns in a block of bytes."""
    is_binary = ((values == 0) | (values == 1)).all(axis=0)
    start = np.flatnonzero(~is_binary).max(initial=0) + 1
    if len(is_binary) - start < MIN_BINARY_COLUMNS:
        return [values]
    return [values[:, :start], values[:, start:].astype(np.uint8)]
