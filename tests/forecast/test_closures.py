"""Plans that explain a target's zeros, such as opening hours, are not mistaken for measurements."""

import numpy as np
import pandas as pd
import pytest

RNG = np.random.default_rng(0)
DAYS = pd.date_range("2023-01-01", periods=400)
IS_CLOSED = RNG.random(len(DAYS)) < 0.15
IS_CLOSED[-1] = True
SALES = pd.DataFrame({"s": "a", "t": DAYS, "y": RNG.poisson(500, len(DAYS)) * ~IS_CLOSED})
VALUES = pd.Series(RNG.integers(6, 13, len(DAYS))).mask(IS_CLOSED)
HOURS = pd.date_range("2024-01-01", periods=24 * 40, freq="h")


@pytest.fixture(scope="module")
def load_config(load_examples):
    def load(sales, **keys):
        return load_examples(
            train=sales[:-20], test=sales[-20:].drop(columns="y"), max_examples=300, **keys
        ).config

    return load


@pytest.mark.parametrize(
    "values",
    [VALUES, VALUES.fillna(0), VALUES.map("team {}".format, na_action="ignore")],
    ids=["empty", "zero", "category"],
)
def test_plan_of_a_shop_with_closing_days_stays_a_covariate(load_config, values, caplog):
    assert [column.name for column in load_config(SALES.assign(shift=values)).covariates] == ["shift"]
    assert "although it" in caplog.text


def test_price_that_is_empty_without_sales_is_a_measurement(load_config):
    assert not load_config(SALES.assign(price=VALUES)).covariates


def test_column_that_is_empty_at_the_zeros_of_small_counts_is_a_measurement(load_config):
    counts = np.random.default_rng(1).poisson(1.5, len(DAYS))
    assert not load_config(SALES.assign(y=counts, rate=VALUES.bfill().ffill().where(counts > 0))).covariates


def test_price_that_changes_during_opening_hours_stays_a_covariate(load_config, caplog):
    is_open = (HOURS.hour >= 9) & (HOURS.hour < 18)
    prices = np.select([HOURS.hour.isin([11, 12]), HOURS.hour.isin([13, 14])], [3, 4], 5)
    counts = np.random.default_rng(1).poisson(50, len(HOURS)) * is_open
    sales = pd.DataFrame({"s": "a", "t": HOURS, "y": counts, "price": prices})
    assert [column.name for column in load_config(sales).covariates] == ["price"]
    assert "known_in_advance" not in caplog.text


@pytest.mark.parametrize("keys", [{"on": "s", "time": "t"}, {"on": ["s", "t"]}], ids=["inferred", "joined"])
@pytest.mark.parametrize(
    ("name", "table", "is_known"),
    [
        ("holidays", SALES[IS_CLOSED], True),
        ("calendar", SALES.assign(is_closed=IS_CLOSED * 1), True),
        ("schedule", SALES[~IS_CLOSED], True),
        ("promotions", SALES.assign(price=VALUES)[~IS_CLOSED], False),
    ],
)
def test_calendar_of_closing_days_is_known_in_advance(load_config, name, table, is_known, keys):
    tables = {name: {"path": table.drop(columns="y"), **keys}}
    assert bool(load_config(SALES, tables=tables).known_tables) == is_known
