"""Solves kernel ridge regression exactly, by the Nystrom method, or locally in each cell of a partition."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.onnx_graph import Graph
from podium.trees import Forest, Tree
from podium_models.kernels.center_table import CenterTable
from podium_models.kernels.components import KernelComponent, compute_kernel_matrix
from podium_models.kernels.partition import build_partition, emit_cell_loop, find_cells
from podium_models.preprocessing.scaling import CHUNK_CELLS

BATCH_SIZE = 512
MAX_ANCHOR_ROWS = 32
"""The distance to a cell is approximated by the distance to the nearest of this many of its rows."""


@dataclass(frozen=True)
class KernelExpansion:
    """A weighted sum of kernels. Each cell of a partition has its own subset of centers and coefficients.

    Attributes:
        components: The kernels.
        centers: Rows of the design matrix, [centers, F].
        partition: Assigns each row to a cell.
        center_indices: Each cell's centers, [cells, M].
        coefficients: Their weights, [cells, M, width].
    """

    components: list[KernelComponent]
    centers: Array
    partition: Tree
    center_indices: Array
    coefficients: Array

    def predict(self, matrix: Array, dtype: type = np.float64) -> Array:
        """Return the sum, [N, width], for the design `matrix`, [N, F], with exponentials in `dtype`."""
        cells = find_cells(self.partition, matrix)
        scores = np.zeros((len(matrix), self.coefficients.shape[2]))
        projected = [component.project_centers(self.centers) for component in self.components]
        for cell in np.unique(cells):
            centers = [points[self.center_indices[cell]] for points in projected]
            cell_rows = np.flatnonzero(cells == cell)
            for rows in np.array_split(cell_rows, len(cell_rows) // BATCH_SIZE + 1):
                queries = [component.project_queries(matrix[rows]) for component in self.components]
                kernel = compute_kernel_matrix(self.components, queries, centers, dtype)
                scores[rows] = kernel @ self.coefficients[cell]
        return scores

    @property
    def table(self) -> CenterTable:
        """The exported form of the centers."""
        return CenterTable(self.components, self.centers)

    def emit_terms(self, graph: Graph, cell: str, queries: Sequence[str]) -> list[str]:
        """Return the node of each component's sum, [B, width], for the `queries` of B rows in `cell`."""
        if np.array_equal(self.center_indices, [np.arange(len(self.centers))]):
            indices = None
            coefficients = graph.constant(self.coefficients[0])
        else:
            compact_indices = self.center_indices.astype(np.min_scalar_type(len(self.centers)))
            indices = graph.cast(graph.op("Gather", compact_indices, cell), np.int64)
            coefficients = graph.op("Gather", self.coefficients, cell)
        if self.coefficients.dtype != np.float64:
            coefficients = graph.cast(coefficients, np.float64)
        distances = self.table.emit_squared_distances(graph, queries, indices)
        return [
            graph.op("MatMul", component.emit_values(graph, squared_distances), coefficients)
            for component, squared_distances in zip(self.components, distances, strict=True)
        ]


def emit_expansions(
    graph: Graph, expansions: Sequence[KernelExpansion], matrix: str, initial_scores: str
) -> str:
    """Add one loop that evaluates several expansions, since a loop's fixed cost dominates for a single row.

    Args:
        graph: Receives the nodes.
        expansions: All but the last must have a single cell.
        matrix: The node of the design matrix, [N, F].
        initial_scores: The node of the initial sum, float64 [N, width].

    Returns:
        The node of `initial_scores` plus each expansion's sum.
    """
    queries = [expansion.table.emit_queries(graph, matrix) for expansion in expansions]
    names = list(dict.fromkeys(chain.from_iterable(queries)))

    def emit_scores(body: Graph, cell: str, batches: list[str]) -> str:
        terms = [
            expansion.emit_terms(body, cell, [batches[names.index(name)] for name in query_names])
            for expansion, query_names in zip(expansions, queries, strict=True)
        ]
        return body.op("Sum", *chain.from_iterable(terms))

    leaf_values = Forest([expansions[-1].partition]).emit(graph, matrix)
    cells = graph.cast(graph.op("Reshape", leaf_values, [-1]), np.int64)
    return emit_cell_loop(graph, cells, len(expansions[-1].coefficients), names, initial_scores, emit_scores)


