"""The report's table of the worst errors, in the terms of the task's metric."""

import warnings

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.examples import Examples
from podium.report.context import ReportContext
from podium.results import Section

MAX_WORST_ROWS = 10
SHORTLIST_ROWS = 25
MIN_PROBABILITY = 1e-15


def build_worst_error_sections(context: ReportContext) -> list[Section]:
    """Return the validated rows of `context` with the largest errors, or [] for lists of items."""
    examples = context.examples
    if examples.answer.output == "items":
        return []
    rows = context.rows
    scores = context.predictions[rows]
    if examples.classes:
        probabilities = scores if examples.width > 1 else np.hstack([1 - scores, scores])
        labels = np.array(examples.classes, object)
        target = examples.target[rows].astype(int)
        true_probability = probabilities[np.arange(len(rows)), target]
        error_name = "log loss"
        errors = -np.log(np.maximum(true_probability, MIN_PROBABILITY))
        columns = {
            "truth": labels[target],
            "most probable": labels[probabilities.argmax(axis=1)],
            "probability of truth": true_probability,
        }
        shortlist = _select_largest(errors)
    else:
        truth = examples.truth[rows]
        predicted = examples.restored(rows, scores[:, 0])
        error_name = "absolute error"
        errors = np.abs(truth - predicted)
        columns = {"truth": truth, "predicted": predicted}
        # Calling the metric for every row is too slow. A row that is worst by a usual metric has an extreme
        # residual: absolute, relative, or on the scale that the models fit.
        residuals = predicted - truth
        scaled = [residuals / (np.abs(scale) + 1e-9) for scale in (1, truth, predicted)]
        scaled.append(scores[:, 0] - examples.target[rows])
        shortlist = np.unique([_select_largest(sign * values) for values in scaled for sign in (1, -1)])
    errors = errors[shortlist]
    text = f"Among {len(rows):,} validated rows, by out-of-fold prediction."
    if (row_scores := _score_single_rows(examples, rows[shortlist], scores[shortlist])) is None:
        text += f" {examples.metric.name} gives no loss for one row, so the rows are ranked by {error_name}."
    else:
        error_name, errors = examples.metric.name, row_scores
    order = np.argsort(-errors, kind="stable")[:MAX_WORST_ROWS]
    worst = shortlist[order]
    details = {name: values[worst] for name, values in columns.items()} | {error_name: errors[order]}
    table = pd.concat([pd.DataFrame(examples.identify_rows(rows[worst])), pd.DataFrame(details)], axis=1)
    return [Section("Worst errors", text, table)]


def _select_largest(values: Array) -> Array:
    count = min(SHORTLIST_ROWS, len(values))
    return np.argpartition(-values, count - 1)[:count]


def _score_single_rows(examples: Examples, rows: Array, scores: Array) -> Array | None:
    """Return the metric of each of `rows` alone, or None if it is not a loss that is defined for one row."""
    if examples.metric.greater_is_better or examples.metric.takes not in ("value", "probability"):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            errors = np.array([examples.judge(rows[[index]])(scores[[index]]) for index in range(len(rows))])
    except Exception:
        # A user's metric may reject a single row with any error, which must not lose the finished run.
        return None
    return errors if len(np.unique(errors[np.isfinite(errors)])) > 1 else None
