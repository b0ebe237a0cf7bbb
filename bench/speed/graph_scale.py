"""A run on a generated graph of a million nodes and ten million edges: its time, memory and accuracy.

python bench/speed/graph_scale.py [--nodes 1000000] [--budget 180]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from footprint import measure_run

CLASS_COUNT = 5
FEATURE_COUNT = 16
EDGES_PER_NODE = 10
LABELED_FRACTION = 0.2
TASK_TOML = """kind = "graph"
train = "train.parquet"
test = "test.parquet"
id = "node"
target = "label"
metric = "accuracy"
edges = "edges.parquet"
nodes = "nodes.parquet"
"""


def write_task(directory: Path, node_count: int) -> np.ndarray:
    """Write a task in which 25% of edges are forced within a class, and return the test labels."""
    rng = np.random.default_rng(0)
    nodes = np.arange(node_count)
    label = nodes % CLASS_COUNT
    source = rng.integers(node_count, size=EDGES_PER_NODE * node_count)
    target = (rng.random(len(source)) ** 2 * node_count).astype(int)
    target = (
        np.where(rng.random(len(source)) < 0.25, target - label[target] + label[source], target) % node_count
    )
    pd.DataFrame({"source": source, "target": target}).to_parquet(directory / "edges.parquet")
    features = (
        rng.normal(size=(node_count, FEATURE_COUNT))
        + 0.3 * rng.normal(size=(CLASS_COUNT, FEATURE_COUNT))[label]
    )
    pd.DataFrame(features, dtype="float32").add_prefix("f").assign(node=nodes).to_parquet(
        directory / "nodes.parquet"
    )
    is_labeled = rng.random(node_count) < LABELED_FRACTION
    pd.DataFrame({"node": nodes, "label": label})[is_labeled].to_parquet(
        directory / "train.parquet", index=False
    )
    pd.DataFrame({"node": nodes[~is_labeled]}).to_parquet(directory / "test.parquet")
    (directory / "task.toml").write_text(TASK_TOML)
    return label[~is_labeled]


def benchmark_scale(directory: Path, node_count: int, budget: float) -> None:
    """Print the time, memory and accuracy of a run of `budget` seconds on `node_count` nodes."""
    answers = write_task(directory, node_count)
    run_directory = directory / "run"
    footprint = measure_run(directory, "--budget", budget, "--out", run_directory)
    accuracy = (pd.read_csv(run_directory / "submission.csv")["label"] == answers).mean()
    print(f"{footprint}, accuracy {accuracy:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--budget", type=float, default=180)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_scale(Path(temporary_directory), options.nodes, options.budget)
