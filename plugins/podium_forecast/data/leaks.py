"""Detects covariates that are measured with the target, and so are not known when a forecast is made."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows
from podium.schema import ColumnType, to_rows
from podium_forecast.data.nan_statistics import fill_nan, replace_infinities
from podium_forecast.data.panel import Panel

log = logging.getLogger("podium")

MAX_COMPARED_CELLS = 30_000
MAX_COMPARED_STEPS = 1000
MAX_INDEXED_ROWS = 300_000
MIN_COMPARED_PAIRS = 12
MAX_CORRELATION = 0.98
MAX_MISMATCH_FRACTION = 0.02
MAX_FLAG_VALUES = 10
"""A column with this few values may explain a target fully, as a flag does, so only equality rejects it."""
MIN_FILLED_FRACTION = 0.9
"""In a column with this fraction of its training rows filled, an empty cell is unknown, not an absence."""
MIN_ONES_FRACTION = 0.05
"""A target with this fraction of ones among its non-zero values is a small count, which is 0 by chance."""
WEEKDAY_COUNT = 7
OUTCOME_NAME_PATTERN = re.compile(
    r"revenue|sales|sold|total|units|quantity|stock|actual|(?<!un)paid|charged|reali[sz]ed"
    r"|(avg|average|mean).{0,6}price|price.?(avg|average|mean)",
    re.IGNORECASE,
)
"""Finds the words for measurements. They take precedence, so "promo_sales" is not a plan."""


@dataclass(frozen=True)
class Evidence:
    """A sign that a column is measured with the target.

    Attributes:
        reason: A predicate for messages, whose subject is the column.
        is_conclusive: Whether to stop reading the column at the forecast's time. Otherwise a plan may look
            the same, as a closing day looks like a stock-out.
    """

    reason: str
    is_conclusive: bool


def encode_numbers(column: ColumnType, values: Array) -> Array:
    """Return the [N] `values` of `column` as numbers or category codes, with NaN for missing."""
    if column.is_numeric:
        return replace_infinities(values)
    return np.where(values == "", np.nan, pd.factorize(values)[0])


def sample_cells(panel: Panel) -> tuple[Array, Array]:
    """Return [groups, 1] evenly spaced series of `panel`, and their latest [groups, steps] steps."""
    groups = np.flatnonzero(panel.lengths)
    length = min(int(panel.lengths.max()), MAX_COMPARED_STEPS)
    groups = groups[:: max(len(groups) * length // MAX_COMPARED_CELLS, 1), None]
    return groups, (panel.first_steps + panel.lengths)[groups] + np.arange(-length, 0)


def find_evidence(name: str, values: Array, targets: Array) -> Evidence | None:
    """Return the strongest sign that a column is a measurement, or None.

    Args:
        name: The column's name.
        values: [groups, steps] Its values from `encode_numbers`.
        targets: [targets, groups, steps] The untransformed targets.
    """
    is_outcome_name = bool(OUTCOME_NAME_PATTERN.search(name))
    has_suspect_name = is_outcome_name or "price" in name.casefold()
    # A plan such as opening hours can explain the zeros of a large target, but not chance zeros.
    found = [
        evidence if has_suspect_name or _is_small_count(target) else replace(evidence, is_conclusive=False)
        for target in targets
        for evidence in (_compare_zeros(values, target), _compare_changes(values, target))
        if evidence
    ]
    if is_outcome_name:
        found.append(Evidence("is named like a measurement", is_conclusive=False))
    return max(found, key=lambda evidence: evidence.is_conclusive, default=None)


def _is_small_count(target: Array) -> bool:
    return bool((target == 1).sum() >= MIN_ONES_FRACTION * (abs(target) > 0).sum())


def _select_active_cells(target: Array) -> Array:
    """Return a [groups, steps - 1] mask of the observed steps of `target` that follow a non-zero one.

    That leaves out the runs of zeros in which a product is not on offer, and so has no planned price either.
    """
    is_nonzero = abs(target) > 0
    # If all of several series are 0, the cause is a closing day.
    is_open = is_nonzero.any(axis=0) | (len(target) == 1)
    return is_nonzero[:, :-1] & (np.isfinite(target) & is_open)[:, 1:]


def _compare_zeros(values: Array, target: Array) -> Evidence | None:
    """Detect `values` that are empty, or are one constant in each group, exactly where `target` is 0."""
    is_active = _select_active_cells(target)
    is_zero = is_active & (target[:, 1:] == 0)
    has_zeros = is_zero.any(axis=1, keepdims=True)
    # A group's first zero defines its constant, so it is no evidence.
    if is_zero.sum() < max(MIN_COMPARED_PAIRS, 2 * has_zeros.sum()):
        return None
    is_nonzero = is_active & ~is_zero & has_zeros
    values = fill_nan(values[:, 1:], np.inf)
    is_constant = values == np.take_along_axis(values, is_zero.argmax(axis=1, keepdims=True), axis=1)
    if (
        is_nonzero.sum() < MIN_COMPARED_PAIRS
        or (~is_constant[is_zero]).mean() > MAX_MISMATCH_FRACTION
        or is_constant[is_nonzero].mean() > MAX_MISMATCH_FRACTION
    ):
        return None
    if np.isinf(np.median(values[is_zero])):
        return Evidence("has a value exactly where the target is not 0", is_conclusive=True)
    is_flag = len(np.unique(values[is_nonzero])) <= 2
    return Evidence("marks exactly the steps at which the target is 0", is_conclusive=not is_flag)


def _compare_changes(values: Array, target: Array) -> Evidence | None:
    """Detect `values` that are carried forward where `target` is 0, as the last price paid is."""
    changes = np.diff(values)
    is_active = _select_active_cells(target) & np.isfinite(changes)
    is_zero = is_active & (target[:, 1:] == 0)
    is_changed = is_active & (changes != 0)
    steps = np.arange(changes.shape[1])
    run_lengths = steps - np.maximum.accumulate(np.where(abs(target[:, :-1]) > 0, 0, steps), axis=1)
    # By weekday and by time since opening, since a plan may follow the same cycle as the closing times.
    expected_count = min(
        _count_expected_overlap(is_zero, is_changed, is_active, strata)
        for strata in (steps % WEEKDAY_COUNT, run_lengths)
    )
    if (
        expected_count < MIN_COMPARED_PAIRS
        or (is_zero & is_changed).sum() > MAX_MISMATCH_FRACTION * expected_count
    ):
        return None
    return Evidence(
        "changes only where the target is not 0", is_conclusive=len(np.unique(values[:, 1:][is_active])) > 2
    )


def _count_expected_overlap(first: Array, second: Array, is_active: Array, strata: Array) -> float:
    """Return the expected overlap of two masks, if they are independent within each group and stratum.

    Args:
        first: [groups, steps] A subset of `is_active`.
        second: [groups, steps] Another subset.
        is_active: [groups, steps] The cells to count.
        strata: [steps] or [groups, steps] Integers from 0 to less than the number of steps.
    """
    group_count, step_count = is_active.shape
    keys = (np.arange(group_count)[:, None] * step_count + strata).ravel()
    first_counts, second_counts, counts = (np.bincount(keys, x.ravel()) for x in (first, second, is_active))
    return float((first_counts * second_counts / counts.clip(1)).sum())


def is_target_copy(values: Array, target: Array, max_shift: int) -> bool:
    """Return whether [groups, steps] `values` are monotonic in `target`, at a shift up to `max_shift`."""
    is_flag = len(np.unique(values[np.isfinite(values)])) <= MAX_FLAG_VALUES
    # Differences remove shared trends, and ranks any monotonic transform.
    differences = [
        [np.diff(part) for part in pair]
        for pair in ((values, target), [pd.DataFrame(x).rank(axis=1).to_numpy() for x in (values, target)])
    ]
    max_shift = min(max_shift, values.shape[1] // 2)
    for shift in range(-max_shift, max_shift + 1):
        left, right = _select_pairs(values, target, shift)
        is_nonzero = (left != 0) | (right != 0)
        if is_nonzero.sum() >= MIN_COMPARED_PAIRS and (left == right)[is_nonzero].mean() > MAX_CORRELATION:
            return True
        for value_changes, target_changes in [] if is_flag else differences:
            left, right = _select_pairs(value_changes, target_changes, shift)
            norm = np.linalg.norm(left) * np.linalg.norm(right)
            if len(left) >= MIN_COMPARED_PAIRS and left @ right > MAX_CORRELATION * norm:
                return True
    return False


def _select_pairs(values: Array, target: Array, shift: int) -> tuple[Array, Array]:
    """Return the pairs without NaN of [groups, steps] `values`, and `target` at `shift` steps earlier."""
    length = values.shape[1] - abs(shift)
    left = values[:, max(shift, 0) :][:, :length]
    right = target[:, max(-shift, 0) :][:, :length]
    is_observed = np.isfinite(left + right)
    return left[is_observed], right[is_observed]


def find_measured_covariates(
    covariates: Collection[ColumnType],
    rows: Rows,
    test: pd.DataFrame,
    series: Array,
    steps: Array,
    targets: list[Array],
) -> list[ColumnType]:
    """Return the columns that `train` and `test` share but that are measurements, and log why.

    Args:
        covariates: The columns to check.
        rows: The N rows of `train`, with those columns.
        test: The test rows.
        series: [N] Series indices.
        steps: [N] Steps.
        targets: The [N] values of each target.
    """
    stride = max(len(series) // MAX_INDEXED_ROWS, 1)
    is_sampled = series % stride == 0
    columns = [replace_infinities(target[is_sampled]) for target in targets]
    columns += [encode_numbers(column, rows[column.name][is_sampled]) for column in covariates]
    panel = Panel.from_observations(
        series.max() + 1, series[is_sampled], steps[is_sampled], np.array(columns)
    )
    sampled_targets, sampled_values = np.split(panel.read_values(*sample_cells(panel)), [len(targets)])
    test_rows = to_rows(test, covariates)
    measured = []
    for column, train_values, values in zip(covariates, columns[len(targets) :], sampled_values, strict=True):
        evidence = find_evidence(column.name, values, sampled_targets)
        is_dense = np.isfinite(train_values).mean() >= MIN_FILLED_FRACTION
        if is_dense and len(test) and np.isnan(encode_numbers(column, test_rows[column.name])).all():
            evidence = Evidence("is empty in `test`", is_conclusive=True)
        elif (
            not evidence and column.is_numeric and any(is_target_copy(values, x, 0) for x in sampled_targets)
        ):
            evidence = Evidence("repeats a target", is_conclusive=False)
        if evidence and evidence.is_conclusive:
            measured.append(column)
            log.warning(
                "Column %r is not read at each forecast's time, since it %s. If it is known in advance, name "
                "it in `known_in_advance`.",
                column.name,
                evidence.reason,
            )
        elif evidence:
            log.warning(
                "Column %r is read at each forecast's time, although it %s. If it is a measurement, remove "
                "it from `test`. Otherwise, name it in `known_in_advance`.",
                column.name,
                evidence.reason,
            )
    return measured
