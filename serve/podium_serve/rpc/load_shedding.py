"""Load shedding for calls that are pending inside gRPC, before any handler has received them.

When Python is the bottleneck, calls accumulate there while the model queues stay short. gRPC does not expose
the length of that backlog, and at its own limit cancels calls without a reason. A busy worker therefore
periodically sends itself a marker call, which joins the end of the backlog. If more calls than the limit
arrive ahead of the marker, the excess is rejected.
"""

import secrets
import sys
from collections.abc import Callable
from typing import Any, override

import grpc

from podium_serve.observability.metrics import SHED_REQUESTS
from podium_serve.wire.messages import SERVICE

MIN_LIMIT = 256
"""The minimum limit. It exceeds the number of calls that arrive while a marker is in transit."""

_INFER_METHOD = f"/{SERVICE.full_name}/ModelInfer"


class BacklogInterceptor(grpc.ServerInterceptor):
    """Rejects excess inference calls. gRPC invokes it from one thread, in order of arrival.

    Args:
        max_queue: The number of pending calls to allow. It is raised to `MIN_LIMIT`.
        is_busy: Returns whether the worker has active requests.
    """

    def __init__(self, max_queue: int, is_busy: Callable[[], bool]) -> None:
        self._limit = max(max_queue, MIN_LIMIT)
        self._is_busy = is_busy
        self._marker_method = f"/podium.Marker/{secrets.token_hex(8)}"
        self._marker: grpc.Future | None = None
        self._calls_since_marker = 0
        self._abort_handler = create_abort_handler(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            f"The queue is full: over {self._limit} calls are pending. Retry later.",
        )
        self._shed_counter = SHED_REQUESTS.labels("queue")

    @property
    def options(self) -> list[tuple[str, int]]:
        """The server options that set gRPC's own backlog limits far above this limit, as a last resort."""
        return [
            ("grpc.server.max_pending_requests", 24 * self._limit),
            ("grpc.server.max_pending_requests_hard_limit", 32 * self._limit),
        ]

    def attach_to_server(self, server: grpc.Server) -> None:
        """Open a private local port on `server` for markers. The shared port may reach another worker."""
        if sys.platform == "linux":
            server.add_insecure_port(address := f"unix-abstract:podium-{secrets.token_hex(8)}")
        else:
            address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        self._channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])

    @override
    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        if details.method == self._marker_method:
            self._marker = None
            return None
        self._calls_since_marker += 1
        if self._calls_since_marker > self._limit and details.method == _INFER_METHOD:
            if self._marker is not None and not self._marker.done():
                self._shed_counter.inc()
                return self._abort_handler
            if self._is_busy():
                self._marker = self._channel.unary_unary(self._marker_method).future(b"")
                self._calls_since_marker = 0
        return continuation(details)


def create_abort_handler(code: grpc.StatusCode, message: str) -> grpc.RpcMethodHandler:
    """Return a handler that aborts any call with `code` and `message`, before reading a request."""
    return grpc.stream_stream_rpc_method_handler(lambda requests, context: context.abort(code, message))
