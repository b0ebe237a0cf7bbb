"""Runs jobs on the workers of a resource pool, and enforces their timeouts."""

import time
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import Protocol, override

from loky import BrokenProcessPool

from podium.engine.context.job import Job
from podium.engine.context.job_store import JobStore
from podium.engine.context.run_context import RunContext
from podium.engine.execution.resources import MAX_JOB_THREADS, ResourcePool
from podium.engine.execution.workers import Worker
from podium.errors import PodiumError

POLL_SECONDS = 0.25


class JobSource(Protocol):
    """Supplies jobs to `run_scheduler`."""

    def get_next_job(self) -> Job | None:
        """Return a job for an idle worker, or None if there is none at present."""

    def should_continue(self, running_labels: list[str]) -> bool:
        """Return whether to keep waiting for the jobs with `running_labels`. False kills them."""


class JobTimeoutError(PodiumError):
    """A job outlasted its `timeout_seconds`, and its worker was killed."""


class WorkerCrashError(PodiumError):
    """A worker process exited during a job."""


def run_scheduler(source: JobSource, pool: ResourcePool, context: RunContext) -> None:
    """Run jobs, in the order given, until `source` has no more or stops the run.

    Args:
        source: Supplies the jobs.
        pool: The workers and memory. A job waits until enough memory slots are free.
        context: Passed to each job. A job whose result is in its store is not run again.
    """
    futures: dict[Worker, tuple[Future[None], float]] = {}
    waiting_job = None
    try:
        while True:
            reserved_workers = []
            while pool.can_start_job and (
                waiting_job := waiting_job or _get_unsaved_job(source, context.store)
            ):
                if pool.count_slots(waiting_job.memory) > pool.free_slot_count:
                    break
                reserved_workers.append(_reserve_worker(waiting_job, pool))
                waiting_job = None
            if waiting_job is None:
                _distribute_idle_cores(reserved_workers, pool)
            for worker in reserved_workers:
                job = pool.running_jobs[worker]
                futures[worker] = worker.start_job(job, context), time.time() + job.timeout_seconds
            if not futures or not source.should_continue([job.label for job in pool.running_jobs.values()]):
                return
            wait(
                [future for future, _ in futures.values()], timeout=POLL_SECONDS, return_when=FIRST_COMPLETED
            )
            for worker, (future, kill_time) in list(futures.items()):
                if future.done() or time.time() > kill_time:
                    del futures[worker]
                    _finish_job(worker, pool.running_jobs.pop(worker), future, context.store)
    finally:
        while pool.running_jobs:
            pool.running_jobs.popitem()[0].kill()


def run_jobs(jobs: Iterable[Job], pool: ResourcePool, context: RunContext) -> None:
    """Run all of `jobs` on `pool` with `context`, as `run_scheduler` does."""
    run_scheduler(_JobList(jobs), pool, context)


class _JobList(JobSource):
    def __init__(self, jobs: Iterable[Job]) -> None:
        self._jobs = iter(jobs)

    @override
    def get_next_job(self) -> Job | None:
        return next(self._jobs, None)

    @override
    def should_continue(self, running_labels: list[str]) -> bool:
        return True


def _get_unsaved_job(source: JobSource, store: JobStore) -> Job | None:
    while (job := source.get_next_job()) and job.key in store:
        job.on_result(store.get(job.key))
    return job


def _reserve_worker(job: Job, pool: ResourcePool) -> Worker:
    worker = pool.idle_workers[0]
    pool.running_jobs[worker] = job
    # An idle process retains memory, so one whose slot this job has taken must exit.
    for displaced_worker in pool.idle_workers[pool.free_slot_count :]:
        displaced_worker.kill()
    return worker


def _distribute_idle_cores(workers: list[Worker], pool: ResourcePool) -> None:
    """Divide the cores that no job has asked for among the jobs of `workers`, which have not started."""
    jobs = {worker: job for worker in workers if (job := pool.running_jobs[worker]).rebuild_function}
    for index, (worker, job) in enumerate(jobs.items()):
        threads = min(job.threads + pool.idle_core_count // (len(jobs) - index), MAX_JOB_THREADS)
        if job.rebuild_function and threads > job.threads and pool.can_start_job:
            pool.running_jobs[worker] = replace(job, function=job.rebuild_function(threads), threads=threads)


def _finish_job(worker: Worker, job: Job, future: Future[None], store: JobStore) -> None:
    error: BaseException | None
    if not future.done():
        worker.kill()
        error = JobTimeoutError(
            f"Job {job.label!r} ignored its deadline, and was killed after {job.timeout_seconds:.1f} s."
        )
    elif isinstance(error := future.exception(), BrokenProcessPool):
        worker.kill()
        error = WorkerCrashError(f"The process of job {job.label!r} crashed, or ran out of memory.")
    if error is None:
        job.on_result(store.get(job.key))
    else:
        job.on_error(error)
