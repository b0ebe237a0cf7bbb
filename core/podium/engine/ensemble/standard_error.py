"""The sampling error of a score, for any metric."""

from collections.abc import Callable

import numpy as np

from podium.arrays import Array
from podium.examples import Examples

REPLICATE_COUNT = 32
MAX_REPLICATE_ROWS = 10_000
MIN_UNIT_COUNT = 8


def estimate_standard_error(score: Callable[[Array], float], examples: Examples, rows: Array) -> float | None:
    """Estimate the standard error of `score(rows)` from pairs of disjoint random subsamples.

    A bootstrap would repeat rows, which metrics over queries do not accept.

    Args:
        score: Returns the metric for ascending example indexes.
        examples: Supplies the units, which are sampled whole because their rows are correlated.
        rows: Ascending indexes of the scored examples.

    Returns:
        The standard error in the metric's units, or None if too few subsamples have a finite score.
    """
    units = examples.units[rows]
    if len(np.unique(units)) < MIN_UNIT_COUNT:
        units = rows if examples.query is None else examples.query[rows]
    distinct, units = np.unique(units, return_inverse=True)
    if len(distinct) < 2:
        return None
    sample_size = max(1, min(len(distinct), len(distinct) * MAX_REPLICATE_ROWS // len(rows)) // 2)
    rng = np.random.default_rng(0)
    differences = []
    for _ in range(REPLICATE_COUNT):
        sample_index = (rng.permutation(len(distinct)) // sample_size)[units]
        try:
            # A small subsample may lack a class, for which a metric returns NaN or raises.
            with np.errstate(all="ignore"):
                difference = score(rows[sample_index == 0]) - score(rows[sample_index == 1])
        except ValueError, ZeroDivisionError:
            continue
        if np.isfinite(difference):
            differences.append(difference)
    if len(differences) < REPLICATE_COUNT // 4:
        return None
    return float(np.sqrt(np.mean(np.square(differences)) / 2 * sample_size / len(distinct)))
