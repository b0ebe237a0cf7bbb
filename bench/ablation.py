"""ablation.py RUN...: the contribution of each component, from the saved trials of finished runs.

The blend is selected again without a component's trials, and its out-of-fold error is divided by that of the
blend of all trials. The time that the component took is not given to the others.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from podium.engine.artifacts.run_directory import WORK_DIRECTORY
from podium.engine.context.feature_stage import FIRST_STAGE_KEY
from podium.engine.context.job_store import JobStore
from podium.engine.context.run_context import SPLIT_KEY
from podium.engine.ensemble.objective import make_objective
from podium.engine.ensemble.weights import fit_greedy_weights
from podium.engine.search.leaderboard import Leaderboard, TrialRecord
from podium.engine.training.trial import RESULT_KEY_PREFIX


def load_leaderboard(run_directory: Path) -> Leaderboard:
    """Rebuild the leaderboard from the jobs saved in `run_directory`."""
    store = JobStore(next((run_directory / WORK_DIRECTORY).glob(f"*/{FIRST_STAGE_KEY}")).parent)
    leaderboard = Leaderboard(store.get(FIRST_STAGE_KEY).known.examples, store.get(SPLIT_KEY))
    for result in map(store.get, store.list_keys(RESULT_KEY_PREFIX)):
        record = leaderboard.add_trial(result.trial, store.get_cached(result.trial.stage_key))
        leaderboard.add_result(record, result)
    return leaderboard


def compute_blend_error(leaderboard: Leaderboard, records: list[TrialRecord], steps: int = 30) -> float:
    """Return the out-of-fold error of a greedy blend of `records` after `steps`, or NaN without records."""
    if not records:
        return np.nan
    examples = leaderboard.examples
    split = leaderboard.split
    rows = split.exclude_audit_rows(split.validated)
    predictions = np.stack([record.predictions[:, : examples.width] for record in records])
    weights = fit_greedy_weights(predictions[:, rows], make_objective(examples, rows), steps)
    return examples.metric.compute_error(
        leaderboard.compute_score(np.tensordot(weights, predictions, 1), split.validated)
    )


def compute_error_ratios(leaderboard: Leaderboard) -> dict[str, float]:
    """Return, by component, the blend's error without it divided by the error with all of `leaderboard`."""
    done = leaderboard.get_trials("done")
    basic = [record for record in done if record.stage.name == "basic"]
    errors = {
        "all but the first LightGBM": compute_blend_error(leaderboard, done[:1]),
        "blending": compute_blend_error(leaderboard, done, steps=1),
        "searched features and crosses": compute_blend_error(leaderboard, basic),
    }
    for model in sorted({record.trial.model for record in done}):
        errors[model] = compute_blend_error(
            leaderboard, [record for record in done if record.trial.model != model]
        )
    full_error = compute_blend_error(leaderboard, done)
    return {component: error / full_error for component, error in errors.items()}


if __name__ == "__main__":
    table = pd.DataFrame(
        {run.name: compute_error_ratios(load_leaderboard(run)) for run in map(Path, sys.argv[1:])}
    )
    table["geometric mean"] = np.exp(np.log(table.fillna(1)).mean(axis=1))
    print(table.rename_axis("without").to_string(float_format="{:.3f}".format))
