"""The checks on observations that training and `refresh` share."""

import logging

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, take_rows
from podium.errors import InputError
from podium.formulas import DAY
from podium.schema import ColumnType
from podium_forecast.data.clock import Clock
from podium_forecast.data.config import ForecastConfig
from podium_forecast.data.series_store import SERIES, STEP_RANGE, SeriesStore

log = logging.getLogger("podium")

MAX_CONFLICT_FRACTION = 0.02
"""The fraction of rows that may conflict with a later row for the same series and step."""
MAX_EPOCH_SECONDS = 1e11
MAX_OUTLIERS = 2
"""The number of distinct times at each end of a table that may count as mistyped."""
MIN_OUTLIER_GAP_RATIO = 5
"""The minimum ratio of an outlier's gap to the 95th percentile of the other gaps."""
YEAR = 365 * DAY


def check_time_values(times: Array, clock: Clock, limit: float, location: str) -> None:
    """Raise `InputError` for a time that is missing, too large or an invalid integer date.

    Args:
        times: [N] Values of the time column.
        clock: The column's clock.
        limit: The exclusive upper bound on a time's magnitude.
        location: The table and column, for the message.
    """
    is_valid = np.isfinite(clock.to_local(times)) if clock.integer_format else abs(times) < limit
    for row in np.flatnonzero(~is_valid)[:1]:
        problem = "is empty" if np.isnan(times[row]) else f"holds {times[row]:.14g}"
        expected = f" in the format {clock.integer_format}" if clock.integer_format else ""
        raise InputError(f"{location} {problem} in row {row + 1}. Give it a time{expected}.")


def check_times(config: ForecastConfig, rows: Rows, source: str) -> None:
    """Raise `InputError` for an invalid time or origin in `rows`, or a time before its origin."""
    for column in filter(None, (config.time, config.origin)):
        if column.name in rows:
            location = f"{source}, column {column.name!r}"
            check_time_values(rows[column.name], config.grid.clock, _get_time_limit(config), location)
    if config.origin and config.origin.name in rows:
        times = rows[config.time.name]
        origins = rows[config.origin.name]
        for row in np.flatnonzero(times < origins)[:1]:
            raise InputError(
                f"{source}, row {row + 1}: {config.time.name!r} is before {config.origin.name!r} "
                f"({_format_time(config, times[row])} < {_format_time(config, origins[row])}). "
                "Give an origin at or before the time."
            )


def check_side_times(config: ForecastConfig, time: ColumnType, times: Array, source: str) -> None:
    """Raise `InputError` unless a side table has rows, and valid [N] `times` in its column `time`."""
    location = f"{source}, column {time.name!r}"
    if not len(times) or time.role != config.time.role:
        raise InputError(
            f"{location} has {len(times)} values of type {time.role}. Give at least 1, of type "
            f"{config.time.role} like column {config.time.name!r} of `train`."
        )
    check_time_values(times, config.grid.clock, _get_time_limit(config), location)


def _get_time_limit(config: ForecastConfig) -> float:
    return MAX_EPOCH_SECONDS if config.has_dates else config.grid.size * STEP_RANGE / 4


def find_time_outliers(times: Array, is_date: bool) -> Array:
    """Find the times that a long gap separates from all others, such as those with a mistyped year.

    Args:
        times: [N] Local seconds if `is_date`, and otherwise numbers.
        is_date: Whether the times are dates.

    Returns:
        [N] A boolean mask of the outliers.
    """
    distinct = np.sort(pd.unique(times))
    if len(distinct) < 2 * MAX_OUTLIERS + 4:
        return np.zeros(len(times), bool)
    inner = distinct[MAX_OUTLIERS:-MAX_OUTLIERS]
    gaps = np.diff(distinct)
    are_years = inner[0] >= 1800 and inner[-1] <= 2100 and (inner % 1 == 0).all()
    min_gap = YEAR / 2 if is_date else 0 if are_years else np.ptp(inner)
    breaks = np.flatnonzero(gaps >= max(min_gap, MIN_OUTLIER_GAP_RATIO * np.quantile(np.diff(inner), 0.95)))
    first = breaks[breaks < MAX_OUTLIERS].max(initial=-1) + 1
    last = breaks[breaks >= len(gaps) - MAX_OUTLIERS].min(initial=len(gaps))
    return (times < distinct[first]) | (times > distinct[last])


