"""Appends observations and future covariates to a `SeriesStore`, for a task and for `refresh`."""

import numpy as np
import pandas as pd

from podium.arrays import Rows, concatenate_rows, take_rows
from podium.errors import InputError
from podium.schema import ColumnType, describe_source, find_column, require_columns, to_rows
from podium.segmented_table import SegmentedTable
from podium_forecast.data.checks import (
    check_keys_match,
    check_side_times,
    check_time_range,
    check_times,
    drop_repeated_steps,
)
from podium_forecast.data.known_tables import KnownTable
from podium_forecast.data.series_store import ISSUED, SERIES, SeriesStore, factorize_series


def append_observations(store: SeriesStore, frame: pd.DataFrame) -> SeriesStore:
    """Return `store` with more observations. A later observation of a step replaces an earlier one.

    Args:
        store: The stored series.
        frame: Rows shaped like `train`. The covariates may be absent.

    Raises:
        InputError: If the times or keys do not match `store`, many rows conflict, or no row has a target.
    """
    config = store.config
    source = describe_source(frame)
    optional_names = [column.name for column in config.past_covariates + config.covariates]
    absent = {name: np.nan for name in optional_names if not find_column(frame, name)}
    store, rows = convert_new_rows(store, frame.assign(**absent), config.observation_columns)
    if len(frame) and not any(np.isfinite(rows[target.name]).any() for target in config.targets):
        raise InputError(
            f"{source}, column {config.targets[0].name!r} holds no number in its {len(frame):,} rows. "
            "Give the observed values."
        )
    # Only the check is used. All rows are kept, since an origin between two rows of a step must see neither.
    drop_repeated_steps(rows, config, source)
    return store.add_observations(rows)


def append_future_covariates(store: SeriesStore, frame: pd.DataFrame) -> SeriesStore:
    """Return `store` with the series and covariates of `frame`, which is shaped like `test`."""
    config = store.config
    store, rows = _register_series(store, frame, config.request_columns)
    if not config.covariates:
        return store
    rows[ISSUED] = rows[config.origin.name] if config.origin else np.zeros(len(frame))
    if not store.future_covariates:
        return store.replace_fields(future_covariates=rows)
    return store.replace_fields(
        future_covariates=SegmentedTable.from_rows(store.future_covariates).add_rows(rows)
    )


def append_known_rows(store: SeriesStore, table: KnownTable, frame: pd.DataFrame) -> SeriesStore:
    """Return `store` with `frame` added to `table`. Its rows replace those of the same keys and time."""
    source = describe_source(frame)
    rows = store.spellings.canonicalize(to_rows(frame, table.stored_columns))
    check_side_times(store.config, table.time, rows[table.time.name], source)
    stored = store.known_tables[table.name]
    stored_index, new_index = (
        pd.MultiIndex.from_arrays([part[column.name] for column in (*table.keys, table.time)])
        for part in (stored, rows)
    )
    rows = concatenate_rows([take_rows(stored, ~stored_index.isin(new_index)), rows])
    store = store.replace_known_tables(store.config.known_tables, store.known_tables | {table.name: rows})
    # Building the panels rejects a time range that they cannot hold, before the bundle is saved.
    _ = store.table_panels
    return store


def convert_new_rows(
    store: SeriesStore, frame: pd.DataFrame, columns: list[ColumnType]
) -> tuple[SeriesStore, Rows]:
    """Convert the `columns` of `frame`, and check its times and keys against `store`.

    Returns:
        The store with any new series' names, and the rows with `SERIES` in place of the key columns.

    Raises:
        InputError: If a time is invalid or far from the stored ones, or no key matches a stored series.
    """
    time_name = store.config.time.name
    source = describe_source(frame)
    extended, rows = _register_series(store, frame, columns)
    check_time_range(store, rows[time_name], require_columns(frame, [time_name]), source)
    check_keys_match(store, extended, rows, source)
    return extended, rows


def _register_series(
    store: SeriesStore, frame: pd.DataFrame, columns: list[ColumnType]
) -> tuple[SeriesStore, Rows]:
    rows = to_rows(frame, columns)
    check_times(store.config, rows, describe_source(frame))
    keys = {key.name: rows[key.name] for key in store.config.keys}
    if ((series := store.find_series_indices(rows)) < 0).any():
        rows = store.spellings.extend(keys).canonicalize(rows)
        names, _ = factorize_series(rows, store.config.keys, len(frame))
        store = store.replace_fields(names=pd.unique(np.concatenate([store.names, names])))
        series = store.find_series_indices(rows)
    other_columns = {name: values for name, values in rows.items() if name not in keys}
    return store, {SERIES: series} | other_columns
