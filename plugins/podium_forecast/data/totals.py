"""Totals by attribute, which are stored and forecast as further series."""

from dataclasses import replace

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, concatenate_rows, take_rows
from podium.errors import InputError, suggest_name
from podium.parsing import to_text
from podium_forecast.data.config import ForecastConfig
from podium_forecast.data.nan_statistics import replace_infinities
from podium_forecast.data.panel import Panel
from podium_forecast.data.series_store import IS_TOTAL, ISSUED, PARENT_PREFIX, SEPARATOR, SERIES, SeriesStore
from podium_forecast.task import ForecastTask

ALL = "*"
"""The value of a key that a total sums over."""
IS_REQUESTED = "$is_requested"
"""The attribute that marks the series whose forecasts sum to the totals."""
MAX_CARRIED_STEPS = 7
"""A series counts in its totals at its last value for this many missing steps, and then as 0."""


def find_ongoing_series(rows: Rows, config: ForecastConfig) -> Array:
    """Return the indices of the series in the observations `rows` that count in the latest totals."""
    has_target = np.isfinite([rows[target.name] for target in config.targets]).any(axis=0)
    steps = config.grid.to_steps(rows[config.time.name][has_target])
    return pd.unique(rows[SERIES][has_target][steps >= steps.max() - MAX_CARRIED_STEPS])


def add_total_series(
    task: ForecastTask, table: pd.DataFrame, train_count: int, test_names: Array, ongoing_names: Array
) -> tuple[pd.DataFrame, Rows]:
    """Add a series for each distinct value of each level in `task.totals`.

    Args:
        task: The task.
        table: The keys and attributes of all series by name, those of `train` first.
        train_count: The number of series in `train`.
        test_names: The names of the series in `test`. The totals sum these.
        ongoing_names: The names of the series that have not ended. The totals sum these if `test_names`
            is empty or has only totals.

    Returns:
        The table with the totals last, and the [series] attributes that describe the hierarchy.

    Raises:
        InputError: If a level is invalid, `train` has a total, or `test` has an unknown one.
    """
    for level in task.totals:
        _check_level(task, level, table)
    prefixes = tuple(f"{name}=" for level in task.totals for name in level if name not in task.series)
    is_total = np.any(
        [table[key].eq(ALL) | table[key].str.startswith(prefixes) for key in task.series], axis=0
    )
    named_totals = table.index[is_total]
    if is_total[:train_count].any():
        raise InputError(
            f"`train` has the series {_format_name(named_totals[0])}, which is the name of a total. "
            "Remove its rows: `totals` computes them."
        )
    table = table[~is_total]
    levels = [_describe_totals(task, level, table) for level in task.totals]
    extended = pd.concat([table, *levels])
    extended = extended[~extended.index.duplicated()]
    for name in named_totals.difference(extended.index)[:1]:
        raise InputError(
            f"`test` has the total {_format_name(name)}, which `totals` = {task.totals} does not give. "
            f"Name one such as {_format_name(extended.index[-1])}."
        )
    is_ongoing = table.index.isin(ongoing_names)
    is_listed = table.index.isin(test_names)
    is_requested = is_listed if is_listed.any() else is_ongoing
    total_count = len(extended) - len(table)
    attributes = {
        IS_TOTAL: np.arange(len(extended)) >= len(table),
        IS_REQUESTED: np.pad(is_requested, (0, total_count)),
    }
    for index, level_table in enumerate(levels):
        parents = extended.index.get_indexer(level_table.index)
        # MinT would divide an unrequested series' part of the total among the requested ones.
        parents[is_ongoing & ~is_requested & np.isin(parents, parents[is_requested])] = -1
        attributes[f"{PARENT_PREFIX}{index}"] = np.pad(parents, (0, total_count), constant_values=-1)
    return extended, attributes


def _check_level(task: ForecastTask, level: list[str], table: pd.DataFrame) -> None:
    for name in level:
        if name not in table:
            raise InputError(
                f"`totals`: {name!r} is not a series key or a column that is constant within each series. "
                f"{suggest_name(name, table.columns)}"
            )
    if set(task.series) <= set(level):
        raise InputError(
            f"`totals`: {level} has every key of `series` = {task.series}, so it sums nothing. Remove a key."
        )


