"""The times that follow the end of each series, on that series' own calendar."""

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.formulas import DAY
from podium_forecast.data.config import ForecastConfig
from podium_forecast.data.series_store import SERIES, SeriesStore
from podium_forecast.data.time_grid import TimeGrid, to_month_starts, to_months
from podium_forecast.task import ForecastTask

HOUR = 3600
WEEK = 7 * DAY
RECENT_COUNT = 48
"""The number of latest observations that determine a series' offset within a step."""
MIN_WEEKS = 3
MIN_COVERAGE = 0.9
"""A series that has this fraction of the steps on its own weekly schedule keeps that schedule."""


def build_horizon_rows(task: ForecastTask, store: SeriesStore) -> pd.DataFrame:
    """Build the test rows of a task that has `horizon` and no `test`.

    Args:
        task: The task.
        store: The training observations.

    Returns:
        `task.horizon` rows for each series: the id if the task has one, the keys and the time.
    """
    config = store.config
    horizon = task.horizon or 1
    row_indices = np.flatnonzero(store.has_target)
    row_indices = row_indices[np.lexsort((store.steps[row_indices], store.observations[SERIES][row_indices]))]
    times = store.observations[task.time][row_indices]
    steps = store.steps[row_indices]
    series, starts = np.unique(store.observations[SERIES][row_indices], return_index=True)
    schedule = _ObservationSchedule(config, np.unique(steps), horizon)
    future_by_history: dict[bytes, Array] = {}
    future = []
    for history in np.split(times, starts[1:]):
        if (key := history.tobytes()) not in future_by_history:
            future_by_history[key] = schedule.extend(history)
        future.append(future_by_history[key])
    identifiers = {task.id: np.arange(len(series) * horizon)} if task.id else {}
    keys = store.get_key_columns(series.repeat(horizon))
    return pd.DataFrame(identifiers | keys | {task.time: _format_times(config, np.concatenate(future))})


def _format_times(config: ForecastConfig, times: Array) -> Array | pd.DatetimeIndex:
    if config.time.role != "time":
        return times.astype(np.int64) if (times % 1 == 0).all() else times
    zone = config.grid.clock.zone
    return pd.to_datetime(times, unit="s", utc=True).tz_convert(zone) if zone else config.to_dates(times)


