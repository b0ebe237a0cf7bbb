"""The fast path for a request whose tensor headers equal those of a request that has been validated."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from podium.arrays import Rows
from podium.categories import restore_spelling
from podium.manifest import Input
from podium_serve.wire.messages import Message
from podium_serve.wire.tensors import split_strings


def needs_normalization(categories: Iterable[str]) -> bool:
    """Return whether a file reader might change any of `categories`, by stripping spaces or ".0"."""
    return any(text != text.strip() or (".0" in text and text.endswith("0")) for text in set(categories))


@dataclass(frozen=True)
class RequestLayout:
    """The location of each column in a request's raw contents.

    Attributes:
        tensor_count: The number of tensors in the request.
        row_count: The number of rows.
        number_indices: The tensor index of each FP64 column, by name.
        string_indices: The tensor index of each BYTES column, by name.
        styles: The `Input.style` of each string column that has one.
    """

    tensor_count: int
    row_count: int
    number_indices: dict[str, int]
    string_indices: dict[str, int]
    styles: dict[str, str]

    @classmethod
    def from_tensors(cls, columns: Sequence[Input], tensors: Sequence[Message]) -> Self | None:
        """Return the layout of `columns` in `tensors`, or None if any datatype needs conversion."""
        indices = {tensor.name: index for index, tensor in enumerate(tensors)}
        indices_by_datatype: dict[str, dict[str, int]] = {"FP64": {}, "BYTES": {}}
        for column in columns:
            datatype = "FP64" if column.is_numeric else "BYTES"
            index = indices[column.name]
            if tensors[index].datatype != datatype:
                return None
            indices_by_datatype[datatype][column.name] = index
        styles = {column.name: column.style for column in columns if column.style and not column.is_numeric}
        return cls(
            len(tensors),
            tensors[index].shape[0],
            indices_by_datatype["FP64"],
            indices_by_datatype["BYTES"],
            styles,
        )

    def decode_rows(self, raw_contents: Sequence[bytes]) -> Rows | None:
        """Return the rows in `raw_contents`, or None if they need the validating decoder."""
        if len(raw_contents) != self.tensor_count:
            return None
        numbers = [raw_contents[index] for index in self.number_indices.values()]
        if set(map(len, numbers)) - {8 * self.row_count}:
            return None
        matrix = np.frombuffer(bytearray().join(numbers)).reshape(len(numbers), self.row_count)
        rows = dict(zip(self.number_indices, matrix, strict=True))
        for name, index in self.string_indices.items():
            try:
                strings = split_strings(raw_contents[index])
            except ValueError:
                return None
            if len(strings) != self.row_count or needs_normalization(strings):
                return None
            rows[name] = np.array(strings, object)
        for name, style in self.styles.items():
            rows[name] = restore_spelling(rows[name], style)
        return rows
