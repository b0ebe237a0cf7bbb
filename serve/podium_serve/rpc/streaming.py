"""Triton's ModelStreamInfer call. A stream's requests are handled concurrently, so that they are batched."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue

import grpc
from google.protobuf.message import DecodeError

from podium_serve.rpc.admission import AdmissionController
from podium_serve.rpc.inference import InferenceHandler
from podium_serve.wire.messages import LazyInferRequest, Message, StatusError, get_message_class

MAX_READ_AHEAD = 32
"""The maximum number of pending requests per stream. Beyond it, gRPC's flow control blocks the sender."""
POLL_SECONDS = 0.2

_StreamResponse = get_message_class("ModelStreamInferResponse")


class StreamHandler:
    """Handles the inference streams of a worker.

    Args:
        inference: Handles each request.
        admission: The worker's admission control.
        draining: Set when the server shuts down.
    """

    def __init__(
        self, inference: InferenceHandler, admission: AdmissionController, draining: threading.Event
    ) -> None:
        self._inference = inference
        self._admission = admission
        self._draining = draining
        self._read_ahead = min(MAX_READ_AHEAD, admission.limits.max_queue)

    def handle_stream(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[Message]:
        """Yield a response or an error message for each serialized item of `requests`, in order."""
        try:
            with self._admission.admit_stream():
                yield from self._respond_in_order(requests, context)
        except StatusError as error:
            context.abort(error.code, str(error))

    def _respond_in_order(
        self, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[Message]:
        pending: SimpleQueue[Future[Message] | None] = SimpleQueue()
        free_slots = threading.Semaphore(self._read_ahead)

        def read_requests() -> None:
            with suppress(grpc.RpcError):
                while free_slots.acquire() and not self._draining.is_set():
                    if (data := next(requests, None)) is None:
                        break
                    pending.put(self._submit_request(data, context))
            pending.put(None)

        threading.Thread(target=read_requests, name="stream-reader", daemon=True).start()
        try:
            while future := self._get_next_future(pending):
                yield future.result()
                free_slots.release()
        finally:
            free_slots.release(self._read_ahead)
        if self._draining.is_set():
            raise StatusError(
                grpc.StatusCode.UNAVAILABLE,
                "ModelStreamInfer ended: the server is draining. Open a new stream.",
            )

    def _get_next_future(self, pending: SimpleQueue[Future[Message] | None]) -> Future[Message] | None:
        """Return the next future in `pending`, or None at the end of the stream or if idle while draining."""
        while True:
            try:
                return pending.get(timeout=POLL_SECONDS)
            except Empty:
                if self._draining.is_set():
                    return None

    def _submit_request(self, data: bytes, context: grpc.ServicerContext) -> Future[Message]:
        future: Future[Message] = Future()
        self._inference.submit_request(
            data, context, lambda result: future.set_result(_create_stream_response(data, result))
        )
        return future


def _create_stream_response(data: bytes, result: Message | StatusError) -> Message:
    if not isinstance(result, StatusError):
        return _StreamResponse(infer_response=result)
    response = _StreamResponse(error_message=f"{result.code.name}: {result}")
    with suppress(DecodeError):
        response.infer_response.id = LazyInferRequest.FromString(data).id
    return response
