"""Adds to a table's examples what only training uses: a validator's columns, extra rows and pseudo-labels."""

import logging
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, concatenate_rows
from podium.errors import InputError
from podium.examples import Examples
from podium.parsing import to_text
from podium.reading import read_table
from podium.schema import ColumnType, find_column, infer_types, read_numbers, require_columns, to_rows
from podium_table.duplicates import find_first_duplicates
from podium_table.labels import MISSING, UNKNOWN, Labels
from podium_table.targets import normalize_user_weights, read_target

log = logging.getLogger("podium")

NO_TRAIN_ROW = -1


def add_training_data(
    examples: Examples, frame: pd.DataFrame, test: pd.DataFrame | None, training_only: Collection[str]
) -> Examples:
    """Add the training-only columns, and append the rows of the task's `extra_train` and `pseudo_labels`.

    Column types, classes and duplicates were inferred without the appended rows, so the folds do not change.

    Args:
        examples: The examples of `frame`.
        frame: The training table, whose index is the examples' "train_row".
        test: The test rows.
        training_only: The result of `TableDomain.list_training_only_columns`.

    Raises:
        InputError: A column is absent, a value is invalid, or the task cannot have extra rows.
    """
    task = examples.task
    if not training_only and task.extra_train is None and task.pseudo_labels is None:
        return examples
    frame = require_columns(frame, training_only).loc[examples.origins["train_row"]]
    types = infer_types(frame[list(training_only)], date_formats=task.date_formats)
    examples = replace(examples, training_only=to_rows(frame, types))
    parts = []
    compared_names = [column.name for column in examples.inputs]
    if task.extra_train is not None:
        _check_support(examples, "extra_train")
        parts.append(_read_extra_rows(examples))
        compared_names = [name for name in compared_names if find_column(parts[0][0], name)]
    if task.pseudo_labels is not None:
        _check_support(examples, "pseudo_labels")
        parts.append(_read_pseudo_labels(examples, test))
    if not parts:
        return examples
    extended = _append_rows(examples, frame, parts, types)
    return replace(
        extended,
        pseudo_label_count=0 if task.pseudo_labels is None else len(parts[-1][1]),
        first_duplicates=find_first_duplicates({name: extended.columns[name] for name in compared_names}),
    )


def _check_support(examples: Examples, key: str) -> None:
    task = examples.task
    if examples.event is not None:
        raise InputError(f"`{key}` does not support censored targets. Remove it, or remove `event`.")
    if len(task.target) > 1 or not examples.inputs:
        raise InputError(
            f"`{key}` needs one target and input columns in `train`, got target={task.target} and "
            f"{len(examples.inputs)} input columns for kind={task.kind!r}. Remove the key."
        )


def _read_extra_rows(examples: Examples) -> tuple[pd.DataFrame, Array]:
    """Return the labelled rows of `extra_train`, and their values of `Examples.truth`."""
    task = examples.task
    assert task.extra_train is not None
    table = _read_named_table(task.extra_train, "extra_train")
    # Without these columns, no fold could be shown to be free of leaks.
    table = require_columns(table, [*task.target, task.time, task.time_per, task.group, task.query])
    source = table.attrs["source"]
    absent = [column.name for column in examples.inputs if not find_column(table, column.name)]
    if len(absent) == len(examples.inputs):
        require_columns(table, absent)
    if absent:
        log.warning("%s lacks these columns, so its rows have missing values: %s", source, ", ".join(absent))
    name = task.target[0]
    truth = _encode_labels(table[name], examples) if examples.classes else read_numbers(table, name)
    if examples.classes and (truth == UNKNOWN).any():
        label = table[name][truth == UNKNOWN].tolist()[0]
        raise InputError(
            f"{source}, column {name!r} has the label {label!r}, which is not among the classes of `train`, "
            f"{examples.classes[:20]}. Rename the label, or remove its rows."
        )
    is_labeled = truth != MISSING if examples.classes else ~np.isnan(truth)
    if not is_labeled.any():
        raise InputError(f"{source}, column {name!r} has no value. Give labelled rows in `extra_train`.")
    return table[is_labeled], truth[is_labeled]


