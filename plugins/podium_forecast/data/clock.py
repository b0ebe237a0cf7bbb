"""Conversion between the values of a time column and local wall-clock seconds."""

import zoneinfo
from collections.abc import Sequence
from datetime import timedelta, timezone
from typing import Annotated, Self

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.schema import ColumnType
from podium.state import StoredModel, stored_as

QUARTER_FORMAT = "%Y%q"
WEEK_FORMAT = "%G%V"
INTEGER_FORMATS = {
    5: [QUARTER_FORMAT],
    6: ["%Y%m", WEEK_FORMAT],
    8: ["%Y%m%d"],
    10: ["%Y%m%d%H"],
    12: ["%Y%m%d%H%M"],
    14: ["%Y%m%d%H%M%S"],
}
"""The date formats that an integer may have, by its digit count."""
MIN_YEAR = 1900
MAX_YEAR = 2100
MAX_INVALID_DATES = 2
"""Up to this many distinct invalid values among over 12 valid ones are errors, not another format."""
PREFERRED_ZONES = (
    "Europe/Berlin",
    "Europe/London",
    "Europe/Athens",
    "America/New_York",
    "America/Chicago",
    "America/Denver",
    "America/Los_Angeles",
    "Australia/Sydney",
    "Pacific/Auckland",
)
"""These take precedence among zones whose UTC offsets all match the data."""
_OFFSET_PATTERN = r":\d\d(?:\.\d+)?\s*(?:UTC|GMT)?([+-])(\d\d):?(\d\d)?\s*$"


class Clock(StoredModel):
    """How a time column maps to local seconds since 1970. The default is the identity.

    Requests, cut-offs and side tables keep the column's own values. Only the grid uses local seconds.

    Attributes:
        zone: An IANA time zone, or a fixed offset such as "UTC+02:00". The values are then UTC seconds.
        integer_format: The `strftime` format of dates that are stored as integers, such as "%Y%m".
    """

    zone: Annotated[str | None, stored_as("zone")] = None
    integer_format: Annotated[str | None, stored_as("integer_format")] = None

    @classmethod
    def infer(cls, time: ColumnType, column: pd.Series, times: Array) -> Self:
        """Infer the zone or the integer format.

        Args:
            time: The column's type.
            column: [N] The cells as read.
            times: [N] The same cells as converted by `time`.

        Returns:
            The column's clock.
        """
        if time.role == "time":
            return cls(zone=_infer_zone(column, times))
        return cls(integer_format=_infer_integer_format(np.unique(times[np.isfinite(times)])))

    def to_local(self, times: Array) -> Array:
        """Convert column values of any shape to local seconds. An invalid integer date gives NaN."""
        if not (self.zone or self.integer_format):
            return times
        indices, distinct = pd.factorize(times.ravel(), use_na_sentinel=False)
        if self.integer_format:
            local = _decode_integers(distinct, self.integer_format)
        else:
            local = distinct + _compute_utc_offsets(distinct, str(self.zone))
        return local[indices].reshape(times.shape)

    def from_local(self, local: Array) -> Array:
        """Convert [N] local seconds to column values. A repeated local time gives its first occurrence."""
        if not (self.zone or self.integer_format):
            return local
        indices, distinct = pd.factorize(local)
        dates = to_datetime_index(distinct)
        if self.integer_format == QUARTER_FORMAT:
            return (dates.year * 10 + dates.quarter).to_numpy(np.float64)[indices]
        if self.integer_format:
            return dates.strftime(self.integer_format).to_numpy(np.float64)[indices]
        aware = dates.tz_localize(self.zone, np.ones(len(dates), bool), nonexistent="shift_forward")
        return (_to_epoch_seconds(aware.tz_convert(None)) + distinct % 1)[indices]


def to_datetime_index(seconds: Array) -> pd.DatetimeIndex:
    """Convert [N] seconds since 1970 to naive datetimes, rounded down to whole seconds."""
    return pd.DatetimeIndex(np.floor(seconds).astype("datetime64[s]"))


def _to_epoch_seconds(dates: pd.DatetimeIndex) -> Array:
    return (dates.to_numpy("datetime64[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def _compute_utc_offsets(times: Array, zone: str) -> Array:
    local = to_datetime_index(times).tz_localize("UTC").tz_convert(zone).tz_localize(None)
    return _to_epoch_seconds(local) - np.floor(times)


def _infer_zone(column: pd.Series, times: Array) -> str | None:
    """Return the dtype's zone, or one that has each cell's UTC offset. None if no single zone does."""
    if key := getattr(getattr(column.dtype, "tz", None), "key", None):
        return str(key)
    if pd.api.types.is_datetime64_dtype(column):
        return None
    is_first = ~column.duplicated().to_numpy() & np.isfinite(times)
    parts = column[is_first].astype("str").str.extract(_OFFSET_PATTERN)
    has_offset = parts[0].notna().to_numpy()
    parts = parts[has_offset]
    times = times[is_first][has_offset]
    magnitudes = parts[1].astype(float) * 3600 + parts[2].astype(float).fillna(0) * 60
    offsets = np.where(parts[0] == "-", -magnitudes, magnitudes)
    if not offsets.any():
        return None
    if np.ptp(offsets) == 0:
        return str(timezone(timedelta(seconds=offsets[0])))
    order = np.argsort(times, kind="stable")
    return _find_matching_zone(times[order], offsets[order])


def _find_matching_zone(times: Array, offsets: Array) -> str | None:
    """Compare each zone with the sorted `times` on both sides of each change of offset, and at both ends."""
    changes = np.flatnonzero(np.diff(offsets))[-200:]
    sample = np.concatenate([[0, -1], changes, changes + 1])
    zones: Sequence[str] = [*PREFERRED_ZONES, *sorted(zoneinfo.available_timezones())]
    return next((z for z in zones if (_compute_utc_offsets(times[sample], z) == offsets[sample]).all()), None)


def _infer_integer_format(distinct: Array) -> str | None:
    if not len(distinct) or (distinct % 1 != 0).any():
        return None
    for date_format in INTEGER_FORMATS.get(len(f"{np.median(distinct):.0f}"), []):
        years = to_datetime_index(_decode_integers(distinct, date_format)).year
        valid_count = int(((years >= MIN_YEAR) & (years <= MAX_YEAR)).sum())
        if len(distinct) - valid_count <= (MAX_INVALID_DATES if valid_count > 12 else 0):
            return date_format
    return None


def _decode_integers(values: Array, date_format: str) -> Array:
    digit_count = next(count for count, formats in INTEGER_FORMATS.items() if date_format in formats)
    is_valid = (values >= 10 ** (digit_count - 1)) & (values < 10**digit_count) & (np.floor(values) == values)
    integers = np.where(is_valid, values, 0).astype(np.int64)
    if date_format == QUARTER_FORMAT:
        is_valid &= np.isin(integers % 10, [1, 2, 3, 4])
        integers = integers // 10 * 100 + integers % 10 * 3 - 2
        date_format = "%Y%m"
    elif date_format == WEEK_FORMAT:
        integers = integers * 10 + 1
        date_format = "%G%V%u"
    dates = pd.to_datetime(integers.astype(str), format=date_format, errors="coerce")
    return np.where(is_valid, _to_epoch_seconds(dates), np.nan)
