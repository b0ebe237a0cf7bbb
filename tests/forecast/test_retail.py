"""Demand features, deviance losses, and side tables that are known in advance."""

import numpy as np
import pandas as pd
import pytest

import podium
from podium.effort import Effort
from podium.features import encode_features
from podium.models import Data
from podium.schema import to_rows
from podium_forecast.data.holidays import WorkCalendar
from podium_forecast.models.forecasters import GlobalLightGBM
from podium_forecast.operator import iterate_features
from podium_serve.local import serving

DAYS = pd.date_range("2024-01-01", periods=130)
END = DAYS[-10]


def generate_sales():
    rng = np.random.default_rng(0)
    sales = pd.MultiIndex.from_product([list("abcdef"), DAYS], names=["s", "t"]).to_frame(index=False)
    sales["promo"] = (rng.random(len(sales)) < 0.3).astype(int)
    return sales.assign(y=rng.poisson(1 + 11 * sales.promo))


SALES = generate_sales()
TRAIN = SALES[SALES.t < END][["s", "t", "y"]]
TEST = SALES[SALES.t >= END][["s", "t"]]
PROMOTIONS = SALES[["s", "t", "promo"]]
CUSTOMER_COUNTS = np.random.default_rng(1).poisson(3 + SALES.y)


def prepare_rows(examples, rows):
    return examples.steps[0].prepare(to_rows(rows, examples.inputs))


def restore_units(columns, name):
    return columns[name] * columns["$scale"] + columns["$centre"]


@pytest.fixture(scope="module")
def load_with_table(load_examples):
    def load(table, on="s", time="t", name="plan", **keys):
        tables = {name: {"path": table, "on": on, "time": time}}
        return load_examples(train=TRAIN, test=TEST, tables=tables, max_examples=300, **keys)

    return load


@pytest.mark.parametrize(
    ("day", "expected"),
    [
        ("2012-04-06", "2011-04-22"),  # Good Friday
        ("2012-04-22", "2011-03-27"),  # 364 days after Easter Sunday
        ("2013-11-29", "2012-11-23"),  # The day after Thanksgiving
        ("2012-12-24", "2011-12-24"),
        ("2012-08-10", "2011-08-12"),
    ],
)
def test_days_are_matched_to_the_same_event_of_the_previous_year(day, expected):
    times = np.array([pd.Timestamp(day).timestamp()])
    lag = WorkCalendar.from_region("US", times).compute_year_lags(times).item()
    assert pd.Timestamp(day) - pd.Timedelta(days=lag) == pd.Timestamp(expected)


def test_short_weekly_history_is_forecast_from_last_years_moving_holiday(load_examples):
    weeks = pd.date_range("2010-02-05", periods=120, freq="7D")
    rng = np.random.default_rng(0)
    pattern = np.tile(rng.uniform(95, 105, 52), 3)[:120]
    pattern[weeks.isin(pd.to_datetime(["2010-04-02", "2011-04-22", "2012-04-06"]))] = 500
    sales = pd.concat(pd.DataFrame({"s": size, "t": weeks, "y": size * pattern}) for size in (1, 2, 3))
    test = sales[sales.t >= weeks[90]]
    examples = load_examples(train=sales[sales.t < weeks[90]], test=test[["s", "t"]], holidays="US")
    assert examples.config.baseline == "last_year"
    assert examples.columns["$time"].min() == weeks[52].timestamp()
    rows = test[test.t.isin(pd.to_datetime(["2012-04-06", "2012-04-20"]))]
    np.testing.assert_allclose(prepare_rows(examples, rows)["$centre"], rows.y, rtol=0.12)


