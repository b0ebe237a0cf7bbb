"""What the "realmlp" and "tabm" models share. This module does not import PyTorch."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, override

from podium.effort import Effort
from podium.examples import Examples
from podium.models import Data, Model, Settings, Trained
from podium.settings import DropoutRate, NonNegativeInt, PositiveInt, SettingTypes
from podium_deep.settings import NETWORK_LOSSES, NETWORK_SETTING_TYPES
from podium_models.heuristics import check_row_limit
from podium_models.losses import resolve_loss
from podium_models.neural.optimizers import OptimizerName
from podium_models.preprocessing.scaling import Preprocessor

if TYPE_CHECKING:
    from torch import nn


class TabularNetwork(Model):
    """A model that trains a `Network` on the feature matrix. A subclass builds the module."""

    requires: Mapping[str, str] = {"torch": "deep"}
    defaults: Settings = {
        "width": 128,
        "depth": 2,
        "one_hot_levels": 0,
        "code_size": 6,
        "min_count": 10,
        "masking": 0.01,
        "code_masking": 0.1,
        "dropout": 0.0,
        "optimizer": "soap",
        "epochs": 24,
        "batch_size": 512,
        # The error can stall until the learning rate has decayed, so a long schedule must not stop early.
        "patience": 256,
    }
    setting_types: SettingTypes = {
        **NETWORK_SETTING_TYPES,
        "width": PositiveInt,
        "one_hot_levels": NonNegativeInt,
        "code_size": PositiveInt,
        "masking": DropoutRate,
        "code_masking": DropoutRate,
        "dropout": DropoutRate,
        "optimizer": OptimizerName,
    }

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        return check_row_limit(examples, 500_000)

    @override
    def check_settings(self, settings: Settings, examples: Examples) -> None:
        resolve_loss(examples, settings.get("loss"), NETWORK_LOSSES)

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        from podium_deep.network import Network

        return Network(
            lambda preprocessor: self.build_module(preprocessor, train, settings),
            train,
            valid,
            settings,
            effort,
        )

    @abstractmethod
    def build_module(self, preprocessor: Preprocessor, train: Data, settings: Settings) -> nn.Module:
        """Return the untrained module for the features of `preprocessor` and the targets of `train`."""
