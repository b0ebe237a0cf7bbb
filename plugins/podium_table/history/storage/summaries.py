"""Stores the statistics that new rows are checked against, so that a refresh scans no stored table."""

from collections.abc import Iterator
from pathlib import Path

from podium.state import StateDirectory
from podium_table.history.storage.columns import MAIN_TABLE
from podium_table.history.storage.database import Database, Join, SortedEvents
from podium_table.history.storage.disk_index import BATCH_EVENT_COUNT
from podium_table.history.storage.recent_rows import should_merge_rows
from podium_table.history.storage.refresh import list_key_columns
from podium_table.history.storage.refresh_checks import SavedKeys
from podium_table.history.timeline import Timeline

SUMMARY_KEY = "summaries"
_SORTED_EVENTS_KEYS = ("known", "offsets", "times", "order")


def save_summaries(database: Database, directory: Path) -> None:
    """Write the statistics into the `directory` of a saved `database`, unless a refresh would rewrite it."""
    if should_merge_rows(sum(map(len, database.files.values())), 0):
        return
    for file, state in _iterate_files(database, directory):
        stored = database.files[file]
        state.write_array("time_range", stored.time_range)
        # A table on disk is sorted by key hash, so its leading rows are a sample of the keys.
        sample = stored.take_rows(slice(BATCH_EVENT_COUNT)) if file in database.disk_indexes else stored
        for index, name in enumerate(stored.columns):
            if name in list_key_columns(database, file) and stored.columns[name].is_categorical:
                sample.get_keys(name).save(state / f"keys{index}")
    for table, join, state in _iterate_child_tables(database, directory):
        state.write_array("parent_hashes", database.get_table(join.parent).get_distinct_hashes(join.on))
        if join.kind == "folded":
            events = database.sort_by_key(table)
            arrays = events.known, events.timeline.offsets, events.timeline.times, events.order
            for key, array in zip(_SORTED_EVENTS_KEYS, arrays, strict=True):
                state.write_array(key, array)


def load_summaries(database: Database, directory: Path) -> None:
    """Fill the caches of a `database` that was loaded from `directory`, if `save_summaries` wrote there."""
    if not (directory / SUMMARY_KEY).exists():
        return
    for file, state in _iterate_files(database, directory):
        stored = database.files[file]
        vars(stored)["time_range"] = state.read_array("time_range")
        for index, name in enumerate(stored.columns):
            if (state.path / f"keys{index}").exists():
                stored.keys_by_column[name] = SavedKeys(state / f"keys{index}")
    for table, join, state in _iterate_child_tables(database, directory):
        parent = database.get_table(join.parent)
        parent.distinct_hashes[join.on] = state.read_array("parent_hashes", memory_map=True)
        if join.kind == "folded":
            known, offsets, times, order = (
                state.read_array(key, memory_map=True, is_writable=True) for key in _SORTED_EVENTS_KEYS
            )
            database.sorted_by_key[table] = SortedEvents(known, Timeline(offsets, times), order)


def _iterate_files(database: Database, directory: Path) -> Iterator[tuple[str, StateDirectory]]:
    for index, table in enumerate(database.joins):
        if table in database.files:
            yield table, StateDirectory(directory / SUMMARY_KEY / f"file{index}")


def _iterate_child_tables(database: Database, directory: Path) -> Iterator[tuple[str, Join, StateDirectory]]:
    """Yield the tables that are joined to another side table. With a table on disk, no index joins any."""
    for index, (table, join) in enumerate(database.joins.items()):
        if join.parent == MAIN_TABLE or join.kind == "direct" or database.disk_indexes:
            continue
        sides = (database.files.get(file) for file in (join.file, database.joins[join.parent].file))
        if all(side is not None and side.columns.keys() >= set(join.on) for side in sides):
            yield table, join, StateDirectory(directory / SUMMARY_KEY / f"join{index}")
