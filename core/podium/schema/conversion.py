"""Converts the columns of a table to arrays, by their types."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np
import pandas as pd
from pandas.api import types
from pydantic import BaseModel

from podium import parsing
from podium.arrays import Array, Rows
from podium.categories import restore_spelling
from podium.errors import InputError
from podium.preemption import allow_preemption
from podium.schema.frames import describe_source, require_columns

log = logging.getLogger("podium")

Role = Literal["number", "category", "time", "text", "id", "constant"]


class ColumnType(BaseModel):
    """How a column is parsed. Its field names are keys of the bundle's manifest.

    Attributes:
        name: The column's name.
        role: The inferred or declared type.
        style: The number style, time format or category spelling of the training rows. It resolves later
            values that have two valid parses.
        unit: The suffix of the training numbers, such as "kg".
        allows_markers: Whether text among numbers, such as "n.d.", is missing rather than an error.
            With `unit` or `is_quantity`, text without digits is always missing.
        is_quantity: Whether numbers may have multipliers, ranges or other units, which convert to `unit`.
    """

    name: str
    role: Role
    style: str | None = None
    unit: str | None = None
    allows_markers: bool = False
    is_quantity: bool = False

    @property
    def is_numeric(self) -> bool:
        """Whether values are converted to float64, rather than to strings."""
        return self.role in ("number", "time")

    def convert(self, column: pd.Series) -> Array:
        """Return `column` with shape [N]: float64 for numbers and times (in seconds), else strings."""
        if self.is_quantity:
            return parsing.to_quantities(column, self.style, self.unit, self.allows_markers)
        if self.role == "number":
            return parsing.to_measurements(column, self.style, self.unit, self.allows_markers)
        if self.role == "time":
            return parsing.to_seconds(column, self.style)
        text = parsing.to_text(column)
        return restore_spelling(text, self.style) if self.style else text

    def convert_lists(self, column: pd.Series) -> Array:
        """Return an object array [N] of arrays, for a `column` of lists or of space-separated items."""
        lists = np.empty(len(column), object)
        for row, cell in enumerate(column):
            items = cell.split() if isinstance(cell, str) else cell if types.is_list_like(cell) else []
            lists[row] = self.convert(pd.Series(items))
        return lists


def to_rows(frame: pd.DataFrame, columns: Collection[ColumnType]) -> Rows:
    """Convert columns of a frame to plain arrays.

    Args:
        frame: A table of N rows.
        columns: The name and type of each column to convert.

    Returns:
        An array of shape [N] by column name, as `ColumnType.convert` gives it.

    Raises:
        InputError: A column is missing, or a value does not have its column's type.
    """
    frame = require_columns(frame, [column.name for column in columns])
    rows = {}
    for column in columns:
        allow_preemption()
        with wrap_column_errors(frame, column.name):
            rows[column.name] = column.convert(frame[column.name])
        if (column.unit or column.is_quantity) and not column.allows_markers:
            _warn_about_markers(frame, column.name, np.isnan(rows[column.name]))
    return rows


def _warn_about_markers(frame: pd.DataFrame, name: str, is_missing: Array) -> None:
    """Log a warning if a cell of the mask `is_missing` [N] has text. A server's log must not quote it."""
    if is_missing.any() and parsing.mask_blanks(frame[name][is_missing]).notna().any():
        log.warning(
            "%s, column %r holds quantities, so its text without digits counts as missing.",
            describe_source(frame),
            name,
        )


def read_numbers(frame: pd.DataFrame, name: str) -> Array:
    """Return a column as doubles of shape [N], with NaN for missing, in the number style of its table."""
    frame = require_columns(frame, [name])
    style = None
    if parsing.NUMBER_STYLE_KEY not in frame.attrs and not types.is_numeric_dtype(frame[name]):
        style = parsing.infer_file_number_style(frame.select_dtypes(["str", "object"]))
    return to_rows(frame, [ColumnType(name=name, role="number", style=style)])[name]


def read_finite_numbers(frame: pd.DataFrame, name: str) -> Array:
    """Return `read_numbers(frame, name)`, or raise InputError if a value is missing or infinite."""
    values = read_numbers(frame, name)
    if not np.isfinite(values).all():
        raise InputError(
            f"{describe_source(frame)}, column {name!r} has empty cells or infinities. Fill every row."
        )
    return values


@contextmanager
def wrap_column_errors(frame: pd.DataFrame, name: str) -> Iterator[None]:
    """Convert a parsing error to an InputError that names the source of `frame` and the column `name`."""
    try:
        yield
    except (parsing.UnreadableError, TypeError) as error:
        raise InputError(f"{describe_source(frame)}, column {name!r}: {error}.") from error
