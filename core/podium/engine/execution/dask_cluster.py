"""The run's jobs on a Dask cluster. Its workers need the same plugins, but none of this machine's files."""

import shutil
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, override

import cloudpickle

from podium.effort import MapFunction
from podium.engine.context.job import Job
from podium.engine.context.job_store import MATRIX_KEY_PREFIX, JobStore
from podium.engine.context.run_context import RunContext
from podium.engine.execution.workers import Worker, run_and_save
from podium.errors import InputError, format_install_hint

try:
    import distributed
except ImportError as error:
    raise InputError(
        f"--cluster needs Dask, but {error.name} cannot be imported: {format_install_hint('cluster')}"
    ) from error

CONNECT_SECONDS = 10
MAX_ATTEMPTS = 4
"""How many times a job is submitted, if workers are lost together with its input files."""


@contextmanager
def connect_cluster(address: str, local_worker: Worker) -> Iterator[tuple[list[Worker], float, MapFunction]]:
    """Connect to a Dask cluster, and delete the run's files from its workers on exit.

    Args:
        address: The scheduler's address.
        local_worker: Runs the jobs that must stay on this machine.

    Yields:
        A `Worker` for each Dask worker, their minimum memory limit in bytes (0 if one has no limit),
        and a distributed `map`.

    Raises:
        InputError: The scheduler is unreachable, or has no worker.
    """
    with _create_client(address) as client:
        worker_infos = client.scheduler_info(n_workers=-1)["workers"].values()
        if not worker_infos:
            raise InputError(f"--cluster {address} has no worker. Start one with: dask worker {address}")
        broadcast_cache = _BroadcastCache(client)
        try:
            workers: list[Worker] = [_RemoteWorker(broadcast_cache, local_worker) for _ in worker_infos]
            yield (
                workers,
                min(info["memory_limit"] or 0 for info in worker_infos),
                partial(_map_on_cluster, address),
            )
        finally:
            with suppress(OSError):
                client.run(_delete_store, broadcast_cache.name, on_error="ignore")


def _create_client(address: str) -> Any:
    try:
        return distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"No Dask scheduler answers at --cluster {address}: {error}. Check the address."
        ) from error


class _BroadcastCache:
    """The store's files that the cluster holds. Dask may drop all but one replica, and may lose that one."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.name = f"podium-{uuid.uuid4().hex}"
        self._futures: dict[str, Any] = {}
        self._lock = threading.Lock()

    def scatter_file(self, store: JobStore, key: str) -> Any:
        with self._lock:
            if key not in self._futures or self._futures[key].status != "finished":
                self._futures[key] = self.client.scatter(store.read_bytes(key), hash=False)
            return self._futures[key]


class _RemoteWorker(Worker):
    """Dask gives its jobs to whichever worker is free, and runs them again if that one is lost."""

    def __init__(self, broadcast_cache: _BroadcastCache, local_worker: Worker) -> None:
        super().__init__()
        self._broadcast_cache = broadcast_cache
        self._local = local_worker
        self._cancel_job: Callable[[], object] = lambda: None

    @override
    def preload_modules(self, modules: Sequence[str]) -> Future[dict[str, str]]:
        """Import `modules` in the local worker. A cluster's workers outlast runs, and keep their imports."""
        return self._local.preload_modules(modules)

    @override
    def start_job(self, job: Job, context: RunContext) -> Future[None]:
        if job.input_keys is None:
            self._cancel_job = self._local.kill
            return self._local.start_job(job, context)
        remote_job = _RemoteJob(self._broadcast_cache, job, job.input_keys, context)
        self._cancel_job = remote_job.cancel
        executor = ThreadPoolExecutor(1)
        future = executor.submit(remote_job.run_with_retries)
        executor.shutdown(wait=False)
        return future

    @override
    def kill(self) -> None:
        """Dask cannot stop a running task, so its result is only discarded."""
        self._cancel_job()


class _RemoteJob:
    """One job on the cluster. Each worker keeps input files on its disk, so it receives a file only once."""

    def __init__(
        self, broadcast_cache: _BroadcastCache, job: Job, input_keys: tuple[str, ...], context: RunContext
    ) -> None:
        self._broadcast_cache = broadcast_cache
        self._key = job.key
        self._input_keys = input_keys
        self._store = context.store
        self._pickled = cloudpickle.dumps((job.function, context))
        self._task: Any = None
        self._is_cancelled = False

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._task is not None:
            self._task.cancel()

    def run_with_retries(self) -> None:
        for attempt in range(1, MAX_ATTEMPTS + 1):
            try:
                outputs = self._compute_outputs()
                break
            except CancelledError, distributed.comm.CommClosedError:
                # Dask cannot recompute scattered data, so it cancels a task whose input is lost.
                if self._is_cancelled or attempt == MAX_ATTEMPTS:
                    raise
        # The job's own key marks it as finished, so that file comes last.
        for key, contents in sorted(outputs.items(), key=lambda file: file[0] == self._key):
            self._store.write_bytes(key, contents)

    def _compute_outputs(self) -> dict[str, bytes]:
        reply = self._submit_task(dict.fromkeys(self._input_keys))
        if isinstance(reply, str):
            files = {key: self._broadcast_cache.scatter_file(self._store, key) for key in self._input_keys}
            reply = self._submit_task(files, workers=[reply], allow_other_workers=True)
        return dict(reply)

    def _submit_task(self, files: dict[str, Any], **options: Any) -> Any:
        if self._is_cancelled:
            raise CancelledError
        arguments = self._broadcast_cache.name, self._key, self._pickled, files, set(self._store.list_keys())
        self._task = self._broadcast_cache.client.submit(_run_remote_job, *arguments, pure=False, **options)
        return self._task.result()


def _run_remote_job(
    name: str, key: str, pickled: bytes, files: dict[str, bytes | None], known_keys: set[str]
) -> dict[str, bytes] | str:
    """Run a job on a worker's copy of the store, and return its files that are not in `known_keys`.

    If the worker lacks a file whose contents in `files` are None, return its address instead.
    """
    worker = distributed.get_worker()
    store = JobStore(_get_store_directory(worker, name))
    for input_key, contents in files.items():
        if input_key not in store:
            if contents is None:
                return str(worker.address)
            store.write_bytes(input_key, contents)
    function, context = cloudpickle.loads(pickled)
    run_and_save(function, replace(context, store=store), key)
    return {
        new: store.read_bytes(new)
        for new in set(store.list_keys()) - known_keys
        if not new.startswith(MATRIX_KEY_PREFIX)
    }


def _get_store_directory(worker: Any, name: str) -> Path:
    return Path(worker.local_directory) / name


def _delete_store(name: str, dask_worker: Any) -> None:
    shutil.rmtree(_get_store_directory(dask_worker, name), ignore_errors=True)


def _map_on_cluster(address: str, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Yield results in order. Few items are submitted ahead, because each may be a large partition."""
    with _create_client(address) as client:
        pending = deque[Any]()
        max_pending = len(client.nthreads()) + 1
        for item in items:
            pending.append(client.submit(_call_pickled, cloudpickle.dumps((function, item)), pure=False))
            if len(pending) >= max_pending:
                yield pending.popleft().result()
        yield from (task.result() for task in pending)


def _call_pickled(pickled: bytes) -> Any:
    function, item = cloudpickle.loads(pickled)
    return function(item)
