"""Handles one inference request, from its bytes to its response or its error status."""

import math
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import grpc
from google.protobuf.message import DecodeError

from podium.arrays import Rows, count_rows
from podium.errors import InputError
from podium_serve.models.repository import ModelRepository
from podium_serve.models.served_model import ServedModel
from podium_serve.observability.dispatch import ObserverDispatcher
from podium_serve.observability.logging import log_event, log_failure
from podium_serve.observability.metrics import REQUESTS, SHED_REQUESTS
from podium_serve.observability.observers import RequestRecord
from podium_serve.rpc.admission import AdmissionController, RequestTooLargeError
from podium_serve.rpc.callback_dispatch import ResponseCallback
from podium_serve.rpc.shadow import ShadowScorer
from podium_serve.wire.messages import LazyInferRequest, Message, StatusError
from podium_serve.wire.signature import Signature, write_response

MAX_STATUS_CHARACTERS = 600
"""A status is sent in the HTTP/2 trailers, which clients limit to a few thousand bytes."""
MAX_RECORDED_ID_CHARACTERS = 256
"""The prediction log repeats a request's id on each of its rows."""
MAX_INLINE_BYTES = 2**15
"""A larger request is decoded on a pool thread, since the receiving thread serves every other call too."""
TRACE_HEADERS = ("traceparent", "tracestate")


class CallContext(Protocol):
    """The part of `grpc.ServicerContext` that scoring needs from any transport."""

    def time_remaining(self) -> float:
        """Return the seconds until the caller's deadline."""

    def is_active(self) -> bool:
        """Return whether the caller still waits for the response."""

    def invocation_metadata(self) -> Iterable[tuple[str, str]]:
        """Return the call's headers, with lower-case names."""


@dataclass(slots=True)
class _Call:
    """The state of one request. `request` and the fields after it are set once it is decoded."""

    byte_count: int
    context: CallContext
    respond: ResponseCallback
    start_time: float
    record: RequestRecord | None
    request: Message = None
    model: ServedModel | None = None
    shadow: ServedModel | None = None
    output_names: Sequence[str] = ()
    is_admitted: bool = False
    deadline: float = math.inf

    def is_active(self) -> bool:
        return time.perf_counter() < self.deadline and self.context.is_active()


