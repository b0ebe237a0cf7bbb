"""Backtest single members of a forecast task's ensemble, and print each one's score in each fold.

    python bench/speed/forecast_members.py TASK_DIRECTORY MODEL=SETTINGS... [--keys JSON]

SETTINGS is JSON, as in `global_lightgbm='{"loss": "poisson"}'`. All members use the same sliding windows.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

from podium.effort import Effort
from podium.features import encode_features
from podium.models import Data
from podium.registry import get_installed_registry
from podium.task import load_task
from podium_forecast.domain import ForecastDomain
from podium_forecast.operator import iterate_features
from podium_forecast.validators import SlidingWindows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task_directory", type=Path)
    parser.add_argument("members", nargs="+")
    parser.add_argument("--keys", type=json.loads, default={}, help="further task keys, as JSON")
    arguments = parser.parse_args()
    task = load_task(arguments.task_directory).with_keys(**arguments.keys)
    examples = ForecastDomain().load_examples(task, Effort())
    folds = SlidingWindows().split(examples, np.random.default_rng(0))
    for member in arguments.members:
        start_time = time.process_time()
        name, _, text = member.partition("=")
        model = get_installed_registry().get("models", name)
        settings = {**model.defaults, **json.loads(text or "{}")}
        features = [feature for feature in iterate_features(examples) if model.accepts(feature, settings)]
        scores = []
        for fold in folds:
            _, *matrices = encode_features(features, examples, fold.train, fold.valid)
            train, valid = (
                Data.from_examples(examples, features, x, rows)
                for x, rows in zip(matrices, (fold.train, fold.valid), strict=True)
            )
            trained = model.fit(train, valid, settings, Effort())
            scores.append(examples.judge(fold.valid)(trained.predict(valid)))
        print(
            f"{member}: {examples.metric.name} {np.mean(scores):.4f}, folds {np.round(scores, 4)}, "
            f"{time.process_time() - start_time:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
