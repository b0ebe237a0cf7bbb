"""Queries with several true items: time windows, set metrics and repeat purchases."""

import numpy as np
import pandas as pd
import pytest

import podium
from podium.effort import Effort
from podium.task import load_task
from podium_recommend.data.loading import RecommendData
from podium_recommend.data.schema import ITEM, QUERY
from podium_recommend.domain import RecommendDomain
from podium_serve.local import serving
from support import run_quick_task

DAY = 86_400
START = pd.Timestamp("2024-01-01")
END = START + pd.Timedelta(days=35)


def generate_purchases():
    """Return 42 days of trips, each with most of the user's 3 staples and with 2 random items."""
    rng = np.random.default_rng(0)
    rows = []
    for user in range(50):
        staples = rng.choice(80, 3, replace=False)
        for day in np.flatnonzero(rng.random(42) < 0.25):
            items = [*staples[rng.random(3) < 0.8], *rng.integers(80, size=2)]
            rows += [(f"u{user}", f"i{item}", START + pd.Timedelta(days=day)) for item in items]
    return pd.DataFrame(rows, columns=["user", "item", "date"])


PURCHASES = generate_purchases()
TRAIN = PURCHASES[PURCHASES["date"] < END].reset_index(drop=True)
ANSWERS = PURCHASES[PURCHASES["date"] >= END]
QUERIES = pd.DataFrame({"user": PURCHASES["user"].unique(), "date": END})
ITEMS = pd.DataFrame({"item": [f"i{n}" for n in range(80)], "aisle": [f"aisle {n % 8}" for n in range(80)]})


def build_task(**keys):
    defaults = {"train": TRAIN, "test": QUERIES, "time": "date", "metric": "map@4", "candidates": 15}
    tables = {"items": {"path": ITEMS, "on": "item"}}
    return load_task(podium.Task(kind="recommend", tables=tables, **defaults | keys))


def compute_average_precision(ranked, expected, k):
    hits = np.array([item in expected for item in ranked[:k]])
    return (hits * hits.cumsum() / np.arange(1, len(hits) + 1)).sum() / min(k, len(expected))


@pytest.fixture(scope="module")
def examples():
    return RecommendDomain().examples(build_task(), Effort())


def prepare_candidates(step, date=END):
    rows = {"user": QUERIES["user"].to_numpy(object), "date": np.full(len(QUERIES), date.timestamp())}
    prepared = step.prepare(rows)
    index = pd.MultiIndex.from_arrays([rows["user"][prepared[QUERY]], step.items[prepared[ITEM]]])
    return pd.DataFrame(prepared, index=index)


@pytest.mark.parametrize(
    ("keys", "expected_days"),
    [
        ({}, 7),
        ({"test": QUERIES[["user"]]}, 7),
        ({"window": "3d"}, 3),
        ({"holdout": "time"}, None),
        ({"test": QUERIES.assign(date=START + pd.Timedelta(days=20))}, None),
        ({"train": TRAIN.drop_duplicates(["user", "date"])}, None),
    ],
)
def test_window_is_inferred_from_baskets_and_later_queries(keys, expected_days):
    task = build_task(**keys)
    window = RecommendData.read(task, task.test).window
    assert (window and window.length / DAY) == expected_days


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"window": "soon"}, "window is 'soon'"),
        ({"window": 7}, "Give a duration"),
        ({"window": "1h"}, "at least the smallest difference"),
        ({"window": "20d"}, "spans 1.75 windows"),
        ({"window": "7d", "holdout": "last"}, "Remove one of them"),
    ],
)
def test_invalid_window_raises_input_error(keys, message):
    with pytest.raises(podium.InputError, match=message):
        RecommendDomain().examples(build_task(**keys), Effort())


def test_validation_score_is_map_over_each_users_window(examples):
    scores = np.random.default_rng(0).integers(1, 5, len(examples)).astype(float)
    step = examples.retrieval
    precisions = []
    for query, user in enumerate(step.users[examples.queries["user"]]):
        rows = np.flatnonzero(examples.query == query)
        start = pd.Timestamp(examples.time[rows[0]], unit="s")
        own = TRAIN[TRAIN["user"] == user]
        expected = set(own["item"][own["date"].between(start, start + pd.Timedelta(days=6))])
        ranked = step.items[examples.columns[ITEM][rows[np.argsort(-scores[rows], kind="stable")]]]
        precisions.append(compute_average_precision(ranked, expected, 4))
        assert examples.columns["trips(user)"][rows[0]] == own["date"][own["date"] < start].nunique()
    assert examples.judge(np.arange(len(examples)))(scores[:, None]) == pytest.approx(np.mean(precisions))


