"""Exported trees equal the libraries' own predictions in the edge cases of tree converters."""

import numpy as np
import pandas as pd
import pytest

import podium
from podium.bundle.runtime import create_runtime
from podium.effort import Effort
from podium.models import Data
from podium.onnx_graph import Graph
from podium.task import load_task
from podium_models.trees.lightgbm import LightGBM
from podium_models.trees.xgboost import XGBoost
from podium_table.domain import TableDomain
from support import make_customer_task, run_quick_task

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
X = np.column_stack([1.7e9 + RNG.integers(1e5, size=900), RNG.integers(-2, 3, 900), RNG.normal(size=900)])
X = np.where(RNG.random(X.shape) < [0, 0, 0.2], np.nan, X).astype(np.float32)
SIGNAL = np.sin(X[:, 0] % 1e5 / 1e4) + (X[:, 1] == 0) + np.isnan(X[:, 2])
CASES = {
    "regression": ("rmse", SIGNAL * 1e6 + 1e9, {}),
    "binary": ("auc", SIGNAL > 0.5, {}),
    "multiclass": ("logloss", np.digitize(SIGNAL, [0, 1]), {}),
    "stumps": ("auc", SIGNAL > 0.5, {"num_leaves": 2, "max_depth": 1}),
    "single leaves": ("rmse", SIGNAL, {"min_gain_to_split": 1e9, "gamma": 1e9}),
    "huge logits": (
        "auc",
        X[:, 1] > 0,
        {"learning_rate": 1, "eta": 1, "lambda_l2": 0, "min_sum_hessian_in_leaf": 0},
    ),
}


@pytest.mark.parametrize("model", [LightGBM(), XGBoost()], ids=["lightgbm", "xgboost"])
@pytest.mark.parametrize("case", CASES)
def test_onnx_export_matches_library_at_every_threshold(model, case):
    metric, y, settings = CASES[case]
    task = load_task(podium.Task(train=pd.DataFrame(X).assign(y=y), target="y", metric=metric))
    examples = TableDomain().examples(task, Effort())

    def build_data(x):
        return Data(x, [], examples.target, None, np.arange(900), examples)

    trained = model.fit(build_data(X), None, {**model.defaults, **settings, "rounds": 25}, Effort())
    forest = trained.export()
    probes = [X, np.where(RNG.random(X.shape) < 0.3, np.nan, X).astype(np.float32)]
    nodes = forest.trees.nodes
    thresholds = nodes.threshold.clip(-1e30, 1e30).astype(np.float32)
    for feature, threshold in zip(nodes.feature[:300], thresholds[:300], strict=True):
        probes.append(X[:3].copy())
        probes[-1][:, feature] = np.nextafter(threshold, np.array([-np.inf, threshold, np.inf], np.float32))
    rows = {"x": np.concatenate(probes)}
    expected = trained.predict(build_data(rows["x"]))
    graph = Graph(rows)
    onnx = graph.finish({"y": (forest.emit(graph, graph.input("x")), expected)})
    scale = trained.tolerance * np.abs(expected - expected.mean()).mean() + 1e-7
    np.testing.assert_allclose(
        create_runtime(onnx.SerializeToString())(rows)["y"], expected, rtol=1e-9, atol=scale
    )


def test_unexportable_setting_raises_input_error(tmp_path):
    with pytest.raises(podium.InputError, match="zero_as_missing = True cannot be exported"):
        run_quick_task(make_customer_task(), tmp_path, settings={"lightgbm": {"zero_as_missing": True}})
