"""A library-independent form of decision trees, and its export as an ONNX `TreeEnsemble` node."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from podium.arrays import Array
from podium.compiled.parsing import TreeEnsemble
from podium.onnx_graph import Graph

BATCH_ROWS = 8192
INDEX_BATCH_ROWS = 1024
_SPLIT_FIELDS = ("feature", "threshold", "left", "right", "missing_left")


@dataclass(frozen=True)
class Tree:
    """A binary decision tree with S splits and S + 1 leaves. Split 0 is the root.

    Attributes:
        feature: [S] column indices.
        threshold: [S] thresholds. A row goes left if `x[feature] <= threshold`.
        left: [S] left children: the index of a split, or `~index` of a leaf.
        right: [S] right children, encoded like `left`.
        missing_left: [S] flags: whether NaN goes left.
        values: [S + 1] leaf values that are added to the score `target`, or [S + 1, K] for all K scores.
        target: The index of the score that one-dimensional `values` are added to.
    """

    feature: Array
    threshold: Array
    left: Array
    right: Array
    missing_left: Array
    values: Array
    target: int = 0


@dataclass(frozen=True)
class PackedTrees:
    """T trees in concatenated arrays, which are faster to save and export than thousands of small ones.

    Attributes:
        nodes: The concatenated arrays. Child indices stay relative to their own tree.
        leaves: [T] leaf counts.
        targets: [T] values of `Tree.target`.
    """

    nodes: Tree
    leaves: Array
    targets: Array

    @classmethod
    def from_trees(cls, trees: Sequence[Tree]) -> PackedTrees:
        """Concatenate `trees`, of which there must be at least one."""
        parts = [
            np.concatenate([getattr(tree, part) for tree in trees]) for part in (*_SPLIT_FIELDS, "values")
        ]
        leaves, targets = np.array([(len(tree.values), tree.target) for tree in trees]).T
        return cls(Tree(*parts), leaves, targets)  # type: ignore[arg-type]

    def link_nodes(self) -> tuple[Array, Array]:
        """Return the roots, [T], and each split's children, [S, 2], as indices among all trees' nodes."""
        splits = self.leaves.astype(np.int64) - 1
        roots = np.cumsum(splits) - splits
        first_splits = np.repeat(roots, splits)[:, None]
        first_leaves = np.repeat(roots + np.arange(len(roots)), splits)[:, None]
        children = np.column_stack([self.nodes.left, self.nodes.right])
        return roots, children + np.where(children < 0, -first_leaves, first_splits)

    def split_single_leaves(self) -> PackedTrees:
        """Give each single-leaf tree a split with two equal leaves, since ONNX requires a split."""
        is_single_leaf = self.leaves == 1
        if not is_single_leaf.any():
            return self
        indices = np.cumsum(self.leaves - 1)[is_single_leaf]
        defaults = dict(zip(_SPLIT_FIELDS, (0, 0, ~0, ~1, 0), strict=True))
        splits = {
            part: np.insert(getattr(self.nodes, part), indices, default) for part, default in defaults.items()
        }
        values = np.repeat(self.nodes.values, np.repeat(1 + is_single_leaf, self.leaves), axis=0)
        return PackedTrees(Tree(**splits, values=values), self.leaves + is_single_leaf, self.targets)  # type: ignore[arg-type]


class Forest:
    """A `Scorer` that sums the leaf values of trees in double precision.

    Args:
        trees: The trees.
        width: The number of scores per row.
        base: [width] offsets that are added to the sums.
    """

    def __init__(
        self, trees: Sequence[Tree] | PackedTrees, width: int = 1, base: Array | None = None
    ) -> None:
        self.trees = trees if isinstance(trees, PackedTrees) else PackedTrees.from_trees(trees)
        self.width = width
        self.base = base

    def sum_leaves(self, x: Array, initial_sums: Array | None = None) -> Array:
        """Return the sums of the leaves, which the compiled kernels find. `base` is not added.

        Args:
            x: The feature matrix, [N, F].
            initial_sums: [N, width]. The trees are added to it in order, and in its precision. By default,
                it is float64 zeros.
        """
        from podium.compiled.forest import CompiledForest

        trees = self.trees.split_single_leaves()
        nodes = trees.nodes
        roots, children = trees.link_nodes()
        thresholds = nodes.threshold.astype(np.float64)
        splits = (nodes.feature.astype(np.int64), thresholds, nodes.missing_left.astype(bool), children)
        if nodes.values.ndim == 1 and initial_sums is None:
            leaves = (np.repeat(trees.targets, trees.leaves), nodes.values.astype(np.float64))
            forest = CompiledForest(TreeEnsemble(roots, *splits, *leaves, self.width))
            batches = np.array_split(x, len(x) // BATCH_ROWS + 1)
            return np.vstack([forest.score_matrix(batch) for batch in batches])

        # The kernels add single float64 values, so here each tree outputs the index of its leaf.
        leaves = (np.repeat(np.arange(len(roots)), trees.leaves), np.arange(len(nodes.values), dtype=float))
        forest = CompiledForest(TreeEnsemble(roots, *splits, *leaves, len(roots)))
        sums = np.zeros((len(x), self.width)) if initial_sums is None else initial_sums.copy()
        values = nodes.values.astype(sums.dtype)
        for start in range(0, len(x), INDEX_BATCH_ROWS):
            rows = slice(start, start + INDEX_BATCH_ROWS)
            leaf_indices = forest.score_matrix(x[rows]).T.astype(np.intp, order="C")
            for target, indices in zip(trees.targets, leaf_indices, strict=True):
                sums[rows, target if values.ndim == 1 else slice(None)] += values.take(indices, axis=0)
        return sums

    def emit(self, graph: Graph, x: str) -> str:
        """Add the trees to `graph` on the [N, F] matrix `x`, and return the [N, width] scores' name."""
        trees = self.trees.split_single_leaves()
        x = graph.cast(x, np.float64)
        values = trees.nodes.values.astype(np.float64)
        tree_count = len(trees.leaves)
        if values.ndim == 1:
            total = _emit_tree_ensemble(graph, x, trees, values, trees.targets, self.width)
        elif values.shape[1] == 1:
            total = _emit_tree_ensemble(graph, x, trees, values[:, 0], trees.targets * 0, 1)
        else:
            # An ONNX leaf has one target, so each tree outputs the index of its leaf's values.
            values, value_indices = _deduplicate_rows(values)
            leaf_ids = _emit_tree_ensemble(graph, x, trees, value_indices, np.arange(tree_count), tree_count)
            total = graph.op(
                "ReduceSum", graph.op("Gather", values, graph.cast(leaf_ids, np.int64)), [1], keepdims=0
            )
        return total if self.base is None else graph.op("Add", total, self.base.astype(np.float64))


