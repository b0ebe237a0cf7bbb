"""The experiment log. It is read from the run directories, so moving or deleting one is safe."""

import json
import math
from collections.abc import Iterable, Iterator
from itertools import combinations
from pathlib import Path

import pandas as pd

from podium.arrays import compute_digest
from podium.atomic_write import write_atomically
from podium.errors import InputError
from podium.results import Result

SCORES_FILENAME = "leaderboard.json"
MIN_RUNS_TO_CORRELATE = 3
MAX_LISTED_FEATURES = 15


def find_runs(directories: Iterable[Path]) -> list[Result]:
    """Return the runs that are, or are directly inside, `directories`; within each, the oldest first.

    Raises:
        InputError: A directory has no finished run.
    """
    runs = []
    for directory in directories:
        result_paths = [*directory.glob("result.json")] or [*directory.glob("*/result.json")]
        if not result_paths:
            raise InputError(f"{directory} holds no finished run. Name a run, or a directory of runs.")
        runs += [
            Result.read(path.parent) for path in sorted(result_paths, key=lambda path: path.stat().st_mtime)
        ]
    return runs


def record_leaderboard_score(runs: list[Result], score: float) -> None:
    """Store a contest's leaderboard score for a run's current submission.

    Args:
        runs: Exactly one run.
        score: A finite score.
    """
    if len(runs) != 1 or not math.isfinite(score):
        raise InputError(
            f"--record takes one run and a finite score, got {len(runs)} runs and {score}. "
            "Use: podium runs RUN --record 0.81"
        )
    with write_atomically(runs[0].folder / SCORES_FILENAME) as temporary_path:
        scores = _read_scores(runs[0]) | {_hash_submission(runs[0]): score}
        temporary_path.write_text(json.dumps(scores, indent=1), encoding="utf-8")


def read_leaderboard_score(run: Result) -> float:
    """Return the score recorded for the current submission of `run`, or NaN."""
    return _read_scores(run).get(_hash_submission(run), math.nan)


def _read_scores(run: Result) -> dict[str, float]:
    path = run.folder / SCORES_FILENAME
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}. Delete it, and record the score again.") from error


def _hash_submission(run: Result) -> str:
    if not (path := run.folder / "submission.csv").exists():
        raise InputError(
            f"{run.folder} has no submission.csv to record a score for. Run a task with a `test`."
        )
    return compute_digest(path.read_bytes())


def format_runs(runs: list[Result]) -> Iterator[str]:
    """Yield a table of `runs` and, for each metric, how well validation agrees with the leaderboard."""
    table = pd.DataFrame(
        {
            "run": str(run.folder),
            "data": run.data_hash[:8],
            "metric": run.metric,
            "validation": run.validation_score,
            "out of fold": run.out_of_fold_score,
            "leaderboard": read_leaderboard_score(run)
            if (run.folder / SCORES_FILENAME).exists()
            else math.nan,
            "features": len(run.features),
            "members": sum(row.weight > 0 for row in run.leaderboard),
            "seed": run.seed,
            "seconds": round(run.seconds),
        }
        for run in runs
    )
    yield table.to_string(index=False, na_rep="", float_format="{:.5g}".format)
    for metric, scored_runs in table.dropna(subset="leaderboard").groupby("metric"):
        yield _format_agreement(metric, scored_runs["validation"], scored_runs["leaderboard"])


def _format_agreement(metric: str, validation: pd.Series, leaderboard: pd.Series) -> str:
    gap = (leaderboard - validation).mean()
    line = f"{metric}: the leaderboard differs from validation by {gap:+.4g} on average."
    pairs = combinations(zip(validation, leaderboard, strict=True), 2)
    if is_concordant := [(a - b) * (x - y) > 0 for (a, x), (b, y) in pairs if a != b and x != y]:
        line += f" They order {sum(is_concordant)} of {len(is_concordant)} pairs of runs alike."
    if is_concordant and len(validation) >= MIN_RUNS_TO_CORRELATE:
        line += f" Their correlation is {validation.corr(leaderboard):.2f}."
    return line


def format_comparison(runs: list[Result]) -> Iterator[str]:
    """Yield the table of two `runs`, and then the settings, members and features in which they differ."""
    if len(runs) != 2:
        raise InputError(f"--compare takes two runs, got {len(runs)}. Name two run directories.")
    yield from format_runs(runs)
    first, second = (_collect_settings(run) for run in runs)
    for key in first | second:
        if first.get(key) != second.get(key):
            yield f"{key}: {first.get(key, '(none)')} -> {second.get(key, '(none)')}"
    for run, other in (runs, runs[::-1]):
        other_features = set(other.features)
        if unique_features := [name for name in run.features if name not in other_features]:
            ellipsis = ", ..." * (len(unique_features) > MAX_LISTED_FEATURES)
            names = ", ".join(unique_features[:MAX_LISTED_FEATURES])
            yield f"{len(unique_features)} features only in {run.folder}: {names}{ellipsis}"


def _collect_settings(run: Result) -> dict[str, object]:
    members = {
        f"member {row.name}": f"{row.weight:.0%} {row.settings}" for row in run.leaderboard if row.weight
    }
    return {**run.task, "budget": run.budget, "validator": run.validator, "blend": run.blend, **members}
