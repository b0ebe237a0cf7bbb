"""What a search does with spare time: promoted recipes, larger models, repeated folds and refits."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import podium
from podium.engine.artifacts.plan import SavedPlan
from podium.engine.features.pipeline import FeaturePipeline
from podium.engine.search.selection import fit_ensemble, select_members
from podium.engine.search.stacking import create_stack_stage, evaluate_optional_stack
from podium.expressions import Column
from podium.features import TRAINING_PREFIX, Feature, encode_features
from podium.models import Knob, Recipe
from support import make_customer_task, run_quick_task

REFIT_FOLD = 5


def get_model(simulation, name):
    return simulation.context.registry.get("models", name)


def test_recipes_of_the_leading_model_run_earlier(simulate):
    models = {"weak": {"columns": "c"}, "strong": {"columns": "ab"}, "other": {"columns": "a"}}
    simulation = simulate(models, row_count=500, stack=2)
    get_model(simulation, "weak").portfolio = lambda examples: [Recipe(rank=0), Recipe({"seed": 1}, 20)]
    get_model(simulation, "strong").portfolio = lambda examples: [Recipe(rank=1), Recipe({"seed": 1}, 40)]
    assert list(simulation.run_search())[3:] == ["strong-2", "weak-2"]


@pytest.mark.parametrize(
    ("budget", "keys", "expected"),
    [(300, {}, [10, 25]), (20, {}, [10]), (300, {"settings": {"base": {"epochs": 10}}}, [10])],
)
def test_member_is_scaled_up_within_its_knob_if_time_allows(simulate, budget, keys, expected):
    class NoSampler:
        def sample_settings(self, model, tried, losses, fixed):
            return None

    simulation = simulate({"base": {}}, budget=budget, stack=2, **keys)
    model = get_model(simulation, "base")
    model.defaults = {"epochs": 10}
    model.scale_factors = {"epochs": 3}
    model.knobs = [Knob("epochs", [10, 25])]
    records = simulation.run_search(sampler=NoSampler()).values()
    assert [record.trial.settings.get("epochs", 10) for record in records] == expected


@pytest.mark.parametrize(("byte_count", "expected_fold_count"), [(0, 15), (90, 10), (150, 5)])
def test_repeats_end_a_long_search_within_the_size_limit(simulate, byte_count, expected_fold_count):
    models = {"base": {"searchable": True, "byte_count": byte_count}}
    simulation = simulate(models, budget=100, row_count=500, repeat_count=2, max_bytes=1000, stack=2)
    record = simulation.run_search()["base-1"]
    assert len(simulation.leaderboard.get_exported_folds(record)) == expected_fold_count
    assert all(time > 75 for time, job in simulation.started_jobs if job.function.fold > REFIT_FOLD)


def test_main_member_is_refitted_with_new_seeds_at_the_end(simulate):
    simulation = simulate({"base": {"searchable": True}}, row_count=500, stack=2)
    get_model(simulation, "base").averages_refits = True
    record = simulation.run_search()["base-1"]
    refits = [(time, job.function) for time, job in simulation.started_jobs if "refit" in job.label]
    assert [(time > 75, refit.rounds) for time, refit in refits] == [(True, 112)] * 5
    assert simulation.leaderboard.get_exported_folds(record) == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]


def test_only_a_complete_repeat_changes_the_predictions(simulate):
    simulation = simulate(repeat_count=1)
    record = simulation.add_trial("base")
    a, b = (simulation.examples.columns[name] for name in "ab")
    for fold in simulation.split.list_repeats()[0]:
        np.testing.assert_allclose(record.predictions[:, 0], a)
        simulation.leaderboard.add_result(record, simulation.build_result(record.trial, fold, "b"))
    np.testing.assert_allclose(record.predictions[:, 0], (a + b) / 2)


def test_largest_member_is_refitted_until_the_bundle_fits(simulate):
    models = {"large": {"byte_count": 8e6}, "small": {"columns": "b", "byte_count": 1e6}}
    simulation = simulate(models, max_bytes=25e6, stack=2)
    large, small = simulation.run_search().values()
    leaderboard = simulation.leaderboard
    assert (leaderboard.get_exported_folds(large), leaderboard.get_exported_folds(small)) == (
        [REFIT_FOLD],
        small.folds,
    )
    leaderboard.add_result(large, replace(large.results[REFIT_FOLD], rounds=50, requested_rounds=112))
    assert leaderboard.get_exported_folds(large) == large.folds


def test_audit_rows_select_the_exported_members_but_not_the_scored_ones(simulate):
    simulation = simulate(row_count=2000)
    columns = simulation.examples.columns
    noise = simulation.examples.target - columns["a"] - columns["b"]
    columns["n"] = np.where(simulation.split.audit, noise, -0.1 * noise)
    honest = simulation.add_trial("honest", "ab")
    audit_specialist = simulation.add_trial("specialist", "abn")
    selection = select_members(simulation.leaderboard, simulation.time_budget.cost_model, 10, np.inf)
    assert selection.scored == [honest] and audit_specialist in selection.exported
    ensemble = fit_ensemble(simulation.examples, simulation.split, selection)
    assert audit_specialist in ensemble.members
    np.testing.assert_allclose(ensemble.tuning_predictions, honest.predictions)


@pytest.mark.parametrize(
    ("tuning_factor", "audit_factor", "expected_levels"), [(-0.01, 0.5, (2, 1)), (0.1, -2, (1, 2))]
)
def test_audit_rows_decide_the_exported_level_but_not_the_scored_one(
    simulate, tuning_factor, audit_factor, expected_levels
):
    simulation = simulate(row_count=2000)
    leaderboard = simulation.leaderboard
    context = simulation.context
    columns = simulation.examples.columns
    noise = simulation.examples.target - columns["a"] - columns["b"]
    columns["n"] = np.where(simulation.split.audit, audit_factor, tuning_factor) * noise
    members = [simulation.add_trial("base", "ab")]
    pipeline = FeaturePipeline(simulation.stage, context.registry)
    _, simulation.stage = create_stack_stage(members, leaderboard, pipeline, context.store)
    leaderboard.start_stack_level()
    simulation.add_trial("stack", "abn")
    evaluate_optional_stack(leaderboard, context)
    selection = select_members(leaderboard, simulation.time_budget.cost_model, 10, np.inf)
    assert (selection.exported[0].stage.level, selection.scored[0].stage.level) == expected_levels
    ensemble = fit_ensemble(simulation.examples, simulation.split, selection)
    task = simulation.examples.task
    plan = SavedPlan.from_ensemble(
        ensemble, leaderboard, pipeline, task, data_hash="", seed=0, max_latency_ms=None
    )
    assert [[trial.name for trial in level] for level in plan.levels] == [["base-1"], ["stack-1"]]


def test_refit_uses_the_rounds_that_all_validation_rows_chose(simulate):
    simulation = simulate({"base": {}}, row_count=500, uses_refit=True, stack=2)
    build_result = simulation.build_result
    simulation.build_result = lambda *arguments: replace(build_result(*arguments), refit_rounds=200)
    simulation.run_search()
    assert simulation.started_jobs[-1][1].function.rounds == 224


@pytest.mark.slow
def test_repeats_and_optional_refits_are_replayed_and_exported(tmp_path):
    task = make_customer_task().with_keys(folds=2, exclude=["search", "autocross"])
    original = run_quick_task(task, tmp_path / "original")
    plan = json.loads((original.folder / "plan.json").read_text())
    trial = plan["levels"][0][0]
    first, second = trial["fits"]
    unlimited = first["timing"] | {"deadline": 1e12, "decisions": {"boosting_round": [[False, 10**6]]}}
    sizes = {}
    for name, folds, rounds in [("repeat", [3, 4, 9], 20), ("refit", [2], 20)]:
        trial["fits"] = [
            first,
            second,
            *({"fold": fold, "rounds": rounds, "timing": unlimited} for fold in folds),
        ]
        (tmp_path / f"{name}.json").write_text(json.dumps(plan))
        result = podium.run(task, out=tmp_path / name, cores=1, plan=tmp_path / f"{name}.json", quiet=True)
        saved = json.loads((result.folder / "plan.json").read_text())["levels"][0][0]["fits"]
        assert [fit["fold"] for fit in saved] == [0, 1, *folds]
        assert pd.read_csv(result.folder / "submission.csv")["bought"].std() > 0.05
        sizes[name] = (result.folder / "model" / "model.onnx").stat().st_size
    assert sizes["refit"] < (original.folder / "model" / "model.onnx").stat().st_size < sizes["repeat"]


def test_stack_trains_on_the_values_that_validation_rows_read(simulate):
    simulation = simulate(row_count=500)
    members = [simulation.add_trial("base", "ab")]
    columns = simulation.examples.columns
    columns[TRAINING_PREFIX + "a"] = simulation.examples.target
    pipeline = FeaturePipeline(simulation.stage, simulation.context.registry)
    _, stage = create_stack_stage(members, simulation.leaderboard, pipeline, simulation.context.store)
    rows = np.arange(500)
    for examples, is_equal in ((simulation.examples, False), (stage.known.examples, True)):
        _, train, valid = encode_features([Feature("a", Column("a"))], examples, rows, rows)
        assert np.array_equal(train, valid) == is_equal
