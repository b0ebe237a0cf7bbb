"""The basic operators, which turn each column into features according to its role."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import override

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.examples import Examples
from podium.expressions import Code, Column, Evaluator, Expr, Vocabulary, is_missing
from podium.features import Feature, FeatureSet, Operator, Proposal, Trying
from podium.formulas import extract_calendar_parts
from podium.settings import SettingTypes
from podium_table.encoders import Frequency, TargetMean

MAX_UNENCODED_LEVELS = 10
"""A category with at most this many values gets no encoding: trees split on its codes well enough."""
MAX_SMALL_LEVELS = 100
"""A category with more values is a key, such as a family name or a customer."""
MAX_DISTINCT_FRACTION = 0.6
MAX_VOCABULARY_SIZE = 300_000
"""A category with more values keeps only those that recur. The others share the code of unseen values."""
MAX_ENCODED_CLASSES = 8
SECONDS_PER_YEAR = 365 * 86_400
SEASONAL_PARTS = ("month", "day_of_year")
TARGET_MEAN_TAGS = frozenset(["target_mean"])
DATE_TAGS = frozenset(["date"])
"""Marks features that identify a row's date, with which a model can overfit to periods."""


class ColumnOperator(Operator):
    """An operator without settings that reads only the examples."""

    setting_types: SettingTypes = {}

    @override
    def propose(self, known: FeatureSet, trying: Trying) -> Proposal:
        return Proposal(list(self.generate_features(known.examples)))

    @abstractmethod
    def generate_features(self, examples: Examples) -> Iterator[Feature]:
        """Yield the operator's features for the columns of `examples`."""


class TableOperator(ColumnOperator):
    """An operator for `kind = "table"` only: other domains derive their own features from keys and times."""

    @override
    def applies(self, examples: Examples) -> bool:
        return examples.task.kind == "table"


class Numbers(ColumnOperator):
    """Each number or time column, unchanged."""

    @override
    def generate_features(self, examples: Examples) -> Iterator[Feature]:
        for name in examples.named("number", "time"):
            yield Feature(name, Column(name), DATE_TAGS if name == examples.task.time else frozenset())


class Codes(ColumnOperator):
    """The ordinal code of each category column, except a table's columns whose values rarely repeat."""

    @override
    def generate_features(self, examples: Examples) -> Iterator[Feature]:
        for name, code in _build_vocabularies(examples):
            # Trees would split on the sort order of such values, which a new row's unseen value lacks.
            is_sparse = len(code.values) > max(MAX_SMALL_LEVELS, MAX_DISTINCT_FRACTION * len(examples))
            if not (is_sparse and examples.task.kind == "table"):
                yield Feature(name, code)


class Frequencies(ColumnOperator):
    """The frequency encoding of each category with over `MAX_UNENCODED_LEVELS` values."""

    @override
    def generate_features(self, examples: Examples) -> Iterator[Feature]:
        for name, code in _select_high_cardinality(examples):
            yield Feature(f"frequency({name})", Frequency(code))


class TargetMeans(ColumnOperator):
    """The target encoding of each category with over `MAX_UNENCODED_LEVELS` values."""

    @override
    def generate_features(self, examples: Examples) -> Iterator[Feature]:
        for name, code in _select_high_cardinality(examples):
            yield from build_target_mean_features(name, code, examples)


class MissingFlags(ColumnOperator):
    """One indicator for each distinct pattern of missing values among the number and time columns."""

    @override
    def generate_features(self, examples: Examples) -> Iterator[Feature]:
        patterns = set()
        for name in examples.named("number", "time"):
            mask = np.isnan(examples.columns[name])
            if mask.any() and (pattern := np.packbits(mask).tobytes()) not in patterns:
                patterns.add(pattern)
                yield Feature(f"is_missing({name})", is_missing(Column(name)))


class Calendar(ColumnOperator):
    """The calendar parts of each time column, except parts that are constant."""

    @override
    def generate_features(self, examples: Examples) -> Iterator[Feature]:
        for name in examples.named("time"):
            times = np.unique(examples.columns[name])
            is_task_time = name == examples.task.time
            # With under a year of data, test rows fall in unseen seasons, so these only repeat the date.
            is_short = is_task_time and np.fmax.reduce(times) - times[0] < SECONDS_PER_YEAR
            evaluate = Evaluator({name: times})
            for part, expr in extract_calendar_parts(Column(name)).items():
                values = evaluate(expr)
                is_varying = np.fmax.reduce(values) > np.fmin.reduce(values)
                if is_varying and not (is_short and part in SEASONAL_PARTS):
                    is_date = is_task_time and part not in ("weekday", "hour")
                    yield Feature(f"{part}({name})", expr, DATE_TAGS if is_date else frozenset())


def build_target_mean_features(name: str, code: Code, examples: Examples) -> list[Feature]:
    """Build the target encoding of a category.

    Args:
        name: The category's name within the feature names.
        code: The category.
        examples: Supplies the classes and their frequencies.

    Returns:
        One feature, or for over two classes one for each of the `MAX_ENCODED_CLASSES` most frequent.
    """
    if examples.width == 1:
        return [Feature(f"target_mean({name})", TargetMean(code), TARGET_MEAN_TAGS)]
    labels = np.argsort(-np.bincount(examples.target.astype(int)), kind="stable")[:MAX_ENCODED_CLASSES]
    return [
        Feature(f"target_share({name}, {examples.classes[label]})", TargetMean(code, label), TARGET_MEAN_TAGS)
        for label in labels.tolist()
    ]


def generate_encodings(codes: Iterable[tuple[str, Code]], examples: Examples) -> Iterator[Feature]:
    """Yield the target and frequency encodings of categories that have too many values to split on.

    Args:
        codes: (name, category) pairs, which are consumed lazily.
        examples: Supplies the classes and their frequencies.
    """
    for name, code in codes:
        yield from build_target_mean_features(name, code, examples)
        yield Feature(f"frequency({name})", Frequency(code), frozenset(["frequency"]))


def build_vocabulary(source: Expr, values: Array) -> Vocabulary:
    """Return the vocabulary of the [N] `values` of `source`, with at most `MAX_VOCABULARY_SIZE` values."""
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    if len(distinct) > MAX_VOCABULARY_SIZE:
        counts = np.bincount(codes)
        most_frequent = np.argsort(-counts, kind="stable")[:MAX_VOCABULARY_SIZE]
        distinct = distinct[most_frequent[counts[most_frequent] > 1]]
    return Vocabulary(source, distinct)


def _build_vocabularies(examples: Examples) -> list[tuple[str, Vocabulary]]:
    names = examples.named("category")
    return [(name, build_vocabulary(Column(name), examples.columns[name])) for name in names]


def _select_high_cardinality(examples: Examples) -> list[tuple[str, Vocabulary]]:
    return [
        (name, code)
        for name, code in _build_vocabularies(examples)
        if len(code.values) > MAX_UNENCODED_LEVELS
    ]
