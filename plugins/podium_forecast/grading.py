"""Scores a submission with a metric that needs the history or the quantile columns."""

import sys

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.metrics import Metric
from podium.output_spec import QuantileOutput
from podium.schema import (
    align_rows_by_id,
    find_column,
    read_finite_numbers,
    read_numbers,
    require_columns,
    to_rows,
)
from podium_forecast.data.loading import load_series_store
from podium_forecast.metrics import compute_naive_errors, wql
from podium_forecast.preprocessing.seasonality import configure_seasons
from podium_forecast.task import ForecastTask


def grade_forecasts(
    task: ForecastTask, metric: Metric, test: pd.DataFrame, submission: pd.DataFrame, answers: pd.DataFrame
) -> float:
    """Return the mean over the targets of `wql`, or of a metric that takes `naive_error`.

    Args:
        task: The task.
        metric: Its metric.
        test: The test rows, which hold the series keys.
        submission: The forecasts for those rows.
        answers: Their observed values, and optionally their weights.
    """
    answers = require_columns(answers, task.target)
    submission = align_rows_by_id(submission, answers, task.id)
    test = align_rows_by_id(test, answers, task.id)
    weight = _read_weights(task, [answers, test])
    truths = np.array([read_numbers(answers, name) for name in task.target])
    scores = []
    if metric.function is wql:
        for name, truth in zip(task.target, truths, strict=True):
            is_known = ~np.isnan(truth)
            columns = QuantileOutput(columns=[name], levels=task.quantiles).quantile_columns
            for column, level in zip(columns, task.quantiles, strict=True):
                quantile = read_finite_numbers(submission[is_known], column)
                scores.append(wql(truth[is_known], quantile, weight[is_known], level))
        return float(np.nanmean(scores))
    task = task.model_copy(update={"max_observations": sys.maxsize})
    store = load_series_store(task, None if task.test is None else test, metric)
    store = configure_seasons(store, task, store.targets)
    series = store.find_series_indices(to_rows(test, store.config.request_columns))
    naive_errors = compute_naive_errors(store, metric)[:, series]
    for name, truth, naive_error in zip(task.target, truths, naive_errors, strict=True):
        is_known = ~np.isnan(truth)
        compute_score = metric.bind(weight=weight[is_known], naive_error=naive_error[is_known])
        scores.append(compute_score(truth[is_known], read_finite_numbers(submission[is_known], name)))
    return float(np.nanmean(scores))


def _read_weights(task: ForecastTask, frames: list[pd.DataFrame]) -> Array:
    """Return the `weight` column of the first of `frames` that has it, or else equal weights."""
    for frame in frames:
        if task.weight and find_column(frame, task.weight):
            return read_finite_numbers(frame, task.weight)
    return np.ones(len(frames[0]))
