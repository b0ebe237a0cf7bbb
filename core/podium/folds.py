"""The interface of validators, which split examples into folds."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from podium.arrays import Array
from podium.examples import Examples, Fold

__all__ = ["Fold", "Validator"]


class Validator(ABC):
    """A cross-validation scheme, registered with `podium_validators`.

    The task's `validator` key selects one. By default, the one with the highest `suitability` is used. The
    task's `validator_settings` are passed to the constructor, and checked against its annotations.

    Attributes:
        forward: Whether each fold validates on later rows than it trains on, oldest fold first. The selected
            models are then refitted on all rows.
        forward_per_group: With `forward`, whether that order holds only within each `Examples.group`.
    """

    forward = False
    forward_per_group = False

    def suitability(self, examples: Examples) -> int:
        """Return the priority for `examples`: 0 to run only when named. Built-in validators give 1 to 5."""
        return 0

    def list_columns(self) -> Sequence[str]:
        """Return the columns of `train` that `split` reads from `Examples.training_only`.

        They are never features, so the test rows need not have them.
        """
        return ()

    def find_leaking_rows(self, examples: Examples, valid: Array) -> Array:
        """Find the examples that must not train a fold. The engine applies it to the task's `extra_train`.

        The engine itself excludes the extra rows that duplicate a validation row, share its group or query,
        or lie in a period that the fold does not train on.

        Args:
            examples: All N examples, including the extra rows.
            valid: The indices of the fold's validation rows.

        Returns:
            A boolean mask of shape [N].
        """
        return np.zeros(len(examples), bool)

    def make_holdout(self, examples: Examples, rng: np.random.Generator) -> Fold | None:
        """Return one fold that replaces those of `split` where the budget is too short to train on them all.

        Args:
            examples: The training examples.
            rng: The only allowed source of randomness.

        Returns:
            The fold, or None to keep the folds of `split`. Unless the validator is `forward`, the models
            are not refitted, so the fold should train on most of the examples.
        """
        return None

    @abstractmethod
    def split(self, examples: Examples, rng: np.random.Generator) -> Iterable[Fold]:
        """Split the examples.

        Args:
            examples: The training examples. `examples.task.folds` is the requested fold count, or None.
            rng: The only allowed source of randomness.

        Returns:
            The folds. In each, `train` and `valid` are non-empty and disjoint.

        Raises:
            InputError: The scheme does not apply to these examples.
        """
