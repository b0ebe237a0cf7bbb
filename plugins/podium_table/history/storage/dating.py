"""How a side table's times relate to the examples' times, decided once in training."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd

from podium.errors import InputError
from podium.examples import Examples
from podium.reading import read_batches
from podium.schema import ColumnType, find_column, infer_types, require_columns, to_rows
from podium.task import SideTable
from podium_table.history.storage.clocks import (
    DAY_SECONDS,
    MIN_EPOCH_SECONDS,
    EventClock,
    are_dates,
    find_zone,
    read_utc_offsets,
)
from podium_table.history.storage.join_graph import find_cutoff_column
from podium_table.history.storage.tables import StoredTable

SAMPLE_ROW_COUNT = 10_000


def choose_clock(
    examples: Examples, frame: pd.DataFrame, types: list[ColumnType], time: str | None
) -> EventClock | None:
    """Return the clock for a table of events.

    Args:
        examples: The rows that the table is joined to.
        frame: The table, or a sample of it.
        types: The types of the table's columns.
        time: The name of its time column.

    Returns:
        None where the table or the examples have no time, or where both hold plain numbers.
    """
    if time is None or (cutoff := find_cutoff_column(examples)) is None:
        return None
    event_type = next(column for column in types if column.name == time)
    row_type = next((c for c in examples.inputs if c.name == cutoff and c.role == "time"), None)
    if event_type.role != "time" and row_type is None:
        return None
    column = require_columns(frame, [time])[time]
    has_dates_only = are_dates(to_rows(frame, [event_type])[time] + read_utc_offsets(column))
    event_zone = find_zone(column)
    row_zone, rows_are_dates = _describe_row_times(examples, cutoff, row_type)
    if rows_are_dates and row_zone is None:
        return EventClock(None, not has_dates_only, has_dates_only)
    if not (rows_are_dates and has_dates_only and event_zone in (None, row_zone)):
        return EventClock(event_zone or row_zone or "UTC", True, has_dates_only)
    clock = EventClock(row_zone, False, True)
    row_times = examples.columns[cutoff]
    other_midnights = np.unique(row_times[clock.floor_to_day(row_times) < row_times] % DAY_SECONDS)
    return replace(clock, other_midnights=tuple(other_midnights.tolist()))


def _describe_row_times(
    examples: Examples, cutoff: str, row_type: ColumnType | None
) -> tuple[str | None, bool]:
    """Return the zone of the examples' times, and whether they are all dates."""
    if row_type and cutoff == examples.task.time:
        # Examples hold only UTC seconds, so the zone comes from the training table itself.
        batches = read_batches(examples.task.train, SAMPLE_ROW_COUNT)
        frames = (require_columns(batch, [cutoff])[[cutoff]] for batch in batches)
        if find_zone((first := next(frames))[cutoff]):
            frame = pd.concat(chain([first], frames))
            local_seconds = to_rows(frame, [row_type])[cutoff] + read_utc_offsets(frame[cutoff])
            return find_zone(frame[cutoff]), are_dates(local_seconds)
    samples = (examples.columns, examples.test_sample or {})
    return None, all(are_dates(rows[cutoff]) for rows in samples if cutoff in rows)


def check_time_declaration(
    examples: Examples, name: str, table: SideTable, stored_table: StoredTable
) -> None:
    """Raise an InputError if a table with repeated keys and no `time` has a column of times.

    Args:
        examples: The rows of a task with `time`.
        name: The table's name in the task.
        table: Its keys in the task.
        stored_table: Its rows.
    """
    for column in _find_time_columns(examples, table, stored_table):
        if column not in table.on:
            raise InputError(
                f"Table {name!r} has repeated keys and times in column {column!r}, but no `time`, so each "
                f'row would see later events. Set time = "{column}" under [tables.{name}], or '
                "undated = true if all of its rows were known before every row's time."
            )


def _find_time_columns(examples: Examples, table: SideTable, stored_table: StoredTable) -> Iterator[str]:
    """Yield the date columns, and the numeric columns with the name or the epoch range of the task's time."""
    task = examples.task
    sample = require_columns(next(read_batches(table.path, SAMPLE_ROW_COUNT), pd.DataFrame()), table.on)
    same_name = find_column(sample, str(task.time))
    for column in stored_table.types:
        if column.role == "time" or (column.role == "number" and column.name == same_name):
            yield column.name
        elif column.role == "number" and examples.time is not None:
            values = stored_table.columns[column.name].array
            first = np.fmin.reduce(examples.time)
            last = np.fmax.reduce(examples.time)
            if (
                np.fmin.reduce(values) > MIN_EPOCH_SECONDS
                and np.mean((first <= values) & (values <= last)) > 0.1
            ):
                yield column.name
    # Ignoring the date column does not hide the later events' other columns.
    for name in sample.columns.difference(list(stored_table.columns)):
        with suppress(InputError):
            role = infer_types(sample[[name]], date_formats=task.date_formats)[0].role
            if role == "time" or (role == "number" and name == same_name):
                yield name
