"""The metrics equal scikit-learn's, or a plain loop."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from podium_table import metrics

seeds = st.integers(0, 10**6)


@given(seeds, st.sampled_from([2, 3]))
def test_classification_metrics_match_scikit_learn(seed, class_count):
    rng = np.random.default_rng(seed)
    truth = np.arange(40) % class_count
    weight = rng.random(40)
    probabilities = rng.integers(1, 5, (40, class_count)).astype(float)  # Few values, so many ties.
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    prediction = probabilities[:, 1] if class_count == 2 else probabilities
    labels = probabilities.argmax(axis=1)
    expected = [
        reference.roc_auc_score(truth, prediction, sample_weight=weight, multi_class="ovr"),
        reference.log_loss(truth, prediction, sample_weight=weight),
        reference.accuracy_score(truth, labels, sample_weight=weight),
        reference.f1_score(
            truth, labels, sample_weight=weight, average="binary" if class_count == 2 else "macro"
        ),
    ]
    actual = [f(truth, prediction, weight) for f in (metrics.auc, metrics.logloss)]
    actual += [f(truth, labels, weight) for f in (metrics.accuracy, metrics.f1)]
    assert actual == pytest.approx(expected)


@given(seeds)
def test_regression_metrics_match_scikit_learn(seed):
    truth, prediction, weight = np.random.default_rng(seed).random((3, 30)) * 9 + 0.1
    for metric, reference_metric in {
        metrics.rmse: reference.root_mean_squared_error,
        metrics.rmsle: reference.root_mean_squared_log_error,
        metrics.mae: reference.mean_absolute_error,
        metrics.mape: reference.mean_absolute_percentage_error,
    }.items():
        assert metric(truth, prediction, weight) == pytest.approx(
            reference_metric(truth, prediction, sample_weight=weight)
        )


def test_smape_is_zero_when_truth_and_prediction_are_zero():
    assert metrics.smape(np.array([0.0, 1.0, 0.0]), np.array([0.0, 3.0, 5.0])) == pytest.approx(
        (0 + 1 + 2) / 3
    )


@given(seeds)
def test_ranking_metrics_match_references(seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(3, size=(6, 5))
    scores = rng.random((6, 5))
    query = np.repeat(np.arange(6), 5)
    truth[:, 0] = 1
    precisions = []
    for grades, order in zip(truth, np.argsort(-scores), strict=True):
        hits = grades[order] > 0
        precisions.append(
            sum(hits[: index + 1].mean() for index in range(3) if hits[index]) / min(hits.sum(), 3)
        )
    flat = truth.ravel(), scores.ravel(), query
    assert metrics.ndcg(*flat, 3) == pytest.approx(reference.ndcg_score(2**truth - 1, scores, k=3))
    assert metrics.mean_average_precision(*flat, 3) == pytest.approx(np.mean(precisions))


def test_ndcg_averages_ties_and_excludes_queries_without_a_relevant_row():
    truth = np.array([[3, 0, 1, 0], [0, 2, 0, 1], [0, 0, 0, 0]])
    scores = np.array([[0.5, 0.5, 0.5, 0.1], [0.1, 0.1, 0.0, 0.9], [0.1, 0.2, 0.3, 0.4]])
    actual = metrics.ndcg(truth.ravel(), scores.ravel(), np.repeat(np.arange(3), 4), 2)
    assert actual == pytest.approx(reference.ndcg_score(2 ** truth[:2] - 1, scores[:2], k=2))
