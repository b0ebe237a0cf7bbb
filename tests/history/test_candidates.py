"""Signals that only one family of candidate features can express."""

import numpy as np
import pandas as pd
import pytest

import podium

SIZE = 12_000
USERS = 40


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trips():
    """Each user's trips follow one another, and a trip to destination k takes at least 10 k."""
    rng = np.random.default_rng(0)
    destination = rng.integers(1, 6, SIZE)
    cost = rng.normal(100, 30, SIZE)
    categories = {"destination": [f"p{k}" for k in destination], "seat": rng.choice(list("abc"), SIZE)}
    frame = pd.DataFrame(
        {"user": np.arange(SIZE) % USERS, **categories, "cost": cost, "min_duration": 10 * destination}
    )
    frame = frame.assign(margin=rng.normal(0, 3, SIZE), slack=rng.exponential(8, SIZE))
    frame["at"] = (
        (frame.groupby("user").min_duration.shift(fill_value=0) + frame.slack).groupby(frame.user).cumsum()
    )
    return frame.assign(price=frame.cost + frame.margin)


def find_best_feature(trips, target):
    """Return the selected feature that correlates most with `target`, and the correlation."""
    events = {
        "path": trips[["user", "at", "destination", "seat", "cost", "price"]],
        "on": "user",
        "time": "at",
    }
    rows = trips[["user", "at", "destination", "seat"]].assign(y=target)[SIZE // 2 :]
    keys = {"metric": "rmse", "time": "at", "tables": {"trips": events}, "operators": "history"}
    table = podium.select_features(podium.Task(train=rows, target="y", **keys), 300).drop(columns="split")
    correlation = table.drop(columns="y").corrwith(table.y)
    return correlation.idxmax(), correlation.max()


def test_difference_of_correlated_columns_is_selected(trips):
    margin = trips.groupby("user").margin.transform(lambda own: own.shift().rolling(10).mean())
    name, correlation = find_best_feature(trips, margin)
    assert name == "mean(trips.price, last 10 events) - mean(trips.cost, last 10 events)"
    assert correlation > 0.999


def test_match_on_two_categories_is_selected(trips):
    name, correlation = find_best_feature(
        trips, trips.groupby(["user", "destination", "seat"]).cost.shift().fillna(100)
    )
    assert name == "last(trips.cost, same destination, same seat)" and correlation > 0.999
