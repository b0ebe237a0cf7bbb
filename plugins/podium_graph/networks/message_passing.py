"""Two implementations of message passing: over the full graph for training, and for a few nodes in ONNX.

A network is written once, against `GraphBatch`. After training, one forward pass records the known nodes'
states at each exchange of messages. The export reads those, so a node needs only its own features and edges.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import override

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from podium_deep.training import get_device, to_tensor
from podium_graph.data.adjacency import (
    OFFSETS,
    RECEIVERS,
    SELF_LOOP_WEIGHTS,
    SENDERS,
    Normalization,
    get_weights_input_name,
)
from podium_graph.data.nodes import DENSE, SPARSE_COLUMNS, SPARSE_OFFSETS, SPARSE_VALUES, STRUCTURE, Nodes
from podium_graph.networks.kernels import SparseMatrix

MAX_Z_SCORE = 4.0


class GraphBatch(ABC):
    """The inputs of N nodes and their E edges, with the primitives of message passing.

    Attributes:
        dense: [N, F] scaled dense features.
        structure: [N, S] standardized structural features.
        self_loop_weights: [N, 1] symmetric weight of each node's self-loop.
        receivers: [E] index of the node that each edge belongs to.
    """

    dense: Tensor
    structure: Tensor
    self_loop_weights: Tensor
    receivers: Tensor

    @abstractmethod
    def embed_sparse_features(self, table: Tensor, dropout_rate: float) -> Tensor:
        """Return the [N, D] product of the sparse features, dropped at `dropout_rate`, and [F, D] `table`."""

    @abstractmethod
    def add_label_embeddings(self, states: Tensor, labels: Tensor, table: Tensor) -> Tensor:
        """Return the messages to send: [N, D] `states` plus [K, classes] `labels` @ [classes, D] `table`."""

    @abstractmethod
    def get_edge_weights(self, normalization: Normalization) -> Tensor:
        """Return the [E, 1] edge weights under `normalization`."""

    @abstractmethod
    def gather_senders(self, states: Tensor) -> Tensor:
        """Return the [E, ...] state of each edge's neighbor, given the nodes' [N, ...] `states`."""

    @abstractmethod
    def sum_messages(self, messages: Tensor) -> Tensor:
        """Return the [N, D] sum of the [E, D] `messages` over each node's edges."""

    def gather_receivers(self, states: Tensor) -> Tensor:
        """Return the [E, ...] state of the node that each edge belongs to, given [N, ...] `states`."""
        return states.index_select(0, self.receivers)

    def aggregate_neighbors(self, states: Tensor, normalization: Normalization) -> Tensor:
        """Return the [N, D] sum of each node's neighbors' `states`, weighted by `normalization`."""
        return self.sum_messages(self.gather_senders(states) * self.get_edge_weights(normalization))

    def propagate_states(self, states: Tensor) -> Tensor:
        """Return [N, D] `states` after GCN's propagation: symmetric weights, including the self-loop."""
        return self.aggregate_neighbors(states, "symmetric") + self.self_loop_weights * states


