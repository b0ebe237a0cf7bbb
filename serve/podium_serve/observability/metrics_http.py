"""The Prometheus endpoint for all workers, with the same TLS and token as the gRPC port."""

import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from typing import Any, override

from prometheus_client import CollectorRegistry, Metric, MetricsHandler
from prometheus_client.registry import Collector

from podium.errors import InputError
from podium_serve.settings import Access, Settings, get_address_family


class WorkerCollector(Collector):
    """Labels samples with their worker's index, so that a restart resets only that worker's counters.

    Args:
        read_metrics: Returns the metric families of each worker.
    """

    def __init__(self, read_metrics: Callable[[], Sequence[Iterable[Metric]]]) -> None:
        self._read_metrics = read_metrics

    @override
    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for index, families in enumerate(self._read_metrics()):
            for family in families:
                merged_family = merged.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                for sample in family.samples:
                    merged_family.add_sample(
                        sample.name, sample.labels | {"worker": str(index)}, sample.value
                    )
        return merged.values()


@contextmanager
def serve_metrics(metrics: CollectorRegistry, settings: Settings, port: int) -> Iterator[int]:
    """Serve the metrics over HTTP for the duration of a `with` block.

    Args:
        metrics: The registry to expose.
        settings: Gives the host, the token and the TLS files.
        port: The port to listen on, or 0 for a free port.

    Yields:
        The bound port.
    """

    class Handler(MetricsHandler):
        registry = metrics
        timeout = 10

        def do_GET(self) -> None:
            if settings.access.is_authorized(self.headers.get("Authorization", "")):
                super().do_GET()
            else:
                self.send_error(HTTPStatus.UNAUTHORIZED)

    class MetricsServer(ThreadingHTTPServer):
        address_family = get_address_family(settings.host)

        def handle_error(self, *_: Any) -> None:
            """Suppress the traceback of a client that disconnects or fails the TLS handshake."""

    with MetricsServer((settings.host, port), Handler) as http:
        if tls := create_tls_context(settings.access):
            http.socket = tls.wrap_socket(http.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=http.serve_forever, daemon=True).start()
        try:
            yield http.server_port
        finally:
            http.shutdown()


def create_tls_context(access: Access) -> ssl.SSLContext | None:
    """Return the server TLS context for `access`, or None if it has no TLS files.

    Raises:
        InputError: The certificate or the key is missing, or they do not match.
    """
    if not access.certificate and not access.key:
        return None
    if not access.certificate or not access.key:
        raise InputError(
            f"TLS needs both --tls-cert and --tls-key, got {access.certificate} and {access.key}. Set both."
        )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(access.certificate, access.key, password="")
    except OSError as error:
        raise InputError(
            f"--tls-cert {access.certificate} and --tls-key {access.key} cannot be loaded: {error}. "
            "Give a PEM certificate and its unencrypted key."
        ) from error
    return context
