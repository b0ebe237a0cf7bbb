"""Converts between HTTP bodies and inference messages, with JSON tensors or Triton's binary extension."""

import itertools
import math
import struct
from functools import lru_cache
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import to_json

from podium.errors import InputError, suggest_name
from podium_serve.wire.messages import AppendRequest, InputTensor, LazyInferRequest, Message
from podium_serve.wire.signature import MAX_LAYOUT_BYTES, MAX_LAYOUTS
from podium_serve.wire.tensors import encode_strings, read_tensor

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"

_STRUCT_FORMATS = {
    "BOOL": "?",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}

type _Size = Annotated[int, Field(ge=0, lt=2**63)]


class _Parameters(TypedDict, total=False):
    binary_data: bool
    binary_data_output: bool
    binary_data_size: _Size
    manifest_digest: str
    timeout: _Size


class _Input(TypedDict):
    name: str
    datatype: str
    shape: Annotated[list[_Size], Field(fail_fast=True)]
    data: NotRequired[list[Any] | None]
    parameters: NotRequired[_Parameters | None]


class _Output(TypedDict):
    name: str
    parameters: NotRequired[_Parameters | None]


class _Request(TypedDict):
    inputs: Annotated[list[_Input], Field(fail_fast=True)]
    id: NotRequired[str | None]
    outputs: NotRequired[Annotated[list[_Output], Field(fail_fast=True)] | None]
    parameters: NotRequired[_Parameters | None]


_REQUEST_ADAPTER = TypeAdapter(_Request)


