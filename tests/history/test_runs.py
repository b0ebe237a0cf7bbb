"""End-to-end runs on generated sales data, whose target depends only on the side tables."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import podium
from podium.effort import Effort
from podium.expressions import Evaluator
from podium.features import FeatureSet, Trying
from podium.task import load_task
from podium_serve.local import serving
from podium_table.candidates import Round
from podium_table.domain import TableDomain
from podium_table.history.operator import HistoryCandidates, SideTables
from support import run_quick_task

pytestmark = pytest.mark.slow

START = pd.Timestamp("2024-01-01")


def to_dates(numbers):
    return START + pd.to_timedelta(numbers, unit="D")


@pytest.fixture(scope="module")
def shop():
    rng = np.random.default_rng(0)
    size = 9000
    sales = pd.DataFrame(
        {
            "user": rng.integers(60, size=size),
            "at": to_dates(rng.integers(200, size=size)),
            "shop": rng.choice(list("abc"), size),
            "item_id": rng.integers(40, size=size),
            "approved": rng.integers(2, size=size),
            "value": rng.exponential(10, size).round(2),
        }
    )
    items = pd.DataFrame({"item_id": range(40), "weight": rng.exponential(1, 40)})
    users = pd.DataFrame({"user": range(55), "town": rng.choice(list("pqr"), 55)})
    rows = pd.DataFrame(
        {"user": rng.integers(62, size=900), "at": to_dates(np.sort(rng.integers(40, 200, 900)))}
    )
    rows = rows.assign(shop=rng.choice(list("abc"), 900)).reset_index(names="id")
    pairs = rows.merge(sales.merge(items), on="user", suffixes=("", "_sale"))
    return {"sales": sales, "items": items, "users": users, "rows": rows, "pairs": pairs}


def sum_sales(shop, column, query):
    """Return each row's sum of `column` over its user's sales that match `query`. `age` is in days."""
    pairs = shop["pairs"].assign(age=lambda frame: (frame["at"] - frame["at_sale"]).dt.days)
    return pairs.query(query).groupby("id")[column].sum().reindex(shop["rows"].id, fill_value=0).to_numpy()


def build_task(shop, target, **keys):
    tables = {
        "sales": {"path": shop["sales"], "on": "user", "time": "at"},
        "items": {"path": shop["items"], "on": "item_id", "parent": "sales"},
        "users": {"path": shop["users"], "on": "user"},
    }
    keys["settings"] = {"lightgbm": {"rounds": 120, "learning_rate": 0.1}, **keys.get("settings", {})}
    train = shop["rows"].assign(y=target)[:750]
    test = shop["rows"][750:]
    return podium.Task(
        train=train, test=test, id="id", target="y", metric="rmse", time="at", tables=tables, **keys
    )


def compute_explained_variance(target, output_directory):
    return 1 - np.var(pd.read_csv(output_directory / "submission.csv").y - target[750:]) / np.var(
        target[750:]
    )


@pytest.fixture(scope="module")
def shop_run(shop, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("shop") / "run"
    target = sum_sales(shop, "value", "0 < age <= 14")
    return run_quick_task(build_task(shop, target), output_directory), output_directory, target


def test_windowed_sum_is_selected_and_named(shop_run):
    result, output_directory, target = shop_run
    assert "sum(sales.value, last 14d)" in result.features
    assert "no_history(sales)" in result.features
    assert compute_explained_variance(target, output_directory) > 0.9


@pytest.mark.parametrize(
    ("column", "query"),
    [
        ("value", "0 < age <= 28 and shop == shop_sale"),
        ("value", "0 < age <= 28 and approved == 1"),
        ("weight", "0 < age <= 7"),
    ],
    ids=["match", "flag", "two hops"],
)
def test_second_order_features_are_selected(shop, column, query, tmp_path):
    target = sum_sales(shop, column, query)
    run_quick_task(build_task(shop, target), tmp_path / "run")
    assert compute_explained_variance(target, tmp_path / "run") > 0.8


def test_events_at_or_after_row_time_do_not_leak(shop, tmp_path):
    target = sum_sales(shop, "value", "-1 <= age <= 0")
    run_quick_task(build_task(shop, target), tmp_path / "run")
    assert compute_explained_variance(target, tmp_path / "run") < 0.1


def test_moved_bundle_single_row_predictions_match_submission(shop, shop_run, tmp_path):
    output_directory = shop_run[1]
    test = shop["rows"][750:]
    bundle = podium.load(shutil.copytree(output_directory / "model", tmp_path / "moved"))
    single_row_predictions = pd.concat([bundle.predict(test[index : index + 1]) for index in range(20)])
    np.testing.assert_allclose(
        single_row_predictions.y, pd.read_csv(output_directory / "submission.csv").y[:20], rtol=1e-9
    )
    assert np.isfinite(bundle.predict(test[:2].assign(user=["new", None], at=[START, pd.NaT])).y).all()


def test_server_predictions_match_submission(shop, shop_run):
    with serving(shop_run[1]) as server:
        served = server.client().predict(shop["rows"][750:])
    np.testing.assert_allclose(served.y, pd.read_csv(shop_run[1] / "submission.csv").y, rtol=1e-9)


def test_refresh_changes_only_later_rows(shop, shop_run, tmp_path):
    directory = shutil.copytree(shop_run[1] / "model", tmp_path / "model")
    rows = pd.DataFrame({"user": 3, "shop": "a", "at": to_dates([190, 230, 231])})
    before = podium.load(directory).predict(rows).y
    podium.load(directory).refresh(
        {"sales": shop["sales"][:12].assign(user=3, at=to_dates([230])[0], value=20)}
    )
    after = podium.load(directory).predict(rows).y
    assert after[:2].tolist() == before[:2].tolist()
    assert after[2] > before[2] + 100


def test_successive_and_concurrent_refreshes_are_all_kept(shop, shop_run, tmp_path):
    directory = shutil.copytree(shop_run[1] / "model", tmp_path / "model")
    (tmp_path / "current").symlink_to(directory)
    user_files = [directory / "notes" / "steps" / "a.txt", directory / "steps" / "0" / "notes.json"]
    for path in user_files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    rows = pd.DataFrame({"user": [3, 4, 5, 6], "shop": "a", "at": to_dates([231] * 4)})
    sales = [
        {"sales": shop["sales"][:12].assign(user=user, at=to_dates([230])[0], value=20)} for user in rows.user
    ]
    bundle = podium.load(tmp_path / "current")
    before = bundle.predict(rows).y
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda tables: podium.load(directory).refresh(tables), sales[:2]))
    bundle.refresh(sales[2])
    bundle.refresh(sales[3])
    after = podium.load(directory).predict(rows).y
    assert (after > before + 100).all()
    assert bundle.predict(rows).y.tolist() == after.tolist()
    assert all(path.exists() for path in user_files)

    with pytest.raises(podium.InputError, match="uses no table 'absent'"):
        bundle.refresh({"sales": sales[0]["sales"].assign(value=50), "absent": rows})
    assert podium.load(directory).predict(rows).y.tolist() == after.tolist()


def test_candidate_columns_match_between_training_and_serving(shop):
    task = load_task(
        build_task(shop, sum_sales(shop, "value", "0 < age <= 14"), settings={"history": {"features": 5}})
    )
    known = FeatureSet(TableDomain().examples(task, Effort()))
    trying = Trying([(np.arange(600), np.arange(600, 750))], task.settings["history"], Effort())
    known = known.add_proposal(SideTables().propose(known, trying), "history")
    examples = known.examples
    names = []
    for batch in HistoryCandidates().batches(
        Round(examples, known.features, 1, Evaluator(examples.columns), Effort())
    ):
        names += [feature.name for feature in batch.features]
        served = (
            batch.steps[0]
            .narrowed(set(batch.columns))
            .prepare({name: column[:9] for name, column in examples.columns.items()})
        )
        for name, column in batch.columns.items():
            np.testing.assert_array_equal(served[name], column[:9])
    assert len(set(names)) == len(names) > 300
    for part in ("median(", "trend(", "same shop", "sales.shop = b", "same users.town, any key", ") / "):
        assert any(part in name for name in names), part


def test_search_adds_features_missing_from_initial_set(shop, tmp_path):
    target = sum_sales(shop, "value", "0 < age <= 14") + 2 * sum_sales(
        shop, "value", "0 < age <= 7 and approved == 1"
    )
    task = build_task(
        shop, target, settings={"history": {"features": 2}}, operators=["history", "search"], exclude=[]
    )
    result = run_quick_task(task, tmp_path / "run")
    assert any("sales.approved = 1" in name for name in result.features)
    assert compute_explained_variance(target, tmp_path / "run") > 0.7


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"feature": 3}, "mean 'features'"), ({"features": 0}, "greater than or equal to 1")],
)
def test_invalid_settings_raise_input_error(shop, settings, message, tmp_path):
    with pytest.raises(podium.InputError, match=message):
        run_quick_task(build_task(shop, np.arange(900.0), settings={"history": settings}), tmp_path / "run")


ON_DISK = {"history": {"large_table": 1}}


@pytest.mark.parametrize("time", ["at", None])
def test_on_disk_table_features_match_in_memory(shop, monkeypatch, time):
    for module in ("storage.loading", "aggregation.step"):
        monkeypatch.setattr(f"podium_table.history.{module}.BATCH_EVENT_COUNT", 1000)
    task = build_task(shop, sum_sales(shop, "weight", "0 < age <= 14"), operators="history").with_keys(
        time=time
    )
    in_memory, on_disk = (podium.select_features(task.with_keys(settings=keys)) for keys in ({}, ON_DISK))
    # Codes are numbered as the file is read, so they differ, and so may the mode's ties.
    shared = [
        name
        for name in in_memory.columns.intersection(on_disk.columns)
        if not re.search(r"mode|last\(", name)
    ]
    assert len(shared) > 40 and any("items.weight" in name for name in shared)
    pd.testing.assert_frame_equal(in_memory[shared], on_disk[shared], check_exact=True)


def test_on_disk_table_is_served_and_refreshed(shop, tmp_path):
    target = sum_sales(shop, "value", "0 < age <= 14")
    sales = shop["sales"]
    task = build_task(shop, target, settings=ON_DISK)
    run_quick_task(task, tmp_path)
    assert compute_explained_variance(target, tmp_path) > 0.85 and not list(
        tmp_path.glob("model/steps/*/view*")
    )
    before = pd.read_csv(tmp_path / "submission.csv").y
    with serving(tmp_path) as server:
        np.testing.assert_allclose(server.client().predict(task.test[:1]).y, before[:1], 1e-6)
    podium.load(tmp_path).refresh({"sales": sales[::2]})
    np.testing.assert_allclose(podium.load(tmp_path).predict(task.test).y, before, 1e-6)
    podium.load(tmp_path).refresh({"sales": sales.assign(value=sales.value + 1)})
    assert podium.load(tmp_path).predict(task.test).y.mean() > 1.3 * before.mean()
