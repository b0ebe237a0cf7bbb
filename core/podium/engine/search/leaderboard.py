"""The state of every trial, and the running ensemble. No other module changes a `TrialRecord`."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

import numpy as np

from podium.arrays import Array
from podium.engine.context.feature_stage import FeatureStage
from podium.engine.context.split import Split
from podium.engine.context.subsampling import sample_units
from podium.engine.ensemble.objective import compute_gain, make_objective
from podium.engine.ensemble.weights import fit_greedy_weights
from podium.engine.training.trial import FoldResult, InferenceCost, Trial
from podium.examples import Examples

MAX_COMPARISON_UNITS = 20_000
MAX_STACK_MEMBERS = 8
MIN_REFITTED_BYTES = 2_000_000
"""A smaller member is never refitted to make the bundle smaller."""
MIN_REFIT_ROUND_FRACTION = 0.9
"""An optional refit that its deadline stopped before this fraction of its rounds is not exported."""

type TrialStatus = Literal["unfinished", "done", "dropped", "failed"]


@dataclass(frozen=True, eq=False)
class TrialRecord:
    """A read-only view of a trial's state, which the `Leaderboard` updates in place.

    Attributes:
        trial: The model, settings and stage key.
        name: The display name, such as "lightgbm-2".
        stage: The feature stage.
        folds: The indexes of the folds that it needs, in running order.
        fold_time_limit: The seconds allocated to each fold.
        status: "dropped" if it was pruned or became obsolete.
        note: The reason for a "dropped" or "failed" status.
        results: The finished folds, including any refit and repeats, by index.
        started_folds: The indexes of the folds that are running or have ended.
        passed_pruning: Whether it can no longer be pruned, so that its remaining folds may run in parallel.
        relative_loss: Its loss divided by that of the first finished trial, on the same rows.
        predictions: Once done, [examples, width + hidden factors], out of fold.
    """

    trial: Trial
    name: str
    stage: FeatureStage
    folds: list[int]
    fold_time_limit: float
    status: TrialStatus = "unfinished"
    note: str = ""
    results: Mapping[int, FoldResult] = field(default_factory=dict)
    started_folds: frozenset[int] = frozenset()
    passed_pruning: bool = False
    relative_loss: float = np.inf
    predictions: Array = field(default_factory=lambda: np.empty((0, 0)))

    @property
    def finished_folds(self) -> list[int]:
        """The elements of `folds` that have a result."""
        return [fold for fold in self.folds if fold in self.results]

    @property
    def unstarted_folds(self) -> list[int]:
        """The elements of `folds` that have not started."""
        return [fold for fold in self.folds if fold not in self.started_folds]

    @property
    def fold_seconds(self) -> float:
        """The mean duration of its folds, or `fold_time_limit` until one finishes."""
        durations = [result.seconds for result in self.results.values()]
        return float(np.mean(durations)) if durations else self.fold_time_limit

    @property
    def cost(self) -> InferenceCost:
        """The inference cost of one fold's model, or zero until it is measured."""
        return next((result.cost for result in self.results.values() if result.cost), InferenceCost())