def test_demand_features_match_a_reference(load_examples):
    train = SALES[SALES.t < END].assign(price=lambda rows: 4.0 - rows.promo).drop(columns="promo")
    train.loc[(train.s == "a") & (train.t < DAYS[60]), "y"] = 0
    train.loc[(train.s == "a") & (train.t >= DAYS[115]), "y"] = 0
    test = pd.DataFrame({"s": "a", "t": DAYS[120:122], "price": [4.0, 3.0]})
    columns = prepare_rows(load_examples(train=train, test=test, max_examples=300), test)
    sold = train.y[train.s == "a"].to_numpy()
    launched = sold[np.flatnonzero(sold)[0] :]
    assert columns["$windows/level"][0] == pytest.approx(launched.mean())
    assert columns["$intermittency/steps_since_launch"][0] == len(launched) - 1
    assert columns["$intermittency/steps_since_demand"][0] == np.flatnonzero(sold[::-1])[0]
    expected_rate = pd.Series(launched).ewm(halflife=14).mean().iloc[-1]
    assert restore_units(columns, "$intermittency/demand_rate_14")[0] == pytest.approx(
        expected_rate, rel=1e-5
    )
    np.testing.assert_allclose(columns["$promotions/relative_to_usual(price)"], [0, -1 / 7], rtol=1e-6)
    np.testing.assert_allclose(restore_units(columns, "$promotions/covariate_regression"), [1, 12], rtol=0.3)


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_deviance_losses_estimate_the_mean_and_reject_negative_targets(load_examples, loss):
    def fit_model(train):
        examples = load_examples(
            train=train, test=PROMOTIONS.loc[TEST.index], metric="rmse", max_examples=1500
        )
        features = [feature for feature in iterate_features(examples) if feature.name == "at_time(promo)"]
        rows = np.arange(len(examples))
        data = Data.from_examples(
            examples, features, encode_features(features, examples, rows, rows)[1], rows
        )
        model = GlobalLightGBM().fit(data, None, {"loss": loss, "rounds": 60}, Effort())
        return pd.Series(examples.restored(rows, model.predict(data)[:, 0])).groupby(data.x[:, 0]).mean()

    train = SALES.loc[TRAIN.index]
    np.testing.assert_allclose(fit_model(train), [1, 12], rtol=0.15)
    with pytest.raises(podium.InputError, match="non-negative"):
        fit_model(train.assign(y=train.y - 1))


@pytest.mark.slow
def test_known_table_is_served_and_refreshed_with_a_tweedie_model(tmp_path):
    keys = {"series": "s", "time": "t", "target": "y", "metric": "rmse", "max_examples": 3000, "folds": 2}
    tables = {"plan": {"path": PROMOTIONS, "on": "s", "time": "t"}}
    task = podium.Task(
        kind="forecast",
        train=TRAIN,
        test=TEST,
        tables=tables,
        models="global_lightgbm",
        trials=1,
        settings={"global_lightgbm": {"loss": "tweedie"}},
        **keys,
    )
    podium.run(task, budget=600, out=tmp_path / "run", cores=1, quiet=True)
    forecast = pd.read_csv(tmp_path / "run" / "submission.csv").y
    assert np.mean(abs(forecast - (1 + 11 * SALES.promo[TEST.index].to_numpy()))) < 1
    with serving(tmp_path / "run") as server, server.client() as client:
        np.testing.assert_allclose(client.predict(TEST).y, forecast, rtol=1e-6)
    bundle = podium.load(tmp_path / "run")
    bundle.refresh({"plan": TEST.assign(promo=1)})
    assert bundle.predict(TEST).y.min() > 6
    with pytest.raises(podium.InputError, match="'t' is empty in row 1"):
        bundle.refresh({"plan": TEST[:1].assign(promo=1, t=pd.NaT)})


def test_sparse_table_joined_on_the_time_gives_indicators(load_with_table):
    calendar = pd.DataFrame(
        {"t": DAYS[[5, 9, 60, 100, 123]], "event": ["fair", "race", "fair", "race", "fair"]}
    )
    examples = load_with_table(calendar, on="t", time=None)
    columns = prepare_rows(examples, TEST[:5])
    assert not examples.task.tables
    assert columns["$covariates/at_time(plan.event=fair)"].tolist() == [0, 0, 0, 1, 0]
    assert not columns["$covariates/at_time(plan.event=race)"].any()


@pytest.mark.parametrize(
    ("name", "day_indices", "is_carried"),
    [
        ("price", [0, 3, 40, 100, 119, 129], True),
        ("oil", np.flatnonzero(DAYS.day_of_week < 5), True),
        ("discount", [0, 3, 40, 100, 119, 129], False),
    ],
)
def test_sparse_table_carries_prices_and_smooth_series(load_with_table, name, day_indices, is_carried):
    values = pd.Series(np.add(day_indices, 0.5), DAYS[day_indices], name=name)
    table = values.rename_axis("t").reset_index()
    examples = load_with_table(table, on="t", time=None, known_in_advance=["plan"])
    store = examples.steps[0].store
    steps = store.config.grid.to_steps(to_rows(TEST[:10], examples.inputs)["t"])
    expected = values.reindex(DAYS).ffill() if is_carried else values.reindex(DAYS, fill_value=0)
    actual = store.table_panels[0].read_covariates(np.zeros(10, int), steps)[0]
    assert actual.tolist() == expected[-10:].tolist()


