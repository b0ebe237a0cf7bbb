"""Prepares columns of unique delimited values, such as "0013_02"."""

import logging
from dataclasses import replace

import pandas as pd

from podium.arrays import Array
from podium.examples import Examples
from podium.expressions import Column, evaluate
from podium.manifest import Input
from podium.schema import find_column, to_rows
from podium_table.duplicates import MIN_UNIT_COUNT, merge_units
from podium_table.operators import MAX_SMALL_LEVELS
from podium_table.strings.expressions import Part
from podium_table.strings.layout import Fields, infer_layout
from podium_table.strings.operator import (
    MIN_REPEATED_FRACTION,
    are_groups_shared,
    compute_repeated_fraction,
)

log = logging.getLogger("podium")


def add_delimited_ids(examples: Examples, test_sample: pd.DataFrame | None) -> Examples:
    """Add the unique delimited columns to the inputs, and keep the groups of the task's id in one fold.

    The task's id is not added, since it is never a feature.

    Args:
        examples: The examples of a table task.
        test_sample: The rows of `examples.test_sample`, with all of their columns.

    Returns:
        A copy. A bundle requires an added input only if one of its features reads it.
    """
    task = examples.task
    excluded = {task.group, task.query, *task.ignore, *(column.name for column in examples.inputs)}
    for name in dict.fromkeys(filter(None, [task.id, *examples.named("id")])):
        is_absent = name not in examples.columns or not (
            test_sample is None or find_column(test_sample, name)
        )
        if name in excluded or is_absent or not (layout := infer_layout(examples.columns[name])):
            continue
        column = Input(name=name, role="id")
        test_rows = {} if test_sample is None else to_rows(test_sample, [column])
        if name != task.id:
            examples = replace(examples, inputs=[*examples.inputs, column])
            if examples.test_sample is not None:
                examples.test_sample = examples.test_sample | test_rows
        elif test_rows and isinstance(layout, Fields):
            prefix = Part(Column(name), layout.delimiter, layout.indices[0])
            examples = _link_groups(examples, prefix, evaluate(prefix, test_rows))
    return examples


def _link_groups(examples: Examples, prefix: Part, test_values: Array) -> Examples:
    """Make the rows with one `prefix` a validation unit, if the test's [M] `test_values` differ."""
    task = examples.task
    has_own_split = task.time or task.group or task.query or task.validator or examples.extra_row_count
    if has_own_split:
        return examples
    values = evaluate(prefix, examples.columns)
    is_key = len(pd.unique(values)) > MAX_SMALL_LEVELS
    if not is_key or compute_repeated_fraction(values) < MIN_REPEATED_FRACTION:
        return examples
    if are_groups_shared(values, test_values):
        return examples
    units = merge_units(examples.units, values, examples.units)
    if units.max() + 1 < MIN_UNIT_COUNT:
        return examples
    log.info("Rows whose %r has the same first part share a fold, since the test has other groups.", task.id)
    return replace(examples, linked_units=units)
