"""Compares the logged distribution of each column with a profile, by the population stability index."""

import math
from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel

from podium.arrays import Array
from podium.bundle.profile import Histogram

PSEUDO_COUNT = 0.5
NOISE_DEVIATIONS = 5
"""An index counts as drift only this many standard deviations above its mean for equal distributions."""


class ColumnDrift(BaseModel):
    """The comparison of one input or prediction.

    Attributes:
        name: The column's name in the prediction log, with the class or target of a prediction.
        stability_index: The population stability index, which is 0 for equal histograms.
        has_drifted: Whether the index exceeds both the threshold and what sampling noise explains.
        missing_fraction: The fraction of the logged values that are missing.
        reference_missing_fraction: The same fraction in the profile.
    """

    name: str
    stability_index: float
    has_drifted: bool
    missing_fraction: float
    reference_missing_fraction: float


class DriftCounter:
    """Accumulates logged values in the bins of reference histograms.

    Args:
        references: The reference histogram of each column, by name.
    """

    def __init__(self, references: Mapping[str, Histogram]) -> None:
        self._references = references
        self._counts = {name: np.zeros(len(histogram.counts), int) for name, histogram in references.items()}

    def add_values(self, name: str, values: Array) -> None:
        """Count `values` [N] of the column `name`."""
        self._counts[name] += self._references[name].with_counts(values).counts

    def compare_columns(self, threshold: float) -> list[ColumnDrift]:
        """Return the columns that have values on both sides, by descending index, given `threshold`."""
        columns = [
            _compare_counts(name, np.array(histogram.counts), self._counts[name], threshold)
            for name, histogram in self._references.items()
            if any(histogram.counts) and self._counts[name].any()
        ]
        return sorted(columns, key=lambda column: -column.stability_index)


def _compare_counts(name: str, reference: Array, logged: Array, threshold: float) -> ColumnDrift:
    is_used = reference + logged > 0
    expected, actual = (counts[is_used] + PSEUDO_COUNT for counts in (reference, logged))
    expected, actual = expected / expected.sum(), actual / actual.sum()
    index = float(np.sum((actual - expected) * np.log(actual / expected)))
    # For equal distributions, the index is about a chi-squared variable times 1/n + 1/m.
    degrees = is_used.sum() - 1
    noise = (degrees + NOISE_DEVIATIONS * math.sqrt(2 * degrees)) * (1 / reference.sum() + 1 / logged.sum())
    return ColumnDrift(
        name=name,
        stability_index=index,
        has_drifted=bool(index > max(threshold, noise)),
        missing_fraction=logged[-1] / logged.sum(),
        reference_missing_fraction=reference[-1] / reference.sum(),
    )
