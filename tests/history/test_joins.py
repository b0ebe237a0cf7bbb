"""The history step on small tables whose results can be computed by hand."""

import pickle

import numpy as np
import pandas as pd
import pytest

from podium import InputError, Task
from podium.effort import Effort
from podium.features import FeatureSet, encode_features
from podium.task import load_task
from podium_table.domain import TableDomain
from podium_table.history.aggregation.specs import Aggregation, EventGroup, Window
from podium_table.history.aggregation.step import History
from podium_table.history.storage.columns import GAP, MAIN_TABLE, ColumnRef, Link
from podium_table.history.storage.loading import load_database
from podium_table.history.synthesis.candidates import CandidateFactory, generate_attribute_candidates
from podium_table.history.synthesis.formulas import make_numeric
from podium_table.history.synthesis.initial import choose_feature_count
from podium_table.history.synthesis.join_report import report_joins
from podium_table.history.synthesis.profiling import TableProfile
from podium_table.history.synthesis.proposals import evaluate_candidates, propose_block

nan = np.nan
ROWS = pd.DataFrame({"user": ["1", "2", "3"], "shop": ["a", "b", "a"], "at": 10})
SALES = pd.DataFrame(
    {
        "user": [1, 1, 1, 1, 2, 2, None],
        "shop": ["a", "b", "b", "a", "b", "a", "a"],
        "order": [1, 2, 3, 4, 5, 6, 7],
        "item": ["x", "y", "x", "x", "y", "z", "x"],
        "at": [2, 9, 9, 10, 5, 11, 1],
        "value": [1, 2, 4, 100, 8, 100, 100],
    }
)
ITEMS = pd.DataFrame({"item": ["x", "y", "w"], "kind": ["food", "toy", "toy"], "size": [1, 10, 50]})
USERS = pd.DataFrame({"user": [1, 3, 2], "town": ["p", "p", "q"], "born": [4, 12, 6]})
BASE = {"sales": {"path": SALES, "on": "user", "time": "at"}}
WITH_ITEMS = BASE | {"items": {"path": ITEMS, "on": "item", "parent": "sales"}}
VALUE = ColumnRef("sales", "value")
SALES_GROUP = EventGroup("sales")


def build_profile(tables, rows=ROWS, **keys):
    train = pd.concat([rows] * 4, ignore_index=True).assign(y=lambda frame: frame.index * 1.5)
    task = load_task(
        Task(**{"train": train, "target": "y", "metric": "rmse", "time": "at", "tables": tables, **keys})
    )
    examples = TableDomain().examples(task, Effort())
    return TableProfile(examples, load_database(examples))


def compute_first_rows(step, profile):
    return step.compute_aggregations({name: column[:3] for name, column in profile.examples.columns.items()})


def assert_aggregations(tables, expected, tmp_path, **keys):
    """Check `expected` against the training step, and against a narrowed step that was saved and loaded."""
    profile = build_profile(tables, **keys)
    step = profile.build_step({"all": list(expected)})
    pickle.loads(pickle.dumps(step)).narrowed({"all"}).save(tmp_path)
    for version in (step, History.load(tmp_path, 1)):
        assert not len(
            version.prepare({name: column[:0] for name, column in profile.examples.columns.items()})["all"]
        )
        np.testing.assert_allclose(compute_first_rows(version, profile), list(expected.values()), rtol=1e-6)


def test_windows_gaps_and_merged_events_aggregate_correctly(tmp_path):
    baskets = EventGroup("sales", is_merged=True)
    expected = {
        Aggregation("sum", SALES_GROUP, VALUE): [7, 8, 0],
        Aggregation("sum", SALES_GROUP, VALUE, Window(5)): [6, 8, 0],
        Aggregation("mean", SALES_GROUP, VALUE, Window.from_count(2)): [3, 8, nan],
        Aggregation("median", SALES_GROUP, VALUE): [2, 8, nan],
        Aggregation("since_last", SALES_GROUP): [1, 5, nan],
        Aggregation("mean", SALES_GROUP, ColumnRef("sales", GAP)): [3.5, nan, nan],
        Aggregation("events", baskets): [2, 1, 0],
        Aggregation("max", baskets, VALUE): [6, 8, nan],
        Aggregation("last", baskets, ColumnRef("sales", GAP)): [7, nan, nan],
    }
    assert_aggregations(BASE, expected, tmp_path)


