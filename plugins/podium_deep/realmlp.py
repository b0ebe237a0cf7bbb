"""RealMLP (Holzmueller et al., 2024): an MLP with periodic embeddings and learned input scales."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, override

from podium.examples import Examples
from podium.models import Data, Knob, Recipe, Settings
from podium.settings import NonNegativeInt, PositiveFloat, PositiveInt, SettingTypes
from podium_deep.tabular import TabularNetwork
from podium_models.heuristics import BALANCE_KNOB, POWER_KNOB, suggest_training_settings
from podium_models.library_parameters import can_rank
from podium_models.preprocessing.scaling import Preprocessor

if TYPE_CHECKING:
    from torch import nn


class RealMLP(TabularNetwork):
    """The "realmlp" model, whose module is `RealMLPModule`."""

    defaults: Settings = {
        **TabularNetwork.defaults,
        "waves": 16,
        "frequency": 0.25,
        "activation": "silu",
        "parametric": False,
        "ntk": False,
        "clip_output": False,
        "rate": 0.015,
        "decay": 0.5,
    }
    setting_types: SettingTypes = {
        **TabularNetwork.setting_types,
        "depth": NonNegativeInt,
        "waves": PositiveInt,
        "frequency": PositiveFloat,
        "activation": Literal["relu", "silu", "selu", "mish"],
        "parametric": bool,
        "ntk": bool,
        "clip_output": bool,
    }
    knobs = (
        Knob("frequency", (0.05, 0.1, 0.25, 0.7, 2.0)),
        Knob("decay", (0.05, 0.15, 0.5, 1.5)),
        Knob("epochs", (4, 8, 16, 24, 40, 64, 128, 256)),
        Knob("ntk", (False, True)),
        Knob("masking", (0.0, 0.01, 0.05)),
        Knob("dropout", (0.0, 0.1, 0.25)),
        Knob("rate", (0.005, 0.015, 0.03)),
        Knob("depth", (2, 3, 4)),
        Knob("width", (64, 128, 256)),
        Knob("activation", ("silu", "selu")),
        BALANCE_KNOB,
        POWER_KNOB,
    )
    scale_factors: Mapping[str, float] = {"epochs": 2.5}

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        # Each worker spends about three seconds importing PyTorch, so faster models rank first.
        short = suggest_training_settings(examples, 2)
        if can_rank(examples):
            return [Recipe(short | {"loss": "rank"}, 36, 0.25), Recipe(short, 75, 0.25)]
        long = suggest_training_settings(examples, 6)
        return [
            Recipe(short | {"ntk": True}, 24, 0.3),
            Recipe(long | {"depth": 3, "width": 256, "dropout": 0.1, "ntk": True}, 70, 0.3),
            Recipe(build_published_settings(examples), 85, 0.3),
        ]

    @override
    def build_module(self, preprocessor: Preprocessor, train: Data, settings: Settings) -> nn.Module:
        from podium_deep.realmlp_module import RealMLPModule

        return RealMLPModule(preprocessor, train, settings)


def build_published_settings(examples: Examples) -> Settings:
    """Return the paper's tuned defaults, RealMLP-TD, for the problem of `examples`."""
    is_regression = examples.problem == "regression"
    return {
        "width": 256,
        "depth": 3,
        "frequency": 0.1,
        "one_hot_levels": 8,
        "code_size": 8,
        "activation": "mish" if is_regression else "selu",
        "parametric": True,
        "ntk": True,
        "optimizer": "adam",
        "betas": [0.9, 0.95],
        "schedule": "coslog4",
        # "rate" is the paper's 0.2 or 0.04 divided by sqrt(256), and "decay" is its 0.02 times sqrt(256).
        "rate": 0.0125 if is_regression else 0.0025,
        "decay": 0.32,
        "dropout": 0.15,
        "epochs": 256,
        "batch_size": 256,
        # Smoothing biases probabilities, and clipping prevents a trend from extrapolating.
        "label_smoothing": 0.1 if examples.metric.takes == "label" else 0.0,
        "clip_output": examples.time is None,
    }
