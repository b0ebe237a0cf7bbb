"""Decides which folds each extra row may train. The folds are made without those rows."""

import logging
from dataclasses import fields, replace
from typing import Any

import numpy as np

from podium.arrays import Array, take_rows
from podium.errors import InputError
from podium.examples import Examples
from podium.folds import Fold, Validator

logger = logging.getLogger("podium")

MAX_SILENT_EXCLUDED_FRACTION = 0.5


def drop_extra_rows(examples: Examples) -> Examples:
    """Return the examples that the task would have without `extra_train` and `pseudo_labels`.

    Raises:
        InputError: The task has one of those keys, and its domain does not read it.
    """
    if not examples.extra_row_count:
        for key in ("extra_train", "pseudo_labels"):
            if getattr(examples.task, key) is not None:
                raise InputError(f"kind={examples.task.kind!r} does not support `{key}`. Remove the key.")
        return examples
    own_rows = slice(len(examples) - examples.extra_row_count)
    values = {field.name: getattr(examples, field.name) for field in fields(examples)}
    sliced: dict[str, Any] = {
        name: value[own_rows]
        for name, value in values.items()
        if isinstance(value, np.ndarray) and len(value) == len(examples)
    }
    sliced |= {name: take_rows(values[name], own_rows) for name in ("columns", "origins", "training_only")}
    return replace(examples, **sliced, extra_row_count=0, pseudo_label_count=0)


def add_extra_rows(folds: list[Fold], validator: Validator, examples: Examples) -> tuple[list[Fold], bool]:
    """Add to each fold's training rows the extra rows that reveal nothing about its validation rows.

    A pseudo-label trains no fold, because the model that made it has learnt the validation rows' targets.

    Args:
        folds: The folds of `drop_extra_rows(examples)`.
        validator: The source of `folds`.
        examples: All examples.

    Returns:
        The folds, and whether some extra rows train none of them.
    """
    if not examples.extra_row_count:
        return folds, False
    rows = np.arange(len(examples) - examples.extra_row_count, len(examples) - examples.pseudo_label_count)
    is_excluded = np.array([_find_leaking_rows(fold, validator, examples)[rows] for fold in folds])
    if is_excluded.sum() > MAX_SILENT_EXCLUDED_FRACTION * is_excluded.size:
        logger.warning(
            "A fold trains on only %.0f%% of `extra_train`. The other rows duplicate its validation rows, "
            "share their group, or lie in their period or later. The score shows little of their effect.",
            100 * (1 - is_excluded.mean()),
        )
    extended = [
        Fold(np.append(fold.train, rows[~mask]), fold.valid)
        for fold, mask in zip(folds, is_excluded, strict=True)
    ]
    return extended, bool(examples.pseudo_label_count or is_excluded.all(axis=0).any())


def _find_leaking_rows(fold: Fold, validator: Validator, examples: Examples) -> Array:
    """Return a mask [N] that is true for the extra rows that must not train `fold`."""
    is_leaking = validator.find_leaking_rows(examples, fold.valid)
    # Times of different users are not comparable, so a validated user's extra rows are all excluded.
    for key in (examples.first_duplicates, examples.group, examples.query, examples.time_per):
        if key is not None:
            is_leaking = is_leaking | np.isin(key, key[fold.valid])
    if examples.time is None:
        # Forward folds then follow the file's order, in which an extra row has no position.
        return is_leaking | validator.forward
    if examples.time_per is not None:
        return is_leaking
    return is_leaking | _find_untrained_period(fold, examples.time, is_forward=validator.forward)


def _find_untrained_period(fold: Fold, times: Array, *, is_forward: bool) -> Array:
    """Return a mask [N] of the times in the gap that the training rows leave around the validation rows."""
    train_times, valid_times = times[fold.train], times[fold.valid]
    start, end = np.fmin.reduce(valid_times), np.fmax.reduce(valid_times)
    if not is_forward and ((train_times > start) & (train_times < end)).any():
        return np.zeros(len(times), bool)
    earlier, later = train_times[train_times < start], train_times[train_times > end]
    is_before = times <= earlier.max() if len(earlier) else times < start
    is_after = times >= later.min() if len(later) else times > end
    return ~is_before if is_forward else ~(is_before | is_after)
