"""String primitives. Each reads only its own row, and runs in both NumPy and ONNX.

>>> from podium.expressions import Column, evaluate
>>> evaluate(ParseNumber(Part(Column("cabin"), "/", 1)), {"cabin": np.array(["B/12/P", "B"], object)})
array([12., nan])
"""

import re
from abc import abstractmethod
from typing import override

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute

from podium.arrays import Array, Rows
from podium.expressions import Expr
from podium.onnx_graph import Graph
from podium.parsing import MISSING_SPELLINGS

LAST_PART = -1
MAX_PART_COUNT = 64
"""The last of this many parts holds the rest of the string, which bounds the memory of a batch."""

_NUMBER = re.compile(r"-?[0-9]{1,15}(?:\.[0-9]{1,17})?")
_MISSING_PATTERN = "|".join(map(re.escape, sorted(MISSING_SPELLINGS)))


class _StringFunction(Expr):
    """A function of one string operand, which NumPy computes once for each distinct value."""

    is_cached = True

    @override
    def compute(self, rows: Rows, *inputs: Array) -> Array:
        codes, distinct = pd.factorize(inputs[0])
        return self._compute_distinct(distinct)[codes]

    @abstractmethod
    def _compute_distinct(self, values: Array) -> Array:
        """Return the [N] results for the [N] strings `values`."""


class Part(_StringFunction):
    """One part of a delimited string, or "" if the string is missing or has too few parts.

    Args:
        source: The strings.
        delimiter: The text between parts.
        index: The part's index from 0, or `LAST_PART`.
    """

    def __init__(self, source: Expr, delimiter: str, index: int) -> None:
        super().__init__((source,), delimiter, index)
        self.delimiter = delimiter
        self.index = index

    @override
    def _compute_distinct(self, values: Array) -> Array:
        splits = (split_string(value, self.delimiter) for value in values)
        return np.array([parts[self.index] if self.index < len(parts) else "" for parts in splits], object)

    @override
    def emit(self, graph: Graph) -> str:
        parts, counts = _emit_split(graph, self.inputs[0], self.delimiter)
        if self.index == LAST_PART:
            indices = graph.op("Sub", counts, 1)
        else:
            indices = graph.op("Where", graph.op("Greater", counts, self.index + 1), self.index + 1, 0)
        # The maximum part count of an empty batch is 0, so the rows are indexed in the flat tensor.
        width = graph.op("Gather", graph.op("Shape", parts), 1)
        starts = graph.op("CumSum", graph.op("Expand", width, graph.op("Shape", counts)), 0, exclusive=1)
        return graph.op("Gather", graph.op("Reshape", parts, [-1]), graph.op("Add", starts, indices))


class PartCount(_StringFunction):
    """The number of parts of a delimited string, which is 1 for a missing string.

    Args:
        source: The strings.
        delimiter: The text between parts.
    """

    def __init__(self, source: Expr, delimiter: str) -> None:
        super().__init__((source,), delimiter)
        self.delimiter = delimiter

    @override
    def _compute_distinct(self, values: Array) -> Array:
        return np.array([len(split_string(value, self.delimiter)) for value in values], np.float64)

    @override
    def emit(self, graph: Graph) -> str:
        _, counts = _emit_split(graph, self.inputs[0], self.delimiter)
        return graph.cast(graph.op("Sub", counts, 1), np.float64)


class ParseNumber(_StringFunction):
    """The decimal number that a string of `source` spells, or NaN."""

    def __init__(self, source: Expr) -> None:
        super().__init__((source,))

    @override
    def _compute_distinct(self, values: Array) -> Array:
        return np.array([value if _NUMBER.fullmatch(value) else "nan" for value in values], np.float64)

    @override
    def emit(self, graph: Graph) -> str:
        source = graph.value(self.inputs[0])
        is_number = graph.op("RegexFullMatch", source, pattern=_NUMBER.pattern)
        # Cast raises on any other text.
        numbers = graph.cast(graph.op("Where", is_number, source, np.array(["0"], object)), np.float64)
        return graph.op("Where", is_number, numbers, np.nan)


class Matches(_StringFunction):
    """1 where a whole string matches a pattern, and otherwise 0. A missing string is matched as "".

    Args:
        source: The strings.
        pattern: A regular expression in the syntax of RE2, which both pyarrow and onnxruntime use.
    """

    def __init__(self, source: Expr, pattern: str) -> None:
        super().__init__((source,), pattern)
        self.pattern = pattern

    @override
    def _compute_distinct(self, values: Array) -> Array:
        text = pyarrow.array(np.where(pd.Index(values).isin(MISSING_SPELLINGS), "", values), pyarrow.string())
        is_match = pyarrow.compute.match_substring_regex(text, f"^(?:{self.pattern})$")
        return np.asarray(is_match, np.float64)

    @override
    def emit(self, graph: Graph) -> str:
        is_match = graph.op("RegexFullMatch", _emit_blanked(graph, self.inputs[0]), pattern=self.pattern)
        return graph.cast(is_match, np.float64)


def split_string(value: str, delimiter: str) -> list[str]:
    """Return at most `MAX_PART_COUNT` parts of `value`, or [""] if it spells a missing value."""
    return [""] if value in MISSING_SPELLINGS else value.split(delimiter, MAX_PART_COUNT - 1)


def _emit_blanked(graph: Graph, source: Expr) -> str:
    """Return the strings of `source`, with "" for each spelling of a missing value."""
    text = graph.value(source)
    is_missing = graph.op("RegexFullMatch", text, pattern=_MISSING_PATTERN)
    return graph.op("Where", is_missing, np.array([""], object), text)


def _emit_split(graph: Graph, source: Expr, delimiter: str) -> list[str]:
    """Return the [N, W] parts of `source` and their [N] counts, with one empty part before each row's."""
    prefixed = graph.op("StringConcat", np.array([delimiter], object), _emit_blanked(graph, source))
    return graph.ops("StringSplit", prefixed, outputs=2, delimiter=delimiter, maxsplit=MAX_PART_COUNT)
