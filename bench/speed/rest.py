"""REST requests per second with 32 callers: `podium serve` and MLServer, on the same LightGBM model.

    python bench/speed/rest.py [--peer-python PATH] [--trees 200] [--seconds 5]

Each server has one core, and the load generator has another. Podium receives one JSON tensor for each column,
and MLServer a single tensor, its fastest form. MLServer's result is the best over its batching settings.
Every reply is compared with LightGBM's prediction, and Podium's must also equal its gRPC answer exactly.
"""

import argparse
import itertools
import json
import re
import select
import socket
import tempfile
import time
from pathlib import Path

import numpy as np
from serving import BATCH_SETTINGS, find_free_port, format_peer_name, print_result, start_mlserver
from serving_load import LoadResult
from serving_setup import COLUMNS, build_model, generate_rows, parse_port, pin_to_core

from podium.arrays import Array
from podium_serve.local import serving

CALLER_COUNT = 32
HEADER_PATTERN = re.compile(
    rb"HTTP/1.1 (\d+).*?content-length: (\d+)\r\n(?:.+?\r\n)??\r\n", re.DOTALL | re.IGNORECASE
)


def build_http_request(name: str, tensors: dict[str, Array]) -> bytes:
    """Return an HTTP request that sends the float64 `tensors` to the model `name`."""
    inputs = [
        {"name": key, "datatype": "FP64", "shape": values.shape, "data": values.ravel().tolist()}
        for key, values in tensors.items()
    ]
    body = json.dumps({"inputs": inputs})
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"POST /v2/models/{name}/infer HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


def generate_http_load(port: int, requests: list[bytes], seconds: float) -> tuple[LoadResult, Array]:
    """Cycle through `requests` for `seconds`. Return the result, and [R, 2] request indices and answers."""
    result = LoadResult(seconds)
    indices = itertools.cycle(range(len(requests)))
    calls: dict[socket.socket, tuple[int, float, bytearray]] = {}
    replies = []

    def start_call(connection: socket.socket) -> None:
        calls[connection] = (index := next(indices)), time.perf_counter(), bytearray()
        connection.sendall(requests[index])

    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    for _ in range(CALLER_COUNT):
        start_call(socket.create_connection(("127.0.0.1", port)))
    while time.perf_counter() < start_time + seconds:
        for connection in select.select(list(calls), [], [], 0.01)[0]:
            index, call_start_time, data = calls[connection]
            data += connection.recv(1 << 16)
            if (match := HEADER_PATTERN.match(data)) and len(data) >= match.end() + int(match[2]):
                if match[1] != b"200":
                    raise SystemExit(f"Port {port} answered: {data.decode()}")
                result.latencies.append(time.perf_counter() - call_start_time)
                replies.append((index, json.loads(data[match.end() :])["outputs"][0]["data"][0]))
                start_call(connection)
    result.generator_utilization = (time.process_time() - start_cpu_time) / seconds
    for connection in calls:
        connection.close()
    return result, np.array(replies)


def measure_rest(
    port: int, requests: list[bytes], expected: Array, tolerance: float, seconds: float
) -> LoadResult:
    """Load `port` for `seconds`, and check each reply to `requests` against `expected` within `tolerance`."""
    with pin_to_core(-1):
        generate_http_load(port, requests, 0.5)
        result, replies = generate_http_load(port, requests, seconds)
    np.testing.assert_allclose(replies[:, 1], expected[replies[:, 0].astype(int)], rtol=0, atol=tolerance)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", type=Path)
    parser.add_argument("--peer-workers", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--trees", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    rows = generate_rows(512, 1)
    with tempfile.TemporaryDirectory() as directory:
        model = build_model(Path(directory, f"{options.trees}-trees"), options.trees)
        answers = np.load(model / "answers.npy")
        requests = [
            build_http_request(model.name, dict(zip(COLUMNS, row[:, None], strict=True))) for row in rows
        ]
        with pin_to_core(0), serving(model, "--http-port", 0) as server, server.client() as client:
            grpc_answers = client.score(dict(zip(COLUMNS, rows.T, strict=True)))["prediction"]
            np.testing.assert_allclose(grpc_answers, answers, atol=1e-9)
            result = measure_rest(parse_port(server.http_address), requests, grpc_answers, 0, options.seconds)
        print_result(f"Podium {model.name}", result)
        peer_rates = []
        for workers in options.peer_workers if options.peer_python else []:
            port = find_free_port()
            with start_mlserver(options.peer_python.absolute(), [model], workers, port):
                for name in (format_peer_name(model, *setting) for setting in BATCH_SETTINGS):
                    requests = [build_http_request(name, {"x": row[None]}) for row in rows]
                    peer_result = measure_rest(port, requests, answers, 1e-9, options.seconds / 2)
                    print_result(f"MLServer, {workers} workers, {name}", peer_result)
                    peer_rates.append(peer_result.rate)
    if peer_rates:
        print(f"{model.name}: {result.rate / max(peer_rates):.2f} times MLServer's REST rate")


if __name__ == "__main__":
    main()
