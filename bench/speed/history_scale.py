"""A run on a generated task shaped like Elo's: cards, a hundred transactions each, and their merchants.

    python bench/speed/history_scale.py DIRECTORY [--cards 300000] [--budget 600] [--memory 3GB]

The target follows a card's spending in the last 28 days, and the mean rating of its merchants, which is two
hops away. The task is written to DIRECTORY once; further options go to `podium run`.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet
from footprint import measure_run

TRANSACTIONS_PER_CARD = 100
CHUNK_ROWS = 1_000_000
DAY_COUNT = 390
NOISE_STD = 0.5
START = np.datetime64("2017-01-01", "s")
TASK_TOML = """train = "train.parquet"
test = "test.parquet"
id = "id"
target = "loyalty"
metric = "rmse"
time = "cutoff"

[tables.transactions]
path = "transactions.parquet"
on = "card_id"
time = "purchased"

[tables.merchants]
path = "merchants.parquet"
parent = "transactions"
on = "merchant_id"
"""


def generate_ids(prefix: str, count: int) -> np.ndarray:
    """Return `count` distinct hexadecimal ids that start with `prefix`."""
    return np.array([f"{prefix}_ID_{index * 7919:010x}" for index in range(count)], object)


def write_task(directory: Path, count: int) -> None:
    """Write a task with `count` cards and as many merchants, and its answers, to `directory`."""
    rng = np.random.default_rng(0)
    cards = generate_ids("C", count)
    merchants = generate_ids("M", count)
    rating = rng.normal(size=count)
    cutoff = rng.integers(DAY_COUNT - 120, DAY_COUNT, size=count) * 86_400
    table = {"merchant_id": merchants, "rating": rating, "sector": rng.choice(list("abcdefgh"), count)}
    pd.DataFrame(table).to_parquet(directory / "merchants.parquet")
    recent_spend, rating_sums, event_counts = np.zeros((3, count))
    writer = None
    chunk_rows = min(CHUNK_ROWS, count * TRANSACTIONS_PER_CARD)
    for _ in range(count * TRANSACTIONS_PER_CARD // chunk_rows):
        card, merchant = rng.integers(count, size=(2, chunk_rows))
        second = rng.integers(DAY_COUNT * 86_400, size=chunk_rows)
        amount = rng.exponential(20, chunk_rows).round(2)
        age = cutoff[card] - second
        recent_spend += np.bincount(card, amount * ((age > 0) & (age <= 28 * 86_400)), count)
        rating_sums += np.bincount(card, rating[merchant] * (age > 0), count)
        event_counts += np.bincount(card, age > 0, count)
        columns = {
            "card_id": cards[card],
            "merchant_id": merchants[merchant],
            "purchased": START + second,
            "amount": amount,
            "installments": rng.integers(12, size=chunk_rows),
            "authorized": rng.choice(["Y", "N"], chunk_rows, p=[0.9, 0.1]),
            "category": rng.choice(list("ABC"), chunk_rows),
            "city_id": rng.integers(300, size=chunk_rows),
        }
        chunk = pyarrow.table(columns)
        writer = writer or pyarrow.parquet.ParquetWriter(directory / "transactions.parquet", chunk.schema)
        writer.write_table(chunk)
    assert writer is not None
    writer.close()
    signal = sum((x - x.mean()) / x.std() for x in (recent_spend, rating_sums / np.maximum(event_counts, 1)))
    rows = pd.DataFrame({"id": range(count), "card_id": cards, "cutoff": START + cutoff})
    rows = rows.assign(tier=rng.integers(5, size=count), loyalty=signal + rng.normal(0, NOISE_STD, count))
    is_test = cutoff >= np.quantile(cutoff, 2 / 3)
    rows[~is_test].to_parquet(directory / "train.parquet", index=False)
    rows[is_test].drop(columns="loyalty").to_parquet(directory / "test.parquet", index=False)
    rows[is_test].to_parquet(directory / "answers.parquet", index=False)
    (directory / "task.toml").write_text(TASK_TOML)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--cards", type=int, default=300_000)
    parser.add_argument("--budget", type=float, default=600)
    options, podium_options = parser.parse_known_args()
    directory = options.directory
    if not (directory / "task.toml").exists():
        directory.mkdir(parents=True, exist_ok=True)
        write_task(directory, options.cards)
    print(
        measure_run(
            directory, "--budget", options.budget, "--out", directory / "run", "--overwrite", *podium_options
        )
    )
    y_true = pd.read_parquet(directory / "answers.parquet")["loyalty"]
    rmse = np.sqrt(np.mean((pd.read_csv(directory / "run" / "submission.csv")["loyalty"] - y_true) ** 2))
    print(f"RMSE {rmse:.4f}, where the noise alone gives {NOISE_STD} and a constant {y_true.std():.4f}")
