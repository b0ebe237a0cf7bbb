"""Each kind's time through the command line, Python, gRPC and REST, at a typical size and ten times that.

    python bench/speed/sweep.py [KIND...] [--scales 1 10] [--keep DIRECTORY] [--jobs 2]

A run is one short trial (`SHORT_TRIAL_SETTINGS`) on three folds and one core, with no feature search, so the
clock does not set its work. "fitting" is the part of it inside the model. --jobs runs train at the same time.
Scoring is then timed alone: the whole test in seconds, or one row in milliseconds. REST sends JSON, and its
time includes the conversions from and to DataFrames, as gRPC's does. A task that already has a run under
--keep is only scored. A task that fails is reported, and the others continue.
"""

import argparse
import http.client
import itertools
import json
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sweep_tasks import KINDS

import podium
from podium.arrays import concatenate_rows, iterate_batches
from podium.bundle import Bundle, build_request, build_submission
from podium.bundle.runtime import compile_eagerly
from podium_serve.client import ROWS_PER_CALL
from podium_serve.local import serving
from podium_serve.wire.tensors import get_datatype

FIXED_WORK_KEYS = {"trials": 1, "folds": 3, "exclude": ["search", "autocross"]}
SHORT_TRIAL_SETTINGS = {
    "lightgbm": {"learning_rate": 0.1, "rounds": 100},
    "global_lightgbm": {"learning_rate": 0.2, "rounds": 30},
    "listwise": {"epochs": 1},
    "gcn": {"members": 1, "depths": [2], "epochs": 16},
}


def format_toml(name: str, value: object, directory: Path) -> str:
    """Return `value` as TOML. A DataFrame is written to `directory` under `name`, and becomes its path."""
    if isinstance(value, dict):
        entries = (f"{key} = {format_toml(f'{name}-{key}', item, directory)}" for key, item in value.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, pd.DataFrame):
        value.to_parquet(directory / f"{name}.parquet", index=False)
        value = f"{name}.parquet"
    return json.dumps(value)


def measure_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """Return the median wall time of `repeats` calls of `function`."""
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return float(np.median(times))


def time_command(*arguments: object) -> float:
    """Return the wall time in seconds of the `podium` command with `arguments`."""
    command = [sys.executable, "-m", "podium", *map(str, arguments)]
    return measure_seconds(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL))


def predict_over_rest(
    connection: http.client.HTTPConnection, bundle: Bundle, test: pd.DataFrame
) -> pd.DataFrame:
    """Return the submission for `test` from the model "run" at `connection`, which serves `bundle`."""
    frame = bundle.read_rows(test)
    dtypes = {output.name: output.dtype for output in bundle.manifest.outputs}
    parts = []
    for rows in iterate_batches(build_request(bundle.manifest, frame), ROWS_PER_CALL):
        inputs = [
            {"name": name, "datatype": get_datatype(data.dtype), "shape": data.shape, "data": data.tolist()}
            for name, data in rows.items()
        ]
        connection.request("POST", "/v2/models/run/infer", json.dumps({"inputs": inputs}))
        response = json.load(connection.getresponse())
        if "error" in response:
            raise RuntimeError(f"The REST request failed: {response['error']}")
        parts.append(
            {
                output["name"]: np.array(output["data"], dtypes[output["name"]]).reshape(output["shape"])
                for output in response["outputs"]
            }
        )
    return build_submission(bundle.manifest, frame, concatenate_rows(parts), bundle.registry)


def time_training(kind: str, scale: int, directory: Path) -> dict[str, float]:
    """Write the task of `kind` at `scale` and its run to `directory`, and return the training times."""
    if (directory / "run/result.json").exists():
        return {}
    keys = KINDS[kind](np.random.default_rng(scale), scale) | FIXED_WORK_KEYS
    keys["settings"] = {name: SHORT_TRIAL_SETTINGS.get(name, {}) for name in keys.get("models", [])}
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "task.toml").write_text(
        "\n".join(f"{key} = {format_toml(key, value, directory)}" for key, value in keys.items())
    )
    options = ["--out", directory / "run", "--budget", 900, "--cores", 1, "--overwrite", "--quiet"]
    seconds = time_command("run", directory, *options)
    leaderboard = json.loads((directory / "run/result.json").read_text())["leaderboard"]
    return {"run": seconds, "fitting": sum(row["seconds"] or 0 for row in leaderboard)}


def time_scoring(directory: Path) -> dict[str, float]:
    """Return each interface's times for the task in `directory`, and check that their answers agree."""
    run_directory, test_path = directory / "run", directory / "test.parquet"
    times = {"predict": time_command("predict", run_directory, test_path, "--out", directory / "answers.csv")}
    test = pd.read_parquet(test_path)
    # The server loads the compiled runtime before its first request too.
    with compile_eagerly():
        bundle = podium.load(run_directory, threads=1)
    with (
        serving(run_directory, "--http-port", 0) as server,
        server.client() as client,
        closing(http.client.HTTPConnection(server.http_address)) as connection,
    ):
        interfaces = {
            "python": bundle.predict,
            "grpc": client.predict,
            "rest": partial(predict_over_rest, connection, bundle),
        }
        submissions = []
        for name, predict in interfaces.items():
            predict(test[:1])
            start_time = time.perf_counter()
            submissions.append(predict(test))
            times[name] = time.perf_counter() - start_time
            times[f"{name}_row_ms"] = 1000 * measure_seconds(partial(predict, test[:1]), 15)
            pd.testing.assert_frame_equal(submissions[-1], submissions[0], rtol=1e-4)
    return times


def report_times(kind: str, scale: int, measure: Callable[[], dict[str, float]]) -> bool:
    """Print the times from `measure` for `kind` at `scale`, or its error. Return False on an error."""
    try:
        times = measure()
    except Exception:
        print(f"{kind:10}{scale:3}  FAILED\n{traceback.format_exc()}", flush=True)
        return False
    columns = "".join(f"  {name} {value:.2f}" for name, value in times.items())
    print(f"{kind:10}{scale:3}{columns or '  kept'}", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", choices=list(KINDS))
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--keep", type=Path, help="a directory for the tasks and runs, to profile them")
    parser.add_argument("--jobs", type=int, default=2, help="the number of runs that train at the same time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        tasks = [
            (kind, scale, (options.keep or Path(temporary_directory)) / f"{kind}-{scale}")
            for scale, kind in itertools.product(sorted(options.scales), options.kinds or KINDS)
        ]
        # The largest first, so that the last runs end together.
        with ThreadPoolExecutor(options.jobs) as pool:
            trainings = {
                task: pool.submit(report_times, *task[:2], partial(time_training, *task))
                for task in reversed(tasks)
            }
        results = [
            trainings[task].result() and report_times(*task[:2], partial(time_scoring, task[2]))
            for task in tasks
        ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
