"""The server's settings, and the validation that prevents its accidental exposure."""

import hmac
import ipaddress
import os
import socket
from dataclasses import dataclass, field
from pathlib import Path

from podium.errors import InputError

TOKEN_VARIABLE = "PODIUM_TOKEN"
WRITE_TOKEN_VARIABLE = "PODIUM_WRITE_TOKEN"
AUTHORIZATION_MESSAGE = (
    "The `authorization` header is missing or invalid. Send `authorization: Bearer TOKEN`."
)


@dataclass(frozen=True)
class Limits:
    """The limits of one worker. A request that exceeds one gets RESOURCE_EXHAUSTED.

    Attributes:
        max_bytes: The maximum size of a request.
        max_rows: The maximum number of rows in a request.
        max_queue: The maximum number of requests that are queued or being scored.
        max_streams: The maximum number of open streams.
    """

    max_bytes: int = 64 * 2**20
    max_rows: int = 100_000
    max_queue: int = 256
    max_streams: int = 64

    @property
    def max_queued_bytes(self) -> int:
        """The maximum total size of the queued requests."""
        return 4 * self.max_bytes


@dataclass(frozen=True)
class Access:
    """The authentication and TLS settings.

    Attributes:
        token: The bearer token that callers must send, or None to accept every caller.
        certificate: The PEM file of the certificate chain, or None for plain text.
        key: The PEM file of its private key.
        write_token: The bearer token for appending events, or None to refuse them.
    """

    token: str | None = field(default=None, repr=False)
    certificate: Path | None = None
    key: Path | None = None
    write_token: str | None = field(default=None, repr=False)

    def is_authorized(self, authorization: str) -> bool:
        """Return whether the header value `authorization` holds the token, or no token is required."""
        return self.token is None or _has_bearer_token(authorization, self.token)

    def is_authorized_to_write(self, authorization: str) -> bool:
        """Return whether there is a write token, and the header value `authorization` holds it."""
        return self.write_token is not None and _has_bearer_token(authorization, self.write_token)


def _has_bearer_token(authorization: str, token: str) -> bool:
    scheme, _, credentials = authorization.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(credentials.encode(), token.encode())


@dataclass(frozen=True)
class Settings:
    """The options of `podium serve`.

    Attributes:
        root: A run, bundle or ONNX file, or a directory of them.
        name: The name of a single model. None uses the name of `root`.
        host: The IP address to listen on.
        port: The gRPC port, or 0 for a free port.
        http_port: The REST port, 0 for a free port, or None to disable REST.
        workers: The number of worker processes.
        threads: The number of scoring threads per batch.
        limits: The limits of each worker.
        access: The authentication and TLS settings.
        metrics_port: The HTTP port for Prometheus, or None to disable it.
        poll_seconds: The interval between scans of `root`.
        drain_seconds: The grace period for active calls at shutdown.
        log_requests: Whether to log each request.
        compact_seconds: The age at which appended events are written into their bundle.
        prediction_log: The directory of the prediction log, or None to write none.
        prediction_log_seconds: The interval between its files.
        observers: The registered names of the plugins' observers to enable.
    """

    root: Path
    name: str | None
    host: str
    port: int
    http_port: int | None
    workers: int
    threads: int
    limits: Limits
    access: Access
    metrics_port: int | None
    poll_seconds: float
    drain_seconds: float
    log_requests: bool
    compact_seconds: float
    prediction_log: Path | None
    prediction_log_seconds: float
    observers: tuple[str, ...]

    @property
    def address(self) -> str:
        """The HOST:PORT to listen on, with brackets around an IPv6 host."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def get_address_family(host: str) -> socket.AddressFamily:
    """Return the socket family of the IP address `host`."""
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def read_token(
    file: Path | None = None, variable: str = TOKEN_VARIABLE, option: str = "--token-file"
) -> str | None:
    """Return a bearer token, or None if neither source is set.

    Args:
        file: The file that holds it.
        variable: The environment variable to read if `file` is None.
        option: The command line option that gave `file`, for error messages.

    Raises:
        InputError: The file is unreadable, or the token is invalid. A blank token must not disable access
            control.
    """
    try:
        text = file.read_text(encoding="utf-8") if file else os.environ.get(variable)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"{option} {file} cannot be read: {type(error).__name__}. Give a readable UTF-8 file."
        ) from error
    if text is None:
        return None
    if not (token := text.strip()) or not (token.isascii() and token.isprintable()):
        raise InputError(
            f"{file or variable} must hold a token of one line of printable ASCII, "
            f"got {'other characters' if token else 'a blank value'}."
        )
    return token


def read_write_token(accept_events: bool, file: Path | None, token: str | None) -> str | None:
    """Return the server's write token, or None if it accepts no events.

    Args:
        accept_events: Whether --accept-events is given.
        file: The token's file. None reads $PODIUM_WRITE_TOKEN.
        token: The token for scoring, which it must differ from.

    Raises:
        InputError: The token is absent or invalid, or `file` is given without `accept_events`.
    """
    if not accept_events:
        if file:
            raise InputError(f"--write-token-file {file} has no effect alone. Add --accept-events.")
        return None
    write_token = read_token(file, WRITE_TOKEN_VARIABLE, "--write-token-file")
    if write_token in (None, token):
        raise InputError(
            "--accept-events needs a write token that differs from the token for scoring. "
            f"Set {WRITE_TOKEN_VARIABLE} or --write-token-file."
        )
    return write_token


def validate_host(host: str, access: Access, allow_unauthenticated: bool) -> str:
    """Validate the address to listen on.

    Args:
        host: An IP address, or "localhost".
        access: The authentication settings.
        allow_unauthenticated: Whether a non-loopback address is allowed without a token.

    Returns:
        The normalized IP address.

    Raises:
        InputError: `host` is not an IP address, or would expose the server without authentication.
    """
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError as error:
        raise InputError(f"--host {host!r} is not an IP address. Give one, such as 127.0.0.1.") from error
    if not (address.is_loopback or access.token or allow_unauthenticated):
        raise InputError(
            f"--host {host} would let other machines call without a token. "
            f"Set {TOKEN_VARIABLE} or --token-file, or pass --allow-unauthenticated."
        )
    return str(address)
