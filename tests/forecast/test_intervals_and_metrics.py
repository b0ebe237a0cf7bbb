"""Forecast quantiles, and the metrics mase, rmsse and wql."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_pinball_loss

import podium
from podium.task import load_task
from podium_forecast.domain import ForecastDomain
from podium_forecast.validators import SlidingWindows


def generate_random_walks(series_count, step_count):
    """Return the columns s, t, y and w. Series differ in magnitude, and w is a weight for each series."""
    rng = np.random.default_rng(0)
    series = np.arange(series_count).repeat(step_count)
    walks = rng.normal(size=(series_count, step_count)).cumsum(axis=1).ravel()
    steps = np.tile(np.arange(step_count), series_count)
    return pd.DataFrame({"s": series, "t": steps, "y": walks * 10.0 ** (series % 3), "w": 1.0 + series % 2})


@pytest.mark.slow
def test_intervals_widen_with_the_horizon_and_cover_each_target(tmp_path):
    rows = generate_random_walks(150, 68).drop(columns="w").eval("z = 5 - 2 * y")
    task = podium.Task(
        kind="forecast",
        train=rows[rows["t"] < 60],
        series="s",
        time="t",
        target=["y", "z"],
        horizon=8,
        metric="mase",
        quantiles=[0.1, 0.9],
        models=["autoregression"],
        trials=1,
        features=["lags"],
        denoise=False,
        max_examples=30_000,
    )
    podium.run(task, 300, tmp_path, cores=1, quiet=True)
    submission = pd.read_csv(tmp_path / "submission.csv")
    assert list(submission) == ["s", "t", "y", "z", "y_q0.1", "y_q0.9", "z_q0.1", "z_q0.9"]
    joined = submission.drop(columns=["y", "z"]).merge(rows, on=["s", "t"])
    for name in ("y", "z"):
        lower, upper = joined[f"{name}_q0.1"], joined[f"{name}_q0.9"]
        assert joined[name].between(lower, upper).mean() == pytest.approx(0.8, abs=0.07)
        widths = (upper - lower).groupby(joined["t"]).mean()
        assert widths[67] > 2 * widths[60]


@pytest.mark.parametrize(("horizon", "quantiles"), [(1, []), (12, [0.1, 0.9])])
def test_one_monthly_series_is_backtested_from_many_origins(load_examples, horizon, quantiles):
    train = generate_random_walks(1, 120).assign(t=pd.date_range("2010-01-01", periods=120, freq="MS"))
    examples = load_examples(train=train, horizon=horizon, quantiles=quantiles, denoise=False)
    folds = SlidingWindows().split(examples, np.random.default_rng(0))
    valid = np.concatenate([fold.valid for fold in folds])
    assert len(np.unique(examples.start[valid])) >= 24
    assert examples.is_held_out[valid].sum() >= 5


@pytest.mark.slow
def test_windows_span_the_test_period_and_are_thinned_for_a_pretrained_model(load_examples):
    train = generate_random_walks(200, 600).drop(columns="w")
    origins = np.tile([600, 620, 640], 200)
    test = pd.DataFrame({"s": np.arange(200).repeat(3), "origin": origins, "t": origins})
    updates = generate_random_walks(200, 640).drop(columns="w").query("t >= 600")
    keys = {
        "origin": "origin",
        "season": 1,
        "features": ["lags"],
        "denoise": False,
        "max_examples": 1_000_000,
    }
    examples = load_examples(train=train, test=test, updates=updates, **keys)
    task = examples.task.model_copy(update={"settings": {"pretrained": {"model": "unused"}}})
    for variant, expected_count in [(examples, 41), (replace(examples, task=task), 9)]:
        fold = SlidingWindows().split(variant, np.random.default_rng(0))[-1]
        starts = np.unique(examples.start[fold.valid])
        assert (np.ptp(starts), len(starts)) == (40, expected_count)


@pytest.mark.slow
def test_bias_of_the_backtest_period_does_not_shift_the_median(tmp_path):
    train = generate_random_walks(120, 45).drop(columns="w").eval("y = y + 10.0 ** (s % 3) * t * (t > 30)")
    keys = {"series": "s", "time": "t", "target": "y", "horizon": 2, "season": 1, "features": ["lags"]}
    keys |= {"metric": "mae", "quantiles": [0.1, 0.5, 0.9], "models": ["seasonal_naive"], "trials": 1}
    podium.run(podium.Task(kind="forecast", train=train, **keys), 300, tmp_path, cores=1, quiet=True)
    forecasts = pd.read_csv(tmp_path / "submission.csv")
    shifts = forecasts.eval("(`y_q0.5` - y) / (`y_q0.9` - `y_q0.1`)")
    assert abs(shifts.median()) < 0.1


@pytest.mark.parametrize(("metric", "power"), [("mase", 1), ("rmsse", 2)])
def test_scaled_metrics_score_and_train_in_units_of_the_naive_error(load_examples, metric, power):
    train = generate_random_walks(6, 60)
    examples = load_examples(train=train, metric=metric, season=4, weight="w", denoise=False)
    naive_losses = (train.groupby("s")["y"].diff(4).abs() ** power).groupby(train["s"]).mean()
    series = examples.columns["s"].astype(int)
    rows = np.arange(len(examples))
    scores = np.zeros(len(rows))
    losses = abs(examples.truth - examples.restored(rows, scores)) ** power / naive_losses[series].to_numpy()
    expected = np.average(losses, weights=1 + series % 2) ** (1 / power)
    assert examples.judge(rows)(scores[:, None]) == pytest.approx(expected)
    # Series 0 and 2 have the same weight, and magnitudes that differ by a factor of 100.
    fit_weights = pd.Series(examples.fit_weight).groupby(series).mean()
    assert 0.2 < fit_weights[2] / fit_weights[0] < 5


def test_submissions_are_graded_with_the_history_and_the_quantile_columns():
    rows = generate_random_walks(3, 40).rename_axis("id").reset_index()
    train, answers = rows[rows["t"] < 36].drop(columns="id"), rows[rows["t"] >= 36]
    keys = {"kind": "forecast", "train": train, "test": answers[["id", "s", "t"]], "id": "id", "weight": "w"}
    keys |= {"series": "s", "time": "t", "target": "y", "season": 1}
    submission = answers[["id"]].assign(**{"y": 0.0, "y_q0.2": -3.0, "y_q0.7": 9.0})[::-1]

    def grade_with(**metric_keys):
        return ForecastDomain().grade(load_task(podium.Task(**keys, **metric_keys)), submission, answers)[1]

    naive_errors = train.groupby("s")["y"].diff().abs().groupby(train["s"]).mean()
    scaled_errors = answers["y"].abs() / answers["s"].map(naive_errors)
    assert grade_with(metric="mase") == pytest.approx(np.average(scaled_errors, weights=answers["w"]))
    losses = [
        mean_pinball_loss(answers["y"], np.full(len(answers), value), alpha=level, sample_weight=answers["w"])
        for level, value in [(0.2, -3.0), (0.7, 9.0)]
    ]
    expected = 2 * np.mean(losses) / np.average(answers["y"].abs(), weights=answers["w"])
    assert grade_with(metric="wql", quantiles=[0.2, 0.7]) == pytest.approx(expected)
    assert load_task(podium.Task(**keys, metric="wql")).quantiles == pytest.approx(np.arange(1, 10) / 10)
