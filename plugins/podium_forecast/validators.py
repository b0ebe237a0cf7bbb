"""Backtest validators. Each validates only on origins that match the test's."""

import math
from typing import override

import numpy as np

from podium.arrays import Array
from podium.errors import InputError
from podium.examples import Examples
from podium.folds import Fold, Validator
from podium.formulas import DAY
from podium_forecast.examples import ForecastExamples

MIN_WINDOW_EXAMPLES = 5000
"""A window has more origins than the test if it would otherwise have fewer examples than this."""
MIN_PRETRAINED_STARTS = 8
"""A pretrained model is slow, so all windows together keep about as many of their origins as the test has,
but each at least this many."""


class SlidingWindows(Validator):
    """Validates on the latest windows of origins, each as long as the test, and trains on earlier steps."""

    forward = True

    @override
    def suitability(self, examples: Examples) -> int:
        return 5 * isinstance(examples, ForecastExamples)

    @override
    def split(self, examples: Examples, rng: np.random.Generator) -> list[Fold]:
        examples = _require_forecast_examples(examples)
        starts = np.unique(examples.start[examples.is_test_like])
        fold_count = examples.task.folds or 3
        min_origin_count = math.ceil(MIN_WINDOW_EXAMPLES * len(starts) / examples.is_test_like.sum())
        # The test's origins may be further apart than these, as weekly forecasts of hourly series are.
        spanned_count = int(np.count_nonzero(starts >= starts[-1] - np.ptp(examples.test_starts)))
        test_count = len(examples.test_starts)
        window_size = max(
            min(max(test_count, spanned_count, min_origin_count), len(starts) // (3 * fold_count)), 1
        )
        stride = 1
        if examples.task.settings.get("pretrained"):
            stride = max(window_size // max(test_count // fold_count, MIN_PRETRAINED_STARTS), 1)
        windows = np.array_split(starts[-window_size * fold_count :], fold_count)
        return [
            _build_forward_fold(examples, np.isin(examples.start, window[::-stride]))
            for window in windows
            if len(window)
        ]


class FollowingDays(Validator):
    """Validates on each of the last days, at the test's times of day, and trains on earlier steps."""

    forward = True

    @override
    def split(self, examples: Examples, rng: np.random.Generator) -> list[Fold]:
        examples = _require_forecast_examples(examples)
        days = _to_day_numbers(examples, examples.start)
        last_days = np.unique(days[examples.is_test_like])[-(examples.task.folds or 5) :]
        return [_build_forward_fold(examples, days == day) for day in last_days]


class DayFolds(Validator):
    """Assigns whole days to folds at random. Training includes later days, so the score is optimistic."""

    @override
    def split(self, examples: Examples, rng: np.random.Generator) -> list[Fold]:
        examples = _require_forecast_examples(examples)
        days = _to_day_numbers(examples, examples.start)
        fold_count = examples.task.folds or 5
        shuffled_days = rng.permutation(np.unique(days[examples.is_test_like]))
        folds = []
        for fold_index in range(fold_count):
            is_excluded = np.isin(days, shuffled_days[fold_index::fold_count])
            valid = is_excluded & examples.is_test_like
            # Horizons overlap, so another day's origin may forecast the same step.
            is_validated_step = np.isin(examples.step, examples.step[valid])
            folds.append(Fold(np.flatnonzero(~is_excluded & ~is_validated_step), np.flatnonzero(valid)))
        return folds


class CombinedDays(Validator):
    """The folds of `FollowingDays` for the last days, and those of `DayFolds` for all earlier days.

    Models are selected and blended on every day of a small data set. The last days give the score.
    It runs only when named, because its day folds train on later days.
    """

    @override
    def split(self, examples: Examples, rng: np.random.Generator) -> list[Fold]:
        examples = _require_forecast_examples(examples)
        forward_folds = FollowingDays().split(examples, rng)
        # The errors of a long holiday would otherwise decide between the models.
        is_skipped = np.isin(examples.step // examples.config.season, examples.downweighted_cycles)
        is_skipped[np.concatenate([fold.valid for fold in forward_folds])] = True
        day_folds = DayFolds().split(examples, rng)
        return [
            *(Fold(fold.train, fold.valid[~is_skipped[fold.valid]]) for fold in day_folds),
            *forward_folds,
        ]


def _require_forecast_examples(examples: Examples) -> ForecastExamples:
    if not isinstance(examples, ForecastExamples):
        raise InputError(
            f'validator {examples.task.validator!r} requires kind = "forecast", got {examples.task.kind!r}. '
            "Choose another validator."
        )
    return examples


def _build_forward_fold(examples: ForecastExamples, is_excluded: Array) -> Fold:
    valid = np.flatnonzero(is_excluded & examples.is_test_like)
    return Fold(np.flatnonzero(examples.step < examples.start[valid].min()), valid)


def _to_day_numbers(examples: ForecastExamples, steps: Array) -> Array:
    """Return the day number of each step. On a grid without dates, one season counts as a day."""
    config = examples.config
    return config.grid.to_times(steps) // DAY if config.has_dates else steps // config.season