def test_match_and_where_conditions_filter_events(tmp_path):
    same_shop = (Link(ColumnRef("sales", "shop"), ColumnRef(MAIN_TABLE, "shop")),)
    expected = {
        Aggregation("sum", EventGroup("sales", match=same_shop), VALUE): [1, 8, 0],
        Aggregation("sum", EventGroup("sales", where=(ColumnRef("sales", "shop"), "b")), VALUE): [6, 8, 0],
        Aggregation("sum", EventGroup("sales", where=(ColumnRef("items", "kind"), "food")), VALUE): [5, 0, 0],
        Aggregation("sum", EventGroup("sales", match=same_shop, is_pooled=True), VALUE): [101, 14, 101],
    }
    assert_aggregations(WITH_ITEMS, expected, tmp_path)


def test_two_hop_compound_key_and_shared_file_joins_aggregate_correctly(tmp_path):
    tables = WITH_ITEMS | {"here": {"path": SALES, "on": ["user", "shop"], "time": "at"}}
    expected = {
        Aggregation("sum", SALES_GROUP, ColumnRef("items", "size")): [12, 10, 0],
        Aggregation("distinct", SALES_GROUP, ColumnRef("items", "kind")): [2, 1, 0],
        Aggregation("sum", EventGroup("here"), ColumnRef("here", "value")): [1, 8, 0],
    }
    assert_aggregations(tables, expected, tmp_path)


def test_attribute_columns_serve_as_join_keys(tmp_path):
    rain = pd.DataFrame({"town": ["p", "p", "q"], "at": [3, 10, 4], "mm": [1, 100, 2]})
    tables = BASE | {"users": {"path": USERS, "on": "user"}}
    tables["rain"] = {"path": rain, "on": "town", "time": "at", "parent": "users"}
    town = ColumnRef("users", "town")
    expected = {
        Aggregation("last", EventGroup("users"), ColumnRef("users", "born")): [4, 6, 12],
        Aggregation("sum", EventGroup("rain"), ColumnRef("rain", "mm")): [1, 2, 1],
        Aggregation("sum", EventGroup("sales", match=(Link(town, town),), is_pooled=True), VALUE): [7, 8, 7],
    }
    assert_aggregations(tables, expected, tmp_path)


def test_nested_event_time_is_maximum_of_parent_and_child(tmp_path):
    payments = pd.DataFrame({"order": [1, 1, 2, 4], "at": [3, 10, 9, 1], "paid": [1, 100, 2, 100]})
    prices = pd.DataFrame({"item": ["x", "x", "x", "y"], "at": [1, 5, 9, 9], "price": [1, 2, 100, 100]})
    tags = pd.DataFrame({"item": ["x", "x", "y"], "score": [1, 2, 10]})
    tables = BASE | {
        "payments": {"path": payments, "on": "order", "time": "at", "parent": "sales"},
        "prices": {"path": prices, "on": "item", "time": "at", "parent": "sales"},
        "tags": {"path": tags, "on": "item", "parent": "sales"},
    }
    expected = {
        Aggregation("sum", EventGroup("payments"), ColumnRef("payments", "paid")): [3, 0, 0],
        Aggregation("sum", SALES_GROUP, ColumnRef("prices", "price")): [3, 0, 0],
        Aggregation("sum", EventGroup("tags"), ColumnRef("tags", "score")): [16, 10, 0],
    }
    assert_aggregations(tables, expected, tmp_path)


def test_undated_events_are_always_visible(tmp_path):
    tables = {"sales": {"path": SALES, "on": "user", "undated": True}}
    assert_aggregations(tables, {Aggregation("sum", SALES_GROUP, VALUE): [107, 108, 0]}, tmp_path)


def test_rows_without_times_use_table_end_as_cutoff(tmp_path):
    expected = {
        Aggregation("sum", SALES_GROUP, VALUE): [107, 108, 0],
        Aggregation("events", SALES_GROUP, window=Window(1.5)): [1, 1, 0],
    }
    assert_aggregations(BASE, expected, tmp_path, time=None)


def test_times_in_different_zones_compare_in_utc(tmp_path):
    times = ["2024-03-31T00:59:00+00:00", "2024-03-31T03:00:00+02:00", "2024-03-30T20:58:00-04:00"]
    sales = pd.DataFrame({"user": 1, "at": times, "value": [1, 10, 100]})
    rows = ROWS.assign(at=pd.Timestamp("2024-03-31 01:00"))
    tables = {"sales": BASE["sales"] | {"path": sales}}
    assert_aggregations(tables, {Aggregation("sum", SALES_GROUP, VALUE): [101, 0, 0]}, tmp_path, rows=rows)


def evaluate_by_name(profile, candidates):
    candidates = list(candidates)
    return dict(
        zip(
            (candidate.name for candidate in candidates),
            evaluate_candidates(profile, candidates, np.arange(3)),
            strict=True,
        )
    )


