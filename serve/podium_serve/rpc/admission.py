"""Admission control: requests beyond the limits are rejected, so that admitted requests finish in time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc

from podium_serve.observability.metrics import QUEUE_LENGTH, SHED_REQUESTS
from podium_serve.settings import Limits
from podium_serve.wire.messages import StatusError

SPARE_THREADS = 16
"""Threads in addition to those of the admitted calls, for health probes and for rejections."""


class RequestTooLargeError(StatusError):
    """A request exceeds a size limit, so a retry cannot succeed.

    Args:
        message: The status details.
    """

    def __init__(self, message: str) -> None:
        super().__init__(grpc.StatusCode.RESOURCE_EXHAUSTED, message)


def reject_request(reason: str, message: str) -> StatusError:
    """Count a rejection with the metric label `reason`, and return its error with `message`."""
    SHED_REQUESTS.labels(reason).inc()
    return StatusError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)


class AdmissionController:
    """Counts the active requests and streams of a worker.

    Attributes:
        limits: The worker's limits. Exceeding one raises a `StatusError` with RESOURCE_EXHAUSTED.
        request_count: The number of requests that are queued or being scored.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.request_count = self._queued_bytes = 0
        self._lock = threading.Lock()
        self._released = threading.Condition(self._lock)
        self._stream_slots = threading.Semaphore(limits.max_streams)
        QUEUE_LENGTH.set_function(lambda: self.request_count)

    def admit_request(self, byte_count: int) -> None:
        """Count a request of `byte_count` bytes, or reject it if the queue is full."""
        with self._lock:
            if (
                self.request_count >= self.limits.max_queue
                or self._queued_bytes + byte_count > self.limits.max_queued_bytes
            ):
                raise reject_request(
                    "queue",
                    f"The queue is full: {self.request_count} requests (--max-queue {self.limits.max_queue}) "
                    f"and {self._queued_bytes:,} of {self.limits.max_queued_bytes:,} bytes. Retry later.",
                )
            self.request_count += 1
            self._queued_bytes += byte_count

    def release_request(self, byte_count: int) -> None:
        """Release an admitted request of `byte_count` bytes."""
        with self._lock:
            self.request_count -= 1
            self._queued_bytes -= byte_count
            self._released.notify_all()

    def wait_until(self, predicate: Callable[[], bool], timeout: float) -> None:
        """Block for up to `timeout` seconds until `predicate` holds. Each release re-evaluates it."""
        with self._lock:
            self._released.wait_for(predicate, timeout)

    def check_row_count(self, row_count: int) -> None:
        """Reject a request whose `row_count` exceeds `limits.max_rows`."""
        if row_count > self.limits.max_rows:
            SHED_REQUESTS.labels("rows").inc()
            raise RequestTooLargeError(
                f"The request has {row_count:,} rows. Send at most {self.limits.max_rows:,} (--max-rows)."
            )

    @contextmanager
    def admit_stream(self) -> Iterator[None]:
        """Hold a stream slot during a `with` block, or reject the stream if none is free."""
        if not self._stream_slots.acquire(blocking=False):
            raise reject_request(
                "streams",
                f"--max-streams {self.limits.max_streams} is reached. Close a stream, or retry later.",
            )
        try:
            yield
        finally:
            self._stream_slots.release()
