"""Adds rows to a `Database` by rewriting their table. `recent_rows` adds them beside it instead."""

from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import replace
from itertools import chain

import pandas as pd

from podium.arrays import touch_pages
from podium_table.history.storage.database import Database
from podium_table.history.storage.disk_index import BATCH_EVENT_COUNT, build_disk_index
from podium_table.history.storage.tables import StoredTable


def add_rows(database: Database, table: str, frame: pd.DataFrame) -> Database:
    """Return a database with new rows in a table, and in the tables that share its file.

    Args:
        database: The stored rows.
        table: The name of the table.
        frame: The rows to add. Events that are already stored are skipped.

    Raises:
        InputError: The rows are inconsistent with the stored ones.
    """
    newer = parse_rows(database, table, frame, Counter(), {})
    return extend_file(database, database.joins[table].file, newer)


def parse_rows(
    database: Database,
    table: str,
    frame: pd.DataFrame,
    added_counts: Counter[int],
    added_keys: Mapping[str, Set[str]],
) -> StoredTable:
    """Check the rows of a refresh, and return those that are not stored yet.

    Args:
        database: The stored rows.
        table: The name of the table.
        frame: The rows to add.
        added_counts: By fingerprint, the number of rows that were added but are held elsewhere.
        added_keys: The keys of those rows, by column.

    Raises:
        InputError: The rows are inconsistent with the stored ones.
    """
    join = database.joins[table]
    stored = database.get_table(table)
    keys = {name: added_keys.get(name, set()) for name in join.on if name in stored.columns}
    newer = stored.parse_newer(frame, keys).select_columns(stored.columns)
    if table in database.disk_indexes:
        stored = stored.take_rows(database.disk_indexes[table].find_rows(newer.hash_keys(join.on)))
    elif join.is_attributes:
        # An attribute is its key's last row, so even one that was seen before must be added.
        return newer
    return newer.drop_stored_rows(stored, added_counts)


def extend_file(database: Database, file: str, newer: StoredTable) -> Database:
    """Return `database` with the rows `newer` after those of `file`. A table on disk is sorted again."""
    stored = database.files[file]
    if file not in database.disk_indexes:
        return replace(database, files=database.files | {file: stored.concatenate(newer)})
    parts = (
        stored.take_rows(slice(start, start + BATCH_EVENT_COUNT))
        for start in range(0, len(stored), BATCH_EVENT_COUNT)
    )
    stored, disk_index = build_disk_index(chain(parts, [newer]), database.joins[file].on)
    return Database(
        database.joins, database.files | {file: stored}, database.disk_indexes | {file: disk_index}
    )


def list_key_columns(database: Database, file: str) -> set[str]:
    """Return the stored columns of `file` on which its tables in `database` are joined."""
    names = {name for join in database.joins.values() if join.file == file for name in join.on}
    return names & database.files[file].columns.keys()


def build_check_caches(database: Database) -> None:
    """Compute the statistics of `database` that `parse_rows` compares new rows with."""
    for file, stored in database.files.items():
        _ = stored.time_range, [stored.get_keys(name).label_set for name in list_key_columns(database, file)]
        if file not in database.disk_indexes:
            touch_pages(stored.sorted_fingerprints)
