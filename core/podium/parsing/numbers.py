"""Parses numbers with separators, currency signs, bounds or a shared unit."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute
from pandas.api import types

from podium import durations
from podium.arrays import Array
from podium.parsing.cells import (
    BLANK_SPELLINGS,
    AmbiguousError,
    UnreadableError,
    map_distinct,
    mask_blanks,
    mask_markers,
    select_parse,
)

_NUMBER_DECORATIONS = "[$€£¥% '\u00a0\u202f\u2019]"
_BLANK_CELLS = pyarrow.array(BLANK_SPELLINGS, pyarrow.large_string())
_NULL_CELL = pyarrow.scalar(None, pyarrow.large_string())
DECIMAL_COMMA = "1.234,5"
DECIMAL_POINT = "1,234.5"
NUMBER_STYLE_KEY = "number_style"
"""The key in a frame's `attrs` for the style in which its file writes numbers."""
BOUND_MARGIN = 1e-3
"""The relative distance of ">20" from 20, which keeps the two apart and in order."""
_STYLE_SAMPLE_CELLS = 20_000
_STYLE_SAMPLE_COLUMNS = 500
_BOUND = r"^(?:[<>]=?|[≤≥~≈]) ?|\+$"
_NUMBER_STYLES = {
    DECIMAL_POINT: (r"[-+]?(\d*|[1-9]\d{0,2}(,\d\d)*(,\d{3})+)(\.\d*)?", ",", "."),
    DECIMAL_COMMA: (r"[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][-+]?\d+)?", ".", ","),
}


def to_numbers(column: pd.Series, style: str | None = None) -> Array:
    """Parse a column of numbers, which may have currency signs and thousands separators.

    Args:
        column: N values.
        style: `DECIMAL_POINT` or `DECIMAL_COMMA`, for a column whose values, such as "1,234", fit both.

    Returns:
        float64 of shape [N], with NaN for missing.

    Raises:
        UnreadableError: A value is not a number, or the column is ambiguous.

    >>> to_numbers(pd.Series(["1.234,5", "?"])).tolist()
    [1234.5, nan]
    """
    if types.is_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan)
    if types.is_timedelta64_dtype(column):
        return column.dt.total_seconds().to_numpy()
    return map_distinct(column, lambda values: parse_numbers(mask_blanks(values), style)[0], np.nan)


def to_measurements(
    column: pd.Series, style: str | None = None, unit: str | None = None, allows_markers: bool = False
) -> Array:
    """`to_numbers`, for values that may also be bounds (">20"), booleans, times of day or durations.

    Args:
        column: N values. The number style of their file takes precedence over `style`.
        style: A number style, or one of `durations.STYLES`.
        unit: A suffix to remove, such as "kg". With one, text without digits is missing.
        allows_markers: Text that is no number, such as "n.d.", is missing rather than an error.

    Returns:
        Doubles of shape [N].
    """
    if types.is_numeric_dtype(column) or types.is_timedelta64_dtype(column):
        return to_numbers(column)
    preferred = column.attrs.get(NUMBER_STYLE_KEY) or style
    if style != DECIMAL_COMMA and (numbers := cast_plain_numbers(column)) is not None:
        return numbers

    def parse_values(values: pd.Series) -> Array:
        text = mask_markers(mask_blanks(values)) if unit else mask_blanks(values)
        if style not in durations.STYLES:
            return _parse_measurements(text, preferred, unit, allows_markers)[0]
        seconds = durations.parse_durations(text, style)
        return np.where(np.isnan(seconds), parse_numbers(text.where(np.isnan(seconds)), None)[0], seconds)

    return map_distinct(column, parse_values, np.nan)


def cast_plain_numbers(column: pd.Series) -> Array | None:
    """Return a text `column` as doubles [N] by one cast, or None if any cell needs the general parser.

    >>> cast_plain_numbers(pd.Series(["1.5", "NA", "-2e3"])).tolist()
    [1.5, nan, -2000.0]
    >>> cast_plain_numbers(pd.Series(["1.5", "1,5"]))
    """
    if not isinstance(column.dtype, pd.StringDtype) or column.attrs.get(NUMBER_STYLE_KEY) == DECIMAL_COMMA:
        return None
    cells = pyarrow.array(column.array)
    # A cast that fails still visits every cell, slowly, so a few are tried first.
    numbers = _cast_cells(cells) if len(cells) < 5000 or _cast_cells(cells[:16]) is not None else None
    return None if numbers is None else np.require(numbers, requirements="W")


def _cast_cells(cells: pyarrow.Array) -> Array | None:
    with suppress(pyarrow.ArrowInvalid):
        return cells.cast(pyarrow.float64()).to_numpy(zero_copy_only=False)
    present = pyarrow.compute.if_else(pyarrow.compute.is_in(cells, _BLANK_CELLS), _NULL_CELL, cells)
    with suppress(pyarrow.ArrowInvalid):
        return present.cast(pyarrow.float64()).to_numpy(zero_copy_only=False)
    return None


