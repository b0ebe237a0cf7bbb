"""Selects the dated side tables that are known in advance, and removes their copies of the target."""

import logging
import re
from dataclasses import replace

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows
from podium.errors import InputError, suggest_name
from podium.reading import read_table
from podium.schema import ColumnType, infer_types, require_columns, to_rows
from podium_forecast.data.checks import check_side_times
from podium_forecast.data.known_tables import KnownTable, TablePanel, match_key_groups
from podium_forecast.data.leaks import (
    MAX_FLAG_VALUES,
    MIN_FILLED_FRACTION,
    OUTCOME_NAME_PATTERN,
    Evidence,
    encode_numbers,
    find_evidence,
    is_target_copy,
    sample_cells,
)
from podium_forecast.data.series_store import STEP_RANGE, SeriesStore
from podium_forecast.task import ForecastTask

log = logging.getLogger("podium")

MAX_LEVELS = 8
"""The number of most frequent values of a categorical column that get an indicator."""
MIN_REGULAR_DENSITY = 0.8
"""A table is sparse if it has less than this fraction of the rows that its usual gap implies."""
MIN_ON_GRID_FRACTION = 0.9
MAX_SHIFT = 60
"""A column is compared with the target up to this many steps earlier and later."""
PLAN_NAME_PATTERN = re.compile(
    r"price|promo|discount|markdown|holiday|calendar|schedule|campaign|plan(s|ned)?(?![a-z])", re.IGNORECASE
)
"""Finds the words for quantities that are set in advance, in the name of a table or a column."""
CALENDAR_NAME_PATTERN = re.compile(r"holiday|calendar|schedule", re.IGNORECASE)
"""Finds the words for plans that may mark the target's zeros, because they list closing days."""
MIN_CARRIED_AUTOCORRELATION = 0.8


def attach_known_tables(store: SeriesStore, task: ForecastTask, test: Rows) -> tuple[SeriesStore, list[str]]:
    """Add the side tables that are known in advance to a store.

    Args:
        store: The training observations.
        task: The task.
        test: The test's request columns.

    Returns:
        The store, and the names of the tables that the history operator must not read.

    Raises:
        InputError: If `known_in_advance` names a table that is absent or that cannot be joined by step, or
            if a table's keys match no series.
    """
    time_names = _list_dated_tables(task)
    valid_names = [*time_names, *(column.name for column in store.config.covariates)]
    for name in set(task.known_in_advance or ()).difference(valid_names):
        raise InputError(
            f"`known_in_advance`: {name!r} is not a side table that has a time, joins only on {task.series} "
            "and has no parent or child table, nor a time-varying column of both `train` and `test`. "
            f"{suggest_name(name, valid_names)}"
        )
    tables = []
    rows_by_name = {}
    for name, time_name in time_names.items():
        is_named = name in (task.known_in_advance or ())
        is_inferred = task.tables[name].time is not None and not is_named
        if is_inferred and (task.known_in_advance is not None or not test[task.time].size):
            continue
        table, rows = _read_table(store, task, name, time_name)
        if is_inferred and not _is_schedule(store, table, rows, test):
            continue
        check_side_times(store.config, table.time, rows[time_name], f"Table {name!r}")
        _check_keys_match(store, table, rows)
        table = table.model_copy(update={"is_sparse": _is_sparse(store, table, rows)})
        copies, evidence_by_name = _compare_with_targets(store, table, rows)
        is_future = store.config.grid.to_steps(rows[time_name]) > store.steps.max()
        if is_inferred and not _is_plan(table, rows, copies, evidence_by_name, is_future):
            continue
        rows_by_name[name] = rows
        if not is_named and not is_future.any():
            # Backtests would read values at the forecast's own time, which no test row has.
            log.warning(
                "Table %r is ignored, since it has no row after `train`. If it holds measurements, move "
                "%r from its `on` to its `time`. Otherwise, name it in `known_in_advance`.",
                name,
                time_name,
            )
            continue
        for copy in copies:
            log.warning(
                "Table %r: column %r is ignored, since it repeats an observed column. If it is known in "
                "advance, move it to `train` and `test`.",
                name,
                copy,
            )
        columns = [c for c in table.columns if c.name not in copies and _is_usable(table, c, rows, is_future)]
        if not is_named:
            names = [column.name for column in (*columns, table.time) if column.name in evidence_by_name]
            measured_names = _list_measured_names(table, {x: evidence_by_name[x] for x in names})
            if time_name in measured_names:
                continue
            columns = [column for column in columns if column.name not in measured_names]
        table = table.model_copy(update={"columns": columns})
        changes = {"carried_names": _list_carried_names(store, table, rows), "averages_totals": True}
        tables.append(table.model_copy(update=changes))
    return store.replace_known_tables(tables, rows_by_name), list(rows_by_name)


