"""End-to-end recommend runs, and their bundles."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import podium
from podium_recommend.sources import Source
from podium_recommend.sparse.csr import CsrMatrix
from podium_serve.local import serving
from recommend.click_logs import (
    build_task,
    compute_hit_rate,
    generate_walks,
    read_submission,
    run_task,
    split_last_clicks,
)

pytestmark = pytest.mark.slow

CLICKS, ANSWERS = generate_walks()
QUERIES = ANSWERS.drop(columns="item")
SMALL = {"candidates": 15, "metric": "ndcg@5"}


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    return run_task(build_task(CLICKS, ANSWERS, **SMALL), tmp_path_factory.mktemp("walks"))


def predict_lists(bundle, **columns):
    return bundle.predict(pd.DataFrame({"time": np.nan, **columns}))["item"].str.split().tolist()


def test_run_predicts_next_item_and_reports_validation_score(trained_run):
    lists = read_submission(trained_run.folder)
    assert compute_hit_rate(lists, ANSWERS, 1) > 0.6
    assert trained_run.validation_score == pytest.approx(0.85, abs=0.08)
    seen = CLICKS.groupby("user")["item"].agg(set)[QUERIES["user"]]
    assert all(len(set(items) - seen_items) == 5 for items, seen_items in zip(lists, seen, strict=True))


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("lambdarank", {"trees": 20}),
        ("item_pairs", {"trees": 20}),
        ("item_pairs", {"aggregate": "mean", "links": 15}),
    ],
)
def test_single_ranker_predicts_next_item(tmp_path, model, settings):
    keys = {"models": [model], "settings": {model: {"trees": 10, **settings}}, "folds": 2}
    run_task(build_task(CLICKS, ANSWERS, **SMALL), tmp_path, **keys)
    assert compute_hit_rate(read_submission(tmp_path), ANSWERS, 1) > 0.6


def test_din_ranker_predicts_next_item(tmp_path):
    keys = {"models": ["din_ranker"], "settings": {"din_ranker": {"batch_size": 1024}}, "folds": 2}
    run_task(build_task(CLICKS, ANSWERS, **SMALL), tmp_path, **keys)
    assert compute_hit_rate(read_submission(tmp_path), ANSWERS, 1) > 0.6


def test_random_clicks_score_at_chance(tmp_path):
    rng = np.random.default_rng(0)
    log = split_last_clicks(rng.integers(300, size=(500, 5)), rng.random((500, 5)).cumsum(axis=1))
    assert (
        run_task(build_task(*log, candidates=30, metric="hit@10"), tmp_path).out_of_fold_score
        < 2.5 * 10 / 300
    )


def test_single_batch_and_grpc_predictions_are_equal(trained_run):
    bundle = podium.load(trained_run.folder)
    queries = QUERIES.head(20)
    expected = read_submission(trained_run.folder)[:20]
    assert [
        bundle.predict(queries[index : index + 1])["item"].item().split() for index in range(20)
    ] == expected
    with serving(trained_run.folder / "model") as server, server.client() as client:
        assert client.predict(queries)["item"].str.split().tolist() == expected
        fresh = pd.DataFrame({"user": ["new"], "time": [np.nan], "fresh_clicks": ["i49 i50"]})
        assert client.predict(fresh)["item"].item() == bundle.predict(fresh)["item"].item()


def test_fresh_clicks_change_list_and_unknown_users_get_full_list(trained_run):
    fresh = ["i47 i48 i49 unknown i50", "i120", ""]
    known, new, blank = predict_lists(
        podium.load(trained_run.folder), user=["u0", "new", ""], fresh_clicks=fresh
    )
    assert "i51" in known[:2] and "i50" not in known
    assert "i121" in new[:2]
    assert len(set(blank)) == 5


def test_unseen_items_rank_before_repeats_that_pad_list(trained_run):
    all_items = " ".join(f"i{item}" for item in range(2, 200))
    (items,) = predict_lists(podium.load(trained_run.folder), user=["new"], fresh_clicks=[all_items])
    assert set(items[:2]) == {"i0", "i1"} and len(set(items)) == 5


def test_refresh_adds_users_items_and_edges_once(trained_run, tmp_path):
    directory = shutil.copytree(trained_run.folder / "model", tmp_path / "model")
    rows = [
        (f"n{user}", item, 9000 + 10 * index) for user in range(9) for index, item in enumerate(["a", "b"])
    ]
    newer = pd.DataFrame([*rows, ("late", "a", 9000)], columns=["user", "item", "time"])
    for _ in range(2):
        podium.load(directory).refresh({"clicks": newer})
    bundle = podium.load(directory)
    assert predict_lists(bundle, user=["late"])[0][0] == "b"
    assert len(bundle.steps[0].index.clicks) == len(CLICKS) + len(newer)


def test_refit_makes_new_items_recommendable_before_a_fit_is_due(trained_run, tmp_path):
    directory = shutil.copytree(trained_run.folder / "model", tmp_path / "model")
    state_path = directory / "steps/0/retrieval.json"
    state_path.write_text(state_path.read_text().replace('"refit_fraction":0.0', '"refit_fraction":0.5'))
    rows = [(f"n{user}", item, 9000 + 10 * index) for user in range(9) for index, item in enumerate("ab")]
    newer = pd.DataFrame([*rows, ("late", "a", 9000)], columns=["user", "item", "time"])
    bundle = podium.load(directory)
    bundle.refresh({"clicks": newer[:9]})
    bundle.refresh({"clicks": newer[9:]})
    assert "b" not in predict_lists(bundle, user=["late"])[0]
    for _ in range(2):
        bundle.refresh({}, refit=True)
        assert predict_lists(bundle, user=["late"])[0][0] == "b"
        assert len(bundle.steps[0].index.clicks) == len(CLICKS) + len(newer)


def test_scoring_imports_no_training_library(trained_run):
    code = (
        "import sys, podium, pandas as pd\n"
        "podium.load(sys.argv[1]).predict(pd.DataFrame({'user': ['u1'], 'time': [1e4]}))\n"
        "assert not {'lightgbm', 'sklearn', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, trained_run.folder], check=True)


def test_later_queries_are_validated_by_time(tmp_path):
    result = run_task(build_task(CLICKS, ANSWERS.assign(time=6000.0), **SMALL), tmp_path)
    assert result.validator == "forward"
    assert compute_hit_rate(read_submission(tmp_path), ANSWERS, 3) > 0.7


def test_allow_seen_is_inferred_without_time_column(tmp_path):
    rng = np.random.default_rng(0)
    favorites = rng.integers(300, size=(200, 2))
    clicks, answers = split_last_clicks(
        np.take_along_axis(favorites, rng.integers(2, size=(200, 7)), 1), np.ones(1400)
    )
    run_task(build_task(clicks[["user", "item"]], answers[["user", "item"]], time=None, **SMALL), tmp_path)
    assert compute_hit_rate(read_submission(tmp_path), answers, 2) > 0.9


@pytest.mark.parametrize("kind", ["tags", "vectors"])
def test_content_retrieves_items_without_clicks(tmp_path, kind):
    rng = np.random.default_rng(0)
    clicks, answers = split_last_clicks(np.arange(600).reshape(150, 4), np.tile(np.arange(4), 150))
    cells = {
        "tags": [f"shop series{item // 4}" for item in range(600)],
        "vectors": list(np.repeat(rng.normal(size=(150, 12)), 4, axis=0) + rng.normal(0, 0.05, (600, 12))),
    }
    items = pd.DataFrame({"item": [f"i{item}" for item in range(600)], "about": cells[kind]})
    run_task(
        build_task(
            clicks, answers, time_per="user", tables={"items": {"path": items, "on": "item"}}, **SMALL
        ),
        tmp_path,
    )
    assert compute_hit_rate(read_submission(tmp_path), answers, 1) > 0.9


def test_side_table_events_become_ranker_features(tmp_path):
    rng = np.random.default_rng(0)
    items = np.array([rng.permutation(14)[:4] for _ in range(250)])
    orders, answers = split_last_clicks(items, 100.0 * np.arange(1000))
    views = pd.concat([orders, answers]).assign(time=lambda frame: frame["time"] - 5)
    tables = {"views": {"path": views, "on": ["user", "item"], "time": "time"}}
    run_task(build_task(orders, answers, tables=tables, holdout="last", **SMALL), tmp_path)
    assert compute_hit_rate(read_submission(tmp_path), answers, 1) > 0.9


def test_other_behaviour_retrieves_items_and_is_refreshed(tmp_path):
    # Each item is ordered once, so only the view before an order can retrieve it.
    orders, answers = split_last_clicks(np.arange(480).reshape(120, 4), 100.0 * np.arange(480))
    views = pd.concat([orders, answers]).assign(time=lambda frame: frame["time"] - 5)
    tables = {"views": {"path": views, "on": ["user", "item"], "time": "time"}}
    run_task(
        build_task(orders, answers, tables=tables, holdout="last", **SMALL), tmp_path, exclude=["history"]
    )
    assert compute_hit_rate(read_submission(tmp_path), answers, 1) > 0.9
    bundle = podium.load(tmp_path)
    bundle.refresh(
        {"views": pd.DataFrame({"user": ["u0", "new"], "item": ["i303", "i307"], "time": 48_000.0})}
    )
    before, after = predict_lists(bundle, user=["u0", "u0"], time=[48_000.0, 48_005.0])
    assert "i303" not in before and "i303" in after[:2]


def test_plugin_source_is_served_without_plugin(tmp_path):
    # Items are numbered as they first appear, so the graph can chain them without seeing a click.
    def build_chain_graph(clicks):
        items = np.arange(clicks.item_count)
        return CsrMatrix.from_row_sizes(np.ones_like(items), (items + 1) % len(items), np.ones(len(items)))

    class Plugin:
        @podium.hookimpl
        def podium_candidate_sources(self):
            return {"chain": Source(build_chain_graph, views=("last",))}

    clicks, _ = split_last_clicks(np.arange(500).reshape(100, 5), np.tile(np.arange(5), 100))
    keys = {"test": None, "candidate_sources": ["chain"], "time_per": "user"}
    assert (
        run_task(build_task(clicks, clicks, **keys, **SMALL), tmp_path, plugins=[Plugin()]).validation_score
        > 0.9
    )
    assert predict_lists(podium.load(tmp_path), user=["new"], fresh_clicks=["i11"])[0][0] == "i12"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"user": "usr"}, "no column 'usr'. Did you mean 'user'"),
        ({"metric": "auc"}, "'auc' is not among"),
        ({"metric": "ndcg@0"}, "depth from 1"),
        ({"k": 3, "metric": "hit@5"}, "k is 3"),
        ({"target": "item"}, "no use for 'target'"),
        ({"candidate_sources": ["clik"]}, "Did you mean 'click'"),
        ({"holdout": "time", "time_per": "user"}, "compares across users"),
        ({"train": CLICKS.drop_duplicates("user")}, "two clicks"),
        ({"train": CLICKS.assign(time=CLICKS["time"].shift())}, "column 'time': row 1 has no value"),
        ({"train": CLICKS.replace("i7", "i 7")}, "'i 7' holds a space"),
        ({"tables": {"shops": {"path": CLICKS, "on": "shop"}}}, "Join it on"),
    ],
)
def test_invalid_task_raises_input_error(tmp_path, keys, message):
    with pytest.raises(podium.InputError, match=message):
        run_task(build_task(CLICKS, ANSWERS, **keys), tmp_path)
