"""Shadow scoring: a second version scores a request after its response is complete."""

import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np

from podium.arrays import Array, Rows
from podium_serve.models.served_model import ServedModel
from podium_serve.observability.metrics import SHADOW_DIFFERENCE, SHADOW_REQUESTS
from podium_serve.wire.messages import Message

MAX_PENDING_REQUESTS = 32


class ShadowScorer:
    """Scores on one background thread, outside admission control, and drops what it cannot keep up with.

    Args:
        max_pending_bytes: The maximum total size of the requests that wait for it.
    """

    def __init__(self, max_pending_bytes: int) -> None:
        self._max_pending_bytes = max_pending_bytes
        self._pending_count = self._pending_bytes = 0
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(1, "shadow")

    def submit_request(self, model: ServedModel, request: Message, byte_count: int, outputs: Rows) -> None:
        """Queue a request without blocking.

        Args:
            model: The shadow version.
            request: A `LazyInferRequest` that has been answered.
            byte_count: Its size.
            outputs: The tensors of its response.
        """
        with self._lock:
            if (
                self._pending_count >= MAX_PENDING_REQUESTS
                or self._pending_bytes + byte_count > self._max_pending_bytes
            ):
                SHADOW_REQUESTS.labels(model.name, model.version, "dropped").inc()
                return
            self._pending_count += 1
            self._pending_bytes += byte_count
        self._pool.submit(self._score_request, model, request, byte_count, outputs)

    def _score_request(self, model: ServedModel, request: Message, byte_count: int, outputs: Rows) -> None:
        outcome = "scored"
        try:
            rows = model.signature.read_request(request, lambda _: None)
            names = [output.name for output in model.signature.outputs]
            results: SimpleQueue[Rows | Exception] = SimpleQueue()
            model.submit_rows(rows, names, lambda: True, results.put)
            if isinstance(result := results.get(), Exception):
                raise result
            for name, values in result.items():
                if name in outputs and values.size:
                    difference = _compute_difference(outputs[name], values)
                    SHADOW_DIFFERENCE.labels(model.name, model.version, name).observe(difference)
        except Exception:
            outcome = "failed"
        with self._lock:
            self._pending_count -= 1
            self._pending_bytes -= byte_count
        SHADOW_REQUESTS.labels(model.name, model.version, outcome).inc()


def _compute_difference(served: Array, shadow: Array) -> float:
    """Return the mean absolute difference. Unequal labels, shapes or missing values differ by 1.

    >>> _compute_difference(np.array([1.0, np.nan, np.nan]), np.array([3.0, np.nan, 0.0]))
    1.0
    """
    if served.shape != shadow.shape:
        return 1.0
    if served.dtype.kind != "f" or shadow.dtype.kind != "f":
        return float(np.mean(served != shadow))
    is_equal = (served == shadow) | (np.isnan(served) & np.isnan(shadow))
    differences = np.nan_to_num(np.abs(served[~is_equal] - shadow[~is_equal]), nan=1, posinf=1)
    return float(differences.sum() / served.size)
