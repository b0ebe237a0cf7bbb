"""Inner folds: which other training rows a training row may learn a feature from.

A statistic of the target, or a count, must reach a training row as it would reach a test row: from other
groups, or from the past where there is a time.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from podium.arrays import Array, sample_by_stride
from podium.examples import Examples

MAX_QUANTILE_ROWS = 20_000
SEED = 0x1F0_1D5
"""Not a common seed: the folds would follow any synthetic column that was drawn with the same one."""


@dataclass(frozen=True)
class InnerFolds:
    """An inner fold for each row. Rows of one inner fold never see each other.

    Attributes:
        fold_ids: [N] integers from 0.
        is_time_ordered: Whether a row sees only the inner folds with a lower id.
    """

    fold_ids: Array
    is_time_ordered: bool

    @classmethod
    def from_examples(cls, examples: Examples) -> Self:
        """Return the finest inner folds: one for each time where times compare, or else for each unit."""
        if examples.time is not None and examples.time_per is None:
            # A row without a time goes last, so that no row with a time reads it.
            times, ranks = np.unique(np.nan_to_num(examples.time, nan=np.inf), return_inverse=True)
            if len(times) > 1:
                return cls(ranks, is_time_ordered=True)
        fold_ids = examples.units if examples.time_per is None else examples.time_per
        if examples.first_duplicates is not None:
            # A validation row never sees an extra row that duplicates it, so a training row must not either.
            start = len(examples) - examples.extra_row_count
            fold_ids = np.append(fold_ids[:start], fold_ids[examples.first_duplicates[start:]])
        return cls(fold_ids, is_time_ordered=False)

    def merge_folds(self, rows: Array, fold_count: int) -> InnerFolds:
        """Return at most `fold_count` inner folds for `rows`: periods of time, or seeded random groups.

        Args:
            rows: [M] indices into `fold_ids`.
            fold_count: The maximum number of inner folds in the result, whose `fold_ids` has shape [M].
        """
        fold_ids = self.fold_ids[rows]
        if not self.is_time_ordered:
            assignment = np.random.default_rng(SEED).integers(fold_count, size=fold_ids.max() + 1)
            return InnerFolds(assignment[fold_ids], is_time_ordered=False)
        levels = np.linspace(0, 1, fold_count + 1)[1:-1]
        edges = np.unique(np.quantile(sample_by_stride(fold_ids, MAX_QUANTILE_ROWS), levels, method="higher"))
        return InnerFolds(np.searchsorted(edges, fold_ids, side="right"), is_time_ordered=True)

    def can_see(self, rows: Array, other_rows: Array) -> Array:
        """Return whether each of `rows` may learn from the matching entry of `other_rows`.

        >>> InnerFolds(np.array([0, 1, 1]), is_time_ordered=True).can_see([1, 1, 0], [0, 2, 1])
        array([ True, False, False])
        """
        own_ids, other_ids = self.fold_ids[rows], self.fold_ids[other_rows]
        return other_ids < own_ids if self.is_time_ordered else other_ids != own_ids
