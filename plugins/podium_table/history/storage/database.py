"""Side tables and the joins among them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np

from podium.arrays import Array, Rows, concatenate_ranges, find_sorted
from podium.errors import InputError
from podium.preemption import allow_preemption
from podium.state import StateDirectory, stored_as
from podium_table.history.storage import key_hashing
from podium_table.history.storage.clocks import EventClock
from podium_table.history.storage.columns import MAIN_TABLE, ColumnRef, Link
from podium_table.history.storage.disk_index import DiskIndex
from podium_table.history.storage.tables import StoredColumn, StoredTable
from podium_table.history.timeline import Spans, Timeline

MAX_NESTED_EVENTS = 50_000_000
MAX_CACHED_ORDERS = 6
MIN_MAPPED_ROWS = 100_000
"""A table of this many rows is saved for memory mapping, so that a refresh reads only what it needs."""


@dataclass(frozen=True)
class Join:
    """How a side table is joined to the examples.

    Attributes:
        file: The name of the first table that reads the same file, and whose rows this table shares.
        on: The key columns.
        parent: The table that it is joined to, or `MAIN_TABLE`.
        is_attributes: Whether it is undated, with one row per key.
        kind: "direct": by the example's key, or by one looked up in attributes. "folded": it adds columns to
            its parent's events. "nested": its rows are separate events, with their parent's key.
    """

    file: Annotated[str, stored_as("file")]
    on: Annotated[tuple[str, ...], stored_as("on")]
    parent: Annotated[str, stored_as("parent")]
    is_attributes: Annotated[bool, stored_as("is_attributes")]
    kind: Annotated[Literal["direct", "folded", "nested"], stored_as("form")]


@dataclass(frozen=True)
class SortedEvents:
    """Events sorted by key and time.

    Attributes:
        known: [K] the sorted distinct key hashes.
        timeline: The events, keyed by index into `known`.
        order: [E] the index of each event before sorting.
    """

    known: Array
    timeline: Timeline
    order: Array

    @classmethod
    def from_hashes(cls, hashes: Array, times: Array) -> Self:
        """Sort events by their key `hashes` and their `times`, both of shape [E]."""
        codes, known = key_hashing.encode_keys(hashes)
        return cls(known, *Timeline.of(codes, times))

    def find_spans(self, hashes: Array, times: Array | None = None) -> Spans:
        """Return each row's events strictly before its time.

        Args:
            hashes: [N] the rows' key hashes.
            times: [N] the rows' times. None selects all events.
        """
        codes, distinct = key_hashing.factorize(hashes)
        key_indices = find_sorted(self.known, distinct)[codes]
        return self.timeline.before(
            key_indices, np.full(len(key_indices), np.inf) if times is None else times
        )

    def find_rows(self, hashes: Array) -> Array:
        """Return the ascending indices, before sorting, of the events that have any of the key `hashes`."""
        spans = self.find_spans(np.unique(hashes))
        return np.sort(self.order[concatenate_ranges(spans.start, spans.count)])


@dataclass(eq=False)
class Events:
    """The events of a direct or nested table, joined lazily to the tables that they reference.

    Attributes:
        database: The tables.
        root: The direct table whose key the events have.
        times: [E] the time at which each event is known.
        positions: By table joined so far, [E] each event's row index or -1.
    """

    database: Database
    root: str
    times: Array
    positions: dict[str, Array]
    _sort_cache: dict[tuple[ColumnRef, ...], SortedEvents] = field(default_factory=dict)

    def get_row_indices(self, table: str) -> Array:
        """Return each event's row index in `table` or -1, [E]: the latest earlier row if dated."""
        allow_preemption()
        if table not in self.positions:
            join = self.database.joins[table]
            target = self.database.sort_by_key(table)
            requested = self.hash_keys(ColumnRef(join.parent or self.root, name) for name in join.on)
            spans = target.find_spans(requested, self.times if self.database.get_table(table).time else None)
            self.positions[table] = np.append(target.order, -1)[spans.positions(1)[:, 0]]
        return self.positions[table]

    def hash_keys(self, refs: Iterable[ColumnRef]) -> Array:
        """Return the [E] hashes of the compound key that consists of the columns `refs`."""
        return key_hashing.combine_hashes(
            [self.database.get_column(ref).get_hashes(self.get_row_indices(ref.table)) for ref in refs]
        )

    def sort_by(self, refs: tuple[ColumnRef, ...]) -> SortedEvents:
        """Return the events sorted by the key columns `refs`. The most recent results are cached."""
        sorted_events = self._sort_cache.pop(refs, None) or SortedEvents.from_hashes(
            self.hash_keys(refs), self.times
        )
        self._sort_cache = dict([*self._sort_cache.items(), (refs, sorted_events)][-MAX_CACHED_ORDERS:])
        return sorted_events

    def join_child(self, table: str) -> Events:
        """Return the rows of the nested `table` as events, timed at the later of child and parent.

        Raises:
            InputError: The join gives too many rows.
        """
        join = self.database.joins[table]
        child = self.database.sort_by_key(table)
        spans = child.find_spans(self.hash_keys(ColumnRef(join.parent, name) for name in join.on))
        if (row_count := spans.count.sum()) > max(MAX_NESTED_EVENTS, len(child.order)):
            raise InputError(
                f"Joining table {table!r} to {join.parent!r} on {list(join.on)} gives {row_count:,} rows. "
                "Add a column to `on`, or keep one row for each key."
            )
        parents = np.repeat(np.arange(len(self.times)), spans.count)
        indices = concatenate_ranges(spans.start, spans.count)
        positions = {name: rows[parents] for name, rows in self.positions.items()} | {
            table: child.order[indices]
        }
        return Events(
            self.database,
            self.root,
            np.maximum(self.times[parents], child.timeline.times[indices]),
            positions,
        )


