"""Under a latency limit, a student imitates an ensemble that is too slow."""

import json

import numpy as np
import pytest

import podium
from podium.compiled.loading import compile_kernels
from podium.engine.search import cost_model
from podium.engine.training.distillation import _encode_predictions
from support import make_customer_task, run_quick_task


def test_expected_weight_of_each_class_is_its_probability():
    probabilities = np.tile([0.1, 0.6, 0.3, 0.0], (20_000, 1))
    _, classes, weights = _encode_predictions(probabilities, "multiclass", np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(classes, weights, 4) / 20_000, probabilities[0], atol=0.005)


def test_binary_probabilities_are_exact_weights():
    indexes, classes, weights = _encode_predictions(
        np.array([[0.2], [1.0]]), "binary", np.random.default_rng(0)
    )
    np.testing.assert_allclose(np.bincount(indexes, classes * weights), [0.2, 1])
    np.testing.assert_allclose(np.bincount(indexes, weights), 1)


@pytest.mark.slow
def test_student_replaces_a_slow_ensemble_and_replays(tmp_path, monkeypatch, caplog):
    def estimate_latency(self, members):
        """The running ensemble is too slow, and so is every other trial once a student exists."""
        has_student = any(record.trial.is_student for record in self.leaderboard.records.values())
        is_ordinary = any(not record.trial.is_student for record in members)
        return 1.0 if members is self.leaderboard.weights or (has_student and is_ordinary) else 0.01

    monkeypatch.setattr(cost_model.ExportCostModel, "estimate_latency", estimate_latency)
    compile_kernels()
    task = make_customer_task("tier", "logloss", rows=200, trials=2, folds=2)
    result = run_quick_task(task, tmp_path / "run", max_latency=500)
    rows = {row.name: row for row in result.leaderboard}
    assert json.loads((result.folder / "plan.json").read_text())["compiled"]
    assert rows["lightgbm-3"].weight == 1 and rows["lightgbm-3"].settings["teachers"]
    # Four fifths of its rows are synthetic, so wrong labels would ruin its score.
    assert rows["lightgbm-3"].score < 1.1 * rows["lightgbm-1"].score

    replay = podium.run(task, 300, tmp_path / "replay", plan=result.folder, cores=1, quiet=True)
    assert (replay.folder / "submission.csv").read_bytes() == (result.folder / "submission.csv").read_bytes()
    assert "replay differs" not in caplog.text


@pytest.mark.slow
def test_student_reads_fewer_features_if_they_alone_exceed_the_limit(tmp_path, monkeypatch):
    def estimate_latency(self, members):
        """Only a few input columns are fast enough."""
        return sum(0.01 if "top_features" in record.trial.settings else 1.0 for record in members)

    monkeypatch.setattr(cost_model.ExportCostModel, "estimate_latency", estimate_latency)
    result = run_quick_task(make_customer_task(rows=200, folds=2), tmp_path / "run", max_latency=500)
    rows = {row.name: row for row in result.leaderboard}
    assert "target_mean" in rows["lightgbm-2"].settings["without"]
    assert {"numbers", "codes"}.isdisjoint(rows["lightgbm-2"].settings["without"])
    assert rows["lightgbm-3"].weight == 1
    assert len(podium.load(result.folder).manifest.inputs) == rows["lightgbm-3"].settings["top_features"]
