"""The prediction log: the inputs and outputs of answered requests, as MODEL/VERSION/TIME-UUID.parquet."""

import math
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Hashable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import override

import numpy as np
import pyarrow
import pyarrow.parquet

from podium.arrays import Array, count_rows
from podium.atomic_write import wrap_write_errors, write_atomically
from podium_serve.observability.observers import RequestObserver, RequestRecord

INPUT_PREFIX = "input."
OUTPUT_PREFIX = "output."


class PredictionLog(RequestObserver):
    """Writes each delivery as complete files, so that readers never see a partial one.

    Args:
        directory: The log's root, which workers and servers may share. It is created if it is absent.
        interval_seconds: The maximum time between a request and the start of its file's write.

    Raises:
        InputError: `directory` is not writable.
    """

    def __init__(self, directory: Path, interval_seconds: float) -> None:
        self._directory = directory
        self.interval_seconds = interval_seconds
        with wrap_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()

    @override
    def observe_requests(self, records: Sequence[RequestRecord]) -> None:
        records_by_schema = defaultdict(list)
        for record in records:
            if record.code == "OK" and _count_log_rows(record):
                records_by_schema[_get_schema_key(record)].append(record)
        for group in records_by_schema.values():
            first = group[0]
            name = f"{datetime.fromtimestamp(first.start_time, UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex}.parquet"
            with write_atomically(self._directory / first.model / first.version / name) as temporary_path:
                pyarrow.parquet.write_table(_build_table(group), temporary_path, compression="zstd")


def _count_log_rows(record: RequestRecord) -> int:
    return count_rows(record.inputs) if record.is_tabular else 1


def _get_schema_key(record: RequestRecord) -> Hashable:
    """Return a key that is equal for records that fit one file. Optional tensors make them differ."""
    tensors = (*record.inputs.items(), *record.outputs.items())
    columns = frozenset(
        (name, values.dtype, values.shape[1:] if record.is_tabular else None) for name, values in tensors
    )
    return record.model, record.version, frozenset(record.outputs), columns


def _build_table(records: Sequence[RequestRecord]) -> pyarrow.Table:
    first = records[0]
    row_counts = np.array([_count_log_rows(record) for record in records])
    owners = np.repeat(np.arange(len(records)), row_counts)
    microseconds = np.array([round(record.start_time * 1e6) for record in records])
    row_ids = [
        np.full(row_count, None) if record.row_ids is None else record.row_ids
        for record, row_count in zip(records, row_counts, strict=True)
    ]
    columns = {
        "time": pyarrow.array(microseconds[owners], pyarrow.timestamp("us", "UTC")),
        "request_id": pyarrow.array([record.request_id for record in records]).take(owners),
        "row": np.arange(len(owners)) - (row_counts.cumsum() - row_counts)[owners],
        "id": pyarrow.array(np.concatenate(row_ids), pyarrow.string()),
        "model": pyarrow.repeat(first.model, len(owners)),
        "version": pyarrow.repeat(first.version, len(owners)),
    }
    build_column = _build_row_column if first.is_tabular else _build_tensor_column
    for name in first.inputs:
        columns[INPUT_PREFIX + name] = build_column([record.inputs[name] for record in records])
    for name in first.outputs:
        columns[OUTPUT_PREFIX + name] = build_column([record.outputs[name] for record in records])
    return pyarrow.table(columns)


def _build_row_column(parts: list[Array]) -> pyarrow.Array:
    """Concatenate arrays of shape [N, ...]. Each further axis becomes a level of lists."""
    values = np.concatenate(parts)
    column = pyarrow.array(values.ravel())
    for axis in range(values.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(values.shape[:axis]) + 1) * values.shape[axis]
        column = pyarrow.ListArray.from_arrays(offsets, column)
    return column


def _build_tensor_column(parts: list[Array]) -> pyarrow.Array:
    """Return each tensor of `parts`, of any shape, as one cell of nested lists."""
    return pyarrow.array([values.tolist() for values in parts])
