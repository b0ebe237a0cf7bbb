"""Backtests of a linear model, which decide quickly between ways to build the examples."""

import logging
from collections.abc import Callable, Collection

import numpy as np

from podium.features import encode_features
from podium.models import Data
from podium_forecast.data.series_store import SeriesStore
from podium_forecast.examples import ForecastExamples
from podium_forecast.models.autoregression import GatedRegression
from podium_forecast.operator import iterate_features
from podium_forecast.validators import SlidingWindows

log = logging.getLogger("podium")

MAX_TESTED_COLUMNS = 8
MAX_DRIFT_ERROR_RATIO = 1.002
MIN_DRIFT_AUTOCORRELATION = 0.8


def compute_backtest_error(
    examples: ForecastExamples, rng: np.random.Generator, excluded: Collection[str] = ()
) -> float:
    """Return the mean error over sliding windows, without the held-out examples.

    Args:
        examples: A small sample of examples.
        rng: Passed to the validator.
        excluded: Features whose names contain any of these strings are left out.
    """
    features = [
        feature
        for feature in iterate_features(examples)
        if not feature.levels and not any(part in feature.name for part in excluded)
    ]
    errors = []
    for fold in SlidingWindows().split(examples, rng):
        train_rows, valid_rows = (rows[~examples.is_held_out[rows]] for rows in (fold.train, fold.valid))
        if len(train_rows) and len(valid_rows):
            _, train_matrix, valid_matrix = encode_features(features, examples, train_rows, valid_rows)
            train = Data.from_examples(examples, features, train_matrix, train_rows)
            valid = Data.from_examples(examples, features, valid_matrix, valid_rows)
            scores = GatedRegression.fit(train, 0.2, examples.metric.loss).predict(valid)
            errors.append(examples.metric.compute_error(examples.judge(valid_rows)(scores)))
    return float(np.mean(errors)) if errors else np.inf


def drop_drifting_columns(
    store: SeriesStore, build_examples: Callable[[SeriesStore], ForecastExamples], rng: np.random.Generator
) -> SeriesStore:
    """Remove the slowly changing columns of the known tables that make a backtest worse.

    A column such as a price index identifies the date, so models memorize dates and extrapolate with it.

    Args:
        store: The training observations.
        build_examples: Builds a small sample of examples from a store.
        rng: Passed to the validator.
    """
    candidates = [
        name
        for indexed in store.table_panels
        for name, correlation in zip(
            indexed.table.covariate_names, indexed.compute_autocorrelations(), strict=True
        )
        if correlation > MIN_DRIFT_AUTOCORRELATION
        and not indexed.table.is_sparse
        and name in [f"{indexed.table.name}.{column.name}" for column in indexed.table.columns]
    ][:MAX_TESTED_COLUMNS]
    if not candidates:
        return store
    examples = build_examples(store)

    def compute_error(names: set[str]) -> float:
        # The features of the joint regression depend on every covariate.
        return compute_backtest_error(examples, rng, ["covariate_", *(f"({name})" for name in names)])

    dropped = set(candidates)
    best_error = compute_error(dropped)
    for name in candidates:
        if (error := compute_error(dropped - {name})) <= MAX_DRIFT_ERROR_RATIO * best_error:
            dropped.remove(name)
            best_error = error
    if not dropped:
        return store
    log.warning("Ignoring side table columns that make the backtest worse: %s", ", ".join(sorted(dropped)))
    tables = [
        table.model_copy(
            update={"columns": [c for c in table.columns if f"{table.name}.{c.name}" not in dropped]}
        )
        for table in store.config.known_tables
    ]
    return store.replace_known_tables(tables, store.known_tables)
