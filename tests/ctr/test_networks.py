from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import podium
from podium.bundle.runtime import compile_eagerly
from podium.effort import Effort
from podium.models import Data
from podium.task import load_task
from podium_ctr.behaviour import columns
from podium_ctr.behaviour.fitting import fit_behaviour
from podium_ctr.domain import CtrDomain
from podium_ctr.networks.models import DIN
from podium_serve.local import serving
from podium_table.metrics import auc
from support import run_quick_task

pytestmark = pytest.mark.slow

pytest.importorskip("torch")

BIAS = np.array([0, -0.8, -1.3, -1.6, -2.4])


def compute_auc(bundle, test):
    return auc(test.clicked.to_numpy(), bundle.predict(test)["clicked"].to_numpy())


def predict_with_din(task, names, seed=0, **settings):
    """Return held-out labels and DIN's outputs, with an empty feature matrix and only the columns `names`."""
    examples = CtrDomain().load_examples(load_task(task), Effort())
    prepared = fit_behaviour(examples, Effort()).prepare(examples.columns)
    examples = replace(examples, columns={name: prepared[name] for name in names})
    train, test = (
        Data(np.zeros((len(rows), 0), np.float32), [], examples.target[rows], None, rows, examples)
        for rows in np.split(np.arange(len(examples)), [len(examples) - 1000])
    )
    trained = DIN().fit(
        train, None, {**DIN.defaults, "batch_size": 128, "epochs": 8, **settings}, Effort(seed=seed)
    )
    return test.y, trained.predict(test)


def score_din_on_sequences(task, names, **settings):
    labels, outputs = predict_with_din(task, names, **settings)
    return auc(labels, outputs[:, 0])


def test_din_attention_beats_mean_pooling_on_distance_signal(make_click_task):
    task = make_click_task("place")[0]
    base_columns = [columns.HISTORY, columns.CANDIDATE, columns.RELATIONS]
    spatial = score_din_on_sequences(task, [*base_columns, columns.PLACES])
    assert spatial > 0.95
    assert spatial > score_din_on_sequences(task, [*base_columns, columns.PLACES], pooling="mean") + 0.2


def test_din_needs_only_tokens(make_click_task):
    assert score_din_on_sequences(make_click_task()[0], [columns.HISTORY, columns.CANDIDATE]) > 0.7


def test_din_hidden_factors_agree_between_seeds(make_click_task):
    first, second = (
        predict_with_din(
            make_click_task()[0], [columns.HISTORY, columns.CANDIDATE, columns.RELATIONS], seed, epochs=2
        )[1]
        for seed in (0, 1)
    )
    correlations = pd.DataFrame(first[:, 2:]).corrwith(pd.DataFrame(second[:, 2:]))
    assert correlations.median() > 0.7


def test_din_batch_predictions_equal_single_rows(make_click_task, tmp_path):
    task, test = make_click_task("place")
    run_quick_task(task, tmp_path, models=["din"], settings={"din": {"batch_size": 128}})
    bundle = podium.load(tmp_path)
    assert compute_auc(bundle, test) > 0.8
    slate = test[:5].astype({"user": str})
    slate.loc[0, "user"] = "new"
    slate.loc[1, "lat"] = np.nan
    single_row_scores = [bundle.predict(slate[index : index + 1])["clicked"].item() for index in range(5)]
    assert bundle.predict(slate)["clicked"].tolist() == pytest.approx(single_row_scores, rel=1e-4)


@pytest.mark.parametrize("model", ["deepfm", "wide_deep"])
def test_field_network_learns_interaction(tmp_path, model):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.integers(6, size=4000) for name in "abc"})
    frame["clicked"] = (rng.logistic(size=4000) < 6 * ((frame.a + frame.b) % 2 - 0.5)).astype(int)
    task = podium.Task(kind="ctr", train=frame[500:], target="clicked", metric="auc", categorical=list("abc"))
    run_quick_task(
        task, tmp_path, models=[model], exclude=["search"], folds=2, settings={model: {"batch_size": 64}}
    )
    assert compute_auc(podium.load(tmp_path), frame[:500]) > 0.9
    expected = podium.load(tmp_path).predict(frame[:2])["clicked"][0]
    with compile_eagerly():
        compiled = podium.load(tmp_path)
    assert compiled.predict(frame[:1])["clicked"].item() == pytest.approx(expected, rel=1e-4)


def generate_position_biased_log(rows=12_000):
    """Better ads are shown higher, so the raw click rates overstate the bias."""
    rng = np.random.default_rng(0)
    relevance = np.linspace(-1.5, 1.5, 10)
    ad = rng.integers(10, size=rows)
    slot = np.clip(np.round(2 - relevance[ad] + rng.normal(0, 1.2, rows)), 0, 4).astype(int)
    clicked = (rng.logistic(size=rows) < 1 + relevance[ad] + BIAS[slot]).astype(int)
    return pd.DataFrame({"ad": ad, "slot": slot + 1, "clicked": clicked})


def test_dpin_recovers_position_bias(tmp_path):
    keys = {"target": "clicked", "metric": "logloss", "categorical": "ad", "position": "slot"}
    run_quick_task(
        podium.Task(kind="ctr", train=generate_position_biased_log(), **keys),
        tmp_path,
        models=["dpin"],
        folds=2,
    )
    grid = pd.DataFrame({"ad": np.repeat(range(10), 5), "slot": np.tile(range(1, 6), 10)})
    probabilities = podium.load(tmp_path).predict(grid)["clicked"].to_numpy()
    logits = np.log(probabilities / (1 - probabilities)).reshape(10, 5).mean(axis=0)
    assert logits - logits[0] == pytest.approx(BIAS, abs=0.3)


def test_dpin_scores_top_position_when_test_has_none(make_click_task, tmp_path):
    task, test = make_click_task(position="slot")
    history = task.tables["history"].path
    history["slot"] = history.index % 3
    task.train["slot"] = task.train.index % 3
    run_quick_task(task.with_keys(test=test.drop(columns="clicked")), tmp_path, models=["dpin"])
    bundle = podium.load(tmp_path)
    assert columns.POSITIONS in [tensor.name for tensor in bundle.manifest.graph_inputs]
    assert compute_auc(bundle, test) > 0.72


def test_three_level_stack_is_served(make_click_task, tmp_path):
    task, test = make_click_task()
    result = run_quick_task(task, tmp_path, models=["lightgbm", "ffm", "din"], stack=3, trials=4)
    assert any(line.weight and line.features == "level 2" for line in result.leaderboard)
    with serving(tmp_path) as server:
        assert compute_auc(server.client(), test) > 0.72
