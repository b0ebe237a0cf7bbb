"""Run Podium, and optionally a peer, over a directory of tasks; grade both; print a table.

    python bench/run.py TASKS --grader grade.py --budget 60 [--only a,b] [--peer NAME --peer-python PYTHON]

The grader is called as `GRADER TASK_DIRECTORY SUBMISSION`, and prints one number. Run nothing else meanwhile.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import podium
from parity import has_serving_parity
from podium.reading import read_table
from podium.task import load_task

PEER_SCRIPT = Path(__file__).parent / "peers" / "single_table.py"


def parse_arguments() -> argparse.Namespace:
    """Return the options, with the unrecognized ones in `podium_options` for `podium run`."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", type=Path, help="a directory of task directories")
    parser.add_argument("--grader", type=Path, required=True)
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--only", default="*", help="comma-separated task names or patterns, such as 'ta_*'")
    parser.add_argument("--seeds", type=int, default=1, help="report the mean of this many runs")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    parser.add_argument("--peer", choices=["lightgbm", "flaml", "autogluon"])
    parser.add_argument(
        "--peer-python", default=sys.executable, help="the peer's interpreter: see bench/README.md"
    )
    parser.add_argument("--peer-budget", type=float, help="by default, Podium's")
    parser.add_argument(
        "--recorded", nargs=2, metavar=("CSV", "PEER"), help="compare with a peer's saved scores"
    )
    options, podium_options = parser.parse_known_args()
    options.podium_options = podium_options
    return options


def time_command(command: list[object]) -> float:
    """Run `command` and return its wall time in seconds."""
    start_time = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def grade_submission(grader: Path, task: Path, submission: Path) -> float:
    """Return the score that the script `grader` prints for `submission` on `task`."""
    return float(subprocess.check_output([sys.executable, grader, task, submission], text=True))


def run_podium(task: Path, seed: int, options: argparse.Namespace) -> dict[str, float]:
    """Run Podium on `task` with `seed`, and return its scores and timings."""
    output_directory = options.out / f"{task.name}-{seed}"
    with tempfile.TemporaryDirectory() as temporary_directory:
        # Run on a copy, so that the answers are not in a neighboring directory.
        task_copy = shutil.copytree(task, Path(temporary_directory) / task.name)
        command = [
            sys.executable,
            "-m",
            "podium",
            "run",
            task_copy,
            "--budget",
            options.budget,
            "--seed",
            seed,
        ]
        seconds = time_command([*command, "--out", output_directory, "--overwrite", *options.podium_options])
    result = json.loads((output_directory / "result.json").read_text())
    return {
        "score": grade_submission(options.grader, task, output_directory / "submission.csv"),
        "validation": result["validation_score"],
        "seconds": seconds,
        "predict_s": time_batch_prediction(task, output_directory),
        "bundle_mb": sum(path.stat().st_size for path in (output_directory / "model").rglob("*")) / 1e6,
        "row_ms": result["latency_ms"],
        "served": has_serving_parity(task, output_directory),
        "greater": result["greater_is_better"],
    }


def time_batch_prediction(task: Path, output_directory: Path) -> float:
    """Return the seconds that the bundle in `output_directory` takes on the in-memory test of `task`."""
    test = load_task(task).test
    assert test is not None
    bundle = podium.load(output_directory)
    frame = read_table(test)
    bundle.predict(frame.head(1))
    start_time = time.perf_counter()
    bundle.predict(frame)
    return time.perf_counter() - start_time


def run_peer(task: Path, options: argparse.Namespace) -> dict[str, float]:
    """Run `options.peer` on `task`, and return its score and timings."""
    output_directory = options.out / f"{task.name}-{options.peer}"
    seconds = time_command(
        [
            options.peer_python,
            PEER_SCRIPT,
            options.peer,
            task,
            options.peer_budget or options.budget,
            output_directory,
        ]
    )
    timings = json.loads((output_directory / "timings.json").read_text())
    measurements = {
        "score": grade_submission(options.grader, task, output_directory / "submission.csv"),
        "seconds": seconds,
        **timings,
    }
    return {f"peer_{name}": value for name, value in measurements.items()}


def read_recorded_score(path: Path, peer: str, task_name: str) -> float:
    """Return the score of `peer` on `task_name`, or NaN. The CSV file `path` names it "peer" or "system"."""
    scores = pd.read_csv(path).rename(columns={"system": "peer"})
    return scores.loc[(scores["task"] == task_name) & (scores["peer"] == peer), "score"].mean()


def benchmark_task(task: Path, options: argparse.Namespace) -> dict[str, float]:
    """Return Podium's mean results over seeds on `task`, with the peer's and their error ratio."""
    row = pd.DataFrame([run_podium(task, seed, options) for seed in range(options.seeds)]).mean().to_dict()
    if options.peer:
        row |= run_peer(task, options)
    elif options.recorded:
        row["peer_score"] = read_recorded_score(Path(options.recorded[0]), options.recorded[1], task.name)
    perfect_score = row.pop("greater")
    if "peer_score" in row:
        row["error_ratio"] = (perfect_score - row["score"]) / (perfect_score - row["peer_score"])
    return row


def main() -> None:
    options = parse_arguments()
    names = []
    for pattern in options.only.split(","):
        if not (paths := sorted(options.tasks.glob(f"{pattern}/task.toml"))):
            sys.exit(f"--only {pattern!r} matches no task in {options.tasks}.")
        names += [path.parent.name for path in paths]
    rows = {}
    for name in names:
        try:
            rows[name] = benchmark_task(options.tasks / name, options)
            print(name, {key: round(float(value), 5) for key, value in rows[name].items()}, file=sys.stderr)
        except subprocess.CalledProcessError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
    table = pd.DataFrame(rows).T
    print(table.to_string(float_format="{:.5g}".format))
    if "error_ratio" in table:
        ratios = table["error_ratio"].dropna()
        print(f"Geometric mean of the error ratios: {ratios.prod() ** (1 / max(len(ratios), 1)):.4f}")
        print(f"Ratios below 1: {(ratios < 1).sum()} of {len(ratios)}")
    sys.exit(len(rows) < len(names))


if __name__ == "__main__":
    main()
