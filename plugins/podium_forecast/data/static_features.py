"""Static attributes of each series: its keys, constant columns and undated side tables."""

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows
from podium.errors import InputError, suggest_name
from podium.reading import read_table
from podium.schema import ColumnType, find_column, infer_types, require_columns, to_rows
from podium.task import SideTable
from podium_forecast.data.keys import KeySpellings
from podium_forecast.data.neighbors import find_neighbors
from podium_forecast.data.series_store import CODE, factorize_series
from podium_forecast.data.totals import add_total_series
from podium_forecast.task import ForecastTask
from podium_table.coordinates import find_coordinate_pairs


def read_attribute_tables(task: ForecastTask) -> dict[str, pd.DataFrame]:
    """Return `task`'s side tables with one row per series or group, by name. `history` joins the others."""
    parents = {table.parent for table in task.tables.values()}
    candidates = {
        name: (table, require_columns(read_table(table.path), table.on))
        for name, table in task.tables.items()
        if not (table.time or table.parent or name in parents) and set(table.on) <= set(task.series)
    }
    return {
        name: frame for name, (table, frame) in candidates.items() if not frame.duplicated(table.on).any()
    }


def collect_attributes(
    task: ForecastTask,
    train: pd.DataFrame,
    test: pd.DataFrame | None,
    keys: list[ColumnType],
    static: list[ColumnType],
    train_names: Array,
    ongoing_names: Array,
    spellings: KeySpellings,
) -> tuple[Array, Rows]:
    """Collect the numeric attributes of all series.

    Args:
        task: The task.
        train: The training rows.
        test: The test rows, if any.
        keys: The key columns.
        static: The columns that are constant within each series.
        train_names: The names of the series in `train`, in index order.
        ongoing_names: Those that have not ended. Only a task with `totals` needs them.
        spellings: The canonical spellings of the keys.

    Returns:
        [series] names, those of `train` first, and the attributes, each [series].

    Raises:
        InputError: If `coordinates` names no numeric attribute.
    """
    parts = [_aggregate_by_series(train, keys, static, spellings)]
    if test is not None:
        spellings = spellings.extend(to_rows(test, keys))
        parts.append(
            _aggregate_by_series(test, keys, [c for c in static if find_column(test, c.name)], spellings)
        )
    table = pd.concat(parts).groupby(level=0, sort=False).first()
    table = table.loc[pd.unique(np.concatenate([train_names, table.index.to_numpy(object)]))]
    for name, frame in read_attribute_tables(task).items():
        side_table = _read_side_table(task, task.tables[name], frame, spellings)
        side_table = side_table.rename(columns={column: f"{name}.{column}" for column in table})
        table = table.join(side_table, task.tables[name].on)
    attributes: Rows = {}
    if task.totals:
        test_names = train_names[:0] if test is None else parts[-1].index.to_numpy(object)
        table, attributes = add_total_series(task, table, len(train_names), test_names, ongoing_names)
    table = table.drop(columns=task.series if len(keys) == 1 else [])
    for name, values in table.items():
        if pd.api.types.is_numeric_dtype(values):
            attributes[name] = values.to_numpy(np.float64)
        else:
            attributes[CODE.format(name)] = pd.factorize(values)[0].astype(np.float64)
    if coordinates := _find_coordinates(task, attributes):
        has_history = np.arange(len(table)) < len(train_names)
        attributes |= find_neighbors(attributes[coordinates[0]], attributes[coordinates[1]], has_history)
    return table.index.to_numpy(object), attributes


def _aggregate_by_series(
    frame: pd.DataFrame, keys: list[ColumnType], static: list[ColumnType], spellings: KeySpellings
) -> pd.DataFrame:
    if columns := [column.name for column in keys + static]:
        frame = require_columns(frame, columns)[columns].drop_duplicates()
    rows = spellings.canonicalize(to_rows(frame, keys + static))
    names, series_indices = factorize_series(rows, keys, len(frame))
    table = pd.DataFrame(rows, index=range(len(frame)))
    table = table.assign(**{c.name: table[c.name].replace("", np.nan) for c in static})
    return table.groupby(series_indices).first().reindex(range(len(names))).set_axis(names)


def _read_side_table(
    task: ForecastTask, table: SideTable, frame: pd.DataFrame, spellings: KeySpellings
) -> pd.DataFrame:
    types = infer_types(frame, categories=[*table.on, *task.categorical], date_formats=task.date_formats)
    usable = [c for c in types if c.role in ("number", "time", "category") and c.name not in task.ignore]
    rows = spellings.canonicalize(to_rows(frame, usable))
    return pd.DataFrame(rows).drop_duplicates(table.on).set_index(table.on)


def _find_coordinates(task: ForecastTask, attributes: Rows) -> tuple[str, str] | None:
    for name in task.coordinates or ():
        if name not in attributes:
            raise InputError(
                f"`coordinates`: {name!r} is not a numeric column that is constant within each series. "
                f"{suggest_name(name, attributes)}"
            )
    return task.coordinates or next(
        ((east, north) for north, east in find_coordinate_pairs(attributes)), None
    )
