"""The observations that are reserved for the reported score."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from podium.arrays import Array
from podium.formulas import DAY
from podium_forecast.data.panel import Panel
from podium_forecast.data.series_store import SeriesStore
from podium_forecast.origin_sampling import MIN_CYCLES_TO_MATCH, HorizonSpec

PERIOD = 4
"""One block of steps in this many is held out."""
START_QUANTILE = 0.6
"""No earlier step is held out: the default validator uses only the last third of the history."""
MIN_BLOCKS_PER_FOLD = 8
MIN_SERIES = 8
FOLDS_PER_HISTORY = 9
DEFAULT_SEASON = 12
"""Limits the block length on a grid without a calendar, whose season is not yet known."""


@dataclass(frozen=True)
class Holdout:
    """A set of (series, step) cells, which is fixed before the season, baseline and denoising are selected.

    Overlapping horizons forecast one cell from several origins, so a split by origin would tune on
    held-out values. A split by cell cannot.

    Attributes:
        first_step: The earliest step that may be held out.
        is_held_out: [steps, PERIOD] A mask, by step from `first_step` and by series index modulo `PERIOD`.
    """

    first_step: int
    is_held_out: Array

    @classmethod
    def select(cls, store: SeriesStore, horizon_spec: HorizonSpec, rng: np.random.Generator) -> Self:
        """Select a quarter of the latest cells, from the times alone.

        Args:
            store: The training observations.
            horizon_spec: The test's origins and leads.
            rng: The source of the blocks' positions.

        Returns:
            The held-out cells.
        """
        steps = _list_candidate_steps(store, horizon_spec)
        series_count = np.count_nonzero(store.targets.lengths)
        # Series are correlated, so all share their held-out steps unless a fold has too few blocks for that.
        is_staggered = series_count >= MIN_SERIES and len(horizon_spec.starts) < MIN_BLOCKS_PER_FOLD
        block_length = horizon_spec.horizon
        if not is_staggered:
            test_length = int(np.count_nonzero(steps >= steps[-1] - np.ptp(horizon_spec.starts)))
            fold_length = min(
                len(steps) // FOLDS_PER_HISTORY, max(test_length, MIN_BLOCKS_PER_FOLD * block_length)
            )
            # Part of each cycle stays visible, so that anomalous cycles are still detected.
            season, _ = store.config.grid.get_calendar_seasons() or (DEFAULT_SEASON, 0)
            block_length = max(min(fold_length // MIN_BLOCKS_PER_FOLD, season // 2), 1)
        steps = steps[int(START_QUANTILE * len(steps)) :]
        blocks = np.arange(len(steps))[::-1] // block_length
        # A random position in each group of blocks cannot coincide with a season.
        positions = blocks + rng.integers(PERIOD, size=len(blocks))[blocks // PERIOD]
        is_held_out = np.zeros((steps[-1] - steps[0] + 1, PERIOD), bool)
        is_held_out[steps - steps[0]] = (positions[:, None] + np.arange(PERIOD) * is_staggered) % PERIOD == 0
        return cls(int(steps[0]), is_held_out)

    def contains(self, series: Array, steps: Array) -> Array:
        """Return a [N] mask of the held-out cells among [N] series indices and steps."""
        indices = (steps - self.first_step).clip(0, len(self.is_held_out) - 1)
        return (indices == steps - self.first_step) & self.is_held_out[indices, series % PERIOD]

    def mask(self, panel: Panel) -> Panel:
        """Return `panel` with NaN in the held-out cells."""
        is_masked = np.append(self.contains(panel.series, panel.steps), True)
        return replace(panel, values=np.where(is_masked, np.nan, panel.values))


def _list_candidate_steps(store: SeriesStore, horizon_spec: HorizonSpec) -> Array:
    """Return the observed steps, ascending, at the times of day that the test and so the folds have."""
    grid = store.config.grid
    steps = store.observed_steps
    steps_per_day = int(DAY // grid.size) if grid.unit == "second" and DAY % grid.size == 0 else 1
    if np.ptp(steps) < MIN_CYCLES_TO_MATCH * steps_per_day:
        return steps
    phases = np.unique(horizon_spec.starts % steps_per_day)[:, None] + np.unique(
        horizon_spec.leads % steps_per_day
    )
    is_requested = np.isin(steps % steps_per_day, phases % steps_per_day)
    return steps[is_requested] if is_requested.any() else steps
