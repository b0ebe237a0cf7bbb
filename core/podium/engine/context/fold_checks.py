"""Checks of a validator's folds, which are made for built-in and third-party validators alike."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.errors import InputError
from podium.examples import Examples
from podium.folds import Fold, Validator


def check_folds(name: str, validator: Validator, folds: Iterable[Fold], examples: Examples) -> list[Fold]:
    """Refuse folds that would crash training or leak validation targets.

    Args:
        name: The validator's registered name, for error messages.
        validator: The source of `folds`. Its `forward` attribute decides which checks apply.
        folds: The result of `validator.split`.
        examples: The examples that were split.

    Returns:
        The same folds, with indexes in ascending order.

    Raises:
        InputError: There is no fold, or a fold is invalid.
    """
    checked = []
    for number, fold in enumerate(folds, start=1):
        train, valid = np.asarray(fold.train), np.asarray(fold.valid)
        problem = (
            _find_index_problem("train", train, len(examples))
            or _find_index_problem("valid", valid, len(examples))
            or _find_overlap(train, valid, validator, examples)
            or _find_future_rows(train, valid, validator, examples)
        )
        if problem:
            raise InputError(f"Validator {name!r}, fold {number}: {problem}, or choose another `validator`.")
        checked.append(Fold(np.sort(train).astype(np.int64), np.sort(valid).astype(np.int64)))
    if not checked:
        raise InputError(
            f"Validator {name!r} cannot split these {len(examples)} rows: it returned no fold. "
            "Give more rows, or choose another `validator`."
        )
    return checked


def _find_index_problem(field: str, indexes: Array, row_count: int) -> str | None:
    if not indexes.size:
        return f"`{field}` is empty. Return only folds with both training and validation rows"
    if indexes.ndim != 1 or indexes.dtype.kind not in "iu":
        return (
            f"`{field}` has dtype {indexes.dtype} and shape {indexes.shape}. "
            "Return a vector of integer row indexes, as np.flatnonzero does"
        )
    if len(outside := indexes[(indexes < 0) | (indexes >= row_count)]):
        return f"`{field}` has the row index {outside[0]}. Return indexes in [0, {row_count})"
    return None


def _find_overlap(train: Array, valid: Array, validator: Validator, examples: Examples) -> str | None:
    if len(repeated := np.flatnonzero(np.bincount(valid.astype(np.int64)) > 1)):
        return f"`valid` repeats row {repeated[0]}. Return each validation row once per fold"
    keys = {
        "row": np.arange(len(examples)),
        "query": examples.query,
        # A forward fold may predict a group's later rows from its earlier rows.
        "group": None if validator.forward else examples.group,
    }
    for label, key in keys.items():
        if key is not None and len(shared := valid[np.isin(key[valid], key[train])]):
            subject = f"row {shared[0]}" if label == "row" else f"the {label} of row {shared[0]}"
            return f"{subject} is in both `train` and `valid`. Keep each {label} on one side"
    return None


def _find_future_rows(train: Array, valid: Array, validator: Validator, examples: Examples) -> str | None:
    if not validator.forward or examples.time is None:
        return None
    times = pd.Series(examples.time)
    if examples.query is not None:
        times = times.groupby(examples.query).transform("min")
    scope = examples.time_per
    if scope is None and validator.forward_per_group:
        scope = examples.group
    if scope is None:
        scope = np.zeros(len(examples), np.int64)
    validation_start = np.full(scope.max() + 1, np.inf)
    np.fmin.at(validation_start, scope[valid], times.to_numpy()[valid])
    if len(late := train[times.to_numpy()[train] >= validation_start[scope[train]]]):
        return (
            f"training row {late[0]} is not earlier than the validation rows, although `forward` is True. "
            "Train on strictly earlier times and keep equal times on one side"
        )
    return None
