"""The built-in validators."""

from dataclasses import dataclass
from typing import override

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.durations import HOURS_FIRST, parse_durations
from podium.errors import InputError
from podium.examples import Examples
from podium.folds import Fold, Validator
from podium.settings import NonNegativeFloat

SMALL_DATA_ROWS = 8000
MIN_HOLDOUT_RATIO = 10
"""The least number of rows for each validation row of a single holdout."""
MAX_HOLDOUT_ROWS = 50_000
MIN_WINDOW_FRACTION = 0.08
MAX_WINDOW_FRACTION = 0.18
"""The bounds on the fraction of all rows in one forward validation window."""


class KFold(Validator):
    """K-fold, stratified by the mean target of each of `Examples.units`, and repeated `repeats` times."""

    @override
    def suitability(self, examples: Examples) -> int:
        return 1

    @override
    def split(self, examples: Examples, rng: np.random.Generator) -> list[Fold]:
        fold_count = examples.task.folds or (8 if len(examples) < SMALL_DATA_ROWS else 5)
        repeats = [self._assign_folds(examples, fold_count, rng) for _ in range(examples.task.repeats)]
        return [_build_fold(ids != index, ids == index) for ids in repeats for index in range(fold_count)]

    @override
    def make_holdout(self, examples: Examples, rng: np.random.Generator) -> Fold:
        fold_count = max(MIN_HOLDOUT_RATIO, len(examples) // MAX_HOLDOUT_ROWS)
        ids = self._assign_folds(examples, fold_count, rng)
        return _build_fold(ids != ids[0], ids == ids[0])

    def _assign_folds(self, examples: Examples, fold_count: int, rng: np.random.Generator) -> Array:
        units = np.unique(examples.units, return_inverse=True)[1]
        mean_targets = np.bincount(units, examples.target) / np.bincount(units)
        return _assign_stratified_folds(mean_targets, fold_count, rng)[units]


class GroupKFold(KFold):
    """K-fold over groups or queries, with folds balanced by row count."""

    @override
    def suitability(self, examples: Examples) -> int:
        return 2 * (examples.group is not None or examples.query is not None)

    @override
    def _assign_folds(self, examples: Examples, fold_count: int, rng: np.random.Generator) -> Array:
        units = examples.units
        return _assign_stratified_folds(np.bincount(units), fold_count, rng)[units]


class Forward(Validator):
    """Expanding-window validation. Each window has the test's duration and its gap from training."""

    forward = True

    @override
    def suitability(self, examples: Examples) -> int:
        return 3 * _has_varying_times(examples)

    @override
    def split(self, examples: Examples, rng: np.random.Generator) -> list[Fold]:
        times = _get_split_times(examples)
        ordered = np.sort(times[~np.isnan(times)])
        fold_count = examples.task.folds or (4 if len(ordered) < 5 * SMALL_DATA_ROWS else 3)
        fraction = min(_compute_window_fraction(ordered, examples.test_span), 0.75 / fold_count)
        # A window starts at the first of its tied rows, and never at the earliest time.
        starts = ordered[(len(ordered) * (1 - fraction * np.arange(fold_count, 0, -1))).astype(int)]
        starts = np.unique(np.maximum(starts, ordered[ordered > ordered[0]][:1].max(initial=ordered[0])))
        gap = max(examples.test_span[0] - ordered[-1], 0) if examples.test_span else 0
        folds = []
        for start, end in zip(starts, [*starts[1:], np.inf], strict=True):
            # Whatever the gap, at least half of the earlier rows stay in training.
            train_end = max(start - gap, ordered[np.searchsorted(ordered, start) // 2])
            folds.append(
                _build_fold((times < start) & (times <= train_end), (times >= start) & (times < end))
            )
        return folds

    @override
    def make_holdout(self, examples: Examples, rng: np.random.Generator) -> Fold:
        return self.split(examples, rng)[-1]


class GroupForward(Forward):
    """`Forward` windows whose training and validation rows have no group in common."""

    @override
    def suitability(self, examples: Examples) -> int:
        return 4 * (_has_varying_times(examples) and examples.group is not None)

    @override
    def split(self, examples: Examples, rng: np.random.Generator) -> list[Fold]:
        groups = examples.units
        folds = []
        for window in super().split(examples, rng):
            window_groups = np.unique(groups[window.valid])
            is_new = ~np.isin(window_groups, groups[window.train])
            # Of the groups on both sides of the boundary, a third go to validation and the rest to training.
            held_out = window_groups[is_new | (rng.permutation(len(window_groups)) % 3 == 0)]
            train = window.train[~np.isin(groups[window.train], held_out)]
            folds.append(Fold(train, window.valid[np.isin(groups[window.valid], held_out)]))
        return folds


class LastRows(Validator):
    """For times that are comparable only within a user: each fold holds out the last rows of some users."""

    forward = True
    forward_per_group = True

    @override
    def suitability(self, examples: Examples) -> int:
        return 5 * (_has_varying_times(examples) and examples.time_per is not None)

    @override
    def split(self, examples: Examples, rng: np.random.Generator) -> list[Fold]:
        users = examples.group if examples.time_per is None else examples.time_per
        if users is None:
            raise InputError(
                "validator='last_rows' holds out each user's last rows, but neither `time_per` nor `group` "
                "is set. Set `time_per` to the column of user ids."
            )
        times = _get_split_times(examples)
        last_times = np.full(users.max() + 1, -np.inf)
        np.fmax.at(last_times, users, times)
        fold_count = examples.task.folds or 3
        fold_ids = (rng.permutation(len(last_times)) % fold_count)[users]
        masks = [(times == last_times[users]) & (fold_ids == index) for index in range(fold_count)]
        return [_build_fold(~is_valid, is_valid) for is_valid in masks]


@dataclass
class PurgedKFold(Validator):
    """K-fold over consecutive periods, for labels that depend on an interval after their row's time.

    A duration is a number in the units of the `time` column, or for dates a text such as "5 days".

    Attributes:
        end: A training-only column with the time at which each label became known.
        horizon: The least duration of a label's interval.
        embargo: The duration after a fold's last label in which no training row may start.
    """

    end: str | None = None
    horizon: NonNegativeFloat | str = 0
    embargo: NonNegativeFloat | str = 0

    @override
    def list_columns(self) -> list[str]:
        return [self.end] if self.end else []

    @override
    def split(self, examples: Examples, rng: np.random.Generator) -> list[Fold]:
        if examples.time is None or not _has_varying_times(examples):
            raise InputError(
                f"validator='purged' needs a `time` column with several values, got "
                f"time={examples.task.time!r}. Set it to the column with each row's time."
            )
        times = _get_split_times(examples)
        is_dated = ~np.isnan(times)
        fold_count = examples.task.folds or 5
        starts = np.unique(np.quantile(times[is_dated], np.arange(fold_count) / fold_count, method="higher"))
        fold_ids = np.where(is_dated, np.searchsorted(starts, times, side="right") - 1, -1)
        folds = []
        for index in range(len(starts)):
            valid = np.flatnonzero(fold_ids == index)
            is_excluded = self.find_leaking_rows(examples, valid)
            for key in (examples.group, examples.query):
                if key is not None:
                    is_excluded |= np.isin(key, key[valid])
            folds.append(Fold(np.flatnonzero(~is_excluded), valid))
        return folds

    @override
    def find_leaking_rows(self, examples: Examples, valid: Array) -> Array:
        starts = _get_split_times(examples)
        ends = starts + self._parse_duration("horizon", examples)
        if self.end:
            # A label without an end may depend on any later time, so it trains only folds that precede it.
            ends = np.maximum(ends, self._read_ends(self.end, examples))
        last_end = np.fmax(starts, ends)[valid].max() + self._parse_duration("embargo", examples)
        return ~((ends < starts[valid].min()) | (starts > last_end))

    def _read_ends(self, name: str, examples: Examples) -> Array:
        ends = examples.training_only[name]
        if ends.dtype == object or (ends < examples.time).any():
            row = 0 if ends.dtype == object else np.argmax(ends < examples.time)
            raise InputError(
                f"validator_settings: end={name!r} holds {ends.item(row)!r}, which is not a time at or after "
                f"its row's {examples.task.time!r}. Give the column with the time when each label was known."
            )
        return ends

    def _parse_duration(self, name: str, examples: Examples) -> float:
        """Return the setting `name` in the units of `examples.time`."""
        value = getattr(self, name)
        has_dates = any(c.name == examples.task.time and c.role == "time" for c in examples.inputs)
        if not has_dates and not isinstance(value, str):
            return float(value)
        duration = parse_durations(pd.Series([str(value)]), HOURS_FIRST)[0]
        if value == 0 or (has_dates and duration >= 0):
            return float(value and duration)
        expected = 'dates. Give a duration such as "5 days"' if has_dates else "numbers. Give a number"
        raise InputError(
            f"validator_settings: {name}={value!r} does not suit time={examples.task.time!r}, "
            f"which holds {expected}."
        )


def _has_varying_times(examples: Examples) -> bool:
    times = examples.time
    return times is not None and bool(np.fmax.reduce(times) > np.fmin.reduce(times))


def _get_split_times(examples: Examples) -> Array:
    """Return each row's time, or its index if the task has none. All rows of a query get its first time."""
    times = np.arange(len(examples), dtype=float) if examples.time is None else examples.time
    if examples.query is None:
        return times
    first_times = np.full(examples.query.max() + 1, np.nan)
    np.fmin.at(first_times, examples.query, times)
    return first_times[examples.query]


def _compute_window_fraction(sorted_times: Array, test_span: tuple[float, float] | None) -> float:
    duration = test_span[1] - test_span[0] if test_span else 0
    fraction = np.mean(sorted_times >= sorted_times[-1] - duration)
    return float(np.clip(fraction, MIN_WINDOW_FRACTION, MAX_WINDOW_FRACTION))


def _assign_stratified_folds(keys: Array, fold_count: int, rng: np.random.Generator) -> Array:
    """Return each item's fold. In order of `keys`, each `fold_count` items get a permutation of folds."""
    order = np.lexsort((rng.random(len(keys)), keys))
    permutations = rng.permuted(np.tile(np.arange(fold_count), (-(-len(keys) // fold_count), 1)), axis=1)
    fold_ids = np.empty(len(keys), int)
    fold_ids[order] = permutations.ravel()[: len(keys)]
    return fold_ids


def _build_fold(is_train: Array, is_valid: Array) -> Fold:
    return Fold(np.flatnonzero(is_train), np.flatnonzero(is_valid))
