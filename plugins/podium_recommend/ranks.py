"""The ranks of the true items among their queries' candidates. The search computes them very often."""

import numpy as np
from numba import njit

from podium.arrays import Array


@njit(cache=True, nogil=True)
def count_higher_scores(scores: Array, rows: Array, starts: Array, stops: Array) -> Array:
    """Return the zero-based rank of some candidates. Of two equal scores, the earlier row ranks first.

    Args:
        scores: [N] the scores of all candidates.
        rows: [P] the indices of the candidates to rank.
        starts: [P] the first row of each one's query.
        stops: [P] the exclusive end of each one's query.
    """
    ranks = np.zeros(len(rows), np.int64)
    for index, row in enumerate(rows):
        own_score = scores[row]
        rank = 0
        for score in scores[starts[index] : row]:
            rank += score >= own_score
        for score in scores[row + 1 : stops[index]]:
            rank += score > own_score
        ranks[index] = rank
    return ranks
