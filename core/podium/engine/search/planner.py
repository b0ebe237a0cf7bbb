"""Chooses the next job whenever a worker is idle."""

import logging
from functools import partial
from typing import override

import numpy as np

from podium.engine.context.feature_stage import FeatureStage
from podium.engine.context.job import Job
from podium.engine.context.job_limits import JobLimits
from podium.engine.context.run_context import RunContext
from podium.engine.execution.resources import ResourcePool
from podium.engine.execution.scheduler import JobSource
from podium.engine.features.data_checks import collect_warnings
from podium.engine.features.pipeline import FeaturePipeline
from podium.engine.search.cost_model import CostModel
from podium.engine.search.distillation import Distiller
from podium.engine.search.fold_launcher import FoldLauncher
from podium.engine.search.job_tracker import JobTracker
from podium.engine.search.leaderboard import Leaderboard, TrialRecord
from podium.engine.search.notices import list_serving_warnings
from podium.engine.search.operator_launcher import OperatorLauncher
from podium.engine.search.pilot import PilotPlanner
from podium.engine.search.progress import Progress
from podium.engine.search.pruner import Pruner
from podium.engine.search.refinement import MemberRefiner
from podium.engine.search.stacking import (
    can_add_optional_stack,
    check_forced_stack,
    create_stack_stage,
    evaluate_optional_stack,
    list_accepted_stack_members,
)
from podium.engine.search.time_budget import MIN_FOLD_SECONDS, TimeBudget
from podium.engine.search.trial_queue import BASELINE_PRIORITY, SCALING_PRIORITY, TrialQueue
from podium.engine.training.encoding import estimate_fold_memory
from podium.engine.training.trial import RESULT_KEY_PREFIX, Trial
from podium.errors import BudgetError, InputError, PodiumError
from podium.events import EventDispatcher
from podium.samplers import Sampler

logger = logging.getLogger("podium")

DATA_CHECK_FRACTION = 0.03
RETRY_TIME_MARGIN = 1.25


