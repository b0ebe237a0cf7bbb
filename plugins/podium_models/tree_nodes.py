"""Converts the node arrays of scikit-learn, XGBoost and ONNX trees to `podium.trees.Tree`."""

import numpy as np

from podium.arrays import Array
from podium.trees import Tree


def build_tree(
    left: Array, right: Array, feature: Array, threshold: Array, missing_left: Array, values: Array
) -> Tree:
    """Build a tree from arrays over all M nodes, root first.

    Args:
        left: Each node's left child, [M]. It is negative for a leaf.
        right: Each node's right child, [M].
        feature: The column that each node splits on, [M].
        threshold: The largest value that goes left, [M].
        missing_left: Whether NaN goes left, [M].
        values: Each node's output, [M, width]. Only the leaves' rows are read.

    Returns:
        The tree, with splits and leaves numbered separately.
    """
    is_leaf = left < 0
    is_split = ~is_leaf
    indices = np.where(is_leaf, -np.cumsum(is_leaf, dtype=np.int64), np.cumsum(is_split) - 1)
    return Tree(
        feature[is_split],
        threshold[is_split],
        indices[left[is_split]],
        indices[right[is_split]],
        missing_left[is_split],
        values[is_leaf, 0] if values.shape[1] == 1 else values[is_leaf],
    )
