"""The planner's scheduling decisions, on a simulated clock."""

from dataclasses import FrozenInstanceError, replace

import pytest

import podium
from podium.engine.search.pruner import PruningDecision
from podium.errors import InstallationError
from podium.expressions import Column
from podium.features import Feature, Operator, Proposal
from podium.registry import Entry

MODELS = {"base": {"columns": "a"}, "useless": {"columns": "ac"}, "useful": {"columns": "b"}}
BUILT_IN_ORIGIN = "podium_models (podium 0.1.0)"


def list_labels(simulation):
    return [job.label for _, job in simulation.started_jobs]


def test_trials_run_by_priority_and_a_pruned_trial_runs_one_fold(simulate):
    simulation = simulate(MODELS, stack=2)
    records = simulation.run_search()
    assert [label.split()[0] for label in list_labels(simulation)] == ["base-1"] * 5 + ["useless-1"] + [
        "useful-1"
    ] * 5
    assert [record.status for record in records.values()] == ["done", "dropped", "done"]
    assert simulation.clock.now == 11


def test_trial_limit_disables_pruning(simulate):
    records = simulate(MODELS, trials=2).run_search()
    assert {name: record.status for name, record in records.items()} == {
        "base-1": "done",
        "useless-1": "done",
    }


@pytest.mark.parametrize("worker_count", [1, 4])
def test_search_uses_the_budget_and_leaves_time_for_the_export(simulate, worker_count):
    simulation = simulate(
        {"base": {"searchable": True, "seconds": 2}}, budget=40, row_count=500, worker_count=worker_count
    )
    assert len(simulation.run_search()) >= 3
    assert 25 < simulation.clock.now <= 38


def test_first_fold_of_a_later_trial_runs_before_its_other_folds(simulate):
    simulation = simulate({"base": {}, "useful": {"columns": "b", "seconds": 3}}, worker_count=8, stack=2)
    simulation.run_search()
    start_times = [time for time, _ in simulation.started_jobs]
    assert start_times == [0] * 6 + [3] * 4


def test_custom_pruner_decides_the_status(simulate):
    class RejectingPruner:
        def evaluate_trial(self, record, leaderboard):
            return PruningDecision("prune", reason="rejected")

    records = simulate(MODELS).run_search(pruner=RejectingPruner())
    assert (records["useful-1"].status, records["useful-1"].note) == ("dropped", "rejected")


def test_custom_sampler_supplies_the_settings(simulate):
    class CountingSampler:
        def sample_settings(self, model, tried, losses, fixed):
            return {"depth": len(tried)} if len(tried) < 3 else None

    records = simulate({"base": {"searchable": True}}).run_search(sampler=CountingSampler())
    assert [record.trial.settings for record in records.values()] == [{}, {"depth": 1}, {"depth": 2}]


def test_forced_stack_trains_a_second_level(simulate):
    simulation = simulate(MODELS, stack=3)
    simulation.run_search()
    assert {record.stage.level for record in simulation.leaderboard.weights} == {2}


def test_optional_stack_without_gain_is_reverted(simulate):
    simulation = simulate(MODELS)
    records = simulation.run_search()
    assert {record.stage.level for record in simulation.leaderboard.weights} == {1}
    assert "stack's gain" in records["base-2"].note


@pytest.mark.parametrize(("trials", "expected_threads"), [(None, 4), (2, 1)])
def test_refits_divide_the_idle_cores_unless_trials_is_set(simulate, trials, expected_threads):
    models = {"base": {}, "useful": {"columns": "b"}}
    simulation = simulate(models, worker_count=8, uses_refit=True, trials=trials)
    simulation.run_search()
    refits = [job.function for _, job in simulation.started_jobs if "refit" in job.label]
    assert [refit.limits.threads for refit in refits] == [expected_threads] * 2
    assert [refit.rounds for refit in refits] == [112] * 2  # 100 * sqrt(5 / 4)


@pytest.mark.parametrize("worker_count", [1, 2, 3, 8])
def test_memory_of_a_large_fold_does_not_depend_on_the_core_count(simulate, worker_count):
    simulation = simulate({"base": {}}, worker_count=worker_count, memory=4e6)
    simulation.run_search()
    assert {job.function.limits.memory for _, job in simulation.started_jobs} == {2e6}
    assert {job.threads for _, job in simulation.started_jobs} == {worker_count}
    assert simulation.time_budget.parallel_job_count == 1


def test_slow_first_model_raises_a_budget_error(simulate):
    with pytest.raises(podium.BudgetError, match="No model finished in budget=10 s"):
        simulate({"base": {"seconds": 4}}, budget=10).run_search()


def test_import_error_in_a_built_in_model_stops_the_search(simulate):
    models = {"base": {}, "broken": {"error": ImportError("no symbol", name="acme_lib")}}
    with pytest.raises(InstallationError, match="Model 'broken' cannot import the package acme_lib"):
        simulate(models, origin=BUILT_IN_ORIGIN).run_search()


def test_import_error_in_a_third_party_model_fails_only_its_trial(simulate):
    records = simulate({"broken": {"error": ImportError("no symbol")}, "base": {}}).run_search()
    assert [record.status for record in records.values()] == ["failed", "done"]
    assert records["broken-1"].note == "ImportError: no symbol"


class RankedOperator(Operator):
    stage = 2

    def __init__(self, rank):
        self.rank = rank

    def select_rank(self, examples):
        return self.rank

    def propose(self, known, trying):
        raise AssertionError("A simulation runs no operator.")


def add_operator(simulation, rank):
    simulation.context.registry.entries["operators"] = {"search": Entry(RankedOperator(rank), "acme")}


@pytest.mark.parametrize(("rank", "expected"), [(None, 1), (1, 2), (5, 3)])
def test_operator_starts_after_the_recipes_up_to_its_rank(simulate, rank, expected):
    simulation = simulate({"first": {}, "second": {"columns": "b"}, "third": {}}, worker_count=2, stack=2)
    add_operator(simulation, rank)
    simulation.run_search()
    assert simulation.operator_starts == [expected]


@pytest.mark.parametrize(
    ("fold_seconds", "keys", "expected_count"), [(3, {}, 1), (15, {}, 0), (15, {"operators": ["search"]}, 1)]
)
def test_search_is_skipped_if_no_trials_fit_after_it(simulate, fold_seconds, keys, expected_count):
    simulation = simulate(stack=2, **keys)
    add_operator(simulation, None)
    simulation.add_trial("base", seconds=fold_seconds)
    simulation.run_search()
    assert len(simulation.operator_starts) == expected_count


@pytest.mark.parametrize(("budget", "expected_count"), [(100, 2), (55, 1)])
def test_retry_needs_the_measured_time_of_its_recipe(simulate, budget, expected_count):
    simulation = simulate({"base": {"seconds": 5}}, budget=budget, stack=2)
    simulation.run_search()
    simulation.stage = replace(
        simulation.stage,
        known=simulation.stage.known.add_proposal(Proposal([Feature("d", Column("a") * 2)]), "search"),
    )
    planner = simulation.create_planner()
    planner.queue.set_stage("later", simulation.stage, [])
    planner.queue.retry_top_trials()
    while planner.get_next_job():
        pass
    assert len(simulation.leaderboard.records) == expected_count


def test_trial_record_is_read_only(simulate):
    with pytest.raises(FrozenInstanceError):
        simulate().add_trial("base").status = "failed"