def test_time_per_restricts_history_to_same_user():
    profile = build_profile({"sales": {"path": SALES, "on": "shop", "time": "at"}}, time_per="user")
    features = evaluate_by_name(profile, CandidateFactory(profile, "sales").generate_initial(2))
    assert features["sum(sales.value, same user)"].tolist() == [1, 8, 0]
    assert all("same user" in name or name == "no_history(sales)" for name in features)


def test_entity_without_history_falls_back_to_peer_mean():
    users = pd.DataFrame({"user": range(1, 9), "town": list("pqpqpqpq")})
    sales = pd.concat([SALES, pd.DataFrame({"user": [4, 6, 8, 10], "at": 1, "value": 50})])
    profile = build_profile(
        {"sales": BASE["sales"] | {"path": sales}, "users": {"path": users, "on": "user"}}
    )
    features = evaluate_by_name(profile, CandidateFactory(profile, "sales").generate_peer_statistics([VALUE]))
    name = "mean(sales.value) or mean(sales.value, same users.town, any key)"
    np.testing.assert_allclose(features[name], [7 / 3, 8, 7 / 3])


def test_attributes_exclude_future_dates_and_target():
    users = USERS.assign(born=pd.to_datetime(USERS.born, unit="D"), y=[1, 2, 3])
    profile = build_profile(
        {"users": {"path": users, "on": "user"}}, ROWS.assign(at=pd.Timestamp(10, unit="D"))
    )
    features = evaluate_by_name(profile, generate_attribute_candidates(profile, "users"))
    assert set(features) == {"users.town", "age(users.born)"}
    np.testing.assert_array_equal(features["age(users.born)"] / 86400, [6, 4, nan])


def test_refresh_adds_each_event_once_and_replaces_attributes(tmp_path):
    profile = build_profile(WITH_ITEMS)
    profile.build_step(
        {
            "all": [
                Aggregation("sum", SALES_GROUP, VALUE),
                Aggregation("sum", SALES_GROUP, ColumnRef("items", "size")),
            ]
        }
    ).save(tmp_path)
    newer = pd.concat([SALES, SALES[:1].assign(user=3, item="w", value=5)])
    step = History.load(tmp_path, 1).refreshed("sales", newer).refreshed("sales", newer.tail(1))
    assert compute_first_rows(step, profile).tolist() == [[7, 8, 5], [12, 10, 50]]
    step = step.refreshed("items", ITEMS.tail(1).assign(size=60))
    assert compute_first_rows(step, profile).tolist() == [[7, 8, 5], [12, 10, 60]]
    assert step.refreshed("elsewhere", newer) is None
    with pytest.raises(InputError, match="no column 'value'"):
        step.refreshed("sales", newer.drop(columns="value"))


def test_narrowed_steps_drop_unused_columns_and_merge_losslessly():
    profile = build_profile(WITH_ITEMS | {"users": {"path": USERS, "on": "user"}})
    step = profile.build_step(
        {
            "value": [Aggregation("sum", SALES_GROUP, VALUE)],
            "size": [Aggregation("max", SALES_GROUP, ColumnRef("items", "size"))],
        }
    )
    value = step.narrowed({"value"})
    size = step.narrowed({"size"})
    assert {file: set(stored_table.columns) for file, stored_table in value.database.files.items()} == {
        "sales": {"user", "at", "value"}
    }
    assert value.reads == {"user", "at"}
    assert step.narrowed({"other"}) is None
    np.testing.assert_array_equal(
        compute_first_rows(value.merged(size), profile), compute_first_rows(step, profile)
    )


def test_match_rates_are_reported():
    rates = report_joins(build_profile(WITH_ITEMS)).table.set_index("table")["match rate"]
    assert rates.to_dict() == pytest.approx({"sales": 2 / 3, "items": 6 / 7})


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        ({"path": SALES.assign(user="u1")}, {}, "'sales' matches no row"),
        ({"path": SALES[:0]}, {}, "'sales' matches no row"),
        ({"path": SALES.drop(columns="user")}, {}, "no column 'user'"),
        ({"path": SALES.assign(at="soon")}, {}, "column 'at'"),
        ({"path": SALES.assign(at=1.7e12)}, {}, "in one unit"),
        ({"path": SALES.assign(at=50)}, {}, "no event before any row"),
        ({"parent": "sale"}, {}, "Did you mean 'sales'"),
        ({"parent": "sales"}, {}, "its own ancestor"),
        ({"path": SALES.drop(columns="shop")}, {"time_per": "shop"}, "must have that column"),
    ],
)
def test_invalid_table_raises_input_error(change, keys, message):
    with pytest.raises(InputError, match=message):
        report_joins(build_profile({"sales": BASE["sales"] | change}, **keys))


