"""Samples past origins that match the test's leads, seasonal phases and available history."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from podium.arrays import Array, Rows
from podium.errors import InputError
from podium_forecast.data.series_store import SeriesStore
from podium_forecast.features.history_window import HistoryWindow, Origins
from podium_forecast.features.step import build_request_window

MIN_LEADS = 8
"""The minimum number of leads sampled per origin. Adjacent leads are correlated, so origins come first."""
MAX_CANDIDATES = 250_000
PLOTTED_ORIGINS = 15
"""The number of origins of one series that keep all their leads, for the report's plots."""
MAX_PLOTTED_EXAMPLES = 1500
"""Limits those origins, or that series would dominate the blend and the calibration."""
MIN_CYCLES_TO_MATCH = 8
"""With a shorter history, origins at every phase count as matching the test."""
MIN_ALIGNED_ROWS = 30
"""They also do if the test's phases give fewer rows than this. A third is validated, and less is held out."""
MIN_ALIGNED_QUANTILE_ROWS = 300
"""Replaces `MIN_ALIGNED_ROWS` where the validation rows also calibrate quantiles."""
MIN_UPDATE_COVERAGE = 0.75
"""Updates that cover this fraction of their period count as complete."""


@dataclass(frozen=True)
class HorizonSpec:
    """The forecasts that the test requests.

    Attributes:
        leads: The distinct steps from a horizon's start to a test row, ascending from 0.
        starts: The distinct first steps of the test's horizons, ascending.
        unavailable_steps: [starts, lookback] A mask of the steps before each start that `updates` lacks;
            None if the updates are complete or absent.
    """

    leads: Array
    starts: Array
    unavailable_steps: Array | None

    @classmethod
    def from_test(cls, train_store: SeriesStore, serving_store: SeriesStore, test: Rows) -> Self:
        """Derive the specification from the test rows.

        Args:
            train_store: The training observations.
            serving_store: The same, with the updates.
            test: The test's request columns.
        """
        train_steps = train_store.observed_steps
        train_end = train_steps[-1] + 1
        update_steps = serving_store.observed_steps[serving_store.observed_steps >= train_end]
        window = build_request_window(serving_store, test)
        starts = window.origins.start if len(update_steps) else window.origins.anchor
        leads = np.unique(np.maximum(window.steps - starts[window.origin_indices], 0))
        starts = np.unique(starts)
        # Weekends and nights may have no observations in training either.
        density = len(train_steps) / (np.ptp(train_steps) + 1)
        update_span = update_steps[-1] - train_end + 1 if len(update_steps) else 0
        if len(update_steps) >= MIN_UPDATE_COVERAGE * update_span * density:
            return cls(leads, starts, None)
        steps = starts[:, None] + np.arange(-train_store.config.lookback, 0)
        return cls(leads, starts, (steps >= train_end) & ~np.isin(steps, update_steps))

    @property
    def horizon(self) -> int:
        """The number of steps from a start through the largest lead."""
        return int(self.leads[-1]) + 1


