"""A server at twice its capacity, with a swap every few seconds: no wrong answer, no crash, flat memory.

    python bench/speed/serving_soak.py [--seconds 300]

Two models alternate in one directory, and every reply must match LightGBM's for one of them. Requests are
sent at a fixed rate, regardless of replies. At the end the worker is killed, and must be replaced.
"""

import argparse
import os
import shutil
import signal
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
from serving_load import generate_load
from serving_setup import build_model, build_row_requests, parse_port, pin_to_core, read_prediction

from podium.atomic_write import write_atomically
from podium_serve.local import LocalServer, serving

OK = "0"
RESOURCE_EXHAUSTED = "8"
MAX_MEMORY_GROWTH = 1.1


def read_resident_mb(pid: int) -> float:
    """Return the resident memory of process `pid`, in MiB."""
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def install_model(model: Path, target: Path) -> None:
    """Atomically replace the served directory `target` with the bundle `model`."""
    with write_atomically(target) as temporary_path:
        shutil.copytree(model, temporary_path, ignore=shutil.ignore_patterns("*.bst"))


def run_soak_test(
    server: LocalServer, models: list[Path], target: Path, seconds: float, swap_seconds: float
) -> bool:
    """Overload `server` while swapping `models`, and return whether replies, workers and memory passed."""
    port = parse_port(server.address)
    messages = build_row_requests(target, target.name)
    reply_counts: Counter[str] = Counter()
    answers = np.stack([np.load(model / "answers.npy") for model in models], 1).tolist()
    memory_mb: list[float] = []
    worker_pid = server.get_events("loaded")[0]["pid"]
    stop_event = threading.Event()

    def check_reply(message_index: int, reply: bytes) -> None:
        errors = [abs(read_prediction(reply) - expected) for expected in answers[message_index]]
        reply_counts[models[errors.index(min(errors))].name if min(errors) < 1e-9 else "wrong"] += 1

    def swap_until_stopped() -> None:
        while not stop_event.wait(swap_seconds):
            memory_mb.append(read_resident_mb(worker_pid))
            install_model(models[len(memory_mb) % 2], target)

    capacity = generate_load(port, messages, 2).rate
    threading.Thread(target=swap_until_stopped, daemon=True).start()
    result = generate_load(port, messages, seconds, rate=2 * capacity, on_reply=check_reply)
    stop_event.set()
    # The first third fills the queue and the allocator's pools.
    _, middle, last = (np.median(part) for part in np.array_split(memory_mb, 3))
    print(
        f"Capacity {capacity:,.0f}/s. Offered twice that for {seconds:.0f} s; answered {result.rate:,.0f}/s."
    )
    p50, p99 = map(result.compute_percentile_ms, (50, 99))
    print(f"Latency: p50 {p50:.0f} ms, p99 {p99:.0f} ms.")
    print(f"Statuses: {dict(result.statuses)}. Answers from: {dict(reply_counts)}.")
    print(f"Swaps: {len(server.get_events('loaded')) - 1}. Crashes: {len(server.get_events('worker_died'))}.")
    print(f"Memory before each swap, in MB: {[round(size) for size in memory_mb]}")
    print(f"The generator was {result.generator_utilization:.0%} busy.")
    is_correct = set(reply_counts) == {model.name for model in models} and set(result.statuses) <= {
        OK,
        RESOURCE_EXHAUSTED,
    }
    return is_correct and not server.get_events("worker_died") and last <= MAX_MEMORY_GROWTH * middle


def check_worker_recovery(server: LocalServer, target: Path) -> bool:
    """Kill a worker of `server`, and return whether its replacement serves the model in `target`."""
    start_time = time.monotonic()
    os.kill(server.get_events("loaded")[-1]["pid"], signal.SIGKILL)
    while not server.get_events("worker_replaced") and time.monotonic() < start_time + 60:
        time.sleep(0.05)
    print(f"A killed worker was replaced in {time.monotonic() - start_time:.1f} s.")
    return set(
        generate_load(parse_port(server.address), build_row_requests(target, target.name), 0.5).statuses
    ) == {OK}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--swap-seconds", type=float, default=3)
    parser.add_argument("--trees", type=int, default=2000)
    parser.add_argument("--models", type=Path, help="A directory to keep the trained models in.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.models or Path(temporary_directory)
        target = Path(temporary_directory, "served")
        models = [
            build_model(directory / f"{options.trees}-trees-{seed}", options.trees, seed) for seed in (0, 1)
        ]
        install_model(models[0], target)
        with (
            pin_to_core(0),
            serving(target, "--poll-seconds", 0.25, "--metrics-port", 0) as server,
            pin_to_core(-1),
        ):
            passed = run_soak_test(server, models, target, options.seconds, options.swap_seconds)
            passed &= check_worker_recovery(server, target)
    print("Passed." if passed else "Failed.")
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
