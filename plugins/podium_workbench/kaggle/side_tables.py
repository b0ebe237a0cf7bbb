"""Proposes a download's other tables as side tables, and leaves out those that could leak the target."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.errors import InputError
from podium.schema import ColumnType, find_column, infer_types, require_columns, to_rows
from podium_workbench.kaggle.compound_ids import join_columns
from podium_workbench.kaggle.download import (
    TIME_COLUMN_NAME,
    find_numeric_columns,
    find_time_columns,
    get_table_stem,
)
from podium_workbench.kaggle.joins import find_unique_key, list_key_candidates, read_leading_rows

MIN_EVENT_KEY_COUNT = 5
"""A shared column with fewer distinct values is no evidence of a join, unless it identifies rows."""
MAX_JOINS_PER_TABLE = 4
MIN_MATCH_RATIO = 0.5
"""The minimum ratio between the match rates of the training rows and of the test rows."""
MAX_LATER_FRACTION = 0.01
"""The fraction of times that may be out of order, as errors in the data."""


@dataclass(frozen=True)
class TableProposal:
    """A proposed `[tables.NAME]` section.

    Attributes:
        name: The section's name.
        path: The table's file.
        reason: How the table is joined, or why it is left out, as a sentence.
        keys: The section's other keys. It is empty if no join was found.
        is_used: Whether the join is safe. Otherwise the user must enable it.
        is_current_log: Whether it logs events at irregular times, up to the last test row's period.
    """

    name: str
    path: Path
    reason: str
    keys: dict[str, Any] = field(default_factory=dict)
    is_used: bool = False
    is_current_log: bool = False


@dataclass(frozen=True)
class MainTable:
    """The examples that side tables join.

    Attributes:
        kind: The kind of task.
        train: The training rows, with only the columns that a table may join on, and the time.
        test: The test rows.
        time: The task's time column, or None.
        targets: The columns that are, or may be, the target.
    """

    kind: str
    train: pd.DataFrame
    test: pd.DataFrame
    time: str | None
    targets: list[str]

    @cached_property
    def time_type(self) -> ColumnType | None:
        """The type of the time column, or None."""
        return infer_types(self.train[[self.time]], ordered=[self.time])[0] if self.time else None


@dataclass(frozen=True)
class _Table:
    name: str
    path: Path
    rows: pd.DataFrame
    is_complete: bool
    times: list[ColumnType]
    is_dated: bool = False
    """Whether it, or a table through which it is joined, has a `time`."""


def propose_side_tables(paths: list[Path], main: MainTable) -> list[TableProposal]:
    """Return at least one proposal for each of `paths`, joined breadth-first from `main`."""
    proposals = []
    unjoined: dict[str, _Table] = {}
    for path in paths:
        name = re.sub(r"[^a-z0-9_]", "_", get_table_stem(path))
        while name in unjoined:
            name += "_"
        try:
            unjoined[name] = _read_table(name, path, main)
        except InputError as error:
            proposals.append(TableProposal(name, path, str(error)))
    parents: list[_Table | None] = [None]
    for parent in parents:  # It grows as tables join.
        for table in list(unjoined.values()):
            if joins := list(_propose_joins(table, parent, main)):
                del unjoined[table.name]
                proposals += joins
                if joins[0].is_used:
                    is_dated = "time" in joins[0].keys or bool(parent and parent.is_dated)
                    parents.append(replace(table, is_dated=is_dated))
    reason = "It shares no key with the tables in use."
    return proposals + [TableProposal(table.name, table.path, reason) for table in unjoined.values()]


def _read_table(name: str, path: Path, main: MainTable) -> _Table:
    rows, is_complete = read_leading_rows(path)
    rows = require_columns(rows, [column for column in main.train if find_column(rows, column)])
    infer_types(rows)  # It raises for an ambiguous date, which must not pass as an undated column.
    times = find_time_columns(rows)
    if main.time in rows and main.time not in [column.name for column in times]:
        times += infer_types(rows[[main.time]], ordered=[main.time])
    if not times and main.time_type and main.time_type.role == "number":
        times += find_numeric_columns(rows[list(filter(TIME_COLUMN_NAME.search, rows))])
    return _Table(name, path, rows, is_complete, times)


def _propose_joins(table: _Table, parent: _Table | None, main: MainTable) -> Iterator[TableProposal]:
    """Yield the joins of `table` to `parent`, which is None for the main table."""
    time_names = [column.name for column in table.times]
    parent_rows = parent.rows if parent else main.train
    # Two side tables' columns named "id" number their own rows.
    names = [
        name for name in parent_rows if name not in time_names and not (parent and name.casefold() == "id")
    ]
    candidates = list_key_candidates(table.rows, parent_rows[names])
    rows = require_columns(table.rows, candidates)
    table = replace(table, rows=rows)

    def propose(
        reason: str, on: list[str], time: str | None = None, risk: str | None = None
    ) -> TableProposal:
        keys = {"on": on[0] if len(on) == 1 else on, "parent": parent and parent.name, "time": time}
        risk = _find_target_risk(table, main, time) or risk
        keys = {key: value for key, value in keys.items() if value}
        return TableProposal(table.name, table.path, risk or reason, keys, is_used=risk is None)

    if not parent and (on := _find_covariate_key(table, main, candidates)):
        yield propose(
            f"It covers the test period, so its row for each {main.time} counts as known in advance.", on
        )
        return
    on = find_unique_key(rows, parent_rows, candidates)
    if on and not _has_later_times(table, on, parent, main):
        risk = None if parent else _find_coverage_risk(table, on, main)
        yield propose("Attributes: one row for each key.", on, risk=risk)
        return
    time = _find_latest_time(table)
    on = on or (find_unique_key(rows, parent_rows, candidates, time.name) if time else None)
    on = on or [name for name in candidates if rows[name].nunique() >= MIN_EVENT_KEY_COUNT][:1]
    if not on:
        return
    risk = _find_event_risk(table, time, parent, main)
    if not (parent or main.time):
        risk = risk or _find_coverage_risk(table, on, main)
    reason = "Events: each row sees the earlier ones." if main.time else "Events: every row sees all of them."
    first = propose(reason, on, time.name if time else next(iter(time_names), None), risk)
    if first.is_used and time and not parent and main.kind == "forecast":
        first = replace(first, is_current_log=_is_current_log(table, on, time, main))
    yield first
    if first.is_used and time and not parent and len(on) == 1:
        for name in [name for name in candidates if name not in on][: MAX_JOINS_PER_TABLE - 1]:
            suffix = re.sub(r"[^a-z0-9_]", "_", name.lower())
            yield replace(first, name=f"{table.name}_by_{suffix}", keys=first.keys | {"on": name})


def _find_covariate_key(table: _Table, main: MainTable, candidates: list[str]) -> list[str] | None:
    """Return a key with the task's time, if `table` has one row for it through the test period."""
    if (
        main.time not in table.rows
        or len(table.times) > 1
        or main.kind == "recommend"
        or not table.is_complete
    ):
        return None
    assert main.time is not None
    on: list[str] | None
    if not candidates:
        on = [] if table.rows[main.time].is_unique else None
    else:
        # In a table task, a key's row at the same time may summarize the outcome, so it is an event.
        on = (
            find_unique_key(table.rows, main.train, candidates, main.time)
            if main.kind == "forecast"
            else None
        )
    if on is None or _find_coverage_risk(table, [*on, main.time], main):
        return None
    return [*on, main.time]


