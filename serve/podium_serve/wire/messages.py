"""The messages of protos/inference.proto.

They use a private descriptor pool. Generated stubs would register the package `inference` for the whole
process, and crash a program that also imports tritonclient.
"""

from importlib.resources import files
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from podium.errors import PodiumError

Message = Any


def _read_descriptor() -> Message:
    data = files("podium_serve").joinpath("inference.binpb").read_bytes()
    return descriptor_pb2.FileDescriptorSet.FromString(data).file[0]


POOL = descriptor_pool.DescriptorPool()
POOL.Add(_read_descriptor())
SERVICE = POOL.FindServiceByName("inference.GRPCInferenceService")
EVENT_SERVICE = POOL.FindServiceByName("inference.EventService")


def get_message_class(name: str) -> Any:
    """Return the class of the message `name` in the protobuf package `inference`."""
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"inference.{name}"))


def get_method_descriptor(method: str) -> Any:
    """Return the descriptor of the RPC `method` of either service."""
    return (EVENT_SERVICE if method in EVENT_SERVICE.methods_by_name else SERVICE).methods_by_name[method]


def get_method_classes(method: str) -> tuple[Any, Any]:
    """Return the request class and the response class of the RPC `method`."""
    descriptor = get_method_descriptor(method)
    return get_message_class(descriptor.input_type.name), get_message_class(descriptor.output_type.name)


def _create_lazy_request_class() -> Any:
    descriptor = _read_descriptor()
    pool = descriptor_pool.DescriptorPool()
    request = next(message for message in descriptor.message_type if message.name == "ModelInferRequest")
    inputs = next(field for field in request.field if field.name == "inputs")
    inputs.type = inputs.TYPE_BYTES
    inputs.ClearField("type_name")
    pool.Add(descriptor)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("inference.ModelInferRequest"))


InferRequest, InferResponse = get_method_classes("ModelInfer")
AppendRequest, AppendResponse = get_method_classes("AppendEvents")
InputTensor = get_message_class("ModelInferRequest.InferInputTensor")
LazyInferRequest = _create_lazy_request_class()
"""A ModelInferRequest whose `inputs` stay serialized. Callers repeat them, so their parsed form is cached."""


class StatusError(PodiumError):
    """An error with a gRPC status.

    Args:
        code: The status code.
        message: The status details.
    """

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code
