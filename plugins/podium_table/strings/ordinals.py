"""The "ordinal" operator: the order of categories such as "low", "high", or "10-19", "20+"."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import override

import numpy as np
import pandas as pd

from podium.arrays import Array, sample_by_stride
from podium.examples import Examples
from podium.expressions import Column, Lookup, Vocabulary
from podium.features import Feature
from podium.parsing import DECIMAL_POINT, UnreadableError, infer_base_unit, parse_quantities
from podium_table.operators import TableOperator

MIN_LEVELS = 3
MAX_LEVELS = 40
MAX_SAMPLE_ROWS = 1000
MIN_ORDERED_FRACTION = 0.75
"""The other values, such as "unknown", are missing."""

# Commas separate the ranks of a scale, and slashes the synonyms of a rank.
_SCALES = (
    "none/no, very low/lowest, low/lower, medium/med/mid/middle/moderate/normal/average, high/higher/upper,"
    " very high/highest, extreme/critical/urgent",
    "terrible/awful, very poor/very bad, poor/bad, below average, fair, average/ok/okay/typical/satisfactory,"
    " above average, good, very good, great, excellent, outstanding",
    "none/no/absent, minimal/trace, mild/slight/minor/light/weak, moderate/medium, severe/major/heavy/strong,"
    " very severe/very strong/extreme",
    "xxs, xs/extra small/very small/tiny, s/small, m/medium/mid, l/large/big, xl/extra large/very large/huge,"
    " xxl/2xl, xxxl/3xl",
    "strongly disagree, disagree, somewhat disagree/slightly disagree,"
    " neutral/undecided/neither agree nor disagree, somewhat agree/slightly agree, agree, strongly agree",
    "very dissatisfied/very unsatisfied, dissatisfied/unsatisfied, somewhat dissatisfied, neutral,"
    " somewhat satisfied, satisfied, very satisfied",
    "very unlikely, unlikely, somewhat unlikely, neutral, somewhat likely, likely, very likely",
    "very negative, negative, neutral, positive, very positive",
    "never/no, rarely/seldom, occasionally, sometimes, often/frequently, usually/very often, always",
    "never, yearly/annually, quarterly, monthly, weekly, daily, hourly",
    "beginner/novice/basic, intermediate, advanced, expert",
    "intern, entry/entry level, junior, mid/mid level, senior, lead, principal/director, executive",
    "none/illiterate, primary/elementary, middle school, secondary/high school, some college, associate,"
    " college/bachelor/bachelors/tertiary/university/undergraduate, master/masters/postgraduate,"
    " phd/doctorate",
    "bronze, silver, gold, platinum, diamond",
    "freezing, cold, cool, mild, warm, hot",
    "zero/none, one/first, two/second, three/third, four/fourth, five/fifth, six/sixth, seven/seventh,"
    " eight/eighth, nine/ninth, ten/tenth, eleven/eleventh, twelve/twelfth",
    "monday/mon, tuesday/tue/tues, wednesday/wed, thursday/thu/thur/thurs, friday/fri, saturday/sat,"
    " sunday/sun",
    "january/jan, february/feb, march/mar, april/apr, may, june/jun, july/jul, august/aug,"
    " september/sep/sept, october/oct, november/nov, december/dec",
)
_RANKS = [
    {word: rank for rank, synonyms in enumerate(scale.split(", ")) for word in synonyms.split("/")}
    for scale in _SCALES
]


class Ordinals(TableOperator):
    """The rank of each category whose values are words of a known scale, or quantities."""

    @override
    def generate_features(self, examples: Examples) -> Iterator[Feature]:
        for name in examples.named("category"):
            column = examples.columns[name]
            if name in examples.task.categorical:
                continue
            if len(pd.unique(sample_by_stride(column, MAX_SAMPLE_ROWS))) > MAX_LEVELS:
                continue
            code = Vocabulary(Column(name), column)
            if (
                MIN_LEVELS <= len(code.values) <= MAX_LEVELS
                and (ranks := rank_values(code.values)) is not None
            ):
                yield Feature(f"ordinal({name})", Lookup(code, np.append(ranks, [np.nan, np.nan])))


def rank_values(values: Array) -> Array | None:
    """Return the ranks from 0 of the [N] distinct strings `values`, or None if they have no known order.

    >>> rank_values(np.array(["High", "Low", "Very_Low", "unknown"], object))
    array([ 2.,  1.,  0., nan])
    """
    words = [re.sub(r"[\s_-]+", " ", value.lower()).replace("'", "") for value in values]
    ranks = max(_RANKS, key=lambda scale: sum(word in scale for word in words))
    keys = np.array([ranks.get(word, np.nan) for word in words])
    if not _is_mostly_ordered(keys):
        with suppress(UnreadableError):
            keys, _ = parse_quantities(values, infer_base_unit(values), DECIMAL_POINT)
    return pd.Series(keys).rank(method="dense").to_numpy() - 1 if _is_mostly_ordered(keys) else None


def _is_mostly_ordered(keys: Array) -> bool:
    return bool(np.isfinite(keys).sum() >= max(MIN_LEVELS, MIN_ORDERED_FRACTION * len(keys)))
