"""A download's kind, keys and side tables are inferred, and its submission matches the sample."""

import numpy as np
import pandas as pd
import pytest

import podium
from podium.task import load_task
from podium_workbench.kaggle.task_file import write_task_file
from support import run_quick_task

WEEKS = pd.date_range("2023-01-06", periods=44, freq="7D").strftime("%Y-%m-%d")
DAYS = pd.date_range("2024-01-01", periods=100).strftime("%Y-%m-%d")


def write_tables(directory, **tables):
    for name, frame in tables.items():
        frame.to_csv(directory / f"{name}.csv", index=False)
    return directory


def split_rows(rows, is_test, target):
    return {"train": rows[~is_test], "test": rows[is_test].drop(columns=target)}


def list_joins(task):
    return {name: (table.on, table.time) for name, table in task.tables.items()}


def load_proposed_task(directory):
    """Return the directory's task, after checking that `init` writes the same one."""
    recognised = load_task(directory)
    initialized = load_task(write_task_file(directory))
    for key in initialized.model_fields_set - {"test"}:
        assert getattr(initialized, key) == getattr(recognised, key)
    assert initialized.model_fields_set == recognised.model_fields_set - {"notes"}
    return recognised


def generate_sales():
    rng = np.random.default_rng(0)
    rows = pd.MultiIndex.from_product([[1, 2, 3], [1, 2, 11, 12], WEEKS], names=["a", "b", "c"]).to_frame(
        False
    )
    rows.insert(0, "price", rng.integers(100, 900, len(rows)))
    rows.insert(0, "region", np.where(rows["a"] == 1, "north", "south"))
    return rows.assign(
        promo=rng.integers(2, size=len(rows)), y=100 * rows["a"] + 20 * rows["b"] + rng.normal(size=len(rows))
    )


def split_sales(rows):
    return split_rows(rows, generate_sales()["c"] > WEEKS[39], "y")


def generate_orders():
    rng = np.random.default_rng(1)
    rows = pd.DataFrame({"id": range(600), "shop": rng.integers(8, size=600), "day": np.repeat(DAYS, 6)})
    return rows.assign(size=rng.integers(5, size=600), y=rows["shop"] + rng.normal(size=600))


def generate_purchases():
    rng = np.random.default_rng(2)
    users = rng.integers(60, size=1200)
    articles = [f"0{100 + number}" for number in 10 * (users % 4) + rng.integers(10, size=1200)]
    return pd.DataFrame(
        {"t_dat": np.repeat(DAYS, 12), "who": users, "what": articles, "channel": rng.integers(1, 3, 1200)}
    )


@pytest.mark.parametrize(
    "times", [WEEKS, range(44), WEEKS.str.replace("-", "")], ids=["date", "step", "integer"]
)
def test_forecast_is_found_without_known_column_names(tmp_path, times):
    rows = generate_sales().assign(c=np.tile(times, 12))
    task = load_proposed_task(write_tables(tmp_path, **split_sales(rows)))
    assert (task.kind, task.series, task.time, task.target) == ("forecast", ["a", "b"], "c", ["y"])


def test_single_series_is_forecast(tmp_path):
    rows = pd.DataFrame({"day": DAYS, "y": np.sin(np.arange(100))})
    tables = split_rows(rows, rows.index >= 90, "y")
    task = load_task(write_tables(tmp_path, **tables, sample_submission=tables["test"].assign(y=0.5)))
    assert (task.kind, task.series, task.time, task.id) == ("forecast", [], "day", None)


@pytest.mark.parametrize("shape", ["orders", "one_row_a_day", "hours", "classes", "shuffled"])
def test_table_with_a_date_stays_a_table(tmp_path, shape):
    rng = np.random.default_rng(3)
    feature = rng.normal(size=100)
    sales = generate_sales().rename(columns={"c": "day"})
    rows = {
        "orders": generate_orders(),
        "one_row_a_day": pd.DataFrame({"day": DAYS, "x": feature, "y": 2 * feature}),
        "hours": sales.rename(columns={"b": "hour"}),
        "classes": sales.assign(y=(sales["y"] > 300).astype(int)),
        "shuffled": sales,
    }[shape]
    is_test = rng.random(len(rows)) < 0.2 if shape == "shuffled" else rows["day"].rank(pct=True) > 0.9
    task = load_task(write_tables(tmp_path, **split_rows(rows, is_test, "y")))
    assert (task.kind, task.time) == ("table", None if shape == "shuffled" else "day")


