"""A trial, and the result of each of its folds."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from podium.arrays import Array, compute_digest
from podium.engine.context.job_limits import RecordedLimits
from podium.engine.context.run_context import SPLIT_KEY
from podium.models import Settings

RESULT_KEY_PREFIX = "outcome-"
TEACHERS_SETTING = "teachers"


@dataclass(frozen=True)
class Trial:
    """A model with settings, on one feature stage.

    Attributes:
        model: The model's registered name.
        settings: Overrides of the model's defaults.
        stage_key: The store key of the feature stage.
        budget_fraction: The most of the budget that its folds take together.
        skips_pruning: Whether all of its folds run whatever the first ones score.
        is_pilot: Whether it trains on a small sample, to give a first model and measure the cost of the data.
    """

    model: str
    settings: Settings
    stage_key: str
    budget_fraction: float
    skips_pruning: bool = False
    is_pilot: bool = False

    @cached_property
    def recipe_hash(self) -> str:
        """The hash of the model and settings, without the stage."""
        return compute_digest(self.model, json.dumps(dict(self.settings), sort_keys=True, default=repr))

    @cached_property
    def key(self) -> str:
        """A unique identifier, which also names the column of its predictions in a blend or a stack."""
        return "$" + compute_digest(self.recipe_hash, self.stage_key)

    @property
    def input_keys(self) -> tuple[str, ...] | None:
        """The store keys that its fold jobs read, or None for a student, which needs the whole store."""
        return None if self.is_student else (SPLIT_KEY, self.stage_key)

    @property
    def is_student(self) -> bool:
        """Whether it also trains on synthetic rows that other trials label."""
        return TEACHERS_SETTING in self.settings

    def with_teachers(self, teachers: Iterable[tuple[Trial, float]]) -> Trial:
        """Return this trial as a student of `teachers`, which are finished trials with positive weights."""
        entries = [
            [trial.model, dict(trial.settings), trial.stage_key, float(weight)] for trial, weight in teachers
        ]
        return replace(self, settings={**self.settings, TEACHERS_SETTING: entries})

    def list_teachers(self) -> list[tuple[Trial, float]]:
        """Return the trials that label a student's synthetic rows, with weights that sum to 1."""
        entries = self.settings.get(TEACHERS_SETTING, [])
        total = sum(weight for *_, weight in entries)
        return [(Trial(model, settings, key, 0), weight / total) for model, settings, key, weight in entries]

    def get_result_key(self, fold: int) -> str:
        """Return the store key of the `FoldResult` of `fold`."""
        return f"{RESULT_KEY_PREFIX}{self.key[1:]}-{fold}"

    def get_model_key(self, fold: int) -> str:
        """Return the store key of the `FoldModel` of `fold`."""
        return f"branch-{self.key[1:]}-{fold}"


@dataclass(frozen=True)
class InferenceCost:
    """The measured CPU time and size of one fold's exported model.

    Attributes:
        load_seconds: To export and load it.
        latency_seconds: To score one row.
        row_seconds: For each further row.
        byte_count: The size of its graph.
        feature_seconds: To compute its features for one row. Only a run with a latency limit measures it.
    """

    load_seconds: float = 0
    latency_seconds: float = 0
    row_seconds: float = 0
    byte_count: int = 0
    feature_seconds: float = 0


@dataclass(frozen=True)
class FoldResult:
    """What a fold job returns.

    Attributes:
        trial: The trial.
        fold: The fold's index.
        valid_predictions: [validation rows, width + hidden factors], probabilities or values.
        parity_predictions: The same columns for `Split.parity_rows`.
        rounds: The trees or epochs that early stopping chose.
        tolerance: The relative error allowed in the export.
        seconds: The wall time of training and prediction.
        cost: The export's cost, if this job measured it.
        limits: The job's record, for a replay.
        requested_rounds: The rounds that a refit was given.
        cpu_seconds: The CPU time that corresponds to `seconds`, over all threads.
        overhead_seconds: The wall time outside the model's `fit`, which no time limit covers.
        refit_rounds: Like `rounds`, but chosen with the audit rows too. It only affects unscored refits.
    """

    trial: Trial
    fold: int
    valid_predictions: Array
    parity_predictions: Array
    rounds: int | None
    tolerance: float
    seconds: float
    cost: InferenceCost | None
    limits: RecordedLimits
    requested_rounds: int | None
    cpu_seconds: float = 0
    overhead_seconds: float = 0
    refit_rounds: int | None = None
