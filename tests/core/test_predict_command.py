"""`podium predict` repeats the submission on files of several batches."""

import numpy as np
import pandas as pd
import pytest

import podium
from podium import cli
from podium.reading import BATCH_ROWS
from support import run_quick_task


@pytest.mark.slow
def test_sample_ids_continue_across_batches_and_empty_rows(tmp_path):
    row_count = BATCH_ROWS + 10_000
    values = np.random.default_rng(0).integers(100, size=(row_count, 2)).astype(float)
    test = pd.DataFrame(values, columns=["a", "b"])
    train = test[:200].assign(y=lambda frame: frame["a"] + frame["b"])
    test.iloc[5] = np.nan
    test.to_csv(tmp_path / "test.csv", index=False)
    sample = pd.DataFrame({"RowId": np.arange(row_count) + 500, "y": 0})
    task = podium.Task(
        train=train, test=tmp_path / "test.csv", target="y", metric="rmse", sample_submission=sample
    )
    run_directory = run_quick_task(task, tmp_path / "run", models=["linear"]).folder

    cli.predict(run_directory, tmp_path / "test.csv", tmp_path / "answers.csv")

    predictions = pd.read_csv(tmp_path / "answers.csv")
    pd.testing.assert_frame_equal(predictions, pd.read_csv(run_directory / "submission.csv"))
    assert predictions["RowId"].equals(sample["RowId"])
    assert (predictions["y"] - test["a"] - test["b"]).abs().mean() < 3
