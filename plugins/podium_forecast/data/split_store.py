"""A store that adds observations in time proportional to the latest steps, not to the whole history."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, Self, override

import numpy as np

from podium.arrays import Array, Rows, RowsView, concatenate_rows, take_rows
from podium.segmented_table import SegmentedTable
from podium_forecast.data.panel import Panel, check_cell_count
from podium_forecast.data.series_store import IS_TOTAL, SERIES, STEP_RANGE, SeriesStore
from podium_forecast.data.split_panel import SplitPanel
from podium_forecast.data.summary import ObservationSummary
from podium_forecast.data.totals import MAX_CARRIED_STEPS, replace_totals, update_totals
from podium_table.history.timeline import Timeline

_SHARED_CACHES = (
    "series_keys",
    "spellings",
    "table_panels",
    "_index_by_name",
    "_issue_index",
    "_future_values",
)
"""The cached properties of a `SeriesStore` that do not read its observations."""


@dataclass(frozen=True)
class _Head:
    """The steps of `store` before `split_step`, with the statistics from which the later steps continue."""

    store: SeriesStore
    max_split_step: int
    _member_counts: dict[str, Array] = field(default_factory=dict)

    @cached_property
    def split_step(self) -> int:
        """At most the last observed step, which more series may yet reach."""
        return min(self.max_split_step, int(self.store.observed_steps[-1]))

    def exclude_step(self, step: int) -> _Head:
        """Return a head that ends before `step`: this one, with its caches, if it is known to do so."""
        if step >= vars(self).get("split_step", self.max_split_step):
            return self
        return _Head(self.store, step)

    @cached_property
    def later_observations(self) -> Rows:
        """The stored observations from which the steps after the head are computed."""
        first_step = self.split_step - MAX_CARRIED_STEPS * (IS_TOTAL in self.store.attributes)
        return take_rows(self.store.observations, np.flatnonzero(self.store.steps >= first_step))

    @cached_property
    def moments(self) -> Array:
        return self.store.targets.compute_moments(self.split_step)

    @cached_property
    def step_timeline(self) -> Timeline:
        """The steps of the store's `completion_index`, in place of their times."""
        timeline, steps = self.store.completion_index
        return Timeline(timeline.offsets, steps)

    def get_member_counts(self, name: str) -> Array:
        """Return the most series observed at one step, [groups + 1, targets], by the attribute `name`."""
        if name not in self._member_counts:
            codes = self.store.get_group_codes(name, np.arange(len(self.store.names)))
            self._member_counts[name] = self.store.targets.count_most_members(codes, self.split_step)
        return self._member_counts[name]


class SplitStore(SeriesStore):
    """A store with recent observations. It indexes only the steps from the earliest of those on.

    Requests read the earlier steps from the indices of the original store. Anything else that reads
    `observations` gets all rows, in time proportional to their number.

    Args:
        source: Gives the fields other than `observations`.
        head: The original store and the split.
        recent: The added observations, as one set of rows or none.
        summary: The summary of all observations.
    """

    def __init__(
        self, source: SeriesStore, head: _Head, recent: list[Rows], summary: ObservationSummary
    ) -> None:
        names = (field.name for field in fields(SeriesStore) if field.name != "observations")
        vars(self).update({name: getattr(source, name) for name in names})
        vars(self).update({name: vars(source)[name] for name in _SHARED_CACHES if name in vars(source)})
        vars(self)["summary"] = summary
        self._head = head
        self._recent = recent

    @classmethod
    def from_store(cls, store: SeriesStore) -> SplitStore:
        """Return an equal store that takes observations without reading the stored ones."""
        if isinstance(store, SplitStore):
            return store
        return cls(store, _Head(store, STEP_RANGE), [], store.summary)

    @override
    def replace_fields(self, **changes: Any) -> Self:
        store = type(self)(self, self._head, self._recent, self.summary)
        for name in _SHARED_CACHES:
            vars(store).pop(name, None)
        vars(store).update(changes)
        return store

    @override
    def add_observations(self, rows: Rows) -> Self:
        times = rows[self.config.time.name]
        steps = self.config.grid.to_steps(times)
        summary = self.summary.add_observations(rows[SERIES], steps, times, self.list_parents())
        check_cell_count(summary.row_count, summary.lengths)
        head = self._head.exclude_step(int(steps.min()))
        return type(self)(self, head, [concatenate_rows([*self._recent, rows])], summary)

    @override
    def get_valid_time(self) -> float:
        return self._head.store.get_valid_time()

    def merge_observations(self) -> SeriesStore:
        """Return an equal store without a split."""
        return self._build_store(self.observations, self.future_covariates)

    @cached_property
    def observations(self) -> RowsView:
        """The stored and the recent observations."""
        stored = self._head.store.observations
        if not self._recent:
            return stored
        transform = partial(replace_totals, self._build_store({}, {}))
        return SegmentedTable.from_rows(stored).add_rows(self._recent[0], transform)

    @cached_property
    @override
    def panel(self) -> Panel:
        return SplitPanel(self._head.store.panel, self._tail.panel, self._head.split_step)

    @cached_property
    @override
    def targets(self) -> Panel:
        head = self._head
        return SplitPanel(
            head.store.targets, self._tail.targets, head.split_step, partial(getattr, head, "moments")
        )

    @cached_property
    @override
    def covariates(self) -> Panel:
        return SplitPanel(self._head.store.covariates, self._tail.covariates, self._head.split_step)

    @cached_property
    @override
    def first_target_times(self) -> Array:
        return np.minimum(
            self._head.store.first_target_times[self._head_series], self._tail.first_target_times
        )

    @cached_property
    @override
    def launch_steps(self) -> Array:
        steps = self._head.store.launch_steps[:, self._head_series]
        return np.where(steps < self._head.split_step, steps, self._tail.launch_steps)

    @override
    def compute_group_means(self, name: str) -> Panel:
        head = self._head
        codes = self.get_group_codes(name, np.arange(len(self.names)))
        means = self._tail.targets.average_by_group(codes, head.get_member_counts(name))
        return SplitPanel(head.store.get_group_means(name), means, head.split_step)

    @override
    def find_last_steps(self, timeline_ids: Array, cutoffs: Array) -> tuple[Array, Array]:
        timeline, steps = self._head.store.completion_index
        completed = timeline.before(timeline_ids, cutoffs)
        in_head = self._head.step_timeline.before(timeline_ids, np.full(len(cutoffs), self._head.split_step))
        stops = np.minimum(completed.stop, in_head.stop)
        tail_steps, is_in_tail = self._tail.find_last_steps(timeline_ids, cutoffs)
        # After a DST transition, a step of the head may be complete later than one of the tail.
        is_in_tail &= stops == in_head.stop
        return np.where(is_in_tail, tail_steps, steps[stops - 1]), is_in_tail | (stops > completed.start)

    @cached_property
    def _tail(self) -> SeriesStore:
        """A store of the steps from the split on."""
        rows = concatenate_rows([self._head.later_observations, *self._recent])
        store = update_totals(self._build_store(rows, {}))
        if IS_TOTAL not in self.attributes:
            return store
        return replace(
            store, observations=take_rows(store.observations, store.steps >= self._head.split_step)
        )

    @cached_property
    def _head_series(self) -> Array:
        """[series + 1] Each series' index in the head, or -1."""
        series = np.arange(len(self.names) + 1)
        return np.where(series < len(self._head.store.names), series, -1)

    def _build_store(self, observations: RowsView, future_covariates: RowsView) -> SeriesStore:
        return SeriesStore(
            self.config, self.names, self.attributes, observations, future_covariates, self.known_tables
        )
