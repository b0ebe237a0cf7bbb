"""`podium score`, against scikit-learn's metrics."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import podium
from podium.task import load_task
from podium_workbench.submission_score import grade_submission, validate_submission
from support import generate_customers, make_customer_task, run_cli, write_task

ANSWERS = generate_customers(200, seed=1)
RNG = np.random.default_rng(0)
PROBABILITIES = RNG.dirichlet([1, 1, 1], 200)
CASES = {
    "auc": (
        "bought",
        {"bought": PROBABILITIES[:, 0]},
        metrics.roc_auc_score(ANSWERS["bought"], PROBABILITIES[:, 0]),
    ),
    "accuracy": ("bought", {"bought": "YES"}, (ANSWERS["bought"] == "yes").mean()),
    "rmsle": ("spend", {"spend": 20.0}, metrics.root_mean_squared_log_error(ANSWERS["spend"], [20] * 200)),
    "logloss": (
        "tier",
        {"silver": PROBABILITIES[:, 2], "gold": PROBABILITIES[:, 1], "bronze": PROBABILITIES[:, 0]},
        metrics.log_loss(ANSWERS["tier"], PROBABILITIES),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("metric", CASES)
def test_score_of_shuffled_submission_matches_sklearn(tmp_path, metric):
    target, columns, expected = CASES[metric]
    pd.DataFrame({"id": ANSWERS["id"], **columns})[::-1].to_csv(tmp_path / "mine.csv", index=False)
    ANSWERS.to_csv(tmp_path / "answers.csv", index=False)
    task = write_task(make_customer_task(target, metric), tmp_path / "task")
    process = run_cli("score", task, tmp_path / "mine.csv", "--answers", tmp_path / "answers.csv")
    assert "in another order" in process.stdout and f"{metric}: {expected:.6g}" in process.stdout, (
        process.stderr
    )


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda frame: frame[1:], "has 199 rows"),
        (lambda frame: frame.assign(id=frame["id"] + 1), "lacks '200'"),
        (lambda frame: frame.rename(columns={"bought": "y"}), "has the header"),
        (lambda frame: frame.assign(bought=[None, *[0.5] * 199]), "empty cells"),
        (lambda frame: frame.assign(bought="NaN"), "empty cells"),
        (lambda frame: frame.assign(bought="abc"), "is not a number"),
    ],
)
def test_invalid_submission_raises_input_error(tmp_path, transform, message):
    sample = pd.DataFrame({"id": ANSWERS["id"], "bought": 0.5})
    transform(sample).to_csv(tmp_path / "mine.csv", index=False)
    with pytest.raises(podium.InputError, match=message):
        validate_submission(make_customer_task(sample_submission=sample), tmp_path / "mine.csv")


def test_recommendations_are_scored_by_rank():
    clicks = pd.DataFrame({"user": ["u", "v"], "item": ["a", "b"]})
    task = load_task(podium.Task(kind="recommend", train=clicks, metric="mrr@2"))
    lists = pd.DataFrame({"user": ["v", "u"], "item": ["a c b", "b a"]})
    assert grade_submission(task, lists, clicks) == ("mrr@2", 0.25)


def test_class_named_none_is_scored():
    answers = pd.DataFrame({"id": range(12), "fault": ["None", "None", "leak"] * 4})
    task = load_task(podium.Task(train=answers, id="id", target="fault", metric="accuracy"))
    assert grade_submission(task, answers.assign(fault="leak"), answers) == ("accuracy", pytest.approx(1 / 3))
