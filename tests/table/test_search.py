"""The feature search finds planted signals, and its features are exported."""

import numpy as np
import pandas as pd
import pytest

import podium
from podium.correlation import find_correlated_groups
from podium.decisions import Clock
from podium.effort import Effort
from podium.expressions import Evaluator
from podium.features import FeatureSet, Trying
from podium.task import load_task
from podium_table.candidates import Round
from podium_table.domain import TableDomain
from podium_table.feature_search.generators import DistributionGenerator
from podium_table.feature_search.operator import FeatureSearch
from podium_table.operators import Codes, Numbers
from support import make_customer_task, run_cli, run_quick_task, write_task

GENERATORS = {"crosses", "arithmetic", "groups", "coordinates", "row_statistics", "distributions", "digits"}
ROW_COUNT = 3000


def make_planted_frame(generator):
    rng = np.random.default_rng(0)
    a, b = rng.integers(15, size=(2, ROW_COUNT))
    u, v = rng.normal(size=(2, ROW_COUNT))
    if generator == "crosses":
        return pd.DataFrame({"a": a, "b": b, "u": u, "y": rng.normal(size=(15, 15))[a, b]})
    if generator == "arithmetic":
        return pd.DataFrame({"u": u, "v": u + v / 20, "y": v})
    if generator == "groups":
        shop = rng.integers(150, size=ROW_COUNT)
        return pd.DataFrame({"shop": shop, "price": rng.normal(size=150)[shop] * 30 + u, "y": u})
    if generator == "row_statistics":
        answers = pd.DataFrame(rng.integers(5, size=(ROW_COUNT, 16))).add_prefix("q")
        return answers.assign(y=np.sin(answers.sum(axis=1) / 3))
    if generator == "digits":
        cents = rng.integers(1_000_000, size=ROW_COUNT)
        return pd.DataFrame({"price": cents / 100, "y": (cents % 100 > 70) + u / 9})
    return pd.DataFrame({"lat": u, "lon": v, "y": np.sin(6 * (u + v))})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("generator", "feature"),
    [
        ("crosses", "target_mean(a & b)"),
        ("arithmetic", "(u - v)"),
        ("groups", "excess(price, by shop)"),
        ("coordinates", "rotated(lat, lon, 45)"),
        ("row_statistics", "row_sum(0 to 4)"),
        ("digits", "last_digits(price, 2)"),
    ],
)
def test_generator_finds_planted_signal(tmp_path, generator, feature):
    frame = make_planted_frame(generator)
    task = podium.Task(
        train=frame, target="y", metric="rmse", categorical=[c for c in ("shop",) if c in frame]
    )
    settings = {"search": {"max_order": 1}, "lightgbm": {"rounds": 200}}
    baseline = run_quick_task(task, tmp_path / "without", settings={"lightgbm": settings["lightgbm"]})
    excluded = ["autocross", *GENERATORS - {generator}]
    result = run_quick_task(task, tmp_path / "with", exclude=excluded, settings=settings)
    assert feature in result.features and result.validation_score < 0.8 * baseline.validation_score


def test_distribution_generator_proposes_statistics_of_other_columns_and_the_target():
    frame = make_planted_frame("groups")
    task = load_task(podium.Task(train=frame, target="y", metric="rmse", categorical=["shop"]))
    examples = TableDomain().examples(task, Effort())
    ranked = [*Codes().generate_features(examples), *Numbers().generate_features(examples)]
    (batch,) = DistributionGenerator().batches(
        Round(examples, ranked, 1, Evaluator(examples.columns), Effort())
    )
    names = {feature.name for feature in batch.features}
    assert {"q25(target, by shop)", "min(price, by shop)", "distinct_count(bucket(price), by shop)"} <= names
    assert "distinct_count(shop, by shop)" not in names


@pytest.mark.slow
def test_search_replays_recorded_decisions_past_its_deadline():
    task = load_task(podium.Task(train=make_planted_frame("arithmetic")[:600], target="y", metric="rmse"))
    known = FeatureSet(TableDomain().examples(task, Effort()))
    known = known.add_proposal(Numbers().propose(known, Trying([], {}, Effort())), "numbers")

    def search_feature_names(effort):
        trying = Trying([(np.arange(400), np.arange(400, 600))], {"max_order": 1}, effort)
        return [feature.name for feature in FeatureSearch().propose(known, trying).features]

    clock = Clock()
    expected = search_feature_names(Effort(now=clock))
    assert expected
    assert search_feature_names(Effort(deadline=0)) == []
    assert search_feature_names(Effort(deadline=0, now=Clock(decisions=clock.decisions))) == expected


def test_rank_correlated_columns_form_one_permutation_group():
    x, y = np.random.default_rng(0).normal(size=(2, 500))
    assert find_correlated_groups(np.column_stack([x, y, np.exp(x), -y])).tolist() == [0, 1, 0, 1]


@pytest.mark.slow
def test_features_command_writes_selected_features(tmp_path):
    task = write_task(make_customer_task(exclude=["autocross", "search"]), tmp_path)
    assert run_cli("features", task, "--out", tmp_path / "features.parquet").returncode == 0
    table = pd.read_parquet(tmp_path / "features.parquet")
    assert table["split"].value_counts().to_dict() == {"train": 600, "test": 200}
    assert {"id", "bought", "age", "target_mean(city)", "is_missing(age)", "month(joined)"} <= set(table)


def test_search_on_a_wide_table_starts_from_the_correlated_features(monkeypatch):
    monkeypatch.setattr("podium_table.feature_search.operator.MAX_SCREENED_FEATURES", 1)
    monkeypatch.setattr("podium_table.feature_search.operator.MAX_BASE_FEATURES", 2)
    a, u, v = np.random.default_rng(0).normal(size=(3, 600))
    frame = pd.DataFrame({"a": a, "u": u, "v": v, "y": u + v + u * v})
    known = FeatureSet(TableDomain().examples(load_task(podium.Task(train=frame, target="y")), Effort()))
    trying = Trying([(np.arange(400), np.arange(400, 600))], {"max_order": 1}, Effort())
    known = known.add_proposal(Numbers().propose(known, trying), "numbers")
    assert "(u * v)" in [feature.name for feature in FeatureSearch().propose(known, trying).features]
