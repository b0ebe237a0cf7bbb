"""Training examples in long form: one for each series, origin, step and target."""

import math
from dataclasses import dataclass, replace
from typing import override

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, take_rows
from podium.errors import InputError
from podium.examples import SCORE, Examples, ScoreFunction
from podium.expressions import Bin, Column, Expr, equal, where
from podium.folds import Fold
from podium.manifest import Answer, Input
from podium.metrics import Metric
from podium.results import Section
from podium_forecast.data.config import ForecastConfig
from podium_forecast.data.panel import Panel
from podium_forecast.data.series_store import SEPARATOR, SERIES, STEP_RANGE, SeriesStore
from podium_forecast.features.columns import (
    BASELINE,
    LEAD,
    ORIGIN,
    SCALE,
    TARGET,
    TIME,
    compute_example_columns,
    select_passthrough_columns,
)
from podium_forecast.features.reconciled_step import ReconciledStep
from podium_forecast.holdout import Holdout
from podium_forecast.metrics import compute_naive_errors, wql
from podium_forecast.origin_sampling import HorizonSpec, OriginSample
from podium_forecast.report import build_backtest_sections, build_error_sections
from podium_forecast.task import ForecastTask
from podium_table.targets import normalize_user_weights

MIN_EXAMPLES = 10
MAX_SCALED_TARGET = 50
"""Targets are clipped to this many scales, or one jump in a flat series would dominate a squared error."""
MIN_TEST_LIKE_ORIGINS = 24
MIN_CALIBRATION_SERIES = 100


@dataclass(kw_only=True, eq=False)
class ForecastExamples(Examples):
    """N past forecasts. `target` is the transformed value minus the baseline, in units of the scale.

    Attributes:
        config: The column roles and feature settings.
        series_names: [series] The names that the column `SERIES` indexes.
        sequences: The inputs of `seq2seq`, with one entry per origin; or no columns.
        start: [N] The step at which each example's horizon starts.
        step: [N] The step that each example forecasts.
        is_test_like: [N] Whether each example's origin matches the test's, and so may be validated on.
        test_starts: The distinct steps at which the test's horizons start, ascending.
        is_held_out: [N] Whether each example's series and step are in the `Holdout`.
        is_total: [N] Whether each example's series is a sum of others. Totals do not count in the score.
        downweighted_cycles: The anomalous cycles (`step // season`) whose examples have little weight.
        target_panel: The transformed targets of `train`, if the examples have a context.
    """

    config: ForecastConfig
    series_names: Array
    sequences: Rows
    start: Array
    step: Array
    is_test_like: Array
    test_starts: Array
    is_held_out: Array
    is_total: Array
    downweighted_cycles: tuple[int, ...] = ()
    target_panel: Panel | None = None

    @override
    def judge(self, rows: Array) -> ScoreFunction:
        is_scored = ~self.is_total[rows]
        if is_scored.all() or not is_scored.any():
            return super().judge(rows)
        compute_score = super().judge(rows[is_scored])
        return lambda prediction: compute_score(prediction[is_scored])

    @override
    def tuned(self, rows: Array, prediction: Array) -> Examples:
        step = self.steps[0] if self.steps else None
        if not isinstance(step, ReconciledStep) or step.covariance is None:
            return self
        nodes = step.find_nodes(self.columns[SERIES][rows].astype(np.int64))
        errors = self.truth[rows] - self.restored(rows, prediction[:, 0])
        columns = self.columns[TARGET][rows].astype(np.int64), nodes, self.step[rows], errors
        covariance = step.covariance.fit_errors(*(values[nodes >= 0] for values in columns))
        return replace(self, steps=[replace(step, covariance=covariance), *self.steps[1:]])

    @override
    def select_audit_rows(self, folds: list[Fold]) -> Array | None:
        is_audit = self.is_held_out
        starts = [self.start[fold.valid].min() for fold in folds]
        forward_starts = [x for x, fold in zip(starts, folds, strict=True) if self.step[fold.train].max() < x]
        if len(forward_starts) > 1:
            # Where there are both kinds, the folds that train on later days would give an optimistic score.
            is_audit = is_audit & (self.step >= min(forward_starts))
        cells = self.columns[SERIES].astype(np.int64) * STEP_RANGE + self.step
        for fold in folds:
            if is_audit[fold.valid].all():
                # Early stopping needs tuning rows in each fold.
                is_audit = is_audit & ~np.isin(cells, cells[fold.valid])
        return is_audit

    @override
    def select_parity_rows(self, max_count: int, rng: np.random.Generator) -> Array:
        rows = super().select_parity_rows(max_count, rng)
        if not self.task.settings.get("pretrained"):
            return rows
        # A pretrained model takes up to seconds for each origin, in every fold.
        origins = self.columns[ORIGIN]
        return np.flatnonzero(np.isin(origins, origins[rows[[0, -1]]]))[:max_count]

    @override
    def get_calibration_units(self) -> Array:
        # Forecasts of one series at nearby steps have correlated errors, whatever their origins.
        series = self.columns[SERIES].astype(np.int64)
        block_length = math.ceil(self.config.horizon / 2)
        return series if len(np.unique(series)) >= MIN_CALIBRATION_SERIES else self.step // block_length

    @override
    def identify_rows(self, rows: Array) -> Rows:
        names = self.series_names[self.columns[SERIES][rows].astype(int)]
        targets = np.array([target.name for target in self.config.targets], object)
        return {
            "series": np.array([name.replace(SEPARATOR, " ").strip() for name in names], object),
            "target": targets[self.columns[TARGET][rows].astype(int)],
            "time": np.asarray(self.config.to_dates(pd.Series(self.columns[TIME][rows]))),
            "steps ahead": self.step[rows] - self.start[rows] + 1,
        }

    @override
    def feed(self, rows: Array) -> Rows:
        feed = super().feed(rows)
        if not self.sequences:
            return feed
        used_origins, feed[ORIGIN] = np.unique(feed[ORIGIN], return_inverse=True)
        return feed | take_rows(self.sequences, used_origins)

    @override
    def describe(self, rows: Array, prediction: Array) -> list[Section]:
        return [
            *build_error_sections(self, self.config, rows, prediction, self.start[rows], self.step[rows]),
            *build_backtest_sections(self, self.config, rows, prediction, self.series_names),
        ]


