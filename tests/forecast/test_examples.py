"""The examples, features and folds that the domain builds from a task."""

import numpy as np
import pandas as pd
import pytest

import podium
from podium.effort import Effort
from podium.engine.context.split import make_split
from podium.examples import SCORE
from podium.expressions import evaluate
from podium.models import Data
from podium.registry import get_installed_registry
from podium.schema import to_rows
from podium_forecast.models.losses import apply_label_weights


def build_frame(times, values=None, series="a"):
    return pd.DataFrame(
        {
            "s": series,
            "t": times,
            "y": np.random.default_rng(0).normal(10, 1, len(times)) if values is None else values,
        }
    )


def list_hours(day_count):
    return pd.date_range("2024-01-01", periods=24 * day_count, freq="h")


def prepare_rows(examples, rows):
    return examples.steps[0].prepare(to_rows(rows, examples.inputs))


@pytest.fixture(scope="module")
def station_examples(stations, load_examples):
    return load_examples(stations.build_task())


@pytest.mark.parametrize(
    ("frequency", "season"),
    [
        ("20min", 72),
        ("h", 24),
        ("D", 7),
        ("B", 7),
        ("W-SUN", 52),
        ("4W", 13),
        ("MS", 12),
        ("ME", 12),
        ("QE", 4),
        ("YS", 1),
    ],
)
def test_step_and_season_are_inferred_across_gaps(frequency, season):
    times = pd.date_range("1950-01-01", periods=203, freq=frequency)
    train = build_frame(times[:200]).drop(index=[3, 50, 51, 52, 170])
    keys = {"series": "s", "time": "t", "target": "y", "horizon": 3}
    domain = get_installed_registry().get("domains", "forecast")
    task = domain.task_type(kind="forecast", train=train, **keys)
    assert domain.test_rows(task).t.tolist() == times[200:].tolist()
    assert domain.examples(task, Effort()).config.season == season


@pytest.mark.parametrize(("amplitude", "season"), [(5, 11), (0, 1)])
def test_season_is_detected_for_numeric_times(load_examples, amplitude, season):
    values = amplitude * np.tile(np.random.default_rng(1).normal(size=11), 30) + np.random.default_rng(
        2
    ).normal(size=330)
    assert load_examples(train=build_frame(5 * np.arange(330), values)).config.season == season


def test_dst_transition_does_not_shift_daily_steps(load_examples):
    days = pd.date_range("2024-02-01", periods=120, tz="Europe/Paris")
    examples = load_examples(train=build_frame(days, np.arange(120.0)))
    assert np.array_equal(examples.truth - examples.truth[0], examples.step - examples.step[0])


@pytest.mark.parametrize("seed", range(3))
def test_features_match_a_pandas_reference(station_examples, stations, seed):
    row = stations.test.sample(1, random_state=seed)
    columns = prepare_rows(station_examples, row)
    (station, origin, time) = row[["station", "origin", "time"]].iloc[0]
    observations = pd.concat([stations.train, stations.updates]).set_index("time").sort_index()
    past = observations[(observations.station == station) & (observations.index < origin)].smog
    past = np.log(past + station_examples.config.transforms[0].shift)[origin - pd.Timedelta(days=28) :]
    same_hour = past[past.index.hour == time.hour]
    expected = {
        "$lags/lag_2": past.get(origin - pd.Timedelta(hours=2), np.nan),
        "$lags/season_lag_1": same_hour.iloc[-1],
        "$windows/mean_72": past[origin - pd.Timedelta(hours=72) :].mean(),
        "$windows/window_max": past[origin - pd.Timedelta(hours=24) :].max(),
        "$profiles/season_median_long": same_hour.median(),
        "$profiles/season_low": same_hour.quantile(0.25, interpolation="midpoint"),
    }
    actual = {name: columns[name][0] * columns["$scale"][0] + columns["$centre"][0] for name in expected}
    assert actual == pytest.approx(expected, rel=1e-5, nan_ok=True)
    wind = observations[observations.station == station].wind_speed
    assert columns["$covariates/mean_3_before(wind_speed)"][0] == pytest.approx(wind[:time][-3:].mean())
    east = {"E": 1, "W": -1}.get(row.blowing_from.item(), 0) * row.wind_speed.item()
    assert columns["$covariates/at_time(wind_from_east)"][0] == pytest.approx(east, abs=1e-6)