class Planner(JobSource):
    """Schedules data checks, operators, the folds of unfinished trials, new trials and refits, in that order.

    Args:
        context: The run's store and plugins.
        leaderboard: Receives all changes of trial state.
        pipeline: The feature stages, which the planner extends.
        pool: The workers, cores and memory.
        progress: Receives messages.
        sampler: Proposes settings beyond the models' portfolios.
        pruner: Stops trials after their first folds.
        time_budget: Allocates time, and supplies the clock.
        cost_model: Profiles each new feature stage.
        distiller: Proposes students, in a run with a latency limit.
        events: Receives the end of each trial.

    Attributes:
        queue: The untried trials.
        warnings: The findings of the data checks, and the plugins' code that cannot be served.
    """

    def __init__(
        self,
        context: RunContext,
        leaderboard: Leaderboard,
        pipeline: FeaturePipeline,
        pool: ResourcePool,
        progress: Progress,
        *,
        sampler: Sampler,
        pruner: Pruner,
        time_budget: TimeBudget,
        cost_model: CostModel,
        distiller: Distiller | None = None,
        events: EventDispatcher | None = None,
    ) -> None:
        check_forced_stack(leaderboard)
        self.queue = TrialQueue(leaderboard, context.registry, sampler)
        self.warnings: list[str] = []
        self._context = context
        self._leaderboard = leaderboard
        self._pipeline = pipeline
        self._pool = pool
        self._progress = progress
        self._budget = time_budget
        self._cost_model = cost_model
        self._distiller = distiller
        self._max_trials = leaderboard.examples.task.trials
        self._tracker = JobTracker(time_budget)
        self._refiner = MemberRefiner(leaderboard, time_budget, context.registry)
        self._pilot = PilotPlanner(
            leaderboard, context.registry, time_budget, 1 if pool.cluster else pool.cores
        )
        self._folds = FoldLauncher(
            context,
            leaderboard,
            pool,
            progress,
            tracker=self._tracker,
            pruner=pruner,
            time_budget=time_budget,
            pilot=self._pilot,
            events=events,
        )
        self._operators = OperatorLauncher(
            context,
            leaderboard,
            pipeline,
            pool,
            progress,
            tracker=self._tracker,
            time_budget=time_budget,
            on_stage=self._handle_stage,
        )
        self._has_started_checks = False
        self._is_level_closed = False
        self._set_stage(pipeline.latest_key, pipeline.latest_stage)

    def resume_jobs(self) -> None:
        """Load the stages and fold results that an earlier command saved in the store."""
        store = self._context.store
        for name in list(self._pipeline.pending_operators):
            if (key := self._pipeline.compute_next_key(name)) in store:
                self._handle_stage(store.get(key))
        results = [store.get(key) for key in store.list_keys(RESULT_KEY_PREFIX)]
        for result in results:
            if stage := self._pipeline.stages.get(result.trial.stage_key):
                self._folds.handle_fold_result(self._add_trial(result.trial, stage), result)
        self._leaderboard.freeze_trials(list_accepted_stack_members(self._context))
        if results:
            self._progress.print_message(f"Resumed {len(results)} finished jobs")

    @override
    def get_next_job(self) -> Job | None:
        if not self._has_started_checks and not self._should_delay_checks():
            return self._start_checks()
        if not self._is_level_closed:
            if (
                job := self._start_operator()
                or self._folds.start_pending_fold()
                or self._start_refinement()
                or self._start_student()
                or self._start_trial()
                or self._start_student(is_search_over=not self._tracker.active_count)
            ):
                return job
            self._is_level_closed = self._budget.get_search_seconds() <= 0 or not self._tracker.active_count
        if not self._is_level_closed:
            return None
        if job := self._folds.start_refit():
            return job
        return self.get_next_job() if not self._tracker.active_count and self._start_stack_level() else None

    @override
    def should_continue(self, running_labels: list[str]) -> bool:
        self._progress.update_bar(running_labels)
        self._cost_model.profile_stage(self._pipeline.latest_stage)
        return self._budget.clock() < self._budget.get_hard_deadline()

    def finish_search(self) -> None:
        """Accept or revert an optional stack level. The leaderboard is final afterwards.

        Raises:
            BudgetError: No trial finished in time.
            InputError: No model applies to the task.
            PodiumError: Every trial failed.
        """
        leaderboard = self._leaderboard
        if leaderboard.get_trials("done"):
            evaluate_optional_stack(leaderboard, self._context)
            return
        unfinished = leaderboard.get_trials("unfinished")
        if unfinished or (not leaderboard.records and self.queue.portfolio):
            budget = self._budget.total_seconds
            finished_count = max((len(record.finished_folds) for record in unfinished), default=0)
            required = max(2 * budget, 1.3 * budget * len(leaderboard.split.folds) / (finished_count + 1), 5)
            raise BudgetError(
                f"No model finished in budget={budget:g} s. Give a budget of about {required:.0f} s: "
                "the same command resumes the finished jobs."
            )
        reasons = {record.name: record.note for record in leaderboard.records.values()}
        details = "; ".join(
            f"{name}: {reason}" for name, reason in (reasons | self.queue.inapplicable_models).items()
        )
        error_type = PodiumError if leaderboard.records else InputError
        raise error_type(f"No model could be trained. {details}")

    def _set_stage(self, key: str, stage: FeatureStage) -> None:
        self.queue.set_stage(key, stage, self._pipeline.applied_operators)
        for warning in list_serving_warnings(stage.known.examples, self.queue.models, self._context.registry):
            if warning not in self.warnings:
                self.warnings.append(warning)
                logger.warning("%s", warning)
        split = self._leaderboard.split
        memory = max(estimate_fold_memory(stage, split, fold) for fold in range(len(split.folds)))
        self._budget.parallel_job_count = self._pool.count_parallel_jobs(memory)

    def _should_delay_checks(self) -> bool:
        """Return whether the checks wait for the first model, which they do if only one job can run."""
        return len(self._pool.workers) == 1 and self._max_trials is None and not self._leaderboard.weights

    def _start_checks(self) -> Job:
        def report_warnings(warnings: list[str]) -> None:
            self.warnings += warnings
            for warning in warnings:
                self._progress.print_message(f"Check: {warning}")

        self._has_started_checks = True
        seconds = DATA_CHECK_FRACTION * self._budget.total_seconds
        function = partial(collect_warnings, JobLimits(seconds, self._pool.local_memory))
        on_error = partial(self._progress.log_error, "The checks failed")
        return Job(
            "checks", "checks", function, report_warnings, on_error, self._budget.compute_timeout(seconds)
        )

    def _start_operator(self) -> Job | None:
        while self._pipeline.pending_operators and not (
            self._operators.is_running or self._should_train_first() or self._is_operator_deferred()
        ):
            if job := self._operators.start_operator():
                return job
        return None

    def _is_operator_deferred(self) -> bool:
        """Return whether the next operator waits for recipes with a lower rank than its own."""
        examples = self._pipeline.latest_stage.known.examples
        rank = next(iter(self._pipeline.pending_operators.values())).select_rank(examples)
        return rank is not None and self._max_trials is None and self.queue.has_recipes(rank)

    def _should_train_first(self) -> bool:
        """Return whether operators must wait, which they do for the baselines if only one job can run."""
        leaderboard = self._leaderboard
        if self._pilot.precedes_baseline and not self._pipeline.is_preparing:
            return True
        is_serial = self._budget.parallel_job_count == 1
        if (self._tracker.active_count and not is_serial) or self._max_trials is not None:
            return False
        if leaderboard.get_trials("unfinished") and (is_serial or not leaderboard.weights):
            return True
        if not self._pipeline.latest_stage.known.features:
            return False
        needs_baseline = (is_serial and not self._pipeline.is_preparing) or not leaderboard.records
        return needs_baseline and self.queue.has_recipes(BASELINE_PRIORITY)

    def _handle_stage(self, stage: FeatureStage) -> None:
        previous = self._pipeline.latest_stage
        self._pipeline.add_stage(stage)
        added_count = len(stage.known.features) - len(previous.known.features)
        self._progress.print_message(f"Features: {stage.name} added {added_count}")
        self._set_stage(self._pipeline.latest_key, stage)
        if stage.data_version > previous.data_version and self._leaderboard.weights:
            self._leaderboard.drop_trials(
                self._leaderboard.get_trials("unfinished"), "better features arrived"
            )
        elif added_count:
            self.queue.retry_top_trials()

    def _start_refinement(self) -> Job | None:
        """Start a member's optional refit or a fold of a repeat, near the end of the search."""
        if self._max_trials is not None or not self._refiner.is_due():
            return None
        if job := self._folds.start_refit():
            return job
        choice = self._refiner.choose_fold(has_recipes=self.queue.has_recipes(SCALING_PRIORITY))
        return self._folds.start_fold(*choice) if choice else None

    def _start_student(self, *, is_search_over: bool = False) -> Job | None:
        proposal = self._distiller.propose_student(is_search_over=is_search_over) if self._distiller else None
        if proposal is None:
            return None
        record = self._add_trial(*proposal)
        return self._folds.start_fold(record, record.folds[0], record.fold_time_limit)

    def _start_trial(self) -> Job | None:
        leaderboard = self._leaderboard
        if self._pilot.is_running or not self._accepts_new_trials():
            return None
        # Remaining operators, and in most tasks recipes, are a better use of the time than a stack.
        if (
            not self._pipeline.pending_operators
            and can_add_optional_stack(leaderboard, self._context.store)
            and self._budget.has_time_for_stack()
            and (leaderboard.examples.prefers_stack or not self.queue.has_recipes(SCALING_PRIORITY))
        ):
            leaderboard.plan_optional_stack()
        is_first = not (leaderboard.get_trials("unfinished") or leaderboard.weights)
        available_seconds = self._budget.get_available_fold_seconds()
        for trial in self.queue.iterate_trials(available_seconds):
            if available_seconds > (0 if is_first else self._estimate_min_fold_seconds(trial)):
                stage = self._pipeline.stages.get(trial.stage_key, self.queue.stage)
                record = self._add_trial(self._pilot.adapt_trial(trial, self.queue), stage)
                if is_first:
                    leaderboard.mark_passed_pruning(record)
                return self._folds.start_fold(record, record.folds[0], record.fold_time_limit)
        return None

    def _accepts_new_trials(self) -> bool:
        trial_count = sum(
            record.stage.level == self._leaderboard.level and record.status != "failed"
            for record in self._leaderboard.records.values()
        )
        if self._max_trials is not None:
            # Waiting for all operators keeps the result independent of timing.
            return not self._pipeline.pending_operators and trial_count < self._max_trials
        # While columns are prepared, one baseline is enough, and it needs at least one feature.
        return not self._pipeline.is_preparing or (
            not trial_count and bool(self._pipeline.latest_stage.known.features)
        )

    def _add_trial(self, trial: Trial, stage: FeatureStage) -> TrialRecord:
        record = self._leaderboard.add_trial(trial, stage, self._budget.allocate_fold_seconds(trial))
        if trial.skips_pruning or self._max_trials is not None:
            self._leaderboard.mark_passed_pruning(record)
        return record

    def _estimate_min_fold_seconds(self, trial: Trial) -> float:
        """Return the shortest time limit with which a fold of `trial` is likely to be useful."""
        history = self.queue.get_history(trial.model)
        durations = [record.fold_seconds for record in history if record.results]
        if not durations:
            return 2 * MIN_FOLD_SECONDS
        if repeated := [
            record.fold_seconds
            for record in history
            if record.results and record.trial.recipe_hash == trial.recipe_hash
        ]:
            # With less time than before, a recipe would lose more than it gains from new features.
            return max(MIN_FOLD_SECONDS, RETRY_TIME_MARGIN * max(repeated))
        has_weight = any(record in self._leaderboard.weights for record in history)
        return max(MIN_FOLD_SECONDS, (0.6 if has_weight else 1) * float(np.median(durations)))

    def _start_stack_level(self) -> bool:
        """Start the next level, and return whether there is one."""
        leaderboard = self._leaderboard
        if not leaderboard.remaining_level_count or not (members := leaderboard.get_top_trials()):
            return False
        key, stage = create_stack_stage(members, leaderboard, self._pipeline, self._context.store)
        for name in list(self._pipeline.pending_operators):
            self._pipeline.skip_operator(name)
        leaderboard.start_stack_level()
        self._is_level_closed = False
        self._set_stage(key, stage)
        return True