def build_examples(
    task: ForecastTask,
    metric: Metric,
    horizon_spec: HorizonSpec,
    holdout: Holdout,
    sample: OriginSample,
    with_sequences: bool = False,
) -> ForecastExamples:
    """Compute the columns, targets and weights of a sample of origins.

    Args:
        task: The task.
        metric: The task's metric, which determines the loss weights.
        horizon_spec: The test's origins and leads.
        holdout: The cells that are reserved for the reported score.
        sample: The origins and rows.
        with_sequences: Whether to compute the inputs of `seq2seq`.

    Returns:
        An example for each sampled row and observed target.

    Raises:
        InputError: If there are fewer than `MIN_EXAMPLES`.
    """
    window = sample.window
    config = window.config
    observations = _read_observations(window.store, window.row_series, window.steps)
    truth = np.column_stack([observations[target.name] for target in config.targets]).ravel()
    labeled = np.flatnonzero(np.isfinite(truth))
    if len(labeled) < MIN_EXAMPLES:
        raise InputError(
            f"`train` gives {len(labeled)} training examples, expected at least {MIN_EXAMPLES}. "
            "Give more history."
        )
    row_indices = labeled // len(config.targets)
    origin_indices = window.origin_indices[row_indices]
    columns, sequences = compute_example_columns(window, with_sequences)
    columns = take_rows(columns | select_passthrough_columns(window, observations), labeled)
    truth = truth[labeled]
    target = (sample.targets.T.ravel()[labeled] - columns[BASELINE]) / columns[SCALE]

    phase_weight = 1 - 0.75 * sample.phase_shift[origin_indices] / horizon_spec.horizon
    fit_weight = _compute_loss_weights(config, metric, columns, truth) * phase_weight
    naive_error, part = None, None
    target_indices = columns[TARGET].astype(int)
    if metric.has_parameter("naive_error"):
        naive_error = compute_naive_errors(window.store, metric)[
            target_indices, window.row_series[row_indices]
        ]
        fit_weight = fit_weight * _invert_naive_errors(naive_error, metric)
    if len(config.targets) > 1 and (metric.function is wql or naive_error is not None):
        part = target_indices
    if metric.function is wql:
        totals = np.bincount(target_indices, abs(truth))
        fit_weight = fit_weight / np.where(totals > 0, totals, np.inf if totals.any() else 1)[target_indices]
    is_total = window.store.is_total(window.row_series[row_indices])
    if is_total.any() and not is_total.all():
        # By their errors' costs, a few totals would outweigh all other series.
        fit_weight[is_total] = fit_weight[~is_total].mean()
    weight = None
    if task.weight:
        location = f"train, column {task.weight!r}"
        weight = normalize_user_weights(observations[task.weight][row_indices], location)
        fit_weight = fit_weight * weight

    start = window.origins.start[origin_indices]
    is_test_like = sample.is_test_like[origin_indices]
    # Series are correlated, so all origins with one start form a group if there are enough starts.
    has_many_starts = len(np.unique(start[is_test_like])) >= 3 * MIN_TEST_LIKE_ORIGINS
    lead_edges = np.unique(np.ceil(horizon_spec.horizon * np.array([1 / 8, 1 / 2]))) - 0.5
    return ForecastExamples(
        task=task,
        columns=columns,
        roles={},
        problem="regression",
        metric=metric,
        target=target.clip(-MAX_SCALED_TARGET, MAX_SCALED_TARGET),
        truth=truth,
        inputs=[Input(**column.model_dump()) for column in config.request_columns],
        answer=Answer(id=task.id, columns=task.target),
        restore=_build_inverse_transform(config),
        weight=weight,
        naive_error=naive_error,
        part=part,
        fit_weight=fit_weight / (fit_weight.mean() or 1),
        time=columns[task.time],
        group=pd.factorize(start if has_many_starts else origin_indices)[0],
        segments=Bin(Column(LEAD), lead_edges),
        fan_out=len(config.targets),
        config=config,
        series_names=window.store.names,
        sequences=sequences,
        start=start,
        step=window.steps[row_indices],
        is_test_like=is_test_like,
        test_starts=horizon_spec.starts,
        is_held_out=holdout.contains(window.row_series[row_indices], window.steps[row_indices]),
        is_total=is_total,
        target_panel=window.store.targets if config.context_length else None,
    )