def test_training_and_serving_compute_equal_columns(station_examples, stations):
    origin = stations.origins[0] - pd.Timedelta(days=3)
    is_selected = (station_examples.time == origin.timestamp()) & (
        station_examples.columns["station"] == "s1"
    )
    rows = stations.train[(stations.train.station == "s1") & (stations.train.time >= origin)].sort_values(
        "time"
    )
    rows = rows[rows.time < origin + pd.Timedelta(hours=12)].assign(origin=origin)
    served = (
        station_examples.steps[0]
        .refreshed("covariates", rows)
        .prepare(to_rows(rows, station_examples.inputs))
    )
    is_shared = np.isin(served["$time"], station_examples.columns["$time"][is_selected])
    assert is_selected.any()
    for name in station_examples.columns.keys() - {"$origin"}:
        np.testing.assert_array_equal(
            served[name][is_shared], station_examples.columns[name][is_selected], name
        )


@pytest.mark.slow
def test_training_columns_ignore_values_at_or_after_their_origin(stations, load_examples):
    cutoff = stations.origins[0] - pd.Timedelta(days=4)
    train = stations.train
    # Shuffling keeps each column's quantiles, which the transform is fitted on.
    is_late = train.time >= cutoff
    shuffled = train.copy()
    shuffled.loc[is_late, "soot"] = np.random.default_rng(0).permutation(train.soot[is_late])
    shuffled.loc[is_late, "smog"] = (
        train[is_late].groupby("station").smog.transform(np.random.default_rng(0).permutation)
    )
    first, second = (
        load_examples(stations.build_task(train=rows, denoise=False)) for rows in (train, shuffled)
    )
    is_before_cutoff = first.time <= cutoff.timestamp()
    assert (first.truth != second.truth)[is_before_cutoff].any()
    for name, values in first.columns.items():
        np.testing.assert_array_equal(values[is_before_cutoff], second.columns[name][is_before_cutoff], name)


def test_updates_are_excluded_from_training_examples(station_examples, stations, load_examples):
    other = load_examples(stations.build_task(updates=stations.updates.assign(smog=1.0)))
    assert np.array_equal(station_examples.target, other.target)
    assert station_examples.columns["$time"].max() < stations.origins[0].timestamp()


def test_features_ignore_covariates_issued_after_the_origin(station_examples, stations):
    rows = stations.test[stations.test.origin == stations.origins[1]]
    later = rows[rows.time.dt.hour > 0].assign(origin=rows.origin + pd.Timedelta(hours=1), wind_speed=99.0)
    name = "$covariates/mean_6_after(wind_speed)"
    request = to_rows(rows[:1], station_examples.inputs)
    assert (
        station_examples.steps[0].refreshed("covariates", later).prepare(request)[name][0]
        == prepare_rows(station_examples, rows)[name][0]
    )
    assert (
        station_examples.steps[0]
        .refreshed("covariates", later.assign(origin=rows.origin))
        .prepare(request)[name][0]
        > 80
    )


def test_neighbor_update_changes_only_its_directional_features(station_examples, stations):
    row = stations.test[(stations.test.station == "s0") & (stations.test.origin == stations.origins[-1])][:1]
    north = stations.updates[
        (stations.updates.station == "s2")
        & (stations.updates.time >= row.origin.item() - pd.Timedelta(hours=3))
    ]
    before = prepare_rows(station_examples, row)
    after = (
        station_examples.steps[0]
        .refreshed("updates", north.assign(smog=1e5))
        .prepare(to_rows(row, station_examples.inputs))
    )
    changed = {name for name in before if "gap" in name and after[name][0] != before[name][0]}
    assert changed - {"$space/upwind_gap"} == {"$space/north_gap", "$space/nearest_3_gap"}


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_restore_inverts_transform_and_scaling(stations, load_examples, power):
    examples = load_examples(stations.build_task(power=power, max_examples=500))
    restored = evaluate(examples.restore, examples.columns | {SCORE.name: examples.target})
    np.testing.assert_allclose(restored, examples.truth, rtol=1e-9)


