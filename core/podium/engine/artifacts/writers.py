"""Writes a run's submission, tables, report and result."""

from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow
from pydantic import BaseModel

from podium.arrays import Rows, take_rows
from podium.atomic_write import write_atomically
from podium.engine.artifacts.ownership import RESULT_FILE, TEST_FILE
from podium.engine.context.split import Split
from podium.engine.ensemble.fitting import FittedBlend
from podium.engine.search.progress import Progress
from podium.examples import Examples
from podium.manifest import Answer
from podium.reading import write_table
from podium.registry import Registry
from podium.report import ReportContext, write_report
from podium.results import Result, Section

METRIC_FIELDS = ("weight", "group", "query", "part", "naive_error", "event")
"""The fields of `Examples` that a metric may need, besides the truth."""


def resolve_answer(examples: Examples, test: pd.DataFrame | None, registry: Registry) -> Answer:
    """Return the layout of the submission.

    Args:
        examples: Supplies the domain's layout, which the task's `format` or `sample_submission` overrides.
        test: The test rows.
        registry: Supplies the format.
    """
    task = examples.task
    name = task.format or ("sample" if task.sample_submission is not None else None)
    if name is None:
        return examples.answer
    contest_format = registry.get("formats", name)
    update = {
        "format": name,
        "layout": contest_format.layout(examples, test),
        "header": contest_format.header,
    }
    return examples.answer.model_copy(update=update)


def write_submission(submission: pd.DataFrame, answer: Answer, registry: Registry, directory: Path) -> None:
    """Write submission.csv, and a copy under the file name that the contest's format requires.

    Args:
        submission: The predictions.
        answer: Their layout.
        registry: Supplies the format.
        directory: The output directory.
    """
    contest_filename = answer.format and registry.get("formats", answer.format).filename
    for name in filter(None, ["submission.csv", contest_filename]):
        write_table(submission, directory / name, answer.header)


def write_test_rows(rows: pd.DataFrame, directory: Path) -> None:
    """Save test `rows` in `directory` for a later blend, which needs --test if Parquet cannot store them."""
    with suppress(pyarrow.ArrowException):
        write_table(rows, directory / TEST_FILE)


def write_json(model: BaseModel, path: Path, indent: int | None = 1) -> None:
    """Write `model` to `path` atomically, with `indent` spaces per level or on one line."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(model.model_dump_json(indent=indent), encoding="utf-8")


def write_results(
    result: Result,
    fitted: FittedBlend,
    split: Split,
    members: Rows,
    sections: list[Section],
    progress: Progress,
    directory: Path,
) -> None:
    """Write folds.parquet, oof.parquet, report.html and result.json.

    Args:
        result: Its `timings` and `seconds` are set in place.
        fitted: The exported blend.
        split: The run's folds.
        members: Each member's out-of-fold predictions, by name.
        sections: Further sections of the report.
        progress: Supplies the timings.
        directory: The output directory.
    """
    folds = split.to_table()
    origins = take_rows(fitted.examples.origins, folds["row"].to_numpy())
    write_table(folds.assign(**origins), directory / "folds.parquet")
    write_table(_build_out_of_fold_table(fitted, split), directory / "oof.parquet")
    result.timings = progress.timings
    result.seconds = sum(progress.timings.values())
    report_context = ReportContext(
        result, fitted.examples, split.validated, fitted.predictions, members, sections
    )
    write_report(report_context, directory / "report.html")
    progress.end_phase("report")
    result.seconds = sum(progress.timings.values())
    write_json(result, directory / RESULT_FILE)
    progress.print_message(result.format_score())


def _build_out_of_fold_table(fitted: FittedBlend, split: Split) -> pd.DataFrame:
    """Return each validated example's index, truth and prediction, on the submission's scale."""
    examples = fitted.examples
    rows = split.validated
    predictions = fitted.tuning_predictions[rows]
    if examples.width > 1:
        columns = {
            f"prediction:{label}": predictions[:, index] for index, label in enumerate(examples.classes)
        }
    else:
        columns = {"prediction": examples.restored(rows, predictions[:, 0])}
    fields = {name: getattr(examples, name) for name in METRIC_FIELDS}
    columns |= {name: values[rows] for name, values in fields.items() if values is not None}
    return pd.DataFrame({"row": rows, "truth": examples.truth[rows], **columns})
