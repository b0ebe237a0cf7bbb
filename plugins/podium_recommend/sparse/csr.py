"""A CSR matrix, and the two products from which all graphs, walks and features are computed."""

import threading
from typing import Any, NamedTuple

import numpy as np

from podium.arrays import Array
from podium_recommend.sparse import kernels

UNLIMITED = 1 << 40
UNSCALED = np.zeros(0, np.float32)
_local = threading.local()


class CsrMatrix(NamedTuple):
    """A compressed sparse row matrix. Its width is not stored.

    Attributes:
        offsets: [R + 1] int64. Row r has the entries `offsets[r]:offsets[r + 1]`.
        columns: [E] int32 column indices.
        values: [E] float32 values.
    """

    offsets: Array
    columns: Array
    values: Array

    @classmethod
    def from_row_sizes(cls, sizes: Array, columns: Array, values: Array) -> CsrMatrix:
        """Build a matrix from its entries in row order.

        Args:
            sizes: [R] the number of entries in each row.
            columns: [E] column indices.
            values: [E] values.
        """
        return cls(compute_offsets(sizes), columns.astype(np.int32), values.astype(np.float32))

    @classmethod
    def from_scipy(cls, matrix: Any) -> CsrMatrix:
        """Return a copy of the SciPy sparse `matrix`."""
        rows = matrix.tocsr()
        return cls.from_row_sizes(np.diff(rows.indptr), rows.indices, rows.data)

    @classmethod
    def from_padded(cls, columns: Array, values: Array) -> CsrMatrix:
        """Build a matrix from `columns` and `values`, both [R, W], dropping non-positive values."""
        kept = values > 0
        return cls.from_row_sizes(kept.sum(axis=1), columns[kept], values[kept])

    @classmethod
    def identity(cls, size: int) -> CsrMatrix:
        """Return the identity matrix with `size` rows."""
        return cls.from_row_sizes(np.ones(size, int), np.arange(size), np.ones(size))

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Array:
        """[R] the number of entries in each row."""
        return self.offsets[1:] - self.offsets[:-1]

    def to_scipy(self, width: int) -> Any:
        """Return a copy as a SciPy `csr_array` with `width` columns."""
        from scipy.sparse import csr_array

        return csr_array((self.values, self.columns, self.offsets), (self.row_count, width), copy=True)

    def to_padded(self, width: int) -> tuple[Array, Array]:
        """Return columns (padded with -1) and values (with 0), both [R, width]. Each row must fit."""
        filled = np.arange(width) < self.sizes[:, None]
        columns = np.full(filled.shape, -1, np.int32)
        values = np.zeros(filled.shape, np.float32)
        columns[filled] = self.columns
        values[filled] = self.values
        return columns, values

    def pad_rows(self, row_count: int) -> CsrMatrix:
        """Return the matrix with empty rows appended, up to `row_count` in total."""
        return self._replace(offsets=np.pad(self.offsets, (0, row_count - self.row_count), mode="edge"))


EMPTY_MATRIX = CsrMatrix(np.zeros(0, np.int64), np.zeros(0, np.int32), UNSCALED)


def compute_offsets(sizes: Array) -> Array:
    """Return the [R + 1] start indices of consecutive runs with the given `sizes`, [R]."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=offsets[1:])
    return offsets


def expand_runs(sizes: Array) -> tuple[Array, Array]:
    """Return each element's run index and its index within the run, for consecutive runs of `sizes`.

    >>> expand_runs(np.array([2, 1]))
    (array([0, 0, 1]), array([0, 1, 0]))
    """
    run_indices = np.repeat(np.arange(len(sizes)), sizes)
    return run_indices, np.arange(len(run_indices)) - compute_offsets(sizes)[run_indices]


def get_scratch(width: int) -> kernels.Arrays:
    """Return this thread's scratch buffers for `width` columns. Allocating them per request is too slow."""
    if not hasattr(_local, "arrays") or len(_local.arrays[0]) <= width:
        _local.arrays = tuple(np.zeros(width + 1, dtype) for dtype in (np.float32, np.int32, np.float32))
    return _local.arrays


def allocate_output(row_count: int, max_count: int) -> kernels.Arrays:
    """Return buffers for `row_count` rows of up to `max_count` entries. Unused pages cost nothing."""
    return (
        np.zeros(row_count + 1, np.int64),
        np.empty(row_count * max_count, np.int32),
        np.empty(row_count * max_count, np.float32),
    )


def trim_output(output: kernels.Arrays) -> CsrMatrix:
    """Return a kernel's `output` buffers as a matrix, without the unused capacity."""
    offsets, columns, values = output
    return CsrMatrix(offsets, columns[: offsets[-1]], values[: offsets[-1]])


def multiply_top_k(
    rows: CsrMatrix,
    graph: CsrMatrix,
    width: int,
    max_count: int,
    *,
    max_edges: int = UNLIMITED,
    excluded: CsrMatrix = EMPTY_MATRIX,
    scale: Array = UNSCALED,
) -> CsrMatrix:
    """Compute `rows @ graph * scale`, and keep the largest positive values of each row.

    Args:
        rows: [N, M] non-negative weights.
        graph: [M, width] positive weights.
        width: The number of columns of `graph`.
        max_count: The maximum number of entries per result row.
        max_edges: How many leading entries of each row of `graph` to use.
        excluded: [N, width] the entries to leave out of the result.
        scale: [width] float32 factors, or empty for none.

    Returns:
        [N, width], with each row in descending order of value.
    """
    out = allocate_output(rows.row_count, max_count)
    kernels.multiply_top_k(
        rows[:], graph[:], max_edges, excluded[:], scale, max_count, get_scratch(width), out
    )
    return trim_output(out)


def multiply_at_candidates(
    rows: CsrMatrix, left: CsrMatrix, width: int, candidates: Array, right: CsrMatrix = EMPTY_MATRIX
) -> Array:
    """Compute `rows @ left`, or `rows @ left @ right.T`, at the given columns only.

    Args:
        rows: [N, M] weights.
        left: [M, width].
        width: The number of columns of `left`.
        candidates: [N, C] column indices of the product. -1 gives 0.
        right: [items, width], or empty for none.

    Returns:
        [N, C] float32.
    """
    out = np.zeros(candidates.shape, np.float32)
    kernels.multiply_at_candidates(rows[:], left[:], right[:], candidates, get_scratch(width)[0], out)
    return out


def select_top_k(matrix: CsrMatrix, width: int, max_count: int) -> CsrMatrix:
    """Return each row's `max_count` largest values, descending, for a `matrix` of `width` columns."""
    return multiply_top_k(CsrMatrix.identity(matrix.row_count), matrix, width, max_count)
