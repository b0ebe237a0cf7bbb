"""Parses dates, timestamps and periods."""

import re
import warnings
from contextlib import suppress
from datetime import date

import numpy as np
import pandas as pd
from pandas.api import types
from pandas.tseries.api import guess_datetime_format

from podium.arrays import Array
from podium.parsing.cells import AmbiguousError, UnreadableError, map_distinct, mask_blanks, select_parse
from podium.parsing.numbers import to_measurements, to_numbers

DATE_SERIAL = "serial"
"""The style of a spreadsheet's dates: days since 1899-12-30."""
SERIAL_RANGE = (10_000, 73_051)
"""The serials of 1927 to 2099, which are recognised without a declared format."""
_PERIOD = re.compile(
    r"^(?:(?P<year>(?:19|20)\d\d)[- ]?(?:Q(?P<quarter>[1-4])|W(?P<week>\d\d)|M(?P<month>\d\d?))"
    r"|Q(?P<first_quarter>[1-4])[- ](?P<last_year>\d{4}))$",
    re.IGNORECASE,
)
_DATE_LIKE = r"\d{1,4}[-/. ]+\w+[-/., ]+\d{2,4}|[A-Za-z]{3,9}\.? \d{1,2},? \d{4}|^\d{4}-\d\d$"
_NAMED_MONTH = re.compile(r"[A-Za-z]{3,9}[- ](?:19|20)\d\d|(?:19|20)\d\d[- ][A-Za-z]{3,9}")
_MONTH_AND_NUMBER = r"[A-Za-z]{3}-\d\d"
_FORMATS_BY_PATTERN = {
    r"(?:19|20)\d\d/\d\d": "%Y/%m",
    r"\d\d/(?:19|20)\d\d": "%m/%Y",
    _MONTH_AND_NUMBER: "%b-%y",
    r"\d\d?[A-Za-z]{3}\d{4}": "%d%b%Y",
    r"\d\d?[A-Za-z]{3}\d\d": "%d%b%y",
    r"\d\d[A-Za-z]{3}\d{4}:\d\d:\d\d:\d\d": "%d%b%Y:%H:%M:%S",
    r"\d{8}T\d{4}(?:\d\d(?:\.\d+)?)?(?:Z|[-+]\d{4})?": "ISO8601",
}
"""The formats that pandas does not guess."""
_CENTURY_MARK = " from "
"""A style such as "%d/%m/%y from 1920" reads a two-digit year as one of the 100 years from 1920."""
_MIN_IMPLAUSIBLE_YEAR = 2050
"""Two-digit years move to the previous century only if the POSIX rule gives a year from this one on."""
_DAYS_IN_LEAP_YEAR = 366


class MissingYearError(AmbiguousError):
    """A column such as "Jan-20" is more likely to hold days without a year than months."""


def to_seconds(column: pd.Series, style: str | None = None) -> Array:
    """Parse a column of times. A time without a zone is UTC, and a number is in seconds.

    Args:
        column: N values.
        style: The preferred `strptime` format, "ISO8601" or `DATE_SERIAL`.

    Returns:
        Seconds since 1970 UTC, as float64 of shape [N], with NaN for missing.

    Raises:
        UnreadableError: A value is not a time, or the column is ambiguous.
    """
    if isinstance(column.dtype, pd.PeriodDtype):
        return _to_epoch_seconds(column.dt.start_time)
    if types.is_datetime64_any_dtype(column):
        return _to_epoch_seconds(column)
    if types.is_numeric_dtype(column) and not style:
        return to_numbers(column)
    if style == DATE_SERIAL or ((not style or re.search(r"[^%\w]|ISO", style)) and _are_serials(column)):
        with suppress(UnreadableError):
            days = to_measurements(column)
            # No serial reaches a million, so such a value is in seconds already.
            return np.where(np.abs(days) < 1e6, np.round((days - 25_569) * 86_400), days)
    return map_distinct(column, lambda values: _parse_times(mask_blanks(values), style)[0], np.nan)


def infer_time_format(column: pd.Series, style: str | None = None) -> str | None:
    """Return the format of a text column of times, as `to_seconds` takes it.

    Args:
        column: N values.
        style: The format to prefer if several fit.

    Raises:
        UnreadableError: A value is not a time, or the column is ambiguous.
    """
    if style == DATE_SERIAL:
        return style
    text = mask_blanks(column.drop_duplicates())
    seconds, inferred = _parse_times(text, style)
    if not style and inferred == "%Y/%m" and _are_seasons(text.dropna()):
        raise UnreadableError(text.dropna().tolist(), "is a season, not a month. Write it as 2024-01-31")
    if style or not inferred or "%y" not in inferred:
        return inferred
    if inferred == _FORMATS_BY_PATTERN[_MONTH_AND_NUMBER] and _are_days(text.dropna()):
        raise MissingYearError(
            text.dropna().tolist(),
            'may be a day without a year, or a month. Give "%b-%d" or "%b-%y" in `date_formats`, or write '
            "it as 2024-01-31",
        )
    years = np.unique(pd.to_datetime(seconds[~np.isnan(seconds)], unit="s").year)
    if years[-1] < _MIN_IMPLAUSIBLE_YEAR:
        return inferred
    # The century starts in the longest run of years that never occur.
    gaps = np.diff(years, prepend=years[-1] - 100)
    index = int(gaps.argmax())
    return f"{inferred}{_CENTURY_MARK}{years[index] - 100 - (gaps[index] - 1) // 2}" if index else inferred


