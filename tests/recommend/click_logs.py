"""Generated click logs with a planted signal."""

import numpy as np
import pandas as pd

import podium
from support import run_quick_task


def generate_walks(users=300, items=200, length=8, seed=0):
    """Return clicks and answers of users who step along a ring of items, usually by one."""
    rng = np.random.default_rng(seed)
    steps = rng.choice([1, 2, 3], (users, length + 1), p=[0.7, 0.2, 0.1])
    item_numbers = (rng.integers(items, size=(users, 1)) + steps.cumsum(axis=1)) % items
    times = rng.uniform(0, 5000, (users, 1)) + rng.uniform(1, 20, item_numbers.shape).cumsum(axis=1)
    return split_last_clicks(item_numbers, times)


def split_last_clicks(items, times):
    users, length = items.shape
    names = np.repeat([f"u{user}" for user in range(users)], length)
    frame = pd.DataFrame(
        {"user": names, "item": [f"i{item}" for item in items.ravel()], "time": times.ravel()}
    )
    is_last = np.arange(len(frame)) % length == length - 1
    return frame[~is_last].reset_index(drop=True), frame[is_last].reset_index(drop=True)


def build_task(clicks, answers, **keys):
    test = answers.drop(columns="item")
    return podium.Task(**{"kind": "recommend", "train": clicks, "test": test, "time": "time"} | keys)


def run_task(task, output_directory, **keys):
    return run_quick_task(task, output_directory, **{"models": ["listwise"]} | keys)


def read_submission(output_directory):
    return pd.read_csv(output_directory / "submission.csv", dtype=str)["item"].str.split().tolist()


def compute_hit_rate(lists, answers, k):
    return np.mean([item in items[:k] for items, item in zip(lists, answers["item"], strict=True)])