class _ObservationSchedule:
    """The weekdays, hours and holidays on which the panel has observations."""

    def __init__(self, config: ForecastConfig, steps: Array, horizon: int) -> None:
        self.grid = config.grid
        self.workdays = config.workdays
        self.horizon = horizon
        is_weekly = self.grid.unit == "second" and WEEK % self.grid.size == 0
        self.steps_per_week = int(WEEK // self.grid.size) if is_weekly else 1
        is_long = np.ptp(steps) >= MIN_WEEKS * self.steps_per_week
        self.phases = np.unique(steps % self.steps_per_week) if is_long else np.arange(self.steps_per_week)

    def extend(self, times: Array) -> Array:
        """Return the `horizon` times after one series' sorted `times`, both as column values."""
        local = self.grid.clock.to_local(times)
        if self.grid.unit == "month":
            return self.grid.clock.from_local(self._extend_months(local[-RECENT_COUNT:]))
        steps = self.grid.to_steps(times)
        phases = self._find_phases(steps)
        closed_days = self._find_closed_days(steps)
        offset = _find_majority(local[-RECENT_COUNT:] - self.grid.to_times(steps[-RECENT_COUNT:]))
        count = self.horizon
        future = np.zeros(0)
        while len(future) < self.horizon:
            future = self._list_following_times(times[-1], steps[-1], offset, count)
            is_open = ~np.isin(self.grid.clock.to_local(future) // DAY, closed_days)
            future = future[is_open & np.isin(self.grid.to_steps(future) % self.steps_per_week, phases)]
            count = 2 * count
        return future[: self.horizon]

    def _list_following_times(self, last_time: float, last_step: int, offset: float, count: int) -> Array:
        grid = self.grid
        leads = np.arange(1, count + 1)
        if grid.clock.zone and HOUR % grid.size == 0:
            # Counting in UTC skips the local hour that a DST transition removes, or repeats one.
            utc_offset = grid.clock.to_local(np.array([last_time])) - last_time
            return grid.to_times(last_step + leads) + offset - utc_offset
        return grid.clock.from_local(grid.to_times(last_step + leads) + offset)

    def _find_phases(self, steps: Array) -> Array:
        """Return the series' steps of the week, or the panel's if the series is too short or too sparse."""
        phases = np.unique(steps % self.steps_per_week)
        week_count = np.ptp(steps) / self.steps_per_week
        is_regular = week_count >= MIN_WEEKS and len(steps) >= MIN_COVERAGE * week_count * len(phases)
        return phases if is_regular else self.phases

    def _find_closed_days(self, steps: Array) -> list[int]:
        """Return the task's holidays if the series has no observation on most of those in its range."""
        if not self.workdays.holidays or self.grid.size > DAY:
            return []
        days = np.unique(self.grid.to_times(steps) // DAY)
        holidays = np.array(self.workdays.holidays)
        holidays = holidays[(holidays > days[0]) & (holidays < days[-1]) & np.isin(holidays % 7, days % 7)]
        return self.workdays.holidays if 2 * np.isin(holidays, days).sum() < len(holidays) else []

    def _extend_months(self, local: Array) -> Array:
        """Continue each half of a semi-monthly series, or a whole series of longer steps, by its own rule."""
        grid = self.grid
        future = np.empty(self.horizon)
        steps = grid.compute_local_steps(local)
        future_steps = steps[-1] + np.arange(1, self.horizon + 1)
        stride = 2 if grid.size < 1 else 1
        for half in range(stride):
            is_past = steps % stride == half
            is_future = future_steps % stride == half
            future[is_future] = self._extend_rule(grid, local[is_past], future_steps[is_future])
        return future

    def _extend_rule(self, grid: TimeGrid, local: Array, future_steps: Array) -> Array:
        if not len(local):
            return grid.to_times(future_steps)
        leads = future_steps - grid.compute_local_steps(local[-1:])
        months = np.append(to_months(local), to_months(local[-1:]) + (leads * grid.size).astype(np.int64))
        candidates = self._list_month_rules(months, weekday=int(local[-1] // DAY + 3) % 7)
        matches = (candidates[:, : len(local)] == local // DAY).mean(axis=1)
        if matches.max() <= 0.5:
            return grid.to_times(future_steps)
        return candidates[matches.argmax(), len(local) :] * DAY + _find_majority(local % DAY)

    def _list_month_rules(self, months: Array, weekday: int) -> Array:
        """Return [rules, months] days since 1970, simplest rule first.

        A rule is a day of the month, as it is or rolled to a business day or to `weekday`. That covers
        pandas' month, quarter and year offsets, their business variants, `SemiMonth*` and `WeekOfMonth`.
        """
        first = to_month_starts(months) // DAY
        stop = to_month_starts(months + 1) // DAY
        days = np.minimum(first + np.arange(31)[::-1, None], stop - 1).astype("datetime64[D]")
        workdays = ~np.isin(np.arange(7), self.workdays.weekend)
        calendars = [
            np.busdaycalendar(workdays.tolist(), np.array(self.workdays.holidays, "datetime64[D]")),
            np.busdaycalendar(workdays.tolist()),
            np.busdaycalendar((np.arange(7) == weekday).tolist()),
        ]
        rules = [days]
        for calendar in calendars:
            rules.append(np.busday_offset(days, 0, "backward", busdaycal=calendar))
            rules.append(np.busday_offset(days[::-1], 0, "forward", busdaycal=calendar))
        return np.concatenate(rules).astype(np.int64)


def _find_majority(values: Array) -> float:
    """Return the value that over half of `values` have, or 0: irregular times continue on the grid."""
    distinct, counts = np.unique(values.round(6), return_counts=True)
    return float(distinct[counts.argmax()]) if 2 * counts.max() > len(values) else 0.0