def test_label_weights_are_inversely_proportional_to_labels(load_examples):
    examples = load_examples(
        train=build_frame(np.arange(300), np.random.default_rng(0).lognormal(0, 0.4, 300)), metric="mape"
    )
    rows = np.arange(len(examples))
    data = apply_label_weights(
        Data(np.empty((len(rows), 0)), [], examples.target, None, rows, examples), {"label_weights": 1}
    )
    assert np.corrcoef(data.weight, 1 / examples.truth)[0, 1] > 0.9


def test_report_has_backtests_and_error_by_horizon(station_examples):
    rows = np.flatnonzero(station_examples.is_test_like)
    error = 0.01 * (station_examples.step - station_examples.start + 1) / station_examples.columns["$scale"]
    by_horizon, by_origin, *plots = station_examples.describe(
        rows, (station_examples.target + error)[rows, None]
    )
    np.testing.assert_allclose(by_horizon.table["smape"], 0.01 * np.arange(1, 13), rtol=0.1)
    assert f"worst {by_origin.table['smape'].max():.4g}" in by_origin.text
    assert [plot.title[:-1] for plot in plots] == ["Backtest of smog for s", "Backtest of ozone for s"]
    np.testing.assert_allclose(plots[0].table["forecast"], plots[0].table["actual"], rtol=0.15)


def test_training_masks_steps_that_partial_updates_lack(load_examples):
    observations = build_frame(list_hours(45))
    origins = pd.date_range("2024-02-08 08:00", periods=7)
    test = pd.DataFrame({"s": "a", "origin": origins, "t": origins + pd.Timedelta(hours=1)})
    is_later = observations.t >= "2024-02-08"
    keys = {"train": observations[~is_later], "test": test, "origin": "origin", "lags": [2, 3]}
    partial = load_examples(updates=observations[is_later & observations.t.dt.hour.isin([6, 7])], **keys)
    assert np.isnan(partial.columns["$lags/lag_3"]).all()
    assert not np.isnan(partial.columns["$lags/lag_2"]).any()
    assert not np.isnan(load_examples(updates=observations[is_later], **keys).columns["$lags/lag_3"]).any()
    assert set(partial.step - partial.start) == {1}
    assert set(partial.start[partial.is_test_like] % 24) == {8}


@pytest.mark.parametrize("name", ["sliding", "following_days", "day_folds"])
def test_folds_match_test_origins_and_exclude_validated_steps_from_training(station_examples, name):
    validator = get_installed_registry().get("validators", name)
    folds = validator.split(station_examples, np.random.default_rng(0))
    assert len(folds) == 2
    for fold in folds:
        assert set(station_examples.start[fold.valid] % 24) == {0}
        assert not set(station_examples.step[fold.train]) & set(station_examples.step[fold.valid])
        assert (
            station_examples.step[fold.train].max() < station_examples.start[fold.valid].min()
        ) == validator.forward


def test_combined_days_runs_only_when_named_and_audits_only_forward_folds(load_examples):
    observations = build_frame(list_hours(32))
    origins = pd.date_range("2024-01-30 08:00", periods=3).repeat(3)
    test = pd.DataFrame({"s": "a", "origin": origins, "t": origins + pd.to_timedelta([0, 1, 2] * 3, "h")})
    is_later = observations.t >= "2024-01-30"
    keys = {
        "train": observations[~is_later],
        "updates": observations[is_later],
        "test": test,
        "origin": "origin",
    }
    assert make_split(load_examples(**keys), get_installed_registry(), seed=0).validator == "sliding"
    examples = load_examples(**keys, validator="combined_days")
    split = make_split(examples, get_installed_registry(), seed=0)
    validated = np.concatenate([fold.valid for fold in split.folds])
    assert sorted(validated) == np.flatnonzero(examples.is_test_like).tolist()
    assert len(split.audited)
    for fold in split.folds:
        is_forward = examples.step[fold.train].max() < examples.start[fold.valid].min()
        assert is_forward or not split.audit[fold.valid].any()


