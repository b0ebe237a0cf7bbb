"""A worker's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client import disable_created_metrics as _disable_created_metrics

_disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
_MODEL_LABELS = ("model", "version")


def _create_counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(name, description, labels, namespace="podium", registry=REGISTRY)


def _create_histogram(name: str, description: str, buckets: list[float], *labels: str) -> Histogram:
    return Histogram(
        name, description, [*_MODEL_LABELS, *labels], namespace="podium", registry=REGISTRY, buckets=buckets
    )


REQUESTS = _create_counter("requests", "Inference requests, by gRPC status.", *_MODEL_LABELS, "code")
SHED_REQUESTS = _create_counter(
    "shed", "Requests rejected at a limit, or dropped after their deadline.", "reason"
)
BUNDLE_LOADS = _create_counter("loads", "Bundles that were loaded or refused.", *_MODEL_LABELS, "outcome")
APPENDED_ROWS = _create_counter("appended_rows", "Rows in committed event requests.", *_MODEL_LABELS)
INPUT_VALUES = _create_counter(
    "input_values", "Values scored, a list's items included.", *_MODEL_LABELS, "input"
)
MISSING_VALUES = _create_counter("input_missing", "Values that were missing.", *_MODEL_LABELS, "input")
UNSEEN_VALUES = _create_counter(
    "input_unseen", "Categories absent from the training data.", *_MODEL_LABELS, "input"
)
LATENCY = _create_histogram(
    "request_seconds",
    "Time from a request's arrival to its response.",
    [round(step * 10.0**power, 6) for power in range(-4, 1) for step in (1, 2.5, 5)],
)
BATCH_ROWS = _create_histogram("batch_rows", "Rows scored at once.", [2**power for power in range(13)])
SHADOW_REQUESTS = _create_counter(
    "shadow_requests", "Requests copied to a shadow version.", *_MODEL_LABELS, "outcome"
)
SHADOW_DIFFERENCE = _create_histogram(
    "shadow_difference",
    "Mean absolute difference between a request's served and shadow outputs.",
    [0, *(10.0**power for power in range(-6, 7))],
    "output",
)
OBSERVED_REQUESTS = _create_counter(
    "observed_requests", "Requests submitted to an observer.", "observer", "outcome"
)
QUEUE_LENGTH = Gauge("podium_queue_length", "Requests waiting or being scored.", registry=REGISTRY)
