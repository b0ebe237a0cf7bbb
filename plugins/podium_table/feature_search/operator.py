"""The search loop: generators propose features, and those that lower the validation loss are accepted."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, override

import numpy as np
import pandas as pd

from podium.arrays import Array, sample_by_stride
from podium.correlation import MAX_RELEVANCE_ROWS, compute_relevance
from podium.examples import Examples
from podium.expressions import Evaluator, Expr
from podium.features import TRAINING_PREFIX, Feature, FeatureSet, Operator, Proposal, Trying, encode_features
from podium.isolation import isolate_failure
from podium.results import Section
from podium.settings import NonNegativeInt, SettingTypes
from podium_table.candidates import CROSS_FITTED, Generator, Round
from podium_table.feature_search.screening import (
    FeatureScreener,
    FoldMatrices,
    ScreeningResult,
    concatenate_columns,
    select_columns,
)

CLICK_RANK = 10
MIN_ROWS = 200
MAX_BASE_FEATURES = 60
"""Candidates are screened together with this many known features: those with the highest gain."""
MAX_SCREENED_FEATURES = 1000
"""With more, one screening model can outlast the job, so correlation with the target replaces gain."""
MAX_ACCEPTED_PER_BATCH = 24
DEFAULT_MAX_ORDER = 4
MIN_STANDARD_ERRORS = 1.5
"""The reduction in validation loss that accepts a subset of a batch."""
MAX_REJECTED_BATCHES = 4
SECONDS_PER_REJECTED_BATCH = 60
"""In each round, a generator may have one rejected batch, and one more for each such period of the search."""


class FeatureSearch(Operator):
    """Greedy forward selection among the candidates of the registered generators.

    The setting `max_order` is the maximum number of rounds.
    """

    stage = 2
    share = 0.25
    setting_types: SettingTypes = {"max_order": NonNegativeInt}

    @override
    def applies(self, examples: Examples) -> bool:
        return len(examples) >= MIN_ROWS and bool(examples.roles)

    @override
    def select_rank(self, examples: Examples) -> float | None:
        # On clicks the search seldom accepts a feature, so it must not take the time of the main models.
        return CLICK_RANK if examples.task.kind == "ctr" else None

    @override
    def propose(self, known: FeatureSet, trying: Trying) -> Proposal:
        task = known.examples.task
        registered = trying.effort.registry.all("generators", task.kind)
        generators = {name: generator for name, generator in registered.items() if name not in task.exclude}
        if not known.features:
            return Proposal([])
        deferred = {name: generators.pop(name) for name in list(generators) if generators[name].is_deferred}
        max_order = trying.settings.get("max_order", DEFAULT_MAX_ORDER)
        effort = trying.effort
        total_seconds = effort.remaining
        selector = _ForwardSelector(known, trying)
        for order in range(1, max_order + 1):
            if not selector.run_round(generators, order):
                break
        if max_order and effort.decide("search_deferred", lambda: effort.remaining >= total_seconds / 2):
            selector.run_round(deferred, 1)
        return selector.build_proposal()


class _BatchRecord(NamedTuple):
    order: int
    generator: str
    candidate_count: int
    accepted_count: int
    loss: float


class _Subset(NamedTuple):
    """Indices into a batch, with the matrices and the result of the base features plus those candidates."""

    indices: Array
    matrices: FoldMatrices
    result: ScreeningResult


class _ForwardSelector:
    """The state of one search. `matrices` and `result` always describe `base_features`."""

    def __init__(self, known: FeatureSet, trying: Trying) -> None:
        self.effort = trying.effort
        self.examples = known.examples
        self.evaluate = Evaluator(self.examples.columns)
        self.screener = FeatureScreener(self.examples, trying.folds, self.effort)
        self.accepted = Proposal([])
        self.seen_names = {feature.name for feature in known.features}
        self.records: list[_BatchRecord] = []
        self._max_rejected_count = self.effort.decide("search_max_rejected", self._select_max_rejected_count)
        self.base_features = list(known.features)
        if len(self.base_features) > MAX_SCREENED_FEATURES:
            rows = sample_by_stride(trying.folds[-1][0], MAX_RELEVANCE_ROWS)
            _, x, _ = encode_features(self.base_features, self.examples, rows, rows[:0], self.evaluate)
            relevance = compute_relevance(x, self.examples.target[rows], self.examples.width)
            top_indices = np.argsort(-relevance, kind="stable")[:MAX_BASE_FEATURES]
            self.base_features = [self.base_features[index] for index in top_indices]
        self.matrices = self.screener.encode_features(self.base_features, self.examples, self.evaluate)
        start_time = self.effort.now()
        self.result = self.screener.score_features(self.matrices)
        if len(self.base_features) > MAX_BASE_FEATURES:
            top_indices = np.argsort(-self.result.gain, kind="stable")[:MAX_BASE_FEATURES]
            self.base_features = [self.base_features[index] for index in top_indices]
            self.matrices = select_columns(self.matrices, top_indices)
            start_time = self.effort.now()
            self.result = self.screener.score_features(self.matrices)
        # Only `_has_time_for_batch` may read this estimate, because a replay measures other durations.
        self._batch_seconds = 5 * (self.effort.now() - start_time)

    def run_round(self, generators: dict[str, Generator], order: int) -> bool:
        """Screen the generators' batches round-robin. Return whether all ran and a feature was accepted."""
        ranked = [self.base_features[index] for index in np.argsort(-self.result.gain, kind="stable")]
        ranked = [feature for feature in ranked if CROSS_FITTED not in feature.tags]
        round = Round(self.examples, ranked, order, self.evaluate, self.effort)
        names = sorted(generators, key=self._count_accepted, reverse=True)
        queue = deque((name, _generate_batches(name, generators[name], round), 0) for name in names)
        initial_count = len(self.accepted.features)
        while queue and self._has_time_for_batch():
            start_time = self.effort.now()
            name, batches, rejected_count = queue.popleft()
            if (batch := next(batches, None)) is None:
                continue
            if features := [feature for feature in batch.features if feature.name not in self.seen_names]:
                self.seen_names.update(feature.name for feature in features)
                accepted_count = 0
                with isolate_failure(self.effort.registry, "generators", name):
                    accepted_count = self._screen_batch(replace(batch, features=features))
                loss = float(self.result.losses.mean())
                self.records.append(_BatchRecord(order, name, len(features), accepted_count, loss))
                self._batch_seconds = (self._batch_seconds + self.effort.now() - start_time) / 2
                rejected_count += not accepted_count
            if rejected_count <= self._max_rejected_count:
                queue.append((name, batches, rejected_count))
        return not queue and len(self.accepted.features) > initial_count

    def build_proposal(self) -> Proposal:
        """Return the accepted features, with a report section that lists the screened batches."""
        table = pd.DataFrame(
            self.records, columns=["order", "generator", "candidates", "kept", "validation loss"]
        )
        text = "Each batch of candidates, and the screening model's loss with the features kept so far."
        return replace(
            self.accepted, sections=[Section("Feature search", text, table)] if self.records else []
        )

    def _select_max_rejected_count(self) -> int:
        # With `trials`, the result must not depend on the budget.
        seconds = 0 if self.examples.task.trials else max(self.effort.remaining, 0)
        return int(min(1 + seconds / SECONDS_PER_REJECTED_BATCH, MAX_REJECTED_BATCHES))

    def _count_accepted(self, generator_name: str) -> int:
        return sum(record.accepted_count for record in self.records if record.generator == generator_name)

    def _has_time_for_batch(self) -> bool:
        return self.effort.decide(
            "search_next_batch", lambda: self.effort.remaining > 0.7 * self._batch_seconds
        )

    def _screen_batch(self, batch: Proposal) -> int:
        """Select candidates by gain and then by permutation importance. Return how many were accepted."""
        examples = (
            replace(self.examples, columns=self.examples.columns | batch.columns)
            if batch.columns
            else self.examples
        )
        evaluate = Evaluator(examples.columns) if batch.columns else self.evaluate
        candidates = self.screener.encode_features(batch.features, examples, evaluate)
        base_count = len(self.base_features)
        gain = self.screener.score_features(concatenate_columns(self.matrices, candidates)).gain[base_count:]
        indices = np.argsort(-gain, kind="stable")[: min(MAX_ACCEPTED_PER_BATCH, np.count_nonzero(gain))]
        if not len(indices) or self.effort.should_stop("search_gain_subset"):
            return 0
        best = self._score_subset(candidates, indices)
        if not self.effort.should_stop("search_permutation") and not self.result.is_better_than(
            best.result, 2
        ):
            columns = base_count + np.arange(len(indices))
            importance = self.screener.compute_permutation_importance(best.result, best.matrices, columns)
            important = indices[importance > max(0, 0.05 * importance.max())]
            if 0 < len(important) < len(indices):
                # Fewer features are faster to train and to serve, so the smaller subset wins a near tie.
                smaller = self._score_subset(candidates, important)
                best = best if best.result.is_better_than(smaller.result, 0.5) else smaller
        if not best.result.is_better_than(self.result, MIN_STANDARD_ERRORS):
            return 0
        self._accept_subset(batch, best)
        return len(best.indices)

    def _score_subset(self, candidates: FoldMatrices, indices: Array) -> _Subset:
        matrices = concatenate_columns(self.matrices, select_columns(candidates, indices))
        return _Subset(indices, matrices, self.screener.score_features(matrices))

    def _accept_subset(self, batch: Proposal, subset: _Subset) -> None:
        features = [batch.features[index] for index in subset.indices]
        self.base_features += features
        self.matrices = subset.matrices
        self.result = subset.result
        self.accepted.features += features
        if batch.columns:
            required = {name for feature in features for name in _find_input_columns(feature, batch)}
            columns = {
                name: values
                for name, values in batch.columns.items()
                if name.removeprefix(TRAINING_PREFIX) in required
            }
            self.accepted.columns |= columns
            self.accepted.steps += filter(None, (step.narrowed(set(columns)) for step in batch.steps))
            self.examples = replace(self.examples, columns=self.examples.columns | columns)
            self.evaluate.rows = self.examples.columns


def _generate_batches(name: str, generator: Generator, round: Round) -> Iterator[Proposal]:
    """Yield the generator's batches until it ends or raises."""
    with isolate_failure(round.effort.registry, "generators", name):
        yield from generator.batches(round)


def _find_input_columns(feature: Feature, batch: Proposal) -> set[str]:
    """Return the columns that `feature` reads: all of the batch's, for a learner that holds no expression."""
    source = feature.source
    exprs = (
        [source] if isinstance(source, Expr) else [x for x in vars(source).values() if isinstance(x, Expr)]
    )
    return set().union(*(expr.columns() for expr in exprs)) if exprs else set(batch.columns)
