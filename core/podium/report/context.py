"""The input of the report."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from podium.arrays import Array, Rows
from podium.examples import Examples
from podium.results import Result, Section

SAMPLE_ROWS = 10_000


@dataclass(frozen=True)
class ReportContext:
    """The results of a run that the report presents.

    Attributes:
        result: The contents of result.json.
        examples: The N training examples.
        rows: The indices of the examples that have out-of-fold predictions.
        predictions: [N, width] predictions of the ensemble, before `Examples.restore`.
        members: The predictions of each ensemble member, by trial name.
        explanations: The engine's sections, on contributions, feature importance and intervals.
    """

    result: Result
    examples: Examples
    rows: Array
    predictions: Array
    members: Rows
    explanations: list[Section]

    @cached_property
    def sample(self) -> Array:
        """At most `SAMPLE_ROWS` of `rows`, in ascending order, which bounds the time for the report."""
        return np.sort(np.random.default_rng(0).permutation(self.rows)[:SAMPLE_ROWS])
