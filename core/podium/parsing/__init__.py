"""Parses numbers, times and keys from text columns. Each parser runs once per distinct value."""

from podium.parsing.cells import (
    BLANK_SPELLINGS,
    MISSING_SPELLINGS,
    AmbiguousError,
    UnreadableError,
    join_lists,
    mask_blanks,
    to_indices,
    to_text,
)
from podium.parsing.numbers import (
    BOUND_MARGIN,
    DECIMAL_COMMA,
    DECIMAL_POINT,
    NUMBER_STYLE_KEY,
    cast_plain_numbers,
    has_thousands_points,
    infer_file_number_style,
    infer_number_style,
    to_measurements,
    to_numbers,
)
from podium.parsing.quantities import (
    are_heights,
    infer_base_unit,
    infer_quantity_style,
    parse_quantities,
    to_quantities,
)
from podium.parsing.times import DATE_SERIAL, SERIAL_RANGE, MissingYearError, infer_time_format, to_seconds

__all__ = [
    "BLANK_SPELLINGS",
    "BOUND_MARGIN",
    "DATE_SERIAL",
    "DECIMAL_COMMA",
    "DECIMAL_POINT",
    "MISSING_SPELLINGS",
    "NUMBER_STYLE_KEY",
    "SERIAL_RANGE",
    "AmbiguousError",
    "MissingYearError",
    "UnreadableError",
    "are_heights",
    "cast_plain_numbers",
    "has_thousands_points",
    "infer_base_unit",
    "infer_file_number_style",
    "infer_number_style",
    "infer_quantity_style",
    "infer_time_format",
    "join_lists",
    "mask_blanks",
    "parse_quantities",
    "to_indices",
    "to_measurements",
    "to_numbers",
    "to_quantities",
    "to_seconds",
    "to_text",
]
