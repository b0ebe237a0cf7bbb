"""Unary calls that are answered by a callback, with no thread for each call.

grpcio's threaded server blocks a pool thread twice in each call, and those thread switches cost more than
scoring a row. grpc.aio costs more still. `CallbackExecutor` therefore receives a call's message on gRPC's own
polling thread, and sends the response from whichever thread completes it.

grpcio has no public interface for that. This module is the only one that uses its private `_server`, and if
that has other signatures than `_PRIVATE_PARAMETERS`, each call takes a pool thread through the public API.
"""

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from queue import SimpleQueue
from typing import Any, override

import grpc

from podium_serve.wire.messages import Message, StatusError

type ResponseCallback = Callable[[Message | StatusError], None]
"""Receives the response of a call, or its error. It must not block."""

_PRIVATE_PARAMETERS = {
    "_Context": "rpc_event state request_deserializer",
    "_receive_message": "state call request_deserializer",
    "_status": "rpc_event state serialized_response",
    "_unary_response_in_pool": "rpc_event state behavior argument_thunk request_deserializer "
    "response_serializer",
}


@dataclass(frozen=True)
class CallbackMethod:
    """The behaviour of a unary method, for `grpc.unary_unary_rpc_method_handler` without serializers.

    Attributes:
        submit_request: Takes the serialized request, its context and a callback, and must not block.
    """

    submit_request: Callable[[bytes, grpc.ServicerContext, ResponseCallback], None]

    def __call__(self, data: bytes, context: grpc.ServicerContext) -> bytes | None:
        """Block a pool thread until the request `data` is answered, and return the serialized response."""
        results: SimpleQueue[Message | StatusError] = SimpleQueue()
        self.submit_request(data, context, results.put)
        if isinstance(result := results.get(), StatusError):
            context.abort(result.code, str(result))
            return None
        return result.SerializeToString()


class CallbackExecutor(ThreadPoolExecutor):
    """A gRPC server's thread pool, which starts the calls of a `CallbackMethod` without a thread.

    Args:
        thread_count: The maximum number of threads, for all other calls.
        max_receiving: The maximum number of messages to receive at once without a thread. It bounds their
            memory, because further calls wait in the pool under gRPC's flow control.

    Attributes:
        is_supported: Whether the installed grpcio allows calls without a thread.
        receiving_count: The number of those calls that have arrived and are not yet submitted.
    """

    def __init__(self, thread_count: int, max_receiving: int) -> None:
        super().__init__(thread_count, "call")
        self._internals = _import_internals()
        self.is_supported = self._internals is not None
        self._max_receiving = max_receiving
        # Only the polling thread changes it.
        self.receiving_count = 0

    @override
    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        match arguments:
            case (task, event, state, CallbackMethod() as method, _, None, None) if (
                self.is_supported
                and self.receiving_count < self._max_receiving
                and task is self._internals._unary_response_in_pool
            ):
                return self._receive_request(event, state, method)
        return super().submit(function, *arguments, **keywords)

    def _receive_request(self, event: Any, state: Any, method: CallbackMethod) -> None:
        store_message = self._internals._receive_message(state, event.call, None)

        def start_call() -> None:
            try:
                self._start_call(event, state, method)
            finally:
                self.receiving_count -= 1

        def handle_event(message_event: Any) -> Any:
            finished_state, callbacks = store_message(message_event)
            # gRPC logs an error in these callbacks. One that is raised here would end its polling thread.
            return finished_state, [*callbacks, start_call]

        self.receiving_count += 1
        event.call.start_server_batch([self._internals.cygrpc.ReceiveMessageOperation(0)], handle_event)
        state.due.add(self._internals._RECEIVE_MESSAGE_TOKEN)

    def _start_call(self, event: Any, state: Any, method: CallbackMethod) -> None:
        context = self._internals._Context(event, state, None)

        def send_result(result: Message | StatusError) -> None:
            if isinstance(result, StatusError):
                context.set_code(result.code)
                context.set_details(str(result))
                self._internals._status(event, state, None)
            else:
                self._internals._status(event, state, result.SerializeToString())

        data, state.request = state.request, None
        if data is None:
            message = f'"{event.call_details.method}" requires exactly one request message.'
            send_result(StatusError(grpc.StatusCode.UNIMPLEMENTED, message))
        else:
            method.submit_request(data, context, send_result)


def _import_internals() -> Any:
    """Return the module `grpc._server`, or None if it differs from what `CallbackExecutor` expects."""
    try:
        module = import_module("grpc._server")
        parameters = {
            name: " ".join(inspect.signature(getattr(module, name)).parameters)
            for name in _PRIVATE_PARAMETERS
        }
        has_state = {"due", "request"} <= vars(module._RPCState()).keys()
        has_constants = {"cygrpc", "_RECEIVE_MESSAGE_TOKEN"} <= vars(module).keys()
    except ImportError, AttributeError, TypeError:
        return None
    return module if parameters == _PRIVATE_PARAMETERS and has_state and has_constants else None
