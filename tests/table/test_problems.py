"""Runs on each problem type, with a training objective that matches the metric."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import podium
from support import generate_customers, make_customer_task, run_quick_task

pytestmark = pytest.mark.slow

TEST = generate_customers(200, seed=1)


def run_and_read_submission(task, output_directory, **keys):
    run_quick_task(task, output_directory, **keys)
    return pd.read_csv(output_directory / "submission.csv", keep_default_na=False)


@pytest.mark.parametrize("model", ["lightgbm", "xgboost"])
def test_boosted_trees_learn_each_problem_type(tmp_path, model):
    def predict_test(target, metric):
        return run_and_read_submission(
            make_customer_task(target, metric), tmp_path / target, models=[model]
        ).drop(columns="id")

    assert metrics.roc_auc_score(TEST["bought"], predict_test("bought", "auc")) > 0.9
    assert (
        metrics.log_loss(TEST["tier"], predict_test("tier", "logloss")[["bronze", "gold", "silver"]]) < 0.65
    )
    assert metrics.root_mean_squared_log_error(TEST["spend"], predict_test("spend", "rmsle")) < 0.45


@pytest.mark.parametrize("labels", [("FALSE", "TRUE"), ("EU", "NA"), ("01", "02"), ("2", "10")])
def test_predicted_labels_keep_training_spelling(tmp_path, labels):
    task = make_customer_task(metric="accuracy")
    spelling = dict(zip(["no", "yes"], labels, strict=True))
    run_quick_task(task, tmp_path, train=task.train.assign(bought=task.train["bought"].map(spelling)))
    predicted = pd.read_csv(tmp_path / "submission.csv", dtype=str, keep_default_na=False)["bought"]
    assert (predicted == TEST["bought"].map(spelling)).mean() > 0.8
    assert set(podium.load(tmp_path).manifest.classes) == set(labels)


def test_single_row_class_has_probability_column(tmp_path):
    task = make_customer_task("tier", "logloss")
    task.train.loc[0, "tier"] = "platinum"
    submission = run_and_read_submission(task, tmp_path).drop(columns="id")
    assert list(submission) == ["bronze", "gold", "platinum", "silver"] and np.allclose(
        submission.sum(axis=1), 1
    )


def test_rmse_treats_integer_ratings_as_regression(tmp_path):
    task = make_customer_task("tier", "rmse")
    ratings = task.train["tier"].map({"bronze": 1, "gold": 3, "silver": 5})
    assert (
        run_and_read_submission(task, tmp_path, train=task.train.assign(tier=ratings))["tier"].nunique() > 20
    )


def make_rare_events(seed):
    rng = np.random.default_rng(seed)
    x = rng.random(3000)
    return pd.DataFrame({"x": x, "y": rng.random(3000) < np.where(x > 0.8, 0.35, 0.01)})


def test_f1_threshold_is_tuned_for_rare_positives(tmp_path):
    test = make_rare_events(1)
    submission = run_and_read_submission(
        podium.Task(train=make_rare_events(0), test=test[["x"]], target="y", metric="f1"), tmp_path
    )
    assert metrics.f1_score(test["y"], submission["y"]) > 0.4


@pytest.mark.parametrize(("metric", "expected"), [("rmse", 29.5), ("rmsle", 11.4), ("mae", 10), ("mape", 1)])
def test_predictions_converge_to_optimal_constant_of_metric(tmp_path, metric, expected):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.integers(2, size=2000), "y": np.tile([1, 10, 10, 97], 500)})
    submission = run_and_read_submission(
        podium.Task(train=frame, test=frame[["x"]], target="y", metric=metric), tmp_path
    )
    assert submission["y"].mean() == pytest.approx(expected, rel=0.1)


def test_row_weights_determine_probabilities_of_conflicting_rows(tmp_path):
    frame = pd.DataFrame({"x": [0, 0, 1, 1] * 100, "y": [0, 1] * 200, "w": [9, 1, 1, 9] * 100})
    submission = run_and_read_submission(
        podium.Task(train=frame, test=frame[["x"]], target="y", metric="logloss", weight="w"), tmp_path
    )
    assert submission["y"][[0, 2]].tolist() == pytest.approx([0.1, 0.9], abs=0.05)


def test_lambda_metric_receives_group_argument(tmp_path):
    task = make_customer_task(
        "spend", lambda y, p, group: -pd.Series(abs(y - p)).groupby(group).mean().max(), group="city"
    )
    result = run_quick_task(task, tmp_path)
    assert result.greater_is_better and result.metric == "custom" and -200 < result.validation_score < 0


@pytest.mark.parametrize("model", ["lightgbm", "xgboost"])
def test_lambdarank_orders_rows_within_query(tmp_path, model):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"slate": rng.permutation(1500) // 5, "x": rng.random(1500)})
    frame["y"] = frame["x"] == frame.groupby("slate")["x"].transform("max")
    task = podium.Task(
        train=frame, target="y", metric="map@5", query="slate", settings={model: {"loss": "rank"}}
    )
    assert run_quick_task(task, tmp_path, models=[model]).validation_score > 0.85


def test_run_is_deterministic_and_preserves_global_random_state(tmp_path):
    state = np.random.get_state()  # noqa: NPY002
    pd.testing.assert_frame_equal(
        run_and_read_submission(make_customer_task(), tmp_path / "a"),
        run_and_read_submission(make_customer_task(), tmp_path / "b"),
    )
    np.testing.assert_equal(np.random.get_state(), state)  # noqa: NPY002


def test_multi_target_submission_has_column_per_target(tmp_path):
    task = make_customer_task("spend", "rmsle")
    train = task.train.assign(inverse=1000 / task.train["spend"].mask(task.train["id"] < 9))
    submission = run_and_read_submission(task, tmp_path, train=train, target=["spend", "inverse"])
    assert list(submission) == ["id", "spend", "inverse"]
    assert metrics.root_mean_squared_log_error(TEST["spend"], submission["spend"]) < 0.5
    assert metrics.root_mean_squared_log_error(1000 / TEST["spend"], submission["inverse"]) < 0.5


def test_multi_label_submission_has_column_per_label(tmp_path):
    task = make_customer_task(metric="accuracy")
    train = task.train.assign(noisy=np.where(task.train["noise"] > 0, "yes", "no"))
    submission = run_and_read_submission(task, tmp_path, train=train, target=["bought", "noisy"])
    assert (submission["bought"] == TEST["bought"]).mean() > 0.8
    assert ((submission["noisy"] == "yes") == (TEST["noise"] > 0)).mean() > 0.9


def test_multi_target_fits_targets_of_different_scales(tmp_path):
    task = make_customer_task("spend", "rmse")
    train = task.train.assign(spend=1e4 * task.train["spend"], small=task.train["noise"])
    submission = run_and_read_submission(task, tmp_path, train=train, target=["spend", "small"])
    assert metrics.root_mean_squared_error(TEST["noise"], submission["small"]) < 0.5