def infer_number_style(
    column: pd.Series, unit: str | None = None, allows_markers: bool = False
) -> str | None:
    """Return the number or duration style of a text column, or None for plain numbers.

    Args:
        column: N values.
        unit: As for `to_measurements`.
        allows_markers: As for `to_measurements`.

    Raises:
        UnreadableError: A value is not a number, or the column is ambiguous.
    """
    text = mask_blanks(column.drop_duplicates())
    if style := durations.infer_duration_style(text):
        return style
    return _parse_measurements(text, column.attrs.get(NUMBER_STYLE_KEY), unit, allows_markers)[1]


def infer_file_number_style(frame: pd.DataFrame) -> str | None:
    """Return the number style that most of a text table's unambiguous cells have, or None."""
    sample = frame.iloc[:, :: frame.shape[1] // _STYLE_SAMPLE_COLUMNS + 1]
    sample = sample.iloc[:: sample.size // _STYLE_SAMPLE_CELLS + 1]
    cells = pd.Series(
        [cell for cell in sample.to_numpy(object).ravel() if isinstance(cell, str)], dtype="str"
    )
    cells = cells.str.replace(f"{_NUMBER_DECORATIONS}|-$", "", regex=True)
    is_point, is_comma = (cells.str.fullmatch(pattern) for pattern, _, _ in _NUMBER_STYLES.values())
    point_count = (is_point & ~is_comma & cells.str.contains(r"\d[.,]\d")).sum()
    comma_count = (is_comma & ~is_point & cells.str.contains(r"\d,\d")).sum()
    return DECIMAL_COMMA if comma_count > point_count else DECIMAL_POINT if point_count else None


def has_thousands_points(text: pd.Series) -> bool:
    """Return whether `text` has points, and each could be a thousands separator, as in "1.500"."""
    dotted = text[text.str.contains(".", regex=False)]
    return not dotted.empty and bool(dotted.str.fullmatch(_NUMBER_STYLES[DECIMAL_COMMA][0]).all())


def _cast_to_float(text: pd.Series) -> Array:
    return pyarrow.array(text).cast(pyarrow.float64()).to_numpy(zero_copy_only=False)


def _parse_measurements(
    text: pd.Series, preferred: str | None, unit: str | None, allows_markers: bool
) -> tuple[Array, str | None]:
    if unit:
        text = text.str.removesuffix(unit).str.rstrip()
    try:
        return parse_numbers(text, preferred)
    except AmbiguousError:
        raise
    except UnreadableError:
        is_bound = text.str.contains(r"\d") & text.str.contains(_BOUND)
        if not (allows_markers or is_bound.any() or text.str.fullmatch("(?i)true|false").any()):
            raise
    sign = text.str.fullmatch(r">[^=]*").to_numpy(int) - text.str.fullmatch(r"<[^=]*").to_numpy(int)
    text = text.mask(is_bound, text.str.replace(_BOUND, "", regex=True))
    text = text.mask(text.str.lower() == "true", "1").mask(text.str.lower() == "false", "0")
    try:
        values, style = parse_numbers(text, preferred)
    except UnreadableError as error:
        if isinstance(error, AmbiguousError) or not allows_markers:
            raise
        values, style = parse_numbers(text.mask(text.isin(error.values)), preferred)
    margin = BOUND_MARGIN * np.where(np.isfinite(values) & (values != 0), np.abs(values), 1)
    return values + sign * margin, style


def parse_numbers(text: pd.Series, preferred: str | None) -> tuple[Array, str | None]:
    """Return the [N] numbers that `text` spells, and their style, which is `preferred` if several fit.

    Raises:
        UnreadableError: A value is not a number, or the column is ambiguous.
    """
    if preferred != DECIMAL_COMMA or not has_thousands_points(text):
        with suppress(pyarrow.ArrowInvalid):
            return _cast_to_float(text), None
    stripped = text.str.normalize("NFKC").str.replace("\u2212", "-")
    stripped = stripped.str.replace(r"^\((.*)\)$", r"-\1", regex=True).str.replace(
        r"^(.*\d)-$", r"-\1", regex=True
    )
    # Spaces separate thousands, but also the items of a list.
    is_list = stripped.str.contains(r"\d\s+(?:\d{1,2}|\d{4,})(?:\D|$)|\d{4}\s+\d")
    stripped = stripped.str.replace(_NUMBER_DECORATIONS, "", regex=True)
    # The patterns' digits are all optional, so they alone would accept "-" and the code "E5".
    is_candidate = stripped.str.match(r"[-+]?[.,]?\d") & ~is_list
    parses = {}
    invalid_values = []
    for style, (pattern, thousands, point) in _NUMBER_STYLES.items():
        is_match = text.isna() | (stripped.str.fullmatch(pattern) & is_candidate)
        invalid_values.append(text[~is_match].tolist())
        if is_match.all():
            parses[style] = _cast_to_float(stripped.str.replace(thousands, "").str.replace(point, "."))
    if not parses:
        plain = pd.to_numeric(pd.Series(min(invalid_values, key=len)), errors="coerce").notna()
        non_numbers = [
            value for value, is_plain in zip(min(invalid_values, key=len), plain, strict=True) if not is_plain
        ]
        raise UnreadableError(
            non_numbers or min(invalid_values, key=len), "is not a number. Correct it, or leave it empty"
        )
    return select_parse(parses, text, preferred, "Write numbers with a decimal point, and no separators")
