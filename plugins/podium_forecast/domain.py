"""`kind = "forecast"`: many series, forecast several steps ahead from one or more origins."""

import logging
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import override

import numpy as np
import pandas as pd

from podium.domains import Domain
from podium.effort import Effort
from podium.errors import InputError
from podium.metrics import Metric
from podium.reading import read_table
from podium.registry import Registry, get_installed_registry
from podium.schema import describe_source, require_columns, to_rows
from podium.search_defaults import SearchDefaults
from podium_forecast.backtest import drop_drifting_columns
from podium_forecast.baseline import select_baseline
from podium_forecast.data.checks import check_times
from podium_forecast.data.loading import load_series_store
from podium_forecast.data.series_store import SERIES, SeriesStore
from podium_forecast.data.static_features import read_attribute_tables
from podium_forecast.data.totals import update_totals
from podium_forecast.data.updates import append_future_covariates, append_observations
from podium_forecast.denoising import downweight_cycles, select_denoising
from podium_forecast.examples import ForecastExamples, build_examples
from podium_forecast.features.reconciled_step import ReconciledStep
from podium_forecast.features.step import ForecastStep
from podium_forecast.grading import grade_forecasts
from podium_forecast.holdout import Holdout
from podium_forecast.horizon import build_horizon_rows
from podium_forecast.metrics import RMSSE, compute_naive_errors, wql
from podium_forecast.models.context import select_context_length
from podium_forecast.origin_sampling import HorizonSpec, OriginSample
from podium_forecast.preprocessing.anomalies import find_anomalous_cycles
from podium_forecast.preprocessing.demand import configure_demand
from podium_forecast.preprocessing.donors import assign_donors
from podium_forecast.preprocessing.seasonality import configure_seasons, has_long_season
from podium_forecast.preprocessing.table_selection import attach_known_tables
from podium_forecast.reconciliation import ErrorCovariance
from podium_forecast.report import build_config_section
from podium_forecast.task import ForecastTask
from podium_table.targets import choose_metric

log = logging.getLogger("podium")

MAX_SELECTION_EXAMPLES = 10_000
"""The sample size for selecting the baseline and the denoising."""
TABULAR_PACKAGES = ("podium_models", "podium_deep", "podium_table")
"""The packages whose models and operators run only if the task names them."""


