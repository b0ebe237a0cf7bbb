"""Spends the end of a search on further models for the ensemble's members, which lowers their variance."""

from dataclasses import dataclass
from typing import NamedTuple

from podium.engine.search.leaderboard import Leaderboard, TrialRecord
from podium.engine.search.time_budget import TimeBudget
from podium.registry import Registry

REFINEMENT_FRACTION = 0.2
"""In this last fraction of the budget, the members rarely change."""
MIN_WEIGHT = 0.1
"""The variance of a member with less weight is not worth the latency of further models."""
TIME_MARGIN = 1.6
"""Work starts only if this multiple of its expected time remains, so that no deadline weakens its models."""


class FoldChoice(NamedTuple):
    """A member, the index of a fold to train, and its time limit in seconds."""

    record: TrialRecord
    fold: int
    seconds: float


@dataclass(frozen=True)
class MemberRefiner:
    """Chooses extra refits on all rows, each with a new seed, and then repeats on new partitions.

    Attributes:
        leaderboard: Supplies the members, and the limit on the bundle's size.
        time_budget: Supplies the remaining time.
        registry: Supplies the models.
    """

    leaderboard: Leaderboard
    time_budget: TimeBudget
    registry: Registry

    def is_due(self) -> bool:
        """Return whether the search is in its last `REFINEMENT_FRACTION`, and has a member to refine."""
        max_seconds = REFINEMENT_FRACTION * self.time_budget.total_seconds
        return (
            bool(self.leaderboard.list_refinable_members())
            and 0 < self.time_budget.get_search_seconds() < max_seconds
        )

    def choose_fold(self, *, has_recipes: bool) -> FoldChoice | None:
        """Return the next fold, if any. While the queue `has_recipes`, they gain more than a new repeat."""
        members = sorted(
            (
                record
                for record in self.leaderboard.list_refinable_members()
                if self.leaderboard.weights[record] >= MIN_WEIGHT
            ),
            key=self._estimate_gain_rate,
            reverse=True,
        )
        choosers = [
            self._continue_repeat,
            self._choose_refit,
            *([] if has_recipes else [self._choose_repeat]),
        ]
        return next(filter(None, (choose(record) for choose in choosers for record in members)), None)

    def _estimate_gain_rate(self, record: TrialRecord) -> float:
        """Return the variance that one more model removes per second. A mean of n has the variance 1 / n."""
        count = len(record.started_folds)
        return self.leaderboard.weights[record] ** 2 / (count * (count + 1)) / max(record.fold_seconds, 1e-3)

    def _continue_repeat(self, record: TrialRecord) -> FoldChoice | None:
        for folds in self.leaderboard.split.list_repeats():
            unstarted = [fold for fold in folds if fold not in record.started_folds]
            if (
                0 < len(unstarted) < len(folds)
                and record.fold_seconds < self.time_budget.get_search_seconds()
            ):
                return FoldChoice(record, unstarted[0], record.fold_time_limit)
        return None

    def _choose_refit(self, record: TrialRecord) -> FoldChoice | None:
        split = self.leaderboard.split
        fold = next((fold for fold in split.extra_refit_folds if fold not in record.started_folds), None)
        # Unfinished trials keep the time that their remaining folds need.
        spare_seconds = min(
            self.time_budget.get_search_seconds(),
            len(split.folds) * self.time_budget.get_available_fold_seconds(),
        )
        if (
            fold is None
            or not self.registry.get("models", record.trial.model).averages_refits
            or TIME_MARGIN * split.compute_refit_ratio(0) * record.fold_seconds > spare_seconds
            or not self._has_spare_bytes(record, 1)
        ):
            return None
        return FoldChoice(record, fold, spare_seconds)

    def _choose_repeat(self, record: TrialRecord) -> FoldChoice | None:
        split = self.leaderboard.split
        fold = next(
            (folds[0] for folds in split.list_repeats() if folds[0] not in record.started_folds), None
        )
        if (
            fold is None
            or not self.registry.get("models", record.trial.model).is_random
            or TIME_MARGIN * record.fold_seconds > self.time_budget.get_available_fold_seconds()
            or not self._has_spare_bytes(record, len(split.folds))
        ):
            return None
        return FoldChoice(record, fold, record.fold_time_limit)

    def _has_spare_bytes(self, record: TrialRecord, model_count: int) -> bool:
        """Return whether `model_count` more models of `record` fit beside those that have started."""
        leaderboard = self.leaderboard
        # A member with an optional refit is exported as that one model.
        byte_count = sum(
            member.cost.byte_count
            * (1 if leaderboard.split.refit_fold in member.started_folds else len(member.started_folds))
            for member in leaderboard.weights
        )
        return byte_count + model_count * record.cost.byte_count <= leaderboard.max_bytes
