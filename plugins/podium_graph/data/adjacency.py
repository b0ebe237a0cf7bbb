"""Sparse adjacency between a set of nodes and the known nodes, and its normalizations.

Only known nodes send messages. The same code therefore serves the whole graph and a new node, whose
prediction neither depends on its batch nor changes any other prediction.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import sparse

from podium.arrays import Array, Rows, concatenate_ranges

type Normalization = Literal["symmetric", "mean", "incoming", "outgoing"]
"""GCN's normalization, which reserves weight for a self-loop; or a mean over all edges or one direction."""

OFFSETS = "edges.offsets"
SENDERS = "edges.senders"
RECEIVERS = "edges.receivers"
SELF_LOOP_WEIGHTS = "edges.own"
MAX_MAGNITUDE = 1e30
"""The largest absolute edge weight or feature value, so that sums stay finite in float32."""


def get_weights_input_name(normalization: Normalization) -> str:
    """Return the name of the ONNX input that holds the edge weights under `normalization`."""
    return f"edges.{normalization}"


def build_adjacency(
    rows: Array, columns: Array, weights: Array | None, shape: tuple[int, int]
) -> sparse.csr_array:
    """Return a float32 adjacency matrix without explicit zeros.

    Args:
        rows: [E] row index of each edge.
        columns: [E] column index of each edge.
        weights: [E] weights, summed over duplicate edges. If None, each distinct edge has weight 1.
        shape: The shape of the result.

    >>> build_adjacency(np.array([0, 0]), np.array([1, 1]), None, (1, 2)).toarray()
    array([[0., 1.]], dtype=float32)
    """
    values = np.ones(len(rows), np.float32) if weights is None else np.minimum(weights, MAX_MAGNITUDE)
    matrix = sparse.csr_array((values.astype(np.float32), (rows, columns)), shape)
    if weights is None:
        matrix.data[:] = 1
    matrix.eliminate_zeros()
    return matrix