def _read_pseudo_labels(examples: Examples, test: pd.DataFrame | None) -> tuple[pd.DataFrame, Array]:
    """Return the test rows that `pseudo_labels` labels confidently, and their values of `Examples.truth`."""
    task = examples.task
    assert task.pseudo_labels is not None
    if test is None:
        raise InputError("`pseudo_labels` labels the rows of `test`, which is not set. Set `test`.")
    table = _read_named_table(task.pseudo_labels, "pseudo_labels")
    rows = test.iloc[_find_test_rows(table, test, task.id)]
    truth, confidence = _read_predictions(table, examples)
    is_confident = confidence >= task.pseudo_label_confidence
    if not is_confident.any():
        raise InputError(
            f"{table.attrs['source']} has no prediction with a probability of at least "
            f"pseudo_label_confidence={task.pseudo_label_confidence}. Lower that key."
        )
    return rows[is_confident], truth[is_confident]


def _read_named_table(source: Any, key: str) -> pd.DataFrame:
    table = read_table(source)
    if isinstance(source, pd.DataFrame):
        table.attrs["source"] = f"`{key}`"
    return table


def _find_test_rows(table: pd.DataFrame, test: pd.DataFrame, id_column: str | None) -> Array:
    """Return the index into `test` of each row of the submission `table`."""
    source = table.attrs["source"]
    if id_column is None:
        if len(table) != len(test):
            raise InputError(
                f"{source} has {len(table):,} rows, and `test` has {len(test):,}. "
                "Label every row, or set `id`."
            )
        return np.arange(len(test))
    ids, test_ids = (pd.Index(to_text(require_columns(t, [id_column])[id_column])) for t in (table, test))
    if ids.equals(test_ids):
        return np.arange(len(test))
    for value in ids[~ids.isin(test_ids.drop_duplicates(keep=False))]:
        raise InputError(
            f"{source}, column {id_column!r} has {value!r}, which identifies no single row of `test`. "
            "Give a submission for the task's test rows."
        )
    return np.flatnonzero(~test_ids.duplicated())[test_ids.drop_duplicates().get_indexer(ids)]


def _read_predictions(table: pd.DataFrame, examples: Examples) -> tuple[Array, Array]:
    """Return the [N] predicted values or class indices of a submission, and their probabilities or NaN."""
    name, classes = examples.task.target[0], examples.classes
    if not classes:
        values = read_numbers(table, name)
        return values, np.where(np.isnan(values), np.nan, 1.0)
    if len(classes) > 2 and not find_column(table, name):
        probabilities = np.column_stack([read_numbers(table, label) for label in classes])
    else:
        codes = _encode_labels(require_columns(table, [name])[name], examples)
        if UNKNOWN not in codes:
            return codes, np.where(codes == MISSING, np.nan, 1.0)
        if len(classes) > 2:
            raise InputError(
                f"{table.attrs['source']}, column {name!r} has a label that is not among {classes[:20]}, in "
                f"row {np.argmax(codes == UNKNOWN) + 1}. Give labels, or a column of probabilities per class."
            )
        positive = read_numbers(table, name)
        probabilities = np.column_stack([1 - positive, positive])
    if (probabilities < 0).any() or (probabilities > 1).any():
        raise InputError(
            f"{table.attrs['source']} has predictions beyond 0 to 1. "
            f"Give probabilities, or labels of {name!r}."
        )
    return probabilities.argmax(axis=1), probabilities.max(axis=1)


def _encode_labels(column: pd.Series, examples: Examples) -> Array:
    return Labels(examples.classes, np.zeros(0, int), "str", False).encode_column(column)


