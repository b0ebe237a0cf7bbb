"""Full runs with one model each. A run fails unless the export matches the trained model."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import podium
from support import generate_customers, make_customer_task, run_quick_task

pytestmark = pytest.mark.slow

SMALL_SETTINGS = {
    "linear": {},
    "mlp": {"epochs": 12, "width": 32},
    "catboost": {"trees": 80},
    "extra_trees": {"trees": 16},
    "random_forest": {"trees": 16},
    "knn": {"steps": 20, "block_rows": 96},
    "kernel": {"steps": 30, "block_rows": 96},
    "realmlp": {"epochs": 16, "width": 32},
    "tabm": {"epochs": 16, "width": 32},
}


def run_single_model(model, task, output_directory, **keys):
    return run_quick_task(
        task, output_directory, models=[model], settings={model: SMALL_SETTINGS[model]}, folds=2, **keys
    )


@pytest.mark.parametrize("model", SMALL_SETTINGS)
def test_single_model_run_learns_and_predicts_row_as_in_batch(model, tmp_path):
    task = make_customer_task()
    run_single_model(model, task, tmp_path)
    submitted = pd.read_csv(tmp_path / "submission.csv")["bought"]
    assert roc_auc_score(generate_customers(200, seed=1)["bought"] == "yes", submitted) > 0.83
    single_prediction = podium.load(tmp_path).predict(task.test.iloc[7:8])["bought"]
    assert single_prediction.item() == pytest.approx(submitted[7], abs=1e-5)


@pytest.mark.parametrize("model", SMALL_SETTINGS)
def test_single_model_run_refits_on_time_ordered_task(model, tmp_path):
    run_single_model(
        model,
        make_customer_task("tier", "logloss", time="joined", exclude=["calendar", "search", "autocross"]),
        tmp_path,
    )
    probabilities = pd.read_csv(tmp_path / "submission.csv").drop(columns="id")
    assert (probabilities.idxmax(axis=1) == generate_customers(200, seed=1)["tier"]).mean() > 0.55


def test_stack_fits_on_base_model_scores(tmp_path):
    settings = {"mlp": SMALL_SETTINGS["mlp"]}
    run_quick_task(
        make_customer_task("spend", "rmsle"),
        tmp_path,
        models=["linear"],
        stack=2,
        trials=2,
        settings=settings,
    )
    errors = np.log(
        pd.read_csv(tmp_path / "submission.csv")["spend"] / generate_customers(200, seed=1)["spend"]
    )
    assert errors.std() < 0.4


def test_realmlp_ranks_within_queries(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"search": np.arange(1600) // 8, "fit": rng.normal(size=1600), "noise": rng.random(1600)}
    )
    frame["booked"] = (frame["fit"] == frame.groupby("search")["fit"].transform("max")).astype(int)
    task = podium.Task(train=frame, target="booked", query="search", metric="ndcg@5")
    assert run_single_model("realmlp", task, tmp_path).validation_score > 0.95


def test_model_registration_imports_no_training_library():
    code = (
        "import sys, podium.registry as r, podium_deep.scorers;"
        f"[r.get_installed_registry().get('models', name) for name in {list(SMALL_SETTINGS)}];"
        "print(*{'torch', 'sklearn', 'catboost', 'skl2onnx'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
