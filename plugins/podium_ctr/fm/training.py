"""Trains a factorisation machine on blocks of rows, from memory or from disk."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from threading import Lock
from typing import NamedTuple

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.errors import InputError
from podium.models import Settings
from podium_ctr.fm import kernels
from podium_ctr.fm.parameters import FMParameters
from podium_ctr.fm.vocabulary import Vocabulary


class Block(NamedTuple):
    """Encoded rows.

    Attributes:
        ids: Feature ids, int32 [N, S].
        values: Normalised values, float32 [N, S].
        labels: Targets and row weights, float32 [N, 2].
    """

    ids: Array
    values: Array
    labels: Array


type Blocks = Sequence[Callable[[], Block]]
"""Loaders of blocks, so that each thread holds only one block in memory."""


@dataclass(frozen=True)
class TrainingConfig:
    """Hyperparameters, named as the models' settings.

    Attributes:
        field_aware: Whether to train an FFM rather than an FM.
        size: k, the length of a vector.
        rate: The AdaGrad learning rate.
        penalty: The L2 penalty.
        spread: Vectors are initialised uniformly in [-spread, spread].
        epochs: The maximum number of epochs.
        patience: The number of epochs without improvement before early stopping.
        rounds: A fixed number of epochs, which replaces `epochs`.
    """

    field_aware: bool = True
    size: int = 4
    rate: float = 0.2
    penalty: float = 2e-5
    spread: float = 0.1
    epochs: int = 15
    patience: int = 2
    rounds: int | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> TrainingConfig:
        """Return the configuration in `settings`, ignoring other keys."""
        return cls(**{field.name: settings[field.name] for field in fields(cls) if field.name in settings})

    def __post_init__(self) -> None:
        if not 0 < self.size <= 128:
            raise InputError(f"size must be in [1, 128], got {self.size}. Change the setting.")
        if not (self.rate > 0 and self.penalty >= 0 and self.epochs > 0):
            raise InputError(
                f"Expected rate > 0, penalty >= 0 and epochs > 0, got rate={self.rate}, "
                f"penalty={self.penalty} and epochs={self.epochs}. Change the setting."
            )

    def get_row_width(self, field_count: int) -> int:
        """Return the floats per feature for `field_count` fields, padded to whole cache lines."""
        return (
            -(-self.size * (field_count if self.field_aware else 1) // kernels.CACHE_LINE)
            * kernels.CACHE_LINE
        )


class Trainer:
    """Holds weights and their AdaGrad sums, which threads update without locks (Hogwild).

    Args:
        vocabulary: The feature ids.
        config: The hyperparameters.
        intercept: The fixed constant term of the score.
        is_logistic: Whether the loss is log loss rather than squared error.
        effort: The deadline, thread count and seed.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        config: TrainingConfig,
        intercept: float,
        is_logistic: bool,
        effort: Effort,
    ) -> None:
        self.vocabulary = vocabulary
        self.config = config
        self.intercept = intercept
        self.is_logistic = is_logistic
        self.effort = effort
        self.rng = np.random.default_rng(effort.seed)
        self.field_count = vocabulary.field_count if config.field_aware else 1
        self.field_indices = vocabulary.field_indices * np.int16(config.field_aware)
        row_count = len(self.field_indices)
        width = config.get_row_width(vocabulary.field_count)
        used_width = self.field_count * config.size
        self.latent = _allocate_aligned(row_count, 2 * width)
        self.linear = np.zeros((row_count, 2), np.float32)
        self.latent[:, :used_width] = self.rng.random((row_count, used_width), np.float32)
        self.latent[:, :used_width] -= 0.5
        self.latent[:, :used_width] *= 2 * config.spread
        self.latent[:, width:] = self.linear[:, 1] = 1

    def fit(self, train: Blocks, valid: Blocks = ()) -> tuple[FMParameters, int]:
        """Train on `train`, with early stopping on `valid`.

        Returns:
            The parameters of the best epoch (without `valid`, the last), and that epoch's number from 1.
        """
        best = None
        best_epoch = 0
        best_loss = np.inf
        for epoch in range(1, (self.config.rounds or self.config.epochs) + 1):
            self.train_epoch(train)
            if not valid:
                best_epoch = epoch
            elif (loss := self.compute_loss(valid)) < best_loss:
                best = None  # Frees the old copy before the new one is allocated.
                best = self.copy_parameters()
                best_epoch = epoch
                best_loss = loss
            if self.effort.should_stop("fm_epoch") or epoch - best_epoch >= self.config.patience:
                break
        return best or self.copy_parameters(), best_epoch

    def train_epoch(self, blocks: Blocks) -> None:
        """Train on `blocks` once, in random order. After the deadline, all but the first are skipped."""

        def train_block(index: int, rng: np.random.Generator) -> None:
            with decision_lock:
                is_skipped = index != order[0] and self.effort.should_stop("fm_block")
            if not is_skipped:
                block = blocks[index]()
                self.run_block(block, rng.permutation(len(block.ids)), self.config.rate)

        order = self.rng.permutation(len(blocks))
        decision_lock = Lock()
        with ThreadPoolExecutor(self.effort.threads) as pool:
            list(pool.map(train_block, order, self.rng.spawn(len(blocks))))

    def compute_loss(self, blocks: Blocks) -> float:
        """Return the weighted mean log loss or squared error on `blocks`."""

        def sum_losses(load_block: Callable[[], Block]) -> tuple[float, float]:
            block = load_block()
            scores = self.run_block(block, np.arange(len(block.ids)), 0.0)
            y, weight = block.labels.T
            losses = np.logaddexp(0, scores) - y * scores if self.is_logistic else (scores - y) ** 2
            return (weight * losses).sum(), weight.sum()

        with ThreadPoolExecutor(self.effort.threads) as pool:
            total_loss, total_weight = np.sum(list(pool.map(sum_losses, blocks)), axis=0)
        return float(total_loss / (total_weight or 1))

    def run_block(self, block: Block, order: Array, rate: float) -> Array:
        """Update the weights on the rows `order` of `block` at learning `rate`, which may be 0.

        Returns:
            Each row's score [N] before its update.
        """
        scores = np.zeros(len(block.ids))
        tables = (self.field_indices, self.latent, self.linear)
        scalars = float(self.intercept), np.float32(rate), np.float32(self.config.penalty)
        kernels.score_and_update(
            *block,
            order,
            *tables,
            self.field_count,
            (0,) * self.config.size,
            *scalars,
            self.is_logistic,
            scores,
        )
        return scores

    def copy_parameters(self) -> FMParameters:
        """Return a copy of the current weights."""
        vectors = (
            self.latent[:, : self.field_count * self.config.size]
            .copy()
            .reshape(-1, self.field_count, self.config.size)
        )
        return FMParameters(self.vocabulary, vectors, self.linear[:, 0].copy(), self.intercept)


def _allocate_aligned(row_count: int, width: int) -> Array:
    """Return float32 zeros [row_count, width] that start on a cache line."""
    buffer = np.zeros(row_count * width + kernels.CACHE_LINE, np.float32)
    start = -buffer.ctypes.data // buffer.itemsize % kernels.CACHE_LINE
    return buffer[start : start + row_count * width].reshape(row_count, width)
