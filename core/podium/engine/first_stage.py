"""Reads a run's examples, and chooses between cross-validation and a single holdout."""

import time
from functools import partial

from podium.engine.context.feature_stage import FIRST_STAGE_KEY
from podium.engine.context.job_limits import JobLimits, RecordedLimits
from podium.engine.context.run_context import SPLIT_KEY, RunContext
from podium.engine.context.split import make_split
from podium.engine.context.training_cost import estimate_trial_seconds
from podium.engine.export.quantiles import check_quantile_task
from podium.engine.features.operators import build_first_stage
from podium.errors import InputError
from podium.folds import Fold
from podium.task import Task

MAX_CROSS_VALIDATION_FRACTION = 0.5
"""If a short trial on all folds would take more of the remaining time, a single holdout replaces them."""
MIN_CROSS_VALIDATION_SECONDS = 5
"""Folds that take less CPU time than this are kept, whatever the budget."""


def store_first_stage(task: Task, limits: JobLimits | RecordedLimits, context: RunContext) -> None:
    """Save the split and the stage 0 features of `task` in the store of `context`, unless it has them."""
    if FIRST_STAGE_KEY not in context.store:
        effort = context.create_effort(limits)
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        examples = context.registry.get("domains", task.kind).load_examples(task, effort)
        check_quantile_task(examples)
        if examples.metric.has_parameter("naive_error") and examples.naive_error is None:
            raise InputError(
                f'metric={examples.metric.name!r} needs kind = "forecast", got {task.kind!r}. '
                "Choose a metric such as mae or rmse."
            )

        def is_too_costly(folds: list[Fold]) -> bool:
            # A plan without this decision was made with all folds.
            if isinstance(limits, RecordedLimits) or _fixes_folds(task):
                return False
            seconds = estimate_trial_seconds(examples, folds, len(examples.roles))
            # The workers' imports alone can halve this process's share of a core.
            cpu_fraction = 2 * (time.process_time() - start_cpu_time) / (time.perf_counter() - start_time)
            core_seconds = min(cpu_fraction, 1) * effort.threads * effort.remaining
            available_seconds = MAX_CROSS_VALIDATION_FRACTION * core_seconds
            return seconds > max(available_seconds, MIN_CROSS_VALIDATION_SECONDS)

        split = make_split(
            examples,
            context.registry,
            context.seed,
            lambda folds: effort.decide("uses_holdout", partial(is_too_costly, folds)),
        )
        context.store.put(SPLIT_KEY, split)
        context.store.put(FIRST_STAGE_KEY, build_first_stage(examples, context.split, effort))


def _fixes_folds(task: Task) -> bool:
    """Return whether `task` sets a key that needs every fold, or a result that is independent of time."""
    keys = {"folds", "repeats", "validator", "fold_column", "stack", "trials"}
    return any(getattr(task, key) != Task.model_fields[key].default for key in keys)
