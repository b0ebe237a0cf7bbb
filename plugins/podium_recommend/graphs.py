"""Item-to-item graphs from clicks: sparse, and pruned to each item's strongest neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from podium.arrays import Array
from podium_recommend.data.click_log import ClickLog
from podium_recommend.sparse import kernels
from podium_recommend.sparse.csr import (
    CsrMatrix,
    allocate_output,
    get_scratch,
    multiply_top_k,
    select_top_k,
    trim_output,
)

NEIGHBOR_COUNT = 150
COSINE_NEIGHBOR_COUNT = 50
COSINE_SHRINKAGE = 5
"""Added to each item's count in a cosine, so that one shared buyer does not make two items similar."""
MAX_SET_SIZE = 100
"""The number of a set's most popular items that receive edges. It keeps the cost linear in the clicks."""
EASE_ITEM_COUNT = 2000
EASE_PENALTY = 200
POPULAR_ITEM_COUNT = 500
RECENCY_DECAY_FRACTION = 0.1
"""A click's weight in recent popularity falls to 1/e after this fraction of all clicks."""


@dataclass(frozen=True)
class CoClicks:
    """Builds a graph that links the items within each user's history.

    A pair of clicks on items i and j adds this to the edge from i to j:

        weight(distance) * (floor + (1 - floor) / (1 + time_gap / half_life)) / ln(1 + user_clicks) ** length

    The sum is divided by (1 + clicks on i) ** source * (1 + clicks on j) ** target.

    Attributes:
        after: The weights of the clicks that follow i, nearest first.
        before: The weights of the clicks that precede i, nearest first.
        paces: The half-life, in median gaps between clicks. 0 ignores time.
        floor: The lower limit of the time decay, in [0, 1].
        length: The exponent of the penalty for long histories.
        source: The exponent of the popularity penalty for i.
        target: The exponent of the popularity penalty for j.
        neighbours: The maximum number of edges per item.
    """

    after: Sequence[float] = ()
    before: Sequence[float] = ()
    paces: float = 0
    floor: float = 0.2
    length: float = 0
    source: float = 0.5
    target: float = 0.2
    neighbours: int = NEIGHBOR_COUNT

    def __call__(self, clicks: ClickLog) -> CsrMatrix | None:
        """Return the [I, I] graph of `clicks`, or None if it needs time gaps that the log lacks."""
        if not self.floor and not clicks.median_gap:
            return None  # With floor=0 the weights depend on time differences, which this log lacks.
        by_distance = np.array([*self.before[::-1], 0, *self.after], np.float32)
        by_user = (np.log1p(np.maximum(clicks.user_counts, 1)) ** -self.length).astype(np.float32)
        rate = 1 / (self.paces * clicks.median_gap) if self.paces and clicks.median_gap else 0.0
        source, target = (
            ((clicks.item_counts + 1.0) ** -exponent).astype(np.float32)
            for exponent in (self.source, self.target)
        )
        out = allocate_output(clicks.item_count, self.neighbours)
        kernels.build_co_click_graph(
            (clicks.user_offsets, clicks.users, clicks.items, clicks.times),
            (clicks.item_offsets, clicks.by_item),
            (by_distance, len(self.before), by_user, rate, float(self.floor)),
            target,
            self.neighbours,
            get_scratch(clicks.item_count),
            out,
        )
        graph = trim_output(out)
        graph.values[:] *= np.repeat(source, graph.sizes)
        return graph


def compute_decay_weights(rate: float, count: int, floor: float = 0) -> list[float]:
    """Return `count` weights that decay geometrically by `rate`, down to `floor`.

    >>> compute_decay_weights(0.5, 4, floor=0.2)
    [1.0, 0.5, 0.25, 0.2]
    """
    return [max(floor, rate**distance) for distance in range(count)]


def build_item_cf_graph(clicks: ClickLog) -> CsrMatrix:
    """Return the [I, I] cosines between the items' sets of users in `clicks`."""
    return _build_cosine_graph(clicks, clicks.users)


def build_same_basket_graph(clicks: ClickLog) -> CsrMatrix:
    """Return the [I, I] cosines between the items' sets of trips in `clicks`."""
    return _build_cosine_graph(clicks, clicks.trips)


def _build_cosine_graph(clicks: ClickLog, sets: Array) -> CsrMatrix:
    """Link the items that share a value of `sets`, [N]. A large set has less weight."""
    item_count = clicks.item_count
    set_ids, items = np.divmod(np.unique(sets.astype(np.int64) * item_count + clicks.items), item_count)
    sizes = np.bincount(set_ids)
    counts = np.bincount(items, minlength=item_count)
    norms = (counts + COSINE_SHRINKAGE) ** -0.5
    by_popularity = items[np.lexsort((-counts[items], set_ids))]
    by_item = np.argsort(items, kind="stable")
    weights = norms[items] / np.log2(1 + sizes[set_ids])
    return multiply_top_k(
        CsrMatrix.from_row_sizes(counts, set_ids[by_item], weights[by_item]),
        CsrMatrix.from_row_sizes(sizes, by_popularity, norms[by_popularity]),
        item_count,
        COSINE_NEIGHBOR_COUNT,
        max_edges=MAX_SET_SIZE,
        excluded=CsrMatrix.identity(item_count),
    )


def build_ease_graph(clicks: ClickLog) -> CsrMatrix:
    """Return the [I, I] positive weights of the EASE autoencoder, among the top items of `clicks`."""
    from scipy.linalg import inv
    from scipy.sparse import coo_array

    top_items = np.argsort(-clicks.item_counts, kind="stable")[:EASE_ITEM_COUNT]
    interactions = coo_array((np.ones(len(clicks), np.float32), (clicks.users, clicks.items)), clicks.shape)
    interactions = interactions.tocsc()[:, top_items].sign()
    gram = (interactions.T @ interactions).toarray() + EASE_PENALTY * np.eye(len(top_items), dtype=np.float32)
    precision = inv(gram, assume_a="pos", overwrite_a=True, check_finite=False)
    weights = precision / -np.diag(precision)
    sources, targets = np.nonzero(weights > 0)
    edges = coo_array(
        (weights[sources, targets], (top_items[sources], top_items[targets])), (clicks.item_count,) * 2
    )
    return select_top_k(CsrMatrix.from_scipy(edges), clicks.item_count, NEIGHBOR_COUNT)


def is_ease_suitable(clicks: ClickLog) -> bool:
    """Return whether the top `EASE_ITEM_COUNT` items have most of the `clicks`."""
    return 2 * np.sort(clicks.item_counts)[-EASE_ITEM_COUNT:].sum() > len(clicks)


def build_popularity_row(clicks: ClickLog) -> CsrMatrix:
    """Return [1, I] click fractions of the top items of `clicks`, weighted by recency if timed."""
    weights = np.ones(len(clicks))
    if clicks.median_gap:
        weights[np.argsort(-clicks.times)] = np.exp(
            -np.arange(len(clicks)) / (RECENCY_DECAY_FRACTION * len(clicks))
        )
    fractions = np.bincount(clicks.items, weights, clicks.item_count) / weights.sum()
    row = CsrMatrix.from_padded(np.arange(clicks.item_count)[None], fractions[None])
    return select_top_k(row, clicks.item_count, POPULAR_ITEM_COUNT)


def build_identity_graph(clicks: ClickLog) -> CsrMatrix:
    """Return the [I, I] graph that links each item of `clicks` to itself."""
    return CsrMatrix.identity(clicks.item_count)
