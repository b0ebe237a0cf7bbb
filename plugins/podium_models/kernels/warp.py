"""Warps a kernel's input by a small network, which is trained with the kernel on leave-one-out errors.

The lengthscales of a stationary kernel are the same everywhere, and a warp lets them vary. The likelihood
would fit a region of low noise at the expense of the others, whereas the squared error weights rows equally.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.onnx_graph import Graph
from podium_models.kernels.components import augment_centers, augment_queries
from podium_models.kernels.trainable import TrainableKernel, get_diagonals
from podium_models.neural.layers import DenseLayers
from podium_models.neural.optimizers import Adam, Soap
from podium_models.neural.schedule import StepSchedule

HIDDEN_WIDTH = 64
MAX_WARPED_COLUMNS = 16
BLOCK_COUNT = 8
BLOCK_ROWS = 48
"""A block is a random row and its nearest neighbors. Each step trains on `BLOCK_COUNT` of them."""
REFRESH_INTERVAL = 32
"""The steps after which the distances that define the neighbors are updated."""
KERNEL_LEARNING_RATE = 0.06
NETWORK_LEARNING_RATE = 0.015
WEIGHT_DECAY = 0.1
ERROR_DECAY = 0.9
"""The decay of the running mean squared error, by which gradients are divided."""


@dataclass(frozen=True)
class Warp:
    """Adds the output of `layers` to a design matrix.

    It computes in float64 and rounds once, since short lengthscales would magnify the rounding errors.
    """

    layers: DenseLayers

    def transform(self, matrix: Array) -> Array:
        """Return `matrix`, float32 [N, F], warped."""
        return (matrix + self.layers(matrix.astype(np.float64))).astype(np.float32)

    def emit(self, graph: Graph, matrix: str) -> str:
        """Add the nodes of `transform` to `graph`, for the node `matrix`."""
        matrix = graph.cast(matrix, np.float64)
        return graph.cast(graph.op("Add", matrix, self.layers.emit(graph, matrix)), np.float32)


class WarpTrainer:
    """Trains a warp, which starts as the identity, and continues to train a kernel.

    Args:
        kernel: A kernel with fitted lengthscales. It is updated in place.
        matrix: The design matrix, [N, F].
        targets: Standardized targets, float32 [N, width].
        rng: Draws the initial weights and the blocks.
    """

    def __init__(
        self, kernel: TrainableKernel, matrix: Array, targets: Array, rng: np.random.Generator
    ) -> None:
        self._kernel = kernel
        self._matrix = matrix
        self._targets = targets
        self._rng = rng
        self._mean_squared_error = 0.0
        relevance = np.linalg.norm(kernel.local_component.projection, axis=1)
        candidates = list_warpable_columns(matrix)
        columns = candidates[np.argsort(-relevance[candidates], kind="stable")[:MAX_WARPED_COLUMNS]]
        # An output of 1 moves a row by at most one lengthscale.
        self._output_map = np.diag(1 / np.maximum(relevance, 1))[columns].astype(np.float32)
        self._layers = DenseLayers([matrix.shape[1], HIDDEN_WIDTH, len(columns)], rng)
        weights = self._layers.weights[0]
        weights[:] = rng.normal(size=weights.shape) * np.sqrt(2 / (matrix.var(axis=0).sum() + 1e-3))
        self._layers.biases[0][:] = rng.normal(scale=0.7, size=HIDDEN_WIDTH)
        self._optimizers = [
            (Soap(weight, WEIGHT_DECAY), Adam(bias))
            for weight, bias in zip(self._layers.weights, self._layers.biases, strict=True)
        ]

    def run_steps(self, step_count: int, effort: Effort) -> None:
        """Train for `step_count` steps, or for as many as the deadline of `effort` allows."""
        schedule = StepSchedule(step_count, effort)
        for rows in self._generate_blocks():
            self._update_parameters(rows, min(1, (schedule.step_count + 1) / 5) * (1 - schedule.progress))
            schedule.record_step()
            if schedule.is_finished:
                return

    def build_warp(self, columns: Array, width: int) -> Warp:
        """Return the final warp, for `width` columns of which it has read the indices `columns`."""
        selector = (np.arange(width)[:, None] == columns).astype(np.float64)
        output_map = self._output_map @ selector.T
        layers = self._layers
        layers.weights = [selector @ layers.weights[0], layers.weights[1] @ output_map]
        layers.biases = [layers.biases[0].astype(np.float64), layers.biases[1] @ output_map]
        return Warp(layers)

    def _generate_blocks(self) -> Iterator[Array]:
        """Yield the row indices, [BLOCK_COUNT, B], of neighborhoods under the warp, without end."""
        matrix = self._matrix
        row_count = min(BLOCK_ROWS, len(matrix))
        while True:
            # Batches keep the hidden activations in the CPU cache.
            offsets = np.vstack(list(map(self._layers, np.array_split(matrix, len(matrix) // 1000 + 1))))
            projection = self._kernel.local_component.projection.astype(np.float32)
            points = (matrix + offsets @ self._output_map) @ projection
            centers = np.ascontiguousarray(augment_centers(points).T)
            for anchors in self._rng.choice(points, (REFRESH_INTERVAL, BLOCK_COUNT)):
                squared_distances = augment_queries(anchors) @ centers
                yield np.argpartition(squared_distances, row_count - 1, axis=1)[:, :row_count]

    def _update_parameters(self, rows: Array, rate_factor: float) -> None:
        activations = self._layers.forward(self._matrix[rows.ravel()])
        warped = activations[0] + activations[-1] @ self._output_map
        kernel = self._kernel.forward(warped.reshape(*rows.shape, -1))
        kernel_gradient, squared_error = compute_leave_one_out_gradient(kernel, self._targets[rows])
        previous = self._mean_squared_error or squared_error
        self._mean_squared_error = ERROR_DECAY * previous + (1 - ERROR_DECAY) * squared_error
        kernel_gradient /= self._mean_squared_error + 1e-6
        width = self._targets.shape[1]
        row_gradient = self._kernel.step(kernel_gradient, width, KERNEL_LEARNING_RATE * rate_factor)
        gradients = self._layers.backward(
            activations, row_gradient.astype(np.float32) @ self._output_map.T, 1
        )
        # The hidden layer needs larger steps to move its units' boundaries.
        for inputs, gradient, (weight_optimizer, bias_optimizer), multiplier in zip(
            activations[:-1], gradients, self._optimizers, (2, 1), strict=True
        ):
            learning_rate = multiplier * NETWORK_LEARNING_RATE * rate_factor
            weight_optimizer.step(inputs.T @ gradient, learning_rate)
            bias_optimizer.step(gradient.sum(axis=0), learning_rate)


def list_warpable_columns(matrix: Array) -> Array:
    """Return the indices of the columns of `matrix` that are not one-hot. A bundle stores those as bytes."""
    return np.flatnonzero(((matrix != 0) & (matrix != 1)).any(axis=0))


def compute_leave_one_out_gradient(kernel: Array, targets: Array) -> tuple[Array, float]:
    """Differentiate the squared errors of predicting each row from the others of its block.

    Args:
        kernel: The covariance matrices, with noise, [blocks, B, B].
        targets: [blocks, B, width].

    Returns:
        The gradient of the errors' sum with respect to `kernel`, made symmetric, and their mean for a row.
    """
    inverse = np.linalg.inv(kernel)
    coefficients = inverse @ targets
    precisions = get_diagonals(inverse)[..., None]
    errors = coefficients / precisions
    squared_errors = np.square(errors).sum(axis=-1, keepdims=True)
    cross_term = inverse @ (errors / precisions) @ coefficients.mT
    gradient = inverse @ (inverse * (2 * squared_errors / precisions)) - cross_term - cross_term.mT
    return gradient, float(squared_errors.mean())
