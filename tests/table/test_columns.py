"""Features from delimited strings, ordinal words and related columns, and the trend model."""

import json
from uuid import UUID

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import podium
import podium_table
from podium.effort import Effort
from podium.expressions import Column, Evaluator, Vocabulary, evaluate
from podium.features import FeatureSet, Trying
from podium.inner_folds import InnerFolds
from podium.onnx_graph import Graph
from podium.task import load_task
from podium.testing import conformance
from podium_table.domain import TableDomain
from podium_table.encoders import RANDOM_FOLD_COUNT, TIME_FOLD_COUNT, Frequency
from podium_table.group_distributions import GroupDistribution
from podium_table.operators import build_vocabulary
from podium_table.related_columns import TimeDifferences, find_families
from podium_table.strings.expressions import LAST_PART, Matches, ParseNumber, Part, PartCount
from podium_table.strings.layout import infer_layout
from podium_table.strings.operator import Parts
from podium_table.strings.ordinals import rank_values
from support import run_quick_task

STRINGS = np.array(["B/12/P", "", "N/A", "é//", "/-1.5", "x/1e5", "a/ 7", "a\n/3", "1/" * 70], object)
AMENITIES = ["wifi", "pool", "pool table", "gym", "c++", "spa"]


def build_examples(train, **keys):
    return TableDomain().examples(load_task(podium.Task(train=train, target="y", **keys)), Effort())


def compute_features(operator, examples):
    """Return each feature's source, evaluated on the examples if it needs no fitting."""
    features = operator.propose(FeatureSet(examples), Trying([], {}, Effort())).features
    return {f.name: hasattr(f.source, "fit") or evaluate(f.source, examples.columns) for f in features}


def generate_passengers(groups, seed=0):
    """Return three rows for each of `groups`, with a signal in each kind of string."""
    rng = np.random.default_rng(seed)
    count = 3 * len(groups)
    deck, number, grade = (
        rng.integers(4, size=count),
        rng.integers(900, size=count),
        rng.integers(3, size=count),
    )
    lists = [rng.permutation(AMENITIES)[: rng.integers(5)].tolist() for _ in range(count)]
    return pd.DataFrame(
        {
            "id": [f"{group:04}_{member:02}" for group in groups for member in range(3)],
            "cabin": [f"{'ABCD'[d]}/{n}/P" for d, n in zip(deck, number, strict=True)],
            "amenities": [", ".join(items) for items in lists],
            "grade": np.array(["low", "medium", "high"])[grade],
            "y": deck + number / 300 + grade + np.arange(count) % 3 + [2 * ("pool" in x) for x in lists],
        }
    )


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (Part(Column("x"), "/", 0), ["B", "", "", "é", "", "x", "a", "a\n", "1"]),
        (Part(Column("x"), "/", 2), ["P", "", "", "", "", "", "", "", "1"]),
        (Part(Column("x"), "/", LAST_PART), ["P", "", "", "", "-1.5", "1e5", " 7", "3", "1/" * 7]),
        (PartCount(Column("x"), "/"), [3, 1, 1, 3, 2, 2, 2, 2, 64]),
        (ParseNumber(Part(Column("x"), "/", 1)), [12, np.nan, np.nan, np.nan, -1.5, np.nan, np.nan, 3, 1]),
        (Matches(Column("x"), "(?s:./.*)|"), [1, 1, 1, 1, 0, 1, 1, 0, 1]),
    ],
)
def test_string_primitive_is_equal_in_numpy_and_onnx_for_any_batch(expr, expected):
    expected = np.array(expected, object if isinstance(expr, Part) else float)
    graph = Graph({"x": STRINGS})
    model = graph.finish({"out": (graph.value(expr), expected)})
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for rows in [slice(None), slice(0), *(slice(row, row + 1) for row in range(len(STRINGS)))]:
        np.testing.assert_array_equal(evaluate(expr, {"x": STRINGS[rows]}), expected[rows])
        np.testing.assert_array_equal(session.run(None, {"x": STRINGS[rows]})[0], expected[rows])


def test_list_items_are_matched_whole():
    frame = generate_passengers(range(100))
    lists = [value.split(", ") if value else [] for value in frame["amenities"]]
    for column in (frame["amenities"], [str(items) for items in lists]):
        features = compute_features(Parts(), build_examples(pd.DataFrame({"a": column, "y": frame["y"]})))
        assert features["item_count(a)"].tolist() == list(map(len, lists))
        for item in AMENITIES:
            assert features[f"contains(a, {item})"].tolist() == [item in items for items in lists]


