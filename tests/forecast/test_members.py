"""Exponential smoothing, Theta, the Box-Cox setting and the models that read the context."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import podium
from podium.effort import Effort
from podium.engine.training.parity import measure_export
from podium.features import encode_features
from podium.models import Data
from podium.registry import get_installed_registry
from podium_forecast.features import smoothing_kernels as kernels
from podium_forecast.operator import iterate_features
from podium_forecast.validators import SlidingWindows

pytestmark = pytest.mark.slow


def generate_monthly_series(series_count=12, month_count=96):
    """Return series with exponential growth, a multiplicative season and 2% noise."""
    rng = np.random.default_rng(0)
    months = np.arange(month_count)
    phases, growth = rng.random((2, series_count, 1))
    logs = 4 + 0.01 * growth * months + 0.3 * np.sin(2 * np.pi * (months / 12 + phases))
    return pd.DataFrame(
        {
            "s": np.arange(series_count).repeat(month_count).astype(str),
            "t": np.tile(pd.date_range("2010-01-01", periods=month_count, freq="MS"), series_count),
            "y": np.exp(logs + rng.normal(0, 0.02, logs.shape)).ravel(),
        }
    )


def forecast_history(values, season, horizon):
    """Return the [2, horizon] forecasts of exponential smoothing and Theta."""
    states = kernels.fit_states(values[None], season, kernels.ETS_OPTIONS["robust"], kernels.THETA_RATES)
    return kernels.forecast_states(states, np.zeros(horizon, int), np.arange(horizon))


def fit_last_fold(examples, name, **settings):
    """Return a model's validation scores and their error relative to seasonal naive. Check its export."""
    model = get_installed_registry().get("models", name)
    settings = {**model.defaults, **settings}
    features = [feature for feature in iterate_features(examples) if model.accepts(feature, settings)]
    fold = SlidingWindows().split(examples, np.random.default_rng(0))[-1]
    _, *matrices = encode_features(features, examples, fold.train, fold.valid)
    train, valid = (
        Data.from_examples(examples, features, x, rows)
        for x, rows in zip(matrices, (fold.train, fold.valid), strict=True)
    )
    trained = model.fit(train, valid, settings, Effort())
    scores = trained.predict(valid).astype(float)
    measure_export(trained.export(), valid, scores, trained.tolerance)
    compute_error = examples.judge(fold.valid)
    return scores, compute_error(scores) / compute_error(
        examples.columns["$lags/season_lag_1"][fold.valid, None]
    )


@pytest.fixture(scope="module")
def monthly_examples(load_examples):
    return load_examples(train=generate_monthly_series(), horizon=6)


def test_theta_matches_its_definition():
    values = 50 + np.random.default_rng(0).normal(0.3, 1, 40).cumsum() + np.tile([1, -1], 20)
    fits = []
    for alpha in kernels.THETA_RATES:
        levels = pd.Series([0, *values]).ewm(alpha=alpha, adjust=False).mean().to_numpy()
        decay = (1 - alpha) ** np.arange(41)
        (initial_level,), (squared_error,), *_ = np.linalg.lstsq(decay[:-1, None], values - levels[:-1])
        fits.append((squared_error, alpha, levels[-1] + decay[-1] * initial_level))
    _, alpha, level = min(fits)
    drift = np.polyfit(np.arange(40), values, 1)[0] / 2
    expected = level + drift * (np.arange(5) + (1 - (1 - alpha) ** 40) / alpha)
    assert forecast_history(values, 1, 5)[1] == pytest.approx(expected)


def test_exponential_smoothing_continues_trend_and_season_across_gaps():
    expected = 10 + 0.5 * np.arange(63) + np.tile([3, 0, -3], 21)
    values = expected[:59].copy()
    values[[0, 1, 20]] = np.nan
    assert forecast_history(values, 3, 4)[0] == pytest.approx(expected[59:], abs=0.4)


def test_exponential_smoothing_resists_an_outlier_in_the_last_step():
    values = 50 + np.random.default_rng(0).normal(size=60).cumsum()
    outlier = np.append(values[:-1], values[-1] + 8)
    shift = forecast_history(outlier, 1, 1)[0, 0] - forecast_history(values, 1, 1)[0, 0]
    assert 0 < shift < 3