def _find_coverage_risk(table: _Table, on: list[str], main: MainTable) -> str | None:
    """Return a sentence if `table` describes mostly training rows or mostly test rows, as labels do."""
    if not table.is_complete or main.kind == "recommend":
        return None
    train_rate, test_rate = (
        np.mean(_match_rows(table, on, frame, main) >= 0) for frame in (main.train, main.test)
    )
    if min(train_rate, test_rate) > MIN_MATCH_RATIO * max(train_rate, test_rate):
        return None
    return f"It matches {train_rate:.0%} of the training rows but {test_rate:.0%} of the test rows."


def _match_rows(table: _Table, on: list[str], frame: pd.DataFrame, main: MainTable) -> Array:
    """Return [N] the index of a row of `table` with the key of each row of `frame`, or -1."""

    def build_keys(rows: pd.DataFrame, time_type: ColumnType | None) -> Array:
        if time_type and main.time in on:
            rows = require_columns(rows, on).assign(**to_rows(rows, [time_type]))
        return join_columns(rows, on)

    keys = pd.Series(build_keys(table.rows, next(iter(table.times), None))).drop_duplicates()
    return np.append(keys.index, -1)[pd.Index(keys).get_indexer(build_keys(frame, main.time_type))]


def _has_later_times(table: _Table, on: list[str], parent: _Table | None, main: MainTable) -> bool:
    """Return whether a table with the unique key `on` may describe what happened after a row's time."""
    if not table.times:
        return False
    if parent:
        return main.time is not None
    row_type = main.time_type or next(iter(find_time_columns(main.train)), None)
    if row_type is None:
        return False
    indices = _match_rows(table, on, main.train, main)
    is_matched = indices >= 0
    row_times = to_rows(main.train, [row_type])[row_type.name][is_matched]
    return any(
        column.role != row_type.role
        or np.sum(to_rows(table.rows, [column])[column.name][indices[is_matched]] > row_times)
        > MAX_LATER_FRACTION * len(row_times)
        for column in table.times
    )


