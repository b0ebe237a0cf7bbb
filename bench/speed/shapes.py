"""Tables of extreme shapes: Podium's time and error, beside a sampled LightGBM's in the same budget.

    python bench/speed/shapes.py [SHAPE...] [--budget SECONDS] [--cores N] [--keep DIRECTORY] [--no-peer]

Both run as commands, so their times include imports, reading and writing the predictions. The error is the
log loss on the test rows.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv

PEER_MAX_ROWS = 1_000_000
PEER_TRAINING_FRACTION = 0.75
"""The fraction of the budget after which the peer stops boosting, to predict the test rows."""


def compute_signal(x: np.ndarray) -> np.ndarray:
    """Return logits [N] with additive terms, steps and interactions of the first 12 columns of `x`."""
    steps = np.floor(2 * x[:, 6]) % 2 * np.sign(x[:, 7])
    products = x[:, 2] * x[:, 3] + (x[:, 4] > 0.5) * x[:, 5]
    return x[:, 0] + np.sin(2 * x[:, 1]) + products + steps + 0.4 * np.abs(x[:, 8:12]).sum(axis=1) - 1.3


def build_table(x: np.ndarray, logits: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    """Return the columns of `x` [N, F], and a binary column "y" that is drawn from `logits` [N]."""
    labels = (logits + rng.logistic(size=len(x)) > 0).astype(int)
    return pd.concat([pd.DataFrame(x.round(4)).add_prefix("x"), pd.Series(labels, name="y")], axis=1)


def make_numbers(rng: np.random.Generator, row_count: int, column_count: int) -> pd.DataFrame:
    """Return normal columns in random order, of which at most 12 are informative."""
    x = rng.normal(size=(row_count, max(column_count, 12)))
    return build_table(x[:, rng.permutation(column_count)], 1.5 * compute_signal(x), rng)


def make_classes(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """Return 300 classes, each of which is two clusters in 20 columns."""
    clusters = rng.integers(600, size=row_count)
    x = rng.normal(size=(600, 20))[clusters] + 0.8 * rng.normal(size=(row_count, 20))
    return pd.DataFrame(x.round(4)).add_prefix("x").assign(y=clusters // 2)


def make_categories(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """Return 12 numbers and a key with about a million values, of which a thousand are frequent."""
    is_frequent = rng.random(row_count) < 0.2
    keys = np.where(is_frequent, rng.integers(1000, size=row_count), rng.integers(10**7, size=row_count))
    x = rng.normal(size=(row_count, 12))
    table = build_table(x, compute_signal(x) + 2 * rng.normal(size=10**7)[keys], rng)
    return table.assign(key="k" + pd.Series(keys).astype(str))


def make_texts(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """Return 12 numbers and a text of 105 KB, in which a few words depend on the label."""
    x = rng.normal(size=(row_count, 12))
    table = build_table(x, compute_signal(x), rng)
    words = np.array(["".join(letters) for letters in rng.choice(list("abcdefghijklmnop"), (5000, 6))])
    texts = [" ".join(words[rng.integers(label * 3, 4997 + label * 3, 15_000)]) for label in table["y"]]
    return table.assign(text=texts)


class Shape(NamedTuple):
    """A generated task: `make_rows(rng, row_count)` returns the training rows, then the test rows."""

    make_rows: Callable[[np.random.Generator, int], pd.DataFrame]
    train_count: int
    test_count: int
    suffix: str = ".parquet"
    budget: float = 60


SHAPES = {
    "long": Shape(lambda rng, count: make_numbers(rng, count, 30), 2_000_000, 50_000),
    "wide": Shape(lambda rng, count: make_numbers(rng, count, 5000), 3000, 1000, ".csv"),
    "classes": Shape(make_classes, 15_000, 5000),
    "long_test": Shape(lambda rng, count: make_numbers(rng, count, 20), 30_000, 600_000, ".csv", 30),
    "categories": Shape(make_categories, 1_300_000, 50_000),
    "texts": Shape(make_texts, 1000, 200),
    "tiny": Shape(lambda rng, count: make_numbers(rng, count, 4), 600, 2000, ".csv", 8),
}


def write_task(shape: Shape, directory: Path) -> None:
    """Write the tables of `shape`, its answers and its task.toml to `directory`."""
    directory.mkdir(parents=True)
    rows = shape.make_rows(np.random.default_rng(0), shape.train_count + shape.test_count)
    rows = pd.concat([pd.Series(rows.index, name="id"), rows], axis=1)
    train, test = rows[: shape.train_count], rows[shape.train_count :]
    np.save(directory / "answers.npy", test["y"])
    for name, table in (("train", train), ("test", test.drop(columns="y"))):
        if shape.suffix == ".csv":
            pyarrow.csv.write_csv(pyarrow.Table.from_pandas(table), directory / f"{name}.csv")
        else:
            table.to_parquet(directory / f"{name}.parquet", index=False)
    keys = {"train": f"train{shape.suffix}", "test": f"test{shape.suffix}"}
    keys |= {"id": "id", "target": "y", "metric": "logloss"}
    (directory / "task.toml").write_text("".join(f'{key} = "{value}"\n' for key, value in keys.items()))


def run_peer(directory: Path, deadline: float, cores: int) -> None:
    """Train LightGBM on a sample of the task in `directory` until `deadline`, and write peer.csv."""
    import lightgbm

    train, test = (
        pd.read_csv(path, engine="pyarrow") if path.suffix == ".csv" else pd.read_parquet(path)
        for name in ("train", "test")
        for path in directory.glob(f"{name}.*")
    )
    train = train.sample(min(len(train), PEER_MAX_ROWS), random_state=0)
    labels = train.pop("y")
    for name in train.select_dtypes("str"):
        dtype = pd.CategoricalDtype(train[name].value_counts().index[:5000])
        for table in (train, test):
            table[name] = table[name].where(table[name].isin(dtype.categories)).astype(dtype)
    class_count = labels.nunique()
    parameters: dict[str, Any] = {"objective": "binary", "num_threads": cores, "verbosity": -1}
    if class_count > 2:
        # Without the penalty, the first trees of rare classes diverge.
        parameters |= {"objective": "multiclass", "num_class": class_count, "lambda_l2": 1}
    valid_count = min(len(train) // 10, 30_000)
    features = train.drop(columns="id")
    dataset = lightgbm.Dataset(features[valid_count:], labels[valid_count:], params=parameters)
    booster = lightgbm.Booster(parameters, dataset)
    booster.add_valid(dataset.create_valid(features[:valid_count], labels[:valid_count]), "valid")
    losses: list[float] = []
    while not losses or (time.time() < deadline and len(losses) - np.argmin(losses) < 30):
        booster.update()
        losses.append(booster.eval_valid()[0][2])
    predictions = booster.predict(test.drop(columns="id"), num_iteration=int(np.argmin(losses)) + 1)
    pd.DataFrame(predictions, test["id"]).to_csv(directory / "peer.csv")


def measure_command(arguments: list[object], submission: Path, answers: np.ndarray) -> str:
    """Run Python with `arguments`, and describe its time and the log loss of `submission` on `answers`."""
    start_time = time.time()
    status = subprocess.run([sys.executable, *map(str, arguments)], check=False).returncode
    seconds = time.time() - start_time
    if status:
        return f"exit status {status} after {seconds:.1f} s"
    table = pd.read_csv(submission, index_col="id")
    if table.shape[1] == 1:
        probabilities = np.abs(1 - answers - table.to_numpy()[:, 0])
    else:
        probabilities = table.to_numpy()[
            np.arange(len(table)), table.columns.get_indexer(answers.astype(str))
        ]
    return f"{-np.log(probabilities + 1e-15).mean():.4f} in {seconds:.1f} s"


def main() -> None:
    """Print one line for each shape and program."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", choices=list(SHAPES))
    parser.add_argument("--budget", type=float, help="Default: 60, or the shape's own.")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="Keep the tasks and runs here, and reuse the tasks.")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--peer-deadline", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer_deadline:
        return run_peer(options.keep / options.shapes[0], options.peer_deadline, options.cores)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = options.keep or Path(temporary_directory)
        for name in options.shapes or SHAPES:
            directory = root / name
            if not directory.exists():
                write_task(SHAPES[name], directory)
            answers = np.load(directory / "answers.npy")
            budget = options.budget or SHAPES[name].budget
            output_directory = root / f"{name}-run"
            arguments = ["-m", "podium", "run", directory, "--budget", budget, "--out", output_directory]
            arguments += ["--cores", options.cores, "--overwrite"]
            result = measure_command(arguments, output_directory / "submission.csv", answers)
            print(f"{name}, {budget:g} s: podium {result}", flush=True)
            if not options.no_peer:
                arguments = [__file__, name, "--keep", root, "--cores", options.cores]
                arguments += ["--peer-deadline", time.time() + PEER_TRAINING_FRACTION * budget]
                result = measure_command(arguments, directory / "peer.csv", answers)
                print(f"{name}, {budget:g} s: lightgbm {result}", flush=True)
    return None


if __name__ == "__main__":
    main()
