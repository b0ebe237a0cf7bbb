"""The report's sections on the models: leaderboard, ensemble members, errors and timings."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.report.charts import format_cell
from podium.report.context import ReportContext
from podium.results import Section

BIN_COUNT = 10
MAX_WORST_SLICES = 10
MIN_SLICE_ROWS = 30
MAX_SLICED_COLUMNS = 20


def build_leaderboard_sections(context: ReportContext) -> Iterator[Section]:
    """Yield the leaderboard, the fold scores and the latency chart of the run in `context`."""
    result = context.result
    table = pd.DataFrame(
        {
            "trial": row.name,
            "weight": row.weight or None,
            result.metric: row.score,
            "fold std": np.std(row.fold_scores) if row.fold_scores else None,
            "seconds": row.seconds or None,
            "latency (ms)": row.latency_ms,
            "features": row.features,
            "settings": ", ".join(f"{name}={format_cell(value)}" for name, value in row.settings.items()),
            "status": ": ".join(filter(None, [row.status, row.note])),
        }
        for row in result.leaderboard
        if row.status != "not applicable"
    )
    text = (
        "Each trial's mean score over the folds. These scores guided the search, so they are optimistic. "
        f"Blending method: {result.blend}."
    )
    yield Section("Leaderboard", text, table)
    folds = pd.DataFrame({"fold": range(1, len(result.fold_scores) + 1), result.metric: result.fold_scores})
    text = (
        f"The ensemble's score in each fold. Over all folds it is {result.out_of_fold_score:.5g}. "
        f"Validator: {result.validator}."
    )
    yield Section("Fold scores", text, folds)
    if len(latencies := table[["latency (ms)", result.metric]].dropna()) > 1:
        yield Section(
            "Score against latency", "Single-row latency of each finished trial.", latencies, "scatter"
        )


def build_member_sections(context: ReportContext) -> Iterator[Section]:
    """Yield the correlation matrix of the ensemble members in `context`, if there are several."""
    if len(context.members) > 1:
        rows = context.sample
        width = context.examples.width
        ensemble = context.predictions[rows]
        # Center each class, so that differences in class frequency do not inflate the correlation.
        scores = {
            name: (x[rows, :width] - ensemble.mean(axis=0)).ravel() for name, x in context.members.items()
        }
        table = pd.DataFrame(scores).corr().reset_index(names="member")
        yield Section("Member correlation", "Pearson correlation of out-of-fold predictions.", table)


def build_error_sections(context: ReportContext) -> Iterator[Section]:
    """Yield the calibration or residual chart, and the worst slices, for `context`."""
    examples = context.examples
    rows = context.sample
    scores = context.predictions[rows]
    target = examples.target[rows]
    if examples.classes:
        probabilities = scores if examples.width > 1 else np.hstack([1 - scores, scores])
        error = 1 - probabilities[np.arange(len(rows)), target.astype(int)]
        observed = np.eye(probabilities.shape[1])[target.astype(int)][:, -examples.width :]
        error_name = "1 - P(true class)"
        title = "Calibration"
        text = "Observed frequency against predicted probability."
    else:
        truth = examples.truth[rows]
        predicted = examples.restored(rows, scores[:, 0])
        error = np.abs(truth - predicted)
        error_name = "the absolute error"
        observed = truth
        scores = predicted
        title = "Residuals"
        text = "Mean target in each decile of the predictions. The difference is the bias."
    yield Section(title, text, _bin_by_prediction(scores.ravel(), observed.ravel()), "line")
    if slices := [
        _compute_slice_errors(name, examples.columns[name][rows], error)
        for name in _get_slice_columns(context)
    ]:
        worst = pd.concat(slices).nlargest(MAX_WORST_SLICES, "mean error")
        yield Section(
            "Worst slices", f"The error is {error_name}. Its mean over all rows is {error.mean():.4g}.", worst
        )


def build_timing_sections(context: ReportContext) -> list[Section]:
    """Return the seconds per phase and per model of the run in `context`."""
    result = context.result
    phases = pd.DataFrame(result.timings.items(), columns=["phase", "seconds"])
    trials = pd.DataFrame(
        [(row.model, row.seconds) for row in result.leaderboard], columns=["model", "seconds"]
    )
    by_model = trials.groupby("model", as_index=False).sum().query("seconds > 0")
    return [
        Section("Phases", "", phases, "bar"),
        Section(
            "Training",
            "Training time per model, summed over all cores.",
            by_model.sort_values("seconds", ascending=False),
            "bar",
        ),
    ]


def _bin_by_prediction(predicted: Array, observed: Array) -> pd.DataFrame:
    parts = [part for part in np.array_split(np.argsort(predicted), BIN_COUNT) if len(part)]
    means = [predicted[part].mean() for part in parts]
    return pd.DataFrame(
        {"predicted": means, "observed": [observed[part].mean() for part in parts], "ideal": means}
    )


def _get_slice_columns(context: ReportContext) -> list[str]:
    examples = context.examples
    return [name for name in examples.named("category", "number") if examples.columns[name].ndim == 1][
        :MAX_SLICED_COLUMNS
    ]


def _compute_slice_errors(name: str, values: Array, error: Array) -> pd.DataFrame:
    """Return the mean `error` per category of `values`, or per range between its 10%, 50% and 90% points."""
    if values.dtype == object:
        codes, distinct = pd.factorize(values)
        labels = [f"{name} = {value}" if value else f"{name} is missing" for value in distinct]
    else:
        edges = np.unique(
            np.quantile(np.append(values[np.isfinite(values)], 0), [0.1, 0.5, 0.9], method="lower")
        )
        codes = np.where(np.isnan(values), len(edges) + 1, np.searchsorted(edges, values))
        bounds = [format_cell(edge) for edge in edges]
        labels = [
            f"{name} ≤ {bounds[0]}",
            *(f"{low} < {name} ≤ {high}" for low, high in pairwise(bounds)),
            f"{name} > {bounds[-1]}",
            f"{name} is missing",
        ]
    counts = np.bincount(codes, minlength=len(labels))
    means = np.bincount(codes, error, len(labels)) / np.maximum(counts, 1)
    return pd.DataFrame({"slice": labels, "rows": counts, "mean error": means})[counts >= MIN_SLICE_ROWS]
