"""Stores the background of a run's bundle, and explains a sample of rows for the report."""

import time
from functools import partial

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, count_rows, take_rows
from podium.bundle import Bundle
from podium.bundle.background import build_background, select_shuffle
from podium.bundle.explanation_table import list_output_names
from podium.bundle.shapley import estimate_shapley_values
from podium.bundle.storage import save_background
from podium.examples import Examples
from podium.results import Section

MIN_ROWS = 12
MAX_ROWS = 120
PERMUTATION_COUNT = 3
SAMPLE_ROWS = 256
MAX_PLOTTED_COLUMNS = 12


def write_background(bundle: Bundle, examples: Examples) -> None:
    """Add a background built from `examples` to `bundle` and its directory, if it can be explained."""
    if sample := _sample_requests(bundle, examples, SAMPLE_ROWS):
        background = build_background(bundle.manifest.inputs, examples.columns)
        bundle.background = select_shuffle(background, partial(_compute_predictions, bundle), sample)
        save_background(bundle.folder, bundle.background)


def explain_sample(bundle: Bundle, examples: Examples, timeout_seconds: float) -> list[Section]:
    """Return the report's plot of contributions, or [] if `MIN_ROWS` rows would exceed the time limit.

    Args:
        bundle: The exported ensemble.
        examples: Supplies the rows to explain.
        timeout_seconds: The time limit, which determines the row count.
    """
    inputs = bundle.manifest.inputs
    if not (sample := _sample_requests(bundle, examples, MAX_ROWS)):
        return []
    predict = partial(_compute_predictions, bundle)
    start_time = time.perf_counter()
    predict(sample)
    row_seconds = (
        (time.perf_counter() - start_time) / count_rows(sample) * 2 * PERMUTATION_COUNT * len(inputs)
    )
    row_count = min(count_rows(sample), int(timeout_seconds / (row_seconds + 1e-9)))
    if row_count < MIN_ROWS:
        return []
    sample = take_rows(sample, slice(row_count))
    background = build_background(inputs, examples.columns, PERMUTATION_COUNT)
    _, contributions = estimate_shapley_values(predict, sample, background, PERMUTATION_COUNT)
    contributions = contributions.reshape(row_count, len(inputs), -1)
    part = np.abs(contributions).sum(axis=(0, 1)).argmax()
    name = list_output_names(bundle.manifest)[part]
    classes = bundle.manifest.classes
    subject = name
    if classes:
        subject = f"the probability of {name if len(classes) > 2 else f'{name} = {classes[1]}'}"
    return [_build_section(sample, contributions[:, :, part], subject)]


def _compute_predictions(bundle: Bundle, rows: Rows) -> Array:
    return bundle.score(rows)["prediction"]


def _sample_requests(bundle: Bundle, examples: Examples, max_rows: int) -> Rows:
    """Return random examples as a request, or no columns if `bundle` cannot explain them."""
    names = [column.name for column in bundle.manifest.inputs]
    if not bundle.is_explainable or not examples.columns.keys() >= set(names):
        return {}
    indices = np.random.default_rng(0).choice(len(examples), min(len(examples), max_rows), replace=False)
    return {name: examples.columns[name][indices] for name in names}


def _build_section(sample: Rows, contributions: Array, subject: str) -> Section:
    names = list(sample)
    order = np.argsort(-np.abs(contributions).mean(axis=0), kind="stable")[:MAX_PLOTTED_COLUMNS]
    parts = []
    for index in order:
        values = sample[names[index]]
        percentiles = np.nan if values.dtype == object else pd.Series(values).rank(pct=True)
        columns = {"column": names[index], "contribution": contributions[:, index], "value": percentiles}
        parts.append(pd.DataFrame(columns))
    text = (
        f"How far each input column moves {subject} from the base value, for the whole ensemble. Each point "
        f"is one of {len(contributions)} training rows. These Shapley values are approximate: "
        "the explain command gives more precise ones for any row."
    )
    return Section("Contributions", text, pd.concat(parts, ignore_index=True), "strip")
