"""The gRPC client, with the DataFrame interface of a bundle."""

import ipaddress
import json
import os
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import grpc
import pandas as pd

from podium.arrays import Rows, concatenate_rows, count_rows, iterate_batches
from podium.bundle import build_request, build_submission, read_rows
from podium.errors import InputError
from podium.manifest import Manifest
from podium.reading import read_table
from podium.registry import get_installed_registry
from podium.schema import find_column, to_rows
from podium_serve.settings import WRITE_TOKEN_VARIABLE, read_token
from podium_serve.wire.event_frames import write_event_frame
from podium_serve.wire.messages import Message, StatusError, get_method_classes, get_method_descriptor
from podium_serve.wire.signature import Signature, read_response

TLS_PREFIX = "grpcs://"
CA_VARIABLE = "PODIUM_CA"
ROWS_PER_CALL = 5000
CONNECT_TIMEOUT_SECONDS = 30
"""How long to retry an address that has never answered, and may therefore be wrong."""
RETRY_INTERVAL_SECONDS = 0.2
MAX_BACKOFF_SECONDS = 2

# Scoring has no side effects and appending is idempotent, so every call is safe to retry.
_RETRY_POLICY = {
    "maxAttempts": 5,
    "initialBackoff": "0.1s",
    "maxBackoff": f"{MAX_BACKOFF_SECONDS}s",
    "backoffMultiplier": 2,
    "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"],
}
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.per_rpc_retry_buffer_size", 2**26),
    ("grpc.service_config", json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": _RETRY_POLICY}]})),
]
_INPUT_ERROR_CODES = (
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "UNAUTHENTICATED",
    "PERMISSION_DENIED",
    "FAILED_PRECONDITION",
)


@dataclass(frozen=True)
class _ModelMetadata:
    """The parsed ModelMetadata response."""

    name: str
    signature: Signature
    digest: str
    max_rows: int
    max_bytes: int
    records_requests: bool


