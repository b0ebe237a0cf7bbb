"""The stored data of a forecast: observations, covariates issued in advance, and static attributes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, RowsView, concatenate_rows, take_rows
from podium.schema import ColumnType
from podium_forecast.data.config import ForecastConfig
from podium_forecast.data.keys import KeySpellings
from podium_forecast.data.known_tables import KnownTable, TablePanel
from podium_forecast.data.nan_statistics import replace_infinities
from podium_forecast.data.panel import Panel
from podium_forecast.data.summary import ObservationSummary
from podium_table.history.timeline import Timeline

SERIES = "$series"
"""The column of series indices."""
ISSUED = "$issued"
"""The column with the time from which a row of future covariates is known."""
DONOR = "$donor"
"""The attribute with the series whose history a series uses until it has an observation, or -1."""
IS_TOTAL = "$is_total"
"""The attribute that marks the sums of other series, in a task with `totals`."""
PARENT_PREFIX = "$total_"
"""The prefix of the attributes with each series' total at one level, or -1."""
CODE = "code({})"
"""The name pattern of an attribute that holds category codes."""
SEPARATOR = "\x1f"
STEP_RANGE = 1 << 40
"""More steps than any grid has, so that a series and a step pack into one integer."""


def factorize_series(rows: Rows, keys: list[ColumnType], row_count: int) -> tuple[Array, Array]:
    """Find the distinct series among some rows.

    Args:
        rows: Columns of shape [row_count].
        keys: The key columns. Without any, all rows are one series.
        row_count: The number of rows.

    Returns:
        [series] names, each the concatenation of its keys and `SEPARATOR`s, and [row_count] indices in them.
    """
    indices = np.zeros(row_count, np.int64)
    names = np.array([""], object)
    for key in keys:
        codes, values = pd.factorize(rows[key.name])
        indices, pairs = pd.factorize(indices * len(values) + codes)
        names = names[pairs // len(values)] + values[pairs % len(values)] + SEPARATOR
    return names, indices


@dataclass(frozen=True)
class SeriesStore:
    """All series' data, with lazily built indices.

    Attributes:
        config: The column roles and feature settings.
        names: [series] Names from `factorize_series`. A series index refers to this array.
        attributes: Static numbers and neighbors' indices, for the series that were known in training.
        observations: The column `SERIES`, and the untransformed observation columns except the keys.
        future_covariates: The columns `SERIES` and `ISSUED`, the time and the covariates; or no columns.
        known_tables: The rows of each of `config.known_tables`, by its name.
    """

    config: ForecastConfig
    names: Array
    attributes: Rows
    observations: RowsView
    future_covariates: RowsView
    known_tables: dict[str, RowsView] = field(default_factory=dict)

    def replace_fields(self, **changes: Any) -> Self:
        """Return a copy with `changes` to fields other than `observations`."""
        return replace(self, **changes)

    def add_observations(self, rows: Rows) -> Self:
        """Return a copy with `rows`, which have the columns of `observations`, after those.

        Raises:
            InputError: If a panel cannot hold the resulting time range.
        """
        store = replace(self, observations=concatenate_rows([self.observations, rows]))
        _ = store.panel
        return store

    def replace_config(self, **changes: Any) -> Self:
        """Return a copy with `changes` to `config`. It shares the built panels, so those must stay valid."""
        store = self.replace_fields(config=self.config.model_copy(update=changes))
        vars(store).update({name: value for name, value in vars(self).items() if name != "config"})
        return store

    def replace_known_tables(self, tables: list[KnownTable], rows: Mapping[str, RowsView]) -> Self:
        """Return a copy with those of `tables` that have a covariate, and their columns of `rows`."""
        tables = [table for table in tables if table.covariate_names]
        store = self.replace_config(known_tables=tables)
        vars(store).pop("table_panels", None)
        vars(store)["known_tables"] = {
            table.name: {column.name: rows[table.name][column.name] for column in table.stored_columns}
            for table in tables
        }
        return store

    def find_series_indices(self, rows: Rows) -> Array:
        """Return the [N] series index of each of `rows`, or -1 for an unknown series."""
        rows = self.spellings.canonicalize(rows)
        names, indices = factorize_series(rows, self.config.keys, len(rows[self.config.time.name]))
        return np.array([self._index_by_name.get(name, -1) for name in names], np.int64)[indices]

    def get_valid_time(self) -> float:
        """Return the time of some observation."""
        return float(self.observations[self.config.time.name][0])

    def get_key_columns(self, series: Array) -> Rows:
        """Return the key columns of [N] `series` indices."""
        return take_rows(self.series_keys, series)

    @cached_property
    def series_keys(self) -> Rows:
        """The key columns of all series, each [series]."""
        keys = np.array([name.split(SEPARATOR) for name in self.names], object)
        return {key.name: keys[:, index] for index, key in enumerate(self.config.keys)}

    @cached_property
    def spellings(self) -> KeySpellings:
        """The canonical spellings of the known series' keys."""
        return KeySpellings(self.config.key_matching).extend(self.series_keys)

    @cached_property
    def first_target_times(self) -> Array:
        """[series + 1] The time of each series' first observed target; infinity if it has none."""
        series = self.observations[SERIES][self.has_target]
        times = np.full(len(self.names) + 1, np.inf)
        np.minimum.at(times, series, self.observations[self.config.time.name][self.has_target])
        return times

    def find_history_series(self, series: Array, cutoffs: Array) -> Array:
        """Return each of [N] `series`, or its donor if it has no observation before its `cutoffs`."""
        if DONOR not in self.attributes:
            return series
        donors = self.get_attribute(DONOR, series, -1)
        return np.where((donors >= 0) & (self.first_target_times[series] >= cutoffs), donors, series)

    def get_attribute(self, name: str, series: Array, default: float = np.nan) -> Array:
        """Return attribute `name` of [N] `series`, with `default` for those unknown in training."""
        values = self.attributes[name]
        return np.where((series >= 0) & (series < len(values)), values.take(series, mode="clip"), default)

    @cached_property
    def steps(self) -> Array:
        """[observations] Each observation's step."""
        return self.config.grid.to_steps(self.observations[self.config.time.name])

    @cached_property
    def summary(self) -> ObservationSummary:
        """The statistics that new observations are checked against. A bundle stores them."""
        rows = self.observations
        return ObservationSummary.create_empty().add_observations(
            rows[SERIES], self.steps, rows[self.config.time.name], self.list_parents()
        )

    @cached_property
    def panel(self) -> Panel:
        """The transformed targets, followed by the transformed past covariates."""
        columns = self.config.targets + self.config.past_covariates
        values = [
            box_cox.transform(replace_infinities(self.observations[column.name]))
            for column, box_cox in zip(columns, self.config.transforms, strict=True)
        ]
        return self._build_panel(np.array(values))

    @cached_property
    def targets(self) -> Panel:
        """The transformed targets."""
        return self.panel.select_channels(slice(len(self.config.targets)))

    @cached_property
    def covariates(self) -> Panel:
        """The numeric covariates of the observations."""
        return self._build_panel(self.config.compute_covariate_values(self.observations))

    @cached_property
    def table_panels(self) -> list[TablePanel]:
        """The covariates of each of `config.known_tables`."""
        panels = (
            TablePanel.from_rows(table, self.known_tables[table.name], self.config.grid, self.series_keys)
            for table in self.config.known_tables
        )
        return [panel.add_total_means(self.list_parents()) for panel in panels]

    def list_parents(self) -> list[Array]:
        """Return, for each level of `totals`, the [series] index of each series' total, or -1."""
        series = np.arange(len(self.names))
        return [self.get_attribute(x, series, -1) for x in self.attributes if x.startswith(PARENT_PREFIX)]

    def sum_observations(self, groups: Array) -> Panel:
        """Return the sums of the untransformed targets, by the [series] `groups` (-1 for none)."""
        values = np.array([self.observations[target.name] for target in self.config.targets])
        return self._build_panel(replace_infinities(values)).sum_by_group(groups)[0]

    def get_group_codes(self, name: str, series: Array) -> Array:
        """Return the [N] code of each of `series` in the categorical attribute `name`, or -1."""
        codes = self.get_attribute(CODE.format(name), series, -1).astype(np.int64)
        return np.where(self.is_total(series), -1, codes)

    def is_total(self, series: Array) -> Array:
        """Return whether each of [N] `series` is a sum of other series."""
        if IS_TOTAL not in self.attributes:
            return np.zeros(len(series), bool)
        return self.get_attribute(IS_TOTAL, series, False)

    def get_group_means(self, name: str) -> Panel:
        """Return `compute_group_means(name)`, which is cached."""
        if name not in self._group_means:
            self._group_means[name] = self.compute_group_means(name)
        return self._group_means[name]

    def compute_group_means(self, name: str) -> Panel:
        """Return the mean of the transformed targets for each value of the categorical attribute `name`."""
        return self.targets.average_by_group(self.get_group_codes(name, np.arange(len(self.names))))

    @cached_property
    def _group_means(self) -> dict[str, Panel]:
        return {}

    @cached_property
    def launch_steps(self) -> Array:
        """[targets, series + 1] The step of each series' first non-zero value, or `STEP_RANGE`."""
        steps = np.full((len(self.config.targets), len(self.names) + 1), STEP_RANGE)
        panel = self.targets
        for target_steps, values, box_cox in zip(steps, panel.values, self.config.transforms, strict=False):
            cells = np.append(np.flatnonzero(abs(values - box_cox.transform(np.zeros(1))) > 0), len(values))
            positions = cells[np.searchsorted(cells, panel.offsets)] - panel.offsets
            np.copyto(target_steps, panel.first_steps + positions, where=positions < panel.lengths)
        return steps

    @cached_property
    def has_target(self) -> Array:
        """[observations] Whether each has a target value. A row may hold only covariates."""
        return np.isfinite([self.observations[target.name] for target in self.config.targets]).any(axis=0)

    @cached_property
    def observed_steps(self) -> Array:
        """The distinct steps at which a target is observed, ascending."""
        return np.sort(pd.unique(self.steps[self.has_target]))

    def find_anchors(self, series: Array, cutoffs: Array) -> Array:
        """Find the step after the last one observed before each cut-off. Features read only earlier steps.

        With an `origin` column all series share one timeline. Otherwise each is forecast from its own end.

        Args:
            series: [N] Series indices.
            cutoffs: [N] Values of the time column.

        Returns:
            [N] Steps.
        """
        timeline_ids = self._get_timeline_ids(self.find_history_series(series, cutoffs))
        last_steps, is_found = self.find_last_steps(timeline_ids, cutoffs)
        return np.where(is_found, last_steps + 1, self.config.grid.to_steps(cutoffs) - 1)

    def find_last_steps(self, timeline_ids: Array, cutoffs: Array) -> tuple[Array, Array]:
        """Return the last step of [N] `timeline_ids` that is complete by `cutoffs`, and whether any is."""
        timeline, steps = self.completion_index
        last = timeline.before(timeline_ids, cutoffs).positions(1)[:, 0]
        return steps[last], last >= 0

    def read_future_covariates(self, series: Array, steps: Array, cutoffs: Array) -> Array:
        """Read the latest covariates that were issued at or before each cut-off.

        Args:
            series: [N] Series indices.
            steps: [N] The steps that the covariates describe.
            cutoffs: [N] Values of the time column.

        Returns:
            [covariates, N] Values, with NaN where none was issued.
        """
        return self._future_values[:, self.find_future_rows(series, steps, cutoffs)]

    def find_future_rows(self, series: Array, steps: Array, cutoffs: Array) -> Array:
        """Return the [N] indices in `future_covariates` that `read_future_covariates` reads, or -1."""
        cells, timeline, order = self._issue_index
        cell_indices = cells.get_indexer(series * STEP_RANGE + steps)
        return order[timeline.before(cell_indices, np.nextafter(cutoffs, np.inf)).positions(1)[:, 0]]

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def _build_panel(self, values: Array) -> Panel:
        return Panel.from_observations(len(self.names), self.observations[SERIES], self.steps, values)

    def _get_timeline_ids(self, series: Array) -> Array:
        return np.zeros_like(series) if self.config.origin else series

    @cached_property
    def completion_index(self) -> tuple[Timeline, Array]:
        """The time of each step's last observation, which may be after the step's own time; and the steps."""
        times = self.observations[self.config.time.name][self.has_target]
        timeline_ids = self._get_timeline_ids(self.observations[SERIES][self.has_target])
        steps = self.steps[self.has_target]
        panel = Panel.from_observations(int(timeline_ids.max()) + 1, timeline_ids, steps, times[None])
        np.maximum.at(panel.values[0], panel.find_cells(timeline_ids, steps), times)
        cells = np.flatnonzero(~np.isnan(panel.values[0]))
        completed = panel.values[0, cells]
        if self.config.grid.clock.zone:
            # A DST transition repeats local steps, so a step may be complete after a later one.
            completed = pd.Series(completed).groupby(panel.series[cells]).cummax().to_numpy()
        return Timeline(np.searchsorted(cells, panel.offsets), completed), panel.steps[cells]

    @cached_property
    def _issue_index(self) -> tuple[pd.Index, Timeline, Array]:
        """The packed cells that have future covariates, their issue times, and the rows in that order."""
        rows = self.future_covariates
        steps = self.config.grid.to_steps(rows[self.config.time.name])
        codes, cells = pd.factorize(rows[SERIES] * STEP_RANGE + steps)
        timeline, order = Timeline.of(codes, rows[ISSUED])
        return pd.Index(cells), timeline, np.append(order, -1)

    @cached_property
    def _future_values(self) -> Array:
        values = self.config.compute_covariate_values(self.future_covariates)
        return np.pad(values, ((0, 0), (0, 1)), constant_values=np.nan)
