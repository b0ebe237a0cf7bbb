"""Helpers for models whose settings are a library's own parameters."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from podium.arrays import sample_by_stride
from podium.errors import InputError, suggest_name
from podium.examples import Examples
from podium.models import Data, Settings
from podium.monotone import list_directions
from podium.settings import SettingTypes

SAMPLE_ROW_COUNT = 200


def replace_aliases(settings: Settings, aliases: Mapping[str, str]) -> dict[str, Any]:
    """Return `settings` under canonical keys.

    Defaults, recipes and knobs use canonical keys, so an alias is the user's and takes precedence.

    Args:
        settings: A table that may hold aliases.
        aliases: The canonical key of each alias.
    """
    renamed = {aliases[key]: value for key, value in settings.items() if key in aliases}
    return {key: value for key, value in settings.items() if key not in aliases} | renamed


def add_alias_types(types: SettingTypes, aliases: Mapping[str, str]) -> SettingTypes:
    """Return `types`, with each alias of one of its keys given that key's type."""
    return {**types, **{alias: types[key] for alias, key in aliases.items() if key in types}}


def is_set_by_task(
    examples: Examples, settings: Settings, key: str, normalize: Callable[[Settings], Settings]
) -> bool:
    """Return whether `settings[key]` comes from the task, so that no heuristic may change it.

    Args:
        examples: Gives the task's settings tables.
        settings: A trial's settings, under canonical keys.
        key: A canonical key.
        normalize: Replaces the aliases in a table.
    """
    tables = (normalize(table) for table in examples.task.settings.values())
    return any(key in table and table[key] == settings[key] for table in tables)


def check_objective(name: str, applicable: list[str], examples: Examples) -> None:
    """Raise InputError unless the objective `name` is in `applicable` for the problem of `examples`."""
    if name not in applicable:
        raise InputError(
            f"objective = {name!r} is not supported for this {examples.problem} task. "
            f"{suggest_name(name, applicable)}"
        )


def check_single_loss(settings: Settings) -> None:
    """Raise InputError if `settings` has both "loss" and "objective"."""
    if "loss" in settings and "objective" in settings:
        raise InputError(
            f"loss = {settings['loss']!r} and objective = {settings['objective']!r} both set the "
            "training loss. Give only one."
        )


def can_rank(examples: Examples) -> bool:
    """Return whether a ranking objective applies to `examples`: they have queries and one score per row."""
    return examples.query is not None and examples.width == 1


def select_directions(train: Data, settings: Settings) -> list[int]:
    """Return the task's `monotone` constraint for each feature of `train`: 1, -1, or 0 for none.

    Raises:
        InputError: The task has constraints, and one of `settings` would override or ignore them.
    """
    for key in ("objective", "monotone_constraints") if train.examples.task.monotone else ():
        if key in settings:
            raise InputError(
                f"{key} = {settings[key]!r} cannot be combined with the task's `monotone`. Remove it; "
                "the setting `loss` selects an objective that keeps the constraints."
            )
    return list_directions(train.features, train.examples)


def sample_examples(examples: Examples) -> Data:
    """Return a few of `examples`, with random features and the target's extremes, for a one-round fit."""
    evenly_spaced = sample_by_stride(range(len(examples)), SAMPLE_ROW_COUNT)
    rows = np.union1d(evenly_spaced, [examples.target.argmin(), examples.target.argmax()])
    return Data.from_examples(examples, [], np.random.default_rng(0).random((len(rows), 2), np.float32), rows)


@contextmanager
def wrap_library_errors(library: str, settings: Settings, error_type: type[Exception]) -> Iterator[None]:
    """Convert a library's rejection of `settings` to an InputError that lists them.

    Args:
        library: The name to show in the message.
        settings: The user's keys and values.
        error_type: The library's own exception class.
    """
    try:
        yield
    except InputError:
        raise
    except (error_type, TypeError, ValueError, UserWarning) as error:
        listed = ", ".join(f"{key} = {value!r}" for key, value in settings.items())
        reason = re.sub(r"^.*\.cc?:\d+: | at /\S+, line \d+ ?|Stack trace:[\s\S]*", "", str(error))
        raise InputError(f"{library} rejects {listed}: {' '.join(reason.split())}") from error
