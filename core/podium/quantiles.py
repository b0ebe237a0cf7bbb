"""The interface of the model family that converts an ensemble's residuals to quantiles."""

from abc import ABC, abstractmethod

from podium.effort import Effort
from podium.models import Data, Trained


class QuantileLearner(ABC):
    """A capability of a `Model`. A task with `quantiles` uses the first registered model that has it.

    Both methods return their best model so far by the deadline. Its predictions have shape [N, 1].
    """

    @abstractmethod
    def fit_scale(self, train: Data, valid: Data, effort: Effort) -> Trained:
        """Fit the conditional mean of a positive target, with predictions that are always positive.

        Args:
            train: The training data. `y` holds the magnitudes of residuals.
            valid: The data for early stopping.
            effort: The deadline, thread count and seed.
        """

    @abstractmethod
    def fit_quantile(self, train: Data, valid: Data, level: float, effort: Effort) -> Trained:
        """Fit a conditional quantile by minimizing the pinball loss.

        Args:
            train: The training data. `y` holds standardized residuals.
            valid: The data for early stopping.
            level: The quantile level, in (0, 1).
            effort: The deadline, thread count and seed.
        """
