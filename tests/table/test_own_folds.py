"""Folds from a column, a scikit-learn splitter or a validator with settings."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, TimeSeriesSplit

import podium
from podium.effort import Effort
from podium.engine.artifacts.hashing import compute_work_hash
from podium.engine.context.split import make_split
from podium.folds import Validator
from podium.task import load_task
from podium_table.domain import TableDomain
from support import make_customer_task, run_quick_task

RNG = np.random.default_rng(0)
DAYS = RNG.integers(100, size=200)
TRAIN = pd.DataFrame({"x": RNG.normal(size=200), "y": RNG.integers(2, size=200), "day": DAYS})


def split_task(train=TRAIN, **keys):
    effort = Effort()
    examples = TableDomain().examples(load_task(podium.Task(train=train, target="y", **keys)), effort)
    return examples, make_split(examples, effort.registry, 0)


def list_validation_rows(split):
    return [fold.valid.tolist() for fold in split.folds]


def test_fold_column_gives_the_folds_and_is_no_feature():
    fold_ids = np.resize([1, 0, -1, np.nan, 2], 200)
    examples, split = split_task(TRAIN.assign(Part=fold_ids), fold_column="part")
    assert list_validation_rows(split) == [np.flatnonzero(fold_ids == i).tolist() for i in range(3)]
    assert [len(fold.train) for fold in split.folds] == [160] * 3 and not split.requires_refit
    assert set(examples.columns) == {"x", "day"}


def test_single_holdout_is_refitted_on_all_rows():
    _, split = split_task(TRAIN.assign(part=np.where(DAYS > 70, "holdout", "")), fold_column="part")
    assert len(split.folds) == 1 and split.requires_refit


def test_splitter_gives_its_own_folds():
    splitter = StratifiedKFold(4, shuffle=True, random_state=3)
    expected = [valid.tolist() for _, valid in splitter.split(TRAIN, TRAIN["y"])]
    assert list_validation_rows(split_task(validator=splitter)[1]) == expected
    settings = {"n_splits": 4, "shuffle": True, "random_state": 3}
    _, split = split_task(validator="sklearn.model_selection:StratifiedKFold", validator_settings=settings)
    assert list_validation_rows(split) == expected
    assert len(split_task(validator=GroupKFold(3), group="day")[1].folds) == 3


def test_unseeded_splitter_is_reproducible():
    first, second = (split_task(validator=KFold(shuffle=True))[1] for _ in range(2))
    assert list_validation_rows(first) == list_validation_rows(second)


def test_time_series_split_follows_the_time_column():
    _, split = split_task(validator=TimeSeriesSplit(3), time="day")
    assert split.forward and all(DAYS[fold.train].max() < DAYS[fold.valid].min() for fold in split.folds)


def test_purged_folds_drop_exactly_the_overlapping_and_embargoed_rows():
    ends = DAYS + RNG.integers(8, size=200)
    origin = pd.Timestamp("2024-01-01")
    train = TRAIN.assign(day=origin + pd.to_timedelta(DAYS, "D"), known=origin + pd.to_timedelta(ends, "D"))
    settings = {"end": "known", "embargo": "3 days"}
    examples, split = split_task(train, time="day", validator="purged", validator_settings=settings)
    assert "known" not in examples.columns and len(split.validated) == 200 and len(split.folds) == 5
    for fold in split.folds:
        is_expected = (ends < DAYS[fold.valid].min()) | (ends[fold.valid].max() + 3 < DAYS)
        np.testing.assert_array_equal(fold.train, np.flatnonzero(is_expected))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"fold_column": "x"}, "fold_column='x' has 200 distinct"),
        ({"fold_column": "dya"}, "no column 'dya'"),
        ({"fold_column": "day", "validator": "kfold"}, "validator='kfold' has no effect"),
        ({"validator_settings": {"embargo": 1}}, "needs a `validator`"),
        ({"validator": "purged"}, "needs a `time` column"),
        ({"validator": "purged", "validator_settings": {"embrago": 1}}, "unknown key 'embrago'"),
        ({"validator": "purged", "validator_settings": {"embargo": -1}}, "embargo = -1 is invalid"),
        ({"validator": "purged", "time": "day", "validator_settings": {"horizon": "2d"}}, "holds numbers"),
        ({"validator": "purged", "time": "day", "validator_settings": {"end": "x"}}, "at or after"),
        ({"validator": GroupKFold()}, "`group` column as `groups`"),
        ({"validator": KFold(), "group": "day"}, "the group of row"),
    ],
)
def test_invalid_keys_are_refused(keys, message):
    with pytest.raises(podium.InputError, match=message):
        split_task(**keys)


def test_class_beside_the_task_file_is_hashed_by_its_code(tmp_path):
    TRAIN.to_csv(tmp_path / "train.csv", index=False)
    (tmp_path / "task.toml").write_text('train = "train.csv"\ntarget = "y"\nvalidator = "mine:Halves"')
    with pytest.raises(podium.InputError, match="'mine:Halves' cannot be imported"):
        load_task(tmp_path)
    hashes = []
    for row in (1, 1, 22):
        source = f"class Halves:\n    def split(self, x, y, groups):\n        yield [0], [{row}]"
        (tmp_path / "mine.py").write_text(source)
        hashes.append(compute_work_hash(load_task(tmp_path), "", 0, Effort().registry))
    assert hashes[0] == hashes[1] != hashes[2]


@pytest.mark.slow
def test_run_with_a_validator_that_reads_a_training_only_column(tmp_path):
    @dataclass
    class ByRemainder(Validator):
        modulus: int = 2

        def list_columns(self):
            return ["batch"]

        def split(self, examples, rng):
            ids = examples.training_only["batch"] % self.modulus
            return [(np.flatnonzero(ids != i), np.flatnonzero(ids == i)) for i in range(self.modulus)]

    task = make_customer_task()
    train = task.train.assign(batch=np.arange(600))
    keys = {"validator": ByRemainder, "validator_settings": {"modulus": 4}}
    result = run_quick_task(task, tmp_path, train=train, test=train[:50], **keys)
    folds = pd.read_parquet(tmp_path / "folds.parquet")
    assert result.validator == "ByRemainder" and (folds["fold"] == folds["train_row"] % 4).all()
    assert len(podium.load(tmp_path).predict(task.test)) == 200
