"""The signature of a plain ONNX graph, whose tensors have any rank and are not columns."""

from collections.abc import Callable, Sequence
from typing import override

import numpy as np

from podium.arrays import Array, Rows, compute_digest
from podium.errors import InputError
from podium.manifest import Tensor
from podium_serve.wire.base_signature import BaseSignature
from podium_serve.wire.messages import Message
from podium_serve.wire.tensors import get_datatype, parse_input_tensors, read_tensor


class GraphSignature(BaseSignature):
    """The graph's own inputs and outputs.

    Args:
        inputs: Its inputs, which are all required.
        outputs: Its outputs.
    """

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.optional_inputs = self.optional_outputs = ()
        self.output_semantics = {}
        self.digest = compute_digest(repr(self.describe_tensors()))

    @override
    def read_request(self, request: Message, check_row_count: Callable[[int], None]) -> Rows:
        tensors_by_name = parse_input_tensors(request)
        arrays = {}
        for expected in self.inputs:
            if expected.name not in tensors_by_name:
                raise InputError(f"Input {expected.name!r} is absent. Send it with shape {expected.shape}.")
            tensor, raw = tensors_by_name[expected.name]
            _check_shape(expected, tensor.shape[:])
            check_row_count(tensor.shape[0] if tensor.shape else 1)
            arrays[expected.name] = _convert_values(expected, read_tensor(tensor, raw))
        return arrays


def _check_shape(expected: Tensor, shape: list[int]) -> None:
    # onnxruntime reports an unknown rank as [], like a scalar.
    if expected.shape and (
        len(shape) != len(expected.shape)
        or any(
            expected_size not in (-1, size) for expected_size, size in zip(expected.shape, shape, strict=True)
        )
    ):
        raise InputError(f"Input {expected.name!r} has shape {shape}. Send it as {expected.shape}.")


def _convert_values(expected: Tensor, values: Array) -> Array:
    """Convert `values` to the type of `expected`. Floats may be rounded, but integers must be exact."""
    dtype = np.dtype(expected.dtype)
    if values.dtype == dtype:
        return values
    if "O" not in (values.dtype.kind, dtype.kind):
        with np.errstate(all="ignore"):
            converted = values.astype(dtype)
        if dtype.kind == "f" or np.array_equal(converted, values):
            return converted
    raise InputError(
        f"Input {expected.name!r} has {get_datatype(values.dtype)} values that {get_datatype(dtype)} cannot "
        f"represent. Send it as {get_datatype(dtype)}."
    )
