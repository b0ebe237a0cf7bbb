"""The interface of data checks, which warn of problems that make a score unreliable."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from podium.effort import Effort
from podium.examples import Examples
from podium.folds import Fold


class Check(Protocol):
    """A function registered with `podium_checks`."""

    def __call__(self, examples: Examples, folds: Sequence[Fold], effort: Effort) -> Iterator[str]:
        """Inspect the data. Every run calls every check, so keep it under a second, by sampling if needed.

        Args:
            examples: The training examples.
            folds: The run's folds.
            effort: The deadline, thread count and seed.

        Yields:
            One warning per problem, which states the problem, its size and the remedy.
        """
