"""LightGBM's shared datasets, its learning rate under a deadline, and one-hot categories."""

from dataclasses import replace

import numpy as np
import pytest

from podium.decisions import Clock
from podium.effort import Effort
from podium_models.trees import lightgbm_datasets
from podium_models.trees.rate_schedule import MAX_LEARNING_RATE, RateSchedule


@pytest.fixture
def data(harness):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(600, 2)), rng.integers(5, size=600)])
    return harness.split_data(x, x[:, 0] + 3 * (x[:, 2] == 2), levels=[7])


@pytest.mark.parametrize(
    ("settings", "target_scale", "dataset_count"),
    [({"min_data_in_leaf": 2, "num_leaves": 5}, 1, 1), ({"max_bin": 7}, 1, 2), ({}, -1, 2)],
)
def test_shared_dataset_gives_the_same_model(
    harness, data, monkeypatch, settings, target_scale, dataset_count
):
    train, valid = data
    changed = replace(train, y=target_scale * train.y)
    monkeypatch.setattr(lightgbm_datasets, "_datasets", {})
    expected = harness.fit("lightgbm", changed, None, rounds=10, **settings).predict(valid)
    lightgbm_datasets._datasets.clear()
    harness.fit("lightgbm", train, None, rounds=10)
    actual = harness.fit("lightgbm", changed, None, rounds=10, **settings).predict(valid)
    assert len(lightgbm_datasets._datasets) == dataset_count
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("deadline", "expected"), [(np.inf, 0.01), (0, MAX_LEARNING_RATE)])
def test_learning_rate_rises_only_if_time_is_short(deadline, expected):
    schedule = RateSchedule(0.01, None, Effort(deadline))
    for _ in range(5):
        schedule.record_round()
    assert schedule.rate == expected


def test_raised_rate_reaches_the_nominal_rounds_with_fewer_trees(harness, data):
    train, valid = data
    effort = Effort(now=Clock([], {"learning_rate": [(0.1, 3)]}))
    trained = harness.fit("lightgbm", train, None, effort, rounds=205, learning_rate=0.01)
    assert (trained.rounds, trained.booster.current_iteration()) == (205, 25)
    nominal = harness.fit("lightgbm", train, None, rounds=205, learning_rate=0.01)
    assert np.abs(trained.predict(valid) - nominal.predict(valid)).mean() < 0.1


def test_one_hot_isolates_a_middle_code_with_one_split_and_exports(harness, data):
    train, valid = data
    settings = {"rounds": 1, "num_leaves": 2, "learning_rate": 1.0, "feature_fraction": 1.0}
    trained = harness.fit("lightgbm", train, None, one_hot=True, **settings)
    predictions = trained.predict(valid)[:, 0]
    np.testing.assert_array_equal(predictions > predictions.mean(), valid.x[:, 2] == 2)
    harness.check_export(trained, valid)


def test_refit_rounds_minimize_the_loss_on_the_given_rows(harness, data):
    train, valid = data
    trained = harness.fit("lightgbm", train, replace(valid, y=valid.y / 2), learning_rate=0.1)
    expected = trained.predict(valid)
    early_target = trained.booster.predict(valid.x, num_iteration=1) + trained.offset
    assert trained.select_refit_rounds(replace(valid, y=early_target)) < trained.rounds
    assert trained.select_refit_rounds(valid) > trained.rounds
    np.testing.assert_array_equal(trained.predict(valid), expected)
