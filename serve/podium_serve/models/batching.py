"""Dynamic batching with no timer.

A request that finds its model idle is scored immediately. Requests that arrive in the meantime are queued,
and the model's scoring thread then takes them as one batch. No thread waits for a queued request.
"""

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc

from podium.arrays import Rows, concatenate_rows, count_rows, take_rows
from podium_serve.observability.logging import log_failure
from podium_serve.wire.messages import StatusError

TARGET_BATCH_SECONDS = 0.02
"""The duration that batches are sized for. It bounds the wait behind a large request."""
FIXED_COST_MULTIPLE = 8
MAX_BATCH_SECONDS = 0.25
"""A batch may instead take that multiple of a one-row call, up to this duration, to amortize a fixed cost."""
MIN_BATCH_ROWS = 32
"""The lower bound of the batch size, since a call may have a large fixed cost."""
CONTENTION_BATCH_COUNT = 8
"""After this many consecutive single-request batches, the batcher stops yielding to other threads."""

type ResultCallback = Callable[[Rows | Exception], None]
"""Receives the output tensors of a request, or its error. It must not block."""

# Both release the GIL. Windows has no sched_yield, and there a sleep of 0 has the same effect.
_yield_cpu = getattr(os, "sched_yield", lambda: time.sleep(0))


@dataclass(slots=True)
class _PendingRequest:
    rows: Rows
    row_count: int
    is_active: Callable[[], bool]
    on_result: ResultCallback

    def deliver_result(self, result: Rows | Exception) -> None:
        try:
            self.on_result(result)
        except Exception as error:
            log_failure("response_failed", error)


