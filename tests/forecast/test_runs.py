"""End-to-end runs and their bundles."""

import shutil

import numpy as np
import pandas as pd
import pytest

import podium
from podium.bundle import build_request
from podium_serve.local import serving

pytestmark = pytest.mark.slow
TARGETS = ["smog", "ozone"]
TRAINED_MODELS = ["autoregression", "global_lightgbm", "gated", "seq2seq"]


@pytest.fixture(scope="module")
def result(stations, tmp_path_factory):
    pytest.importorskip("torch")
    network_settings = {"width": 32, "epochs": 6, "batch_size": 128, "rate": 0.01}
    settings = {
        "gated": network_settings,
        "seq2seq": network_settings,
        "global_lightgbm": {"rounds": 60, "learning_rate": 0.2},
    }
    task = stations.build_task(trials=7, settings=settings)
    return podium.run(task, budget=600, out=tmp_path_factory.mktemp("run") / "air", cores=1, quiet=True)


@pytest.fixture
def bundle(result, tmp_path):
    return podium.load(shutil.copytree(result.folder / "model", tmp_path / "moved"))


def smape(truth, forecast):
    return float(np.mean(2 * abs(truth - forecast) / (truth + forecast)))


def test_submission_recovers_the_synthetic_signals(result, stations):
    submission = pd.read_csv(result.folder / "submission.csv")
    assert list(submission) == ["id", *TARGETS]
    assert smape(stations.answers[TARGETS].to_numpy(), submission[TARGETS].to_numpy()) < 0.09
    assert result.validator == "sliding"


@pytest.mark.parametrize("model", TRAINED_MODELS)
def test_each_model_exports_and_beats_both_seasonal_baselines(result, model):
    scores = {row.model: row.score for row in result.leaderboard if row.status == "done"}
    assert scores[model] < 0.7 * scores["seasonal_median"] < 0.7 * scores["seasonal_naive"]


@pytest.mark.parametrize("origin_index", range(4))
def test_forecasts_ignore_updates_at_or_after_their_origin(bundle, stations, origin_index):
    origin = stations.origins[origin_index]
    before = bundle.predict(stations.test)
    later = stations.updates[stations.updates.time >= origin]
    bundle.refresh(
        {"updates": later.assign(smog=1e4, ozone=1.0, soot=99.0, wind_speed=50.0, blowing_from="N")}
    )
    after = podium.load(bundle.folder).predict(stations.test)
    is_unaffected = stations.test.origin <= origin
    pd.testing.assert_frame_equal(before[is_unaffected], after[is_unaffected], check_exact=True)
    assert (before[TARGETS] != after[TARGETS])[~is_unaffected].to_numpy().all()


def test_prediction_is_independent_of_batch_composition(bundle, stations):
    rows = stations.test.sample(frac=1, random_state=0)
    rows.loc[rows.index[:5], "wind_speed"] += 1
    batched = bundle.predict(rows)[TARGETS].head(10).to_numpy()
    alone = np.vstack([bundle.predict(rows.iloc[[index]])[TARGETS] for index in range(10)])
    np.testing.assert_allclose(alone, batched, rtol=1e-4)


def test_request_covariates_override_stored_covariates(bundle, stations):
    assert [c.name for c in bundle.manifest.inputs] == [
        "station",
        "origin",
        "time",
        "wind_speed",
        "blowing_from",
    ]
    calm, windy = (
        bundle.score(build_request(bundle.manifest, stations.test.assign(wind_speed=speed)))["prediction"]
        for speed in (0.5, 4.0)
    )
    assert calm.shape == (len(stations.test), 2)
    assert (windy[:, 0] < 0.6 * calm[:, 0]).all()


def test_unknown_series_and_distant_times_get_finite_predictions(bundle, stations):
    row = stations.test.head(1)
    year = pd.Timedelta(days=365)
    rows = [row.assign(station="new"), row.assign(time=row.time + year), row.assign(wind_speed=np.nan)]
    rows += [row.assign(origin=row.origin + shift, time=row.time + shift) for shift in (year, -year)]
    assert (bundle.predict(pd.concat(rows, ignore_index=True))[TARGETS].to_numpy() >= 0).all()
    assert bundle.predict(row.head(0)).shape == (0, 3)


def test_time_before_origin_raises_input_error(bundle, stations):
    with pytest.raises(podium.InputError, match="'time' is before 'origin'"):
        bundle.predict(stations.test.assign(origin=stations.origins[-1]))


def test_seq2seq_exports_as_the_only_model(stations, tmp_path):
    pytest.importorskip("torch")
    settings = {"seq2seq": {"width": 16, "epochs": 1}}
    task = stations.build_task(models="seq2seq", trials=1, settings=settings, max_examples=2000)
    podium.run(task, budget=600, out=tmp_path / "run", cores=1, quiet=True)
    bundle = podium.load(tmp_path / "run")
    rows = stations.test.iloc[[7, 100]]
    assert bundle.predict(rows.head(0)).shape == (0, 3)
    assert {"$past", "$future"} <= {tensor.name for tensor in bundle.manifest.graph_inputs}
    np.testing.assert_allclose(bundle.predict(rows), bundle.predict(stations.test).iloc[[7, 100]], rtol=1e-4)


