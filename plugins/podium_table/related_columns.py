"""Features that combine related columns of a row: differences of times, and sums and counts of numbers."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import combinations, islice
from operator import add
from typing import override

import numpy as np

from podium.arrays import Array, sample_by_stride
from podium.examples import Examples
from podium.expressions import Column, Expr, is_missing, maximum, minimum, sqrt, where
from podium.features import Feature, Fitted, Learner, Proposal
from podium.formulas import DAY
from podium_table.candidates import Generator, Round
from podium_table.operators import TableOperator

MAX_TIME_COLUMNS = 5
MIN_FAMILY_SIZE = 3
MAX_FAMILY_SIZE = 40
MAX_FAMILY_COUNT = 8
MAX_SAMPLE_ROWS = 2000
MAX_SCALE_LEVELS = 11
"""Whole numbers with the same range and at most this many values are taken as answers on one scale."""
MIN_ZERO_FRACTION = 0.25

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


class TimeDifferences(TableOperator):
    """The days between each two of the first `MAX_TIME_COLUMNS` time columns."""

    @override
    def generate_features(self, examples: Examples) -> Iterator[Feature]:
        for first, second in combinations(examples.named("time")[:MAX_TIME_COLUMNS], 2):
            yield Feature(f"days_between({first}, {second})", (Column(second) - Column(first)) / DAY)


class RowStatisticGenerator(Generator):
    """Sums, counts, extremes and deviations over each family of related number columns."""

    @override
    def batches(self, round: Round) -> Iterator[Proposal]:
        if round.order > 1 or round.examples.task.kind != "table":
            return
        families = find_families(round.examples).items()
        if features := [feature for family in families for feature in _generate_row_statistics(*family)]:
            yield Proposal(features)


@dataclass(frozen=True)
class SignedSum(Learner):
    """The sum of the terms whose covariance with the training target has one sign.

    Attributes:
        terms: Numbers without missing values.
        sign: 1 or -1. With several classes, the target is the indicator of the first.
    """

    terms: tuple[Expr, ...]
    sign: int

    @override
    def fit(self, examples: Examples, rows: Array, evaluate: Callable[[Expr], Array]) -> Fitted:
        target = examples.target[rows] if examples.width == 1 else examples.target[rows] == 0
        residual = self.sign * (target - target.mean())
        selected = [term for term in self.terms if np.nan_to_num(evaluate(term)[rows]) @ residual > 0]
        return Fitted(reduce(add, selected or self.terms))


def find_families(examples: Examples) -> dict[str, list[str]]:
    """Return the names of related number columns of `examples`, by a name for their family.

    Columns are related if their names share the first or last word, if they are amounts that are often 0, or
    if they are whole numbers on the same short scale.
    """
    families = defaultdict(list)
    for name in examples.named("number"):
        words = _WORD.findall(name)
        keys = [f"{words[0]}*", f"*{words[-1]}"] if words else []
        if words:
            keys.append(re.sub(r"\d+", "#", name))
        for key in [*_describe_values(sample_by_stride(examples.columns[name], MAX_SAMPLE_ROWS)), *keys]:
            families[key].append(name)
    keys_by_members = {
        tuple(names): key
        for key, names in reversed(families.items())
        if MIN_FAMILY_SIZE <= len(names) <= MAX_FAMILY_SIZE
    }
    largest_first = sorted(keys_by_members, key=len, reverse=True)
    return {keys_by_members[names]: list(names) for names in islice(largest_first, MAX_FAMILY_COUNT)}


def _describe_values(values: Array) -> list[str]:
    values = values[np.isfinite(values)]
    distinct = np.unique(values)
    if len(distinct) < 2:
        return []
    if len(distinct) <= MAX_SCALE_LEVELS:
        return [] if (distinct % 1).any() else [f"{distinct[0]:g} to {distinct[-1]:g}"]
    return ["amounts"] if distinct[0] == 0 and (values == 0).mean() >= MIN_ZERO_FRACTION else []


def _generate_row_statistics(family: str, names: list[str]) -> Iterator[Feature]:
    columns = [Column(name) for name in names]
    terms = tuple(where(is_missing(column), 0, column) for column in columns)
    total = reduce(add, terms)
    missing_count = reduce(add, map(is_missing, columns))
    mean = total / (len(columns) - missing_count)
    # In place of a missing value, the mean changes neither the extremes nor the squared deviations.
    filled = [where(is_missing(column), mean, column) for column in columns]
    square_sum = reduce(add, ((value - mean) * (value - mean) for value in filled))
    sources: dict[str, Expr | Learner] = {
        "sum": total,
        "positive_count": reduce(add, (term > 0 for term in terms)),
        "missing_count": missing_count,
        "max": reduce(maximum, filled),
        "min": reduce(minimum, filled),
        "deviation": sqrt(square_sum / (len(columns) - missing_count)),
        "raising_sum": SignedSum(terms, 1),
        "lowering_sum": SignedSum(terms, -1),
    }
    return (Feature(f"row_{statistic}({family})", source) for statistic, source in sources.items())
