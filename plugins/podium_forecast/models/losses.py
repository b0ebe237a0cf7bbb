"""The SMAPE loss, which on a logarithmic scale is 2 tanh(|error| / 2).

It saturates, so large errors have smaller gradients than under absolute error. That moves forecasts from the
median towards the mode, which improves SMAPE on heavy-tailed series.
"""

from dataclasses import replace
from typing import Literal

import numpy as np

from podium.arrays import Array
from podium.examples import Examples
from podium.models import Data, Settings
from podium_forecast.examples import ForecastExamples
from podium_forecast.features.columns import SCALE
from podium_models.losses import resolve_loss
from podium_models.preprocessing.scaling import normalize_weights

SMAPE = "smape"
ForecastLoss = Literal["l2", "l1", "huber", "smape"]
ForecastBoostingLoss = Literal[ForecastLoss, "poisson", "tweedie"]


def resolve_forecast_loss(examples: Examples, settings: Settings) -> str:
    """Return the setting "loss" of `settings`, or the loss that matches the metric of `examples`.

    "smape" becomes "l1" unless the metric is SMAPE and all targets are on a logarithmic scale.
    """
    assert isinstance(examples, ForecastExamples)
    transforms = examples.config.target_transforms
    supports_smape = examples.metric.name == SMAPE and not any(transform.power for transform in transforms)
    name = settings.get("loss")
    if supports_smape and name in (None, SMAPE):
        return SMAPE
    return resolve_loss(examples, "l1" if name == SMAPE else name)


def get_half_scales(data: Data) -> Array:
    """Return [N] factors that convert errors in `data`'s scaled target to half their logarithmic errors."""
    return data.examples.columns[SCALE][data.rows] / 2


def apply_label_weights(data: Data, settings: Settings) -> Data:
    """Divide the weights of `data` by the label to the power of the setting "label_weights".

    At power 1 the weighted median minimizes MAPE. Without the setting, `data` is unchanged.
    """
    if not (power := settings.get("label_weights")):
        return data
    assert isinstance(data.examples, ForecastExamples)
    truth = data.examples.truth[data.rows]
    baseline = abs(data.examples.restored(data.rows, np.zeros(len(truth))))
    ratio = ((baseline + 1e-12) / (abs(truth) + 1e-12)).clip(1 / 3, 3)
    return replace(data, weight=normalize_weights(data) * ratio**power)


def smape(errors: Array, half_scale: Array) -> Array:
    """Return [N] losses for [N] scaled `errors` and their `half_scale`. Near 0 they equal |error|."""
    return np.tanh(abs(errors) * half_scale) / half_scale


def compute_smape_gradient(errors: Array, half_scale: Array) -> Array:
    """Return the magnitude of the gradient of `smape`: [N] values that fall from 1 to 0 as `errors` grow."""
    return 1 - np.tanh(errors * half_scale) ** 2
