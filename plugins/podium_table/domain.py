"""`kind = "table"`: each row of the training table is an example."""

import logging
from dataclasses import replace
from typing import Any, override

import numpy as np
import pandas as pd

from podium.arrays import Array, sample_by_stride
from podium.domains import Domain
from podium.effort import Effort
from podium.errors import InputError
from podium.examples import SCORE, Examples
from podium.manifest import Input
from podium.metrics import Metric
from podium.parsing import to_text
from podium.reading import read_batches, read_table
from podium.registry import Registry
from podium.schema import (
    ColumnType,
    Role,
    drop_saved_index,
    find_column,
    infer_types,
    read_numbers,
    require_columns,
    to_rows,
)
from podium.task import DomainTask
from podium.validator_loading import load_validator
from podium_table.duplicates import link_duplicates
from podium_table.extra_data import add_training_data
from podium_table.multi_target import (
    SOURCE_ROW,
    TARGET_NAME,
    TARGET_VALUE,
    MultiTargetStep,
    convert_to_long_format,
    standardize_targets,
)
from podium_table.strings.identifiers import add_delimited_ids
from podium_table.targets import choose_metric, has_target, invert_log1p, normalize_user_weights, read_target

log = logging.getLogger("podium")

MIN_ROWS = 10
MAX_TEST_SAMPLE_ROWS = 5000


class TableTask(DomainTask):
    """A table task, which has only the keys that all tasks share."""


class TableDomain(Domain):
    """Classification, regression and ranking on a table with one example per row."""

    task_type: type[TableTask] = TableTask

    @override
    def examples(self, task: TableTask, effort: Effort) -> Examples:
        return self.build_examples(self.read_train_rows(task), task, effort)

    def build_examples(self, frame: pd.DataFrame, task: TableTask, effort: Effort) -> Examples:
        """Convert training rows to examples.

        Args:
            frame: The training rows, as `train_rows` returns them.
            task: Names the target and the other special columns.
            effort: Supplies the registry of metrics.

        Returns:
            One example for each row and target that has a value.

        Raises:
            InputError: If a column that `task` names is absent or invalid.
        """
        if not task.target:
            raise InputError(
                f"The task names no target: `target` is {task.target!r}. Set it to a column of "
                f"{frame.attrs.get('source', 'train')}, or to a list of columns."
            )
        training_only = self.list_training_only_columns(task, effort.registry)
        required = [*task.target, *training_only, *_get_special_columns(task), *_find_main_hints(frame, task)]
        frame = require_columns(frame, required)
        if task.id and (id_column := find_column(frame, task.id)):
            frame = frame.rename(columns={id_column: task.id})
        test = self.test_rows(task)
        types = _infer_column_types(frame, test, task.with_keys(ignore=[*task.ignore, *training_only]))
        if len(task.target) == 1:
            examples = _build_for_target(frame, task.target[0], types, test, task, effort)
        else:
            long_frame = convert_to_long_format(frame, task.target)
            grouped_task = task.with_keys(group=task.group or SOURCE_ROW)
            examples = _build_for_target(long_frame, TARGET_VALUE, types, test, grouped_task, effort)
            examples = _convert_to_multi_target(examples)
        examples = add_training_data(link_duplicates(examples), frame, test, training_only)
        if task.kind != "table":
            return examples
        return add_delimited_ids(
            examples, None if test is None else sample_by_stride(test, MAX_TEST_SAMPLE_ROWS)
        )

    def list_training_only_columns(self, task: Any, registry: Registry) -> list[str]:
        """Return the columns that are never features: those of the validator that `registry` resolves."""
        selected = load_validator(task, registry)
        return list(selected[1].list_columns()) if selected else []

    def read_train_rows(self, task: Any) -> pd.DataFrame:
        """Read `task.train`, without a saved index column and with rows numbered from 0."""
        return drop_saved_index(read_table(task.train)).reset_index(drop=True)

    @override
    def test_rows(self, task: Any) -> pd.DataFrame | None:
        return None if task.test is None else read_table(task.test, keep_empty_rows=_keeps_empty_rows(task))


def _keeps_empty_rows(task: TableTask) -> bool:
    """Without an id, dropping an empty test row would shift every later prediction."""
    return task.id is None and task.format in (None, "sample")


