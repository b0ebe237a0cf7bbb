"""Full runs on text tasks."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import podium
import podium_text
from podium.testing import conformance
from support import run_quick_task

pytestmark = pytest.mark.slow

EDGE_CASE_TEXTS = ["", "NA", " ", "?!", "the", "猫不睡", "🙂", "a\x00b", "İß", "word " * 3000, "x" * 9000]
FAST_SETTINGS = {"twin": {"epochs": 20, "patience": 40}, "lightgbm": {"learning_rate": 0.4, "num_leaves": 4}}


@pytest.fixture(scope="module", params=["lightgbm", "tfidf", "twin"])
def run_directory(request, make_pair_task, make_pairs, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp(request.param)
    task = make_pair_task(test=make_pairs(150, seed=1).drop(columns="same"), folds=2)
    run_quick_task(task, output_directory, models=[request.param], settings=FAST_SETTINGS)
    return output_directory


def test_model_learns_word_overlap_and_keyword(run_directory, make_pairs):
    predicted = pd.read_csv(run_directory / "submission.csv")["same"] > 0.5
    assert (predicted == make_pairs(150, seed=1)["same"]).mean() > 0.9


def test_copied_bundle_predictions_are_independent_of_batch(run_directory, make_pairs, tmp_path):
    bundle = podium.load(shutil.copytree(run_directory / "model", tmp_path / "moved"))
    edge_cases = pd.DataFrame(
        {"id": 0, "a": EDGE_CASE_TEXTS * 2, "b": EDGE_CASE_TEXTS + EDGE_CASE_TEXTS[::-1]}
    )
    rows = pd.concat([make_pairs(5, seed=1), edge_cases], ignore_index=True)
    batch_predictions = bundle.predict(rows)["same"].to_numpy()
    single_predictions = [
        bundle.predict(rows[index : index + 1])["same"].item() for index in range(len(rows))
    ]
    np.testing.assert_allclose(single_predictions, batch_predictions, rtol=1e-4, equal_nan=False)
    np.testing.assert_allclose(
        batch_predictions[:5], pd.read_csv(run_directory / "submission.csv")["same"][:5], rtol=1e-4
    )
    assert bundle.predict(rows[:0]).empty


@pytest.mark.parametrize("run_directory", ["twin"], indirect=True)
def test_scoring_imports_no_training_library(run_directory):
    script = (
        "import sys, pandas, podium;"
        "podium.load(sys.argv[1]).predict(pandas.DataFrame({'a': ['a cat'], 'b': ['a dog']}));"
        "assert not {'sklearn', 'torch', 'lightgbm', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, run_directory], check=True)


def test_twin_passes_score_and_hidden_units_to_stack(make_pair_task, make_pairs, tmp_path):
    task = make_pair_task(folds=2, stack=3, models=["twin"], settings=FAST_SETTINGS)
    result = run_quick_task(task, tmp_path)
    assert sum(name.startswith("hidden(twin") for name in result.features) == 4
    test = make_pairs(150, seed=1)
    assert ((podium.load(tmp_path).predict(test)["same"] > 0.5) == test["same"]).mean() > 0.9


@pytest.mark.parametrize(("model", "chinese"), [("tfidf", False), ("tfidf", True), ("lightgbm", False)])
def test_single_text_column_is_detected_and_classified(make_reviews, tmp_path, model, chinese):
    task = podium.Task(train=make_reviews(450, chinese=chinese), id="id", target="mood", metric="accuracy")
    result = run_quick_task(task, tmp_path, models=[model], folds=2, settings=FAST_SETTINGS)
    test = make_reviews(150, seed=1, chinese=chinese)
    assert {"lsi_0(review)", "lda_0(review)"} <= set(result.features)
    assert (podium.load(tmp_path).predict(test)["mood"] == test["mood"]).mean() > 0.95


def test_random_labels_give_auc_near_half(make_pair_task, make_pairs, tmp_path):
    train = make_pairs(600).assign(same=np.random.default_rng(5).integers(2, size=600))
    assert run_quick_task(make_pair_task(train, metric="auc"), tmp_path).out_of_fold_score < 0.58


def test_time_ordered_regression_is_refitted(make_pair_task, make_pairs, tmp_path):
    train = make_pairs(400).assign(day=np.arange(400) // 4, same=lambda frame: 100 + 5.0 * frame["same"])
    run_quick_task(make_pair_task(train, metric="rmse", time="day"), tmp_path, models=["tfidf"], folds=2)
    test = make_pairs(100, seed=1).assign(day=100)
    errors = podium.load(tmp_path).predict(test)["same"] - 100 - 5 * test["same"]
    assert errors.abs().mean() < 1


def test_text_plugin_passes_conformance_checks(make_pair_task):
    task = make_pair_task(folds=3, settings=FAST_SETTINGS)
    checks = [check for check in conformance(podium_text, task) if check.part != "sentence_encoder"]
    assert {check.part for check in checks} == {"text", "tfidf", "twin"}
    for check in checks:
        check()
