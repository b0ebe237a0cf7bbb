"""Label propagation: the class fractions at one, two and three hops from a node."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, override

import numpy as np
from scipy import sparse

from podium.arrays import Array, Rows
from podium.examples import Examples
from podium.expressions import Expr
from podium.features import Feature, Fitted
from podium.onnx_graph import Graph
from podium_graph.data.adjacency import OFFSETS, SENDERS, Edges, Normalization, get_weights_input_name
from podium_graph.data.nodes import KNOWN_INDEX, NODE_INDEX
from podium_graph.examples import NodeExamples, require_node_examples

MAX_CLASSES = 48
HOP_RANGE = (1, 3)
INNER_FOLD_RANGE = (4, 8)
MAX_MULTIPLICATIONS = 3e8
"""For one fold. It sets the numbers of hops and inner folds within their ranges."""
PRIOR_MASS = 0.02
"""Smooths the class fractions towards the class priors where little label mass arrives."""
VALUE_SCALE = 2.0**15
WEIGHT_SCALE = 2.0**22
"""Values and weights are quantized to integers, whose sums are exact in any order. A tree could
otherwise take different branches in training and in ONNX."""


class NeighborMean(Expr):
    """The [N, C] weighted mean of the neighbors' states: stored for known nodes, computed for new ones.

    Args:
        edges: The whole graph.
        states: [K, C] values in [0, 1] of the known nodes.
        normalization: The edge weights to average with.
    """

    def __init__(self, edges: Edges, states: Array, normalization: Normalization) -> None:
        self.states = np.round(states * VALUE_SCALE).astype(np.uint16)
        self.normalization = normalization
        super().__init__((), self.states, normalization)
        adjacency = edges.get_adjacency(normalization)
        weights = np.round(adjacency.data * WEIGHT_SCALE).astype(np.float64)
        sums = sparse.csr_array((weights, adjacency.indices, adjacency.indptr), adjacency.shape) @ self.states
        self.values = (sums / (VALUE_SCALE * WEIGHT_SCALE)).astype(np.float32)

    @override
    def compute(self, rows: Rows, *inputs: Array) -> Array:
        return self.values[rows[NODE_INDEX]].astype(np.float64)

    @override
    def emit(self, graph: Graph) -> str:
        weights = graph.cast(graph.input(get_weights_input_name(self.normalization)), np.float64)
        states = graph.cast(graph.op("Gather", self.states, graph.input(SENDERS)), np.float64)
        messages = graph.op("Mul", states, graph.op("Round", graph.op("Mul", weights, WEIGHT_SCALE)))
        cumsum = graph.op("CumSum", graph.op("Concat", np.zeros(self.states[:1].shape), messages, axis=0), 0)
        ends = graph.op("Gather", cumsum, graph.input(OFFSETS))
        sums = graph.op("Sub", graph.op("Slice", ends, [1], [2**62]), graph.op("Slice", ends, [0], [-1]))
        computed = graph.cast(graph.op("Div", sums, VALUE_SCALE * WEIGHT_SCALE), np.float32)
        is_new = graph.op("Unsqueeze", graph.op("Less", graph.input(KNOWN_INDEX), 0), [1])
        stored = graph.op("Gather", self.values, graph.input(KNOWN_INDEX))
        return graph.cast(graph.op("Where", is_new, computed, stored), np.float64)


class NeighborMeanColumn(Expr):
    """The [N] column `column_index` of the expression `means`."""

    def __init__(self, means: NeighborMean, column_index: int) -> None:
        super().__init__((), means.key, column_index)
        self.means = means
        self.column_index = column_index

    @override
    def columns(self) -> set[str]:
        return {NODE_INDEX}

    @override
    def compute(self, rows: Rows, *inputs: Array) -> Array:
        return self.means.values[rows[NODE_INDEX], self.column_index].astype(np.float64)

    @override
    def emit(self, graph: Graph) -> str:
        return graph.op("Gather", graph.value(self.means), self.column_index, axis=1)


@dataclass(frozen=True)
class PropagationConfig:
    """What to propagate, and how far. A labeled node's state is a 1, followed by its one-hot class.

    Attributes:
        classes: The indices of the propagated classes.
        walks: For each group of features, the hop count and the normalization of the last hop.
        inner_fold_count: A training node's values come from the other inner folds, so its label cannot leak.
    """

    classes: tuple[int, ...]
    walks: tuple[tuple[int, Normalization], ...]
    inner_fold_count: int

    @classmethod
    def from_examples(cls, examples: NodeExamples) -> PropagationConfig:
        """Return the largest configuration for `examples` that fits `MAX_MULTIPLICATIONS`."""
        edges = examples.nodes.edges
        frequent_classes = np.argsort(-np.bincount(examples.target), kind="stable")[:MAX_CLASSES]
        classes = (1,) if examples.width == 1 else tuple(sorted(frequent_classes.tolist()))
        max_products = MAX_MULTIPLICATIONS / ((len(edges.senders) + 1) * (len(classes) + 1))
        max_hops = int(np.clip(max_products / INNER_FOLD_RANGE[0], *HOP_RANGE))
        walks: list[tuple[int, Normalization]] = [(1, direction) for direction in edges.directions]
        walks += [(hops, "mean") for hops in range(2, max_hops + 1)]
        return cls(classes, tuple(walks), int(np.clip(max_products / max_hops, *INNER_FOLD_RANGE)))

    def build_features(self, class_names: list[str]) -> list[Feature]:
        """Return, for each walk, the label mass and each class's fraction, named from `class_names`."""
        names = ["labelled", *(f"share({class_names[index]})" for index in self.classes)]
        return [
            Feature(
                f"hop{hops}.{normalization}.{name}",
                _PropagationLearner(self, walk_index, column_index),
                frozenset({"target"}),
            )
            for walk_index, (hops, normalization) in enumerate(self.walks)
            for column_index, name in enumerate(names)
        ]

    def iterate_states(self, examples: NodeExamples, rows: Array) -> Iterator[tuple[Array, Normalization]]:
        """Propagate the labels of some examples.

        Args:
            examples: The labeled nodes and their graph.
            rows: The indices of the only examples whose labels are read.

        Yields:
            For each walk, the [K, 1 + classes] states before its last hop, and that hop's normalization.
        """
        states = np.zeros((len(examples.nodes), 1 + len(self.classes)), np.float32)
        states[examples.node_indices[rows], 0] = 1
        states[examples.node_indices[rows], 1:] = examples.target[rows, None] == np.array(self.classes)
        for hops, normalization in self.walks:
            if hops > 1:
                states = examples.nodes.edges.get_adjacency("mean") @ states
            yield states, normalization


