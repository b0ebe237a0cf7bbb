"""The pool of workers, cores and memory that a run's jobs share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import psutil
from pydantic import ByteSize, Field, TypeAdapter, ValidationError

from podium.effort import MapFunction, count_allowed_cores
from podium.engine.context.job import Job
from podium.engine.execution.workers import Worker, acquire_workers
from podium.errors import InputError

MIN_PROCESS_BYTES = 900_000_000
"""The minimum useful memory of a process, half of which its libraries take."""
MAX_IDLE_FRACTION = 0.6
"""The fraction of a slot's memory that a worker may retain between jobs."""
MAX_JOB_THREADS = 16
"""The most threads that a job gets from idle cores. Libraries gain little from more."""
CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

type MemoryLimit = Annotated[ByteSize, Field(ge=10**9, lt=10**18)]


@dataclass(frozen=True)
class ResourcePool:
    """Workers, cores and memory. Memory is divided into one slot per worker, and a job may take several.

    Attributes:
        workers: The local processes, or the cluster's workers.
        cores: The core count of this machine.
        slot_memory: The bytes of one slot.
        max_job_memory: The most bytes that one job may have. It does not depend on `cores`, so neither
            does the number of rows that a fold trains on.
        local_memory: The bytes for a job that trains no fold, which always runs on this machine.
        map_function: `map`, distributed across the cluster if there is one.
        cluster: The Dask scheduler's address, if there is one.
        running_jobs: The job of each busy worker. The scheduler maintains it.
    """

    workers: list[Worker]
    cores: int
    slot_memory: float
    max_job_memory: float
    local_memory: float
    map_function: MapFunction = map
    cluster: str | None = None
    running_jobs: dict[Worker, Job] = field(default_factory=dict)

    @property
    def idle_workers(self) -> list[Worker]:
        """The workers that have no job."""
        return [worker for worker in self.workers if worker not in self.running_jobs]

    @property
    def free_slot_count(self) -> int:
        """The number of memory slots that no running job has reserved."""
        return len(self.workers) - sum(self.count_slots(job.memory) for job in self.running_jobs.values())

    @property
    def idle_core_count(self) -> int:
        """The number of cores that no running job uses. Dask allocates a cluster's cores, so it has none."""
        return 0 if self.cluster else self.cores - sum(job.threads for job in self.running_jobs.values())

    @property
    def can_start_job(self) -> bool:
        """Whether a memory slot is free, and the running jobs leave one worker's share of the cores."""
        has_cores = bool(self.cluster) or self.idle_core_count >= self.cores // len(self.workers)
        return has_cores and self.free_slot_count > 0

    @property
    def reading_memory(self) -> float:
        """The bytes for loading the examples, during which no job runs."""
        return self.local_memory if self.cluster else self.max_job_memory

    def count_slots(self, memory: float) -> int:
        """Return the number of slots, at least 1, that a job reserves if it needs `memory` bytes."""
        # Rounding keeps a multiple of `slot_memory` from taking an extra slot.
        slot_count = math.ceil(round(min(memory, self.max_job_memory) / self.slot_memory, 9))
        return min(max(slot_count, 1), len(self.workers))

    def count_parallel_jobs(self, memory: float) -> int:
        """Return how many jobs can run at once if each needs `memory` bytes."""
        return len(self.workers) // self.count_slots(memory)

    def allocate_memory(self, memory: float) -> float:
        """Return the memory limit in bytes of a job that needs `memory` bytes."""
        return min(self.count_slots(memory) * self.slot_memory, self.max_job_memory)

    def allocate_threads(self, memory: float) -> int:
        """Return the thread count with which jobs that each need `memory` bytes keep all cores busy."""
        return 1 if self.cluster else max(1, self.cores // self.count_parallel_jobs(memory))


@contextmanager
def acquire_pool(
    cores: int | None, memory: float | str | None, cluster: str | None
) -> Iterator[ResourcePool]:
    """Acquire the resources of one run. No process starts until it has a job.

    Args:
        cores: The core count. By default, all that this process may use.
        memory: The limit for all processes together, in bytes or as text such as "3GB". By default,
            the memory of the machine or container.
        cluster: The address of a Dask scheduler whose workers train the folds.

    Raises:
        InputError: `memory` is invalid, or the cluster is unreachable or has no worker.
    """
    total_memory = get_memory_limit() if memory is None else parse_memory(memory)
    cores = cores or count_allowed_cores()
    # The main process takes a slot's worth of memory too.
    worker_count = max(1, min(1 if cluster else cores, int(total_memory / MIN_PROCESS_BYTES) - 1))
    slot_memory = total_memory / (worker_count + 1)
    with acquire_workers(worker_count, MAX_IDLE_FRACTION * slot_memory) as local_workers:
        if cluster is None:
            yield ResourcePool(local_workers, cores, slot_memory, total_memory / 2, slot_memory)
            return
        from podium.engine.execution.dask_cluster import connect_cluster

        with connect_cluster(cluster, local_workers[0]) as (workers, worker_memory, map_function):
            worker_memory = worker_memory or slot_memory
            yield ResourcePool(
                workers, cores, worker_memory, worker_memory, slot_memory, map_function, cluster
            )


def get_memory_limit() -> float:
    """Return the bytes of memory of this machine, or the container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def parse_memory(memory: float | str) -> int:
    """Return `memory` in bytes. Raise InputError if it is not a size of at least 1 GB.

    >>> parse_memory("3GB"), parse_memory("1.5 GiB")
    (3000000000, 1610612736)
    """
    try:
        return int(
            TypeAdapter(MemoryLimit).validate_python(memory if isinstance(memory, str) else f"{memory:f}")
        )
    except ValidationError as error:
        raise InputError(
            f"memory is {memory!r}. Give a size of at least 1GB, such as 3GB or 16GiB."
        ) from error
