"""Blending runs whose columns, metrics or kinds of output differ."""

import numpy as np
import pandas as pd
import pytest

import podium
from support import generate_customers, make_customer_task, run_quick_task

pytestmark = pytest.mark.slow

TASK = make_customer_task("spend", "rmse", rows=300)
TIERS = {"bronze": 1, "gold": 2, "silver": 5}


def create_python_metric():
    """Return a local function, which is pickled by value: workers cannot import this module."""

    def compute_median_error(truth, prediction):
        return float(np.median(np.abs(truth - prediction)))

    return compute_median_error


def run_on_columns(directory, transform, **keys):
    return run_quick_task(
        TASK, directory, train=transform(TASK.train), test=transform(TASK.test), **keys
    ).folder


def read_submission(directory):
    return pd.read_csv(directory / "submission.csv").set_index("id").sort_index().iloc[:, 0]


def check_weighted_mean(result):
    """The submission is the members' own, weighted as the leaderboard says, and uses every member."""
    members = [(row.weight, read_submission(result.folder.parent / row.name)) for row in result.leaderboard]
    assert min(weight for weight, _ in members) > 0
    np.testing.assert_allclose(read_submission(result.folder), sum(w * x for w, x in members), 1e-6)


@pytest.fixture(scope="module")
def age_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("age")
    return run_on_columns(directory, lambda frame: frame.drop(columns="city"), metric=create_python_metric())


def test_own_columns_and_column_types(age_run, tmp_path):
    def add_town(frame):
        frame = frame.rename(columns={"city": "town"})
        return frame if "spend" in frame else frame[::-1]

    other = run_on_columns(tmp_path / "town", add_town, categorical="age")
    result = podium.blend([age_run, other], tmp_path / "blend", metric="rmse")
    check_weighted_mean(result)
    predicted = podium.load(result.folder).predict(add_town(TASK.test))["spend"][::-1]
    np.testing.assert_allclose(predicted, read_submission(result.folder), 1e-6)


def test_one_name_with_different_values_gives_a_submission_only(age_run, tmp_path):
    other = run_on_columns(tmp_path / "other", lambda frame: frame.assign(age=frame["noise"]))
    result = podium.blend([age_run, other], tmp_path / "blend", metric="rmse")
    check_weighted_mean(result)
    assert "['age']" in result.warnings[0] and not (result.folder / "model").exists()


def test_python_metric_is_given_again_or_replaced(age_run, tmp_path):
    given = podium.blend([age_run, age_run], tmp_path / "given", metric=create_python_metric())
    assert (given.metric, given.greater_is_better, given.warnings) == ("compute_median_error", False, [])
    replaced = podium.blend([age_run, age_run], tmp_path / "replaced")
    assert replaced.metric == "rmse" and "'compute_median_error'" in replaced.warnings[0]
    with pytest.raises(podium.InputError, match="scores a probability"):
        podium.blend([age_run, age_run], tmp_path / "refused", metric="auc")


def test_own_out_of_fold_file_is_checked_by_the_folds_beside_it(age_run, tmp_path):
    same, reseeded = (run_quick_task(TASK, tmp_path / str(seed), seed=seed).folder for seed in (0, 1))
    files = [(run / "oof.parquet", run / "submission.csv") for run in (same, reseeded)]
    from_files = podium.blend([age_run], tmp_path / "files", others=files[:1], metric="rmse")
    from_runs = podium.blend([age_run, same], tmp_path / "runs", metric="rmse")
    np.testing.assert_allclose(read_submission(from_files.folder), read_submission(from_runs.folder), 1e-6)
    with pytest.raises(podium.InputError, match="have different folds"):
        podium.blend([age_run], tmp_path / "refused", others=files[1:])


def test_regression_label_and_probability_runs_blend_in_any_order(tmp_path):
    task = make_customer_task("tier", rows=300)
    task = task.with_keys(train=task.train.assign(tier=task.train["tier"].map(TIERS)))
    runs = [
        run_quick_task(task, tmp_path / metric, metric=metric, ignore=ignored)
        for metric, ignored in (("rmse", "age"), ("accuracy", "city"), ("logloss", []))
    ]
    answers = generate_customers(200, seed=1)["tier"].map(TIERS).to_numpy()
    values = podium.blend([run.folder for run in runs], tmp_path / "values")
    errors = [np.std(read_submission(run.folder) - answers) for run in (values, runs[0])]
    assert errors[0] < 0.8 * errors[1]
    labels = podium.blend([runs[1].folder, runs[0].folder], tmp_path / "labels")
    assert labels.leaderboard[1].weight > 0 and set(read_submission(labels.folder)) == {1, 2, 5}
    accuracies = [np.mean(read_submission(run.folder) == answers) for run in (labels, runs[1])]
    assert accuracies[0] > accuracies[1]
