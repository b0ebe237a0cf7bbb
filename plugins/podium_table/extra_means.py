"""Target encodings that are computed from the rows of `extra_train` alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import override

import numpy as np

from podium.arrays import Array
from podium.examples import Examples
from podium.expressions import Column, Expr, Vocabulary
from podium.features import Feature, Fitted, Learner
from podium_table.operators import ColumnOperator, build_target_mean_features

MIN_ROWS_PER_NUMBER = 5
"""A number column is encoded if the extra rows have this many rows for each of its distinct values."""


class ExtraMeans(ColumnOperator):
    """The mean target of the extra rows with the same value, for each category and each discrete number."""

    @override
    def generate_features(self, examples: Examples) -> Iterator[Feature]:
        if examples.extra_row_count == examples.pseudo_label_count:
            return
        for name in examples.named("category", "number"):
            values = examples.columns[name][_get_extra_rows(examples)]
            code = Vocabulary(Column(name), values)
            is_discrete = values.dtype == object or len(code.values) * MIN_ROWS_PER_NUMBER <= len(values)
            if is_discrete and len(code.values) > 1:
                for feature in build_target_mean_features(name, code, examples):
                    assert not isinstance(feature.source, Expr)
                    yield Feature(f"extra_{feature.name}", ExtraRowStatistic(feature.source))


@dataclass(frozen=True)
class ExtraRowStatistic(Learner):
    """A weighted statistic in which only a fold's extra rows have weight.

    Attributes:
        statistic: Reads the weights from `Examples.fit_weight`.
    """

    statistic: Learner

    @override
    def fit(self, examples: Examples, rows: Array, evaluate: Callable[[Expr], Array]) -> Fitted:
        return self.statistic.fit(_weight_extra_rows(examples), rows, evaluate)


def _get_extra_rows(examples: Examples) -> slice:
    return slice(len(examples) - examples.extra_row_count, len(examples) - examples.pseudo_label_count)


# Encoders cache the inner folds by the identity of the examples.
@lru_cache(maxsize=1)
def _weight_extra_rows(examples: Examples) -> Examples:
    weight = np.zeros(len(examples))
    rows = _get_extra_rows(examples)
    weight[rows] = 1 if examples.weight is None else examples.weight[rows]
    return replace(examples, fit_weight=weight)
