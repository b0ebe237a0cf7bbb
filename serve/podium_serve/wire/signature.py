"""Converts between rows and the tensors of inference requests and responses."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, override

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, compute_digest, count_rows
from podium.categories import restore_spelling
from podium.errors import InputError, suggest_name
from podium.manifest import Input, Manifest, Tensor
from podium.schema import to_rows
from podium_serve.wire.base_signature import BaseSignature
from podium_serve.wire.fast_decoder import RequestLayout, needs_normalization
from podium_serve.wire.messages import InferRequest, InferResponse, InputTensor, Message
from podium_serve.wire.tensors import (
    add_tensors,
    check_input_count,
    pair_with_raw_contents,
    parse_input_tensors,
    read_column,
    read_tensor,
)

OFFSETS_SUFFIX = ".offsets"
MAX_LAYOUTS = 128
MAX_LAYOUT_BYTES = 2**16


class Signature(BaseSignature):
    """A bundle's inputs and outputs as protocol tensors. A list input is flat values plus NAME.offsets.

    Args:
        manifest: The model's manifest.
        optional_outputs: The outputs that are computed only on request.

    Attributes:
        columns: The scalar inputs, which are required.
        lists: The list inputs, which are optional.
        id_column: The task's id column as text, or None. A request may send it to identify its rows.
    """

    def __init__(self, manifest: Manifest, optional_outputs: Sequence[Tensor] = ()) -> None:
        self.manifest = manifest
        self.digest = compute_digest(manifest.model_dump_json())
        self.columns = [column for column in manifest.inputs if not column.is_list]
        self.lists = [column for column in manifest.inputs if column.is_list]
        self.id_column = Input(name=manifest.answer.id, role="id") if manifest.answer.id else None
        self.optional_inputs = {
            column.name + suffix for column in self.lists for suffix in ("", OFFSETS_SUFFIX)
        }
        self.inputs = [tensor for column in manifest.inputs for tensor in _describe_column(column)]
        self.outputs = manifest.outputs
        self.optional_outputs = optional_outputs
        self.output_semantics = {"classes": manifest.classes} | manifest.output_spec.model_dump(
            exclude={"kind"}
        )
        self._layouts: dict[tuple[bytes, ...], RequestLayout | None] = {}

    @override
    def get_properties(self) -> dict[str, Any]:
        return super().get_properties() | {
            "classes": self.manifest.classes,
            **self.manifest.output_spec.get_properties(),
            "manifest": self.manifest.model_dump(mode="json"),
            "manifest_digest": self.digest,
        }

    def write_request(self, rows: Rows, *, sends_ids: bool = False) -> Message:
        """Return a ModelInferRequest with `rows` as raw contents, and no model name.

        Args:
            rows: The model's inputs.
            sends_ids: Whether to add `id_column`, if `rows` has it.
        """
        arrays = {column.name: rows[column.name] for column in self.columns}
        if sends_ids and self.id_column and self.id_column.name in rows:
            arrays[self.id_column.name] = rows[self.id_column.name]
        for column in self.lists:
            if (lists := rows.get(column.name)) is not None:
                empty = np.empty(0, float if column.is_numeric else object)
                arrays[column.name] = np.concatenate([empty, *lists])
                arrays[column.name + OFFSETS_SUFFIX] = np.cumsum([0, *map(len, lists)], dtype=np.int64)
        request = InferRequest()
        add_tensors(request.inputs, request.raw_input_contents, arrays)
        return request

    @override
    def read_request(self, request: Message, check_row_count: Callable[[int], None]) -> Rows:
        check_input_count(request)
        tensors = tuple(request.inputs[:])
        raw_contents = request.raw_input_contents[:]
        if (layout := self._layouts.get(tensors)) and (rows := layout.decode_rows(raw_contents)):
            return rows
        tensors_by_name = parse_input_tensors(request)
        # Before anything is decoded, which could take many times the request's size.
        for column in self.columns:
            if column.name in tensors_by_name:
                check_row_count(math.prod(tensors_by_name[column.name][0].shape[:1]))
        rows = self._decode_validated(tensors_by_name)
        if raw_contents and len(rows) == len(self.columns) and sum(map(len, tensors)) <= MAX_LAYOUT_BYTES:
            if len(self._layouts) >= MAX_LAYOUTS:
                self._layouts.clear()
            self._layouts[tensors] = RequestLayout.from_tensors(
                self.columns, [tensor for tensor, _ in tensors_by_name.values()]
            )
        return rows

    def read_row_ids(self, request: Message, row_count: int) -> Array | None:
        """Return the `row_count` strings of `id_column` in a `request` that `read_request` has accepted.

        The model ignores that tensor, so an absent or invalid one gives None instead of an error.
        """
        if self.id_column is None:
            return None
        name = self.id_column.name
        encoded_name = name.encode()
        for index, serialized in enumerate(request.inputs):
            # The substring test avoids parsing the other tensors.
            if encoded_name in serialized and (tensor := InputTensor.FromString(serialized)).name == name:
                raw = request.raw_input_contents[index] if request.raw_input_contents else None
                with suppress(InputError):
                    if math.prod(tensor.shape) == row_count:
                        return _convert_column(self.id_column, read_column(tensor, raw))
        return None

    def _decode_validated(self, tensors_by_name: dict[str, Any]) -> Rows:
        rows = {
            column.name: _convert_column(column, _read_column(column.name, tensors_by_name))
            for column in self.columns
        }
        row_count = count_rows(rows)
        for name, values in rows.items():
            if len(values) != row_count:
                raise InputError(
                    f"Column {name!r} has {len(values)} rows, but {self.columns[0].name!r} has {row_count}. "
                    "Send the same number of rows in every column."
                )
        return (
            rows | self._decode_lists(tensors_by_name, row_count)
            if len(tensors_by_name) > len(rows)
            else rows
        )

    def _decode_lists(self, tensors_by_name: dict[str, Any], row_count: int) -> Rows:
        lists = {}
        offset_names = {column.name + OFFSETS_SUFFIX for column in self.lists}
        for name in tensors_by_name.keys() - offset_names - {column.name for column in self.columns}:
            # Lists are optional, so a misspelled name would otherwise silently change the prediction.
            if name.endswith(OFFSETS_SUFFIX) and offset_names:
                raise InputError(f"Column {name!r} belongs to no list. {suggest_name(name, offset_names)}")
        for column in self.lists:
            if column.name in tensors_by_name or column.name + OFFSETS_SUFFIX in tensors_by_name:
                values = _convert_column(column, _read_column(column.name, tensors_by_name))
                lists[column.name] = _split_lists(
                    column.name,
                    values,
                    _read_column(column.name + OFFSETS_SUFFIX, tensors_by_name),
                    row_count,
                )
        return lists

    def create_empty_outputs(self) -> Rows:
        """Return the output tensors for a request with zero rows."""
        return {
            output.name: np.empty([max(size, 0) for size in output.shape], output.dtype)
            for output in (*self.outputs, *self.optional_outputs)
        }


def write_response(request: Message, version: str, outputs: Rows) -> Message:
    """Return the response to `request` from model `version`, with `outputs` raw or typed as it was."""
    response = InferResponse(model_name=request.model_name, model_version=version, id=request.id)
    # FP16 has no typed contents.
    is_raw = request.raw_input_contents or any(values.dtype == np.float16 for values in outputs.values())
    raw_contents = response.raw_output_contents if is_raw else None
    add_tensors(response.outputs, raw_contents, outputs)
    return response


def read_response(response: Message) -> Rows:
    """Return the output tensors of the ModelInferResponse `response`, by name."""
    tensors_by_name = pair_with_raw_contents(response.outputs, response.raw_output_contents)
    return {name: read_tensor(tensor, raw) for name, (tensor, raw) in tensors_by_name.items()}


def _describe_column(column: Input) -> list[Tensor]:
    values = Tensor(name=column.name, dtype="float64" if column.is_numeric else "object", shape=[-1])
    offsets = Tensor(name=column.name + OFFSETS_SUFFIX, dtype="int64", shape=[-1])
    return [values, offsets] if column.is_list else [values]


def _read_column(name: str, tensors_by_name: dict[str, Any]) -> Array:
    if name not in tensors_by_name:
        raise InputError(f"Column {name!r} is absent. Send it, with NaN or an empty string where unknown.")
    return read_column(*tensors_by_name[name])


def _convert_column(column: Input, values: Array) -> Array:
    """Convert `values` to the type of `column`, by the rules that apply to a file."""
    if values.dtype != object:
        if column.is_numeric:
            # Always a copy: numba would compile its kernels again for an array that is read-only.
            return values.astype(np.float64)
        values = values.astype(np.float32) if values.dtype == np.float16 else values
    elif not column.is_numeric and not needs_normalization(values):
        return restore_spelling(values, column.style) if column.style else values
    frame = pd.DataFrame({column.name: values})
    frame.attrs["source"] = "The request"
    return to_rows(frame, [column])[column.name]


def _split_lists(name: str, values: Array, offsets: Array, row_count: int) -> Array:
    bounds = offsets.tolist() if offsets.dtype.kind in "iu" else []
    if (
        len(bounds) != row_count + 1
        or bounds != sorted(bounds)
        or (bounds[0], bounds[-1]) != (0, len(values))
    ):
        raise InputError(
            f"Column {name + OFFSETS_SUFFIX!r} must hold {row_count + 1} non-decreasing integers from 0 to "
            f"{len(values)}, the length of {name!r}; got {len(offsets)} values: {offsets[:10].tolist()}."
        )
    return np.fromiter((values[start:end] for start, end in itertools.pairwise(bounds)), object, row_count)
