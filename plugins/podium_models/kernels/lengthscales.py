"""Fits a kernel's per-column lengthscales by maximizing a Gaussian process's marginal likelihood."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, get_args

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.errors import InputError
from podium.models import Settings
from podium.settings import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, SettingTypes
from podium_models.kernels.components import KernelComponent
from podium_models.kernels.trainable import TrainableComponent, TrainableKernel
from podium_models.kernels.warp import Warp, WarpTrainer, list_warpable_columns
from podium_models.neural.schedule import StepSchedule

KernelShape = Literal["smooth", "rough", "both"]
MAX_ROWS = 20_000
MAX_COLUMNS = 256
"""With more columns, those most correlated with the target are kept."""
LIKELIHOOD_TIME_FRACTION = 0.5
"""The most of the time that the likelihood's steps take, if those of a warp follow."""
MAX_MIXED_COLUMNS = 100
"""Mixing fits a parameter for each pair of columns, so it needs few columns and many rows."""

KERNEL_SETTING_TYPES: SettingTypes = {
    "shape": KernelShape,
    "steps": NonNegativeInt,
    "mixing": NonNegativeFloat,
    "rate": PositiveFloat,
    "block_rows": PositiveInt,
}
"""The settings that `fit_kernel` reads."""


@dataclass(frozen=True)
class Kernel:
    """A fitted kernel.

    Attributes:
        components: The kernels to sum, longest lengthscale first.
        noise_variance: The variance that they leave unexplained, in the unit of their amplitudes.
        warp: Transforms the design matrix before the components read it.
    """

    components: list[KernelComponent]
    noise_variance: float
    warp: Warp | None = None


class _LikelihoodOptimizer:
    """Maximizes the likelihood of small blocks of rows, alternating random blocks and neighborhoods."""

    def __init__(self, matrix: Array, targets: Array, settings: Settings, rng: np.random.Generator) -> None:
        self._matrix = matrix
        self._squared_matrix = np.square(matrix)
        self._targets = targets
        self._block_size = min(settings["block_rows"], len(matrix))
        self._learning_rate = settings["rate"]
        self._rng = rng

    def optimize_kernel(self, kernel: TrainableKernel, step_count: int, effort: Effort) -> None:
        schedule = StepSchedule(step_count, effort)
        while step_count and self._targets.any() and not schedule.is_finished:
            if schedule.step_count % 2:
                sort_keys = self._sample_distances(kernel.local_component)
            else:
                sort_keys = self._rng.random(len(self._matrix))
            rows = np.argpartition(sort_keys, self._block_size - 1)[: self._block_size]
            self._update_parameters(kernel, rows, self._learning_rate * (1 - schedule.progress))
            schedule.record_step()

    def _sample_distances(self, component: TrainableComponent) -> Array:
        """Return each row's squared distance from a random row, minus a constant."""
        weights = np.square(component.inverse_lengthscales, dtype=np.float32)
        return self._squared_matrix @ weights - self._matrix @ (2 * weights * self._rng.choice(self._matrix))

    def _update_parameters(self, kernel: TrainableKernel, rows: Array, learning_rate: float) -> None:
        from scipy.linalg import lapack

        targets = self._targets[rows]
        cholesky = lapack.spotrf(kernel.forward(self._matrix[rows]).T, overwrite_a=True)[0]
        inverse_cholesky = lapack.strtri(cholesky, overwrite_c=True)[0]
        inverse = inverse_cholesky @ inverse_cholesky.T
        coefficients = inverse @ targets
        variance = float((coefficients * targets).mean()) + 1e-20
        kernel_gradient = inverse - np.dot(coefficients / (variance * targets.shape[1]), coefficients.T)
        kernel.step(kernel_gradient, targets.shape[1], learning_rate)


def fit_kernel(matrix: Array, targets: Array, settings: Settings, effort: Effort) -> Kernel:
    """Fit a kernel's lengthscales, amplitudes and noise, and then any warp.

    Args:
        matrix: The design matrix, [N, F], with its rows in random order.
        targets: Centered targets, [N, width].
        settings: The keys of `KERNEL_SETTING_TYPES`, and optionally "warp_steps".
        effort: Gives the deadline and the seed.

    Returns:
        A kernel over all F columns. It has two components if "shape" is "both", and otherwise one.

    Raises:
        InputError: "shape" is unknown.
    """
    if settings["shape"] not in (shapes := get_args(KernelShape)):
        raise InputError(f"shape = {settings['shape']!r} is invalid. Choose from: {', '.join(shapes)}.")
    width = matrix.shape[1]
    matrix = matrix[:MAX_ROWS]
    targets = targets[:MAX_ROWS] / (targets.std() or 1)
    covariances = np.square(matrix.T @ (targets - targets.mean(axis=0)).astype(np.float32)).sum(axis=1)
    columns = np.sort(np.argsort(-covariances / (matrix.var(axis=0) + 1e-3))[:MAX_COLUMNS])
    matrix = matrix.take(columns, axis=1)
    targets = targets.astype(np.float32)
    rng = np.random.default_rng(effort.seed)
    warp_step_count = (
        settings.get("warp_steps", 0) if targets.any() and list_warpable_columns(matrix).size else 0
    )
    likelihood_effort = effort.share(LIKELIHOOD_TIME_FRACTION) if warp_step_count else effort
    kernel = _maximize_likelihood(matrix, targets, settings, likelihood_effort, rng)
    warp = None
    if warp_step_count:
        trainer = WarpTrainer(kernel, matrix, targets, rng)
        trainer.run_steps(warp_step_count, effort)
        warp = trainer.build_warp(columns, width)
    components = [
        component.build_component(matrix).expand_columns(columns, width)
        for component in sorted(kernel.components, key=attrgetter("scaled_variance"))
    ]
    return Kernel(components, kernel.noise_variance, warp)


def _maximize_likelihood(
    matrix: Array, targets: Array, settings: Settings, effort: Effort, rng: np.random.Generator
) -> TrainableKernel:
    shape = settings["shape"]
    step_count = settings["steps"]
    mixing = settings["mixing"] if matrix.shape[1] <= min(MAX_MIXED_COLUMNS, len(matrix) / 20) else 0
    optimizer = _LikelihoodOptimizer(matrix, targets, settings, rng)
    variances = matrix.var(axis=0, dtype=np.float64)
    initial = np.full(len(variances), (0.5 if shape == "smooth" else 0.25) / np.sqrt(variances.sum() + 1e-3))
    first = TrainableComponent(variances, initial, 1, shape == "smooth", 0 if shape == "both" else mixing)
    kernel = TrainableKernel([first], len(matrix))
    if shape == "both":
        # Two components with the same initialization often swap roles. So one is fitted first, and then
        # split: the short-range one takes the most relevant columns, and the long-range one the rest.
        optimizer.optimize_kernel(kernel, step_count // 3, effort.share(0.3))
        step_count -= step_count // 3
        relevance = first.inverse_lengthscales
        short_range = 6 * relevance * np.sqrt(relevance / relevance.max())
        kernel.components = [
            TrainableComponent(variances, np.minimum(3 * relevance, 0.5), 1, True, mixing),
            TrainableComponent(variances, short_range, 0.25, False, mixing),
        ]
    optimizer.optimize_kernel(kernel, step_count, effort)
    return kernel
