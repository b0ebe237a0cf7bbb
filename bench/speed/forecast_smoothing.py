"""Compare Podium's exponential smoothing and Theta with statsforecast's, in accuracy and CPU time.

    python bench/speed/forecast_smoothing.py HISTORY.parquet --peer-python PYTHON_WITH_STATSFORECAST

The file has the columns `series` and `value` of positive seasonal series, in time order. The last values of
each series are held out. statsforecast needs pandas 2, so the peer runs this script in its own environment.
"""

import argparse
import json
import subprocess
import sys
import time

import numpy as np
import pandas as pd


def forecast_with_podium(values: np.ndarray, season: int, horizon: int) -> np.ndarray:
    """Return [2, horizon] forecasts: smoothing at the Box-Cox power 0.5, and Theta at 0."""
    from podium_forecast.features import smoothing_kernels as kernels

    histories = np.array([np.sqrt(values), np.log(values)])
    states = kernels.fit_states(histories, season, kernels.ETS_OPTIONS["robust"], kernels.THETA_RATES)
    roots, logs = (kernels.forecast_states(states, np.full(horizon, x), np.arange(horizon)) for x in (0, 1))
    return np.array([roots[0] ** 2, np.exp(logs[1])])


def forecast_with_statsforecast(values: np.ndarray, season: int, horizon: int) -> np.ndarray:
    """Return the [2, horizon] forecasts of AutoETS and Theta."""
    from statsforecast.models import AutoETS, Theta

    return np.array([model(season).forecast(values, horizon)["mean"] for model in (AutoETS, Theta)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("history")
    parser.add_argument("--peer-python", help="without it, print statsforecast's forecasts as JSON")
    parser.add_argument("--season", type=int, default=12)
    parser.add_argument("--horizon", type=int, default=18)
    parser.add_argument("--series-count", type=int, default=100)
    arguments = parser.parse_args()
    season, horizon = arguments.season, arguments.horizon
    series = [rows.to_numpy(float) for _, rows in pd.read_parquet(arguments.history).groupby("series").value]
    series = series[:: max(len(series) // arguments.series_count, 1)]
    forecast = forecast_with_podium if arguments.peer_python else forecast_with_statsforecast
    forecast(series[0], season, horizon)
    start_time = time.process_time()
    result = (
        [forecast(x[:-horizon], season, horizon).tolist() for x in series],
        time.process_time() - start_time,
    )
    if not arguments.peer_python:
        print(json.dumps(result))
        return
    peer_command = [arguments.peer_python, *sys.argv, "--peer-python="]
    results = {"Podium": result, "statsforecast": json.loads(subprocess.check_output(peer_command))}
    scales = np.array([abs(x[season:-horizon] - x[: -season - horizon]).mean() for x in series])[
        :, None, None
    ]
    truth = np.array([x[-horizon:] for x in series])[:, None]
    for name, (forecasts, seconds) in results.items():
        ets, theta = (abs(forecasts - truth) / scales).mean(axis=(0, 2))
        print(f"{name:14} MASE {ets:.3f} (ETS), {theta:.3f} (Theta), {seconds:.3f} CPU-seconds")


if __name__ == "__main__":
    main()
