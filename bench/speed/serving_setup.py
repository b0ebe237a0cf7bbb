"""Shared by the serving benchmarks: a LightGBM model in both formats, its requests, and CPU pinning."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import podium
from podium.arrays import Array, Rows, count_rows, take_rows
from podium.bundle.storage import read_manifest, save_state
from podium.expressions import Column
from podium.manifest import Answer, Input, Manifest, Tensor
from podium.onnx_graph import Graph
from podium_serve.wire.messages import InferResponse
from podium_serve.wire.signature import Signature, read_response

COLUMNS = [f"column_{index}" for index in range(14)]
CORES = sorted(os.sched_getaffinity(0))


def generate_rows(count: int, seed: int) -> Array:
    """Return [`count`, columns] values that float32 holds exactly, so that both servers get equal inputs."""
    return np.random.default_rng(seed).normal(size=(count, len(COLUMNS))).astype(np.float32).astype(float)


def build_model(directory: Path, tree_count: int, seed: int = 0) -> Path:
    """Write a bundle to `directory`, with its trees as model.bst and its predictions as answers.npy."""
    if directory.exists():
        return directory
    import lightgbm

    from podium_models.trees.lightgbm import TrainedLightGBM

    x = generate_rows(4000, seed=2 + seed)
    y = np.sin(x).sum(axis=1) + x[:, 0] * x[:, 1] + np.random.default_rng(seed).normal(size=len(x))
    settings = {"learning_rate": 0.02, "max_bin": 63, "num_threads": 1, "verbose": -1}
    booster = lightgbm.train(settings, lightgbm.Dataset(x, y), tree_count)
    graph = Graph(dict(zip(COLUMNS, x.T, strict=True)))
    scores = (
        TrainedLightGBM(booster, tree_count).export().emit(graph, graph.matrix(list(map(Column, COLUMNS))))
    )
    model = graph.finish({"prediction": (graph.op("Reshape", scores, [-1]), y)})
    manifest = Manifest(
        podium_version=podium.__version__,
        kind="table",
        metric="rmse",
        classes=[],
        inputs=[Input(name=name, role="number") for name in COLUMNS],
        graph_inputs=[Tensor(name=name, dtype="float64", shape=[-1]) for name in COLUMNS],
        outputs=[Tensor(name="prediction", dtype="float64", shape=[-1])],
        steps=[],
        answer=Answer(id=None, columns=["y"]),
        batch_rows=4096,
    )
    directory.mkdir(parents=True)
    save_state(directory, manifest, [])
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    booster.save_model(directory / "model.bst")
    np.save(directory / "answers.npy", booster.predict(generate_rows(512, 1), num_threads=1))
    return directory


def build_row_requests(bundle: Path, name: str, rows: Rows | None = None) -> list[bytes]:
    """Return a serialized request to model `name` for each of `rows`: by default, those of answers.npy."""
    rows = rows or dict(zip(COLUMNS, generate_rows(512, 1).T, strict=True))
    signature = Signature(read_manifest(bundle))
    messages = []
    for row in range(count_rows(rows)):
        request = signature.write_request(take_rows(rows, slice(row, row + 1)))
        request.model_name = name
        messages.append(request.SerializeToString())
    return messages


def read_prediction(reply: bytes) -> float:
    """Return the single value in a serialized `reply`."""
    return next(iter(read_response(InferResponse.FromString(reply)).values())).item()


def parse_port(address: str) -> int:
    """Return the port of a host:port `address`."""
    return int(address.rpartition(":")[2])


@contextmanager
def pin_to_core(core_index: int) -> Iterator[None]:
    """Pin this thread, and the processes that it starts, to the first (0) or last (-1) allowed core."""
    original_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {CORES[core_index]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, original_cores)
