"""The interface of blend methods, which weight the members of an ensemble."""

from typing import Protocol

import numpy as np

from podium.arrays import Array
from podium.errors import InputError
from podium.examples import ScoreFunction
from podium.registry import Registry


class BlendMethod(Protocol):
    """Fits the weights of a weighted mean. Register it with `podium_blends`, and select it with `blend`."""

    def fit_weights(self, predictions: Array, target: Array, loss: ScoreFunction) -> Array:
        """Compute the members' weights.

        Args:
            predictions: [M, N, width] out-of-fold probabilities or values of M members.
            target: [N] class indices, or values on the scale of `predictions`.
            loss: Maps blended predictions [N, width] to the run's objective. Lower is better.

        Returns:
            [M] non-negative weights, which the engine scales to sum to 1. A member with weight 0 is left out.
        """


def fit_plugin_weights(
    name: str, registry: Registry, predictions: Array, target: Array, loss: ScoreFunction
) -> Array:
    """Run a registered blend method, and validate its result.

    Args:
        name: The method's registered name.
        registry: The plugins of the run.
        predictions: See `BlendMethod.fit_weights`.
        target: See `BlendMethod.fit_weights`.
        loss: See `BlendMethod.fit_weights`.

    Returns:
        [M] weights that sum to 1.

    Raises:
        InputError: The method raises, or returns invalid weights.
    """
    subject = registry.describe("blends", name)
    try:
        weights = np.asarray(registry.get("blends", name).fit_weights(predictions, target, loss), np.float64)
    except Exception as error:
        raise InputError(f"{subject} raised {error!r}. Fix it, or choose another `blend`.") from error
    if weights.shape != predictions.shape[:1] or not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
        raise InputError(
            f"{subject} returned the weights {weights}, expected {len(predictions)} finite, non-negative "
            "numbers that are not all 0. Fix it, or choose another `blend`."
        )
    return weights / weights.sum()
