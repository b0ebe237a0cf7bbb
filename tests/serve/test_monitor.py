"""`podium monitor` on logs of a trained bundle, and on released bundles of the other output types."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import typer
from sklearn import metrics

import podium
from podium.arrays import count_rows
from podium.bundle import build_request, read_manifest
from podium.bundle.profile import Histogram
from podium.parsing import to_text
from podium_serve.cli import monitor
from podium_serve.monitoring.drift import DriftCounter
from podium_serve.monitoring.log_reader import LogReader
from podium_serve.monitoring.report import build_report
from podium_serve.observability.observers import RequestRecord
from podium_serve.observability.prediction_log import PredictionLog
from support import (
    COSTLY_OPERATORS,
    extract_released_runs,
    generate_customers,
    make_customer_task,
    run_quick_task,
)

pytestmark = pytest.mark.slow

CUSTOMERS = generate_customers(500, seed=5)


def write_log(directory, inputs, outputs, row_ids=None, start_time=0, version="1"):
    record = RequestRecord(
        request_id=f"r{start_time}",
        transport="grpc",
        trace_headers={},
        start_time=start_time,
        model="m",
        version=version,
        inputs=inputs,
        outputs=outputs,
        is_tabular=True,
        row_ids=row_ids,
    )
    PredictionLog(directory, 1).observe_requests([record])


def log_predictions(directory, run, frame, **fields):
    bundle = podium.load(run)
    inputs = build_request(bundle.manifest, frame)
    outputs = bundle.score(inputs)
    write_log(directory, inputs, outputs, to_text(frame["id"]) if "id" in frame else None, **fields)
    return outputs


def write_labels(directory, frame):
    pd.DataFrame(frame).to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


def list_drifted(report):
    return {column.name for column in report.columns if column.has_drifted}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    task = make_customer_task(models=["linear"], trials=1, folds=2, exclude=COSTLY_OPERATORS)
    return podium.run(task, 600, tmp_path_factory.mktemp("run"), cores=1, quiet=True).folder


@pytest.fixture(scope="module")
def released_runs(tmp_path_factory):
    return extract_released_runs(tmp_path_factory.mktemp("released"))


def test_only_shifted_columns_and_periods_drift(run, tmp_path, capsys):
    log_predictions(tmp_path, run, CUSTOMERS)
    log_predictions(tmp_path, run, CUSTOMERS.assign(age=CUSTOMERS["age"] + 15), start_time=86400)
    stable = build_report(run, LogReader(tmp_path, until="1970-01-02"))
    assert (stable.row_count, list_drifted(stable)) == (500, set())
    assert {"input.age", "input.city"} <= {column.name for column in stable.columns}
    shifted = build_report(run, LogReader(tmp_path, since="1970-01-02T01:00+01:00"))
    assert list_drifted(shifted) == {"input.age", "output.prediction[bought]"}
    with pytest.raises(typer.Exit) as exit_info:
        monitor(run, tmp_path, since="1970-01-02", fail_on_drift=True, is_json=True)
    assert exit_info.value.exit_code == 3 and json.loads(capsys.readouterr().out)["row_count"] == 500


def test_numeric_time_and_downsampled_negatives_are_no_drift(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=12_000), "step": np.arange(12_000)})
    frame["clicked"] = (rng.logistic(size=12_000) < 3 * frame.x - 4).astype(int)
    keys = {
        "target": "clicked",
        "metric": "auc",
        "time": "step",
        "negative_share": 0.1,
        "operators": "numbers",
    }
    run = tmp_path / "run"
    run_quick_task(podium.Task(kind="ctr", train=frame[:10_000], **keys), run, models=["linear"])
    log_predictions(tmp_path / "log", run, frame[10_000:])
    frame[8000:10_000].to_csv(tmp_path / "reference.csv", index=False)
    for reference in (None, tmp_path / "reference.csv"):
        report = build_report(run, LogReader(tmp_path / "log"), reference=reference)
        assert (len(report.columns), list_drifted(report)) == (3, set())


def test_labels_by_id_or_request_give_the_reference_score(run, tmp_path):
    predictions = log_predictions(tmp_path / "log", run, CUSTOMERS)["prediction"]
    labelled = CUSTOMERS.sample(300, random_state=0)
    truth = labelled["bought"].astype(str) == read_manifest(run / "model").classes[1]
    expected = metrics.roc_auc_score(truth, predictions[labelled.index])
    for keys in ({"id": labelled["id"]}, {"request_id": "r0", "row": labelled.index}):
        labels = write_labels(tmp_path, keys | {"bought": labelled["bought"]})
        report = build_report(run, LogReader(tmp_path / "log"), labels=labels)
        assert (report.grade.score, report.grade.row_count) == (pytest.approx(expected), 300)
    assert report.validation_score == json.loads((run / "result.json").read_text())["validation_score"]
    assert f"auc: {expected:.5g} on 300 labelled rows (validation: " in report.format_text()


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ({"id": ["absent"], "bought": ["x"]}, {}, "No row of"),
        ({"id": [1, 1], "bought": ["x", "y"]}, {}, "repeats"),
        ({"key": [1], "bought": ["x"]}, {}, "has no column 'request_id' or 'id'"),
        ({"request_id": ["r0"], "bought": ["x"]}, {}, "Add the column 'row'"),
        ({"request_id": ["r0"], "row": [0], "bought": ["maybe"]}, {}, "'maybe' is none of the classes"),
        ({"id": [1], "bought": ["x"]}, {"metric": "ndcg@3"}, "needs --column query=NAME"),
        ({"id": [1], "bought": ["x"]}, {"metric": "rmse"}, "takes a value"),
    ],
)
def test_unusable_labels_are_refused(run, tmp_path, labels, options, message):
    log_predictions(tmp_path / "log", run, CUSTOMERS[:2])
    with pytest.raises(podium.InputError, match=message):
        build_report(run, LogReader(tmp_path / "log"), labels=write_labels(tmp_path, labels), **options)


def test_versions_are_never_mixed(run, tmp_path):
    for version in "12":
        log_predictions(tmp_path, run, CUSTOMERS[:2], version=version)
    with pytest.raises(podium.InputError, match="2 model versions"):
        LogReader(tmp_path)


def test_bundle_without_profile_is_compared_with_a_file(run, tmp_path):
    bundle = shutil.copytree(run / "model", tmp_path / "model", ignore=shutil.ignore_patterns("profile.json"))
    log_predictions(tmp_path / "log", bundle, CUSTOMERS.assign(city="unseen"))
    with pytest.raises(podium.InputError, match="--reference"):
        build_report(bundle, LogReader(tmp_path / "log"))
    generate_customers().to_csv(tmp_path / "train.csv", index=False)
    drifted = list_drifted(
        build_report(bundle, LogReader(tmp_path / "log"), reference=tmp_path / "train.csv")
    )
    assert "input.city" in drifted and "input.age" not in drifted


def test_multiclass_probabilities_and_labels_are_graded(released_runs, tmp_path):
    run = released_runs / "multiclass"
    outputs = log_predictions(tmp_path / "log", run, pd.read_parquet(run / "test.parquet"))
    classes = read_manifest(run / "model").classes
    codes = np.arange(count_rows(outputs)) % len(classes)
    labels = {"request_id": "r0", "row": range(len(codes)), "grade": np.array(classes)[codes]}
    options = {"labels": write_labels(tmp_path, labels), "reference": run / "test.parquet"}
    report = build_report(run, LogReader(tmp_path / "log"), metric="logloss", **options)
    assert report.grade.score == pytest.approx(metrics.log_loss(codes, outputs["prediction"]))
    assert f"output.prediction[{classes[2]}]" in {column.name for column in report.columns}
    assert {column.stability_index for column in report.columns} == {0}
    grade = build_report(run, LogReader(tmp_path / "log"), labels=options["labels"]).grade
    assert (grade.metric, grade.score) == (
        "accuracy",
        pytest.approx(np.mean(outputs["label"] == labels["grade"])),
    )


def test_forecasts_are_graded_by_series_and_time(released_runs, tmp_path):
    run = released_runs / "forecast"
    test = pd.read_parquet(run / "test.parquet")
    predictions = log_predictions(tmp_path / "log", run, test)["prediction"]
    labels = write_labels(tmp_path, test.assign(sold=predictions + 2)[:2:-1])
    grade = build_report(run, LogReader(tmp_path / "log"), labels=labels, metric="rmse").grade
    assert (grade.score, grade.row_count) == (pytest.approx(2), len(test) - 3)


def test_recommendations_are_graded(released_runs, tmp_path):
    run = released_runs / "recommend"
    items = np.array([["a", "b"], ["c", "d"]], object)
    write_log(tmp_path / "log", {"user": np.array(["u", "v"], object)}, {"items": items})
    item_column = read_manifest(run / "model").answer.columns[0]
    labels = write_labels(tmp_path, {"request_id": "r0", "row": [0, 1], item_column: ["b", "c x"]})
    for name, expected in {"mrr@2": (0.5 + 1) / 2, "recall@2": (1 + 0.5) / 2, "hit@1": 0.5}.items():
        assert (
            build_report(run, LogReader(tmp_path / "log"), labels=labels, metric=name).grade.score == expected
        )


@pytest.mark.parametrize(
    ("reference", "logged", "expected"),
    [
        (np.repeat([0.0, 1.0], [50, 950]), np.repeat([0.0, 1.0], [500, 500]), True),
        (np.arange(1000.0), np.where(np.arange(1000) % 3, np.arange(1000), np.nan), True),
        (np.full(1000, np.nan), np.full(1000, np.nan), False),
        (np.arange(1000.0), np.array([5.0, 7.0, 420.0, 800.0]), False),
    ],
)
def test_drift_covers_ties_and_missing_values_but_not_noise(reference, logged, expected):
    counter = DriftCounter({"x": Histogram.from_values(reference)})
    counter.add_values("x", logged)
    assert counter.compare_columns(0.2)[0].has_drifted is expected
