"""The events of a group as flat arrays for the kernels, which a bundle memory-maps."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

import numpy as np

from podium.arrays import Array, Rows, find_sorted
from podium.state import StateDirectory, stored_as
from podium_table.history import kernels
from podium_table.history.aggregation.specs import Aggregation, EventGroup
from podium_table.history.kernels import SUMMARY_STATISTICS, as_read_only
from podium_table.history.storage.clocks import EventClock
from podium_table.history.storage.columns import GAP, MAIN_TABLE, ColumnRef, Link
from podium_table.history.storage.database import Database, SortedEvents
from podium_table.history.storage.tables import StoredColumn
from podium_table.history.timeline import ORDER_STATISTICS, Timeline, rank_values


@dataclass(frozen=True)
class IndexLayout:
    """The queries that an `EventIndex` answers.

    Attributes:
        group: The indexed events.
        row_key: The columns on the row's side of the key.
        is_dated: Whether a row sees only events before its time.
        outputs: Each aggregation, after its index in the step's output.
        key_columns: Columns whose latest value is part of another index's key.
        date_clock: Where events are stored at the start of their date, the clock that floors row times.
    """

    group: Annotated[EventGroup, stored_as("group")]
    row_key: Annotated[tuple[ColumnRef, ...], stored_as("by")]
    is_dated: Annotated[bool, stored_as("is_dated")]
    outputs: Annotated[tuple[tuple[int, Aggregation], ...], stored_as("lines")]
    key_columns: Annotated[tuple[ColumnRef, ...], stored_as("offers")]
    date_clock: Annotated[EventClock | None, stored_as("date_clock")] = None

    @cached_property
    def lookup_key(self) -> str:
        """Equal for layouts with the same keys and cutoffs. A string, because its hash is cached."""
        return repr((self.group.table, self.group.match, self.group.is_pooled, self.is_dated))

    @cached_property
    def windows(self) -> list[tuple[float, int]]:
        """The distinct (length, count) limits of the aggregations."""
        return list(dict.fromkeys(aggregation.window.limits for _, aggregation in self.outputs))

    @cached_property
    def summary_columns(self) -> list[ColumnRef]:
        """The columns that need summary statistics."""
        return self._list_columns(SUMMARY_STATISTICS)

    @cached_property
    def ranked_columns(self) -> list[ColumnRef]:
        """The columns that need order statistics."""
        return self._list_columns(ORDER_STATISTICS)

    def _list_columns(self, statistics: Container[str]) -> list[ColumnRef]:
        columns = (
            aggregation.column for _, aggregation in self.outputs if aggregation.aggregate in statistics
        )
        return list(dict.fromkeys(filter(None, columns)))


class EventIndex:
    """The events of one group, sorted by key and time.

    Args:
        layout: The queries to answer.
        arrays: By stored key: "known" (key hashes), "offsets", "times", "columns" and "end", and numbered
            "codes", "levels" and "offer" (hashes of a key column).
    """

    def __init__(self, layout: IndexLayout, arrays: Rows) -> None:
        self.layout = layout
        self.arrays = {name: as_read_only(array, array.dtype.type) for name, array in arrays.items()}
        self.window_lengths = as_read_only(np.array([length for length, _ in layout.windows]), np.float64)
        self.window_counts = as_read_only(np.array([count for _, count in layout.windows]), np.int64)
        self._jobs = _build_summary_jobs(layout)
        self._order_statistics = [
            (
                output_index,
                layout.ranked_columns.index(aggregation.column),
                layout.windows.index(aggregation.window.limits),
                ORDER_STATISTICS[aggregation.aggregate],
            )
            for output_index, aggregation in layout.outputs
            if aggregation.column and aggregation.aggregate in ORDER_STATISTICS
        ]

    def find_keys(self, hashes: Array) -> Array:
        """Return the index of each of the key `hashes` in the timeline, or -1."""
        return find_sorted(self.arrays["known"], hashes)

    def find_bounds(self, key_indices: Array, cutoffs: Array) -> Array:
        """Return the [2 + W, N] event bounds of each row, as `Timeline.find_bounds` does.

        Args:
            key_indices: [N] each row's key among the events, or -1.
            cutoffs: [N] the exclusive upper limits on event times, from which windows are measured back.

        All arrays must come from `as_read_only`.
        """
        bounds = np.empty((2 + len(self.window_lengths), len(key_indices)), np.int64)
        events = self.arrays["offsets"], self.arrays["times"]
        kernels.find_bounds(*events, key_indices, cutoffs, self.window_lengths, self.window_counts, bounds)
        return bounds

    def compute_outputs(self, arrays: Rows, bounds: Array, cutoffs: Array, rows: Array, out: Array) -> None:
        """Compute the layout's aggregations.

        Args:
            arrays: The events: `self.arrays`, or those that `RecentEvents.merge_events` returns.
            bounds: [2 + W, N] from `find_bounds`.
            cutoffs: [N] row times.
            rows: [N] the column of `out` for each row.
            out: [A, N] receives the results, at the indices in `layout.outputs`.
        """
        kernels.compute_summaries(arrays["columns"], arrays["times"], bounds, cutoffs, rows, self._jobs, out)
        for output_index, column, window, (kind, quantile) in self._order_statistics:
            ranks = arrays[f"codes{column}"], arrays[f"levels{column}"]
            kernels.compute_order_statistics(
                *ranks, bounds[2 + window], bounds[1], rows, kind, quantile, out[output_index]
            )

    def get_latest_hashes(self, arrays: Rows, ref: ColumnRef, bounds: Array) -> Array:
        """Return the [N] hashes of the key column `ref` in each row's last event of `arrays` in `bounds`."""
        hashes = arrays[f"offer{self.layout.key_columns.index(ref)}"]
        return hashes[np.where(bounds[1] > bounds[0], bounds[1] - 1, -1)]

    def save(self, state: StateDirectory) -> None:
        """Write the arrays to the directory `state`."""
        for key, array in self.arrays.items():
            state.write_array(key, array)

    @classmethod
    def load(cls, layout: IndexLayout, state: StateDirectory) -> Self:
        """Return the index for `layout`, memory-mapped from the directory `state`."""
        keys = (path.stem for path in state.path.glob("*.npy"))
        return cls(layout, {key: state.read_array(key, memory_map=True) for key in keys})

    @classmethod
    def build(cls, layout: IndexLayout, database: Database) -> Self:
        """Return the index for `layout`, built from the in-memory `database`."""
        events = _GroupEvents(database, layout.group)
        # Jobs on times alone read column 0, so there is always one.
        columns = {ref: events.get_numbers(ref) for ref in layout.summary_columns}
        arrays = {
            "known": events.known,
            "offsets": events.timeline.offsets,
            "times": events.timeline.times,
            "columns": np.stack([*columns.values()]) if columns else np.empty((1, 0)),
            "end": np.nextafter([database.get_end_time(layout.group.table)], np.inf),
        }
        for index, ref in enumerate(layout.ranked_columns):
            arrays[f"codes{index}"], arrays[f"levels{index}"] = events.get_ranks(ref, columns.get(ref))
        for index, ref in enumerate(layout.key_columns):
            arrays[f"offer{index}"] = database.get_column(ref).get_hashes(
                np.append(events.get_row_indices(ref), -1)
            )
        return cls(layout, arrays)


