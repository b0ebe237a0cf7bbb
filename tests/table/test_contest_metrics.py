"""The contest metrics equal a reference implementation, and their names and functions resolve."""

from functools import partial
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as reference

import podium
from podium.errors import InputError
from podium.registry import get_installed_registry
from podium_table.targets import choose_metric

seeds = st.integers(0, 10**6)
GRADES = pd.Series([3, 4, 5, 6] * 5)


def resolve_metric(metric, target=GRADES, **keys):
    task = podium.Task(train=pd.DataFrame(), metric=metric, **keys)
    return choose_metric(task, target, get_installed_registry())


def compute_score(name, truth, prediction, **extras):
    return resolve_metric(name).bind(**extras)(truth, prediction)


@settings(max_examples=20)
@given(seeds, st.sampled_from([2, 4]), st.booleans())
def test_classification_metrics_match_scikit_learn(seed, class_count, is_weighted):
    rng = np.random.default_rng(seed)
    truth = np.append(np.arange(class_count), rng.integers(class_count, size=30))
    weight = rng.random(len(truth)) if is_weighted else None
    probabilities = rng.integers(1, 5, (len(truth), class_count)).astype(float)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    scores = probabilities[:, 1] if class_count == 2 else probabilities
    labels = probabilities.argmax(axis=1)
    cases = {
        "qwk": (partial(reference.cohen_kappa_score, weights="quadratic"), labels),
        "matthews_corrcoef": (reference.matthews_corrcoef, labels),
        "balanced_accuracy_score": (reference.balanced_accuracy_score, labels),
        **{
            f"f1_{x}": (partial(reference.f1_score, average=x), labels)
            for x in ("macro", "micro", "weighted")
        },
        "average_precision": (reference.average_precision_score, scores),
        "neg_brier_score": (reference.brier_score_loss, scores),
        "gini": (lambda *xs, **keys: 2 * reference.roc_auc_score(*xs, multi_class="ovr", **keys) - 1, scores),
    }
    for name, (function, prediction) in cases.items():
        expected = function(truth, prediction, sample_weight=weight)
        assert compute_score(name, truth, prediction, weight=weight) == pytest.approx(expected, abs=1e-9), (
            name
        )


@settings(max_examples=20)
@given(seeds, st.booleans())
def test_regression_metrics_match_references(seed, is_weighted):
    rng = np.random.default_rng(seed)
    truth = rng.poisson(2, 30).astype(float)
    prediction = rng.integers(1, 20, 30) / 4
    counts = rng.integers(1, 4, 30) if is_weighted else np.ones(30, int)
    cases = {
        "r2": reference.r2_score,
        "neg_mean_squared_error": reference.mean_squared_error,
        "median_absolute_error": reference.median_absolute_error,
        "wmae": reference.mean_absolute_error,
        "pinball": reference.mean_pinball_loss,
        "pinball@0.9": partial(reference.mean_pinball_loss, alpha=0.9),
        "poisson": reference.mean_poisson_deviance,
        "mean_tweedie_deviance@1.2": partial(reference.mean_tweedie_deviance, power=1.2),
        "pearson": lambda *xs: stats.pearsonr(*xs).statistic,
        "spearman": lambda *xs: stats.spearmanr(*xs).statistic,
    }
    for name, function in cases.items():
        expected = function(np.repeat(truth, counts), np.repeat(prediction, counts))
        actual = compute_score(name, truth, prediction, weight=counts / 2 if is_weighted else None)
        assert actual == pytest.approx(expected, abs=1e-9), name


@given(seeds)
def test_concordance_matches_loop_over_pairs(seed):
    rng = np.random.default_rng(seed)
    times, prediction = rng.integers(8, size=(2, 25)).astype(float)
    event = rng.random(25) < 0.7
    weight = rng.random(25)
    pairs = [
        (i, j)
        for i, j in permutations(range(25), 2)
        if event[i] and (times[i] < times[j] or (times[i] == times[j] and not event[j]))
    ]
    expected = np.average(
        [(np.sign(prediction[j] - prediction[i]) + 1) / 2 for i, j in pairs],
        weights=[weight[i] * weight[j] for i, j in pairs],
    )
    assert compute_score("c_index", times, prediction, event=event, weight=weight) == pytest.approx(expected)


@given(seeds)
def test_map_without_query_is_reciprocal_rank_of_true_label(seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(5, size=20)
    scores = rng.integers(4, size=(20, 5)).astype(float)
    rankings = np.argsort(-scores, axis=1, kind="stable")[:, :3].tolist()
    expected = [1 / (1 + top.index(x)) if x in top else 0 for x, top in zip(truth, rankings, strict=True)]
    assert compute_score("map@3", truth, scores) == pytest.approx(np.mean(expected))
    assert resolve_metric("map@3", query="slate").takes == "rank"


def test_pinball_takes_level_from_quantiles():
    metric = resolve_metric("pinball", quantiles=[0.9])
    assert (metric.name, metric.quantile) == ("pinball@0.9", 0.9)
    assert resolve_metric("pinball", quantiles=[0.1, 0.9]).quantile_level == 0.5


@pytest.mark.parametrize("name", ["pinball@1.5", "pinball@0", "tweedie@3", "rmse@0.5", "kapa"])
def test_invalid_metric_name_is_rejected(name):
    with pytest.raises(InputError):
        resolve_metric(name)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (partial(reference.mean_pinball_loss, alpha=0.9), ("value", "quantile", 0.9, None)),
        (podium.Metric(partial(reference.mean_pinball_loss, alpha=0.2)), ("value", "quantile", 0.2, None)),
        (reference.mean_absolute_error, ("value", "l1", None, None)),
        (reference.root_mean_squared_error, ("value", "l2", None, None)),
        (reference.mean_absolute_percentage_error, ("value", "l2", None, None)),
        (reference.log_loss, ("probability", "logloss", None, None)),
        (reference.matthews_corrcoef, ("label", "logloss", None, None)),
        (lambda y, p: np.mean(y == p), ("label", "logloss", None, None)),
        (partial(reference.cohen_kappa_score, weights="quadratic"), ("label", "logloss", None, "cut_points")),
    ],
)
def test_function_has_prediction_type_and_loss_inferred(function, expected):
    metric = resolve_metric(function)
    assert (metric.takes, metric.loss, metric.quantile, metric.postprocess) == expected


def test_label_function_is_rejected_for_fractional_target():
    with pytest.raises(InputError, match=r"podium\.Metric"):
        resolve_metric(reference.accuracy_score, GRADES / 7)


def test_postprocess_must_match_prediction_type():
    with pytest.raises(InputError, match="postprocess='cut_points' with takes='value'"):
        podium.Metric(reference.r2_score, postprocess="cut_points")
