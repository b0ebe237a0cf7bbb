"""Small synthetic table tasks for the conformance checks."""

import numpy as np
import pandas as pd

from podium.task import Task

ROW_COUNT = 600
SHOP_COUNT = 100
START_DATE = pd.Timestamp("2024-01-01")


def sample_tasks() -> dict[str, Task]:
    """Return three seeded tasks of 600 rows, with numeric, categorical and date columns.

    Returns:
        "regression" with row weights, "binary" with a time column and an event table, and "multiclass" with
        groups.
    """
    rng = np.random.default_rng(0)
    size = rng.lognormal(size=ROW_COUNT)
    colour = rng.integers(4, size=ROW_COUNT)
    signal = np.log(size) + colour % 2 + rng.normal(0, 0.3, ROW_COUNT)
    rows = pd.DataFrame(
        {
            "size": size,
            "depth": np.where(rng.random(ROW_COUNT) < 0.1, np.nan, rng.normal(size=ROW_COUNT)),
            "colour": np.array(["red", "green", "blue", "grey"])[colour],
            "shop": [f"shop {number}" for number in rng.integers(SHOP_COUNT, size=ROW_COUNT)],
            "day": START_DATE + pd.to_timedelta(np.sort(rng.integers(20, 200, size=ROW_COUNT)), unit="D"),
        }
    )
    sales = pd.DataFrame(
        {
            "shop": rng.choice(rows["shop"], 3000),
            "day": START_DATE + pd.to_timedelta(rng.integers(200, size=3000), unit="D"),
            "value": rng.exponential(size=3000),
        }
    )
    events = {"time": "day", "tables": {"sales": {"path": sales, "on": "shop", "time": "day"}}}
    keys = {
        "regression": {
            "train": rows.assign(y=signal + 5, w=rng.uniform(1, 2, ROW_COUNT)),
            "metric": "rmse",
            "weight": "w",
        },
        "binary": {"train": rows.assign(y=signal > 0.5), "metric": "auc", **events},
        "multiclass": {
            "train": rows.assign(y=np.digitize(signal, [0, 1])),
            "metric": "logloss",
            "group": "shop",
        },
    }
    return {
        name: Task.model_validate({"target": "y", "folds": 3, **task_keys})
        for name, task_keys in keys.items()
    }
