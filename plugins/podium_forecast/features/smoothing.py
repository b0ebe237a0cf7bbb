"""Forecasts by exponential smoothing and Theta, which are fitted to the history at each origin."""

import numpy as np

from podium.arrays import Array
from podium.expressions import Column, evaluate
from podium_forecast.data.box_cox import BoxCox
from podium_forecast.data.config import ForecastConfig

POWERS = (1.0, 0.5, 0.0)
"""The Box-Cox powers at which each method is fitted. At 0, its trend and season are multiplicative."""
MIN_STEPS = 120
MIN_CYCLES = 12
"""The fits read the last `MIN_STEPS` steps or `MIN_CYCLES` cycles, whichever is longer."""


def format_feature_name(method: str, power: float) -> str:
    """Return the name of the forecast of `method` at the Box-Cox `power`.

    >>> format_feature_name("theta", 0.0)
    'theta_power_0'
    """
    return f"{method}_power_{power:g}"


def compute_smoothing_forecasts(
    history: Array, config: ForecastConfig, indices: Array, leads: Array
) -> Array:
    """Fit each of `SMOOTHING_METHODS` at each of `POWERS`.

    Args:
        history: [targets, origins, steps] The transformed targets, with NaN for gaps.
        config: Gives the season and the targets' transforms.
        indices: [rows] Each row's origin.
        leads: [rows] Each row's lead, from 0.

    Returns:
        [powers, methods, targets, rows] Transformed forecasts; NaN for a history without observations.
    """
    recent = history[..., -max(MIN_STEPS, MIN_CYCLES * config.season) :]
    forecasts = [
        _forecast_target(values, box_cox, config, indices, leads)
        for values, box_cox in zip(recent, config.target_transforms, strict=True)
    ]
    return np.stack(forecasts, axis=2)


def _forecast_target(
    history: Array, box_cox: BoxCox, config: ForecastConfig, indices: Array, leads: Array
) -> Array:
    """Return [powers, methods, rows] forecasts on the scale of `box_cox`, which `history` also has."""
    from podium_forecast.features import smoothing_kernels as kernels

    values = np.where(np.isnan(history), np.nan, _invert_transform(box_cox, history))
    # A history that reaches 0 has no logarithm, so all powers forecast it untransformed.
    is_positive = ~(values <= 0).any(axis=1)
    forecasts = []
    for power in POWERS:
        transform = BoxCox(power=power, is_signed=True)
        inputs = values.copy()
        inputs[is_positive] = transform.transform(values[is_positive])
        states = kernels.fit_states(
            inputs, config.season, kernels.ETS_OPTIONS[config.ets_fit], kernels.THETA_RATES
        )
        outputs = kernels.forecast_states(states, indices, leads)
        is_inverted = is_positive[indices] & ~np.isnan(outputs)
        forecasts.append(np.where(is_inverted, _invert_transform(transform, outputs), outputs))
    return box_cox.transform(np.array(forecasts))


def _invert_transform(box_cox: BoxCox, values: Array) -> Array:
    return evaluate(box_cox.inverse_transform(Column("x")), {"x": values})
