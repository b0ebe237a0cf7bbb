"""`predict` on a test file without ids equals the run's submission."""

import numpy as np
import pandas as pd
import pytest

import podium
from podium.reading import BATCH_ROWS
from support import run_cli, run_quick_task


@pytest.mark.slow
def test_predict_keeps_sample_ids_across_batches_and_empty_rows(tmp_path):
    rng = np.random.default_rng(0)
    test = pd.DataFrame(rng.integers(9, size=(BATCH_ROWS + 50, 2)), columns=["a", "b"], dtype="Int64")
    train = test[10:110].assign(y=lambda frame: frame["a"] + frame["b"])
    test.loc[5] = None
    test.to_csv(tmp_path / "test.csv", index=False)
    sample = pd.DataFrame({"key": "row" + test.index.astype(str), "y": 0})
    task = podium.Task(train=train, test=tmp_path / "test.csv", sample_submission=sample, target="y")
    run_quick_task(task, tmp_path / "run", models=["linear"], folds=2)

    process = run_cli("predict", tmp_path / "run", tmp_path / "test.csv", "--out", tmp_path / "predicted.csv")
    assert process.returncode == 0, process.stderr
    predicted = pd.read_csv(tmp_path / "predicted.csv")
    pd.testing.assert_frame_equal(predicted, pd.read_csv(tmp_path / "run" / "submission.csv"))
    assert predicted["key"].tolist() == sample["key"].tolist()
    assert abs(predicted["y"] - test["a"] - test["b"]).mean() < 0.5
