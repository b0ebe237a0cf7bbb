"""plan.json: the jobs that produced a run's ensemble, with the decisions that each made from the clock."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import ConfigDict, ValidationError

from podium.arrays import compute_digest
from podium.engine.artifacts.ownership import PLAN_FILE
from podium.engine.context.job_limits import RecordedLimits
from podium.engine.features.pipeline import FeaturePipeline
from podium.engine.search.leaderboard import Leaderboard, TrialRecord
from podium.engine.search.selection import Ensemble
from podium.errors import InputError
from podium.state import StoredModel, stored_as
from podium.task import Task

PLAN_VERSION = 1
COMMAND_LINE_KEYS = {"models", "operators", "exclude"}


class SavedFold(StoredModel):
    """One fold job.

    Attributes:
        fold: The fold's index.
        rounds: The rounds that a refit was given.
        limits: The job's limits and decisions.
    """

    fold: Annotated[int, stored_as("fold")]
    rounds: Annotated[int | None, stored_as("rounds")]
    limits: Annotated[RecordedLimits, stored_as("timing")]


class SavedTrial(StoredModel):
    """One trial that the ensemble depends on.

    Attributes:
        name: Its name on the leaderboard.
        model: The model's registered name.
        settings: Its overrides of the model's defaults.
        stage_name: The name of its feature stage.
        folds: Its jobs.
    """

    name: Annotated[str, stored_as("name")]
    model: Annotated[str, stored_as("model")]
    settings: Annotated[dict[str, Any], stored_as("settings")]
    stage_name: Annotated[str, stored_as("features")]
    folds: Annotated[list[SavedFold], stored_as("fits")]


class SavedPlan(StoredModel):
    """The contents of plan.json.

    Attributes:
        format_version: Incremented when an older Podium could not replay the plan.
        data_hash: The hash of the task's tables.
        seed: The run's seed.
        max_latency_ms: The run's latency limit.
        task_keys: The task keys that the command line may have set.
        reading_limits: The record of loading the examples and building the first feature stage.
        operator_limits: The record of each later operator, by name, in running order.
        levels: The trials of each stack level.
        exported_names: The trials that the bundle's blend was fitted on. Empty means all of the last level.
        scored_names: Those of the blend that gave the reported score, if they were selected separately.
        fingerprint: The hash of the ensemble's out-of-fold predictions.
        quantile_limits: The record of fitting the task's `quantiles`, if it has any.
        teachers: First-level trials that run before `levels`: those whose models a student reads, and those
            that are blended below a stack which does not read them.
        uses_kernels: Whether the run used the compiled runtime, on which the submission's last digits depend.
    """

    # An infinite decision would otherwise be stored as null, and replayed as None.
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format_version: Annotated[int, stored_as("format_version")] = PLAN_VERSION
    data_hash: Annotated[str, stored_as("data_hash")]
    seed: Annotated[int, stored_as("seed")]
    max_latency_ms: Annotated[float | None, stored_as("max_latency")]
    task_keys: Annotated[dict[str, Any], stored_as("keys")]
    reading_limits: Annotated[RecordedLimits, stored_as("reading")]
    operator_limits: Annotated[dict[str, RecordedLimits], stored_as("operators")]
    levels: Annotated[list[list[SavedTrial]], stored_as("levels")]
    fingerprint: Annotated[str, stored_as("fingerprint")]
    quantile_limits: Annotated[RecordedLimits | None, stored_as("quantiles")] = None
    exported_names: Annotated[list[str], stored_as("exported")] = []
    scored_names: Annotated[list[str], stored_as("scored")] = []
    teachers: Annotated[list[SavedTrial], stored_as("teachers")] = []
    uses_kernels: Annotated[bool, stored_as("compiled")] = False

    @classmethod
    def from_ensemble(
        cls,
        ensemble: Ensemble,
        leaderboard: Leaderboard,
        pipeline: FeaturePipeline,
        task: Task,
        **fields: Any,
    ) -> Self:
        """Return the plan of a finished run.

        Args:
            ensemble: The exported ensemble.
            leaderboard: Holds its trials.
            pipeline: The run's feature stages.
            task: The task, with the command line's keys.
            **fields: `data_hash`, `seed`, `max_latency_ms`, `quantile_limits` and `uses_kernels`.
        """
        exported = ensemble.selection.exported
        scored = ensemble.selection.scored or []
        blended = list(dict.fromkeys(exported + scored))
        last_level = max(record.stage.level for record in blended)
        levels = [[record for record in blended if record.stage.level == last_level]]
        while member_keys := levels[0][0].stage.member_keys:
            levels.insert(0, [leaderboard.records[key] for key in member_keys])
        teacher_keys = [trial.key for record in levels[0] for trial, _ in record.trial.list_teachers()]
        teacher_keys += [record.trial.key for record in blended if record not in (*levels[0], *levels[-1])]
        first_stage, *later_stages = pipeline.stages.values()
        return cls(
            task_keys=task.model_dump(include=COMMAND_LINE_KEYS),
            reading_limits=first_stage.limits,
            operator_limits={stage.name: stage.limits for stage in later_stages},
            levels=[[_describe_trial(record, leaderboard) for record in level] for level in levels],
            exported_names=[record.name for record in exported],
            scored_names=[record.name for record in scored],
            teachers=[
                _describe_trial(leaderboard.records[key], leaderboard) for key in dict.fromkeys(teacher_keys)
            ],
            fingerprint=compute_digest(ensemble.predictions),
            **fields,
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read `path`, a plan file or a run directory. Raise InputError if it is invalid or too new."""
        path = get_plan_path(path)
        try:
            plan = cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            raise InputError(
                f"{path} cannot be read as a plan: {str(error)[:300]}. Give a finished run's directory."
            ) from error
        if plan.format_version > PLAN_VERSION:
            raise InputError(
                f"{path} has format_version {plan.format_version}, from a newer Podium; "
                f"expected at most {PLAN_VERSION}. Upgrade Podium."
            )
        return plan

    def fill_options(
        self, task: Task, seed: int | None, max_latency_ms: float | None
    ) -> tuple[Task, int, float | None]:
        """Return the `task`, `seed` and `max_latency_ms` of a --more command, with this run's as defaults."""
        unset = {name: value for name, value in self.task_keys.items() if name not in task.model_fields_set}
        return (
            task.with_keys(**unset),
            self.seed if seed is None else seed,
            max_latency_ms or self.max_latency_ms,
        )


def get_plan_path(path: Path) -> Path:
    """Return the plan file in `path` if that is a directory, and otherwise `path`."""
    return path / PLAN_FILE if path.is_dir() else path


def _describe_trial(record: TrialRecord, leaderboard: Leaderboard) -> SavedTrial:
    required_folds = {*record.folds, *leaderboard.get_exported_folds(record)}
    return SavedTrial(
        name=record.name,
        model=record.trial.model,
        settings=dict(record.trial.settings),
        stage_name=record.stage.name,
        folds=[
            SavedFold(fold=fold, rounds=result.requested_rounds, limits=result.limits)
            for fold, result in sorted(record.results.items())
            if fold in required_folds
        ],
    )
