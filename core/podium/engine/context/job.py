"""The unit of work that a planner creates and a worker runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from podium.engine.context.run_context import RunContext
from podium.errors import PodiumError


def _raise_job_error(error: BaseException) -> None:
    if isinstance(error, PodiumError):
        raise error
    raise PodiumError(f"A required job failed with {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class Job:
    """A function to run in a worker, with callbacks that run in the main process.

    Attributes:
        key: The store key of the result. A job whose key is already stored does not run again.
        label: The name on the progress bar.
        function: Computes the result. It is pickled.
        on_result: Receives the result.
        on_error: Receives the exception of a failed job. By default, the run stops.
        timeout_seconds: The time from the job's start until its worker is killed.
        input_keys: All store keys that `function` reads, which lets it run on another machine.
            None keeps it on this machine.
        memory: The bytes to reserve in the resource pool. A job always takes at least one slot.
        threads: The cores to mark as busy in the resource pool.
        rebuild_function: Returns `function` for a higher thread count, if the job gains from idle cores.
    """

    key: str
    label: str
    function: Callable[[RunContext], object]
    on_result: Callable[[Any], None]
    on_error: Callable[[BaseException], object] = _raise_job_error
    timeout_seconds: float = math.inf
    input_keys: tuple[str, ...] | None = None
    memory: float = 0
    threads: int = 1
    rebuild_function: Callable[[int], Callable[[RunContext], object]] | None = None
