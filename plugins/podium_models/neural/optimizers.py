"""The Adam, Muon and SOAP optimizers in NumPy. PyTorch networks share the parts that accept tensors."""

from types import ModuleType
from typing import Any, Literal, override

import numpy as np

from podium.arrays import Array

BETA1 = 0.9
BETA2 = 0.99
NEWTON_SCHULZ_COEFFICIENTS = [
    (8.29, -23.6, 17.3),
    (4.11, -2.95, 0.545),
    (3.95, -2.91, 0.552),
    (3.32, -2.49, 0.51),
]
"""Odd quintic polynomials whose composition maps every significant singular value close to 1."""
COVARIANCE_INTERVAL = 2
COVARIANCE_DECAY = 0.95
MIN_BASIS_INTERVAL = 32
EARLY_BASIS_STEPS = (1, 4, 8, 16)
"""The covariances change fastest at the start, so the basis is also computed at these steps."""
MAX_BASIS_SIZE = 512
"""SOAP does not rotate a longer axis, as an eigendecomposition takes cubic time."""

OptimizerName = Literal["adam", "muon", "soap"]


class Adam:
    """Adam for one parameter array, with decoupled weight decay.

    Args:
        values: The parameters, which `step` updates in place.
        weight_decay: The decay per unit of learning rate.
    """

    def __init__(self, values: Array, weight_decay: float = 0.0) -> None:
        self.values = values
        self._weight_decay = weight_decay
        self._step_count = 0
        self._first_moment = np.zeros_like(values)
        self._second_moment = np.zeros_like(values)

    def step(self, gradient: Array, learning_rate: float) -> None:
        """Update `values` by one step of size `learning_rate` against `gradient`, which has their shape."""
        self.values *= 1 - learning_rate * self._weight_decay
        self.values -= learning_rate * self._compute_update(gradient)

    def _compute_update(self, gradient: Array) -> Array:
        self._step_count += 1
        self._first_moment *= BETA1
        self._first_moment += gradient
        self._second_moment *= BETA2
        # The small constants keep a dead unit's moments from decaying to denormals, which are slow.
        self._first_moment += 1e-20
        self._second_moment += gradient * gradient + 1e-18
        bias_correction = (1 - BETA1) / (1 - BETA1**self._step_count)
        bias_correction *= ((1 - BETA2**self._step_count) / (1 - BETA2)) ** 0.5
        return self._first_moment / np.sqrt(self._second_moment) * bias_correction


class Muon(Adam):
    """Orthogonalized Nesterov momentum for one weight matrix. It takes `Adam`'s arguments."""

    @override
    def _compute_update(self, gradient: Array) -> Array:
        self._first_moment *= BETA1
        self._first_moment += gradient + 1e-20
        return orthogonalize_update(self._first_moment * BETA1 + gradient)


class Soap(Adam):
    """Adam in the eigenbasis of one weight matrix's gradients (Vyas et al., 2024). See `Adam`'s arguments."""

    def __init__(self, values: Array, weight_decay: float = 0.0) -> None:
        super().__init__(values, weight_decay)
        self._basis = Eigenbasis(values, np)

    @override
    def _compute_update(self, gradient: Array) -> Array:
        self._basis.update(gradient, self._first_moment, self._second_moment)
        return self._basis.unrotate_matrix(super()._compute_update(self._basis.rotate_matrix(gradient)))


class Eigenbasis:
    """The eigenvectors of the running covariances of a matrix's gradient, along its rows and its columns.

    Args:
        matrix: The weights, a 2-D array or tensor. Every other matrix has its type and shape.
        library: `numpy` or `torch`.
    """

    def __init__(self, matrix: Any, library: ModuleType) -> None:
        self._library = library
        self._vectors = {
            axis: library.eye(size, dtype=matrix.dtype, device=matrix.device)
            for axis, size in enumerate(matrix.shape)
            if 1 < size <= MAX_BASIS_SIZE
        }
        self._covariances = {axis: 0 * identity for axis, identity in self._vectors.items()}
        self._interval = max([MIN_BASIS_INTERVAL, *(len(vectors) // 4 for vectors in self._vectors.values())])
        self._step_count = 0

    def update(self, gradient: Any, first_moment: Any, second_moment: Any) -> None:
        """Record one step's `gradient`. If the basis changes, move Adam's two moments to it in place."""
        self._step_count += 1
        is_due = self._step_count % self._interval == 0 or self._step_count in EARLY_BASIS_STEPS
        if is_due or self._step_count % COVARIANCE_INTERVAL == 0:
            for axis, covariance in self._covariances.items():
                covariance *= COVARIANCE_DECAY
                covariance += gradient.T @ gradient if axis else gradient @ gradient.T
        for axis, covariance in self._covariances.items() if is_due else ():
            vectors = self._decompose(covariance)
            transition = self._vectors[axis].T @ vectors
            self._vectors[axis] = vectors
            # Without moving the second moment too, momentum can meet a variance near zero and diverge.
            for moment, factor in ((first_moment, transition), (second_moment, transition * transition)):
                moment[:] = moment @ factor if axis else factor.T @ moment

    def rotate_matrix(self, matrix: Any) -> Any:
        """Return the coordinates of `matrix` in the basis."""
        for axis, vectors in self._vectors.items():
            matrix = matrix @ vectors if axis else vectors.T @ matrix
        return matrix

    def unrotate_matrix(self, matrix: Any) -> Any:
        """Return the inverse of `rotate_matrix` for `matrix`."""
        for axis, vectors in self._vectors.items():
            matrix = matrix @ vectors.T if axis else vectors @ matrix
        return matrix

    def _decompose(self, covariance: Any) -> Any:
        library = self._library
        normalized = library.nan_to_num(covariance / (covariance.trace() + 1e-30))
        # Distinct diagonal entries help the solver to converge on a covariance with many zero rows.
        jitter = library.linspace(
            1e-7, 2e-7, len(covariance), dtype=covariance.dtype, device=covariance.device
        )
        return library.linalg.eigh(normalized + library.diag(jitter)).eigenvectors


def assign_optimizers(optimizer: OptimizerName, layer_count: int) -> list[OptimizerName]:
    """Return the optimizer of each of `layer_count` hidden layers. Muon leaves the first one to Adam."""
    return ["adam" if optimizer == "muon" and index == 0 else optimizer for index in range(layer_count)]


def orthogonalize_update(matrix: Any) -> Any:
    """Return `matrix`, a 2-D array or tensor, with nearly equal singular values and an Adam update's RMS."""
    if matrix.shape[0] < matrix.shape[1]:
        return orthogonalize_update(matrix.T).T
    matrix = matrix / ((matrix * matrix).sum() ** 0.5 + 1e-12) + 1e-9
    for linear, cubic, quintic in NEWTON_SCHULZ_COEFFICIENTS:
        gram = matrix.T @ matrix
        matrix = linear * matrix + matrix @ (cubic * gram + quintic * (gram @ gram))
    return matrix * (0.2 * matrix.shape[0] ** 0.5)