def test_horizon_starts_at_each_series_end_and_advances_on_refresh(tmp_path):
    months = pd.date_range("2010-01-31", periods=150, freq="ME")

    def build_shop(name, size, span):
        return pd.DataFrame({"shop": name, "month": months, "sold": size * (1.0 + (months.month == 12))})[
            span
        ]

    train = pd.concat(
        [
            build_shop("a", 5, slice(130)),
            build_shop("b", 5000, slice(40, 118)),
            build_shop("c", 70, slice(128, 130)),
        ]
    )
    keys = {"series": "shop", "time": "month", "target": "sold", "metric": "mape", "horizon": 3}
    task = podium.Task(kind="forecast", train=train, models=["global_xgboost"], trials=1, **keys)
    podium.run(task, budget=600, out=tmp_path / "run", cores=1, quiet=True)
    submission = pd.read_csv(tmp_path / "run" / "submission.csv")
    assert submission.month[2:5].tolist() == ["2021-01-31", "2019-11-30", "2019-12-31"]
    np.testing.assert_allclose(submission.sold[:7], [5, 10, 5, 5000, 10_000, 5000, 70], rtol=0.05)

    podium.load(tmp_path / "run").refresh({"updates": build_shop("d", 300, slice(100, 143))})
    december = pd.DataFrame({"shop": ["d"], "month": ["2021-12-31"]})
    assert podium.load(tmp_path / "run").predict(december).sold[0] == pytest.approx(600, rel=0.05)


@pytest.mark.parametrize(("validator", "stack"), [("day_folds", None), ("following_days", 2)])
def test_single_signed_series_with_holidays_is_forecast_accurately(tmp_path, validator, stack):
    days = pd.date_range("2021-01-01", "2023-12-22")
    is_closed = days.strftime("%m-%d").isin(["01-01", "07-04", "12-25"])
    train = pd.DataFrame(
        {"day": days, "net": np.random.default_rng(0).normal(5 - 3 * (days.day_of_week > 4), 0.3)}
    )
    keys = {"time": "day", "target": "net", "holidays": "US", "horizon": 4, "folds": 2}
    task = podium.Task(
        kind="forecast",
        train=train.assign(net=train.net - 9 * is_closed),
        validator=validator,
        stack=stack,
        **keys,
    )
    podium.run(task.with_keys(models="global_lightgbm", trials=1), 600, tmp_path / "run", cores=1, quiet=True)
    forecast = pd.read_csv(tmp_path / "run" / "submission.csv").set_index("day").net
    np.testing.assert_allclose(forecast[["2023-12-23", "2023-12-26"]], [2, 5], atol=0.7)


def test_zone_aware_forecast_over_grpc_equals_the_submission(tmp_path):
    # The 25 test rows span the end of daylight saving time.
    times = pd.date_range("2024-10-01", "2024-10-27 23:00", freq="h", tz="Europe/Berlin")
    rows = pd.DataFrame({"time": times, "load": times.hour + 1.0})
    test = rows[-25:][["time"]]
    keys = {"time": "time", "target": "load", "models": "seasonal_naive", "trials": 1, "max_examples": 500}
    task = podium.Task(kind="forecast", train=rows[:-25], test=test, **keys)
    podium.run(task, budget=600, out=tmp_path / "run", cores=1, quiet=True)
    submission = pd.read_csv(tmp_path / "run" / "submission.csv")
    with serving(tmp_path / "run") as server, server.client() as client:
        served = client.predict(test)
    np.testing.assert_allclose(served.load, submission.load, rtol=1e-9)
    np.testing.assert_allclose(served.load, rows.load[-25:], atol=1e-3)


def test_dated_side_tables_are_read_as_of_the_origin(tmp_path):
    rng = np.random.default_rng(0)
    days = np.arange(400)
    orders = pd.DataFrame({"shop": "a", "at": days + 0.5, "amount": rng.normal(10, 3, 400)})
    sales = pd.DataFrame({"shop": "a", "day": days, "sold": orders.amount.shift(1)})
    test = pd.DataFrame({"shop": "a", "origin": [390, 390], "day": [390, 391]})
    keys = {"series": "shop", "time": "day", "origin": "origin", "target": "sold", "metric": "mae"}
    tables = {"orders": {"path": orders, "on": "shop", "time": "at"}}
    task = podium.Task(
        kind="forecast",
        train=sales[:390],
        test=test,
        tables=tables,
        models="global_lightgbm",
        trials=1,
        **keys,
    )
    result = podium.run(task, budget=600, out=tmp_path / "run", cores=1, quiet=True)
    # The first lead follows from the last order, and the second from a later order.
    constant_error = abs(sales.sold - 10).mean()
    assert 0.4 * constant_error < result.out_of_fold_score < 0.85 * constant_error
