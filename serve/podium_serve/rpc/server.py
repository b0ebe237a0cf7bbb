"""The gRPC server of one worker: inference, health and reflection, with TLS and token authentication."""

import ctypes
import sys
import time
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from podium.errors import InputError
from podium_serve.events.compaction import Compactor
from podium_serve.events.live_bundle import LiveBundle
from podium_serve.models.repository import ModelRepository
from podium_serve.observability.dispatch import ObserverDispatcher, create_observers
from podium_serve.observability.metrics import REGISTRY
from podium_serve.rpc.admission import SPARE_THREADS, AdmissionController
from podium_serve.rpc.callback_dispatch import CallbackExecutor
from podium_serve.rpc.events import EventHandler
from podium_serve.rpc.load_shedding import BacklogInterceptor, create_abort_handler
from podium_serve.rpc.service import Service
from podium_serve.settings import AUTHORIZATION_MESSAGE, Access, Settings
from podium_serve.wire.messages import EVENT_SERVICE, POOL, SERVICE

SHUTDOWN_DELAY_SECONDS = 0.1
"""The delay before stopping, since gRPC then cancels the calls that it has not yet dispatched."""

_PROBE_METHODS = (
    f"/{health.SERVICE_NAME}/",
    f"/{SERVICE.full_name}/ServerLive",
    f"/{SERVICE.full_name}/ServerReady",
)


class Server:
    """Loads the models and starts serving. It binds the port only after they are warmed up.

    Args:
        settings: The server's settings.

    Attributes:
        service: Answers the inference and metadata calls.
        events: Answers the calls that append events.

    Raises:
        InputError: No model can be loaded, or the port cannot be bound.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        limits = settings.limits
        accepts_events = settings.access.write_token is not None
        self._repository = ModelRepository(settings.root, settings.name, settings.threads, accepts_events)
        self._compactor = Compactor(settings.compact_seconds)
        observers = create_observers(settings)
        self._dispatcher = ObserverDispatcher(observers) if observers else None
        self._repository.load_models()
        admission = AdmissionController(limits)
        backlog = BacklogInterceptor(limits.max_queue, lambda: admission.request_count > 0)
        self.service = Service(self._repository, admission, settings.log_requests, self._dispatcher)
        executor = CallbackExecutor(limits.max_queue + limits.max_streams + SPARE_THREADS, limits.max_queue)
        self.events = EventHandler(
            self._repository, admission, settings.access, lambda: executor.receiving_count > 0
        )
        self._health = _HealthServicer()
        self._was_ready: bool | None = None
        self._server = grpc.server(
            executor,
            handlers=[self.service.create_handler(), self.events.create_handler()],
            interceptors=[backlog, _TokenInterceptor(settings.access)]
            if settings.access.token
            else [backlog],
            options=[
                ("grpc.so_reuseport", int(settings.workers > 1)),
                # By default, a client that pings more than once in 5 minutes is disconnected.
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.max_ping_strikes", 0),
                ("grpc.max_receive_message_length", limits.max_bytes),
                *backlog.options,
            ],
        )
        backlog.attach_to_server(self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        _enable_reflection(self._server)
        _bind_port(self._server, settings)
        self._publish_health()
        self._server.start()

    def refresh(self) -> None:
        """Load, replace and unload models whose directories have changed, and update the health status."""
        previous_models = self._repository.models
        self._repository.refresh()
        self._publish_health()
        if self._repository.models is not previous_models:
            del previous_models
            _release_free_memory()

    def apply_events(self) -> None:
        """Apply the events that other workers have appended, so that the next request need not."""
        for live_bundle in self._list_live_bundles():
            live_bundle.apply_entries()

    def compact_events(self) -> None:
        """Write the events that are due into their bundles, and wait for that."""
        for log in [live_bundle.log for live_bundle in self._list_live_bundles()]:
            self._compactor.compact_if_due(log)

    def _list_live_bundles(self) -> list[LiveBundle]:
        return [model.live_bundle for model in self._repository.list_models() if model.live_bundle]

    def collect_metrics(self) -> list[Any]:
        """Return the current Prometheus metric families of this worker."""
        for model in self._repository.list_models():
            model.flush_metrics()
        return list(REGISTRY.collect())

    def drain(self) -> None:
        """Fail the readiness probes, reject new calls, and wait up to `drain_seconds` for active calls."""
        self.service.draining.set()
        self._health.enter_graceful_shutdown()
        time.sleep(SHUTDOWN_DELAY_SECONDS)
        stopped = self._server.stop(self._settings.drain_seconds)
        self._health.cancel_watches()
        stopped.wait()

    def close_observers(self, deadline: float) -> None:
        """Deliver the last records, until `deadline`, a `time.monotonic` value."""
        if self._dispatcher:
            self._dispatcher.close(deadline)

    def _publish_health(self) -> None:
        if (is_ready := self.service.is_ready) != self._was_ready:
            self._was_ready = is_ready
            for service in (health.OVERALL_HEALTH, SERVICE.full_name):
                self._health.set(service, "SERVING" if is_ready else "NOT_SERVING")


class _HealthServicer(health.HealthServicer):
    """Tracks Watch calls, which never end by themselves and would delay shutdown."""

    def __init__(self) -> None:
        super().__init__()
        self._watches: set[grpc.ServicerContext] = set()

    def Watch(self, request: Any, context: grpc.ServicerContext, send_response_callback: Any = None) -> Any:
        self._watches.add(context)
        if not context.add_callback(lambda: self._watches.discard(context)):
            self._watches.discard(context)
        return super().Watch(request, context, send_response_callback)

    def cancel_watches(self) -> None:
        for context in list(self._watches):
            context.cancel()


class _TokenInterceptor(grpc.ServerInterceptor):
    """Requires the token for every call except health probes, since Kubernetes cannot send one."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._abort_handler = create_abort_handler(grpc.StatusCode.UNAUTHENTICATED, AUTHORIZATION_MESSAGE)

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        authorization = dict(details.invocation_metadata).get("authorization", "")
        is_allowed = details.method.startswith(_PROBE_METHODS) or self._access.is_authorized(authorization)
        if details.method.startswith(f"/{EVENT_SERVICE.full_name}/"):
            is_allowed = is_allowed or self._access.is_authorized_to_write(authorization)
        return continuation(details) if is_allowed else self._abort_handler


def _release_free_memory() -> None:
    """Return the memory of a replaced model to the system. glibc would keep it in its arenas."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _enable_reflection(server: grpc.Server) -> None:
    for module in (health_pb2, reflection_pb2):
        POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    names = [SERVICE.full_name, EVENT_SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server, POOL)


def _bind_port(server: grpc.Server, settings: Settings) -> None:
    access = settings.access
    try:
        if access.key and access.certificate:
            pair = access.key.read_bytes(), access.certificate.read_bytes()
            server.add_secure_port(settings.address, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(settings.address)
    except RuntimeError as error:
        raise InputError(
            f"Port {settings.port} on {settings.host} cannot be bound. Choose another --port."
        ) from error
