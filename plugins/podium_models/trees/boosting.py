"""The base class, early stopping and learning rate of the gradient boosting models."""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Literal, override

from podium.effort import Effort
from podium.examples import Examples
from podium.features import Feature
from podium.models import Data, Model, Settings, Trained

if TYPE_CHECKING:
    from podium_models.trees.dask_arrays import DaskCluster

MAX_PILOT_ROWS = 200_000
MAX_ROUNDS = 6000
DEFAULT_ROUNDS = 200
"""The round count of a fit without early stopping."""
EXPLICIT_LOSSES = ("rank",)
"""Losses that are used only when a recipe or the task names them."""
BoostingLoss = Literal["l2", "l1", "huber", "quantile", "poisson", "tweedie", "logloss", "rank"]
MIN_RELATIVE_IMPROVEMENT = 2e-4
"""A fraction of the total improvement so far. On separable classes, the log loss never stops decreasing."""


class BoostingModel(Model):
    """A boosting library that trains in one process, or across `Effort.cluster`."""

    distributes = True
    is_additive = True
    supports_monotone = True

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        settings = self.normalize_settings(settings)
        if effort.cluster is None or not self.can_distribute(train, settings):
            return self.fit_local(train, valid, settings, effort)
        from podium_models.trees.dask_arrays import connect_cluster

        with connect_cluster(effort.cluster) as cluster:
            # Distributed training cannot check the deadline, so a local pilot fit sets its round count.
            sample = train.take(slice(None, None, len(train.y) // MAX_PILOT_ROWS + 1))
            row_ratio = len(train.y) / len(sample.y)
            start_time = effort.now()
            pilot_rounds = self.fit_local(sample, valid, settings, effort.share(0.3)).rounds or 1

            def select_round_count() -> int:
                rounds_per_second = pilot_rounds / (effort.now() - start_time)
                max_rounds = 0.5 * effort.remaining * rounds_per_second * len(cluster.workers) / row_ratio
                return max(1, int(min(settings.get("rounds") or pilot_rounds * row_ratio**0.5, max_rounds)))

            round_count = effort.decide("distributed_round_count", select_round_count)
            return self.fit_distributed(cluster, train, round_count, settings, effort)

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        # The order of a cross's codes is arbitrary, so trees take only its statistics.
        return not (feature.levels and "autocross" in feature.tags)

    @abstractmethod
    def can_distribute(self, train: Data, settings: Settings) -> bool:
        """Return whether `fit_distributed` supports `settings` on `train`. It would split ranking queries."""

    @abstractmethod
    def fit_local(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        """Train in this process. It takes the arguments of `fit`, with `settings` normalized."""

    @abstractmethod
    def fit_distributed(
        self, cluster: DaskCluster, train: Data, round_count: int, settings: Settings, effort: Effort
    ) -> Trained:
        """Train with the library's Dask interface.

        Args:
            cluster: The connected cluster.
            train: The training rows.
            round_count: The exact number of rounds.
            settings: Normalized settings.
            effort: Gives the seed.

        Returns:
            A model that predicts in this process.
        """


class EarlyStopping:
    """Tracks the round with the lowest validation loss.

    Args:
        examples: With classes, an improvement must exceed `MIN_RELATIVE_IMPROVEMENT`.
        learning_rate: The default of `stopping_rounds` is inversely proportional to it.
        stopping_rounds: Rounds without improvement before training stops.

    Attributes:
        best_round: The best round, from 1, or 0 before any loss is recorded.
    """

    def __init__(self, examples: Examples, learning_rate: float, stopping_rounds: int | None = None) -> None:
        self.stopping_rounds = stopping_rounds or max(15, math.ceil(2.5 / learning_rate))
        self.best_round = 0
        self._min_improvement = MIN_RELATIVE_IMPROVEMENT * bool(examples.classes)
        self._first_loss = 0.0
        self._min_loss = 0.0

    def record_loss(self, round_count: int, loss: float) -> None:
        """Record the validation `loss` after `round_count` rounds."""
        if not self.best_round:
            self._first_loss = loss
        elif not loss < self._min_loss - self._min_improvement * (self._first_loss - self._min_loss):
            return
        self.best_round = round_count
        self._min_loss = loss

    def has_stalled(self, round_count: int) -> bool:
        """Return whether `round_count` is at least `stopping_rounds` past the best round."""
        return round_count - self.best_round >= self.stopping_rounds


def suggest_learning_rate(examples: Examples) -> float:
    """Return a learning rate in [0.03, 0.15] that grows with `examples`, so that a fit takes seconds."""
    return round(min(0.15, max(0.03, 0.06 * (len(examples) * examples.width / 30_000) ** 0.3)), 2)
