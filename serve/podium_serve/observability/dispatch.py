"""Creates a worker's observers, and delivers records to them on background threads."""

import threading
import time
from collections.abc import Mapping

from podium.errors import InputError
from podium.registry import get_installed_registry
from podium_serve.observability.logging import log_failure
from podium_serve.observability.metrics import OBSERVED_REQUESTS
from podium_serve.observability.observers import RequestObserver, RequestRecord
from podium_serve.observability.prediction_log import PredictionLog
from podium_serve.observability.tracing import create_span_observer
from podium_serve.settings import Settings

MAX_PENDING_BYTES = 64 * 2**20
"""The estimated size at which an observer's queue drops records. Delivery starts at half of it."""
RECORD_BYTES = 2048
ARRAY_BYTES = 256
VALUE_BYTES = 64
"""The approximate memory of a record, of an array, and of a string object or a list, without contents."""


def create_observers(settings: Settings) -> dict[str, RequestObserver]:
    """Return the observers that `settings` and the OpenTelemetry variables enable, by name.

    Raises:
        InputError: An observer is unknown or cannot be created.
    """
    observers = {name: _create_plugin_observer(name) for name in settings.observers}
    if settings.prediction_log:
        observers["prediction_log"] = PredictionLog(settings.prediction_log, settings.prediction_log_seconds)
    if span_observer := create_span_observer():
        observers["tracing"] = span_observer
    return observers


def _create_plugin_observer(name: str) -> RequestObserver:
    try:
        observer = get_installed_registry().get("observers", name)
    except Exception as error:
        raise InputError(f"--observer {name} cannot be created: {error}") from error
    if not isinstance(observer, RequestObserver):
        raise InputError(f"--observer {name} is a {type(observer).__name__}, expected a RequestObserver.")
    return observer


class ObserverDispatcher:
    """Gives each observer its own queue and thread, so that a slow one affects no other.

    Args:
        observers: The observers, by the name that their metrics and logs carry.
    """

    def __init__(self, observers: Mapping[str, RequestObserver]) -> None:
        self._queues = [_ObserverQueue(name, observer) for name, observer in observers.items()]

    def submit_record(self, record: RequestRecord, request_bytes: int) -> None:
        """Queue `record`, whose serialized request had `request_bytes` bytes, without blocking."""
        byte_count = RECORD_BYTES + request_bytes
        for values in (*record.inputs.values(), *record.outputs.values()):
            byte_count += ARRAY_BYTES + values.size * (VALUE_BYTES if values.dtype.hasobject else 8)
        for queue in self._queues:
            queue.submit_record(record, byte_count)

    def close(self, deadline: float) -> None:
        """Deliver the queued records and close the observers, until the `time.monotonic` value `deadline`."""
        for queue in self._queues:
            queue.request_stop()
        for queue in self._queues:
            queue.thread.join(max(deadline - time.monotonic(), 0))


class _ObserverQueue:
    def __init__(self, name: str, observer: RequestObserver) -> None:
        self._name = name
        self._observer = observer
        self._records: list[RequestRecord] = []
        self._pending_bytes = 0
        self._is_stopping = False
        self._condition = threading.Condition(threading.Lock())
        self.thread = threading.Thread(target=self._deliver_until_stopped, name="observer", daemon=True)
        self.thread.start()

    def submit_record(self, record: RequestRecord, byte_count: int) -> None:
        with self._condition:
            if self._pending_bytes >= MAX_PENDING_BYTES:
                OBSERVED_REQUESTS.labels(self._name, "dropped").inc()
                return
            self._records.append(record)
            self._pending_bytes += byte_count
            if self._is_due():
                self._condition.notify()

    def request_stop(self) -> None:
        with self._condition:
            self._is_stopping = True
            self._condition.notify()

    def _is_due(self) -> bool:
        return self._is_stopping or self._pending_bytes >= MAX_PENDING_BYTES // 2

    def _deliver_until_stopped(self) -> None:
        is_last_delivery = False
        while not is_last_delivery:
            with self._condition:
                self._condition.wait_for(self._is_due, self._observer.interval_seconds)
                is_last_delivery = self._is_stopping
                records, self._records, self._pending_bytes = self._records, [], 0
            if records:
                self._deliver_records(records)
                records = []
        try:
            self._observer.close()
        except Exception as error:
            log_failure("observer_failed", error, observer=self._name)

    def _deliver_records(self, records: list[RequestRecord]) -> None:
        outcome = "observed"
        try:
            self._observer.observe_requests(records)
        except Exception as error:
            outcome = "failed"
            log_failure("observer_failed", error, observer=self._name)
        OBSERVED_REQUESTS.labels(self._name, outcome).inc(len(records))
