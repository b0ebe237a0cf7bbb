"""`podium.run`: reads the task, searches or replays, exports the ensemble and writes the outputs."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from podium.arrays import count_rows
from podium.engine.artifacts import hashing, summary, writers
from podium.engine.artifacts.explanations import explain_sample, write_background
from podium.engine.artifacts.importance import compute_importance
from podium.engine.artifacts.intervals import build_interval_sections
from podium.engine.artifacts.ownership import BUNDLE_DIRECTORY, PLAN_FILE, list_output_names
from podium.engine.artifacts.plan import SavedPlan, get_plan_path
from podium.engine.artifacts.profile import write_profile
from podium.engine.artifacts.run_directory import RunDirectory
from podium.engine.context.feature_cache import FeatureCache, check_cache_directory
from podium.engine.context.feature_stage import FIRST_STAGE_KEY
from podium.engine.context.job_limits import JobLimits
from podium.engine.context.job_store import MATRIX_KEY_PREFIX, JobStore
from podium.engine.context.run_context import RunContext
from podium.engine.context.tree_kernels import KERNELS_KEY, prepare_run_kernels
from podium.engine.ensemble.methods import check_method
from podium.engine.execution.installation import start_import_check
from podium.engine.execution.resources import ResourcePool, acquire_pool
from podium.engine.execution.scheduler import run_scheduler
from podium.engine.export.graph import BundleBuilder
from podium.engine.export.latency import ExportResult, export_candidates, export_ensemble
from podium.engine.export.quantiles import estimate_quantile_seconds
from podium.engine.features.pipeline import FeaturePipeline
from podium.engine.features.settings import check_names, get_enabled
from podium.engine.first_stage import store_first_stage
from podium.engine.replay import replay_plan, warn_if_different
from podium.engine.search.cost_model import ExportCostModel
from podium.engine.search.distillation import Distiller
from podium.engine.search.leaderboard import Leaderboard
from podium.engine.search.planner import Planner
from podium.engine.search.progress import Progress, drop_repeated_warnings, open_progress
from podium.engine.search.pruner import EnsembleGainPruner
from podium.engine.search.sampler import TPESampler
from podium.engine.search.time_budget import ReservingTimeBudget
from podium.errors import BudgetError, InputError
from podium.events import EventDispatcher, RunStart, open_events
from podium.reading import cache_table
from podium.registry import discover, get_installed_registry
from podium.results import Result
from podium.schema import require_columns, to_rows
from podium.task import Task, load_task

DEFAULT_BUDGET = 60
MAX_BUDGET = 30 * 86_400
BUNDLE_BYTES_PER_MINUTE = 25e6
"""The size that the models of a bundle should stay within, for each minute of the budget."""
IMPORTANCE_FRACTION = 0.006
MAX_QUANTILE_FRACTION = 0.25
OUTDATED_REASON = "another version of Podium or of a plugin saved them"
MIN_TRAINING_SECONDS = 1.0
MIN_LONG_TEST_ROWS = 100_000
MIN_IMPORT_CHECK_BUDGET = 20
"""Importing every library takes seconds. A shorter run reports a broken one only when a job imports it."""


def run(
    task: Task | Path | str,
    budget: float | None = None,
    out: Path | str = "runs/latest",
    *,
    seed: int | None = None,
    cores: int | None = None,
    memory: float | str | None = None,
    cluster: str | None = None,
    cache: Path | str | None = None,
    max_latency: float | None = None,
    plan: Path | str | None = None,
    plugins: Iterable[object] = (),
    overwrite: bool = False,
    more: bool = False,
    quiet: bool = False,
    started: float | None = None,
) -> Result:
    """Train an ensemble for a task, and write the submission, bundle and report.

    An unfinished run in `out` is resumed. No input, and no file that Podium did not write, is ever replaced.

    Args:
        task: A task, or the path of its file or directory.
        budget: The time limit in seconds. By default, the task's `budget`, or 60.
        out: The output directory.
        seed: The random seed. By default 0, or with `more` the earlier run's.
        cores: The core count. By default, all that this process may use.
        memory: The memory limit, in bytes or as text such as "3GB". By default, the machine's.
        cluster: The address of a Dask scheduler whose workers train the folds.
        cache: A directory in which features are cached across runs.
        max_latency: The milliseconds that the bundle may take for one row.
        plan: An earlier run, or its plan.json, to replay with no time limit.
        plugins: Objects with hooks, used in addition to the installed plugins.
        overwrite: Whether to replace a finished run in `out`.
        more: Whether to continue the search of a finished run in `out`.
        quiet: Whether to print no progress.
        started: The `time.time()` from which the budget counts. By default, now.

    Returns:
        The scores and leaderboard, as written to result.json.

    Raises:
        InputError: An argument, the task or its data is invalid, or `out` cannot be used.
        BudgetError: No model can finish within `budget`.
    """
    start_time = started or time.time()
    out = Path(out)
    plugins = list(plugins)
    registry = discover(plugins) if plugins else get_installed_registry()
    task = load_task(task, registry)
    saved_plan = SavedPlan.read(Path(plan)) if plan else None
    if saved_plan:
        task = task.with_keys(**saved_plan.task_keys)
        seed = saved_plan.seed
        max_latency = saved_plan.max_latency_ms
    elif more and (out / PLAN_FILE).exists():
        task, seed, max_latency = SavedPlan.read(out).fill_options(task, seed, max_latency)
    seed = seed or 0
    budget = (task.budget or DEFAULT_BUDGET) if budget is None else budget
    _check_limits(budget, seed, cores, max_latency)
    check_names(task, registry)
    check_method(task.blend, registry)
    inputs = [source for source in task.iterate_sources() if isinstance(source, Path)]
    if plan:
        inputs.append(get_plan_path(Path(plan)))
    directory = RunDirectory(out, inputs)
    output_names = list_output_names(task.format, registry, stores_test=not isinstance(task.test, Path))
    if cache:
        outputs = [directory.work_directory, *(out / name for name in output_names)]
        check_cache_directory(Path(cache), [*inputs, *outputs])
    with (
        acquire_pool(cores, memory, cluster) as pool,
        directory.lock(output_names, may_replace=overwrite or more, remedy="--more or --overwrite"),
        open_progress(time.time, start_time, budget, quiet=quiet) as progress,
        open_events(RunStart(task, out, seed, budget), registry) as events,
        cache_table(task.test),
        drop_repeated_warnings(),
    ):
        for note in task.notes:
            progress.print_message(note)
        models = get_enabled("models", task, registry)
        import_check = start_import_check(models, pool.workers, is_full=budget >= MIN_IMPORT_CHECK_BUDGET)
        data_hash = hashing.compute_data_hash(task)
        if saved_plan and saved_plan.data_hash != data_hash:
            raise InputError(
                f"plan={plan} was made on other data: it expects data_hash {saved_plan.data_hash}, "
                f"got {data_hash}. Run without --plan."
            )
        if directory.has_outdated_jobs():
            progress.print_message(f"Ignoring the jobs in {directory.work_directory}: {OUTDATED_REASON}")
        work_hash = hashing.compute_work_hash(task, data_hash, seed, registry, saved_plan)
        store = directory.open_store(work_hash, overwrite=overwrite)
        feature_cache = None
        if cache:
            feature_hash = hashing.compute_feature_hash(task, data_hash, seed, registry)
            feature_cache = FeatureCache(
                JobStore(Path(cache).absolute()), hashing.compute_code_hash(), feature_hash
            )
            if outdated_count := feature_cache.count_outdated():
                progress.print_message(f"Ignoring {outdated_count} entries in {cache}: {OUTDATED_REASON}")
        context = RunContext(store, registry, seed, pool.map_function, feature_cache)
        limits = JobLimits(math.inf, pool.reading_memory, pool.cores, start_time + budget)
        store_first_stage(task, saved_plan.reading_limits if saved_plan else limits, context)
        runner = _Runner(task, context, directory, pool, progress, data_hash, max_latency)
        remaining_seconds = 0 if saved_plan or task.trials else start_time + budget - time.time()
        has_long_test = runner.test_frame is not None and len(runner.test_frame) >= MIN_LONG_TEST_ROWS
        prepare_run_kernels(
            context,
            remaining_seconds,
            needs_fast_trees=has_long_test or bool(max_latency or (saved_plan and saved_plan.uses_kernels)),
            has_latency_limit=max_latency is not None,
        )
        import_check.wait_for_imports()
        return events.end_run(runner.run_replay(saved_plan) if saved_plan else runner.run_search(events))


def _check_limits(budget: float, seed: int, cores: int | None, max_latency: float | None) -> None:
    limits = {
        "budget": (budget, 1e-9, MAX_BUDGET),
        "seed": (seed, 0, 2**32 - 1),
        "cores": (cores, 1, 1024),
        "max_latency": (max_latency, 1e-3, 1e6),
    }
    for name, (value, low, high) in limits.items():
        if value is not None and not low <= value <= high:
            raise InputError(f"{name} is {value}. It must be between {round(low, 3)} and {high:,}.")


class _Runner:
    """Assembles the engine's parts for one run, whose first stage is in the store."""

    def __init__(
        self,
        task: Task,
        context: RunContext,
        directory: RunDirectory,
        pool: ResourcePool,
        progress: Progress,
        data_hash: str,
        max_latency_ms: float | None,
    ) -> None:
        self.task = task
        self.context = context
        self.directory = directory
        self.pool = pool
        self.progress = progress
        self.data_hash = data_hash
        self.max_latency_ms = max_latency_ms
        stage = context.get_stage(FIRST_STAGE_KEY)
        examples = stage.known.examples
        self.test_frame = context.registry.get("domains", task.kind).test_rows(task)
        test_rows = None
        if self.test_frame is not None:
            # Errors in the test rows are reported before the budget is spent.
            require_columns(self.test_frame, [examples.answer.id])
            rows = to_rows(self.test_frame, [column for column in examples.inputs if not column.is_list])
            test_rows = rows if rows and count_rows(rows) else None
        answer = writers.resolve_answer(examples, self.test_frame, context.registry)
        # Saved jobs survive a change of `trials`, so the stored task may have an earlier value.
        examples = replace(examples, task=examples.task.model_copy(update={"trials": task.trials}))
        self.pipeline = FeaturePipeline(stage, context.registry)
        self.leaderboard = Leaderboard(
            examples,
            context.split,
            has_latency_limit=max_latency_ms is not None,
            max_bytes=BUNDLE_BYTES_PER_MINUTE * max(progress.budget / 60, 1),
        )
        self.importance_seconds = IMPORTANCE_FRACTION * min(progress.budget, 200)
        self.quantile_seconds = min(
            estimate_quantile_seconds(stage.known, context.split), MAX_QUANTILE_FRACTION * progress.budget
        )
        reserved_seconds = self.importance_seconds + self.quantile_seconds
        self.cost_model = ExportCostModel(self.leaderboard, pool.cores, test_rows, reserved_seconds)
        bundle_directory = directory.staging_directory / BUNDLE_DIRECTORY
        self.builder = BundleBuilder(
            context, self.leaderboard, bundle_directory, answer, test_rows, pool.cores
        )
        progress.end_phase("reading")
        progress.print_message(
            f"{len(examples):,} examples, {len(stage.known.features)} features, {examples.problem}, "
            f"{examples.metric.name}, {len(context.split.folds)} folds ({context.split.validator})"
        )

    def run_search(self, events: EventDispatcher) -> Result:
        progress = self.progress
        time_budget = ReservingTimeBudget(
            self.leaderboard,
            self.cost_model,
            progress.budget,
            progress.start_time + progress.budget,
            progress.clock,
        )
        distiller = None
        if self.max_latency_ms is not None:
            max_latency = self.max_latency_ms / 1000
            distiller = Distiller(
                self.leaderboard, self.context.registry, self.cost_model, time_budget, max_latency
            )
        planner = Planner(
            self.context,
            self.leaderboard,
            self.pipeline,
            self.pool,
            progress,
            sampler=TPESampler(),
            pruner=EnsembleGainPruner(),
            time_budget=time_budget,
            cost_model=self.cost_model,
            distiller=distiller,
            events=events,
        )
        self._check_budget()
        interrupted = False
        try:
            planner.resume_jobs()
            run_scheduler(planner, self.pool, self.context)
        except KeyboardInterrupt:
            if not self.leaderboard.get_trials("done"):
                raise
            progress.print_message("Interrupted: finishing with the best so far")
            interrupted = True
        for worker in self.pool.workers:
            worker.restart_if_oversized()
        progress.end_phase("training")
        planner.finish_search()
        examples = self.pipeline.latest_stage.known.examples
        spare_seconds = max(time_budget.get_training_deadline() - progress.clock(), 0)
        exported = export_ensemble(
            self.builder,
            examples,
            self.cost_model,
            time_budget.get_export_seconds(),
            self.max_latency_ms,
            JobLimits(self.quantile_seconds + spare_seconds, self.pool.reading_memory, self.pool.cores),
        )
        return self._write_outputs(
            exported, planner.queue.inapplicable_models, interrupted=interrupted, warnings=planner.warnings
        )

    def run_replay(self, plan: SavedPlan) -> Result:
        selection = replay_plan(plan, self.context, self.leaderboard, self.pipeline, self.pool)
        self.progress.end_phase("training")
        examples = self.pipeline.latest_stage.known.examples
        quantile_limits = plan.quantile_limits or JobLimits(
            MAX_BUDGET, self.pool.reading_memory, self.pool.cores
        )
        exported = export_candidates(self.builder, examples, selection, quantile_limits)
        warn_if_different(plan, exported.ensemble)
        return self._write_outputs(exported, {})

    def _check_budget(self) -> None:
        """Raise BudgetError if even an optimistic estimate for one model on a sample exceeds the budget."""
        export_seconds = self.cost_model.estimate_export_seconds([])
        required = self.progress.timings["reading"] + MIN_TRAINING_SECONDS + export_seconds
        if self.progress.budget < MIN_TRAINING_SECONDS or required > 1.1 * self.progress.budget + 2:
            raise BudgetError(
                f"No model can finish in budget={self.progress.budget:g} s. "
                f"Give at least {math.ceil(1.5 * required)} s."
            )

    def _write_outputs(
        self, exported: ExportResult, inapplicable_models: Mapping[str, str], **fields: Any
    ) -> Result:
        context = self.context
        progress = self.progress
        ensemble = exported.ensemble
        staging_directory = self.directory.staging_directory
        progress.end_phase("blending and export")
        if self.test_frame is not None:
            submission = exported.bundle.predict(self.test_frame)
            writers.write_submission(submission, self.builder.answer, context.registry, staging_directory)
            if not isinstance(self.task.test, Path):
                writers.write_test_rows(self.test_frame, staging_directory)
        progress.end_phase("submission")
        plan = SavedPlan.from_ensemble(
            ensemble,
            self.leaderboard,
            self.pipeline,
            self.task,
            data_hash=self.data_hash,
            seed=context.seed,
            max_latency_ms=self.max_latency_ms,
            quantile_limits=exported.quantile_limits,
            uses_kernels=KERNELS_KEY in context.store,
        )
        writers.write_json(plan, staging_directory / PLAN_FILE, indent=None)
        result = Result(
            **summary.summarize_scores(ensemble, context.split),
            **summary.summarize_inputs(self.task, ensemble),
            leaderboard=summary.build_leaderboard_rows(
                self.leaderboard, ensemble, self.cost_model, inapplicable_models
            ),
            budget=progress.budget,
            seed=context.seed,
            data_hash=self.data_hash,
            latency_ms=exported.latency_ms,
            folder=self.directory.path,
            **fields,
        )
        sections = []
        if exported.bundle.folder.exists():
            write_background(exported.bundle, ensemble.examples)
            write_profile(exported.bundle, ensemble, context.split.validated, result.validation_score)
            sections += explain_sample(exported.bundle, ensemble.examples, 3 * self.importance_seconds)
        sections += compute_importance(context, ensemble, self.leaderboard.records, self.importance_seconds)
        if quantiles := exported.quantiles:
            sections += build_interval_sections(
                ensemble.examples, quantiles.check_rows, quantiles.check_quantiles
            )
        for key in context.store.list_keys(MATRIX_KEY_PREFIX):
            context.store.discard(key)
        members = {record.name: record.predictions for record in ensemble.members}
        writers.write_results(result, ensemble, context.split, members, sections, progress, staging_directory)
        self.directory.commit()
        return result