@dataclass(frozen=True, eq=False)
class Edges:
    """The E edges, in either direction, between N nodes and the K known nodes, in CSR layout.

    Attributes:
        offsets: [N + 1] start of each node's edges.
        senders: [E] index of the neighbor among the known nodes.
        in_weights: [E] weight of the edge from the neighbor, or 0.
        out_weights: [E] weight of the edge to the neighbor, or 0. None in an undirected graph.
        known_strength: [K] weighted degree of each known node.
    """

    offsets: Array
    senders: Array
    in_weights: Array
    out_weights: Array | None
    known_strength: Array
    _normalized: dict[str, sparse.csr_array] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_matrices(
        cls,
        incoming: sparse.csr_array,
        outgoing: sparse.csr_array | None,
        known_strength: Array | None = None,
    ) -> Edges:
        """Return the union of the edges of two adjacency matrices.

        Args:
            incoming: [N, K] weights of the edges from the known nodes.
            outgoing: [N, K] weights of the edges to the known nodes. None in an undirected graph.
            known_strength: [K] weighted degrees. None if the N nodes are the known nodes.
        """
        # Adding as complex numbers aligns the two directions on the union of their edges.
        union = incoming if outgoing is None else incoming + outgoing * np.complex64(1j)
        in_weights = union.data.real.astype(np.float32)
        out_weights = None if outgoing is None else union.data.imag.astype(np.float32)
        edges = cls(union.indptr, union.indices, in_weights, out_weights, np.empty(union.shape[1]))
        return replace(edges, known_strength=edges.strength if known_strength is None else known_strength)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def is_directed(self) -> bool:
        """Whether incoming and outgoing edges are distinguished."""
        return self.out_weights is not None

    @property
    def directions(self) -> list[Normalization]:
        """The mean normalization of each edge direction."""
        return ["incoming", "outgoing"] if self.is_directed else ["mean"]

    @property
    def degree(self) -> Array:
        """[N] number of neighbors."""
        return np.diff(self.offsets)

    @property
    def receivers(self) -> Array:
        """[E] index, among the N nodes, of the node that each edge belongs to."""
        return np.repeat(np.arange(len(self)), self.degree)

    @property
    def weights(self) -> Array:
        """[E] undirected weights: the maximum over the two directions."""
        return self.in_weights if self.out_weights is None else np.maximum(self.in_weights, self.out_weights)

    @cached_property
    def strength(self) -> Array:
        """[N] weighted degree."""
        return self.reduce_by_node(self.weights)

    @property
    def self_loop_weights(self) -> Array:
        """[N, 1] weight of each node's self-loop under the symmetric normalization."""
        return (1 / (1 + self.strength[:, None])).astype(np.float32)

    def reduce_by_node(self, values: Array, ufunc: np.ufunc = np.add) -> Array:
        """Return the [N] reduction by `ufunc` of [E] `values` over each node's edges; 0 if it has none."""
        reduced = np.zeros(len(self))
        has_edges = self.degree > 0
        reduced[has_edges] = ufunc.reduceat(values, self.offsets[:-1][has_edges], dtype=np.float64)
        return reduced

    def build_matrix(self, values: Array) -> sparse.csr_array:
        """Return the [N, K] float32 matrix whose entries are the [E] `values`."""
        shape = (len(self), len(self.known_strength))
        return sparse.csr_array((values.astype(np.float32, copy=False), self.senders, self.offsets), shape)

    def build_mean_matrix(self, weights: Array) -> sparse.csr_array:
        """Return the [N, K] matrix of the [E] `weights`, with each nonzero row scaled to sum to 1."""
        row_sums = np.maximum(self.reduce_by_node(weights), 1e-30)
        return self.build_matrix(weights / np.repeat(row_sums, self.degree))

    def get_adjacency(self, normalization: Normalization) -> sparse.csr_array:
        """Return the cached [N, K] adjacency under `normalization`, without self-loops."""
        if normalization not in self._normalized:
            self._normalized[normalization] = self._normalize_weights(normalization)
        return self._normalized[normalization]

    def _normalize_weights(self, normalization: Normalization) -> sparse.csr_array:
        weights = self.weights
        if normalization == "symmetric":
            # A new node's edge may exceed its neighbor's whole strength, and must still normalize below 1.
            sender_strength = 1 + np.maximum(self.known_strength[self.senders], weights)
            receiver_strength = np.repeat(1 + self.strength, self.degree)
            return self.build_matrix(weights / np.sqrt(sender_strength * receiver_strength))
        directed_weights = {"incoming": self.in_weights, "outgoing": self.out_weights}.get(normalization)
        return self.build_mean_matrix(weights if directed_weights is None else directed_weights)

    def select_nodes(self, node_indices: Array, keep_edges: Array | bool = True) -> Edges:
        """Return the edges between some of the nodes and all known nodes.

        Args:
            node_indices: [M] indices among the N nodes.
            keep_edges: [M] mask. A node that it marks False gets no edges.
        """
        degree = (self.offsets[node_indices + 1] - self.offsets[node_indices]) * keep_edges
        offsets = np.append(0, np.cumsum(degree))
        selected = concatenate_ranges(self.offsets[node_indices], degree)
        out_weights = None if self.out_weights is None else self.out_weights[selected]
        return Edges(
            offsets, self.senders[selected], self.in_weights[selected], out_weights, self.known_strength
        )

    def extract_subgraph(self, node_indices: Array) -> Edges:
        """Return the subgraph induced by `node_indices`, which become its known nodes."""
        incoming = self.build_matrix(self.in_weights)[node_indices][:, node_indices]
        return Edges.from_matrices(incoming, incoming.T.tocsr() if self.is_directed else None)

    def build_feed(self) -> Rows:
        """Return the edges as inputs of the ONNX graph, with [E, 1] weights for each normalization."""
        normalizations: list[Normalization] = ["symmetric", "mean", *self.directions]
        return {
            OFFSETS: self.offsets.astype(np.int64),
            SENDERS: self.senders.astype(np.int64),
            RECEIVERS: self.receivers,
            SELF_LOOP_WEIGHTS: self.self_loop_weights,
            **{
                get_weights_input_name(name): self.get_adjacency(name).data[:, None]
                for name in normalizations
            },
        }
