"""The recommend domain: converts a click log to labelled candidates and a retrieval step."""

from dataclasses import replace
from typing import override

import numpy as np
import pandas as pd

from podium.domains import Domain
from podium.effort import Effort
from podium.errors import InputError
from podium.manifest import Answer
from podium.metrics import Metric, find_metric
from podium.registry import Registry, get_installed_registry
from podium.schema import Role
from podium.search_defaults import SearchDefaults
from podium_recommend.data.loading import RecommendData
from podium_recommend.examples import RankingExamples
from podium_recommend.metrics import make_rank_metric
from podium_recommend.retrieval.step import Retrieval
from podium_recommend.sampling import CandidateSample, CandidateSampler, list_default_models
from podium_recommend.submission_score import score_submission
from podium_recommend.task import RecommendTask

DEFAULT_K = 10
QUERIES_PER_SECOND = 600
MIN_QUERY_COUNT = 3000
MAX_QUERY_COUNT = 60_000
RARE_WEIGHT = 6.5
POSITIVE_WEIGHT = 1.5


class RecommendDomain(Domain):
    """Recommendation as binary classification of retrieved candidates."""

    task_type = RecommendTask
    is_explainable = False

    @override
    def examples(self, task: RecommendTask, effort: Effort) -> RankingExamples:
        query_count = effort.decide(
            "query_count",
            lambda: int(np.clip(QUERIES_PER_SECOND * effort.remaining, MIN_QUERY_COUNT, MAX_QUERY_COUNT)),
        )
        metric = _resolve_metric(task, effort.registry)
        data = RecommendData.read(task, self.test_rows(task))
        k = task.k or metric.k or DEFAULT_K
        if k < (metric.k or k):
            raise InputError(
                f"k is {k}, but the metric {metric.name} scores {metric.k} items. "
                f"Set k to at least {metric.k}, or remove it."
            )
        metric = replace(metric, k=metric.k or k)
        step, sample = CandidateSampler(task, data, metric, k, effort).sample_rounds(query_count)
        if not sample.is_answer.any():
            raise InputError(
                f"None of the {len(sample.true_items['degree'])} held-out clicks was retrieved with "
                f"candidates = {step.config.plan.candidate_count}, so no ranker can train. "
                "Add clicks, or raise `candidates`."
            )
        return _build_examples(task, data, metric, step, sample)

    @override
    def get_search_defaults(self, examples: RankingExamples, registry: Registry) -> SearchDefaults:
        has_window = examples.retrieval.index.window is not None
        click_validator = "forward" if examples.is_time_holdout else "last_clicks"
        return SearchDefaults(
            excluded=("search", "autocross"),
            models=list_default_models(examples.task, registry, has_window),
            validator="last_windows" if has_window else click_validator,
        )

    @override
    def grade(
        self, task: RecommendTask, submission: pd.DataFrame, answers: pd.DataFrame
    ) -> tuple[str, float]:
        metric = _resolve_metric(task, get_installed_registry())
        metric = replace(metric, k=metric.k or task.k or DEFAULT_K)
        return metric.name, score_submission(task, metric, submission, answers)


def _resolve_metric(task: RecommendTask, registry: Registry) -> Metric:
    if isinstance(task.metric, Metric):
        return replace(task.metric, takes="rank")
    if callable(task.metric):
        return make_rank_metric(task.metric)
    metric = find_metric(task.metric or f"ndcg@{task.k or DEFAULT_K}", registry, "list_metrics")
    if "@" in metric.name and not 1 <= (metric.k or 0) <= 1000:
        raise InputError(f"metric is {metric.name!r}. Give a depth from 1 to 1000, as in 'ndcg@10'.")
    return metric


def _build_examples(
    task: RecommendTask, data: RecommendData, metric: Metric, step: Retrieval, sample: CandidateSample
) -> RankingExamples:
    plan = step.config.plan
    query = np.repeat(np.arange(len(sample.queries["size"])), sample.queries["size"])
    rare_weight = task.rare_weight or (RARE_WEIGHT if metric.has_parameter("degrees") else 1.0)
    rarity_weights = np.where(sample.degrees <= plan.popularity_adjustment.rare_limit, rare_weight, 1)
    # The metrics average over queries, so each of a query's several true items counts for less.
    query_weights = 1 / np.minimum(sample.queries["true_count"], plan.k)
    query_weights /= query_weights.mean()
    answer_weights = POSITIVE_WEIGHT * rarity_weights * query_weights[query]
    keys = (task.user, task.item, task.time)
    roles: dict[str, Role] = {
        name: "number"
        for name, values in sample.columns.items()
        if name not in keys and not name.startswith("$") and values.ndim == 1
    }
    has_forward_folds = (
        task.validator in ("forward", "last_windows") if task.validator else data.is_time_holdout
    )
    return RankingExamples(
        task=task.model_copy(update={"tables": data.content.tables}),
        columns=sample.columns,
        roles=roles,
        problem="binary",
        classes=["passed", "clicked"],
        metric=metric,
        target=sample.is_answer.astype(np.float32),
        truth=sample.is_answer,
        fit_weight=np.where(sample.is_answer, answer_weights, 1).astype(np.float32),
        inputs=data.schema.inputs,
        answer=Answer(id=task.user, columns=[task.item], output="items"),
        steps=[step],
        query=query,
        group=None if has_forward_folds else sample.queries["user"][query].astype(np.int64),
        time=sample.columns[task.time] if task.time else None,
        fan_out=min(plan.candidate_count, len(step.items)),
        queries=sample.queries,
        true_items=sample.true_items,
        degrees=sample.degrees,
        is_time_holdout=data.is_time_holdout,
    )
