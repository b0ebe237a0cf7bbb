"""Automatic second-order features of item-to-item samples, selected by their gain in LightGBM."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from podium.arrays import Array, sample_by_stride
from podium.models import Data
from podium.onnx_graph import FLOAT32_MAX, Graph

MAX_SELECTION_ROW_COUNT = 30_000
PARENT_COUNT = 5
"""The number of most important link features, and of most important features, that are crossed."""
EPSILON = np.float32(1e-20)
MAX_OPERAND = np.float32(FLOAT32_MAX**0.5 / 2)
"""Operands are clipped to this magnitude, so that their product is finite."""


@dataclass(frozen=True)
class LinkCrosses:
    """K features, each a function of two columns of the samples.

    Attributes:
        left: [K] the column index of each first operand.
        right: [K] the column index of each second operand.
        is_share: [K] whether the feature is `left / (|left| + |right|)`, instead of `left * right`.
    """

    left: Array
    right: Array
    is_share: Array

    def append_to(self, x: Array) -> Array:
        """Return the float32 samples `x`, [M, F], followed by the K features."""
        left, right = (x[:, columns].clip(-MAX_OPERAND, MAX_OPERAND) for columns in (self.left, self.right))
        shares = left / (np.abs(left) + np.abs(right) + EPSILON)
        return np.hstack([x, np.where(self.is_share, shares, left * right)])

    def emit(self, graph: Graph, x: str) -> str:
        """Add `append_to` of the tensor `x` to `graph`, and return the result's name."""
        if not len(self.left):
            return x
        left, right = (
            graph.op("Clip", graph.op("Gather", x, columns, axis=1), -MAX_OPERAND, MAX_OPERAND)
            for columns in (self.left, self.right)
        )
        total = graph.op("Add", graph.op("Add", graph.op("Abs", left), graph.op("Abs", right)), EPSILON)
        crosses = graph.op("Where", self.is_share, graph.op("Div", left, total), graph.op("Mul", left, right))
        return graph.op("Concat", x, crosses, axis=1)


def select_crosses(
    samples: Data, link_width: int, max_count: int, measure_gains: Callable[[Data], Array]
) -> LinkCrosses:
    """Cross the important link features with the important features, and keep the best results.

    Args:
        samples: M item-to-item samples with F features.
        link_width: The number of link features, which are the last columns.
        max_count: The maximum number of crosses.
        measure_gains: Trains a small booster, and returns the total gain of each column.
    """
    if not max_count:
        return LinkCrosses(np.zeros(0, int), np.zeros(0, int), np.zeros(0, bool))
    samples = samples.take(sample_by_stride(np.arange(len(samples.y)), MAX_SELECTION_ROW_COUNT))
    width = samples.x.shape[1]
    by_gain = np.argsort(-measure_gains(samples), kind="stable")
    link_columns = by_gain[by_gain >= width - link_width][:PARENT_COUNT]
    options = np.array(
        [option for option in product(link_columns, by_gain[:PARENT_COUNT], (0, 1)) if option[0] != option[1]]
    )
    crosses = LinkCrosses(options[:, 0], options[:, 1], options[:, 2] == 1)
    gains = measure_gains(replace(samples, x=crosses.append_to(samples.x)))[width:]
    best = np.argsort(-gains, kind="stable")[: min(max_count, np.count_nonzero(gains))]
    return LinkCrosses(crosses.left[best], crosses.right[best], crosses.is_share[best])
