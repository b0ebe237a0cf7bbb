"""Counts the planner's active jobs, and stops the run on an error that no other job could avoid."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from podium.engine.context.job import Job
from podium.engine.search.time_budget import TimeBudget
from podium.errors import InputError, InstallationError, make_import_error
from podium.registry import Registry


class JobTracker:
    """Wraps the callbacks of jobs.

    Args:
        time_budget: Sets their timeouts.

    Attributes:
        active_count: The number of tracked jobs that have not ended.
    """

    def __init__(self, time_budget: TimeBudget) -> None:
        self.active_count = 0
        self._budget = time_budget

    def track_job(self, job: Job, time_limit: float) -> Job:
        """Count `job` as active, with a timeout for `time_limit`. An InputError stops the run."""

        def end_job(callback: Callable[[Any], object], result: object) -> None:
            self.active_count -= 1
            if isinstance(result, InputError | InstallationError):
                raise result
            callback(result)

        self.active_count += 1
        return replace(
            job,
            on_result=partial(end_job, job.on_result),
            on_error=partial(end_job, job.on_error),
            timeout_seconds=self._budget.compute_timeout(time_limit),
        )


def check_import_error(registry: Registry, kind: str, name: str, error: BaseException) -> None:
    """Raise InstallationError if `error` is a failed import in a built-in `name` of `kind` in `registry`."""
    if isinstance(error, ImportError) and registry.entries[kind][name].is_built_in:
        subject = f"{kind.removesuffix('s').capitalize()} {name!r}"
        raise make_import_error(subject, error.name or "(unknown)", str(error)) from error
