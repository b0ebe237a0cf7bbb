"""Reads a task's `[tables.*]` into a `Database`, and infers how each table is joined."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from podium.errors import InputError
from podium.examples import Examples
from podium.reading import count_values, read_batches, read_table
from podium.schema import ColumnType, find_column, infer_types, require_columns
from podium.task import SideTable
from podium_table.history.storage import key_hashing
from podium_table.history.storage.clocks import check_same_unit
from podium_table.history.storage.columns import MAIN_TABLE
from podium_table.history.storage.database import Database, Join
from podium_table.history.storage.dating import check_time_declaration, choose_clock
from podium_table.history.storage.disk_index import BATCH_EVENT_COUNT, build_disk_index
from podium_table.history.storage.join_graph import find_cutoff_column, find_reachable_tables, get_source_id
from podium_table.history.storage.tables import StoredTable

TYPE_SAMPLE_VALUE_COUNT = 2_000_000
MAX_EVENTS_PER_KEY = 20_000
"""With more, on average, a request would read too much of a table on disk."""
_IDENTIFIER_NAME = re.compile(r"(?i:(^|[_ .])(id|key|code|upc|sku|zip))$|[a-z](Id|ID|Key|Code)$")


class OwnTable(SideTable):
    """Training rows as events, each of which is known `delay` after its time."""

    delay: float = 0.0


def load_database(
    examples: Examples, max_in_memory_values: float = np.inf, own_tables: Mapping[str, OwnTable] | None = None
) -> Database:
    """Read the side tables that can be joined to the examples.

    Args:
        examples: The training examples, with their task.
        max_in_memory_values: An event table with more cells stays on disk, if it is joined once and directly.
        own_tables: Further tables by name, which stay in memory.

    Raises:
        InputError: A table lacks a column, or its times cannot be compared with the examples' times.
    """
    tables = find_reachable_tables(examples) | dict(own_tables or {})
    database = Database({}, {})
    sources = {name: (get_source_id(table), table.time) for name, table in tables.items()}
    for name, table in tables.items():
        sharing_tables = [other for other in tables if sources[other] == sources[name]]
        if (
            sharing_tables == [name]
            and not (table.parent or isinstance(table, OwnTable))
            and (value_count := count_values(table.path)) > max_in_memory_values
        ):
            _read_large_table(examples, tables, name, value_count, database)
        elif name == sharing_tables[0]:
            frame = _set_source_name(read_table(table.path), table, name)
            types = _infer_column_types(examples, tables, sharing_tables, frame)
            clock = choose_clock(examples, frame, types, table.time)
            delay = table.delay if isinstance(table, OwnTable) else 0.0
            database.files[name] = StoredTable.from_frame(frame, types, table.time, clock, delay)
        database.joins[name] = _infer_join(database, table, sharing_tables[0])
        if table.time:
            _check_clock(examples, database, name)
        elif examples.task.time and not table.undated and not database.joins[name].is_attributes:
            check_time_declaration(examples, name, table, database.get_table(name))
    return database


def _read_large_table(
    examples: Examples, tables: dict[str, SideTable], name: str, value_count: int, database: Database
) -> None:
    table = tables[name]
    stride = value_count // TYPE_SAMPLE_VALUE_COUNT + 1
    sample = pd.concat(batch[::stride].copy() for batch in read_batches(table.path, BATCH_EVENT_COUNT))
    types = _infer_column_types(examples, tables, [name], _set_source_name(sample, table, name))
    clock = choose_clock(examples, sample, types, table.time)
    batches = (
        StoredTable.from_frame(batch, types, table.time, clock)
        for batch in read_batches(table.path, BATCH_EVENT_COUNT)
    )
    database.files[name], disk_index = build_disk_index(batches, table.on)
    if (
        len(disk_index.key_hashes)
        < len(database.files[name])
        <= MAX_EVENTS_PER_KEY * len(disk_index.key_hashes)
    ):
        database.disk_indexes[name] = disk_index
    else:
        database.files[name] = database.files[name].take_rows(slice(None))


def _set_source_name(frame: pd.DataFrame, table: SideTable, name: str) -> pd.DataFrame:
    if isinstance(table.path, pd.DataFrame):
        frame.attrs["source"] = f"table {name!r}"
    return frame


def _infer_column_types(
    examples: Examples, tables: dict[str, SideTable], sharing_tables: list[str], frame: pd.DataFrame
) -> list[ColumnType]:
    """Return the types of the columns to keep from the file that `sharing_tables` read."""
    task = examples.task
    first = tables[sharing_tables[0]]
    joined = [
        table for name, table in tables.items() if name in sharing_tables or table.parent in sharing_tables
    ]
    join_keys = {name for table in joined for name in table.on}
    frame = require_columns(frame, [*sorted(join_keys), first.time])

    def resolve_names(names: list[str]) -> set[str]:
        prefixes = ["", *(f"{table}." for table in sharing_tables)]
        bare_names = {name.removeprefix(prefix) for name in names for prefix in prefixes}
        return {column for name in bare_names if (column := find_column(frame, name))}

    # In an undated table, a column with the target's name would leak the target.
    targets = set() if first.time else set(map(_normalize_name, task.target))
    excluded = resolve_names(task.ignore) | {name for name in frame if _normalize_name(name) in targets}
    excluded -= {*join_keys, first.time}
    is_string = {name: column.dtype == object for name, column in examples.columns.items()}
    ordered = {name for name in join_keys if not is_string.get(name, True)} | {first.time}
    categories = join_keys | resolve_names(task.categorical)
    categories |= {name for name in frame if is_string.get(name) or _IDENTIFIER_NAME.search(name)}
    types = infer_types(
        frame.drop(columns=list(excluded)),
        categories=categories,
        ordered=ordered,
        date_formats=task.date_formats,
    )
    return [column for column in types if column.role not in ("constant", "id")]


def _normalize_name(name: str) -> str:
    """Return `name` without differences of case, Unicode form or word separators."""
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def _infer_join(database: Database, table: SideTable, file: str) -> Join:
    on = tuple(table.on)
    parent = table.parent or MAIN_TABLE
    is_attributes = (
        not table.time and file not in database.disk_indexes and _is_unique(database.files[file], on)
    )
    if parent == MAIN_TABLE or database.joins[database.get_owner(parent)].is_attributes:
        return Join(file, on, parent, is_attributes, "direct")
    # An order's payments are events of their own; a product's prices are read as of each sale.
    is_looked_up = table.time and not _is_unique(database.get_table(database.get_owner(parent)), on)
    return Join(file, on, parent, is_attributes, "folded" if is_attributes or is_looked_up else "nested")


def _is_unique(stored_table: StoredTable, names: tuple[str, ...]) -> bool:
    if not set(names) <= stored_table.columns.keys():
        return False
    # A large table usually shows a repeat among its first rows.
    hashes = (stored_table.take_rows(slice(count)).hash_keys(names) for count in (BATCH_EVENT_COUNT, None))
    return all(pd.Index(part[part != key_hashing.NO_KEY]).is_unique for part in hashes)


def _check_clock(examples: Examples, database: Database, table: str) -> None:
    """Raise an InputError if the times of `table` are not comparable with the examples' times."""
    stored_table = database.get_table(table)
    join = database.joins[table]
    time_per = examples.task.time_per
    if time_per and (
        time_per not in stored_table.columns or (join.kind != "direct" and time_per not in join.on)
    ):
        raise InputError(
            f"With time_per = {time_per!r}, table {table!r} must have that column, and a table with a "
            "`parent` must be joined on it. Add it, or remove the table's `time`."
        )
    if (cutoff := find_cutoff_column(examples)) is None:
        return
    roles = {_get_role(stored_table.types, stored_table.time), _get_role(examples.inputs, cutoff)}
    if roles != {"time"}:
        subject = f"Table {table!r}, column {stored_table.time!r},"
        check_same_unit(stored_table.times, examples.columns[cutoff], subject, repr(cutoff))


def _get_role(types: Sequence[ColumnType], name: str | None) -> str | None:
    return next((column.role for column in types if column.name == name), None)
