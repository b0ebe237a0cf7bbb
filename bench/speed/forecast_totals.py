"""Compare MinT and bottom-up reconciliation with unreconciled forecasts, on the last steps of `train`.

    python bench/speed/forecast_totals.py TASK_DIRECTORY TOTALS [--steps 14] [--keys JSON]

TOTALS is the task key `totals` as JSON, such as '[[], "shop"]'. The task must have one target and no
`origin`. One run gives the base forecasts of all three methods.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import podium
from podium.reading import read_table
from podium.task import load_task
from podium_forecast.features.step import ForecastStep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task_directory", type=Path)
    parser.add_argument("totals", type=json.loads)
    parser.add_argument("--steps", type=int, default=14, help="the number of steps to hold out")
    parser.add_argument("--keys", type=json.loads, default={}, help="further task keys, as JSON")
    arguments = parser.parse_args()
    task = load_task(arguments.task_directory)
    history = read_table(task.train).astype(dict.fromkeys(task.series, str))
    times = pd.DataFrame({task.time: history[task.time].drop_duplicates().sort_values()[-arguments.steps :]})
    is_held_out = history[task.time].isin(times[task.time])
    answers = history[is_held_out]
    covariates = answers[answers.columns.intersection(read_table(task.test).columns)]
    keys = {"train": history[~is_held_out], "test": covariates, "id": None, "totals": arguments.totals}
    with tempfile.TemporaryDirectory() as directory:
        podium.run(task.with_keys(**keys | arguments.keys), 3600, directory, cores=1, quiet=True)
        bundle = podium.load(directory)
        step, *other_steps = bundle.steps
        hierarchy = step.hierarchy
        nodes = pd.DataFrame(step.store.get_key_columns(hierarchy.series))
        rows = nodes.merge(times, "cross").merge(answers, "left", [*task.series, task.time])
        # A series without a row sold nothing.
        members = (
            rows[task.target[0]]
            .astype(float)
            .fillna(0)
            .to_numpy()
            .reshape(len(nodes), -1)[: hierarchy.member_count]
        )
        truth = np.vstack([members, hierarchy.summation @ members])
        methods = {
            "unreconciled": ForecastStep(step.store, step.with_sequences),
            "bottom_up": replace(step, covariance=None),
            "mint": step,
        }
        for name, method in methods.items():
            forecasts = replace(bundle, steps=[method, *other_steps]).predict(rows[covariates.columns])
            errors = forecasts[task.target[0]].to_numpy().reshape(truth.shape) - truth
            parts = np.split(np.sqrt((errors**2).mean(axis=1)), [hierarchy.member_count])
            print(
                f"{name}: mean RMSE of the series {parts[0].mean():.5g}, of the totals {parts[1].mean():.5g}"
            )


if __name__ == "__main__":
    main()
