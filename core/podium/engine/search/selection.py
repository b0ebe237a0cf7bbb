"""Selects the trials of the final ensemble, within limits on export time and latency."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from podium.arrays import Array
from podium.engine.context.split import Split
from podium.engine.context.subsampling import count_units, sample_units
from podium.engine.ensemble.fitting import MAX_BLEND_UNITS, FittedBlend, fit_blend
from podium.engine.ensemble.objective import compute_gain, make_objective
from podium.engine.ensemble.weights import fit_greedy_weights
from podium.engine.search.cost_model import CostModel
from podium.engine.search.leaderboard import Leaderboard, TrialRecord
from podium.examples import Examples
from podium.registry import Registry

MAX_CANDIDATES = 16
LATENCY_RESTART_COUNT = 4
MIN_MEMBER_GAIN = 1e-4
"""A member is removed if the loss rises by less than this fraction without it."""
MIN_GAIN_AT_MAX_BYTES = 2e-3
"""The same for a member that alone has the bundle's size limit, while the bundle is over that limit."""


@dataclass(frozen=True)
class Selection:
    """The trials to blend.

    Attributes:
        exported: The candidates of the bundle's blend.
        scored: Those of the blend that gives the reported score, if `exported` depends on the audit rows.
    """

    exported: list[TrialRecord]
    scored: list[TrialRecord] | None = None


@dataclass(frozen=True)
class Ensemble(FittedBlend):
    """A fitted blend of trials.

    Attributes:
        selection: The trials that the blend was fitted on. Some may have no weight.
    """

    selection: Selection

    @property
    def members(self) -> list[TrialRecord]:
        """The candidates that have a weight."""
        return [record for record in self.selection.exported if record.trial.key in self.blend.weights]


def fit_ensemble(
    examples: Examples, split: Split, selection: Selection, registry: Registry | None = None
) -> Ensemble:
    """Blend `selection`, finished trials on `examples` and `split`, by a method of `registry`."""
    exported, scored = (
        {record.trial.key: record.predictions for record in records or ()}
        for records in (selection.exported, selection.scored)
    )
    return Ensemble(**vars(fit_blend(examples, split, exported, registry, scored)), selection=selection)


def select_members(
    leaderboard: Leaderboard, cost_model: CostModel, max_export_seconds: float, max_latency: float
) -> Selection:
    """Run ensemble selection on the finished trials of the highest stack level.

    Args:
        leaderboard: Has at least one finished trial.
        cost_model: Estimates the costs that the limits apply to.
        max_export_seconds: The limit on the export time.
        max_latency: The limit on the seconds for one row, or infinity.

    Returns:
        The selected trials, or the one with the lowest latency if none is within the limits.
    """
    split = leaderboard.split

    @cache
    def is_within_limits(members: tuple[TrialRecord, ...]) -> bool:
        return (
            cost_model.estimate_export_seconds(members) <= max_export_seconds
            and cost_model.estimate_latency(members) <= max_latency
        )

    select = partial(_select_on_rows, leaderboard, cost_model, is_within_limits, max_latency)
    if leaderboard.scored_members:
        return Selection(select(split.validated), leaderboard.scored_members)
    tuning_rows = split.exclude_audit_rows(split.validated)
    scored = select(tuning_rows)
    # Selection samples its rows, so on a large table the audit rows would add nothing.
    if count_units(leaderboard.examples, tuning_rows) >= MAX_BLEND_UNITS:
        return Selection(scored)
    return Selection(select(split.validated), scored)


def _select_on_rows(
    leaderboard: Leaderboard,
    cost_model: CostModel,
    is_within_limits: Callable[[tuple[TrialRecord, ...]], bool],
    max_latency: float,
    rows: Array,
) -> list[TrialRecord]:
    examples = leaderboard.examples
    done = _list_eligible_trials(leaderboard, cost_model, max_latency)
    ranked = sorted(done, key=lambda record: (record not in leaderboard.weights, record.relative_loss))
    candidates = ranked[:MAX_CANDIDATES]
    rows = sample_units(examples, rows, MAX_BLEND_UNITS)
    predictions = np.stack([record.predictions[rows, : examples.width] for record in candidates])
    latencies = [cost_model.estimate_latency([record]) for record in candidates]
    loss = make_objective(examples, rows)
    excluded: set[int] = set()

    def is_feasible(indexes: Array) -> bool:
        return excluded.isdisjoint(indexes) and is_within_limits(
            tuple(candidates[index] for index in indexes)
        )

    def compute_loss(weights: Array) -> float:
        return loss(np.tensordot(weights, predictions, 1))

    # Under a latency limit, the best single member may exclude a better pair, so restart without the slowest.
    solutions = []
    for _ in range(LATENCY_RESTART_COUNT if math.isfinite(max_latency) else 1):
        weights = fit_greedy_weights(predictions, loss, is_feasible=is_feasible)
        if not weights.any():
            break
        solutions.append(weights)
        excluded.add(max(np.flatnonzero(weights).tolist(), key=latencies.__getitem__))
    if not solutions:
        return [min(done, key=lambda record: cost_model.estimate_latency([record]))]
    by_latency = sorted(range(len(candidates)), key=lambda index: -latencies[index])
    weights = min(solutions, key=compute_loss)
    return _prune_members(leaderboard, candidates, weights, by_latency, compute_loss)


def _prune_members(
    leaderboard: Leaderboard,
    candidates: list[TrialRecord],
    weights: Array,
    order: list[int],
    compute_loss: Callable[[Array], float],
) -> list[TrialRecord]:
    """Return the weighted `candidates`, without those that gain too little, tested by index in `order`."""
    max_bytes = leaderboard.max_bytes
    for member in order:
        reduced = np.where(np.arange(len(candidates)) == member, 0, weights)
        if weights[member] and reduced.any():
            reduced /= reduced.sum()
            min_gain = MIN_MEMBER_GAIN
            if leaderboard.count_bytes([candidates[index] for index in np.flatnonzero(weights)]) > max_bytes:
                min_gain += MIN_GAIN_AT_MAX_BYTES * leaderboard.count_bytes([candidates[member]]) / max_bytes
            if compute_gain(compute_loss(weights), compute_loss(reduced)) < min_gain:
                weights = reduced
    return [candidates[index] for index in np.flatnonzero(weights)]


def _list_eligible_trials(
    leaderboard: Leaderboard, cost_model: CostModel, max_latency: float
) -> list[TrialRecord]:
    """Return the finished trials of the highest stack level that selection may use. There is at least one."""
    done = leaderboard.get_trials(
        "done", max(record.stage.level for record in leaderboard.get_trials("done"))
    )
    if math.isfinite(max_latency):
        # The refitted members may all be too slow, so a trial's first fold is a candidate too.
        return [record for record in done if cost_model.estimate_latency([record]) <= max_latency] or done
    if not leaderboard.uses_refit:
        return done
    refit_fold = leaderboard.split.refit_fold
    return [
        record for record in done if refit_fold in record.results or record in leaderboard.weights
    ] or done
