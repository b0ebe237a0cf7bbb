"""Examples of (query, candidate) pairs, which are scored as ranked lists."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import override

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, find_runs, take_rows
from podium.examples import Examples, ScoreFunction
from podium.folds import Fold, Validator
from podium.results import Section
from podium_recommend import metrics
from podium_recommend.data.schema import IS_REPEAT, ITEM
from podium_recommend.ranks import count_higher_scores
from podium_recommend.retrieval.rank_fusion import PopularityAdjustment, select_top_items
from podium_recommend.retrieval.step import Retrieval
from podium_recommend.sampling import FOUND_BY_PREFIX, MAX_RARE_BOOST
from podium_recommend.sparse.csr import compute_offsets, expand_runs
from podium_recommend.task import RecommendTask

BOOSTS = (1.0, 1.5, 2.5, 5.0, 20.0, MAX_RARE_BOOST)
POWERS = (0.0, -0.1, 0.1, -0.25, 0.25)
WINDOW_FOLD_COUNT = 2
MIN_RELATIVE_GAIN = 0.01
"""An adjustment must improve the score by this fraction, because few queries determine the difference."""


@dataclass(kw_only=True, eq=False)
class RankingExamples(Examples):
    """N candidates of Q held-out queries.

    Attributes:
        task: The task, with item content removed from its side tables.
        query: [N] each candidate's query index, ascending.
        queries: The [Q] columns of `CandidateSample.queries`.
        true_items: The [T] columns of `CandidateSample.true_items`.
        degrees: [N] each candidate's click count in the graphs that retrieved it.
        is_time_holdout: Whether queries were held out by time, instead of as each user's last clicks.
    """

    task: RecommendTask
    query: Array
    queries: Rows
    true_items: Rows
    degrees: Array
    is_time_holdout: bool

    @property
    def retrieval(self) -> Retrieval:
        """The step that retrieves candidates."""
        assert isinstance(self.steps[0], Retrieval)
        return self.steps[0]

    @override
    def judge(self, rows: Array) -> ScoreFunction:
        return self._build_score_function(rows, self.retrieval.config.adjustment)

    def _build_score_function(self, rows: Array, adjustment: PopularityAdjustment) -> ScoreFunction:
        compute_ranks = self._build_rank_function(rows)
        factors = self._compute_score_factors(rows, adjustment)
        queries, true_indices = self._list_true_items(rows)
        needs_lists = self.metric.has_parameter("lists")
        compute_metric = self.metric.bind(
            queries=queries,
            degrees=self.true_items["degree"][true_indices],
            counts=self.retrieval.index.clicks.item_counts,
        )

        def score_prediction(prediction: Array) -> float:
            if not len(rows):
                return np.nan
            scores = prediction[:, 0] * factors
            return float(
                compute_metric(
                    compute_ranks(scores),
                    **({"lists": self._select_lists(rows, scores)} if needs_lists else {}),
                )
            )

        return score_prediction

    def _compute_score_factors(self, rows: Array, adjustment: PopularityAdjustment) -> Array:
        degrees = self.degrees[rows]
        return adjustment(np.arange(degrees.max(initial=0) + 1))[degrees] * ~self.columns[IS_REPEAT][rows]

    def _list_true_items(self, rows: Array) -> tuple[Array, Array]:
        """Return the true items of the queries in `rows`: their queries from 0, and their indices."""
        query_indices = self.query[rows[find_runs(self.query[rows])[0]]]
        counts = self.queries["true_count"]
        queries, offsets = expand_runs(counts[query_indices])
        return queries, compute_offsets(counts)[query_indices[queries]] + offsets

    def _build_rank_function(self, rows: Array) -> Callable[[Array], Array]:
        """Return a function from scores to each true item's rank (infinite if not retrieved)."""
        starts, sizes = find_runs(self.query[rows])
        answers = np.flatnonzero(self.target[rows])
        queries, offsets = expand_runs(
            np.bincount(np.searchsorted(starts, answers, side="right") - 1, minlength=len(starts))
        )
        true_offsets = compute_offsets(self.queries["true_count"][self.query[rows[starts]]])
        answer_indices = true_offsets[queries] + offsets
        bounds = (starts[queries], (starts + sizes)[queries])

        def compute_ranks(scores: Array) -> Array:
            ranks = np.full(true_offsets[-1], np.inf)
            ranks[answer_indices] = count_higher_scores(scores, answers, *bounds)
            return ranks

        return compute_ranks

    def _select_lists(self, rows: Array, scores: Array) -> Array:
        query_indices, queries = np.unique(self.query[rows], return_inverse=True)
        return select_top_items(
            queries, self.columns[ITEM][rows], scores, len(query_indices), self.retrieval.config.plan.k
        )[0]

    @override
    def tuned(self, rows: Array, prediction: Array) -> RankingExamples:
        """Return the examples with the popularity adjustment that scores best on `rows`."""
        if self.task.rare_boost is not None:
            return self
        config = self.retrieval.config
        best = config.adjustment
        for name, values in (("boost", BOOSTS), ("power", POWERS)):
            options = [best, *(replace(best, **{name: value}) for value in values)]  # type: ignore[arg-type]
            scores = np.array([self._build_score_function(rows, option)(prediction) for option in options])
            errors = np.array([self.metric.compute_error(score) for score in scores])
            errors[0] -= MIN_RELATIVE_GAIN * abs(scores[0])
            best = options[errors.argmin()]
        step = replace(self.retrieval, config=replace(config, adjustment=best))
        return replace(self, steps=[step, *self.steps[1:]])

    @override
    def describe(self, rows: Array, prediction: Array) -> list[Section]:
        scores = prediction[:, 0] * self._compute_score_factors(rows, self.retrieval.config.adjustment)
        queries, true_indices = self._list_true_items(rows)
        true_items = take_rows(self.true_items, true_indices)
        ranks = self._build_rank_function(rows)(scores)
        is_full_list = self.queries["is_full_list"][self.query[rows]]
        lists = self._select_lists(rows[is_full_list], scores[is_full_list])
        return [
            self._describe_accuracy(queries, true_items["degree"], ranks, lists),
            self._describe_source_recall(true_items),
            self._describe_popularity_bands(true_items["degree"], ranks),
        ]

    def _describe_accuracy(self, queries: Array, degrees: Array, ranks: Array, lists: Array) -> Section:
        config = self.retrieval.config
        counts = self.retrieval.index.clicks.item_counts
        k = config.plan.k
        adjustment = config.adjustment
        is_rare = degrees <= metrics.compute_rare_limit(degrees)
        accuracies = {"ndcg": metrics.ndcg, "hit": metrics.hit, "mrr": metrics.mrr}
        subject = "held-out clicks"
        if window := self.retrieval.index.window:
            accuracies |= {"map": metrics.mean_average_precision, "recall": metrics.recall}
            is_dated = config.schema.time is not None and config.schema.time.role == "time"
            length = f"{window.length / 86_400:g} days" if is_dated else f"{window.length:g} time units"
            subject = f"true items of {queries[-1] + 1:,} queries, in windows of {length}"
        table = [
            {
                "metric": f"{name}@{k}",
                "all": metric(ranks, k, queries),
                "rarer half": metric(ranks[is_rare], k, queries[is_rare]),
            }
            for name, metric in accuracies.items()
        ]
        text = (
            f"{len(ranks):,} {subject}, misses included. Seen items "
            f"{'may' if config.plan.allows_repeats else 'may not'} be recommended. "
            "Scores of items with up to "
            f"{adjustment.rare_limit} clicks are raised {adjustment.boost:g} times, and all are "
            f"multiplied by (1 + clicks) to the power of {0 - adjustment.power:g}."
        )
        if len(lists):
            text += (
                f" In {len(lists):,} sampled lists, coverage is {metrics.coverage(ranks, lists, counts):.1%} "
                f"and mean popularity {metrics.popularity(ranks, lists, counts):.1f} clicks."
            )
        return Section("Recommendations", text, pd.DataFrame(table))

    def _describe_source_recall(self, true_items: Rows) -> Section:
        plan = self.retrieval.config.plan
        degrees = true_items["degree"]
        is_rare = degrees <= metrics.compute_rare_limit(degrees)
        hits_by_source = {
            name.removeprefix(FOUND_BY_PREFIX): hits
            for name, hits in true_items.items()
            if name.startswith(FOUND_BY_PREFIX)
        }
        table = [
            (name, plan.quotas.get(name, plan.candidate_count), hits.mean(), hits[is_rare].mean())
            for name, hits in hits_by_source.items()
        ]
        text = "How often each source's candidates hold a true item."
        return Section(
            "Recall by source", text, pd.DataFrame(table, columns=["source", "quota", "all", "rarer half"])
        )

    def _describe_popularity_bands(self, degrees: Array, ranks: Array) -> Section:
        k = self.retrieval.config.plan.k
        edges = np.unique(np.quantile(degrees, np.linspace(0.2, 1, 5), method="lower"))
        table = [
            (f"{low + 1} to {high}", metrics.ndcg(ranks[is_in_band], k), metrics.hit(ranks[is_in_band], k))
            for low, high in pairwise([degrees.min() - 1, *edges])
            if (is_in_band := (low < degrees) & (degrees <= high)).any()
        ]
        frame = pd.DataFrame(table, columns=["clicks on the true item", f"ndcg@{k}", f"hit@{k}"])
        return Section("Accuracy by popularity", table=frame, chart="bar")


class LastClicks(Validator):
    """Folds by user that validate only each user's last click. Earlier ones are easier, and only train."""

    forward = True
    forward_per_group = True

    @override
    def split(self, examples: Examples, rng: np.random.Generator) -> list[Fold]:
        if not isinstance(examples, RankingExamples):
            return []
        fold_count = examples.task.folds or 3
        users = np.unique(examples.queries["user"], return_inverse=True)[1]
        fold_ids = (rng.permutation(users.max() + 1) % fold_count)[users][examples.query]
        is_last = examples.queries["is_last"][examples.query]
        return [
            Fold(np.flatnonzero(fold_ids != fold_id), np.flatnonzero((fold_ids == fold_id) & is_last))
            for fold_id in range(fold_count)
        ]


class LastWindows(Validator):
    """Folds that each validate one of the latest query times (a window), and train on the earlier ones."""

    forward = True

    @override
    def split(self, examples: Examples, rng: np.random.Generator) -> list[Fold]:
        if (times := examples.time) is None:
            return []
        starts = np.unique(times)[1:][-(examples.task.folds or WINDOW_FOLD_COUNT) :]
        return [Fold(np.flatnonzero(times < start), np.flatnonzero(times == start)) for start in starts]
