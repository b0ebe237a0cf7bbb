"""Infers the type of each column from the training rows."""

import logging
import re
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np
import pandas as pd
from pandas.api import types

from podium import durations, parsing
from podium.arrays import sample_by_stride
from podium.categories import infer_category_style, is_boolean
from podium.schema.conversion import ColumnType, Role, wrap_column_errors
from podium.schema.frames import SAVED_INDEX_NAME

log = logging.getLogger("podium")

MIN_WORDS_IN_TEXT = 3
MAX_SMALL_CARDINALITY = 20
"""Up to this many distinct values, a column is never inferred as an id, text, or numbers with typos."""
MAX_TYPOS = 2
TYPE_SAMPLE_VALUES = 2000
TYPE_SAMPLE_CHARACTERS = 500
MAX_MARKER_FRACTION = 0.1
"""The largest fraction of a number column's distinct values that may be other text."""

_DATE_COLUMN_NAME = re.compile(
    r"(?i:(^|[^a-z])(date|datetime|datum|fecha|timestamp|dob|birthdate)($|[^a-z])"
    r"|^day$|[_ ](at|on)$)|[a-z]Date$"
)
_NUMBER_WITH_UNIT = re.compile(r"[-+<>]?\d[\d.,]* ?(?P<unit>[^\W\d][^\s\d]{0,7}|°[CF]?)")
_DATE_START = r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})($|[ T])"


def infer_types(
    frame: pd.DataFrame,
    *,
    categories: Collection[str] = (),
    ordered: Collection[str | None] = (),
    date_formats: Mapping[str, str] | None = None,
) -> list[ColumnType]:
    """Infer the type of every column.

    Args:
        frame: The training rows.
        categories: Columns that are declared as categories.
        ordered: Columns that must be numbers or times.
        date_formats: A `strptime` format, or "serial", by column name.

    Returns:
        One type for each column, in the frame's order.

    Raises:
        InputError: A column is ambiguous, or has a few invalid values among numbers or times.
    """
    inferred = []
    for name in frame.columns:
        column = parsing.join_lists(frame[name])
        date_format = (date_formats or {}).get(name)
        with wrap_column_errors(frame, name):
            if date_format:
                column_type = ColumnType(
                    name=name, role="time", style=parsing.infer_time_format(column, date_format)
                )
            elif name in ordered:
                column_type = _infer_ordered_type(name, column)
            elif SAVED_INDEX_NAME.fullmatch(name):
                column_type = ColumnType(name=name, role="id")
            else:
                column_type = (
                    ColumnType(name=name, role="category")
                    if name in categories
                    else _infer_type(name, column)
                )
            if column_type.role == "category":
                column_type.style = infer_category_style(column)
        inferred.append(column_type)
    if not frame.attrs.get(parsing.NUMBER_STYLE_KEY) and any(
        inferred_type.style == parsing.DECIMAL_COMMA for inferred_type in inferred
    ):
        # Beside decimal commas, "1.500" is over a thousand.
        for number_type in (
            inferred_type
            for inferred_type in inferred
            if inferred_type.role == "number" and types.is_string_dtype(frame[inferred_type.name])
        ):
            if not number_type.style and parsing.has_thousands_points(frame[number_type.name].dropna()):
                number_type.style = parsing.DECIMAL_COMMA
    return inferred


def _infer_type(name: str, column: pd.Series) -> ColumnType:
    if not _DATE_COLUMN_NAME.search(name) and _has_varying_numbers(column):
        return ColumnType(name=name, role="number")
    distinct = column.drop_duplicates()
    if len(distinct) <= 1 < len(column):
        return ColumnType(name=name, role="constant")
    if column.dtype == "category" or types.is_bool_dtype(column) or is_boolean(distinct):
        return ColumnType(name=name, role="category")
    if _is_unparsed_sample(name, distinct):
        return ColumnType(name=name, role=_infer_text_role(distinct.dropna(), len(column)))
    return _infer_parsed_type(name, distinct, len(column))


def _infer_parsed_type(name: str, distinct: pd.Series, row_count: int) -> ColumnType:
    """Return the type of `distinct` values: numbers or times if they parse, or else a role of strings."""
    unreadable: list[str] = []
    if parsing.are_heights(distinct):
        unreadable = distinct.dropna().astype("str").tolist()
    elif not _are_codes(distinct):
        try:
            return _infer_ordered_type(name, distinct)
        except parsing.MissingYearError as error:
            log.warning("Column %r is read as a category, because %s.", name, error)
            return ColumnType(name=name, role="category")
        except parsing.AmbiguousError:
            raise
        except parsing.UnreadableError as error:
            unreadable = error.values
    text = distinct.dropna().astype("str")
    role = _infer_text_role(text, row_count)
    if unreadable and len(distinct) > MAX_SMALL_CARDINALITY:
        return _infer_annotated_type(name, text, unreadable, role)
    return ColumnType(name=name, role=role)


def _is_unparsed_sample(name: str, distinct: pd.Series) -> bool:
    """Return whether `distinct` strings are very many or long, and a sample is neither numbers nor times.

    A parser that fails on all of them would take several seconds.
    """
    if not isinstance(distinct.dtype, pd.StringDtype):
        return False
    sample = sample_by_stride(distinct, TYPE_SAMPLE_VALUES)
    if len(distinct) > 10 * TYPE_SAMPLE_VALUES or sample.str.len().mean() > TYPE_SAMPLE_CHARACTERS:
        with suppress(parsing.UnreadableError):
            return not _infer_type(name, sample.str.slice(0, TYPE_SAMPLE_CHARACTERS)).is_numeric
    return False


