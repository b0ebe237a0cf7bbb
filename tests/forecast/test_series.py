"""Discontinued, new and differently spelled series, held-out cells, and the checks on refreshed rows."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

import podium
from podium.engine.context.split import make_split
from podium.registry import get_installed_registry
from podium.schema import to_rows

DAYS = pd.date_range("2024-01-01", periods=150)


def build_series(name, values, **columns):
    return pd.DataFrame({"s": name, "t": DAYS[: len(values)], "y": values, **columns})


def draw_values(level, count=140, seed=0):
    return level * np.random.default_rng(seed).normal(1, 0.05, count)


def prepare_rows(step, series, time=DAYS[140]):
    return step.prepare(to_rows(pd.DataFrame({"s": series, "t": time}), step.config.request_columns))


@pytest.fixture(scope="module")
def step(load_examples):
    train = pd.concat(build_series(name, draw_values(50)) for name in ("north", "south"))
    return load_examples(train=train, max_examples=200).steps[0]


def test_flat_run_resets_the_level_only_if_longer_than_earlier_runs(load_examples):
    index = np.arange(140)
    values = draw_values(400)
    series = {
        "discontinued": values * (index < 100),
        "residual": np.where(index < 100, values, index % 2),
        "out_of_stock": values * (index < 130),
        "recurring": values * (index % 70 < 35),
    }
    examples = load_examples(train=pd.concat(build_series(*item) for item in series.items()))
    columns = prepare_rows(examples.steps[0], list(series))
    assert (abs(columns["$centre"][:2]) + columns["$scale"][:2] < 4).all()
    assert (columns["$scale"][2:] > 15).all()


@pytest.mark.slow
def test_new_series_has_the_level_of_its_attributes_until_it_is_observed(load_examples):
    areas = {f"shop{i}": 1.2**i for i in range(30)}
    train = pd.concat(build_series(name, draw_values(7 * area), area=area) for name, area in areas.items())
    test = pd.DataFrame({"s": ["small", "large"], "t": DAYS[140], "area": [3.0, 110.0]})
    step = load_examples(train=train, test=test, max_examples=500).steps[0]
    np.testing.assert_allclose(prepare_rows(step, test.s)["$centre"], [21, 770], rtol=0.2)
    observed = step.refreshed("updates", build_series("small", np.full(140, 5000.0))[-3:])
    assert prepare_rows(observed, ["small"])["$centre"] == pytest.approx(5000)


def test_keys_that_differ_in_case_or_unicode_form_are_one_series(load_examples):
    spellings = ["Zürich", "ZÜRICH", unicodedata.normalize("NFD", "Zürich")]
    train = pd.concat(
        [build_series(np.resize(spellings, 140), draw_values(90)), build_series("Bern", [1] * 140)]
    )
    sizes = {"path": pd.DataFrame({"s": ["zürich", "bern"], "size": [4.0, 2.0]}), "on": "s"}
    examples = load_examples(train=train, tables={"sizes": sizes}, max_examples=200)
    step = examples.steps[0].refreshed("updates", pd.DataFrame({"s": ["BERN"], "t": DAYS[140], "y": 1}))
    columns = prepare_rows(step, [*spellings, "zürich"], DAYS[141])
    assert len(step.store.names) == 2
    np.testing.assert_allclose(columns["$centre"], 90, rtol=0.05)
    assert columns["$attributes/size"].tolist() == [4] * 4


def test_case_sensitive_keys_with_the_same_times_are_separate_series(load_examples):
    train = pd.concat([build_series("aB", draw_values(10)), build_series("Ab", draw_values(500))])
    columns = prepare_rows(load_examples(train=train, max_examples=200).steps[0], ["aB", "Ab"])
    np.testing.assert_allclose(columns["$centre"], [10, 500], rtol=0.05)


@pytest.mark.parametrize("metric", ["mae", "smape"])
def test_large_offset_keeps_the_variation_of_targets_and_covariates(load_examples, metric):
    noise = draw_values(1, 143) - 1
    panel = build_series("a", 1.7e9 + noise, counter=1.7e9 + 20 * noise)
    examples = load_examples(train=panel[:140], test=panel[140:].drop(columns="y"), metric=metric)
    assert 0.5 < examples.target.std() < 2
    assert np.corrcoef(examples.columns["$covariates/at_time(counter)"], examples.truth)[0, 1] > 0.999


@pytest.mark.parametrize("series_count", [1, 12])
@pytest.mark.parametrize("validator", ["sliding", "following_days", "day_folds"])
def test_no_held_out_value_is_also_a_tuning_row(load_examples, series_count, validator):
    train = pd.concat(build_series(i, draw_values(9, seed=i)) for i in range(series_count))
    examples = load_examples(train=train, horizon=16, validator=validator, folds=2, season=1)
    split = make_split(examples, get_installed_registry(), 0)
    cells = (1000 * examples.step + examples.columns["$series"])[split.validated]
    is_audit = split.audit[split.validated]
    assert len(np.unique(cells)) < len(cells)
    assert 0.05 < is_audit.mean() < 0.4
    assert not np.isin(cells[is_audit], cells[~is_audit]).any()


@pytest.mark.slow
def test_held_out_values_affect_neither_season_nor_anomalous_cycles(load_examples):
    values = np.tile([0.0, 9, 3, 1, 7], 80) + draw_values(10, 400)
    train = pd.DataFrame({"s": "a", "t": np.arange(400), "y": values})
    first = load_examples(train=train, horizon=5, denoise=True)
    is_held_out = train.t.isin(first.step[first.is_held_out])
    noise = np.random.default_rng(1).normal(0, 1e4, 400)
    second = load_examples(train=train.assign(y=values + noise * is_held_out), horizon=5, denoise=True)
    assert is_held_out.sum() > 20
    assert first.config.season == second.config.season == 5
    first_cycles, second_cycles = (
        [section.table.to_numpy().tolist() for section in examples.sections[1:]]
        for examples in (first, second)
    )
    assert first_cycles == second_cycles


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"t": DAYS[140:142].as_unit("ms").astype("int64")}, "'t' holds 1716163200000 in row 1"),
        ({"t": ["2024-05-20", "2025-05-21"]}, "'t' holds 2025-05-21 in row 2"),
        ({"t": ["2042-05-20", "2042-05-21"]}, "'t' holds 2042-05-20 in row 1"),
        ({"s": ["1", "2"]}, "no value of 's' matches a known series, such as 'north'. Row 1 has '1'"),
        ({"s": "north", "t": DAYS[140]}, "share their series and step"),
        ({"y": np.nan}, "'y' holds no number"),
        ({"s": [], "t": [], "y": []}, "has no rows"),
    ],
)
def test_invalid_updates_are_rejected(step, columns, message):
    updates = pd.DataFrame({"s": ["north", "south"], "t": DAYS[140:142], "y": [1, 2]} | columns)
    with pytest.raises(podium.InputError, match=message):
        step.refreshed("updates", updates)


def test_numeric_times_in_another_unit_are_rejected(load_examples):
    train = pd.DataFrame({"s": "a", "t": 1_700_000_000 + 3600 * np.arange(100), "y": draw_values(5, 100)})
    with pytest.raises(podium.InputError, match="in row 1, far from the other times"):
        load_examples(train=train).steps[0].refreshed("updates", train.assign(t=1000 * train.t))


def test_updates_may_follow_a_long_gap_and_add_a_series(step):
    updates = pd.DataFrame({"s": ["north", "west"], "t": "2025-03-01", "y": [3.0, 8.0]})
    columns = prepare_rows(step.refreshed("updates", updates), updates.s, "2025-03-02")
    np.testing.assert_allclose(columns["$centre"], [3, 8])
