"""A kernel's trainable parameters, and their gradients from those of its matrices on blocks of rows."""

from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from podium.arrays import Array
from podium_models.kernels.components import KernelComponent, augment_centers, augment_queries
from podium_models.neural.optimizers import Adam

MIN_NOISE_RATIO = 1e-3
"""Relative to the summed amplitudes. Without a floor, duplicate rows would make the likelihood unbounded."""
MAX_INVERSE_LENGTHSCALE = 150.0
PRIOR_PRECISION = 0.5
"""The precision of a Gaussian prior that shrinks a component's log lengthscales towards their mean."""
RETAINED_VARIANCE = 1 - 1e-6


def get_diagonals(matrices: Array) -> Array:
    """Return a writable view, [..., B], of the diagonals of `matrices`, [..., B, B]."""
    return np.einsum("...ii->...i", matrices)


class TrainableComponent:
    """A kernel component's parameters: columns are scaled, and then optionally mixed by a square matrix.

    Args:
        variances: The variance of each column, [F].
        inverse_lengthscales: Their initial values, [F].
        amplitude: Its initial value.
        is_smooth: See `KernelComponent`.
        mixing: The relative learning rate of the mixing matrix, or 0 for none.
    """

    def __init__(
        self, variances: Array, inverse_lengthscales: Array, amplitude: float, is_smooth: bool, mixing: float
    ) -> None:
        self._variances = variances
        self._is_smooth = is_smooth
        self._log_inverse_lengthscales = Adam(np.log(inverse_lengthscales))
        self._log_amplitude = Adam(np.log([amplitude]))
        self._mixing_matrix = Adam(np.eye(len(variances))) if mixing else None
        self._mixing_rate = mixing / np.sqrt(len(variances))

    @property
    def inverse_lengthscales(self) -> Array:
        """The scale of each column, [F]."""
        return np.exp(self._log_inverse_lengthscales.values)

    @property
    def amplitude(self) -> float:
        """The kernel's value at a distance of 0."""
        return float(np.exp(self._log_amplitude.values[0]))

    @property
    def scaled_variance(self) -> float:
        """The total variance of the scaled columns. It is larger for shorter lengthscales."""
        return float(np.square(self.inverse_lengthscales) @ self._variances)

    @property
    def projection(self) -> Array:
        """The map from the columns to the space in which distances are measured, [F, F]."""
        if self._mixing_matrix:
            return self.inverse_lengthscales[:, None] * self._mixing_matrix.values
        return np.diag(self.inverse_lengthscales)

    def forward(self, blocks: Array) -> Array:
        """Return the kernel matrices, [..., B, B], of `blocks`, [..., B, F], and keep what `step` needs."""
        self._scaled = blocks * self.inverse_lengthscales
        self._points = self._scaled @ self._mixing_matrix.values if self._mixing_matrix else self._scaled
        squared_distances = augment_queries(self._points) @ augment_centers(self._points).mT
        distances = np.sqrt(squared_distances, dtype=np.float32)
        decay = self.amplitude * np.exp(-np.minimum(distances, 25))  # The cap avoids slow denormals.
        self._kernel = decay + decay * distances if self._is_smooth else decay
        self._radial_derivative = decay if self._is_smooth else decay / distances
        return self._kernel

    def step(
        self, kernel_gradient: Array, noise_gradient: float, prior_precision: float, learning_rate: float
    ) -> Array:
        """Update the parameters, and return the gradient of the blocks' rows, [rows, F].

        Args:
            kernel_gradient: The symmetric gradient of the result of `forward`.
            noise_gradient: The amplitude's gradient through the noise term.
            prior_precision: The weight of the prior on the log lengthscales.
            learning_rate: The step size.
        """
        pair_weights = kernel_gradient * self._radial_derivative
        get_diagonals(pair_weights)[:] = 0
        points = self._points.astype(np.float32)
        point_gradient = pair_weights @ points - pair_weights.sum(axis=-1, keepdims=True) * points
        point_gradient = point_gradient.reshape(-1, len(self._variances))
        scaled = self._scaled.reshape(point_gradient.shape)
        mixing_matrix = self._mixing_matrix
        scaled_gradient = point_gradient @ mixing_matrix.values.T if mixing_matrix else point_gradient
        row_gradient = scaled_gradient * self.inverse_lengthscales
        log_values = self._log_inverse_lengthscales.values
        prior_gradient = prior_precision * (log_values - log_values.mean())
        log_gradient = (scaled_gradient * scaled).sum(axis=0) + prior_gradient
        self._log_inverse_lengthscales.step(log_gradient, learning_rate)
        np.minimum(log_values, np.log(MAX_INVERSE_LENGTHSCALE), out=log_values)
        amplitude_gradient = np.vdot(kernel_gradient, self._kernel) + noise_gradient * self.amplitude
        self._log_amplitude.step(np.array([amplitude_gradient]), learning_rate / 2)
        if mixing_matrix:
            mixing_matrix.step(scaled.T @ point_gradient, learning_rate * self._mixing_rate)
        return row_gradient

    def build_component(self, matrix: Array) -> KernelComponent:
        """Return the fitted component, without the directions in which `matrix` has no variance."""
        projection = self.projection
        covariance = np.atleast_2d(np.cov(matrix[:5000].T, ddof=0))
        variances, axes = np.linalg.eigh(projection.T @ covariance @ projection)
        dropped_count = np.searchsorted(np.cumsum(variances)[:-1], (1 - RETAINED_VARIANCE) * variances.sum())
        return KernelComponent(projection @ axes[:, dropped_count:], self.amplitude, self._is_smooth)


