"""Correlation between the columns of a matrix, and between them and a target."""

import numpy as np

from podium.arrays import Array, sample_by_stride

CORRELATION_THRESHOLD = 0.9
MAX_RELEVANCE_ROWS = 20_000
BLOCK_COLUMNS = 64


def compute_rank_correlation(x: Array) -> Array:
    """Return the [F, F] Spearman correlation of `x`, [N, F]. NaN ranks last; a constant column gives 0."""
    sorted_x = np.sort(x, axis=0)
    ranks = [
        np.searchsorted(sorted_column, column, "left") + np.searchsorted(sorted_column, column, "right")
        for sorted_column, column in zip(sorted_x.T, x.T, strict=True)
    ]
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.nan_to_num(np.atleast_2d(np.corrcoef(ranks)))


def compute_relevance(x: Array, target: Array, width: int) -> Array:
    """Measure each column's own association with a target, in a few passes over a sample of the matrix.

    Args:
        x: [N, F] values.
        target: [N] values, or class indexes.
        width: The class count if there are over two classes, and otherwise 1.

    Returns:
        [F], proportional to the sum of the target's squared correlations with the standardized column, with
        its absolute value and with its missing indicator.

    >>> x = np.array([[-2.0, 1], [-1, 1], [0, 1], [1, 1], [2, 1]])
    >>> (compute_relevance(x, x[:, 0] ** 2, 1) > 0).tolist()
    [True, False]
    """
    x, target = (sample_by_stride(values, MAX_RELEVANCE_ROWS) for values in (x, target))
    targets = _standardize_columns(target[:, None] == np.arange(width) if width > 1 else target[:, None])
    relevance = np.zeros(x.shape[1])
    for start in range(0, x.shape[1], BLOCK_COLUMNS):
        block = x[:, start : start + BLOCK_COLUMNS]
        scores = _standardize_columns(block).clip(-3, 3)
        is_missing = np.isnan(block)
        for part in (scores, np.abs(scores), *([is_missing] if is_missing.any() else [])):
            variances = part.var(axis=0) + 1e-12
            relevance[start : start + BLOCK_COLUMNS] += np.square(targets.T @ part).sum(axis=0) / variances
    return relevance


def _standardize_columns(x: Array) -> Array:
    """Return `x`, [N, F], with mean 0 and variance 1 in each column that varies, and 0 where missing."""
    is_present = ~np.isnan(x)
    values = np.where(is_present, x, 0).astype(float, copy=False)
    values -= values.sum(axis=0) / np.maximum(is_present.sum(axis=0), 1)
    values *= is_present
    return values / (np.sqrt(np.einsum("nf,nf->f", values, values) / len(x)) + 1e-300)


def find_correlated_groups(x: Array) -> Array:
    """Group the columns of a matrix by absolute rank correlation.

    Args:
        x: [N, F] values.

    Returns:
        [F] group ids from 0. A column joins the group of the first column whose correlation with it
        reaches `CORRELATION_THRESHOLD`.
    """
    is_correlated = (np.abs(compute_rank_correlation(x)) >= CORRELATION_THRESHOLD) | np.eye(
        x.shape[1], dtype=bool
    )
    representatives = np.arange(x.shape[1])
    for column in range(x.shape[1]):
        representatives[column] = representatives[is_correlated[column, : column + 1].argmax()]
    return np.unique(representatives, return_inverse=True)[1]
