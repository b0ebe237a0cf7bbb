"""The NumPy representation of rows, and array operations that several packages share."""

import hashlib
import mmap
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

Rows = dict[str, Array]
"""Columns by name. Numbers and times (seconds since 1970 UTC) are floats, with NaN for missing.
Categories, keys and text are object arrays of `str`, with "" for missing. A list input is an object
array with one array per row."""

RowsView = Mapping[str, Array]
"""`Rows` that are only read, and may be loaded lazily."""

MIN_QUERIES_TO_SORT = 2000


def take_rows(rows: RowsView, index: Array | slice) -> Rows:
    """Return the rows that `index` (integer indices, a boolean mask or a slice) selects from `rows`."""
    return {name: values[index] for name, values in rows.items()}


def concatenate_rows(parts: Sequence[RowsView]) -> Rows:
    """Concatenate `parts`, which must have the same columns, along the row axis."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def count_rows(rows: RowsView) -> int:
    """Return the number of rows in `rows`, which must have at least one column."""
    return len(next(iter(rows.values())))


def iterate_batches(rows: Rows, size: int) -> Iterator[Rows]:
    """Yield `rows` in batches of at most `size` rows. Zero rows yield one empty batch."""
    return (take_rows(rows, slice(start, start + size)) for start in range(0, max(count_rows(rows), 1), size))


def find_sorted(sorted_values: Array, queries: Array) -> Array:
    """Look up values by binary search.

    Args:
        sorted_values: [M] values in ascending order.
        queries: The values to find, in any shape.

    Returns:
        The index of each query in `sorted_values`, or -1 if it is absent, in the shape of `queries`.

    >>> find_sorted(np.array([2, 5, 9]), np.array([9, 3]))
    array([ 2, -1])
    """
    if not len(sorted_values):
        return np.full(queries.shape, -1)
    indices = np.empty(queries.shape, np.int64)
    # Sorted queries have better cache locality, which outweighs the cost of sorting them.
    order = np.argsort(queries) if queries.ndim == 1 and len(queries) > MIN_QUERIES_TO_SORT else ...
    indices[order] = sorted_values.searchsorted(queries[order])
    indices[sorted_values.take(indices, mode="clip") != queries] = -1
    return indices


def find_runs(keys: Array) -> tuple[Array, Array]:
    """Return the start index and the length of each run of equal values in `keys`, [N] integers from 0.

    >>> find_runs(np.array([4, 4, 1, 1, 1]))
    (array([0, 2]), array([2, 3]))
    """
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    return starts, np.diff(starts, append=len(keys))


def softmax(logits: Array) -> Array:
    """Return the softmax of each row of `logits`, [N, K]. SciPy's would cost each worker 0.1 s to import."""
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def concatenate_ranges(starts: Array, sizes: Array) -> Array:
    """Return the concatenation of `range(start, start + size)` for each pair of `starts` and `sizes`.

    >>> concatenate_ranges(np.array([10, 3]), np.array([2, 3]))
    array([10, 11,  3,  4,  5])
    """
    return np.arange(sizes.sum()) + np.repeat(starts + sizes - np.cumsum(sizes), sizes)


def touch_pages(array: Array) -> None:
    """Read a byte of each page of the contiguous `array`, so that a memory map has no page fault later."""
    array.reshape(-1, order="A").view(np.uint8)[:: mmap.PAGESIZE].sum()


def compute_digest(*parts: object) -> str:
    """Return a 20-digit hexadecimal hash of `parts`: arrays, bytes or objects with a stable `repr`."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype}{part.shape}".encode())
            part = part.tolist() if part.dtype == object else part.tobytes()
        hasher.update(part if isinstance(part, bytes) else repr(part).encode())
        hasher.update(b"\0")
    return hasher.hexdigest()[:20]


def sample_by_stride[T: Sized](values: T, max_count: int) -> T:
    """Return evenly spaced rows of an array or a DataFrame: at most `max_count`, with no copy of an array.

    >>> sample_by_stride(np.arange(10), 4)
    array([0, 3, 6, 9])
    """
    return values[:: len(values) // max_count + 1]  # type: ignore[index]


def select_top_class(probabilities: Array) -> Array:
    """Return the index of the most probable class of each row.

    Args:
        probabilities: [N, K], or for two classes the second class's probability as [N] or [N, 1].

    >>> select_top_class(np.array([0.2, 0.9])), select_top_class(np.array([[0.2, 0.5, 0.3]]))
    (array([0, 1]), array([1]))
    """
    if probabilities.ndim == 2 and probabilities.shape[1] > 1:
        return probabilities.argmax(axis=1)
    return (probabilities.reshape(-1) > 0.5).astype(int)


def compute_pinball_losses(errors: Array, levels: Array | float) -> Array:
    """Return the pinball loss of each of `errors` (truth minus prediction), at the broadcast `levels`.

    >>> compute_pinball_losses(np.array([2.0, -2.0]), 0.75)
    array([1.5, 0.5])
    """
    return np.maximum(levels * errors, (levels - 1) * errors)
