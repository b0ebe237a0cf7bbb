"""Permutation importance for the ensemble's member with the highest weight, on its validation rows."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from podium.arrays import Array, take_rows
from podium.correlation import find_correlated_groups
from podium.engine.artifacts.top_and_bottom import build_top_and_bottom_sections
from podium.engine.context.run_context import RunContext
from podium.engine.context.subsampling import sample_units
from podium.engine.ensemble.objective import make_objective
from podium.engine.search.leaderboard import TrialRecord
from podium.engine.search.selection import Ensemble
from podium.engine.training.encoding import encode_fold
from podium.engine.training.fold_job import FoldModel
from podium.engine.training.parity import create_fold_runtime
from podium.expressions import evaluate
from podium.precision import Shifted
from podium.results import Section

MIN_ROWS = 60
MAX_ROWS = 2000
MAX_FEATURES = 400
MAX_REPORTED_GROUPS = 20


def compute_importance(
    context: RunContext, ensemble: Ensemble, records: Mapping[str, TrialRecord], timeout_seconds: float
) -> list[Section]:
    """Return the report's permutation importance, or [] if no member fits in `timeout_seconds`.

    Args:
        context: Its store has the fold models.
        ensemble: Its members are considered in order of descending weight.
        records: All trials by key. A stack is described by its first level, which reads the task's features.
        timeout_seconds: The time limit, which determines the row count.
    """
    members = sorted(ensemble.members, key=lambda record: -ensemble.blend.weights[record.trial.key])
    while member_keys := members[0].stage.member_keys:
        members = [records[key] for key in member_keys]
    for record in members:
        fold = record.folds[0]
        examples = record.stage.known.examples
        model = context.store.get(record.trial.get_model_key(fold))
        feature_count = len(model.feature_indexes)
        row_count = (
            (timeout_seconds - record.cost.load_seconds)
            / (feature_count + 1)
            / (record.cost.row_seconds + 1e-6)
        )
        if 0 < feature_count <= MAX_FEATURES and row_count >= max(MIN_ROWS, 10 * examples.fan_out):
            unit_count = int(min(row_count, MAX_ROWS) / max(examples.fan_out, 1)) + 1
            rows = sample_units(examples, context.split.folds[fold].valid, unit_count)
            return _permute_features(context, record, model, rows)
    return []


def _permute_features(
    context: RunContext, record: TrialRecord, model: FoldModel, rows: Array
) -> list[Section]:
    examples = record.stage.known.examples
    result = record.results[record.folds[0]]
    encoded = encode_fold(context, record.trial.stage_key, result.fold, result.limits)
    x = encoded.valid[np.searchsorted(context.split.folds[result.fold].valid, rows)][:, model.feature_indexes]
    feed = examples.feed(rows) | {"$x": np.ascontiguousarray(x)}
    runtime = create_fold_runtime(model, feed, result.parity_predictions)
    loss = make_objective(examples, rows)

    def predict_scores(matrix: Array) -> Array:
        return runtime(feed | {"$x": np.ascontiguousarray(matrix)})["scores"][:, : examples.width]

    scores = predict_scores(x)
    groups = find_correlated_groups(x)
    shuffled = x[np.random.default_rng(0).permutation(len(rows))]
    losses = [
        loss(predict_scores(np.where(groups == group, shuffled, x))) for group in range(groups.max() + 1)
    ]
    importances = (pd.Series(losses) - loss(scores)).nlargest(MAX_REPORTED_GROUPS)
    # The report shows unshifted values, in float64 because a quantile of float32 maxima would overflow.
    values = x.astype(np.float64)
    formulas = context.store.get(model.formulas_key)
    for column, index in enumerate(model.feature_indexes):
        if isinstance(formula := formulas[index], Shifted):
            values[:, column] = evaluate(formula.original, take_rows(examples.columns, rows))
    features = [record.stage.known.features[index] for index in model.feature_indexes]
    names = [feature.name for feature in features]
    group_members = [np.flatnonzero(groups == group) for group in importances.index]
    labels = [names[first] + f" and {len(rest)} like it" * bool(rest) for first, *rest in group_members]
    importance_section = Section(
        "Permutation importance",
        f"The error added by shuffling a feature, for {record.name} on {len(scores):,} held-out rows. "
        "Correlated features are shuffled together.",
        pd.DataFrame({"feature": labels, "added error": importances.to_numpy()}),
        "bar",
    )
    # A category's codes have no order, so each group is represented by its first numeric feature.
    numeric = [[index for index in members if not features[index].levels] for members in group_members]
    numbers = pd.DataFrame({names[members[0]]: values[:, members[0]] for members in numeric if members})
    query = None if examples.query is None else examples.query[rows]
    return [importance_section, *build_top_and_bottom_sections(numbers, scores[:, -1], query)]
