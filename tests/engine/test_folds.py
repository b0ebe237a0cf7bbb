"""The engine checks each validator's folds, and keeps duplicate rows in one fold."""

import re

import numpy as np
import pandas as pd
import pytest

import podium
from podium.effort import Effort
from podium.engine.context.split import make_split
from podium.folds import Fold, Validator
from podium.registry import discover, get_installed_registry

INDEXES = np.arange(60)
ORDERED_ROWS = pd.DataFrame(
    {"x": np.sin(INDEXES), "day": INDEXES // 2, "user": INDEXES % 10, "page": INDEXES // 4, "y": INDEXES % 2}
)


class FixedFolds(Validator):
    def __init__(self, folds, forward=False):
        self.folds = folds
        self.forward = forward

    def split(self, examples, rng):
        return self.folds

    @podium.hookimpl
    def podium_validators(self):
        return {"fixed": self}


def split_task(plugins=(), **keys):
    registry = discover(plugins) if plugins else get_installed_registry()
    task = podium.task.load_task(podium.Task(**{"target": "y", "metric": "auc"} | keys), registry)
    examples = registry.get("domains", task.kind).load_examples(task, Effort(registry=registry))
    return examples, make_split(examples, registry, 0)


@pytest.mark.parametrize(
    ("train", "valid", "keys", "expected"),
    [
        (INDEXES[:41], INDEXES[40:], {}, "row 40 is in both"),
        (INDEXES[:40], [40, 60], {}, "`valid` has the row index 60"),
        ([-1, 2], [40, 41], {}, "`train` has the row index -1"),
        (INDEXES, [], {}, "`valid` is empty"),
        ([], INDEXES, {}, "`train` is empty"),
        (INDEXES < 40, INDEXES >= 40, {}, "dtype bool"),
        (INDEXES[:40], [41, 41], {}, "repeats row 41"),
        (INDEXES[:40], INDEXES[40:], {"group": "user"}, "the group of row 40"),
        (INDEXES[:42], INDEXES[42:], {"query": "page"}, "the query of row 42"),
        (INDEXES[20:], INDEXES[:20], {"time": "day"}, "training row 20 is not earlier"),
        (INDEXES[:41], INDEXES[41:], {"time": "day"}, "training row 40 is not earlier"),
        ([1, 50], [10, 21], {"time": "day", "time_per": "user"}, "training row 50 is not earlier"),
    ],
)
def test_invalid_folds_are_refused_by_validator_name(train, valid, keys, expected):
    validator = FixedFolds([Fold(train, valid)], forward="time" in keys)
    with pytest.raises(podium.InputError, match=f"Validator 'fixed', fold 1: .*{re.escape(expected)}"):
        split_task([validator], train=ORDERED_ROWS, validator="fixed", **keys)


def test_unsorted_index_pairs_are_accepted():
    validator = FixedFolds([(INDEXES[:40][::-1], INDEXES[40:][::-1])])
    _, split = split_task([validator], train=ORDERED_ROWS, validator="fixed")
    assert split.folds[0].valid.tolist() == list(range(40, 60))


@pytest.mark.parametrize(
    "keys",
    [
        {"group": "user", "validator": "kfold"},
        {"group": "user", "time": "day"},
        {"group": "user", "time": "day", "validator": "forward"},
        {"group": "user", "time": "day", "validator": "last_rows"},
        {"time_per": "user", "time": "day"},
        {"query": "page", "time": "day"},
    ],
)
def test_built_in_validators_pass_the_checks(keys):
    assert split_task(train=ORDERED_ROWS, **keys)[1].folds


def make_noise_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["a", "b", "c"])
    return rows.assign(y=rng.integers(2, size=row_count))


def count_divided_originals(examples, split, originals):
    """Return how many of `originals` have copies in several folds, or on both sides of the audit split."""
    table = split.to_table()
    table["original"] = originals[examples.origins["train_row"][table["row"]]]
    return (table.groupby("original")[["fold", "audit"]].nunique().max(axis=1) > 1).sum()


@pytest.mark.parametrize("case", ["table", "ctr", "no_test", "text", "several_targets", "groups", "small"])
def test_duplicate_rows_share_a_fold_and_an_audit_side(case):
    original_count = 20 if case == "small" else 150
    originals = np.tile(np.arange(original_count), 3)
    train = make_noise_rows(original_count, 0).iloc[originals].reset_index(drop=True)
    row_ids = np.arange(len(train))
    reviews = [f"the review with number {index} has several words in it" for index in originals]
    keys = {
        "ctr": {"kind": "ctr"},
        "no_test": {"test": None},
        "text": {"train": train[["y"]].assign(review=reviews), "test": None},
        "several_targets": {"train": train.assign(z=1 - train["y"]), "target": ["y", "z"]},
        "groups": {"train": train.assign(user=row_ids // 2), "group": "user"},
    }.get(case, {})
    test = make_noise_rows(50, 1).drop(columns="y")
    examples, split = split_task(**{"train": train, "test": test} | keys)
    assert split.audit.any() and count_divided_originals(examples, split, originals) == 0


def test_duplicates_are_divided_when_the_test_repeats_training_rows():
    population = make_noise_rows(200, 0)
    originals = np.random.default_rng(0).integers(200, size=600)
    rows = population.iloc[originals].reset_index(drop=True)
    examples, split = split_task(train=rows[:400], test=rows[400:].drop(columns="y"))
    assert count_divided_originals(examples, split, originals) > 80


def test_coincidental_duplicates_are_divided_without_a_test():
    rows = pd.DataFrame(np.random.default_rng(0).integers(12, size=(600, 2)), columns=["a", "b"])
    examples, split = split_task(train=rows.assign(y=(rows["a"] + rows["b"]) % 2))
    assert count_divided_originals(examples, split, (12 * rows["a"] + rows["b"]).to_numpy()) > 80


def test_small_table_holds_out_half_of_its_rows():
    assert split_task(train=make_noise_rows(32, 0))[1].audit.sum() == 16


@pytest.mark.parametrize("seed", range(6))
def test_held_out_rows_include_a_rare_class(seed):
    rows = make_noise_rows(400 + seed, seed)
    examples, split = split_task(train=rows.assign(y=rows.index < 2))
    assert len(np.unique(examples.target[split.audit])) == 2
