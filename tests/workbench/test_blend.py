"""Blending runs and external predictions on the same folds, and the experiment log."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import podium
from podium.task import load_task
from podium_serve.local import serving
from support import generate_customers, make_customer_task, run_cli, run_quick_task, write_task

pytestmark = pytest.mark.slow


def run_with_complementary_features(task, directory, **keys):
    """Two runs that each see half of the signal."""
    loaded = load_task(write_task(task, directory / "task"))
    return [run_quick_task(loaded, directory / name, ignore=[name], **keys) for name in ("age", "city")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return run_with_complementary_features(make_customer_task(), tmp_path_factory.mktemp("runs"))


def test_blend_beats_members_and_exports_one_graph(runs, tmp_path):
    process = run_cli("blend", *(run.folder for run in runs), "--out", tmp_path)
    assert "Bundle:" in process.stdout, process.stderr
    assert podium.Result.read(tmp_path).validation_score > max(run.validation_score for run in runs) + 0.02
    test = generate_customers(200, seed=1)
    session = onnxruntime.InferenceSession(tmp_path / "model" / "model.onnx")
    feed = {"age": test["age"], "noise": test["noise"], "city": test["city"].astype(object)}
    feed["joined"] = (test["joined"] - pd.Timestamp(0)).dt.total_seconds()
    (graph_prediction,) = session.run(None, {name: values.to_numpy() for name, values in feed.items()})
    np.testing.assert_allclose(graph_prediction, pd.read_csv(tmp_path / "submission.csv")["bought"], 1e-6)


def test_label_metric_blends_probabilities(tmp_path):
    runs = run_with_complementary_features(make_customer_task("tier", "accuracy"), tmp_path)
    podium.blend([run.folder for run in runs], tmp_path / "blend")
    accuracies = [
        (
            pd.read_csv(tmp_path / name / "submission.csv")["tier"] == generate_customers(200, seed=1)["tier"]
        ).mean()
        for name in ("blend", "age", "city")
    ]
    assert accuracies[0] > np.mean(accuracies[1:])


def test_members_with_side_tables_serve_and_refresh(tmp_path):
    task = make_customer_task("spend", "rmsle")
    cities = pd.DataFrame({"city": [f"city {n}" for n in range(20)], "size": np.sin(np.arange(20) * 2.0)})
    tables = {"cities": {"path": cities, "on": "city"}}
    run_quick_task(task, tmp_path / "plain", ignore=["city"])
    run_quick_task(task, tmp_path / "joined", ignore=["age", "city"], tables=tables)
    podium.blend([tmp_path / "plain", tmp_path / "joined"], tmp_path / "blend", test=task.test)
    submitted = pd.read_csv(tmp_path / "blend" / "submission.csv")["spend"]
    with serving(tmp_path / "blend") as server:
        np.testing.assert_allclose(server.client().predict(task.test)["spend"], submitted, 1e-6)
    podium.load(tmp_path / "blend").refresh({"cities": cities.assign(size=1.0)})
    assert podium.load(tmp_path / "blend").predict(task.test)["spend"].mean() > 1.05 * submitted.mean()


def write_external_predictions(run, directory, transform=lambda oof: oof):
    """Write near-perfect predictions of another tool, and return the arguments of `podium blend`."""
    oof = pd.read_parquet(run.folder / "folds.parquet").merge(pd.read_parquet(run.folder / "oof.parquet"))
    transform(oof.assign(prediction=0.1 + 0.8 * oof["truth"])).to_csv(directory / "oof.csv", index=False)
    test = generate_customers(200, seed=1)[::-1]
    test.assign(bought=0.1 + 0.8 * (test["bought"] == "yes"))[["id", "bought"]].to_csv(
        directory / "test.csv", index=False
    )
    return [
        "--oof",
        directory / "oof.csv",
        "--predictions",
        directory / "test.csv",
        "--out",
        directory / "blend",
    ]


def test_external_predictions_give_no_bundle(runs, tmp_path):
    process = run_cli("blend", runs[0].folder, *write_external_predictions(runs[0], tmp_path))
    assert "a submission only" in process.stdout and not (tmp_path / "blend" / "model").exists(), (
        process.stderr
    )
    submitted = pd.read_csv(tmp_path / "blend" / "submission.csv")["bought"]
    assert ((submitted > 0.5) == (generate_customers(200, seed=1)["bought"] == "yes")).all()


def test_mismatched_folds_are_refused(runs, tmp_path):
    process = run_cli(
        "blend",
        runs[0].folder,
        *write_external_predictions(runs[0], tmp_path, lambda oof: oof.assign(fold=oof["row"] % 3)),
    )
    assert process.returncode == 2 and "does not have the rows and folds" in process.stderr
    other = run_quick_task(make_customer_task(), tmp_path / "other", seed=1)
    with pytest.raises(podium.InputError, match="have different folds"):
        podium.blend([runs[0].folder, other.folder], tmp_path / "blend")


def test_runs_command_lists_records_and_compares(runs):
    for run, score in zip(
        runs, (0.7, 0.8) if runs[0].validation_score < runs[1].validation_score else (0.8, 0.7), strict=True
    ):
        assert run_cli("runs", run.folder, "--record", score).returncode == 0
    listed = run_cli("runs", runs[0].folder.parent).stdout
    assert runs[0].data_hash[:8] in listed and "order 1 of 1 pairs of runs alike" in listed
    compared = run_cli("runs", *(run.folder for run in runs), "--compare").stdout
    assert "ignore: ['age'] -> ['city']" in compared and f"only in {runs[1].folder}: age" in compared


def test_result_renders_escaped_html(runs):
    page = runs[0].model_copy(update={"warnings": ["<b>"]})._repr_html_()
    assert "lightgbm-1" in page and "Validation auc" in page and "<b>" not in page


def test_first_run_sets_output_format_at_zero_weight(tmp_path):
    run_quick_task(make_customer_task(metric="accuracy"), tmp_path / "weak", ignore=["age", "city"])
    run_quick_task(make_customer_task(metric="logloss"), tmp_path / "good")
    podium.blend([tmp_path / "weak", tmp_path / "good"], tmp_path / "blend")
    assert set(pd.read_csv(tmp_path / "blend" / "submission.csv")["bought"]) == {"yes", "no"}


def test_multi_target_blend_keeps_score_and_row_indices(tmp_path):
    task = make_customer_task("spend", "rmse")
    train = task.train.assign(spend=task.train["spend"].mask(task.train["id"] < 9), small=task.train["noise"])
    run = run_quick_task(task, tmp_path / "run", train=train, target=["spend", "small"])
    blend = podium.blend([run.folder, run.folder], tmp_path / "blend")
    assert blend.validation_score == pytest.approx(run.validation_score)
    table = pd.read_parquet(blend.folder / "folds.parquet").merge(
        pd.read_parquet(blend.folder / "oof.parquet")
    )
    assert [train.at[row, name] for row, name in table[["train_row", "target"]].to_numpy()] == list(
        table["truth"]
    )


def test_forecasts_without_a_test_file_blend(tmp_path):
    sales = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=90), "sold": np.arange(90) % 7 + 5.0})
    task = podium.Task(kind="forecast", train=sales, time="day", target="sold", metric="mae", horizon=7)
    runs = [
        run_quick_task(task, tmp_path / name, models=name).folder
        for name in ("seasonal_naive", "seasonal_median")
    ]
    podium.blend(runs, tmp_path / "blend")
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "blend" / "submission.csv")["sold"], np.arange(90, 97) % 7 + 5
    )
