from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import podium
from podium.arrays import take_rows
from podium.effort import Effort
from podium.task import load_task
from podium_ctr.behaviour import columns, fitting, geo
from podium_ctr.behaviour.fitting import fit_behaviour
from podium_ctr.domain import CtrDomain
from podium_table.history.storage import recent_rows, refresh
from podium_table.history.storage.loading import load_database
from podium_table.metrics import auc
from support import run_quick_task


def compute_matches(task):
    examples = CtrDomain().load_examples(load_task(task), Effort())
    step = fit_behaviour(examples, Effort())
    return (
        step,
        examples,
        pd.DataFrame(step.prepare(examples.columns)[columns.MATCHES], columns=step.match_names),
    )


def make_history_task(history, rows, **keys):
    tables = {"history": {"path": history, "on": "user", "time": "step"}} | keys.pop("tables", {})
    task_keys = {
        "kind": "ctr",
        "target": "clicked",
        "metric": "auc",
        "time": "step",
        "categorical": ["user", "item"],
    }
    return podium.Task(train=rows, tables=tables, **task_keys | keys)


@pytest.mark.parametrize("seed", range(3))
def test_matches_equal_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    history, rows = (
        pd.DataFrame(
            {
                "user": rng.integers(users, size=200),
                "item": rng.integers(15, size=200),
                "step": rng.integers(50, size=200),
            }
        )
        for users in (10, 12)
    )
    tags = [{f"t{n}" for n in rng.integers(6, size=rng.integers(4))} for _ in range(14)] + [set()]
    items = pd.DataFrame(
        {"item": range(14), "tags": [" ".join(sorted(item_tags)) for item_tags in tags[:14]]}
    )
    task = make_history_task(
        history,
        rows.assign(clicked=np.arange(200) % 2),
        tables={"items": {"path": items, "on": "item"}},
        history_length=5,
    )
    matches = compute_matches(task)[2]
    for index, row in rows.iterrows():
        past = history[(history.user == row.user) & (history.step < row.step)].sort_values(
            "step", kind="stable"
        )
        latest = past.tail(5)
        shared = pd.Series([len(tags[item] & tags[row["item"]]) for item in latest["item"]], dtype=float)
        expected = [
            len(past),
            shared.mean(),
            shared.max(),
            row.step - latest.step[latest["item"] == row["item"]].max(),
        ]
        names = ["clicks", "mean(shared tags)", "best(shared tags)", "age(same item)"]
        assert matches.loc[index, names].tolist() == pytest.approx(expected, nan_ok=True)


