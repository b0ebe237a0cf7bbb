"""Jobs share the pool's memory slots. Workers are replaced by stubs, so no process starts."""

from concurrent.futures import Future

import pytest

import podium
from podium.engine.context.job import Job
from podium.engine.context.job_store import JobStore
from podium.engine.context.run_context import RunContext
from podium.engine.execution.resources import ResourcePool, acquire_pool, parse_memory
from podium.engine.execution.scheduler import run_jobs
from podium.engine.execution.workers import Worker, run_and_save
from podium.registry import Registry


class InProcessWorker(Worker):
    was_killed = False

    def start_job(self, job, context):
        future = Future()
        future.set_result(run_and_save(job.function, context, job.key))
        return future

    def kill(self):
        self.was_killed = True


@pytest.mark.parametrize(
    ("job_memory", "expected_concurrency", "expected_killed"),
    [([0, 0, 0, 0, 0], [4, 4, 4, 4, 1], 0), ([2, 2, 2], [2, 2, 1], 2), ([1, 1, 3, 1], [2, 2, 2, 2], 2)],
)
def test_job_waits_for_memory_and_displaces_idle_workers(
    tmp_path, job_memory, expected_concurrency, expected_killed
):
    pool = ResourcePool(
        [InProcessWorker() for _ in range(4)], 4, slot_memory=1, max_job_memory=3, local_memory=1
    )
    concurrency = []
    jobs = [
        Job(f"job-{index}", "", lambda context: len(pool.running_jobs), concurrency.append, memory=memory)
        for index, memory in enumerate(job_memory)
    ]
    run_jobs(jobs, pool, RunContext(JobStore(tmp_path), Registry(), 0))
    assert concurrency == expected_concurrency
    assert sum(worker.was_killed for worker in pool.workers) == expected_killed


@pytest.mark.parametrize(("job_count", "expected"), [(1, [4]), (3, [1, 1, 2]), (5, [1, 1, 1, 1, 4])])
def test_jobs_divide_the_cores_that_no_other_job_needs(tmp_path, job_count, expected):
    pool = ResourcePool([InProcessWorker() for _ in range(4)], 4, 1, 1, 1)

    def build_function(thread_count):
        return lambda context: thread_count

    thread_counts = []
    jobs = [
        Job(f"job-{index}", "", build_function(1), thread_counts.append, rebuild_function=build_function)
        for index in range(job_count)
    ]
    run_jobs(jobs, pool, RunContext(JobStore(tmp_path), Registry(), 0))
    assert thread_counts == expected


def test_job_waits_while_another_uses_every_core(tmp_path):
    pool = ResourcePool([InProcessWorker() for _ in range(2)], 2, 1, 1, 1)
    concurrency = []
    jobs = [
        Job(f"job-{index}", "", lambda context: len(pool.running_jobs), concurrency.append, threads=threads)
        for index, threads in enumerate([2, 1, 1])
    ]
    run_jobs(jobs, pool, RunContext(JobStore(tmp_path), Registry(), 0))
    assert concurrency == [1, 2, 2]


@pytest.mark.parametrize("cores", [1, 2, 3, 7, 64])
def test_maximum_job_memory_is_half_of_the_total_for_any_core_count(cores):
    with acquire_pool(cores, "16GB", None) as pool:
        assert pool.allocate_memory(1e12) == pool.reading_memory == 8e9
        assert pool.allocate_memory(5e9) >= 5e9
        assert pool.count_parallel_jobs(1) == min(cores, 16)


@pytest.mark.parametrize(
    ("memory", "expected"), [("3g", 3e9), ("2 GiB", 2**31), ("1500MB", 1.5e9), (4e9, 4e9)]
)
def test_memory_is_parsed(memory, expected):
    assert parse_memory(memory) == expected


@pytest.mark.parametrize("memory", ["lots", "3", "900MB", 16, float("nan"), float("inf")])
def test_invalid_memory_is_refused(memory):
    with pytest.raises(podium.InputError, match=f"memory is {memory!r}"):
        parse_memory(memory)