@dataclass(frozen=True)
class KernelSolver:
    """The inputs of a kernel ridge regression.

    Attributes:
        components: The kernels to sum, longest lengthscale first.
        matrix: The design matrix, [N, F], with its rows in random order.
        noise_variances: Each row's ridge term, [N].
    """

    components: list[KernelComponent]
    matrix: Array
    noise_variances: Array

    def solve_exact(self, targets: Array) -> KernelExpansion:
        """Return the exact solution for `targets`, [N, width], with every row as a center."""
        coefficients = self._solve_subset(np.arange(len(targets)), targets)
        return _build_global_expansion(self.components, self.matrix, coefficients)

    def solve_nystrom(self, targets: Array, center_count: int, effort: Effort) -> KernelExpansion:
        """Return the Nystrom solution for the first component. The others count as noise.

        Args:
            targets: [N, width].
            center_count: The first rows of `matrix` that become centers.
            effort: At its deadline, the remaining rows are left out.
        """
        component = self.components[0]
        other_variance = sum(other.amplitude for other in self.components[1:])
        center_rows = self.matrix[:center_count]
        centers = [component.project_centers(center_rows)]
        normal_matrix = compute_kernel_matrix([component], [component.project_queries(center_rows)], centers)
        right_side = np.zeros((len(normal_matrix), targets.shape[1]))
        for start in range(0, len(targets), BATCH_SIZE):
            rows = slice(start, start + BATCH_SIZE)
            row_scales = (self.noise_variances[rows, None] + other_variance) ** -0.5
            queries = [component.project_queries(self.matrix[rows])]
            kernel = compute_kernel_matrix([component], queries, centers, np.float32) * row_scales
            normal_matrix += kernel.T @ kernel
            right_side += kernel.T @ (targets[rows] * row_scales)
            if effort.should_stop("nystrom_batch"):
                break
        normal_matrix[np.diag_indices_from(normal_matrix)] += 1e-12 * np.trace(normal_matrix)
        return _build_global_expansion([component], center_rows, _solve_cholesky(normal_matrix, right_side))

    def solve_local(self, targets: Array, row_count: int, effort: Effort) -> KernelExpansion:
        """Return an exact solution for each cell of a partition.

        Args:
            targets: [N, width].
            row_count: The rows per solve: a cell's own, which are at most half, and the nearest others.
            effort: At its deadline, the remaining cells get zero coefficients.
        """
        component = self.components[-1]
        partition = build_partition(self.matrix, np.linalg.norm(component.projection, axis=1), row_count // 2)
        cells = find_cells(partition, self.matrix)
        queries = np.ascontiguousarray(component.project_queries(self.matrix).T, np.float32)
        center_indices = np.zeros((len(partition.values), row_count), np.int64)
        # The kernel's entries are solved in float32, so wider coefficients would only enlarge the bundle.
        coefficients = np.zeros((*center_indices.shape, targets.shape[1]), np.float32)
        for cell in range(len(center_indices)):
            if effort.should_stop("local_solve"):
                break
            cell_rows = np.flatnonzero(cells == cell)
            anchors = component.project_centers(self.matrix[cell_rows[:MAX_ANCHOR_ROWS]])
            squared_distances = (anchors.astype(np.float32) @ queries).min(axis=0)
            squared_distances[cell_rows] = -np.inf
            center_indices[cell] = np.argpartition(squared_distances, row_count - 1)[:row_count]
            coefficients[cell] = self._solve_subset(center_indices[cell], targets)
        return KernelExpansion(self.components, self.matrix, partition, center_indices, coefficients)

    def _solve_subset(self, rows: Array, targets: Array) -> Array:
        matrix = self.matrix[rows]
        queries = [component.project_queries(matrix) for component in self.components]
        centers = [component.project_centers(matrix) for component in self.components]

        def solve_system(dtype: type) -> Array:
            kernel: Array = np.diag(self.noise_variances[rows].astype(dtype))
            batch_size = CHUNK_CELLS // len(rows) + 16
            for start in range(0, len(rows), batch_size):  # The factorization reads only the upper triangle.
                batch = slice(start, start + batch_size)
                for component, query_points, center_points in zip(
                    self.components, queries, centers, strict=True
                ):
                    squared_distances = query_points[batch] @ center_points[start:].T
                    kernel[batch, start:] += component.compute_values(squared_distances.astype(dtype))
            return _solve_cholesky(kernel, targets[rows])

        try:
            return solve_system(np.float32)
        except np.linalg.LinAlgError:  # A small `ridge` or a large weight needs the slower float64.
            return solve_system(np.float64)


def _build_global_expansion(
    components: list[KernelComponent], matrix: Array, coefficients: Array
) -> KernelExpansion:
    single_cell = build_partition(matrix, np.zeros(1), len(matrix))
    return KernelExpansion(components, matrix, single_cell, np.arange(len(matrix))[None], coefficients[None])


def _solve_cholesky(matrix: Array, right_side: Array) -> Array:
    from scipy.linalg import lapack

    # `cho_factor` and `cho_solve` would each copy the matrix.
    solve = lapack.get_lapack_funcs("posv", [matrix])
    _, solution, status = solve(matrix.T, right_side.astype(matrix.dtype), lower=True, overwrite_a=True)
    if status:
        raise np.linalg.LinAlgError(f"The kernel matrix is not positive definite: posv gave info={status}.")
    return np.ascontiguousarray(solution, np.float64)
