"""Kernel components, each with its own distance metric, and the kernel matrix of their sum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from podium.arrays import Array
from podium.onnx_graph import Graph
from podium_models.preprocessing.scaling import CHUNK_CELLS

DISTANCE_EPSILON = 1e-6
"""Added to squared distances, since a square root near zero would magnify rounding errors."""
MAX_DISTANCE = 60.0
"""Beyond it, a kernel is below any rounding error, and in float32 it would become a slow denormal."""


def augment_queries(points: Array) -> Array:
    """Return `points`, [..., D], as [..., D + 2], whose product with augmented centers is a squared distance.

    >>> (augment_queries(np.zeros((1, 2))) @ augment_centers(np.array([[3.0, 4.0]])).T).round(3)
    array([[25.]])
    """
    squared_norms = np.square(points).sum(axis=-1, keepdims=True)
    return np.concatenate([points, np.ones_like(squared_norms), squared_norms], axis=-1)


def augment_centers(points: Array) -> Array:
    """Return `points`, [..., D], as [..., D + 2]: the counterpart of `augment_queries`."""
    squared_norms = np.square(points).sum(axis=-1, keepdims=True) + DISTANCE_EPSILON
    return np.concatenate([-2 * points, squared_norms, np.ones_like(squared_norms)], axis=-1)


@dataclass(frozen=True)
class KernelComponent:
    """A stationary kernel of the distance r: `amplitude * exp(-r)`, times `(1 + r)` if it is smooth.

    Attributes:
        projection: Maps design matrix columns to the space in which r is measured, [F, D].
        amplitude: The kernel's value at r = 0.
        is_smooth: True for Matern 3/2, False for Laplace.
    """

    projection: Array
    amplitude: float
    is_smooth: bool

    def expand_columns(self, columns: Array, width: int) -> KernelComponent:
        """Return this kernel for a matrix of `width` columns, of which it reads the indices `columns`."""
        projection = np.zeros((width, self.projection.shape[1]))
        projection[columns] = self.projection
        return replace(self, projection=projection)

    def project_queries(self, matrix: Array) -> Array:
        """Return the rows of `matrix`, [N, F], as augmented queries, [N, D + 2]."""
        return augment_queries(matrix @ self.projection)

    def project_centers(self, matrix: Array) -> Array:
        """Return the rows of `matrix`, [M, F], as augmented centers, [M, D + 2]."""
        return augment_centers(matrix @ self.projection)

    def compute_values(self, squared_distances: Array) -> Array:
        """Return the kernel at each of `squared_distances`."""
        distances = np.sqrt(squared_distances)
        np.minimum(distances, MAX_DISTANCE, out=distances)
        values = float(np.log(self.amplitude)) - distances
        np.exp(values, out=values)
        if self.is_smooth:
            distances += 1
            values *= distances
        return values

    def emit_values(self, graph: Graph, squared_distances: str) -> str:
        """Add the nodes of `compute_values` to `graph`, for the node `squared_distances`."""
        distances = graph.op("Sqrt", squared_distances)
        values = graph.op("Exp", graph.op("Sub", float(np.log(self.amplitude)), distances))
        return graph.op("Mul", values, graph.op("Add", distances, 1.0)) if self.is_smooth else values


def compute_kernel_matrix(
    components: Sequence[KernelComponent],
    queries: Sequence[Array],
    centers: Sequence[Array],
    dtype: type = np.float64,
) -> Array:
    """Sum the kernel matrices of several components.

    Args:
        components: The kernels to sum.
        queries: Each component's augmented queries, [N, D + 2].
        centers: Each component's augmented centers, [M, D + 2].
        dtype: The precision of the exponentials, which are much faster in float32.

    Returns:
        The kernel matrix, float64 [N, M].
    """
    kernel = np.zeros((len(queries[0]), len(centers[0])))
    chunk_size = CHUNK_CELLS // kernel.shape[1] + 16
    for start in range(0, len(kernel), chunk_size):
        chunk = slice(start, start + chunk_size)
        for component, query_points, center_points in zip(components, queries, centers, strict=True):
            squared_distances = query_points[chunk] @ center_points.T
            kernel[chunk] += component.compute_values(squared_distances.astype(dtype, copy=False))
    return kernel
