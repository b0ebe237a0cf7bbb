"""Builds and formats the report of `podium monitor`."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from pydantic import BaseModel

from podium.arrays import Array, count_rows
from podium.bundle import build_request, find_bundle, load, read_manifest
from podium.bundle.explanation_table import list_output_names
from podium.bundle.profile import PROFILE_FILENAME, Profile, build_profile, read_profile
from podium.errors import InputError
from podium.manifest import Manifest
from podium_serve.monitoring.drift import ColumnDrift, DriftCounter
from podium_serve.monitoring.grading import Grade, grade_log
from podium_serve.monitoring.log_reader import LogReader
from podium_serve.observability.prediction_log import INPUT_PREFIX, OUTPUT_PREFIX

PREDICTION_COLUMN = f"{OUTPUT_PREFIX}prediction"


class Report(BaseModel):
    """The result of `podium monitor`.

    Attributes:
        row_count: The number of logged rows in the period.
        columns: The compared inputs and predictions, by descending index.
        grade: The metric on the labelled rows, or None without labels.
        validation_score: The run's score, if it is stored and `grade` uses the same metric.
    """

    row_count: int
    columns: list[ColumnDrift]
    grade: Grade | None
    validation_score: float | None

    def format_text(self) -> str:
        """Return the report as a summary followed by a table."""
        drifted_count = sum(column.has_drifted for column in self.columns)
        lines = [f"{self.row_count:,} logged rows. {drifted_count} of {len(self.columns)} columns drifted."]
        if grade := self.grade:
            baseline = "" if self.validation_score is None else f" (validation: {self.validation_score:.5g})"
            lines.append(f"{grade.metric}: {grade.score:.5g} on {grade.row_count:,} labelled rows{baseline}")
        rows = [
            {
                "column": column.name,
                "PSI": f"{column.stability_index:.3f}",
                "missing": f"{column.missing_fraction:.1%}",
                "reference missing": f"{column.reference_missing_fraction:.1%}",
                "status": "DRIFT" if column.has_drifted else "ok",
            }
            for column in self.columns
        ]
        return "\n".join([*lines, "", pd.DataFrame(rows).to_string(index=False)] if rows else lines)


def build_report(
    run: Path,
    log: LogReader,
    *,
    labels: Path | None = None,
    reference: Path | None = None,
    metric: str | None = None,
    label_columns: Sequence[str] = (),
    threshold: float = 0.2,
) -> Report:
    """Analyse a prediction log.

    Args:
        run: The run or bundle that was served.
        log: Its prediction log.
        labels: A table of true values, or None to skip grading.
        reference: A file of rows to score and compare with. None uses the bundle's training profile.
        metric: The metric for `labels`. None uses the task's.
        label_columns: ROLE=NAME for further columns of `labels`.
        threshold: The population stability index above which a column has drifted.

    Raises:
        InputError: An argument is invalid, or there is nothing to compare or grade.
    """
    if (metric or label_columns) and not labels:
        raise InputError("--metric and --column have no effect without labels. Add --labels FILE.")
    directory = find_bundle(run)
    manifest = read_manifest(directory)
    stored = read_profile(directory) or Profile(inputs={}, predictions=[])
    profile = _profile_file(directory, reference, stored.time_column) if reference else stored
    if not (profile.inputs or profile.predictions or labels):
        raise InputError(
            f"{directory} has no histograms in {PROFILE_FILENAME} to compare with. "
            "Give --reference FILE, such as the training file, or --labels FILE."
        )
    row_count, columns = _compare_log(manifest, profile, log, threshold)
    grade = grade_log(manifest, log, labels, metric, label_columns) if labels else None
    is_same_metric = grade is None or grade.metric == manifest.metric
    validation_score = stored.validation_score if is_same_metric else None
    return Report(row_count=row_count, columns=columns, grade=grade, validation_score=validation_score)


def _profile_file(directory: Path, path: Path, time_column: str | None) -> Profile:
    bundle = load(directory)
    rows = build_request(bundle.manifest, bundle.read_rows(path))
    if not count_rows(rows):
        raise InputError(f"--reference {path} has no rows. Give at least 1.")
    is_list = bundle.manifest.output_spec.kind == "items"
    predictions = [] if is_list else _split_columns(bundle.score(rows)["prediction"])
    return build_profile(bundle.manifest.inputs, rows, predictions, time_column)


def _split_columns(predictions: Array) -> list[Array]:
    return list(predictions.reshape(len(predictions), -1).T)


def _compare_log(
    manifest: Manifest, profile: Profile, log: LogReader, threshold: float
) -> tuple[int, list[ColumnDrift]]:
    inputs = {INPUT_PREFIX + name: histogram for name, histogram in profile.inputs.items()}
    names = [f"{PREDICTION_COLUMN}[{name}]" for name in list_output_names(manifest)]
    predictions = dict(zip(names, profile.predictions, strict=False))
    counter = DriftCounter(inputs | predictions)
    row_count = 0
    for rows in log.iterate_columns([*inputs, PREDICTION_COLUMN]):
        row_count += count_rows(rows)
        for name in inputs:
            counter.add_values(name, rows[name])
        if PREDICTION_COLUMN in rows:
            for name, values in zip(predictions, _split_columns(rows[PREDICTION_COLUMN]), strict=False):
                counter.add_values(name, values)
    return row_count, counter.compare_columns(threshold)
