"""Estimates the time to export an ensemble, which is reserved at the end of the budget, and its latency."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol, override

from podium.arrays import Rows, count_rows, take_rows
from podium.engine.context.feature_stage import FeatureStage
from podium.engine.context.training_cost import count_screened_features
from podium.engine.search.leaderboard import Leaderboard, TrialRecord
from podium.steps import Step

FIXED_SECONDS = 0.8
"""For blending, the report and writing files."""
SECONDS_PER_VALIDATED_ROW = 6e-6
SECONDS_PER_TEST_ROW = 4e-6
SECONDS_PER_MEMBER_CLASS = 3e-3
"""To build, fit and load the formula of one member's probability for one class."""
SECONDS_PER_CLASS_VALUE = 1e-6
"""To blend and write one class's probability for one validated or test row."""
SECONDS_PER_FEATURE_VALUE = 1.2e-8
LOAD_SECONDS_PER_FEATURE = 1.5e-4
LATENCY_SECONDS_PER_FEATURE = 1e-6
PROFILE_ROW_COUNTS = (32, 256, 2048)
MIN_PROFILE_SECONDS = 0.03
SLOWDOWN_TRIAL_COUNT = 8


class CostModel(Protocol):
    """Predicts the costs of an ensemble before it is exported."""

    def estimate_export_seconds(self, members: Collection[TrialRecord]) -> float:
        """Return the seconds to blend and export `members`, predict the test rows and write the report."""

    def estimate_latency(self, members: Collection[TrialRecord]) -> float:
        """Return the seconds that a bundle of `members` takes to score one row."""

    def profile_stage(self, stage: FeatureStage) -> None:
        """Take any measurements of `stage`, the newest. It is called repeatedly while jobs run."""


@dataclass
class ExportCostModel(CostModel):
    """A linear model of the folds' measured inference costs, the feature counts and the row counts.

    Attributes:
        leaderboard: Supplies the examples, and the folds that each member exports.
        cores: The cores that predict the test rows.
        test_rows: The test's input columns, or None if it has no row.
        importance_seconds: The time allocated to the report's permutation importance.
    """

    leaderboard: Leaderboard
    cores: int
    test_rows: Rows | None
    importance_seconds: float
    _seconds_by_step_count: dict[int, float] = field(default_factory=dict)
    """The time of a stage's steps on the test rows. The count identifies them, as stages only append."""

    @override
    def estimate_export_seconds(self, members: Collection[TrialRecord]) -> float:
        leaderboard = self.leaderboard
        examples = leaderboard.examples
        records = leaderboard.list_with_dependencies(members)
        test_count = count_rows(self.test_rows) if self.test_rows else 0
        row_count = max(test_count * examples.fan_out / self.cores, examples.stored_rows)
        model_seconds = sum(
            len(leaderboard.get_exported_folds(record))
            * (1.5 * record.cost.load_seconds + record.cost.row_seconds * row_count)
            for record in records
        )
        feature_seconds = self._count_features(records) * (
            LOAD_SECONDS_PER_FEATURE + SECONDS_PER_FEATURE_VALUE * row_count
        )
        step_seconds = max(
            (
                self._seconds_by_step_count.get(len(record.stage.known.examples.steps), 0)
                for record in records
            ),
            default=0,
        )
        file_seconds = (
            SECONDS_PER_VALIDATED_ROW * len(leaderboard.split.validated) + SECONDS_PER_TEST_ROW * test_count
        ) + SECONDS_PER_CLASS_VALUE * (examples.width - 1) * (len(leaderboard.split.validated) + test_count)
        blend_seconds = FIXED_SECONDS + SECONDS_PER_MEMBER_CLASS * (examples.width - 1) * len(records)
        cpu_seconds = blend_seconds + file_seconds + model_seconds + feature_seconds + step_seconds
        return self.importance_seconds + cpu_seconds * self._measure_slowdown()

    @override
    def estimate_latency(self, members: Collection[TrialRecord]) -> float:
        records = self.leaderboard.list_with_dependencies(members)
        model_seconds = sum(
            len(self.leaderboard.get_exported_folds(record))
            * (
                record.cost.latency_seconds
                + record.cost.row_seconds * (self.leaderboard.examples.fan_out - 1)
            )
            for record in records
        )
        measured_seconds = max((record.cost.feature_seconds for record in records), default=0)
        return model_seconds + max(
            measured_seconds, self._count_features(records) * LATENCY_SECONDS_PER_FEATURE
        )

    @override
    def profile_stage(self, stage: FeatureStage) -> None:
        steps = stage.known.examples.steps
        if not steps or len(steps) in self._seconds_by_step_count or not self.test_rows:
            return
        # The first call also loads the steps' compiled kernels.
        fixed_seconds = min(_time_steps(steps, take_rows(self.test_rows, slice(1))) for _ in range(2))
        order = steps[0].order_rows(self.test_rows)
        for row_count in PROFILE_ROW_COUNTS:
            sample = take_rows(self.test_rows, slice(row_count) if order is None else order[:row_count])
            if (sample_seconds := _time_steps(steps, sample)) > MIN_PROFILE_SECONDS:
                break
        row_seconds = max(sample_seconds - fixed_seconds, 0) / count_rows(sample)
        self._seconds_by_step_count[len(steps)] = fixed_seconds + row_seconds * count_rows(self.test_rows)

    def _measure_slowdown(self) -> float:
        """Return the wall time for each CPU second of recent folds, which exceeds 1 on a loaded machine."""
        recent = islice(reversed(self.leaderboard.records.values()), SLOWDOWN_TRIAL_COUNT)
        results = [
            result
            for record in recent
            for result in record.results.values()
            if result.cpu_seconds and result.limits.threads == 1
        ]
        wall_seconds = sum(result.seconds for result in results)
        return max(1, wall_seconds / sum(result.cpu_seconds for result in results)) if results else 1

    def _count_features(self, records: Collection[TrialRecord]) -> int:
        """Count each stage's features once per fold, since trials on the same stage and fold share them."""
        counts = {
            (record.trial.stage_key, fold): count_screened_features(len(record.stage.known.features))
            for record in records
            for fold in self.leaderboard.get_exported_folds(record)
        }
        return sum(counts.values())


def _time_steps(steps: Sequence[Step], rows: Rows) -> float:
    start_time = time.thread_time()
    for step in steps:
        rows = step.prepare(rows)
    return time.thread_time() - start_time
