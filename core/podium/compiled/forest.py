"""A tree ensemble in the layouts that the kernels read."""

from dataclasses import dataclass

import numpy as np

from podium.arrays import Array
from podium.compiled import kernels
from podium.compiled.loading import compile_kernels
from podium.compiled.parsing import TreeEnsemble, UnsupportedTreesError
from podium.compiled.traversal import traverse_trees

MIN_BLOCK_ROWS = 8
"""With fewer rows, the row kernel is faster than the block kernel."""


@dataclass(frozen=True)
class _Preorder:
    """The output of `traverse_trees`, which documents the fields."""

    sources: Array
    addresses: Array
    child_addresses: Array
    depths: Array
    first_leaves: Array
    right_leaves: Array
    leaf_sources: Array
    leaf_addresses: Array
    split_counts: Array


class CompiledForest:
    """Scores a matrix as onnxruntime's `TreeEnsemble` does. Several threads may call it at once.

    Args:
        ensemble: Trees from `parse_tree_ensemble` or `merge_ensembles`.

    Raises:
        UnsupportedTreesError: A tree has several targets, or the ensemble exceeds the kernels' bit fields.
    """

    def __init__(self, ensemble: TreeEnsemble) -> None:
        compile_kernels()
        order = _traverse_ensemble(ensemble)
        features, thresholds, columns, ranks = _rank_thresholds(ensemble)
        columns, ranks = columns[order.sources], ranks[order.sources]
        counts = order.split_counts
        first_splits = np.cumsum(counts) - counts
        first_leaves = first_splits + np.arange(len(counts))
        targets = ensemble.leaf_targets[order.leaf_sources]
        if (targets != np.repeat(targets[first_leaves], counts + 1)).any():
            raise UnsupportedTreesError("the leaves of one tree have different leaf_targetids")
        leaf_weights = ensemble.leaf_weights[order.leaf_sources]
        nodes = _pack_nodes(order, ensemble.children, columns, ranks, leaf_weights)

        # In preorder, a symmetric tree starts with one split of each level, and the others repeat these.
        tree_starts = np.repeat(first_splits, counts)
        level_starts, tests = tree_starts + order.depths, columns << 32 | ranks
        depths = np.maximum.reduceat(order.depths, first_splits) + 1
        is_symmetric = np.logical_and.reduceat(tests == tests[level_starts], first_splits)
        is_symmetric &= np.log2(counts + 1) == depths
        test_counts = np.where(is_symmetric, depths, counts) * (counts <= kernels.BYTE_MAX)
        selected = np.flatnonzero(np.arange(len(tests)) - tree_starts < np.repeat(test_counts, counts))

        trees = np.empty((6, len(counts)), np.int64)
        trees[kernels.ROOT] = order.addresses[first_splits]
        trees[kernels.TARGET] = targets[first_leaves]
        trees[kernels.FIRST_LEAF] = first_leaves
        trees[kernels.FIRST_TEST] = np.cumsum(test_counts) - test_counts
        trees[kernels.TEST_COUNT] = test_counts
        trees[kernels.IS_SYMMETRIC] = is_symmetric
        self._row_arrays = (features, thresholds, nodes, nodes.view(np.float64), trees)
        self._block_arrays = (*self._row_arrays, *_pack_tests(order, columns, ranks, selected), leaf_weights)
        # Skip numba's type dispatch, which takes as long as a hundred trees. `score_matrix` fixes them.
        self._score_rows = kernels.score_rows.get_overload(kernels.SIGNATURES[kernels.score_rows])
        self._column_count = int(features[-1, 0]) + 1
        self._target_count = ensemble.target_count

    def score_matrix(self, matrix: Array) -> Array:
        """Return float64 [rows, targets] for `matrix`, [rows, features]."""
        if matrix.ndim != 2 or matrix.shape[1] < self._column_count:
            raise ValueError(f"matrix has shape {matrix.shape}; the trees read {self._column_count} columns.")
        matrix = np.ascontiguousarray(matrix, np.float64)
        scores = np.zeros((len(matrix), self._target_count))
        if len(matrix) < MIN_BLOCK_ROWS:
            self._score_rows(matrix, scores, *self._row_arrays)
        else:
            kernels.score_blocks(matrix, scores, *self._block_arrays)
        return scores


