"""Chooses windows that suit the time scale of the data."""

from dataclasses import dataclass

import numpy as np

from podium_table.history.aggregation.specs import UNBOUNDED_WINDOW, Window

MAX_WINDOWS = 6
MAX_WINDOW_EVENTS = 2000
"""A row is answered by reading its window's events, so no window may typically hold more."""

_UNIT_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "y": 365.25 * 86400}
_SIZES_BY_UNIT = {
    "s": (1, 10),
    "min": (1, 5, 20),
    "h": (1, 3, 8),
    "d": (1, 3, 7, 14, 28, 56, 112),
    "y": (1, 2, 4, 8, 16),
}
DURATION_WINDOWS = [
    Window(size * _UNIT_SECONDS[unit], name=f"last {size}{unit}")
    for unit, sizes in _SIZES_BY_UNIT.items()
    for size in sizes
]
NUMERIC_WINDOWS = [
    Window(size, name=f"last {size:g}")
    for exponent in range(-3, 19)
    for size in (10.0**exponent, 3 * 10.0**exponent)
]


@dataclass(frozen=True)
class HistoryDepth:
    """The median extent of history, among the rows that have any.

    Attributes:
        row_fraction: The fraction of rows that have at least one event.
        event_count: The number of events.
        newest_age: The age of the latest event, in the unit of the times.
        oldest_age: The age of the first event.
    """

    row_fraction: float
    event_count: float
    newest_age: float
    oldest_age: float

    @property
    def full_window(self) -> Window:
        """The whole history, or its latest `MAX_WINDOW_EVENTS` events if it is longer."""
        return (
            UNBOUNDED_WINDOW
            if self.event_count <= MAX_WINDOW_EVENTS
            else Window.from_count(MAX_WINDOW_EVENTS)
        )

    def get_count_windows(self) -> list[Window]:
        """Return the count windows that are shorter than the median history."""
        return [Window.from_count(count) for count in (3, 10, 30) if count < self.event_count]

    def get_time_windows(self, windows: list[Window]) -> list[Window]:
        """Return up to `MAX_WINDOWS` of `windows` that usually hold some events but not all."""
        shortest = max(self.newest_age, self.oldest_age / max(self.event_count, 1))
        longest = self.oldest_age * min(1, MAX_WINDOW_EVENTS / max(self.event_count, 1))
        suitable = [window for window in windows if shortest <= window.limits[0] <= longest]
        indices = np.linspace(0, len(suitable) - 1, min(MAX_WINDOWS, len(suitable)))
        return [suitable[round(index)] for index in indices]
