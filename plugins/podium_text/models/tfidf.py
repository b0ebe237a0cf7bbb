"""The "tfidf" model."""

from collections.abc import Sequence
from typing import override

from podium.effort import Effort
from podium.examples import Examples
from podium.features import Feature
from podium.models import Data, Knob, Model, Recipe, Settings, Trained
from podium.settings import NonNegativeInt, PositiveFloat, PositiveInt, SettingTypes
from podium_text.text_columns import TERM_SCORE_TAG, find_text_columns


class TfidfLinear(Model):
    """Ridge or logistic regression on the TF-IDF of words and character n-grams, and the ordinary features.

    The setting `emphasis` scales the terms, which weakens their penalty. `ramps` is the number of
    piecewise-linear basis functions per numeric feature, and `iterations` limits L-BFGS. Without validation
    rows, the strongest L2 penalty is divided by about `rounds`.
    """

    needs = "text"
    defaults: Settings = {"emphasis": 8.0, "ramps": 3, "iterations": 20}
    setting_types: SettingTypes = {
        "emphasis": PositiveFloat,
        "ramps": NonNegativeInt,
        "iterations": PositiveInt,
        "rounds": PositiveInt,
    }
    knobs = (Knob("emphasis", (2.0, 4.0, 8.0, 16.0, 32.0)), Knob("ramps", (0, 3, 6)))

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        return None if find_text_columns(examples) else "no column is text"

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe(rank=3, share=0.15)]

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        return TERM_SCORE_TAG not in feature.tags

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        from podium_text.models.tfidf_solver import fit_term_regression

        return fit_term_regression(train, valid, settings, effort)
