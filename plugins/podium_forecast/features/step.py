"""The step that converts requests to examples, and their scores to a forecast for each target."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self, override

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, count_rows
from podium.errors import InputError
from podium.schema import describe_source
from podium.segmented_table import SegmentedTable
from podium.state import StateDirectory
from podium.steps import Step
from podium_forecast.data.checks import check_times
from podium_forecast.data.config import ForecastConfig
from podium_forecast.data.nan_statistics import fill_nan
from podium_forecast.data.series_store import SeriesStore, factorize_series
from podium_forecast.data.split_store import SplitStore
from podium_forecast.data.summary import ObservationSummary
from podium_forecast.data.totals import replace_totals
from podium_forecast.data.updates import (
    append_future_covariates,
    append_known_rows,
    append_observations,
    convert_new_rows,
)
from podium_forecast.features.columns import ORIGIN, compute_example_columns, select_passthrough_columns
from podium_forecast.features.history_window import HistoryWindow, Origins


@dataclass(frozen=True)
class ForecastStep(Step):
    """Computes each request row's features from the stored history before its origin.

    Attributes:
        store: The observations, future covariates and attributes that the bundle stores.
        with_sequences: Whether to compute the inputs of `seq2seq`.
    """

    name = "forecast"
    version = 2
    store: SeriesStore
    with_sequences: bool = True

    @property
    def config(self) -> ForecastConfig:
        """The store's configuration."""
        return self.store.config

    @property
    @override
    def reads(self) -> set[str]:
        return {column.name for column in self.config.request_columns}

    @override
    def prepare(self, rows: Rows) -> Rows:
        if not count_rows(rows):
            # onnxruntime's LSTM aborts the process on an empty batch, so a placeholder row is scored.
            time = np.array([self.store.get_valid_time()])
            rows = {
                column.name: time if column.is_numeric else np.array([""], object)
                for column in self.config.request_columns
            }
        window = build_request_window(self.store, rows)
        columns, sequences = compute_example_columns(window, self.with_sequences)
        return columns | select_passthrough_columns(window, rows) | sequences

    @override
    def decode(self, rows: Rows, prepared: Rows, outputs: Rows) -> Rows:
        target_count = len(self.config.targets)
        target_axis = [target_count] if target_count > 1 else []
        return {
            name: values.reshape(-1, *target_axis, *values.shape[1:])[: count_rows(rows)]
            for name, values in outputs.items()
        }

    @override
    def order_rows(self, rows: Rows) -> Array:
        # Most of the work is done once for each series and origin in a batch.
        config = self.config
        check_times(config, rows, "The request")
        _, series = factorize_series(rows, config.keys, count_rows(rows))
        return np.lexsort([series, rows[config.origin.name]] if config.origin else [series])

    @override
    def narrowed(self, needed: set[str]) -> Self:
        return replace(self, with_sequences=ORIGIN in needed)

    @override
    def refreshed(self, table: str, frame: pd.DataFrame) -> Self | None:
        """Append `frame` to `table`: "updates" is shaped like `train`, and "covariates" like `test`.

        A table that is known in advance has its own name and columns.
        """
        for known_table in self.config.known_tables:
            if known_table.name == table:
                return replace(self, store=append_known_rows(self._split_store, known_table, frame))
        if table != "updates" and not (table == "covariates" and self.store.future_covariates):
            return None
        if frame.empty:
            raise InputError(f"{describe_source(frame)} has no rows. Give the rows to add to {table!r}.")
        if table == "updates":
            return replace(self, store=append_observations(self._split_store, frame))
        convert_new_rows(self._split_store, frame, self.config.request_columns)
        return replace(self, store=append_future_covariates(self._split_store, frame))

    @cached_property
    def _split_store(self) -> SplitStore:
        return SplitStore.from_store(self.store)

    @override
    def preload_state(self) -> None:
        store = self.store
        for rows in (store.observations, store.future_covariates, *store.known_tables.values()):
            _ = dict(rows)

    @override
    def build_caches(self) -> None:
        # A placeholder request builds every index that the features read.
        ForecastStep(self._split_store, self.with_sequences).prepare({self.config.time.name: np.zeros(0)})

    @override
    def save(self, folder: Path) -> None:
        state = StateDirectory(folder)
        state.write_json("design", self.config)
        state.write_array("with_sequences", self.with_sequences)
        state.write_table("series", {"name": self.store.names})
        state.write_table("attributes", self.store.attributes)
        (state / "summary").write_fields(self.store.summary)
        tables = {"observations": self.store.observations, "outlook": self.store.future_covariates}
        for index, table in enumerate(self.config.known_tables):
            tables[f"known_table_{index}"] = self.store.known_tables[table.name]
        for key, rows in tables.items():
            SegmentedTable.from_rows(rows).save(state, key)

    @classmethod
    @override
    def load(cls, folder: Path, version: int) -> Self:
        state = StateDirectory(folder)
        config = state.read_json("design", ForecastConfig)
        store = SeriesStore(
            config=config,
            names=state.read_table("series")["name"],
            attributes=state.read_table("attributes"),
            observations={},
            future_covariates=SegmentedTable.load(state, "outlook"),
            known_tables={
                table.name: SegmentedTable.load(state, f"known_table_{index}")
                for index, table in enumerate(config.known_tables)
            },
        )
        observations = SegmentedTable.load(state, "observations", partial(replace_totals, store))
        store = replace(store, observations=observations)
        if (folder / "summary").exists():
            vars(store)["summary"] = (state / "summary").read_fields(ObservationSummary)
        return cls(store, bool(state.read_array("with_sequences")))


