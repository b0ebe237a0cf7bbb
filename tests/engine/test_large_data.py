"""Long and wide tables: the holdout, the pilot trial, row limits and feature screening."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import podium
from podium.correlation import compute_relevance
from podium.effort import Effort
from podium.engine.context import training_cost
from podium.engine.context.split import make_split
from podium.engine.search import pilot
from podium.task import load_task
from support import COSTLY_OPERATORS, make_customer_task, run_quick_task


def list_limits(simulation, name):
    return [job.function.limits for _, job in simulation.started_jobs if job.label.startswith(name)]


@pytest.mark.parametrize(("pilot_seconds", "expected_rows"), [(1, 4096), (0.25, 16_384)])
def test_pilot_time_sets_the_rows_of_later_trials(simulate, monkeypatch, pilot_seconds, expected_rows):
    monkeypatch.setattr(training_cost, "SECONDS_PER_VALUE", 1e-3)
    monkeypatch.setattr(pilot, "PILOT_VALUES", 30_000)
    simulation = simulate({"base": {"seconds": pilot_seconds}}, budget=75)
    simulation.context.registry.get("models", "base").pilot_settings = {"rounds": 5}
    records = simulation.run_search()
    assert [record.trial.settings for record in records.values()] == [{"rounds": 5}, {}]
    assert {limits.max_rows for limits in list_limits(simulation, "base-1")} == {2000}
    # Each fold has 3 s, and needs 1.5 times the pilot's time for each row.
    assert {limits.max_rows for limits in list_limits(simulation, "base-2")} == {expected_rows}


def test_small_data_has_no_pilot_and_no_row_limit(simulate):
    simulation = simulate({"base": {}})
    simulation.context.registry.get("models", "base").pilot_settings = {"rounds": 5}
    assert list(simulation.run_search()) == ["base-1"]
    assert {limits.max_rows for limits in list_limits(simulation, "base")} == {None}


@pytest.mark.parametrize(("origin", "has_timeout"), [("acme", True), ("podium_models (podium 0.1.0)", False)])
def test_first_built_in_trial_has_no_timeout(simulate, origin, has_timeout):
    simulation = simulate({"first": {}, "second": {}}, origin=origin)
    simulation.run_search()
    timeouts = {job.label.split()[0]: job.timeout_seconds for _, job in simulation.started_jobs}
    assert (timeouts["first-1"] < np.inf) == has_timeout
    assert timeouts["second-1"] < np.inf


def test_first_trial_shortens_its_folds_by_their_overhead(simulate):
    simulation = simulate()
    record = simulation.add_trial("base", fold_count=1)
    simulation.clock.now = 80
    seconds = simulation.time_budget.get_next_fold_seconds(record)
    simulation.leaderboard.add_result(record, replace(record.results[0], overhead_seconds=2))
    assert simulation.time_budget.get_next_fold_seconds(record) == pytest.approx(seconds - 2)


@pytest.mark.parametrize("key", ["group", "time"])
def test_holdout_keeps_groups_and_times_apart(key):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"key": np.arange(1000) // 5, "x": rng.random(1000), "y": rng.random(1000)})
    task = load_task(podium.Task(train=frame, target="y", metric="rmse", **{key: "key"}))
    effort = Effort()
    examples = effort.registry.get("domains", "table").load_examples(task, effort)
    (fold,) = make_split(examples, effort.registry, 0, lambda folds: True).folds
    assert len(fold.train) + len(fold.valid) == 1000 and len(fold.valid) <= 100
    assert set(frame["key"][fold.train]).isdisjoint(frame["key"][fold.valid])
    assert key == "group" or fold.train.max() < fold.valid.min()


def test_relevance_finds_linear_symmetric_and_missing_effects():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 150))
    x[rng.random(1000) < 0.3, 140] = np.nan
    x[:, 0] = 7
    target = x[:, 3] + x[:, 70] ** 2 + 2 * np.isnan(x[:, 140])
    assert set(np.argsort(-compute_relevance(x, target, 1))[:3]) == {3, 70, 140}


@pytest.mark.slow
def test_screening_keeps_the_informative_column_and_does_not_leak(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 300))).add_prefix("x")
    frame["y"] = frame["x7"] + rng.normal(size=400)
    task = podium.Task(train=frame, target="y", metric="rmse")
    settings = {"lightgbm": {"top_features": 1}}
    result = run_quick_task(task, tmp_path, models=["lightgbm"], trials=1, settings=settings)
    assert [column.name for column in podium.load(tmp_path).manifest.inputs] == ["x7"]
    assert 0.85 < result.validation_score < 1.3


@pytest.mark.slow
def test_costly_table_gets_a_holdout_and_a_pilot_and_replays(tmp_path, monkeypatch):
    monkeypatch.setattr(training_cost, "SECONDS_PER_VALUE", 1.0)
    monkeypatch.setattr(pilot, "PILOT_VALUES", 1)
    monkeypatch.setattr(pilot, "MIN_SAMPLE_ROWS", 200)
    # The pilot's cost then limits every trial to the minimum, and the search ends after one of them.
    monkeypatch.setattr(pilot, "BOOSTING_COST_RATIO", 1e9)
    monkeypatch.setattr(
        "podium.engine.search.planner.Planner._accepts_new_trials",
        lambda planner: len(planner._leaderboard.records) < 2,
    )
    task = make_customer_task(rows=1500, models=["lightgbm"], exclude=COSTLY_OPERATORS)
    podium.run(task, 300, tmp_path / "run", cores=2, quiet=True)
    assert set(pd.read_parquet(tmp_path / "run/folds.parquet")["fold"]) == {0}
    plan = json.loads((tmp_path / "run/plan.json").read_text())
    assert all(fit["timing"]["max_rows"] <= 200 for trial in plan["levels"][0] for fit in trial["fits"])
    assert max(fit["timing"]["threads"] for trial in plan["levels"][0] for fit in trial["fits"]) == 2
    monkeypatch.undo()
    podium.run(task, 300, tmp_path / "replay", plan=tmp_path / "run", cores=1, quiet=True)
    assert (tmp_path / "replay/submission.csv").read_text() == (tmp_path / "run/submission.csv").read_text()
