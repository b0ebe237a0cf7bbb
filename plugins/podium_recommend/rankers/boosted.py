"""The base of the LightGBM rankers, and LambdaRank on user-item rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import override

from podium.effort import Effort
from podium.examples import Examples
from podium.models import Data, Knob, Recipe, Settings, Trained
from podium.settings import PositiveInt, SettingTypes
from podium_models.trees.lightgbm import LightGBM
from podium_models.trees.lightgbm_settings import LightGBMParameters
from podium_recommend.rankers.calibration import calibrate_ranker
from podium_recommend.rankers.queries import (
    explain_unsuitable,
    select_answered_queries,
    spread_answer_weights,
)

_OWN_SETTINGS = ("negatives", "trees", "aggregate", "links", "crosses")


class BoostedRanker(LightGBMParameters):
    """The base of the LightGBM rankers.

    It takes LightGBM's settings, "trees", and "negatives" (negative candidates per training query). There is
    no early stopping, because each tree adds latency for every candidate of a request.
    """

    libraries = ("lightgbm",)
    rounds_key = "trees"
    setting_types: SettingTypes = {"negatives": PositiveInt}
    defaults: Settings = {
        "trees": 120,
        "negatives": 30,
        "learning_rate": 0.08,
        "num_leaves": 24,
        "min_data_in_leaf": 100,
        "lambda_l2": 20.0,
        "feature_fraction": 0.4,
        "max_bin": 63,
    }
    knobs = (Knob("num_leaves", [8, 14, 24, 48]), Knob("learning_rate", [0.04, 0.08, 0.12]))

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        return explain_unsuitable(examples)

    def train_booster(self, data: Data, settings: Settings, effort: Effort) -> Trained:
        """Return LightGBM trained for `settings["trees"]` rounds.

        Args:
            data: The training rows.
            settings: The ranker's settings.
            effort: The deadline, threads and seed.
        """
        booster_settings = {name: value for name, value in settings.items() if name not in _OWN_SETTINGS}
        return LightGBM().fit(data, None, {**booster_settings, "rounds": settings["trees"]}, effort)


class LambdaRank(BoostedRanker):
    """LightGBM's LambdaRank objective on user-item rows."""

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe({}, 8, 0.3)]

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        data, query = select_answered_queries(train, settings["negatives"], effort.seed)
        # The loss compares a query's rows with one another, so they all take one weight.
        data = replace(data, weight=spread_answer_weights(data, query))
        return calibrate_ranker(self.train_booster(data, {**settings, "loss": "rank"}, effort), train)
