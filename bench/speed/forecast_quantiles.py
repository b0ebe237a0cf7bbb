"""Run forecast tasks with deciles, and print each one's point score, WQL and coverage of the 80% interval.

    python bench/speed/forecast_quantiles.py GRADE_PY TASK_DIRECTORY... [--budget 180] [--keys JSON]

GRADE_PY is the benchmark's grader. A task whose metric is `mae` runs with `mase`, by which it is graded.
"""

import argparse
import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd

import podium
from podium.task import load_task
from podium_forecast.task import DECILES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("grader")
    parser.add_argument("task_directories", nargs="+", type=Path)
    parser.add_argument("--budget", type=float, default=180)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--keys", type=json.loads, default={}, help="further task keys, as JSON")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    arguments = parser.parse_args()
    grader = runpy.run_path(arguments.grader)
    for directory in arguments.task_directories:
        task = load_task(directory)
        metric = "mase" if task.metric == "mae" else task.metric
        task = task.with_keys(**{"metric": metric, "quantiles": DECILES} | arguments.keys)
        output_directory = arguments.out / directory.name
        podium.run(task, budget=arguments.budget, out=output_directory, cores=arguments.cores, quiet=True)
        submission = pd.read_csv(output_directory / "submission.csv")
        _, answers = grader["load_task"](directory)
        rows = grader["aligned"](submission, answers, task.id)
        is_covered = [
            answers[name].between(rows[f"{name}_q0.1"], rows[f"{name}_q0.9"])[answers[name].notna()]
            for name in task.target
        ]
        print(
            f"{directory.name}: {metric} {grader['grade'](directory, submission):.4f}, "
            f"WQL {grader['grade_wql'](directory, submission):.4f}, "
            f"coverage {np.concatenate(is_covered).mean():.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
