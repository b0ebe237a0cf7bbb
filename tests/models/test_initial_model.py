"""LightGBM's "boost_from" setting."""

import numpy as np
import pytest

import podium
from podium_models.losses import compute_validation_loss
from podium_models.trees.lightgbm import LightGBM

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("problem", "offset"), [("regression", 0), ("regression", 1e9), ("binary", 0), ("multiclass", 0)]
)
def test_trees_from_a_linear_model_beat_both_alone(harness, problem, offset):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1600, 10))
    y = x[:, 1:].sum(axis=1) + 4 * (np.abs(x[:, 0]) > 0.7) + 0.3 * rng.normal(size=len(x))
    y = {"regression": y + offset, "binary": np.digitize(y, [2]), "multiclass": np.digitize(y, [0, 4])}[
        problem
    ]
    train, valid = harness.split_data(x, y, problem)
    settings = {"num_leaves": 4, "rounds": 100}
    boosted = harness.fit("lightgbm", train, valid, boost_from="linear", **settings)
    alone = [harness.fit("lightgbm", train, valid, **settings), harness.fit("linear", train, valid)]
    losses = [compute_validation_loss(valid, trained.predict(valid)) for trained in (boosted, *alone)]
    assert losses[0] < 0.9 * min(losses[1:])
    harness.check_export(boosted, valid)
    refit = harness.fit("lightgbm", train, None, boost_from="linear", **settings)
    assert compute_validation_loss(valid, refit.predict(valid)) < min(losses[1:])


def test_objective_with_a_link_function_is_refused(harness):
    train, _ = harness.split_data(np.arange(80.0)[:, None], np.arange(80.0))
    with pytest.raises(podium.InputError, match="boost_from = 'linear'"):
        LightGBM().check_settings({"boost_from": "linear", "loss": "poisson"}, train.examples)
