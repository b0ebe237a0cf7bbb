"""Runs the jobs of a saved plan again, with their recorded decisions and no time limit."""

import logging
from functools import partial

from podium.arrays import compute_digest
from podium.engine.artifacts.plan import SavedFold, SavedPlan, SavedTrial
from podium.engine.context.job import Job
from podium.engine.context.run_context import RunContext
from podium.engine.execution.resources import ResourcePool
from podium.engine.execution.scheduler import run_jobs
from podium.engine.features.pipeline import FeaturePipeline
from podium.engine.search.leaderboard import Leaderboard, TrialRecord
from podium.engine.search.selection import Ensemble, Selection
from podium.engine.search.stacking import create_stack_stage
from podium.engine.training.fold_job import FoldTrainer
from podium.engine.training.trial import Trial

logger = logging.getLogger("podium")


def replay_plan(
    plan: SavedPlan,
    context: RunContext,
    leaderboard: Leaderboard,
    pipeline: FeaturePipeline,
    pool: ResourcePool,
) -> Selection:
    """Run a plan's operators, and then the trials of each stack level.

    Args:
        plan: The recorded jobs.
        context: The new run's context.
        leaderboard: An empty leaderboard, which receives the trials.
        pipeline: A pipeline at its first stage, which receives the others.
        pool: Runs the jobs.

    Returns:
        The trials to blend.
    """
    for name, limits in plan.operator_limits.items():
        run_jobs([pipeline.create_job(name, limits)], pool, context)
    key_by_stage_name = {stage.name: key for key, stage in pipeline.stages.items()}

    def run_trials(saved_trials: list[SavedTrial]) -> list[TrialRecord]:
        records: list[TrialRecord] = []
        jobs: list[Job] = []
        for saved in saved_trials:
            trial = Trial(saved.model, saved.settings, key_by_stage_name[saved.stage_name], budget_fraction=0)
            records.append(
                record := leaderboard.add_trial(trial, context.get_stage(trial.stage_key), name=saved.name)
            )
            jobs += [
                _create_fold_job(record, fold, leaderboard)
                for fold in saved.folds
                if fold.fold not in record.results
            ]
        run_jobs(jobs, pool, context)
        return records

    run_trials(plan.teachers)
    records: list[TrialRecord] = []
    for level in plan.levels:
        if records:
            key, stage = create_stack_stage(records, leaderboard, pipeline, context.store)
            key_by_stage_name[stage.name] = key
            leaderboard.start_stack_level()
        records = run_trials(level)
    record_by_name = {record.name: record for record in leaderboard.records.values()}
    exported = [record_by_name[name] for name in plan.exported_names] or records
    return Selection(exported, [record_by_name[name] for name in plan.scored_names] or None)


def warn_if_different(plan: SavedPlan, ensemble: Ensemble) -> None:
    """Log a warning if the out-of-fold predictions of `ensemble` are not those that `plan` recorded."""
    if (fingerprint := compute_digest(ensemble.predictions)) != plan.fingerprint:
        logger.warning(
            "The replay differs from the saved run: its predictions have fingerprint %s, expected %s. "
            "The task's keys, Podium's version, the libraries or the processor have changed.",
            fingerprint,
            plan.fingerprint,
        )


def _create_fold_job(record: TrialRecord, saved: SavedFold, leaderboard: Leaderboard) -> Job:
    return Job(
        key=record.trial.get_result_key(saved.fold),
        label=record.name,
        function=FoldTrainer(
            record.trial, saved.fold, saved.limits, saved.rounds, saved.fold == record.folds[0]
        ),
        on_result=partial(leaderboard.add_result, record),
        input_keys=record.trial.input_keys,
        memory=saved.limits.memory,
        threads=saved.limits.threads,
    )
