"""Trains the forecasting networks, with the SMAPE loss and with batches whose examples share sequences."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from podium.effort import Effort
from podium.models import Data, Settings
from podium_deep.losses import Loss
from podium_deep.network import BatchLoss, Network
from podium_deep.training import to_tensor
from podium_forecast.features.columns import ORIGIN, POSITION, SEQUENCES
from podium_forecast.models.losses import SMAPE, apply_label_weights, get_half_scales, resolve_forecast_loss
from podium_models.preprocessing.scaling import Preprocessor, normalize_weights


def train_network(
    module_type: Callable[[Preprocessor, Data, Settings], nn.Module],
    train: Data,
    valid: Data | None,
    settings: Settings,
    effort: Effort,
    *,
    with_sequences: bool,
) -> Network:
    """Build and train a module.

    Args:
        module_type: Builds the module from the preprocessor, `train` and `settings`.
        train: The training examples.
        valid: The examples for early stopping, if any.
        settings: The module's and the trainer's settings, "loss", "label_weights" and "limit".
        effort: The deadline, threads and seed.
        with_sequences: Whether the module also takes `ORIGIN`, `POSITION` and the `SEQUENCES`.
    """
    sequence_options: dict[str, Any] = {}
    if with_sequences:
        sequence_options = {
            "columns": (ORIGIN, POSITION, *SEQUENCES),
            "batch": _select_sequence_batch,
            "groups": train.examples.columns[ORIGIN][train.rows],
        }
    return Network(
        lambda preprocessor: module_type(preprocessor, train, settings),
        apply_label_weights(train, settings),
        valid,
        settings,
        effort,
        loss=partial(_build_loss, resolve_forecast_loss(train.examples, settings)),
        max_standard_score=settings["limit"],
        **sequence_options,
    )


def _select_sequence_batch(inputs: Sequence[Tensor], indices: Tensor) -> list[Tensor]:
    """Return the module's inputs for the examples at `indices`, with each origin's sequences once."""
    numbers, codes, origin, position, *sequences = inputs
    used_origins, origin_indices = origin[indices].unique(return_inverse=True)
    used_sequences = [values[used_origins] for values in sequences]
    return [numbers[indices], codes[indices], origin_indices, position[indices], *used_sequences]


def _build_loss(name: str, data: Data) -> BatchLoss:
    target = to_tensor(data.y)
    weight = to_tensor(normalize_weights(data))
    if name != SMAPE:
        loss = Loss.following(data.examples, name)
        return lambda outputs, indices: loss(outputs, target[indices], weight[indices])
    half_scale = to_tensor(get_half_scales(data))

    def compute_smape(outputs: Tensor, indices: Tensor) -> Tensor:
        errors = (outputs[:, 0] - target[indices]).abs()
        return ((errors * half_scale[indices]).tanh() / half_scale[indices] * weight[indices]).mean()

    return compute_smape
