"""Seconds for features plus prediction, 48 steps of 10,000 hourly series: Podium's bundle, and MLForecast.

    python bench/speed/forecast.py [--peer-python PYTHON_WITH_MLFORECAST] [--trees 300]

Both read lags 1, 2, 3, 24, 48 and 72 and the series' code, with as many LightGBM trees of as many leaves, on
one thread, from history in memory to a DataFrame. MLForecast feeds its forecasts back as lags; Podium counts
the short lags from the origin, and also reads the lead. Run it on one core: `taskset -c 0`.
bench/README.md shows how to create the peer's environment.
"""

import argparse
import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnx
import pandas as pd

import podium

SERIES_COUNT = 10_000
HISTORY_LENGTH = 24 * 10
HORIZON = 48
LEAF_COUNT = 31
REPEATS = 3


def generate_hourly_series() -> pd.DataFrame:
    """Return log-normal series with daily seasonality and drift, in MLForecast's long format."""
    rng = np.random.default_rng(0)
    hours = np.arange(HISTORY_LENGTH)
    daily = np.sin(2 * np.pi * (hours / 24 + rng.random((SERIES_COUNT, 1))))
    drift = rng.normal(0, 0.02, (SERIES_COUNT, HISTORY_LENGTH)).cumsum(axis=1)
    values = rng.lognormal(4, 1, (SERIES_COUNT, 1)) * np.exp(
        0.5 * daily + drift + rng.normal(0, 0.1, drift.shape)
    )
    names = np.array([f"s{index}" for index in range(SERIES_COUNT)]).repeat(HISTORY_LENGTH)
    times = np.tile(pd.date_range("2024-01-01", periods=HISTORY_LENGTH, freq="h"), SERIES_COUNT)
    return pd.DataFrame({"unique_id": names, "ds": times, "y": values.ravel()})


def time_podium(history: pd.DataFrame, tree_count: int, directory: Path) -> tuple[int, float]:
    """Fit `history`, and return the tree count after early stopping and the seconds for one prediction."""
    settings = {
        "rounds": tree_count,
        "num_leaves": LEAF_COUNT,
        "learning_rate": 0.03,
        "feature_fraction": 1.0,
    }
    task = podium.Task(
        kind="forecast",
        train=history,
        series="unique_id",
        time="ds",
        target="y",
        metric="mae",
        horizon=HORIZON,
        features=["lags"],
        lookback=72,
        max_examples=50_000,
        models=["global_lightgbm"],
        settings={"global_lightgbm": settings},
        trials=1,
        folds=2,
    )
    podium.run(task, budget=600, out=directory, cores=1, quiet=True)
    nodes = onnx.load(directory / "model" / "model.onnx").graph.node
    exported_tree_count = sum(
        len(field.ints) for node in nodes for field in node.attribute if field.name == "tree_roots"
    )
    bundle = podium.load(directory, threads=1)
    rows = pd.read_csv(directory / "submission.csv", parse_dates=["ds"])
    return exported_tree_count, min(timeit.repeat(lambda: bundle.predict(rows), number=1, repeat=REPEATS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python")
    parser.add_argument("--trees", type=int, default=300)
    arguments = parser.parse_args()
    history = generate_hourly_series()
    with tempfile.TemporaryDirectory() as temporary_directory:
        tree_count, seconds = time_podium(history, arguments.trees, Path(temporary_directory, "run"))
        print(f"Podium      {seconds:6.2f} s   {tree_count} trees")
        if arguments.peer_python:
            history.to_parquet(path := Path(temporary_directory, "history.parquet"))
            script = Path(__file__).with_name("forecast_mlforecast.py")
            command = [
                arguments.peer_python,
                script,
                path,
                *map(str, (tree_count, LEAF_COUNT, HORIZON, REPEATS)),
            ]
            peer_seconds = float(subprocess.check_output(command))
            print(f"MLForecast  {peer_seconds:6.2f} s   {peer_seconds / seconds:.2f} times as long")


if __name__ == "__main__":
    main()
