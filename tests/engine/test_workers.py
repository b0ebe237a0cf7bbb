"""Jobs and memory limits survive the replacement of a worker process."""

import os
import time
from functools import partial

import distributed
import psutil
import pytest

from podium.engine.context.job import Job
from podium.engine.context.job_store import JobStore
from podium.engine.context.run_context import RunContext
from podium.engine.execution import workers
from podium.engine.execution.dask_cluster import connect_cluster
from podium.engine.execution.workers import Worker
from podium.registry import Registry

pytestmark = pytest.mark.slow


def run_job(worker, context, function):
    worker.start_job(Job("output", "job", function, on_result=print, input_keys=("input",)), context).result(
        timeout=200
    )
    return context.store.get("output")


def test_memory_limit_applies_after_an_idle_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "IDLE_SECONDS", 1)
    context = RunContext(JobStore(tmp_path), Registry(), 0)
    worker = Worker()
    try:
        first_pid = run_job(worker, context, lambda context: os.getpid())
        deadline = time.monotonic() + 100
        while psutil.pid_exists(first_pid):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        second_pid = run_job(worker, context, lambda context: os.getpid())
        worker.max_idle_bytes = 0
        worker.restart_if_oversized()
        assert not psutil.pid_exists(second_pid)
    finally:
        worker.kill()


def test_job_survives_the_loss_of_the_only_replica_of_its_input(tmp_path):
    def crash_once(marker, context):
        if not marker.exists():
            marker.touch()
            os._exit(1)
        return context.store.get("input") + 1

    context = RunContext(JobStore(tmp_path / "store"), Registry(), 0)
    context.store.put("input", 41)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(tmp_path)}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster,
        connect_cluster(cluster.scheduler_address, Worker()) as ([worker], _, _),
    ):
        assert run_job(worker, context, partial(crash_once, tmp_path / "crashed")) == 42
