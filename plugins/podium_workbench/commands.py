"""The workbench's commands. Libraries are imported inside them, so that `podium --help` answers at once."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import podium
from podium.cli import Seed, TaskPath, print_result
from podium.errors import InputError


def init_task(directory: Annotated[Path, Argument(help="A contest's download.")]) -> None:
    """Write a commented task.toml for a directory, with its side tables."""
    from podium_workbench.kaggle.task_file import write_task_file

    path = write_task_file(directory)
    print(f"{path.read_text(encoding='utf-8')}\nWrote {path}")


def check_task(task: TaskPath, seed: Seed = 0) -> None:
    """Look for leaks, duplicates, drift and invalid folds. Exits with 1 if it finds any."""
    findings_by_check = podium.check(task, seed=seed)
    for name, findings in findings_by_check.items():
        print(*(f"{name}: {finding}" for finding in findings or ["nothing found"]), sep="\n")
    raise Exit(any(findings_by_check.values()))


def score_submission(
    task: TaskPath,
    submission: Path,
    answers: Annotated[Path | None, Option(metavar="FILE", help="The test's ids and targets.")] = None,
) -> None:
    """Check a submission against the sample or the test, and grade it if the answers are known."""
    from podium.task import load_task
    from podium_workbench.submission_score import grade_submission, validate_submission

    loaded_task = load_task(task)
    print(validate_submission(loaded_task, submission))
    if answers:
        print("{}: {:.6g}".format(*grade_submission(loaded_task, submission, answers)))


def list_runs(
    directories: Annotated[
        list[Path] | None, Argument(help="Runs, or directories of them. By default, runs/.")
    ] = None,
    record: Annotated[
        float | None, Option(metavar="SCORE", help="Record one run's leaderboard score.")
    ] = None,
    compare: Annotated[bool, Option("--compare", help="Show how two runs differ.")] = False,
) -> None:
    """List runs, and how well their validation agrees with the leaderboard."""
    from podium_workbench import experiments

    results = experiments.find_runs(directories or [Path("runs")])
    if record is not None:
        experiments.record_leaderboard_score(results, record)
    print(
        *(experiments.format_comparison(results) if compare else experiments.format_runs(results)), sep="\n"
    )


def blend_runs(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Runs on the same folds.")],
    out: Annotated[Path, Option(metavar="RUN")] = Path("runs/blend"),
    oof: Annotated[list[Path] | None, Option(metavar="FILE", help="Another tool's out-of-fold file.")] = None,
    predictions: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Its predictions for the test.")
    ] = None,
    test: Annotated[Path | None, Option(metavar="FILE", help="By default, the first run's.")] = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="A name or MODULE:FUNCTION. By default, the first run's.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a finished run.")] = False,
) -> None:
    """Blend runs, and other tools' predictions, into a new run."""
    if len(oof or []) != len(predictions or []):
        raise InputError(
            f"Got {len(oof or [])} --oof and {len(predictions or [])} --predictions files. "
            "Give one --predictions file for each --oof file, in the same order."
        )
    others = list(zip(oof or [], predictions or [], strict=True))
    result = podium.blend(runs, out, others=others, test=test, metric=metric, overwrite=overwrite)
    for row in result.leaderboard:
        print(f"{row.weight:6.1%}  {row.name}")
    print_result(result)
    if result.latency_ms is None:
        print("Not every member can be served, so this is a submission only, with no bundle.")


def create_plugin(name: Annotated[str, Argument(help="Such as geo, for the package podium-geo.")]) -> None:
    """Write an installable plugin, with an operator, a validator, a model, a metric and their tests."""
    from podium_workbench.plugin_template import write_plugin

    directory = write_plugin(name, Path())
    print(f'Wrote {directory}. Next: pip install --editable "./{directory}[test]" && pytest {directory}')