class InferenceHandler:
    """Decodes, admits, scores and encodes requests.

    Args:
        repository: The served models.
        admission: The worker's admission control.
        log_requests: Whether to log each request.
        dispatcher: Receives a record of each request. None makes no records.
    """

    def __init__(
        self,
        repository: ModelRepository,
        admission: AdmissionController,
        log_requests: bool,
        dispatcher: ObserverDispatcher | None,
    ) -> None:
        self._repository = repository
        self._admission = admission
        self._log_requests = log_requests
        self._dispatcher = dispatcher
        self._shadow_scorer = ShadowScorer(admission.limits.max_bytes)
        self._decoding_pool = ThreadPoolExecutor(admission.limits.max_queue + 1, "decode")

    def submit_request(
        self,
        data: bytes,
        context: CallContext,
        respond: ResponseCallback,
        decode: Callable[[bytes], Message] = LazyInferRequest.FromString,
    ) -> None:
        """Start answering one request, without blocking.

        Args:
            data: The serialized request.
            context: The state of its call.
            respond: Called once, on any thread, with the ModelInferResponse or the error.
            decode: Converts `data` to a `LazyInferRequest`.
        """
        record = _start_record(context) if self._dispatcher else None
        call = _Call(len(data), context, respond, time.perf_counter(), record)
        if len(data) <= MAX_INLINE_BYTES:
            self._start_call(call, data, decode)
            return
        try:
            # The pool's own queue has no limit, so a request must count while it waits there.
            self._admit_call(call)
        except StatusError as error:
            self._fail_call(call, error)
        else:
            self._decoding_pool.submit(self._start_call, call, data, decode)

    def _admit_call(self, call: _Call) -> None:
        if not call.is_admitted:
            self._admission.admit_request(call.byte_count)
            call.is_admitted = True

    def _start_call(self, call: _Call, data: bytes, decode: Callable[[bytes], Message]) -> None:
        try:
            call.request = decode(data)
            model = self._route_call(call)
            self._admit_call(call)
            timeout = min(call.context.time_remaining(), _get_request_timeout(call.request))
            call.deadline = call.start_time + timeout
            rows = model.signature.read_request(call.request, self._admission.check_row_count)
            on_result = partial(self._answer_call, call, model, rows, time.perf_counter())
        except Exception as error:
            self._fail_call(call, error)
        else:
            model.submit_rows(rows, call.output_names, call.is_active, on_result)

    def _route_call(self, call: _Call) -> ServedModel:
        """Set the model, the shadow and the output names of `call`, and return the model."""
        request = call.request
        if call.record:
            request.id = request.id or call.record.request_id
            call.record.request_id = request.id[:MAX_RECORDED_ID_CHARACTERS]
        version = request.model_version
        routes = self._repository.get_routes(request.model_name, version)
        call.model = model = routes.models[version]
        # A canary is compatible with the default, whose metadata is what the caller has read.
        if "manifest_digest" in request.parameters:
            _check_digest(model, request.parameters["manifest_digest"].string_param)
        call.output_names = model.signature.get_requested_outputs(request)
        if not (version or model.signature.selects_optional_output(call.output_names)):
            call.model = model = routes.sample_model()
            call.shadow = routes.shadow
        return model

    def _answer_call(
        self, call: _Call, model: ServedModel, rows: Rows, decoded_time: float, result: Rows | Exception
    ) -> None:
        if isinstance(result, Exception):
            self._fail_call(call, result)
            return
        try:
            outputs = {name: result[name] for name in call.output_names}
            if record := call.record:
                start_time = call.start_time
                record.scoring_interval = (decoded_time - start_time, time.perf_counter() - start_time)
                record.inputs, record.outputs = rows, outputs
                if isinstance(model.signature, Signature):
                    record.is_tabular = True
                    record.row_ids = model.signature.read_row_ids(call.request, count_rows(rows))
            response = write_response(call.request, model.version, outputs)
            if call.shadow:
                self._shadow_scorer.submit_request(call.shadow, call.request, call.byte_count, outputs)
        except Exception as error:
            self._fail_call(call, error)
        else:
            model.success_counter.inc()
            model.latency.observe(time.perf_counter() - call.start_time)
            self._finish_call(call, grpc.StatusCode.OK, response)

    def _fail_call(self, call: _Call, error: Exception) -> None:
        model = call.model
        code, message = _convert_error(error, model)
        REQUESTS.labels(model.name if model else "", model.version if model else "", code.name).inc()
        if not isinstance(error, RequestTooLargeError):
            error = StatusError(code, message[:MAX_STATUS_CHARACTERS])
        self._finish_call(call, code, error)

    def _finish_call(self, call: _Call, code: grpc.StatusCode, result: Message | StatusError) -> None:
        if call.is_admitted:
            self._admission.release_request(call.byte_count)
        model, record = call.model, call.record
        seconds = time.perf_counter() - call.start_time
        if self._log_requests:
            log_event(
                "request",
                model=model and model.name,
                version=model and model.version,
                code=code.name,
                bytes=call.byte_count,
                seconds=round(seconds, 6),
            )
        if record and self._dispatcher:
            record.model, record.version = (model.name, model.version) if model else ("", "")
            record.code, record.seconds = code.name, seconds
            self._dispatcher.submit_record(record, call.byte_count)
        call.respond(result)


def _start_record(context: CallContext) -> RequestRecord:
    return RequestRecord(
        request_id=uuid.uuid4().hex,
        transport="grpc" if isinstance(context, grpc.ServicerContext) else "rest",
        trace_headers={name: value for name, value in context.invocation_metadata() if name in TRACE_HEADERS},
        start_time=time.time(),
    )


def _get_request_timeout(request: Message) -> float:
    """Return Triton's per-request `timeout` parameter, converted from microseconds to seconds."""
    if "timeout" not in request.parameters:
        return math.inf
    parameter = request.parameters["timeout"]
    return (parameter.int64_param or parameter.uint64_param or math.inf) / 1e6


def _check_digest(model: ServedModel, digest: str) -> None:
    """Reject a request whose `digest` shows that the client's metadata predates a model replacement."""
    if digest != model.signature.digest:
        message = (
            f"Model {model.name!r} has changed: manifest_digest is {digest!r}, "
            f"expected {model.signature.digest!r}. Read its metadata again."
        )
        raise StatusError(grpc.StatusCode.FAILED_PRECONDITION, message)


def _convert_error(error: Exception, model: ServedModel | None) -> tuple[grpc.StatusCode, str]:
    if isinstance(error, StatusError):
        if error.code == grpc.StatusCode.DEADLINE_EXCEEDED:
            SHED_REQUESTS.labels("expired").inc()
        return error.code, str(error)
    if isinstance(error, InputError | DecodeError):
        return grpc.StatusCode.INVALID_ARGUMENT, str(error)
    log_failure("scoring_failed", error, model=model and model.name, version=model and model.version)
    return grpc.StatusCode.INTERNAL, f"Scoring failed with {type(error).__name__}. See the server's log."