class ForecastDomain(Domain):
    """Converts series to regression examples: forecasts from past origins that match the test's."""

    task_type = ForecastTask
    is_explainable = False

    @override
    def examples(self, task: ForecastTask, effort: Effort) -> ForecastExamples:
        metric = _resolve_metric(task, effort.registry)
        test = None if task.test is None else read_table(task.test)
        store = load_series_store(task, test, metric)
        test = build_horizon_rows(task, store) if test is None else test
        request = to_rows(test, store.config.request_columns)
        check_times(store.config, request, describe_source(test))
        store, known_table_names = attach_known_tables(store, task, request)
        serving_store = update_totals(_build_serving_store(task, store, test))
        rng = np.random.default_rng(effort.seed)
        holdout = Holdout.select(store, HorizonSpec.from_test(store, serving_store, request), rng)
        visible_targets = holdout.mask(store.targets)
        store = assign_donors(configure_seasons(store, task, visible_targets), rng)
        serving_store = serving_store.replace_config(**vars(store.config))
        if store.attributes is not serving_store.attributes:
            serving_store = replace(serving_store, attributes=store.attributes)
        horizon_spec = HorizonSpec.from_test(store, serving_store, request)
        store = store.replace_config(horizon=horizon_spec.horizon)

        config = store.config
        cycles = find_anomalous_cycles(visible_targets, config.season, np.random.default_rng(effort.seed))
        if config.long_season and not has_long_season(
            visible_targets, config.season, config.long_season, cycles
        ):
            store = store.replace_config(long_season=0)

        store = configure_demand(store, task)

        selection_size = min(MAX_SELECTION_EXAMPLES, task.max_examples)
        sample_origins = partial(OriginSample.from_store, has_quantiles=bool(task.quantiles))

        def sample_examples(store: SeriesStore, max_examples: int, with_sequences: bool) -> ForecastExamples:
            sample = sample_origins(store, horizon_spec, selection_size, effort.seed)
            store = store.replace_config(**select_baseline(sample, holdout))
            sample = sample_origins(store, horizon_spec, max_examples, effort.seed)
            return build_examples(task, metric, horizon_spec, holdout, sample, with_sequences)

        build_selection_examples = partial(sample_examples, max_examples=selection_size, with_sequences=False)
        store = drop_drifting_columns(store, build_selection_examples, rng)
        denoising = select_denoising(store, cycles, task.denoise, build_selection_examples, rng)
        store = store.replace_config(anomalous_cycles=denoising.masked_cycles)
        with_sequences = "seq2seq" in (task.models or ["seq2seq"]) and find_spec("torch") is not None
        store = store.replace_config(context_length=select_context_length(task, store))
        with_sequences = with_sequences or bool(store.config.context_length)
        examples = sample_examples(store, task.max_examples, with_sequences)
        serving_store = serving_store.replace_known_tables(examples.config.known_tables, store.known_tables)
        serving_store = replace(serving_store, config=examples.config)
        has_partial_updates = horizon_spec.unavailable_steps is not None
        return replace(
            downweight_cycles(examples, denoising.downweighted_cycles),
            task=_resolve_tables_and_format(task, known_table_names),
            steps=[_build_step(task, store, serving_store, with_sequences)],
            sections=[build_config_section(examples.config, has_partial_updates), *denoising.sections],
        )

    @override
    def get_search_defaults(self, examples: ForecastExamples, registry: Registry) -> SearchDefaults:
        # `history` joins the dated side tables. No forecasting model can be a stack's upper level.
        required = {"history", "linear"} if (examples.task.stack or 1) > 2 else {"history"}
        excluded = [
            name
            for kind in ("models", "operators")
            for name, entry in registry.entries[kind].items()
            if str(entry.module).partition(".")[0] in TABULAR_PACKAGES and name not in required
        ]
        return SearchDefaults(excluded)

    @override
    def test_rows(self, task: ForecastTask) -> pd.DataFrame:
        if task.test is not None:
            return read_table(task.test)
        return build_horizon_rows(task, load_series_store(task, None, Metric(np.mean)))

    @override
    def grade(
        self, task: ForecastTask, submission: pd.DataFrame, answers: pd.DataFrame
    ) -> tuple[str, float] | None:
        metric = _resolve_metric(task, get_installed_registry())
        if metric.function is not wql and not metric.has_parameter("naive_error"):
            return None
        return metric.name, grade_forecasts(task, metric, self.test_rows(task), submission, answers)


def _resolve_metric(task: ForecastTask, registry: Registry) -> Metric:
    metric = choose_metric(task, pd.Series([0.5, 1.5, 2.5]), registry)
    if metric.takes != "value":
        raise InputError(
            f"`metric` is {metric.name!r}, but a forecast needs a regression metric. "
            "Choose one such as smape, mape, mae or rmse."
        )
    return metric


def _build_serving_store(task: ForecastTask, store: SeriesStore, test: pd.DataFrame) -> SeriesStore:
    """Return the bundle's store: without the weights, and with the updates and the test's covariates."""
    names = {SERIES, *(column.name for column in store.config.observation_columns)}
    observations = {name: values for name, values in store.observations.items() if name in names}
    test = require_columns(test, [task.id] if task.test is not None else [])
    store = append_future_covariates(replace(store, observations=observations), test)
    if task.updates is None:
        return store
    if store.config.origin is None:
        log.warning("`updates` is ignored: without `origin`, the test sees only `train`.")
        return store
    return append_observations(store, read_table(task.updates))


def _build_step(
    task: ForecastTask, store: SeriesStore, serving_store: SeriesStore, with_sequences: bool
) -> ForecastStep:
    """Return the bundle's step. `ForecastExamples.tuned` later fits MinT's covariance to the backtests."""
    if not task.totals:
        return ForecastStep(serving_store, with_sequences)
    step = ReconciledStep(serving_store, with_sequences)
    if task.reconciliation == "bottom_up":
        return step
    naive_errors = compute_naive_errors(store, RMSSE)[:, step.hierarchy.series]
    return replace(step, covariance=ErrorCovariance.from_naive_errors(naive_errors))


def _resolve_tables_and_format(task: ForecastTask, known_table_names: list[str]) -> ForecastTask:
    """Return `task` without the tables that the store holds, and with a format if its rows have no id."""
    stored_names = {*read_attribute_tables(task), *known_table_names}
    tables = {name: table for name, table in task.tables.items() if name not in stored_names}
    needs_keys = task.sample_submission is None and (task.id is None or task.test is None)
    format_name = task.format or ("forecast" if needs_keys else None)
    return task.model_copy(update={"tables": tables, "format": format_name})