class BodyCodec:
    """Decodes one request body, and then encodes its response in the format that the request selected.

    Args:
        name: The model's name, from the URL.
        version: Its version or alias, or "" for the default.
        json_length: The value of the header `JSON_LENGTH_HEADER`, or None if the whole body is JSON.
    """

    def __init__(self, name: str, version: str, json_length: str | None) -> None:
        self._name = name
        self._version = version
        self._json_length = json_length
        self._is_binary_default = False
        self._is_binary_by_output: dict[str, bool] = {}

    def decode_request(self, body: bytes) -> Message:
        """Return `body` as a `LazyInferRequest` with raw contents.

        Raises:
            InputError: The body does not follow the protocol.
        """
        json_length = _parse_json_length(self._json_length, len(body))
        fields = _parse_json(body[:json_length])
        headers = tuple((tensor["name"], tensor["datatype"], *tensor["shape"]) for tensor in fields["inputs"])
        serialize = _serialize_cached_headers if json_length <= MAX_LAYOUT_BYTES else _serialize_headers
        request = LazyInferRequest(
            model_name=self._name,
            model_version=self._version,
            id=fields.get("id"),
            inputs=serialize(headers),
            raw_input_contents=_read_contents(fields["inputs"], body, json_length),
        )
        parameters = fields.get("parameters") or {}
        if "timeout" in parameters:
            request.parameters["timeout"].int64_param = parameters["timeout"]
        if "manifest_digest" in parameters:
            request.parameters["manifest_digest"].string_param = parameters["manifest_digest"]
        self._is_binary_default = parameters.get("binary_data_output", False)
        for output in fields.get("outputs") or []:
            request.outputs.add(name=output["name"])
            if (is_binary := (output.get("parameters") or {}).get("binary_data")) is not None:
                self._is_binary_by_output[output["name"]] = is_binary
        return request

    def decode_events(self, body: bytes, table: str) -> Message:
        """Return `body`, in the format of an inference request, as an AppendEventsRequest to `table`."""
        request = AppendRequest.FromString(self.decode_request(body).SerializeToString())
        request.table = table
        return request

    def encode_response(self, response: Message) -> tuple[bytes, dict[str, str]]:
        """Return the HTTP body and headers for `response`, a ModelInferResponse with raw contents."""
        outputs = []
        binary_parts = []
        for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=True):
            output = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape[:]}
            if self._is_binary_by_output.get(tensor.name, self._is_binary_default):
                output["parameters"] = {"binary_data_size": len(raw)}
                binary_parts.append(raw)
            else:
                output["data"] = read_tensor(tensor, raw).ravel().tolist()
            outputs.append(output)
        fields = {"model_name": response.model_name, "model_version": response.model_version}
        fields |= {"id": response.id} if response.id else {}
        # JSON has no NaN, and strict parsers reject the JavaScript constant.
        text = to_json(fields | {"outputs": outputs}, inf_nan_mode="null")
        if not binary_parts:
            return text, {"Content-Type": "application/json"}
        headers = {"Content-Type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(text))}
        return b"".join([text, *binary_parts]), headers


def _serialize_headers(headers: tuple[tuple[Any, ...], ...]) -> list[bytes]:
    """Return a serialized tensor without contents for each (name, datatype, *shape) in `headers`."""
    return [
        InputTensor(name=name, datatype=datatype, shape=shape).SerializeToString()
        for name, datatype, *shape in headers
    ]


_serialize_cached_headers = lru_cache(MAX_LAYOUTS)(_serialize_headers)


def _parse_json_length(header: str | None, body_length: int) -> int:
    if header is None:
        return body_length
    if not (header.isdecimal() and len(header) < 20 and int(header) <= body_length):
        raise InputError(
            f"{JSON_LENGTH_HEADER} is {header[:100]!r}, expected an integer from 0 to {body_length}. "
            "Set it to the size of the body's JSON part in bytes."
        )
    return int(header)


def _parse_json(text: bytes) -> _Request:
    try:
        return _REQUEST_ADAPTER.validate_json(text)
    except ValidationError as error:
        details = error.errors(include_input=False)[0]
        location = ".".join(map(str, ["body", *details["loc"]]))
        raise InputError(
            f"{location}: {details['msg']}. "
            'Send {"inputs": [{"name": ..., "datatype": ..., "shape": [...], "data": [...]}]}.'
        ) from None


def _read_contents(tensors: list[_Input], body: bytes, offset: int) -> list[bytes]:
    """Return the raw contents of each of `tensors`, from its `data` or from `body` after `offset`."""
    contents = []
    for tensor in tensors:
        size = (tensor.get("parameters") or {}).get("binary_data_size")
        data = tensor.get("data")
        if size is not None and data is None:
            contents.append(body[offset : offset + size])
            offset += size
        elif size is None and data is not None:
            contents.append(_encode_data(tensor["name"], tensor["datatype"], data))
        else:
            raise InputError(
                f"Column {tensor['name']!r} needs exactly one of `data` and the parameter `binary_data_size`."
            )
    if offset != len(body):
        raise InputError(
            f"The body has {len(body)} bytes, but its JSON part and every binary_data_size sum to {offset}. "
            f"Correct those sizes or {JSON_LENGTH_HEADER}."
        )
    return contents


def _encode_data(name: str, datatype: str, data: list[Any]) -> bytes:
    """Return the flat or nested JSON array `data` as raw contents. null is a missing value."""
    if datatype != "BYTES" and datatype not in _STRUCT_FORMATS:
        suggestion = suggest_name(datatype, [*_STRUCT_FORMATS, "BYTES"])
        raise InputError(f"Column {name!r}: {datatype!r} is not a JSON datatype. {suggestion}")
    while data and isinstance(data[0], list) and all(_has_length(item, len(data[0])) for item in data):
        data = list(itertools.chain.from_iterable(data))
    try:
        return _pack_values(datatype, data)
    except TypeError, OverflowError, struct.error:
        invalid_value = next(value for value in data if not _is_valid_value(datatype, value))
        raise InputError(
            f"Column {name!r} holds {repr(invalid_value)[:100]}, which is not a {datatype} value. "
            "Correct the value or the datatype."
        ) from None


def _has_length(item: object, length: int) -> bool:
    return isinstance(item, list) and len(item) == length


def _pack_values(datatype: str, values: list[Any]) -> bytes:
    if datatype == "BYTES":
        return encode_strings("" if value is None else value for value in values)
    if datatype == "BOOL" and not set(values) <= {False, True}:
        raise TypeError("BOOL values must be true or false.")
    if None in values and datatype.startswith("FP"):
        values = [math.nan if value is None else value for value in values]
    # Unlike NumPy, struct neither parses text nor truncates a fraction to an integer.
    return struct.pack(f"<{len(values)}{_STRUCT_FORMATS[datatype]}", *values)


def _is_valid_value(datatype: str, value: object) -> bool:
    try:
        _pack_values(datatype, [value])
    except TypeError, OverflowError, struct.error:
        return False
    return True
