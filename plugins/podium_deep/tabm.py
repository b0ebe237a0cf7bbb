"""TabM (Gorishniy et al., 2025): an ensemble of MLPs that share most of their weights."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, override

from podium.examples import Examples
from podium.models import Data, Knob, Recipe, Settings
from podium.settings import PositiveInt, SettingTypes
from podium_deep.tabular import TabularNetwork
from podium_models.heuristics import BALANCE_KNOB, POWER_KNOB, suggest_training_settings
from podium_models.preprocessing.scaling import Preprocessor

if TYPE_CHECKING:
    from torch import nn


class TabM(TabularNetwork):
    """The "tabm" model, whose module is `TabMModule`."""

    defaults: Settings = {
        **TabularNetwork.defaults,
        "members": 4,
        "ramps": 12,
        "embedding_size": 6,
        "one_hot_levels": 32,
        "rate": 0.03,
        "decay": 0.1,
    }
    setting_types: SettingTypes = {
        **TabularNetwork.setting_types,
        "depth": PositiveInt,
        "members": PositiveInt,
        "ramps": PositiveInt,
        "embedding_size": PositiveInt,
    }
    knobs = (
        Knob("ramps", (4, 12, 24, 48)),
        Knob("decay", (0.03, 0.1, 0.3, 1.0)),
        Knob("epochs", (4, 8, 16, 24, 40, 64, 128)),
        Knob("dropout", (0.0, 0.1, 0.25)),
        Knob("rate", (0.003, 0.01, 0.03)),
        Knob("members", (4, 8, 16, 32)),
        Knob("depth", (1, 2, 3)),
        Knob("width", (64, 128, 256, 512)),
        Knob("embedding_size", (4, 6, 16)),
        BALANCE_KNOB,
        POWER_KNOB,
    )
    scale_factors: Mapping[str, float] = {"epochs": 1.5, "members": 2}

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        large = {"members": 16, "width": 256, "depth": 3, "ramps": 48, "embedding_size": 16}
        return [
            Recipe(suggest_training_settings(examples, 2), 64, 0.25),
            Recipe(suggest_training_settings(examples, 4) | large | {"dropout": 0.1, "rate": 0.01}, 130, 0.3),
        ]

    @override
    def build_module(self, preprocessor: Preprocessor, train: Data, settings: Settings) -> nn.Module:
        from podium_deep.tabm_module import TabMModule

        return TabMModule(preprocessor, train, settings)
