"""The REST routes of the Open Inference Protocol."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from typing import Any

import grpc
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from podium_serve.rest.codec import JSON_LENGTH_HEADER, BodyCodec
from podium_serve.rpc.admission import SPARE_THREADS, RequestTooLargeError, reject_request
from podium_serve.rpc.events import EventHandler
from podium_serve.rpc.inference import MAX_INLINE_BYTES
from podium_serve.rpc.service import Service
from podium_serve.settings import AUTHORIZATION_MESSAGE, Access, Limits
from podium_serve.wire.messages import Message, StatusError

type Endpoint = Callable[[Request], Awaitable[Response]]

DISCONNECT_WATCH_SECONDS = 0.05
"""The wait after which a request is dropped if its client leaves. Watching costs a task for each request."""
BEARER_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_HTTP_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    grpc.StatusCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    grpc.StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    grpc.StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    grpc.StatusCode.FAILED_PRECONDITION: HTTPStatus.PRECONDITION_FAILED,
    grpc.StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    grpc.StatusCode.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
}


def create_application(service: Service, events: EventHandler, access: Access, limits: Limits) -> Starlette:
    """Return the ASGI application that answers with `service` and `events`, under `access` and `limits`."""

    def create_route(path: str, endpoint: Endpoint, method: str = "GET") -> Route:
        return Route(path, partial(_call_authorized, access, endpoint), methods=[method])

    def create_metadata_route(path: str, rpc_method: str, key: str = "", method: str = "GET") -> Route:
        return create_route(path, partial(_get_metadata, service, rpc_method, key), method)

    endpoints = _BodyEndpoints(service, events, limits)
    routes = []
    for model_path in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            create_route(f"{model_path}/infer", endpoints.handle_inference, "POST"),
            Route(f"{model_path}/events/{{table}}", endpoints.handle_events, methods=["POST"]),
            create_route(f"{model_path}/ready", partial(_get_model_ready, service)),
            create_metadata_route(f"{model_path}/config", "ModelConfig", "config"),
            create_metadata_route(model_path, "ModelMetadata"),
        ]
    routes += [
        Route("/v2/health/live", partial(_get_metadata, service, "ServerLive", "")),
        Route("/v2/health/ready", partial(_get_server_ready, service)),
        create_metadata_route("/v2", "ServerMetadata"),
        create_metadata_route("/v2/repository/index", "RepositoryIndex", "models", "POST"),
    ]
    error_types = (StatusError, HTTPException, ClientDisconnect)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(error_types, _create_error_response))


async def _call_authorized(access: Access, endpoint: Endpoint, request: Request) -> Response:
    if not access.is_authorized(request.headers.get("Authorization", "")):
        raise HTTPException(HTTPStatus.UNAUTHORIZED, AUTHORIZATION_MESSAGE, BEARER_CHALLENGE)
    return await endpoint(request)


async def _get_metadata(service: Service, method: str, key: str, request: Request) -> Response:
    """Respond with the result of the RPC `method`, or only with its field `key` if that is not ""."""
    fields = service.call_method(method, **request.path_params)
    return JSONResponse(fields[key] if key else fields)


async def _get_server_ready(service: Service, request: Request) -> Response:
    return _create_ready_response(service.is_ready)


async def _get_model_ready(service: Service, request: Request) -> Response:
    name = request.path_params["name"]
    service.repository.get_model(name, request.path_params.get("version", ""))
    return _create_ready_response(service.is_ready, name=name)


def _create_ready_response(is_ready: bool, **fields: str) -> Response:
    status = HTTPStatus.OK if is_ready else HTTPStatus.SERVICE_UNAVAILABLE
    return JSONResponse({**fields, "ready": is_ready}, status)


async def _create_error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path[:200]}: {error.detail}"
        return JSONResponse({"error": message}, error.status_code, error.headers)
    status = HTTPStatus.BAD_REQUEST
    if isinstance(error, RequestTooLargeError):
        status = HTTPStatus.CONTENT_TOO_LARGE
    elif isinstance(error, StatusError):
        status = _HTTP_STATUSES.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR)
    headers = BEARER_CHALLENGE if status == HTTPStatus.UNAUTHORIZED else None
    return JSONResponse({"error": str(error)}, status, headers)


def _create_codec(request: Request) -> BodyCodec:
    path = request.path_params
    return BodyCodec(path["name"], path.get("version", ""), request.headers.get(JSON_LENGTH_HEADER))


class _HttpContext:
    """The `CallContext` of `request`, whose body has been read."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._disconnection: asyncio.Future[Any] | None = None
        self._timer = asyncio.get_running_loop().call_later(DISCONNECT_WATCH_SECONDS, self._watch_connection)

    def _watch_connection(self) -> None:
        # After the body, the only remaining ASGI event is http.disconnect.
        self._disconnection = asyncio.ensure_future(self._request.receive())

    def close(self) -> None:
        (self._disconnection or self._timer).cancel()

    def invocation_metadata(self) -> Iterable[tuple[str, str]]:
        return self._request.headers.items()

    def time_remaining(self) -> float:
        return math.inf

    def is_active(self) -> bool:
        return not (self._disconnection and self._disconnection.done())