def _traverse_ensemble(ensemble: TreeEnsemble) -> _Preorder:
    split_count, tree_count = len(ensemble.children), len(ensemble.roots)
    splits, leaves = np.empty((6, split_count), np.int64), np.empty((2, split_count + tree_count), np.int64)
    split_counts = np.empty(tree_count, np.int64)
    traverse_trees(ensemble.roots, ensemble.children, splits, leaves, split_counts)
    if split_counts.sum() != split_count:
        raise UnsupportedTreesError("some splits form a cycle")
    return _Preorder(*splits, *leaves, split_counts)  # type: ignore[call-arg]


def _factorize_keys(keys: Array) -> tuple[Array, Array]:
    """Return the distinct non-negative keys, ascending, and each key's index among them."""
    if keys.max(initial=0) > 16 * len(keys):
        return np.unique(keys, return_inverse=True)
    # A table over a dense range is several times faster than a sort.
    is_present = np.zeros(keys.max(initial=0) + 1, bool)
    is_present[keys] = True
    distinct = np.flatnonzero(is_present)
    indices = np.empty(len(is_present), np.int64)
    indices[distinct] = np.arange(len(distinct))
    return distinct, indices[keys]


def _rank_thresholds(ensemble: TreeEnsemble) -> tuple[Array, Array, Array, Array]:
    """Sort the distinct thresholds of each feature that is used.

    Returns:
        [features, 3]: matrix column, first threshold and threshold count. The thresholds. Each split's rank
        column. Each split's rank.
    """
    values, value_indices = np.unique(ensemble.thresholds, return_inverse=True)
    pairs, pair_indices = _factorize_keys(ensemble.features * len(values) + value_indices)
    used, starts, counts = np.unique(pairs // len(values), return_index=True, return_counts=True)
    split_features = np.repeat(np.arange(len(used)), counts)[pair_indices]
    columns, ranks = 2 * split_features + ~ensemble.missing_left, pair_indices - starts[split_features]
    return np.column_stack([used, starts, counts]), values[pairs % len(values)], columns, ranks


def _pack_nodes(order: _Preorder, children: Array, columns: Array, ranks: Array, weights: Array) -> Array:
    """Return the 64-bit nodes that the kernels walk."""
    offsets = order.child_addresses - order.addresses
    if columns.max() > kernels.COLUMN_MAX or offsets.max() > kernels.OFFSET_MAX:
        raise UnsupportedTreesError("too many features, or too many splits in one tree")
    if ranks.max() >= kernels.RANK_MAX:
        raise UnsupportedTreesError("too many thresholds for one feature")
    flags = ((children[:, 0] >= 0) + 2 * (children[:, 1] >= 0))[order.sources]
    nodes = np.empty(len(ranks) + len(weights), np.int64)
    nodes[order.addresses] = (
        columns | flags << kernels.FLAG_SHIFT | offsets << kernels.OFFSET_SHIFT | ranks << kernels.RANK_SHIFT
    )
    nodes[order.leaf_addresses] = weights.view(np.int64)
    return nodes.view(np.uint64)


def _pack_tests(
    order: _Preorder, columns: Array, ranks: Array, selected: Array
) -> tuple[Array, Array, Array]:
    """Express the `selected` splits as tests on bytes. A feature has a byte column for each 255 thresholds.

    Returns:
        [byte columns, 2]: rank column and lowest rank. Each test's byte column. [tests, 3]: threshold, first
        leaf under the split, and leaf count of its left child.
    """
    window_indices, thresholds = np.divmod(ranks[selected], kernels.BYTE_MAX)
    window_count = window_indices.max(initial=0) + 1
    keys, test_columns = _factorize_keys(columns[selected] * window_count + window_indices)
    windows = np.column_stack([keys // window_count, keys % window_count * kernels.BYTE_MAX])
    operands = np.empty((len(selected), 3), np.uint8)
    operands[:, 0] = thresholds
    operands[:, 1] = order.first_leaves[selected]
    operands[:, 2] = (order.right_leaves - order.first_leaves)[selected]
    return windows, test_columns.astype(np.uint32), operands
