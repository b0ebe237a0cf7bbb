"""The task key `quantiles`, on tables."""

import numpy as np
import pandas as pd
import pytest

import podium
from podium.errors import InputError
from podium_serve.local import serving
from support import make_customer_task, run_quick_task

LEVELS = [0.1, 0.5, 0.9]
COLUMNS = ["y_q0.1", "y_q0.5", "y_q0.9"]


def generate_rows(row_count, seed):
    """Return rows whose noise is five times as large where `is_noisy` is 1."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, row_count)
    is_noisy = rng.integers(2, size=row_count)
    y = 10 * x + (1 + 4 * is_noisy) * rng.normal(size=row_count)
    return pd.DataFrame({"id": np.arange(row_count), "x": x, "is_noisy": is_noisy, "y": y})


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    test = generate_rows(4000, seed=1)
    task = podium.Task(
        train=generate_rows(4000, seed=0),
        test=test.drop(columns="y"),
        id="id",
        target="y",
        metric="rmse",
        quantiles=LEVELS,
        models=["linear"],
        trials=1,
        folds=3,
        exclude=["search", "autocross"],
    )
    directory = tmp_path_factory.mktemp("quantiles")
    run_quick_task(task, directory)
    return task, directory, test


@pytest.mark.slow
def test_intervals_are_calibrated_in_quiet_and_noisy_rows(finished_run):
    _, directory, test = finished_run
    submission = pd.read_csv(directory / "submission.csv")
    assert list(submission) == ["id", "y", *COLUMNS]
    assert (np.diff(submission[COLUMNS]) >= 0).all()
    is_covered = test["y"].between(submission["y_q0.1"], submission["y_q0.9"])
    assert is_covered.groupby(test["is_noisy"]).mean().tolist() == pytest.approx([0.8, 0.8], abs=0.05)
    assert (test["y"] < submission["y_q0.5"]).mean() == pytest.approx(0.5, abs=0.04)
    assert "Quantile coverage" in (directory / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [0, 1])
def test_quantiles_do_not_depend_on_the_batch(finished_run, row_count):
    _, directory, test = finished_run
    expected = pd.read_csv(directory / "submission.csv")[COLUMNS][:row_count]
    np.testing.assert_allclose(podium.load(directory).predict(test[:row_count])[COLUMNS], expected)


@pytest.mark.slow
def test_served_quantiles_equal_the_submission(finished_run):
    _, directory, test = finished_run
    with serving(directory) as server, server.client() as client:
        served = client.predict(test[:20])
    pd.testing.assert_frame_equal(served, pd.read_csv(directory / "submission.csv")[:20], rtol=1e-9)


@pytest.mark.slow
def test_intervals_allow_for_the_averaging_of_unstable_folds(tmp_path):
    # Each fold fits a single unpruned tree, so the average of the folds is far more accurate than any one.
    tree = {"rounds": 1, "learning_rate": 1.0, "num_leaves": 2000, "min_data_in_leaf": 1, "lambda_l2": 0}
    tree |= {"extra_trees": True, "feature_fraction": 1.0, "max_bin": 4000}
    train, test = (generate_rows(3000, seed) for seed in (0, 1))
    task = podium.Task(train=train, test=test.drop(columns="y"), id="id", target="y", quantiles=[0.1, 0.9])
    run_quick_task(task, tmp_path, metric="rmse", folds=2, settings={"lightgbm": tree})
    submission = pd.read_csv(tmp_path / "submission.csv")
    coverage = test["y"].between(submission["y_q0.1"], submission["y_q0.9"]).mean()
    assert coverage == pytest.approx(0.8, abs=0.03)


@pytest.mark.slow
def test_replay_repeats_the_quantiles(finished_run, tmp_path):
    task, directory, _ = finished_run
    podium.run(task, 300, tmp_path, plan=directory, cores=1, quiet=True)
    assert (tmp_path / "submission.csv").read_bytes() == (directory / "submission.csv").read_bytes()


@pytest.mark.slow
def test_few_rows_with_several_targets_get_quantiles_in_each_targets_units(tmp_path):
    train, test = (generate_rows(140, seed).eval("z = 1e6 - 1000 * y") for seed in (0, 1))
    task = podium.Task(train=train, test=test.drop(columns=["y", "z"]), id="id", target=["y", "z"])
    run_quick_task(task, tmp_path, metric="rmse", quantiles=[0.9, 0.1])
    submission = pd.read_csv(tmp_path / "submission.csv")
    assert list(submission) == ["id", "y", "z", "y_q0.1", "y_q0.9", "z_q0.1", "z_q0.9"]
    for name in ("y", "z"):
        is_covered = test[name].between(submission[f"{name}_q0.1"], submission[f"{name}_q0.9"])
        assert is_covered.mean() == pytest.approx(0.8, abs=0.12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quantiles": LEVELS}, "quantiles=.* needs a regression"),
        ({"target": "spend", "metric": "mase"}, "metric='mase' needs kind"),
    ],
)
def test_inapplicable_keys_are_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        run_quick_task(make_customer_task(**keys), tmp_path)


def test_percentages_are_refused_as_levels():
    with pytest.raises(ValueError, match="between 0 and 1"):
        make_customer_task(quantiles=[10, 90])
