"""Rows that are added beside the indexes give the same results as rebuilt indexes."""

import pickle

import numpy as np
import pandas as pd
import pytest

from history.test_joins import build_profile
from podium import InputError
from podium.arrays import take_rows
from podium_table.history.aggregation.specs import Aggregation, EventGroup, Window
from podium_table.history.aggregation.step import History
from podium_table.history.storage import database, recent_rows, refresh, tables
from podium_table.history.storage.columns import GAP, MAIN_TABLE, ColumnRef, Link
from podium_table.history.storage.disk_index import build_disk_index

VALUE, SHOP, SALES_GAP = (ColumnRef("sales", name) for name in ("value", "shop", GAP))
TOWN = ColumnRef("users", "town")
WINDOWS = [Window(), Window(12), Window.from_count(3)]
STATISTICS = ["sum", "deviation", "trend", "first", "last", "median", "mode", "distinct"]


def generate_sales(seed, row_count, shops="abc"):
    rng = np.random.default_rng(seed)
    columns = {
        "user": rng.choice([*range(1, 7 + seed), None], row_count),
        "shop": rng.choice([*shops, None], row_count),
        "item": rng.choice(list("wxyz"), row_count),
        "at": rng.integers(1, 60 + 5 * seed, row_count),
        "value": rng.choice([*rng.normal(size=20), np.nan], row_count),
    }
    return pd.DataFrame(columns)


def move_sales_to_disk(stored):
    sales, disk_index = build_disk_index([stored.files["sales"]], ["user"])
    return database.Database(stored.joins, stored.files | {"sales": sales}, {"sales": disk_index})


