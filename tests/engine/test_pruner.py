"""The default pruner's decisions, for a target of `a + b + noise`."""

import pytest

from podium.engine.search.pruner import EnsembleGainPruner


def evaluate_trial(simulation, *arguments, **options):
    record = simulation.add_trial(*arguments, **options)
    return EnsembleGainPruner().evaluate_trial(record, simulation.leaderboard)


@pytest.mark.parametrize(
    ("columns", "fold_count", "expected"),
    [("b", 1, "pass"), ("a", 1, "prune"), ("ac", 1, "prune"), ("ac", 2, "prune"), ("ac", 3, "pass")],
)
def test_action_depends_on_the_gain_until_half_of_the_folds_have_run(simulate, columns, fold_count, expected):
    simulation = simulate()
    simulation.add_trial("base", "a")
    assert evaluate_trial(simulation, "other", columns, fold_count).action == expected


def test_trial_passes_while_there_is_no_ensemble(simulate):
    assert evaluate_trial(simulate(), "other", "c", fold_count=1).action == "pass"


def test_first_trial_of_a_model_needs_more_rows_to_be_pruned(simulate):
    simulation = simulate(row_count=5000)
    simulation.add_trial("base", "a")
    actions = [evaluate_trial(simulation, "other", "ac", fold_count=1).action for _ in range(2)]
    assert actions == ["continue", "prune"]


def test_pruner_estimates_the_relative_loss_without_changing_the_record(simulate):
    simulation = simulate()
    simulation.add_trial("base", "a")
    assert evaluate_trial(simulation, "other", "ac", fold_count=1).relative_loss == pytest.approx(
        1.5, abs=0.1
    )
    assert len(simulation.leaderboard.get_trials("unfinished")) == 1
