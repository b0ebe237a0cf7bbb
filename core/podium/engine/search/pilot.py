"""On large data, a pilot trial on a sample gives a first model, and its time sets later row counts."""

import math
from dataclasses import dataclass, replace

import numpy as np

from podium.engine.context.training_cost import count_screened_features, estimate_trial_seconds
from podium.engine.execution.resources import MAX_JOB_THREADS
from podium.engine.search.leaderboard import Leaderboard, TrialRecord
from podium.engine.search.time_budget import TimeBudget
from podium.engine.search.trial_queue import TrialQueue
from podium.engine.training.trial import Trial
from podium.registry import Registry

PILOT_VALUES = 1_000_000
"""The features times training rows of a pilot, over all of its folds."""
MIN_SAMPLE_ROWS = 2000
MAX_PILOT_ROW_FRACTION = 0.25
MIN_COST_FRACTION = 0.25
"""A pilot runs if a short trial on all rows would take this fraction of the budget."""
HOLDOUT_BASELINE_FRACTION = 0.8
"""The fraction of the budget that the baseline may take if the budget allows only one fold."""
BOOSTING_COST_RATIO = 1.5
"""The least time for each value in which a booster makes use of its rows, relative to the pilot's."""
OTHER_COST_RATIO = 0.5
"""The same for a model without a pilot. It only bounds the preprocessing, which no deadline interrupts."""


@dataclass(frozen=True)
class PilotPlanner:
    """Adapts the first trials to the cost of the data. All of its state is on the leaderboard.

    Attributes:
        leaderboard: The trials so far.
        registry: Supplies the models.
        time_budget: Supplies the budget.
        cores: The core count of the run.
    """

    leaderboard: Leaderboard
    registry: Registry
    time_budget: TimeBudget
    cores: int

    @property
    def is_running(self) -> bool:
        """Whether a pilot is unfinished, so that the row count of a new trial cannot be chosen yet."""
        return self._pilot is not None and self._pilot.status == "unfinished"

    @property
    def precedes_baseline(self) -> bool:
        """Whether the only trial so far is a pilot."""
        return self._pilot is not None and len(self.leaderboard.records) == 1

    def adapt_trial(self, trial: Trial, queue: TrialQueue) -> Trial:
        """Return the trial to start in place of `trial`, the next one of `queue`."""
        leaderboard = self.leaderboard
        if self.precedes_baseline and len(leaderboard.split.folds) == 1:
            return replace(trial, budget_fraction=HOLDOUT_BASELINE_FRACTION)
        model = queue.models[trial.model]
        task = leaderboard.examples.task
        if leaderboard.records or model.pilot_settings is None or task.trials or task.stack:
            return trial
        folds = leaderboard.split.folds
        feature_count = len(queue.stage.known.features)
        seconds = estimate_trial_seconds(leaderboard.examples, folds, feature_count) / self.cores
        is_costly = len(folds) == 1 or seconds > MIN_COST_FRACTION * self.time_budget.total_seconds
        max_row_count = MAX_PILOT_ROW_FRACTION * max(len(fold.train) for fold in folds)
        if not is_costly or self._count_pilot_rows(feature_count) > max_row_count:
            return trial
        fixed = model.normalize_settings(task.settings.get(trial.model, {}))
        settings = {**trial.settings, **model.pilot_settings, **fixed}
        return trial if settings == trial.settings else replace(trial, settings=settings, is_pilot=True)

    def count_threads(self, record: TrialRecord) -> int:
        """Return the least thread count of a fold of `record`. The trial after a pilot gets every core."""
        is_baseline = self._pilot is not None and record in list(self.leaderboard.records.values())[1:2]
        return max(1, min(self.cores // len(record.folds), MAX_JOB_THREADS)) if is_baseline else 1

    def count_max_rows(self, record: TrialRecord, core_seconds: float) -> int | None:
        """Return the rows that a fold of `record` can train on in `core_seconds`, or None for no limit."""
        if record.trial.is_pilot:
            return self._count_pilot_rows(len(record.stage.known.features))
        pilot = self._pilot
        if pilot is None or not pilot.results:
            return None
        pilot_features = len(pilot.stage.known.features)
        pilot_values = self._count_pilot_rows(pilot_features) * count_screened_features(pilot_features)
        pilot_seconds = np.mean([result.seconds * result.limits.threads for result in pilot.results.values()])
        is_booster = self.registry.get("models", record.trial.model).pilot_settings is not None
        value_seconds = (
            (BOOSTING_COST_RATIO if is_booster else OTHER_COST_RATIO) * pilot_seconds / pilot_values
        )
        feature_count = max(count_screened_features(len(record.stage.known.features)), 1)
        row_count = max(core_seconds / value_seconds / feature_count, MIN_SAMPLE_ROWS)
        # Trials share a fold's matrices only if their row counts are equal, so counts are powers of sqrt(2).
        return int(2 ** (round(2 * math.log2(row_count)) / 2))

    @property
    def _pilot(self) -> TrialRecord | None:
        first = next(iter(self.leaderboard.records.values()), None)
        return first if first and first.trial.is_pilot else None

    def _count_pilot_rows(self, feature_count: int) -> int:
        values_per_row = max(count_screened_features(feature_count), 1) * len(self.leaderboard.split.folds)
        return max(PILOT_VALUES // values_per_row, MIN_SAMPLE_ROWS)