def reject_time_outliers(is_outlier: Array, frame: pd.DataFrame, name: str, source: str) -> None:
    """Raise `InputError` for the first row of `frame` in the [N] mask. `name` is the time column."""
    for row in np.flatnonzero(is_outlier)[:1]:
        raise InputError(
            f"{source}, column {name!r} holds {frame[name].iloc[row]} in row {row + 1}, far from the other "
            "times. Correct the mistyped time or its unit, or delete the row."
        )


def check_time_range(store: SeriesStore, times: Array, frame: pd.DataFrame, source: str) -> None:
    """Raise `InputError` if any of `frame`'s [N] `times` is implausibly far from the recorded ones."""
    config = store.config
    grid = store.config.grid
    stored_times = grid.to_times(store.summary.outer_steps)
    local = grid.clock.to_local(times)
    is_outlier = find_time_outliers(np.append(stored_times, local), config.has_dates)[len(stored_times) :]
    # Times that all follow a long gap are consistent with each other, so only the distance can reject them.
    max_distance = max(
        2 * np.ptp(stored_times), 2 * YEAR * config.has_dates, np.ptp(grid.to_times(np.array([0, 4])))
    )
    distinct = np.unique(np.append(stored_times, local))
    components = np.append(0, np.cumsum(np.diff(distinct) > max_distance))
    stored_components = components[np.searchsorted(distinct, stored_times)]
    is_far = ~np.isin(components[np.searchsorted(distinct, local)], stored_components)
    reject_time_outliers(is_far | (is_outlier & ~is_outlier.all()), frame, config.time.name, source)


def check_keys_match(store: SeriesStore, extended: SeriesStore, rows: Rows, source: str) -> None:
    """Raise `InputError` if no row is of a known series, unless the rows backfill a few new series.

    Args:
        store: The stored series.
        extended: The same, with the names of the new series.
        rows: The new rows, with indices into `extended` in the column `SERIES`.
        source: The table's name, for the message.
    """
    series = rows[SERIES]
    known_count = len(store.names)
    if not len(series) or (series < known_count).any():
        return
    if rows[store.config.time.name].min() < store.summary.last_time and len(np.unique(series)) < known_count:
        return
    names = ", ".join(repr(key.name) for key in store.config.keys)
    received = ", ".join(repr(values[0]) for values in extended.get_key_columns(series[:1]).values())
    example = ", ".join(repr(values[0]) for values in store.get_key_columns(np.array([0])).values())
    raise InputError(
        f"{source}: no value of {names} matches a known series, such as {example}. Row 1 has {received}. "
        "Correct the keys, or add new series together with a row of a known one."
    )


def drop_repeated_steps(rows: Rows, config: ForecastConfig, source: str) -> Rows:
    """Keep the last row for each series and step.

    Args:
        rows: Observations, with the column `SERIES`.
        config: The configuration that gives their steps.
        source: The table's name, for messages.

    Raises:
        InputError: If over `MAX_CONFLICT_FRACTION` of the rows have other targets than the row that is kept.
    """
    times = rows[config.time.name]
    cells = pd.Series(rows[SERIES] * STEP_RANGE + config.grid.to_steps(times))
    is_repeated = cells.duplicated(keep="last").to_numpy()
    if not is_repeated.any():
        return rows
    # The local hour that a DST transition repeats has two UTC offsets, and is no conflict.
    utc_offsets = config.grid.clock.to_local(times) - times if config.grid.clock.zone else 0
    table = pd.DataFrame({"cell": cells, "utc_offset": utc_offsets})
    targets = pd.DataFrame(dict(enumerate(rows[target.name] for target in config.targets)))
    conflicts = (table.duplicated(keep="last") & ~table.join(targets).duplicated(keep="last")).to_numpy()
    if conflicts.mean() > MAX_CONFLICT_FRACTION:
        row = int(conflicts.argmax())

        raise InputError(
            f"{source}: {conflicts.sum():,} rows share their series and step with a different one, as row "
            f"{row + 1} does at {_format_time(config, times[row])}. "
            "List every key in `series`, or sum the rows of each step."
        )
    if conflicts.any():
        log.warning(
            "%s: %d rows share their series and step with a later one, which is used.",
            source,
            conflicts.sum(),
        )
    return take_rows(rows, ~is_repeated)


def _format_time(config: ForecastConfig, time: float) -> str:
    return str(pd.Timestamp(time, unit="s")) if config.time.role == "time" else f"{time:.14g}"
