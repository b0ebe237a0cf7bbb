"""Preprocessing, solvers and training utilities, against reference implementations."""

import numpy as np
import pytest
from scipy.stats import skew
from sklearn.linear_model import LogisticRegression, Ridge

from podium import InputError
from podium.decisions import Clock
from podium.effort import Effort
from podium_models.calibration import Calibration
from podium_models.linear import Objective
from podium_models.neural.layers import DenseLayers
from podium_models.neural.optimizers import orthogonalize_update
from podium_models.neural.schedule import StepSchedule, shuffle_batches
from podium_models.preprocessing.design_matrix import DesignMatrix
from podium_models.preprocessing.scaling import NumericScaler, Preprocessor


def test_scaler_reduces_skew_and_clips_outliers(rng):
    x = np.column_stack([rng.normal(50, 5, 5000), rng.lognormal(0, 1.5, 5000)])
    x[0] = 1e30
    x[1] = np.nan
    scaler = NumericScaler.fit(x, limit=3)
    scaled = scaler.transform(x)
    assert scaler.is_skewed.tolist() == [False, True]
    assert np.isnan(scaled[1]).all()
    assert np.nanmax(scaled) <= 3
    assert (np.abs(skew(scaled[2:])) < 1.1).all()
    np.testing.assert_allclose(scaled[2:].std(axis=0), 0.85, atol=0.1)


def test_preprocessor_maps_rare_and_unseen_codes_to_one_row(harness):
    codes = np.array([[0, 0, 1, 1, 2, 0, 3, 4], [0, 0, 0, 0, 0, 0, 0, 4]]).T
    train, _ = harness.split_data(codes, np.zeros(8), levels=[5, 5])
    assert Preprocessor.fit(train).transform_codes(codes).T.tolist() == [
        [1, 1, 2, 2, 0, 1, 0, 0],
        [4] * 7 + [3],
    ]


def test_design_matrix_keeps_ramps_for_zero_inflated_column(harness, rng):
    x = rng.lognormal(size=(2000, 1)) * (rng.random((2000, 1)) < 0.1)
    assert len(DesignMatrix.fit(harness.split_data(x, x[:, 0])[0], ramps=12).ramp_columns) >= 10


@pytest.mark.parametrize("problem", ["regression", "binary"])
def test_linear_solver_matches_scikit_learn(problem, harness, rng):
    x = np.column_stack([rng.normal(size=(600, 2)), rng.integers(5, size=600)])
    signal = x[:, 0] + x[:, 2] % 2 + rng.normal(size=600)
    train, _ = harness.split_data(
        x, signal if problem == "regression" else (signal > 0) * 1, problem, levels=[7]
    )
    objective = Objective(DesignMatrix.fit(train, most_levels=0), train)
    dense_matrix = np.hstack([objective.dense, objective.sparse.toarray()])
    values = objective.unscale_coefficients(
        objective.minimize(np.zeros((dense_matrix.shape[1], 1)), 5.0, 100, Effort())
    )
    reference = (Ridge(5.0) if problem == "regression" else LogisticRegression(alpha=5.0)).fit(
        dense_matrix[:, 1:], train.y
    )
    expected = dense_matrix[:, 1:] @ reference.coef_.ravel() + reference.intercept_
    np.testing.assert_allclose(dense_matrix @ values[:, 0], expected, atol=0.03)


def test_backpropagation_matches_finite_differences(rng):
    layers = DenseLayers([3, 5, 4, 2], rng)
    x = rng.normal(size=(6, 3))
    layers.weights = [rng.normal(size=weight.shape) for weight in layers.weights]
    outputs = layers.forward(x)
    gradients = layers.backward(outputs, outputs[-1], 1)
    for weight, inputs, gradient in zip(layers.weights, outputs[:-1], gradients, strict=True):
        perturbation = 1e-7 * rng.normal(size=weight.shape)
        weight += perturbation
        change = np.square(layers(x)).sum() / 2 - np.square(outputs[-1]).sum() / 2
        weight -= perturbation
        assert change == pytest.approx(np.vdot(inputs.T @ gradient, perturbation), rel=1e-3)