@lru_cache(maxsize=1)
def _propagate_fold(
    config: PropagationConfig, examples: NodeExamples, row_bytes: bytes
) -> tuple[list[NeighborMean], Array]:
    """Return each walk's expression for other nodes, and the training rows' out-of-fold values.

    All features of one fold share the cached result. The rows are passed as bytes to be hashable.
    """
    rows = np.frombuffer(row_bytes, np.int64)
    edges = examples.nodes.edges
    out_of_fold = np.empty((len(config.walks), len(rows), 1 + len(config.classes)), np.float32)
    fold_ids = np.random.default_rng(len(rows)).permutation(len(rows)) % config.inner_fold_count
    for fold_id in range(config.inner_fold_count):
        is_held_out = fold_ids == fold_id
        held_out_edges = edges.select_nodes(examples.node_indices[rows[is_held_out]])
        for index, (states, normalization) in enumerate(config.iterate_states(examples, rows[~is_held_out])):
            out_of_fold[index, is_held_out] = held_out_edges.get_adjacency(normalization) @ states
    return [NeighborMean(edges, *walk) for walk in config.iterate_states(examples, rows)], out_of_fold


@dataclass(frozen=True)
class _PropagationLearner:
    """One feature of one walk: the label mass if `column_index` is 0, or else a class's smoothed fraction."""

    config: PropagationConfig
    walk_index: int
    column_index: int

    def fit(self, examples: Examples, rows: Array, evaluate: Callable[[Expr], Array]) -> Fitted:
        row_bytes = rows.astype(np.int64).tobytes()
        means, out_of_fold = _propagate_fold(self.config, require_node_examples(examples), row_bytes)
        prior = float(np.mean(examples.target[rows] == self.config.classes[self.column_index - 1]))

        def compute_feature(get_column: Callable[[int], Any]) -> Any:
            if self.column_index == 0:
                return get_column(0)
            return (get_column(self.column_index) + PRIOR_MASS * prior) / (get_column(0) + PRIOR_MASS)

        return Fitted(
            compute_feature(lambda index: NeighborMeanColumn(means[self.walk_index], index)),
            compute_feature(lambda index: out_of_fold[self.walk_index, :, index]),
        )
