"""The HTTP server of one worker, which runs on a thread beside the gRPC server."""

import math
import socket
import threading

import uvicorn

from podium.errors import InputError
from podium_serve.rest.application import create_application
from podium_serve.rpc.events import EventHandler
from podium_serve.rpc.service import Service
from podium_serve.settings import Settings, get_address_family

KEEP_ALIVE_SECONDS = 620
"""Longer than the idle timeouts of common load balancers, which would otherwise reuse a closed connection."""


class RestServer:
    """Binds the HTTP port and starts serving.

    Args:
        service: Answers the inference and metadata requests.
        events: Answers the requests that append events.
        settings: Gives the host, the limits, the token and the TLS files.
        port: The port to listen on.

    Raises:
        InputError: The port cannot be bound.
    """

    def __init__(self, service: Service, events: EventHandler, settings: Settings, port: int) -> None:
        config = uvicorn.Config(
            create_application(service, events, settings.access, settings.limits),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            # uvicorn warns of each malformed request, so a caller could flood the log.
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(settings.drain_seconds),
            ssl_certfile=settings.access.certificate,
            ssl_keyfile=settings.access.key,
        )
        config.load()
        self._server = uvicorn.Server(config)
        listener = _create_listener(settings, port)
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], name="http", daemon=True)
        self._thread.start()

    def request_stop(self) -> None:
        """Close the port and the idle connections, and let active requests finish."""
        self._server.should_exit = True

    def wait_until_stopped(self) -> None:
        """Block until the active requests have finished, or `drain_seconds` have passed."""
        self._thread.join()


def _create_listener(settings: Settings, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (settings.host, port), family=get_address_family(settings.host), reuse_port=settings.workers > 1
        )
    except OSError as error:
        raise InputError(
            f"Port {port} on {settings.host} cannot be bound: {error.strerror}. Choose another --http-port."
        ) from error
    # Connections inherit this. asyncio omits it for such a listener, and each response would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