def generate_sessions(cluster_count, users=600):
    """Each user's last click is in the history, and is also the row to predict."""
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(users), 6)
    step = np.tile(range(6), users)
    item = user % cluster_count + cluster_count * rng.integers(400 // cluster_count, size=len(user))
    history = pd.DataFrame({"user": user, "item": item, "step": step * users + user})
    last = history[step == 5]
    rows = pd.concat([last.assign(clicked=1), last.assign(clicked=0, item=rng.integers(400, size=users))])
    return history, rows


@pytest.mark.slow
@pytest.mark.parametrize("time_per", [None, "user"])
def test_item_similarity_finds_clusters_without_leaking_target(time_per):
    _, examples, matches = compute_matches(
        make_history_task(*generate_sessions(cluster_count=10), time_per=time_per)
    )
    assert auc(examples.truth, matches["mean(broad likeness)"].to_numpy()) > 0.85
    _, examples, matches = compute_matches(
        make_history_task(*generate_sessions(cluster_count=1), time_per=time_per)
    )
    for name in ("last(co-click)", "mean(close likeness)", "popularity"):
        assert auc(examples.truth, matches[name].to_numpy()) == pytest.approx(0.5, abs=0.06)


def test_history_excludes_unclicked_impressions():
    history, rows = generate_sessions(cluster_count=10, users=50)
    assert set(
        compute_matches(make_history_task(history.assign(clicked=history.index % 6 // 4), rows))[2]["clicks"]
    ) == {1}


def test_loaded_step_gives_batch_result_for_single_row(make_click_task, tmp_path):
    step, examples, _ = compute_matches(make_click_task("place")[0])
    step.save(tmp_path)
    rows = take_rows(examples.columns, np.arange(20))
    rows["user"][0] = "new"
    rows["item"][1] = ""
    rows["step"][2] = np.nan
    rows["lat"][3] = np.nan
    batch = step.prepare(rows)
    loaded = type(step).load(tmp_path, 1)
    for index in range(20):
        single = loaded.prepare(take_rows(rows, slice(index, index + 1)))
        for name in (columns.MATCHES, columns.HISTORY, columns.CANDIDATE, columns.RELATIONS, columns.PLACES):
            np.testing.assert_array_equal(single[name][0], batch[name][index])


def test_distance_and_geohash_match_known_values():
    paris = np.array([48.8566, 2.3522])
    london = np.array([51.5074, -0.1278])
    assert geo.compute_distance(paris, london) == pytest.approx(343.5, abs=0.5)
    # The geohash "ezs42" spans 42.583 to 42.627 north, and 5.625 to 5.581 west.
    cells = geo.compute_geohash(
        np.array([[42.584, -5.624], [42.626, -5.582], [42.628, -5.6], [42.6, -5.58]]), 5
    )
    assert (cells == cells[0]).tolist() == [True, True, False, False]


@pytest.mark.slow
def test_refresh_updates_tree_model_matches(make_click_task, tmp_path):
    assert run_quick_task(make_click_task()[0], tmp_path).validation_score > 0.72
    row = pd.DataFrame({"user": ["new"], "item": [0], "step": [9]})
    podium.load(tmp_path).refresh(
        {"history": pd.DataFrame({"user": "new", "item": range(1, 7), "step": range(6)})}
    )
    before = podium.load(tmp_path).predict(row)["clicked"].item()
    podium.load(tmp_path).refresh({"history": pd.DataFrame({"user": ["new"], "item": [12], "step": [7]})})
    assert podium.load(tmp_path).predict(row)["clicked"].item() > before + 0.3


@pytest.mark.parametrize(
    ("labels", "history_labels"),
    [(["no", "yes"], ["No", "YES"]), ([0, 1], [False, True]), ([2, 1], [2, 1]), ([0, 1], [0, 3])],
)
def test_history_counts_only_positive_labels(labels, history_labels):
    history = pd.DataFrame({"user": 1, "item": range(8), "step": range(8)})
    history["Clicked"] = [history_labels[0]] * 5 + [history_labels[1]] * 3
    rows = pd.DataFrame({"user": 1, "item": range(12), "step": range(20, 32), "clicked": labels * 6})
    assert (compute_matches(make_history_task(history, rows))[2]["clicks"] == 3).all()


def test_downsampling_negatives_does_not_change_the_positive_label():
    rows = pd.DataFrame({"x": range(400), "action": ["click"] * 100 + ["skip"] * 300})
    task = load_task(podium.Task(kind="ctr", train=rows, target="action", negative_share=0.1))
    examples = CtrDomain().load_examples(task, Effort())
    assert examples.classes == ["skip", "click"]
    assert examples.truth.sum() == 100 > len(examples) / 2


def test_request_with_time_of_day_excludes_clicks_dated_that_day():
    days = pd.date_range("2024-01-01", periods=12)
    history = pd.DataFrame({"user": 1, "item": range(12), "step": days})
    step, examples, _ = compute_matches(make_history_task(history, history.assign(clicked=[0, 1] * 6)))
    at_noon = examples.columns | {"step": examples.columns["step"] + 12 * 3600}
    click_counts = step.prepare(at_noon)[columns.MATCHES][:, step.match_names.index("clicks")]
    assert click_counts.tolist() == list(range(12))


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_recent_clicks_give_the_results_of_a_rebuilt_index(
    make_click_task, tmp_path, monkeypatch, is_on_disk
):
    if is_on_disk:
        monkeypatch.setattr(fitting, "load_database", lambda examples: load_database(examples, 1))
    monkeypatch.setattr(recent_rows, "MIN_MAPPED_ROWS", 100)
    task = make_click_task("place")[0]
    step, examples, _ = compute_matches(task)
    assert bool(step.database.disk_indexes) == is_on_disk
    step.save(tmp_path / "stored")
    rows = take_rows(examples.columns, np.arange(60))
    clicks = load_task(task).tables["history"].path.head(30)
    clicks = clicks.assign(user=rows["user"][:30], step=rows["step"][:30] - 1)
    rows["user"][0] = clicks.loc[clicks.index[0], "user"] = "new"
    refreshed = (
        type(step).load(tmp_path / "stored", 2).refreshed("history", clicks[:20]).refreshed("history", clicks)
    )
    refreshed.save(tmp_path / "refreshed")
    assert (tmp_path / "refreshed/known.npy").samefile(tmp_path / "stored/known.npy")
    expected = replace(step, database=refresh.add_rows(step.database, "history", clicks)).prepare(rows)
    assert not np.array_equal(expected[columns.HISTORY], step.prepare(rows)[columns.HISTORY])
    for version in (refreshed, type(step).load(tmp_path / "refreshed", 2)):
        np.testing.assert_equal(version.prepare(rows), expected)


@pytest.mark.parametrize("seed", range(2))
def test_recent_item_rows_give_the_results_of_a_rebuilt_index(make_click_task, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(recent_rows, "MIN_MAPPED_ROWS", 100)
    rng = np.random.default_rng(seed)
    tables = load_task(make_click_task("place")[0]).tables
    brands = pd.DataFrame({"item": range(0, 300, 2), "brand": rng.choice(["acme", "apex"], 150)})
    tables = dict(tables, brands={"path": brands, "on": "item"})
    step, examples, _ = compute_matches(make_click_task("place", tables=tables)[0])
    step.save(tmp_path / "stored")
    rows = take_rows(examples.columns, np.arange(60))
    rows["user"][0], rows["item"][:3] = "new", ["900", "901", ""]
    # Known and new items, repeated keys, missing tags, and more tags than any stored item has.
    ids = rng.choice([*rows["item"][3:20], *map(str, range(10)), "900"], (3, 30))
    tags = rng.choice(["tag1", "tag2 all", "tag3 tag4 tag5 novel all", None], 30)
    batches = [
        (
            "items",
            pd.DataFrame({"item": ids[0], "tags": tags, "latitude": 48.1, "longitude": rng.random(30)}),
        ),
        ("brands", pd.DataFrame({"item": ["900", *ids[1]], "brand": "zeta"})),
        ("history", pd.DataFrame({"user": rows["user"][1:31], "item": ids[2], "step": 5})),
        ("items", pd.DataFrame({"item": ids[0, :5], "tags": None, "latitude": 48.2, "longitude": 2.1})),
    ]
    live = type(step).load(tmp_path / "stored", step.version)
    snapshots = [(live, step.prepare(rows))]
    for table, frame in batches:
        live = live.refreshed(table, frame)
        step = replace(step, database=refresh.add_rows(step.database, table, frame))
        snapshots.append((live, step.prepare(rows)))
        before, after = (expected[columns.HISTORY] for _, expected in snapshots[-2:])
        assert before.shape == after.shape and not np.array_equal(before, after)
    assert live.database is snapshots[0][0].database
    live.save(tmp_path / "live")
    assert (tmp_path / "live/known.npy").samefile(tmp_path / "stored/known.npy")
    snapshots.append((type(step).load(tmp_path / "live", step.version), snapshots[-1][1]))
    for snapshot, expected in snapshots:
        np.testing.assert_equal(snapshot.prepare(rows), expected)
        np.testing.assert_equal(snapshot.prepare(take_rows(rows, slice(1))), take_rows(expected, slice(1)))
