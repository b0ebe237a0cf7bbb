"""The property that no forecast depends on an observation at or after its origin."""

from typing import get_args

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import podium
from podium.schema import to_rows
from podium_forecast.features.step import ForecastStep
from podium_forecast.task import Family

pytestmark = pytest.mark.slow
DAYS = pd.date_range("2022-01-01", periods=600)
FIRST_ORIGIN = 570
SERIES_COUNT = 7


def generate_sales():
    """Return series with zeros, a late launch, a discontinuation, and one that `train` lacks."""
    rng = np.random.default_rng(0)
    sales = pd.MultiIndex.from_product([range(SERIES_COUNT), DAYS], names=["s", "t"]).to_frame(index=False)
    day = (sales.t - DAYS[0]).dt.days
    sales = sales.assign(aisle=np.where(sales.s % 2, "odd", "even"), lon=sales.s, lat=sales.s % 3)
    sales = sales.assign(price=rng.uniform(1, 2, len(sales)), visits=rng.poisson(9, len(sales)))
    is_listed = ~(((sales.s == 0) & (day < 580)) | ((sales.s == 1) & (day > 550)))
    return sales.assign(y=rng.poisson(3 / sales.price) * is_listed)[(sales.s < 6) | (day >= 575)]


SALES = generate_sales()
UPDATES = SALES[SALES.t >= DAYS[FIRST_ORIGIN]]
TEST = pd.concat(
    UPDATES[UPDATES.t.isin(DAYS[origin : origin + 3])].assign(origin=DAYS[origin])
    for origin in range(FIRST_ORIGIN, 597, 5)
).drop(columns=["y", "visits"])


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    keys = {"series": "s", "time": "t", "origin": "origin", "target": "y", "metric": "rmse", "holidays": "US"}
    keys |= {"totals": [[], "aisle"], "models": "autoregression", "trials": 1, "max_examples": 600}
    keys |= {"features": list(get_args(Family))}
    plan = pd.DataFrame({"t": DAYS, "advert": np.random.default_rng(1).integers(2, size=len(DAYS))})
    tables = {"plan": {"path": plan, "on": "t"}}
    train = SALES.drop(UPDATES.index)
    task = podium.Task(kind="forecast", train=train, updates=UPDATES, test=TEST, tables=tables, **keys)
    output_directory = tmp_path_factory.mktemp("causality") / "run"
    podium.run(task, budget=600, out=output_directory, cores=1, quiet=True)
    return podium.load(output_directory)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    origin=st.sampled_from(sorted(set(TEST.origin))[:-1]),
    series=st.sets(st.integers(0, SERIES_COUNT - 1), min_size=1),
    scale=st.sampled_from([1e6, 0, -3]),
)
def test_no_forecast_changes_when_observations_from_its_origin_on_are_rewritten(
    bundle, origin, series, scale
):
    rewritten = UPDATES[UPDATES.s.isin(series) & (UPDATES.t >= origin)]
    values = scale * np.random.default_rng(0).random(len(rewritten))
    changed = bundle.add_table_rows("updates", rewritten.assign(y=values, visits=values + 99, price=values))
    is_unaffected = (TEST.origin <= origin).to_numpy()
    before, after = (model.predict(TEST).y.to_numpy() for model in (bundle, changed))
    np.testing.assert_allclose(after[is_unaffected], before[is_unaffected], rtol=1e-12)
    assert (after != before)[~is_unaffected].any()

    # Other models read columns that the autoregression does not, so all are compared.
    rows = to_rows(TEST[is_unaffected], bundle.manifest.inputs)
    expected, actual = (
        ForecastStep(model.steps[0].store, with_sequences=True).prepare(rows) for model in (bundle, changed)
    )
    assert {name.partition("/")[0] for name in expected} >= {f"${name}" for name in get_args(Family)}
    for name, column in expected.items():
        np.testing.assert_array_equal(actual[name], column, name)
