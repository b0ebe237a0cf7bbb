"""The limits of one job: deadline, thread count, memory limit and seed."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from podium.decisions import Clock, Decision
from podium.registry import Registry, get_installed_registry

type MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


@dataclass(frozen=True)
class Effort:
    """The deadline, thread count, memory limit and seed of one job.

    A job must return its best result so far by the deadline. Otherwise its worker process is killed.

    Attributes:
        deadline: The time by which to return, in seconds since 1970.
        threads: The maximum number of threads.
        seed: The seed for all of the job's random choices.
        registry: The installed plugins.
        memory: The memory limit, in bytes.
        now: Call it for the time in seconds since 1970. Readings are recorded, so a job that reads any
            other clock cannot be replayed.
        spread: A function like `map`, which distributes its calls if the run has a cluster.
        cluster: The address of a Dask scheduler. It is set for a model with `Model.distributes` whose
            training rows exceed the memory of one worker.
    """

    deadline: float = math.inf
    threads: int = 1
    seed: int = 0
    registry: Registry = field(default_factory=get_installed_registry, repr=False)
    memory: float = math.inf
    now: Clock = field(default_factory=Clock, repr=False)
    spread: MapFunction = field(default=map, repr=False)
    cluster: str | None = None

    @property
    def remaining(self) -> float:
        """The seconds until the deadline, negative after it. Read it inside `decide`."""
        return self.deadline - self.now()

    @property
    def expired(self) -> bool:
        """Whether the deadline has passed. In a loop, prefer `should_stop`, which replays robustly."""
        return self.remaining <= 0

    def decide[T: Decision](self, name: str, compute: Callable[[], T]) -> T:
        """Make a decision that depends on the time, and record it for a replay.

        Args:
            name: What is decided, such as "sample_row_count". Decisions of one name replay in order.
            compute: Reads the clock and returns a Python bool, int or float, or None. A replay does not call
                it, so it must have no side effect and make no other decision.

        Returns:
            The result of `compute`, or in a replay the recorded result.
        """
        return self.now.decide(name, compute)

    def should_stop(self, name: str) -> bool:
        """Return whether the deadline has passed, as a decision recorded under the loop's `name`."""
        return self.decide(name, lambda: self.expired)

    def share(self, fraction: float) -> Effort:
        """Return a copy whose deadline leaves `fraction`, in (0, 1], of the remaining time."""
        now = self.now()
        return replace(self, deadline=now + fraction * (self.deadline - now))


def count_allowed_cores() -> int:
    """Return the number of cores that CPU affinity and the container's quota allow this process."""
    from loky import cpu_count

    return cpu_count()
