"""The interface through which plugins supply candidate features to the feature search."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from podium.effort import Effort
from podium.examples import Examples
from podium.expressions import Evaluator
from podium.features import Feature, Proposal

CROSS_FITTED = "cross_fitted"
"""The tag of a feature that each row computes without its own target, from other rows' targets.

Compared with other rows' values in the same category, it would leak that target. No feature is built on it.
"""


@dataclass(frozen=True)
class Round:
    """The state of the feature search at the start of one round.

    Attributes:
        examples: The examples, with the prepared columns of the features accepted so far.
        ranked: The current features by descending importance, without those tagged `CROSS_FITTED`.
        order: The round's number, from 1. Later rounds build on the features that earlier ones accepted.
        evaluate: Returns an expression's values for all examples, shape [N], and caches them.
        effort: The deadline, thread count and seed of the search.
    """

    examples: Examples
    ranked: Sequence[Feature]
    order: int
    evaluate: Evaluator
    effort: Effort


class Generator(ABC):
    """Proposes candidate features. The search screens one batch at a time, and frees rejected candidates.

    Attributes:
        is_deferred: Whether it runs only once, after all rounds, if they left half of the search's time. Set
            it for candidates that few tasks gain from.
    """

    is_deferred = False

    @abstractmethod
    def batches(self, round: Round) -> Iterator[Proposal]:
        """Lazily yield the candidates of one round.

        Args:
            round: The state of the search.

        Yields:
            Batches of up to about 100 features, most promising first. The search narrows a batch's steps
            to the columns that its accepted features read.
        """
