"""Merges the sources' lists into one candidate list per query, by reciprocal rank fusion."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from podium.arrays import Array
from podium.state import stored_as
from podium_recommend.retrieval.index import GraphWalker
from podium_recommend.sources import Route
from podium_recommend.sparse.csr import UNSCALED, CsrMatrix, multiply_top_k

RANK_DAMPING = 10
"""A source's vote for the item at rank r is in proportion to 1 / (r + this)."""
MIN_QUOTA_FRACTION = 0.1
RESERVED_VOTE = 10.0
"""The extra vote for a reserved candidate. It exceeds the sum of any item's other votes."""


@dataclass(frozen=True)
class PopularityAdjustment:
    """A factor on an item's score that depends on its degree (its click count).

    Attributes:
        rare_limit: The largest degree that counts as rare: the median degree of held-out items.
        boost: The divisor for the scores of items that are not rare.
        power: Scores are multiplied by (1 + degree) ** -power.
    """

    rare_limit: Annotated[int, stored_as("rare_limit")] = 0
    boost: Annotated[float, stored_as("boost")] = 1.0
    power: Annotated[float, stored_as("power")] = 0.0

    def __call__(self, degrees: Array) -> Array:
        """Return the score factor for each of `degrees`."""
        return np.where(degrees <= self.rare_limit, 1, 1 / self.boost) * (1.0 + degrees) ** -self.power


@dataclass(frozen=True)
class RetrievalPlan:
    """How candidates are retrieved.

    Attributes:
        routes: The walks that give candidates and features.
        quotas: The maximum number of candidates from each source. Its votes are proportional to it.
        candidate_count: The maximum number of candidates per query.
        k: The length of a recommended list.
        allows_repeats: Whether a user's seen items may be recommended.
        popularity_adjustment: The adjustment of retrieval scores.
        reserved_sources: The sources whose top k items are always candidates.
    """

    routes: Annotated[list[Route], stored_as("routes")]
    quotas: Annotated[dict[str, int], stored_as("quotas")]
    candidate_count: Annotated[int, stored_as("count")]
    k: Annotated[int, stored_as("k")]
    allows_repeats: Annotated[bool, stored_as("repeats")]
    popularity_adjustment: Annotated[PopularityAdjustment, stored_as("favour")]
    reserved_sources: Annotated[tuple[str, ...], stored_as("reserved_sources")] = ()

    def compute_scale(self, degrees: Array) -> Array:
        """Return float32 score factors for items with `degrees`, [I]; empty without a boost."""
        return (
            UNSCALED
            if self.popularity_adjustment.boost == 1
            else self.popularity_adjustment(degrees).astype(np.float32)
        )


@dataclass(frozen=True)
class Candidates:
    """The candidates of Q queries, in descending order of votes.

    Attributes:
        items: [Q, C] item numbers, padded with -1.
        votes: [Q, C] fused scores.
        is_repeat: [Q, C] seen items that only pad a list which would be too short.
    """

    items: Array
    votes: Array
    is_repeat: Array


def retrieve_candidates(walker: GraphWalker, plan: RetrievalPlan, scale: Array) -> dict[str, Array]:
    """Return each source's top items by name: [Q, quota], padded with -1.

    Args:
        walker: The graphs and the queries.
        plan: The routes and the quotas.
        scale: The result of `plan.compute_scale`.
    """
    return {
        route.source: walker.retrieve_top_k(route, quota, plan.allows_repeats, scale).to_padded(quota)[0]
        for route in plan.routes
        if route.retrieves and (quota := plan.quotas[route.source])
    }


def fuse_rankings(
    walker: GraphWalker, plan: RetrievalPlan, scale: Array, lists: dict[str, Array]
) -> Candidates:
    """Return the items with the most votes. Lists shorter than k are padded with popular items.

    Args:
        walker: The graphs and the queries.
        plan: The quotas and the list lengths.
        scale: The result of `plan.compute_scale`.
        lists: The result of `retrieve_candidates`.
    """
    retrieved = np.hstack(list(lists.values()))
    votes = np.concatenate(
        [
            plan.quotas[name] / plan.candidate_count / (np.arange(plan.quotas[name]) + RANK_DAMPING)
            + RESERVED_VOTE * (name in plan.reserved_sources) * (np.arange(plan.quotas[name]) < plan.k)
            for name in lists
        ]
    )
    vote_matrix = CsrMatrix.from_padded(retrieved, votes.astype(np.float32) * (retrieved >= 0))
    fused = multiply_top_k(
        vote_matrix, walker.index.identity, walker.item_count, plan.candidate_count, scale=scale
    )
    items, totals = fused.to_padded(plan.candidate_count)
    candidates = Candidates(
        items, totals % RESERVED_VOTE if plan.reserved_sources else totals, np.zeros(items.shape, bool)
    )
    for query in np.flatnonzero(fused.sizes < plan.k):
        _fill_with_popular(walker, plan, candidates, int(query))
    return candidates


def _fill_with_popular(walker: GraphWalker, plan: RetrievalPlan, candidates: Candidates, query: int) -> None:
    history = walker.history.seen
    retrieved = candidates.items[query][candidates.items[query] >= 0]
    seen = history.columns[history.offsets[query] : history.offsets[query + 1]][
        : 0 if plan.allows_repeats else None
    ]
    fillers = walker.index.by_popularity[: plan.k + len(seen)]
    fillers = fillers[~np.isin(fillers, retrieved)]
    fillers = fillers[np.argsort(np.isin(fillers, seen), kind="stable")][: plan.k - len(retrieved)]
    slots = slice(len(retrieved), len(retrieved) + len(fillers))
    candidates.items[query, slots] = fillers
    candidates.is_repeat[query, slots] = np.isin(fillers, seen)


def compute_quotas(hits_by_source: dict[str, Array], candidate_count: int) -> dict[str, int]:
    """Return each source's quota, in proportion to its recall.

    Sources that retrieved the same true item split the credit, so a source with unique hits gets more.

    Args:
        hits_by_source: [T] whether the source retrieved each true item.
        candidate_count: The quota of the best source.
    """
    hits = np.array(list(hits_by_source.values()), float)
    credit = (hits / np.maximum(hits.sum(axis=0), 1)).sum(axis=1) + 1
    fractions = np.maximum(credit / credit.max(), MIN_QUOTA_FRACTION)
    return {
        name: int(np.ceil(candidate_count * fraction))
        for name, fraction in zip(hits_by_source, fractions, strict=True)
    }


def select_top_items(
    queries: Array, items: Array, scores: Array, query_count: int, k: int
) -> tuple[Array, Array]:
    """Return each query's top items and scores, [Q, k], padded with -1 and NaN. Ties are stable.

    Args:
        queries: [N] each candidate's query index, ascending.
        items: [N] item numbers.
        scores: [N] scores, higher is better.
        query_count: The number of queries, Q.
        k: The list length.
    """
    sizes = np.bincount(queries, minlength=query_count)
    is_candidate = np.arange(sizes.max(initial=k)) < sizes[:, None]
    all_items = np.full(is_candidate.shape, -1)
    all_scores = np.full(is_candidate.shape, np.nan)
    all_items[is_candidate] = items
    all_scores[is_candidate] = scores
    best = np.arange(query_count)[:, None], np.argsort(-all_scores, axis=1, kind="stable")[:, :k]
    return all_items[best], all_scores[best]