def build_request_window(store: SeriesStore, rows: Rows) -> HistoryWindow:
    """Group a request's rows by origin.

    Args:
        store: The stored series.
        rows: The request columns, each [N].

    Returns:
        The window of the distinct origins, with N rows.

    Raises:
        InputError: If a time is invalid or before its origin.
    """
    config = store.config
    check_times(config, rows, "The request")
    series = store.find_series_indices(rows)
    times = rows[config.time.name]
    cutoff = rows[config.origin.name] if config.origin else times
    anchor = store.find_anchors(series, cutoff)
    start = np.maximum(config.grid.to_steps(cutoff), anchor) if config.origin else anchor
    time_codes, distinct_times = pd.factorize(cutoff if config.origin else anchor)
    origin_indices, distinct_origins = pd.factorize(series * len(distinct_times) + time_codes)
    representative_rows = np.empty(len(distinct_origins), np.int64)
    representative_rows[origin_indices] = np.arange(len(origin_indices))
    origins = Origins(series, cutoff, anchor, start).select(representative_rows)
    steps = np.maximum(config.grid.to_steps(times), anchor)
    window = HistoryWindow(store, origins, origin_indices, steps, _read_horizon_covariates(store, origins))
    if not config.numeric_covariates:
        return window
    return _apply_request_covariates(window, config.compute_covariate_values(rows))


def _read_horizon_covariates(store: SeriesStore, origins: Origins) -> Array:
    """Return stored [covariates, origins, horizon] values, so that no row depends on the rest of a batch."""
    config = store.config
    shape = len(config.numeric_covariates), len(origins.series), config.horizon
    if not config.numeric_covariates:
        return np.empty(shape)
    steps = origins.start[:, None] + np.arange(config.horizon)
    cutoffs = origins.cutoff if config.origin else np.zeros(len(origins.series))
    series = origins.series.repeat(config.horizon)
    return store.read_future_covariates(series, steps.ravel(), cutoffs.repeat(config.horizon)).reshape(shape)


def _apply_request_covariates(window: HistoryWindow, values: Array) -> HistoryWindow:
    """Give each row whose [covariates, N] `values` differ from the stored ones its own copy of its origin."""
    stored_values = window.future_covariates[:, window.origin_indices, window.position]
    changed_rows = np.flatnonzero(((values != stored_values) & ~np.isnan(values)).any(axis=0))
    if not len(changed_rows):
        return window
    origin_count = len(window.origins.series)
    origin_indices = window.origin_indices.copy()
    source_origins = np.concatenate([np.arange(origin_count), origin_indices[changed_rows]])
    origin_indices[changed_rows] = origin_count + np.arange(len(changed_rows))
    covariates = window.future_covariates[:, source_origins]
    cells = slice(None), origin_indices[changed_rows], window.position[changed_rows]
    covariates[cells] = fill_nan(values[:, changed_rows], covariates[cells])
    origins = window.origins.select(source_origins)
    return replace(window, origins=origins, origin_indices=origin_indices, future_covariates=covariates)
