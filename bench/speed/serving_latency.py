"""One caller's latency over gRPC, one row at a time, for a finished run.

    podium run TASK --max-latency 0.3 --out RUN
    python bench/speed/serving_latency.py RUN ROWS

The server is pinned to the first core, the caller to the last. The second line adds
the cost of grpcio's own client.
"""

import argparse
import itertools
import time
from pathlib import Path

import grpc
import numpy as np
from serving_load import INFER, generate_load
from serving_setup import build_row_requests, parse_port, pin_to_core

from podium.bundle import build_request, find_bundle, read_manifest
from podium.reading import read_table
from podium_serve.local import serving


def measure_grpcio_latencies(address: str, messages: list[bytes], seconds: float) -> list[float]:
    """Return the latency in seconds of each call, sending `messages` to `address` for `seconds`."""
    with grpc.insecure_channel(address) as channel:
        call = channel.unary_unary(INFER)
        timestamps = [time.perf_counter()]
        for message in itertools.cycle(messages):
            call(message)
            timestamps.append(time.perf_counter())
            if timestamps[-1] > timestamps[0] + seconds:
                break
    return np.diff(timestamps)[1:].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    bundle = find_bundle(options.run)
    messages = build_row_requests(
        bundle, "model", build_request(read_manifest(bundle), read_table(options.rows)[:1000])
    )
    with pin_to_core(0), serving(bundle, "--name", "model") as server, pin_to_core(-1):
        generate_load(parse_port(server.address), messages, 0.3, callers=1)
        callers = {
            "plain HTTP/2": generate_load(
                parse_port(server.address), messages, options.seconds, callers=1
            ).latencies,
            "grpcio": measure_grpcio_latencies(server.address, messages, options.seconds),
        }
    for caller, latencies in callers.items():
        median, p99 = np.percentile(latencies, [50, 99]) * 1000
        print(f"{caller:<14}{len(latencies):>7,} calls  p50 {median:.2f} ms  p99 {p99:.2f} ms")


if __name__ == "__main__":
    main()
