"""Requests per second with 32 callers: `podium serve` and MLServer, on the same LightGBM model.

    python bench/speed/serving.py [--peer-python PYTHON]

bench/README.md shows how to create the peer's environment. Each server is pinned to the first
core, and the load generator to the last. Every request is one row: a tensor per column for Podium, and for
MLServer a single tensor, its fastest form. MLServer runs without logs and metrics, at each batching setting,
with and without its worker pool; its best is measured again for as long as Podium is, and keeps the
better of its two figures.
"""

import argparse
import itertools
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from serving_load import LoadResult, generate_load
from serving_setup import (
    build_model,
    build_row_requests,
    generate_rows,
    parse_port,
    pin_to_core,
    read_prediction,
)

from podium_serve.local import serving
from podium_serve.wire.messages import InferRequest
from podium_serve.wire.tensors import add_tensors

BATCH_SETTINGS = [(0, 0.0), (8, 0.002), (16, 0.01), (32, 0.005), (32, 0.05)]
"""MLServer's `max_batch_size` and `max_batch_time`."""
START_TIMEOUT_SECONDS = 120


def measure_server(port: int, messages: list[bytes], model: Path, seconds: float) -> LoadResult:
    """Send `messages` to `port` for `seconds`, and check the replies against LightGBM's for `model`."""
    replies: dict[int, bytes] = {}
    with pin_to_core(-1):
        generate_load(port, messages, 0.2)
        result = generate_load(port, messages, seconds, on_reply=replies.__setitem__)
    assert set(result.statuses) == {"0"}, result.statuses
    expected = np.load(model / "answers.npy")[list(replies)]
    np.testing.assert_allclose(list(map(read_prediction, replies.values())), expected, rtol=1e-6)
    return result


def print_result(label: str, result: LoadResult) -> None:
    """Print the throughput and latencies of `result` after `label`."""
    print(
        f"{label:<58}{result.rate:>7,.0f}/s  p50 {result.compute_percentile_ms(50):5.1f} ms  "
        f"p99 {result.compute_percentile_ms(99):5.1f} ms  generator {result.generator_utilization:.0%} busy",
        flush=True,
    )


def build_peer_requests(name: str) -> list[bytes]:
    """Return serialized one-row requests for MLServer's model `name`."""
    requests = [InferRequest(model_name=name) for _ in range(512)]
    for request, row in zip(requests, generate_rows(512, 1), strict=True):
        add_tensors(request.inputs, None, {"x": row[None]})
    return [request.SerializeToString() for request in requests]


def find_free_port() -> int:
    """Return a loopback port that is not in use."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def format_peer_name(model: Path, batch_size: int, batch_seconds: float) -> str:
    """Return MLServer's name for `model` at one batching setting."""
    return f"{model.name}-batch-{batch_size}-wait-{batch_seconds * 1000:.0f}ms"


@contextmanager
def start_mlserver(
    python: Path, models: list[Path], workers: int, http_port: int | None = None
) -> Iterator[int]:
    """Run MLServer with `models` at each batching setting and any `http_port`. Yield its gRPC port."""
    grpc_port = find_free_port()
    settings: dict[str, object] = {
        "host": "127.0.0.1",
        "grpc_port": grpc_port,
        "http_port": http_port or find_free_port(),
    }
    settings |= {"debug": False, "metrics_endpoint": None, "parallel_workers": workers}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "settings.json").write_text(json.dumps(settings))
        for model, (batch_size, batch_seconds) in itertools.product(models, BATCH_SETTINGS):
            name = format_peer_name(model, batch_size, batch_seconds)
            keys: dict[str, object] = {"implementation": "mlserver_lightgbm.LightGBMModel", "name": name}
            keys |= {"max_batch_size": batch_size, "max_batch_time": batch_seconds}
            keys["parameters"] = {"uri": str(model / "model.bst")}
            (model_directory := Path(directory, name)).mkdir()
            (model_directory / "model-settings.json").write_text(json.dumps(keys))
        with pin_to_core(0), Path(directory, "log").open("w") as log:
            command = [python.with_name("mlserver"), "start", directory]
            env = os.environ | {"OMP_NUM_THREADS": "1"}
            process = subprocess.Popen(
                command, cwd=directory, env=env, stdout=log, stderr=log, process_group=0
            )
        try:
            wait_for_models(
                Path(directory, "log"), process, len(models) * len(BATCH_SETTINGS) * (1 + workers)
            )
            wait_for_port(http_port or grpc_port)
            yield grpc_port
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def wait_for_models(log: Path, process: subprocess.Popen[bytes], count: int) -> None:
    """Block until `log` reports `count` loaded models. Exit if `process` ends or the timeout passes."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while log.read_text().count("Loaded model") < count:
        if process.poll() is not None or time.monotonic() > deadline:
            raise SystemExit(
                f"MLServer did not load {count} models in {START_TIMEOUT_SECONDS} s:\n"
                f"{log.read_text()[-3000:]}"
            )
        time.sleep(0.2)


def wait_for_port(port: int) -> None:
    """Block until the loopback `port` accepts connections. MLServer may open it after loading its models."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.2)
    raise SystemExit(f"MLServer did not open port {port} in {START_TIMEOUT_SECONDS} s.")


def measure_peer(port: int, model: Path, label: str, seconds: float) -> LoadResult:
    """Return MLServer's best result for `model` over its batching settings."""
    results = {}
    for name in [format_peer_name(model, *setting) for setting in BATCH_SETTINGS]:
        results[name] = measure_server(port, build_peer_requests(name), model, seconds / 5)
        print_result(f"  {label} {name}", results[name])
    best = max(results, key=lambda name: results[name].rate)
    print_result(
        f"{label} {best}", repeated := measure_server(port, build_peer_requests(best), model, seconds)
    )
    return max(results[best], repeated, key=lambda result: result.rate)


def measure_podium(model: Path, seconds: float) -> LoadResult:
    """Return the result of loading `podium serve` for `model` for `seconds`."""
    with pin_to_core(0), serving(model, "--metrics-port", 0) as server:
        result = measure_server(
            parse_port(server.address), build_row_requests(model, model.name), model, seconds
        )
    print_result(f"Podium {model.name}", result)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", type=Path)
    parser.add_argument("--peer-workers", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--trees", type=int, nargs="+", default=[200, 5000])
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--models", type=Path, help="A directory to keep the trained models in.")
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = (options.models or Path(stack.enter_context(tempfile.TemporaryDirectory()))).absolute()
        models = [build_model(directory / f"{trees}-trees", trees) for trees in options.trees]
        podium_results = {model: measure_podium(model, options.seconds) for model in models}
        peer_results: dict[Path, list[LoadResult]] = {}
        for workers in options.peer_workers if options.peer_python else []:
            with start_mlserver(options.peer_python.absolute(), models, workers) as port:
                for model in models:
                    result = measure_peer(port, model, f"MLServer, {workers} workers,", options.seconds)
                    peer_results.setdefault(model, []).append(result)
        for model, results in peer_results.items():
            best = max(results, key=lambda result: result.rate)
            rate_ratio = podium_results[model].rate / best.rate
            p99_ratio = podium_results[model].compute_percentile_ms(99) / best.compute_percentile_ms(99)
            print(f"{model.name}: {rate_ratio:.2f} times MLServer's rate, at {p99_ratio:.2f} times its p99")


if __name__ == "__main__":
    main()