@pytest.mark.slow
def test_forecast_uses_side_tables_and_compound_ids(tmp_path):
    sales = generate_sales()
    tables = split_sales(sales)
    expected = sales.loc[tables["test"].index].sample(frac=1, random_state=0)
    ids = expected["a"].astype(str) + "_" + expected["b"].astype(str) + "_" + expected["c"]
    write_tables(
        tmp_path,
        **tables,
        sampleSubmission=pd.DataFrame({"Id": ids, "y": 0}),
        stores=pd.DataFrame({"a": [1, 2, 3], "area": [50, 70, 20]}),
        weather=sales[["a", "c"]].drop_duplicates().assign(heat=np.arange(132) % 17 / 2),
        receipts=tables["train"].groupby(["a", "c"], as_index=False).agg(total=("y", "sum")),
    )
    task = load_proposed_task(tmp_path)
    assert list_joins(task) == {
        "stores": (["a"], None),
        "weather": (["a", "c"], None),
        "receipts": (["a"], "c"),
    }
    run_quick_task(task, tmp_path / "run", models=None, folds=2)
    submission = pd.read_csv(tmp_path / "run" / "submission.csv")
    assert list(submission) == ["Id", "y"] and submission["Id"].tolist() == ids.tolist()
    np.testing.assert_allclose(submission["y"], expected["y"], atol=8)
    assert podium.load(tmp_path / "run").predict(tables["test"][:1])["Id"].tolist() == [f"1_1_{WEEKS[40]}"]


@pytest.mark.slow
def test_sample_with_several_key_columns_sets_row_order(tmp_path):
    sales = generate_sales()
    tables = split_rows(sales, sales.index % 5 == 0, "y")
    expected = sales[::5][::-1][["a", "b", "c", "y"]]
    task = load_task(write_tables(tmp_path, **tables, sample_submission=expected.assign(y=0.5)))
    assert task.id is None
    run_quick_task(task, tmp_path / "run")
    submission = pd.read_csv(tmp_path / "run" / "submission.csv")
    assert submission[["a", "b", "c"]].to_numpy().tolist() == expected[["a", "b", "c"]].to_numpy().tolist()
    assert np.corrcoef(submission["y"], expected["y"])[0, 1] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(("user_header", "separator"), [("who", " "), ("Customer", ",")])