def _append_rows(
    examples: Examples,
    frame: pd.DataFrame,
    parts: list[tuple[pd.DataFrame, Array]],
    training_only: list[ColumnType],
) -> Examples:
    """Return `examples`, whose rows are `frame`, followed by each part's rows with their truth."""
    task = examples.task
    if task.query:
        orders = [np.argsort(_read_keys(table, task.query, 0), kind="stable") for table, _ in parts]
        parts = [
            (table.iloc[order], truth[order]) for (table, truth), order in zip(parts, orders, strict=True)
        ]
    tables = [table for table, _ in parts]
    count = sum(map(len, tables))
    inputs = {column.name: column for column in examples.inputs}
    types = [inputs.get(name, ColumnType(name=name, role="id")) for name in examples.columns]
    columns = concatenate_rows([examples.columns, *(_convert_columns(table, types) for table in tables)])
    fields: dict[str, Any] = {}
    for key in ("group", "query", "time_per"):
        if name := getattr(task, key):
            keys = [_read_keys(table, name, index) for index, table in enumerate([frame, *tables])]
            fields[key] = _extend_ids(getattr(examples, key), np.concatenate(keys))
    if examples.linked_units is not None:
        unlinked = next(iter(fields.values()), np.arange(len(examples) + count))
        fields["linked_units"] = _extend_ids(examples.linked_units, unlinked)
    return replace(
        examples,
        columns=columns,
        training_only=concatenate_rows(
            [examples.training_only, *(_convert_columns(table, training_only) for table in tables)]
        ),
        origins={"train_row": np.append(examples.origins["train_row"], np.full(count, NO_TRAIN_ROW))},
        time=columns[task.time] if task.time else None,
        extra_row_count=count,
        **fields,
        **_append_targets(examples, parts),
    )


def _convert_columns(table: pd.DataFrame, types: list[ColumnType]) -> Rows:
    """Return `to_rows(table, types)`, with missing values for a column that `table` lacks."""
    return {
        column.name: to_rows(table, [column])[column.name]
        if find_column(table, column.name)
        else np.full(len(table), np.nan)
        if column.is_numeric
        else np.full(len(table), "", object)
        for column in types
    }


def _read_keys(table: pd.DataFrame, name: str, table_index: int) -> Array:
    """Return a column as strings. The test may lack a group column, and each of its rows is then a group."""
    if actual_name := find_column(table, name):
        return to_text(table[actual_name])
    return np.array([f" {table_index} {row}" for row in range(len(table))], object)


def _extend_ids(ids: Array, keys: Array) -> Array:
    """Return an id for each of `keys`. The first `len(ids)` keep theirs, and a new key gets a new id."""
    codes = pd.factorize(keys)[0]
    new_count = codes.max() - codes[: len(ids)].max()
    id_by_code = np.append(np.zeros(codes.max() + 1 - new_count, int), ids.max() + 1 + np.arange(new_count))
    id_by_code[codes[: len(ids)]] = ids
    return id_by_code[codes]


def _append_targets(examples: Examples, parts: list[tuple[pd.DataFrame, Array]]) -> dict[str, Any]:
    """Return the fields of `Examples` that hold the target and the weights, for all rows."""
    task = examples.task
    truth = np.concatenate([examples.truth, *(values for _, values in parts)])
    sizes = [len(values) for _, values in parts]
    weight = None
    if examples.weight is not None:
        weight = np.concatenate([examples.weight, *(_read_weights(table, task.weight) for table, _ in parts)])
    fields = {"truth": truth, "target": truth, "weight": weight, "fit_weight": weight}
    if not examples.classes:
        frame = pd.DataFrame({task.target[0]: truth})
        frame.attrs["source"] = " or ".join(table.attrs["source"] for table, _ in parts)
        target = read_target(frame, task.target[0], examples.metric, weight, task)
        fields |= {name: getattr(target, name) for name in ("target", "restore", "fit_weight")}
    if task.extra_train is not None and task.extra_weight != 1:
        factors = np.ones(len(truth))
        factors[len(examples) : len(examples) + sizes[0]] = task.extra_weight
        fields["fit_weight"] = factors * (1 if fields["fit_weight"] is None else fields["fit_weight"])
    return fields


def _read_weights(table: pd.DataFrame, name: str | None) -> Array:
    if name is None or not find_column(table, name):
        return np.ones(len(table))
    return normalize_user_weights(read_numbers(table, name), f"{table.attrs['source']}, column {name!r}")
