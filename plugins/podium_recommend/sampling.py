"""Labelled candidates for held-out queries, retrieved by the same step that serves requests."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from typing import Self

import numpy as np

from podium.arrays import Array, Rows, concatenate_rows, take_rows
from podium.effort import Effort
from podium.errors import InputError
from podium.metrics import Metric
from podium.registry import Registry
from podium_recommend.data.click_log import ClickLog
from podium_recommend.data.holdout import (
    HeldOutQueries,
    HoldoutRound,
    split_by_last_clicks,
    split_by_time,
    split_by_windows,
)
from podium_recommend.data.loading import RecommendData
from podium_recommend.data.schema import ITEM, QUERY
from podium_recommend.metrics import compute_rare_limit
from podium_recommend.retrieval.config import RetrievalConfig
from podium_recommend.retrieval.index import GraphWalker, ItemIndex
from podium_recommend.retrieval.links import DEFAULT_LINK_COUNT, SOURCE_COUNT, LinkLayout
from podium_recommend.retrieval.rank_fusion import (
    PopularityAdjustment,
    RetrievalPlan,
    compute_quotas,
    fuse_rankings,
    retrieve_candidates,
)
from podium_recommend.retrieval.step import Retrieval
from podium_recommend.sources import (
    BASELINE_SOURCES,
    build_graphs,
    find_sources,
    list_behaviour_routes,
    list_routes,
)
from podium_recommend.task import RecommendTask

FOUND_BY_PREFIX = "found by "
MAX_RARE_BOOST = 1e3
BATCH_QUERY_COUNT = 512
MAX_EXAMPLE_COUNT = 1_500_000
SAMPLING_TIME_FRACTION = 0.3
MAX_WINDOW_EXAMPLE_COUNT = 1_000_000
MAX_EXAMPLE_BYTES = 600_000_000
MIN_WINDOW_ROUND_COUNT = 2
"""The queries of one window have one time, so a forward fold needs two windows whatever the budget."""
SEQUENCE_MODELS = ("din", "din_ranker")
FULL_LIST_COUNT = 200
"""The lists per round that are kept even without the true item, for the report's coverage."""
CALIBRATION_FRACTION = 1 / 3
"""The fraction of the first round's queries that set the quotas and the rare limit, and are no examples."""
MAX_CALIBRATION_QUERIES = 3000


@dataclass(frozen=True)
class CandidateSample:
    """N labelled candidates of Q held-out queries.

    Attributes:
        queries: [Q] columns: "user", "size" (the candidate count), "true_count", "is_last" and
            "is_full_list".
        true_items: [T] columns: "degree", and for each source whether it retrieved the item. They are in
            query order, and within a query in the candidates' order, with the misses last.
        columns: The [N] prepared columns.
        is_answer: [N] whether the candidate is a true item of its query.
        degrees: [N] each candidate's click count in the graphs that retrieved it.
    """

    queries: Rows
    true_items: Rows
    columns: Rows
    is_answer: Array
    degrees: Array

    @classmethod
    def concatenate(cls, parts: list[CandidateSample]) -> Self:
        """Return the samples in `parts`, in order, as one."""
        return cls(
            concatenate_rows([part.queries for part in parts]),
            concatenate_rows([part.true_items for part in parts]),
            concatenate_rows([part.columns for part in parts]),
            np.concatenate([part.is_answer for part in parts]),
            np.concatenate([part.degrees for part in parts]),
        )