def test_purchase_features_match_pandas(examples):
    actual = prepare_candidates(examples.retrieval)
    ages = TRAIN.drop_duplicates().assign(age=lambda frame: (END - frame["date"]).dt.days / 7)
    pairs = ages.groupby(["user", "item"])["age"].agg(["size", "min", "max"]).reindex(actual.index)
    trip_counts = TRAIN.groupby("user")["date"].nunique()[actual.index.get_level_values(0)].to_numpy()
    expected = {
        "purchases(user, item)": pairs["size"].fillna(0),
        "since_purchase(user, item)": pairs["min"],
        "mean_gap(user, item)": (pairs["max"] - pairs["min"]) / (pairs["size"] - 1),
        "share_of_trips(user, item)": pairs["size"].fillna(0) / (trip_counts + 1),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=1e-6, err_msg=name)


def test_features_ignore_order_within_baskets(examples):
    shuffled = RecommendDomain().examples(build_task(train=TRAIN.sample(frac=1, random_state=0)), Effort())
    original, reordered = (prepare_candidates(part.retrieval) for part in (examples, shuffled))
    # Item numbers break ties in retrieval, so only the votes and the list's members may differ.
    names = [
        name for name in examples.roles if "(user" in name and not name.startswith(("rel", "share_of_rep"))
    ]
    shared = original.index.intersection(reordered.index)
    assert len(shared) > 0.8 * len(original) and not any("next" in name for name in examples.roles)
    pd.testing.assert_frame_equal(original.loc[shared, names], reordered.loc[shared, names])


def test_query_long_after_the_log_is_answered_as_of_its_end(examples):
    later = prepare_candidates(examples.retrieval, END + pd.Timedelta(days=300))
    pd.testing.assert_frame_equal(later, prepare_candidates(examples.retrieval))


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("map@3", ((1 + 2 / 3) / 3 + 1 / 2) / 2),
        ("recall@3", (2 / 4 + 1) / 2),
        ("ndcg@3", (1.5 / (1.5 + 1 / np.log2(3)) + 1 / np.log2(3)) / 2),
        ("mrr@3", (1 + 1 / 2) / 2),
        ("hit@1", 1 / 2),
    ],
)
@pytest.mark.parametrize(
    "answers",
    [
        {"user": ["a", "b", "c"], "item": ["w x y z", "x", None]},
        {"user": ["b", "a"], "items": ["x", "w x y z x"]},
        {"user": list("abaaa"), "item": list("wxxyz")},
    ],
)
def test_submission_is_scored_over_sets_without_users_who_bought_nothing(metric, expected, answers):
    submission = pd.DataFrame({"user": ["c", "b", "a"], "item": ["x y z", "v x y", "x v y w"]})
    _, score = RecommendDomain().grade(build_task(metric=metric), submission, pd.DataFrame(answers))
    assert score == pytest.approx(expected)


def test_submission_without_a_buyer_raises_input_error():
    submission, answers = (pd.DataFrame({"user": [user], "item": ["x"]}) for user in "ab")
    with pytest.raises(podium.InputError, match="column 'user' lacks 'b'"):
        RecommendDomain().grade(build_task(), submission, answers)


@pytest.mark.slow
def test_run_includes_baselines_and_serves_its_submission(tmp_path):
    task = build_task()
    result = run_quick_task(task, tmp_path, models=None, trials=4, folds=2)
    assert {"own_history", "recent_popularity", "item_cf"} < {
        row.model for row in result.leaderboard if row.status == "done"
    }
    assert result.validator == "last_windows" and len(result.fold_scores) == 2
    submission = pd.read_csv(tmp_path / "submission.csv")
    _, score = RecommendDomain().grade(task, submission, ANSWERS)
    assert score > 0.6 and result.out_of_fold_score == pytest.approx(score, abs=0.12)
    with serving(tmp_path / "model") as server, server.client() as client:
        assert client.predict(QUERIES)["item"].tolist() == submission["item"].tolist()
    bundle = podium.load(tmp_path)
    dates = END + pd.to_timedelta(range(4), unit="D")
    bundle.refresh({"train": pd.DataFrame({"user": "u0", "item": "novel", "date": dates})})
    assert "novel" in bundle.predict(pd.DataFrame({"user": ["u0"], "date": [None]}))["item"].item().split()
