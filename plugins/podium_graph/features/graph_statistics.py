"""Stored statistics of the known nodes, and the label-free columns that any node gets from them."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from scipy import sparse

from podium.arrays import Array, Rows
from podium.state import stored_as
from podium_graph.data.adjacency import Edges
from podium_graph.data.node_features import FeatureScaler, Matrix, NodeSchema
from podium_graph.data.nodes import ATTRIBUTES, DENSE, DIFFUSED, STRUCTURE, Nodes

RESTART_PROBABILITY = 0.13
"""Of personalized PageRank: the weight of a node's own features in each diffusion step."""
ATTRIBUTE_COMPONENTS = 24
MAX_NODE_FEATURES = 16
MAX_NODES_FOR_ALL_FEATURES = 200_000
AGGREGATED_COMPONENTS = 6
"""Principal components that are aggregated in place of the features, beyond either limit above."""


@dataclass(frozen=True, eq=False)
class GraphStatistics:
    """All that a bundle stores about the K known nodes and their F features.

    Attributes:
        schema: The columns of the node table.
        scaler: The fitted feature scaling.
        is_directed: Whether edge directions are distinguished.
        mean_weight: The mean edge weight in the file, which is scaled to 1. None if the graph is unweighted.
        passthrough_columns: Indices of the features that tabular models read unscaled.
        principal_axes: [F, components] projection of the scaled features.
        strength: [K] weighted degrees.
        node_features: [K, A] values that neighbors aggregate, from `compute_node_features`.
        neighbor_means: [K, A] mean of `node_features` over each node's neighbors.
        diffused_components: [K, components] principal components after personalized PageRank.
        eigenvalues: [V] leading eigenvalues of the normalized adjacency. V may be 0.
        eigenvectors: [K, V] their eigenvectors.
    """

    schema: NodeSchema
    scaler: FeatureScaler
    is_directed: bool
    mean_weight: float | None
    passthrough_columns: Annotated[Array, stored_as("shown")]
    principal_axes: Annotated[Array, stored_as("axes")]
    strength: Annotated[Array, stored_as("strength")]
    node_features: Annotated[Array, stored_as("traits")]
    neighbor_means: Annotated[Array, stored_as("nearby_traits")]
    diffused_components: Annotated[Array, stored_as("diffusion")]
    eigenvalues: Annotated[Array, stored_as("spectrum")]
    eigenvectors: Annotated[Array, stored_as("eigenvectors")]

    def transform(self, edges: Edges, features: Array) -> tuple[Nodes, dict[str, list[str]]]:
        """Compute the label-free columns of N known or new nodes.

        Args:
            edges: The edges between the N nodes and the known nodes.
            features: [N, F] unscaled features.

        Returns:
            The nodes with their column blocks, and the feature names of each block.
        """
        scaled = self.scaler.transform(features)
        components = project_features(scaled, self.principal_axes)
        node_features = compute_node_features(
            self.schema, edges, scaled, components, self.mean_weight is not None
        )
        diffused = _normalize_rows(diffuse_features(edges, self.diffused_components, components))
        blocks = {
            ATTRIBUTES: self._select_attributes(features, components),
            STRUCTURE: node_features
            | self._aggregate_neighbors(edges, node_features)
            | self._compute_spectral_embedding(edges),
            DIFFUSED: _name_columns("diffused", diffused),
        }
        columns = {name: stack_columns(block, len(edges)) for name, block in blocks.items()}
        columns[DENSE] = np.zeros((len(edges), 0), np.float32) if self.scaler.is_sparse else scaled
        nodes = Nodes(edges, columns, scaled if self.scaler.is_sparse else None)
        return nodes, {name: list(block) for name, block in blocks.items()}

    def _select_attributes(self, features: Array, components: Array) -> Rows:
        names = self.schema.feature_names
        columns = {names[index]: features[:, index] for index in self.passthrough_columns}
        if len(columns) == len(names):
            return columns
        return columns | _name_columns("component", components[:, :ATTRIBUTE_COMPONENTS])

    def _aggregate_neighbors(self, edges: Edges, own_features: Rows) -> Rows:
        mean_matrix = edges.get_adjacency("mean")
        # A hub carries little information about any one of its neighbors.
        hub_discounted = edges.build_mean_matrix(edges.weights / (1 + self.strength[edges.senders]))
        means = mean_matrix @ self.node_features
        aggregates = {
            "mean": means,
            "above_mean": stack_columns(own_features, len(edges)) - means,
            "variance": mean_matrix @ self.node_features**2 - means**2,
            "close_mean": hub_discounted @ self.node_features,
            "two_hop_mean": mean_matrix @ self.neighbor_means,
            "scaled_sum": edges.get_adjacency("symmetric") @ self.node_features,
        }
        if self.is_directed:
            for direction in edges.directions:
                aggregates[f"{direction}_mean"] = edges.get_adjacency(direction) @ self.node_features
        columns: Rows = {}
        for index, feature in enumerate(own_features):
            columns |= {
                f"neighbours.{name}({feature})": values[:, index] for name, values in aggregates.items()
            }
            sender_values = np.ascontiguousarray(self.node_features[:, index])[edges.senders]
            columns[f"neighbours.max({feature})"] = edges.reduce_by_node(sender_values, np.maximum)
            columns[f"neighbours.min({feature})"] = edges.reduce_by_node(sender_values, np.minimum)
        return columns

    def _compute_spectral_embedding(self, edges: Edges) -> Rows:
        """Return the Nyström extension of the eigenvectors, and an estimate of closed 3-walks from it."""
        if not len(self.eigenvalues):
            return {}
        embedding = (edges.get_adjacency("symmetric") @ self.eigenvectors).astype(np.float64)
        closed_walks = np.log(np.abs(embedding**2 @ self.eigenvalues) + 1e-9)
        return {"closed_walks": closed_walks} | _name_columns("position", _normalize_rows(embedding))


