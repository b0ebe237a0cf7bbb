"""Converts between NumPy arrays and protocol tensors, whose contents are raw bytes or typed fields."""

import itertools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from podium.arrays import Array, Rows
from podium.errors import InputError, suggest_name
from podium.reading import MAX_COLUMNS
from podium_serve.wire.messages import InputTensor, Message

# Each datatype's NumPy type, and its field among the typed contents.
_DATATYPES: dict[str, tuple[np.dtype[Any], str | None]] = {
    "BOOL": (np.dtype("?"), "bool_contents"),
    "INT8": (np.dtype("i1"), "int_contents"),
    "INT16": (np.dtype("<i2"), "int_contents"),
    "INT32": (np.dtype("<i4"), "int_contents"),
    "INT64": (np.dtype("<i8"), "int64_contents"),
    "UINT8": (np.dtype("u1"), "uint_contents"),
    "UINT16": (np.dtype("<u2"), "uint_contents"),
    "UINT32": (np.dtype("<u4"), "uint_contents"),
    "UINT64": (np.dtype("<u8"), "uint64_contents"),
    "FP16": (np.dtype("<f2"), None),
    "FP32": (np.dtype("<f4"), "fp32_contents"),
    "FP64": (np.dtype("<f8"), "fp64_contents"),
    "BYTES": (np.dtype(object), "bytes_contents"),
}
_DATATYPE_NAMES = {dtype: name for name, (dtype, _) in _DATATYPES.items()}
_LENGTH_PREFIX = struct.Struct("<I")


def get_datatype(dtype: Any) -> str:
    """Return the protocol's datatype name, such as "FP64", for the NumPy type `dtype`."""
    return _DATATYPE_NAMES[np.dtype(dtype)]


def encode_raw(values: Array) -> bytes:
    """Return `values` as raw contents. Each string is UTF-8 with a 4-byte little-endian length prefix."""
    if values.dtype != object:
        return values.tobytes()
    return encode_strings(values.flat)


def encode_strings(strings: Iterable[str]) -> bytes:
    """Return `strings` as raw BYTES contents."""
    # Most columns of strings are categories, so each distinct value is encoded once.
    values = list(strings)
    encoded = {value: _LENGTH_PREFIX.pack(len(text := value.encode())) + text for value in set(values)}
    return b"".join(map(encoded.__getitem__, values))


def add_tensors(tensors: Message, raw_contents: Message | None, arrays: Rows) -> None:
    """Append arrays to a message.

    Args:
        tensors: The message's repeated `inputs` or `outputs` field.
        raw_contents: Its repeated raw contents field, or None to write typed contents.
        arrays: The arrays by tensor name.
    """
    for name, values in arrays.items():
        datatype = get_datatype(values.dtype)
        tensor = tensors.add(name=name, datatype=datatype, shape=values.shape)
        if raw_contents is not None:
            raw_contents.append(encode_raw(values))
        else:
            flat = values.ravel().tolist()
            _get_typed_contents(tensor).extend(map(str.encode, flat) if datatype == "BYTES" else flat)


def check_input_count(request: Message) -> None:
    """Raise an `InputError` if `request` has more than `MAX_COLUMNS` inputs."""
    if len(request.inputs) > MAX_COLUMNS:
        raise InputError(
            f"The request has {len(request.inputs):,} inputs, expected at most {MAX_COLUMNS:,}. "
            "Send one per column."
        )


def parse_input_tensors(request: Message) -> dict[str, tuple[Message, Any]]:
    """Return the result of `pair_with_raw_contents` for the inputs of the `LazyInferRequest` `request`."""
    check_input_count(request)
    tensors = [InputTensor.FromString(tensor) for tensor in request.inputs]
    return pair_with_raw_contents(tensors, request.raw_input_contents[:])


def pair_with_raw_contents(
    tensors: Sequence[Message], raw_contents: Sequence[bytes]
) -> dict[str, tuple[Message, Any]]:
    """Return (tensor, its entry of `raw_contents` or None) for each of `tensors`, by name.

    Raises:
        InputError: A name is repeated, or the numbers of tensors and raw contents differ.
    """
    if raw_contents and len(raw_contents) != len(tensors):
        raise InputError(
            f"The message has {len(raw_contents)} raw contents, expected {len(tensors)}. Send one per tensor."
        )
    pairs = {}
    for tensor, raw in itertools.zip_longest(tensors, raw_contents):
        if tensor.name in pairs:
            raise InputError(f"Column {tensor.name!r} is given twice. Send it once.")
        pairs[tensor.name] = tensor, raw
    return pairs


def read_tensor(tensor: Message, raw: bytes | None) -> Array:
    """Return the values of `tensor` in its type and shape, from `raw` or else from its typed contents.

    Raises:
        InputError: The datatype is unknown, or the contents do not match the shape.
    """
    try:
        values = _decode_typed(tensor) if raw is None else _decode_raw(tensor.datatype, raw)
        shape = tensor.shape[:]
        if len(values) != math.prod(shape) or min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}, but it holds {len(values)} {tensor.datatype} values")
        return values.reshape(shape)
    except (ValueError, OverflowError) as error:
        raise InputError(f"Column {tensor.name!r}: {str(error).rstrip('.')}.") from error


def read_column(tensor: Message, raw: bytes | None) -> Array:
    """Return `read_tensor(tensor, raw)` as [N], or raise an `InputError` unless it is [N] or [N, 1]."""
    values = read_tensor(tensor, raw)
    if not values.ndim or values.shape[1:] not in ((), (1,)):
        raise InputError(f"Column {tensor.name!r} has shape {list(values.shape)}. Send it as [N].")
    return values.ravel()


def _get_numpy_dtype(datatype: str) -> np.dtype[Any]:
    if datatype not in _DATATYPES:
        raise ValueError(f"{datatype!r} is not a datatype. {suggest_name(datatype, _DATATYPES)}")
    return _DATATYPES[datatype][0]


def _get_typed_contents(tensor: Message) -> Message:
    if tensor.datatype in ("FP16", "BF16"):
        raise ValueError(f"{tensor.datatype} has no typed contents. Send it raw")
    _get_numpy_dtype(tensor.datatype)
    return getattr(tensor.contents, str(_DATATYPES[tensor.datatype][1]))


def _decode_typed(tensor: Message) -> Array:
    values = _get_typed_contents(tensor)[:]
    if tensor.datatype == "BYTES":
        values = [text.decode() for text in values]
    return np.array(values, _get_numpy_dtype(tensor.datatype))


def _decode_raw(datatype: str, raw: bytes) -> Array:
    if datatype == "BYTES":
        return np.array(split_strings(raw), object)
    if datatype == "BF16":
        # The upper half of a float32, which NumPy has no type for.
        return (np.frombuffer(raw, "<u2").astype("<u4") << 16).view("<f4")
    return np.frombuffer(raw, _get_numpy_dtype(datatype))


def split_strings(raw: bytes) -> list[str]:
    """Return the strings in the raw BYTES contents `raw`.

    Raises:
        ValueError: A length prefix or the UTF-8 encoding is invalid.

    >>> split_strings(encode_raw(np.array(["a", "bc"], object)))
    ['a', 'bc']
    """
    strings = []
    start = 4
    size = len(raw)
    read_prefix = _LENGTH_PREFIX.unpack_from
    while start <= size:
        end = start + read_prefix(raw, start - 4)[0]
        strings.append(raw[start:end].decode())
        start = end + 4
    if start != size + 4:
        raise ValueError(
            f"its raw BYTES contents have {size} bytes, which does not match their length prefixes. "
            "Send a 4-byte little-endian length before each string"
        )
    return strings
