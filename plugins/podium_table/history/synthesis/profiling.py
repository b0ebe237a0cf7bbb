"""Profiles the side tables as the examples see them, without reading the target."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, take_rows
from podium.effort import MapFunction
from podium.examples import Examples
from podium.parsing import to_text
from podium_table.history.aggregation.event_index import get_links, sort_events
from podium_table.history.aggregation.specs import Aggregation, EventGroup, Window
from podium_table.history.aggregation.step import SNAPSHOT_PREFIX, Blocks, History
from podium_table.history.storage.columns import MAIN_TABLE, ColumnRef, Link
from podium_table.history.storage.database import Database
from podium_table.history.storage.join_graph import find_cutoff_column
from podium_table.history.synthesis.staleness import Staleness
from podium_table.history.synthesis.windows import DURATION_WINDOWS, NUMERIC_WINDOWS, HistoryDepth

SAMPLE_ROW_COUNT = 2000
SAMPLE_EVENT_COUNT = 50_000
MIN_VALUE_FRACTION = 0.02
MAX_RESIDUAL_STD_RATIO = 0.6
MIN_PEER_COUNT = 3


@dataclass(frozen=True)
class ColumnProfile:
    """Statistics of one column in a sample of events.

    Attributes:
        ref: The column.
        role: Its inferred role, such as "number" or "category".
        level_count: The number of distinct values.
        frequent_values: The fraction of events that have each frequent value.
        has_missing: Whether more than `MIN_VALUE_FRACTION` of the values are missing.
        is_non_negative: Whether no value is negative, so that ratios of totals are meaningful.
    """

    ref: ColumnRef
    role: str
    level_count: int
    frequent_values: dict[str, float]
    has_missing: bool
    is_non_negative: bool

    @property
    def is_number(self) -> bool:
        """Whether the column is numeric."""
        return self.role == "number"

    @property
    def is_category(self) -> bool:
        """Whether the column holds categories or text."""
        return self.role in ("category", "text")


class TableProfile:
    """Lazily computed statistics of a task's side tables.

    Args:
        examples: The training examples.
        database: Their side tables.
        map_function: Runs the partitions of an on-disk table.
    """

    def __init__(self, examples: Examples, database: Database, map_function: MapFunction = map) -> None:
        self.examples = examples
        self.full_database = database
        self.map_function = map_function
        self.cutoff = find_cutoff_column(examples)
        self.database = database.load_partition(take_rows(examples.columns, self.sample))
        """For an on-disk table, this holds only the events of the keys in `sample`."""
        self.tables = [name for name, join in database.joins.items() if join.kind != "folded"]
        self.attribute_tables = [name for name in self.tables if database.joins[name].is_attributes]
        self.event_tables = [name for name in self.tables if name not in self.attribute_tables]
        self._depths: dict[EventGroup, HistoryDepth] = {}
        self._columns: dict[str, list[ColumnProfile]] = {}

    def build_step(self, blocks: Blocks) -> History:
        """Return the step that computes `blocks` from the full database."""
        max_lags = {table: staleness.usual_lag for table, staleness in self.staleness.items()}
        return History(self.full_database, self.cutoff, blocks, max_lags=max_lags)

    def compute_values(
        self, step: History, rows: Array | slice = slice(None), *, is_fresh: bool = False
    ) -> Array:
        """Return the [A, N] aggregations of `step` for `rows`, as stale as the test's unless `is_fresh`."""
        columns = {name: self.examples.columns[name] for name in step.reads}
        columns |= {} if is_fresh else self._snapshot_columns
        return step.compute_aggregations({name: x[rows] for name, x in columns.items()}, self.map_function)

    @property
    def trains_on_fresh_history(self) -> bool:
        """Whether training rows see a stale table up to their own time, while validation rows see snapshots.

        Old history predicts weakly, so a model that trains on it fits more noise. Fresh history makes a
        model overconfident instead, which a blend of logits corrects, and a blend of values does not.
        """
        return bool(self.staleness and self.examples.classes)

    @cached_property
    def _snapshot_columns(self) -> Rows:
        return {
            SNAPSHOT_PREFIX + table: staleness.compute_snapshot_times(self.examples.columns[str(self.cutoff)])
            for table, staleness in self.staleness.items()
        }

    @cached_property
    def staleness(self) -> dict[str, Staleness]:
        """The staleness of each table that ends long before the test rows."""
        examples = self.examples
        span = self.examples.test_span
        is_enabled = examples.task.settings.get("history", {}).get("stale", True)
        if not (is_enabled and span and self.cutoff) or examples.task.time_per:
            return {}
        times = examples.columns[self.cutoff][self.sample]
        dated = filter(self.database.is_dated, self.database.joins)
        by_table = {
            table: Staleness.from_times(self.database.get_events(table).times, times, span) for table in dated
        }
        return {table: staleness for table, staleness in by_table.items() if staleness}

    @cached_property
    def sample(self) -> Array:
        """The sorted indices of a fixed random sample of the examples."""
        return _sample_indices(len(self.examples), SAMPLE_ROW_COUNT)

    @cached_property
    def horizon(self) -> float:
        """The latest example's time."""
        return np.fmax.reduce(self.examples.columns[self.cutoff]) if self.cutoff else np.inf

    def get_base_group(self, table: str) -> EventGroup:
        """Return the group of a row's events in `table`, within its `time_per` value if set."""
        time_per = self.examples.task.time_per
        key = [link.row for link in self.database.get_key_links(table)]
        if time_per and self.database.is_dated(table) and ColumnRef(MAIN_TABLE, time_per) not in key:
            return EventGroup(
                table, match=(Link(ColumnRef(table, time_per), ColumnRef(MAIN_TABLE, time_per)),)
            )
        return EventGroup(table)

    def get_depth(self, group: EventGroup) -> HistoryDepth:
        """Return the median extent of a row's history in `group`."""
        if group not in self._depths:
            probes = [Aggregation(name, group) for name in ("events", "since_last", "since_first")]
            values = self.compute_values(self.build_step({"": probes}), self.sample)
            known = values[:, values[0] > 0]
            medians = np.median(known, axis=1) if known.size else np.zeros(3)
            self._depths[group] = HistoryDepth(known.shape[1] / len(self.sample), *map(float, medians))
        return self._depths[group]

    def get_time_windows(self, group: EventGroup) -> list[Window]:
        """Return the time windows that suit `group`: none if its table is undated."""
        if not self.database.is_dated(group.table):
            return []
        records = [self.database.get_table(table) for table in self.database.get_lineage(group.table)]
        has_dates = any(
            column.name == stored_table.time and column.role == "time"
            for stored_table in records
            for column in stored_table.types
        )
        return self.get_depth(group).get_time_windows(DURATION_WINDOWS if has_dates else NUMERIC_WINDOWS)

    def get_columns(self, table: str) -> list[ColumnProfile]:
        """Return the profiles of the columns of `table` and its folded tables, without keys or times."""
        if table not in self._columns:
            database = self.database
            events = self.database.get_events(table)
            event_indices = self._sample_events(table)
            self._columns[table] = [
                self._profile_column(
                    ColumnRef(name, column.name), column.role, events.get_row_indices(name)[event_indices]
                )
                for name, join in database.joins.items()
                if database.get_owner(name) == table
                for column in database.get_table(name).types
                if column.name not in (*join.on, database.get_table(name).time)
            ]
        return self._columns[table]

    def _sample_events(self, table: str) -> Array:
        """Return indices of sampled events, excluding those that no example can see."""
        past = np.flatnonzero(self.database.get_events(table).times < self.horizon)
        return past[_sample_indices(len(past), SAMPLE_EVENT_COUNT)]

    def find_correlated_column(self, table: str, field: ColumnProfile) -> ColumnRef | None:
        """Return the numeric column whose difference from `field` varies least.

        Args:
            table: The table that has the columns.
            field: A numeric column.

        Returns:
            None if no difference varies much less than `field` itself.
        """
        events = self.database.get_events(table)
        event_indices = self._sample_events(table)

        def get_numbers(ref: ColumnRef) -> pd.Series:
            return pd.Series(
                self.database.get_column(ref).get_numbers(events.get_row_indices(ref.table)[event_indices])
            )

        own = get_numbers(field.ref)
        others = [other.ref for other in self.get_columns(table) if other.is_number and other != field]
        residual_stds = {ref: (own - get_numbers(ref)).std() for ref in others}
        close = [ref for ref in others if 0 < residual_stds[ref] < MAX_RESIDUAL_STD_RATIO * own.std()]
        return min(close, key=residual_stds.__getitem__, default=None)

    def _profile_column(self, ref: ColumnRef, role: str, indices: Array) -> ColumnProfile:
        values = self.database.get_column(ref)
        counts = pd.Series(values.get_numbers(indices)).value_counts()
        top = counts[counts >= MIN_VALUE_FRACTION * len(indices)] / len(indices)
        labels = (
            to_text(top.index.to_series()) if values.labels is None else values.labels[top.index.astype(int)]
        )
        has_missing = counts.sum() < (1 - MIN_VALUE_FRACTION) * len(indices)
        is_non_negative = not (counts.index < 0).any()
        return ColumnProfile(
            ref, role, len(counts), dict(zip(labels, top, strict=True)), has_missing, is_non_negative
        )

    def find_match_links(self, table: str) -> list[Link]:
        """Return a link for each category that `table` shares with rows or their attributes."""
        row_categories = [ColumnRef(MAIN_TABLE, name) for name in self.examples.named("category")]
        row_categories += [
            field.ref
            for name in self.attribute_tables
            for field in self.get_columns(name)
            if field.is_category
        ]
        used = {
            link.row for link in get_links(self.database, self.get_base_group(table))
        } | self._find_finer_keys(table)
        fields = {field.ref.column: field.ref for field in self.get_columns(table)[::-1] if field.is_category}
        return [
            Link(fields[ref.column], ref)
            for ref in row_categories
            if ref.column in fields and ref not in used
        ]

    def _find_finer_keys(self, table: str) -> set[ColumnRef]:
        """Return the higher-cardinality keys on which the file of `table` is also joined."""
        joins = self.database.joins
        same_file_tables = [
            name for name in self.tables if joins[name].file == joins[table].file and len(joins[name].on) == 1
        ]
        finer = [
            name for name in same_file_tables if self._count_entities(name) > self._count_entities(table)
        ]
        return (
            {self.database.get_key_links(name)[0].row for name in finer}
            if table in same_file_tables
            else set()
        )

    def _count_entities(self, table: str) -> int:
        return len(sort_events(self.database, EventGroup(table)).known)

    def find_peer_groups(self, table: str) -> list[EventGroup]:
        """Return groups of the events in `table` of entities that share a category with the row."""
        if (self.examples.task.time_per and self.database.is_dated(table)) or self.database.is_partial(table):
            return []
        key = [link.row for link in self.database.get_key_links(table)]
        direct = {name: join.on for name, join in self.database.joins.items() if join.parent == MAIN_TABLE}
        siblings = [
            name
            for name in self.attribute_tables
            if [ColumnRef(MAIN_TABLE, on) for on in direct.get(name, ())] == key
        ]
        fields = [
            field for name in (table, *siblings) for field in self.get_columns(name) if field.is_category
        ]
        shared = [
            field.ref
            for field in fields
            if field.level_count > 1
            and (
                field.level_count <= self._count_entities(table) / MIN_PEER_COUNT
                or self._has_peers(table, field.ref)
            )
        ]
        matched = {link.event: link for link in self.find_match_links(table)}
        return [
            EventGroup(table, match=(matched.get(ref, Link(ref, ref)),), is_pooled=True) for ref in shared
        ]

    def _has_peers(self, table: str, ref: ColumnRef) -> bool:
        """Return whether a typical value of `ref` occurs with several keys of `table`, as a race does."""
        if self.database.get_owner(ref.table) != table:
            return False
        events = self.database.get_events(table)
        indices = self._sample_events(table)
        columns = [ref, *(link.event for link in self.database.get_key_links(table))]
        values = [
            self.database.get_column(column).get_numbers(events.get_row_indices(column.table)[indices])
            for column in columns
        ]
        return (
            pd.DataFrame(np.transpose(values)).drop_duplicates()[0].value_counts().median() >= MIN_PEER_COUNT
        )

    def find_lookup_groups(self, table: str) -> list[EventGroup]:
        """Return groups of the dated tables under `table`, keyed by each row's latest event in `table`."""
        if self.examples.task.time_per or self.database.is_partial(table):
            return []
        return [
            EventGroup(
                name,
                match=tuple(Link(ColumnRef(name, on), ColumnRef(join.parent, on)) for on in join.on),
                is_pooled=True,
            )
            for name, join in self.database.joins.items()
            if join.kind == "folded"
            and self.database.get_owner(name) == table
            and self.database.is_dated(name)
        ]


def _sample_indices(count: int, max_count: int) -> Array:
    return np.sort(np.random.default_rng(0).choice(count, min(count, max_count), replace=False))
