"""Conversions at both ends of a prediction: test file to request, and output tensors to submission."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from podium.arrays import Rows
from podium.manifest import Manifest
from podium.reading import read_batches, read_table
from podium.registry import Registry
from podium.schema import find_column, to_rows


def read_rows(manifest: Manifest, rows: pd.DataFrame | Path | str, registry: Registry) -> pd.DataFrame:
    """Read the rows to predict with the reader that read the task's test file.

    Args:
        manifest: The bundle's manifest.
        rows: A DataFrame or a file with the columns of the test file.
        registry: The plugins, for the manifest's `Format`.
    """
    answer = manifest.answer
    if answer.format and not answer.keeps_empty_rows:
        return registry.get("formats", answer.format).read(rows)
    return read_table(rows, keep_empty_rows=answer.keeps_empty_rows)


def read_row_batches(manifest: Manifest, rows: Path, registry: Registry) -> Iterable[pd.DataFrame]:
    """Read the file `rows` as `read_rows` does, but in batches unless the format needs all rows at once."""
    answer = manifest.answer
    if answer.format and registry.get("formats", answer.format).needs_all_rows(answer.layout):
        return [read_rows(manifest, rows, registry)]
    return read_batches(rows, keep_empty_rows=answer.keeps_empty_rows)


def build_request(manifest: Manifest, frame: pd.DataFrame) -> Rows:
    """Return the columns of `frame` that `manifest.inputs` lists, converted to their training types.

    Raises:
        InputError: A required column is absent, or a value cannot be converted.
    """
    rows = to_rows(frame, [column for column in manifest.inputs if not column.is_list])
    for column in manifest.inputs:
        if column.is_list and column.name in frame:
            rows[column.name] = column.convert_lists(frame[column.name])
    return rows


def build_submission(
    manifest: Manifest, frame: pd.DataFrame, outputs: Rows, registry: Registry
) -> pd.DataFrame:
    """Convert output tensors to a submission.

    Args:
        manifest: The bundle's manifest. Its `output_spec` gives the predicted columns.
        frame: The N rows that were scored.
        outputs: The output tensors by name, each with N rows.
        registry: The plugins, for the manifest's `Format`.

    Returns:
        The id column and the predicted columns, reshaped by the format if there is one.
    """
    answer = manifest.answer
    submission = manifest.output_spec.build_frame(outputs).set_axis(frame.index)
    if answer.id and (id_column := find_column(frame, answer.id)):
        submission.insert(0, answer.id, frame[id_column], allow_duplicates=True)
    if answer.format:
        submission = registry.get("formats", answer.format).shape(submission, frame, answer.layout)
    return manifest.output_spec.convert_types(submission)
