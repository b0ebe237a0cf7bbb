"""The RPC methods of the Open Inference Protocol."""

import json
import threading
from collections.abc import Callable
from typing import Any

import grpc

import podium
from podium_serve.models.repository import ModelRepository
from podium_serve.models.served_model import ServedModel
from podium_serve.observability.dispatch import ObserverDispatcher
from podium_serve.rpc.admission import AdmissionController
from podium_serve.rpc.callback_dispatch import CallbackMethod
from podium_serve.rpc.inference import InferenceHandler
from podium_serve.rpc.streaming import StreamHandler
from podium_serve.wire.messages import SERVICE, Message, StatusError, get_method_classes

EXTENSIONS = ["binary_tensor_data", "model_configuration"]
type MessageFields = dict[str, Any]


class Service:
    """Implements inference.GRPCInferenceService.

    Args:
        repository: The served models.
        admission: The worker's admission control.
        log_requests: Whether to log each request.
        dispatcher: Receives a record of each inference request. None makes no records.

    Attributes:
        draining: Set at shutdown, to fail readiness probes and end idle streams.
        repository: The served models.
        inference: Handles the inference requests of every transport.
    """

    def __init__(
        self,
        repository: ModelRepository,
        admission: AdmissionController,
        log_requests: bool,
        dispatcher: ObserverDispatcher | None,
    ) -> None:
        self.draining = threading.Event()
        self.repository = repository
        self._limits = admission.limits
        self._records_requests = dispatcher is not None
        self.inference = InferenceHandler(repository, admission, log_requests, dispatcher)
        self._streams = StreamHandler(self.inference, admission, self.draining)
        self._responders: dict[str, Callable[[Message], MessageFields]] = {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": self.is_ready},
            "ServerMetadata": lambda _: {
                "name": "podium",
                "version": podium.__version__,
                "extensions": EXTENSIONS,
            },
            "ModelReady": self._get_model_ready,
            "ModelMetadata": self._get_model_metadata,
            "ModelConfig": self._get_model_config,
            "RepositoryIndex": self._get_repository_index,
        }

    @property
    def is_ready(self) -> bool:
        """Whether a model is loaded and the server is not draining."""
        return bool(self.repository.routes) and not self.draining.is_set()

    def call_method(self, method: str, **fields: str) -> MessageFields:
        """Return the response fields of the health or metadata RPC `method`, for the request `fields`."""
        return self._responders[method](get_method_classes(method)[0](**fields))

    def create_handler(self) -> grpc.GenericRpcHandler:
        """Return the gRPC handler for all methods of the service."""
        handlers = {
            method: _create_unary_handler(method, respond) for method, respond in self._responders.items()
        }
        handlers["ModelInfer"] = grpc.unary_unary_rpc_method_handler(
            CallbackMethod(self.inference.submit_request)
        )
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(
            self._streams.handle_stream, None, _serialize_message
        )
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)

    def _get_model_ready(self, request: Message) -> MessageFields:
        routes = self.repository.routes.get(request.name)
        return {"ready": self.is_ready and routes is not None and request.version in routes.models}

    def _get_model_metadata(self, request: Message) -> MessageFields:
        model = self.repository.get_model(request.name, request.version)
        return model.signature.describe_tensors() | {
            "name": model.name,
            "versions": list(self.repository.models.get(model.name, [])),
            "platform": model.platform,
            "properties": self._get_properties(model),
        }

    def _get_model_config(self, request: Message) -> MessageFields:
        model = self.repository.get_model(request.name, request.version)
        parameters = {key: {"string_value": value} for key, value in self._get_properties(model).items()}
        tensors = model.signature.describe_tensors()
        config = {
            "name": model.name,
            "platform": model.platform,
            "max_batch_size": 0,
            "input": [
                _describe_config_tensor(tensor)
                | {"optional": tensor["name"] in model.signature.optional_inputs}
                for tensor in tensors["inputs"]
            ],
            "output": [_describe_config_tensor(tensor) for tensor in tensors["outputs"]],
            "parameters": parameters,
        }
        return {"config": config}

    def _get_repository_index(self, request: Message) -> MessageFields:
        models = self.repository.list_models()
        return {
            "models": [{"name": model.name, "version": model.version, "state": "READY"} for model in models]
        }

    def _get_properties(self, model: ServedModel) -> dict[str, str]:
        properties = model.signature.get_properties() | {
            "max_rows": self._limits.max_rows,
            "max_bytes": self._limits.max_bytes,
            "records_requests": self._records_requests,
        }
        return {key: json.dumps(value, ensure_ascii=False) for key, value in properties.items()}


def _describe_config_tensor(tensor: MessageFields) -> MessageFields:
    """Convert the ModelMetadata entry `tensor` to its spelling in Triton's ModelConfig."""
    datatype = "STRING" if tensor["datatype"] == "BYTES" else tensor["datatype"]
    return {"name": tensor["name"], "data_type": f"TYPE_{datatype}", "dims": tensor["shape"]}


def _serialize_message(message: Message) -> bytes:
    return message.SerializeToString()


def _create_unary_handler(method: str, respond: Callable[[Message], MessageFields]) -> grpc.RpcMethodHandler:
    request_class, response_class = get_method_classes(method)

    def handle_call(request: Message, context: grpc.ServicerContext) -> Message:
        try:
            return response_class(**respond(request))
        except StatusError as error:
            context.abort(error.code, str(error))

    return grpc.unary_unary_rpc_method_handler(handle_call, request_class.FromString, _serialize_message)
