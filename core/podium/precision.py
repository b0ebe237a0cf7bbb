"""Keeps large values that differ only in their last digits distinct when they are rounded to float32.

>>> seconds = 1.7e9 + np.arange(3.0)
>>> fit_shift(seconds).apply(seconds)
array([-1.,  0.,  1.])
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import batched
from operator import add
from typing import override

import numpy as np

from podium.arrays import Array, Rows
from podium.expressions import Column, Expr, evaluate
from podium.formulas import clip
from podium.onnx_graph import FLOAT32_MAX, Graph

SAMPLE_SIZE = 4096
MERGED_FRACTION_TOLERANCE = 0.005
"""The fraction of sampled rows that rounding may merge. Any continuous feature has a few such collisions."""
ROUNDING_NOISE = 2.0**-44
"""The relative difference below which two fractions are one value, as 0.1 + 0.2 and 0.3 are."""
MAX_GAP_RATIO = 2.0**19
MAX_REMOVED_INTERVALS = 16
"""This many gaps, each `MAX_GAP_RATIO` times the smallest, fit in the 24 bits of a float32."""


@dataclass(frozen=True)
class Shift:
    """A non-decreasing transform that moves values towards 0, where float32 has the finest resolution.

    Attributes:
        offset: The value that becomes 0.
        removed_intervals: Empty ranges between distant clusters of values, as (low, high), to cut out.
    """

    offset: float
    removed_intervals: Sequence[Sequence[float]] = ()

    def apply(self, values: Array) -> Array:
        """Return the shifted `values` as doubles, in the same shape."""
        return evaluate(Shifted(Column("x"), self), {"x": values})


class Shifted(Expr):
    """An expression under a `Shift`.

    Attributes:
        original: The expression in the feature's own units, for reports.
    """

    def __init__(self, original: Expr, shift: Shift) -> None:
        self.original = original
        bounds = [-np.inf, *np.sort(shift.removed_intervals, axis=None), np.inf]
        # Adding the distance covered in each kept range avoids cancellation beside a huge outlier.
        distances = [
            clip(original, low, high) - min(max(shift.offset, low), high)
            for low, high in batched(bounds, 2, strict=True)
        ]
        super().__init__((reduce(add, distances) if shift.removed_intervals else original - shift.offset,))

    @override
    def compute(self, rows: Rows, *inputs: Array) -> Array:
        return inputs[0]

    @override
    def emit(self, graph: Graph) -> str:
        return graph.value(self.inputs[0])


def fit_shift(values: Array) -> Shift | None:
    """Find the simplest shift under which rounding to float32 keeps a feature's values distinct.

    Args:
        values: [N] training values. NaN and infinities are ignored.

    Returns:
        The shift, or None if the values need none or no shift helps.
    """
    if values.dtype != np.float64:
        return None
    sample = values[_choose_sample(len(values))]
    ascending = np.sort(sample[np.abs(sample) < FLOAT32_MAX])
    if not (_find_merged_pairs(ascending) & (ascending[1:] > ascending[:-1])).any():
        return None
    distinct, counts = np.unique(ascending, return_counts=True)
    gaps = np.diff(distinct)
    is_significant = gaps >= np.minimum(ROUNDING_NOISE * np.abs(distinct[1:]), 1)
    # Merging two adjacent values misrepresents the rows of the rarer one.
    pair_fractions = np.minimum(counts[:-1], counts[1:]) * is_significant / max(counts.sum(), 1)
    merged_fractions = pair_fractions * _find_merged_pairs(distinct)
    if merged_fractions.sum() <= MERGED_FRACTION_TOLERANCE:
        return None
    median = float(np.quantile(distinct[1:], 0.5, weights=merged_fractions, method="inverted_cdf"))
    intervals = _find_empty_intervals(distinct, MAX_GAP_RATIO * gaps[is_significant].min())
    best = None
    best_fraction = merged_fractions.sum()
    for shift in (Shift(median), Shift(median, intervals)):
        fraction = pair_fractions @ _find_merged_pairs(shift.apply(distinct))
        if best_fraction > MERGED_FRACTION_TOLERANCE and fraction < best_fraction / 2:
            best = shift
            best_fraction = fraction
    return best


@lru_cache(maxsize=16)
def _choose_sample(row_count: int) -> Array:
    """Return random row indices: a fixed stride over sorted times would miss every close pair."""
    return np.random.default_rng(0).choice(row_count, min(row_count, SAMPLE_SIZE), replace=False)


def _find_merged_pairs(ascending: Array) -> Array:
    rounded = np.clip(ascending, -FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)
    return rounded[1:] == rounded[:-1]


def _find_empty_intervals(ascending: Array, max_gap: float) -> list[tuple[float, float]]:
    """Return the intervals whose removal reduces the widest gaps between the values to `max_gap`."""
    gaps = np.diff(ascending)
    return [
        (float(ascending[index] + max_gap / 2), float(ascending[index + 1] - max_gap / 2))
        for index in np.argsort(gaps)[-MAX_REMOVED_INTERVALS:]
        if gaps[index] > max_gap
    ]