@pytest.mark.parametrize("shape", [(40, 10), (10, 40)])
def test_orthogonalize_update_equalizes_singular_values(shape, rng):
    left, _, right = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    values = np.linalg.svd(orthogonalize_update(left * np.geomspace(1, 50, 10) @ right), compute_uv=False)
    assert values.max() < 4 * values.min()


@pytest.mark.parametrize("model", ["mlp", "catboost", "realmlp"])
@pytest.mark.slow
def test_l1_loss_fits_median_and_l2_loss_fits_mean(model, harness, rng):
    x = rng.normal(size=(1200, 1))
    train, _ = harness.split_data(x, x[:, 0] + 10.0 * (rng.random(1200) < 0.15))
    small = {"trees": 80, "depth": 2, "epochs": 12, "width": 16, "batch_size": 64}
    bias = {
        loss: np.mean(harness.fit(model, train, None, loss=loss, **small).predict(train) - train.x)
        for loss in ("l1", "huber", "l2")
    }
    assert abs(bias["l1"]) < 0.3 and bias["huber"] < 0.7 and bias["l2"] > 1.1
    with pytest.raises(InputError, match="loss = 'logloss' does not apply"):
        harness.fit(model, train, None, loss="logloss")


def test_calibration_corrects_underconfident_probabilities(harness, rng):
    logits = rng.normal(0, 3, (8000, 1))
    holdout, _ = harness.split_data(logits, (rng.logistic(size=8000) < logits[:, 0]) * 1, "binary")
    underconfident = 1 / (1 + np.exp(-holdout.x / 3))
    assert (
        np.abs(
            Calibration.fit(np.array([0.5]), underconfident, holdout).apply(underconfident) - holdout.x
        ).mean()
        < 0.3
    )


def test_shuffle_batches_partitions_rows_without_splitting_groups(rng):
    groups = np.repeat(np.arange(50), rng.integers(1, 9, 50))
    batches = shuffle_batches(len(groups), 7, rng, groups)
    assert sorted(np.concatenate(batches)) == list(range(len(groups)))
    assert sum(len(set(groups[batch])) for batch in batches) == 50


def run_schedule(max_steps, effort):
    schedule = StepSchedule(max_steps, effort)
    factors = []
    while not schedule.is_finished:
        factors.append(schedule.learning_rate_factor)
        schedule.record_step()
    return factors


@pytest.mark.parametrize(("deadline", "expected_step_count"), [(1e6, 1000), (100, 99)])
def test_schedule_anneals_within_deadline(deadline, expected_step_count):
    # Each step takes one second. Every step but the first reads the clock twice.
    clock = Clock(ticks=[10**6, *[10**6, 0] * 1000])
    factors = run_schedule(1000, Effort(deadline, now=clock))
    assert len(factors) == expected_step_count
    assert max(factors) > 0.95 and factors[-1] < 0.01


def test_schedule_records_few_decisions_and_replays_them(rng):
    clock = Clock(ticks=rng.integers(100, 900, 10**5).tolist())
    factors = run_schedule(10**6, Effort(10.0, now=clock))
    assert len(clock.decisions["step_limit"]) < 0.02 * len(factors)
    assert run_schedule(10**6, Effort(now=Clock([], clock.decisions))) == factors


@pytest.mark.slow
def test_lightgbm_steady_reduces_splits_on_period_features(harness, rng):
    day = np.arange(12_000) // 60
    x = rng.normal(size=12_000)
    matrix = np.column_stack([rng.normal(size=200)[day], x])
    train, _ = harness.split_data(matrix, 0.3 * x + 0.3 * rng.normal(size=200)[day] + rng.normal(size=12_000))
    train.examples.time = day.astype(float)
    models = [
        harness.fit("lightgbm", train, None, rounds=10, feature_fraction=1, steady=s) for s in (False, True)
    ]
    baseline, steady = (fit.booster.feature_importance()[0] for fit in models)
    assert steady < 0.7 * baseline