def _deduplicate_rows(values: Array) -> tuple[Array, Array]:
    """Return the distinct rows of `values`, and each row's index among them as a double.

    Most leaves of a deep classification tree hold a single class, so few rows are distinct.
    """
    # Hashing the rows' bytes is several times faster than the sort in np.unique.
    rows = np.ascontiguousarray(values).view(f"V{values[0].nbytes}").ravel().tolist()
    index_by_row: dict[bytes, int] = {}
    indices = [index_by_row.setdefault(row, len(index_by_row)) for row in rows]
    distinct = np.frombuffer(b"".join(index_by_row), values.dtype).reshape(-1, values.shape[1])
    return distinct, np.array(indices, np.float64)


def _emit_tree_ensemble(
    graph: Graph, x: str, trees: PackedTrees, weights: Array, targets: Array, width: int
) -> str:
    nodes = trees.nodes
    roots, children = trees.link_nodes()
    left_ids, right_ids = np.where(children < 0, ~children, children).T

    def to_int_list(values: Array) -> list[int]:
        return values.astype(np.int64).tolist()

    return graph.op(
        "TreeEnsemble",
        x,
        n_targets=width,
        tree_roots=to_int_list(roots),
        nodes_modes=np.zeros(len(nodes.left), np.uint8),
        nodes_featureids=to_int_list(nodes.feature),
        nodes_splits=nodes.threshold.astype(np.float64),
        nodes_missing_value_tracks_true=to_int_list(nodes.missing_left),
        nodes_truenodeids=to_int_list(left_ids),
        nodes_trueleafs=to_int_list(nodes.left < 0),
        nodes_falsenodeids=to_int_list(right_ids),
        nodes_falseleafs=to_int_list(nodes.right < 0),
        leaf_targetids=to_int_list(np.repeat(targets, trees.leaves)),
        leaf_weights=weights,
    )


def build_search_tree(edges: Array) -> Tree:
    """Return a balanced tree whose value is the number of the sorted `edges` below x, or 0 for NaN."""
    splits: list[list[int]] = []

    def add_subtree(low: int, high: int) -> int:
        if low == high:
            return ~low
        middle = (low + high) // 2
        split_index = len(splits)
        splits.append([])
        splits[split_index] = [middle, add_subtree(low, middle), add_subtree(middle + 1, high)]
        return split_index

    add_subtree(0, len(edges))
    edge, left, right = np.array(splits, int).reshape(-1, 3).T
    return Tree(edge * 0, edges[edge], left, right, np.ones_like(edge), np.arange(len(edges) + 1))
