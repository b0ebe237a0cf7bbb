"""The default time budget on a simulated clock: 100 seconds, five folds, and 2 seconds for the export."""

import pytest

from podium.engine.training.trial import Trial


def test_search_time_excludes_the_export_and_follows_the_clock(simulate):
    simulation = simulate()
    simulation.add_trial("base")
    assert simulation.time_budget.get_search_seconds() == 98
    simulation.clock.now = 99
    assert simulation.time_budget.get_search_seconds() == -1


def test_hard_deadline_is_later_until_a_model_has_finished(simulate):
    simulation = simulate()
    assert simulation.time_budget.get_hard_deadline() == pytest.approx(107.2)
    simulation.add_trial("base")
    assert simulation.time_budget.get_hard_deadline() == pytest.approx(101.3)


@pytest.mark.parametrize(
    ("options", "expected"), [({"uses_refit": True}, 98 - 11.25), ({"stack": 4}, 98 - 40)]
)
def test_time_is_reserved_for_refits_and_stack_levels(simulate, options, expected):
    simulation = simulate(**options)
    simulation.add_trial("base", seconds=8)
    assert simulation.time_budget.get_search_seconds() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("now", "parallel_job_count", "expected"), [(0, 1, 4), (0, 2, 8), (88, 1, 1.6), (98, 1, 0.25)]
)
def test_fold_time_is_the_recipes_fraction_or_what_remains(simulate, now, parallel_job_count, expected):
    simulation = simulate()
    simulation.add_trial("base")
    simulation.clock.now = now
    simulation.time_budget.parallel_job_count = parallel_job_count
    trial = Trial("other", {}, "stage", budget_fraction=0.2)
    assert simulation.time_budget.allocate_fold_seconds(trial) == pytest.approx(expected)


def test_unfinished_trials_reduce_the_time_of_new_ones(simulate):
    simulation = simulate()
    simulation.add_trial("base")
    simulation.add_trial("slow", fold_count=1, seconds=8)
    assert simulation.time_budget.get_available_fold_seconds() == pytest.approx((98 - 3.5 * 8) / 5)


def test_next_fold_is_shortened_so_that_all_remaining_folds_fit(simulate):
    simulation = simulate()
    simulation.add_trial("base")
    record = simulation.add_trial("other", fold_count=1)
    assert simulation.time_budget.get_next_fold_seconds(record) == record.fold_time_limit
    simulation.clock.now = 90
    assert simulation.time_budget.get_next_fold_seconds(record) == pytest.approx(0.85 * 8 / 4)


def test_refit_that_cannot_finish_gets_no_time(simulate):
    simulation = simulate(uses_refit=True)
    record = simulation.add_trial("base", seconds=8)
    assert simulation.time_budget.allocate_refit_seconds(record) > 11.25
    simulation.clock.now = 95
    assert simulation.time_budget.allocate_refit_seconds(record) is None