def _check_keys_match(store: SeriesStore, table: KnownTable, rows: Rows) -> None:
    _, series_groups = match_key_groups(table.keys, rows, len(rows[table.time.name]), store.series_keys)
    if (series_groups < 0).all():
        names = [key.name for key in table.keys]
        raise InputError(
            f"Table {table.name!r} matches no series on {names}: its first row has "
            f"{[rows[name][0] for name in names]}, and the first series has "
            f"{[store.series_keys[name][0] for name in names]}. Correct the keys, or remove the table."
        )


def _is_plan(
    table: KnownTable, rows: Rows, copies: list[str], evidence_by_name: dict[str, Evidence], is_future: Array
) -> bool:
    """Return whether every value in the rows `is_future` is named as a plan and may be one, and log why.

    Values alone cannot show that a column is a plan, since a measurement need not leave any evidence.
    """
    is_plan_table = _is_plan_name(table.name)
    is_planned = {}
    for column in table.columns:
        name = column.name
        if (is_filled := _find_filled(column, rows))[is_future].any():
            is_flag = not column.is_numeric or len(pd.unique(rows[name][is_filled])) <= 2
            is_plan_flag = is_flag and is_plan_table and not OUTCOME_NAME_PATTERN.search(name)
            is_planned[name] = name not in copies and (is_plan_flag or _is_plan_name(name))
    # Without such columns, the presence of a row is the table's flag.
    is_planned = is_planned or {table.time.name: is_plan_table}
    suspected_names = [name for name in (*is_planned, table.time.name) if name in evidence_by_name]
    if suspected_names or not all(is_planned.values()):
        log.warning(
            "Table %r is read as of each origin, since column %r %s. If the table is known in "
            "advance, name it in `known_in_advance`.",
            table.name,
            suspected_names[0] if suspected_names else min(is_planned, key=is_planned.__getitem__),
            evidence_by_name[suspected_names[0]].reason if suspected_names else "may hold measurements",
        )
        return False
    log.warning(
        "Table %r is read at each forecast's time, since it covers the test period. Name it in "
        "`known_in_advance`, or set `known_in_advance = []` if it holds measurements, such as the "
        "prices that customers paid.",
        table.name,
    )
    return True


def _is_plan_name(name: str) -> bool:
    return bool(PLAN_NAME_PATTERN.search(name) and not OUTCOME_NAME_PATTERN.search(name))


def _find_filled(column: ColumnType, rows: Rows) -> Array:
    """Return an [N] mask of the `rows` that have a value in `column`."""
    return np.isfinite(rows[column.name]) if column.is_numeric else rows[column.name] != ""


def _list_dated_tables(task: ForecastTask) -> dict[str, str]:
    """Return the time column of each table that can be joined by series keys and step."""
    parents = {table.parent for table in task.tables.values()}
    return {
        name: table.time or task.time
        for name, table in task.tables.items()
        if (table.time is None) == (task.time in table.on)
        and set(table.on) <= {*task.series, task.time}
        and not (table.parent or name in parents)
    }


def _read_table(store: SeriesStore, task: ForecastTask, name: str, time_name: str) -> tuple[KnownTable, Rows]:
    config = store.config
    keys = [key for key in config.keys if key.name in task.tables[name].on]
    key_names = [key.name for key in keys]
    frame = require_columns(read_table(task.tables[name].path), [*key_names, time_name])
    types = infer_types(
        frame.drop(columns=[*key_names, task.id, task.weight, *task.ignore], errors="ignore"),
        categories=task.categorical,
        ordered=[time_name],
        date_formats=task.date_formats,
    )
    (time,) = (column for column in types if column.name == time_name)
    columns = [column for column in types if column != time and column.role in ("number", "category")]
    rows = store.spellings.canonicalize(to_rows(frame, [*keys, time, *columns]))
    levels = {}
    for column in (column for column in columns if not column.is_numeric):
        counts = pd.Series(rows[column.name]).value_counts().drop("", errors="ignore")
        levels[column.name] = counts.index[:MAX_LEVELS].tolist()
    table = KnownTable(name=name, keys=keys, time=time, columns=columns, levels=levels, is_sparse=False)
    return table, rows


