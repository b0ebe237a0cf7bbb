"""The examples of a graph task, which carry the whole graph."""

from dataclasses import dataclass
from typing import override

import numpy as np

from podium.arrays import Array, Rows
from podium.examples import Examples
from podium_graph.data.nodes import NODE_INDEX, Nodes

PARITY_NEW_NODE_COUNT = 16
"""Rows fed as new nodes, so that each export parity check covers both the stored and the computed path."""
MIN_HOMOPHILY = 0.25


@dataclass(kw_only=True, eq=False)
class NodeExamples(Examples):
    """One example for each labeled node.

    Attributes:
        nodes: All known nodes, labeled or not.
        column_names: The feature names of each block in `nodes.columns`.
    """

    nodes: Nodes
    column_names: dict[str, list[str]]

    @property
    def node_indices(self) -> Array:
        """[examples] index of each example in `nodes`."""
        return self.columns[NODE_INDEX]

    @override
    def feed(self, rows: Array) -> Rows:
        return super().feed(rows) | self.nodes.build_known_feed(
            self.node_indices[rows], PARITY_NEW_NODE_COUNT
        )

    def compute_homophily(self, rows: Array) -> float:
        """Return the adjusted edge homophily among the examples `rows`: 0 at chance level, 1 at most."""
        node_labels = np.full(len(self.nodes), -1)
        node_labels[self.node_indices[rows]] = self.target[rows]
        edges = self.nodes.edges.select_nodes(self.node_indices[rows])
        is_labeled = node_labels[edges.senders] >= 0
        sender_labels = node_labels[edges.senders[is_labeled]]
        receiver_labels = self.target[rows][edges.receivers[is_labeled]]
        expected = ((np.bincount(sender_labels) / max(len(sender_labels), 1)) ** 2).sum()
        if not 0 < expected < 1:
            return 0.0
        return float(((receiver_labels == sender_labels).mean() - expected) / (1 - expected))

    def is_homophilous(self, rows: Array) -> bool:
        """Return whether neighbors among the examples `rows` tend to have the same class."""
        return self.compute_homophily(rows) > MIN_HOMOPHILY


def require_node_examples(examples: Examples) -> NodeExamples:
    """Return `examples` narrowed to `NodeExamples`, or raise `TypeError`."""
    if not isinstance(examples, NodeExamples):
        raise TypeError(f"examples must be NodeExamples, got {type(examples).__name__}")
    return examples
