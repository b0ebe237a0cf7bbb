"""The contract of every model."""

import time

import numpy as np
import pytest

from podium.decisions import Clock
from podium.effort import Effort

SMALL_SETTINGS = {"trees": 30, "steps": 24, "block_rows": 64, "epochs": 10, "width": 32, "batch_size": 64}
MODELS = ["linear", "mlp", "catboost", "extra_trees", "random_forest", "knn", "kernel", "realmlp", "tabm"]
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("model", MODELS)]


def make_mixed_features(rng, row_count=800):
    """Return normal (with NaN), log-normal, constant, empty and code columns, and a target signal."""
    normal = rng.normal(size=row_count)
    lognormal = rng.lognormal(10, 2, row_count)
    code = rng.integers(6, size=row_count)
    signal = normal + np.log(lognormal) / 2 - 5 + 2 * (code % 2) - 1
    with_missing = np.where(rng.random(row_count) < 0.05, np.nan, normal)
    return np.column_stack(
        [with_missing, lognormal, np.ones(row_count), np.full(row_count, np.nan), code]
    ), signal


def test_model_fits_target_with_large_offset(model, harness, rng):
    x, signal = make_mixed_features(rng)
    train, valid = harness.split_data(x, 1e6 + 1e3 * signal, levels=[8])
    trained = harness.fit(model, train, valid, **SMALL_SETTINGS)
    assert np.std(trained.predict(valid)[:, 0] - valid.y) < 0.5 * valid.y.std()
    harness.check_export(trained, valid)


def test_model_outputs_column_for_unseen_class(model, harness, rng):
    x, signal = make_mixed_features(rng)
    y = np.where(signal > 0, 2, 0)
    y[-1] = 1
    train, valid = harness.split_data(x, y, "multiclass", levels=[8])
    trained = harness.fit(model, train, valid, **SMALL_SETTINGS)
    assert trained.predict(valid).shape == (len(valid.y), 3)
    assert (trained.predict(valid).argmax(axis=1) == valid.y).mean() > 0.8
    harness.check_export(trained, valid)


def test_model_fits_categorical_features_with_duplicate_rows(model, harness, rng):
    codes = rng.integers(4, size=(600, 2))
    train, valid = harness.split_data(codes, (codes[:, 0] % 2).astype(int), "binary", levels=[6, 6])
    trained = harness.fit(model, train, valid, **SMALL_SETTINGS)
    assert ((trained.predict(valid)[:, 0] > 0) == valid.y).all()
    harness.check_export(trained, valid)


def test_model_ignores_zero_weight_rows(model, harness, rng):
    x = rng.normal(size=(800, 1))
    is_mislabeled = rng.random(800) < 0.5
    train, valid = harness.split_data(
        x, np.where(is_mislabeled, -x[:, 0], x[:, 0]), weight=1000.0 * ~is_mislabeled
    )
    scores = harness.fit(model, train, valid, **SMALL_SETTINGS).predict(valid)[:, 0]
    assert np.std(scores - valid.x[:, 0]) < 0.45


def test_model_fits_constant_target_on_few_rows(model, harness, rng):
    train, valid = harness.split_data(rng.normal(size=(12, 2)), np.full(12, 7.0))
    trained = harness.fit(model, train, valid, **SMALL_SETTINGS)
    np.testing.assert_allclose(trained.predict(valid), 7, atol=0.05)
    harness.check_export(trained, valid)


def test_model_is_deterministic_and_preserves_global_random_state(model, harness, rng):
    train, valid = harness.split_data(*make_mixed_features(rng, 200), levels=[8])
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    first, second = (
        harness.fit(model, train, valid, Effort(seed=3), **SMALL_SETTINGS).predict(valid) for _ in range(2)
    )
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(np.random.get_state()[1], before)  # noqa: NPY002


def test_model_stops_at_deadline(model, harness, rng):
    train, valid = harness.split_data(*make_mixed_features(rng, 6000), levels=[8])
    harness.fit(
        model, train, valid, Effort(0), **SMALL_SETTINGS
    )  # Excludes import time from the measurement.
    unbounded = {"trees": 3000, "steps": 10**6, "epochs": 10**6, "patience": 10**6}
    start_time = time.process_time()
    trained = harness.fit(model, train, valid, Effort(time.time() + 0.2), **unbounded)
    assert time.process_time() - start_time < 1.5
    assert np.isfinite(trained.predict(valid)).all()


def test_model_replays_deadline_decisions(model, harness, rng):
    train, valid = harness.split_data(*make_mixed_features(rng, 300), levels=[8])
    unbounded = {**SMALL_SETTINGS, "trees": 3000, "steps": 10**4, "epochs": 10**4, "patience": 10**4}
    recording_clock = Clock(ticks=[1000] * 10**4)
    recorded = harness.fit(model, train, valid, Effort(0.02, now=recording_clock), **unbounded)
    # The deadline is now far away, so only the recorded decisions can end training at the same point.
    replaying_clock = Clock(ticks=[], decisions=recording_clock.decisions)
    replayed = harness.fit(model, train, valid, Effort(1e6, now=replaying_clock), **unbounded)
    assert 0 < sum(map(len, recording_clock.decisions.values())) < 30
    np.testing.assert_array_equal(replayed.predict(valid), recorded.predict(valid))
