"""Rows that are kept beside a `Database`, so that adding them does not read or rewrite the stored rows."""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, Self, override

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, find_sorted
from podium.preemption import allow_preemption
from podium.state import StateDirectory
from podium_table.history.storage import refresh
from podium_table.history.storage.buffers import Snapshot
from podium_table.history.storage.columns import MAIN_TABLE
from podium_table.history.storage.database import MIN_MAPPED_ROWS, Database
from podium_table.history.storage.recent_table import RecentTable
from podium_table.history.storage.tables import StoredColumn, StoredTable

MAX_SAVED_FRACTION = 0.1
MAX_SAVED_ROWS = 200_000
"""Recent rows are indexed at every load, so beyond either limit they are merged into the stored rows."""
RECENT_KEY = "recent"


class RecentIndex(Protocol):
    """A step's append-only index of recent rows."""

    def add_batch(self, partition: Database, file: str, batch_number: int) -> None:
        """Index all the rows that `file` has in `partition`, as part of batch number `batch_number`."""


@dataclass(frozen=True)
class SavedFiles:
    """The directory that a step was loaded from, whose files a later save can link instead of writing.

    Attributes:
        directory: The step's state directory.
        marker: The relative path of one of its files, which only a full save changes.
        identity: The inode and modification time of that file.
    """

    directory: Path
    marker: str
    identity: tuple[int, int]

    @classmethod
    def from_directory(cls, directory: Path, marker: str = "tables/joins.json") -> Self:
        """Return the current files of `directory`. The default `marker` is a file of a `Database`."""
        stat = (directory / marker).stat()
        return cls(directory, marker, (stat.st_ino, stat.st_mtime_ns))

    def link_files(self, destination: Path) -> bool:
        """Link all files but the recent rows into `destination`. Return False if they have been replaced."""
        if not self.directory.exists() or self != SavedFiles.from_directory(self.directory, self.marker):
            return False
        ignore = shutil.ignore_patterns(RECENT_KEY)
        shutil.copytree(self.directory, destination, False, ignore, _link_or_copy, dirs_exist_ok=True)
        return True