class FullGraph(GraphBatch):
    """All known nodes, with sparse kernels.

    Args:
        nodes: The known nodes of a graph or a subgraph.
    """

    def __init__(self, nodes: Nodes) -> None:
        self.nodes = nodes
        edges = nodes.edges
        self.dense = to_tensor(nodes.columns[DENSE])
        self.self_loop_weights = to_tensor(edges.self_loop_weights)
        structure = to_tensor(nodes.columns[STRUCTURE])
        self._structure_mean = structure.mean(dim=0)
        self._structure_std = structure.std(dim=0) + 1e-3
        self.structure = self.standardize_structure(structure)
        self._sparse_features = None if nodes.sparse_features is None else SparseMatrix(nodes.sparse_features)
        self_loops = sparse.diags_array(edges.self_loop_weights[:, 0], format="csr")
        self._gcn_adjacency = SparseMatrix(edges.get_adjacency("symmetric") + self_loops)
        self._get_adjacency = cache(lambda normalization: SparseMatrix(edges.get_adjacency(normalization)))
        self._recorded_states: list[Tensor] | None = None

    @cached_property
    def receivers(self) -> Tensor:
        """[E] index of the node that each edge belongs to."""
        return to_tensor(self.nodes.edges.receivers)

    @cached_property
    def senders(self) -> Tensor:
        """[E] index of each edge's neighbor."""
        return to_tensor(self.nodes.edges.senders.astype(np.int64))

    def standardize_structure(self, structure: Tensor) -> Tensor:
        """Return the clipped z-scores of [N, S] `structure`, by the known nodes' mean and deviation."""
        return ((structure - self._structure_mean) / self._structure_std).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)

    def record_states(self, network: Callable[[GraphBatch], Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the output of `network` on this graph, and the nodes' states at each exchange, in order."""
        self._recorded_states = []
        try:
            with torch.no_grad():
                return network(self), self._recorded_states
        finally:
            self._recorded_states = None

    @override
    def embed_sparse_features(self, table: Tensor, dropout_rate: float) -> Tensor:
        assert self._sparse_features is not None
        return self._sparse_features.matmul(table, dropout_rate)

    @override
    def add_label_embeddings(self, states: Tensor, labels: Tensor, table: Tensor) -> Tensor:
        return states.addmm(labels, table)

    @override
    def get_edge_weights(self, normalization: Normalization) -> Tensor:
        return self._get_adjacency(normalization).values[:, None]

    @override
    def gather_senders(self, states: Tensor) -> Tensor:
        return self._record_exchange(states).index_select(0, self.senders)

    @override
    def sum_messages(self, messages: Tensor) -> Tensor:
        sums = torch.zeros(len(self.nodes), messages.shape[1], device=get_device())
        return sums.index_add(0, self.receivers, messages)

    @override
    def aggregate_neighbors(self, states: Tensor, normalization: Normalization) -> Tensor:
        return self._get_adjacency(normalization).matmul(self._record_exchange(states))

    @override
    def propagate_states(self, states: Tensor) -> Tensor:
        return self._gcn_adjacency.matmul(self._record_exchange(states))

    def _record_exchange(self, states: Tensor) -> Tensor:
        if self._recorded_states is not None:
            self._recorded_states.append(states.clone())
        return states


class InferenceBatch(GraphBatch):
    """The nodes of an ONNX feed, whose neighbors send recorded states. It serves one forward pass.

    Args:
        feed: The tensors of `Nodes.build_feed`.
        graph: The graph of the known nodes.
        recorded_states: The states from `graph.record_states` for the same network.
    """

    def __init__(self, feed: Mapping[str, Tensor], graph: FullGraph, recorded_states: list[Tensor]) -> None:
        self._feed = feed
        self._recorded_states = iter(recorded_states)
        self.dense = feed[DENSE]
        self.structure = graph.standardize_structure(feed[STRUCTURE])
        self.self_loop_weights = feed[SELF_LOOP_WEIGHTS]
        self.receivers = feed[RECEIVERS]

    @override
    def embed_sparse_features(self, table: Tensor, dropout_rate: float) -> Tensor:
        products = table[self._feed[SPARSE_COLUMNS]] * self._feed[SPARSE_VALUES]
        return _sum_segments(products, self._feed[SPARSE_OFFSETS])

    @override
    def add_label_embeddings(self, states: Tensor, labels: Tensor, table: Tensor) -> Tensor:
        # These nodes send nothing, and the recorded messages already include the known nodes' labels.
        return states

    @override
    def get_edge_weights(self, normalization: Normalization) -> Tensor:
        return self._feed[get_weights_input_name(normalization)]

    @override
    def gather_senders(self, states: Tensor) -> Tensor:
        return next(self._recorded_states)[self._feed[SENDERS]]

    @override
    def sum_messages(self, messages: Tensor) -> Tensor:
        return _sum_segments(messages, self._feed[OFFSETS])


def _sum_segments(values: Tensor, offsets: Tensor) -> Tensor:
    """Sum by differences of a cumulative sum. ONNX's scatter operators are slow, or race on equal indices."""
    zeros = torch.zeros(1, int(values.shape[1]), device=values.device)
    ends = torch.cat([zeros, values]).double().cumsum(0)[offsets]
    return (ends[1:] - ends[:-1]).float()
