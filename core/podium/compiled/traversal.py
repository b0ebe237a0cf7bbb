"""The preorder traversal that the kernels' layouts are derived from."""

import numpy as np
from numba import njit, types

from podium.arrays import Array


@njit(cache=True, nogil=True)
def traverse_trees(roots: Array, children: Array, splits: Array, leaves: Array, split_counts: Array) -> None:
    """List the splits and leaves in preorder, and give each an address such that siblings are adjacent.

    Args:
        roots: [trees].
        children: [splits, 2]. No split has two references. A negative child is the leaf `~child`.
        splits: Output, [6, splits]: source index, address, left child's address, depth, and the index within
            the tree of the first leaf under the split and of the first leaf under its right child.
        leaves: Output, [2, splits + trees]: source index and address.
        split_counts: Output, [trees].
    """
    # Each entry: node, address, depth, and the parent's preorder index if the node is a right child.
    stack = np.empty((len(children) + 1, 4), np.int64)
    split_index = leaf_index = free_address = 0
    for tree in range(len(roots)):
        first_split, first_leaf = split_index, leaf_index
        node, address, depth, parent, size = roots[tree], free_address, 0, -1, 0
        free_address += 1
        while True:
            if parent >= 0:
                splits[5, parent] = leaf_index - first_leaf
            if node >= 0:
                splits[0, split_index] = node
                splits[1, split_index] = address
                splits[2, split_index] = free_address
                splits[3, split_index] = depth
                splits[4, split_index] = leaf_index - first_leaf
                stack[size, 0] = children[node, 1]
                stack[size, 1] = free_address + 1
                stack[size, 2] = depth + 1
                stack[size, 3] = split_index
                node, address, depth, parent = children[node, 0], free_address, depth + 1, -1
                size += 1
                split_index += 1
                free_address += 2
                continue
            leaves[0, leaf_index] = ~node
            leaves[1, leaf_index] = address
            leaf_index += 1
            if size == 0:
                break
            size -= 1
            node, address, depth, parent = stack[size, 0], stack[size, 1], stack[size, 2], stack[size, 3]
        split_counts[tree] = split_index - first_split


_VECTOR, _MATRIX = types.int64[::1], types.int64[:, ::1]
SIGNATURES = {traverse_trees: (_VECTOR, _MATRIX, _MATRIX, _MATRIX, _VECTOR)}