@dataclass(frozen=True)
class OriginSample:
    """Past origins and leads to train on.

    Attributes:
        window: The origins, and the sampled rows that have an observed target.
        phase_shift: [origins] The steps from each origin to the nearest phase at which the test has one.
        is_test_like: [origins] Whether the shift is 0 and the horizon ends within the history. Only these
            origins are validated on.
    """

    window: HistoryWindow
    phase_shift: Array
    is_test_like: Array

    @classmethod
    def from_store(
        cls,
        store: SeriesStore,
        horizon_spec: HorizonSpec,
        max_examples: int,
        seed: int,
        *,
        has_quantiles: bool,
    ) -> Self:
        """Sample origins at the test's phases first, and then shifted ones.

        Args:
            store: The training observations.
            horizon_spec: The test's origins and leads.
            max_examples: The approximate maximum of rows times targets.
            seed: The seed of the sample.
            has_quantiles: Whether the validation rows also calibrate quantiles.

        Raises:
            InputError: If no series is long enough for the test's first lead.
        """
        rng = np.random.default_rng(seed)
        config = store.config
        panel = store.targets
        leads = horizon_spec.leads
        cells, phase_shift, is_test_like = _find_candidate_origins(store, horizon_spec, has_quantiles)
        if len(aligned := np.flatnonzero(phase_shift == 0)) > (limit := max(MAX_CANDIDATES, max_examples)):
            # Sorting every cell of a large panel would take longer than computing the features.
            sample = rng.choice(aligned, limit, replace=False)
            cells, phase_shift, is_test_like = cells[sample], phase_shift[sample], is_test_like[sample]
        lead_count = int(min(max(max_examples / len(config.targets) / len(cells), MIN_LEADS), len(leads)))
        origin_count = max(max_examples // len(config.targets) // lead_count, 1)
        # Sorting by exponential keys samples without replacement, favoring later origins and smaller shifts.
        age = 1 - (panel.steps[cells] - panel.steps.min()) / max(np.ptp(panel.steps), 1)
        sort_keys = (
            rng.exponential(size=len(cells)) * (1 + age) * (1 + 2 * phase_shift / horizon_spec.horizon)
        )
        selected = np.lexsort((sort_keys, phase_shift > 0))[:origin_count]
        selected = selected[np.lexsort((cells[selected], panel.steps[cells[selected]]))]
        series = panel.series[cells[selected]]
        start = panel.steps[cells[selected]]

        lead_keys = rng.random((len(selected), len(leads)), np.float32)
        is_usable = np.ones(lead_keys.shape, bool)
        if step_count := _count_second_year_steps(store):
            ages = store.steps.max() - start[:, None] - leads
            is_usable = (ages >= 0) & (ages < step_count)
        is_sampled = np.where(is_usable, lead_keys, 1).argsort(axis=1).argsort(axis=1) < lead_count
        plotted_count = min(
            max(MAX_PLOTTED_EXAMPLES // len(leads) // len(config.targets), 1), PLOTTED_ORIGINS
        )
        is_sampled[np.flatnonzero((series == series[-1]) & is_test_like[selected])[-plotted_count:]] = True
        origin_indices, lead_indices = np.nonzero(is_sampled & is_usable)
        steps = start[origin_indices] + leads[lead_indices]
        is_observed = ~np.isnan(panel.read_values(series[origin_indices], steps)).all(axis=0)
        cutoff = config.grid.compute_cutoffs(start)
        horizon_steps = start[:, None] + np.arange(config.horizon)
        window = HistoryWindow(
            store,
            Origins(series, cutoff, np.minimum(store.find_anchors(series, cutoff), start), start),
            origin_indices[is_observed],
            steps[is_observed],
            future_covariates=store.covariates.read_values(series[:, None], horizon_steps),
            unavailable_steps=_assign_unavailable_steps(horizon_spec, start, config.season),
        )
        return cls(window, phase_shift[selected], is_test_like[selected])

    @property
    def targets(self) -> Array:
        """[targets, rows] The transformed observed values."""
        return self.window.store.targets.read_values(self.window.row_series, self.window.steps)


def _find_candidate_origins(
    store: SeriesStore, horizon_spec: HorizonSpec, has_quantiles: bool
) -> tuple[Array, Array, Array]:
    """Return the cells that can start a horizon, their phase shifts, and whether each is test-like."""
    panel = store.targets
    season = store.config.season
    horizon = horizon_spec.horizon
    first_lead = horizon_spec.leads[0]
    positions = panel.steps - panel.first_steps[panel.series]
    lengths = panel.lengths[panel.series]
    min_history = np.clip(lengths // 4, 1, 4 * max(season, 3))
    is_usable = (positions >= min_history) & (positions + first_lead < lengths)
    differences = np.arange(season)[:, None] - np.unique(horizon_spec.starts % season)
    phase_shift = _compute_phase_distance(differences, season).min(axis=1)[panel.steps % season]
    aligned_row_count = np.count_nonzero(is_usable & (phase_shift == 0)) * len(horizon_spec.leads)
    min_row_count = MIN_ALIGNED_QUANTILE_ROWS if has_quantiles else MIN_ALIGNED_ROWS
    if aligned_row_count < min_row_count or panel.lengths.max() < MIN_CYCLES_TO_MATCH * season:
        phase_shift[:] = 0
    is_shiftable = (phase_shift <= horizon) & ~np.isin(panel.steps // season, store.config.anomalous_cycles)
    cells = np.flatnonzero(is_usable & ((phase_shift == 0) | is_shiftable))
    if not len(cells):
        raise InputError(
            f"`test` starts {first_lead + 1} steps ahead, but the longest series in `train` has only "
            f"{panel.lengths.max()} steps. Give more history."
        )
    steps = panel.steps[cells]
    is_aligned = phase_shift[cells] == 0
    horizon = min(horizon, _count_second_year_steps(store) // 3 or horizon)
    is_complete = steps + horizon <= panel.steps.max() + 1
    has_enough = (
        len(np.unique(steps[is_aligned & is_complete])) >= 4 and np.ptp(steps[is_complete]) >= horizon
    )
    return cells, phase_shift[cells], is_aligned & is_complete if has_enough else is_aligned


def _count_second_year_steps(store: SeriesStore) -> int:
    """Return the steps after the first year of a weekly history under three years long; otherwise 0.

    Only these steps have a previous year, as the test's do. So only they are trained on, and validation uses
    shorter horizons, or no fold would train on any of them.
    """
    season = store.config.season
    count = int(np.ptp(store.steps)) + 1 - season
    is_short = season == store.config.steps_per_year and season // 3 <= count < 2 * season
    return count if is_short else 0


def _assign_unavailable_steps(horizon_spec: HorizonSpec, starts: Array, season: int) -> Array | None:
    """Give each of `starts` the mask of a test origin at the nearest phase, round-robin over test cycles."""
    if horizon_spec.unavailable_steps is None:
        return None
    test_starts = horizon_spec.starts
    distinct, indices = np.unique(starts, return_inverse=True)
    cycle_count = len(np.unique(test_starts // season))
    tie_breaker = (distinct[:, None] // season - test_starts // season) % cycle_count
    costs = _compute_phase_distance(distinct[:, None] - test_starts, season) * len(test_starts) + tie_breaker
    return horizon_spec.unavailable_steps[costs.argmin(axis=1)[indices]]


def _compute_phase_distance(differences: Array, season: int) -> Array:
    return np.minimum(differences % season, -differences % season)
