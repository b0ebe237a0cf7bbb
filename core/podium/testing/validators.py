"""The conformance checks of a validator."""

from contextlib import suppress
from functools import cached_property

import numpy as np

from podium.errors import InputError
from podium.folds import Fold
from podium.testing.fixture import TaskFixture, are_close, require_condition


class ValidatorUnderTest:
    """A validator on one task. Each `check_` method raises `ConformanceError` on a violation.

    Args:
        name: The validator's registered name.
        fixture: The task.
    """

    def __init__(self, name: str, fixture: TaskFixture) -> None:
        self.name = name
        self.examples = fixture.examples
        self.validator = fixture.registry.get("validators", name)

    def is_applicable(self) -> bool:
        """Return whether the validator produces folds for the task."""
        with suppress(InputError):
            return bool(self._folds)
        return False

    def check_held_out_rows(self) -> None:
        """Check that `train` and `valid` are disjoint and ascending in every fold."""
        for fold in self._folds:
            require_condition(
                not np.isin(fold.valid, fold.train).any(),
                f"{self.name} validates on rows that it trains on. Make `train` and `valid` disjoint.",
            )
            require_condition(
                all((np.diff(rows) > 0).all() for rows in (fold.train, fold.valid)),
                f"{self.name} returns unsorted or repeated indices. Return strictly ascending indices.",
            )

    def check_time_leakage(self) -> None:
        """Check that a `forward` validator trains on strictly earlier rows than it validates on."""
        time = self.examples.time
        if self.validator.forward and time is not None and not self.examples.task.time_per:
            require_condition(
                all(np.nanmax(time[fold.train]) < np.nanmin(time[fold.valid]) for fold in self._folds),
                f"{self.name} is `forward`, so it must train on strictly earlier rows. Keep ties together.",
            )

    def check_seed(self) -> None:
        """Check that the same seed gives the same folds."""
        valid, repeated = (
            np.concatenate([fold.valid for fold in folds]) for folds in (self._folds, self._split_examples())
        )
        require_condition(
            are_close(valid, repeated),
            f"{self.name} returns different folds for the same seed. Use only `rng` for randomness.",
        )

    @cached_property
    def _folds(self) -> list[Fold]:
        return self._split_examples()

    def _split_examples(self) -> list[Fold]:
        folds = self.validator.split(self.examples, np.random.default_rng(0))
        return [fold for fold in folds if len(fold.train) and len(fold.valid)]
