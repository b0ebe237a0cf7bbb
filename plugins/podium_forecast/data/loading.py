"""Loads a task's tables into a `SeriesStore`: column roles, time grid, transforms and attributes."""

import logging
import re
from typing import get_args

import numpy as np
import pandas as pd
import pyarrow

from podium.arrays import Array, Rows
from podium.errors import InputError
from podium.metrics import Metric
from podium.reading import read_table
from podium.schema import ColumnType, describe_source, find_column, infer_types, require_columns, to_rows
from podium_forecast.data.box_cox import BoxCox
from podium_forecast.data.checks import (
    MAX_CONFLICT_FRACTION,
    MAX_EPOCH_SECONDS,
    check_time_values,
    drop_repeated_steps,
    find_time_outliers,
    reject_time_outliers,
)
from podium_forecast.data.clock import Clock
from podium_forecast.data.config import COMPASS_DEGREES, ForecastConfig
from podium_forecast.data.holidays import WorkCalendar
from podium_forecast.data.keys import infer_spellings
from podium_forecast.data.leaks import find_measured_covariates
from podium_forecast.data.nan_statistics import nanmedian, replace_infinities
from podium_forecast.data.series_store import SERIES, SeriesStore, factorize_series
from podium_forecast.data.static_features import collect_attributes
from podium_forecast.data.time_grid import TimeGrid
from podium_forecast.data.totals import find_ongoing_series, update_totals
from podium_forecast.task import Family, ForecastTask

log = logging.getLogger("podium")


MIN_RELATIVE_SCALE = 1e-13
"""Above the rounding error of a float64 mean, and below any real variation around a large offset."""
STATIC_CHECK_ROWS = 500_000
AGE_SAMPLE_SIZE = 100_000
MIN_OFFSET_RATIO = 1e4
"""A covariate whose median exceeds its range by this factor would lose digits in float32."""


def load_series_store(task: ForecastTask, test: pd.DataFrame | None, metric: Metric) -> SeriesStore:
    """Load `train` and the attribute tables. The seasons are left unset.

    Args:
        task: The task.
        test: The test rows, which determine the covariates and new series; None for a task with `horizon`.
        metric: The task's metric, which selects the default Box-Cox power.

    Returns:
        The observations that models may be fitted on.

    Raises:
        InputError: If a column is missing, a time is invalid, or many rows share a series and step.
    """
    train = _read_train(task)
    time, times, clock = _read_times(task, train, test)
    if len(train) > task.max_observations:
        is_recent = _select_recent_rows(task, train, times)
        train, times = train[is_recent], times[is_recent]
    keys = [ColumnType(name=name, role="category") for name in task.series]
    key_rows = to_rows(train, keys)
    spellings = infer_spellings(key_rows, times, MAX_CONFLICT_FRACTION)
    names, series = factorize_series(spellings.canonicalize(key_rows), keys, len(train))
    order = np.argsort(names)
    names = names[order]
    series = np.argsort(order)[series]
    static, varying = _split_extra_columns(task, train, test, series)
    is_date = time.role == "time" or bool(clock.integer_format)
    grid = TimeGrid.infer(series, times, is_date, task.frequency, clock)
    config, rows = _build_config(task, train, test, keys, series, varying, time, grid, metric)
    offsets = _compute_covariate_offsets(config, rows)
    config = config.model_copy(update={"key_matching": spellings.matching, "covariate_offsets": offsets})
    rows = drop_repeated_steps({SERIES: series} | rows, config, train.attrs["source"])
    ongoing_names = names[find_ongoing_series(rows, config)] if task.totals else names
    known_names, attributes = collect_attributes(
        task, train, test, keys, static, names, ongoing_names, spellings
    )
    return update_totals(SeriesStore(config, known_names, attributes, rows, {}))


