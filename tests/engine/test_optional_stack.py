"""A run with remaining time trains an optional stack, and exports it only if it beats the blend."""

import json
import sys

import cloudpickle
import numpy as np
import pandas as pd
import pytest

import podium
from podium.folds import Fold, Validator
from podium.registry import get_installed_registry
from podium_models.linear import Linear

pytestmark = pytest.mark.slow

# Workers cannot import a test module.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


class PrefixModel(Linear):
    """Accepts the columns whose names start with one letter."""

    knobs = ()
    stacks = False

    def __init__(self, column):
        self.column = column

    def accepts(self, feature, settings):
        return feature.name.startswith(self.column)

    def portfolio(self, examples):
        return super().portfolio(examples)[:1]


class StackOnlyModel(Linear):
    """Has recipes only above the first level, where it accepts every column."""

    knobs = ()

    def portfolio(self, examples):
        return super().portfolio(examples)[:1] if any(name[0] == "$" for name in examples.columns) else []


class Holdout(Validator):
    def split(self, examples, rng):
        return [Fold(np.arange(1000), np.arange(1000, 2000))]


class Models:
    @podium.hookimpl
    def podium_validators(self):
        return {"holdout": Holdout()}

    @podium.hookimpl
    def podium_models(self):
        return {"first": PrefixModel("a"), "second": PrefixModel("b"), "whole": StackOnlyModel()}


def run_task(out, budget=300, more=False, train=None, plan=None, **keys):
    """The target is `a + b`, which a stack of the two models can fit and their average cannot."""
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(2000, 3)), columns=["a", "b", "noise"])
    rows["kind"] = ["p", "q"] * 1000
    if "time" in keys:
        rows["step"] = np.arange(2000)
    rows["y"] = rows.a + rows.b + rows.pop("noise")
    exclude = [*get_installed_registry().get_names("models"), "search", "autocross"]
    task = podium.Task(
        train=rows if train is None else train, target="y", exclude=exclude, **{"metric": "rmse"} | keys
    )
    return podium.run(task, budget, out, more=more, plan=plan, cores=1, plugins=[Models()], quiet=True)


def get_exported_stages(result):
    return {row.features for row in result.leaderboard if row.weight}


def test_accepted_stack_is_exported_and_kept_by_a_shorter_command(tmp_path):
    result = run_task(tmp_path)
    assert get_exported_stages(result) == {"level 2"} and result.validation_score == pytest.approx(
        1, abs=0.07
    )
    predictions = podium.load(tmp_path).predict(pd.DataFrame({"a": [1.0], "b": [1.0], "kind": ["p"]}))
    assert predictions.y[0] == pytest.approx(2, abs=0.1)
    assert run_task(tmp_path, 30, more=True).validation_score == result.validation_score


def test_plan_replays_a_score_and_an_export_from_different_levels(tmp_path):
    original = run_task(tmp_path / "original")
    plan = json.loads((original.folder / "plan.json").read_text())
    plan["exported"] = [trial["name"] for trial in plan["levels"][0]]
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    result = run_task(tmp_path / "replay", plan=tmp_path / "plan.json")
    assert get_exported_stages(result) == {"basic"}
    assert result.validation_score == original.validation_score


def test_stack_on_random_labels_is_dropped(tmp_path):
    """With the features beside the scores, a stack could recover these random labels."""
    rng = np.random.default_rng(0)
    columns = [f"{letter}{index}" for letter in "ab" for index in range(40)]
    rows = pd.DataFrame(rng.normal(size=(800, 80)), columns=columns).assign(y=rng.integers(2, size=800))
    result = run_task(tmp_path, train=rows, metric="auc")
    [stack] = [row for row in result.leaderboard if row.features == "level 2"]
    assert (
        get_exported_stages(result) == {"basic"}
        and stack.status == "dropped"
        and "stack's gain" in stack.note
    )


@pytest.mark.parametrize("keys", [{"stack": 2}, {"validator": "holdout"}])
def test_optional_stack_is_skipped_with_a_stack_key_or_a_holdout(tmp_path, keys):
    assert {row.features for row in run_task(tmp_path, **keys).leaderboard} <= {"basic", ""}


def test_stack_gain_has_the_right_sign_for_a_negative_loss(tmp_path):
    profit = podium.Metric(
        lambda truth, prediction: 50 - np.mean((truth - prediction) ** 2), greater_is_better=True
    )
    assert get_exported_stages(run_task(tmp_path, metric=profit)) == {"level 2"}


def test_click_task_exports_a_stack_that_wins_on_forward_folds(tmp_path):
    keys = {"kind": "ctr", "time": "step", "folds": 3}
    result = run_task(tmp_path, **keys)
    assert get_exported_stages(result) == {"level 2"}
    importance = (tmp_path / "report.html").read_text().split("Permutation importance")[1]
    assert "score(" not in importance.split("Top and bottom")[0]
    request = pd.DataFrame({"a": [1.0], "b": [1.0], "kind": ["p"], "step": [2000]})
    assert podium.load(tmp_path).predict(request).y[0] == pytest.approx(2, abs=0.25)
    assert get_exported_stages(run_task(tmp_path, 30, more=True, **keys)) == {"level 2"}


def test_stack_is_skipped_or_refused_if_a_gap_leaves_it_no_training_rows(tmp_path):
    test = pd.DataFrame({"a": [1.0], "b": [1.0], "kind": ["p"], "step": [9000]})
    keys = {"kind": "ctr", "time": "step", "folds": 3, "test": test}
    assert get_exported_stages(run_task(tmp_path / "optional", **keys)) == {"basic"}
    with pytest.raises(podium.InputError, match="stack = 3 needs a fold"):
        run_task(tmp_path / "forced", stack=3, **keys)


def test_stack_recipes_that_read_the_same_features_run_once(tmp_path):
    result = run_task(tmp_path, kind="ctr", time="step", validator="kfold", folds=3, stack=3)
    assert [row.model for row in result.leaderboard if row.features == "level 2"] == ["whole"]
