import numpy as np
import pandas as pd
import pytest

from podium.effort import Effort
from podium.metrics import find_metric
from podium.registry import get_installed_registry
from podium.task import load_task
from podium_recommend.domain import RecommendDomain
from recommend.click_logs import build_task, split_last_clicks

RANKS = np.array([0, 2, np.inf, 5, 1, 0])
DEGREES = np.array([1, 4, 2, 4, 4, 9])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ndcg@3", (1 + 0.5 + 1 / np.log2(3) + 1) / 6),
        ("hit@3", 4 / 6),
        ("mrr@3", (1 + 1 / 3 + 1 / 2 + 1) / 6),
        ("map@2", 2.5 / 6),
        ("hit@3_half", 3 / 5),  # Ties with the median make the half larger than half.
        ("ndcg@2_half", (1 + 1 / np.log2(3)) / 5),
        ("coverage@2", 3 / 4),
        ("popularity@2", (10 + 20 + 20 + 40) / 4),
    ],
)
def test_list_metrics_match_hand_computed_values(name, expected):
    lists = np.array([[0, 1], [1, -1], [3, -1]])
    counts = np.array([10, 20, 30, 40])
    compute_metric = find_metric(name, get_installed_registry(), "list_metrics").bind(
        degrees=DEGREES, lists=lists, counts=counts
    )
    assert compute_metric(RANKS) == pytest.approx(expected)


def build_noise_examples(**keys):
    rng = np.random.default_rng(0)
    log = split_last_clicks(rng.zipf(1.2, (150, 6)) % 400, rng.random((150, 6)).cumsum(axis=1))
    return RecommendDomain().examples(load_task(build_task(*log, candidates=20, **keys)), Effort())


@pytest.mark.slow
def test_score_function_counts_misses_and_matches_sorting():
    examples = build_noise_examples(metric="ndcg@5")
    scores = np.random.default_rng(1).integers(1, 5, len(examples)).astype(float)
    gains = []
    for query in np.unique(examples.query):
        is_in_query = examples.query == query
        best = examples.target[is_in_query][np.argsort(-scores[is_in_query], kind="stable")][:5]
        gains.append(best @ (1 / np.log2(2 + np.arange(len(best)))))
    assert 0 < examples.target.sum() < 0.7 * len(gains)
    assert examples.judge(np.arange(len(examples)))(scores[:, None]) == pytest.approx(np.mean(gains))


@pytest.mark.slow
def test_half_metric_upweights_rare_true_items():
    examples = build_noise_examples(metric="hit@5_half", rare_boost=1)
    is_rare = examples.degrees <= examples.retrieval.config.adjustment.rare_limit
    weights = np.where(examples.target > 0, np.where(is_rare, 1.5 * 6.5, 1.5), 1)
    np.testing.assert_array_equal(examples.fit_weight, weights)


@pytest.mark.slow
def test_tuned_adjustment_corrects_popularity_bias():
    examples = build_noise_examples(metric="ndcg@5")
    rows = np.arange(len(examples))
    is_rare = examples.degrees <= examples.retrieval.config.adjustment.rare_limit
    biased = ((1 + examples.target) * np.where(is_rare, 0.2, 1))[:, None]
    tuned = examples.tuned(rows, biased)
    assert tuned.retrieval.config.adjustment.boost == 5
    assert tuned.judge(rows)(biased) > examples.judge(rows)(biased)


@pytest.mark.slow
def test_report_has_recall_by_source_and_accuracy_by_popularity():
    examples = build_noise_examples(metric="coverage@5")
    sections = examples.describe(np.arange(len(examples)), examples.target[:, None] + 1.0)
    tables = {section.title: section.table for section in sections}
    recall = tables["Recall by source"].set_index("source")["all"]
    assert {"click", "click_click", "next", "ease", "popular"} < set(recall.index)
    assert recall["all together"] == pytest.approx(tables["Recommendations"]["all"][1])
    assert (
        tables["Accuracy by popularity"]["hit@5"].iloc[-1] > tables["Accuracy by popularity"]["hit@5"].iloc[0]
    )
    assert 0 < examples.judge(np.arange(len(examples)))(examples.target[:, None] + 1.0) < 1


def test_submission_score_aligns_users_and_truncates_lists_at_k():
    clicks = pd.DataFrame({"user": list("aabbc"), "item": list("vwvxw"), "time": range(5)})
    answers = pd.DataFrame({"user": list("abc"), "item": list("xyz"), "time": 9})
    submission = pd.DataFrame({"user": list("cba"), "item": ["x y z", "w y z", "x y z"]})
    task = load_task(build_task(clicks, answers, metric="mrr@2"))
    assert RecommendDomain().grade(task, submission, answers) == ("mrr@2", pytest.approx((1 + 1 / 2) / 3))