def _are_seasons(text: pd.Series) -> bool:
    """Return whether `text` has several values, and each is two consecutive years, such as "2008/09"."""
    return len(text) > 1 and all(int(value[5:]) == (int(value[:4]) + 1) % 100 for value in text)


def _are_days(text: pd.Series) -> bool:
    """Return whether values such as "Jan-20" are valid as days, and closer together than as months."""
    dates = pd.to_datetime("2000-" + text, format="%Y-%b-%d", errors="coerce").dt
    if dates.day.isna().any():
        return False
    days = np.unique(dates.day_of_year)
    # The range of days may cross the end of a year, so it is the complement of the longest gap.
    day_span = _DAYS_IN_LEAP_YEAR - np.diff(days, prepend=days[-1] - _DAYS_IN_LEAP_YEAR).max()
    month_span = np.ptp(12 * dates.day + dates.month)
    return bool(day_span < month_span or (dates.day.min() == 1 and dates.day.max() >= 28))


def _are_serials(column: pd.Series) -> bool:
    """Return whether every value is a number with five whole digits, which is no date in any format."""
    if len(column) and not re.fullmatch(r"\d{5}([.,]\d+)?|nan|<NA>|None", str(column.iloc[0])):
        return False
    text = mask_blanks(column.drop_duplicates()).dropna()
    return bool(text.str.fullmatch(r"[1-7]\d{4}([.,]\d+)?").all())


def _parse_times(text: pd.Series, preferred: str | None) -> tuple[Array, str | None]:
    text = _replace_periods(text)
    present = text.dropna()
    if present.empty:
        return np.full(len(text), np.nan), preferred
    parses = {}
    invalid_values = [present.tolist()]
    preferred, _, first_year = ("" if preferred == DATE_SERIAL else preferred or "").partition(_CENTURY_MARK)
    for style in _list_time_formats(present.iloc[0], preferred):
        # Python deprecates a format that has a day and no year.
        prefix, year_format = ("1900 ", "%Y ") if "%d" in style and "%y" not in style.lower() else ("", "")
        times = pd.to_datetime(
            prefix + text if prefix else text, format=year_format + style, utc=True, errors="coerce"
        )
        if first_year and "%y" in style:
            times = times.mask(times.dt.year >= int(first_year) + 100, times - pd.DateOffset(years=100))
        seconds = _to_epoch_seconds(times)
        invalid_values.append(text[text.notna() & np.isnan(seconds)].tolist())
        if not invalid_values[-1]:
            parses[style] = seconds
    if not parses:
        raise UnreadableError(
            min(invalid_values, key=len), "is not a time in the column's format. Write it as 2024-01-31 23:59"
        )
    remedy = 'Give its format in `date_formats`, such as "%d/%m/%Y"'
    seconds, selected = select_parse(parses, text, preferred, remedy)
    return seconds, f"{selected}{_CENTURY_MARK}{first_year}" if first_year else selected


def _replace_periods(text: pd.Series) -> pd.Series:
    """Return the text with periods (2012Q1, Q1 2012, 1995M05, 2023-W05) as their first days."""
    if not any(_PERIOD.fullmatch(value) for value in text.dropna().head(1)):
        return text

    def format_start(match: re.Match[str]) -> str:
        year = int(match["year"] or match["last_year"])
        quarter = match["quarter"] or match["first_quarter"]
        with suppress(ValueError):
            if quarter:
                return str(date(year, 3 * int(quarter) - 2, 1))
            if match["month"]:
                return str(date(year, int(match["month"]), 1))
            return str(date.fromisocalendar(year, int(match["week"]), 1))
        return match[0]

    return text.str.replace(_PERIOD, format_start, regex=True)


def _list_time_formats(example: str, preferred: str | None) -> list[str]:
    styles = [preferred] if preferred else []
    if preferred == "%b-%d" and re.fullmatch(_MONTH_AND_NUMBER, example):
        return styles  # Otherwise "Feb-29", which the default year lacks, would be a month of 2029.
    for pattern, style in _FORMATS_BY_PATTERN.items():
        if re.fullmatch(pattern, example):
            return list(dict.fromkeys([*styles, style]))
    if _NAMED_MONTH.fullmatch(example):
        separator = "-" if "-" in example else " "
        order = -1 if example[0].isdigit() else 1
        return [*styles, *(separator.join([month, "%Y"][::order]) for month in ("%b", "%B"))]
    if not pd.Series([example]).str.contains(_DATE_LIKE).item():
        return styles
    with warnings.catch_warnings(action="ignore"):
        guessed_formats = [guess_datetime_format(example, dayfirst=first) for first in (False, True)]
    separator = next((mark for mark in "/.-" if mark in example), "/")
    short_formats = [
        separator.join(parts) for parts in (("%m", "%d", "%y"), ("%d", "%m", "%y"), ("%d", "%b", "%y"))
    ]
    if example[:4].isdigit():
        return list(dict.fromkeys([*styles, "ISO8601", *filter(None, guessed_formats[:1])]))
    time_suffixes = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
    dates = [*short_formats, *(style.replace("%y", "%Y") for style in short_formats)]
    return list(
        dict.fromkeys(
            [*styles, *filter(None, guessed_formats), *(d + c for d in dates for c in time_suffixes)]
        )
    )


def _to_epoch_seconds(times: pd.Series) -> Array:
    if isinstance(values := times.array, pd.arrays.DatetimeArray):
        # The same result as below, without the milliseconds that pandas takes for any number of rows.
        ticks_per_second = np.timedelta64(1, "s") / np.timedelta64(1, values.unit)
        return np.where(values.isna(), np.nan, values.asi8 / ticks_per_second)
    elapsed = pd.to_datetime(times, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
    return elapsed.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
