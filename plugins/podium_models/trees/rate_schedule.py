"""Raises a booster's learning rate where the deadline would otherwise stop it long before convergence."""

import math
import time
from functools import partial

from podium.effort import Effort

TYPICAL_RATE_SUM = 12.0
"""The sum of the rounds' learning rates at which most of a booster's gain is reached."""
MAX_LEARNING_RATE = 0.3
CHECKED_ROUNDS = (5, 20, 80)


class RateSchedule:
    """Chooses the learning rate from the measured time of a round. Create it before the first round.

    Args:
        nominal_rate: The settings' learning rate, which is the lower bound.
        nominal_rounds: The settings' round count, or None if early stopping decides it.
        effort: Gives the deadline, and records the choices. None keeps the nominal rate.

    Attributes:
        rate: The learning rate of the next round.
    """

    def __init__(self, nominal_rate: float, nominal_rounds: int | None, effort: Effort | None) -> None:
        self.rate = nominal_rate
        self._nominal_rate = nominal_rate
        self._target_rounds = nominal_rounds or TYPICAL_RATE_SUM / nominal_rate
        self._effort = effort
        self._progress = [0.0]
        self._start_time = time.perf_counter()

    def record_round(self) -> None:
        """Record a round at `rate`, and update `rate`."""
        self._progress.append(self._progress[-1] + self.rate / self._nominal_rate)
        if self._effort and len(self._progress) - 1 in CHECKED_ROUNDS:
            self.rate = self._effort.decide("learning_rate", partial(self._select_rate, self._effort))

    def count_nominal_rounds(self, round_count: int) -> int:
        """Return the rounds at the nominal rate that equal the first `round_count` rounds, for a refit."""
        return math.floor(self._progress[round_count] + 1e-9)

    def _select_rate(self, effort: Effort) -> float:
        round_seconds = (time.perf_counter() - self._start_time) / (len(self._progress) - 1)
        affordable_rounds = max(effort.remaining / round_seconds, 1)
        required_rate = self._nominal_rate * (self._target_rounds - self._progress[-1]) / affordable_rounds
        return max(self._nominal_rate, min(round(required_rate, 3), MAX_LEARNING_RATE))
