"""Builds and evaluates the next level of a stack, whose features are the members' scores and hidden factors.

Under K-fold validation, a training row's score comes from a model that trained on the validation rows. A
model that also has the row's features can subtract the two and recover those rows' targets. The first
level's features are therefore passed on only where folds are ordered, so that no score has seen a later fold.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from podium.arrays import Array
from podium.engine.context.feature_stage import FeatureStage
from podium.engine.context.job_store import JobStore
from podium.engine.context.run_context import RunContext
from podium.engine.context.split import Split
from podium.engine.ensemble.objective import compute_gain, make_objective
from podium.engine.features.pipeline import FeaturePipeline
from podium.engine.search.leaderboard import Leaderboard, TrialRecord
from podium.engine.search.selection import Selection, fit_ensemble
from podium.errors import InputError
from podium.expressions import Column
from podium.features import TRAINING_PREFIX, Feature, FeatureSet, Proposal
from podium.formulas import clip, logit

ACCEPTED_STACK_KEY = "accepted-stack"
"""The store key of the fold results of an optional stack that was exported, for --more."""
MIN_GAIN = 0.005
"""A stack's inputs come from models that trained on its validation rows, so a smaller gain may be a leak."""
MIN_GAIN_STANDARD_ERRORS = 2


def can_add_optional_stack(leaderboard: Leaderboard, store: JobStore) -> bool:
    """Return whether to consider a stack that the task did not request.

    Args:
        leaderboard: It needs two members with an out-of-fold score for every row. If its examples have
            `prefers_stack`, one member and forward folds suffice.
        store: If it has an accepted stack, `evaluate_optional_stack` restores that one instead.
    """
    task = leaderboard.examples.task
    split = leaderboard.split
    if split.forward:
        # A standard error needs two folds.
        has_suitable_folds = leaderboard.examples.prefers_stack and _count_stack_folds(split) > 1
    else:
        has_suitable_folds = len(split.validated) == len(leaderboard.examples) and not split.requires_refit
    return (
        all(value is None for value in (task.stack, task.trials, task.models))
        and not task.monotone
        and leaderboard.level == 1
        and not leaderboard.remaining_level_count
        # By the time that a second member has finished, too little time may be left to reserve.
        and len(leaderboard.weights) >= (1 if leaderboard.examples.prefers_stack else 2)
        and len(split.folds) > 1
        and has_suitable_folds
        and not leaderboard.has_latency_limit
        and ACCEPTED_STACK_KEY not in store
    )


def check_forced_stack(leaderboard: Leaderboard) -> None:
    """Raise InputError if the task of `leaderboard` sets a `stack` whose second level could train no fold."""
    if leaderboard.remaining_level_count and not _count_stack_folds(leaderboard.split):
        raise InputError(
            f"stack = {leaderboard.examples.task.stack} needs a fold that trains on another's validation "
            f"rows, and validator {leaderboard.split.validator!r} gives none. A single holdout causes that, "
            "and so does a long gap before the test. Remove `stack`."
        )


def _count_stack_folds(split: Split) -> int:
    """Return the number of folds in which some training rows have out-of-fold scores."""
    return sum(bool(np.isin(fold.train, split.validated, kind="table").any()) for fold in split.folds)


def list_accepted_stack_members(context: RunContext) -> tuple[str, ...]:
    """Return the keys of the trials below the accepted stack in the store of `context`, if it has one."""
    if ACCEPTED_STACK_KEY not in context.store:
        return ()
    return context.get_stage(context.store.get(ACCEPTED_STACK_KEY)[0].trial.stage_key).member_keys


def create_stack_stage(
    members: Sequence[TrialRecord], leaderboard: Leaderboard, pipeline: FeaturePipeline, store: JobStore
) -> tuple[str, FeatureStage]:
    """Build the stage of the next stack level, and save it.

    Args:
        members: The finished trials whose predictions are its columns.
        leaderboard: Holds `members`.
        pipeline: Supplies the first level's features.
        store: Receives the stage.

    Returns:
        The stage's store key, and the stage.
    """
    base = pipeline.latest_stage
    examples = base.known.examples
    # A score comes from validation values, so the features beside it must not read training replacements.
    plain_columns = {name: x for name, x in examples.columns.items() if not name.startswith(TRAINING_PREFIX)}
    examples = replace(examples, columns=plain_columns)
    # Features are float32, which would round away the variation of a score with a large offset.
    center = 0.0 if examples.classes else float(np.nanmedian(members[0].predictions[:, 0]))
    features = []
    for record in members:
        for part in range(record.predictions.shape[1]):
            column = Column(record.trial.key, part)
            if part >= examples.width:
                features.append(Feature(f"hidden({record.name}, {part - examples.width})", column))
            else:
                score = logit(clip(column, 1e-6, 1 - 1e-6)) if examples.classes else column - center
                features.append(Feature(f"score({record.name}, {part})", score, frozenset(["scores"])))
    columns = {record.trial.key: record.predictions for record in members}
    level = members[0].stage.level + 1
    passed_on = () if leaderboard.split.has_mutual_folds else base.known.features
    inherited = FeatureSet(examples, tuple(replace(f, tags=f.tags | {"inherited"}) for f in passed_on))
    stage = FeatureStage(
        name=f"level {level}",
        known=inherited.add_proposal(Proposal(features, columns), "stack"),
        limits=base.limits,
        data_version=base.data_version,
        level=level,
        member_keys=tuple(columns),
        parity_columns={
            record.trial.key: leaderboard.compute_parity_predictions(record) for record in members
        },
        coverage_mask=~np.isnan(members[0].predictions[:, 0]),
        member_feature_names=tuple(name for record in members for name in record.stage.feature_names),
    )
    key = pipeline.compute_next_key(*stage.parity_columns, *stage.parity_columns.values())
    store.put(key, stage)
    return key, stage


