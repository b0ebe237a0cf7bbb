"""The "twin" model: a Siamese network for pair_steps of texts."""

from collections.abc import Mapping, Sequence
from typing import override

from podium.effort import Effort
from podium.examples import Examples
from podium.models import Data, Knob, Model, Recipe, Settings, Trained
from podium.settings import DropoutRate, PositiveInt, SettingTypes
from podium_deep.settings import NETWORK_SETTING_TYPES
from podium_models.heuristics import check_row_limit, suggest_training_settings
from podium_text.text_columns import SEQUENCE_COLUMNS, find_text_columns


class Siamese(Model):
    """A convolutional Siamese network over the words of each pair, combined with the ordinary features.

    Beside the settings of every network it has `word_size` (the embedding size), `filters`, `width` (of the
    hidden layer), `word_masking` (the fraction of words replaced by "unknown" in training) and `dropout`.
    """

    needs = "text"
    requires: Mapping[str, str] = {"torch": "deep"}
    defaults: Settings = {
        "word_size": 32,
        "filters": 32,
        "width": 96,
        "word_masking": 0.15,
        "dropout": 0.15,
        "rate": 0.005,
        "decay": 0.3,
        "checks": 2,
        "patience": 6,
    }
    setting_types: SettingTypes = {
        **NETWORK_SETTING_TYPES,
        "word_size": PositiveInt,
        "filters": PositiveInt,
        "width": PositiveInt,
        "word_masking": DropoutRate,
        "dropout": DropoutRate,
    }
    knobs = (
        Knob("word_masking", (0.05, 0.15, 0.3, 0.5)),
        Knob("rate", (0.002, 0.005, 0.01)),
        Knob("dropout", (0.0, 0.15, 0.3)),
        Knob("filters", (16, 32, 64)),
    )

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        if not any(text_columns.is_pair for text_columns in find_text_columns(examples)):
            return "the task has no `text_pairs`"
        return check_row_limit(examples, 1_000_000)

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        training_settings = suggest_training_settings(examples)
        return [Recipe(training_settings | {"epochs": max(2, training_settings["epochs"] // 3)}, 24, 0.25)]

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        from podium_deep.network import Network
        from podium_text.features.step import find_text_steps
        from podium_text.models.siamese_module import SiameseModule, fit_readout

        pair_steps = [step for step in find_text_steps(train.examples) if step.text_columns.is_pair]
        tables = [step.build_embedding_table(settings["word_size"]) for step in pair_steps]
        network = Network(
            lambda preprocessor: SiameseModule(preprocessor, tables, train.examples.width, settings),
            train,
            valid,
            settings,
            effort,
            columns=[
                name for step in pair_steps for name in step.text_columns.format_names(SEQUENCE_COLUMNS)
            ],
        )
        fit_readout(network, train)
        return network
