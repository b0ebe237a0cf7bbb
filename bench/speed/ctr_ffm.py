"""FFM against xLearn, on a generated libffm file: rows per second at equal k and threads, and test logloss.

    python bench/speed/ctr_ffm.py --peer-python PYTHON_WITH_XLEARN [--rows N] [--threads N]
    python bench/speed/ctr_ffm.py --memory --rows 10000000

Both times exclude reading: xLearn's is the difference between a long run and a short one.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
from pyarrow import compute

from podium.effort import Effort
from podium_ctr.fm.out_of_core import BlockStore
from podium_ctr.fm.training import Trainer, TrainingConfig
from podium_ctr.fm.vocabulary import Vocabulary

FIELD_COUNT = 20
TEST_ROWS = 50_000
EPOCHS = 4
CHUNK_ROWS = 100_000
LEVEL_COUNTS = np.geomspace(5, 200_000, FIELD_COUNT).astype(int)

PEER_SCRIPT = """
import sys, time, xlearn
directory = sys.argv[1]
threads, epochs = map(int, sys.argv[2:])
def fit(epochs):
    model = xlearn.create_ffm()
    model.setTrain(directory + "/train.txt")
    model.setQuiet()
    start_time = time.perf_counter()
    settings = {"task": "binary", "k": 4, "lr": 0.2, "lambda": 2e-5, "epoch": epochs, "nthread": threads}
    model.fit(settings, directory + "/peer")
    return model, time.perf_counter() - start_time
fit(1)  # Writes its binary cache.
_, short_seconds = fit(1)
model, long_seconds = fit(epochs)
model.setTest(directory + "/test.txt")
model.predict(directory + "/peer", directory + "/peer.txt")
open(directory + "/seconds", "w").write(str((long_seconds - short_seconds) / (epochs - 1)))
"""


def write_libffm(path: Path, row_count: int, seed: int) -> np.ndarray:
    """Write skewed rows with main and adjacent-field effects to `path`, and return their labels."""
    starts = np.cumsum(LEVEL_COUNTS) - LEVEL_COUNTS
    rng = np.random.default_rng(seed)
    effects = np.random.default_rng(0).standard_normal((LEVEL_COUNTS.sum(), 3)) * [0.2, 0.6, 0.6]
    names = [
        f"{field}:{index}:1"
        for field in range(FIELD_COUNT)
        for index in starts[field] + np.arange(LEVEL_COUNTS[field])
    ]
    tokens = pyarrow.array(names)
    labels = []
    with path.open("w") as file:
        for count in np.diff([*range(0, row_count, CHUNK_ROWS), row_count]):
            ids = (LEVEL_COUNTS ** rng.random((count, FIELD_COUNT))).astype(int) - 1 + starts
            row_effects = effects[ids]
            logit = row_effects[..., 0].sum(1) + (row_effects[:, 1:, 1] * row_effects[:, :-1, 2]).sum(1) - 1
            labels.append((rng.logistic(size=count) < logit).astype(int))
            cells = [pyarrow.array(labels[-1]).cast("string"), *(tokens.take(column) for column in ids.T)]
            file.write("\n".join(compute.binary_join_element_wise(*cells, " ").to_pylist()) + "\n")
    return np.concatenate(labels)


def benchmark_podium(directory: Path, threads: int) -> tuple[float, float]:
    """Return Podium's seconds per epoch, streamed from the files in `directory`, and its test logloss."""
    store = BlockStore(directory / "train.txt", directory / "train")
    vocabulary = Vocabulary.from_counts(store.counts, min_count=2, max_size=10**7)
    train = store.encode_blocks(vocabulary)
    test = BlockStore(directory / "test.txt", directory / "test").encode_blocks(vocabulary)
    trainer = Trainer(vocabulary, TrainingConfig(), 0.0, True, Effort(threads=threads))
    trainer.compute_loss(test)  # Compiles the kernels.
    start_time = time.perf_counter()
    for _ in range(EPOCHS):
        trainer.train_epoch(train)
    return (time.perf_counter() - start_time) / EPOCHS, trainer.compute_loss(test)


def benchmark_peer(python: str, directory: Path, threads: int, labels: np.ndarray) -> tuple[float, float]:
    """Return xLearn's seconds per epoch on the files in `directory`, and its logloss on the test `labels`."""
    command = [python, "-c", PEER_SCRIPT, str(directory), str(threads), str(EPOCHS)]
    # xLearn names its log after $USER, and aborts without one.
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env={"USER": "bench", **os.environ})
    scores = np.loadtxt(directory / "peer.txt")
    return float((directory / "seconds").read_text()), float(
        np.mean(np.logaddexp(0, scores) - labels * scores)
    )


def measure_memory(directory: Path, threads: int) -> None:
    """Print the time and peak memory of `podium ffm` on the files in `directory`."""
    files = [
        str(directory / "train.txt"),
        "--valid",
        str(directory / "test.txt"),
        "--out",
        str(directory / "model"),
    ]
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "podium", "ffm", *files, "--epochs", "2", f"--cores={threads}"], check=True
    )
    peak_gib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"podium ffm, two epochs: {time.perf_counter() - start_time:.0f} s, at most {peak_gib:.2f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="an interpreter with xlearn: see bench/README.md")
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_libffm(directory / "train.txt", options.rows, seed=1)
        labels = write_libffm(directory / "test.txt", TEST_ROWS, seed=2)
        if options.memory:
            return measure_memory(directory, options.threads)
        results = {"podium": benchmark_podium(directory, options.threads)}
        if options.peer_python:
            results["xlearn"] = benchmark_peer(options.peer_python, directory, options.threads, labels)
    for name, (seconds, loss) in results.items():
        print(f"{name}: {options.rows / seconds:,.0f} rows per second, logloss {loss:.4f}")
    return None


if __name__ == "__main__":
    main()