def test_recommendations_match_sample_without_train_and_test(tmp_path, user_header, separator):
    users = [*range(61, 0, -1)]
    write_tables(
        tmp_path,
        transactions=generate_purchases(),
        articles=pd.DataFrame({"what": [f"0{100 + n}" for n in range(40)], "color": list("rgby") * 10}),
        views=generate_purchases()[["who", "t_dat"]][::3],
        sample_submission=pd.DataFrame(
            {user_header: users, "list": separator.join(["0101", "0102", "0103"])}
        ),
    )
    task = load_proposed_task(tmp_path)
    assert (task.kind, task.train.name, task.metric) == ("recommend", "transactions.csv", "map@3")
    assert (task.user, task.item, task.time) == ("who", "what", "t_dat")
    assert list_joins(task) == {"articles": (["what"], None), "views": (["who"], "t_dat")}
    run_quick_task(task if separator == "," else load_task(tmp_path), tmp_path / "run", models=None, folds=2)
    submission = pd.read_csv(tmp_path / "run" / "submission.csv", dtype=str)
    assert list(submission) == [user_header, "list"] and submission[user_header].tolist() == list(
        map(str, users)
    )
    assert submission["list"].str.fullmatch(separator.join([r"01\d\d"] * 3)).all()
    first_items = submission["list"].str[:4].astype(int)
    assert np.mean((first_items - 100) // 10 == np.array(users) % 4) > 0.8


def test_several_logs_are_ambiguous(tmp_path):
    sample = pd.DataFrame({"who": range(60), "list": "0101 0102"})
    write_tables(tmp_path, carts=generate_purchases(), orders=generate_purchases(), sample_submission=sample)
    with pytest.raises(podium.InputError, match=r"`train` could be carts\.csv, orders\.csv"):
        load_task(tmp_path)


def test_side_tables_that_could_leak_are_dated_or_left_out(tmp_path):
    orders = generate_orders()
    later = (pd.to_datetime(orders["day"]) + pd.Timedelta(days=3)).dt.strftime("%Y-%m-%d")
    write_tables(
        tmp_path,
        **split_rows(orders, orders.index >= 480, "y"),
        prices=orders[["shop", "size"]].drop_duplicates().assign(price=lambda rows: rows.index / 2),
        shops=pd.DataFrame({"shop": range(8), "opened": WEEKS[:8]}),
        deliveries=orders[["id"]].assign(delivered=later),
        repairs=orders[["shop"]].assign(opened=orders["day"], closed=later),
        visits=orders[["shop"]].assign(booked=orders["day"], seen=later[::-1].to_numpy()),
        reviews=orders[["shop"]].assign(stars=orders["y"].round()),
        solution=orders[["id", "y"]],
        grades=orders[["id"]][:480].assign(grade=orders["y"] * 2),
    )
    (tmp_path / "broken.parquet").write_text("no table")
    task = load_proposed_task(tmp_path)
    assert list_joins(task) == {
        "prices": (["shop", "size"], None),
        "shops": (["shop"], None),
        "deliveries": (["id"], "delivered"),
        "repairs": (["shop"], "closed"),
    }
    unused = {note.split()[2].partition(".")[0] for note in task.notes if note.startswith("Not used")}
    assert unused == {"broken", "grades", "reviews", "solution", "visits"}
    assert "# [tables.visits]" in (tmp_path / "task.toml").read_text()


@pytest.mark.parametrize("has_date", [True, False])
def test_events_are_left_out_if_rows_have_a_date_that_is_not_the_time(tmp_path, has_date):
    orders = generate_orders()
    rows = orders if has_date else orders.drop(columns="day")
    visits = orders[["shop"]].assign(at=orders["day"])
    task = load_task(write_tables(tmp_path, **split_rows(rows, rows.index % 5 == 0, "y"), visits=visits))
    assert list_joins(task) == ({} if has_date else {"visits": (["shop"], "at")})


def test_forecast_rows_come_from_sample_ids_without_a_test_table(tmp_path):
    tables = split_sales(generate_sales())
    test = tables["test"][["b", "a", "c"]].astype(str)
    sample = pd.DataFrame({"id": test.agg("_".join, axis=1), "y": 0})
    task = load_proposed_task(write_tables(tmp_path, train=tables["train"], sample_submission=sample))
    assert (task.kind, task.series, task.time, task.target) == ("forecast", ["a", "b"], "c", ["y"])
    assert pd.read_csv(load_task(tmp_path).test, dtype=str).to_dict("list") == test.to_dict("list")


def test_lists_of_classes_stay_a_table_task(tmp_path):
    rows = generate_orders().assign(y=np.tile(["oak", "elm", "ash"], 200))
    tables = split_rows(rows, rows.index % 5 == 0, "y")
    task = load_task(
        write_tables(tmp_path, **tables, sample_submission=tables["test"][["id"]].assign(y="oak elm"))
    )
    assert (task.kind, task.metric) == ("table", "map@2")


@pytest.mark.parametrize(("week_count", "expected_kind"), [(40, "forecast"), (44, "table")])
def test_event_log_through_the_test_period_makes_a_table_task(tmp_path, week_count, expected_kind):
    sales = generate_sales()
    events = sales.loc[sales["c"].isin(WEEKS[:week_count]), ["b", "c", "price"]].rename(columns={"c": "at"})
    events = events.assign(price=events["price"] + 0.5)
    rows = sales.assign(b=sales["b"] + 20 * (sales["a"] - 1)).drop(columns="a")
    events = pd.concat(events.assign(b=events["b"] + offset) for offset in (0, 20, 40))
    task = load_task(write_tables(tmp_path, **split_sales(rows), events=events))
    assert (task.kind, task.time, list_joins(task)) == (expected_kind, "c", {"events": (["b"], "at")})
