"""Counts of the missing and unseen values of each input, which indicate drift from the training data."""

import threading
from collections import Counter
from collections.abc import Iterable
from itertools import compress

import numpy as np
import onnx

from podium.arrays import Array, Rows, count_rows, find_sorted
from podium.bundle import Bundle
from podium.bundle.storage import GRAPH_FILENAME
from podium.parsing import MISSING_SPELLINGS
from podium_serve.observability.metrics import INPUT_VALUES, MISSING_VALUES, UNSEEN_VALUES

MAX_BUFFERED_BATCHES = 256
MAX_BUFFERED_ROWS = 2048
"""Counting a single row would cost as much as scoring it, so batches are buffered up to these limits."""


class InputCounter:
    """Updates the input metrics of one model.

    Args:
        model: The model's name, for the metric label.
        version: Its version, for the metric label.
        bundle: Its bundle, whose graph holds the training vocabularies.
    """

    def __init__(self, model: str, version: str, bundle: Bundle) -> None:
        self._labels = (model, version)
        self._inputs = bundle.manifest.inputs
        self._vocabularies_by_input = _read_vocabularies(bundle)
        self._buffer: list[Rows] = []
        self._buffered_row_count = 0
        self._lock = threading.Lock()

    def add_rows(self, rows: Rows) -> None:
        """Buffer the scored batch `rows`, and flush the buffer if it is full."""
        with self._lock:
            self._buffer.append(rows)
            self._buffered_row_count += count_rows(rows)
        if len(self._buffer) >= MAX_BUFFERED_BATCHES or self._buffered_row_count >= MAX_BUFFERED_ROWS:
            self.flush()

    def flush(self) -> None:
        """Add the buffered rows to the metrics."""
        with self._lock:
            buffer = self._buffer
            self._buffer = []
            self._buffered_row_count = 0
        for column in self._inputs:
            parts = [rows[column.name] for rows in buffer if column.name in rows]
            if parts := [items for part in parts for items in part] if column.is_list else parts:
                self._count_values(column.name, np.concatenate(parts))

    def _count_values(self, name: str, values: Array) -> None:
        INPUT_VALUES.labels(*self._labels, name).inc(len(values))
        if values.dtype != object:
            MISSING_VALUES.labels(*self._labels, name).inc(int(np.isnan(values).sum()))
            return
        counts = Counter(values.tolist())
        missing_count = sum(counts.pop(spelling, 0) for spelling in MISSING_SPELLINGS)
        MISSING_VALUES.labels(*self._labels, name).inc(missing_count)
        if (vocabulary := self._vocabularies_by_input.get(name)) is not None:
            is_unseen = find_sorted(vocabulary, _hash_values(counts)) < 0
            UNSEEN_VALUES.labels(*self._labels, name).inc(sum(compress(counts.values(), is_unseen.tolist())))


def _read_vocabularies(bundle: Bundle) -> dict[str, Array]:
    """Return the sorted 8-byte hashes of the categories of each input that the graph encodes."""
    names = {column.name for column in bundle.manifest.inputs if not column.is_numeric}
    vocabularies: dict[str, Array] = {}
    nodes = onnx.load(bundle.folder / GRAPH_FILENAME, load_external_data=False).graph.node if names else []
    for node in nodes:
        if node.op_type == "LabelEncoder" and (name := node.input[0]) in names:
            keys = onnx.helper.get_node_attr_value(node, "keys_tensor").string_data
            hashes = _hash_values(map(bytes.decode, keys))
            vocabularies[name] = np.union1d(vocabularies.get(name, hashes), hashes)
    return vocabularies


def _hash_values(values: Iterable[object]) -> Array:
    return np.fromiter(map(hash, values), np.int64)
