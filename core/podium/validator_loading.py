"""Converts a task's `validator`, `validator_settings` and `fold_column` to a `Validator`."""

import copy
import inspect
import warnings
from annotationlib import Format
from dataclasses import dataclass
from typing import Any, override

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.errors import InputError
from podium.examples import Examples
from podium.folds import Fold, Validator
from podium.registry import Registry
from podium.settings import check_setting_types
from podium.task import Splitter, Task

MAX_FOLD_COUNT = 100
TRAINING_ONLY_FOLDS = ("", "-1")
"""The values of a fold column whose rows are never validated on. -1 is scikit-learn's convention."""


def load_validator(task: Task, registry: Registry) -> tuple[str, Validator] | None:
    """Create the validator that a task selects.

    Args:
        task: Supplies `validator`, `validator_settings` and `fold_column`.
        registry: Resolves a registered name.

    Returns:
        The validator's name for messages and results, and the validator. None if the task selects none.

    Raises:
        InputError: The keys contradict each other, the name is unknown or a setting is invalid.
    """
    if task.validator is None and task.validator_settings:
        raise InputError(
            f"validator_settings={task.validator_settings} needs a `validator`. Name one, or remove the key."
        )
    if task.fold_column is not None:
        _reject_keys(task, f"fold_column={task.fold_column!r}", "validator", "repeats")
        return f"column {task.fold_column}", ColumnFolds(task.fold_column)
    if task.validator is None:
        return None
    if isinstance(component := task.validator, str):
        validator_type = registry.resolve("validators", component)
        return component, _apply_settings(component, validator_type, task.validator_settings)
    name = (component if isinstance(component, type) else type(component)).__name__
    validator = _apply_settings(name, component, task.validator_settings)
    if isinstance(validator, Validator):
        return name, validator
    _reject_keys(task, f"validator={name}", "repeats")
    return name, SplitterFolds(validator)


def _reject_keys(task: Task, subject: str, *keys: str) -> None:
    for key in keys:
        if (value := getattr(task, key)) != Task.model_fields[key].default:
            raise InputError(f"{subject} determines the folds, so {key}={value!r} has no effect. Remove one.")


def _apply_settings(name: str, component: Any, settings: dict[str, Any]) -> Any:
    """Return `component(**settings)` for a class, and an instance as it is."""
    is_class = isinstance(component, type)
    try:
        if settings:
            check_setting_types(settings, _get_setting_types(component) if is_class else {})
        return component(**settings) if is_class else component
    except (InputError, TypeError, ValueError) as error:
        raise InputError(f"validator_settings of {name!r}: {error}") from error


def _get_setting_types(validator_type: type) -> dict[str, Any]:
    parameters = inspect.signature(validator_type, annotation_format=Format.FORWARDREF).parameters
    return {
        name: Any if p.annotation is p.empty or isinstance(p.annotation, str) else p.annotation
        for name, p in parameters.items()
    }


@dataclass
class ColumnFolds(Validator):
    """One fold for each distinct value of a column of the training table.

    Attributes:
        column: The column's name.
    """

    column: str

    @override
    def list_columns(self) -> list[str]:
        return [self.column]

    @override
    def split(self, examples: Examples, rng: np.random.Generator) -> list[Fold]:
        values = pd.Series(examples.training_only[self.column])
        fold_ids, names = pd.factorize(values.mask(values.isin([-1, *TRAINING_ONLY_FOLDS])), sort=True)
        if not 1 <= len(names) <= MAX_FOLD_COUNT or (fold_ids == 0).all():
            raise InputError(
                f"fold_column={self.column!r} has {values.nunique():,} distinct value(s), such as "
                f"{values.tolist()[0]!r}. Give 2 to {MAX_FOLD_COUNT}, or keep entities together with `group`."
            )
        return [Fold(np.flatnonzero(fold_ids != i), np.flatnonzero(fold_ids == i)) for i in range(len(names))]


class SplitterFolds(Validator):
    """Adapts an object with scikit-learn's `split(X, y, groups)`.

    Args:
        splitter: It gets the labelled training rows in file order. A `TimeSeriesSplit` gets them in order
            of the task's `time`, and its folds are forward.
    """

    def __init__(self, splitter: Splitter) -> None:
        from sklearn.model_selection import TimeSeriesSplit

        self.splitter = splitter
        self.forward = isinstance(splitter, TimeSeriesSplit)

    @override
    def split(self, examples: Examples, rng: np.random.Generator) -> list[Fold]:
        if (source_rows := examples.origins.get("train_row")) is None:
            raise InputError(
                f"validator={self.splitter!r} splits the rows of a table, but the examples of "
                f"kind={examples.task.kind!r} are not such rows. Name a registered `validator`."
            )
        # With several targets, a row has several examples.
        rows = np.unique(source_rows, return_index=True)[1]
        times = examples.time if self.forward else None
        if times is not None:
            rows = rows[np.argsort(times[rows], kind="stable")][: np.isfinite(times[rows]).sum()]
        folds = []
        for pair in self._split_rows(examples, rows, rng):
            train, valid = (np.flatnonzero(np.isin(source_rows, source_rows[side])) for side in pair)
            if times is not None:
                train = train[times[train] < times[valid].min()]
            folds.append(Fold(train, valid))
        return folds

    def _split_rows(self, examples: Examples, rows: Array, rng: np.random.Generator) -> list[list[Array]]:
        """Return the training and validation examples of each fold, among `rows`."""
        splitter: Any = copy.deepcopy(self.splitter)
        if getattr(splitter, "random_state", 0) is None:
            splitter.random_state = int(rng.integers(2**31))
        x = pd.DataFrame(
            {name: values[rows] for name, values in examples.columns.items() if values.ndim == 1}
        )
        groups = examples.query if examples.group is None else examples.group
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The groups parameter is ignored")
                pairs = splitter.split(x, examples.truth[rows], None if groups is None else groups[rows])
                return [[rows[train], rows[valid]] for train, valid in pairs]
        except Exception as error:
            raise InputError(
                f"validator={self.splitter!r} cannot split the {len(rows):,} labelled rows: {error!r}. "
                "It gets the target as `y`, and the task's `group` column as `groups`."
            ) from error
