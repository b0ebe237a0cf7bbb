"""Creates the jobs of folds and refits, and applies their results to the leaderboard."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from podium.engine.context.job import Job
from podium.engine.context.job_limits import JobLimits
from podium.engine.context.run_context import RunContext
from podium.engine.context.training_cost import estimate_trial_seconds
from podium.engine.execution.resources import ResourcePool
from podium.engine.search.job_tracker import JobTracker, check_import_error
from podium.engine.search.leaderboard import Leaderboard, TrialRecord
from podium.engine.search.notices import report_trial_end
from podium.engine.search.pilot import PilotPlanner
from podium.engine.search.progress import Progress
from podium.engine.search.pruner import Pruner
from podium.engine.search.time_budget import TimeBudget
from podium.engine.training.encoding import estimate_fold_memory
from podium.engine.training.fold_job import FoldTrainer
from podium.engine.training.trial import FoldResult
from podium.events import EventDispatcher

MIN_THREADED_SECONDS = 0.4
"""A fold with a lower estimated cost runs no faster on several threads."""


class FoldLauncher:
    """Gives each fold its time, memory and threads.

    Args:
        context: The run's store and plugins.
        leaderboard: Receives the results.
        pool: The workers, cores and memory.
        progress: Receives messages.
        tracker: Counts the jobs.
        pruner: Stops trials after their first folds.
        time_budget: Allocates time.
        pilot: Limits the rows of a fold on large data.
        events: Receives the end of each trial.
    """

    def __init__(
        self,
        context: RunContext,
        leaderboard: Leaderboard,
        pool: ResourcePool,
        progress: Progress,
        *,
        tracker: JobTracker,
        pruner: Pruner,
        time_budget: TimeBudget,
        pilot: PilotPlanner,
        events: EventDispatcher | None,
    ) -> None:
        self._context = context
        self._leaderboard = leaderboard
        self._pool = pool
        self._progress = progress
        self._tracker = tracker
        self._pruner = pruner
        self._budget = time_budget
        self._pilot = pilot
        self._events = events

    def start_pending_fold(self) -> Job | None:
        """Return the job of the next fold of an unfinished trial, or None if none is ready and has time."""
        for record in self._leaderboard.get_trials("unfinished"):
            is_ready = record.unstarted_folds and (
                record.passed_pruning or record.started_folds <= record.results.keys()
            )
            if is_ready and (seconds := self._budget.get_next_fold_seconds(record)) > 0:
                return self.start_fold(record, record.unstarted_folds[0], seconds)
        return None

    def start_refit(self) -> Job | None:
        """Return the job that trains a member on all rows, or None if none is pending and has time."""
        split = self._leaderboard.split
        pending = self._leaderboard.get_pending_refits()
        for record in pending:
            if (seconds := self._budget.allocate_refit_seconds(record)) is not None:
                # No other job follows, so refits divide the idle cores. That depends on timing, which the
                # result of a run with `trials` must not.
                threads = (
                    self._pool.idle_core_count // len(pending)
                    if self._leaderboard.examples.task.trials is None
                    else 1
                )
                return self.start_fold(record, split.refit_fold, seconds, threads)
        return None

    def start_fold(self, record: TrialRecord, fold: int, seconds: float, min_threads: int = 1) -> Job:
        """Return the job of one fold, and record that it has started.

        Args:
            record: The trial.
            fold: The fold's index.
            seconds: The time limit.
            min_threads: A lower bound on the thread count.
        """
        limits = self._allocate_fold_limits(record, fold, seconds, min_threads)
        is_refit = not len(self._leaderboard.split.get_fold(fold).valid)
        rounds = self._estimate_refit_rounds(record) if is_refit else None
        trainer = FoldTrainer(record.trial, fold, limits, rounds, measures_export=not record.started_folds)
        self._leaderboard.start_fold(record, fold)
        fold_name = "refit" if is_refit else f"fold {fold + 1}"

        def rebuild_function(thread_count: int) -> FoldTrainer:
            return replace(trainer, limits=replace(limits, threads=thread_count))

        job = Job(
            key=record.trial.get_result_key(fold),
            label=f"{record.name} {fold_name}",
            function=trainer,
            on_result=partial(self.handle_fold_result, record),
            on_error=partial(self._handle_fold_error, record),
            input_keys=None if limits.cluster else record.trial.input_keys,
            memory=limits.memory,
            threads=limits.threads,
            rebuild_function=rebuild_function if self._gains_from_threads(record, fold) else None,
        )
        return self._tracker.track_job(job, math.inf if self._is_indispensable(record) else seconds)

    def handle_fold_result(self, record: TrialRecord, result: FoldResult) -> None:
        """Add `result` to `record`, and apply the pruner's decision."""
        leaderboard = self._leaderboard
        was_unfinished = record.status == "unfinished"
        leaderboard.add_result(record, result)
        if record.status == "unfinished" and not record.passed_pruning:
            decision = self._pruner.evaluate_trial(record, leaderboard)
            if decision.relative_loss is not None:
                leaderboard.set_relative_loss(record, decision.relative_loss)
            if decision.action == "prune":
                leaderboard.drop_trials([record], decision.reason)
            elif decision.action == "pass":
                leaderboard.mark_passed_pruning(record)
        if was_unfinished and record.status != "unfinished":
            self._progress.print_trial(record, leaderboard)
            report_trial_end(record, leaderboard, self._events)

    def _estimate_refit_rounds(self, record: TrialRecord) -> int:
        """Return the trees or epochs for all rows. They grow with the row count, but less than linearly."""
        split = self._leaderboard.split
        rounds = [
            (result.refit_rounds or result.rounds or 0) * split.compute_refit_ratio(result.fold) ** 0.5
            for result in map(record.results.__getitem__, record.folds)
        ]
        return math.ceil(np.mean(rounds))

    def _gains_from_threads(self, record: TrialRecord, fold: int) -> bool:
        """Return whether a fold may take idle cores. With `trials`, no result may depend on timing."""
        examples = self._leaderboard.examples
        rows = self._leaderboard.split.get_fold(fold)
        seconds = estimate_trial_seconds(examples, [rows], len(record.stage.known.features))
        return seconds >= MIN_THREADED_SECONDS and examples.task.trials is None and not record.trial.is_pilot

    def _is_indispensable(self, record: TrialRecord) -> bool:
        """Return whether `record` is the first trial of a built-in model, whose jobs then have no timeout.

        On a loaded machine its imports alone may exceed a timeout, and any other trial would be as slow.
        """
        is_built_in = self._context.registry.entries["models"][record.trial.model].is_built_in
        is_first = record is next(iter(self._leaderboard.records.values()))
        return is_built_in and is_first and not self._leaderboard.exportable_weights

    def _allocate_fold_limits(
        self, record: TrialRecord, fold: int, seconds: float, min_threads: int
    ) -> JobLimits:
        pool = self._pool
        required_memory = estimate_fold_memory(record.stage, self._leaderboard.split, fold)
        threads = max(pool.allocate_threads(required_memory), self._pilot.count_threads(record), min_threads)
        limits = JobLimits(
            seconds,
            pool.allocate_memory(required_memory),
            threads,
            max(self._budget.get_training_deadline(), self._budget.clock() + seconds),
        )
        # A fold too large for one Dask worker is coordinated from here, if its model can use them all.
        model = self._context.registry.get("models", record.trial.model)
        if pool.cluster and required_memory > limits.memory and model.distributes:
            return replace(limits, memory=max(pool.local_memory, limits.memory), cluster=pool.cluster)
        return replace(limits, max_rows=self._pilot.count_max_rows(record, seconds * threads))

    def _handle_fold_error(self, record: TrialRecord, error: BaseException) -> None:
        check_import_error(self._context.registry, "models", record.trial.model, error)
        was_unfinished = record.status == "unfinished"
        entry = self._context.registry.entries["models"][record.trial.model]
        subject = record.name if entry.is_built_in else f"{record.name} of plugin {entry.origin}"
        self._leaderboard.mark_failed(record, self._progress.log_error(f"{subject} failed", error))
        if was_unfinished:
            report_trial_end(record, self._leaderboard, self._events)
