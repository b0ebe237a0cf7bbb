"""Proposes students: single models that imitate an ensemble which exceeds the latency limit."""

import math
from dataclasses import dataclass, replace

from podium.engine.context.feature_stage import FeatureStage
from podium.engine.search.cost_model import CostModel
from podium.engine.search.leaderboard import Leaderboard, TrialRecord
from podium.engine.search.time_budget import MIN_FOLD_SECONDS, TimeBudget
from podium.engine.training.trial import Trial
from podium.expressions import Column, Vocabulary
from podium.features import FeatureSet
from podium.models import Settings
from podium.registry import Registry

MAX_STUDENTS = 3
DISTILLATION_FRACTION = 0.45
"""The first student starts when this fraction of the budget remains for the search."""
USABLE_LATENCY_FRACTION = 0.75
"""The rest of the limit covers the call, the inputs and the blend, which the cost model omits."""
MAX_FEATURE_FRACTION = 0.7
"""If the features take more of the usable latency, the student gets fewer of them."""
TARGET_FEATURE_FRACTION = 0.5
ROUND_MARGIN = 0.85
"""A refit has more rounds than the folds."""
MAX_ROUND_RATIO = 4
MAX_LEARNING_RATE = 0.5


@dataclass(frozen=True)
class Distiller:
    """Sizes each student from the measured latency of an earlier model.

    Attributes:
        leaderboard: Its running ensemble is the teacher.
        registry: Supplies the models.
        cost_model: Estimates latencies.
        time_budget: Supplies the remaining time.
        max_latency: The limit on the seconds for one row.
    """

    leaderboard: Leaderboard
    registry: Registry
    cost_model: CostModel
    time_budget: TimeBudget
    max_latency: float

    def propose_student(self, *, is_search_over: bool) -> tuple[Trial, FeatureStage] | None:
        """Return a student and its stage, or None if none is due.

        Args:
            is_search_over: Whether no other trial is running or can start.
        """
        leaderboard = self.leaderboard
        is_late = (
            self.time_budget.get_search_seconds() < DISTILLATION_FRACTION * self.time_budget.total_seconds
        )
        if not (is_search_over or (is_late and leaderboard.examples.task.trials is None)):
            return None
        if (reference := self._select_reference()) is None:
            return None
        model = self.registry.get("models", reference.trial.model)
        fixed = model.normalize_settings(leaderboard.examples.task.settings.get(reference.trial.model, {}))
        # The teachers' outputs are on the target's own scale.
        settings = {
            name: value
            for name, value in reference.trial.settings.items()
            if name not in ("power", "balance")
        }
        round_count = max(result.rounds or 1 for result in reference.results.values())
        model_latency = reference.cost.latency_seconds
        feature_latency = self.cost_model.estimate_latency([reference]) - model_latency
        usable_latency = USABLE_LATENCY_FRACTION * self.max_latency
        if feature_latency > MAX_FEATURE_FRACTION * usable_latency:
            target_latency = TARGET_FEATURE_FRACTION * usable_latency
            settings |= _reduce_features(reference.stage.known, settings, target_latency / feature_latency)
            feature_latency = target_latency
        available_latency = usable_latency - feature_latency
        ratio = min(ROUND_MARGIN * available_latency / max(model_latency, 1e-9), MAX_ROUND_RATIO)
        settings["rounds"] = min(max(1, int(ratio * round_count)), fixed.get("rounds", math.inf))
        if "learning_rate" in settings.keys() - fixed.keys() and settings["rounds"] < round_count:
            rate = settings["learning_rate"] * math.sqrt(round_count / settings["rounds"])
            settings["learning_rate"] = round(min(rate, MAX_LEARNING_RATE), 3)
        student = replace(
            reference.trial, settings=settings, budget_fraction=DISTILLATION_FRACTION, skips_pruning=True
        ).with_teachers(self._list_teachers())
        return None if student.key in leaderboard.records else (student, reference.stage)

    def _list_teachers(self) -> list[tuple[Trial, float]]:
        weights = self.leaderboard.weights
        return [(record.trial, weights[record]) for record in weights if not record.trial.is_student]

    def _select_reference(self) -> TrialRecord | None:
        """Return the last student if it is too slow, or the best additive model if there is no student."""
        leaderboard = self.leaderboard
        examples = leaderboard.examples
        if (
            leaderboard.is_stack_forced
            or examples.query is not None
            or self.time_budget.get_available_fold_seconds() < MIN_FOLD_SECONDS
            or not self._list_teachers()
        ):
            return None
        usable_latency = USABLE_LATENCY_FRACTION * self.max_latency
        if students := [record for record in leaderboard.records.values() if record.trial.is_student]:
            last = students[-1]
            is_too_slow = last.status == "done" and self.cost_model.estimate_latency([last]) > usable_latency
            return last if is_too_slow and len(students) < MAX_STUDENTS else None
        if self.cost_model.estimate_latency(leaderboard.weights) <= usable_latency:
            return None

        def compute_rank(record: TrialRecord) -> tuple[float, float]:
            feature_latency = self.cost_model.estimate_latency([record]) - record.cost.latency_seconds
            return max(feature_latency, usable_latency / 2), record.relative_loss

        records = [
            record
            for record in leaderboard.get_trials("done")
            if self.registry.get("models", record.trial.model).is_additive and not record.trial.is_pilot
        ]
        return min(records, key=compute_rank, default=None)


def _reduce_features(known: FeatureSet, settings: Settings, fraction: float) -> Settings:
    """Return the settings that make the features cheaper than they are with `settings`.

    The derived features are removed first, since a few of them, such as the parts of a string, can be most of
    the cost. If there are none, or no others, `fraction` of the features are kept.
    """
    excluded_tags = set(settings.get("without", ()))
    features = [feature for feature in known.features if not feature.tags & excluded_tags]
    input_names = {column.name for column in known.examples.inputs}
    input_tags: set[str] = set()
    for feature in features:
        source = feature.source.inputs[0] if isinstance(feature.source, Vocabulary) else feature.source
        if isinstance(source, Column) and source.name in input_names:
            input_tags |= feature.tags
    derived_tags = {tag for feature in features for tag in feature.tags} - input_tags
    if input_tags and derived_tags:
        return {"without": sorted(excluded_tags | derived_tags)}
    return {"top_features": max(1, int(fraction * (settings.get("top_features") or len(features))))}
