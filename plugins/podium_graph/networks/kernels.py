"""A fast CPU kernel for full-graph training: the product with a constant sparse matrix."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from podium_deep.dropout import apply_dropout
from podium_deep.training import to_tensor


class SparseMatrix:
    """A constant matrix with a precomputed transpose, which PyTorch would sort again for each gradient.

    Args:
        matrix: [N, K] in CSR format.

    Attributes:
        values: The stored entries, in CSR order.
    """

    def __init__(self, matrix: sparse.csr_array) -> None:
        csc = sparse.csr_array((np.arange(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape).tocsc()
        self.values = to_tensor(matrix.data)
        self._csr_structure = [to_tensor(part.astype(np.int32)) for part in (matrix.indices, matrix.indptr)]
        self._csc_structure = [to_tensor(part.astype(np.int32)) for part in (csc.indices, csc.indptr)]
        self._csc_order = to_tensor(csc.data)
        self._csc_values = self.values[self._csc_order]

    def matmul(self, dense: Tensor, dropout_rate: float = 0.0) -> Tensor:
        """Return the [N, D] product with [K, D] `dense`, dropping sparse entries at `dropout_rate`."""
        values = apply_dropout(self.values, dropout_rate, training=True)
        csc_values = values.index_select(0, self._csc_order) if dropout_rate else self._csc_values
        return _SparseProduct.apply(dense, (*self._csr_structure, values), (*self._csc_structure, csc_values))


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, dense: Tensor, matrix: tuple[Tensor, ...], transpose: tuple[Tensor, ...]
    ) -> Tensor:
        context.transpose = transpose
        return _multiply_csr(dense, *matrix)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _multiply_csr(gradient, *context.transpose), None, None


def _multiply_csr(dense: Tensor, indices: Tensor, offsets: Tensor, values: Tensor) -> Tensor:
    """The embedding kernel computes this product several times faster than PyTorch's sparse kernel."""
    return functional.embedding_bag(
        indices,
        dense.detach().contiguous(),
        offsets,
        mode="sum",
        per_sample_weights=values,
        include_last_offset=True,
    )
