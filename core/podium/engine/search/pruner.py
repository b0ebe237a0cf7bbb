"""Stops unpromising trials after their first folds."""

from dataclasses import dataclass
from typing import Literal, Protocol, override

import numpy as np

from podium.engine.context.subsampling import count_units, sample_units
from podium.engine.ensemble.objective import compute_gain, make_objective
from podium.engine.search.leaderboard import MAX_COMPARISON_UNITS, Leaderboard, TrialRecord


@dataclass(frozen=True)
class PruningDecision:
    """A pruner's assessment of one trial.

    Attributes:
        action: "prune" drops the trial. "continue" runs one more fold, and asks again. "pass" runs all
            remaining folds, in parallel where possible.
        relative_loss: An estimate of `TrialRecord.relative_loss` from the finished folds, for the sampler.
        reason: The leaderboard's note for a pruned trial.
    """

    action: Literal["prune", "continue", "pass"]
    relative_loss: float | None = None
    reason: str = ""


class Pruner(Protocol):
    """Decides whether a trial's remaining folds are worth their time. The `Planner` applies the decision."""

    def evaluate_trial(self, record: TrialRecord, leaderboard: Leaderboard) -> PruningDecision:
        """Assess a trial after one of its folds. It is not called if the task sets `trials`.

        Args:
            record: An unfinished trial with at least one result.
            leaderboard: The other trials and the running ensemble, which must not be modified.
        """


@dataclass(frozen=True)
class EnsembleGainPruner(Pruner):
    """Prunes a trial whose first folds do not improve the running ensemble.

    Attributes:
        min_gain: The fraction of the ensemble's loss that a trial must remove after two folds. After one,
            any gain suffices, and 20 times this passes it.
        min_units: The validation rows or queries needed to prune a trial.
        min_first_trial_units: The same for a model's first trial, since pruning it delays all its recipes.
    """

    min_gain: float = 2e-4
    min_units: int = 600
    min_first_trial_units: int = 1_800

    @override
    def evaluate_trial(self, record: TrialRecord, leaderboard: Leaderboard) -> PruningDecision:
        examples = leaderboard.examples
        split = leaderboard.split
        fold_count = len(record.finished_folds)
        if leaderboard.ensemble_predictions is None or 2 * fold_count > len(record.folds):
            return PruningDecision("pass")
        validated = np.unique(np.concatenate([split.folds[fold].valid for fold in record.finished_folds]))
        rows = sample_units(examples, split.exclude_audit_rows(validated), MAX_COMPARISON_UNITS)
        first = next(
            other for other in leaderboard.records.values() if other.trial.model == record.trial.model
        )
        if count_units(examples, rows) < (self.min_first_trial_units if record is first else self.min_units):
            return PruningDecision("continue")
        predictions = leaderboard.compute_predictions(record)
        relative_loss = leaderboard.compute_relative_loss(predictions, rows)
        loss = make_objective(examples, rows)
        candidate = predictions[rows, : examples.width]
        ensemble = leaderboard.ensemble_predictions[rows]
        best_loss = min(loss(weight * candidate + (1 - weight) * ensemble) for weight in (0.1, 0.3, 0.6, 1))
        gain = compute_gain(best_loss, loss(ensemble))
        if gain < self.min_gain * (fold_count - 1) or gain <= 0:
            return PruningDecision("prune", relative_loss, "its first folds added nothing to the ensemble")
        return PruningDecision(
            "pass" if fold_count > 1 or gain > 20 * self.min_gain else "continue", relative_loss
        )
