"""Observations that are added beside the stored panel give the features of a rebuilt store."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pandas as pd
import pytest

from podium import InputError, Task, segmented_table
from podium.effort import Effort
from podium.schema import to_rows
from podium.task import load_task
from podium_forecast.data import panel
from podium_forecast.data.totals import update_totals
from podium_forecast.data.updates import append_future_covariates, append_observations
from podium_forecast.domain import ForecastDomain
from podium_forecast.features.step import ForecastStep
from podium_forecast.task import Family

pytestmark = pytest.mark.slow
DAYS = pd.date_range("2022-01-01", periods=440)
STORED_DAY_COUNT = 400
SERIES_COUNT = 8


def generate_sales(rng, series, days):
    sales = pd.MultiIndex.from_product([series, days], names=["s", "t"]).to_frame(index=False)
    columns = {"aisle": np.where(sales.s % 2, "odd", "even"), "lon": sales.s, "lat": sales.s % 3}
    columns |= {"price": rng.uniform(1, 2, len(sales)), "visits": rng.poisson(9, len(sales))}
    return sales.assign(**columns, y=rng.poisson(3, len(sales)).astype(float))


def build_step(has_origin, **keys):
    """Return a step whose series 0 has not been launched, whose series 1 has ended, and a request."""
    rng = np.random.default_rng(0)
    train = generate_sales(rng, range(SERIES_COUNT), DAYS[:STORED_DAY_COUNT])
    train = train.assign(y=train.y * (train.s != 0))[(train.s != 1) | (train.t < DAYS[380])]
    origins = (385, 399, 402, 410, 430) if has_origin else (STORED_DAY_COUNT, 410)
    test = pd.concat(
        generate_sales(rng, range(SERIES_COUNT + 1), DAYS[origin : origin + 3]).assign(origin=DAYS[origin])
        for origin in origins
    ).drop(columns=["y", "visits"] + ["origin"] * (not has_origin))
    keys |= {"series": "s", "time": "t", "target": "y", "metric": "rmse", "max_examples": 100}
    keys |= {"features": list(get_args(Family))} | ({"origin": "origin"} if has_origin else {})
    task = load_task(Task(kind="forecast", train=train, test=test[test.t >= DAYS[STORED_DAY_COUNT]], **keys))
    step = replace(ForecastDomain().examples(task, Effort()).steps[0], with_sequences=True)
    return step, test


def generate_update(rng, last_day):
    """Return rows of some series, with gaps, blanks, and sometimes corrections or new series."""
    first_day = last_day - rng.choice([1, 2, 4, 30], p=[0.4, 0.3, 0.2, 0.1])
    series = np.union1d([2], rng.choice(SERIES_COUNT + 3, rng.integers(1, 12)))
    sales = generate_sales(rng, series, DAYS[first_day:last_day])
    is_optional = (sales.s != 2).to_numpy()
    sales.loc[is_optional & (rng.random(len(sales)) < 0.1), "y"] = np.nan
    return sales[~is_optional | (rng.random(len(sales)) < 0.8)]


@pytest.mark.parametrize(
    ("has_origin", "keys"), [(True, {}), (False, {}), (True, {"totals": [[], "aisle"]})], ids=str
)
def test_appended_observations_give_the_features_of_a_rebuilt_store(has_origin, keys, tmp_path):
    first_step, test = build_step(has_origin, **keys)
    first_step.build_caches()
    rows = to_rows(test, first_step.config.request_columns)
    for seed in range(2):
        rng = np.random.default_rng(seed)
        step, store = first_step, first_step.store
        for last_day in STORED_DAY_COUNT + rng.integers(4, size=4).cumsum():
            update = generate_update(rng, last_day)
            step = step.refreshed("updates", update)
            store = update_totals(append_observations(store, update))
            if rng.random() < 0.2:
                covariates = test[test.s == 2].assign(price=rng.uniform())
                step = step.refreshed("covariates", covariates)
                store = update_totals(append_future_covariates(store, covariates))
            actual = ForecastStep(step.store).prepare(rows)
            for name, expected in ForecastStep(store).prepare(rows).items():
                if expected.dtype != object:
                    np.testing.assert_allclose(actual[name], expected, 1e-6, 1e-9, err_msg=name)
        np.testing.assert_array_equal(step.store.panel.values, store.panel.values)
        step.save(tmp_path / str(seed))
        saved = type(step).load(tmp_path / str(seed), 1).store
        np.testing.assert_array_equal(saved.panel.values, store.panel.values)


@pytest.mark.parametrize("keys", [{}, {"totals": [[], "aisle"]}], ids=str)
def test_refresh_reads_no_stored_observation_and_saves_a_rebuilt_store(keys, tmp_path, monkeypatch):
    monkeypatch.setattr(segmented_table, "MIN_MAPPED_BYTES", 0)
    step, _ = build_step(has_origin=True, **keys)
    store = step.store
    step.save(tmp_path / "0")
    stored_path = tmp_path / "0/observations.parquet"
    stored_bytes = stored_path.read_bytes()
    # Only the footer stays valid, so decoding the file raises an error.
    stored_path.write_bytes(b"\xff" * 64 + stored_bytes[64:])
    rng = np.random.default_rng(0)
    for number in range(1, 7):
        update = generate_update(rng, STORED_DAY_COUNT + 2 * number)
        loaded = type(step).load(tmp_path / str(number - 1), step.version)
        loaded.refreshed("updates", update).save(tmp_path / str(number))
        store = update_totals(append_observations(store, update))
    with pytest.raises(InputError, match="is damaged"):
        loaded.preload_state()
    stored_path.write_bytes(stored_bytes)
    saved = type(step).load(tmp_path / "6", step.version).store
    np.testing.assert_equal(dict(saved.observations), dict(store.observations))
    for name in ("first_steps", "lengths", "outer_steps", "last_time"):
        np.testing.assert_array_equal(getattr(saved.summary, name), getattr(store.summary, name))
    np.testing.assert_array_equal(saved.summary.lengths, store.panel.lengths)


def test_append_that_makes_the_whole_panel_too_sparse_is_refused(monkeypatch):
    step, _ = build_step(has_origin=False)
    monkeypatch.setattr(panel, "MAX_EMPTY_CELLS", 0)
    rng = np.random.default_rng(0)
    series = [2, *range(100, 300)]
    step = step.refreshed("updates", generate_sales(rng, series, DAYS[:1]))
    with pytest.raises(InputError, match="observations span"):
        step.refreshed("updates", generate_sales(rng, series, DAYS[-1:]))