@dataclass
class TrainableKernel:
    """A sum of components and noise.

    Attributes:
        components: The terms of the sum.
        row_count: The training rows, over which the prior is spread.
    """

    components: list[TrainableComponent]
    row_count: int
    _log_noise_ratio: Adam = field(default_factory=lambda: Adam(np.log([0.1])))

    @property
    def local_component(self) -> TrainableComponent:
        """The component with the shortest lengthscales."""
        return max(self.components, key=attrgetter("scaled_variance"))

    @property
    def noise_variance(self) -> float:
        """The variance that the components leave unexplained."""
        return self._noise_ratio * self._total_amplitude

    def forward(self, blocks: Array) -> Array:
        """Return the covariance matrices, float32 [..., B, B], of `blocks`, [..., B, F]."""
        blocks = blocks.astype(np.float64)
        blocks -= blocks.mean(axis=-2, keepdims=True)
        kernel = np.zeros((*blocks.shape[:-1], blocks.shape[-2]), np.float32)
        get_diagonals(kernel)[:] = self.noise_variance
        for component in self.components:
            kernel += component.forward(blocks)
        return kernel

    def step(self, kernel_gradient: Array, target_width: int, learning_rate: float) -> Array:
        """Update the parameters, and return the gradient of the blocks' rows, [rows, F].

        Args:
            kernel_gradient: The symmetric gradient of the result of `forward`.
            target_width: The number of targets, each of which is evidence against the prior.
            learning_rate: The step size.
        """
        total_amplitude = self._total_amplitude
        diagonals = get_diagonals(kernel_gradient)
        noise_gradient = self._noise_ratio * float(diagonals.sum())
        prior_precision = PRIOR_PRECISION * diagonals.size / self.row_count / target_width
        row_gradients = [
            component.step(kernel_gradient, noise_gradient, prior_precision, learning_rate)
            for component in self.components
        ]
        self._log_noise_ratio.step(np.array([noise_gradient * total_amplitude]), learning_rate)
        np.clip(self._log_noise_ratio.values, np.log(MIN_NOISE_RATIO), 5, out=self._log_noise_ratio.values)
        return np.sum(row_gradients, axis=0)

    @property
    def _noise_ratio(self) -> float:
        return float(np.exp(self._log_noise_ratio.values[0]))

    @property
    def _total_amplitude(self) -> float:
        return sum(component.amplitude for component in self.components)