def get_links(database: Database, group: EventGroup) -> tuple[Link, ...]:
    """Return all equality conditions between a row and the events of `group` in `database`."""
    return (*(() if group.is_pooled else database.get_key_links(group.table)), *group.match)


def plan_layouts(database: Database, aggregations: list[Aggregation]) -> list[IndexLayout]:
    """Return a layout for each aggregated group, and for each group that provides another's key."""
    groups = list(dict.fromkeys(aggregation.group for aggregation in aggregations))
    key_columns: dict[EventGroup, dict[ColumnRef, None]] = {}
    for group in groups:  # The loop appends the providers that it finds.
        for ref in (link.row for link in get_links(database, group) if link.row.table != MAIN_TABLE):
            provider = EventGroup(database.get_owner(ref.table))
            key_columns.setdefault(provider, {})[ref] = None
            if provider not in groups:
                groups.append(provider)
    return [
        IndexLayout(
            group,
            tuple(link.row for link in get_links(database, group)),
            database.is_dated(group.table) and not group.is_timeless,
            tuple(
                (output_index, aggregation)
                for output_index, aggregation in enumerate(aggregations)
                if aggregation.group == group
            ),
            tuple(key_columns.get(group, ())),
            database.find_date_clock(group.table),
        )
        for group in groups
    ]


