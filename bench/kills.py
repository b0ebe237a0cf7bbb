"""kills.py TASK [OPTIONS]: kill a run at 20 random times, resume it each time, and check its result.

Options are passed to `podium run`. Set `--trials`, so that the run does a fixed amount of work.
"""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from parity import has_serving_parity

KILL_COUNT = 20


def run_with_timeout(command: list[object], timeout_seconds: float | None) -> bool:
    """Return whether `command` finished; it is killed after `timeout_seconds`."""
    try:
        subprocess.run(
            list(map(str, command)), timeout=timeout_seconds, check=True, stdout=subprocess.DEVNULL
        )
    except subprocess.TimeoutExpired:
        return False
    return True


def main(task: Path, run_directory: Path, options: list[str]) -> None:
    command = [sys.executable, "-m", "podium", "run", task, "--out", run_directory, "--quiet", *options]
    start_time = time.time()
    run_with_timeout(command, None)
    run_seconds = time.time() - start_time
    shutil.rmtree(run_directory)
    rng = random.Random(0)
    kill_count = result_count = 0
    while kill_count < KILL_COUNT or not result_count or run_directory.exists():
        kill_count += not run_with_timeout(
            command, rng.uniform(0, run_seconds) if kill_count < KILL_COUNT else None
        )
        if (run_directory / "result.json").exists():
            if not has_serving_parity(task, run_directory):
                sys.exit(f"Task {task}: after {kill_count} kills, the server differs from the submission.")
            result_count += 1
            shutil.rmtree(run_directory)
    print(f"{task.name}: {kill_count} kills, and {result_count} valid results")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1]), Path(temporary_directory) / "run", sys.argv[2:])
