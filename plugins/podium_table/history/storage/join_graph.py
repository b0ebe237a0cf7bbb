"""Finds the side tables that can be joined to a task's examples."""

import numpy as np
import pandas as pd

from podium.errors import InputError, suggest_name
from podium.examples import Examples
from podium.task import SideTable


def find_cutoff_column(examples: Examples) -> str | None:
    """Return the name of the column that equals `examples.time`, or None."""
    if examples.time is None:
        return None
    names = sorted(examples.columns, key=lambda name: name != examples.task.time)
    same_dtype = (name for name in names if examples.columns[name].dtype == examples.time.dtype)
    return next(
        (
            name
            for name in same_dtype
            if np.array_equal(examples.columns[name], examples.time, equal_nan=True)
        ),
        None,
    )


def find_reachable_tables(examples: Examples) -> dict[str, SideTable]:
    """Return the side tables whose keys lead to columns of `examples`, parents first.

    Raises:
        InputError: A `parent` is unknown, or the parents form a cycle.
    """
    tables = examples.task.tables
    lineages = {name: _get_lineage(name, tables) for name in tables}
    # A domain with times but no cut-off column could not keep later events from its rows.
    supports_event_times = not (examples.task.time or examples.time is not None) or find_cutoff_column(
        examples
    )
    return {
        name: tables[name]
        for name, lineage in sorted(lineages.items(), key=lambda pair: len(pair[1]))
        if set(lineage[-1].on) <= examples.columns.keys()
        and (supports_event_times or not any(t.time for t in lineage))
    }


def _get_lineage(name: str, tables: dict[str, SideTable]) -> list[SideTable]:
    names = [name]
    while parent := tables[names[-1]].parent:
        if parent not in tables:
            raise InputError(
                f"Table {names[-1]!r} has the unknown parent {parent!r}. {suggest_name(parent, tables)}"
            )
        if parent in names:
            raise InputError(
                f"Table {parent!r} is its own ancestor: {' -> '.join([*names, parent])}. "
                "Remove one `parent` key."
            )
        names.append(parent)
    return [tables[name] for name in names]


def get_source_id(table: SideTable) -> object:
    """Return a value that is equal for each `table` that reads the same file or DataFrame."""
    return id(table.path) if isinstance(table.path, pd.DataFrame) else table.path