def _describe_totals(task: ForecastTask, level: list[str], table: pd.DataFrame) -> pd.DataFrame:
    """Return the keys and attributes of each series' total at `level`, indexed by the total's name."""
    summed_keys = [key for key in task.series if key not in level]
    totals = table[level].assign(**dict.fromkeys(summed_keys, ALL))
    if labels := [f"{name}=" + to_text(table[name]) for name in sorted(level) if name not in task.series]:
        totals[summed_keys[0]] = [";".join(parts) for parts in zip(*labels, strict=True)]
    return totals.set_axis([SEPARATOR.join([*keys, ""]) for keys in totals[task.series].to_numpy()])


def _format_name(name: str) -> str:
    return repr(name.split(SEPARATOR)[:-1])


def update_totals(store: SeriesStore) -> SeriesStore:
    """Return `store` with the observations and future covariates of its totals computed again."""
    if IS_TOTAL not in store.attributes:
        return store
    observations, future_covariates = (
        take_rows(rows, ~store.is_total(rows[SERIES])) if rows else {}
        for rows in (store.observations, store.future_covariates)
    )
    store = replace(store, observations=observations, future_covariates=future_covariates)
    return replace(
        store,
        observations=_append_totals(observations, _sum_observations(store)),
        future_covariates=future_covariates and _append_totals(future_covariates, _average_covariates(store)),
    )


def replace_totals(store: SeriesStore, observations: Rows) -> Rows:
    """Return `observations` of the series of `store`, with the rows of the totals computed again."""
    return dict(
        update_totals(SeriesStore(store.config, store.names, store.attributes, observations, {})).observations
    )


def _append_totals(rows: Rows, levels: list[Rows]) -> Rows:
    """Append each of `levels` to `rows`. A total has no value in a categorical column."""
    blanks = [np.full(len(level[SERIES]), "", object) for level in levels]
    totals = [
        {name: level.get(name, blank) for name in rows} for level, blank in zip(levels, blanks, strict=True)
    ]
    return concatenate_rows([rows, *totals])


def _sum_observations(store: SeriesStore) -> list[Rows]:
    """Return each level's rows: the sums of the targets, and the means of the other numbers."""
    config = store.config
    rows = store.observations
    names = [name for name in rows if name not in (SERIES, config.time.name) and rows[name].dtype != object]
    values = replace_infinities(np.array([rows[name] for name in names]))
    observed = Panel.from_observations(len(store.names), rows[SERIES], store.steps, values)
    carried = observed.carry_forward(MAX_CARRIED_STEPS)
    is_target = np.isin(names, [target.name for target in config.targets])
    levels = []
    for parents in store.list_parents():
        totals, observed_counts = observed.sum_by_group(parents)
        cells = np.flatnonzero(observed_counts[is_target].any(axis=0))
        series, steps = totals.series[cells], totals.steps[cells]
        sums, counts = carried.sum_by_group(parents)
        cells = sums.find_cells(series, steps)
        values = sums.values[:, cells] / np.where(is_target[:, None], 1, counts[:, cells].clip(1))
        times = config.grid.compute_cutoffs(steps)
        levels.append({SERIES: series, config.time.name: times} | dict(zip(names, values, strict=True)))
    return levels


def _average_covariates(store: SeriesStore) -> list[Rows]:
    """Return each level's rows of future covariates: the means of those that were issued together."""
    index_names = [SERIES, ISSUED, store.config.time.name]
    table = pd.DataFrame(dict(store.future_covariates)).drop_duplicates(index_names, keep="last")
    levels = []
    for parents in store.list_parents():
        members = table.assign(**{SERIES: parents[table[SERIES]]})
        means = members[members[SERIES] >= 0].groupby(index_names).mean(numeric_only=True).reset_index()
        levels.append({name: column.to_numpy() for name, column in means.items()})
    return levels
