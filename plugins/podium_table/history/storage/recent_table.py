"""The recent rows of a table that is read by key: one that stays on disk, or that events are joined to."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from podium.arrays import Array
from podium_table.history.storage import key_hashing
from podium_table.history.storage.buffers import ColumnBuffer, KeyedBuffer
from podium_table.history.storage.disk_index import FINGERPRINT_COLUMN
from podium_table.history.storage.tables import StoredColumn, StoredTable

_COLUMN_PREFIX = "column:"
"""Keeps the table's column names apart from those of a `KeyedBuffer`."""


class LabelEncoder:
    """Numbers new labels after those of the categorical column `stored`, as `StoredColumn.concatenate` does.

    Attributes:
        added_codes: The code of each label that `stored` lacks, in ascending order.
    """

    def __init__(self, stored: StoredColumn) -> None:
        self.added_codes: dict[str, int] = {}
        self._stored_codes = stored.get_label_codes()

    def encode_column(self, column: StoredColumn) -> Array:
        """Return the [N] int32 codes of the values of `column`, with -1 for missing."""
        codes, labels = column.categorize()
        stored, added = self._stored_codes, self.added_codes
        renumbered = [
            stored[label] if label in stored else added.setdefault(label, len(stored) + len(added))
            for label in labels
        ]
        return np.array([*renumbered, -1], np.int32)[codes]


class RecentTable:
    """Append-only rows, indexed by key. One thread may append while others read.

    Args:
        stored: The table that they follow.
        on: The names of the key columns.
    """

    def __init__(self, stored: StoredTable, on: Sequence[str]) -> None:
        self._on = on
        self._buffer = KeyedBuffer()
        self._columns = dict(stored.columns)
        self._encoders = {
            name: LabelEncoder(column) for name, column in stored.columns.items() if column.labels is not None
        }
        self._label_buffers = {name: ColumnBuffer() for name in self._encoders}

    def add_batch(self, rows: StoredTable, batch_number: int) -> None:
        """Append `rows` as batch number `batch_number`."""
        columns = {
            _COLUMN_PREFIX + name: self._encode_column(name, column)
            if name in self._encoders
            else column.array
            for name, column in rows.columns.items()
        }
        columns[FINGERPRINT_COLUMN] = rows.fingerprints
        self._buffer.add_rows(rows.hash_keys(self._on), rows.times, columns, batch_number)

    def extend_rows(self, stored: StoredTable, hashes: Array, batch_count: int) -> StoredTable:
        """Return some stored rows, followed by the recent rows of some keys.

        Args:
            stored: Rows of the stored table, with any subset of its columns.
            hashes: [N] key hashes, which may repeat.
            batch_count: The number of leading batches to include.
        """
        if (found := self._buffer.find_rows(np.unique(hashes), batch_count)) is None:
            return stored
        recent = found[1]
        columns = {
            name: replace(self._columns[name], array=np.append(column.array, recent[_COLUMN_PREFIX + name]))
            for name, column in stored.columns.items()
        }
        fingerprints = np.append(stored.fingerprints, recent[FINGERPRINT_COLUMN])
        return replace(stored, columns=columns, fingerprints=fingerprints)

    def _encode_column(self, name: str, column: StoredColumn) -> Array:
        """Return the codes of `column`, and extend the labels and label hashes of column `name`."""
        added_codes = self._encoders[name].added_codes
        previous_count = len(added_codes)
        codes = self._encoders[name].encode_column(column)
        if new_count := len(added_codes) - previous_count:
            known = self._columns[name]
            buffer = self._label_buffers[name]
            if not buffer.row_count:
                buffer.add_rows({"labels": known.categorize()[1], "hashes": known.get_label_hashes()})
            labels = np.array([*islice(reversed(added_codes), new_count)][::-1], object)
            buffer.add_rows({"labels": labels, "hashes": key_hashing.hash_labels(labels)})
            labels, hashes = (values[: buffer.row_count] for values in buffer.columns.values())
            self._columns[name] = StoredColumn.from_hashed_labels(known.array, labels, hashes)
        return codes
