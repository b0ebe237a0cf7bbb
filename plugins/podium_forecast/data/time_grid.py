"""The regular grid of steps that observations lie on."""

from typing import Annotated, Literal, Self

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.errors import InputError
from podium.formulas import DAY
from podium.state import StoredModel, stored_as
from podium_forecast.data.clock import Clock

MONTH = 30.436875 * DAY
MONTHS_BY_FREQUENCY = {"month": 1, "quarter": 3, "year": 12}
MAX_SEASON = 1440
HALF_MONTH = 0.5


class TimeGrid(StoredModel):
    """Maps times to integer steps, in local time.

    Attributes:
        unit: The unit of `size` and `start`.
        size: The length of one step.
        start: The time of step 0.
        month_offset: Seconds from a month's start to its observation or, if negative, from its end.
        clock: The conversion between column values and local seconds.
        cutoff_margin: The most by which a training observation precedes its step, in the unit of `to_times`.
    """

    unit: Annotated[Literal["second", "month", "number"], stored_as("unit")]
    size: Annotated[float, stored_as("size")]
    start: Annotated[float, stored_as("start")]
    month_offset: Annotated[float, stored_as("into_month")] = 0.0
    clock: Annotated[Clock, stored_as("clock")] = Clock()
    cutoff_margin: Annotated[float, stored_as("cutoff_margin")] = 0.0

    @classmethod
    def infer(
        cls, series: Array, times: Array, is_date: bool, frequency: str | float | None, clock: Clock
    ) -> Self:
        """Infer the grid from the training observations.

        Args:
            series: [N] Series indices.
            times: [N] Values of the time column.
            is_date: Whether the times are dates.
            frequency: The task's step length, or None to infer it.
            clock: The time column's clock.

        Raises:
            InputError: If `frequency` is invalid, or is None and the times have no regular interval.
        """
        local = clock.to_local(times)
        grid = cls._infer_local(series, local, is_date, frequency)
        if clock.zone and grid.unit == "second" and _count_phases(times, grid) < _count_phases(local, grid):
            # Observations at fixed UTC times follow no DST transition, whatever zone they are written in.
            return cls.infer(series, times, is_date, frequency, Clock())
        margin = max(float((grid.to_times(grid.compute_local_steps(local)) - local).max().round(6)), 0.0)
        return grid.model_copy(update={"clock": clock, "cutoff_margin": margin})

    @classmethod
    def _infer_local(cls, series: Array, times: Array, is_date: bool, frequency: str | float | None) -> Self:
        order = np.lexsort((times, series))
        is_pair = (np.diff(series[order]) == 0) & (np.diff(times[order]) > 0)
        earlier = times[order][:-1][is_pair]
        later = times[order][1:][is_pair]
        if frequency is None:
            months = _infer_month_count(earlier, later) if is_date else 0
            size = months * MONTH or _infer_step_size(later - earlier)
        else:
            size = _parse_frequency(frequency, is_date)
            months = round(size / MONTH) if is_date and size % (7 * DAY) else 0
            months = months if abs(size - months * MONTH) < 3 * DAY else 0
        if months == HALF_MONTH:
            days, counts = np.unique(_to_day_fractions(times), return_counts=True)
            return cls(unit="month", size=months, start=days[counts >= counts.max() / 2][0])
        if months:
            month = to_months(times)
            offsets_by_side = times - to_month_starts(month), times - to_month_starts(month + 1)
            month_offset = float(np.median(min(offsets_by_side, key=np.std)))
            return cls(unit="month", size=months, start=int(month[0]) % months, month_offset=month_offset)
        offsets, counts = np.unique(times[:10_000] % size, return_counts=True)
        return cls(unit="second" if is_date else "number", size=size, start=offsets[counts.argmax()])

    def to_steps(self, times: Array) -> Array:
        """Return the nearest step to each of `times`, which are values of the time column."""
        return self.compute_local_steps(self.clock.to_local(times))

    def compute_local_steps(self, local: Array) -> Array:
        """Return the nearest step to each local time."""
        if self.unit == "month":
            if self.clock.zone:
                # A request's date without a zone is midnight UTC, up to half a day from the local time.
                local = local + DAY / 2 - self.month_offset % DAY
            local = to_months(local) + (_to_day_fractions(local) if self.size == HALF_MONTH else 0)
        return np.floor((local - self.start) / self.size + 0.5).astype(np.int64)

    def to_times(self, steps: Array) -> Array:
        """Return the local time of each of `steps`: seconds since 1970 for dates, otherwise numbers."""
        positions = self.start + steps * self.size
        if self.unit != "month":
            return positions
        months = np.floor(positions).astype(np.int64) + (self.month_offset < 0)
        return to_month_starts(months) + self.month_offset + np.round(positions % 1 * 30) * DAY

    def compute_cutoffs(self, steps: Array) -> Array:
        """Return, for [N] steps, a value of the time column that no observation of the step precedes."""
        return self.clock.from_local(self.to_times(steps) - self.cutoff_margin)

    def get_calendar_seasons(self) -> tuple[int, int] | None:
        """Return the short and long season in steps (0 for no long one), or None if there is no calendar."""
        if self.unit == "month":
            return max(int(12 // self.size), 1), 0
        if self.unit == "number":
            return None
        for short, long in ((DAY, 7 * DAY), (3600, DAY), (7 * DAY, 364 * DAY), (364 * DAY, 0)):
            if short % self.size == 0 and 1 < short // self.size <= MAX_SEASON:
                return int(short // self.size), int(long // self.size)
        return None

    def __str__(self) -> str:
        if self.unit == "second":
            return str(pd.Timedelta(seconds=self.size)).removeprefix("0 days ").removesuffix(" 00:00:00")
        return f"{self.size:g}{' month(s)' * (self.unit == 'month')}"


def _infer_month_count(earlier: Array, later: Array) -> float:
    """Return the months in a step, from pairs of consecutive times; 0 if the step is not in months."""
    gaps = later - earlier
    if not len(gaps) or np.median(gaps) < 13 * DAY:
        return 0
    # Four weeks are as long as February, and two as long as half of it.
    shortest = np.quantile(gaps, 0.1, method="lower")
    is_in_weeks = shortest % (7 * DAY) == 0 and (gaps % shortest == 0).mean() > 0.9
    if is_in_weeks or (gaps == 15 * DAY).mean() > 0.9:
        return 0
    if 12 * DAY <= shortest <= 16 * DAY and len(np.unique(_to_day_fractions(later))) <= 12:
        return HALF_MONTH
    month_gaps = to_months(later) - to_months(earlier)
    if (month_gaps == 0).mean() > 0.02:
        return 0
    months = _infer_step_size(month_gaps[month_gaps > 0])
    return months if abs(np.median(gaps[month_gaps == months]) - months * MONTH) < 3 * DAY else 0


def _infer_step_size(gaps: Array) -> float:
    """Return the shortest frequent gap. Longer ones are missing steps, and rare short ones DST shifts."""
    if not gaps.size:
        raise InputError(
            "train: each series has 1 distinct time, expected at least 2. Check `series` and `time`."
        )
    lengths, counts = np.unique(gaps.round(9), return_counts=True)
    if counts.max() < len(gaps) / 5:
        raise InputError(
            f"train: `time` has gaps of {lengths[0]:g} to {lengths[-1]:g}, expected a regular interval. "
            'Set `frequency`, such as "20min", to put each on the nearest step.'
        )
    return float(lengths[counts >= counts.max() / 5][0])


def _parse_frequency(frequency: str | float, is_date: bool) -> float:
    try:
        if isinstance(frequency, str) and is_date:
            length = MONTHS_BY_FREQUENCY.get(frequency, 0) * MONTH or pd.Timedelta(frequency).total_seconds()
        else:
            length = float(frequency)
    except ValueError:
        length = 0
    if not length > 0:
        raise InputError(
            f'`frequency` cannot be {frequency!r}. For dates give a length such as "20min" or "7D", or one '
            f"of {', '.join(MONTHS_BY_FREQUENCY)}; for numbers, a number."
        )
    return length


def _count_phases(times: Array, grid: TimeGrid) -> int:
    return len(np.unique(times % grid.size))


def _to_day_fractions(times: Array) -> Array:
    """Return each time's position in a month of 30 days, from 0. Every month's last day is day 30."""
    months = to_months(times)
    days = np.where(to_months(times + DAY) > months, 29, (times - to_month_starts(months)) // DAY)
    return days / 30


def to_months(times: Array) -> Array:
    """Convert seconds since 1970 to whole months since January 1970."""
    return times.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)


def to_month_starts(months: Array) -> Array:
    """Convert months since January 1970 to the seconds at which they start."""
    return months.astype("datetime64[M]").astype("datetime64[s]").astype(np.float64)