def _read_observations(store: SeriesStore, series: Array, steps: Array) -> Rows:
    """Return the stored rows for [N] `series` and `steps`, with their key columns."""
    panel = store.panel
    row_by_cell = np.empty(panel.values.shape[1], np.int64)
    row_by_cell[panel.find_cells(store.observations[SERIES], store.steps)] = np.arange(len(store.steps))
    rows = take_rows(store.observations, row_by_cell[panel.find_cells(series, steps)])
    return rows | store.get_key_columns(series)


def _build_inverse_transform(config: ForecastConfig) -> Expr:
    """Return the expression that converts a model's score to its target's units."""
    transformed = SCORE * Column(SCALE) + Column(BASELINE)
    forecast = config.transforms[0].inverse_transform(transformed)
    for index, box_cox in enumerate(config.target_transforms[1:], start=1):
        forecast = where(equal(Column(TARGET), index), box_cox.inverse_transform(transformed), forecast)
    return forecast


def _invert_naive_errors(naive_error: Array, metric: Metric) -> Array:
    """Return the [N] factors by which a scaled `metric` multiplies each example's loss."""
    if np.isnan(naive_error).all():
        raise InputError(
            f"metric={metric.name!r} divides by each series' seasonal naive error, which is 0 for every "
            "series in `train`. Choose mae or rmse."
        )
    return np.nan_to_num(1 / naive_error) ** (1 if metric.loss == "l1" else 2)


def _compute_loss_weights(config: ForecastConfig, metric: Metric, columns: Rows, truth: Array) -> Array:
    """Return the [N] cost under `metric` of a unit error in each example's scaled target."""
    costs = columns[SCALE].copy()
    for index, box_cox in enumerate(config.target_transforms):
        is_target = columns[TARGET] == index
        costs[is_target] *= box_cox.compute_inverse_gradient(truth[is_target])
        if metric.relative or metric.log_target:
            magnitudes = abs(truth[is_target])
            costs[is_target] /= magnitudes + (box_cox.shift or 0.05 * np.mean(magnitudes) or 1)
    return costs if metric.loss == "l1" else costs**2