@dataclass(eq=False)
class Database:
    """The side tables of a task.

    Attributes:
        joins: The join of each table, parents first.
        files: The rows of each distinct file, by `Join.file`.
        disk_indexes: The index of each table that stays on disk. Read those tables with `load_partition`.
        end_times: In a partition, the last event time of each on-disk table, over all keys.
    """

    joins: dict[str, Join]
    files: dict[str, StoredTable]
    disk_indexes: dict[str, DiskIndex] = field(default_factory=dict)
    end_times: dict[str, float] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the caches: sorting again is faster than sending them to another process."""
        return {name: getattr(self, name) for name in ("joins", "files", "disk_indexes", "end_times")}

    @cached_property
    def sorted_by_key(self) -> dict[str, SortedEvents]:
        """The sort cache of the in-memory tables, which partitions share."""
        return {}

    def hash_disk_keys(self, rows: Rows) -> Rows:
        """Return the [N] key hashes of `rows` for each on-disk table."""
        joins = {table: self.joins[table].on for table in self.disk_indexes}
        return {
            table: key_hashing.combine_hashes([key_hashing.hash_column(rows[name]) for name in on])
            for table, on in joins.items()
        }

    def load_partition(self, rows: Rows) -> Database:
        """Return an in-memory database with all events that `rows` can see."""
        if not self.disk_indexes:
            return self
        requested = self.hash_disk_keys(rows).items()
        loaded = {
            table: self.files[table].take_rows(self.disk_indexes[table].find_rows(hashes))
            for table, hashes in requested
        }
        partition = Database(
            self.joins,
            self.files | loaded,
            end_times={table: disk_index.end_time for table, disk_index in self.disk_indexes.items()},
        )
        partition.sorted_by_key = self.sorted_by_key
        return partition

    def create_partition(self, file: str, rows: StoredTable, end_time: float) -> Database:
        """Return a database in which `file` holds only `rows`. It shares the other tables' sort cache.

        Args:
            file: The name of the file.
            rows: Its rows for some keys.
            end_time: The time of its last event, over all keys.
        """
        tables = (table for table, join in self.joins.items() if join.file == file)
        end_times = self.end_times | dict.fromkeys(tables, end_time)
        partition = Database(self.joins, self.files | {file: rows}, end_times=end_times)
        partition.sorted_by_key = self.sorted_by_key
        return partition

    def is_partial(self, table: str) -> bool:
        """Return whether `table` holds the events of only some keys."""
        return self.get_lineage(table)[-1] in self.end_times

    def get_end_time(self, table: str) -> float:
        """Return the time of the last event in `table`, over all keys."""
        if not self.is_partial(table):
            return np.fmax.reduce(self.get_events(table).times, initial=-np.inf)
        *nested, root = self.get_lineage(table)
        return max([self.end_times[root], *(np.fmax.reduce(self.get_table(name).times) for name in nested)])

    @cached_property
    def _events(self) -> dict[str, Events]:
        return {}

    def get_table(self, table: str) -> StoredTable:
        """Return the stored rows of `table`."""
        return self.files[self.joins[table].file]

    def get_column(self, ref: ColumnRef) -> StoredColumn:
        """Return the column that `ref` names."""
        return self.get_table(ref.table).columns[ref.column]

    def get_owner(self, table: str) -> str:
        """Return the table whose events hold the columns of `table`: itself, unless it is folded."""
        join = self.joins[table]
        return self.get_owner(join.parent) if join.kind == "folded" else table

    def get_lineage(self, table: str) -> list[str]:
        """Return `table` and its ancestors, nearest first."""
        return [] if table == MAIN_TABLE else [table, *self.get_lineage(self.joins[table].parent)]

    def is_dated(self, table: str) -> bool:
        """Return whether the events of `table` have times, their own or their parent's."""
        join = self.joins[table]
        return bool(self.get_table(table).time) or (
            join.kind == "nested" and self.is_dated(self.get_owner(join.parent))
        )

    def find_date_clock(self, table: str) -> EventClock | None:
        """Return the clock of any table joined into the events of `table` that stores dates at day start."""
        lineage = self.get_lineage(table)
        clocks = (
            self.files[join.file].clock
            for name, join in self.joins.items()
            if join.file in self.files and self.get_owner(name) in lineage
        )
        return next((clock for clock in clocks if clock and not clock.waits_for_day_end), None)

    def get_key_links(self, table: str) -> tuple[Link, ...]:
        """Return the equality conditions that join the events of `table` to the examples."""
        join = self.joins[table]
        if join.kind != "direct":
            return self.get_key_links(join.parent)
        return tuple(Link(ColumnRef(table, name), ColumnRef(join.parent, name)) for name in join.on)

    def get_events(self, table: str) -> Events:
        """Return the events of `table`, which is direct or nested."""
        if table not in self._events:
            join = self.joins[table]
            stored_table = self.get_table(table)
            if join.kind == "nested":
                self._events[table] = self.get_events(self.get_owner(join.parent)).join_child(table)
            else:
                self._events[table] = Events(
                    self, table, stored_table.times, {table: np.arange(len(stored_table))}
                )
        return self._events[table]

    def sort_by_key(self, table: str, *, is_cached: bool = False) -> SortedEvents:
        """Return the rows of `table`, sorted by its own join columns and time.

        The result is kept if `is_cached` is set, or if it is a whole table that partitions share.
        """
        is_shared = (is_cached or self.end_times) and table not in self.end_times
        stored_table = self.get_table(table)
        cache = self.sorted_by_key if is_shared else {}
        if table not in cache:
            cache[table] = SortedEvents.from_hashes(
                stored_table.hash_keys(self.joins[table].on), stored_table.times
            )
        return cache[table]

    def select_columns(self, tables: Iterable[str], refs: Iterable[ColumnRef]) -> Database:
        """Return a projection of the database that keeps the necessary join keys.

        Args:
            tables: The tables to keep.
            refs: The columns to keep.
        """
        kept = {ref for ref in refs if ref.table != MAIN_TABLE}
        for table in {
            ancestor
            for name in {*tables, *(ref.table for ref in kept)}
            for ancestor in self.get_lineage(name)
        }:
            join = self.joins[table]
            kept |= {
                ColumnRef(side, name)
                for side in (table, join.parent)
                if side != MAIN_TABLE
                for name in join.on
            }
        names = {
            file: {ref.column for ref in kept if self.joins[ref.table].file == file} for file in self.files
        }
        files = {file: self.files[file].select_columns(names[file]) for file in names if names[file]}
        return replace(
            self,
            files=files,
            disk_indexes={
                table: disk_index for table, disk_index in self.disk_indexes.items() if table in files
            },
        )

    def merge(self, other: Database) -> Database:
        """Return the union of this projection and `other`, a projection of the same database."""
        files = self.files | other.files
        for file in self.files.keys() & other.files.keys():
            files[file] = replace(files[file], columns=other.files[file].columns | self.files[file].columns)
        return Database(self.joins, files, self.disk_indexes | other.disk_indexes)

    def save(self, directory: Path) -> None:
        """Write the tables to `directory`, each under its index in `joins`."""
        state = StateDirectory(directory)
        state.write_json("joins", self.joins, dict[str, Join])
        for index, table in enumerate(self.joins):
            if table in self.disk_indexes:
                self.files[table].save(state, str(index), memory_map=True)
                self.disk_indexes[table].save(state / str(index))
            elif table in self.files:
                stored = self.files[table]
                stored.save(state, str(index), memory_map=len(stored) >= MIN_MAPPED_ROWS)
                if len(stored) >= MIN_MAPPED_ROWS:
                    state.write_array(f"{index}-sorted", stored.sorted_fingerprints)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Return the database that `save` wrote to `directory`."""
        state = StateDirectory(directory)
        database = cls(state.read_json("joins", dict[str, Join]), {})
        for index, table in enumerate(database.joins):
            if is_on_disk := (directory / str(index)).is_dir():
                database.disk_indexes[table] = DiskIndex.load(state / str(index))
            if (directory / f"{index}-sorted.npy").exists():
                stored = database.files[table] = StoredTable.load(state, str(index), memory_map=True)
                vars(stored)["sorted_fingerprints"] = state.read_array(f"{index}-sorted", memory_map=True)
            elif (directory / f"{index}.json").exists():
                database.files[table] = StoredTable.load(state, str(index), memory_map=is_on_disk)
        return database
