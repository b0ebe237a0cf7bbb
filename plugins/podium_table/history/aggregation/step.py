"""The step that computes side-table aggregations, in training, batch prediction and serving."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import call
from pathlib import Path
from typing import Annotated, Any, Literal, Self, override

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, count_rows, take_rows, touch_pages
from podium.effort import MapFunction
from podium.errors import InputError
from podium.state import StateDirectory, stored_as
from podium.steps import Step
from podium_table.history.aggregation.event_index import EventIndex, IndexLayout, plan_layouts
from podium_table.history.aggregation.recent_index import FoundEvents, RecentEvents
from podium_table.history.aggregation.specs import Aggregation
from podium_table.history.kernels import as_read_only
from podium_table.history.storage import key_hashing
from podium_table.history.storage.columns import MAIN_TABLE, ColumnRef
from podium_table.history.storage.database import Database
from podium_table.history.storage.disk_index import BATCH_EVENT_COUNT
from podium_table.history.storage.recent_rows import RECENT_KEY, RecentRows, SavedFiles
from podium_table.history.storage.summaries import load_summaries, save_summaries
from podium_table.history.timeline import argsort_events

type Blocks = dict[str, list[Aggregation]]
"""The aggregations of each prepared column, which has shape [N] for one and [N, A] for several."""

SNAPSHOT_PREFIX = "$snapshot:"
"""With a table's name, it names an optional column whose times replace the rows' own for that table."""


@dataclass(frozen=True)
class _HistoryState:
    cutoff: Annotated[str | None, stored_as("cutoff")]
    blocks: Annotated[Blocks, stored_as("blocks")]
    layouts: Annotated[list[IndexLayout], stored_as("layouts")]
    has_indexes: Annotated[bool, stored_as("has_views")]
    dtype: Annotated[Literal["float32", "float64"], stored_as("dtype")] = "float32"
    """The dtype of the prepared columns, which the bundle's ONNX graph fixes."""
    max_lags: Annotated[dict[str, float], stored_as("max_lags")] = field(default_factory=dict)


