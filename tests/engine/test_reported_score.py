"""The reported score comes from held-out rows, with its standard error."""

import json
import sys

import cloudpickle
import numpy as np
import pandas as pd
import pytest

import podium
from podium.results import Result
from podium_models.linear import Linear
from support import make_customer_task, run_quick_task

pytestmark = pytest.mark.slow

# Workers cannot import a test module.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


def test_forced_stack_has_auc_near_half_on_random_labels(tmp_path):
    rng = np.random.default_rng(1)
    rows = pd.DataFrame(rng.normal(size=(800, 100))).add_prefix("x").assign(y=rng.integers(2, size=800))
    task = podium.Task(train=rows, target="y", metric="auc")
    result = run_quick_task(task, tmp_path, models=["linear"], stack=3, folds=8)
    assert {line.features for line in result.leaderboard if line.weight} == {"level 2"}
    assert "x0" in result.features
    assert result.validation_score == pytest.approx(0.5, abs=0.1)
    assert result.out_of_fold_score == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("stack", [None, 3])
def test_large_target_offset_changes_neither_the_score_nor_its_standard_error(tmp_path, stack):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.uniform(-1, 1, 1600)})
    rows["y"] = 2e9 + 30 * rows["x"] + rng.normal(size=1600)
    task = podium.Task(train=rows, test=pd.DataFrame({"x": [0.5]}), target="y", metric="rmse")
    result = run_quick_task(task, tmp_path, models=["linear"], stack=stack)
    assert result.validation_score == pytest.approx(1, abs=0.15)
    assert pd.read_csv(tmp_path / "submission.csv")["y"][0] - 2e9 == pytest.approx(15, abs=0.5)
    # The RMSE of n standard normal errors has the standard error 1 / sqrt(2n).
    assert result.validation_row_count == pytest.approx(400, abs=3)
    assert result.validation_standard_error == pytest.approx(1 / np.sqrt(800), rel=0.35)
    expected = f"standard error {result.validation_standard_error:.2g}"
    assert expected in str(Result.read(tmp_path)) and expected in (tmp_path / "report.html").read_text()


def test_undefined_held_out_score_is_not_replaced(tmp_path, caplog):
    def score_large_samples(truth, prediction):
        return np.mean(np.abs(truth - prediction)) if len(truth) > 170 else np.nan

    result = run_quick_task(make_customer_task("spend", podium.Metric(score_large_samples)), tmp_path)
    assert np.isnan(result.validation_score) and np.isfinite(result.out_of_fold_score)
    assert json.loads((tmp_path / "result.json").read_text())["validation_standard_error"] is None
    assert "held-out rows" in caplog.text


class BrokenPortfolio(Linear):
    def portfolio(self, examples):
        raise KeyError("no recipes")


class NeedsExtra(Linear):
    requires = {"a_module_that_is_not_installed": "deep"}


class FaultyModels:
    @podium.hookimpl
    def podium_models(self):
        return {"broken": BrokenPortfolio(), "needs_extra": NeedsExtra()}


def test_error_in_a_portfolio_is_logged_with_the_model_and_plugin(tmp_path, caplog):
    result = run_quick_task(
        make_customer_task(), tmp_path, models=["broken", "linear"], plugins=[FaultyModels()]
    )
    [message] = [message for message in caplog.messages if "no recipes" in message]
    assert "broken" in message and "FaultyModels" in message and result.validation_score > 0.8


def test_named_model_without_its_extra_is_an_error(tmp_path):
    with pytest.raises(podium.InputError, match=r"'needs_extra'.*install.*\[deep\]"):
        run_quick_task(
            make_customer_task(), tmp_path, models=["needs_extra", "linear"], plugins=[FaultyModels()]
        )
