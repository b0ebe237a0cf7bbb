"""External sort of tables that exceed memory, so that a batch reads only the events of its keys."""

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import IO, Self

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, concatenate_ranges, find_sorted
from podium.state import StateDirectory
from podium_table.history.storage import key_hashing
from podium_table.history.storage.tables import StoredColumn, StoredTable

BATCH_EVENT_COUNT = 500_000
BUCKET_BITS = 8
"""Rows are sorted a bucket at a time: those whose keys' hashes share this many leading bits."""
HASH_COLUMN = "$hash"
FINGERPRINT_COLUMN = "$fingerprint"


@dataclass(frozen=True, eq=False)
class DiskIndex:
    """The row range of each key in a memory-mapped table that is sorted by key.

    Attributes:
        key_hashes: [K] the sorted distinct key hashes.
        offsets: [K + 1] key k has the rows `offsets[k]:offsets[k + 1]`.
        end_time: The time of the last event.
    """

    key_hashes: Array
    offsets: Array
    end_time: float

    def count_rows(self, hashes: Array) -> Array:
        """Return the number of rows for each of the key `hashes`, [N]."""
        key_indices = find_sorted(self.key_hashes, hashes)
        return np.where(key_indices < 0, 0, self.offsets[key_indices + 1] - self.offsets[key_indices])

    def find_rows(self, hashes: Array) -> Array:
        """Return the ascending indices of the rows that have any of the key `hashes`."""
        key_indices = np.unique(find_sorted(self.key_hashes, hashes))
        starts, stops = (self.offsets[key_indices[key_indices >= 0] + side] for side in (0, 1))
        return concatenate_ranges(starts, stops - starts)

    def save(self, state: StateDirectory) -> None:
        """Write the index to the directory `state`."""
        state.write_array("known", self.key_hashes)
        state.write_array("offsets", self.offsets)
        state.write_array("end", self.end_time)

    @classmethod
    def load(cls, state: StateDirectory) -> Self:
        """Return the index in the directory `state`, memory-mapped."""
        key_hashes = state.read_array("known", memory_map=True)
        return cls(key_hashes, state.read_array("offsets", memory_map=True), float(state.read_array("end")))


def build_disk_index(batches: Iterable[StoredTable], on: Sequence[str]) -> tuple[StoredTable, DiskIndex]:
    """Sort a table by key on disk, with one batch or one bucket in memory at a time.

    Args:
        batches: The table's rows, in at least one batch.
        on: The names of the key columns.

    Returns:
        The sorted table, whose columns map anonymous temporary files, and its index.
    """
    with ExitStack() as files:
        sorter = _BucketSorter(files, on)
        for batch in batches:
            sorter.add_batch(batch)
        sorted_files = _ColumnFiles(files)
        key_hashes = []
        counts = []
        for bucket in sorter.iterate_buckets():
            distinct, sizes = np.unique(bucket.pop(HASH_COLUMN), return_counts=True)
            key_hashes.append(distinct)
            counts.append(sizes)
            sorted_files.append(bucket)
        arrays = sorted_files.map_columns()
    columns = {name: StoredColumn(arrays[name], sorter.get_labels(name)) for name in sorter.template.columns}
    stored_table = replace(sorter.template, columns=columns, fingerprints=arrays[FINGERPRINT_COLUMN])
    return stored_table, DiskIndex(
        np.concatenate(key_hashes), np.cumsum(np.concatenate([[0], *counts])), sorter.end_time
    )


class _ColumnFiles:
    """Append-only temporary files, one per column."""

    def __init__(self, files: ExitStack) -> None:
        self._files = files
        self._columns: dict[str, tuple[IO[bytes], np.dtype]] = {}

    def append(self, rows: Rows) -> None:
        for name, values in rows.items():
            if name not in self._columns:
                file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                self._columns[name] = file, values.dtype
            self._columns[name][0].write(np.ascontiguousarray(values).data)

    def map_columns(self) -> Rows:
        columns = {}
        for name, (file, dtype) in self._columns.items():
            file.flush()
            columns[name] = np.asarray(np.memmap(file, dtype, "r")) if file.tell() else np.empty(0, dtype)
        return columns


class _BucketSorter:
    """Writes each batch sorted by hash bucket, with category codes that all batches share."""

    def __init__(self, files: ExitStack, on: Sequence[str]) -> None:
        self.on = on
        self.end_time = -np.inf
        self._column_files = _ColumnFiles(files)
        self._labels: dict[str, pd.Index] = {}
        self._bounds: list[Array] = []
        self._needs_double: set[str] = set()

    def add_batch(self, batch: StoredTable) -> None:
        hashes = batch.hash_keys(self.on)
        buckets = (hashes >> np.uint64(64 - BUCKET_BITS)).astype(np.uint16)
        order = np.argsort(buckets, kind="stable")
        order = order[hashes[order] != key_hashing.NO_KEY]
        columns = {name: self._encode_column(name, values) for name, values in batch.columns.items()}
        columns |= {HASH_COLUMN: hashes, FINGERPRINT_COLUMN: batch.fingerprints}
        self._column_files.append({name: values[order] for name, values in columns.items()})
        start = self._bounds[-1][-1] if self._bounds else 0
        self._bounds.append(start + buckets[order].searchsorted(np.arange(2**BUCKET_BITS + 1)))
        self.template = batch.take_rows(order[:0])
        self.end_time = np.fmax.reduce(batch.times, initial=self.end_time)

    def get_labels(self, name: str) -> Array | None:
        return self._labels[name].to_numpy(object) if name in self._labels else None

    def iterate_buckets(self) -> Iterable[Rows]:
        """Yield each bucket sorted by key, with numbers as float32 where that is lossless."""
        columns = self._column_files.map_columns()
        float32_names = {
            name for name, values in columns.items() if values.dtype == float
        } - self._needs_double
        for bucket in range(2**BUCKET_BITS):
            indices = np.concatenate([np.arange(*bounds[bucket : bucket + 2]) for bounds in self._bounds])
            indices = indices[np.argsort(columns[HASH_COLUMN][indices], kind="stable")]
            yield {
                name: values[indices].astype(np.float32) if name in float32_names else values[indices]
                for name, values in columns.items()
            }

    def _encode_column(self, name: str, values: StoredColumn) -> Array:
        if values.labels is None:
            with np.errstate(over="ignore"):
                if not np.array_equal(values.array.astype(np.float32), values.array, equal_nan=True):
                    self._needs_double.add(name)
            return values.array
        stored = self._labels.get(name, pd.Index([], dtype=object))
        codes = stored.get_indexer(values.labels)
        if (is_new := codes < 0).any() or name not in self._labels:
            codes[is_new] = len(stored) + np.arange(is_new.sum())
            self._labels[name] = pd.Index(np.concatenate([stored, values.labels[is_new]]), dtype=object)
        return np.append(codes, -1).astype(np.int32)[values.array]
