"""Computes the fields of a run's `Result`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from podium.arrays import Array
from podium.engine.context.split import Split
from podium.engine.context.subsampling import sample_units
from podium.engine.ensemble.fitting import FittedBlend
from podium.engine.ensemble.standard_error import estimate_standard_error
from podium.engine.search.cost_model import CostModel
from podium.engine.search.leaderboard import Leaderboard, TrialRecord
from podium.engine.search.selection import Ensemble
from podium.results import LeaderboardRow
from podium.task import Task

logger = logging.getLogger("podium")

MAX_SCORED_UNITS = 20_000


def build_leaderboard_rows(
    leaderboard: Leaderboard,
    ensemble: Ensemble,
    cost_model: CostModel,
    inapplicable_models: Mapping[str, str],
) -> list[LeaderboardRow]:
    """Return `Result.leaderboard`: the ensemble's members, and then the other trials from best to worst.

    Args:
        leaderboard: All trials.
        ensemble: Supplies the weights.
        cost_model: Estimates each trial's latency.
        inapplicable_models: The reason that a model did not run, by name. These rows come last.
    """
    examples = leaderboard.examples
    folds = leaderboard.split.folds
    samples = [sample_units(examples, fold.valid, MAX_SCORED_UNITS // len(folds)) for fold in folds]
    scorers = [examples.judge(rows) for rows in samples]

    def build_row(record: TrialRecord) -> LeaderboardRow:
        row = LeaderboardRow(
            name=record.name,
            model=record.trial.model,
            settings=dict(record.trial.settings),
            features=record.stage.name,
            status=record.status,
            note=record.note,
            weight=ensemble.blend.weights.get(record.trial.key, 0.0),
            seconds=sum(result.seconds for result in record.results.values()),
        )
        if record.status == "done":
            predictions = record.predictions[:, : examples.width].astype(float)
            scores = [scorer(predictions[rows]) for scorer, rows in zip(scorers, samples, strict=True)]
            row.fold_scores = [score for score in scores if np.isfinite(score)]
            row.score = float(np.mean(row.fold_scores)) if row.fold_scores else None
            row.latency_ms = 1000 * cost_model.estimate_latency([record])
        return row

    records = sorted(leaderboard.records.values(), key=lambda record: record.relative_loss)
    inapplicable = [
        LeaderboardRow(name=name, model=name, settings={}, features="", status="not applicable", note=reason)
        for name, reason in inapplicable_models.items()
    ]
    return sorted(map(build_row, records), key=lambda row: (-row.weight, row.status != "done")) + inapplicable


def summarize_scores(fitted: FittedBlend, split: Split) -> dict[str, Any]:
    """Return the `Result` fields that describe the scores of `fitted` on `split`."""
    metric = fitted.examples.metric
    fold_scores = [fitted.compute_score(fold.valid) for fold in split.folds]
    return {
        "metric": metric.name,
        "greater_is_better": metric.greater_is_better,
        **_score_audit_rows(fitted.tuning_fit or fitted, split.audited),
        "out_of_fold_score": fitted.compute_score(split.validated),
        "fold_scores": [score for score in fold_scores if np.isfinite(score)],
        "validator": split.validator,
        "blend": fitted.blend.method,
    }


def _score_audit_rows(tuning_fit: FittedBlend, rows: Array) -> dict[str, Any]:
    """Return the `validation_` fields of a `Result`. An undefined score on `rows` stays NaN."""
    examples = tuning_fit.examples
    score = tuning_fit.compute_score(rows) if len(rows) else np.nan
    standard_error = None
    if np.isfinite(score):
        standard_error = estimate_standard_error(tuning_fit.compute_score, examples, rows)
    else:
        logger.warning(
            "The validation %s is %s on the %d held-out rows. Give more rows, or fewer `folds`.",
            examples.metric.name,
            score,
            len(rows),
        )
    return {
        "validation_score": score,
        "validation_standard_error": standard_error,
        "validation_row_count": len(rows),
    }


def summarize_inputs(task: Task, ensemble: Ensemble) -> dict[str, Any]:
    """Return the `Result` fields that describe `task`, and the features that `ensemble` reads."""
    keys = {name: getattr(task, name) for name in sorted(task.model_fields_set - {"train", "test", "notes"})}
    names = (name for record in ensemble.members for name in record.stage.feature_names)
    return {
        "kind": task.kind,
        "task": to_jsonable_python(keys, fallback=lambda value: type(value).__name__),
        "test_file": get_source_path(task.test),
        "roles": dict(ensemble.examples.roles),
        "features": list(dict.fromkeys(names)),
    }


def get_source_path(source: object) -> str | None:
    """Return the absolute path of `source`, or None if it is not a path."""
    return str(Path(source).absolute()) if isinstance(source, Path | str) else None
