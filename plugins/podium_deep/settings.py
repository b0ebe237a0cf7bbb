"""The settings that networks share, for a model's `setting_types`. This module does not import PyTorch."""

from collections.abc import Sequence
from typing import Annotated, Literal, get_args

from pydantic import Field

from podium.settings import DropoutRate, NonNegativeFloat, PositiveFloat, PositiveInt, SettingTypes

NetworkLoss = Literal["l2", "l1", "huber", "logloss", "auc", "rank"]
NETWORK_LOSSES: Sequence[str] = get_args(NetworkLoss)

TRAINING_SETTING_TYPES: SettingTypes = {
    "epochs": PositiveInt,
    "batch_size": PositiveInt | None,
    "rate": PositiveFloat,
    "decay": NonNegativeFloat,
    "decoupled": bool,
    "betas": Annotated[Sequence[DropoutRate], Field(min_length=2, max_length=2)],
    "schedule": Literal["cosine", "constant", "coslog4"],
    "clip": NonNegativeFloat | None,
    "patience": PositiveInt,
    "checks": PositiveInt,
    "rounds": PositiveInt,
}
"""The fields of `training.Plan`."""

NETWORK_SETTING_TYPES: SettingTypes = {
    **TRAINING_SETTING_TYPES,
    "loss": NetworkLoss,
    "label_smoothing": DropoutRate,
    "min_count": PositiveInt,
}
"""The settings that `network.Network` reads."""