class _BodyEndpoints:
    """Reads bodies on the event loop. Scoring and commits run on other threads."""

    def __init__(self, service: Service, events: EventHandler, limits: Limits) -> None:
        self._events = events
        self._inference = service.inference
        self._limits = limits
        self._pool = ThreadPoolExecutor(limits.max_queue + SPARE_THREADS, "http")
        self._buffered_bytes = 0
        self._results = _ResultChannel()

    async def handle_inference(self, request: Request) -> Response:
        return await self._read_body(request, self._score_body)

    async def handle_events(self, request: Request) -> Response:
        self._events.check_authorization(request.headers.get("Authorization", ""))
        return await self._read_body(request, self._append_body)

    async def _read_body(
        self, request: Request, respond: Callable[[Request, bytearray], Awaitable[Response]]
    ) -> Response:
        self._check_headers(request)
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                self._buffered_bytes += len(chunk)
                self._check_body_size(len(body))
                self._check_buffered_bytes()
            return await respond(request, body)
        finally:
            self._buffered_bytes -= len(body)

    def _check_headers(self, request: Request) -> None:
        self._check_body_size(int(request.headers.get("Content-Length", 0)))
        if (encoding := request.headers.get("Content-Encoding", "identity")) != "identity":
            raise HTTPException(
                HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
                f"Content-Encoding {encoding[:100]!r} is not supported. Send the body uncompressed.",
            )

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self._limits.max_bytes:
            raise RequestTooLargeError(
                f"The body has {byte_count:,} bytes or more. "
                f"Send at most {self._limits.max_bytes:,} (--max-bytes)."
            )

    def _check_buffered_bytes(self) -> None:
        """Bound the memory of incomplete bodies too, which admission control has not yet counted."""
        if self._buffered_bytes > self._limits.max_queued_bytes:
            raise reject_request(
                "queue", f"The queue is full: over {self._limits.max_queued_bytes:,} bytes. Retry later."
            )

    async def _append_body(self, request: Request, body: bytearray) -> Response:
        decode = partial(_create_codec(request).decode_events, table=request.path_params["table"])
        loop = asyncio.get_running_loop()
        message = await loop.run_in_executor(self._pool, self._events.handle_request, bytes(body), decode)
        fields = {"model_name": message.model_name, "model_versions": message.model_versions[:]}
        return JSONResponse(fields | ({"id": message.id} if message.id else {}))

    async def _score_body(self, request: Request, body: bytearray) -> Response:
        codec = _create_codec(request)
        context = _HttpContext(request)
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        respond = partial(self._results.set_result, future)
        try:
            self._inference.submit_request(bytes(body), context, respond, codec.decode_request)
            message: Message | StatusError = await future
        finally:
            context.close()
        if isinstance(message, StatusError):
            raise message
        if len(body) <= MAX_INLINE_BYTES:
            content, headers = codec.encode_response(message)
        else:
            content, headers = await loop.run_in_executor(self._pool, codec.encode_response, message)
        return Response(content, headers=headers)


class _ResultChannel:
    """Completes asyncio futures from other threads, with one wake-up of the event loop for each batch."""

    def __init__(self) -> None:
        self._results: deque[tuple[asyncio.Future[Any], Any]] = deque()
        self._is_scheduled = False

    def set_result(self, future: asyncio.Future[Any], result: object) -> None:
        self._results.append((future, result))
        if not self._is_scheduled:
            self._is_scheduled = True
            future.get_loop().call_soon_threadsafe(self._deliver_results)

    def _deliver_results(self) -> None:
        # Cleared first, so that a result which the loop below misses schedules another call.
        self._is_scheduled = False
        while self._results:
            future, result = self._results.popleft()
            if not future.cancelled():
                future.set_result(result)
