"""The training loop for any `nn.Module`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from podium.arrays import Array
from podium.effort import Effort
from podium.models import Settings
from podium_deep.optimizers import create_optimizer
from podium_models.neural.schedule import StepSchedule, count_batches, shuffle_batches


@dataclass(frozen=True)
class Plan:
    """The hyperparameters of `train_module`, whose optimizer is Adam.

    Attributes:
        epochs: The maximum number of epochs. The deadline may reduce it.
        batch_size: Rows per step. None trains on the full batch.
        rate: The peak learning rate.
        decay: The weight decay.
        decoupled: True for AdamW's decay, False for an L2 penalty in the gradient.
        betas: Adam's decay rates of the first and second moments.
        schedule: The learning rate schedule. "cosine" starts with a short warm-up. "coslog4" has four
            cycles, each twice as long as the last, and the weight decay then follows `compute_flat_cosine`.
        clip: The maximum gradient norm.
        patience: Validations without improvement before training stops.
        checks: Validations per epoch.
        rounds: A refit's length in validation intervals, from `TrainingResult.rounds`. It replaces `epochs`.
    """

    epochs: int = 30
    batch_size: int | None = 256
    rate: float = 2e-3
    decay: float = 0.0
    decoupled: bool = True
    betas: tuple[float, float] = (0.9, 0.99)
    schedule: Literal["cosine", "constant", "coslog4"] = "cosine"
    clip: float | None = None
    patience: int = 8
    checks: int = 1
    rounds: int | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> Plan:
        """Return the plan given by the keys of `settings` that name its fields. Other keys are ignored."""
        return cls(**{field.name: settings[field.name] for field in fields(cls) if field.name in settings})

    def compute_factors(self, steps: StepSchedule) -> tuple[float, float]:
        """Return the multipliers of the learning rate and of the weight decay for the next of `steps`."""
        if self.schedule == "coslog4":
            cycle_count = math.log2(1 + 15 * steps.progress)
            return math.sin(math.pi * cycle_count) ** 2, compute_flat_cosine(steps.progress)
        return steps.learning_rate_factor if self.schedule == "cosine" else 1, 1


def compute_flat_cosine(progress: float) -> float:
    """Return 1 until `progress` is 0.5, and then a half cosine that reaches 0 when `progress` is 1."""
    return math.sin(math.pi * max(progress, 0.5)) ** 2


@dataclass(frozen=True)
class TrainingResult:
    """The checkpoint that `train_module` kept.

    Attributes:
        rounds: The validation intervals (by default, epochs) that led to it.
        error: Its validation error, or infinity without validation.
    """

    rounds: int
    error: float


def get_device() -> torch.device:
    """Return the CUDA device if one is available, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def to_tensor(values: Array) -> Tensor:
    """Return a copy of `values`, which may be read-only, on the training device. Floats become float32."""
    dtype = np.float32 if values.dtype.kind == "f" else values.dtype
    return torch.from_numpy(np.array(values, dtype, order="C")).to(get_device(), non_blocking=True)


@contextmanager
def use_seed(effort: Effort) -> Iterator[None]:
    """Set PyTorch's seed and thread count from `effort`, and restore both on exit. Build modules in it."""
    previous_thread_count = torch.get_num_threads()
    with (
        torch.random.fork_rng(devices=range(torch.cuda.device_count())),
        # cuDNN's default, TensorFloat-32, has a 10-bit mantissa, so the export would not match its results.
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
    ):
        torch.default_generator.manual_seed(effort.seed)
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(effort.seed)
        torch.set_num_threads(effort.threads)
        try:
            yield
        finally:
            torch.set_num_threads(previous_thread_count)


@contextmanager
def _flush_denormals() -> Iterator[None]:
    """Treat denormal floats as zero. Unused weights and moments decay to them, and CPUs are slow on them."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class _BestCheckpoint:
    """Keeps the weights with the lowest validation error so far."""

    def __init__(self, module: nn.Module, validate: Callable[[], float] | None) -> None:
        self._module = module
        self._validate = validate
        self._validation_count = 0
        self._result = TrainingResult(0, math.inf)
        self._weights: dict[str, Tensor] | None = None

    @property
    def rounds_without_improvement(self) -> int:
        return self._validation_count - self._result.rounds

    def save_if_best(self) -> None:
        self._validation_count += 1
        if self._validate is None:
            self._result = TrainingResult(self._validation_count, math.inf)
            return
        self._module.eval()
        with torch.no_grad():
            error = float(self._validate())
        self._module.train()
        if error < self._result.error:
            self._result = TrainingResult(self._validation_count, error)
            self._weights = {name: value.clone() for name, value in self._module.state_dict().items()}

    def restore_weights(self) -> TrainingResult:
        if self._weights is not None:
            self._module.load_state_dict(self._weights)
        self._module.eval()
        return TrainingResult(max(self._result.rounds, 1), self._result.error)


def train_module(
    module: nn.Module,
    loss: Callable[[Tensor], Tensor],
    rows: int,
    plan: Plan,
    effort: Effort,
    *,
    validate: Callable[[], float] | None = None,
    groups: Array | None = None,
    parameters: Sequence[dict[str, Any]] | None = None,
    after_step: Callable[[float], None] | None = None,
) -> TrainingResult:
    """Train until the plan ends, early stopping triggers or the deadline nears.

    Args:
        module: Trained in place, and left with its best weights, in eval mode.
        loss: Maps a batch's row indices, int64 [B], to its scalar loss.
        rows: The number of training rows, N.
        plan: The hyperparameters.
        effort: Gives the deadline, seed and thread count.
        validate: Returns an error, where lower is better. It is called in eval mode, without gradients.
        groups: A key per row, [N]. Adjacent rows with the same key stay in one batch.
        parameters: Parameter groups: dicts with "params", and optionally "rate" and "decay". A group of
            matrices may have an "optimizer", "muon" or "soap", and "orthogonal" true also selects Muon. The
            default is one group of all parameters.
        after_step: Called after each step with the progress, from 0 to 1.

    Returns:
        The length of training and the validation error of the weights that were kept.
    """
    module.to(get_device()).train()
    defaults: dict[str, Any] = {name: getattr(plan, name) for name in ("rate", "decay", "betas", "decoupled")}
    optimizers = [
        create_optimizer(**defaults | group) for group in parameters or [{"params": module.parameters()}]
    ]
    trained = [parameter for optimizer in optimizers for parameter in optimizer.parameters]
    checkpoint = _BestCheckpoint(module, validate)
    rng = np.random.default_rng(effort.seed)
    batch_count = count_batches(rows, plan.batch_size)
    batches = shuffle_batches(rows, batch_count, rng, groups)
    validation_interval = math.ceil(len(batches) / plan.checks)
    step_count = plan.rounds * validation_interval if plan.rounds else plan.epochs * len(batches)
    schedule = StepSchedule(step_count, effort)
    with use_seed(effort), _flush_denormals():
        while not schedule.is_finished and checkpoint.rounds_without_improvement < plan.patience:
            batches = batches or shuffle_batches(rows, batch_count, rng, groups)
            for parameter in trained:
                parameter.grad = None
            loss(to_tensor(batches.pop())).backward()
            with torch.no_grad():
                if plan.clip:
                    nn.utils.clip_grad_norm_(trained, plan.clip)
                for optimizer in optimizers:
                    optimizer.step(*plan.compute_factors(schedule))
            schedule.record_step()
            if after_step:
                after_step(schedule.progress)
            if schedule.step_count % validation_interval == 0 or schedule.is_finished:
                checkpoint.save_if_best()
    return checkpoint.restore_weights()
