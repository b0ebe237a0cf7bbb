"""Explanations add up to the prediction, and credit the columns that determine it."""

import shutil
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

import podium
from podium.bundle import shapley
from podium.bundle.background import build_background
from podium.manifest import Input
from support import generate_customers, make_customer_task, run_cli, run_quick_task

TEST = generate_customers(40, seed=1)[["id", "age", "city", "joined", "noise"]].assign(country="uk")
COLUMNS = list(TEST.columns[1:])


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    task = make_customer_task()
    tables = {"train": task.train.assign(country="uk"), "test": TEST}
    return run_quick_task(task, tmp_path_factory.mktemp("run"), **tables).folder


def sum_parts(table):
    return table[["base_value", *COLUMNS]].sum(axis=1).to_numpy()


@pytest.mark.parametrize("max_cells", [7, 4_000_000])
def test_pairwise_interactions_get_their_exact_shapley_values(monkeypatch, max_cells):
    monkeypatch.setattr(shapley, "MAX_BATCH_CELLS", max_cells)
    rng = np.random.default_rng(0)
    rows, background = ({name: rng.integers(3, size=size) * 1.0 for name in "abcd"} for size in (6, 5))

    def predict(x):
        return x["a"] * x["b"] + np.exp(x["c"]) - x["b"] * x["c"] ** 2

    expected = np.zeros((6, 4))
    for order in permutations("abcd"):
        point = {name: np.tile(values, (6, 1)) for name, values in background.items()}
        for name in order:
            before = predict(point)
            point[name] = rows[name][:, None]
            expected[:, "abcd".index(name)] += (predict(point) - before).mean(axis=1) / 24
    base_value, actual = shapley.estimate_shapley_values(predict, rows, background)
    assert base_value == pytest.approx(predict(background).mean())
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_background_holds_no_training_row_and_no_rare_string():
    numbers = np.arange(1600.0)
    names = np.array([f"name {index}" if index % 4 else "common" for index in range(1600)], object)
    columns = {"a": numbers, "b": numbers, "c": numbers, "name": names}
    inputs = [Input(name=name, role="category" if name == "name" else "number") for name in columns]
    background = pd.DataFrame(build_background(inputs, columns))
    assert sorted(background["a"]) == list(range(50, 1600, 100))
    assert background.query("a == b == c").empty
    assert background["name"].value_counts().to_dict() == {"": 12, "common": 4}


@pytest.mark.slow
def test_command_finds_planted_causes_and_adds_up(run_directory, tmp_path):
    TEST.to_csv(tmp_path / "rows.csv", index=False)
    process = run_cli("explain", run_directory, tmp_path / "rows.csv", "--out", tmp_path / "out.csv")
    assert process.returncode == 0, process.stderr
    table = pd.read_csv(tmp_path / "out.csv")
    assert list(table) == ["id", "base_value", *COLUMNS] and table["id"].equals(TEST["id"])
    np.testing.assert_allclose(sum_parts(table), pd.read_csv(run_directory / "submission.csv")["bought"])
    sizes = table[COLUMNS].abs().mean()
    assert min(sizes["age"], sizes["city"]) > 4 * max(sizes["noise"], sizes["joined"])
    assert sizes["country"] == 0
    assert table["age"].corr(TEST["age"]) > 0.8
    assert table["base_value"][0] == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
def test_explanation_is_independent_of_batch(run_directory):
    bundle = podium.load(run_directory)
    pd.testing.assert_frame_equal(bundle.explain(TEST[7:8]), bundle.explain(TEST)[7:8])
    assert list(bundle.explain(TEST[:0])) == ["id", "base_value", *COLUMNS]


@pytest.mark.slow
def test_base_value_is_the_mean_prediction_of_the_background(run_directory, tmp_path):
    bundle = podium.load(run_directory)
    table = bundle.explain(TEST[:2], background=TEST[2:5])
    np.testing.assert_allclose(table["base_value"], bundle.score(TEST[2:5])["prediction"].mean())
    shutil.copytree(bundle.folder, tmp_path / "model", ignore=shutil.ignore_patterns("background.parquet"))
    table = podium.load(tmp_path).explain(TEST)
    blank_row = TEST[:1].assign(age=np.nan, city="", joined=pd.NaT, noise=np.nan)
    np.testing.assert_allclose(table["base_value"], bundle.score(blank_row)["prediction"].item())
    np.testing.assert_allclose(sum_parts(table), bundle.predict(TEST)["bought"])


@pytest.mark.slow
def test_multiclass_explains_the_most_probable_or_the_named_class(tmp_path):
    bundle = podium.load(run_quick_task(make_customer_task("tier", "logloss"), tmp_path).folder)
    probabilities = bundle.predict(TEST).drop(columns="id")
    table = bundle.explain(TEST)
    assert list(table["output"]) == list(probabilities.idxmax(axis=1))
    np.testing.assert_allclose(sum_parts(table), probabilities.max(axis=1))
    np.testing.assert_allclose(sum_parts(bundle.explain(TEST, output="gold")), probabilities["gold"])
    with pytest.raises(podium.InputError, match="Did you mean 'gold'"):
        bundle.explain(TEST, output="golt")


@pytest.mark.slow
def test_each_target_gets_a_row(tmp_path):
    train = generate_customers().drop(columns=["bought", "tier"]).eval("opposite = -noise")
    task = podium.Task(train=train, id="id", target=["spend", "opposite"], metric="rmse")
    bundle = podium.load(run_quick_task(task, tmp_path).folder)
    table = bundle.explain(TEST)
    assert list(table["output"]) == ["spend", "opposite"] * len(TEST)
    np.testing.assert_allclose(sum_parts(table), bundle.score(TEST)["prediction"].ravel())
