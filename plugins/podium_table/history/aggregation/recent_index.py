"""Recent events, which each request merges with the indexed events of its own keys."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Self

import numpy as np

from podium.arrays import Array, Rows
from podium_table.history.aggregation import merge_kernels
from podium_table.history.aggregation.event_index import EventIndex, IndexLayout, get_links, match_label
from podium_table.history.kernels import as_read_only
from podium_table.history.storage.buffers import KeyedBuffer
from podium_table.history.storage.columns import GAP, ColumnRef
from podium_table.history.storage.database import Database, Events
from podium_table.history.storage.recent_table import LabelEncoder


@dataclass(frozen=True)
class _BufferLayout:
    """The columns of the recent events of one table and key, for all indexes that share them."""

    table: str
    key: tuple[ColumnRef, ...]
    numbers: list[ColumnRef]
    filters: list[tuple[ColumnRef, str] | None]
    key_columns: list[ColumnRef]


@dataclass(frozen=True)
class _ColumnIndices:
    """Where one index finds its filter and its columns in buffer number `buffer`."""

    buffer: int
    filter: int
    summary: Array
    ranked: list[int]
    keys: list[int]

    @classmethod
    def from_layouts(cls, layout: IndexLayout, buffer: int, buffer_layout: _BufferLayout) -> Self:
        numbers = {ref: index for index, ref in enumerate(buffer_layout.numbers)}
        summary, ranked = (
            np.array(
                [merge_kernels.GAP_COLUMN if ref.column == GAP else numbers[ref] for ref in refs], np.int64
            )
            for refs in (layout.summary_columns, layout.ranked_columns)
        )
        keys = [buffer_layout.key_columns.index(ref) for ref in layout.key_columns]
        return cls(buffer, buffer_layout.filters.index(layout.group.where), summary, ranked.tolist(), keys)


@dataclass(frozen=True, slots=True)
class FoundEvents:
    """The R recent events of the K keys of N rows.

    Attributes:
        row_keys: [N] each row's key from 0 to K - 1, ascending and read-only.
        keys: [R] each event's key, ascending.
        columns: The events' columns in their buffer.
        has_matches: For each filter of the buffer, whether any event passes it.
    """

    row_keys: Array
    keys: Array
    columns: Rows
    has_matches: list[bool]


class RecentEvents:
    """The events that were added after a step's indexes were built.

    Args:
        database: The indexed rows.
        layouts: The layouts of the indexes.

    Attributes:
        joined_tables: The tables that the events are joined to.
    """

    def __init__(self, database: Database, layouts: Sequence[IndexLayout]) -> None:
        self._database = database
        groups: dict[tuple[str, tuple[ColumnRef, ...]], list[IndexLayout]] = {}
        for layout in layouts:
            key = tuple(link.event for link in get_links(database, layout.group))
            groups.setdefault((layout.group.table, key), []).append(layout)
        self._layouts = [_plan_buffer(table, key, members) for (table, key), members in groups.items()]
        self._buffers = [KeyedBuffer() for _ in groups]
        # By identity, since hashing a layout hashes all its aggregations.
        self._column_indices = {
            id(layout): _ColumnIndices.from_layouts(layout, index, self._layouts[index])
            for index, members in enumerate(groups.values())
            for layout in members
        }
        self._end_times: dict[str, list[float]] = {table: [] for table, _ in groups}
        self._encoders: dict[ColumnRef, LabelEncoder] = {}
        self.joined_tables = {table for layout in self._layouts for table in self._list_joined(layout)}

    def _list_joined(self, layout: _BufferLayout) -> set[str]:
        refs = [
            *layout.key,
            *layout.numbers,
            *layout.key_columns,
            *(where[0] for where in layout.filters if where),
        ]
        root = self._get_root(layout.table)
        lineages = map(self._database.get_lineage, {layout.table, *(ref.table for ref in refs)})
        return {table for lineage in lineages for table in takewhile(lambda name: name != root, lineage)}

    def _get_root(self, table: str) -> str:
        """Return `table`, or for a nested table the direct table that it belongs to."""
        join = self._database.joins[table]
        return self._get_root(self._database.get_owner(join.parent)) if join.kind == "nested" else table

    def add_batch(self, partition: Database, file: str, batch_number: int) -> None:
        """Add all the rows that `file` has in `partition`, as part of batch number `batch_number`."""
        tables = {table for table in self._end_times if partition.joins[self._get_root(table)].file == file}
        for table, end_times in self._end_times.items():
            times = partition.get_events(table).times if table in tables else np.zeros(0)
            end_times[batch_number:] = [
                np.fmax.reduce(times, initial=end_times[-1] if end_times else -np.inf)
            ]
        for layout, buffer in zip(self._layouts, self._buffers, strict=True):
            if layout.table in tables:
                events = partition.get_events(layout.table)
                numbers = [self._read_numbers(events, ref, file) for ref in layout.numbers]
                matches = [_match_filter(events, where) for where in layout.filters]
                hashes = [events.hash_keys([ref]) for ref in layout.key_columns]
                columns = {"numbers": numbers or [events.times], "matches": matches, "hashes": hashes}
                matrices = {name: np.array(arrays).T for name, arrays in columns.items() if arrays}
                buffer.add_rows(events.hash_keys(layout.key), events.times, matrices, batch_number)

    def _read_numbers(self, events: Events, ref: ColumnRef, file: str) -> Array:
        """Return the [E] values of `ref`, with categories numbered as `StoredColumn.concatenate` does."""
        column = events.database.get_column(ref)
        rows = events.get_row_indices(ref.table)
        if column.labels is None or events.database.joins[ref.table].file != file:
            return column.get_numbers(rows)
        if ref not in self._encoders:
            self._encoders[ref] = LabelEncoder(self._database.get_column(ref))
        return replace(column, array=self._encoders[ref].encode_column(column)).get_numbers(rows)

    def get_end_time(self, table: str, batch_count: int) -> float:
        """Return the time of the last event of `table` in the first `batch_count` batches, or -inf."""
        return self._end_times[table][batch_count - 1] if batch_count else -np.inf

    def find_events(
        self, layout: IndexLayout, hashes: Array, codes: Array, batch_count: int
    ) -> FoundEvents | None:
        """Return the recent events of a batch of rows, or None if there are none.

        Args:
            layout: Any layout with the `lookup_key` of the indexes that will merge them.
            hashes: [K] the rows' distinct key hashes.
            codes: [N] each row's index into `hashes`, ascending and read-only.
            batch_count: The number of leading batches to include.
        """
        found = self._buffers[self._column_indices[id(layout)].buffer].find_rows(hashes, batch_count)
        return found and FoundEvents(codes, *found, found[1]["matches"].any(axis=0).tolist())

    def build_caches(self, indexes: Sequence[EventIndex]) -> None:
        """Load the kernels for `indexes`, and compute what the first batch would otherwise wait for."""
        for file, stored in self._database.files.items():
            partition = self._database.create_partition(file, stored.take_rows(slice(1)), np.inf)
            RecentEvents(self._database, [index.layout for index in indexes]).add_batch(partition, file, 0)
        for event_index in indexes:
            layout = self._layouts[self._column_indices[id(event_index.layout)].buffer]
            event = {
                "times": np.zeros(1),
                "numbers": np.zeros((1, len(layout.numbers))),
                "matches": np.ones((1, len(layout.filters)), bool),
                "hashes": np.zeros((1, len(layout.key_columns)), np.uint64),
            }
            keys = np.zeros(1, np.int64)
            found = FoundEvents(as_read_only(keys, np.int64), keys, event, [True] * len(layout.filters))
            bounds = np.zeros((2 + len(event_index.layout.windows), 1), np.int64)
            self.merge_events(event_index, found, bounds, as_read_only(keys, np.float64))

    def merge_events(
        self, event_index: EventIndex, found: FoundEvents, bounds: Array, cutoffs: Array
    ) -> tuple[Rows, Array]:
        """Merge the stored and recent events that a batch of rows can see.

        Args:
            event_index: The index of the stored events.
            found: The rows' recent events.
            bounds: [2 + W, N] the rows' bounds in `event_index`.
            cutoffs: [N] the rows' read-only cutoffs.

        Returns:
            Arrays like `event_index.arrays`, and the rows' bounds in them.
        """
        indices = self._column_indices[id(event_index.layout)]
        stored = event_index.arrays
        if not found.has_matches[indices.filter]:
            return stored, bounds
        recent = found.columns
        numbers = recent["numbers"]
        events, columns, bounds = merge_kernels.merge_events(
            (stored["times"], stored["columns"], bounds),
            (found.keys, recent["times"], recent["matches"], numbers),
            (found.row_keys, cutoffs, event_index.window_lengths, event_index.window_counts),
            indices.filter,
            indices.summary,
            event_index.layout.group.is_merged,
        )
        _, times, sources, _ = events
        arrays = {"times": times.view(), "columns": columns}
        for index, column in enumerate(indices.ranked):
            ranks = stored[f"levels{index}"], stored[f"codes{index}"]
            values, levels = merge_kernels.merge_ranked_column(*ranks, numbers, column, events)
            levels.sort()
            arrays[f"levels{index}"] = levels
            arrays[f"codes{index}"] = merge_kernels.rank_numbers(values, levels)
        for index, column in enumerate(indices.keys):
            # The last stored hash is the missing key, which rows without events get.
            rows = np.append(sources, len(stored["times"]))
            hashes = stored[f"offer{index}"][rows.clip(0)]
            hashes[rows < 0] = recent["hashes"][~rows[rows < 0], column]
            arrays[f"offer{index}"] = hashes
        for array in arrays.values():
            array.setflags(write=False)
        return arrays, bounds


def _match_filter(events: Events, where: tuple[ColumnRef, str] | None) -> Array:
    if where is None:
        return np.ones(len(events.times), bool)
    ref, label = where
    return match_label(events.database.get_column(ref), events.get_row_indices(ref.table), label)


def _plan_buffer(table: str, key: tuple[ColumnRef, ...], layouts: list[IndexLayout]) -> _BufferLayout:
    refs = (ref for layout in layouts for ref in layout.summary_columns + layout.ranked_columns)
    return _BufferLayout(
        table,
        key,
        list(dict.fromkeys(ref for ref in refs if ref.column != GAP)),
        list(dict.fromkeys(layout.group.where for layout in layouts)),
        list(dict.fromkeys(ref for layout in layouts for ref in layout.key_columns)),
    )
