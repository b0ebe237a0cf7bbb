"""Nanoseconds per tree and row for Podium's kernels, onnxruntime and peers, on the same LightGBM models.

    python bench/speed/trees.py [--trees 500] [--onedal PYTHON] [--tl2cgen PYTHON] [--ydf PYTHON]

Everything runs on one thread and is timed in CPU seconds, call overhead included. A tenth of the values are
missing. Lone rows differ from call to call. Each peer's interpreter needs lightgbm, pandas, scikit-learn and
its own package: scikit-learn-intelex for daal4py, tl2cgen with treelite==4.1.2 and gcc, or ydf.
"""

import argparse
import platform
import subprocess
import tempfile
from pathlib import Path

import lightgbm
import numpy as np
import onnx
from trees_peers import measure_seconds

from podium.bundle.runtime import create_session
from podium.compiled.runtime import CompiledRuntime
from podium.onnx_graph import Graph
from podium.trees import Forest
from podium_models.trees.lightgbm_booster import _parse_trees as parse_lightgbm_trees

FEATURE_COUNT, TRAIN_ROWS, BATCH_ROWS, LONE_ROWS = 30, 10_000, 4096, 300
ROUNDS = 3
CASES = [(31, 1), (63, 1), (255, 1), (31, 5)]
"""Leaves per tree, and scores per row."""
PEERS = ("onedal", "tl2cgen", "ydf")


def get_processor_name() -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def generate_data(row_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, FEATURE_COUNT)).astype(np.float32).astype(np.float64)
    y = np.sin(2 * x[:, :10]).sum(axis=1) + (x[:, 10:20] * x[:, 20:]).sum(axis=1) + rng.normal(size=row_count)
    x[rng.random(x.shape) < 0.1] = np.nan
    return x, y


def train_booster(leaf_count: int, width: int, tree_count: int) -> lightgbm.Booster:
    x, y = generate_data(TRAIN_ROWS, seed=0)
    settings = {"num_leaves": leaf_count, "min_data_in_leaf": 5, "feature_fraction": 0.3, "num_threads": 1}
    if width > 1:
        y = y.argsort().argsort() * width // len(y)
        settings |= {"objective": "multiclass", "num_class": width}
    return lightgbm.train(settings | {"verbose": -1}, lightgbm.Dataset(x, y), tree_count // width)


def export_model(booster: lightgbm.Booster, width: int, x: np.ndarray) -> onnx.ModelProto:
    graph = Graph({"x": x})
    scores = Forest(parse_lightgbm_trees(booster.model_to_string(), width), width).emit(
        graph, graph.input("x")
    )
    return graph.finish({"scores": (scores, np.zeros((1, width)))})


def measure_runtime(runtime, x: np.ndarray) -> np.ndarray:
    """Return seconds per row in a batch, and for a lone row."""
    rows = [{"x": x[index : index + 1]} for index in range(LONE_ROWS)]
    batch_seconds = measure_seconds(lambda: runtime({"x": x}))
    lone_seconds = measure_seconds(lambda: [runtime(row) for row in rows])
    return np.array([batch_seconds / len(x), lone_seconds / len(rows)])


def compare_runtimes(leaf_count: int, width: int, arguments: argparse.Namespace, directory: Path) -> None:
    booster, (x, _) = train_booster(leaf_count, width, arguments.trees), generate_data(BATCH_ROWS, seed=1)
    model, scale = export_model(booster, width, x), 1e9 / booster.num_trees()
    session = create_session(model.SerializeToString())
    runtime = CompiledRuntime(model, create_session)
    error = np.abs(runtime({"x": x})["scores"] - session.run(None, {"x": x})[0]).max()
    print(
        f"\n{booster.num_trees()} trees, {leaf_count} leaves, {width} scores; largest difference {error:.0e}"
    )
    # The runtimes alternate, so that other load on the machine affects both alike.
    runtimes = (runtime, lambda feed: session.run(None, feed))
    timings = [[measure_runtime(timed, x) for timed in runtimes] for _ in range(ROUNDS)]
    (batch, lone), (peer_batch, peer_lone) = np.min(timings, axis=0) * scale
    print(f"  Podium       batch {batch:6.1f} ns          lone row {lone:6.1f} ns")
    print(
        f"  onnxruntime  batch {peer_batch:6.1f} ns ({peer_batch / batch:4.1f}x)"
        f"  lone row {peer_lone:6.1f} ns ({peer_lone / lone:4.1f}x)",
        flush=True,
    )
    booster.save_model(directory / "model.txt")
    np.save(directory / "x.npy", x)
    for peer in PEERS:
        if python := getattr(arguments, peer):
            command = [python, Path(__file__).with_name("trees_peers.py"), peer, directory]
            peer_batch = float(subprocess.check_output(command).split()[-1]) * scale
            print(f"  {peer:12} batch {peer_batch:6.1f} ns ({peer_batch / batch:4.1f}x)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", type=int, default=500)
    for peer in PEERS:
        parser.add_argument(f"--{peer}", metavar="PYTHON")
    arguments = parser.parse_args()
    print(get_processor_name())
    with tempfile.TemporaryDirectory() as directory:
        for leaf_count, width in CASES:
            compare_runtimes(leaf_count, width, arguments, Path(directory))


if __name__ == "__main__":
    main()
