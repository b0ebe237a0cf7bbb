"""Holidays and working days, as lists that a bundle stores."""

from datetime import date
from functools import cached_property, partial
from itertools import pairwise
from typing import Annotated, Self

import numpy as np

from podium.arrays import Array
from podium.errors import InputError, suggest_name
from podium.formulas import DAY
from podium.state import StoredModel, stored_as

YEARS_AHEAD = 10
MAX_HOLIDAY_DISTANCE = 10
YEAR_LAG = 364
"""The days back to the same weekday of the previous year."""
EVENT_RADIUS = 7
"""The days on each side of an event that are matched to its previous occurrence."""
MOVING_EVENT_OFFSETS = np.arange(-20, EVENT_RADIUS + 1)
"""The same for an event that moves by weeks, such as Easter, whose build-up moves with it."""
EPOCH = date(1970, 1, 1)


class WorkCalendar(StoredModel):
    """The days off of one region. Days are counted from 1 January 1970.

    Attributes:
        holidays: The public holidays, ascending.
        weekend_workdays: Weekend days that are worked in exchange for a holiday.
        weekend: The weekend's weekdays, with Monday as 0.
        events: Each holiday or observance, as its day and the days since its previous occurrence.
    """

    holidays: Annotated[list[int], stored_as("holidays")] = []
    weekend_workdays: Annotated[list[int], stored_as("worked")] = []
    weekend: Annotated[list[int], stored_as("weekend")] = [5, 6]
    events: Annotated[list[tuple[int, int]], stored_as("events")] = []

    @classmethod
    def from_region(cls, region: str, times: Array) -> Self:
        """Load a calendar from the `holidays` library.

        Args:
            region: A country such as "CN", or a subdivision such as "US-CA".
            times: [N] Local seconds. The calendar covers their years and `YEARS_AHEAD` more.

        Raises:
            InputError: If the library has no calendar for `region`.
        """
        import holidays

        country, _, subdivision = region.partition("-")
        years = np.array([times.min(), times.max()]).astype("M8[s]").astype("M8[Y]").astype(int) + 1970
        load_calendar = partial(
            holidays.country_holidays,
            country,
            subdivision or None,
            range(years[0] - 1, years[1] + YEARS_AHEAD),
        )
        try:
            calendar = load_calendar()
        except NotImplementedError as error:
            supported = holidays.list_supported_countries()
            regions = [f"{country}-{name}" for name in supported.get(country, [])] or supported
            raise InputError(
                f"`holidays`: {region!r} has no calendar. {suggest_name(region, regions)}"
            ) from error
        observances = load_calendar(observed=False, categories=calendar.supported_categories)
        return cls(
            holidays=sorted((day - EPOCH).days for day in calendar),
            weekend_workdays=sorted((day - EPOCH).days for day in calendar.weekend_workdays),
            weekend=sorted(calendar.weekend),
            events=_pair_events([(name, day) for day in observances for name in observances.get_list(day)]),
        )

    def is_day_off(self, times: Array) -> Array:
        """Return whether each of `times`, local seconds of any shape, is on a weekend or a holiday."""
        days = (times // DAY).astype(np.int64)
        is_weekend = np.isin((days + 3) % 7, self.weekend) & ~np.isin(days, self.weekend_workdays)
        return is_weekend | np.isin(days, self.holidays)

    def compute_holiday_distances(self, times: Array) -> tuple[Array, Array]:
        """Return the days since the last holiday and until the next, for [N] local seconds `times`.

        Both results are [N], and at most `MAX_HOLIDAY_DISTANCE`.
        """
        days = times // DAY
        since = days - self._padded_holidays[np.searchsorted(self._padded_holidays, days, "right") - 1]
        until = self._padded_holidays[np.searchsorted(self._padded_holidays, days)] - days
        return np.minimum(since, MAX_HOLIDAY_DISTANCE), np.minimum(until, MAX_HOLIDAY_DISTANCE)

    def compute_year_lags(self, times: Array) -> Array:
        """Return the days back to the comparable day of the previous year, for local seconds `times`.

        Near an event, that day has the same offset from the event's previous occurrence. Elsewhere it is
        `YEAR_LAG` days earlier.
        """
        first_day, lags = self._year_lag_table
        return lags.take((times // DAY).astype(np.int64) - first_day, mode="clip")

    @cached_property
    def _year_lag_table(self) -> tuple[int, Array]:
        """A day, and the lag of each day from it on. Both ends are `YEAR_LAG`."""
        if not self.events:
            return 0, np.array([YEAR_LAG])
        days, event_lags = np.array(self.events).T
        first_day = int(days.min()) - YEAR_LAG
        days = days - first_day
        lags = np.full(days.max() + YEAR_LAG, YEAR_LAG)
        # A fixed date has a lag of 365 or 366, and the nth weekday of a month one of 364 or 371.
        is_moving = (event_lags < YEAR_LAG) | (event_lags > YEAR_LAG + 7)
        for offset in sorted(range(-EVENT_RADIUS, EVENT_RADIUS + 1), key=abs, reverse=True):
            lags[days[~is_moving] + offset] = event_lags[~is_moving]
        windows = days[is_moving, None] + MOVING_EVENT_OFFSETS
        shifts = YEAR_LAG - event_lags[is_moving, None]
        # The days that would read last year's event read the days that this year's window skips.
        lags[windows + shifts] = YEAR_LAG + np.sign(shifts) * np.maximum(abs(shifts), windows.shape[1])
        lags[windows] = event_lags[is_moving, None]
        return first_day, lags

    @cached_property
    def _padded_holidays(self) -> Array:
        return np.array([-np.inf, *self.holidays, np.inf])


def _pair_events(named_days: list[tuple[str, date]]) -> list[tuple[int, int]]:
    """Return the first day of each event that also occurred about a year earlier, and the days between."""
    starts: dict[str, list[int]] = {}
    for name, day in sorted(named_days):
        days = starts.setdefault(name, [])
        if not days or (day - EPOCH).days - days[-1] > YEAR_LAG // 2:
            days.append((day - EPOCH).days)
    pairs = {(day, day - previous) for days in starts.values() for previous, day in pairwise(days)}
    return sorted((day, lag) for day, lag in pairs if abs(lag - YEAR_LAG) <= 40)