def _read_times(
    task: ForecastTask, train: pd.DataFrame, test: pd.DataFrame | None
) -> tuple[ColumnType, Array, Clock]:
    """Return the time column's type, its checked values in `train`, and its clock."""
    (time,) = infer_types(train[[task.time]], ordered=[task.time], date_formats=task.date_formats)
    frames = [train] if test is None else [train, require_columns(test, [task.time])]
    values = [to_rows(frame, [time])[task.time] for frame in frames]
    # The test may hold the first DST transition, but its cells cannot give the training times a zone.
    clock = Clock.infer(time, train[task.time], values[0])
    if test is not None and (clock.integer_format or (clock.zone or "").startswith("UTC")):
        cells = pd.concat([frame[task.time].astype(object) for frame in frames], ignore_index=True)
        clock = Clock.infer(time, cells, np.concatenate(values))
    is_date = time.role == "time" or bool(clock.integer_format)
    for frame, times in zip(frames, values, strict=True):
        location = f"{describe_source(frame)}, column {task.time!r}"
        check_time_values(times, clock, MAX_EPOCH_SECONDS if is_date else np.inf, location)
    local = [clock.to_local(times) for times in values]
    reject_time_outliers(find_time_outliers(local[0], is_date), train, task.time, describe_source(train))
    if test is not None:
        # One row far ahead is a valid request, unless its lead exceeds the history and no other row's does.
        is_outlier = find_time_outliers(np.append(pd.unique(local[0]), local[1]), is_date)
        is_outlier = is_outlier[len(is_outlier) - len(test) :]
        is_outlier &= ~is_outlier.all() & (abs(local[1] - local[0].max()) > np.ptp(local[0]))
        reject_time_outliers(is_outlier, frames[1], task.time, describe_source(test))
    return time, values[0], clock


def _select_recent_rows(task: ForecastTask, train: pd.DataFrame, times: Array) -> Array:
    """Return a mask of about `task.max_observations` rows: an equally long final period of each series."""
    series = np.zeros(len(train), np.int64)
    for name in task.series:
        # In place, since `groupby` would hold several arrays of this size at once.
        codes, values = pd.factorize(train[name], use_na_sentinel=False)
        series *= len(values)
        series += codes
        if series.max() >= len(series):
            series = pd.factorize(series)[0]
    last_times = np.full(series.max() + 1, -np.inf)
    np.maximum.at(last_times, series, times)
    ages = last_times[series]
    ages -= times
    sample = np.random.default_rng(0).choice(ages, AGE_SAMPLE_SIZE)
    is_recent = ages <= np.quantile(sample, task.max_observations / len(train), method="lower")
    log.warning(
        "Using the latest %s of the %s rows of `train`. Raise `max_observations` to use more.",
        f"{is_recent.sum():,}",
        f"{len(train):,}",
    )
    return is_recent


def _compute_covariate_offsets(config: ForecastConfig, rows: Rows) -> list[float]:
    values = config.compute_covariate_values(rows)
    medians = nanmedian(values)
    ranges = np.fmax.reduce(values, axis=1) - np.fmin.reduce(values, axis=1)
    return np.where(abs(medians) > MIN_OFFSET_RATIO * ranges, medians, 0.0).tolist()


def _read_train(task: ForecastTask) -> pd.DataFrame:
    train = require_columns(read_table(task.train), [task.time, *task.series, *task.target, task.weight])
    # Arrow would keep the memory of its copy of the table.
    pyarrow.default_memory_pool().release_unused()
    if train.empty:
        raise InputError(f"{train.attrs['source']} has no rows. Give the series' history.")
    return train


def _split_extra_columns(
    task: ForecastTask, train: pd.DataFrame, test: pd.DataFrame | None, series: Array
) -> tuple[list[ColumnType], list[ColumnType]]:
    """Return the columns that no task key names: those constant within each series, and the others."""
    named = {task.time, task.origin, task.id, task.weight, *task.series, *task.target, *task.ignore}
    extra_names = [name for name in train.columns if name not in named]
    test_names = [] if test is None else test.columns
    if unknown_names := [name for name in test_names if name not in named and not find_column(train, name)]:
        log.warning("Ignoring the columns of `test` that `train` lacks: %s", ", ".join(unknown_names))
    types = infer_types(train[extra_names], categories=task.categorical, date_formats=task.date_formats)
    usable = [column for column in types if column.role in ("number", "category", "text")]
    is_static = {c.name: _is_constant_by_series(train[c.name], series) for c in usable}
    return [c for c in usable if is_static[c.name]], [c for c in usable if not is_static[c.name]]


def _is_constant_by_series(column: pd.Series, series: Array) -> bool:
    # The first rows already disprove it for most columns.
    parts = slice(STATIC_CHECK_ROWS), slice(None)
    return all(column.iloc[part].groupby(series[part]).nunique().max() <= 1 for part in parts)


