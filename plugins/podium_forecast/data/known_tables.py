"""Dated side tables whose rows are known in advance, such as promotions, prices and holidays."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, RowsView
from podium.schema import ColumnType
from podium.state import StoredModel, stored_as
from podium_forecast.data.nan_statistics import fill_nan, nanmean, replace_infinities
from podium_forecast.data.panel import Panel
from podium_forecast.data.time_grid import TimeGrid

BATCH_CELLS = 1 << 20


class KnownTable(StoredModel):
    """The layout of a side table that is read at each forecast's own step.

    Attributes:
        name: The table's name in the task.
        keys: Its join columns, which are some of the series keys.
        time: Its column with the time that each row describes.
        columns: The columns that become covariates.
        levels: For each categorical column, the values that get an indicator.
        is_sparse: Whether a step without a row has zeros. Otherwise it has the values of the previous row.
        carried_names: The covariates of a sparse table that keep the previous row's value, such as prices.
        averages_totals: Whether a total that matches no key gets the means of its series' covariates.
    """

    name: Annotated[str, stored_as("name")]
    keys: Annotated[list[ColumnType], stored_as("keys")]
    time: Annotated[ColumnType, stored_as("time")]
    columns: Annotated[list[ColumnType], stored_as("columns")]
    levels: Annotated[dict[str, list[str]], stored_as("levels")]
    is_sparse: Annotated[bool, stored_as("is_sparse")]
    carried_names: Annotated[list[str], stored_as("carried_names")] = []
    averages_totals: Annotated[bool, stored_as("averages_totals")] = False

    @property
    def stored_columns(self) -> list[ColumnType]:
        """The columns that the bundle stores, and that a refresh must have."""
        return [*self.keys, self.time, *self.columns]

    @property
    def covariate_names(self) -> list[str]:
        """The name of each numeric covariate, in the order of `TablePanel.read_covariates`."""
        names = [
            column.name + suffix
            for column in self.columns
            for suffix in ([""] if column.is_numeric else [f"={x}" for x in self.levels[column.name]])
        ]
        return [f"{self.name}.{name}" for name in names] + [f"has_row({self.name})"] * self.is_sparse

    def encode_rows(self, rows: RowsView) -> Iterator[Array]:
        """Yield the [N] values of each of `covariate_names`, for N `rows` of the table."""
        for column in self.columns:
            if column.is_numeric:
                yield replace_infinities(rows[column.name])
            else:
                yield from (rows[column.name] == level for level in self.levels[column.name])
        if self.is_sparse:
            yield np.ones(len(rows[self.time.name]))


def match_key_groups(
    keys: list[ColumnType], rows: RowsView, row_count: int, series_keys: Rows
) -> tuple[Array, Array]:
    """Number the distinct keys of a side table.

    Args:
        keys: The join columns. Without any, all rows and series are in group 0.
        rows: The table's columns, each [row_count].
        row_count: The number of rows.
        series_keys: The key columns of all series, each [series].

    Returns:
        The [row_count] group of each row, and the [series + 1] group of each series, or -1 for none. Without
        `keys` the second array has one entry, so read it with `take(series, mode="wrap")`.
    """
    if not keys:
        return np.zeros(row_count, np.int64), np.zeros(1, np.int64)
    row_groups, groups = pd.MultiIndex.from_arrays([rows[key.name] for key in keys]).factorize()
    series_groups = groups.get_indexer(pd.MultiIndex.from_arrays([series_keys[key.name] for key in keys]))
    return row_groups, np.append(series_groups, -1)


@dataclass(frozen=True)
class TablePanel:
    """A `KnownTable`'s covariates, indexed by series and step.

    Attributes:
        table: The layout.
        panel: A series for each distinct key of the table.
        series_groups: Each forecast series' index in `panel`, from `match_key_groups`.
        total_means: The covariates of the totals that match no key, by series index, at every step from one
            before the table's first to one after its last.
    """

    table: KnownTable
    panel: Panel
    series_groups: Array
    total_means: Panel | None = None

    @classmethod
    def from_rows(cls, table: KnownTable, rows: RowsView, grid: TimeGrid, series_keys: Rows) -> Self:
        """Index the `rows` of `table`. Several rows of one step give their maximum in each covariate."""
        steps = grid.to_steps(rows[table.time.name])
        groups, series_groups = match_key_groups(table.keys, rows, len(steps), series_keys)
        values = pd.DataFrame(dict(enumerate(table.encode_rows(rows))), dtype=float)
        cells = values.groupby([groups, steps], sort=False).max()
        cell_groups, cell_steps = (cells.index.get_level_values(level).to_numpy() for level in (0, 1))
        panel = Panel.from_observations(int(groups.max()) + 1, cell_groups, cell_steps, cells.to_numpy().T)
        return cls(table, panel, series_groups)

    def add_total_means(self, levels: list[Array]) -> Self:
        """Return a copy with `total_means`. `levels` has the [series] index of each one's total, or -1."""
        from scipy import sparse

        if not (levels and self.table.keys and self.table.averages_totals):
            return self
        parents = np.concatenate(levels)
        members = np.arange(len(parents)) % len(levels[0])
        is_averaged = (parents >= 0) & (self.series_groups[parents] < 0)
        totals, total_indices = np.unique(parents[is_averaged], return_inverse=True)
        if not len(totals):
            return self
        # Series that share a key have the same covariates, so one of them is read for all.
        members = members[is_averaged]
        _, first, key_indices = np.unique(self.series_groups[members], return_index=True, return_inverse=True)
        counts = sparse.csr_array((np.ones(len(members)), (total_indices, key_indices)))
        steps = np.arange(self.panel.steps.min() - 1, self.panel.steps.max() + 2)
        means = []
        for batch in np.array_split(steps, min(len(steps) * len(first) // BATCH_CELLS + 1, len(steps))):
            values = self.read_covariates(members[first, None], batch)
            with np.errstate(invalid="ignore"):
                means.append([counts @ fill_nan(x, 0) / (counts @ ~np.isnan(x)) for x in values])
        values = np.concatenate(means, axis=2).reshape(len(means[0]), -1)
        cells = totals.repeat(len(steps)), np.tile(steps, len(totals))
        return replace(self, total_means=Panel.from_observations(len(self.series_groups) - 1, *cells, values))

    def compute_autocorrelations(self) -> Array:
        """Return each covariate's correlation with its previous step, from the variances of both."""
        values = self.panel.values
        differences = np.diff(values)[:, :-1][:, np.diff(self.panel.series) == 0]
        variances = nanmean((values - nanmean(values)[:, None]) ** 2)
        return 1 - nanmean(differences**2) / np.where(variances > 0, 2 * variances, np.nan)

    def read_covariates(self, series: Array, steps: Array) -> Array:
        """Return [covariates, *shape] values, for `series` and `steps` that broadcast to `shape`."""
        values = self._read_key_groups(self.series_groups.take(series, mode="wrap"), steps)
        if (means := self.total_means) is None:
            return values
        return fill_nan(means.read_values(series, steps.clip(means.steps[0], means.steps[-1])), values)

    def _read_key_groups(self, groups: Array, steps: Array) -> Array:
        if not self.table.is_sparse:
            return self.panel.read_last_before(groups, steps + 1)
        values = fill_nan(self.panel.read_values(groups, steps), 0)
        if self.table.carried_names:
            is_carried = np.isin(self.table.covariate_names, self.table.carried_names)
            values[is_carried] = self.panel.read_last_before(groups, steps + 1)[is_carried]
        return values