def _find_latest_time(table: _Table) -> ColumnType | None:
    """Return the time column that no other follows, and so the time at which all of a row is known."""
    if len({column.role for column in table.times}) == 1:
        with suppress(InputError):
            times = pd.DataFrame(to_rows(table.rows, table.times))
            for column in table.times:
                if (
                    np.mean(~(times[column.name] >= times.max(axis=1))[times.notna().any(axis=1)])
                    <= MAX_LATER_FRACTION
                ):
                    return column
    return None


def _is_current_log(table: _Table, on: list[str], time: ColumnType, main: MainTable) -> bool:
    """Return whether `table` has several events for a key and time, and some after the last step but one."""
    assert main.time_type is not None
    steps = [to_rows(frame, [main.time_type])[main.time_type.name] for frame in (main.train, main.test)]
    last_event = np.nanmax(to_rows(table.rows, [time])[time.name])
    is_current = last_event > np.unique(np.concatenate(steps))[-2]
    return bool(is_current and table.rows.duplicated([*on, time.name]).any())


def _find_target_risk(table: _Table, main: MainTable, time: str | None) -> str | None:
    """Return a sentence if `table` has the target, other than as the value of earlier events."""
    targets = [name for name in main.targets if find_column(table.rows, name)]
    if targets and not (time and main.time):
        return f"It has the target column {targets[0]!r}."
    return None


def _find_event_risk(
    table: _Table, time: ColumnType | None, parent: _Table | None, main: MainTable
) -> str | None:
    """Return a sentence if rows could see events of `table` from after their own time."""
    if not table.times:
        is_safe = not main.time or (parent and parent.is_dated) or main.kind == "recommend"
        return None if is_safe else "Its keys repeat and it has no time, so it may hold later events."
    if time is None:
        names = ", ".join(column.name for column in table.times)
        return f"It is unclear which of {names} is the `time` at which all of a row was known."
    if main.time_type is None:
        names = ", ".join(column.name for column in find_time_columns(main.train))
        if names or main.kind == "recommend":
            return f"Rows could see its later events, since the task has no `time` ({names or 'no date'})."
    elif time.role != main.time_type.role:
        return f"Its {time.name!r} and the task's {main.time!r} are not both dates or both numbers."
    return None