def build_step(time="at", is_on_disk=False, joins_prices=False):
    """Return a step with every kind of event group, and rows to score."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "user": rng.integers(1, 11, 15),
            "shop": rng.choice(list("abd"), 15),
            "at": rng.integers(80, size=15),
        }
    )
    items = pd.DataFrame({"item": list("xyw"), "kind": ["food", "toy", "toy"], "size": [1, 10, 50]})
    users = pd.DataFrame({"user": range(1, 6), "town": list("pqpqp")})
    rain = pd.DataFrame({"town": list("pqpq"), "at": [3, 10, 4, 20], "mm": [1, 2, 4, 8]})
    tags = pd.DataFrame({"item": list("xxy"), "score": [1, 2, 10]})
    prices = pd.DataFrame({"item": list("xyxw"), "at": [2, 5, 30, 40], "price": [1, 2, 4, 8]})
    sources = {
        "sales": {"path": generate_sales(0, 300), "on": "user", "time": "at"},
        "items": {"path": items, "on": "item", "parent": "sales"},
        "tags": {"path": tags, "on": "item", "parent": "sales"},
        "prices": {"path": prices, "on": "item", "time": "at", "parent": "sales"},
        "users": {"path": users, "on": "user"},
        "rain": {"path": rain, "on": "town", "time": "at", "parent": "users"},
    }
    same_shop = (Link(SHOP, ColumnRef(MAIN_TABLE, "shop")),)
    latest_item = (Link(ColumnRef("prices", "item"), ColumnRef("sales", "item")),)
    sales = EventGroup("sales")
    merged = EventGroup("sales", is_merged=True)
    subjects = [
        (sales, SHOP, WINDOWS),
        (sales, ColumnRef("items", "size"), WINDOWS),
        (sales, ColumnRef("items", "kind"), WINDOWS[:1]),
        (merged, VALUE, WINDOWS[1:]),
        (merged, SALES_GAP, WINDOWS[1:]),
        (EventGroup("sales", where=(SHOP, "b")), SALES_GAP, WINDOWS),
        (EventGroup("sales", where=(ColumnRef("items", "kind"), "toy")), VALUE, WINDOWS),
        (EventGroup("sales", match=same_shop, is_pooled=True), VALUE, WINDOWS[1:]),
        (EventGroup("sales", match=(Link(SHOP, SHOP),), is_pooled=True), VALUE, WINDOWS[1:]),
        (EventGroup("prices", match=latest_item, is_pooled=True), ColumnRef("prices", "price"), WINDOWS),
        (EventGroup("tags"), ColumnRef("tags", "score"), WINDOWS),
        (EventGroup("rain"), ColumnRef("rain", "mm"), WINDOWS),
        (EventGroup("users"), TOWN, WINDOWS[:1]),
    ]
    subjects += [(sales, ColumnRef("prices", "price"), WINDOWS[:1])] * joins_prices
    subjects = [subject for subject in subjects if not (is_on_disk and subject[0].is_pooled)]
    aggregations = [
        Aggregation(statistic, group, column, window)
        for group, column, windows in subjects
        for window in windows
        for statistic in STATISTICS
    ]
    profile = build_profile(sources, rows, time=time)
    if is_on_disk:
        profile.full_database = move_sales_to_disk(profile.full_database)
    aggregations.append(Aggregation("since_last", sales))
    return profile.build_step({"all": aggregations}), take_rows(profile.examples.columns, slice(15))


def assert_same_results(step, expected_database, rows):
    expected = History(expected_database, step.cutoff, step.blocks).compute_aggregations(rows)
    np.testing.assert_allclose(step.compute_aggregations(rows), expected, rtol=1e-12, atol=1e-12)
    for row in (0, 7):
        actual = step.compute_aggregations(take_rows(rows, [row]))
        np.testing.assert_allclose(actual[:, 0], expected[:, row], rtol=1e-12, atol=1e-12)


def test_peers_by_attribute_follow_new_events_and_new_attributes():
    base_step, rows = build_step()
    peers = EventGroup("sales", match=(Link(TOWN, TOWN),), is_pooled=True)
    step = History(base_step.database, "at", {"all": [Aggregation("sum", peers, VALUE)]})
    expected_database = step.database
    for table, frame in [
        ("sales", generate_sales(1, 40)),
        ("users", pd.DataFrame({"user": [1, 6], "town": ["q", "p"]})),
        ("sales", generate_sales(2, 40)),
    ]:
        step = step.refreshed(table, frame)
        expected_database = refresh.add_rows(expected_database, table, frame)
        assert_same_results(step, expected_database, rows)


@pytest.mark.parametrize("time", ["at", None])
def test_recent_rows_give_the_results_of_rebuilt_indexes(time):
    step, rows = build_step(time)
    indexes = step.indexes
    expected_database = step.database
    batches = [
        ("sales", generate_sales(1, 40, shops="dab")),
        ("users", pd.DataFrame({"user": [1, 8], "town": ["q", "p"]})),
        ("sales", pd.concat([generate_sales(1, 40, shops="dab"), generate_sales(3, 30, shops="ed")])),
        ("rain", pd.DataFrame({"town": ["q"], "at": [30], "mm": [16]})),
        ("prices", pd.DataFrame({"item": list("xz"), "at": [20, 3], "price": [16, 32]})),
    ]
    snapshots = []
    for table, frame in batches:
        step = step.refreshed(table, frame)
        expected_database = refresh.add_rows(expected_database, table, frame)
        snapshots.append((step, expected_database))
    assert step.indexes is indexes
    first_step, first_database = snapshots[0]
    for table, frame in [
        ("sales", generate_sales(2, 9)),
        ("items", pd.DataFrame({"item": ["z"], "kind": "toy", "size": 3})),
    ]:
        snapshots.append((first_step.refreshed(table, frame), refresh.add_rows(first_database, table, frame)))
    snapshots.append((pickle.loads(pickle.dumps(step)), expected_database))
    for snapshot, snapshot_database in snapshots:
        assert_same_results(snapshot, snapshot_database, rows)


def test_save_links_stored_files_until_recent_rows_exceed_the_limit(tmp_path, monkeypatch):
    for module in (database, recent_rows):
        monkeypatch.setattr(module, "MIN_MAPPED_ROWS", 100)
    step, rows = build_step()
    expected_database = step.database
    step.save(tmp_path / "0")
    # The limit is a tenth of the 300 stored rows.
    for number, is_linked in [(1, True), (2, True), (3, False)]:
        frame = pd.concat([generate_sales(0, 300), generate_sales(number, 12, shops="de")])
        expected_database = refresh.add_rows(expected_database, "sales", frame)
        History.load(tmp_path / str(number - 1), 2).refreshed("sales", frame).save(tmp_path / str(number))
        assert (tmp_path / str(number) / "view0/times.npy").samefile(
            tmp_path / "0/view0/times.npy"
        ) == is_linked
        assert_same_results(History.load(tmp_path / str(number), 2), expected_database, rows)


def generate_joined_batch(rng):
    """Return a table and rows for it that no stored sale is joined to, in any order with their sales."""
    table = rng.choice(["sales", "sales", "items", "tags", "prices", "users"])
    items = rng.choice(list("mnop"), 2)
    if table == "sales":
        sales = generate_sales(rng.integers(1, 9), 8, shops="abf")
        return table, sales.assign(item=rng.choice(list("mnopx"), 8), value=rng.normal(size=8))
    columns = {
        "items": {"item": items, "kind": rng.choice(["toy", "tool"], 2), "size": rng.integers(9, size=2)},
        "tags": {"item": items, "score": rng.integers(9, size=2)},
        "prices": {"item": [items[0], "x"], "at": rng.integers([1, 64], 99), "price": rng.normal(size=2)},
        "users": {"user": rng.integers(1, 11, 2), "town": rng.choice(list("pqr"), 2)},
    }
    return table, pd.DataFrame(columns[table])


@pytest.mark.slow
@pytest.mark.parametrize("is_on_disk", [False, True])
@pytest.mark.parametrize(("seed", "time"), [(0, "at"), (1, None)])
def test_joined_and_on_disk_rows_give_rebuilt_results(seed, time, is_on_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(recent_rows, "MIN_MAPPED_ROWS", 100)
    monkeypatch.setattr(recent_rows, "MAX_SAVED_FRACTION", 1)
    step, rows = build_step(time, is_on_disk, joins_prices=True)
    rows["at"] = rows["at"] + 40
    expected_database = step.database
    step.save(tmp_path / "stored")
    step = History.load(tmp_path / "stored", History.version)
    step.build_caches()
    rng = np.random.default_rng(seed)
    snapshots = []
    for _ in range(12):
        table, frame = generate_joined_batch(rng)
        step = step.refreshed(table, frame)
        expected_database = refresh.add_rows(expected_database, table, frame)
        snapshots.append((step, expected_database))
    step.save(tmp_path / "refreshed")
    assert (tmp_path / "refreshed/tables/joins.json").samefile(tmp_path / "stored/tables/joins.json")
    snapshots.append((History.load(tmp_path / "refreshed", History.version), expected_database))
    for snapshot, snapshot_database in snapshots[2::3] + snapshots[-1:]:
        assert_same_results(snapshot, snapshot_database, rows)


@pytest.fixture
def summarize_small_tables(monkeypatch):
    monkeypatch.setattr(recent_rows, "MIN_MAPPED_ROWS", 100)
    monkeypatch.setattr(recent_rows, "MAX_SAVED_FRACTION", 1)
    monkeypatch.setattr(tables, "MAX_INLINE_LABELS", 0)


def save_and_load(step, directory):
    step.save(directory)
    return History.load(directory, History.version)


@pytest.mark.slow
@pytest.mark.usefixtures("summarize_small_tables")
@pytest.mark.parametrize("is_on_disk", [False, True])
def test_refreshes_read_no_stored_label_and_give_rebuilt_results(is_on_disk, tmp_path):
    step, rows = build_step(is_on_disk=is_on_disk, joins_prices=True)
    rows["at"] = rows["at"] + 40
    expected_database = step.database
    step.save(tmp_path / "0")
    pattern = "0-labels*" if is_on_disk else "*-labels*"
    label_bytes = {path.name: path.read_bytes() for path in (tmp_path / "0/tables").glob(pattern)}
    assert label_bytes
    for name, data in label_bytes.items():
        # Only the footer stays valid, so decoding the file raises an error.
        (tmp_path / "0/tables" / name).write_bytes(b"\xff" * 32 + data[32:])
    rng = np.random.default_rng(2)
    for number in range(1, 9):
        table, frame = generate_joined_batch(rng)
        expected_database = refresh.add_rows(expected_database, table, frame)
        loaded = History.load(tmp_path / str(number - 1), History.version)
        loaded.refreshed(table, frame).save(tmp_path / str(number))
    for name, data in label_bytes.items():
        (tmp_path / "0/tables" / name).write_bytes(data)
    step = History.load(tmp_path / "8", History.version)
    assert_same_results(step, expected_database, rows)
    assert_same_results(pickle.loads(pickle.dumps(step)), expected_database, rows)


@pytest.mark.usefixtures("summarize_small_tables")
def test_saved_summaries_reject_what_the_stored_rows_reject(tmp_path):
    step, _ = build_step()
    loaded = save_and_load(step, tmp_path)
    sales = generate_sales(1, 20)
    for frame in (
        sales[:3].assign(user=["ann", "bob", "cyd"]),
        sales.assign(user=range(20, 40)),
        sales.assign(at=1.7e12),
    ):
        with pytest.raises(InputError) as expected:
            step.refreshed("sales", frame)
        with pytest.raises(InputError) as actual:
            loaded.refreshed("sales", frame)
        assert str(actual.value) == str(expected.value)
    assert loaded.refreshed("sales", sales[:3].assign(user=["ann", "bob", "1"]))
    assert loaded.refreshed("sales", sales[:3].assign(user=[20, 21, 22]))


@pytest.mark.usefixtures("summarize_small_tables")
def test_stored_keys_are_still_known_after_another_table_causes_a_rewrite(tmp_path):
    loaded = save_and_load(build_step()[0], tmp_path / "first")
    changed = loaded.refreshed("items", pd.DataFrame({"item": ["x"], "kind": "toy", "size": 7}))
    rewritten = save_and_load(changed, tmp_path / "second")
    for user in range(1, 7):
        assert rewritten.refreshed("sales", generate_sales(1, 20).assign(user=[*range(20, 39), user]))


@pytest.mark.usefixtures("summarize_small_tables")
@pytest.mark.parametrize(
    ("table", "columns"),
    [
        ("items", {"item": "x", "kind": "toy", "size": 7}),
        ("tags", {"item": "z", "score": 7}),
        ("prices", {"item": "y", "at": 30, "price": 7}),
    ],
)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_row_that_stored_events_are_joined_to_changes_their_results(table, columns, is_loaded, tmp_path):
    step, rows = build_step(joins_prices=True)
    step = save_and_load(step, tmp_path) if is_loaded else step
    frame = pd.DataFrame([columns])
    expected_database = refresh.add_rows(step.database, table, frame)
    refreshed = step.refreshed(table, frame)
    assert not np.array_equal(refreshed.compute_aggregations(rows), step.compute_aggregations(rows), True)
    assert_same_results(refreshed, expected_database, rows)


def test_only_an_attribute_row_that_equals_the_current_one_keeps_the_indexes():
    step, _ = build_step()
    original = pd.DataFrame({"item": ["x"], "kind": "food", "size": 1})
    assert step.refreshed("items", original).indexes is step.indexes
    changed = step.refreshed("items", original.assign(size=2))
    assert changed.refreshed("items", original).indexes is not changed.indexes


@pytest.mark.parametrize(("name", "value"), [("kind", "toy"), ("kind", None), ("size", 2), ("size", np.nan)])
def test_attribute_row_keeps_the_indexes_if_only_an_unread_column_differs(name, value):
    base_step, rows = build_step()
    frame = pd.DataFrame({"item": list("xy"), "kind": ["food", "toy"], "size": [1.0, 10]})
    frame.loc[0, name] = value
    for read_name in ("kind", "size"):
        blocks = {"all": [Aggregation("last", EventGroup("sales"), ColumnRef("items", read_name))]}
        step = History(base_step.database, "at", blocks).narrowed({"all"})
        refreshed = step.refreshed("items", frame)
        assert (refreshed.indexes is step.indexes) == (read_name != name)
        assert_same_results(refreshed, refresh.add_rows(step.database, "items", frame), rows)


def test_key_check_counts_recent_keys_as_known():
    step, _ = build_step()
    frame = generate_sales(1, 3).assign(user=["ann", "bob", "cyd"])
    with pytest.raises(InputError, match="matches no key"):
        step.refreshed("sales", frame)
    assert step.refreshed("sales", frame[:1]).refreshed("sales", frame)