def _build_config(
    task: ForecastTask,
    train: pd.DataFrame,
    test: pd.DataFrame | None,
    keys: list[ColumnType],
    series: Array,
    varying: list[ColumnType],
    time: ColumnType,
    grid: TimeGrid,
    metric: Metric,
) -> tuple[ForecastConfig, Rows]:
    source = train.attrs["source"]
    targets = [ColumnType(name=name, role="number") for name in task.target]
    covariates = [c for c in varying if test is not None and find_column(test, c.name) and c.role != "text"]
    past_covariates = [c for c in varying if c not in covariates and c.role == "number"]
    rows = to_rows(train, [time, *targets, *past_covariates, *covariates, *_get_weight_columns(task)])
    for target in targets:
        if not np.isfinite(rows[target.name]).any():
            raise InputError(f"{source}, column {target.name!r} holds no number. Name a numeric `target`.")
    declared_names = {*(task.known_in_advance or ()), *(task.wind or ())}
    if test is not None and (undeclared := [c for c in covariates if c.name not in declared_names]):
        target_values = [rows[target.name] for target in targets]
        for column in find_measured_covariates(
            undeclared, rows, test, series, grid.to_steps(rows[time.name]), target_values
        ):
            covariates.remove(column)
            if column.is_numeric:
                past_covariates.append(column)
            else:
                del rows[column.name]
    power = task.power if task.power is not None else float(not (metric.log_target or metric.relative))
    shift = 1.0 if metric.name == "rmsle" else None
    transforms = [
        BoxCox.fit(replace_infinities(rows[column.name]), power, shift)
        for column in targets + past_covariates
    ]
    config = ForecastConfig(
        keys=keys,
        time=time,
        origin=time.model_copy(update={"name": task.origin}) if task.origin and test is not None else None,
        targets=targets,
        past_covariates=past_covariates,
        covariates=covariates,
        wind=_find_wind_columns(task, covariates, rows),
        grid=grid,
        workdays=_load_work_calendar(task, grid, rows[time.name]),
        transforms=transforms,
        default_levels=[
            float(nanmedian(box_cox.transform(replace_infinities(rows[c.name]))))
            for c, box_cox in zip(targets, transforms, strict=False)
        ],
        families=task.features if task.features is not None else list(get_args(Family)),
        lags=sorted(set(task.lags)),
        min_relative_scale=MIN_RELATIVE_SCALE,
        ets_fit="robust",
    )
    return config, rows


def _get_weight_columns(task: ForecastTask) -> list[ColumnType]:
    return [ColumnType(name=task.weight, role="number")] if task.weight else []


def _load_work_calendar(task: ForecastTask, grid: TimeGrid, times: Array) -> WorkCalendar:
    if not task.holidays:
        return WorkCalendar()
    if grid.unit == "number":
        raise InputError(
            f"`holidays` is {task.holidays!r}, which needs dates, but column {task.time!r} holds numbers. "
            "Remove `holidays`."
        )
    return WorkCalendar.from_region(task.holidays, grid.clock.to_local(times))


def _find_wind_columns(
    task: ForecastTask, covariates: list[ColumnType], rows: Rows
) -> tuple[str, str | None] | None:
    """Return the covariates that `wind` names, or a direction detected by its compass points or name."""
    numeric_names = [column.name for column in covariates if column.is_numeric]
    if task.wind:
        if task.wind[0] not in [column.name for column in covariates] or task.wind[1] not in numeric_names:
            raise InputError(
                f"`wind` is {list(task.wind)}. Name a direction and a speed that train and test both have."
            )
        return task.wind

    def is_direction(column: ColumnType) -> bool:
        if column.is_numeric:
            return bool(re.search(r"wind.?(dir|deg)", column.name, re.IGNORECASE))
        points = {point.upper() for point in pd.unique(rows[column.name])}
        return len(points & COMPASS_DEGREES.keys()) >= 4 and len(points - COMPASS_DEGREES.keys()) <= 3

    speeds = (name for name in numeric_names if re.search(r"wind.?sp|^ws", name, re.IGNORECASE))
    return next(((c.name, next(speeds, None)) for c in covariates if is_direction(c)), None)