@pytest.mark.slow
def test_anomalous_days_are_detected_and_downweighted(load_examples):
    times = list_hours(36)
    daily = np.sin(2 * np.pi * times.hour / 24)
    is_festival = (times >= "2024-01-17") & (times < "2024-01-25")
    values = 100 + 50 * np.where(is_festival, -2 - daily, daily)
    train = pd.concat(
        build_frame(times, values + np.random.default_rng(n).normal(0, 4, len(times)), f"s{n}")
        for n in range(3)
    )
    examples = load_examples(train=train, horizon=12)
    section = next(section for section in examples.sections if section.title == "Abnormal periods")
    assert section.table.iloc[:, 0].dt.day.tolist() == list(range(17, 25))

    def compute_festival_weight(examples):
        seconds = (times[is_festival] - pd.Timestamp(0)).total_seconds()
        return examples.fit_weight[np.isin(examples.columns["$time"], seconds)].mean()

    assert compute_festival_weight(examples) < 0.2 * compute_festival_weight(
        load_examples(train=train, horizon=12, denoise=False)
    )


@pytest.mark.parametrize(
    ("keys", "enabled"),
    [
        ({}, {"history"}),
        ({"stack": 3}, {"history", "linear"}),
        ({"models": ["lightgbm"]}, {"history", "lightgbm"}),
    ],
)
def test_tabular_components_are_excluded_unless_named_or_required(load_examples, keys, enabled):
    task = load_examples(train=build_frame(np.arange(60)), **keys).task
    components = {"history", "search", "autocross", "crosses_lr", "linear", "lightgbm", "realmlp"}
    assert components - set(task.exclude) == enabled
    assert not {"forecast", "global_lightgbm", "seq2seq"} & set(task.exclude)


def test_calendar_features_reflect_holidays_and_weekend_workdays(load_examples):
    examples = load_examples(
        train=build_frame(pd.date_range("2016-05-01", "2016-09-28")), holidays="CN", horizon=12
    )
    columns = prepare_rows(examples, build_frame(["2016-09-29", "2016-10-03", "2016-10-08", "2016-10-15"]))
    assert columns["$calendar/is_day_off"].tolist() == [0, 1, 0, 1]
    assert columns["$calendar/days_to_holiday"][:2].tolist() == [2, 0]


def test_static_columns_are_stored_as_attributes(load_examples):
    train = pd.concat(build_frame(np.arange(50), series=n).assign(size=n, town="xy"[n % 2]) for n in range(4))
    columns = prepare_rows(load_examples(train=train), pd.DataFrame({"s": [3, 2, 9], "t": 50}))
    np.testing.assert_array_equal(columns["$attributes/size"], [3, 2, np.nan])
    np.testing.assert_array_equal(columns["$attributes/code(town)"], [1, 0, np.nan])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"horizon": None}, "either `test`"),
        ({"target": "yy"}, "no column 'yy'. Did you mean 'y'"),
        ({"metric": "auc"}, "`metric` is 'auc', but a forecast needs a regression metric"),
        ({"holidays": "CNN"}, "Did you mean 'CN'"),
        ({"frequency": "often"}, "cannot be 'often'"),
        ({"coordinates": ["a", "b"]}, "`coordinates`: 'a' is not a numeric column"),
        ({"wind": ["a", "b"]}, "Name a direction"),
        (
            {"train": pd.concat([build_frame(list_hours(2)), build_frame(list_hours(2), 1.0)])},
            "List every key in `series`",
        ),
        ({"train": build_frame([*list_hours(2), None])}, "'t' is empty in row 49"),
        ({"train": build_frame(list_hours(2), np.nan)}, "'y' holds no number"),
        ({"train": build_frame(list_hours(1)[:3])}, "Give more history"),
        ({"train": build_frame(np.random.default_rng(0).random(99))}, "Set `frequency`"),
        ({"train": build_frame([*range(50), 1e9])}, "mistyped time"),
    ],
)
def test_invalid_task_raises_input_error_with_remedy(load_examples, keys, message):
    with pytest.raises(podium.InputError, match=message):
        load_examples(**{"train": build_frame(list_hours(4))} | keys)