def compute_node_features(
    schema: NodeSchema, edges: Edges, scaled: Matrix, components: Array, is_weighted: bool
) -> Rows:
    """Return the [N] columns that neighbors aggregate: log degrees, and a few features or components.

    Args:
        schema: The columns of the node table.
        edges: The edges of the N nodes.
        scaled: [N, F] scaled features.
        components: [N, components] principal components of `scaled`.
        is_weighted: Whether to include the weighted degree.
    """
    counts = {"degree": edges.degree}
    if is_weighted:
        counts["strength"] = edges.strength
    if edges.out_weights is not None:
        counts["in_degree"] = edges.reduce_by_node(edges.in_weights > 0)
        counts["out_degree"] = edges.reduce_by_node(edges.out_weights > 0)
    features: Rows = {}
    if sparse.issparse(scaled):
        counts["features"] = (scaled != 0).sum(axis=1)
    elif scaled.shape[1] <= MAX_NODE_FEATURES and len(edges.known_strength) < MAX_NODES_FOR_ALL_FEATURES:
        features = {f"scaled({name})": scaled[:, index] for index, name in enumerate(schema.feature_names)}
    else:
        features = _name_columns("leading_component", components[:, :AGGREGATED_COMPONENTS])
    return {f"log({name})": np.log1p(count) for name, count in counts.items()} | features


def project_features(scaled: Matrix, axes: Array) -> Array:
    """Return the float32 product of [N, F] `scaled` features and [F, components] `axes`."""
    # Dense products accumulate in float64, so that a row's rounding does not depend on its batch.
    return (scaled @ (axes if sparse.issparse(scaled) else axes.astype(np.float64))).astype(np.float32)


def diffuse_features(edges: Edges, known_states: Array, initial_states: Array) -> Array:
    """Return [N, D] states after one Jacobi step of personalized PageRank, solving for each self-loop.

    Args:
        edges: The edges between N nodes and the K known nodes.
        known_states: [K, D] states of the known nodes after the previous step.
        initial_states: [N, D] states that the random walk restarts from.
    """
    damping = 1 - RESTART_PROBABILITY
    states = (
        damping * (edges.get_adjacency("symmetric") @ known_states) + RESTART_PROBABILITY * initial_states
    )
    return states / (1 - damping * edges.self_loop_weights)


def stack_columns(columns: Rows, row_count: int) -> Array:
    """Return `columns`, of which there may be none, as a C-ordered float32 matrix of `row_count` rows."""
    matrix = np.empty((len(columns), row_count), np.float32)
    for index, values in enumerate(columns.values()):
        matrix[index] = values
    return np.ascontiguousarray(matrix.T)


def _normalize_rows(matrix: Array) -> Array:
    return matrix / (np.linalg.norm(matrix.astype(np.float64), axis=1, keepdims=True) + 1e-9)


def _name_columns(prefix: str, matrix: Array) -> Rows:
    return {f"{prefix}[{index}]": values for index, values in enumerate(matrix.T)}
