"""Converts the written times of events to the times at which the events are known."""

from dataclasses import dataclass
from datetime import timedelta, timezone
from typing import Annotated

import numpy as np
import pandas as pd
import pyarrow

from podium.arrays import Array
from podium.errors import InputError
from podium.state import stored_as

DAY_SECONDS = 86400.0
MAX_SCALE_RATIO = 30
MIN_EPOCH_SECONDS = 1e8
"""Times of at least this magnitude, and this many times larger than others, are in another unit."""
_UTC_OFFSET = r":\d\d(?:\.\d+)?(?: ?[AaPp][Mm])? ?(?:UTC|GMT)?([+-])(\d\d):?(\d\d)?\s*$"
_ISO_DATE = r"\s*\d{4}-\d\d-\d\d\s*"


@dataclass(frozen=True)
class EventClock:
    """Maps a table's written times to the times at which its events are known.

    An event with only a date is known when that day ends. If the events and the training rows are all dates,
    events are stored at the start of their day and row times are floored, which keeps ages in whole days.
    Otherwise such an event is stored at the end of its day.

    Attributes:
        zone: The time zone in which a date starts and ends. None where the examples have dates without a
            zone: an event then belongs to the date that its own zone gives it.
        waits_for_day_end: Whether an event with only a date is stored at the end of that day.
        has_dates_only: Whether every event in training had only a date.
        other_midnights: Seconds after 00:00 UTC at which training rows had midnight, in UTC offsets other
            than that of `zone`. Text with summer and winter offsets has these.
    """

    zone: Annotated[str | None, stored_as("zone")]
    waits_for_day_end: Annotated[bool, stored_as("waits_for_day_end")]
    has_dates_only: Annotated[bool, stored_as("has_dates_only")]
    other_midnights: Annotated[tuple[float, ...], stored_as("other_midnights")] = ()

    def compute_known_times(self, column: pd.Series, seconds: Array) -> Array:
        """Return the [N] times to store, in seconds since 1970 UTC.

        Args:
            column: [N] the times as written.
            seconds: [N] the same times, parsed.
        """
        local_seconds = seconds + read_utc_offsets(column)
        is_date = local_seconds % DAY_SECONDS == 0
        if not self.has_dates_only and not pd.api.types.is_datetime64_any_dtype(column):
            # Among clock times, midnight is a clock time too, unless the cell is written as a date.
            is_date[is_date] = column[is_date].astype("str").str.fullmatch(_ISO_DATE).to_numpy(bool)
        elif not self.has_dates_only:
            is_date[:] = False
        known_times = seconds.copy() if self.zone else local_seconds
        known_times[is_date] = self._convert_to_utc(
            local_seconds[is_date] + DAY_SECONDS * self.waits_for_day_end
        )
        if self.waits_for_day_end:
            # An example sees events strictly before its time, and one at midnight must see the previous day.
            known_times[is_date] = np.nextafter(known_times[is_date], -np.inf)
        return known_times

    def floor_to_day(self, row_times: Array) -> Array:
        """Return the start of the day of each of `row_times`, [N] seconds since 1970 UTC."""
        floored = np.array(row_times, np.float64)
        is_floored = np.isfinite(floored)
        if self.other_midnights:
            is_floored[is_floored] = ~np.isin(floored[is_floored] % DAY_SECONDS, self.other_midnights)
        seconds = np.floor(floored[is_floored])
        if self.zone:
            times = pd.DatetimeIndex(seconds.astype("M8[s]"), tz="UTC")
            seconds = times.tz_convert(self.zone).tz_localize(None).asi8
        floored[is_floored] = self._convert_to_utc(seconds - seconds % DAY_SECONDS)
        return floored

    def _convert_to_utc(self, local_seconds: Array) -> Array:
        if self.zone is None:
            return local_seconds
        times = pd.DatetimeIndex(local_seconds.astype("M8[s]"))
        return times.tz_localize(self.zone, ambiguous=False, nonexistent="shift_forward").as_unit("s").asi8


def read_utc_offsets(column: pd.Series) -> Array:
    """Return the UTC offset in seconds of each time in `column`, [N]; 0 where it has no zone."""
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        offsets = column.dt.tz_localize(None) - column.dt.tz_convert(None)
        return offsets.dt.total_seconds().to_numpy(np.float64, na_value=0)
    if pd.api.types.is_numeric_dtype(column) or pd.api.types.is_datetime64_any_dtype(column):
        return np.zeros(len(column))
    suffixes = column.astype("str").str.replace(f"^.*{_UTC_OFFSET}", r"\1\2:\3", regex=True)
    codes, distinct = pd.factorize(suffixes.where(suffixes.str.fullmatch(r"[+-]\d\d:\d*")))
    seconds = [int(f"{text[0]}1") * (3600 * int(text[1:3]) + 60 * int(text[4:] or 0)) for text in distinct]
    return np.array([*seconds, 0], np.float64)[codes]


def find_zone(column: pd.Series) -> str | None:
    """Return the time zone of `column` (the westernmost of several offsets), or None for UTC or none."""
    offsets = read_utc_offsets(column.dropna())
    if not offsets.any():
        return None
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        return str(pyarrow.array(column[:1]).type.tz)
    return str(timezone(timedelta(seconds=offsets.min())))


def are_dates(local_seconds: Array) -> bool:
    """Return whether every non-missing time in `local_seconds`, [N], is a midnight."""
    return not np.any(local_seconds % DAY_SECONDS > 0)


def check_same_unit(times: Array, reference: Array, subject: str, reference_name: str) -> None:
    """Raise an InputError where the largest of `times` and of `reference` cannot be in one unit.

    Args:
        times: [N], the times to check.
        reference: [M], the times that they are compared with.
        subject: The table and column of `times`, for the message.
        reference_name: What the message calls `reference`.
    """
    magnitudes = [
        max(np.fmax.reduce(values, initial=0), -np.fmin.reduce(values, initial=0))
        for values in (times, reference)
    ]
    if min(magnitudes) and max(magnitudes) > max(MIN_EPOCH_SECONDS, MAX_SCALE_RATIO * min(magnitudes)):
        raise InputError(
            f"{subject} reaches {magnitudes[0]:g}, but {reference_name} reaches {magnitudes[1]:g} "
            "(dates count as seconds since 1970). Write both as dates, or in one unit."
        )