def _build_for_target(
    frame: pd.DataFrame,
    target_name: str,
    types: list[ColumnType],
    test: pd.DataFrame | None,
    task: TableTask,
    effort: Effort,
) -> Examples:
    metric = choose_metric(task, frame[target_name].dropna(), effort.registry)
    frame = _drop_unlabeled_rows(frame, target_name, metric)
    if (query_ids := _factorize_column(frame, task.query)) is not None:
        frame = frame.iloc[np.argsort(query_ids, kind="stable")]
    input_types = [column for column in types if column.role not in ("id", "constant")]
    columns = to_rows(frame, types)
    weight = _read_weights(frame, task.weight)
    target = read_target(frame, target_name, metric, weight, task)
    target.answer.keeps_empty_rows = _keeps_empty_rows(task)
    _validate_task_keys(task, metric, target.problem)
    _validate_metric_keys(task, metric)
    _validate_monotone(task, types, target.problem)
    identifiers = [name for name in (task.id, TARGET_NAME) if name and name in frame and name not in columns]
    columns |= {name: to_text(frame[name]) for name in identifiers}
    test_sample = None if test is None else to_rows(sample_by_stride(test, MAX_TEST_SAMPLE_ROWS), input_types)
    return Examples(
        task=task,
        columns=columns,
        roles=_assign_roles(types, task),
        inputs=[Input(**column.model_dump()) for column in input_types],
        weight=weight,
        origins={"train_row": frame.get(SOURCE_ROW, frame.index).to_numpy()},
        time=columns[task.time] if task.time else None,
        test_span=_compute_test_span(test, types, task.time),
        test_sample=test_sample,
        group=_factorize_column(frame, task.group),
        query=_factorize_column(frame, task.query),
        time_per=_factorize_column(frame, task.time_per),
        **vars(target),
    )


def _convert_to_multi_target(examples: Examples) -> Examples:
    """Return examples that were built from the long format, with a score and an output for each target."""
    task = examples.task
    if examples.problem == "multiclass":
        raise InputError(
            f"target={task.target} has {len(examples.classes):,} classes, but several targets must be "
            "numbers or share two labels. Run each target alone."
        )
    if task.query:
        raise InputError(
            f"query={task.query!r} needs one target, got target={task.target}. Run each target alone."
        )
    target_names = examples.columns[TARGET_NAME]
    if examples.problem == "regression":
        target, score = standardize_targets(examples.target, target_names)
        restore = score if examples.restore is SCORE else invert_log1p(score)
        examples = replace(examples, target=target, restore=restore)
    examples.answer.columns = task.target
    return replace(
        examples,
        roles=examples.roles | {TARGET_NAME: "category"},
        origins=examples.origins | {"target": target_names},
        part=pd.factorize(target_names)[0],
        steps=[MultiTargetStep(task.target)],
        fan_out=len(task.target),
    )


def _get_join_keys(task: TableTask) -> list[str]:
    """Return the main table's columns that join it to side tables, or to its own earlier rows."""
    own_keys = task.settings.get("history", {}).get("own_keys", [])
    outcomes = [*task.target, task.weight, task.event]
    return [
        *(key for table in task.tables.values() if table.parent is None for key in table.on),
        *(key for key in np.ravel(own_keys).tolist() if isinstance(key, str) and key not in outcomes),
    ]


def _get_text_columns(task: TableTask) -> list[str]:
    return [name for pair in task.text_pairs for name in pair]


def _get_special_columns(task: TableTask) -> list[str | None]:
    names = [task.time, task.time_per, task.group, task.query, task.weight, task.event]
    return [*names, *task.monotone, *_get_text_columns(task), *_get_join_keys(task)]


def _find_main_hints(frame: pd.DataFrame, task: TableTask) -> list[str]:
    """Return the names in `categorical` and `ignore` that the main table must have.

    Raises:
        InputError: If a name of the form TABLE.COLUMN is not a column of that side table.
    """
    hints = [*task.categorical, *task.ignore]
    unmatched = {name for name in hints if not find_column(frame, name)}
    side_hints: set[str] = set()
    for table_name, table in task.tables.items():
        if unmatched <= side_hints:
            break
        header = next(read_batches(table.path, 1000), pd.DataFrame())
        if isinstance(table.path, pd.DataFrame):
            header.attrs["source"] = f"table {table_name!r}"
        qualified = {name for name in unmatched if name.startswith(f"{table_name}.")}
        require_columns(header, [name.removeprefix(f"{table_name}.") for name in qualified])
        side_hints |= qualified | {name for name in unmatched if find_column(header, name)}
    return [name for name in hints if name not in side_hints]


