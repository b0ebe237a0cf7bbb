"""Item-to-item similarity from co-clicks.

A row's own click is often in the history table, and a similarity learnt from it would leak the target.
So there are several snapshots, and a row reads one that excludes its click: one built from earlier events
if times are comparable between users, and otherwise from other users' events.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from scipy import sparse

from podium.arrays import Array, find_sorted
from podium.effort import Effort
from podium.state import stored_as
from podium_table.history.storage import key_hashing

SNAPSHOT_COUNT = 5
MAX_ITEMS = 60_000
MAX_CLICKS = 1_500_000
WINDOW = 10
DECAY = 0.8
"""Clicks up to `WINDOW` apart in a user's history are linked, with weight `DECAY` ** (gap - 1)."""
SIZES = (32, 128)
"""The embedding dimensions of the coarse similarity and of the fine one."""
POWER_ITERATIONS = 8
MEASURES = ("co-click", "broad likeness", "close likeness")


@dataclass(frozen=True)
class ItemSimilarity:
    """S snapshots of the co-click graph of I items. Index -1 is an empty entry for an unknown one.

    Attributes:
        items: Sorted item hashes [I].
        snapshot_times: The time [S] from which each snapshot may be read. Empty if snapshots are by user.
        counts: Click counts [S + 1, I + 1].
        vectors: Unit-length embeddings [S, I + 1, D].
        pairs: Sorted keys, each of which encodes a snapshot and two items.
        weights: The co-click weight of each of `pairs`.
    """

    items: Annotated[Array, stored_as("items")]
    snapshot_times: Annotated[Array, stored_as("starts")]
    counts: Annotated[Array, stored_as("counts")]
    vectors: Annotated[Array, stored_as("vectors")]
    pairs: Annotated[Array, stored_as("pairs")]
    weights: Annotated[Array, stored_as("weights")]

    @classmethod
    def fit(
        cls, items: Array, users: Array, owners: Array, times: Array, snapshot_times: Array, effort: Effort
    ) -> ItemSimilarity:
        """Fit the snapshots on C clicks that are sorted by user and time.

        Args:
            items: Item hashes [C].
            users: User indices [C].
            owners: Hashes [C] of the key within which times are comparable.
            times: Click times [C].
            snapshot_times: Each snapshot holds the clicks before its time. If empty, each omits some owners.
            effort: The deadline and seed.
        """
        codes, item_hashes = key_hashing.encode_keys(items)
        item_hashes = np.sort(
            item_hashes[np.argsort(-np.bincount(codes[codes >= 0]), kind="stable")[:MAX_ITEMS]]
        )
        codes = find_sorted(item_hashes, items)
        item_count = len(item_hashes) + 1
        visibility_masks = [times < start for start in snapshot_times] or [
            owners % SNAPSHOT_COUNT != index for index in range(SNAPSHOT_COUNT)
        ]
        counts = np.zeros((len(visibility_masks) + 1, item_count), np.float32)
        vectors = np.zeros(
            (len(visibility_masks), item_count, min(SIZES[-1], item_count // 4 + 1)), np.float32
        )
        pairs = []
        weights = []
        for index, is_visible in enumerate(visibility_masks):
            selected = _select_latest(np.flatnonzero(is_visible & (codes >= 0)), times)
            graph = _build_co_click_graph(codes[selected], users[selected], item_count)
            counts[index] = np.bincount(codes[selected], minlength=item_count)
            vectors[index] = _embed_graph(graph, vectors.shape[2], effort)
            upper = sparse.triu(graph, format="csr").sorted_indices().tocoo()
            pairs.append((index * item_count + upper.row.astype(np.int64)) * item_count + upper.col)
            weights.append(upper.data)
        sentinel = np.iinfo(np.int64).max
        return cls(
            item_hashes,
            snapshot_times,
            counts,
            vectors,
            np.concatenate([*pairs, [sentinel]]),
            np.concatenate([*weights, [0]], dtype=np.float32),
        )

    def select_snapshots(self, owners: Array, times: Array) -> Array:
        """Return the snapshot index [N] that rows with these `owners` and `times` may read, or -1."""
        if len(self.snapshot_times):
            return np.where(
                np.isnan(times), -1, np.searchsorted(self.snapshot_times, times, side="right") - 1
            )
        return (owners % SNAPSHOT_COUNT).astype(np.int64)

    def compute_similarities(self, snapshots: Array, first: Array, second: Array) -> Array:
        """Return the `MEASURES` [N, 3] of pairs of items, with zeros for an unknown item or snapshot.

        Args:
            snapshots: Snapshot indices [N].
            first: Indices [N] into `items`.
            second: Indices [N] into `items`.
        """
        item_count = len(self.items) + 1
        is_known = (snapshots >= 0) & (first >= 0) & (second >= 0)
        pairs = (snapshots * item_count + np.minimum(first, second)) * item_count + np.maximum(first, second)
        indices = np.searchsorted(self.pairs, pairs)
        co_click = np.sqrt(self.weights[indices]) * (self.pairs[indices] == pairs)
        a = self.vectors[snapshots, first]
        b = self.vectors[snapshots, second]
        head_a, head_b = (v[:, : v.shape[1] * SIZES[0] // SIZES[1] + 1] for v in (a, b))
        coarse = _dot_rows(head_a, head_b) / (
            np.sqrt(_dot_rows(head_a, head_a) * _dot_rows(head_b, head_b)) + 1e-12
        )
        return np.column_stack([co_click, coarse, _dot_rows(a, b)]) * is_known[:, None]


def _dot_rows(first: Array, second: Array) -> Array:
    return np.einsum("nd,nd->n", first, second)


def _select_latest(selected: Array, times: Array) -> Array:
    return (
        np.sort(selected[np.argsort(times[selected])[-MAX_CLICKS:]])
        if len(selected) > MAX_CLICKS
        else selected
    )


def _build_co_click_graph(items: Array, users: Array, item_count: int) -> sparse.csr_array:
    """Return the symmetric co-click matrix, normalised for user activity and item popularity."""
    graph = sparse.csr_array((item_count, item_count), dtype=np.float32)
    discount = np.log1p(np.bincount(users))
    for gap in range(1, WINDOW + 1):
        index = np.flatnonzero((users[gap:] == users[:-gap]) & (items[gap:] != items[:-gap]))
        weights = (DECAY ** (gap - 1) / discount[users[index]]).astype(np.float32)
        graph += sparse.csr_array((weights, (items[index], items[index + gap])), graph.shape)
    graph += graph.T
    scale = sparse.diags_array((graph.sum(axis=1) + 1) ** -0.5)
    return sparse.csr_array(scale @ graph @ scale)


def _embed_graph(graph: sparse.csr_array, size: int, effort: Effort) -> Array:
    """Approximate the leading eigenvectors by subspace iteration, several times faster than Lanczos."""
    basis = np.random.default_rng(effort.seed).standard_normal((graph.shape[0], size), np.float32)
    for _ in range(POWER_ITERATIONS // 2):
        for _ in range(2):
            basis = graph @ basis + 0.3 * basis  # The shift keeps negative eigenvalues from leading.
        eigenvalues, eigenvectors = np.linalg.eigh((basis.T @ basis).astype(np.float64))
        basis = basis @ (eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-6 * eigenvalues.max()))).astype(
            np.float32
        )
        if effort.should_stop("item_embedding"):
            break
    values, eigenvectors = np.linalg.eigh(basis.T @ (graph @ basis))
    vectors = (basis @ (eigenvectors * np.maximum(values, 0) ** 2))[:, ::-1] * (graph.sum(axis=1) > 0)[
        :, None
    ]
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)
