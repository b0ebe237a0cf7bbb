import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import podium
from support import generate_customers, make_customer_task, run_quick_task

pytestmark = pytest.mark.slow

TEST = generate_customers(200, seed=1)


def read_submission(result):
    return pd.read_csv(result.folder / "submission.csv")


@pytest.mark.parametrize("blend", ["best", "greedy", "bagged", "linear", "holdout", "logit", "rank"])
def test_each_blend_method_is_exported(tmp_path, blend):
    result = run_quick_task(make_customer_task(), tmp_path, blend=blend, trials=4)
    weights = [row.weight for row in result.leaderboard if row.weight]
    assert result.blend == blend and sum(weights) == pytest.approx(1) and (blend != "best" or weights == [1])
    assert roc_auc_score(TEST["bought"], read_submission(result)["bought"]) > 0.92


def test_blend_of_different_models_beats_each_member(tmp_path):
    result = run_quick_task(
        make_customer_task("spend", "rmsle"), tmp_path, models=["lightgbm", "kernel"], trials=2
    )
    members = [row for row in result.leaderboard if row.weight]
    assert len(members) > 1 and np.mean(result.fold_scores) < min(row.score for row in members)


@pytest.mark.parametrize("keys", [{}, {"time": "joined"}])
def test_forced_stack_of_three_levels_is_exported(tmp_path, keys):
    result = run_quick_task(make_customer_task("tier", "logloss"), tmp_path, stack=3, trials=2, **keys)
    assert {row.features for row in result.leaderboard if row.weight} == {"level 2"}
    assert log_loss(TEST["tier"], read_submission(result).drop(columns="id")) < 0.65


def test_test_prior_multiplies_the_odds_by_a_constant(tmp_path):
    baseline, shifted = (
        read_submission(run_quick_task(make_customer_task(), tmp_path / str(prior), test_prior=prior))[
            "bought"
        ]
        for prior in (None, 0.1)
    )
    train_prior = (generate_customers()["bought"] == "yes").mean()
    np.testing.assert_allclose(
        shifted / (1 - shifted) / (baseline / (1 - baseline)), 0.1 / 0.9 / (train_prior / (1 - train_prior))
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"power": 0},
        {"power": 0.5},
        {"row_share": 0.7},
        {"recent_share": 0.7},
        {"loss": "huber"},
        {"loss": "l1"},
    ],
)
def test_engine_settings_change_the_fit_and_keep_the_target_scale(tmp_path, settings):
    task = make_customer_task("spend", "mae")
    baseline = read_submission(
        run_quick_task(task, tmp_path / "baseline", settings={"lightgbm": {"loss": "l2"}})
    )["spend"]
    changed = read_submission(
        run_quick_task(task, tmp_path / "changed", settings={"lightgbm": {"loss": "l2"} | settings})
    )["spend"]
    assert (
        not np.allclose(baseline, changed)
        and (changed - TEST["spend"]).abs().mean() < 0.4 * TEST["spend"].mean()
    )


def test_class_weights_leave_probabilities_calibrated(tmp_path):
    task = make_customer_task(metric="logloss")
    train = task.train.assign(bought=np.random.default_rng(0).random(600) < 0.1)
    result = run_quick_task(task, tmp_path, train=train, blend="best", settings={"lightgbm": {"balance": 1}})
    assert read_submission(result)["bought"].mean() == pytest.approx(0.1, abs=0.04)


def test_sampler_proposes_new_settings_after_the_portfolio(tmp_path):
    result = run_quick_task(make_customer_task(), tmp_path, trials=9, folds=2)
    assert len({str(sorted(row.settings.items())) for row in result.leaderboard}) == 9


def test_latency_limit_exports_one_refitted_model(tmp_path):
    run_quick_task(make_customer_task(), tmp_path / "folds", folds=5)
    result = run_quick_task(make_customer_task(), tmp_path / "one", folds=5, max_latency=50)
    sizes = [(tmp_path / name / "model" / "model.onnx").stat().st_size for name in ("folds", "one")]
    assert result.latency_ms < 50 and sizes[1] < sizes[0] / 2
    with pytest.raises(podium.InputError, match="Raise --max-latency"):
        run_quick_task(make_customer_task(), tmp_path / "never", max_latency=0.001)