@pytest.mark.parametrize(("values", "expected"), [([np.nan] * 4, np.nan), ([np.nan, 2], 2), ([7] * 30, 7)])
def test_smoothing_handles_empty_short_and_constant_histories(values, expected):
    assert forecast_history(np.array(values, float), 4, 2) == pytest.approx(
        np.full((2, 2), expected), nan_ok=True
    )


@pytest.mark.parametrize("name", ["ets", "theta"])
def test_logarithm_fits_a_multiplicative_season_best(monthly_examples, name):
    logarithmic, additive = (fit_last_fold(monthly_examples, name, box_cox=power)[1] for power in (0, 1))
    assert logarithmic < min(additive, 0.7)


def test_box_cox_changes_a_boosters_forecasts_and_exports(monthly_examples):
    plain, _ = fit_last_fold(monthly_examples, "global_lightgbm")
    transformed, error_ratio = fit_last_fold(monthly_examples, "global_lightgbm", box_cox=0)
    assert error_ratio < 0.7
    assert not np.allclose(plain, transformed)


def test_long_context_network_learns_and_ignores_steps_after_its_fold(load_examples):
    pytest.importorskip("torch")
    history = generate_monthly_series()
    examples = load_examples(train=history, horizon=6)
    scores, error_ratio = fit_last_fold(examples, "long_context", batch_size=32, steps=150)
    assert error_ratio < 0.8
    panel = examples.target_panel
    last_step = examples.step[SlidingWindows().split(examples, np.random.default_rng(0))[-1].train].max()
    panel.values[:, :-1][:, panel.steps > last_step] *= 3
    assert np.array_equal(fit_last_fold(examples, "long_context", batch_size=32, steps=150)[0], scores)


@pytest.fixture(scope="module")
def bolt_directory():
    """Return the directory of amazon/chronos-bolt-small, or skip the test if it cannot be downloaded."""
    pytest.importorskip("safetensors")
    hub = pytest.importorskip("huggingface_hub")
    name, filenames = "amazon/chronos-bolt-small", ("config.json", "model.safetensors")
    try:
        paths = [hub.try_to_load_from_cache(name, x) or hub.hf_hub_download(name, x) for x in filenames]
    except Exception as error:
        pytest.skip(f"{name} is unavailable: {error!r}")
    return Path(paths[0]).parent


def test_pretrained_model_serves_without_its_checkpoint_directory(bolt_directory, tmp_path):
    (link := tmp_path / "checkpoint").symlink_to(bolt_directory)
    history = generate_monthly_series(series_count=2, month_count=66)
    is_test = history.t > "2014-12-01"
    keys = {
        "kind": "forecast",
        "series": "s",
        "time": "t",
        "target": "y",
        "metric": "mae",
        "horizon": 6,
        "trials": 1,
    }
    settings = {"pretrained": {"model": str(link)}}
    task = podium.Task(train=history[~is_test], models=["pretrained"], settings=settings, folds=2, **keys)
    podium.run(task, budget=900, out=tmp_path / "run", cores=1, quiet=True)
    link.unlink()
    bundle = podium.load(tmp_path / "run")
    forecasts = bundle.predict(history[is_test])["y"].to_numpy()
    assert abs(forecasts / history.y[is_test] - 1).mean() < 0.08
    assert bundle.predict(history[-1:])["y"].to_numpy() == pytest.approx(forecasts[-1:], rel=1e-4)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("pretrained", {"model": "./absent"}, "is not a directory"),
        ("pretrained", {"model": "."}, "not of a Chronos-Bolt or Chronos-2"),
        ("pretrained", {"revision": "main"}, "`model` is missing"),
        ("theta", {"box_cox": 0.3}, "Choose one of"),
    ],
)
def test_invalid_settings_are_refused(monthly_examples, tmp_path, monkeypatch, model, settings, message):
    pytest.importorskip("safetensors")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(podium.InputError, match=message):
        get_installed_registry().get("models", model).check_settings(settings, monthly_examples)