@pytest.mark.parametrize(
    "copy",
    [
        {"y": 1.5},
        {"units": SALES.y},
        {"revenue": 2.5 * SALES.y + np.random.default_rng(0).normal(0, 0.05, len(SALES))},
        {"score": np.log1p(SALES.y)},
        {"yesterday": SALES.groupby("s").y.shift(1)},
        {"next_week": SALES.groupby("s").y.shift(-7)},
    ],
    ids=lambda copy: next(iter(copy)),
)
def test_copies_of_the_target_never_become_covariates(load_with_table, copy):
    table = PROMOTIONS.assign(**copy)
    assert load_with_table(table, known_in_advance=["plan"]).config.sequence_covariates == ["plan.promo"]


def test_total_of_the_target_never_becomes_a_covariate(load_with_table):
    table = SALES.groupby("t", as_index=False).agg(all_sold=("y", "sum"))
    assert load_with_table(table, on="t", time=None).config.sequence_covariates == []


@pytest.mark.parametrize(
    ("table", "keys"),
    [
        (SALES, {}),
        (PROMOTIONS[PROMOTIONS.t < END], {}),
        (PROMOTIONS.assign(t=PROMOTIONS.t + pd.Timedelta(hours=3)), {}),
        (PROMOTIONS, {"known_in_advance": []}),
        (PROMOTIONS.assign(customers=CUSTOMER_COUNTS), {}),
        (PROMOTIONS.assign(promo_sales=CUSTOMER_COUNTS * SALES.promo), {}),
    ],
    ids=["observations", "ends_at_origin", "between_steps", "disabled", "measurement", "named_as_sales"],
)
def test_other_dated_tables_are_read_as_of_the_origin(load_with_table, table, keys):
    examples = load_with_table(table, **keys)
    assert list(examples.task.tables) == ["plan"]
    assert not examples.config.known_tables


@pytest.mark.parametrize(
    ("name", "columns", "is_known"),
    [
        ("shelves", {"is_empty": (SALES.y == 0) * 1}, False),
        ("shelves", {"demand": np.where(SALES.y > 3, "high", "low")}, False),
        ("shelves", {}, False),
        ("promotions", {"out_of_stock": (SALES.y == 0) * 1}, False),
        ("promotions", {"display": SALES.promo}, True),
        ("shelves", {"on_promotion": SALES.promo}, True),
    ],
)
def test_flag_is_known_in_advance_only_with_the_name_of_a_plan(load_with_table, name, columns, is_known):
    examples = load_with_table(SALES[["s", "t"]].assign(**columns), name=name)
    assert bool(examples.config.known_tables) == is_known
    assert (name in examples.task.tables) != is_known


LIST_PRICES = pd.Series(np.random.default_rng(3).uniform(1, 2, len(SALES)))
PAID_PRICES = LIST_PRICES.where(SALES.y > 0)
MEASURED_PRICES = {
    "empty": (PAID_PRICES, "has a value exactly where the target is not 0"),
    "zero": (PAID_PRICES.fillna(0), "marks exactly the steps at which the target is 0"),
    "carried": (PAID_PRICES.groupby(SALES.s).ffill(), "changes only where the target is not 0"),
}


@pytest.fixture(scope="module")
def load_with_column(load_examples):
    def load(sales=SALES, test_columns=None, **keys):
        test = sales[sales.t >= END].drop(columns="y").assign(**test_columns or {})
        return load_examples(train=sales[sales.t < END], test=test, max_examples=300, **keys)

    return load


@pytest.mark.parametrize("source", ["inferred_table", "joined_table", "test"])
@pytest.mark.parametrize(("prices", "reason"), MEASURED_PRICES.values(), ids=MEASURED_PRICES)
def test_price_paid_is_not_known_in_advance(
    load_with_table, load_with_column, source, prices, reason, caplog
):
    if source == "test":
        config = load_with_column(SALES.assign(price=prices)).config
        assert [column.name for column in config.past_covariates] == ["price"]
    else:
        keys = {"on": ["s", "t"], "time": None} if source == "joined_table" else {}
        config = load_with_table(PROMOTIONS.assign(price=prices), **keys).config
    expected = {"inferred_table": [], "joined_table": ["plan.promo"], "test": ["promo"]}
    assert config.sequence_covariates == expected[source]
    assert reason in caplog.text


@pytest.mark.parametrize("keys", [{}, {"on": ["s", "t"], "time": None}], ids=["inferred", "joined"])
def test_table_with_a_row_for_each_sale_is_not_known_in_advance(load_with_table, keys):
    table = PROMOTIONS.assign(price=LIST_PRICES)[SALES.y > 0]
    assert not load_with_table(table, **keys).config.known_tables


