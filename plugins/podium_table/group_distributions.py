"""Order statistics and distinct counts within a category: `Learner`s that are fitted inside each fold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import override

import numpy as np

from podium.arrays import Array
from podium.examples import Examples
from podium.expressions import Code, Expr, Lookup
from podium.features import Fitted, Learner
from podium_table.encoders import assign_inner_folds

QUANTILE_LEVELS = {"min": 0.0, "q25": 0.25, "median": 0.5, "q75": 0.75, "max": 1.0}
DISTINCT_COUNT = "distinct_count"


@dataclass(frozen=True)
class GroupDistribution(Learner):
    """A quantile, or the number of distinct values, over the training rows with the same code.

    A training row's value comes from other inner folds, or from earlier rows if the task has a time.

    Attributes:
        code: The category to group by.
        values: The numbers or codes to aggregate. None aggregates the target.
        statistic: A key of `QUANTILE_LEVELS`, which gives the nearest value, or `DISTINCT_COUNT`.
    """

    code: Code
    values: Expr | None
    statistic: str

    @override
    def fit(self, examples: Examples, rows: Array, evaluate: Callable[[Expr], Array]) -> Fitted:
        codes = evaluate(self.code)[rows]
        values = (examples.target if self.values is None else evaluate(self.values))[rows]
        folds = assign_inner_folds(examples, rows)
        # Every subset of the sorted rows is sorted too, so one sort serves all inner folds.
        order = np.lexsort((values, codes))
        order = order[np.isfinite(values[order])]
        training_values = np.empty(len(rows))
        for fold_id in np.unique(folds.fold_ids):
            is_encoded = folds.fold_ids == fold_id
            is_visible = folds.fold_ids < fold_id if folds.is_time_ordered else ~is_encoded
            visible = order[is_visible[order]]
            training_values[is_encoded] = self._compute_statistics(codes[visible], values[visible])[
                codes[is_encoded]
            ]
        return Fitted(
            Lookup(self.code, self._compute_statistics(codes[order], values[order])), training_values
        )

    def _compute_statistics(self, codes: Array, values: Array) -> Array:
        """Return the statistic of each code, for rows that are sorted by `codes` and then by `values`."""
        if self.statistic == DISTINCT_COUNT:
            is_first = (np.diff(codes, prepend=-1) != 0) | (np.diff(values, prepend=np.nan) != 0)
            return np.bincount(codes[is_first], minlength=self.code.levels)
        counts = np.bincount(codes, minlength=self.code.levels)
        offsets = np.rint(QUANTILE_LEVELS[self.statistic] * (counts - 1)).astype(int)
        indices = np.where(counts > 0, np.cumsum(counts) - counts + offsets, len(values))
        return np.append(values, np.nan)[indices]
