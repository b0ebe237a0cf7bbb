"""The graph of training pairs: how often a pair's texts occur, and which neighbors they share."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Annotated

import numpy as np

from podium.arrays import Array, Rows, find_sorted
from podium.inner_folds import InnerFolds
from podium.state import stored_as
from podium_text.features.similarities import compute_min_max
from podium_text.text_columns import TEXT_ID_COLUMNS
from podium_text.tokenization.batch import TextBatch

EMPTY_TEXT_HASH = 0


def hash_pairs(batch: TextBatch) -> Array:
    """Return int64 hashes [N, 2] of the pairs of texts in `batch`, ignoring case and punctuation."""

    def hash_text(text: str) -> int:
        return int.from_bytes(blake2b(text.encode(), digest_size=7).digest()) if text else EMPTY_TEXT_HASH

    return np.fromiter(map(hash_text, batch.normalized), np.int64).reshape(2, -1).T


class _Multigraph:
    """Text hashes as nodes, with one edge for each row."""

    def __init__(self) -> None:
        self._neighbors: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self._occurrences: Counter[int] = Counter()

    def add_edges(self, pairs: list[list[int]], count: int = 1) -> None:
        """Add `count` edges for each of `pairs`. A negative count removes edges."""
        for pair in pairs:
            for text, neighbor in (pair, pair[::-1]):
                self._occurrences[text] += count * (text != EMPTY_TEXT_HASH)
                if EMPTY_TEXT_HASH not in pair:
                    self._neighbors[text][neighbor] += count
                    if not self._neighbors[text][neighbor]:
                        del self._neighbors[text][neighbor]

    def compute_counts(self, pair: list[int]) -> tuple[int, ...]:
        """Return both occurrence counts, both degrees, the shared neighbors and the edge count of `pair`."""
        first, second = (self._neighbors.get(text) or Counter() for text in pair)
        shared_count = len(first.keys() & second.keys())
        occurrences = (self._occurrences[text] for text in pair)
        return *occurrences, len(first), len(second), shared_count, first[pair[1]]


@dataclass(frozen=True)
class PairGraph:
    """The training pairs as a graph.

    Attributes:
        pair_hashes: [training rows, 2] the result of `hash_pairs`.
    """

    pair_hashes: Annotated[Array, stored_as("pairs")]

    @cached_property
    def text_hashes(self) -> Array:
        """The distinct hashes of the non-empty training texts, ascending."""
        return np.setdiff1d(self.pair_hashes, [EMPTY_TEXT_HASH])

    def encode_text_ids(self, pair_hashes: Array) -> Rows:
        """Return the `TEXT_ID_COLUMNS` [N, 2] of `pair_hashes`. An id is 0 for a text unseen in training."""
        ids = find_sorted(self.text_hashes, pair_hashes).astype(np.int32) + 1
        return dict(zip(TEXT_ID_COLUMNS, (ids, (ids > 0).astype(np.float32)), strict=True))

    def compute_features(self, pair_hashes: Array) -> Rows:
        """Return graph features of shape [N] for the new pairs `pair_hashes` [N, 2]."""
        return _convert_counts(np.array([self._graph.compute_counts(pair) for pair in pair_hashes.tolist()]))

    def compute_training_features(self, inner_folds: InnerFolds) -> Rows:
        """Return the same features for each training pair, from its visible `inner_folds`."""
        graph = _Multigraph()
        counts = np.zeros((len(self.pair_hashes), 6), np.int64)
        if not inner_folds.is_time_ordered:
            graph.add_edges(self.pair_hashes.tolist())
        order = np.argsort(inner_folds.fold_ids, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(inner_folds.fold_ids[order])) + 1):
            pairs = self.pair_hashes[rows].tolist()
            if not inner_folds.is_time_ordered:
                graph.add_edges(pairs, -1)
            counts[rows] = [graph.compute_counts(pair) for pair in pairs]
            graph.add_edges(pairs)
        return _convert_counts(counts)

    @cached_property
    def _graph(self) -> _Multigraph:
        graph = _Multigraph()
        graph.add_edges(self.pair_hashes.tolist())
        return graph


def _convert_counts(counts: Array) -> Rows:
    """Return named features from rows of `_Multigraph.compute_counts`."""
    first_occurrences, second_occurrences, first_degree, second_degree, shared, repeats = counts.T
    return {
        **compute_min_max("occurrences", first_occurrences, second_occurrences),
        "shared_neighbours": shared,
        "neighbours_jaccard": shared / np.maximum(first_degree + second_degree - shared, 1),
        "pair_repeats": repeats,
    }
