"""A run prunes trials that add nothing, but not on the evidence of one small fold."""

import sys

import cloudpickle
import numpy as np
import pandas as pd
import pytest

import podium
from podium.folds import Fold, Validator
from podium.models import Recipe
from podium.registry import get_installed_registry
from podium_models.linear import Linear

pytestmark = pytest.mark.slow

# Workers cannot import a test module.
cloudpickle.register_pickle_by_value(sys.modules[__name__])

FOLD_COUNT = 8
FOLD_ROWS = 1000


class SingleColumnModel(Linear):
    knobs = ()
    stacks = False

    def __init__(self, column, rank):
        self.column = column
        self.rank = rank

    def accepts(self, feature, settings):
        return feature.name == self.column

    def portfolio(self, examples):
        return [Recipe(rank=self.rank)]


class BlockValidator(Validator):
    def split(self, examples, rng):
        rows = np.arange(len(examples))
        return [Fold(np.setdiff1d(rows, block), block) for block in np.split(rows, FOLD_COUNT)]


class Plugin:
    @podium.hookimpl
    def podium_validators(self):
        return {"blocks": BlockValidator()}

    @podium.hookimpl
    def podium_models(self):
        return {
            "base": SingleColumnModel("a", 0),
            "noisy": SingleColumnModel("b", 5),
            "irrelevant": SingleColumnModel("c", 10),
        }


def test_pruning_keeps_a_model_with_one_bad_fold_and_drops_an_irrelevant_one(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(FOLD_COUNT * FOLD_ROWS, 3)), columns=["a", "b", "c"])
    effect = np.where(rows.index < FOLD_ROWS, -1, 1)
    rows["y"] = rows.a + effect * rows.b + rng.normal(size=len(rows))
    exclude = [*get_installed_registry().get_names("models"), "search", "autocross"]
    task = podium.Task(train=rows, target="y", metric="rmse", validator="blocks", exclude=exclude, stack=2)
    result = podium.run(task, 60, tmp_path, cores=1, plugins=[Plugin()], quiet=True)
    rows_by_model = {row.model: row for row in result.leaderboard}
    assert rows_by_model["noisy"].weight > 0.2 and rows_by_model["irrelevant"].status == "dropped"