def sort_events(database: Database, group: EventGroup) -> SortedEvents:
    """Return the events of `group` in `database`, sorted by its linked columns and time."""
    return database.get_events(group.table).sort_by(tuple(link.event for link in get_links(database, group)))


class _GroupEvents:
    """The events of a group after filtering and merging, sorted by key and time."""

    def __init__(self, database: Database, group: EventGroup) -> None:
        self.database = database
        self.events = database.get_events(group.table)
        by_key = sort_events(database, group)
        self.known = by_key.known
        self.timeline = by_key.timeline
        self.order = by_key.order
        self.merge_starts: Array | None = None
        self._rows: Rows = {}
        if group.where:
            ref, label = group.where
            kept = np.flatnonzero(match_label(database.get_column(ref), self.get_row_indices(ref), label))
            self.order = self.order[kept]
            self.timeline = _filter_timeline(self.timeline, kept)
            self._rows = {}
        if group.is_merged:
            self.merge_starts = np.flatnonzero(self._compute_gaps() != 0)
            self.timeline = _filter_timeline(self.timeline, self.merge_starts)

    def get_row_indices(self, ref: ColumnRef) -> Array:
        if ref.table not in self._rows:
            self._rows[ref.table] = self.events.get_row_indices(ref.table)[self.order]
        return self._rows[ref.table]

    def get_numbers(self, ref: ColumnRef) -> Array:
        if ref.column == GAP:
            return self._compute_gaps()
        numbers = self.database.get_column(ref).get_numbers(self.get_row_indices(ref))
        if self.merge_starts is None or not len(numbers):
            return numbers
        is_known = ~np.isnan(numbers)
        sums = np.add.reduceat(np.where(is_known, numbers, 0), self.merge_starts)
        return np.where(np.logical_or.reduceat(is_known, self.merge_starts), sums, np.nan)

    def get_ranks(self, ref: ColumnRef, numbers: Array | None) -> tuple[Array, Array]:
        if ref.column != GAP and (values := self.database.get_column(ref)).labels is not None:
            return values.get_codes(self.get_row_indices(ref)), np.arange(
                len(values.labels), dtype=np.float64
            )
        return rank_values(self.get_numbers(ref) if numbers is None else numbers)

    def _compute_gaps(self) -> Array:
        """Return the time since each event's predecessor, or NaN for a key's first event."""
        gaps = np.diff(self.timeline.times, prepend=np.nan, append=np.nan)
        gaps[self.timeline.offsets] = np.nan
        return gaps[:-1]


def match_label(column: StoredColumn, indices: Array, label: str) -> Array:
    """Return whether `column` holds the value `label` at each of the [E] `indices`."""
    if column.labels is None:
        return column.get_numbers(indices) == float(label)
    return np.append(column.labels == label, False)[column.get_codes(indices)]


def _filter_timeline(timeline: Timeline, kept: Array) -> Timeline:
    return Timeline(kept.searchsorted(timeline.offsets), timeline.times[kept])


def _build_summary_jobs(layout: IndexLayout) -> Array:
    """Return the jobs for `compute_summaries`: one pass per column and window."""
    jobs: dict[tuple[int, int, int], list[int]] = {}
    repeats = Counter[tuple[int, int, str]]()
    for output_index, aggregation in layout.outputs:
        if aggregation.aggregate in SUMMARY_STATISTICS:
            column = layout.summary_columns.index(aggregation.column) if aggregation.column else 0
            column_window = column, layout.windows.index(aggregation.window.limits)
            job = jobs.setdefault(
                (*column_window, repeats[*column_window, aggregation.aggregate]),
                [*column_window, *[-1] * len(SUMMARY_STATISTICS)],
            )
            job[2 + SUMMARY_STATISTICS.index(aggregation.aggregate)] = output_index
            repeats[*column_window, aggregation.aggregate] += 1
    return as_read_only(np.array(list(jobs.values())).reshape(-1, 2 + len(SUMMARY_STATISTICS)), np.int64)