def _is_sparse(store: SeriesStore, table: KnownTable, rows: Rows) -> bool:
    """Return whether `rows` lists only some dates, such as holidays, rather than a regular sequence."""
    cells = np.unique(_pack_cells(store, table, rows))
    gaps = np.diff(cells)[np.diff(cells // STEP_RANGE) == 0]
    return (
        not len(gaps)
        or not table.columns
        or bool(np.quantile(gaps, 0.25) < MIN_REGULAR_DENSITY * gaps.mean())
    )


def _list_carried_names(store: SeriesStore, table: KnownTable, rows: Rows) -> list[str]:
    """Return the covariates of a sparse `table` that hold between its rows: prices and smooth series."""
    if not table.is_sparse:
        return []
    indexed = TablePanel.from_rows(table, rows, store.config.grid, store.series_keys)
    correlations = dict(zip(table.covariate_names, indexed.compute_autocorrelations(), strict=True))
    names = {column.name: f"{table.name}.{column.name}" for column in table.columns if column.is_numeric}
    return [
        covariate
        for name, covariate in names.items()
        if "price" in name.casefold()
        or (
            correlations[covariate] > MIN_CARRIED_AUTOCORRELATION
            and len(pd.unique(rows[name])) > MAX_FLAG_VALUES
        )
    ]


def _pack_cells(store: SeriesStore, table: KnownTable, rows: Rows) -> Array:
    """Return an [N] integer for each row's key and step."""
    steps = store.config.grid.to_steps(rows[table.time.name])
    groups, _ = match_key_groups(table.keys, rows, len(steps), store.series_keys)
    return groups * STEP_RANGE + steps + STEP_RANGE // 2


def _is_schedule(store: SeriesStore, table: KnownTable, rows: Rows, test: Rows) -> bool:
    """Return whether `rows` has at most one row for each key and step, and extends to the test's end.

    A log of events has times between the steps, repeats steps, or ends at the last origin.
    """
    config = store.config
    grid = config.grid
    times = rows[table.time.name]
    if not len(times) or table.time.role != config.time.role or not np.isfinite(times).all():
        return False
    steps = grid.to_steps(times)
    is_on_grid = (grid.to_times(steps) == grid.clock.to_local(times)) | np.isin(
        times, pd.unique(np.append(store.observations[config.time.name], test[config.time.name]))
    )
    last_start = grid.to_steps(test[config.origin.name]).max() if config.origin else store.steps.max() + 1
    max_gap = np.diff(np.unique(steps)).max(initial=1)
    return bool(
        is_on_grid.mean() >= MIN_ON_GRID_FRACTION
        and steps.max() >= max(last_start, grid.to_steps(test[config.time.name]).max() - max_gap + 1)
        and pd.Index(_pack_cells(store, table, rows)).is_unique
    )


def _is_usable(table: KnownTable, column: ColumnType, rows: Rows, is_future: Array) -> bool:
    """Return whether `column` has values both in training and, if the table has rows there, after it."""
    is_filled = _find_filled(column, rows)
    if not is_filled[~is_future].any():
        return False
    is_dense = (column.is_numeric and not table.is_sparse) or (
        is_filled[~is_future].mean() >= MIN_FILLED_FRACTION
    )
    return bool(is_filled[is_future].any() or not (is_dense and is_future.any()))


def _compare_with_targets(
    store: SeriesStore, table: KnownTable, rows: Rows
) -> tuple[list[str], dict[str, Evidence]]:
    """Compare the columns of a table with the targets, summed over the series that share one of its keys.

    Returns:
        The numeric columns that are named like an observed column or that follow a target, and the evidence
        by column. The time column stands for the presence of a row.
    """
    config = store.config
    encoded = rows | {column.name: encode_numbers(column, rows[column.name]) for column in table.columns}
    numbers = [ColumnType(name=column.name, role="number") for column in table.columns]
    numeric = table.model_copy(update={"columns": numbers, "is_sparse": True})
    indexed = TablePanel.from_rows(numeric, encoded, config.grid, store.series_keys)
    totals = store.sum_observations(indexed.series_groups.take(np.arange(len(store.names)), mode="wrap"))
    cells = sample_cells(totals)
    targets = totals.read_values(*cells)
    names = [column.name for column in (*table.columns, table.time)]
    values = dict(zip(names, indexed.panel.read_values(*cells), strict=True))
    observed_names = {column.name.casefold() for column in config.targets + config.past_covariates}
    copies = [
        name
        for name in (column.name for column in table.columns if column.is_numeric)
        if name.casefold() in observed_names
        or any(is_target_copy(values[name], x, MAX_SHIFT) for x in targets)
    ]
    # The name of the time column, such as "sales_date", says nothing about the rows.
    found = {x: find_evidence("" if x == table.time.name else x, values[x], targets) for x in names}
    has_measurement = any(evidence and evidence.is_conclusive for evidence in found.values())
    if has_measurement and (row_evidence := found[table.time.name]):
        found[table.time.name] = replace(row_evidence, is_conclusive=True)
    return copies, {
        name: evidence
        for name, evidence in found.items()
        if evidence and (evidence.is_conclusive or not _is_calendar_column(table, name))
    }


def _is_calendar_column(table: KnownTable, name: str) -> bool:
    """Return whether `table` or its column `name` is named as a calendar, and neither as a measurement."""
    names = table.name if name == table.time.name else f"{table.name} {name}"
    return bool(CALENDAR_NAME_PATTERN.search(names) and not OUTCOME_NAME_PATTERN.search(names))


def _list_measured_names(table: KnownTable, evidence_by_name: dict[str, Evidence]) -> list[str]:
    """Log the evidence against the columns of `table`, and return the names for which it is conclusive."""
    for name, evidence in evidence_by_name.items():
        log.warning(
            "Table %r: %s is %s it %s. If the table is known in advance, name it in `known_in_advance`. "
            "Otherwise, move the time column from its `on` to its `time`.",
            table.name,
            "the whole table" if name == table.time.name else f"column {name!r}",
            "ignored, since" if evidence.is_conclusive else "read at each forecast's time, although",
            evidence.reason,
        )
    return [name for name, evidence in evidence_by_name.items() if evidence.is_conclusive]
