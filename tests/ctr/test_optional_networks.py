"""The networks that a task must name: over tree leaves, with several heads, and with a teacher."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import podium
from podium.effort import Effort
from podium.errors import InputError
from podium.expressions import Column
from podium.features import Feature
from podium.models import Data
from podium.task import load_task
from podium_ctr.domain import CtrDomain
from podium_ctr.fm.models import FM
from podium_ctr.networks.cross_fitting import cross_fit_scores
from podium_ctr.networks.training_only import MultiTask, PrivilegedStudent, encode_training_only_columns
from podium_serve.local import serving
from podium_table.metrics import auc
from support import run_quick_task

pytest.importorskip("torch")

INPUT_NAMES = [f"x{index}" for index in range(12)]


def generate_impressions(row_count, seed=0):
    """`dwell` reveals the click's logit, which the inputs determine."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, len(INPUT_NAMES))), columns=INPUT_NAMES)
    frame["dwell"] = frame.sum(axis=1) / 4
    frame["clicked"] = (rng.logistic(size=row_count) < frame.dwell).astype(int)
    return frame


def load_data(frame, **keys):
    task = podium.Task(kind="ctr", train=frame, target="clicked", metric="logloss", **keys)
    examples = CtrDomain().load_examples(load_task(task), Effort())
    features = [Feature(name, Column(name)) for name in INPUT_NAMES]
    return Data.from_examples(
        examples, features, frame[INPUT_NAMES].to_numpy(np.float32), np.arange(len(frame))
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", [MultiTask(), PrivilegedStudent()], ids=["multi_task", "student"])
def test_training_only_column_improves_the_served_head(model):
    frame = generate_impressions(1500)
    data = load_data(frame, training_only="dwell")
    train, test = data.take(slice(500)), data.take(slice(500, None))
    correlations = []
    for weight in (0.0, 10.0):
        settings = {
            **model.defaults,
            "auxiliary_weight": weight,
            "batch_size": 64,
            "epochs": 20,
            "rate": 0.01,
        }
        scores = model.fit(train, None, settings, Effort()).predict(test)[:, 0]
        correlations.append(np.corrcoef(scores, frame.dwell[500:])[0, 1])
    assert correlations[1] > correlations[0] + 0.05


def test_training_only_columns_are_encoded_by_type_and_are_no_inputs():
    frame = generate_impressions(30).assign(bought=["no", "yes", None] * 10, channel=["a", "b", "c"] * 10)
    data = load_data(frame, training_only=["dwell", "bought", "channel"])
    columns, is_binary = encode_training_only_columns(data)
    assert is_binary.tolist() == [False, True, True, True, True]
    assert np.isnan(columns).sum(axis=0).tolist() == [0, 10, 0, 0, 0]
    assert list(data.examples.roles) == INPUT_NAMES


def test_heads_have_the_same_meaning_in_every_fold():
    """The first ten rows lack one channel, and have the other majority of `bought`."""
    bought = ["no"] * 7 + ["yes"] * 23
    frame = generate_impressions(30).assign(bought=bought, channel=["a", "b"] * 10 + ["c"] * 10)
    data = load_data(frame, training_only=["bought", "channel"])
    expected, _ = encode_training_only_columns(data)
    np.testing.assert_array_equal(encode_training_only_columns(data.take(slice(10)))[0], expected[:10])


def test_training_only_column_is_refused_in_a_text_pair():
    frame = generate_impressions(30).assign(title="red shoes", review="good shoes")
    with pytest.raises(InputError, match="training_only names"):
        load_data(frame, training_only="review", text_pairs=[("title", "review")])


@pytest.mark.parametrize(("name", "message"), [("clicked", "training_only names"), ("dwel", "dwel")])
def test_invalid_training_only_column_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        load_data(generate_impressions(30), training_only=name)


@pytest.mark.slow
def test_cross_fitted_scores_do_not_memorize_random_labels():
    data = load_data(generate_impressions(1500))
    data = replace(data, y=np.random.default_rng(1).integers(2, size=1500))
    scores, _ = cross_fit_scores(FM(), data, FM.defaults, Effort())
    in_sample_scores = FM().fit(data, None, {**FM.defaults, "rounds": 5}, Effort()).predict(data)[:, 0]
    assert auc(data.y, scores) < 0.55 < 0.65 < auc(data.y, in_sample_scores)


@pytest.mark.slow
def test_networks_are_refitted_and_served_without_training_only_columns(tmp_path):
    names = ["leaf_network", "multi_task", "privileged_student"]
    frame = generate_impressions(2000).assign(step=np.arange(2000), site=["a", "b"] * 1000)
    keys = {"target": "clicked", "metric": "auc", "time": "step", "training_only": "dwell"}
    settings = {name: {"batch_size": 64, "epochs": 3, "rate": 0.01} for name in names}
    task = podium.Task(kind="ctr", train=frame, settings=settings, **keys)
    result = run_quick_task(task, tmp_path, models=names, trials=3, folds=2)
    assert {row.model for row in result.leaderboard if row.status == "done" and row.score > 0.58} == set(
        names
    )
    test = generate_impressions(500, seed=1).assign(step=2000, site="a")
    with serving(tmp_path) as server:
        scores = server.client().predict(test.drop(columns=["dwell", "clicked"]))["clicked"].to_numpy()
    assert auc(test.clicked.to_numpy(), scores) > 0.62
