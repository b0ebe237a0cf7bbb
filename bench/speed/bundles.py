"""Size, time for one row and batch gain of finished runs, against plain onnxruntime on their model.onnx.

    python bench/speed/bundles.py TASKS RUN [RUN ...]

Each RUN directory is named after its task in TASKS, or is given as RUN:TASK. Only the graph is timed, on one
thread and in CPU seconds, with the task's test rows. Lone rows differ from call to call.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import podium
from podium.arrays import Rows, count_rows, take_rows
from podium.bundle import build_request
from podium.bundle.runtime import OnnxRuntime, Runtime, compile_eagerly
from podium.bundle.storage import GRAPH_FILENAME
from podium.task import load_task

BATCH_ROWS, LONE_ROWS = 1024, 40


def measure_median_seconds(runtime: Runtime, feeds: list[Rows]) -> float:
    """Return the median time of `runtime` on `feeds`, of which the first only warms it up."""
    durations = []
    for feed in feeds:
        start_time = time.thread_time()
        runtime(feed)
        durations.append(time.thread_time() - start_time)
    return float(np.median(durations[1:]))


def measure_run(directory: Path, task_directory: Path) -> float:
    """Print the figures of the run in `directory`, trained on `task_directory`, and return its batch gain."""
    with compile_eagerly():
        bundle = podium.load(directory, threads=1)
    task = load_task(task_directory, bundle.registry)
    frame = bundle.registry.get("domains", task.kind).test_rows(task)
    batch = build_request(bundle.manifest, frame[:BATCH_ROWS])
    for step in bundle.steps:
        batch = step.prepare(batch)
    rows = [take_rows(batch, slice(index, index + 1)) for index in range(min(LONE_ROWS, count_rows(batch)))]
    runtimes = (bundle.runtime, OnnxRuntime(bundle.folder / GRAPH_FILENAME))
    lone, peer_lone = (1e3 * measure_median_seconds(runtime, rows) for runtime in runtimes)
    seconds, peer_seconds = (measure_median_seconds(runtime, [batch] * 2) for runtime in runtimes)
    error = max(
        np.abs(runtimes[0](feed)["prediction"] - runtimes[1](feed)["prediction"]).max() for feed in rows[:10]
    )
    megabytes = sum(path.stat().st_size for path in bundle.folder.rglob("*") if path.is_file()) / 1e6
    print(
        f"{task_directory.name:<18}{megabytes:6.1f} MB  "
        f"lone row {lone:5.2f} ms (onnxruntime {peer_lone:5.2f})  "
        f"batch {1e6 * seconds / count_rows(batch):6.1f} us a row ({peer_seconds / seconds:4.1f}x)  "
        f"difference {error:.0e}",
        flush=True,
    )
    return peer_seconds / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("runs", nargs="+")
    options = parser.parse_args()
    gains = []
    for run in options.runs:
        directory, _, name = run.partition(":")
        gains.append(measure_run(Path(directory), options.tasks / (name or Path(directory).name)))
    print(f"Geometric mean of the batch gains: {np.exp(np.log(gains).mean()):.2f}")


if __name__ == "__main__":
    main()
