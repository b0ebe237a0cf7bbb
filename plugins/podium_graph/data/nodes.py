"""A set of nodes with their edges and label-free columns, and its encoding as ONNX inputs."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from podium.arrays import Array, Rows, take_rows
from podium_graph.data.adjacency import Edges

ATTRIBUTES = "node.attributes"
DENSE = "node.dense"
STRUCTURE = "node.structure"
DIFFUSED = "node.diffused"
NODE_INDEX = "node.position"
"""The column that holds each example's index among the known nodes."""
KNOWN_INDEX = "node.known"
"""The ONNX input that holds a known node's index, or -1 for a new node. Message passing results are stored
for known nodes, because ONNX takes about 100 times as long per edge as the training kernels."""
SPARSE_OFFSETS = "words.offsets"
SPARSE_COLUMNS = "words.columns"
SPARSE_VALUES = "words.values"


@dataclass(frozen=True, eq=False)
class Nodes:
    """N nodes with their edges and label-free columns.

    Attributes:
        edges: The edges between these nodes and the known nodes.
        columns: [N, width] arrays by block name, such as `STRUCTURE`.
        sparse_features: [N, F] scaled features. None if they are dense, and so in `columns[DENSE]`.
    """

    edges: Edges
    columns: Rows
    sparse_features: sparse.csr_array | None

    def __len__(self) -> int:
        return len(self.edges)

    def extract_subgraph(self, node_indices: Array) -> Nodes:
        """Return the subgraph induced by `node_indices`, with its columns unchanged."""
        features = None if self.sparse_features is None else self.sparse_features[node_indices]
        return Nodes(
            self.edges.extract_subgraph(node_indices), take_rows(self.columns, node_indices), features
        )

    def build_feed(self) -> Rows:
        """Return the ONNX inputs that score all of these nodes as new nodes."""
        feed = self.columns | self.edges.build_feed()
        if self.sparse_features is not None:
            feed[SPARSE_OFFSETS] = self.sparse_features.indptr.astype(np.int64)
            feed[SPARSE_COLUMNS] = self.sparse_features.indices.astype(np.int64)
            feed[SPARSE_VALUES] = self.sparse_features.data[:, None]
        return feed | {KNOWN_INDEX: np.full(len(self), -1)}

    def build_known_feed(self, node_indices: Array, new_node_count: int = 0) -> Rows:
        """Return the ONNX inputs that score some of the known nodes.

        Args:
            node_indices: [M] indices among the known nodes.
            new_node_count: How many of the first nodes to score from their edges, as if they were new.
        """
        is_new = np.arange(len(node_indices)) < new_node_count
        features = None
        if self.sparse_features is not None:
            features = self.sparse_features[node_indices[:new_node_count]]
            features.resize(len(node_indices), features.shape[1])
        nodes = Nodes(
            self.edges.select_nodes(node_indices, is_new), take_rows(self.columns, node_indices), features
        )
        return nodes.build_feed() | {KNOWN_INDEX: np.where(is_new, -1, node_indices)}
