"""The step of a task with `totals`, which forecasts the whole hierarchy at each requested time."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self, override

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, concatenate_rows, count_rows
from podium.errors import InputError
from podium.state import StateDirectory
from podium_forecast.data.checks import check_times
from podium_forecast.data.totals import update_totals
from podium_forecast.features.step import ForecastStep
from podium_forecast.reconciliation import ErrorCovariance, Hierarchy, Reconciler

MAX_HIERARCHY_ROWS = 4_000_000
"""The most base forecasts that one batch may need."""
MAX_CACHED_VALUES = 20_000_000
# `prepare` passes these to `decode`, because another thread may change the cache between the two.
NODES = "$reconciliation/nodes"
KEYS = "$reconciliation/keys"
KEY_INDICES = "$reconciliation/key_indices"
ADJUSTMENTS = "$reconciliation/adjustments"


@dataclass(frozen=True)
class ReconciledStep(ForecastStep):
    """Adds to each row's forecast the adjustment that reconciles the hierarchy at its origin and time.

    The adjustment is computed from the stored data alone, so no row depends on the rest of its batch.

    Attributes:
        covariance: The errors' covariance for MinT, or None for bottom-up.
    """

    name = "reconciled_forecast"
    covariance: ErrorCovariance | None = None

    @cached_property
    def hierarchy(self) -> Hierarchy:
        """The series that are reconciled."""
        return Hierarchy.from_store(self.store)

    def find_nodes(self, series: Array) -> Array:
        """Return the [N] index of each of `series` in the hierarchy, or -1."""
        return pd.Index(self.hierarchy.series).get_indexer(series)

    @override
    def prepare(self, rows: Rows) -> Rows:
        config = self.config
        rows = {column.name: rows[column.name] for column in config.request_columns}
        check_times(config, rows, "The request")
        series = self.store.find_series_indices(rows)
        nodes = self.find_nodes(series)
        is_total = nodes >= self.hierarchy.member_count
        if self.covariance is None:
            nodes = np.where(is_total, nodes, -1)
        origin = (config.origin or config.time).name
        row_keys = np.column_stack([rows[origin], rows[config.time.name]])
        if is_total.any():
            stored = self._build_rows(series, row_keys)
            rows |= {c.name: np.where(is_total, stored[c.name], rows[c.name]) for c in config.covariates}

        adjustments = np.zeros((len(nodes), len(config.targets)))
        key_indices = np.full(len(nodes), -1)
        keys: list[tuple[float, float]] = []
        reconciled_rows = np.flatnonzero(nodes >= 0)
        for key, indices in pd.DataFrame(row_keys[reconciled_rows]).groupby([0, 1]).indices.items():
            key_rows = reconciled_rows[indices]
            if (cached := self._cache.get(key)) is None:
                key_indices[key_rows] = len(keys)
                keys.append(key)
            else:
                adjustments[key_rows] = cached[nodes[key_rows]]
        key_array = np.array(keys).reshape(-1, 2)
        prepared = super().prepare(concatenate_rows([rows, self._build_hierarchy_rows(key_array)]))
        return prepared | {NODES: nodes, KEYS: key_array, KEY_INDICES: key_indices, ADJUSTMENTS: adjustments}

    @override
    def decode(self, rows: Rows, prepared: Rows, outputs: Rows) -> Rows:
        adjustments = prepared[ADJUSTMENTS].copy()
        if len(keys := prepared[KEYS]):
            target_count = len(self.config.targets)
            base = outputs["prediction"][count_rows(rows) * target_count :].reshape(
                -1, len(keys), target_count
            )
            base = base.transpose(2, 0, 1)
            by_key = (self._reconciler.reconcile_forecasts(base) - base).T
            is_new = prepared[KEY_INDICES] >= 0
            adjustments[is_new] = by_key[prepared[KEY_INDICES][is_new], prepared[NODES][is_new]]
            if (len(self._cache) + len(keys)) * by_key[0].size > MAX_CACHED_VALUES:
                self._cache.clear()
            self._cache.update(zip(map(tuple, keys.tolist()), by_key, strict=True))

        def adjust_output(values: Array) -> Array:
            by_target = values.reshape(*adjustments.shape, values.size // max(adjustments.size, 1))
            adjusted = np.maximum(by_target + adjustments[..., None], self._reconciler.lower_bounds[:, None])
            return adjusted.reshape(values.shape)

        return {
            name: adjust_output(values) for name, values in super().decode(rows, prepared, outputs).items()
        }

    @override
    def refreshed(self, table: str, frame: pd.DataFrame) -> Self | None:
        step = super().refreshed(table, frame)
        # The store computes the totals of added observations itself.
        if step is None or table != "covariates":
            return step
        return replace(step, store=update_totals(step._split_store.merge_observations()))

    @override
    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.covariance:
            state = StateDirectory(folder)
            state.write_array("error_variances", self.covariance.variances)
            state.write_array("error_factors", self.covariance.factors)

    @classmethod
    @override
    def load(cls, folder: Path, version: int) -> Self:
        step = super().load(folder, version)
        if not (folder / "error_variances.npy").exists():
            return step
        state = StateDirectory(folder)
        covariance = ErrorCovariance(state.read_array("error_variances"), state.read_array("error_factors"))
        return replace(step, covariance=covariance)

    @cached_property
    def _reconciler(self) -> Reconciler:
        lower_bounds = [-np.inf if box_cox.is_signed else 0 for box_cox in self.config.target_transforms]
        return Reconciler(self.hierarchy, self.covariance, np.array(lower_bounds))

    @cached_property
    def _cache(self) -> dict[tuple[float, ...], Array]:
        """The [nodes, targets] adjustments, by origin and time."""
        return {}

    def _build_hierarchy_rows(self, keys: Array) -> Rows:
        """Return a request row for each node and each of the [keys, 2] origins and times, by node."""
        series = self.hierarchy.series
        if len(series) * len(keys) > MAX_HIERARCHY_ROWS:
            raise InputError(
                f"The request has {len(keys):,} origins and times, which each need {len(series):,} "
                f"forecasts. Send at most {max(MAX_HIERARCHY_ROWS // len(series), 1):,} in one request."
            )
        return self._build_rows(series.repeat(len(keys)), np.tile(keys, (len(series), 1)))

    def _build_rows(self, series: Array, keys: Array) -> Rows:
        """Return request rows with the stored covariates, for [N] `series` and [N, 2] origins and times."""
        config = self.config
        origins, times = keys.T
        rows = self.store.get_key_columns(series) | {(config.origin or config.time).name: origins}
        rows[config.time.name] = times
        if config.covariates:
            cutoffs = origins if config.origin else np.zeros(len(series))
            indices = self.store.find_future_rows(series, config.grid.to_steps(times), cutoffs)
            for column in config.covariates:
                values = self.store.future_covariates[column.name].take(indices)
                rows[column.name] = np.where(indices >= 0, values, np.nan if column.is_numeric else "")
        return {column.name: rows[column.name] for column in config.request_columns}
