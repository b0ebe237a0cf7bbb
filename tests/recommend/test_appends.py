"""Clicks and events that are added beside the logs give the histories of rebuilt logs."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from podium import InputError
from podium.effort import Effort
from podium.task import load_task
from podium_recommend.data import click_log
from podium_recommend.domain import RecommendDomain
from podium_recommend.retrieval.step import Retrieval
from podium_table.history.storage import recent_rows
from recommend.click_logs import build_task, generate_walks

pytestmark = pytest.mark.slow
CLICKS, ANSWERS = (frame.round() for frame in generate_walks(users=60, items=50))
VIEWS = CLICKS.assign(time=CLICKS.time - 5)
USERS = np.array([*ANSWERS.user[:12], "u900", "u901", "u0"], object)


@pytest.fixture(scope="module")
def step():
    tables = {"views": {"path": VIEWS, "on": ["user", "item"], "time": "time"}}
    task = build_task(CLICKS, ANSWERS, tables=tables, candidates=10, metric="ndcg@5", holdout="last")
    return RecommendDomain().examples(load_task(task), Effort()).retrieval


def generate_batches(seed, stored):
    """Return batches with new users and items, tied times, and repeats of stored and of earlier rows."""
    rng = np.random.default_rng(seed)
    batches = [stored]
    for _ in range(3):
        columns = {
            "user": rng.choice(USERS, 20),
            "item": rng.choice([*CLICKS.item[:30], "i900"], 20),
            "time": rng.choice([*stored.time[:9], 5200, 5300], 20),
        }
        batches.append(
            pd.concat([pd.DataFrame(columns).drop_duplicates(), batches[-1][:4]]).drop_duplicates()
        )
    return batches[1:]


def assert_same_history(actual, step, frames, times, inclusive):
    """Compare `actual` with a plain filter and sort of the distinct rows of `frames`."""
    clicks = pd.concat(frames).drop_duplicates().sort_values("time", kind="stable")
    clicks = clicks[clicks.item.isin(step.items)]
    expected = [
        clicks[(clicks.user == user) & (clicks.time < time + inclusive)][::-1].assign(query_time=time)
        for user, time in zip(USERS, times, strict=True)
    ]
    assert actual.lengths.tolist() == list(map(len, expected))
    expected = pd.concat(expected)
    assert step.items[actual.items].tolist() == expected.item.tolist()
    np.testing.assert_array_equal(actual.ages, expected.query_time - expected.time)


@pytest.mark.parametrize("seed", range(3))
def test_each_snapshot_has_the_histories_of_its_own_batches(step, seed):
    times = np.random.default_rng(seed).choice([CLICKS.time[3], 5200, 6000], len(USERS))
    for table, stored in [("fresh_clicks", CLICKS), ("views", VIEWS)]:
        first, second, third = generate_batches(seed, stored)
        parent = step.refreshed(table, first)
        snapshots = [
            (parent.refreshed(table, second), [first, second]),
            (parent.refreshed(table, third), [first, third]),
            (parent, [first]),
        ]
        for snapshot, batches in snapshots:
            is_inclusive = table == "fresh_clicks"
            recent = snapshot.recent_clicks if is_inclusive else snapshot.recent_events[table]
            history = recent.get_history(USERS, times, inclusive=is_inclusive)
            assert_same_history(history, step, [stored, *batches], times, is_inclusive)


def test_saved_step_equals_a_refresh_of_the_log(step, tmp_path):
    rows = {"user": USERS, "time": np.full(len(USERS), 6000.0)}
    clicks, views = generate_batches(0, CLICKS), generate_batches(1, VIEWS)
    live = step
    for batch in views:
        live = live.refreshed("views", batch)
    live.save(tmp_path / "views")
    rebuilt = Retrieval.load(tmp_path / "views", 1)
    np.testing.assert_equal(live.prepare(rows), rebuilt.prepare(rows))
    for batch in clicks:
        live = live.refreshed("fresh_clicks", batch)
        rebuilt = rebuilt.refreshed("train", batch)
    assert live.index is step.index
    assert live.prepare(rows)["clicks(user)"].max() > step.prepare(rows)["clicks(user)"].max()
    np.testing.assert_equal(live.refreshed("train", clicks[0]).prepare(rows), rebuilt.prepare(rows))
    live.save(tmp_path / "clicks")
    np.testing.assert_equal(Retrieval.load(tmp_path / "clicks", 1).prepare(rows), rebuilt.prepare(rows))


def test_key_check_counts_recent_users_as_known(step):
    frame = pd.DataFrame({"user": ["Ann Lee", "Bob Ray", "Cyd Fox"], "item": CLICKS.item[0], "time": 5000.0})
    with pytest.raises(InputError, match="matches no key"):
        step.refreshed("fresh_clicks", frame)
    assert step.refreshed("fresh_clicks", frame[:1]).refreshed("fresh_clicks", frame)


def test_item_with_a_space_is_refused(step):
    with pytest.raises(InputError, match="'i 1' holds a space"):
        step.refreshed("train", pd.DataFrame({"user": "u0", "item": ["i1", "i 1"], "time": 5200.0}))


def test_events_on_an_item_from_fresh_clicks_are_kept(step, tmp_path):
    click = pd.DataFrame({"user": ["u0"], "item": "i900", "time": 5200.0})
    views = pd.DataFrame({"user": "u1", "item": ["i900", "i901"], "time": 5300.0})
    rows = {"user": np.array(["u0", "u1"], object), "time": np.full(2, 6000.0)}
    expected = step.refreshed("train", click).refreshed("views", views).prepare(rows)
    live = step.refreshed("fresh_clicks", click).refreshed("views", views)
    live.save(tmp_path)
    saved = Retrieval.load(tmp_path, 1)
    assert len(saved.behaviours["views"].events) == len(VIEWS) + 1
    np.testing.assert_equal(saved.prepare(rows), expected)
    np.testing.assert_equal(live.refreshed("train", click).prepare(rows), expected)


def set_refit_fraction(step, fraction):
    return replace(step, config=replace(step.config, refit_fraction=fraction))


def reload_step(step, directory):
    step.save(directory)
    return Retrieval.load(directory, step.version)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_answers_do_not_depend_on_batches_or_saves(step, tmp_path, monkeypatch, seed, is_large):
    if is_large:
        for module in (click_log, recent_rows):
            monkeypatch.setattr(module, "MIN_MAPPED_ROWS", 100)
    rng = np.random.default_rng(seed)
    rows = {"user": USERS, "time": np.full(len(USERS), 6000.0)}
    clicks = pd.concat(generate_batches(seed, CLICKS))
    clicks = pd.concat([CLICKS, clicks]).drop_duplicates()[len(CLICKS) :]
    views = (
        pd.concat([clicks, clicks.assign(item=CLICKS.item[0])]).drop_duplicates().sort_index(kind="stable")
    )
    views = views[views.item != "i900"]
    stored = reload_step(set_refit_fraction(step, 0.05), tmp_path / "stored")
    batch = stored.refreshed("train", clicks).refreshed("views", views)

    # 5% of the 480 stored clicks is 24, and 5% of 504 is 26.
    assert (len(CLICKS), len(batch.index.clicks)) == (480, 530) and len(clicks) > 50
    np.testing.assert_equal(batch.index.graphs, step.refreshed("train", clicks[:50]).index.graphs)
    history = batch.recent_clicks.get_history(USERS, rows["time"], inclusive=True)
    assert_same_history(history, batch, [CLICKS, clicks], rows["time"], True)

    expected = batch.prepare(rows)
    live = restarted = deferred = stored
    for number, part in enumerate(np.split(np.arange(len(clicks)), np.sort(rng.choice(49, 5, False)) + 1)):
        parts = [clicks.iloc[part], views[number * len(views) // 6 : (number + 1) * len(views) // 6]]
        live, restarted, deferred = (
            version.refreshed(table, parts[0]).refreshed("views", parts[1])
            for version, table in [(live, "train"), (restarted, "train"), (deferred, "fresh_clicks")]
        )
        restarted = reload_step(restarted, tmp_path / str(number))
    assert deferred.index is stored.index
    for version in (live, restarted, reload_step(deferred, tmp_path / "deferred")):
        np.testing.assert_equal(version.prepare(rows), expected)


def test_save_between_fits_writes_only_recent_rows(step, tmp_path, monkeypatch):
    monkeypatch.setattr(recent_rows, "MIN_MAPPED_ROWS", 100)
    stored = reload_step(set_refit_fraction(step, 0.05), tmp_path / "stored")
    saved = reload_step(
        stored.refreshed("train", ANSWERS[:9]).refreshed("views", ANSWERS), tmp_path / "saved"
    )
    written = {path.name for path in (tmp_path / "saved").rglob("*.*") if path.stat().st_nlink == 1}
    assert written == {"clicks.parquet", "behaviour0.parquet"}
    assert not reload_step(saved.narrowed(set()), tmp_path / "narrowed").config.has_links
    assert (tmp_path / "narrowed/retrieval.json").stat().st_nlink == 1


def test_events_on_an_item_that_awaits_a_fit_survive_a_save(step, tmp_path):
    click = pd.DataFrame({"user": ["u0"], "item": "i900", "time": 5200.0})
    views = pd.DataFrame({"user": "u1", "item": [CLICKS.item[0], "i900", CLICKS.item[1]], "time": 5300.0})
    rows = {"user": np.array(["u0", "u1"], object), "time": np.full(2, 6000.0)}
    live = set_refit_fraction(step, 0.05).refreshed("train", click).refreshed("views", views)
    saved = reload_step(live, tmp_path)
    assert "i900" not in saved.items
    live, saved = (version.refreshed("train", ANSWERS) for version in (live, saved))
    history = saved.recent_events["views"].get_history(rows["user"][1:], rows["time"][1:])
    assert saved.items[history.items[:3]].tolist() == views.item[::-1].tolist()
    np.testing.assert_equal(saved.prepare(rows), live.prepare(rows))


@pytest.mark.parametrize(
    ("value", "click_count", "expected"),
    [(None, 99_999, 0), (None, 100_000, 0.02), (0, 10**6, 0), (0.1, 9, 0.1)],
)
def test_only_large_logs_defer_fits_by_default(value, click_count, expected):
    task = load_task(build_task(CLICKS, ANSWERS, refit_fraction=value))
    assert task.resolve_refit_fraction(click_count) == expected
