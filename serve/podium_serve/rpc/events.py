"""Handles one request to append events, from its bytes to its response or its error status."""

import logging
import threading
from collections.abc import Callable

import grpc
from google.protobuf.message import DecodeError

from podium.errors import InputError
from podium_serve.models.repository import ModelRepository
from podium_serve.models.served_model import ServedModel
from podium_serve.observability.logging import log_event, log_failure
from podium_serve.observability.metrics import APPENDED_ROWS
from podium_serve.rpc.admission import AdmissionController
from podium_serve.rpc.inference import MAX_STATUS_CHARACTERS
from podium_serve.settings import Access
from podium_serve.wire.event_frames import count_event_rows
from podium_serve.wire.messages import EVENT_SERVICE, AppendRequest, AppendResponse, Message, StatusError


class EventHandler:
    """Implements inference.EventService, for every transport.

    Args:
        repository: The served models.
        admission: The worker's admission control.
        access: Gives the write token.
        is_receiving: Returns whether an inference request has arrived and is not yet admitted.
    """

    def __init__(
        self,
        repository: ModelRepository,
        admission: AdmissionController,
        access: Access,
        is_receiving: Callable[[], bool],
    ) -> None:
        self._is_receiving = is_receiving
        self._repository = repository
        self._admission = admission
        self._access = access
        self._appending_threads: set[int] = set()

    def create_handler(self) -> grpc.GenericRpcHandler:
        """Return the gRPC handler of the service."""

        def handle_call(data: bytes, context: grpc.ServicerContext) -> Message:
            try:
                self.check_authorization(dict(context.invocation_metadata()).get("authorization", ""))
                return self.handle_request(data)
            except StatusError as error:
                context.abort(error.code, str(error))

        handlers = {
            "AppendEvents": grpc.unary_unary_rpc_method_handler(
                handle_call, None, AppendResponse.SerializeToString
            )
        }
        return grpc.method_handlers_generic_handler(EVENT_SERVICE.full_name, handlers)

    def check_authorization(self, authorization: str) -> None:
        """Raise a `StatusError` unless writing is on and the header `authorization` holds its token."""
        if self._access.write_token is None:
            message = "This server does not accept events. Start it with --accept-events and a write token."
            raise StatusError(grpc.StatusCode.PERMISSION_DENIED, message)
        if not self._access.is_authorized_to_write(authorization):
            message = "Appending events needs the write token. Send `authorization: Bearer WRITE_TOKEN`."
            raise StatusError(grpc.StatusCode.UNAUTHENTICATED, message)

    def handle_request(
        self, data: bytes, decode: Callable[[bytes], Message] = AppendRequest.FromString
    ) -> Message:
        """Append the events of an authorized request.

        Args:
            data: The serialized request.
            decode: Converts `data` to an AppendEventsRequest.

        Returns:
            The AppendEventsResponse, once the events are on disk.

        Raises:
            StatusError: The request failed, for any reason.
        """
        self._admission.admit_request(len(data))
        self._appending_threads.add(threading.get_ident())
        try:
            return self._append_to_versions(decode(data))
        except StatusError:
            raise
        except (InputError, DecodeError) as error:
            raise StatusError(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:MAX_STATUS_CHARACTERS]) from None
        except Exception as error:
            log_failure("append_failed", error)
            message = f"Appending failed with {type(error).__name__}. See the server's log."
            raise StatusError(grpc.StatusCode.INTERNAL, message) from None
        finally:
            self._admission.release_request(len(data))
            self._appending_threads.remove(threading.get_ident())

    def _append_to_versions(self, request: Message) -> Message:
        routes = self._repository.get_routes(request.model_name, request.model_version)
        model = routes.models[request.model_version]
        # A canary, a shadow and the target of a roll-back all need the events.
        others = [] if request.model_version else dict.fromkeys(routes.models.values())
        row_count = count_event_rows(request)
        self._admission.check_row_count(row_count)
        request.model_name = request.model_version = ""
        self._append_to_model(model, request, row_count)
        versions = [model.version]
        for other in others:
            if other is model or not other.live_bundle:
                continue
            try:
                self._append_to_model(other, request, row_count)
                versions.append(other.version)
            except InputError:
                log_event("events_skipped", logging.WARNING, model=other.name, version=other.version)
        return AppendResponse(model_name=model.name, model_versions=versions, id=request.id)

    def _append_to_model(self, model: ServedModel, request: Message, row_count: int) -> None:
        if not model.live_bundle:
            raise InputError(
                f"Model {model.name!r} stores no table, so it takes no events. "
                "Send its inputs with each request."
            )
        if model.live_bundle.append_request(request, self._wait_for_scoring):
            APPENDED_ROWS.labels(model.name, model.version).inc(row_count)

    def _wait_for_scoring(self, timeout: float) -> None:
        # Not by polling, since each wake-up would take the interpreter lock from the scoring thread.
        # A request that fails before its admission sends no notification, so the wait then lasts `timeout`.
        self._admission.wait_until(self._is_scoring_idle, timeout)

    def _is_scoring_idle(self) -> bool:
        return self._admission.request_count <= len(self._appending_threads) and not self._is_receiving()
