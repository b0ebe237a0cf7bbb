"""Infers the id, target, metric and time from a training table, a test table and a sample submission."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from podium.errors import InputError
from podium.parsing import NUMBER_STYLE_KEY, UnreadableError, to_numbers
from podium.schema import find_column, to_rows
from podium_table.labels import encode_labels
from podium_workbench.kaggle.download import ID_COLUMN_NAME, Download, InferredKey, find_date_columns
from podium_workbench.kaggle.sample_submission import find_class_columns, normalize_labels

MAX_NUMBERED_CLASSES = 20
MAX_LABELS = 1000


def infer_table_keys(download: Download) -> dict[str, InferredKey]:
    """Return the values of `id`, `target`, `metric` and `time` that the tables imply, by key."""
    inferred_keys = {"id": _infer_id(download), "target": (target := _infer_target(download))}
    inferred_keys |= {
        "metric": None if target.choices else _infer_metric(download, target.value),
        "time": _infer_time(download),
    }
    return {key: inferred for key, inferred in inferred_keys.items() if inferred}


def _infer_id(download: Download) -> InferredKey | None:
    for name in download.sample.columns[:1]:
        found = find_column(download.test, name)
        # A column with repeated values is one part of a compound key, and remains a feature.
        if found and not download.is_missing_from_test(name) and download.test[found].is_unique:
            return InferredKey(found, "It is the sample submission's first column.")
    for name in download.test:
        if ID_COLUMN_NAME.search(name) and download.test[name].is_unique:
            return InferredKey(name, "It is named like an id, and differs in every row of the test.")
    return None


def _infer_target(download: Download) -> InferredKey:
    train_only = [name for name in download.train if download.is_missing_from_test(name)]
    sample_targets = [find_column(download.train[train_only], name) for name in download.answer_columns]
    if sample_targets and all(sample_targets):
        return InferredKey(
            sample_targets[0] if len(sample_targets) == 1 else sample_targets,
            "The sample submission asks for it.",
        )
    if len(class_targets := [name for name in train_only if _has_class_columns(download, name)]) == 1:
        return InferredKey(class_targets[0], "The sample submission has a column for each of its classes.")
    if len(train_only) == 1:
        return InferredKey(train_only[0], "It is the one training column that the test lacks.")
    reason = "The test lacks each of them." if train_only else "The test has every training column."
    return InferredKey(None, reason, tuple(train_only or download.train)[:30])


def _list_labels(download: Download, name: str) -> pd.Series:
    return pd.Series(encode_labels(download.train[name]).classes, dtype="str")


def _has_class_columns(download: Download, name: str) -> bool:
    labels = _list_labels(download, name)
    return 2 <= len(labels) == len(download.answer_columns) and bool(
        find_class_columns(download.answer_columns, list(labels))
    )


def _infer_metric(download: Download, target: str | list[str]) -> InferredKey:
    names = [target] if isinstance(target, str) else target
    metric, reason = _select_metric(download, names)
    if metric is None:
        return InferredKey(None, reason, ("accuracy", "rmse"))
    return InferredKey(metric, f"{reason} No file names the contest's metric, so check it.")


def _select_metric(download: Download, names: list[str]) -> tuple[str | None, str]:
    if _has_class_columns(download, names[0]):
        return "logloss", "The sample holds a probability for each class."
    labels = pd.concat([_list_labels(download, name) for name in names]).drop_duplicates()
    numbers = _try_parse_numbers(labels, download.train.attrs.get(NUMBER_STYLE_KEY))
    sample_values = pd.unique(download.sample[download.answer_columns].head(1000).to_numpy(str).ravel())
    has_few_labels = len(labels) <= (MAX_LABELS if numbers is None else MAX_NUMBERED_CLASSES)
    sample_has_labels = (
        has_few_labels
        and len(sample_values)
        and set(normalize_labels(sample_values)) <= set(normalize_labels(labels))
    )
    listed_labels = [str(value).split() for value in sample_values]
    are_lists = has_few_labels and not sample_has_labels and min(map(len, listed_labels), default=0) > 1
    if are_lists and set(normalize_labels(np.concatenate(listed_labels))) <= set(normalize_labels(labels)):
        return f"map@{max(map(len, listed_labels))}", "The sample lists several labels for each row."
    if len(labels) == 2:
        # A sample of nothing but zeros may as well stand for probabilities.
        if sample_has_labels and (numbers is None or len(sample_values) > 1):
            return "accuracy", "The sample holds labels."
        return "auc", "There are two classes, and the sample does not ask for labels."
    if numbers is not None and sample_has_labels and len(sample_values) == 1:
        return None, "The target's few numbers may be classes or amounts, and the sample does not say."
    if numbers is None or sample_has_labels:
        return "accuracy", "The target holds labels."
    if numbers.min() > 0 and pd.Series(numbers).skew() > 1:
        return "rmsle", "The target is a positive number with a long tail."
    return "rmse", "The target is a number."


def _infer_time(download: Download) -> InferredKey | None:
    shared = [name for name in download.train if not download.is_missing_from_test(name)]
    for column in find_date_columns(download.train[shared]):
        with suppress(InputError):
            train_times, test_times = (
                to_rows(frame, [column])[column.name] for frame in (download.train, download.test)
            )
            if np.fmin.reduce(test_times) >= np.fmax.reduce(train_times):
                return InferredKey(column.name, "The test follows training in it, so folds run forward too.")
    return None


def _try_parse_numbers(labels: pd.Series, style: str | None) -> Any:
    with suppress(UnreadableError):
        return to_numbers(labels, style)
    return None
