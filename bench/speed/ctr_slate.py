"""The time that a run's bundle takes to score a slate: 100 candidates for one user.

podium run TASK --budget 120 --max-latency 1 --out RUN
python bench/speed/ctr_slate.py RUN TEST_FILE --item item
"""

import argparse
import time

import numpy as np

import podium
from podium.bundle import build_request
from podium.reading import read_table

SLATE_SIZE = 100
REPEATS = 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("rows")
    parser.add_argument("--item", nargs="+", required=True, help="The columns that vary within a slate.")
    options = parser.parse_args()
    bundle = podium.load(options.run, threads=1)
    frame = read_table(options.rows)
    rows = build_request(bundle.manifest, frame)
    rng = np.random.default_rng(0)
    latencies_ms = []
    for _ in range(REPEATS):
        item_rows = rng.integers(len(frame), size=SLATE_SIZE)
        user_rows = np.repeat(item_rows[0], SLATE_SIZE)
        slate = {
            name: values[item_rows if name in options.item else user_rows] for name, values in rows.items()
        }
        start_time = time.perf_counter()
        bundle.score(slate)
        latencies_ms.append(1000 * (time.perf_counter() - start_time))
    median, p95 = np.percentile(latencies_ms, [50, 95])
    print(f"A slate of {SLATE_SIZE}: median {median:.2f} ms, p95 {p95:.2f} ms")


if __name__ == "__main__":
    main()
