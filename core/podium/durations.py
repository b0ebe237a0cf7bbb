"""Times of day and durations, as seconds."""

import re

import numpy as np
import pandas as pd

from podium.arrays import Array

HOURS_FIRST = "h:mm"
MINUTES_FIRST = "m:ss"
STYLES = (HOURS_FIRST, MINUTES_FIRST)
"""How a value with two fields, such as 12:30, is read."""

_CLOCK = r"(?i)^(-?)(\d+):([0-5]\d(?:\.\d+)?)(?::([0-5]\d(?:\.\d+)?))? ?(?:([ap])\.?m\.?)?$"
_UNIT = r"(?:days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s|ms)"
_WITH_UNITS = (
    rf"(?:-?\d+(?:\.\d+)? ?{_UNIT},? ?)+(?:\+?\d+:\d\d:\d\d(?:\.\d+)?)?"
    r"|P(?:\d+[WD])+|P(?:\d+D)?T(?:\d+(?:\.\d+)?[HMS])+"
)


def parse_durations(text: pd.Series, style: str) -> Array:
    """Parse times of day and durations.

    Args:
        text: N strings.
        style: One of `STYLES`.

    Returns:
        Seconds of shape [N], since midnight for a time of day. Any other text gives NaN.

    >>> parse_durations(pd.Series(["1:30", "2h"]), HOURS_FIRST).tolist()
    [5400.0, 7200.0]
    """
    fields = text.str.extract(_CLOCK)
    first, second, third = (fields[index].astype(float) for index in (1, 2, 3))
    half_day = fields[4].str.lower()
    first = first.where(half_day.isna(), first % 12 + 12 * (half_day == "p"))
    seconds = 3600 * first + 60 * second + third.fillna(0)
    if style == MINUTES_FIRST:
        seconds = seconds.where(third.notna(), 60 * first + second)
    seconds = seconds.where(fields[0] != "-", -seconds)
    with_units = text.where(text.str.fullmatch(_WITH_UNITS)).str.replace(r"(\d ?)d\b", r"\1D", regex=True)
    timedeltas = pd.to_timedelta(
        with_units.str.replace(r"(hr|min|sec)s\b", r"\1", regex=True), errors="coerce"
    )
    return seconds.fillna(timedeltas.dt.total_seconds()).to_numpy(np.float64)


def infer_duration_style(text: pd.Series) -> str | None:
    """Return the style under which every value is a time of day or a duration, or None."""
    first = next((value for value in text if isinstance(value, str)), "")
    if not (re.match(_CLOCK, first) or re.fullmatch(_WITH_UNITS, first)):
        return None
    text = text.dropna()
    # Two fields cannot be a time of day if the first exceeds 24 or the second has a fraction.
    is_minutes_first = text.str.fullmatch(r"(?:2[5-9]|[3-9]\d|\d{3,}):\d\d|\d+:\d\d\.\d+").any()
    style = MINUTES_FIRST if is_minutes_first else HOURS_FIRST
    return None if np.isnan(parse_durations(text, style)).any() else style
