"""Category encoders: `Learner`s whose statistics are fitted inside each fold."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import override

import numpy as np
import pandas as pd

from podium.arrays import Array, sample_by_stride
from podium.examples import Examples
from podium.expressions import Code, Expr, Lookup
from podium.features import Fitted, Learner
from podium.inner_folds import InnerFolds

RANDOM_FOLD_COUNT = 8
TIME_FOLD_COUNT = 24
SMOOTHING_GRID = (0.5, 2.0, 8.0, 30.0, 120.0)
MAX_TUNING_ROWS = 20_000
MAX_LEAVE_ONE_OUT_COUNT = 100
"""Above this count, leaving a row out would only shift training values slightly from test values."""

# Ranking the times sorts all examples, and every encoder of every fold needs the result.
_get_inner_folds = lru_cache(maxsize=2)(InnerFolds.from_examples)


@dataclass(frozen=True)
class Frequency(Learner):
    """The count of other training rows with the same code, per million rows so that folds share a scale.

    Attributes:
        code: The category to count.
    """

    code: Code

    @override
    def fit(self, examples: Examples, rows: Array, evaluate: Callable[[Expr], Array]) -> Fitted:
        codes = evaluate(self.code)[rows]
        counts = np.bincount(codes, minlength=self.code.levels)
        scale = 1e6 / len(rows)
        expr = Lookup(self.code, counts * scale)
        if _get_inner_folds(examples).is_time_ordered:
            # A count that included later rows would leak that a category recurs.
            folds = assign_inner_folds(examples, rows)
            past_counts = _sum_out_of_fold(codes, self.code.levels, np.ones(len(rows)), folds)
            fold_sizes = np.bincount(folds.fold_ids)
            past_row_counts = np.cumsum(fold_sizes) - fold_sizes
            return Fitted(expr, past_counts * (1e6 / np.maximum(past_row_counts, 1))[folds.fold_ids])
        if examples.linked_units is not None:
            # A test row has no linked row in the training data, so a training row must not count its own.
            cells = pd.factorize(examples.linked_units[rows] * self.code.levels + codes)[0]
            linked_counts = np.where(counts[codes] > MAX_LEAVE_ONE_OUT_COUNT, 0, np.bincount(cells)[cells])
            return Fitted(expr, (counts[codes] - linked_counts) * scale)
        training_table = np.where(counts > MAX_LEAVE_ONE_OUT_COUNT, counts, counts - 1) * scale
        return Fitted(expr, training_table[codes])


@dataclass(frozen=True)
class TargetMean(Learner):
    """The smoothed mean target of the training rows with the same code.

    A training row's value comes from other inner folds, or from earlier rows if the task has a time.

    Attributes:
        code: The category to encode.
        label: A class index, to encode the fraction of rows in that class. None encodes the target itself.
    """

    code: Code
    label: int | None = None

    @override
    def fit(self, examples: Examples, rows: Array, evaluate: Callable[[Expr], Array]) -> Fitted:
        codes = evaluate(self.code)[rows]
        levels = self.code.levels
        target = examples.target[rows] if self.label is None else examples.target[rows] == self.label
        weight = np.ones(len(rows)) if examples.fit_weight is None else examples.fit_weight[rows]
        prior = weight @ target / max(weight.sum(), 1e-300)
        residual = target - prior
        folds = assign_inner_folds(examples, rows)
        residual_sums = _sum_out_of_fold(codes, levels, weight * residual, folds)
        weight_sums = _sum_out_of_fold(codes, levels, weight, folds)
        smoothing = _select_smoothing(residual, weight, residual_sums, weight_sums)
        table = np.bincount(codes, weight * residual, levels) / (
            np.bincount(codes, weight, levels) + smoothing
        )
        return Fitted(Lookup(self.code, prior + table), prior + residual_sums / (weight_sums + smoothing))


@dataclass(frozen=True)
class GroupStatistic(Learner):
    """A statistic of a number over the training rows with the same code.

    If the task has a time, groups or queries, a training row's value comes from earlier rows or other groups.

    Attributes:
        code: The category to group by.
        number: The value to aggregate.
        statistic: "mean", "deviation" (standard deviation), or "excess" (`number` minus the mean).
    """

    code: Code
    number: Expr
    statistic: str

    @override
    def fit(self, examples: Examples, rows: Array, evaluate: Callable[[Expr], Array]) -> Fitted:
        codes = evaluate(self.code)[rows]
        levels = self.code.levels
        values = evaluate(self.number)[rows]
        is_finite = np.isfinite(values)
        center = values[is_finite].mean() if is_finite.any() else 0.0
        powers = [np.where(is_finite, (values - center) ** power, 0) for power in range(3)]
        table = self._compute_statistic(center, *(np.bincount(codes, x, levels) for x in powers))
        lookup = Lookup(self.code, table)
        expr = self.number - lookup if self.statistic == "excess" else lookup
        if all(key is None for key in (examples.time, examples.group, examples.query)):
            return Fitted(expr)
        folds = assign_inner_folds(examples, rows)
        out_of_fold = self._compute_statistic(
            center, *(_sum_out_of_fold(codes, levels, x, folds) for x in powers)
        )
        return Fitted(expr, values - out_of_fold if self.statistic == "excess" else out_of_fold)

    def _compute_statistic(self, center: float, counts: Array, sums: Array, square_sums: Array) -> Array:
        # The statistic of a single row is its own value, which a test row could not have.
        counts = np.where(counts > 1.5, counts, np.nan)
        if self.statistic == "deviation":
            return np.sqrt(np.maximum(square_sums / counts - (sums / counts) ** 2, 0))
        return center + sums / counts


def assign_inner_folds(examples: Examples, rows: Array) -> InnerFolds:
    """Return the inner folds in which encoders are cross-fitted, for the indices `rows` [M] of `examples`."""
    folds = _get_inner_folds(examples)
    return folds.merge_folds(rows, TIME_FOLD_COUNT if folds.is_time_ordered else RANDOM_FOLD_COUNT)


def _sum_out_of_fold(codes: Array, levels: int, values: Array, folds: InnerFolds) -> Array:
    """Return for each row the sum of `values` over the rows with its code in its visible inner folds."""
    fold_count = folds.fold_ids.max() + 1
    cells = folds.fold_ids * levels + codes
    sums = np.bincount(cells, values, fold_count * levels).reshape(fold_count, levels)
    visible_sums = (np.cumsum(sums, axis=0) if folds.is_time_ordered else sums.sum(axis=0)) - sums
    return visible_sums.ravel()[cells]


def _select_smoothing(*arrays: Array) -> float:
    """Return the value of `SMOOTHING_GRID` with the lowest out-of-fold squared error.

    Args:
        *arrays: Each row's residual and weight, and the out-of-fold sums of both. Shape [N] each.
    """
    residual, weight, residual_sums, weight_sums = (sample_by_stride(x, MAX_TUNING_ROWS) for x in arrays)
    return min(SMOOTHING_GRID, key=lambda m: weight @ (residual - residual_sums / (weight_sums + m)) ** 2)
