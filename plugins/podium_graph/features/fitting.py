"""Fits the statistics of a graph. No label is read, so all folds share them."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import ArpackNoConvergence, eigsh

from podium.arrays import Array
from podium_graph.data.adjacency import Edges
from podium_graph.data.node_features import MAX_SAMPLE_ROWS, FeatureScaler, Matrix, NodeSchema
from podium_graph.features.graph_statistics import (
    GraphStatistics,
    compute_node_features,
    diffuse_features,
    project_features,
    stack_columns,
)

MAX_PASSTHROUGH_COLUMNS = 128
"""Tabular models read a wider node table as its principal components and most frequent sparse columns."""
FREQUENT_COLUMNS = 40
COMPONENT_RANGE = (16, 384)
DIFFUSION_STEP_RANGE = (3, 10)
MAX_DIFFUSION_MULTIPLICATIONS = 4e8
"""Sets the numbers of components and diffusion steps within their ranges."""
MAX_EIGENVECTORS = 32
MIN_SPECTRAL_DEGREE = 10
"""In a sparser graph the leading eigenvectors only identify small fragments."""
MAX_SPECTRAL_EDGES = 4_000_000


def fit_graph_statistics(
    edges: Edges, schema: NodeSchema, features: Array, mean_weight: float | None
) -> GraphStatistics:
    """Return the statistics of the K known nodes.

    Args:
        edges: The whole graph.
        schema: The columns of the node table.
        features: [K, F] unscaled features, with NaN for missing.
        mean_weight: The mean edge weight in the file. None if the graph is unweighted.
    """
    scaler = FeatureScaler.fit(features)
    scaled = scaler.transform(features)
    max_products = MAX_DIFFUSION_MULTIPLICATIONS / (len(edges.senders) + 10 * len(edges))
    axes = _fit_principal_axes(scaled, int(np.clip(max_products / DIFFUSION_STEP_RANGE[1], *COMPONENT_RANGE)))
    components = diffused = project_features(scaled, axes)
    for _ in range(int(np.clip(max_products / max(axes.shape[1], 1), *DIFFUSION_STEP_RANGE))):
        diffused = diffuse_features(edges, diffused, components)
    columns = compute_node_features(schema, edges, scaled, components, mean_weight is not None)
    node_features = stack_columns(columns, len(edges))
    eigenvalues, eigenvectors = _compute_eigenpairs(edges)
    return GraphStatistics(
        schema=schema,
        scaler=scaler,
        is_directed=edges.is_directed,
        mean_weight=mean_weight,
        passthrough_columns=_select_passthrough_columns(scaled),
        principal_axes=axes,
        strength=edges.strength,
        node_features=node_features,
        neighbor_means=edges.get_adjacency("mean") @ node_features,
        diffused_components=diffused,
        eigenvalues=eigenvalues,
        eigenvectors=eigenvectors,
    )


def _fit_principal_axes(scaled: Matrix, max_components: int) -> Array:
    # `sample_by_stride` needs `len`, which a sparse array does not support.
    sample = scaled[:: scaled.shape[0] // MAX_SAMPLE_ROWS + 1]
    if not (component_count := min(max_components, *sample.shape)):
        return np.zeros((0, 0), np.float32)
    from sklearn.utils.extmath import randomized_svd  # The import takes over 1 s, and workers do not need it.

    _, _, axes = randomized_svd(sample, component_count, n_iter=2, random_state=0)
    return np.ascontiguousarray(axes.T, np.float32)


def _select_passthrough_columns(scaled: Matrix) -> Array:
    if scaled.shape[1] <= MAX_PASSTHROUGH_COLUMNS:
        return np.arange(scaled.shape[1])
    if not sparse.issparse(scaled):
        return np.arange(0)
    return np.sort(np.argsort(-(scaled != 0).sum(axis=0), kind="stable")[:FREQUENT_COLUMNS])


def _compute_eigenpairs(edges: Edges) -> tuple[Array, Array]:
    """Return the leading eigenpairs of the normalized adjacency; none if it is too sparse or too large."""
    if not MIN_SPECTRAL_DEGREE * len(edges) <= len(edges.senders) <= MAX_SPECTRAL_EDGES:
        return np.zeros(0), np.zeros((len(edges), 0), np.float32)
    count = min(MAX_EIGENVECTORS, len(edges) // 4)
    initial_vector = np.random.default_rng(0).random(len(edges))
    try:
        values, vectors = eigsh(
            edges.get_adjacency("symmetric"), count, v0=initial_vector, maxiter=12, tol=0.01
        )
    except ArpackNoConvergence as partial:
        values = partial.eigenvalues
        vectors = partial.eigenvectors
    return values[::-1].copy(), np.ascontiguousarray(vectors[:, ::-1], np.float32)
