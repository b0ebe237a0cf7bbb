"""Runs the plugins' data checks: as the first job of a run, or alone."""

from pathlib import Path

from podium.effort import Effort
from podium.engine.context.extra_rows import drop_extra_rows
from podium.engine.context.feature_stage import FIRST_STAGE_KEY
from podium.engine.context.job_limits import JobLimits
from podium.engine.context.run_context import RunContext
from podium.engine.context.split import Split, make_split
from podium.errors import InputError
from podium.examples import Examples
from podium.folds import Fold
from podium.task import Task, load_task


def check(task: Task | Path | str, *, seed: int = 0) -> dict[str, list[str]]:
    """Check a task's data for leaks, drift, duplicates and similar problems, without training.

    Args:
        task: A task, or the path of its file or directory.
        seed: The random seed of the folds and of any sampling.

    Returns:
        The warnings of each check, by name. A check that finds no problem has an empty list.

    Raises:
        InputError: The task or its data is invalid.
    """
    task = load_task(task)
    effort = Effort(seed=seed)
    examples = effort.registry.get("domains", task.kind).load_examples(task, effort)
    return _run_checks(examples, make_split(examples, effort.registry, seed), effort)


def collect_warnings(limits: JobLimits, context: RunContext) -> list[str]:
    """Return the warnings of all checks on the examples of `context`, computed within `limits`."""
    examples = context.get_stage(FIRST_STAGE_KEY).known.examples
    warnings_by_check = _run_checks(examples, context.split, context.create_effort(limits))
    return [warning for warnings in warnings_by_check.values() for warning in warnings]


def _run_checks(examples: Examples, split: Split, effort: Effort) -> dict[str, list[str]]:
    # Extra and pseudo-labelled rows are meant to resemble the test, and are never validated on.
    examples = drop_extra_rows(examples)
    folds = [Fold(fold.train[fold.train < len(examples)], fold.valid) for fold in split.folds]
    warnings_by_check = {}
    for name, run_check in effort.registry.all("checks", examples.task.kind).items():
        try:
            warnings_by_check[name] = list(run_check(examples, folds, effort))
        except InputError:
            raise
        except Exception as error:
            warnings_by_check[name] = [f"Check {name} could not be made: {error!r}"]
    return warnings_by_check
