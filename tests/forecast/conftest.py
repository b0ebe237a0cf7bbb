"""Synthetic series with known signals."""

import numpy as np
import pandas as pd
import pytest

import podium

START = pd.Timestamp("2024-03-01")
HOUR = pd.Timedelta(hours=1)


def generate_observations(day_count=40, station_count=5):
    """Return hourly rows. Smog depends on the hour and a wind covariate; ozone depends on the hour."""
    rng = np.random.default_rng(0)
    times = pd.date_range(START, periods=24 * day_count, freq="h")
    parts = []
    for index in range(station_count):
        wind = rng.gamma(2, 1, len(times))
        daily = np.sin(2 * np.pi * (times.hour + 2 * index) / 24)
        noise = rng.normal(0, 0.05, (3, len(times)))
        columns = {
            "station": f"s{index}",
            "time": times,
            "smog": 20 * 3**index * np.exp(0.4 * daily - 0.3 * wind + noise[0]),
            "ozone": 50 * np.exp(-0.5 * daily + noise[1]),
            "soot": np.exp(noise[2]),
            "wind_speed": wind,
            "blowing_from": rng.choice(["N", "E", "S", "W"], len(times)),
        }
        parts.append(pd.DataFrame(columns))
    return pd.concat(parts, ignore_index=True)


class StationFixture:
    """A task with two targets, origins, updates, covariates and coordinates."""

    def __init__(self):
        observations = generate_observations()
        self.origins = [START + pd.Timedelta(day, "D") for day in range(36, 40)]
        horizons = [
            observations[observations.time.between(origin, origin + 11 * HOUR)].assign(origin=origin)
            for origin in self.origins
        ]
        self.answers = pd.concat(horizons, ignore_index=True).rename_axis("id").reset_index()
        self.test = self.answers.drop(columns=["smog", "ozone", "soot"])
        self.updates = observations[observations.time >= self.origins[0]]
        self.train = observations[observations.time < self.origins[0]].sample(frac=0.97, random_state=0)
        self.locations = pd.DataFrame(
            {"station": [f"s{n}" for n in range(5)], "lon": [0, 1, 0, -1, 0], "lat": [0, 0, 2, 0, -3]}
        )

    def build_task(self, **keys):
        defaults = {
            "kind": "forecast",
            "train": self.train,
            "test": self.test,
            "updates": self.updates,
            "id": "id",
            "series": "station",
            "time": "time",
            "origin": "origin",
            "target": ["smog", "ozone"],
            "metric": "smape",
            "tables": {"places": {"path": self.locations, "on": "station"}},
            "max_examples": 6000,
            "folds": 2,
        }
        return podium.Task(**defaults | keys)


@pytest.fixture(scope="session")
def stations():
    return StationFixture()


@pytest.fixture(scope="session")
def load_examples():
    """Return a function that loads the examples of a task, or of task keys for columns s, t and y."""
    from podium.effort import Effort
    from podium.task import load_task
    from podium_forecast.domain import ForecastDomain

    def load(task=None, **keys):
        defaults = {"kind": "forecast", "series": "s", "time": "t", "target": "y", "metric": "mae"}
        defaults |= {"max_examples": 3000} | ({} if "test" in keys else {"horizon": 3})
        return ForecastDomain().load_examples(load_task(task or podium.Task(**defaults | keys)), Effort())

    return load
