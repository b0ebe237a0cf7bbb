import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import podium
from podium.effort import Effort
from podium.task import load_task
from podium_ctr.domain import CtrDomain
from podium_ctr.metrics import calibration, group_auc
from support import run_quick_task


def generate_impressions(rows=8000):
    rng = np.random.default_rng(0)
    ad = rng.integers(5, size=rows)
    clicked = (rng.random(rows) < 0.03 + 0.05 * ad).astype(int)
    return pd.DataFrame({"display_id": np.arange(rows) // 4, "ad_id": ad, "clicked": clicked})


def make_ctr_task(frame, **keys):
    task_keys = {"kind": "ctr", "target": "clicked", "metric": "logloss", "categorical": "ad_id"}
    return podium.Task(train=frame, **task_keys | keys)


@pytest.mark.parametrize("seed", range(5))
def test_group_auc_equals_weighted_mean_of_user_aucs(seed):
    rng = np.random.default_rng(seed)
    truth, scores, users = rng.integers([[2], [4], [40]], size=(3, 200))
    weight = rng.uniform(0.5, 2, 200)
    masks = [mask for user in range(40) if len(set(truth[mask := users == user])) == 2]
    user_aucs = [roc_auc_score(truth[mask], scores[mask], sample_weight=weight[mask]) for mask in masks]
    expected = np.average(user_aucs, weights=[weight[mask].sum() for mask in masks])
    assert group_auc(truth, scores, users, weight=weight) == pytest.approx(expected)


def test_calibration_equals_mean_absolute_error():
    truth = np.array([0, 0, 0, 1, 1, 1, 1, 0])
    probabilities = np.repeat([0.25, 0.55], 4)
    assert calibration(truth, probabilities) == pytest.approx(0.1)


@pytest.mark.slow
def test_negative_downsampling_keeps_probabilities_unbiased(tmp_path):
    frame = generate_impressions(20_000).drop(columns="display_id")
    result = run_quick_task(make_ctr_task(frame, negative_share=0.2), tmp_path, models=["ffm"])
    assert podium.load(tmp_path).predict(frame)["clicked"].mean() == pytest.approx(
        frame.clicked.mean(), rel=0.08
    )
    assert result.validation_score == pytest.approx(0.365, abs=0.03)


@pytest.mark.slow
def test_outbrain_download_gives_outbrain_submission(tmp_path):
    generate_impressions().to_csv(tmp_path / "clicks_train.csv", index=False)
    (tmp_path / "clicks_test.csv").write_text("display_id,ad_id\n9,0\n7,2\n9,4\n7,0\n9,2\n")
    run_quick_task(load_task(tmp_path), tmp_path / "run", models=["ffm"])
    lines = (tmp_path / "run" / "submission.csv").read_text().splitlines()
    assert lines == ["display_id,ad_id", "9,4 2 0", "7,2 0"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"position": "slot"}, "no column 'slot'"),
        ({"position": "ad_id"}, "positions as numbers"),
        ({"metric": "group_auc"}, "`group`"),
        ({"negative_share": 0}, "negative_share"),
        ({"negative_share": 0.5, "query": "display_id"}, "negative_share"),
        ({"history": "clicks"}, "no table with a `time`"),
        ({"target": "ad_id", "categorical": []}, "5 classes"),
    ],
)
def test_invalid_task_keys_raise_input_error(tmp_path, keys, message):
    with pytest.raises(podium.InputError, match=message):
        run_quick_task(make_ctr_task(generate_impressions(200), **keys), tmp_path)


def test_report_gives_auc_per_position():
    frame = generate_impressions().assign(slot=lambda rows: rows.index % 2 + 1).drop(columns="display_id")
    examples = CtrDomain().load_examples(load_task(make_ctr_task(frame, position="slot")), Effort())
    probabilities = np.where(frame.slot == 1, frame.clicked, 0.5)[:, None]
    section = examples.describe(np.arange(len(frame)), probabilities)[-1]
    assert section.table["AUC"].tolist() == [1, 0.5]
    assert "0.7500" in section.text