def build_stale_profile(test_times, **keys):
    """Return the profile of a table whose events at the times 0 to 999 have their time as value."""
    sales = pd.DataFrame({"user": 1, "at": np.arange(1000), "value": np.arange(1000) + 0.5})
    rows, test = (pd.DataFrame({"user": "1", "at": x}) for x in (np.arange(400, 1000, 5), test_times))
    return build_profile({"sales": BASE["sales"] | {"path": sales}}, rows, test=test, **keys)


STALE_AGGREGATIONS = {
    "all": [Aggregation("last", SALES_GROUP, VALUE), Aggregation("events", SALES_GROUP, window=Window(10))]
}


def test_training_staleness_matches_test_lag():
    def compute_lags(test_times, **keys):
        profile = build_stale_profile(test_times, **keys)
        last_values, counts = profile.compute_values(profile.build_step(STALE_AGGREGATIONS))
        assert set(counts) == {10}
        return profile.examples.time - np.floor(last_values)

    lags = compute_lags([1020, 1100])
    assert 20 <= lags.min() < 35 and 90 < lags.max() <= 102
    assert set(compute_lags([1000, 1000])) == {1}
    assert set(compute_lags([1020, 1100], settings={"history": {"stale": False}})) == {1}


@pytest.mark.parametrize(("metric", "training_lags"), [("auc", (1, 1)), ("rmse", (20, 102))])
def test_only_classifiers_train_on_fresh_history_and_validation_stays_stale(metric, training_lags):
    sales = pd.DataFrame({"user": 1, "at": np.arange(1000), "value": np.arange(1000) + 0.5})
    train = pd.DataFrame({"user": "1", "at": np.arange(400, 1000, 5), "y": [0, 1] * 60})
    test = pd.DataFrame({"user": "1", "at": [1020, 1100]})
    profile = build_profile({"sales": BASE["sales"] | {"path": sales}}, train=train, test=test, metric=metric)
    proposal = propose_block(profile, [make_numeric(STALE_AGGREGATIONS["all"][0])])
    known = FeatureSet(profile.examples).add_proposal(proposal, "history")
    rows = np.arange(len(train))
    _, train_values, valid_values = encode_features(known.features, known.examples, rows, rows)
    train_lags, valid_lags = (known.examples.time - np.floor(x[:, 0]) for x in (train_values, valid_values))
    assert training_lags[0] <= train_lags.min() and train_lags.max() <= training_lags[1]
    assert valid_lags.min() >= 20


def test_rows_after_stale_table_are_aggregated_as_of_its_end(tmp_path):
    step = build_stale_profile([1020, 1100]).build_step(STALE_AGGREGATIONS)
    pickle.loads(pickle.dumps(step)).narrowed({"all"}).save(tmp_path)
    step = History.load(tmp_path, 2)
    rows = {"user": np.array(["1", "1"], object), "at": np.array([500.0, 1100.0])}
    assert step.compute_aggregations(rows).tolist() == [[499.5, 999.5], [10, 9]]
    step = step.refreshed("sales", pd.DataFrame({"user": 1, "at": [1050, 1051], "value": [1.5, 2.5]}))
    for version in (step, pickle.loads(pickle.dumps(step))):
        assert version.compute_aggregations(rows).tolist() == [[499.5, 2.5], [10, 2]]


def test_row_reads_current_value_of_table_under_its_latest_event():
    prices = pd.DataFrame({"item": list("xxxyy"), "at": [1, 9, 10, 1, 7], "price": [1, 2, 100, 4, 8]})
    tables = BASE | {"prices": {"path": prices, "on": "item", "time": "at", "parent": "sales"}}
    profile = build_profile(tables)
    features = evaluate_by_name(profile, CandidateFactory(profile, "sales").generate_initial(2))
    np.testing.assert_array_equal(features["last(sales.prices.price)"], [1, 4, nan])
    np.testing.assert_array_equal(features["last(prices.price, same sales.item, any key)"], [2, 8, nan])


def test_peers_include_keys_that_share_latest_occasion():
    races = np.repeat(np.arange(6), 3)
    results = pd.DataFrame({"user": [1, 2, 3] * 6, "race_id": races, "at": 3 * races, "value": np.arange(18)})
    profile = build_profile({"sales": BASE["sales"] | {"path": results}})
    features = evaluate_by_name(profile, CandidateFactory(profile, "sales").generate_peer_statistics([VALUE]))
    name = "mean(sales.value) - mean(sales.value, same sales.race_id, any key)"
    assert features[name].tolist() == [4.5 - 10, 5.5 - 10, 6.5 - 10]


@pytest.mark.parametrize(
    ("deadline", "memory", "expected"), [(0, np.inf, 66), (np.inf, np.inf, 120), (np.inf, 1e9, 83)]
)
def test_feature_count_grows_with_time_and_memory(deadline, memory, expected):
    assert choose_feature_count(300_000, Effort(deadline, memory=memory)) == expected