def test_names_give_title_and_family_statistics():
    names = [f"Family{row // 3}, {('Mr.', 'Mrs.')[row % 2]} Given{row}" for row in range(600)]
    features = compute_features(Parts(), build_examples(pd.DataFrame({"name": names, "y": np.arange(600)})))
    assert set(features) == {
        "target_mean(part(name, 1))",
        "frequency(part(name, 1))",
        "part(part(name, 2), 1)",
    }


@pytest.mark.parametrize(("keys", "expected"), [({"id": "key"}, set()), ({}, {"part(key, 1)"})])
def test_task_id_and_serial_numbers_are_no_features(keys, expected):
    frame = pd.DataFrame(
        {"key": [f"{'AB'[row % 2]}_{row}" for row in range(90)], "x": 0.5, "y": np.arange(90)}
    )
    assert set(compute_features(Parts(), build_examples(frame, **keys))) == expected


def test_id_groups_are_linked_unless_the_test_shares_them():
    frame = generate_passengers(range(300))[["id", "grade", "y"]].assign(x=np.arange(900))
    disjoint = build_examples(frame[:600], test=frame[600:], id="id")
    assert disjoint.units.tolist() == (np.arange(600) // 3).tolist()
    assert set(compute_features(Parts(), disjoint)) == set()
    code = Vocabulary(Part(Column("id"), "_", 0), frame["id"].str[:4].to_numpy(object))
    assert not Frequency(code).fit(disjoint, np.arange(600), Evaluator(disjoint.columns)).own.any()

    shared = build_examples(frame.drop(frame.index[::3]), test=frame[::3], id="id")
    assert shared.linked_units is None
    unnamed = build_examples(frame.drop(frame.index[::3]), test=frame[::3])
    assert "frequency(part(id, 1))" in compute_features(Parts(), unnamed)


@pytest.mark.parametrize(
    "values",
    [
        ["Strongly disagree", "Disagree", "Neutral", "Strongly-Agree"],
        ["S", "M", "L", "XL"],
        ["< 1 year", "1 year", "2 years", "10+ years"],
        ["under 18", "18-24", "25 to 34", "100 or more"],
        ["$9,000-$15,000", "$15,000-$50,000", "$50K-$100K", ">$100K"],
        ["2nd", "3rd", "7th-8th", "11th"],
    ],
)
def test_ordinal_values_are_ranked(values):
    np.testing.assert_array_equal(rank_values(np.array([*values, "other"], object)), [0, 1, 2, 3, np.nan])


def test_nominal_values_have_no_rank():
    assert rank_values(np.array(["red", "gold", "silver", "blue"], object)) is None


def test_time_columns_are_subtracted():
    start = pd.date_range("2020-01-01", periods=20)
    frame = pd.DataFrame({"a": start, "b": start + pd.to_timedelta(range(20), unit="D"), "y": range(20)})
    features = compute_features(TimeDifferences(), build_examples(frame))
    assert features["days_between(a, b)"].tolist() == list(range(20))


def test_columns_are_related_by_name_or_by_values():
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=99) for name in ("bill_1", "bill_2", "bill_3", "y")}
    columns |= {name: rng.normal(size=99).clip(0) for name in ("spa", "food", "shop")}
    columns |= {name: rng.integers(1, 6, 99) for name in ("taste", "service", "value")}
    assert find_families(build_examples(pd.DataFrame(columns))) == {
        "bill*": ["bill_1", "bill_2", "bill_3"],
        "amounts": ["spa", "food", "shop"],
        "1 to 5": ["taste", "service", "value"],
    }


