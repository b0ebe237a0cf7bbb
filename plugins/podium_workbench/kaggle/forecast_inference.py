"""Recognises a forecast: regular series of numbers, which the test continues."""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd

from podium.errors import InputError
from podium.schema import ColumnType, require_columns, to_rows
from podium_workbench.kaggle.compound_ids import join_columns
from podium_workbench.kaggle.download import (
    TIME_COLUMN_NAME,
    Download,
    InferredKey,
    find_date_columns,
    find_numeric_columns,
    has_fractions,
)

MAX_COLUMN_COUNT = 100
"""A test with more columns is a table of features."""
MAX_KEY_SEARCH_ROWS = 300_000
MAX_DUPLICATE_FRACTION = 0.01
MIN_SERIES_LENGTH = 8
MIN_REGULAR_GAP_FRACTION = 0.5
MIN_CONTINUING_FRACTION = 0.7
"""The fraction of test rows that must follow the training rows of their series."""
MIN_AUTOCORRELATION = 0.3
LAGS = (1, 4, 7, 12, 24)
TIME_PART_NAME = re.compile(r"(?i)(hr|hour|minute|day|weekday|week|mnth|month|quarter)(_?of_?\w+)?")
"""A key with such a name completes the time column, which a forecast needs in one piece."""


def infer_forecast_keys(download: Download, table_keys: dict[str, InferredKey]) -> dict[str, InferredKey]:
    """Return the keys of a forecast task, or {} if the download is none.

    Args:
        download: A download with a training and a test table.
        table_keys: The keys that it would have as a table task.
    """
    target = table_keys["target"]
    targets = list(target.choices) or ([target.value] if isinstance(target.value, str) else target.value)
    metric = table_keys.get("metric")
    if download.test.shape[1] > MAX_COLUMN_COUNT or (metric and metric.value not in (None, "rmse", "rmsle")):
        return {}
    numeric_targets = list(find_numeric_columns(download.train[targets]))
    if not numeric_targets:
        return {}
    id_name = table_keys["id"].value if "id" in table_keys else None
    shared = [name for name in download.train if not download.is_missing_from_test(name)]
    test = require_columns(download.test, shared)[shared]
    both = pd.concat([download.train[shared], test], ignore_index=True)
    is_test = np.arange(len(both)) >= len(download.train)
    for time, times in _list_time_candidates(download.train[shared], test):
        columns = both.drop(columns=[time.name, id_name], errors="ignore")
        series = _find_series_keys(columns, times, is_test)
        if series is None or not (series or time.role == "time" or TIME_COLUMN_NAME.search(time.name)):
            continue
        codes = pd.factorize(join_columns(both, series))[0] if series else 0
        rows = pd.DataFrame({"series": codes, "time": times})
        history = rows[~is_test].sort_values("time")
        if not _is_regular(history) or not _continues_history(rows[is_test], history):
            continue
        has_covariates = len(series) < columns.shape[1]
        values = pd.DataFrame(to_rows(download.train, numeric_targets))
        if has_covariates and not _is_autocorrelated(values.iloc[history.index], history["series"]):
            continue
        covariates = [name for name in columns if name not in series]
        return _build_keys(table_keys, time.name, series, covariates)
    return {}


def _build_keys(
    table_keys: dict[str, InferredKey], time: str, series: list[str], covariates: list[str]
) -> dict[str, InferredKey]:
    reason = 'The test continues regular series of numbers. For independent rows, use kind = "table".'
    if covariates:
        reason += f" The test also has {', '.join(covariates)}, which count as known in advance."
    keys = {"kind": InferredKey("forecast", reason), **table_keys}
    if "id" in keys and keys["id"].value in (time, *series):
        del keys["id"]
    if "metric" in keys and keys["metric"].choices:
        keys["metric"] = InferredKey("rmse", "The target is a count. No file names the metric, so check it.")
    keys["time"] = InferredKey(time, "Each series has regular steps in it, and the test follows them.")
    if series:
        keys["series"] = InferredKey(series, f"With {time}, they identify a row.")
    return keys