def test_known_in_advance_overrides_the_evidence(load_with_table, load_with_column, caplog):
    by_table = load_with_table(PROMOTIONS.assign(price=PAID_PRICES), known_in_advance=["plan"])
    assert by_table.config.sequence_covariates == ["plan.promo", "plan.price"]
    by_column = load_with_column(SALES.assign(price=PAID_PRICES), known_in_advance=["price"])
    assert by_column.config.sequence_covariates == ["promo", "price"]
    assert "known_in_advance" not in caplog.text


def test_column_that_is_empty_in_test_is_a_past_covariate(load_with_column, caplog):
    config = load_with_column(SALES.assign(visits=CUSTOMER_COUNTS), {"visits": np.nan}).config
    assert [column.name for column in config.past_covariates] == ["visits"]
    assert "is empty in `test`" in caplog.text


def test_ambiguous_columns_stay_covariates_with_a_warning(load_with_column, caplog):
    columns = {"is_open": (SALES.y > 0) * 1, "price_paid": LIST_PRICES, "score": SALES.y + LIST_PRICES / 99}
    config = load_with_column(SALES.assign(**columns)).config
    assert config.sequence_covariates == ["promo", *columns]
    for reason in ("marks exactly the steps", "is named like a measurement", "repeats a target"):
        assert f"although it {reason}" in caplog.text


def test_plans_beside_launches_and_closing_days_give_no_warning(load_with_column, caplog):
    is_closed = (SALES.t.dt.day_of_week == 6) & (SALES.s < "d") | SALES.t.isin(DAYS[::11])
    is_launched = SALES.t >= DAYS[SALES.s.map(ord) % 6 * 9]
    weekly_prices = LIST_PRICES.groupby([SALES.s, SALES.t.dt.to_period("W")]).transform("first")
    sales = SALES.assign(
        y=(SALES.y + 1) * (is_launched & ~is_closed),
        price=weekly_prices.where(is_launched),
        discount=(LIST_PRICES * SALES.promo).where(~is_closed | (SALES.t.dt.day_of_week == 6)),
    )
    assert load_with_column(sales).config.sequence_covariates == ["promo", "price", "discount"]
    assert "known_in_advance" not in caplog.text


@pytest.mark.parametrize("is_sparse", [False, True])
def test_total_gets_the_mean_of_its_series_covariates(load_with_table, is_sparse):
    table = PROMOTIONS[PROMOTIONS.promo == 1] if is_sparse else PROMOTIONS
    examples = load_with_table(table, totals=[[]], known_in_advance=["plan"])
    columns = prepare_rows(examples, pd.DataFrame({"s": "*", "t": DAYS[-10:]}))
    expected = PROMOTIONS.groupby("t").promo.mean()[-10:]
    values = columns[f"$covariates/at_time({'has_row(plan)' if is_sparse else 'plan.promo'})"]
    np.testing.assert_allclose(values[:10], expected, rtol=1e-6)
    assert values[10:20].tolist() == SALES.promo[120:130].tolist()


def test_plan_is_inferred_without_the_columns_that_end_with_train(load_with_table):
    table = PROMOTIONS.assign(
        UnitPrice=np.random.default_rng(2).uniform(1, 2, len(SALES)),
        customers=np.where(SALES.t < END, CUSTOMER_COUNTS, np.nan),
        demand=pd.Series(np.where(SALES.y > 3, "high", "low")).where(SALES.t < END),
    )
    assert load_with_table(table).config.sequence_covariates == ["plan.promo", "plan.UnitPrice"]


def test_table_that_is_joined_on_the_time_and_ends_with_train_is_ignored(load_with_table):
    table = SALES[["s", "t"]].assign(customers=CUSTOMER_COUNTS)[SALES.t < END]
    examples = load_with_table(table, on=["s", "t"], time=None)
    assert not examples.config.known_tables
    assert not examples.task.tables


def test_table_that_matches_no_series_raises_input_error(load_with_table):
    with pytest.raises(podium.InputError, match=r"matches no series on \['s'\].*shop_a"):
        load_with_table(PROMOTIONS.assign(s="shop_" + PROMOTIONS.s))


def test_unknown_name_in_known_in_advance_raises_input_error(load_with_table):
    with pytest.raises(podium.InputError, match="Did you mean 'plan'"):
        load_with_table(PROMOTIONS, known_in_advance=["plans"])
