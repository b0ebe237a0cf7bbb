"""The training profile: histograms of a bundle's inputs and predictions, which `podium monitor` reads."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from podium.arrays import Array, Rows
from podium.bundle.background import MAX_SAMPLE_ROWS, MIN_VALUE_COUNT
from podium.errors import InputError
from podium.manifest import Input
from podium.parsing import MISSING_SPELLINGS

PROFILE_FILENAME = "profile.json"
QUANTILE_BIN_COUNT = 10
MAX_CATEGORIES = 20


class Histogram(BaseModel):
    """The distribution of one column. Field names are stored keys.

    Attributes:
        edges: The ascending, inclusive upper bounds of a numeric column's bins.
        categories: The strings that have a bin each, for a column of strings.
        counts: The row count of each of those bins, then of all other values, then of missing values.
    """

    edges: list[float] = []
    categories: list[str] = []
    counts: list[int] = []

    @classmethod
    def from_values(cls, values: Array, *, isolates_ties: bool = True) -> Self:
        """Return the histogram of `values` [N], by deciles or by the most frequent strings.

        Args:
            values: Floats or strings.
            isolates_ties: Whether a number that fills half of a decile gets a bin of its own.
        """
        if values.dtype == object:
            counts = pd.Series(values, dtype=object).value_counts()
            frequent = counts[(counts >= MIN_VALUE_COUNT) & ~counts.index.isin(MISSING_SPELLINGS)]
            return cls(categories=frequent.index[:MAX_CATEGORIES].tolist()).with_counts(values)
        ordered = np.sort(values[np.isfinite(values)].astype(float))
        edges = ordered[
            np.arange(1, QUANTILE_BIN_COUNT if len(ordered) else 0) * len(ordered) // QUANTILE_BIN_COUNT
        ]
        if isolates_ties:
            tie_counts = ordered.searchsorted(edges, "right") - ordered.searchsorted(edges)
            is_tied = tie_counts >= max(len(ordered) / (2 * QUANTILE_BIN_COUNT), MIN_VALUE_COUNT)
            edges = np.append(edges, np.nextafter(edges[is_tied], np.finfo(float).min))
        return cls(edges=np.unique(edges).tolist()).with_counts(values)

    def with_counts(self, values: Array) -> Self:
        """Return a histogram of `values` [N] with the same bins."""
        other_bin = len(self.edges) + len(self.categories)
        if values.dtype == object:
            bins = pd.Index(self.categories, dtype=object).get_indexer(values)
            bins[bins < 0] = other_bin
            is_missing = pd.Series(values, dtype=object).isin(MISSING_SPELLINGS)
        else:
            bins = np.searchsorted(self.edges, values)
            is_missing = np.isnan(values)
        counts = np.bincount(np.where(is_missing, other_bin + 1, bins), minlength=other_bin + 2)
        return self.model_copy(update={"counts": counts.tolist()})


class Profile(BaseModel):
    """The contents of profile.json. Field names are stored keys.

    Attributes:
        inputs: The histogram of each input that can be compared, by name.
        predictions: The histogram of each column of the output `prediction`, or [] for recommendations.
        validation_score: The run's reported score, or None if the profile is not a run's.
        time_column: The task's `time`, which may hold numbers, or None.
    """

    inputs: dict[str, Histogram]
    predictions: list[Histogram]
    validation_score: float | None = None
    time_column: str | None = None


def build_profile(
    inputs: Iterable[Input], columns: Rows, predictions: Iterable[Array], time_column: str | None
) -> Profile:
    """Summarize reference rows.

    Args:
        inputs: The columns to summarize. Lists are left out.
        columns: The values of each column, [N].
        predictions: The [M] values of each column of the output `prediction`.
        time_column: The task's `time`, or None.
    """
    histograms = {}
    for column in inputs:
        if not column.is_list:
            values = _sample_values(columns[column.name])
            # Later requests always have later times, so only a time's missing fraction is comparable.
            is_time = column.role == "time" or column.name == time_column
            histograms[column.name] = (
                Histogram().with_counts(values) if is_time else Histogram.from_values(values)
            )
    # Predictions that tie within a fold model do not tie in the mean of the fold models.
    return Profile(
        inputs=histograms,
        predictions=[
            Histogram.from_values(_sample_values(values), isolates_ties=False) for values in predictions
        ],
        time_column=time_column,
    )


def _sample_values(values: Array) -> Array:
    """Sample at random, since a stride could match a period of the rows, such as a query's length."""
    if len(values) <= MAX_SAMPLE_ROWS:
        return values
    return values[np.random.default_rng(0).integers(len(values), size=MAX_SAMPLE_ROWS)]


def read_profile(directory: Path) -> Profile | None:
    """Return the profile of the bundle in `directory`, or None if it stores none.

    Raises:
        InputError: The file is invalid.
    """
    path = directory / PROFILE_FILENAME
    try:
        return Profile.model_validate_json(path.read_bytes()) if path.exists() else None
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}. Copy or export the bundle again.") from error