def _has_varying_numbers(column: pd.Series) -> bool:
    """Return whether `column` has floats or plain numbers that differ. It is fast, for wide tables."""
    is_float = isinstance(column.dtype, np.dtype) and column.dtype.kind == "f"
    numbers = column.to_numpy() if is_float else parsing.cast_plain_numbers(column)
    if numbers is None or len(numbers) < 2 or not np.fmin.reduce(numbers) < np.fmax.reduce(numbers):
        return False
    is_whole = numbers == np.floor(numbers)
    return is_float or not (is_whole.any() and column[is_whole].str.match(r"0\d|\d{16}").any())


def _infer_annotated_type(name: str, text: pd.Series, unreadable: list[str], role: Role) -> ColumnType:
    """Return the type of distinct values of which some are `unreadable`: numbers if possible, else `role`."""
    unit_match = _NUMBER_WITH_UNIT.fullmatch(unreadable[0])
    if unit_match and len(unreadable) > len(text) / 2:
        with suppress(parsing.UnreadableError):
            unit = unit_match["unit"]
            return ColumnType(
                name=name, role="number", style=parsing.infer_number_style(text, unit), unit=unit
            )
    if len(unreadable) > MAX_TYPOS and (quantity_type := _infer_quantity_type(name, text)):
        return quantity_type
    is_rare = len(unreadable) <= max(MAX_TYPOS, MAX_MARKER_FRACTION * len(text))
    are_markers = is_rare and not any(re.search(r"\d", value) for value in unreadable)
    if are_markers or (is_rare and len(unreadable) > MAX_TYPOS and (role == "id" or _have_fractions(text))):
        with suppress(parsing.UnreadableError):
            style = parsing.infer_number_style(text, allows_markers=True)
            column_type = ColumnType(name=name, role="number", style=style, allows_markers=True)
            if np.isfinite(column_type.convert(text)).mean() > 0.5:
                log.warning("Column %r holds numbers, so %s count as missing.", name, unreadable[:5])
                return column_type
    is_mostly_dates = role == "id" and text.head(1000).str.match(_DATE_START).mean() > 0.9
    if len(unreadable) <= MAX_TYPOS or is_mostly_dates:
        raise parsing.UnreadableError(unreadable, _TYPO_MESSAGE)
    return ColumnType(name=name, role=role)


def _infer_quantity_type(name: str, text: pd.Series) -> ColumnType | None:
    """Return the type of distinct values such as "1.5K" and "10-20 kg", or None if they are other text."""
    try:
        unit, style, markers = parsing.infer_quantity_style(text, MAX_MARKER_FRACTION)
    except parsing.UnreadableError:
        return None
    if markers:
        log.warning("Column %r holds numbers, so %s count as missing.", name, markers[:5])
    return ColumnType(
        name=name, role="number", style=style, unit=unit, allows_markers=bool(markers), is_quantity=True
    )


_TYPO_MESSAGE = "is unlike the column's numbers or times. Correct it, or list the column in `categorical`"


def _have_fractions(text: pd.Series) -> bool:
    return bool(text.str.fullmatch(r"-?(0|[1-9]\d*)[.,]\d+").mean() > 0.5)


def _are_codes(distinct: pd.Series) -> bool:
    """Return whether values are digits with leading zeros or too long for float64, beyond a stray "05"."""
    if types.is_integer_dtype(distinct):
        return bool((distinct.abs() > 2**53).any())
    if not types.is_string_dtype(text := distinct.dropna()):
        return False
    text = text.astype("str")
    codes = text[text.str.fullmatch(r"0\d+|\d{17,}")]
    if codes.empty or len(text) <= MAX_SMALL_CARDINALITY:
        return not codes.empty
    is_rare = len(codes) <= max(MAX_TYPOS, 0.01 * len(text))
    if _have_fractions(text):
        return not (is_rare or codes.str.len().max() == 2)
    is_fixed_width = text.str.len().isin(codes.str.len()).mean() > 0.9 and codes.str.len().max() > 2
    return bool(not is_rare or is_fixed_width or codes.str.len().max() > 4)


def _infer_ordered_type(name: str, column: pd.Series) -> ColumnType:
    if types.is_datetime64_any_dtype(column) or isinstance(column.dtype, pd.PeriodDtype):
        return ColumnType(name=name, role="time")
    if types.is_timedelta64_dtype(column):
        return ColumnType(name=name, role="number", style=durations.HOURS_FIRST)
    try:
        style = None if types.is_numeric_dtype(column) else parsing.infer_number_style(column)
    except parsing.AmbiguousError:
        raise
    except parsing.UnreadableError as number_error:
        try:
            return ColumnType(name=name, role="time", style=parsing.infer_time_format(column))
        except parsing.AmbiguousError:
            raise
        except parsing.UnreadableError as time_error:
            raise min(number_error, time_error, key=lambda error: len(error.values)) from None
    column_type = ColumnType(name=name, role="number", style=style)
    if _DATE_COLUMN_NAME.search(name) and style not in durations.STYLES:
        days = pd.Series(column_type.convert(column)).dropna()
        if len(days) and days.between(*parsing.SERIAL_RANGE).all():
            return ColumnType(name=name, role="time", style=parsing.DATE_SERIAL)
    return column_type


def _infer_text_role(distinct: pd.Series, row_count: int) -> Role:
    if len(distinct) <= MAX_SMALL_CARDINALITY:
        return "category"
    sample = distinct.head(1000).str.slice(0, TYPE_SAMPLE_CHARACTERS)
    # Chinese and Japanese have no spaces, and about two characters to a word.
    word_counts = sample.str.count(r"\s+") + 1 + sample.str.count("[\u3040-\u9fff]") / 2
    if word_counts.mean() >= MIN_WORDS_IN_TEXT and len(distinct) > min(0.05 * row_count, 1000):
        return "text"
    return "id" if len(distinct) == row_count else "category"
