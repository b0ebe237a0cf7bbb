"""The tree models' predictions have the same bits with and without the compiled kernels."""

from types import SimpleNamespace

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.ensemble import ExtraTreesRegressor

from podium.compiled.loading import compile_kernels
from podium.trees import Forest
from podium_models.trees import compiled_predictions
from podium_models.trees.forests import TrainedForest
from podium_models.trees.lightgbm_booster import TrainedLightGBM
from podium_models.trees.xgboost import TrainedXGBoost

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6000, 4)).astype(np.float32)
Y = np.digitize(X[:600, 0] + X[:600, 1] * X[:600, 2], [-0.5, 0.5])
X[RNG.random(X.shape) < 0.1] = np.nan


def assert_equals_library(monkeypatch, trained, is_compiled=True):
    """A marker in the kernels' last row shows whether `predict` returned their scores."""
    sum_leaves, data = Forest.sum_leaves, SimpleNamespace(x=X)

    def sum_and_mark_leaves(*arguments):
        sums = sum_leaves(*arguments)
        sums[-1] += 1
        return sums

    monkeypatch.setattr(Forest, "sum_leaves", sum_and_mark_leaves)
    compile_kernels()
    actual = trained.predict(data)
    monkeypatch.setattr(compiled_predictions, "are_kernels_loaded", lambda: False)
    expected = trained.predict(data)
    np.testing.assert_array_equal(actual[:-1], expected[:-1], strict=True)
    assert (actual[-1] != expected[-1]).all() == is_compiled


@pytest.mark.parametrize(
    ("parameters", "is_compiled"),
    [
        ({"objective": "regression"}, True),
        ({"objective": "multiclass", "num_class": 3}, True),
        ({"objective": "poisson"}, False),
        ({"objective": "regression", "boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5}, False),
    ],
)
def test_lightgbm_predictions_equal_the_library(monkeypatch, parameters, is_compiled):
    booster = lightgbm.train(parameters | {"verbose": -1, "num_threads": 1}, lightgbm.Dataset(X[:600], Y), 20)
    trained = TrainedLightGBM(booster, 15, is_classifier="num_class" in parameters)
    assert_equals_library(monkeypatch, trained, is_compiled)


@pytest.mark.parametrize(
    ("parameters", "is_compiled"),
    [
        ({"objective": "reg:squarederror", "num_parallel_tree": 2}, True),
        ({"objective": "multi:softprob", "num_class": 3}, True),
        ({"objective": "count:poisson"}, False),
        ({"objective": "reg:squarederror", "rate_drop": 0.5}, False),
    ],
)
def test_xgboost_predictions_equal_the_library(monkeypatch, parameters, is_compiled):
    booster = xgboost.train(parameters | {"nthread": 1, "verbosity": 0}, xgboost.DMatrix(X[:600], Y), 12)
    problem = "multiclass" if "num_class" in parameters else "regression"
    assert_equals_library(
        monkeypatch, TrainedXGBoost(booster, problem, parameters["objective"], 5, 2), is_compiled
    )


@pytest.mark.parametrize("targets", [Y / 7, np.eye(3)[Y]], ids=["values", "classes"])
def test_forest_predictions_equal_the_library(monkeypatch, targets):
    forest = ExtraTreesRegressor(5, min_samples_leaf=3, random_state=0).fit(X[:600], targets)
    assert_equals_library(monkeypatch, TrainedForest([estimator.tree_ for estimator in forest.estimators_]))