class Client:
    """A connection to a served model. Use it as a context manager, or call `close`.

    Args:
        address: HOST:PORT, or grpcs://HOST:PORT for TLS.
        name: The model's name. It is optional if the server has one model.
        version: The model's version or alias. "" selects the default.
        token: The bearer token. The default is $PODIUM_TOKEN.
        ca: A PEM file of trusted root certificates, which enables TLS. With grpcs://, the default is
            $PODIUM_CA.
        timeout: The maximum seconds per call, including the wait for a server that is restarting.
        write_token: The bearer token of `append_events`. The default is $PODIUM_WRITE_TOKEN.
    """

    def __init__(
        self,
        address: str,
        name: str | None = None,
        *,
        version: str | int = "",
        token: str | None = None,
        ca: Path | str | None = None,
        timeout: float = 300,
        write_token: str | None = None,
    ) -> None:
        self.address = address
        self.name = name
        self.version = str(version)
        self.timeout = timeout
        self._token = token or read_token()
        self._write_token = write_token
        self._channel = _open_channel(address, ca)
        self._metadata: _ModelMetadata | None = None
        self._has_connected = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection."""
        self._channel.close()

    @property
    def manifest(self) -> Manifest:
        """The served model's manifest, which is fetched on first use."""
        return self._get_metadata().signature.manifest

    def predict(self, rows: pd.DataFrame | Path | str) -> pd.DataFrame:
        """Return the submission for `rows`, a DataFrame or a file with the columns of the task's test file.

        Raises:
            InputError: The rows, the model's name or the token is invalid.
            StatusError: The call failed for another reason, such as a timeout.
        """
        frame = read_rows(self.manifest, rows, get_installed_registry())
        while True:
            metadata = self._get_metadata()
            manifest = metadata.signature.manifest
            try:
                request = _read_row_ids(metadata, frame) | build_request(manifest, frame)
                outputs = concatenate_rows(list(self._score_in_batches(metadata, request)))
                return build_submission(manifest, frame, outputs, get_installed_registry())
            except InputError:
                # The model may have been replaced since the metadata was read, by one that accepts the rows.
                self._metadata = None
                if self._get_metadata().digest == metadata.digest:
                    raise

    def score(self, rows: Rows) -> Rows:
        """Return the output tensors for the request `rows`, as `Bundle.score` does."""
        return concatenate_rows(list(self._score_in_batches(self._get_metadata(), rows)))

    def append_events(
        self, table: str, rows: pd.DataFrame | Path | str, *, request_id: str | None = None
    ) -> list[str]:
        """Add rows to a table of the served model, as `Bundle.refresh` does. Either all or none are added.

        When this returns, the rows are on the server's disk, and every later request sees them.

        Args:
            table: The table's name.
            rows: A DataFrame or a file, within the server's limits on one request.
            request_id: A call with the same id and rows as an earlier one changes nothing. The default is a
                random id, which covers the client's own retries.

        Returns:
            The versions that hold the rows. Without `version`, these are all that read the table.

        Raises:
            InputError: The rows, the table or the write token is invalid, or the server accepts no events.
            StatusError: The call failed for another reason. The rows may have been added, so repeat it.
        """
        request = write_event_frame(read_table(rows))
        request.model_name = self.name or (
            self._metadata.name if self._metadata else self._get_only_model_name()
        )
        request.model_version = self.version
        request.table = table
        request.id = request_id or uuid.uuid4().hex
        token = self._write_token or read_token(variable=WRITE_TOKEN_VARIABLE)
        return self._call_method("AppendEvents", request, token).model_versions[:]

    def _score_in_batches(self, metadata: _ModelMetadata, rows: Rows) -> Iterator[Rows]:
        """Yield the outputs for `rows`, in batches that fit the server's row and byte limits."""
        row_count = count_rows(rows)
        batch_size = min(ROWS_PER_CALL, metadata.max_rows)
        if row_count <= batch_size:
            message = metadata.signature.write_request(rows, sends_ids=metadata.records_requests)
            message.model_name = metadata.name
            message.model_version = self.version
            message.parameters["manifest_digest"].string_param = metadata.digest
            if row_count <= 1 or message.ByteSize() <= metadata.max_bytes:
                yield read_response(self._call_method("ModelInfer", message))
                return
            batch_size = (row_count + 1) // 2
        for batch in iterate_batches(rows, batch_size):
            yield from self._score_in_batches(metadata, batch)

    def _get_metadata(self) -> _ModelMetadata:
        if (metadata := self._metadata) is None:
            response = self._call_with_fields(
                "ModelMetadata", name=self.name or self._get_only_model_name(), version=self.version
            )
            if "manifest" not in response.properties:
                raise InputError(
                    f"Model {response.name!r} at {self.address} has no manifest: it is a plain ONNX file, or "
                    "that is not a Podium server. Check the address, or use tritonclient."
                )
            properties = {key: json.loads(value) for key, value in response.properties.items()}
            signature = Signature(Manifest.model_validate(properties["manifest"]))
            metadata = self._metadata = _ModelMetadata(
                response.name,
                signature,
                properties["manifest_digest"],
                properties["max_rows"],
                properties["max_bytes"],
                properties.get("records_requests", False),
            )
        return metadata

    def _get_only_model_name(self) -> str:
        names = sorted({model.name for model in self._call_with_fields("RepositoryIndex").models})
        if len(names) != 1:
            raise InputError(
                f"`name` is not set, and {self.address} serves {len(names)} models. "
                f"Set it to one of: {', '.join(names)}."
            )
        return names[0]

    def _call_with_fields(self, method: str, **fields: Any) -> Message:
        return self._call_method(method, get_method_classes(method)[0](**fields))

    def _call_method(self, method: str, message: Message, token: str | None = None) -> Message:
        try:
            reply = self._send_request(method, message.SerializeToString(), token or self._token)
        except grpc.RpcError as error:
            description = f"{self.address} returned {error.code().name}: {error.details()}"
            if error.code().name in _INPUT_ERROR_CODES:
                raise InputError(description) from None
            raise StatusError(error.code(), description) from None
        return get_method_classes(method)[1].FromString(reply)

    def _send_request(self, method: str, payload: bytes, token: str | None) -> bytes:
        """Retry while the server is UNAVAILABLE. gRPC caps its own retries at 5, too few for a restart."""
        service = get_method_descriptor(method).containing_service
        call = self._channel.unary_unary(f"/{service.full_name}/{method}")
        headers = [("authorization", f"Bearer {token}")] if token else []
        start = time.monotonic()
        retry_seconds = self.timeout if self._has_connected else min(self.timeout, CONNECT_TIMEOUT_SECONDS)
        while True:
            try:
                reply = call(payload, self.timeout - (time.monotonic() - start), headers)
            except grpc.RpcError as error:
                has_time = time.monotonic() - start + MAX_BACKOFF_SECONDS < retry_seconds
                if error.code() != grpc.StatusCode.UNAVAILABLE or not has_time:
                    raise
                time.sleep(RETRY_INTERVAL_SECONDS)
            else:
                self._has_connected = True
                return reply


def _read_row_ids(metadata: _ModelMetadata, frame: pd.DataFrame) -> Rows:
    """Return the id column of `frame` if the server records requests, so that labels can be joined later."""
    column = metadata.signature.id_column
    is_needed = metadata.records_requests and column and find_column(frame, column.name)
    return to_rows(frame, [column]) if column and is_needed else {}


def _is_loopback(address: str) -> bool:
    """Return whether the gRPC target `address`, such as "dns:///localhost:8001", is on this machine."""
    host = urlsplit(f"//{address.rpartition('/')[2].removeprefix('ipv4:').removeprefix('ipv6:')}").hostname
    try:
        ip_address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return ip_address.is_loopback or ip_address.is_unspecified


def _open_channel(address: str, ca: Path | str | None) -> grpc.Channel:
    options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not _is_loopback(address)))]
    if not (ca or address.startswith(TLS_PREFIX)):
        return grpc.insecure_channel(address.removeprefix("grpc://"), options)
    ca = ca or os.environ.get(CA_VARIABLE)
    if ca and not Path(ca).is_file():
        raise InputError(f"ca={ca} is not a file. Give the PEM file of the server's certificate authority.")
    credentials = grpc.ssl_channel_credentials(Path(ca).read_bytes() if ca else None)
    return grpc.secure_channel(address.removeprefix(TLS_PREFIX), credentials, options)
