"""Persistent worker processes, each of which can be killed independently."""

import atexit
import gc
import math
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import psutil
from loky import ProcessPoolExecutor

if TYPE_CHECKING:
    # `start_first_worker` runs before the libraries that these modules import.
    from podium.engine.context.job import Job
    from podium.engine.context.run_context import RunContext

FOLD_JOB_MODULE = "podium.engine.training.fold_job"
IDLE_SECONDS = 120
_ENVIRONMENT = {
    **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"], "1"),
    # By default OpenMP's threads spin for milliseconds, which slows a fit many times on a loaded machine.
    "GOMP_SPINCOUNT": "3000",
    # loky would take a loaded data set for a leak, and restart the worker.
    "LOKY_MAX_MEMORY_LEAK_SIZE": str(1 << 50),
}


def run_and_save(function: Callable[[RunContext], object], context: RunContext, key: str) -> None:
    """Save the result of `function(context)` in the context's store under `key`."""
    context.store.put(key, function(context))


class Worker:
    """One process, which starts with its first job.

    Attributes:
        max_idle_bytes: The memory that the process may retain between jobs.
    """

    def __init__(self) -> None:
        self.max_idle_bytes = math.inf
        self._executor: ProcessPoolExecutor | None = None
        self._pid: Future[int] | None = None

    def start_job(self, job: Job, context: RunContext) -> Future[None]:
        """Start `job`. The future completes once its result is in the store of `context`."""
        self.restart_if_oversized()
        return self._submit_call(run_and_save, job.function, context, job.key)

    def _submit_call(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if self._executor is None:
            self._executor = ProcessPoolExecutor(
                1,
                timeout=IDLE_SECONDS,
                initializer=_initialize_process,
                initargs=(os.getpid(),),
                env=_ENVIRONMENT,
            )
        # loky replaces a process that was idle for IDLE_SECONDS, so the pid is read before each call.
        self._pid = self._executor.submit(os.getpid)
        return self._executor.submit(function, *arguments)

    def preload_modules(self, modules: Sequence[str]) -> Future[dict[str, str]]:
        """Import `modules` in the process. The result has the error text by module, for those that fail."""
        return self._submit_call(_import_modules, modules)

    def restart_if_oversized(self) -> None:
        """Kill an idle process above `max_idle_bytes`, since libraries seldom return freed memory."""
        if self._executor and self._pid and self._pid.done() and not self._pid.exception():
            with suppress(psutil.Error):
                usage = psutil.Process(self._pid.result()).memory_info()
                if usage.rss - getattr(usage, "shared", 0) > self.max_idle_bytes:
                    self.kill()

    def kill(self) -> None:
        """Kill the process. The next job starts a new one."""
        if self._executor is not None:
            self._executor.shutdown(wait=True, kill_workers=True)
            self._executor = None


_idle_workers: list[Worker] = []


@contextmanager
def acquire_workers(count: int, max_idle_bytes: float) -> Iterator[list[Worker]]:
    """Acquire workers for one run. They outlive it, so that the next run repeats no imports.

    Args:
        count: The number of workers.
        max_idle_bytes: The memory that each may retain between jobs.
    """
    workers = [_idle_workers.pop() if _idle_workers else Worker() for _ in range(count)]
    for worker in workers:
        worker.max_idle_bytes = max_idle_bytes
    try:
        yield workers
    finally:
        _idle_workers.extend(workers)


def start_first_worker() -> None:
    """Start a worker for the next run, so that its imports overlap those of this process."""
    _idle_workers.append(Worker())
    _idle_workers[-1].preload_modules([FOLD_JOB_MODULE])


def stop_idle_workers() -> None:
    """Kill the workers that no run holds, which is faster than an interpreter shutdown."""
    while _idle_workers:
        _idle_workers.pop().kill()


def _initialize_process(parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent decides.
    atexit.register(gc.unfreeze)  # Otherwise nanobind extensions report frozen objects as leaks at exit.
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Exit this process when the process `parent_pid` ends."""
    # On Windows, os.getppid() does not change when the parent exits.
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent_pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


def _import_modules(modules: Sequence[str]) -> dict[str, str]:
    errors = {}
    for module in modules:
        try:
            # Import-time warnings concern the libraries' use of one another, which the user cannot change.
            with warnings.catch_warnings(action="ignore"):
                import_module(module)
        except Exception as error:
            errors[module] = f"{type(error).__name__}: {error}"
    gc.freeze()  # Collections between jobs then pass over the libraries' objects.
    return errors