class RecentRows[I: RecentIndex](Snapshot[dict[str, StoredTable]]):
    """The rows that were added to a database. A batch holds rows by file.

    Args:
        database: The stored rows.
        create_index: Returns an empty index.
        joined_tables: The tables that the index joins its events to.
        is_indexed: Whether to index the rows as they are added. Checking and saving them needs no index.

    Attributes:
        index: The step's index, which may also hold later batches.
        changes_stored_events: Whether a stored event is joined to a recent row. The step's indexes are then
            out of date, and must be built from `merge_into_database`.
    """

    def __init__(
        self,
        database: Database,
        create_index: Callable[[], I],
        joined_tables: Collection[str] = (),
        is_indexed: bool = True,
    ) -> None:
        super().__init__()
        self.database = database
        self.index = create_index()
        self.is_indexed = is_indexed
        self.changes_stored_events = False
        self._create_index = create_index
        joins = {table: join for table, join in database.joins.items() if table in joined_tables}
        self._joined_tables = [table for table, join in joins.items() if join.parent != MAIN_TABLE]
        # Peer groups join events to attributes of the main table's key, which any stored event may share.
        self._attribute_tables = [table for table in joins if table not in self._joined_tables]
        self._fingerprint_counts: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._keys: defaultdict[str, defaultdict[str, set[str]]] = defaultdict(partial(defaultdict, set))
        self._referenced_hashes: defaultdict[str, set[int]] = defaultdict(set)
        # Unlike the buffers above, these two are replaced for each snapshot.
        self._tables: dict[str, RecentTable] = {}
        self._end_times: dict[str, float] = {}

    def add_rows(self, table: str, frame: pd.DataFrame) -> Self:
        """Return a snapshot with more rows, as `refresh.add_rows` does."""
        file = self.database.joins[table].file
        with self._lock_buffers() as recent:
            rows = refresh.parse_rows(
                self.database, table, frame, recent._fingerprint_counts[file], recent._keys[file]
            )
            if not len(rows):
                return recent
            joined = [name for name in self._joined_tables if self.database.joins[name].file == file]
            changes_stored_events = (
                len(joined) > 1
                or any(self.database.joins[name].file == file for name in self._attribute_tables)
                or any(self._joins_stored_rows(name, rows) for name in joined)
            )
            changes_recent_events = any(recent._joins_recent_rows(name, rows) for name in joined)
            snapshot = recent._add_batch({file: rows})
        if changes_stored_events:
            snapshot.changes_stored_events = True
        elif changes_recent_events and self.is_indexed:
            return self._create_empty()._add_batch(snapshot.merge_batches())
        return snapshot

    def index_batches(self) -> Self:
        """Return an equal snapshot that `is_indexed`."""
        if self.is_indexed:
            return self
        empty = self._create_empty()
        empty.is_indexed = True
        return empty._add_batch(self.merge_batches()) if self.batch_count else empty

    def build_caches(self) -> None:
        """Compute the statistics of the stored rows that `add_rows` needs."""
        database = self.database
        refresh.build_check_caches(database)
        for table in self._joined_tables:
            join = database.joins[table]
            database.get_table(join.parent).get_distinct_hashes(join.on)
        for table in [*self._joined_tables, *database.disk_indexes]:
            for column in database.get_table(table).columns.values():
                if column.labels is not None:
                    column.get_label_codes()

    def extend_partition(self, partition: Database, key_hashes: Rows) -> Database:
        """Return a `partition` with the recent rows of its keys, given as `key_hashes` by on-disk table."""
        for table in key_hashes.keys() & self._tables.keys():
            rows = self._tables[table].extend_rows(
                partition.files[table], key_hashes[table], self.batch_count
            )
            end_time = max(partition.end_times[table], self._end_times[table])
            partition = partition.create_partition(table, rows, end_time)
        return partition

    def merge_into_database(self, excluded_files: Collection[str] = ()) -> Database:
        """Return the stored rows, followed by the recent rows of all but `excluded_files`."""
        database = self.database
        for file, rows in self.merge_batches(excluded_files).items():
            database = refresh.extend_file(database, file, rows)
        return database

    @override
    def merge_batches(self, excluded_files: Collection[str] = ()) -> dict[str, StoredTable]:
        batches = self._list_batches()
        parts = {
            file: [batch[file] for batch in batches if file in batch]
            for file in self._end_times
            if file not in excluded_files
        }
        return {file: rows[0].concatenate(*rows[1:]) for file, rows in parts.items()}

    def save_increment(self, saved_files: SavedFiles | None, directory: Path) -> bool:
        """Write a step as links to its `saved_files` and the recent rows, if these are comparatively few.

        Returns:
            Whether `directory` was written. If not, the step must save all rows.
        """
        stored_count = sum(map(len, self.database.files.values()))
        recent_count = sum(len(rows) for batch in self._list_batches() for rows in batch.values())
        if should_merge_rows(stored_count, recent_count):
            return False
        if not (saved_files and saved_files.link_files(directory)):
            return False
        state = StateDirectory(directory) / RECENT_KEY
        for file, rows in self.merge_batches().items():
            rows.save(state, str(list(self.database.joins).index(file)), memory_map=False)
        return True

    def load_increment(self, directory: Path) -> Self:
        """Return this empty snapshot with the rows that `save_increment` wrote to `directory`."""
        state = StateDirectory(directory) / RECENT_KEY
        batch = {
            file: StoredTable.load(state, str(index), memory_map=False)
            for index, file in enumerate(self.database.joins)
            if (state.path / f"{index}.json").exists()
        }
        return self._add_batch(batch)

    @override
    def _create_empty(self) -> Self:
        joined_tables = self._joined_tables + self._attribute_tables
        return type(self)(self.database, self._create_index, joined_tables, self.is_indexed)

    @override
    def _index_batch(self, batch: dict[str, StoredTable], batch_number: int) -> None:
        database = self.database
        for file, rows in batch.items():
            self._fingerprint_counts[file].update(rows.fingerprints.tolist())
            for name in refresh.list_key_columns(database, file):
                self._keys[file][name].update(rows.get_keys(name).labels)
            end_time = np.fmax(self._end_times.get(file, -np.inf), rows.time_range[1])
            self._end_times = self._end_times | {file: end_time}
        if not self.is_indexed:
            return
        for table in self._joined_tables:
            join = database.joins[table]
            if (parent_file := database.joins[join.parent].file) in batch:
                self._referenced_hashes[table].update(batch[parent_file].hash_keys(join.on).tolist())
        for table in [*self._joined_tables, *database.disk_indexes]:
            if (join := database.joins[table]).file in batch:
                if table not in self._tables:
                    self._tables = self._tables | {table: RecentTable(database.get_table(table), join.on)}
                self._tables[table].add_batch(batch[join.file], batch_number)
        for file, rows in batch.items():
            allow_preemption()
            self.index.add_batch(self._create_partition(file, rows), file, batch_number)

    def _create_partition(self, file: str, rows: StoredTable) -> Database:
        """Return a database of only `rows` in `file`, with the stored and recent rows that they join."""
        partition = self.database.create_partition(file, rows, self._end_times[file])
        for table in self._joined_tables:
            join = self.database.joins[table]
            if table in self._tables and join.file != file and file in self._list_ancestor_files(table):
                hashes = partition.get_table(join.parent).hash_keys(join.on)
                stored = partition.get_table(table).take_rows(partition.sort_by_key(table).find_rows(hashes))
                joined = self._tables[table].extend_rows(stored, hashes, self.batch_count)
                partition = partition.create_partition(join.file, joined, self._end_times[join.file])
        return partition

    def _list_ancestor_files(self, table: str) -> set[str]:
        return {self.database.joins[name].file for name in self.database.get_lineage(table)[1:]}

    def _joins_stored_rows(self, table: str, rows: StoredTable) -> bool:
        """Return whether a stored row of the parent of `table` may be joined to any of the new `rows`."""
        join = self.database.joins[table]
        parent = self.database.get_table(join.parent)
        if join.file in self._list_ancestor_files(table):
            return True
        if join.is_attributes and join.kind == "folded":
            # A row that repeats its key's current values in the columns that the step reads changes nothing.
            by_key = self.database.sort_by_key(table, is_cached=True)
            positions = by_key.find_spans(rows.hash_keys(join.on)).positions(1)[:, 0]
            is_changed = positions < 0
            known = np.flatnonzero(~is_changed)
            current_rows = by_key.order[positions[known]]
            for name, column in self.database.get_table(table).columns.items():
                if name not in join.on and len(known):
                    is_changed[known] |= _find_differences(
                        column.take_rows(current_rows), rows.columns[name].take_rows(known)
                    )
            rows = rows.take_rows(np.flatnonzero(is_changed))
        hashes = self._hash_visible_rows(table, rows, parent.time_range[1])
        return bool(len(hashes) and (find_sorted(parent.get_distinct_hashes(join.on), hashes) >= 0).any())

    def _joins_recent_rows(self, table: str, rows: StoredTable) -> bool:
        """Return whether a recent row of the parent of `table` may be joined to any of the new `rows`."""
        parent_file = self.database.joins[self.database.joins[table].parent].file
        hashes = self._hash_visible_rows(table, rows, self._end_times.get(parent_file, -np.inf))
        return not self._referenced_hashes[table].isdisjoint(hashes.tolist())

    def _hash_visible_rows(self, table: str, rows: StoredTable, end_time: float) -> Array:
        """Return the key hashes of those `rows` of `table` that parent events up to `end_time` can see."""
        join = self.database.joins[table]
        hashes = rows.hash_keys(join.on)
        is_as_of_join = (
            join.kind == "folded" and rows.time and self.database.joins[join.parent].kind == "direct"
        )
        return hashes[rows.times < end_time] if is_as_of_join else hashes


def should_merge_rows(stored_count: int, recent_count: int) -> bool:
    """Return whether a save should merge `recent_count` rows into `stored_count` rows, and write them all."""
    limit = min(MAX_SAVED_ROWS, MAX_SAVED_FRACTION * stored_count)
    return stored_count < MIN_MAPPED_ROWS or recent_count > limit


def _find_differences(stored: StoredColumn, newer: StoredColumn) -> Array:
    """Return an [N] mask of the rows in which two columns of one type have different values."""
    if stored.labels is None or newer.labels is None:
        return (stored.array != newer.array) & ~(np.isnan(stored.array) & np.isnan(newer.array))
    is_different = (stored.array < 0) != (newer.array < 0)
    is_filled = (stored.array >= 0) & (newer.array >= 0)
    is_different[is_filled] = stored.labels[stored.array[is_filled]] != newer.labels[newer.array[is_filled]]
    return is_different


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)