class Batcher:
    """The request queue and the scoring thread of one model.

    Args:
        score: Computes the output tensors of a batch.
        max_rows: The maximum number of rows in a batch.
        fixed_seconds: The duration of `score` for one row.
    """

    def __init__(self, score: Callable[[Rows], Rows], max_rows: int, fixed_seconds: float = 0) -> None:
        self._target_seconds = min(
            max(TARGET_BATCH_SECONDS, FIXED_COST_MULTIPLE * fixed_seconds), MAX_BATCH_SECONDS
        )
        self._score = score
        self._max_rows = max_rows
        self._batch_rows = min(MIN_BATCH_ROWS, max_rows)
        self._queue: deque[_PendingRequest] = deque()
        self._lock = threading.Lock()
        self._is_busy = False
        self._contention_countdown = 0
        # Its idle thread holds no reference to the model, and exits when the model is unloaded.
        self._executor = ThreadPoolExecutor(1, "score")

    def submit_rows(self, rows: Rows, is_active: Callable[[], bool], on_result: ResultCallback) -> None:
        """Queue rows, to be scored together with other waiting requests.

        Args:
            rows: The N request rows. A large request is split, and each part joins the end of the queue.
            is_active: Returns whether the caller still needs the result.
            on_result: Called once, on the scoring thread, with output tensors of N rows or with the error.
                That is a `StatusError` if `is_active` returned False before the rows were scored.
        """
        row_count = count_rows(rows)
        request = _PendingRequest(rows, row_count, is_active, on_result)
        if row_count <= self._batch_rows:
            self._enqueue_request(request)
        else:
            self._enqueue_part(request, 0, [])

    def _enqueue_part(self, request: _PendingRequest, start: int, parts: list[Rows]) -> None:
        """Queue one batch of `request` from row `start`. `parts` holds the outputs of the earlier rows."""
        end = min(start + self._batch_rows, request.row_count)

        def add_part(result: Rows | Exception) -> None:
            if not isinstance(result, Exception):
                parts.append(result)
                if end < request.row_count:
                    self._enqueue_part(request, end, parts)
                    return
                result = call_or_return_error(lambda: concatenate_rows(parts))
            request.on_result(result)

        rows = take_rows(request.rows, slice(start, end))
        self._enqueue_request(_PendingRequest(rows, end - start, request.is_active, add_part))

    def _enqueue_request(self, request: _PendingRequest) -> None:
        with self._lock:
            self._queue.append(request)
            if self._is_busy:
                return
            self._is_busy = True
        self._executor.submit(self._process_queue)

    def _process_queue(self) -> None:
        is_busy = True
        while is_busy:
            self._yield_to_callers()
            self._score_requests([request for request in self._take_batch() if _check_active(request)])
            with self._lock:
                is_busy = self._is_busy = bool(self._queue)

    def _yield_to_callers(self) -> None:
        """Yield the CPU while the queue grows. On one core, other requests cannot be queued otherwise."""
        self._contention_countdown = (
            CONTENTION_BATCH_COUNT if len(self._queue) > 1 else max(self._contention_countdown - 1, 0)
        )
        queue_length = 0
        while self._contention_countdown and queue_length < len(self._queue) < self._batch_rows:
            queue_length = len(self._queue)
            _yield_cpu()

    def _take_batch(self) -> list[_PendingRequest]:
        with self._lock:
            batch = [self._queue.popleft()]
            free_rows = self._batch_rows - batch[0].row_count
            columns = batch[0].rows.keys()
            while (
                self._queue
                and self._queue[0].row_count <= free_rows
                and self._queue[0].rows.keys() == columns
            ):
                batch.append(self._queue.popleft())
                free_rows -= batch[-1].row_count
        return batch

    def _score_requests(self, requests: Sequence[_PendingRequest]) -> None:
        """Deliver the result of each of `requests`. Bisect a failed batch to isolate the invalid request."""
        if not requests:
            return
        result = call_or_return_error(lambda: self._score_and_resize(requests))
        if not isinstance(result, Exception):
            for request, outputs in zip(requests, result, strict=True):
                request.deliver_result(outputs)
        elif len(requests) == 1:
            requests[0].deliver_result(result)
        else:
            self._score_requests(requests[: len(requests) // 2])
            self._score_requests(requests[len(requests) // 2 :])

    def _score_and_resize(self, requests: Sequence[_PendingRequest]) -> list[Rows]:
        """Return the output tensors of each of `requests`, and adapt the batch size to their duration."""
        parts = [request.rows for request in requests]
        rows = concatenate_rows(parts) if len(parts) > 1 else parts[0]
        start_time = time.perf_counter()
        outputs = self._score(rows)
        seconds = time.perf_counter() - start_time
        row_count = count_rows(rows)
        if 2 * row_count > self._batch_rows:
            target_rows = int(row_count * min(self._target_seconds / seconds, 4))
            self._batch_rows = min(max(target_rows, MIN_BATCH_ROWS), self._max_rows)
        if len(parts) == 1:
            return [outputs]
        bounds = itertools.accumulate((request.row_count for request in requests), initial=0)
        return [take_rows(outputs, slice(start, end)) for start, end in itertools.pairwise(bounds)]


def call_or_return_error[T](function: Callable[[], T]) -> T | Exception:
    """Return the result of `function`, or the exception that it raises."""
    try:
        return function()
    except Exception as error:
        return error
    except BaseException as error:
        # A step that calls sys.exit must not end the scoring thread's loop.
        return RuntimeError(f"Scoring was interrupted by {type(error).__name__}.")


def _check_active(request: _PendingRequest) -> bool:
    """Return whether `request` is still active. Otherwise deliver DEADLINE_EXCEEDED."""
    if request.is_active():
        return True
    request.deliver_result(create_deadline_error(f"a request of {request.row_count} rows"))
    return False


def create_deadline_error(description: str) -> StatusError:
    """Return the DEADLINE_EXCEEDED error for the request that `description` names."""
    return StatusError(
        grpc.StatusCode.DEADLINE_EXCEEDED,
        f"The deadline of {description} expired in the queue. Raise its timeout.",
    )