class History(Step):
    """Adds point-in-time aggregations of side tables to each row.

    Args:
        database: The tables, or the directory from which to load them on first use.
        cutoff: The column that holds each row's time. With None, rows see every event.
        blocks: The aggregations of each column to prepare.
        dtype: The dtype of the prepared columns.
        max_lags: By table, a limit on the time from its last event to a row. A later row is aggregated as of
            that limit, so that its windows are not empty.
    """

    name = "history"
    version = 4
    _has_caches = False
    _saved_files: SavedFiles | None = None
    _recent: RecentRows[RecentEvents] | None = None
    """The rows that `indexes` lack, or None before the first refresh."""

    def __init__(
        self,
        database: Database | Path,
        cutoff: str | None,
        blocks: Blocks,
        dtype: Literal["float32", "float64"] = "float64",
        max_lags: Mapping[str, float] | None = None,
    ) -> None:
        self._source = database
        self.cutoff = cutoff
        self.blocks = blocks
        self.dtype = dtype
        self.max_lags = dict(max_lags or {})

    def __getstate__(self) -> dict[str, Any]:
        names = ("cutoff", "blocks", "dtype", "max_lags")
        return {"_source": self.database} | {name: getattr(self, name) for name in names}

    def _copy_with(self, database: Database, blocks: Blocks | None = None) -> History:
        return History(database, self.cutoff, blocks or self.blocks, self.dtype, self.max_lags)

    @cached_property
    def database(self) -> Database:
        """The tables, with any recent rows."""
        return self._recent.merge_into_database() if self._recent else self._indexed_database

    @cached_property
    def _indexed_database(self) -> Database:
        """The tables without the recent rows. A loaded step with indexes reads them only for a refresh."""
        if isinstance(self._source, Database):
            return self._source
        try:
            return _load_database(self._source)
        except (OSError, ValueError, KeyError, EOFError) as error:
            raise InputError(
                f"The directory {self._source} is damaged: {error}. Restore the model, or train again."
            ) from error

    @cached_property
    def aggregations(self) -> list[Aggregation]:
        """The aggregations of all blocks, in output order."""
        return [aggregation for block in self.blocks.values() for aggregation in block]

    @cached_property
    def layouts(self) -> list[IndexLayout]:
        """The layout of each event index that the aggregations need."""
        return plan_layouts(self.database, self.aggregations)

    @cached_property
    def indexes(self) -> list[EventIndex]:
        """The event indexes. Empty if a table stays on disk: each partition then builds its own."""
        if self._projected_database.disk_indexes:
            return []
        return [EventIndex.build(layout, self.database) for layout in self.layouts]

    @cached_property
    def key_providers(self) -> dict[ColumnRef, EventIndex]:
        """The index that supplies each side-table column used as a key."""
        return {ref: event_index for event_index in self.indexes for ref in event_index.layout.key_columns}

    @property
    @override
    def reads(self) -> set[str]:
        names = {ref.column for layout in self.layouts for ref in layout.row_key if ref.table == MAIN_TABLE}
        return names | (
            {self.cutoff} if self.cutoff and any(layout.is_dated for layout in self.layouts) else set()
        )

    @override
    def prepare(self, rows: Rows) -> Rows:
        return rows | self.split_blocks(self.compute_aggregations(rows))

    def compute_aggregations(self, rows: Rows, map_function: MapFunction = map) -> Array:
        """Compute all aggregations for a batch.

        Args:
            rows: The columns in `reads`, each of shape [N].
            map_function: Runs the partitions of an on-disk table.

        Returns:
            [A, N], in the order of `aggregations`.
        """
        out = np.empty((len(self.aggregations), count_rows(rows)), self.dtype)
        if self.layouts and not self.indexes:
            partitions = _partition_rows(self._projected_database, rows)
            jobs = (self._build_partition_job(take_rows(rows, partition)) for partition in partitions)
            for partition, values in zip(
                partitions, (map_function if len(partitions) > 1 else map)(call, jobs), strict=True
            ):
                out[:, partition] = values
            return out
        batch = _Batch(self, rows, self._index_recent_rows())
        for event_index in self.indexes:
            if event_index.layout.outputs:
                event_index.compute_outputs(*batch.find_bounds(event_index), out)
        return out

    def _build_partition_job(self, rows: Rows) -> Callable[[], Array]:
        database = self._projected_database
        partition = database.load_partition(rows)
        if recent := self._index_recent_rows():
            partition = recent.extend_partition(partition, database.hash_disk_keys(rows))
        return partial(self._copy_with(partition).compute_aggregations, rows)

    @cached_property
    def _projected_database(self) -> Database:
        """The columns that the blocks read. Each partition adds the recent rows of the on-disk tables."""
        database = self._indexed_database
        if self._recent:
            database = self._recent.merge_into_database(excluded_files=database.disk_indexes)
        return _project_database(self.blocks, database)

    def split_blocks(self, values: Array) -> Rows:
        """Return `values`, [A, N] from `compute_aggregations`, as one prepared column per block."""
        columns = {}
        start = 0
        for name, block in self.blocks.items():
            columns[name] = values[start] if len(block) == 1 else values[start : start + len(block)].T
            start += len(block)
        return columns

    @override
    def narrowed(self, needed: set[str]) -> History | None:
        blocks = {name: block for name, block in self.blocks.items() if name in needed}
        if not blocks:
            return None
        return self._copy_with(_project_database(blocks, self.database), blocks)

    @override
    def merged(self, later: Step) -> History | None:
        if (
            not isinstance(later, History)
            or later.cutoff != self.cutoff
            or later.database.joins != self.database.joins
        ):
            return None
        return self._copy_with(self.database.merge(later.database), self.blocks | later.blocks)

    @override
    def refreshed(self, table: str, frame: pd.DataFrame) -> History | None:
        database = self._indexed_database
        if (join := database.joins.get(table)) is None:
            return None
        if join.file not in database.files:
            return self
        recent = self._get_recent_rows().add_rows(table, frame)
        if recent.changes_stored_events:
            return self._copy_with(recent.merge_into_database())
        step = self._copy_with(database)
        step.layouts, step.indexes, step.key_providers = self.layouts, self.indexes, self.key_providers
        step._saved_files, step._has_caches = self._saved_files, self._has_caches
        step._recent = recent
        if table in database.disk_indexes:
            step._projected_database = self._projected_database
        return step

    def _get_recent_rows(self) -> RecentRows[RecentEvents]:
        if self._recent:
            return self._recent
        database = self._indexed_database
        create_index = partial(RecentEvents, database, [index.layout for index in self.indexes])
        return RecentRows(database, create_index, create_index().joined_tables, is_indexed=False)

    def _index_recent_rows(self) -> RecentRows[RecentEvents] | None:
        """Return any recent rows, indexed. A batch refresh never scores, and so never indexes them."""
        self._recent = self._recent and self._recent.index_batches()
        return self._recent

    @override
    def preload_state(self) -> None:
        self._index_recent_rows()
        if self.layouts and not self.indexes:
            for table in self._projected_database.files.values():
                _ = [column.labels for column in table.columns.values()]
        for event_index in self.indexes:
            for array in event_index.arrays.values():
                touch_pages(array)

    @override
    def build_caches(self) -> None:
        if not self._has_caches:
            self._recent = self._get_recent_rows().index_batches()
            self._recent.build_caches()
            self._recent.index.build_caches(self.indexes)
            self._has_caches = True

    @override
    def save(self, folder: Path) -> None:
        if self._recent and self._recent.save_increment(self._saved_files, folder):
            return
        if self._recent and self._recent.batch_count:
            self._copy_with(self.database).save(folder)
            return
        state = StateDirectory(folder)
        saved = _HistoryState(
            self.cutoff, self.blocks, self.layouts, bool(self.indexes), self.dtype, self.max_lags
        )
        state.write_json("history", saved)
        self.database.save(folder / "tables")
        save_summaries(self.database, folder / "tables")
        for index, event_index in enumerate(self.indexes):
            event_index.save(state / f"view{index}")

    @classmethod
    @override
    def load(cls, folder: Path, version: int) -> Self:
        state = StateDirectory(folder)
        saved = state.read_json("history", _HistoryState)
        step = cls(folder / "tables", saved.cutoff, saved.blocks, saved.dtype, saved.max_lags)
        step.layouts = saved.layouts
        if saved.has_indexes:
            step.indexes = [
                EventIndex.load(layout, state / f"view{index}") for index, layout in enumerate(saved.layouts)
            ]
        else:
            # Map the tables now: a refresh may replace the directory before the first request.
            step.indexes = []
            step._indexed_database = _load_database(folder / "tables")
        step._saved_files = SavedFiles.from_directory(folder)
        if (folder / RECENT_KEY).exists():
            step._recent = step._get_recent_rows().load_increment(folder)
        return step