def _drop_unlabeled_rows(frame: pd.DataFrame, target_name: str, metric: Metric) -> pd.DataFrame:
    is_labeled = has_target(frame, target_name, metric.takes == "value")
    if is_labeled.sum() < MIN_ROWS:
        raise InputError(
            f"{frame.attrs['source']} has {is_labeled.sum()} rows with a value in target column "
            f"{target_name!r}. Give `train` at least {MIN_ROWS} rows."
        )
    if not is_labeled.all():
        log.warning(
            "%d training rows have no %r, and are left out. They hold %s.",
            (~is_labeled).sum(),
            target_name,
            sorted(set(to_text(frame[target_name][~is_labeled]))),
        )
    return frame[is_labeled]


def _factorize_column(frame: pd.DataFrame, name: str | None) -> Array | None:
    return None if name is None else pd.factorize(to_text(frame[name]))[0]


def _infer_column_types(frame: pd.DataFrame, test: pd.DataFrame | None, task: TableTask) -> list[ColumnType]:
    """Return the types of the columns that features or steps may read."""
    text_columns = _get_text_columns(task)
    keys = [*_get_join_keys(task), *filter(None, [task.time_per, task.time]), *text_columns]
    excluded = {*task.target, task.weight, task.event, task.query, task.group, *task.ignore, task.id}
    names = [name for name in frame.columns if name in keys or name not in excluded]
    if test is not None and (absent := [n for n in names if n not in keys and not find_column(test, n)]):
        if len(absent) == len(names):
            require_columns(test, absent)
        log.warning("The test lacks these columns, so they are left out: %s", ", ".join(absent))
        names = [name for name in names if name not in absent]
    categories = {*task.categorical, *keys} - {task.time}
    types = infer_types(
        frame[names], categories=categories, ordered=[task.time], date_formats=task.date_formats
    )
    return [ColumnType(name=c.name, role="text") if c.name in text_columns else c for c in types]


def _assign_roles(types: list[ColumnType], task: TableTask) -> dict[str, Role]:
    """A join key stays a column, but is not a feature if it is also the id or is ignored."""
    non_features = {task.id, task.group, task.query, *task.ignore}
    return {column.name: "id" if column.name in non_features else column.role for column in types}


def _read_weights(frame: pd.DataFrame, name: str | None) -> Array | None:
    if name is None:
        return None
    return normalize_user_weights(read_numbers(frame, name), f"{frame.attrs['source']}, column {name!r}")


def _validate_task_keys(task: TableTask, metric: Metric, problem: str) -> None:
    if metric.takes == "rank" and task.query is None:
        raise InputError(
            f"metric={metric.name!r} ranks rows within a query, but `query` is not set. "
            "Set it to the column of query ids."
        )
    if task.time_per and not task.time:
        raise InputError(
            f"time_per={task.time_per!r} needs a time column, but `time` is not set. "
            "Set `time`, or remove `time_per`."
        )
    if task.test_prior is not None and problem != "binary":
        raise InputError(
            f"test_prior={task.test_prior} needs two classes, but this task is {problem}. Remove the key."
        )


def _validate_metric_keys(task: TableTask, metric: Metric) -> None:
    if task.event and (metric.takes != "value" or not metric.has_parameter("event")):
        raise InputError(
            f"event={task.event!r} marks censored times, but metric={metric.name!r} does not read it. "
            'Set metric = "concordance", or remove `event`.'
        )
    if metric.name == "wmae" and task.weight is None:
        raise InputError("metric='wmae' needs row weights, but `weight` is not set. Set it, or use mae.")
    if metric.postprocess == "top_k" and not metric.k:
        raise InputError(f"metric={metric.name!r} has k={metric.k}. Give a label count, as in 'map@3'.")


def _validate_monotone(task: TableTask, types: list[ColumnType], problem: str) -> None:
    if task.monotone and problem == "multiclass":
        raise InputError(
            f"monotone={task.monotone} needs a regression or two classes, but this task is multiclass. "
            "Remove `monotone`, or choose a regression metric."
        )
    roles = _assign_roles(types, task)
    for name in task.monotone:
        role = "the task's time" if name == task.time else roles.get(name, "no feature")
        if role not in ("number", "constant"):
            raise InputError(
                f"`monotone` needs number features, but column {name!r} is read as {role!r}. "
                "Remove it from `monotone`."
            )


def _compute_test_span(
    test: pd.DataFrame | None, types: list[ColumnType], time_column: str | None
) -> tuple[float, float] | None:
    if test is None or time_column is None:
        return None
    times = to_rows(test, [column for column in types if column.name == time_column])[time_column]
    times = times[np.isfinite(times)]
    return (float(times.min()), float(times.max())) if len(times) else None
