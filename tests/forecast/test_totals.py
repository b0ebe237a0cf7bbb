"""Totals by attribute, and their reconciliation."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import podium
from podium_forecast.reconciliation import ErrorCovariance, Hierarchy, Reconciler
from podium_serve.local import serving

DAYS = pd.date_range("2024-01-01", periods=90)
AISLES = {"apple": "fruit", "pear": "fruit", "milk": "dairy"}
TOTALS = [("*", "*"), ("north", "*"), ("south", "*"), ("aisle=fruit", "*"), ("aisle=dairy", "*")]


def generate_sales():
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([["north", "south"], AISLES, DAYS], names=["shop", "item", "day"])
    sales = index.to_frame(index=False)
    sales["aisle"] = sales["item"].map(AISLES)
    sales["discount"] = rng.integers(3, size=len(sales)) / 10
    sales["display"] = rng.choice(["front", "back"], len(sales))
    mean = 20 * (1 + 3 * sales.discount) * (1 + (sales.display == "front") / 2)
    return sales.assign(sold=rng.poisson(mean))


SALES = generate_sales()
TRAIN = SALES[SALES.day < DAYS[-4]]
MEMBER_ROWS = SALES[SALES.day >= DAYS[-4]].drop(columns=["sold", "aisle"])
TOTAL_ROWS = pd.DataFrame(TOTALS, columns=["shop", "item"]).merge(pd.DataFrame({"day": DAYS[-4:]}), "cross")
TEST = pd.concat([MEMBER_ROWS, TOTAL_ROWS], ignore_index=True)


def build_task(**keys):
    defaults = {"train": TRAIN, "test": TEST, "series": ["shop", "item"], "time": "day", "target": "sold"}
    defaults |= {"totals": [[], "shop", "aisle"], "metric": "rmse", "max_examples": 1500, "folds": 2}
    return podium.Task(kind="forecast", **defaults | keys)


def assert_coherent(forecasts):
    sold = forecasts.set_index(["shop", "item", "day"]).sold.unstack()
    members = sold.drop(TOTALS)
    aisles = members.groupby(members.index.get_level_values("item").map(AISLES)).sum()
    expected = [
        members.sum(),
        *members.groupby("shop").sum().to_numpy(),
        aisles.loc["fruit"],
        aisles.loc["dairy"],
    ]
    np.testing.assert_allclose(sold.loc[TOTALS], expected, rtol=1e-6)


@pytest.fixture(scope="module", params=["mint", "bottom_up"])
def result(request, tmp_path_factory):
    keys = {"quantiles": [0.1, 0.9]} if request.param == "mint" else {}
    task = build_task(reconciliation=request.param, models="global_lightgbm", trials=1, **keys)
    return podium.run(task, budget=600, out=tmp_path_factory.mktemp("totals") / "run", cores=1, quiet=True)


@pytest.mark.slow
def test_forecasts_sum_to_their_totals_in_any_batch(result):
    submission = pd.read_csv(result.folder / "submission.csv")
    assert_coherent(submission)
    assert (
        submission.sold[: len(MEMBER_ROWS)].corr(SALES.sold[MEMBER_ROWS.index].reset_index(drop=True)) > 0.6
    )
    for row in (0, 13, len(TEST) - 1):
        alone = podium.load(result.folder).predict(TEST.iloc[[row]])
        np.testing.assert_allclose(
            alone.filter(like="sold"), submission.filter(like="sold").iloc[[row]], rtol=1e-6
        )
    bundle = podium.load(result.folder)
    np.testing.assert_array_equal(bundle.predict(TEST).sold, bundle.predict(TEST).sold)
    assert bundle.predict(TEST[:0]).empty


@pytest.mark.slow
@pytest.mark.parametrize("result", ["mint"], indirect=True)
def test_totals_are_served_and_follow_a_partial_refresh(result):
    bundle = podium.load(result.folder)
    with serving(result.folder) as server, server.client() as client:
        np.testing.assert_allclose(
            client.predict(TEST[::-1]).sold, bundle.predict(TEST).sold[::-1], rtol=1e-6
        )
    update = SALES[SALES.day == DAYS[-4]][:1].assign(sold=1000)
    refreshed = bundle.add_table_rows("updates", update)
    assert_coherent(refreshed.predict(TEST[TEST.day > DAYS[-4]]))
    store = refreshed.steps[0].store
    total = store.find_series_indices(
        {"shop": np.array(["*"], object), "item": np.array(["*"], object), "day": np.zeros(1)}
    )
    latest = store.targets.read_last_before(total, store.steps.max() + 1)
    assert latest.item() == 1000 + TRAIN[TRAIN.day == DAYS[-5]].sold[1:].sum()


def test_mint_matches_the_dense_formula():
    rng = np.random.default_rng(0)
    summation = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1]], float)
    covariance = ErrorCovariance(rng.uniform(0.5, 9, (1, 7)), rng.normal(size=(1, 7, 3)))
    base = rng.normal(size=(1, 7, 2))
    hierarchy = Hierarchy(np.arange(7), sparse.csr_array(summation))
    actual = Reconciler(hierarchy, covariance, np.array([-np.inf])).reconcile_forecasts(base)
    precision = np.linalg.inv(
        np.diag(covariance.variances[0]) + covariance.factors[0] @ covariance.factors[0].T
    )
    full = np.vstack([np.eye(4), summation])
    expected = full @ np.linalg.solve(full.T @ precision @ full, full.T @ precision @ base[0])
    np.testing.assert_allclose(actual[0], expected)


def test_error_covariance_is_estimated_from_backtests():
    expected = np.array([[1, 1.6, 0], [1.6, 4, 0], [0, 0, 9]])
    errors = np.random.default_rng(0).multivariate_normal(np.zeros(3), expected, 400)
    steps, nodes = np.indices(errors.shape).reshape(2, -1)
    prior = ErrorCovariance.from_naive_errors(np.ones((1, 3)))
    fitted = prior.fit_errors(0 * nodes, nodes, steps, errors.ravel())
    actual = np.diag(fitted.variances[0]) + fitted.factors[0] @ fitted.factors[0].T
    np.testing.assert_allclose(actual, expected, atol=0.6, rtol=0.1)


def test_horizon_rows_include_totals_which_the_score_excludes(load_examples):
    examples = load_examples(build_task(test=None, horizon=2))
    assert len(examples.series_names) == 6 + len(TOTALS)
    assert examples.truth[examples.is_total].max() > 3 * examples.truth[~examples.is_total].mean()
    prediction = (examples.target + examples.is_total)[:, None]
    assert examples.judge(np.arange(len(examples)))(prediction) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    "keys",
    [
        {"train": TRAIN[(TRAIN["item"] != "pear") | (TRAIN.day < DAYS[60])], "test": None, "horizon": 2},
        {"test": TEST[TEST["item"] != "pear"]},
    ],
    ids=["discontinued", "absent_from_test"],
)
def test_latest_totals_equal_the_sums_of_the_reconciled_series(load_examples, keys):
    step = load_examples(build_task(max_examples=200, **keys)).steps[0]
    hierarchy = step.hierarchy
    (latest,) = step.store.targets.read_last_before(hierarchy.series, step.store.steps.max() + 1)
    assert hierarchy.member_count == 4
    np.testing.assert_allclose(hierarchy.summation @ latest[:4], latest[4:])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"totals": ["aisles"]}, "Did you mean 'aisle'"),
        ({"totals": [["shop", "item"]]}, "sums nothing"),
        ({"totals": ["shop", "aisle"]}, r"`test` has the total \['\*', '\*'\]"),
        ({"train": TRAIN.replace({"item": {"milk": "*"}})}, "name of a total"),
    ],
)
def test_invalid_totals_raise_input_error(load_examples, keys, message):
    with pytest.raises(podium.InputError, match=message):
        load_examples(build_task(**keys))