@pytest.mark.parametrize("keys", [{}, {"time": "t"}])
@pytest.mark.parametrize(
    ("statistic", "reference"),
    [
        ("min", pd.Series.min),
        ("max", pd.Series.max),
        ("q75", lambda values: values.quantile(0.75, interpolation="nearest")),
        ("distinct_count", pd.Series.nunique),
    ],
)
def test_group_distribution_reads_only_visible_training_rows(statistic, reference, keys):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"k": rng.integers(9, size=80), "t": range(80), "y": rng.integers(20, size=80)})
    examples = build_examples(frame, **keys)
    rows = np.arange(60)
    code = Vocabulary(Column("k"), examples.columns["k"])
    fitted = GroupDistribution(code, None, statistic).fit(examples, rows, Evaluator(examples.columns))
    folds = InnerFolds.from_examples(examples).merge_folds(
        rows, TIME_FOLD_COUNT if keys else RANDOM_FOLD_COUNT
    )
    train = frame[:60].astype(float)
    expected = [reference(train.y[(train.k == train.k[row]) & folds.can_see(row, rows)]) for row in rows]
    np.testing.assert_array_equal(fitted.own, expected)
    expected = [reference(train.y[train.k == key]) for key in frame.k]
    np.testing.assert_array_equal(evaluate(fitted.expr, examples.columns), expected)


@pytest.mark.slow
def test_string_features_are_served_by_the_graph_alone(tmp_path):
    test = generate_passengers(range(300, 330), seed=1)
    task = podium.Task(train=generate_passengers(range(300)), test=test.drop(columns="y"), target="y")
    result = run_quick_task(task, tmp_path, exclude=["search", "autocross", "text"])
    assert {"part(cabin, 2)", "part(id, 2)", "contains(amenities, pool)", "ordinal(grade)"} <= set(
        result.features
    )
    bundle = podium.load(tmp_path)
    predicted = bundle.predict(test)["y"].to_numpy()
    assert not bundle.steps
    assert np.std(predicted - test["y"]) < 0.2 * test["y"].std()
    assert [bundle.predict(test[row : row + 1])["y"].item() for row in range(5)] == predicted[:5].tolist()


@pytest.mark.slow
def test_trend_continues_beyond_the_training_times(tmp_path):
    x = np.random.default_rng(0).normal(size=500)
    frame = pd.DataFrame(
        {"day": pd.date_range("2021-01-01", periods=500), "x": x, "y": np.arange(500) + 9 * x}
    )
    task = podium.Task(train=frame[:400], test=frame[400:].drop(columns="y"), target="y", time="day")
    run_quick_task(task, tmp_path, models=["lightgbm", "trend"], trials=2)
    assert np.abs(podium.load(tmp_path).predict(frame[400:])["y"] - frame["y"][400:].to_numpy()).mean() < 5


@pytest.mark.slow
def test_costly_table_with_a_dominant_trend_starts_with_a_pilot(tmp_path, monkeypatch):
    monkeypatch.setattr("podium.engine.context.training_cost.SECONDS_PER_VALUE", 1.0)
    monkeypatch.setattr("podium.engine.search.pilot.PILOT_VALUES", 1)
    monkeypatch.setattr("podium.engine.search.pilot.MIN_SAMPLE_ROWS", 100)
    monkeypatch.setattr(
        "podium.engine.search.planner.Planner._accepts_new_trials",
        lambda planner: not planner._leaderboard.records,
    )
    frame = pd.DataFrame({"day": np.arange(800), "x": np.arange(800) % 7, "y": np.arange(800) / 2})
    task = podium.Task(train=frame, target="y", time="day", models=["lightgbm", "trend"], exclude=["search"])
    podium.run(task, 300, tmp_path, cores=1, quiet=True)
    (trial,) = json.loads((tmp_path / "plan.json").read_text())["levels"][0]
    assert (trial["model"], {fit["timing"]["max_rows"] for fit in trial["fits"]}) == ("trend", {100})


@pytest.mark.slow
def test_components_pass_the_conformance_checks():
    frame = generate_passengers(range(150)).assign(day=pd.date_range("2021-01-01", periods=450))
    task = podium.Task(train=frame, id="id", target="y", time="day", folds=3)
    checks = [
        check for check in conformance(podium_table, task) if check.part in ("parts", "ordinal", "trend")
    ]
    assert {check.part for check in checks} == {"parts", "ordinal", "trend"}
    for check in checks:
        check()


def test_uuids_are_not_split():
    rng = np.random.default_rng(0)
    assert infer_layout(np.array([str(UUID(bytes=rng.bytes(16))) for _ in range(50)], object)) is None


def test_large_vocabulary_keeps_only_repeated_values(monkeypatch):
    monkeypatch.setattr("podium_table.operators.MAX_VOCABULARY_SIZE", 3)
    assert build_vocabulary(Column("x"), np.array(list("abbcdde"), object)).values.tolist() == ["b", "d"]
