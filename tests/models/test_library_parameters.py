"""The boosting libraries' parameters give the same predictions as native training."""

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.metrics import roc_auc_score

from podium_models.estimators import Estimator
from podium_models.losses import compute_probabilities

pytestmark = pytest.mark.slow

ROUNDS = 12
RNG = np.random.default_rng(0)
X = RNG.normal(size=(800, 3))
SIGNAL = X[:, 0] + np.abs(X[:, 1])
TARGETS = {
    "count": ("regression", RNG.poisson(20 * np.exp(SIGNAL / 2)) + 1.0),
    "signed": ("regression", 30 * SIGNAL),
    "fraction": ("regression", 1 / (1 + np.exp(-SIGNAL))),
    "binary": ("binary", 1.0 * (SIGNAL + RNG.normal(size=800) > 1)),
    "multiclass": ("multiclass", 1.0 * np.digitize(SIGNAL + RNG.normal(size=800), [0, 1.5])),
}
LIGHTGBM_CASES = [
    *(("count", {"objective": name}) for name in ("poisson", "tweedie", "gamma", "mape", "fair", "mae")),
    ("count", {"application": "quantile", "alpha": 0.9}),
    ("count", {"objective": "poisson", "boosting_type": "rf"}),
    ("signed", {"reg_sqrt": True}),
    *(("signed", {"boosting": name}) for name in ("rf", "goss")),
    ("signed", {"boosting": "dart", "boost_from_average": False}),
    ("signed", {"colsample_bytree": 1.0, "min_child_samples": 3, "reg_lambda": 50, "subsample": 0.6}),
    ("signed", {"eta": 0.5, "max_leaves": 4}),
    *(("fraction", {"objective": name}) for name in ("xentropy", "cross_entropy_lambda")),
    ("binary", {"objective": "binary", "sigmoid": 2.5}),
    ("binary", {"objective": "binary", "boosting": "rf"}),
    ("binary", {"objective": "cross_entropy"}),
    ("multiclass", {"objective": "ovr", "num_class": 3, "sigmoid": 0.7}),
    ("multiclass", {"objective": "softmax", "num_class": 3, "boosting": "rf"}),
]
XGBOOST_CASES = [
    *(("count", {"objective": name}) for name in ("count:poisson", "reg:gamma", "reg:tweedie")),
    ("count", {"objective": "reg:squaredlogerror"}),
    ("count", {"objective": "reg:quantileerror", "quantile_alpha": 0.9}),
    ("signed", {"base_score": 100.0, "reg_lambda": 40, "learning_rate": 0.1}),
    ("signed", {"objective": "reg:squarederror", "rate_drop": 0.4}),
    ("signed", {"objective": "reg:squarederror", "tree_method": "exact", "num_parallel_tree": 2}),
    ("fraction", {"objective": "reg:logistic"}),
    ("binary", {"objective": "binary:logistic", "scale_pos_weight": 3}),
    ("multiclass", {"objective": "multi:softprob", "num_class": 3, "base_score": 0.0}),
]


def make_data(harness, target):
    problem, y = TARGETS[target]
    return harness.split_data(X, y, problem)


def assert_predictions_equal(harness, trained, data, expected, tolerance):
    expected = expected.reshape(len(data.x), -1)
    if data.examples.width > 1:
        expected = expected / expected.sum(axis=1, keepdims=True)
    for scores in (trained.predict(data), harness.predict_with_onnx(trained, data)):
        actual = compute_probabilities(scores) if data.examples.classes else scores
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("target", "parameters"), LIGHTGBM_CASES, ids=str)
def test_lightgbm_matches_native_training(harness, target, parameters):
    train, test = make_data(harness, target)
    trained = harness.fit("lightgbm", train, None, n_estimators=ROUNDS, **parameters)
    defaults = {"feature_fraction": 0.5, "lambda_l2": 3, "bagging_freq": 1}
    if "reg_lambda" in parameters:
        defaults = {"bagging_freq": 1}
    reference = {"verbose": -1, "seed": 0, "num_threads": 1, **defaults, **parameters}
    booster = lightgbm.train(reference, lightgbm.Dataset(train.x, train.y), ROUNDS)
    assert_predictions_equal(harness, trained, test, booster.predict(test.x), 1e-8)


@pytest.mark.parametrize(("target", "parameters"), XGBOOST_CASES, ids=str)
def test_xgboost_matches_native_training(harness, target, parameters):
    train, test = make_data(harness, target)
    no_sampling = {"subsample": 1.0, "colsample_bynode": 1.0}
    trained = harness.fit("xgboost", train, None, n_estimators=ROUNDS, **no_sampling, **parameters)
    reference = {"seed": 0, "nthread": 1, "reg_lambda": 2, **parameters}
    booster = xgboost.train(reference, xgboost.DMatrix(train.x, train.y), ROUNDS)
    assert_predictions_equal(harness, trained, test, booster.inplace_predict(test.x), 1e-4)


