"""Assigns each series without observations a similar series, whose history is used in place of its own."""

from dataclasses import replace

import numpy as np

from podium.arrays import Array
from podium_forecast.data.config import PROFILE_CYCLES
from podium_forecast.data.nan_statistics import fill_nan, nanmean
from podium_forecast.data.series_store import DONOR, SeriesStore

TREE_COUNT = 30
MAX_FIT_SERIES = 5000
CANDIDATES_PER_SIDE = 16
DISSIMILARITY_COST = 0.1
"""The cost of sharing no leaf with a candidate, in standard deviations of the series' levels."""


def assign_donors(store: SeriesStore, rng: np.random.Generator) -> SeriesStore:
    """Predict each new series' level from its attributes, and select a similar series at that level.

    Args:
        store: The training observations, and the attributes of all series of `train` and `test`.
        rng: The source of the sample and of the trees' seed.

    Returns:
        The store with the attribute `DONOR`, or unchanged if there is no new series or no attribute.
    """
    names = [name for name in store.attributes if not name.startswith("$")]
    is_new = np.isinf(store.first_target_times[:-1])
    if not names or not is_new.any():
        return store
    from sklearn.ensemble import ExtraTreesRegressor

    known, levels = _compute_levels(store, np.flatnonzero(~is_new), rng)
    attributes = np.column_stack([_encode_attribute(store, name, known, levels) for name in names])
    forest = ExtraTreesRegressor(TREE_COUNT, random_state=int(rng.integers(2**31)))
    forest.fit(attributes[known], levels)
    predicted = forest.predict(attributes[is_new])
    leaves = forest.apply(attributes)
    offsets = np.arange(-CANDIDATES_PER_SIDE, CANDIDATES_PER_SIDE)
    candidates = (np.searchsorted(levels, predicted)[:, None] + offsets).clip(0, len(known) - 1)
    dissimilarity = (leaves[known[candidates]] != leaves[is_new, None]).mean(axis=-1)
    costs = abs(levels[candidates] - predicted[:, None]) + DISSIMILARITY_COST * levels.std() * dissimilarity
    donors = np.full(len(is_new), -1)
    donors[is_new] = known[candidates[np.arange(len(candidates)), costs.argmin(axis=1)]]
    return replace(store, attributes=store.attributes | {DONOR: donors})


def _compute_levels(store: SeriesStore, series: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return a sample of the series that are still observed, and their first targets' levels, ascending."""
    config = store.config
    panel = store.targets
    ends = (panel.first_steps + panel.lengths)[series]
    series = rng.permutation(series[ends >= np.median(ends) - config.season])[:MAX_FIT_SERIES]
    length = min(config.lookback, PROFILE_CYCLES * config.season)
    steps = (panel.first_steps + panel.lengths)[series, None] + np.arange(-length, 0)
    levels = fill_nan(
        nanmean(panel.select_channels(slice(1)).read_values(series[:, None], steps))[0],
        config.default_levels[0],
    )
    if config.transforms[0].power and not config.transforms[0].is_signed:
        # Levels differ by orders of magnitude, so they are compared by ratio.
        levels = np.log(levels - min(levels.min(), 0) + (1e-3 * np.median(abs(levels)) or 1e-3))
    order = np.argsort(levels, kind="stable")
    return series[order], levels[order]


def _encode_attribute(store: SeriesStore, name: str, known: Array, levels: Array) -> Array:
    """Return a number centered on its mean, or a category as the mean level of its known series."""
    values = store.attributes[name]
    if not name.startswith("code("):
        values = np.where(np.isfinite(values), values, np.nan)
        return fill_nan(values - nanmean(values[known]), 0)
    codes = values.astype(np.int64) + 1
    counts = np.bincount(codes[known], minlength=codes.max() + 1)
    totals = np.bincount(codes[known], levels, minlength=codes.max() + 1)
    if counts.max() == 1:
        return np.zeros(len(codes))
    return np.where(counts > 0, totals / np.maximum(counts, 1), levels.mean())[codes]
