"""Dense layers and dropout in NumPy."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from podium.arrays import Array
from podium.onnx_graph import Graph

MASK_POOL_SIZE = 1 << 18


class DenseLayers:
    """Fully connected float32 layers with ReLU between them. The last layer starts at zero.

    Args:
        sizes: The input width, the hidden widths and the output width.
        rng: Draws the Glorot-uniform initial weights.
    """

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator) -> None:
        self.weights = [
            (rng.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape))).astype(np.float32)
            for shape in pairwise(sizes)
        ]
        self.weights[-1] *= 0
        self.biases = [np.zeros(size, np.float32) for size in sizes[1:]]

    def __call__(self, x: Array) -> Array:
        """Return the output, [N, sizes[-1]], for the input `x`, [N, sizes[0]]."""
        return self.forward(x)[-1]

    def forward(self, x: Array, dropout: Dropout | None = None) -> list[Array]:
        """Return `x`, [N, sizes[0]], and each layer's activations, with `dropout` on the hidden ones."""
        activations = [x]
        for weight, bias in zip(self.weights, self.biases, strict=True):
            if len(activations) > 1:
                np.maximum(activations[-1], 0, out=activations[-1])
                if dropout:
                    dropout(activations[-1])
            activations.append(activations[-1] @ weight)
            activations[-1] += bias
        return activations

    def backward(self, activations: list[Array], output_gradient: Array, dropout_gain: float) -> list[Array]:
        """Backpropagate a loss gradient.

        Args:
            activations: The result of `forward`.
            output_gradient: The gradient with respect to the output, [N, sizes[-1]].
            dropout_gain: `Dropout.gain` of the forward pass, or 1.

        Returns:
            The gradient with respect to each layer's pre-activation output, first layer first.
        """
        gradients = [output_gradient]
        for weight, hidden in zip(self.weights[:0:-1], activations[-2:0:-1], strict=True):
            gradients.append(np.dot(gradients[-1], weight.T * np.float32(dropout_gain)))
            gradients[-1] *= hidden > 0
        return gradients[::-1]

    def emit(self, graph: Graph, x: str) -> str:
        """Add nodes to `graph` that give the float32 output for the node `x`."""
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = graph.op("Gemm", graph.op("Relu", x) if index else x, weight, bias)
        return x


class Dropout:
    """Inverted dropout. Masks are slices of one random pool, as drawing each would cost more than the layer.

    Args:
        rate: The fraction of activations to zero.
        max_size: The largest number of elements in one mask.
        rng: Draws the pool and each slice's offset.

    Attributes:
        gain: Multiplies the activations that are kept.
    """

    def __init__(self, rate: float, max_size: int, rng: np.random.Generator) -> None:
        self.gain = 1 / (1 - rate)
        self._rng = rng
        self._pool = (rng.random(MASK_POOL_SIZE + max_size, np.float32) >= rate) * np.float32(self.gain)

    def __call__(self, activations: Array) -> None:
        """Mask `activations` in place."""
        if self.gain > 1:
            start = self._rng.integers(len(self._pool) - activations.size)
            activations *= self._pool[start : start + activations.size].reshape(activations.shape)
