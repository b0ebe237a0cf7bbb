"""Item-to-item samples: the links from a query's latest items (its sources) to each of its candidates."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from podium.arrays import Array, Rows
from podium.state import stored_as
from podium_ctr.behaviour import columns
from podium_recommend.retrieval.index import WALK_WIDTH, GraphWalker
from podium_recommend.retrieval.rank_fusion import Candidates
from podium_recommend.sparse.csr import CsrMatrix, multiply_at_candidates, multiply_top_k

SOURCE_COUNT = 15
DEFAULT_LINK_COUNT = 4
TOKEN_BUCKET_COUNT = 4096
"""The hash buckets of each item attribute. A vocabulary by click count would reveal held-out clicks."""


@dataclass(frozen=True)
class LinkLayout:
    """The shape of the item-to-item samples. The defaults are those of bundles that store no layout.

    Attributes:
        source_count: The number of history items that may link to a candidate.
        link_count: The maximum number of links per candidate. The strongest are kept.
        has_statistics: Whether links have aggregate features, of which the last says whether it exists.
    """

    source_count: Annotated[int, stored_as("source_count")] = 6
    link_count: Annotated[int, stored_as("link_count")] = 2
    has_statistics: Annotated[bool, stored_as("has_statistics")] = False


class ItemLinks:
    """The relations between S source items and C candidates, for each of Q queries.

    Args:
        walker: The graphs and the queries.
        candidates: The queries' N candidates in total.
        layout: Gives S.
    """

    def __init__(self, walker: GraphWalker, candidates: Candidates, layout: LinkLayout) -> None:
        self._index = walker.index
        self._layout = layout
        self._items = candidates.items
        self._queries, self._slots = np.nonzero(candidates.items >= 0)
        self._sources, self._weights, self._ages = _select_sources(walker, layout.source_count)
        self._relations = _compute_link_strengths(walker, self._sources, candidates.items)

    def compute_features(self) -> Array:
        """Return the [N, link_count, F] features of each candidate's links, strongest first."""
        sources = self._sources
        source_count = sources.shape[1]
        pair_features = list(self._relations)
        total: Array = np.sum(pair_features, axis=0)
        source_features = [
            np.broadcast_to(np.arange(source_count), sources.shape),
            self._weights,
            self._ages,
            np.where(sources >= 0, self._index.clicks.item_counts[sources], 0),
        ]
        strength = (total + np.float32(1e-9)) * self._weights[:, :, None]
        statistics = _aggregate_links(total, strength) if self._layout.has_statistics else []
        queries, slots = self._queries, self._slots
        width = len(pair_features) + len(source_features) + len(statistics)
        links = np.empty((len(queries), self._layout.link_count, width), np.float32)
        strength = strength[queries, :, slots]
        for link_index in range(self._layout.link_count):
            source_ranks = strength.argmax(axis=1)
            strength[np.arange(len(source_ranks)), source_ranks] = -self._layout.has_statistics
            source = queries * source_count + source_ranks
            pair = source * self._items.shape[1] + slots
            parts = [
                *(values.take(pair) for values in pair_features),
                *(values.take(source) for values in source_features),
                *(values.take(pair) for values in statistics),
            ]
            links[:, link_index] = np.column_stack(parts)
        if statistics:
            links[:, 0, -1] = 1  # A candidate without links, such as a popular item, still needs a sample.
        return links

    def build_sequences(self) -> Rows:
        """Return the history, candidate and relation columns of `podium_ctr.behaviour.columns`."""
        queries, slots = self._queries, self._slots
        sources = self._sources[queries]
        items = self._items[queries, slots]
        recency = np.log1p(np.arange(sources.shape[1]))
        # Edge weights span several orders of magnitude, and the attention unit expects values near 1.
        relations = [np.log1p(1e3 * values[queries, :, slots]) / 4 for values in self._relations]
        relations += [
            sources == items[:, None],
            self._weights[queries],
            np.broadcast_to(recency, sources.shape),
        ]
        return {
            columns.HISTORY: self._list_tokens(self._sources)[queries],
            columns.CANDIDATE: self._list_tokens(items),
            columns.RELATIONS: np.stack(relations, axis=-1, dtype=np.float32),
        }

    def _list_tokens(self, items: Array) -> Array:
        """Return the [..., T] tokens of the id and the groups of `items`. The item -1 has only padding."""
        codes = np.stack([items, *(codes[items] for codes in self._index.groups.values())], axis=-1)
        tokens = 1 + codes % TOKEN_BUCKET_COUNT + TOKEN_BUCKET_COUNT * np.arange(codes.shape[-1])
        return np.where((codes >= 0) & (items[..., None] >= 0), tokens, 0).astype(np.int32)


def _select_sources(walker: GraphWalker, count: int) -> tuple[Array, Array, Array]:
    """Return the source items (padded with -1), their weights and their ages, each [Q, count]."""
    history = walker.history
    if walker.index.window:
        # The latest items would be an arbitrary part of one basket, so take the highest decayed counts.
        top_items = multiply_top_k(
            walker.walk_path("decayed"), walker.index.identity, walker.item_count, count
        )
        items, weights = top_items.to_padded(count)
        return items, weights, np.zeros(items.shape)
    return (
        history.take_latest(history.items, count, -1),
        history.take_latest(history.compute_weights("mixed"), count, 0).astype(np.float32),
        history.take_latest(history.ages, count, np.nan),
    )


def _aggregate_links(total: Array, strength: Array) -> list[Array]:
    """Return frequency and share encodings by each entity: the candidate, and the source item.

    Args:
        total: [Q, S, C] the sum of each link's relations.
        strength: [Q, S, C] the same, weighted by the source's recency.

    Returns:
        Features of shape [Q, S, C]. The last is 1 where the link exists.
    """
    exists = (total > 0).astype(np.float32)
    statistics: list[Array] = []
    for axis in (1, 2):
        statistics += [
            np.repeat(exists.sum(axis, keepdims=True), total.shape[axis], axis),
            strength / (strength.sum(axis, keepdims=True) + np.float32(1e-9)),
        ]
    return [*statistics, exists]


def _compute_link_strengths(walker: GraphWalker, sources: Array, items: Array) -> list[Array]:
    """Return [Q, sources, candidates] edge weights for each relation between two items."""
    graphs = walker.index.graphs
    item_count = walker.item_count
    rows = CsrMatrix.from_padded(sources.reshape(-1, 1), sources.reshape(-1, 1) + 1 > 0)
    items = np.repeat(items, sources.shape[1], axis=0)
    strengths = [
        multiply_at_candidates(rows, graphs[name], item_count, items)
        for name in ("click", "next", "content", "item_cf", "same_basket")
        if name in graphs
    ]
    if "click" in graphs:
        first_hop = multiply_top_k(
            rows, graphs["click"], item_count, WALK_WIDTH // 5, max_edges=WALK_WIDTH // 5
        )
        strengths.append(multiply_at_candidates(first_hop, graphs["click"], item_count, items))
    return [values.reshape(*sources.shape, -1) for values in strengths or [np.zeros(items.shape, np.float32)]]
