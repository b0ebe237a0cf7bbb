"""The default validators and the encoders do not leak the target."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import podium
from podium.effort import Effort
from podium.expressions import Column, Evaluator, Vocabulary
from podium.task import load_task
from podium_table import validators
from podium_table.domain import TableDomain
from podium_table.encoders import Frequency, GroupStatistic, TargetMean
from support import run_quick_task

seeds = st.integers(0, 10**6)


def make_events(seed, row_count=300):
    rng = np.random.default_rng(seed)
    columns = {
        "day": rng.integers(40, size=row_count),
        "user": rng.integers(30, size=row_count),
        "y": rng.random(row_count) < 0.2,
    }
    return pd.DataFrame(columns | {"shop": rng.choice(list("abcdefghijklmn"), row_count)})


def build_examples(frame, **keys):
    return TableDomain().examples(
        load_task(podium.Task(train=frame, target="y", metric="auc", **keys)), Effort()
    )


def split_examples(validator, examples):
    return validator().split(examples, np.random.default_rng(0))


@pytest.mark.slow
@given(seeds)
@example(23250)
def test_kfold_is_stratified_and_validates_each_row_once_per_repeat(seed):
    # Distinct values of x rule out duplicate rows, which would have to share a fold.
    examples = build_examples(make_events(seed).assign(x=np.linspace(0, 1, 300)), folds=5, repeats=2)
    folds = split_examples(validators.KFold, examples)
    assert np.bincount(np.concatenate([fold.valid for fold in folds])).tolist() == [2] * 300
    assert np.ptp([examples.target[fold.valid].sum() for fold in folds]) <= 2
    assert all(
        len(np.union1d(fold.train, fold.valid)) == len(fold.train) + len(fold.valid) == 300 for fold in folds
    )


@pytest.mark.slow
@given(seeds, st.sampled_from([validators.GroupKFold, validators.GroupForward]))
def test_group_validators_keep_train_and_valid_groups_disjoint(seed, validator):
    examples = build_examples(make_events(seed), group="user", time="day")
    for fold in split_examples(validator, examples):
        assert len(fold.valid) and not set(examples.group[fold.train]) & set(examples.group[fold.valid])


@pytest.mark.slow
@given(seeds, st.integers(1, 6))
def test_forward_folds_reproduce_gap_between_train_and_test(seed, gap):
    frame = make_events(seed).astype({"day": float})
    frame.loc[:5, "day"] = np.nan
    examples = build_examples(frame, time="day", test=frame.assign(day=frame["day"].max() + gap))
    folds = split_examples(validators.Forward, examples)
    assert len(folds) > 1
    assert all(examples.time[fold.valid].min() - examples.time[fold.train].max() >= gap for fold in folds)


@pytest.mark.slow
@given(seeds)
def test_last_rows_holds_out_only_latest_rows_per_user(seed):
    frame = make_events(seed)
    held_out = np.concatenate(
        [
            fold.valid
            for fold in split_examples(
                validators.LastRows, build_examples(frame, time="day", time_per="user")
            )
        ]
    )
    assert (
        sorted(held_out)
        == np.flatnonzero(frame["day"] == frame.groupby("user")["day"].transform("max")).tolist()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "has_constant_time", "expected"),
    [
        ({}, False, "kfold"),
        ({"group": "user"}, False, "group_kfold"),
        ({"time": "day"}, False, "forward"),
        ({"time": "day"}, True, "kfold"),
        ({"time": "day", "group": "user"}, False, "group_forward"),
        ({"time": "day", "time_per": "user"}, False, "last_rows"),
    ],
)
def test_default_validator_depends_on_task_keys(tmp_path, keys, has_constant_time, expected):
    frame = make_events(0).assign(day=5) if has_constant_time else make_events(0)
    result = run_quick_task(podium.Task(train=frame, target="y", metric="logloss", **keys), tmp_path)
    predictions = pd.read_parquet(tmp_path / "oof.parquet")["prediction"]
    assert result.validator == expected and (predictions > 0).all()
    assert (len(predictions) == 300) == expected.endswith("kfold")


def fit_encoder(learner, examples, rows):
    code = Vocabulary(Column("shop"), examples.columns["shop"])
    evaluate = Evaluator(examples.columns)
    fitted = learner(code).fit(examples, rows, evaluate)
    return fitted.own, evaluate(fitted.expr)


@pytest.mark.slow
@given(seeds)
def test_target_mean_ignores_validation_targets(seed):
    examples, train = build_examples(make_events(seed)), np.arange(200)
    changed = replace(examples, target=np.concatenate([examples.target[:200], 1 - examples.target[200:]]))
    np.testing.assert_equal(fit_encoder(TargetMean, examples, train), fit_encoder(TargetMean, changed, train))


@pytest.mark.parametrize("keys", [{}, {"time": "day"}])
def test_target_mean_excludes_target_of_encoded_row(keys):
    frame = make_events(0).assign(shop=[f"s{n}" for n in range(300)])
    training_values, _ = fit_encoder(
        TargetMean, build_examples(frame, categorical=["shop"], **keys), np.arange(300)
    )
    np.testing.assert_allclose(training_values, frame["y"].mean())


@pytest.mark.parametrize("learner", [TargetMean, Frequency])
def test_time_ordered_encoders_ignore_later_rows(learner):
    frame = make_events(0).sort_values("day", ignore_index=True)
    frame.loc[frame["day"] >= frame["day"][250], "shop"] = "late"
    frame.loc[100, "shop"] = "late"
    frame.loc[frame["shop"] == "late", "y"] = True
    training_values, _ = fit_encoder(learner, build_examples(frame, time="day"), np.arange(300))
    assert (
        training_values[100] == pytest.approx(frame["y"].mean() if learner is TargetMean else 0)
        and training_values[-1] > training_values[100]
    )


@pytest.mark.slow
def test_validation_auc_is_near_half_for_random_labels(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(2400, 1000)).astype(np.float32)).add_prefix("x")
    frame = pd.concat(
        [frame, pd.DataFrame({"key": rng.integers(900, size=2400), "y": rng.random(2400) < 0.5})], axis=1
    )
    task = podium.Task(train=frame, target="y", metric="auc", categorical=["key"], exclude=["autocross"])
    fast_settings = {"lightgbm": {"max_bin": 15, "learning_rate": 0.2}, "search": {"max_order": 1}}
    result = run_quick_task(
        task,
        tmp_path,
        trials=2,
        stack=3,
        settings=fast_settings | {"linear": {}},
        exclude=["autocross", "mlp"],
    )
    assert result.validation_score == pytest.approx(0.5, abs=0.06)


def test_group_statistic_excludes_group_of_encoded_row():
    frame = pd.DataFrame(
        {"user": np.arange(80) // 2, "shop": np.arange(80) // 2 % 2, "x": np.arange(80.0) % 2}
    )
    task = podium.Task(
        train=frame.assign(y=frame["x"], who=frame["user"]), target="y", metric="rmse", group="who"
    )
    examples = TableDomain().examples(load_task(task), Effort())

    def compute_training_values(key):
        statistic = GroupStatistic(Vocabulary(Column(key), examples.columns[key]), Column("x"), "excess")
        return statistic.fit(examples, np.arange(80), Evaluator(examples.columns)).own

    assert np.isnan(compute_training_values("user")).all()
    np.testing.assert_allclose(compute_training_values("shop"), frame["x"] - 0.5)
