"""Seconds and peak memory of `podium run` on generated sales in the shape of the M5 contest.

    python bench/speed/retail_scale.py DIRECTORY [--fraction 0.1] [--budget 540] [--cores 2] [--trials N]

At full size there are 30,000 daily series of five years (55 million rows of Parquet), with prices, launches
and discontinued items, and 28 days to forecast. `--fraction` scales the number of items, and
`max_observations` with it.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
from footprint import measure_run

from podium_forecast.task import ForecastTask

ITEM_COUNT = 3000
STORES = [f"store_{index}" for index in range(10)]
HORIZON = 28
DAYS = pd.date_range("2011-01-29", periods=5 * 365 + 1 + HORIZON)
TASK = """kind = "forecast"
train = "train.parquet"
test = "test.parquet"
series = ["item", "store"]
time = "date"
target = "sales"
metric = "rmse"
holidays = "US"
max_observations = {max_observations}
{extra_keys}
[tables.items]
path = "items.csv"
on = "item"
"""


def generate_store_sales(store: str, items: list[str], rng: np.random.Generator) -> pd.DataFrame:
    """Return one store's rows, sorted by date, with the Poisson mean of each in the column `mean`."""
    days = np.arange(len(DAYS))[:, None]
    discount = 0.25 * (rng.random((len(DAYS) // 7 + 1, len(items))) < 0.1).repeat(7, axis=0)[: len(DAYS)]
    launch, end = rng.integers(-3000, 1500, len(items)), rng.integers(1500, 6000, len(items))
    seasonality = (
        1 + 0.3 * (DAYS.day_of_week.to_numpy()[:, None] > 4) + 0.2 * np.sin(2 * np.pi * days / 365.25)
    )
    mean = (
        rng.lognormal(-0.5, 1.2, len(items))
        * seasonality
        * (1 + 3 * discount)
        * (days >= launch)
        * (days < end)
    )
    columns = {
        "item": pd.Categorical.from_codes(np.tile(np.arange(len(items)), len(DAYS)), items),
        "store": pd.Categorical.from_codes(np.full(mean.size, STORES.index(store)), STORES),
        "date": DAYS.repeat(len(items)),
        "price": (rng.uniform(1, 10, len(items)) * (1 - discount)).round(2).ravel(),
        "sales": rng.poisson(mean).ravel().astype(np.int32),
        "mean": mean.ravel(),
    }
    return pd.DataFrame(columns)


def write_task(directory: Path, fraction: float, trials: int | None) -> pd.DataFrame:
    """Write the task into `directory`, and return the test rows with their `sales` and `mean`."""
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    items = [f"item_{index}" for index in range(round(ITEM_COUNT * fraction))]
    departments = [f"department_{index % 7}" for index in range(len(items))]
    pd.DataFrame({"item": items, "department": departments}).to_csv(directory / "items.csv", index=False)
    tables, answers = [], []
    for store in STORES:
        sales = generate_store_sales(store, items, rng)
        is_test = sales["date"] >= DAYS[-HORIZON]
        tables.append(pyarrow.Table.from_pandas(sales[~is_test].drop(columns="mean"), preserve_index=False))
        answers.append(sales[is_test])
    pyarrow.parquet.write_table(pyarrow.concat_tables(tables), directory / "train.parquet")
    test = pd.concat(answers, ignore_index=True)
    test.drop(columns=["sales", "mean"]).to_parquet(directory / "test.parquet")
    max_observations = round(ForecastTask.model_fields["max_observations"].default * fraction)
    extra_keys = f"trials = {trials}\n" if trials else ""
    (directory / "task.toml").write_text(
        TASK.format(max_observations=max_observations, extra_keys=extra_keys)
    )
    return test


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--fraction", type=float, default=1.0)
    parser.add_argument("--budget", default="540")
    parser.add_argument("--cores", default="2")
    parser.add_argument("--trials", type=int)
    arguments = parser.parse_args()
    answers = write_task(arguments.directory, arguments.fraction, arguments.trials)
    output_directory = arguments.directory / "run"
    options = ["--budget", arguments.budget, "--cores", arguments.cores, "--memory", "8GB", "--overwrite"]
    print(measure_run(arguments.directory, "--out", output_directory, *options))
    forecast = pd.read_csv(output_directory / "submission.csv")["sales"]
    error, best_error = (np.mean((x - answers["sales"]) ** 2) ** 0.5 for x in (forecast, answers["mean"]))
    print(f"RMSE {error:.4f} (the true means give {best_error:.4f})")


if __name__ == "__main__":
    main()
