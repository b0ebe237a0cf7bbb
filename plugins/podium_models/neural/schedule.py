"""Mini-batches, and a learning rate schedule that ends by the deadline."""

import math

import numpy as np

from podium.arrays import Array, concatenate_ranges
from podium.effort import Effort

WARMUP_FRACTION = 0.05
TRAINING_TIME_FRACTION = 0.93
"""The fraction of the remaining time that steps may use. The rest is for the final validation."""
REPLAN_TOLERANCE = 0.05
"""The step limit is kept while its estimate is within this fraction of the remaining steps, so that few
decisions are recorded. It must be below 1 - TRAINING_TIME_FRACTION."""


class StepSchedule:
    """Tracks training progress in steps, so that a distant deadline has no effect on the result.

    If the measured step time shows that the remaining steps will not fit, the schedule is shortened. The
    limit is recorded as the decision "step_limit".

    Args:
        max_steps: The planned number of steps.
        effort: Gives the deadline.

    Attributes:
        step_count: The steps taken so far.
        progress: The position in the schedule, from 0 to 1.
    """

    def __init__(self, max_steps: int, effort: Effort) -> None:
        self.step_count = 0
        self.progress = 0.0
        self._max_steps = max(max_steps, 1)
        self._step_limit = self._max_steps
        self._effort = effort
        self._first_step_end = 0.0

    @property
    def is_finished(self) -> bool:
        """Whether the last step has been taken."""
        return self.progress >= 1

    @property
    def learning_rate_factor(self) -> float:
        """A linear warm-up times a cosine decay, from 0 to 1."""
        warmup = min(1.0, (self.progress + 1 / self._max_steps) / WARMUP_FRACTION)
        return warmup * (1 + math.cos(math.pi * self.progress)) / 2

    def record_step(self) -> None:
        """Count one completed step, and update `progress`."""
        self.step_count += 1
        if self.step_count == 1:  # The first step includes setup costs, so it is not timed.
            self._first_step_end = self._effort.now()
        else:
            self._step_limit = self._effort.decide("step_limit", self._estimate_step_limit)
        remaining = self._step_limit - self.step_count
        self.progress = 1.0 if remaining < 1 else self.progress + (1 - self.progress) / (remaining + 1)

    def _estimate_step_limit(self) -> int:
        seconds_per_step = max(self._effort.now() - self._first_step_end, 1e-9) / (self.step_count - 1)
        affordable = TRAINING_TIME_FRACTION * self._effort.remaining / seconds_per_step
        planned = self._step_limit - self.step_count
        if affordable >= self._max_steps - self.step_count:
            return self._max_steps
        if abs(affordable - planned) <= REPLAN_TOLERANCE * planned:
            return self._step_limit
        return self.step_count + int(max(affordable, 0))


def count_batches(row_count: int, batch_size: int | None) -> int:
    """Return the number of batches of about `batch_size` in `row_count` rows. None means one full batch.

    >>> count_batches(1000, 256), count_batches(1000, None)
    (4, 1)
    """
    return max(1, round(row_count / batch_size)) if batch_size else 1


def shuffle_batches(
    row_count: int, batch_count: int, rng: np.random.Generator, groups: Array | None
) -> list[Array]:
    """Split one epoch into shuffled batches of similar size.

    Args:
        row_count: The number of rows, N.
        batch_count: The maximum number of batches.
        rng: Draws the order.
        groups: A key per row, [N]. Adjacent rows with the same key stay in one batch.

    Returns:
        The row indices of each batch.
    """
    if batch_count == 1:
        return [np.arange(row_count)]
    if groups is None:
        return np.array_split(rng.permutation(row_count), min(batch_count, row_count))
    starts = np.flatnonzero(np.append(True, groups[1:] != groups[:-1]))
    order = rng.permutation(len(starts))
    sizes = np.diff(starts, append=row_count)[order]
    offsets_by_batch = np.array_split(np.cumsum(sizes) - sizes, min(batch_count, len(sizes)))
    indices = concatenate_ranges(starts[order], sizes)
    return np.split(indices, [offsets[0] for offsets in offsets_by_batch[1:]])
