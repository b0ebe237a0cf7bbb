"""The time window of a task whose queries have several true items, and its inference from the log."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pandas as pd

from podium.durations import HOURS_FIRST, parse_durations
from podium.errors import InputError
from podium.state import stored_as
from podium_recommend.data.click_log import ClickLog

WEEK_SECONDS = 7 * 86_400.0
MIN_WEEK_COUNT = 4
"""A dated log that spans this many weeks gets a default window of one week."""
DEFAULT_WINDOW_COUNT = 12
"""The number of default windows in any other log."""
MIN_WINDOW_COUNT = 3
"""One window each for the history, for training and for validation."""


@dataclass(frozen=True)
class Window:
    """The period after a query whose distinct items are its true items.

    Attributes:
        length: Its duration, in the unit of the click times.
        resolution: The smallest difference between two click times, such as one day.
    """

    length: Annotated[float, stored_as("length")]
    resolution: Annotated[float, stored_as("resolution")]

    def get_start(self, clicks: ClickLog) -> float:
        """Return the start of the window that follows `clicks`."""
        return clicks.time_range[1] + self.resolution


def resolve_window(length: float | str | None, clicks: ClickLog, is_dated: bool) -> Window:
    """Return the task's window.

    Args:
        length: The task's `window`, or None to infer it.
        clicks: The whole log.
        is_dated: Whether the click times are dates, in seconds.

    Raises:
        InputError: `length` is invalid, or the log is shorter than `MIN_WINDOW_COUNT` windows.
    """
    times = np.unique(clicks.times)
    resolution = float(np.diff(times).min()) if len(times) > 1 else 1.0
    duration = float(times[-1] - times[0] + resolution)
    if length is None:
        is_weekly = is_dated and duration >= MIN_WEEK_COUNT * WEEK_SECONDS
        value = WEEK_SECONDS if is_weekly else duration / DEFAULT_WINDOW_COUNT
        value = resolution * max(round(value / resolution), 1)
    elif isinstance(length, str) != is_dated:
        expected = 'a duration such as "7d"' if is_dated else "a number in the unit of `time`"
        raise InputError(f"window is {length!r}. Give {expected}.")
    else:
        value = parse_durations(pd.Series([length]), HOURS_FIRST)[0] if isinstance(length, str) else length
    if not value >= resolution:
        raise InputError(
            f'window is {length!r}. Give a duration, such as "7d", of at least the smallest difference '
            f"between two times, which is {resolution:g}{' seconds' * is_dated}."
        )
    if duration < MIN_WINDOW_COUNT * value:
        raise InputError(
            f"The log spans {duration / value:.3g} windows with window={length!r}, but validation needs "
            f'{MIN_WINDOW_COUNT}. Shorten `window`, or set holdout = "last".'
        )
    return Window(float(value), resolution)
