"""A prior estimate of training time, for the decisions that precede any measurement."""

from collections.abc import Iterable

from podium.examples import Examples
from podium.folds import Fold

MAX_UNSCREENED_FEATURES = 1000
"""A stage with more features is screened in each fold."""
SCREENED_FEATURE_COUNT = 200
SECONDS_PER_VALUE = 6e-7
"""On one core, to bin a value and boost on it for 100 rounds."""
SECONDS_PER_FEATURE = 5e-4
"""To fit, store and screen one feature in one fold."""
ROW_OVERHEAD_VALUES = 20
"""A row's gradients and predictions cost as much as this many features."""


def count_screened_features(feature_count: int) -> int:
    """Return how many of `feature_count` features a trial uses if it does not set "top_features"."""
    return feature_count if feature_count <= MAX_UNSCREENED_FEATURES else SCREENED_FEATURE_COUNT


def estimate_trial_seconds(examples: Examples, folds: Iterable[Fold], feature_count: int) -> float:
    """Return the CPU seconds of a short boosting trial on `folds` of `examples`, with `feature_count`."""
    row_values = (count_screened_features(feature_count) + ROW_OVERHEAD_VALUES) * examples.width
    encoding_seconds = SECONDS_PER_FEATURE * feature_count
    return sum(encoding_seconds + SECONDS_PER_VALUE * row_values * len(fold.train) for fold in folds)