class Leaderboard:
    """Records trials' results, and keeps a greedy ensemble of the finished ones up to date.

    Args:
        examples: The training examples.
        split: Their folds.
        has_latency_limit: Whether the run has a `max_latency`.
        max_bytes: The size that the members' models should stay within.

    Attributes:
        records: All trials, by `Trial.key`, in order of creation.
        uses_refit: Whether a member is exported as one model trained on all rows, not as one per fold.
        weights: The running ensemble of the current stack level.
        ensemble_predictions: Its out-of-fold predictions [examples, width], once a trial is done.
        level: The current stack level, from 1.
        fallback_weights: While an optional stack level is evaluated, the ensemble of the level below.
        scored_members: The trials that give the reported score, if the audit rows changed the exported level.
    """

    def __init__(
        self,
        examples: Examples,
        split: Split,
        *,
        has_latency_limit: bool = False,
        max_bytes: float = math.inf,
    ) -> None:
        self.examples = examples
        self.split = split
        self.has_latency_limit = has_latency_limit
        self.uses_refit = split.requires_refit or has_latency_limit
        self.records: dict[str, TrialRecord] = {}
        self.weights: dict[TrialRecord, float] = {}
        self.ensemble_predictions: Array | None = None
        self.max_bytes = max_bytes
        self._frozen_keys: Collection[str] = ()
        self.level = 1
        self.fallback_weights: dict[TrialRecord, float] = {}
        self.scored_members: list[TrialRecord] = []
        # The last level that the task's `stack` counts is the blend.
        self._level_count = max((examples.task.stack or 0) - 1, 1)
        self._baseline_predictions: Array | None = None
        self._trial_counts: Counter[str] = Counter()
        self._comparison_rows = sample_units(
            examples, split.exclude_audit_rows(split.validated), MAX_COMPARISON_UNITS
        )
        self._loss = make_objective(examples, self._comparison_rows)

    @property
    def remaining_level_count(self) -> int:
        """The number of planned stack levels above the current one."""
        return self._level_count - self.level

    @property
    def is_stack_forced(self) -> bool:
        """Whether the task sets `stack`."""
        return self.examples.task.stack is not None

    @property
    def exportable_weights(self) -> dict[TrialRecord, float]:
        """The ensemble that would be exported now."""
        return self.weights or self.fallback_weights

    def add_trial(
        self, trial: Trial, stage: FeatureStage, fold_time_limit: float = 0, name: str | None = None
    ) -> TrialRecord:
        """Return the record of a trial, which is created if the trial is new.

        Args:
            trial: The trial.
            stage: The stage stored under `trial.stage_key`.
            fold_time_limit: The seconds allocated to each fold.
            name: The display name. By default, the model's name and a number.
        """
        if trial.key not in self.records:
            self._trial_counts[trial.model] += 1
            name = name or f"{trial.model}-{self._trial_counts[trial.model]}"
            folds = [
                fold for fold in range(len(self.split.folds)) if len(stage.get_fold(self.split, fold).train)
            ]
            folds = folds[::-1] if self.split.forward else folds
            self.records[trial.key] = TrialRecord(trial, name, stage, folds, fold_time_limit)
        return self.records[trial.key]

    def start_fold(self, record: TrialRecord, fold: int) -> None:
        """Record that `fold` of `record` has been given to a job."""
        _update_record(record, started_folds=record.started_folds | {fold})

    def add_result(self, record: TrialRecord, result: FoldResult) -> None:
        """Add `result` to `record`. After its last fold, the trial is done and may join the ensemble."""
        self.start_fold(record, result.fold)
        _update_record(record, results={**record.results, result.fold: result})
        is_complete = record.status in ("unfinished", "done") and record.finished_folds == record.folds
        if is_complete and result.fold in self._list_averaged_folds(record):
            _update_record(record, status="done", predictions=self.compute_predictions(record))
            if self._baseline_predictions is None:
                self._baseline_predictions = record.predictions
            self.set_relative_loss(
                record, self.compute_relative_loss(record.predictions, self._comparison_rows)
            )
            self._update_ensemble(record)

    def set_relative_loss(self, record: TrialRecord, relative_loss: float) -> None:
        """Set the `relative_loss` of `record`, which the sampler also uses for a pruned trial."""
        _update_record(record, relative_loss=relative_loss)

    def mark_passed_pruning(self, record: TrialRecord) -> None:
        """Exempt `record` from further pruning."""
        _update_record(record, passed_pruning=True)

    def mark_failed(self, record: TrialRecord, reason: str) -> None:
        """Record that a job of `record` failed for `reason`. A trial whose refit fails stays done."""
        _update_record(
            record, status="failed" if record.status == "unfinished" else record.status, note=reason
        )

    def drop_trials(self, records: Collection[TrialRecord], reason: str) -> None:
        """Give `records` the status "dropped", with `reason` as their note."""
        for record in records:
            _update_record(record, status="dropped", note=reason)

    def freeze_trials(self, keys: Collection[str]) -> None:
        """Give the trials with `keys` no repeat or optional refit, since a saved stack reads their scores."""
        self._frozen_keys = keys

    def plan_optional_stack(self) -> None:
        """Plan a second level, which is exported only if it beats the first."""
        self._level_count = 2

    def start_stack_level(self) -> None:
        """Drop the unfinished trials, and start the next level with an empty ensemble."""
        self.drop_trials(self.get_trials("unfinished"), "its level ran out of time")
        self.fallback_weights = {} if self.is_stack_forced else self.weights
        self.level += 1
        self.weights = {}
        self.ensemble_predictions = None

    def revert_stack_level(self, reason: str) -> None:
        """Drop the optional level's trials for `reason`, and restore the ensemble of the level below."""
        self.drop_trials(self.get_trials("done", self.level), reason)
        self.level -= 1
        self.weights = self.fallback_weights

    def get_trials(self, status: TrialStatus, level: int | None = None) -> list[TrialRecord]:
        """Return the trials that have `status`, at stack `level` or by default at any."""
        return [
            record
            for record in self.records.values()
            if record.status == status and level in (None, record.stage.level)
        ]

    def get_top_trials(self) -> list[TrialRecord]:
        """Return the ensemble's members by descending weight, and before a forced level the next best."""
        members = sorted(self.weights, key=self.weights.__getitem__, reverse=True)
        if not (self.remaining_level_count and self.is_stack_forced):
            return members
        others = sorted(self.get_trials("done", self.level), key=lambda record: record.relative_loss)
        return list(dict.fromkeys(members + others))[:MAX_STACK_MEMBERS]

    def get_pending_refits(self) -> list[TrialRecord]:
        """Return the latest student and the top trials that need a refit which has not started."""
        records = self.get_top_trials() if self.uses_refit else self._list_oversized_members()
        students = [record for record in self.get_trials("done") if record.trial.is_student]
        records = list(dict.fromkeys(students[-1:] + records))
        return [record for record in records if self.split.refit_fold not in record.started_folds]

    def get_exported_folds(self, record: TrialRecord) -> list[int]:
        """Return the folds of `record` whose models the bundle would average."""
        refit = record.results.get(self.split.refit_fold)
        if self.uses_refit:
            return [refit.fold] if refit else record.folds[:1]
        if _is_complete_refit(refit):
            return [self.split.refit_fold]
        extras = [
            fold for fold in self.split.extra_refit_folds if _is_complete_refit(record.results.get(fold))
        ]
        return self._list_averaged_folds(record) + extras

    def list_refinable_members(self) -> list[TrialRecord]:
        """Return the members that may get a repeat or an optional refit."""
        # Quantiles read the variance between folds, so all members need the same ones.
        if self.uses_refit or self.level > 1 or self.examples.task.quantiles:
            return []
        return [
            record
            for record in self.weights
            if not record.trial.is_pilot
            and record.trial.key not in self._frozen_keys
            and self.split.refit_fold not in record.started_folds
        ]

    def count_bytes(self, records: Collection[TrialRecord]) -> int:
        """Return the size of the models that a bundle of `records` would hold."""
        return sum(
            len(self.get_exported_folds(record)) * record.cost.byte_count
            for record in self.list_with_dependencies(records)
        )

    def list_with_dependencies(self, records: Collection[TrialRecord]) -> list[TrialRecord]:
        """Return `records`, preceded by the trials of lower stack levels that they read."""
        members = [self.records[key] for record in records for key in record.stage.member_keys]
        return list(dict.fromkeys([*(self.list_with_dependencies(members) if members else ()), *records]))

    def compute_parity_predictions(self, record: TrialRecord) -> Array:
        """Return the predictions of `record` for the parity rows, averaged over folds as the bundle will."""
        return np.mean(
            [record.results[fold].parity_predictions for fold in self.get_exported_folds(record)], axis=0
        )

    def compute_score(self, predictions: Array, rows: Array | None = None) -> float:
        """Return the metric of `predictions` [examples, width] on `rows`, by default a tuning sample."""
        rows = self._comparison_rows if rows is None else rows
        return self.examples.judge(rows)(predictions[rows, : self.examples.width].astype(float))

    def compute_relative_loss(self, predictions: Array, rows: Array) -> float:
        """Return the loss of `predictions` [examples, width] on `rows`, relative to the first trial's."""
        loss = make_objective(self.examples, rows)
        width = self.examples.width
        baseline = self._baseline_predictions
        assert baseline is not None
        return 1 - compute_gain(loss(predictions[rows, :width]), loss(baseline[rows, :width]))

    def compute_predictions(self, record: TrialRecord) -> Array:
        """Return the out-of-fold predictions of `record` so far, [examples, width + hidden factors].

        An example has NaN if no finished fold validates it, and the mean if several do.
        """
        width = self.examples.width
        column_count = record.results[record.finished_folds[0]].valid_predictions.shape[1]
        total = np.zeros((len(self.examples), column_count))
        count = np.zeros(len(self.examples))
        for fold in self._list_averaged_folds(record):
            rows = self.split.get_fold(fold).valid
            total[rows] += record.results[fold].valid_predictions
            count[rows] += 1
        predictions = total / np.where(count, count, np.nan)[:, None]
        if record.stage.member_keys:
            # A stack has no training rows in the first forward fold, so its members' mean is used there.
            members = [self.records[key].predictions[count == 0, :width] for key in record.stage.member_keys]
            predictions[count == 0] = 0
            predictions[count == 0, :width] = np.mean(members, axis=0)
        return predictions

    def _list_averaged_folds(self, record: TrialRecord) -> list[int]:
        """Return the finished folds of `record`, followed by those of its complete repeats."""
        repeats = [folds for folds in self.split.list_repeats() if record.results.keys() >= set(folds)]
        return [*record.finished_folds, *chain.from_iterable(repeats)]

    def _list_oversized_members(self) -> list[TrialRecord]:
        """Return the largest members, as many as must become one model each to meet `max_bytes`."""
        sizes = {record: self.count_bytes([record]) for record in self.list_refinable_members()}
        excess = (
            sum(
                self.count_bytes([record])
                if self.split.refit_fold not in record.started_folds
                else record.cost.byte_count
                for record in self.weights
            )
            - self.max_bytes
        )
        members = []
        for record in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if excess > 0 and sizes[record] > MIN_REFITTED_BYTES:
                members.append(record)
                excess -= sizes[record] - self.split.compute_refit_ratio(0) * record.cost.byte_count
        return members

    def _update_ensemble(self, new_record: TrialRecord) -> None:
        width = self.examples.width
        candidates = list(dict.fromkeys([*self.weights, new_record]))
        predictions = np.stack([record.predictions[self._comparison_rows, :width] for record in candidates])
        weights = fit_greedy_weights(predictions, self._loss, steps=16)
        self.weights = {record: weight for record, weight in zip(candidates, weights, strict=True) if weight}
        self.ensemble_predictions = np.sum(
            [float(weight) * record.predictions[:, :width] for record, weight in self.weights.items()], 0
        )


def _is_complete_refit(result: FoldResult | None) -> bool:
    if result is None:
        return False
    return (result.rounds or math.inf) >= MIN_REFIT_ROUND_FRACTION * (result.requested_rounds or 0)


def _update_record(record: TrialRecord, **changes: object) -> None:
    """Bypass `frozen`, which makes any assignment outside this module an error."""
    vars(record).update(changes)
