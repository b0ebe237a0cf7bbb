"""The size of a scoring install, and the time from starting `podium serve` to its first answer.

    python -m venv ENVIRONMENT && ENVIRONMENT/bin/pip install ./scoring
    ENVIRONMENT/bin/python bench/speed/scoring_install.py RUN

It measures the environment that runs it, so leave PYTHONPATH unset.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd

from podium.bundle import find_bundle, read_manifest
from podium_serve.local import serving


def measure_start(run: Path) -> tuple[float, float]:
    """Return the wall seconds until `run` has answered one row, and the CPU seconds until it has stopped."""
    inputs = read_manifest(find_bundle(run)).inputs
    row = pd.DataFrame({column.name: [None] for column in inputs if not column.is_list})
    start_cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    start_time = time.perf_counter()
    with serving(run) as server, server.client() as client:
        client.predict(row)
        seconds = time.perf_counter() - start_time
    return seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_seconds


def main() -> None:
    """Print the size of the environment, and the median start time."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    kibibytes = int(subprocess.check_output(["du", "-sk", sys.prefix]).split()[0])
    print(f"{sys.prefix}: {kibibytes * 1024 / 1e6:.0f} MB on disk")
    wall_times, cpu_times = zip(
        *(measure_start(arguments.run) for _ in range(arguments.repeats)), strict=True
    )
    print(f"First answer: median {statistics.median(wall_times):.2f} s, maximum {max(wall_times):.2f} s")
    print(f"CPU time of the server: median {statistics.median(cpu_times):.2f} s")


if __name__ == "__main__":
    main()
