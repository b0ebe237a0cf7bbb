"""What all parsers share: missing values, errors, and the conversion of cells to strings."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from podium.arrays import Array

MISSING_SPELLINGS = frozenset(
    [
        "",
        "NA",
        "N/A",
        "n/a",
        "NaN",
        "nan",
        "-NaN",
        "-nan",
        "NULL",
        "null",
        "None",
        "<NA>",
        "#N/A",
        "#NA",
        "NaT",
    ]
)
BLANK_SPELLINGS = sorted(
    MISSING_SPELLINGS | {"?", "-", ".", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?"}
)
MIN_ROWS_TO_FACTORIZE = 500
"""With fewer strings, finding the distinct ones takes longer than converting each."""
_INTEGER_WITH_ZERO_FRACTION = re.compile(r"^(-?\d+)\.0+$", re.ASCII)


class UnreadableError(ValueError):
    """A column cannot be parsed as the requested type.

    Args:
        values: The invalid values. The message quotes the first, and `values` keeps them all.
        remedy: The rest of the message: what was expected, and how to correct it.
    """

    def __init__(self, values: list[str], remedy: str) -> None:
        super().__init__(f"{values[0][:80]!r} {remedy}")
        self.values = values


class AmbiguousError(UnreadableError):
    """A column has two valid parses that give different values."""


def to_text(column: pd.Series) -> Array:
    """Return `column` as stripped strings of shape [N], with "" for missing and integers without ".0".

    >>> to_text(pd.Series([7.0, None, 2.5])).tolist()
    ['7', '', '2.5']
    """

    def format_values(values: pd.Series) -> Array:
        if types.is_float_dtype(values):
            return np.array(
                [str(int(x)) if float(x).is_integer() else str(x) for x in values.to_numpy()], object
            )
        return _normalize_strings(values.astype("str").tolist())

    if isinstance(column.dtype, pd.StringDtype) and len(column) < MIN_ROWS_TO_FACTORIZE:
        return _normalize_strings([cell if isinstance(cell, str) else "" for cell in column.tolist()])
    return map_distinct(column, format_values, "")


def _normalize_strings(strings: list[str]) -> Array:
    # On a single-row request, pandas' string methods would take longer than the ensemble does.
    texts = map(str.strip, strings)
    return np.array(
        [_INTEGER_WITH_ZERO_FRACTION.sub(r"\1", text) if ".0" in text else text for text in texts], object
    )


def to_indices(column: pd.Series) -> Array:
    """Return `to_text(column)` for node or user ids that must be non-negative integers.

    Raises:
        UnreadableError: A value is not a non-negative integer.
    """
    text = to_text(column)
    if invalid_values := [value for value in pd.unique(text) if not (value.isascii() and value.isdigit())]:
        raise UnreadableError(invalid_values, "is not a whole number. Correct the id")
    return text


def join_lists(column: pd.Series) -> pd.Series:
    """Return the column with each list as its items separated by spaces, and each mapping as text."""

    def join_cell(cell: Any) -> object:
        if isinstance(cell, dict):
            return str(cell)
        return " ".join(map(str, cell)) or None if types.is_list_like(cell) else cell

    is_nested = column.dtype == object and types.infer_dtype(column) in (
        "mixed",
        "mixed-integer",
        "unknown-array",
    )
    return column.map(join_cell) if is_nested else column


def map_distinct(column: pd.Series, parse_values: Callable[[pd.Series], Array], missing: object) -> Array:
    """Return `parse_values` of the N values of `column`, called on distinct ones. Nulls give `missing`."""
    codes, distinct = pd.factorize(join_lists(column))
    parsed = parse_values(pd.Series(np.asarray(distinct) if column.dtype == "category" else distinct))
    return np.append(parsed, np.array([missing], parsed.dtype))[codes]


def mask_blanks(values: pd.Series) -> pd.Series:
    """Return `values` as stripped strings, with nulls for `BLANK_SPELLINGS`."""
    text = values.astype("str").str.strip()
    return text.mask(text.isin(BLANK_SPELLINGS))


def mask_markers(text: pd.Series) -> pd.Series:
    """Return `text` with nulls for values such as "unknown", which have no digit and are not infinite."""
    return text.where(text.str.normalize("NFKC").str.contains(r"\d|^[-+]?[Ii]nf\b"))


def select_parse(
    parses: dict[str, Array], text: pd.Series, preferred: str | None, remedy: str
) -> tuple[Array, str | None]:
    """Return the values and the style of the only valid parse.

    Args:
        parses: The [N] values under each style that fits `text`.
        text: N strings.
        preferred: The style to select if it fits.
        remedy: The end of the error message.

    Raises:
        AmbiguousError: Two styles give different values.
    """
    if preferred in parses:
        return parses[preferred], preferred
    (style, first), *others = parses.items()
    for other, second in others:
        if (differs := text.notna() & (first != second)).any():
            raise AmbiguousError(text[differs].tolist(), f"reads both as {style} and as {other}. {remedy}")
    return first, style
