"""Declares the training table's own rows and labels as tables of events."""

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.durations import HOURS_FIRST, parse_durations
from podium.errors import InputError, suggest_name
from podium.examples import Examples
from podium.features import Trying
from podium.reading import read_table
from podium.schema import require_columns
from podium_table.history.storage.join_graph import find_cutoff_column
from podium_table.history.storage.loading import OwnTable


def build_own_tables(examples: Examples, trying: Trying) -> dict[str, OwnTable]:
    """Return the tables `rows_by_KEY` and, with `label_delay`, `labels_by_KEY` for each of `own_keys`.

    Args:
        examples: The training examples.
        trying: The folds and the `history` settings.

    Raises:
        InputError: The settings do not suit the task, or the folds would leak labels.
    """
    task = examples.task
    keys = trying.settings.get("own_keys", [])
    keys = [keys] if isinstance(keys, str) else keys
    label_delay = trying.settings.get("label_delay")
    if not keys and label_delay is None:
        return {}
    _check_keys(examples, keys)
    time = str(task.time)
    # Only inputs are known at a row's time: a column that the test lacks may describe the outcome.
    inputs = [column.name for column in examples.inputs if column.name != task.id or column.name in keys]
    frame = require_columns(read_table(task.train), [*inputs, *task.target])
    sources = {"rows": (frame[inputs], 0.0)}
    if label_delay is not None:
        _check_forward_folds(examples.columns[time], trying)
        names = dict.fromkeys([*keys, time, *task.target])
        sources["labels"] = frame[list(names)], _parse_delay(label_delay, examples)
    tables = {
        f"{prefix}_by_{key}": OwnTable(path=source, on=[key], time=time, delay=delay)
        for prefix, (source, delay) in sources.items()
        for key in keys
    }
    if duplicates := sorted(tables.keys() & task.tables.keys()):
        raise InputError(f"own_keys={keys} adds the table {duplicates[0]!r}. Rename the one under `tables`.")
    return tables


def _check_keys(examples: Examples, keys: list[str]) -> None:
    task = examples.task
    if not keys:
        raise InputError("`label_delay` needs `own_keys`. Set it to the column that identifies an entity.")
    if not (task.target and task.time) or find_cutoff_column(examples) != task.time or task.time_per:
        raise InputError(
            f"own_keys={keys} needs a table task with `time` and without `time_per`, got kind={task.kind!r}, "
            f"time={task.time!r} and time_per={task.time_per!r}. Set `time`, or remove `own_keys`."
        )
    inputs = [column.name for column in examples.inputs if column.name != task.time]
    if unknown := [key for key in keys if key not in inputs]:
        raise InputError(
            f"`own_keys` names {unknown[0]!r}, which is not a feature column of `train`. "
            f"{suggest_name(unknown[0], inputs)}"
        )


def _check_forward_folds(times: Array, trying: Trying) -> None:
    """Raise an InputError if a training row could see the label of a validation row."""
    if any(np.fmax.reduce(times[train]) > np.fmin.reduce(times[valid]) for train, valid in trying.folds):
        raise InputError(
            "`label_delay` needs folds that validate on later rows than they train on. "
            'Set validator = "forward", or remove `label_delay`.'
        )


def _parse_delay(label_delay: float | str, examples: Examples) -> float:
    """Return `label_delay` in the unit of the examples' times."""
    time = examples.task.time
    has_dates = any(column.name == time and column.role == "time" for column in examples.inputs)
    if isinstance(label_delay, str):
        delay = parse_durations(pd.Series([label_delay]), HOURS_FIRST)[0] if has_dates else np.nan
    else:
        # With dates, 30 could mean days or seconds, and the shorter reading would leak.
        delay = np.nan if has_dates and label_delay else label_delay
    if not delay >= 0:
        expected = 'a duration such as "30d" or "6h"' if has_dates else "a number in the same unit"
        raise InputError(
            f"label_delay={label_delay!r} does not suit the time column {time!r}. Give {expected}."
        )
    return float(delay)