class _Batch:
    """A batch of rows, whose keys are hashed and sorted once for all indexes that share them."""

    def __init__(self, step: History, rows: Rows, recent: RecentRows[RecentEvents] | None) -> None:
        self.step = step
        self.recent = recent
        self._lookups: dict[str, tuple[Array, Array, Array, FoundEvents | None]] = {}
        self.rows = rows
        self.times = rows.get(step.cutoff) if step.cutoff else None
        self._hashes: dict[ColumnRef, Array] = {}
        self._sorted: dict[tuple[ColumnRef, ...], tuple[Array, Array, Array]] = {}

    def find_bounds(self, event_index: EventIndex) -> tuple[Rows, Array, Array, Array]:
        """Return the events with any recent ones, the sorted rows' bounds and cutoffs, and their order."""
        if (lookup_key := event_index.layout.lookup_key) not in self._lookups:
            self._lookups[lookup_key] = self._look_up_rows(event_index)
        key_indices, cutoffs, order, found = self._lookups[lookup_key]
        arrays = event_index.arrays
        bounds = event_index.find_bounds(key_indices, cutoffs)
        if found and self.recent:
            arrays, bounds = self.recent.index.merge_events(event_index, found, bounds, cutoffs)
        return arrays, bounds, cutoffs, order

    def _look_up_rows(self, event_index: EventIndex) -> tuple[Array, Array, Array, FoundEvents | None]:
        """Return the sorted rows' key indices and cutoffs, their order, and their keys' recent events."""
        layout = event_index.layout
        codes, hashes, order = self.sort_by(layout.row_key)
        if layout.is_dated and self.step.cutoff:
            cutoffs = self.rows.get(SNAPSHOT_PREFIX + layout.group.table, self.rows[self.step.cutoff])[order]
            if (max_lag := self.step.max_lags.get(layout.group.table)) is not None:
                cutoffs = np.minimum(cutoffs, self._get_end_time(event_index) + max_lag)
            if layout.date_clock:
                cutoffs = layout.date_clock.floor_to_day(cutoffs)
        else:
            cutoffs = np.full(len(order), self._get_end_time(event_index) if layout.is_dated else np.inf)
        key_indices = as_read_only(event_index.find_keys(hashes)[codes], np.int64)
        found = None
        if self.recent and self.recent.batch_count:
            found = self.recent.index.find_events(layout, hashes, codes, self.recent.batch_count)
        return key_indices, as_read_only(cutoffs, np.float64), order, found

    def _get_end_time(self, event_index: EventIndex) -> float:
        end_time = event_index.arrays["end"][0]
        if not self.recent:
            return end_time
        last_time = self.recent.index.get_end_time(event_index.layout.group.table, self.recent.batch_count)
        return max(end_time, np.nextafter(last_time, np.inf))

    def sort_by(self, refs: tuple[ColumnRef, ...]) -> tuple[Array, Array, Array]:
        if refs not in self._sorted:
            codes, hashes = key_hashing.factorize(
                key_hashing.combine_hashes([self.hash_column(ref) for ref in refs])
            )
            order = argsort_events(codes, codes if self.times is None else self.times)
            self._sorted[refs] = as_read_only(codes[order], np.int64), hashes, order
        return self._sorted[refs]

    def hash_column(self, ref: ColumnRef) -> Array:
        if ref not in self._hashes and ref.table == MAIN_TABLE:
            self._hashes[ref] = key_hashing.hash_column(self.rows[ref.column])
        elif ref not in self._hashes:
            event_index = self.step.key_providers[ref]
            arrays, bounds, _, order = self.find_bounds(event_index)
            self._hashes[ref] = np.empty(len(order), np.uint64)
            self._hashes[ref][order] = event_index.get_latest_hashes(arrays, ref, bounds)
        return self._hashes[ref]


def _load_database(directory: Path) -> Database:
    database = Database.load(directory)
    load_summaries(database, directory)
    return database


def _project_database(blocks: Blocks, database: Database) -> Database:
    """Return `database` with only the tables and columns that `blocks` read."""
    aggregations = [aggregation for block in blocks.values() for aggregation in block]
    refs = {ref for aggregation in aggregations for ref in aggregation.refs}
    return database.select_columns({aggregation.group.table for aggregation in aggregations}, refs)


def _partition_rows(database: Database, rows: Rows) -> list[Array]:
    """Return row indices in partitions whose events fit in memory. No key is split."""
    key_hashes = database.hash_disk_keys(rows)
    order = np.lexsort(list(key_hashes.values()))
    event_counts = np.zeros(count_rows(rows), np.int64)
    for table, hashes in take_rows(key_hashes, order).items():
        event_counts += database.disk_indexes[table].count_rows(hashes) * (
            np.append(True, hashes[1:] != hashes[:-1])
        )
    return np.split(order, np.flatnonzero(np.diff(np.cumsum(event_counts) // BATCH_EVENT_COUNT)) + 1)
