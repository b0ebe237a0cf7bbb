"""The interface by which plugins observe inference requests. Register observers with `podium_observers`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from podium.arrays import Array, Rows


@dataclass(kw_only=True, slots=True)
class RequestRecord:
    """One finished inference request. Observers share it, so they must not modify it or its arrays.

    Attributes:
        request_id: The request's `id`, cut to 256 characters, or else a random one that the response carries.
        transport: "grpc" or "rest".
        trace_headers: The caller's `traceparent` and `tracestate`, if it sent them.
        start_time: When the worker received it, in seconds since 1970 UTC.
        seconds: The time until its response or error was ready.
        scoring_interval: When it entered the batch queue and when its outputs were ready, in seconds after
            `start_time`. None if it was not scored.
        code: The name of its gRPC status, such as "OK" or "INVALID_ARGUMENT".
        model: The model's name, or "" if the request named no served model.
        version: The version that it was routed to, or "".
        inputs: The decoded inputs by name, or {} if it was not scored. A bundle's have N rows each.
        outputs: The returned tensors by name, or {} if it was not scored.
        is_tabular: Whether the first axis of every input and output is the request's rows, as for a bundle.
        row_ids: [N] strings, if the request has the task's id column. Otherwise None.
    """

    request_id: str
    transport: str
    trace_headers: Mapping[str, str]
    start_time: float
    seconds: float = 0.0
    scoring_interval: tuple[float, float] | None = None
    code: str = "OK"
    model: str = ""
    version: str = ""
    inputs: Rows = field(default_factory=dict)
    outputs: Rows = field(default_factory=dict)
    is_tabular: bool = False
    row_ids: Array | None = None


class RequestObserver(ABC):
    """Receives finished requests. Each worker creates one instance, and calls it from a thread of its own.

    An observer cannot change, fail or hold back a response. Its exceptions are logged, and records are
    dropped while it is too far behind.

    Attributes:
        interval_seconds: The maximum time for which records accumulate between calls of `observe_requests`.
    """

    interval_seconds: float = 0.1

    @abstractmethod
    def observe_requests(self, records: Sequence[RequestRecord]) -> None:
        """Process `records`: at least one request, in the order in which they finished."""

    def close(self) -> None:  # noqa: B027
        """Release resources. It is called once at shutdown, after the last records."""
