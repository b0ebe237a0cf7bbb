"""Kaggle's downloads are recognised, and their samples shape the submission."""

import pandas as pd
import pytest

import podium
from podium.reading import write_table
from podium.task import load_task
from podium_workbench.kaggle.task_file import write_task_file
from support import generate_customers, run_quick_task

TRAIN = generate_customers(200).drop(columns=["tier", "spend"])
TEST = generate_customers(20, seed=9).drop(columns=["tier", "spend", "bought"])


def test_load_task_and_init_recognise_zipped_tables(tmp_path):
    sample = pd.DataFrame({"id": TEST["id"], "bought": 0.5})
    for name, frame in {"train": TRAIN, "test": TEST, "sample_submission": sample}.items():
        write_table(frame, tmp_path / f"{name}.csv.zip")
    write_table(TEST, tmp_path / "test.csv")
    (tmp_path / "train_images.zip").write_bytes(b"")
    (tmp_path / "dataset-metadata.json").write_text("{}")
    recognised = load_task(tmp_path)
    initialized = load_task(write_task_file(tmp_path))
    for task in (recognised, initialized):
        assert (task.train.name, task.test.name) == ("train.csv.zip", "test.csv")
        assert (task.id, task.target, task.metric) == ("id", ["bought"], "auc")


@pytest.mark.slow
def test_sample_supplies_ids_and_constants_for_test_slice(tmp_path):
    test = TEST.drop(columns="id")
    sample = pd.DataFrame({"row": [f"r{n}" for n in range(20)], "bought": 0.5, "usage": "public"})
    task = podium.Task(
        train=TRAIN.drop(columns="id"), test=test, target="bought", metric="auc", sample_submission=sample
    )
    run_quick_task(task, tmp_path)
    predicted = podium.load(tmp_path).predict(test[15:])
    assert predicted["row"].tolist() == ["r15", "r16", "r17", "r18", "r19"]
    assert set(predicted["usage"]) == {"public"}
