"""The supervisor process: it reserves the port, restarts workers that die, and drains them at shutdown."""

import dataclasses
import logging
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import wait

from prometheus_client import CollectorRegistry, Counter

from podium.errors import InputError
from podium_serve.observability.logging import configure_json_logging, log_event
from podium_serve.observability.metrics_http import WorkerCollector, create_tls_context, serve_metrics
from podium_serve.settings import Settings, get_address_family
from podium_serve.worker import Worker, create_signal_socket

RETRY_SECONDS = 2
"""The delay before the next attempt, after a replacement worker fails to start."""


def run_supervisor(settings: Settings) -> None:
    """Serve with `settings` until SIGTERM or SIGINT.

    Raises:
        InputError: The port is in use, the TLS files are invalid, or there is no model to serve.
    """
    configure_json_logging()
    create_tls_context(settings.access)
    with ExitStack() as stack:
        port = _allocate_port(settings, settings.port, stack)
        http_port = (
            None if settings.http_port is None else _allocate_port(settings, settings.http_port, stack)
        )
        pool = _WorkerPool(settings := dataclasses.replace(settings, port=port, http_port=http_port))
        if (metrics_port := settings.metrics_port) is not None:
            with _wrap_port_errors(settings.host, metrics_port):
                metrics_port = stack.enter_context(serve_metrics(pool.metrics, settings, metrics_port))
        stack.callback(pool.stop)
        if pool.start():
            log_event(
                "serving",
                address=settings.address,
                http_port=http_port,
                metrics_port=metrics_port,
                workers=settings.workers,
            )
            pool.monitor_workers()
            log_event("draining")


class _WorkerPool:
    """The worker processes, with their combined metrics."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._workers: list[Worker] = []
        self._signal_socket = create_signal_socket(signal.SIGTERM, signal.SIGINT)
        self.metrics = CollectorRegistry()
        self.metrics.register(WorkerCollector(lambda: [worker.collect_metrics() for worker in self._workers]))
        self._restarts = Counter("podium_worker_restarts", "Workers replaced.", registry=self.metrics)

    def start(self) -> bool:
        """Start the workers, and return False if a signal arrives first. Raise a worker's start-up error."""
        self._workers = [Worker(self._settings) for _ in range(self._settings.workers)]
        for worker in self._workers:
            if self._signal_socket in wait([self._signal_socket, worker.status_pipe]):
                return False
            if startup_error := worker.read_status():
                raise startup_error
        return True

    def monitor_workers(self) -> None:
        """Replace workers that die or fail to start, until a signal arrives."""
        while self._signal_socket not in (
            ready := wait([self._signal_socket, *(worker.status_pipe for worker in self._workers)])
        ):
            for index, worker in enumerate(self._workers):
                if worker.status_pipe in ready:
                    self._workers[index] = self._handle_status(worker)

    def _handle_status(self, worker: Worker) -> Worker:
        """Read the status of `worker`, and return it if it is serving, or else its replacement."""
        was_serving = worker.is_serving
        startup_error = worker.read_status()
        if not startup_error:
            log_event("worker_replaced", worker_pid=worker.process.pid)
            return worker
        worker.join_or_kill(time.monotonic() + 1)
        if was_serving:
            log_event(
                "worker_died", logging.ERROR, worker_pid=worker.process.pid, exit_code=worker.process.exitcode
            )
            self._restarts.inc()
        else:
            log_event("worker_failed", logging.ERROR, reason=str(startup_error))
            wait([self._signal_socket], RETRY_SECONDS)
        return Worker(self._settings)

    def stop(self) -> None:
        deadline = time.monotonic() + self._settings.drain_seconds + 2
        for worker in self._workers:
            worker.request_stop()
        for worker in self._workers:
            worker.join_or_kill(deadline)


def _allocate_port(settings: Settings, port: int, stack: ExitStack) -> int:
    """Return `port`, or a free one for 0. With several workers, it stays reserved until `stack` closes."""
    with _wrap_port_errors(settings.host, port):
        if settings.workers == 1:
            return _probe_port(settings.host, port)
        return stack.enter_context(_reserve_port(settings.host, port))


def _probe_port(host: str, port: int) -> int:
    """Return `port`, or a free one for 0, after checking that a single worker can bind it exclusively."""
    with socket.create_server((host, port), family=get_address_family(host)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _reserve_port(host: str, port: int) -> Iterator[int]:
    """Bind a port for these workers only. gRPC by itself would silently share it with another server."""
    if sys.platform != "linux":
        raise InputError(
            f"--workers greater than 1 needs Linux's load-balanced SO_REUSEPORT, which {sys.platform} lacks. "
            "Use --workers 1, or run one server for each port."
        )
    with socket.socket(get_address_family(host)) as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((host, port))
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        yield reservation.getsockname()[1]


@contextmanager
def _wrap_port_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Port {port} on {host} cannot be bound: {error.strerror}. Choose another port."
        ) from error
