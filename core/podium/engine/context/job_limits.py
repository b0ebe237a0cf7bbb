"""The time, memory and threads of a job: as planned, and as recorded for a replay."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Self

from podium.decisions import Decision
from podium.effort import Effort
from podium.state import stored_as


@dataclass(frozen=True)
class JobLimits:
    """The resources of a job that has not started.

    Attributes:
        seconds: The time limit, counted from the start of the job's work.
        memory: The memory limit in bytes.
        threads: The thread count.
        max_deadline: An upper bound on the deadline, in seconds since 1970.
        cluster: The address of a Dask scheduler across which the job may train.
        max_rows: The most rows that a fold trains on.
    """

    seconds: float
    memory: float
    threads: int = 1
    max_deadline: float = math.inf
    cluster: str | None = None
    max_rows: int | None = None


@dataclass(frozen=True)
class RecordedLimits:
    """The limits and time-dependent decisions of a finished job. A job that is given them repeats its result.

    Attributes:
        deadline: In seconds since 1970.
        memory: The memory limit in bytes.
        threads: The thread count.
        ticks: The clock readings outside any decision. See `podium.decisions.Clock`.
        decisions: The run-length encoded results of `Effort.decide`, by name.
        max_rows: The most rows that a fold trained on.
    """

    deadline: Annotated[float, stored_as("deadline")]
    memory: Annotated[float, stored_as("memory")]
    threads: Annotated[int, stored_as("threads")]
    ticks: Annotated[list[int], stored_as("ticks")]
    decisions: Annotated[dict[str, list[tuple[Decision, int]]], stored_as("decisions")] = field(
        default_factory=dict
    )
    max_rows: Annotated[int | None, stored_as("max_rows")] = None

    @classmethod
    def from_effort(cls, effort: Effort, max_rows: int | None = None) -> Self:
        """Return the record of the job that used `effort`, and was limited to `max_rows`."""
        clock = effort.now
        return cls(effort.deadline, effort.memory, effort.threads, clock.ticks, clock.decisions, max_rows)
