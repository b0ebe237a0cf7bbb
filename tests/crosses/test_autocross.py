"""The AutoCross operator, its solver, and the "crosses_lr" model."""

import time

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge

import podium
from podium.decisions import Clock
from podium.effort import Effort
from podium.features import FeatureSet, Trying
from podium.task import load_task
from podium_table.crosses.operator import AutoCross
from podium_table.crosses.solver import FieldRegression, Targets
from podium_table.domain import TableDomain
from podium_table.metrics import auc
from podium_table.operators import Codes, Numbers
from support import make_customer_task, run_quick_task

pytestmark = pytest.mark.slow


def make_planted_frame(signal, row_count=6000, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({name: rng.integers(4, size=row_count) for name in "abcdefg"})
    frame["x"], frame["z"] = rng.normal(size=(2, row_count))
    frame["y"] = (rng.logistic(size=row_count) < signal(frame)).astype(int)
    return frame


def compute_parity_signal(frame):
    """A three-way interaction in which no single column and no pair is informative."""
    return 5 * ((frame.a + frame.d + frame.f) % 2 - 0.5)


def make_task(frame, **keys):
    return podium.Task(
        **{"train": frame, "target": "y", "metric": "auc", "categorical": list("abcdefg")} | keys
    )


def propose_crosses(task, effort=None, **settings):
    effort = effort or Effort()
    known = FeatureSet(TableDomain().examples(load_task(task), effort))
    fold_ids = np.arange(len(known.examples)) % 3
    trying = Trying(
        [(np.flatnonzero(fold_ids != n), np.flatnonzero(fold_ids == n)) for n in range(3)], settings, effort
    )
    for operator in (Numbers(), Codes()):
        known = known.add_proposal(operator.propose(known, trying), "basic")
    return AutoCross().propose(known, trying)


def get_crossed_columns(proposal):
    return [{part.split("[")[0] for part in f.name.split(" x ")} for f in proposal.features if f.levels]


@pytest.mark.parametrize(
    ("signal", "expected_columns"),
    [
        (compute_parity_signal, {"a", "d", "f"}),
        (lambda f: 5 * ((f.b < 2) & (f.c < 2) & (f.g < 2)) - 2, {"b", "c", "g"}),
        (lambda f: 3 * np.sign(f.x * f.z), {"x", "z"}),
    ],
)
def test_autocross_finds_planted_interaction(signal, expected_columns):
    assert expected_columns in get_crossed_columns(propose_crosses(make_task(make_planted_frame(signal))))[:3]


@pytest.mark.parametrize("signal", [lambda f: 0 * f.x, lambda f: f.x + f.a - f.b])
def test_autocross_proposes_nothing_for_additive_signal(signal):
    assert propose_crosses(make_task(make_planted_frame(signal))).features == []


def test_autocross_supports_regression_and_multiclass():
    frame = make_planted_frame(compute_parity_signal)
    cell = (frame.b + frame.e) % 3
    assert get_crossed_columns(propose_crosses(make_task(frame.assign(y=cell + frame.z), metric="rmse")))[
        0
    ] == {"b", "e"}
    assert get_crossed_columns(propose_crosses(make_task(frame.assign(y=cell), metric="logloss")))[0] == {
        "b",
        "e",
    }


def test_autocross_respects_limit_and_is_independent_of_thread_count():
    task = make_task(make_planted_frame(lambda f: compute_parity_signal(f) + 3 * np.sign(f.x * f.z)))
    one, two = (
        get_crossed_columns(propose_crosses(task, Effort(threads=threads), crosses=1)) for threads in (1, 2)
    )
    assert one == two
    assert len(one) == 1


def test_autocross_proposes_nothing_past_deadline():
    assert (
        propose_crosses(
            make_task(make_planted_frame(compute_parity_signal)), Effort(time.time() - 1)
        ).features
        == []
    )


def test_autocross_replays_recorded_decisions_past_its_deadline():
    task = make_task(make_planted_frame(compute_parity_signal))
    clock = Clock()
    expected = [
        feature.name for feature in propose_crosses(task, Effort(threads=2, now=clock), crosses=1).features
    ]
    replayed = propose_crosses(
        task, Effort(deadline=0, threads=2, now=Clock(decisions=clock.decisions)), crosses=1
    )
    assert expected
    assert [feature.name for feature in replayed.features] == expected


def test_autocross_rejects_invalid_setting():
    with pytest.raises(podium.InputError, match="crosses = 0"):
        podium.select_features(
            make_task(
                make_planted_frame(compute_parity_signal, row_count=100),
                settings={"autocross": {"crosses": 0}},
            )
        )


def test_report_lists_planted_rule():
    rules = (
        propose_crosses(make_task(make_planted_frame(lambda f: 6 * ((f.b == 1) & (f.c == 2)) - 1)))
        .sections[1]
        .table
    )
    assert sorted(rules.nlargest(1, "effect")["where"].item().split(" and ")) == ["b = 1", "c = 2"]


@pytest.mark.parametrize("is_logistic", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_coordinate_descent_matches_scikit_learn_optimum(is_logistic, seed):
    rng = np.random.default_rng(seed)
    sizes = [3, 7, 40]
    weight = rng.uniform(0.5, 2, 500)
    codes = np.array([rng.integers(size, size=500) for size in sizes], np.int32)
    y = rng.logistic(size=500) + codes[0] - codes[2] % 3
    y = (y > 0).astype(float) if is_logistic else y
    targets = Targets(y[None], weight, is_logistic)
    model = FieldRegression.from_targets(targets)
    model.scores[:] = 0
    for field_codes, size in zip(codes, sizes, strict=True):
        model.add_field(field_codes, size)
    for _ in range(300):
        model.fit(Effort(deadline=0))  # One sweep, with the penalties unchanged.
    x = sparse.hstack(
        [sparse.eye(size, format="csr")[field_codes] for field_codes, size in zip(codes, sizes, strict=True)]
    )
    options = {"fit_intercept": False, "tol": 1e-10}
    reference = (
        LogisticRegression(alpha=targets.initial_penalty, **options)
        if is_logistic
        else Ridge(targets.initial_penalty, **options)
    )
    actual = np.concatenate([term.table[0] for term in model.terms])
    assert actual == pytest.approx(reference.fit(x, y, sample_weight=weight).coef_.ravel(), abs=1e-4)


def test_crosses_lr_bundle_predicts_with_crosses(tmp_path):
    run_quick_task(
        make_task(make_planted_frame(compute_parity_signal)),
        tmp_path,
        models=["crosses_lr"],
        exclude=["search"],
    )
    test = make_planted_frame(compute_parity_signal, row_count=1000, seed=1)
    assert auc(test.y.to_numpy(), podium.load(tmp_path).predict(test)["y"].to_numpy()) > 0.88


@pytest.mark.parametrize(
    ("target", "metric", "max_loss"), [("tier", "logloss", 0.8), ("spend", "rmsle", 0.5)]
)
def test_crosses_lr_fits_multiclass_and_regression(tmp_path, target, metric, max_loss):
    task = make_customer_task(target, metric, rows=1500, time="joined")
    assert (
        run_quick_task(task, tmp_path, models=["crosses_lr"], exclude=["search"]).validation_score < max_loss
    )
