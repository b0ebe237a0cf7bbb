"""The time and peak memory of `podium run`, with its workers. It reads /proc, so it needs Linux.

python bench/speed/footprint.py TASK --budget 30 --out RUN
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

SMAPS_FIELDS = ("Pss:", "Pss_Anon:")
"""Proportional set size with the reclaimable pages of mapped files, and without them."""


def read_memory_kb(pid: int) -> np.ndarray:
    """Return the kilobytes of each of `SMAPS_FIELDS`, summed over process `pid` and its descendants."""
    proc_directory = Path("/proc") / str(pid)
    with suppress(OSError, IndexError):
        rollup = (proc_directory / "smaps_rollup").read_text()
        own_kb = np.array([int(rollup.split(field)[1].split()[0]) for field in SMAPS_FIELDS])
        children = [
            child for file in proc_directory.glob("task/*/children") for child in file.read_text().split()
        ]
        return own_kb + sum(read_memory_kb(int(child)) for child in children)
    return np.zeros(len(SMAPS_FIELDS), int)


def measure_run(*arguments: object) -> str:
    """Run `podium run` with `arguments`, and return its wall time and peak memory as text."""
    start_time = time.time()
    peak_gb = np.zeros(len(SMAPS_FIELDS))
    with subprocess.Popen([sys.executable, "-m", "podium", "run", *map(str, arguments)]) as process:
        while process.poll() is None:
            peak_gb = np.maximum(peak_gb, read_memory_kb(process.pid) * 1024 / 1e9)
            time.sleep(0.5)
    if process.returncode:
        sys.exit(process.returncode)
    return f"{time.time() - start_time:.0f} s, {peak_gb[1]:.2f} GB ({peak_gb[0]:.2f} GB with mapped files)"


if __name__ == "__main__":
    print(measure_run(*sys.argv[1:]))
