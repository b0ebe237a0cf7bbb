"""Extra training rows and pseudo-labels leave the folds unchanged, and leak nothing into them."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import podium
import podium_table
from podium.effort import Effort
from podium.engine.context.split import make_split
from podium.task import load_task
from podium.testing import conformance, sample_tasks
from podium_table.domain import TableDomain
from support import generate_customers, make_customer_task, run_quick_task


def generate_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    keys = {name: rng.integers(60, size=row_count) for name in ("day", "user")}
    return pd.DataFrame({"x": rng.normal(size=row_count), "y": rng.choice(["a", "b"], row_count), **keys})


TRAIN, EXTRA = generate_rows(150, 0), generate_rows(100, 1)


def split_task(train=TRAIN, **keys):
    effort = Effort()
    task = load_task(podium.Task(train=train, **{"target": "y", "positive_label": "b"} | keys))
    examples = TableDomain().examples(task, effort)
    return examples, make_split(examples, effort.registry, 0)


def get_extra_rows(fold):
    return fold.train[fold.train >= len(TRAIN)] - len(TRAIN)


@pytest.mark.parametrize(
    "keys", [{}, {"group": "user"}, {"time": "day"}, {"time": "day", "time_per": "user"}, {"query": "user"}]
)
def test_folds_and_held_out_rows_are_unchanged(keys):
    train = pd.concat([TRAIN, TRAIN[:60]])
    examples, split = split_task(train, extra_train=EXTRA, **keys)
    assert len(examples) == 310 and all(fold.train.max() >= 210 for fold in split.folds)
    pd.testing.assert_frame_equal(split.to_table(), split_task(train, **keys)[1].to_table())


def test_duplicate_of_a_validation_row_does_not_train_its_fold():
    _, split = split_task(extra_train=TRAIN.drop(columns="user").astype("str"))
    for fold in split.folds:
        np.testing.assert_array_equal(get_extra_rows(fold), np.setdiff1d(np.arange(150), fold.valid))


def test_validated_group_does_not_train_its_fold():
    for fold in split_task(extra_train=EXTRA, group="user")[1].folds:
        is_expected = ~EXTRA["user"].isin(TRAIN["user"][fold.valid])
        np.testing.assert_array_equal(get_extra_rows(fold), np.flatnonzero(is_expected))


def test_future_does_not_train_a_forward_fold():
    for fold in split_task(extra_train=EXTRA, time="day")[1].folds:
        last_day = TRAIN["day"][fold.train[fold.train < 150]].max()
        np.testing.assert_array_equal(get_extra_rows(fold), np.flatnonzero(EXTRA["day"] <= last_day))


def test_extra_rows_are_purged_by_their_own_label_interval():
    keys = {"time": "day", "validator": "purged", "validator_settings": {"end": "known"}}
    _, split = split_task(TRAIN.assign(known=TRAIN["day"]), extra_train=EXTRA.assign(known=99), **keys)
    assert len(get_extra_rows(split.folds[0])) > 50 and not len(get_extra_rows(split.folds[-1]))


def test_regression_target_and_weights_of_extra_rows():
    keys = {"target": "user", "metric": "rmsle", "positive_label": None, "extra_weight": 0.25}
    examples, _ = split_task(extra_train=EXTRA, **keys)
    np.testing.assert_allclose(examples.target[150:], np.log1p(EXTRA["user"]))
    assert examples.fit_weight.tolist() == [1] * 150 + [0.25] * 100 and examples.weight is None


def test_confident_pseudo_labels_train_only_the_refit():
    test = EXTRA.drop(columns="y").assign(id=range(100))
    submission = pd.DataFrame({"id": [7, 3, 5], "y": [0.95, 0.6, 0.02]})
    examples, split = split_task(test=test, id="id", pseudo_labels=submission)
    assert examples.truth[150:].tolist() == [1, 0]
    assert examples.columns["x"][150:].tolist() == test["x"][[7, 5]].tolist()
    assert split.requires_refit and all(fold.train.max() < 150 for fold in split.folds)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"extra_train": EXTRA.assign(y="c")}, "`extra_train`, column 'y' has the label 'c'"),
        ({"extra_train": EXTRA.drop(columns="user"), "group": "user"}, "has no column 'user'"),
        ({"extra_train": EXTRA.assign(x="text")}, "`extra_train`, column 'x'"),
        ({"pseudo_labels": EXTRA}, "Set `test`"),
        ({"pseudo_labels": EXTRA.assign(y=2.5), "test": EXTRA}, "beyond 0 to 1"),
        ({"pseudo_labels": EXTRA.assign(y=0.5), "test": EXTRA}, "pseudo_label_confidence=0.9"),
    ],
)
def test_invalid_tables_are_refused(keys, message):
    with pytest.raises(podium.InputError, match=message):
        split_task(**keys)


@pytest.mark.slow
def test_extra_means_pass_the_conformance_checks():
    task = sample_tasks()["regression"]
    task = task.with_keys(train=task.train[::2], extra_train=task.train[1::2])
    checks = [check for check in conformance(podium_table, task) if check.part == "extra_mean"]
    assert checks
    for check in checks:
        check()


@pytest.mark.slow
def test_extra_rows_improve_a_run_that_blends_with_the_plain_run(tmp_path):
    task = make_customer_task(rows=120)
    extra = generate_customers(1500, seed=2)
    plain = run_quick_task(task, tmp_path / "plain")
    extended = run_quick_task(task, tmp_path / "extra", extra_train=extra)
    statistics = run_quick_task(task, tmp_path / "statistics", extra_train=extra, extra_weight=0)
    assert min(extended.out_of_fold_score, statistics.out_of_fold_score) > plain.out_of_fold_score + 0.02
    assert "extra_target_mean(city)" in statistics.features
    blend = podium.blend([plain.folder, extended.folder], tmp_path / "blend")
    assert blend.validation_row_count == plain.validation_row_count


@pytest.mark.slow
def test_copies_of_random_labels_leave_validation_at_chance(tmp_path):
    train = generate_rows(600, 3).assign(user=np.arange(600) // 2)
    task = podium.Task(train=train, target="y", metric="auc", categorical="user", extra_train=train)
    assert run_quick_task(task, tmp_path).out_of_fold_score < 0.6


@pytest.mark.slow
def test_pseudo_labels_change_the_submission_and_not_the_validation(tmp_path):
    task = make_customer_task(rows=120)
    answers = generate_customers(200, seed=1)[["id", "bought"]]
    runs = [
        run_quick_task(task, tmp_path / "plain"),
        run_quick_task(task, tmp_path / "pseudo", pseudo_labels=answers),
    ]
    plain_auc, pseudo_auc = (
        roc_auc_score(answers["bought"], pd.read_csv(run.folder / "submission.csv")["bought"]) for run in runs
    )
    assert pseudo_auc > plain_auc + 0.02
    assert runs[1].out_of_fold_score == pytest.approx(runs[0].out_of_fold_score, abs=0.01)