class CandidateSampler:
    """Builds the graphs without each round's held-out clicks, and retrieves candidates for those clicks.

    Args:
        task: The task's retrieval keys.
        data: Its clicks and content.
        metric: The list metric, whose arguments decide on the rare boost and on full lists.
        k: The list length.
        effort: The run's deadline, threads and seed.
    """

    def __init__(
        self, task: RecommendTask, data: RecommendData, metric: Metric, k: int, effort: Effort
    ) -> None:
        self.task = task
        self.data = data
        self.metric = metric
        self.k = k
        self.effort = effort
        self.allows_repeats = data.has_repeats if task.allow_seen is None else task.allow_seen
        self.candidate_count = max(task.candidates or 70 + k, k)
        names = task.candidate_sources
        if names is not None:
            names = [*(name for name in names if name not in data.behaviours), "popular"]
        log_kinds = ("any", "baskets" if data.has_baskets else "sequences")
        self.sources = {
            name: source
            for name, source in find_sources(names, effort.registry).items()
            if source.suits(data.clicks)
            and (names is not None or source.log_kind in log_kinds)
            and (self.allows_repeats or name not in ("repeat", "own_items"))
        }
        models = {*task.settings} if task.models is None else {*task.models}
        self.has_sequences = not (models - {*task.exclude}).isdisjoint(SEQUENCE_MODELS)
        self.has_purchase_features = self.allows_repeats or data.window is not None
        uses_groups = self.has_purchase_features or self.has_sequences
        self.groups = data.content.encode_groups(data.items) if uses_groups else {}
        uses_content = not data.has_baskets or "content" in self.sources
        self.vectors, graph = data.content.build_matrices(data.items) if uses_content else ({}, None)
        self.content_graphs = {"content": graph} if graph is not None and "content" in self.sources else {}
        self.config: RetrievalConfig | None = None
        self.parts: list[CandidateSample] = []

    def sample_rounds(self, query_count: int) -> tuple[Retrieval, CandidateSample]:
        """Sample rounds until the time or the example limit is reached.

        Args:
            query_count: The approximate number of queries in all rounds.

        Returns:
            The step to serve, with graphs of the whole log, and the labelled candidates.

        Raises:
            InputError: No time splits the clicks into training and held-out ones.
        """
        clicks = self.data.clicks
        rng = np.random.default_rng(self.effort.seed)
        split: Callable[..., Iterator[HoldoutRound]] = (
            split_by_time if self.data.is_time_holdout else split_by_last_clicks
        )
        min_round_count = 1
        if self.data.window:
            split = partial(split_by_windows, window=self.data.window)
            min_round_count = MIN_WINDOW_ROUND_COUNT
            # Nearly every list has a true item and is kept whole, so the limit is divided among the windows.
            query_count = min(query_count, MAX_WINDOW_EXAMPLE_COUNT // self.candidate_count)
        sampling_effort = self.effort.share(SAMPLING_TIME_FRACTION)
        round_count = 0
        for round_count, holdout_round in enumerate(split(clicks, query_count, rng), 1):
            self.sample_round(holdout_round, rng)
            if round_count >= min_round_count and (
                sampling_effort.should_stop("holdout_rounds") or self._is_full
            ):
                break
        if self.config is None or round_count < min_round_count:
            raise InputError(
                f"Column {self.task.time!r} has too few distinct times ({len(np.unique(clicks.times))}) for "
                f'holdout = "{"window" if self.data.window else "time"}". Set holdout = "last".'
            )
        return self._build_step(self.config, self._build_index(clicks)), CandidateSample.concatenate(
            self.parts
        )

    def sample_round(self, holdout_round: HoldoutRound, rng: np.random.Generator) -> None:
        """Append one round's candidates to `parts`. The first round also sets `config`.

        Args:
            holdout_round: The clicks to hide, and the queries among them.
            rng: Selects the calibration queries and the full lists.
        """
        index = self._build_index(self.data.clicks.select_clicks(~holdout_round.hidden_mask))
        query_indices = holdout_round.query_indices
        held_out = replace(self.data.held_out, window=holdout_round.window)
        if self.config is None:
            # Any example may count for the reported score, so none may influence the configuration.
            calibration_count = min(int(CALIBRATION_FRACTION * len(query_indices)), MAX_CALIBRATION_QUERIES)
            is_calibration = rng.permutation(len(query_indices)) < calibration_count
            self.config = self._calibrate_config(index, held_out, query_indices[is_calibration])
            query_indices = query_indices[~is_calibration]
        full_fraction = 1 if self.metric.has_parameter("lists") else FULL_LIST_COUNT / len(query_indices)
        is_full_list = rng.random(len(query_indices)) < full_fraction
        step = self._build_step(self.config, index)
        for part in self._iterate_batches(step, held_out, query_indices, is_full_list):
            self.parts.append(part)
            if self._is_full:
                break

    @property
    def _is_full(self) -> bool:
        byte_count = sum(values.nbytes for part in self.parts for values in part.columns.values())
        example_count = sum(len(part.is_answer) for part in self.parts)
        return example_count > MAX_EXAMPLE_COUNT or byte_count > MAX_EXAMPLE_BYTES

    def _build_index(self, clicks: ClickLog) -> ItemIndex:
        graphs = build_graphs(self.sources, clicks, self.effort.threads)
        return ItemIndex(clicks, graphs | self.content_graphs, self.vectors, self.groups, self.data.window)

    def _build_step(self, config: RetrievalConfig, index: ItemIndex) -> Retrieval:
        return Retrieval(config, index, self.data.users, self.data.items, self.data.behaviours)

    def _calibrate_config(
        self, index: ItemIndex, held_out: HeldOutQueries, query_indices: Array
    ) -> RetrievalConfig:
        """Return the configuration, with the rare limit and the quotas measured on these held-out clicks."""
        task = self.task
        degrees = index.clicks.item_counts[held_out.list_true_items(query_indices)[1]]
        adjustment = PopularityAdjustment(
            compute_rare_limit(degrees) if len(degrees) else 0,
            task.rare_boost or (MAX_RARE_BOOST if self.metric.has_parameter("degrees") else 1.0),
        )
        routes = list_routes(self.sources, index.graphs, bool(self.data.clicks.median_gap))
        routes += list_behaviour_routes(self.data.behaviours, index.graphs)
        quotas = {route.source: self.candidate_count for route in routes if route.retrieves}
        reserved = tuple(name for name in BASELINE_SOURCES if name in quotas and self.data.has_baskets)
        plan = RetrievalPlan(
            routes, quotas, self.candidate_count, self.k, self.allows_repeats, adjustment, reserved
        )
        models = task.models or list_default_models(task, self.effort.registry, self.data.window is not None)
        link_count = task.settings.get("item_pairs", {}).get("links", DEFAULT_LINK_COUNT)
        if link_count not in range(1, SOURCE_COUNT + 1):
            raise InputError(
                f"settings.item_pairs.links is {link_count!r}. Give an integer from 1 to {SOURCE_COUNT}."
            )
        config = RetrievalConfig(
            self.data.schema,
            plan,
            adjustment,
            has_links="item_pairs" in models and "item_pairs" not in task.exclude,
            has_keys=bool(self.data.content.tables),
            includes_query_time=True,
            has_purchase_features=self.has_purchase_features,
            has_sequences=self.has_sequences,
            link_layout=LinkLayout(SOURCE_COUNT, link_count, has_statistics=True),
            refit_fraction=task.resolve_refit_fraction(len(self.data.clicks)),
        )
        if len(query_indices):
            quotas = self._measure_quotas(self._build_step(config, index), held_out, query_indices)
            quotas |= {name: max(quotas[name], self.k) for name in reserved}
        return replace(config, plan=replace(plan, quotas=quotas))

    def _build_walker(self, step: Retrieval, held_out: HeldOutQueries, query_indices: Array) -> GraphWalker:
        users = step.users[self.data.clicks.users[query_indices]]
        return step.build_walker(held_out.build_history(query_indices), users)

    def _measure_quotas(
        self, step: Retrieval, held_out: HeldOutQueries, query_indices: Array
    ) -> dict[str, int]:
        plan = step.config.plan
        lists = retrieve_candidates(self._build_walker(step, held_out, query_indices), plan, step.item_scale)
        queries, answers = held_out.list_true_items(query_indices)
        # Where rare items are boosted, only their recall counts.
        is_counted = step.item_scale[answers] >= 1 if plan.popularity_adjustment.boost > 1 else True
        hits_by_source = {
            name: _find_hits(items[queries], answers) & is_counted for name, items in lists.items()
        }
        return compute_quotas(hits_by_source, plan.candidate_count)

    def _iterate_batches(
        self, step: Retrieval, held_out: HeldOutQueries, query_indices: Array, is_full_list: Array
    ) -> Iterator[CandidateSample]:
        """Yield strided batches of the queries, so that stopping early leaves an unbiased sample."""
        batch_count = -(-len(query_indices) // BATCH_QUERY_COUNT)

        def sample_batch(start: int) -> CandidateSample:
            return self._sample_queries(
                step, held_out, query_indices[start::batch_count], is_full_list[start::batch_count]
            )

        with ThreadPoolExecutor(self.effort.threads) as pool:
            for starts in batched(range(batch_count), self.effort.threads, strict=False):
                yield from pool.map(sample_batch, starts)

    def _sample_queries(
        self, step: Retrieval, held_out: HeldOutQueries, query_indices: Array, is_full_list: Array
    ) -> CandidateSample:
        clicks = self.data.clicks
        users = clicks.users[query_indices]
        degrees = step.index.clicks.item_counts
        walker = self._build_walker(step, held_out, query_indices)
        lists = retrieve_candidates(walker, step.config.plan, step.item_scale)
        candidates = fuse_rankings(walker, step.config.plan, step.item_scale, lists)
        true_queries, answers = held_out.list_true_items(query_indices)
        matches = candidates.items[true_queries] == answers[:, None]
        is_retrieved = matches.any(axis=1)
        slots = matches.argmax(axis=1)
        is_answer = np.zeros(candidates.items.shape, bool)
        is_answer[true_queries[is_retrieved], slots[is_retrieved]] = True
        # A list without a true item has no training signal. One row remains, so that it counts as a miss.
        candidates.items[~is_answer.any(axis=1) & ~is_full_list, 1:] = -1
        is_kept = candidates.items >= 0
        columns = step.build_columns(walker, candidates, step.users[users])
        del columns[QUERY]
        queries = {
            "user": users,
            "size": is_kept.sum(axis=1),
            "true_count": np.bincount(true_queries),
            "is_last": query_indices == clicks.user_offsets[users + 1] - 1,
            "is_full_list": is_full_list,
        }
        true_items = {
            "degree": degrees[answers],
            **{
                FOUND_BY_PREFIX + name: _find_hits(items[true_queries], answers)
                for name, items in lists.items()
            },
            FOUND_BY_PREFIX + "all together": is_retrieved,
        }
        true_items = take_rows(true_items, np.lexsort((slots, ~is_retrieved, true_queries)))
        return CandidateSample(queries, true_items, columns, is_answer[is_kept], degrees[columns[ITEM]])


def list_default_models(task: RecommendTask, registry: Registry, has_window: bool) -> list[str]:
    """Return the models to run where the task has no `models`.

    General table models run only if they have settings, because they would spend time on unanswered queries.

    Args:
        task: Gives the kind and the settings.
        registry: The installed plugins.
        has_window: Whether a query has several true items.
    """
    optional = (*SEQUENCE_MODELS, *(["item_pairs"] if has_window else []))
    return [
        name
        for name, entry in registry.entries["models"].items()
        if (task.kind in (entry.task_kinds or ()) and name not in optional) or name in task.settings
    ]


def _find_hits(items: Array, answers: Array) -> Array:
    return (items == answers[:, None]).any(axis=1)
