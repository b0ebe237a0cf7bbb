"""Statistics along the last axis that skip NaN, and give NaN without a warning where no value is left."""

import numpy as np

from podium.arrays import Array


def nanmean(values: Array) -> Array:
    """Return the mean of [..., N] `values` as [...].

    >>> nanmean(np.array([[1, np.nan, 3], [np.nan, np.nan, np.nan]]))
    array([ 2., nan])
    """
    is_observed = ~np.isnan(values)
    counts = is_observed.sum(axis=-1)
    return np.where(is_observed, values, 0).sum(axis=-1) / np.where(counts, counts, np.nan)


def nanquantiles(values: Array, *fractions: float) -> list[Array]:
    """Return a [...] midpoint quantile of [..., N] `values` for each of `fractions`.

    NumPy's `nanquantile` loops over the other axes in Python, and is a hundred times slower.
    """
    ordered = np.sort(values, axis=-1)
    max_rank = np.maximum((~np.isnan(ordered)).sum(axis=-1, keepdims=True) - 1, 0)

    def select_rank(ranks: Array) -> Array:
        return np.take_along_axis(ordered, ranks.astype(np.intp), axis=-1)[..., 0]

    ranks = (max_rank * fraction for fraction in fractions)
    return [(select_rank(np.floor(rank)) + select_rank(np.ceil(rank))) / 2 for rank in ranks]


def nanmedian(values: Array) -> Array:
    """Return the median of [..., N] `values` as [...]."""
    return nanquantiles(values, 0.5)[0]


def compute_winsorized_mean(values: Array) -> Array:
    """Return the [...] mean of [..., N] `values`, clipped to two median absolute deviations of the median."""
    median = nanmedian(values)[..., None]
    radius = 2 * nanmedian(abs(values - median))[..., None]
    return nanmean(values.clip(median - radius, median + radius))


def get_last_valid(values: Array) -> Array:
    """Return the last value that is not NaN in [..., N] `values`, as [...]."""
    offset_from_end = np.isnan(values)[..., ::-1].argmin(axis=-1, keepdims=True)
    return np.take_along_axis(values, -1 - offset_from_end, axis=-1)[..., 0]


def forward_fill(values: Array) -> Array:
    """Return [..., N] `values` with each NaN replaced by the last valid value before it.

    >>> forward_fill(np.array([np.nan, 1, np.nan, 3]))
    array([nan,  1.,  1.,  3.])
    """
    indices = np.where(np.isnan(values), 0, np.arange(values.shape[-1]))
    return np.take_along_axis(values, np.maximum.accumulate(indices, axis=-1), axis=-1)


def fill_nan(values: Array, fallback: Array | float) -> Array:
    """Return `values` with each NaN replaced from `fallback`, which must broadcast with them."""
    return np.where(np.isnan(values), fallback, values)


def replace_infinities(values: Array) -> Array:
    """Return `values` with NaN in place of each infinity."""
    return np.where(np.isinf(values), np.nan, values)
