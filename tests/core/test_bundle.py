"""An exported bundle reproduces the submission."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import podium
from podium.errors import ExportError, PodiumError
from podium.trees import Forest
from podium_models.trees.lightgbm import LightGBM
from support import generate_customers, make_customer_task, run_cli, run_quick_task

pytestmark = pytest.mark.slow

TEST = generate_customers(200, seed=1)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return run_quick_task(make_customer_task(), tmp_path_factory.mktemp("run"), trials=3).folder


def read_submission(run_directory):
    return pd.read_csv(run_directory / "submission.csv")


def test_run_writes_artifacts_and_learns_signal(run_directory):
    result = json.loads((run_directory / "result.json").read_text())
    assert result["metric"] == "auc" and result["validation_score"] > 0.9 and result["seconds"] > 0
    assert list(read_submission(run_directory)) == ["id", "bought"]
    assert roc_auc_score(TEST["bought"], read_submission(run_directory)["bought"]) > 0.9
    assert "lightgbm-1" in (run_directory / "report.html").read_text()
    assert sorted(pd.read_parquet(run_directory / "folds.parquet")["row"]) == list(range(600))


def test_plain_onnxruntime_reproduces_submission(run_directory):
    feed = {
        "age": TEST["age"].to_numpy(),
        "city": TEST["city"].to_numpy(object),
        "joined": TEST["joined"].to_numpy("datetime64[s]").astype(float),
        "noise": TEST["noise"].to_numpy(),
    }
    (prediction,) = onnxruntime.InferenceSession(run_directory / "model" / "model.onnx").run(
        ["prediction"], feed
    )
    np.testing.assert_allclose(prediction, read_submission(run_directory)["bought"], rtol=1e-9)


def test_prediction_is_independent_of_batch(run_directory):
    bundle = podium.load(run_directory)
    single_row_predictions = [bundle.predict(TEST[index : index + 1])["bought"].item() for index in range(20)]
    batch_predictions = bundle.predict(pd.concat([TEST] * 25)[::-1])["bought"].to_numpy()[::-1]
    np.testing.assert_allclose(
        single_row_predictions, read_submission(run_directory)["bought"][:20], rtol=1e-9
    )
    np.testing.assert_allclose(batch_predictions[-200:], read_submission(run_directory)["bought"], rtol=1e-9)
    assert bundle.predict(TEST[:0]).shape == (0, 2)


def test_moved_bundle_predicts_file_with_reordered_columns(run_directory, tmp_path):
    shutil.copytree(run_directory / "model", tmp_path / "moved")
    TEST.iloc[:, ::-1].rename(columns=str.upper).to_csv(tmp_path / "rows.csv", sep=";", index=False)
    assert (
        run_cli(
            "predict", tmp_path / "moved", tmp_path / "rows.csv", "--out", tmp_path / "out.csv"
        ).returncode
        == 0
    )
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out.csv"), read_submission(run_directory))


def test_loading_imports_no_training_library(run_directory):
    script = "import sys, podium; podium.load(sys.argv[1]); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script, run_directory], text=True).split())
    assert not loaded & {"lightgbm", "xgboost", "sklearn", "torch"}


def test_unseen_values_get_valid_probabilities(run_directory):
    unseen_rows = TEST[:4].assign(
        age=[np.inf, 1e39, None, -1e300], city=["new", None, "", 5], joined=None, noise=""
    )
    assert podium.load(run_directory).predict(unseen_rows)["bought"].between(0, 1).all()


def test_errors_name_missing_column_and_invalid_value(run_directory):
    with pytest.raises(podium.InputError, match="no column 'age'"):
        podium.load(run_directory).predict(TEST.drop(columns="age"))
    with pytest.raises(podium.InputError, match="column 'age': 'old' is not a number"):
        podium.load(run_directory).predict(TEST.assign(age="old"))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("model.onnx", "cut", "damaged"),
        ("manifest.json", "{", "damaged"),
        ("manifest.json", '{"format_version": 99}', "newer Podium"),
    ],
)
def test_damaged_or_newer_bundle_is_rejected(run_directory, tmp_path, name, contents, message):
    shutil.copytree(run_directory / "model", tmp_path / "model")
    (tmp_path / "model" / name).write_text(contents)
    with pytest.raises(podium.InputError, match=message):
        podium.load(tmp_path)


def test_finished_run_is_not_overwritten_by_default(run_directory):
    before = (run_directory / "submission.csv").read_bytes()
    with pytest.raises(podium.InputError, match="finished run"):
        run_quick_task(make_customer_task(), run_directory)
    assert (run_directory / "submission.csv").read_bytes() == before


def test_special_column_names_and_ids_are_preserved(tmp_path):
    names = {"age": "a b", "noise": "a_b", "city": "城市[x], y", "joined": "prediction"}
    task = make_customer_task()
    ids = [f"{2**60 + n}" if n % 2 else f"00{n}" for n in range(200)]
    test = task.test.rename(columns=names).assign(id=ids)
    run_quick_task(task, tmp_path, train=task.train.rename(columns=names), test=test)
    submission = pd.read_csv(tmp_path / "submission.csv", dtype={"id": str})
    assert submission["id"].tolist() == ids and roc_auc_score(TEST["bought"], submission["bought"]) > 0.9


@pytest.mark.parametrize("faulty_fold", [0, 2])
def test_export_parity_failure_writes_no_bundle(tmp_path, faulty_fold):
    class BiasedExport(LightGBM):
        def fit(self, train, valid, settings, effort):
            trained = super().fit(train, valid, settings, effort)
            if effort.seed == faulty_fold:
                forest = Forest(trained.export().trees, base=np.array([0.01]))
                trained.export = lambda: forest
            return trained

    class Plugin:
        @podium.hookimpl
        def podium_models(self):
            return {"biased": BiasedExport}

    with pytest.raises(ExportError if faulty_fold else PodiumError, match="differs from the trained model"):
        run_quick_task(make_customer_task(), tmp_path, models=["biased"], plugins=[Plugin()])
    assert not (tmp_path / "model").exists()
