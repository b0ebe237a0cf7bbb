"""A worker process, and the supervisor's handle to it."""

import gc
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any

from podium.errors import PodiumError
from podium_serve.observability.logging import configure_json_logging, log_failure
from podium_serve.settings import Settings

if TYPE_CHECKING:
    from podium_serve.rest.server import RestServer
    from podium_serve.rpc.server import Server

METRICS_TIMEOUT_SECONDS = 5
EVENT_POLL_SECONDS = 0.02
OBSERVER_GRACE_SECONDS = 1.5
"""The observers' time beyond `drain_seconds`. The supervisor kills the worker 2 seconds beyond it."""


class Worker:
    """Starts a process that serves until SIGTERM, a stop command, or the death of the supervisor.

    Args:
        settings: The server's settings.

    Attributes:
        process: The worker process.
        status_pipe: Becomes readable when the worker starts serving, fails to start, or exits.
        is_serving: Whether the last status was a successful start.
    """

    def __init__(self, settings: Settings) -> None:
        # Forking is unsafe once gRPC or OpenMP has started threads.
        context = multiprocessing.get_context("spawn")
        self._command_pipe, command_pipe = context.Pipe()
        self.status_pipe, status_pipe = context.Pipe(duplex=False)
        self.process = context.Process(target=_run_worker, args=(settings, command_pipe, status_pipe))
        self.process.start()
        command_pipe.close()
        status_pipe.close()
        self.is_serving = False
        self._lock = threading.Lock()

    def read_status(self) -> PodiumError | None:
        """Block until the next status. Return None if the worker is serving, or else its error."""
        try:
            startup_error = self.status_pipe.recv()
        except EOFError:
            startup_error = PodiumError(f"Worker process {self.process.pid} exited. See the log above.")
        self.is_serving = startup_error is None
        return startup_error

    def collect_metrics(self) -> list[Any]:
        """Return the worker's Prometheus metric families, or [] if it is starting, dead or unresponsive."""
        with self._lock, suppress(EOFError, OSError):
            if self.is_serving:
                while self._command_pipe.poll():
                    self._command_pipe.recv()
                self._command_pipe.send("metrics")
                if self._command_pipe.poll(METRICS_TIMEOUT_SECONDS):
                    return self._command_pipe.recv()
        return []

    def request_stop(self) -> None:
        """Tell the worker to drain and exit, or terminate it if it is not serving yet."""
        # On Windows, terminate() kills the process without draining it.
        with self._lock, suppress(OSError):
            if self.is_serving:
                self.is_serving = False
                self._command_pipe.send("stop")
            else:
                self.process.terminate()

    def join_or_kill(self, deadline: float) -> None:
        """Wait for the process until `deadline`, a `time.monotonic` value, and then kill it."""
        self.process.join(max(deadline - time.monotonic(), 0))
        self.process.kill()
        self.process.join()


def _run_worker(settings: Settings, command_pipe: Connection, status_pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    configure_json_logging()
    from podium_serve.rpc.server import Server

    try:
        server = Server(settings)
        rest_server = _start_rest_server(server, settings)
    except PodiumError as error:
        status_pipe.send(error)
        return
    # Library objects are never freed, and traversing them would add 50 ms to each full collection.
    gc.freeze()
    signal_socket = create_signal_socket(signal.SIGTERM)
    stop_event = threading.Event()
    _start_polling(server.refresh, settings.poll_seconds, stop_event, "refresh_failed")
    if settings.access.write_token:
        _start_polling(server.compact_events, settings.poll_seconds, stop_event, "compaction_error")
        if settings.workers > 1:
            _start_polling(server.apply_events, EVENT_POLL_SECONDS, stop_event, "replay_failed")
    with suppress(EOFError, OSError):
        status_pipe.send(None)
        while signal_socket not in wait([signal_socket, command_pipe]) and command_pipe.recv() == "metrics":
            command_pipe.send(server.collect_metrics())
    stop_event.set()
    observer_deadline = time.monotonic() + settings.drain_seconds + OBSERVER_GRACE_SECONDS
    if rest_server:
        rest_server.request_stop()
    server.drain()
    if rest_server:
        rest_server.wait_until_stopped()
    for compaction in multiprocessing.active_children():
        compaction.terminate()
    server.close_observers(observer_deadline)
    # Exit without waiting for a bundle that is still loading, or for calls past the grace period.
    os._exit(0)


def _start_rest_server(server: Server, settings: Settings) -> RestServer | None:
    if settings.http_port is None:
        return None
    from podium_serve.rest.server import RestServer

    return RestServer(server.service, server.events, settings, settings.http_port)


def _start_polling(
    action: Callable[[], None], interval_seconds: float, stop_event: threading.Event, failure_event: str
) -> None:
    def repeat_action() -> None:
        while not stop_event.wait(interval_seconds):
            try:
                action()
            except Exception as error:
                log_failure(failure_event, error)

    threading.Thread(target=repeat_action, daemon=True).start()


def create_signal_socket(*signals: int) -> socket.socket:
    """Return a socket that becomes readable when any thread receives one of `signals`."""
    # Windows accepts only sockets as wakeup descriptors.
    signal_socket, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())
    for signal_number in signals:
        signal.signal(signal_number, lambda *_: None)
    return signal_socket
