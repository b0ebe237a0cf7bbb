"""Class labels: the positive one, missing ones, spellings, and their types in a submission."""

import numpy as np
import pandas as pd
import pytest

import podium
from podium.effort import Effort
from podium.task import load_task
from podium_table.domain import TableDomain
from podium_table.labels import MISSING, UNKNOWN, encode_labels
from support import run_quick_task, write_task


def repeat_labels(counts):
    return pd.Series([label for label, count in counts.items() for _ in range(count)], name="y")


def build_examples(labels, **keys):
    train = pd.DataFrame({"x": np.arange(len(labels)), "query": np.arange(len(labels)) % 5, "y": labels})
    return TableDomain().examples(load_task(podium.Task(train=train, target="y", **keys)), Effort())


@pytest.mark.parametrize(
    ("counts", "expected_classes"),
    [
        ({"fraud": 20, "legit": 80}, ["legit", "fraud"]),
        ({"Yes": 80, "no": 20}, ["no", "Yes"]),
        ({"TRUE": 80, "false": 20}, ["false", "TRUE"]),
        ({"+1": 80, "-1": 20}, ["-1", "+1"]),
        ({1.0: 80, 2.0: 20}, ["2.0", "1.0"]),
        ({"cat": 50, "dog": 50}, ["cat", "dog"]),
        ({"1.1": 60, "1.10": 40}, ["1.1", "1.10"]),
        ({"0": 50, "1": 40, "1.0": 10}, ["0", "1"]),
        ({"10": 30, "9": 30, "100": 30}, ["9", "10", "100"]),
        ({"yes": 50, "no": 50, "Yes": 10, "NO": 30}, ["no", "yes"]),
        ({"spam": 20, "Spam": 25, "ham": 60}, ["ham", "Spam"]),
        ({"AA": 25, "Aa": 50, "aa": 25}, ["AA", "Aa", "aa"]),
        ({"NA": 30, "EU": 70}, ["EU", "NA"]),
        ({"None": 20, "Mild": 50, "Severe": 30}, ["Mild", "None", "Severe"]),
        ({"+": 40, "-": 60}, ["-", "+"]),
    ],
)
def test_encode_labels_merges_and_orders_classes(counts, expected_classes):
    labels = encode_labels(repeat_labels(counts))
    assert labels.classes == expected_classes
    assert (labels.codes >= 0).all()
    np.testing.assert_array_equal(labels.encode_column(repeat_labels(counts)), labels.codes)


@pytest.mark.parametrize("marker", ["NA", "?", "null", "nan", None])
@pytest.mark.parametrize("classes", [("no", "yes"), ("legit", "fraud"), ("0", "1")])
def test_rows_with_a_missing_marker_are_excluded(classes, marker):
    examples = build_examples(repeat_labels({classes[0]: 120, marker: 10, classes[1]: 80}))
    assert examples.classes == list(classes)
    assert np.bincount(examples.truth).tolist() == [120, 80]


def test_encode_uses_training_classes_for_other_columns():
    labels = encode_labels(repeat_labels({"no": 5, "yes": 5}))
    assert labels.encode_column(pd.Series(["YES", "no", "?", None, "maybe"])).tolist() == [
        1,
        0,
        MISSING,
        MISSING,
        UNKNOWN,
    ]


def test_positive_label_overrides_the_default_and_is_validated(caplog):
    column = repeat_labels({"fraud": 20, "legit": 80})
    assert build_examples(column, positive_label="Legit").classes == ["fraud", "legit"]
    assert not caplog.messages
    assert build_examples(column).classes == ["legit", "fraud"]
    assert "positive label is 'fraud'" in caplog.text
    assert build_examples(repeat_labels({0: 20, 1: 80}), positive_label=0).classes == ["1", "0"]
    with pytest.raises(podium.InputError, match=r"'spam' is not a class of .*'y'"):
        build_examples(column, positive_label="spam")
    for metric in ("logloss", "rmse"):
        with pytest.raises(podium.InputError, match="positive_label needs 2 classes"):
            build_examples(repeat_labels({0: 20, 1: 20, 2: 20}), positive_label=1, metric=metric)


def test_higher_of_two_relevance_grades_is_positive():
    examples = build_examples(repeat_labels({1: 20, 2: 80}), metric="ndcg@3", query="query")
    assert examples.classes == ["1", "2"]


@pytest.mark.slow
def test_submission_and_out_of_fold_file_use_the_positive_label(tmp_path):
    features = pd.DataFrame({"x": np.linspace(0, 1, 200)})
    train = features.assign(y=np.where(features["x"] > 0.8, "fraud", "legit"))
    run_quick_task(
        podium.Task(train=train, test=features, target="y", metric="auc"), tmp_path, models=["linear"]
    )
    assert ((pd.read_csv(tmp_path / "submission.csv")["y"] > 0.5) == (train["y"] == "fraud")).mean() > 0.9
    out_of_fold = pd.read_parquet(tmp_path / "oof.parquet")
    assert out_of_fold["truth"].tolist() == (train["y"] == "fraud")[out_of_fold["row"]].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "is_csv"), [("bool", False), ("int64", True), ("str", False)])
def test_predicted_labels_have_the_target_type(tmp_path, dtype, is_csv):
    features = pd.DataFrame({"x": [-2.0, -1.0, 1.0, 2.0] * 25})
    target = (features["x"] > 0).astype(int).astype(dtype).rename("y")
    task = podium.Task(train=features.assign(y=target), target="y", metric="accuracy")
    task = load_task(write_task(task, tmp_path / "task")) if is_csv else task
    run_quick_task(task, tmp_path / "run", models=["linear"])
    pd.testing.assert_series_equal(podium.load(tmp_path / "run").predict(features)["y"], target)


@pytest.mark.parametrize("key", ["ignore", "categorical"])
def test_column_hints_accept_side_table_columns(key):
    column = repeat_labels({0: 20, 1: 20})
    tables = {"users": {"path": pd.DataFrame({"x": range(40), "Outcome": column}), "on": "x"}}
    for name in ("users.outcome", "Outcome"):
        assert len(build_examples(column, tables=tables, **{key: [name]})) == 40
    with pytest.raises(podium.InputError, match="table 'users' has no column 'outcom'"):
        build_examples(column, tables=tables, **{key: ["users.outcom"]})


@pytest.mark.parametrize(("cell", "expected"), [("1.222", 1222), ("31,711", 31.711)])
def test_target_is_parsed_in_number_style_of_its_file(tmp_path, cell, expected):
    lines = ["x;y", *(f"8{index},3;{index % 9 + 1}{cell}" for index in range(20)), f"1,5;{cell}", "2,5;?"]
    (tmp_path / "train.csv").write_text("\n".join(lines))
    examples = TableDomain().examples(
        load_task(podium.Task(train=tmp_path / "train.csv", target="y")), Effort()
    )
    assert examples.problem == "regression"
    assert examples.truth[-1] == pytest.approx(expected)
