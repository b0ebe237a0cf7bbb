"""Append-only buffers, and the immutable snapshots through which steps read them."""

import copy
import threading
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Self

import numpy as np

from podium.arrays import Array, Rows, count_rows, take_rows
from podium.preemption import allow_preemption
from podium_table.history.storage import key_hashing

BATCH_COLUMN = "$batch"


class ColumnBuffer:
    """Columns that grow in amortized constant time for each row. One thread may append while others read.

    Attributes:
        columns: The arrays, whose first `row_count` rows are valid.
        row_count: The number of appended rows.
    """

    def __init__(self) -> None:
        self.columns: Rows = {}
        self.row_count = 0

    def add_rows(self, columns: Rows) -> None:
        """Append the rows of `columns`, which have the same names and dtypes in every call."""
        start = self.row_count
        stop = start + count_rows(columns)
        if not self.columns or stop > count_rows(self.columns):
            grown = {
                name: np.empty((2 * stop, *values.shape[1:]), values.dtype)
                for name, values in columns.items()
            }
            for name, values in self.columns.items():
                grown[name][:start] = values[:start]
            self.columns = grown
        for name, values in columns.items():
            self.columns[name][start:stop] = values
        self.row_count = stop


class KeyedBuffer:
    """Append-only columns with a hash index. One thread may append while others read."""

    def __init__(self) -> None:
        self._buffer = ColumnBuffer()
        self._rows_by_key: defaultdict[int, array[int]] = defaultdict(partial(array, "q"))

    def add_rows(self, hashes: Array, times: Array, columns: Rows, batch_number: int) -> None:
        """Append N rows, except those without a key or a time.

        Args:
            hashes: [N] the rows' key hashes.
            times: [N] their times, which become the column "times".
            columns: Their other columns, each with N rows.
            batch_number: The index of the batch that they belong to.
        """
        allow_preemption()
        columns = columns | {"times": times, BATCH_COLUMN: np.full(len(times), batch_number, np.int32)}
        if not (is_valid := (hashes != key_hashing.NO_KEY) & ~np.isnan(times)).all():
            hashes, columns = hashes[is_valid], take_rows(columns, is_valid)
        start = self._buffer.row_count
        self._buffer.add_rows(columns)
        allow_preemption()
        # Last, so that a reader finds only complete rows.
        for row, key in enumerate(hashes.tolist(), start):
            self._rows_by_key[key].append(row)

    def find_rows(self, hashes: Array, batch_count: int) -> tuple[Array, Rows] | None:
        """Find the rows of some keys.

        Args:
            hashes: [K] key hashes.
            batch_count: The number of leading batches that the caller sees.

        Returns:
            [R] ascending indices into `hashes` and the R rows, sorted stably by key and time. None if the
            keys have no rows.
        """
        parts = [bytes(self._rows_by_key.get(key, b"")) for key in hashes.tolist()]
        if not any(parts):
            return None
        indices = np.frombuffer(b"".join(parts), np.int64)
        keys = np.arange(len(parts)).repeat([len(part) // indices.itemsize for part in parts])
        columns = self._buffer.columns
        order = np.lexsort((columns["times"][indices], keys))
        order = order[columns[BATCH_COLUMN][indices[order]] < batch_count]
        indices = indices[order]
        return keys[order], {name: values.take(indices, axis=0) for name, values in columns.items()}


class Snapshot[B](ABC):
    """An immutable sequence of batches of type B, which shares append-only buffers with its successors.

    Attributes:
        batch_count: The number of leading batches in the buffers that this snapshot sees.
    """

    def __init__(self) -> None:
        self.batch_count = 0
        self._batches: list[B] = []
        self._lock = threading.Lock()

    @abstractmethod
    def merge_batches(self) -> B:
        """Return this snapshot's batches as one."""

    @abstractmethod
    def _create_empty(self) -> Self:
        """Return a snapshot without batches, which has its own buffers."""

    @abstractmethod
    def _index_batch(self, batch: B, batch_number: int) -> None:
        """Add this snapshot's last batch to the buffers."""

    def _list_batches(self) -> list[B]:
        return self._batches[: self.batch_count]

    @contextmanager
    def _lock_buffers(self) -> Iterator[Self]:
        """Yield an equal snapshot whose buffers hold no later batch, so that it can call `_add_batch`."""
        with self._lock:
            if self.batch_count == len(self._batches):
                yield self
            else:
                empty = self._create_empty()
                yield empty._add_batch(self.merge_batches()) if self.batch_count else empty

    def _add_batch(self, batch: B) -> Self:
        allow_preemption()
        # First, so that after a failure no snapshot matches the buffers.
        self._batches.append(batch)
        snapshot = copy.copy(self)
        snapshot.batch_count += 1
        snapshot._index_batch(batch, self.batch_count)
        return snapshot
