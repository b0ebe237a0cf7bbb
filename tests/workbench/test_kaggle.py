"""A contest's plain download runs from one command, and its submission is shaped like the sample."""

import time

import numpy as np
import pandas as pd
import pytest

import podium
from podium.task import load_task
from support import generate_customers, run_cli, run_quick_task

TARGETS = ["bought", "tier", "spend"]
TEST = generate_customers(80, seed=9)


def write_download(directory, targets, sample, transform=lambda frame: frame):
    directory.mkdir(exist_ok=True)
    train = transform(generate_customers(400)).drop(columns=[name for name in TARGETS if name not in targets])
    train.to_csv(directory / "train.csv", index=False)
    transform(TEST).drop(columns=[*TARGETS, *targets]).to_csv(directory / "test.csv", index=False)
    if sample is not None:
        pd.DataFrame(sample).to_csv(directory / "sample_submission.csv", index=False)
    return directory


def run_and_read_submission(directory, **keys):
    run_quick_task(load_task(directory), directory / "run", **keys)
    return pd.read_csv(directory / "run" / "submission.csv", dtype=str)


@pytest.mark.slow
def test_run_follows_sample_header_order_and_spelling(tmp_path):
    def uppercase_labels(frame):
        return frame.assign(bought=frame["bought"].map({"yes": "TRUE", "no": "FALSE"}))

    write_download(tmp_path, ["bought"], {"Id": TEST["id"][::-1], "Bought": "False"}, uppercase_labels)
    options = ["--budget", 300, "--cores", 1, "--trials", 1, "--exclude", "search,autocross"]
    process = run_cli("run", tmp_path, "--out", tmp_path / "run", *options)
    assert "Assumed target = 'bought'" in process.stderr and "Assumed metric = 'accuracy'" in process.stderr
    submission = pd.read_csv(tmp_path / "run" / "submission.csv", dtype=str)
    assert list(submission) == ["Id", "Bought"] and set(submission["Bought"]) == {"True", "False"}
    assert submission["Id"].astype(int).tolist() == TEST["id"][::-1].tolist()
    assert np.mean((submission["Bought"] == "True").to_numpy() == (TEST["bought"] == "yes")[::-1]) > 0.8

    run_cli("predict", tmp_path / "run", tmp_path / "test.csv", "--out", tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_text() == (tmp_path / "run" / "submission.csv").read_text()


@pytest.mark.slow
def test_submission_has_column_per_class(tmp_path):
    sample = {"id": TEST["id"], "tier_silver": 0.3, "tier_bronze": 0.3, "tier_gold": 0.4}
    submission = run_and_read_submission(write_download(tmp_path, ["tier"], sample))
    assert list(submission) == list(sample)
    assert (submission.iloc[:, 1:].astype(float).idxmax(axis=1) == "tier_" + TEST["tier"]).mean() > 0.7


@pytest.mark.slow
def test_task_inference_is_fast_with_many_classes(tmp_path):
    breeds = [f"breed {number}" for number in range(200)]
    pd.DataFrame({"id": range(400), "size": 1.5, "breed": breeds * 2}).to_csv(
        tmp_path / "train.csv", index=False
    )
    pd.DataFrame({"id": [400, 401], "size": 2.5}).to_csv(tmp_path / "test.csv", index=False)
    sample = pd.DataFrame({"id": [400, 401], **dict.fromkeys(breeds, 0.005)})
    sample.to_csv(tmp_path / "sample_submission.csv", index=False)
    start_time = time.process_time()
    task = load_task(tmp_path)
    assert (task.target, task.metric) == (["breed"], "logloss")
    assert time.process_time() - start_time < 10


@pytest.mark.slow
def test_binary_class_columns_sum_to_one(tmp_path):
    submission = run_and_read_submission(
        write_download(tmp_path, ["bought"], {"id": TEST["id"], "yes": 0.5, "no": 0.5})
    ).astype(float)
    np.testing.assert_allclose(submission["yes"] + submission["no"], 1)
    assert ((submission["yes"] > 0.5) == (TEST["bought"] == "yes")).mean() > 0.8


@pytest.mark.slow
def test_multi_label_submission_takes_sample_ids(tmp_path):
    def add_labels(frame):
        return frame.assign(old=1 * (frame["age"] > 45), loud=1 * (frame["noise"] > 0)).drop(columns="id")

    sample = {"Row": range(1, 81), "loud": 0.5, "old": 0.5}
    submission = run_and_read_submission(
        write_download(tmp_path, ["old", "loud"], sample, add_labels)
    ).astype(float)
    assert list(submission) == list(sample) and submission["Row"].tolist() == list(sample["Row"])
    assert ((submission[["loud", "old"]] > 0.5) == add_labels(TEST)[["loud", "old"]]).to_numpy().mean() > 0.9


@pytest.mark.slow
def test_ambiguous_target_lists_choices(tmp_path):
    write_download(tmp_path, ["tier", "spend"], None)
    with pytest.raises(podium.InputError, match="`target` could be tier, spend"):
        load_task(tmp_path)
    assert '# target = "spend"' in run_cli("init", tmp_path).stdout
    assert run_cli("init", tmp_path).returncode == 2


@pytest.mark.slow
def test_mismatched_sample_is_rejected_before_training(tmp_path):
    with pytest.raises(podium.InputError, match=r"sample_submission.csv, column 'id' lacks"):
        run_and_read_submission(write_download(tmp_path, ["spend"], {"id": TEST["id"] + 1, "spend": 1.5}))
    assert not list(tmp_path.glob("run/.work/*/outcome-*"))


@pytest.mark.slow
def test_init_proposes_time_and_side_tables(tmp_path):
    def shift_test_dates(frame):
        return frame.assign(joined=frame["joined"] + pd.Timedelta(days=1000 * (frame is TEST)))

    write_download(tmp_path, ["spend"], {"id": TEST["id"], "spend": 1.5}, shift_test_dates)
    visits = (
        generate_customers(900, seed=2)[["city", "joined"]]
        .rename(columns={"joined": "at"})
        .assign(guide_id=np.arange(900) % 9)
    )
    visits.to_csv(tmp_path / "City visits.csv", index=False)
    pd.DataFrame({"guide_id": range(9), "fee": range(10, 19)}).to_parquet(tmp_path / "guides.parquet")
    assert list(load_task(tmp_path).tables) == ["city_visits", "guides"]
    assert run_cli("init", tmp_path).returncode == 0
    task = load_task(tmp_path)
    joins = {name: (table.on, table.time, table.parent) for name, table in task.tables.items()}
    assert joins == {"city_visits": (["city"], "at", None), "guides": (["guide_id"], None, "city_visits")}
    assert (task.id, task.target, task.time) == ("id", ["spend"], "joined")
    assert any("guides.fee" in name for name in run_quick_task(task, tmp_path / "run").features)


@pytest.mark.slow
def test_init_comments_out_ambiguous_keys(tmp_path):
    def add_ambiguous_columns(frame):
        return frame.assign(
            visits=frame["id"] % 7, joined=np.where(frame["id"] % 2, "01/02/2024", "03/02/2024")
        )

    write_download(tmp_path, ["visits"], {"id": TEST["id"], "visits": 0}, add_ambiguous_columns)
    assert '# metric = "accuracy"\n# metric = "rmse"' in run_cli("init", tmp_path).stdout
