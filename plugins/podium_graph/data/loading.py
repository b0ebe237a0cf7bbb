"""Reads and validates the edge table and the node ids."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.errors import InputError
from podium.parsing import to_text
from podium.schema import find_column, read_numbers, require_columns
from podium_graph.data.adjacency import MAX_MAGNITUDE, Edges, build_adjacency

EDGE_COLUMNS = (("source", "target", "weight"), ("src_idx", "dst_idx", "edge_weight"))
"""The column names of an edge table: Podium's, then AutoGraph's."""


@dataclass(frozen=True)
class EdgeList:
    """An edge table of E rows, with factorized endpoints.

    Attributes:
        ids: The distinct source ids, followed by the distinct target ids.
        sources: [E] indices into `ids`.
        targets: [E] indices into `ids`.
        weights: [E] weights divided by `mean_weight`. None if all weights are equal.
        mean_weight: The mean weight in the table. None if all weights are equal.
    """

    ids: Array
    sources: Array
    targets: Array
    weights: Array | None = None
    mean_weight: float | None = None

    def build_edges(self, node_ids: pd.Index, is_directed: bool | None) -> Edges:
        """Return the edges without self-loops. Duplicates sum their weights, or count once if unweighted.

        Args:
            node_ids: The ids of all known nodes, in index order.
            is_directed: If None, the graph is directed unless its adjacency is symmetric.
        """
        node_indices = node_ids.get_indexer(self.ids).astype(np.int32)
        sources = node_indices[self.sources]
        targets = node_indices[self.targets]
        keep = sources != targets
        weights = None if self.weights is None else self.weights[keep]
        incoming = build_adjacency(targets[keep], sources[keep], weights, (len(node_ids), len(node_ids)))
        outgoing = incoming.T.tocsr()
        if is_directed is None:
            is_directed = bool((incoming != outgoing).nnz)
        if is_directed:
            return Edges.from_matrices(incoming, outgoing)
        return Edges.from_matrices(incoming.maximum(outgoing), None)


def read_edges(frame: pd.DataFrame) -> EdgeList:
    """Return the edges in `frame`, which has one of the `EDGE_COLUMNS` layouts.

    Raises:
        InputError: The table is empty, or has a missing column, an empty id or an invalid weight.
    """
    layouts = (columns for columns in EDGE_COLUMNS if find_column(frame, columns[0]))
    source_column, target_column, weight_column = next(layouts, EDGE_COLUMNS[0])
    frame = require_columns(frame, [source_column, target_column])
    if frame.empty:
        raise InputError(
            f"`edges` ({frame.attrs['source']}) has no edges: expected at least 1 row, got 0. "
            'For data without edges, set kind = "table".'
        )
    sources, source_ids = _factorize_ids(frame, source_column)
    targets, target_ids = _factorize_ids(frame, target_column)
    endpoints = np.append(source_ids, target_ids), sources, targets + len(source_ids)
    if not find_column(frame, weight_column):
        return EdgeList(*endpoints)
    weights = read_numbers(frame, weight_column)
    validate_weights(weights, f"{frame.attrs['source']}, column {weight_column!r}")
    mean_weight = float(weights.mean()) if weights.any() else 1.0
    if (weights == mean_weight).all():
        return EdgeList(*endpoints)
    return EdgeList(*endpoints, weights / mean_weight, mean_weight)


def validate_weights(weights: Array, location: str) -> None:
    """Raise an `InputError` that names `location` unless all `weights` are in [0, `MAX_MAGNITUDE`)."""
    if len(invalid := weights[~((weights >= 0) & (weights < MAX_MAGNITUDE))]):
        raise InputError(
            f"{location} holds {invalid[0]}, but an edge weight must be a number in [0, {MAX_MAGNITUDE:g}). "
            "Correct the weight, or remove the edge."
        )


def validate_node_ids(ids: Array, location: str) -> None:
    """Raise an `InputError` that names `location` if one of `ids` is empty or duplicated."""
    _require_nonempty_ids(ids, location)
    if len(duplicates := ids[pd.Index(ids, object).duplicated()]):
        raise InputError(
            f"{location} has node {duplicates[0]!r} twice, but node ids must be unique. "
            "Keep one row for each node."
        )


def _factorize_ids(frame: pd.DataFrame, column: str) -> tuple[Array, Array]:
    codes, uniques = pd.factorize(frame[column], use_na_sentinel=False)
    ids = to_text(pd.Series(uniques))
    _require_nonempty_ids(ids, f"{frame.attrs['source']}, column {column!r}")
    return codes, ids


def _require_nonempty_ids(ids: Array, location: str) -> None:
    if (ids == "").any():
        raise InputError(
            f"{location} has an empty cell: expected a node id, got ''. Fill in the id, or remove the row."
        )
