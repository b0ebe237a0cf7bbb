"""Creates the jobs of the operators that run beside the models."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from podium.engine.context.feature_stage import FeatureStage
from podium.engine.context.job import Job
from podium.engine.context.job_limits import JobLimits
from podium.engine.context.run_context import RunContext
from podium.engine.context.training_cost import estimate_trial_seconds
from podium.engine.execution.resources import MAX_JOB_THREADS, ResourcePool
from podium.engine.features.operators import PREPARATION_STAGE
from podium.engine.features.pipeline import FeaturePipeline
from podium.engine.search.job_tracker import JobTracker, check_import_error
from podium.engine.search.leaderboard import Leaderboard
from podium.engine.search.progress import Progress
from podium.engine.search.time_budget import MIN_FOLD_SECONDS, TimeBudget
from podium.folds import Fold

MIN_FEATURE_SEARCH_SECONDS = 2
MIN_SEARCH_FIT_COUNT = 4
"""A search needs about this many screening fits to accept its first feature."""
SEARCH_SAMPLE_ROWS = 30_000
BASELINE_COST_RATIO = 1.5
"""The cost of a baseline, relative to the short trial of `estimate_trial_seconds`."""


class OperatorLauncher:
    """Runs the pending operators one at a time, and skips those that fail or have no time.

    Args:
        context: The run's store and plugins.
        leaderboard: Supplies the cost of a trial.
        pipeline: Supplies the pending operators.
        pool: The workers, cores and memory.
        progress: Receives messages.
        tracker: Counts the jobs.
        time_budget: Allocates time.
        on_stage: Receives each new stage, and adds it to `pipeline`.

    Attributes:
        is_running: Whether an operator's job is running.
    """

    def __init__(
        self,
        context: RunContext,
        leaderboard: Leaderboard,
        pipeline: FeaturePipeline,
        pool: ResourcePool,
        progress: Progress,
        *,
        tracker: JobTracker,
        time_budget: TimeBudget,
        on_stage: Callable[[FeatureStage], None],
    ) -> None:
        self._context = context
        self._leaderboard = leaderboard
        self._pipeline = pipeline
        self._pool = pool
        self._progress = progress
        self._tracker = tracker
        self._budget = time_budget
        self._on_stage = on_stage
        self.is_running = False

    def start_operator(self) -> Job | None:
        """Return the job of the next pending operator, or skip it and return None if it has no time."""
        pipeline = self._pipeline
        name, operator = next(iter(pipeline.pending_operators.items()))
        prepares_columns = operator.stage == PREPARATION_STAGE
        seconds = min(operator.share * self._budget.total_seconds, 0.6 * self._budget.get_search_seconds())
        if not prepares_columns and self._is_optional(name):
            seconds = min(seconds, self._compute_spare_seconds())
        if seconds < (MIN_FOLD_SECONDS if prepares_columns else self._estimate_min_search_seconds()):
            pipeline.skip_operator(name)
            self._progress.print_message(f"Features: no time for {name}")
            return None
        self.is_running = True
        # Trials wait for prepared columns, so their operator gets every core and the longest timeout.
        threads = self._pool.cores if prepares_columns else 1
        # With `trials`, the result must not depend on the core count or on timing.
        shares_cores = not prepares_columns and pipeline.latest_stage.known.examples.task.trials is None
        if shares_cores:
            threads = int(min(max(self._pool.cores * operator.share, 1), MAX_JOB_THREADS))
        limits = JobLimits(seconds, self._pool.local_memory, threads)

        def rebuild_function(thread_count: int) -> Callable[[RunContext], object]:
            return pipeline.create_job(name, replace(limits, threads=thread_count)).function

        job = replace(
            pipeline.create_job(name, limits),
            on_result=self._handle_stage,
            on_error=partial(self._handle_operator_error, name),
            # A baseline trains beside the preparation, so that the run has a model if that fails.
            threads=1 if prepares_columns else threads,
            rebuild_function=rebuild_function if shares_cores else None,
        )
        return self._tracker.track_job(job, self._budget.total_seconds if prepares_columns else seconds)

    def _is_optional(self, name: str) -> bool:
        """Return whether neither the task nor a model asks for the features of the operator `name`."""
        task = self._leaderboard.examples.task
        models = self._context.registry.all("models", task.kind).values()
        is_needed = name in (task.operators or ()) or any(model.needs == name for model in models)
        return task.trials is None and not is_needed

    def _compute_spare_seconds(self) -> float:
        """Return the CPU time beyond a baseline, its retry on new features, and one other trial."""
        leaderboard = self._leaderboard
        stage = self._pipeline.latest_stage
        split = leaderboard.split
        records = [
            record
            for record in leaderboard.records.values()
            if record.stage.data_version == stage.data_version and not record.trial.is_pilot
        ]
        if leader := next((record for record in leaderboard.get_top_trials() if record in records), None):
            fold_seconds = leader.fold_seconds
        else:
            feature_count = len(stage.known.features)
            short_seconds = estimate_trial_seconds(stage.known.examples, split.folds, feature_count)
            fold_seconds = BASELINE_COST_RATIO * short_seconds / len(split.folds)
        spare_seconds = self._budget.get_available_fold_seconds() - (2 if records else 3) * fold_seconds
        return spare_seconds * (len(split.folds) + leaderboard.uses_refit)

    def _estimate_min_search_seconds(self) -> float:
        """Return the least useful time for a search, whose screening models have trees for each class."""
        known = self._pipeline.latest_stage.known
        if known.examples.width == 1:
            return MIN_FEATURE_SEARCH_SECONDS
        fold = self._context.split.folds[0]
        sample = Fold(fold.train[:SEARCH_SAMPLE_ROWS], fold.valid)
        fit_seconds = estimate_trial_seconds(known.examples, [sample], len(known.features))
        return max(MIN_SEARCH_FIT_COUNT * fit_seconds, MIN_FEATURE_SEARCH_SECONDS)

    def _handle_stage(self, stage: FeatureStage) -> None:
        self.is_running = False
        self._on_stage(stage)

    def _handle_operator_error(self, name: str, error: BaseException) -> None:
        check_import_error(self._context.registry, "operators", name, error)
        self.is_running = False
        self._pipeline.skip_operator(name)
        origin = self._context.registry.entries["operators"][name].origin
        self._progress.log_error(f"Operator {name} failed, and is left out (plugin {origin})", error)