def evaluate_optional_stack(leaderboard: Leaderboard, context: RunContext) -> None:
    """Revert an optional stack level, unless its blend beats the level below consistently across folds.

    The export is decided on all rows. If the decision without the audit rows differs, it gives the score.

    Args:
        leaderboard: The finished search.
        context: Its store keeps an accepted stack, which a later command evaluates again.
    """
    if ACCEPTED_STACK_KEY in context.store and leaderboard.level == 1 and not leaderboard.has_latency_limit:
        _restore_accepted_stack(leaderboard, context)
    if not leaderboard.fallback_weights:
        return
    gains = _compute_fold_gains(leaderboard, context) if leaderboard.weights else np.zeros((2, 1))
    margins = MIN_GAIN_STANDARD_ERRORS * gains.std(axis=1) / np.sqrt(max(gains.shape[1] - 1, 1))
    is_scored, is_exported = gains.mean(axis=1) > np.maximum(margins, _compute_min_gain(leaderboard))
    if is_scored != is_exported:
        leaderboard.scored_members = list(leaderboard.weights if is_scored else leaderboard.fallback_weights)
    if is_exported:
        results = [result for record in leaderboard.weights for result in record.results.values()]
        context.store.put(ACCEPTED_STACK_KEY, results)
    else:
        context.store.discard(ACCEPTED_STACK_KEY)
        leaderboard.revert_stack_level(f"the stack's gain was {gains[1].mean():.1%} +/- {margins[1]:.1%}")


def _compute_min_gain(leaderboard: Leaderboard) -> float:
    """Return the fraction of the loss that a leak could explain.

    With forward folds, it is at most the optimism of a fit on the scored rows: one row's loss for each input.
    """
    split = leaderboard.split
    if not (split.forward and leaderboard.weights):
        return MIN_GAIN
    input_count = len(next(iter(leaderboard.weights)).stage.known.features)
    return min(MIN_GAIN, input_count / len(split.exclude_audit_rows(split.validated)))


def _restore_accepted_stack(leaderboard: Leaderboard, context: RunContext) -> None:
    results = context.store.get(ACCEPTED_STACK_KEY)
    stage = context.get_stage(results[0].trial.stage_key)
    done = {record.trial.key: record for record in leaderboard.get_trials("done")}
    # A member that has been refitted since would not give the stack the columns of its parity check.
    if all(
        key in done and np.array_equal(leaderboard.compute_parity_predictions(done[key]), columns)
        for key, columns in stage.parity_columns.items()
    ):
        leaderboard.start_stack_level()
        for result in results:
            leaderboard.add_result(leaderboard.add_trial(result.trial, stage), result)


def _compute_fold_gains(leaderboard: Leaderboard, context: RunContext) -> Array:
    """Return the fraction of the loss that the stack removes, [2, folds]: on tuning rows, and on all rows."""
    examples = leaderboard.examples
    split = leaderboard.split
    stack, baseline = (
        fit_ensemble(examples, split, Selection(list(weights)), context.registry)
        for weights in (leaderboard.weights, leaderboard.fallback_weights)
    )

    def compute_row_gain(predictions: Array, baseline_predictions: Array, rows: Array) -> float:
        loss = make_objective(examples, rows)
        return compute_gain(loss(predictions[rows]), loss(baseline_predictions[rows]))

    # The first forward fold has no earlier scores to train the stack on.
    fold_rows = [split.folds[fold].valid for fold in next(iter(leaderboard.weights)).folds]
    tuning_gains = [
        compute_row_gain(stack.tuning_predictions, baseline.tuning_predictions, rows)
        for rows in map(split.exclude_audit_rows, fold_rows)
    ]
    gains = [compute_row_gain(stack.predictions, baseline.predictions, rows) for rows in fold_rows]
    return np.array([tuning_gains, gains])