@pytest.mark.parametrize(
    ("model", "settings"),
    [("lightgbm", {"boosting": "dart"}), ("xgboost", {"booster": "dart", "rate_drop": 0.3})],
)
def test_dart_disables_early_stopping(harness, model, settings):
    train, valid = harness.split_data(X, 60 + RNG.normal(size=len(X)))
    validated, refitted = (harness.fit(model, train, rows, rounds=40, **settings) for rows in (valid, None))
    np.testing.assert_array_equal(validated.predict(valid), refitted.predict(valid))


@pytest.mark.parametrize("metric", ["auc", "aucpr", ["logloss", "auc"]], ids=str)
def test_xgboost_maximizes_higher_is_better_metric(harness, metric):
    train, valid = harness.split_data(X, 1.0 * (X.sum(axis=1) > 0), "binary")
    trained = harness.fit("xgboost", train, valid, eval_metric=metric, max_depth=1, rounds=60)
    assert roc_auc_score(valid.y, trained.predict(valid)) > 0.97


@pytest.mark.parametrize("settings", [{}, {"objective": "poisson"}, {"min_gain_to_split": 3e4}], ids=str)
def test_lightgbm_dart_preserves_target_mean(harness, settings):
    train, _ = make_data(harness, "count")
    trained = harness.fit(
        "lightgbm", train, None, boosting="dart", rounds=80, skip_drop=0, drop_rate=0.3, **settings
    )
    expected = trained.booster.predict(train.x)
    assert_predictions_equal(harness, trained, train, expected, 1e-8)
    assert expected.mean() == pytest.approx(train.y.mean(), rel=0.1)
    assert np.corrcoef(expected, train.y)[0, 1] > 0.3


def test_lightgbm_dart_preserves_class_frequencies(harness):
    train, _ = harness.split_data(X, 1.0 * np.digitize(X[:, 0], [0.5, 1.5]), "multiclass")
    trained = harness.fit("lightgbm", train, None, boosting="dart", rounds=20, learning_rate=0.01)
    frequencies = np.bincount(train.y.astype(int)) / len(train.y)
    np.testing.assert_allclose(
        compute_probabilities(trained.predict(train)).mean(axis=0), frequencies, atol=0.03
    )


def test_xgboost_logitraw_export_includes_intercept(harness):
    train, test = make_data(harness, "binary")
    harness.check_export(harness.fit("xgboost", train, None, objective="binary:logitraw", rounds=5), test)


def test_catboost_accepts_native_aliases(harness):
    train, _ = make_data(harness, "count")
    native = harness.fit("catboost", train, None, iterations=7, loss_function="MAE", max_depth=2)
    canonical = harness.fit("catboost", train, None, trees=7, loss="l1", depth=2)
    assert native.rounds == 7
    np.testing.assert_array_equal(native.predict(train), canonical.predict(train))


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("lightgbm", {"rounds": 60}),
        ("xgboost", {"rounds": 30}),
        ("xgboost", {"rounds": 30, "objective": "reg:squarederror"}),
        ("catboost", {"trees": 30}),
        ("extra_trees", {"trees": 4}),
        ("random_forest", {"trees": 4, "feature_share": 1.0}),
        ("linear", {"ramps": 8}),
        ("mlp", {"epochs": 8, "batch_size": 64, "width": 16}),
        ("knn", {"steps": 5}),
        ("kernel", {"steps": 5}),
        (Estimator(GradientBoostingRegressor(n_estimators=30)), {}),
    ],
)
def test_target_offset_does_not_reduce_accuracy(harness, model, settings):
    errors = []
    for offset in (0, 1.7e9):
        train, test = harness.split_data(X, offset + 20 * SIGNAL)
        trained = harness.fit(model, train, None, **settings)
        errors.append(np.sqrt(np.mean((harness.predict_with_onnx(trained, test)[:, 0] - test.y) ** 2)))
    assert errors[1] < 1.3 * errors[0]


def test_lightgbm_bagging_fraction_takes_effect_without_bagging_freq(harness):
    train, test = make_data(harness, "signed")
    full, bagged = (
        harness.fit("lightgbm", train, None, rounds=3, bagging_fraction=value) for value in (1, 0.5)
    )
    assert not np.allclose(full.predict(test), bagged.predict(test))
