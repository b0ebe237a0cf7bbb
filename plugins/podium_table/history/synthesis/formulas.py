"""Features as formulas over aggregations. The formulas run in the ONNX graph."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import add, mul

from podium.expressions import (
    Column,
    Expr,
    equal,
    exp,
    is_missing,
    log,
    maximum,
    minimum,
    where,
)
from podium_table.history.aggregation.specs import Aggregation, EventGroup

PERIOD_DECAY = 0.85


@dataclass(frozen=True, eq=False)
class FeatureFormula:
    """A candidate feature.

    Attributes:
        name: The feature's name.
        aggregations: Its inputs.
        build_expression: Builds the feature's expression from one expression per aggregation.
        is_category: Whether the result is a category code.
    """

    name: str
    aggregations: tuple[Aggregation, ...]
    build_expression: Callable[..., Expr] = lambda value: value
    is_category: bool = False

    @property
    def groups(self) -> list[EventGroup]:
        """The distinct event groups that it reads."""
        return list(dict.fromkeys(aggregation.group for aggregation in self.aggregations))


def make_numeric(aggregation: Aggregation) -> FeatureFormula:
    """Return `aggregation` as a numeric feature."""
    return FeatureFormula(str(aggregation), (aggregation,))


def make_categorical(aggregation: Aggregation) -> FeatureFormula:
    """Return `aggregation` as a categorical feature."""
    return FeatureFormula(str(aggregation), (aggregation,), is_category=True)


def make_ratio(numerator: Aggregation, denominator: Aggregation) -> FeatureFormula:
    """Return the feature `numerator / denominator`, which is missing where the denominator is 0."""
    return FeatureFormula(f"{numerator} / {denominator}", (numerator, denominator), _divide_or_nan)


def make_difference(first: Aggregation, second: Aggregation) -> FeatureFormula:
    """Return the feature `first - second`."""
    return FeatureFormula(f"{first} - {second}", (first, second), lambda a, b: a - b)


def make_row_difference(column: str, aggregation: Aggregation) -> FeatureFormula:
    """Return the row's own value in `column`, minus `aggregation`."""
    return FeatureFormula(f"{column} - {aggregation}", (aggregation,), lambda value: Column(column) - value)


def make_decayed_total(name: str, totals: Sequence[Aggregation]) -> FeatureFormula:
    """Return a total in which an event's weight decreases with its age.

    Args:
        name: The feature's name.
        totals: One sum or count over time windows of increasing length.
    """
    weights = [totals[0].window.limits[0] / total.window.limits[0] for total in totals]
    return FeatureFormula(name, tuple(totals), lambda *values: _sum_weighted(values, weights))


def make_period_mean(name: str, totals: Sequence[Aggregation], is_logged: bool) -> FeatureFormula:
    """Return an exponentially weighted mean over the periods since the first event.

    Args:
        name: The feature's name.
        totals: One sum or count over the last 1, 2, 3, ... periods.
        is_logged: Whether to average the log of each period's total, instead of whether it is positive.
    """

    def build_expression(age: Expr, *sums: Expr) -> Expr:
        amounts = [sums[0], *(longer - shorter for shorter, longer in pairwise(sums))]
        scores = [log(maximum(amount, 0) + 1) if is_logged else amount > 0 for amount in amounts]
        weights = [PERIOD_DECAY**lag for lag in range(len(sums))]
        period = totals[0].window.limits[0]
        period_count = minimum(age // period + 1, len(sums))
        return (
            _sum_weighted(scores, weights)
            * (1 - PERIOD_DECAY)
            / (1 - exp(period_count * math.log(PERIOD_DECAY)))
        )

    return FeatureFormula(name, (Aggregation("since_first", totals[0].group), *totals), build_expression)


def make_no_history_flag(events: Aggregation) -> FeatureFormula:
    """Return a feature that is 1 where the count `events` is 0."""
    return FeatureFormula(f"no_history({events.group.table})", (events,), lambda count: equal(count, 0))


def make_fallback(own: Aggregation, peers: Aggregation) -> FeatureFormula:
    """Return a feature that is `own`, or `peers` where `own` is missing."""
    return FeatureFormula(f"{own} or {peers}", (own, peers), lambda a, b: where(is_missing(a), b, a))


def make_age(name: str, date: Aggregation, cutoff: str) -> FeatureFormula:
    """Return the time since a date attribute. A future date gives a missing value, as it would leak.

    Args:
        name: The attribute's name.
        date: The attribute's value.
        cutoff: The column that holds the row's time.
    """
    row_time = Column(cutoff)
    return FeatureFormula(
        f"age({name})",
        (date,),
        lambda date_value: where(row_time > date_value, row_time - date_value, math.nan),
    )


def _sum_weighted(values: Sequence[Expr], weights: Sequence[float]) -> Expr:
    return reduce(add, map(mul, values, weights, strict=True))


def _divide_or_nan(numerator: Expr, denominator: Expr) -> Expr:
    return where(equal(denominator, 0), math.nan, numerator / denominator)
