"""`podium score`: validates a submission's shape, and scores it against known answers."""

from pathlib import Path

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.errors import InputError
from podium.reading import read_table
from podium.registry import get_installed_registry
from podium.schema import (
    align_rows_by_id,
    drop_saved_index,
    find_column,
    read_finite_numbers,
    require_columns,
)
from podium.task import Task
from podium_table.labels import MISSING
from podium_table.multi_target import TARGET_VALUE, convert_to_long_format
from podium_table.survival import read_events
from podium_table.targets import choose_metric, encode_target, has_target, is_regression_target
from podium_workbench.kaggle.sample_submission import find_class_columns


def validate_submission(task: Task, path: Path) -> str:
    """Check a submission against the task's sample submission, or else its test.

    Args:
        task: The loaded task.
        path: The submission file.

    Returns:
        A sentence that says what the file was compared with.

    Raises:
        InputError: The header, the ids or a value is invalid.
    """
    submission = _read_submission(task, path)
    for name in submission.columns[submission.isna().any()]:
        raise InputError(f"{path}, column {name!r} has empty cells. Answer every row.")
    if task.sample_submission is not None:
        reference = drop_saved_index(read_table(task.sample_submission))
        key = submission.columns[0]
        if list(submission) != list(reference):
            raise InputError(
                f"{path} has the header {list(submission)}, but the sample has {list(reference)}. "
                "Use the sample's header."
            )
    else:
        reference = get_installed_registry().get("domains", task.kind).test_rows(task)
        key = task.id
    for target in task.target:
        _TargetReader(task, target).read_predictions(submission)
    if reference is None:
        return f"{path} has {len(submission):,} rows. The task has no sample or test to compare them with."
    is_in_order = align_rows_by_id(submission, reference, key).index.is_monotonic_increasing
    reference_name = "the test" if task.sample_submission is None else "the sample"
    return f"{path} matches {reference_name}{'' if is_in_order else ', though in another order'}."


def grade_submission(task: Task, path: Path, answers_path: Path) -> tuple[str, float]:
    """Score a submission with the task's metric.

    Args:
        task: The loaded task.
        path: The submission file.
        answers_path: A table of the test's ids and targets.

    Returns:
        The metric's name and the score, which for several targets is the mean of their scores.
    """
    submission = _read_submission(task, path)
    answers = read_table(answers_path)
    if domain_result := get_installed_registry().get("domains", task.kind).grade(task, submission, answers):
        return domain_result
    answers = require_columns(answers, task.target)
    submission = align_rows_by_id(submission, answers, task.id)
    scores = []
    for target in (_TargetReader(task, name) for name in task.target):
        is_known = target.find_known(answers)
        score_function = target.metric.bind(**_read_metric_arguments(task, answers[is_known]))
        scores.append(
            score_function(
                target.read_truth(answers[is_known]), target.read_predictions(submission[is_known])
            )
        )
    return target.metric.name, float(np.mean(scores))


def _read_submission(task: Task, path: Path) -> pd.DataFrame:
    if task.format not in (None, "sample"):
        raise InputError(
            f"Submissions with format={task.format!r} cannot be scored. Remove `format` from the task."
        )
    return drop_saved_index(read_table(path))


class _TargetReader:
    """Reads one target's truths and predictions as the metric takes them, with the training classes."""

    def __init__(self, task: Task, name: str) -> None:
        train = require_columns(read_table(task.train), task.target)
        # Several targets share their classes, as they do in training.
        train_values = (
            train[name]
            if len(task.target) == 1
            else convert_to_long_format(train[task.target], task.target)[TARGET_VALUE]
        )
        self.name = name
        self.is_single_target = len(task.target) == 1
        self.metric = choose_metric(task, train_values.dropna(), get_installed_registry())
        is_regression = is_regression_target(train_values, self.metric)
        self.labels = None if is_regression else encode_target(train_values, self.metric, task)
        self.classes = self.labels.classes if self.labels else []

    def find_known(self, answers: pd.DataFrame) -> Array:
        """Return a mask of the rows of `answers` that have this target."""
        if self.labels is None:
            return has_target(answers, self.name, is_number=True)
        return self.labels.encode_column(answers[self.name]) != MISSING

    def read_truth(self, answers: pd.DataFrame) -> Array:
        """Return the target's values or class indices [N] in `answers`."""
        return (
            self._encode_labels(answers, self.name)
            if self.classes
            else read_finite_numbers(answers, self.name)
        )

    def read_predictions(self, submission: pd.DataFrame) -> Array:
        """Return the predictions in `submission`: [N], or probabilities [N, K] for K > 2 classes."""
        column = find_column(submission, self.name) or (
            submission.columns[-1] if self.is_single_target else self.name
        )
        if self.labels is not None and self.metric.postprocess == "top_k":
            return self.labels.encode_rankings(require_columns(submission, [column])[column])
        if self.metric.takes == "label":
            return self._encode_labels(submission, column)
        names = list(find_class_columns(list(submission), self.classes).values())
        if len(self.classes) <= 2:
            return read_finite_numbers(submission, names[-1] if names else column)
        probabilities = np.column_stack(
            [read_finite_numbers(submission, name) for name in names or self.classes]
        )
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def _encode_labels(self, frame: pd.DataFrame, name: str) -> Array:
        assert self.labels is not None
        column = require_columns(frame, [name])[name]
        codes = self.labels.encode_column(column)
        for label in column[codes < 0]:
            raise InputError(
                f"{frame.attrs['source']}, column {name!r}: {label!r} is not a training class. "
                f"Use one of {self.classes[:20]}."
            )
        return codes


def _read_metric_arguments(task: Task, answers: pd.DataFrame) -> dict[str, Array | None]:
    """Return the weights, groups, queries and events from `answers`, or else from the test."""
    arguments: dict[str, Array | None] = dict.fromkeys(["weight", "group", "query", "event"])
    for key in arguments:
        if (name := getattr(task, key, None)) is None:
            continue
        source = answers
        if not find_column(answers, name) and task.test is not None:
            source = align_rows_by_id(read_table(task.test), answers, task.id)
        if key == "event":
            arguments[key] = read_events(source, name)
        elif key == "query" or find_column(source, name):
            values = require_columns(source, [name])[name]
            arguments[key] = read_finite_numbers(source, name) if key == "weight" else pd.factorize(values)[0]
    return arguments
