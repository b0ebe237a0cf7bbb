"""Divides the run's time between trials, refits, stack levels and the export."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, override

from podium.engine.search.cost_model import CostModel
from podium.engine.search.leaderboard import Leaderboard, TrialRecord
from podium.engine.training.trial import Trial

MIN_FOLD_SECONDS = 0.25
MIN_FIRST_FOLD_SECONDS = 0.05
GRACE_SECONDS = 4.0
"""For imports and encoding, which precede a job's own time limit."""
FORCED_LEVEL_FRACTION = 0.2
"""The fraction of the budget reserved for each higher level of a forced stack."""
OPTIONAL_LEVEL_FRACTION = 0.08
MIN_OPTIONAL_LEVEL_SECONDS = 4
OPTIONAL_REFIT_MARGIN = 1.6
"""An optional refit replaces validated models, so its deadline must not shorten it."""


class TimeBudget(Protocol):
    """Allocates time to the planner's jobs. Deadlines are readings of `clock`; durations are seconds.

    Attributes:
        total_seconds: The run's budget.
        clock: Returns the current time. It is the only clock that the planner reads.
        parallel_job_count: How many folds of the current stage can run at once. The planner sets it.
    """

    total_seconds: float
    clock: Callable[[], float]
    parallel_job_count: int

    def get_training_deadline(self) -> float:
        """Return the time at which training must end for the current ensemble to be exported in time."""

    def get_hard_deadline(self) -> float:
        """Return the time at which running jobs are killed."""

    def get_search_seconds(self) -> float:
        """Return the time left for trials at the current stack level. It may be negative."""

    def get_export_seconds(self) -> float:
        """Return the time that the export may take, if it starts now."""

    def get_available_fold_seconds(self) -> float:
        """Return the time that each fold of a new trial could have, after the unfinished trials' folds."""

    def allocate_fold_seconds(self, trial: Trial) -> float:
        """Return the time limit of each fold of the new `trial`."""

    def get_next_fold_seconds(self, record: TrialRecord) -> float:
        """Return the time limit of the next fold of `record`. The fold starts only if it is positive."""

    def allocate_refit_seconds(self, record: TrialRecord) -> float | None:
        """Return the time limit for a refit of `record`, or None if it would not finish."""

    def compute_timeout(self, time_limit: float) -> float:
        """Return the time after which a job that was given `time_limit` is killed."""

    def has_time_for_stack(self) -> bool:
        """Return whether an optional stack level fits in the remaining time."""


@dataclass
class ReservingTimeBudget(TimeBudget):
    """Reserves time for the export, refits and later stack levels, and gives trials the rest.

    Attributes:
        leaderboard: Supplies the running ensemble and the unfinished trials.
        cost_model: Estimates the export time.
        total_seconds: The run's budget.
        deadline: The reading of `clock` at which the budget ends.
        clock: Returns the current time in seconds.
        parallel_job_count: How many folds can run at once.
    """

    leaderboard: Leaderboard
    cost_model: CostModel
    total_seconds: float
    deadline: float
    clock: Callable[[], float]
    parallel_job_count: int = 1

    @override
    def get_training_deadline(self) -> float:
        return self.deadline - self.cost_model.estimate_export_seconds(self.leaderboard.exportable_weights)

    @override
    def get_hard_deadline(self) -> float:
        # Until a model has finished, training may use most of the allowed overrun, or the run would fail.
        has_model = bool(self.leaderboard.exportable_weights)
        margin = 0.3 + 0.03 * self.total_seconds if has_model else 1.2 + 0.08 * self.total_seconds
        return self.get_training_deadline() + margin

    @override
    def get_search_seconds(self) -> float:
        leaderboard = self.leaderboard
        if not leaderboard.exportable_weights:
            return self.get_hard_deadline() - self.clock() - 0.3
        refits = [self._estimate_refit_seconds(record) for record in leaderboard.get_pending_refits()]
        refit_seconds = max(sum(refits) / self.parallel_job_count, *refits, 0)
        level_fraction = FORCED_LEVEL_FRACTION if leaderboard.is_stack_forced else OPTIONAL_LEVEL_FRACTION
        stack_seconds = leaderboard.remaining_level_count * level_fraction * self.total_seconds
        return self.get_training_deadline() - refit_seconds - stack_seconds - self.clock()

    @override
    def get_export_seconds(self) -> float:
        remaining_seconds = self.deadline + 0.05 * self.total_seconds + 1 - self.clock()
        return max(remaining_seconds, self.cost_model.estimate_export_seconds(self.leaderboard.weights))

    @override
    def get_available_fold_seconds(self) -> float:
        committed_seconds = sum(
            record.fold_seconds * (len(record.folds) - len(record.finished_folds) - 0.5)
            for record in self.leaderboard.get_trials("unfinished")
        )
        job_seconds = self.get_search_seconds() * self.parallel_job_count - committed_seconds
        return job_seconds / max(self._fits_per_trial, self.parallel_job_count)

    @override
    def allocate_fold_seconds(self, trial: Trial) -> float:
        requested = (
            trial.budget_fraction * self.total_seconds * self.parallel_job_count / self._fits_per_trial
        )
        return max(min(requested, 0.8 * self.get_available_fold_seconds()), MIN_FOLD_SECONDS)

    @override
    def get_next_fold_seconds(self, record: TrialRecord) -> float:
        # A fold that may get the trial pruned runs alone.
        serial_count = 0 if record.passed_pruning else 1
        parallel_count = len(record.unstarted_folds) - serial_count
        batch_count = serial_count + math.ceil(parallel_count / self.parallel_job_count)
        seconds = 0.85 * self.get_search_seconds() / batch_count
        if not self.leaderboard.exportable_weights and record.results:
            # The first model must finish, so its folds give up the time that they take beyond their limit.
            overhead = max(result.overhead_seconds for result in record.results.values())
            seconds = max(seconds - overhead, min(seconds, MIN_FIRST_FOLD_SECONDS))
        return min(record.fold_time_limit, seconds)

    @override
    def allocate_refit_seconds(self, record: TrialRecord) -> float | None:
        remaining_seconds = self.get_hard_deadline() - self.clock()
        return (
            0.9 * remaining_seconds
            if self._estimate_refit_seconds(record) < 1.2 * remaining_seconds
            else None
        )

    @override
    def compute_timeout(self, time_limit: float) -> float:
        return 1.5 * time_limit + GRACE_SECONDS + 0.05 * self.total_seconds

    @override
    def has_time_for_stack(self) -> bool:
        return (
            MIN_OPTIONAL_LEVEL_SECONDS
            <= OPTIONAL_LEVEL_FRACTION * self.total_seconds
            < self.get_search_seconds()
        )

    @property
    def _fits_per_trial(self) -> int:
        return len(self.leaderboard.split.folds) + self.leaderboard.uses_refit

    def _estimate_refit_seconds(self, record: TrialRecord) -> float:
        fold = record.folds[0]
        row_ratio = self.leaderboard.split.compute_refit_ratio(fold)
        margin = 1.1 if self.leaderboard.uses_refit else OPTIONAL_REFIT_MARGIN
        return margin * row_ratio * record.results[fold].seconds + MIN_FOLD_SECONDS