def _list_time_candidates(train: pd.DataFrame, test: pd.DataFrame) -> Iterator[tuple[ColumnType, pd.Series]]:
    """Yield each column that may be the time, dates first, with its values in `train` and then `test`."""
    for column in (*find_date_columns(train), *find_numeric_columns(train)):
        with suppress(InputError):
            earlier, later = (to_rows(frame, [column])[column.name] for frame in (train, test))
            times = np.concatenate([earlier, later])
            is_named = column.role == "time" or TIME_COLUMN_NAME.search(column.name)
            if np.isfinite(times).all() and (is_named or later.min() > earlier.max()):
                yield column, pd.Series(times)


def _find_series_keys(columns: pd.DataFrame, times: pd.Series, is_test: np.ndarray) -> list[str] | None:
    """Return a minimal set of `columns` that identifies a row together with `times`, or None."""
    latest = pd.concat([times[side].nlargest(MAX_KEY_SEARCH_ROWS) for side in (~is_test, is_test)]).index
    steps = pd.Series(np.unique(times[latest], return_inverse=True)[1])
    codes = {
        name: pd.Series(pd.factorize(join_columns(columns.iloc[latest], [name]))[0])
        for name in columns
        if not has_fractions(columns[name])
    }

    def identifies_rows(names: list[str]) -> bool:
        is_duplicate = pd.concat(
            [steps, *(codes[name] for name in names)], axis=1, ignore_index=True
        ).duplicated()
        return bool(is_duplicate.mean() <= MAX_DUPLICATE_FRACTION and not is_duplicate[is_test[latest]].any())

    keys = list(codes)
    if not identifies_rows(keys):
        return None
    # Covariates are eliminated first: unlike a key's, their value counts change from step to step.
    for name in sorted(keys, key=lambda name: _count_changes(codes[name], steps))[::-1]:
        if identifies_rows(remaining := [key for key in keys if key != name]):
            keys = remaining
    return None if any(map(TIME_PART_NAME.fullmatch, keys)) else keys


def _count_changes(codes: pd.Series, steps: pd.Series) -> float:
    """Return the total absolute change, between consecutive steps, in the row count of each code."""
    cells = codes * (steps.max() + 2) + steps
    is_first, is_last = steps == 0, steps == steps.max()
    return float(
        cells[~is_first].value_counts().sub((cells[~is_last] + 1).value_counts(), fill_value=0).abs().sum()
    )


def _is_regular(history: pd.DataFrame) -> bool:
    """Return whether the series in `history`, which is sorted by time, are long and evenly spaced."""
    times = history.groupby("series")["time"]
    if times.size().median() < MIN_SERIES_LENGTH:
        return False
    gaps = times.diff().dropna()
    step = gaps.quantile(0.25)
    # The tolerance covers months of unequal length.
    return bool(step > 0 and np.isclose(gaps, step, rtol=0.15).mean() >= MIN_REGULAR_GAP_FRACTION)


def _continues_history(test: pd.DataFrame, history: pd.DataFrame) -> bool:
    last_times = test["series"].map(history.groupby("series")["time"].max())
    return bool((test["time"] > last_times).mean() >= MIN_CONTINUING_FRACTION)


def _is_autocorrelated(targets: pd.DataFrame, series: pd.Series) -> bool:
    """Return whether earlier values of a series predict one of `targets`, whose rows are in time order."""
    ranks = targets.rank()
    threshold = max(MIN_AUTOCORRELATION, 3 / np.sqrt(len(ranks)))
    lags = [lag for lag in LAGS if 2 * lag <= series.value_counts().max()]
    return any((ranks.corrwith(ranks.groupby(series).shift(lag)) >= threshold).any() for lag in lags)
