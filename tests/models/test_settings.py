"""Every key under `[settings.NAME]` takes effect, or is rejected before training."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import podium
from podium.effort import Effort
from podium.engine.features.settings import check_model_settings, check_setting_keys
from podium.features import FeatureSet
from podium.models import ENGINE_SETTING_TYPES, Model
from podium.registry import discover, get_installed_registry
from podium.settings import check_setting_types
from podium.task import load_task
from podium_models.estimators import Estimator
from podium_table.domain import TableDomain

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 3)), columns=["a", "b", "y"])


class UndeclaredModel(Model):
    def fit(self, train, valid, settings, effort):
        raise NotImplementedError


class Plugin:
    @podium.hookimpl
    def podium_models(self):
        return {"undeclared": UndeclaredModel, "ridge": Estimator(Ridge())}


@pytest.fixture(scope="module")
def registry():
    return discover([Plugin()])


def check_settings(registry, name, settings):
    task = load_task(podium.Task(train=FRAME, target="y", metric="rmse", settings={name: settings}))
    check_setting_keys(task, registry)
    feature_set = FeatureSet(TableDomain().examples(task, Effort()))
    check_model_settings({name: registry.get("models", name)}, feature_set, registry)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("lightgbm", {"num_leafs": 4}, "unknown key 'num_leafs'. Did you mean 'num_leaf'?"),
        ("lightgbm", {"loss": "hubber"}, "loss = 'hubber' is invalid"),
        ("lightgbm", {"loss": "rank"}, "without a `query`"),
        ("lightgbm", {"num_leaves": -3}, "num_leaves = -3 is invalid"),
        ("lightgbm", {"lambda_l1": -3}, "LightGBM rejects lambda_l1 = -3"),
        ("lightgbm", {"top_rate": 0.3}, "top_rate = 0.3 has no effect with data_sample_strategy = 'bagging'"),
        ("lightgbm", {"subsample": 0.5, "subsample_freq": 0}, "while bagging_freq is off"),
        ("lightgbm", {"alpha": 0.3, "objective": "l2"}, "alpha = 0.3 has no effect with objective"),
        ("lightgbm", {"monotone_penalty": 1}, "while monotone_constraints is off"),
        ("lightgbm", {"objective": "poison"}, "Did you mean 'poisson'?"),
        ("lightgbm", {"objective": "poisson"}, "negative"),
        ("lightgbm", {"objective": "l1", "loss": "l2"}, "Give only one"),
        ("lightgbm", {"eta": 0.1, "learning_rate": 0.2}, "eta and learning_rate"),
        ("lightgbm", {"linear_trees": True}, "linear_tree = True cannot be exported"),
        ("lightgbm", {"metric": "rmze"}, "metric = 'rmze'"),
        ("lightgbm", {"drop_rate": 0.2}, "drop_rate = 0.2 has no effect"),
        ("lightgbm", {"cat_smooth": 5}, "cat_smooth = 5 has no effect"),
        ("lightgbm", {"steady": True}, "steady = true has no effect"),
        ("xgboost", {"max_dept": 4}, "Did you mean 'max_depth'?"),
        ("xgboost", {"booster": "gblinear"}, "booster = 'gblinear' is invalid"),
        ("xgboost", {"objective": "binary:hinge"}, "objective = 'binary:hinge'"),
        ("xgboost", {"subsample": 4}, "XGBoost rejects subsample = 4"),
        ("xgboost", {"eval_metric": "rmze"}, "rmze"),
        ("xgboost", {"quantile_alpha": 0.3}, "are not used"),
        ("xgboost", {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}, "2 values"),
        ("catboost", {"iteration": 4}, "Did you mean 'iterations'?"),
        ("catboost", {"loss_function": "Poisson"}, "loss_function = 'Poisson' is invalid"),
        ("catboost", {"loss_function": "Logloss"}, "does not apply to a regression task"),
        ("mlp", {"epochs": "5"}, "epochs = '5' is invalid"),
        ("mlp", {"dropout": 1}, "dropout = 1 is invalid"),
        ("extra_trees", {"loss": "l1"}, "unknown key 'loss'"),
        ("ridge", {"alfa": 1}, "Did you mean 'alpha'?"),
        ("ridge", {"alpha": -1}, "Ridge rejects alpha = -1"),
        ("linear", {"without": "numbers"}, "without = 'numbers' is invalid"),
        ("linear", {"without": ["serach"]}, "Did you mean 'search'?"),
        ("linear", {"balance": 1}, "balance does not apply"),
        ("undeclared", {"row_share": 0}, "row_share = 0 is invalid"),
    ],
    ids=str,
)
def test_invalid_setting_is_rejected_by_name(registry, name, settings, message):
    with pytest.raises(podium.InputError, match=re.escape(message)) as raised:
        check_settings(registry, name, settings)
    assert str(raised.value).startswith(f"[settings.{name}]: ")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("undeclared", {"anything": [1]}),
        ("lightgbm", {"n_estimators": 9, "random_state": 3, "verbose": -1, "zero_as_missing": False}),
        ("lightgbm", {"data_sample_strategy": "goss", "top_rate": 0.3}),
        ("lightgbm", {"boosting": "goss", "other_rate": 0.3}),
        ("lightgbm", {"subsample": 1.0, "subsample_freq": 0}),
        ("lightgbm", {"loss": "huber", "power": 0, "without": ["date", "search"]}),
        ("lightgbm", {"monotone_constraints": [1, 0, 0], "early_stopping_rounds": 5}),
        ("xgboost", {"booster": "dart", "rate_drop": 0.1, "n_jobs": 1, "reg_alpha": 1, "max_bin": 31}),
        ("catboost", {"iterations": np.int64(9), "loss_function": "MAE", "random_seed": 1}),
        ("ridge", {"alpha": 3, "seed": 1}),
    ],
    ids=str,
)
def test_valid_setting_is_accepted(registry, name, settings):
    check_settings(registry, name, settings)


@pytest.mark.parametrize("name", get_installed_registry().get_names("models"))
def test_built_in_model_accepts_its_defaults_and_knobs(name):
    model = get_installed_registry().get("models", name)
    types = model.get_setting_types()
    assert types is not None
    check_setting_types(model.defaults, types)
    for knob in model.knobs:
        for value in knob.values:
            check_setting_types({knob.name: value}, {**ENGINE_SETTING_TYPES, **types})


@pytest.mark.parametrize("name", get_installed_registry().get_names("operators"))
def test_built_in_operator_declares_setting_types(name):
    assert get_installed_registry().get("operators", name).setting_types is not None


@pytest.mark.slow
def test_declared_lightgbm_settings_are_checked_without_importing_lightgbm():
    code = """
import sys
from models.test_settings import check_settings, get_installed_registry
check_settings(get_installed_registry(), "lightgbm", {"max_bin": 63, "learning_rate": 0.1, "loss": "huber"})
assert "lightgbm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])
