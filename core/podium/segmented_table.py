"""An append-only table of step state, which a refresh extends without reading or writing its stored rows.

The table is a sequence of Parquet files, its segments: `KEY.parquet`, `KEY.1.parquet` and so on. A save
links the segments that it keeps, and merges the last ones so that their sizes decrease geometrically. A table
of N rows therefore has O(log N) segments, and each row is written O(log N) times.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Self, override

import numpy as np
import pyarrow
from pyarrow import parquet

from podium.arrays import Array, Rows, RowsView, concatenate_rows, count_rows
from podium.errors import InputError
from podium.state import StateDirectory

MIN_SIZE_RATIO = 2
"""A segment is kept only if it has this many times the rows of all later ones."""
MIN_MAPPED_BYTES = 1 << 16
"""A smaller file is read at once, and is copied instead of linked."""


class _SavedSegment:
    """A Parquet file that stays readable after a refresh or a deployment has replaced `path`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self._stat = os.fstat(file.fileno())
            self._is_mapped = self._stat.st_size >= MIN_MAPPED_BYTES
            self._buffer = pyarrow.py_buffer(np.memmap(file, mode="r") if self._is_mapped else file.read())
        metadata = parquet.read_metadata(pyarrow.BufferReader(self._buffer))
        self.row_count: int = metadata.num_rows
        self.column_names: list[str] = metadata.schema.to_arrow_schema().names

    def read_rows(self) -> Rows:
        try:
            frame = parquet.ParquetFile(pyarrow.BufferReader(self._buffer)).read().to_pandas()
        except (OSError, ValueError) as error:
            raise InputError(f"{self._path} is damaged: {error}. Copy or export the bundle again.") from error
        return {name: column.to_numpy() for name, column in frame.items()}

    def save(self, destination: Path) -> None:
        # The mapping prevents the reuse of the inode, so an equal inode is the same file.
        if self._is_mapped:
            with suppress(OSError):
                os.link(self._path, destination)
                if os.path.samestat(destination.stat(), self._stat):
                    return
        destination.unlink(missing_ok=True)
        destination.write_bytes(self._buffer)


class SegmentedTable(Mapping[str, Array]):
    """Immutable columns of shape [N], which are decoded and concatenated on their first use.

    Args:
        segments: At least one file or set of rows, all with the same columns.
        transform: Converts the concatenation of several segments to the columns. It must give the same result
            whether or not it has already been applied to leading segments.
    """

    def __init__(
        self, segments: Sequence[_SavedSegment | Rows], transform: Callable[[Rows], Rows] | None = None
    ) -> None:
        self._segments = segments
        self._transform = transform

    @classmethod
    def from_rows(cls, rows: RowsView) -> SegmentedTable:
        """Return `rows` itself if it is a segmented table, and otherwise a table of one segment."""
        return rows if isinstance(rows, SegmentedTable) else cls([dict(rows)])

    @classmethod
    def load(cls, state: StateDirectory, key: str, transform: Callable[[Rows], Rows] | None = None) -> Self:
        """Open the table that `save` or `StateDirectory.write_table` wrote to `state` under `key`."""
        paths = (state.path / f"{_get_segment_key(key, index)}.parquet" for index in count())
        return cls([_SavedSegment(path) for path in (next(paths), *takewhile(Path.exists, paths))], transform)

    def add_rows(self, rows: Rows, transform: Callable[[Rows], Rows] | None = None) -> SegmentedTable:
        """Return a table of these segments followed by `rows`, with `transform`."""
        return SegmentedTable([*self._segments, rows], transform)

    def save(self, state: StateDirectory, key: str) -> None:
        """Write the table to `state`, which has no file of `key` yet."""
        row_counts = [_count_segment_rows(segment) for segment in self._segments]
        state.path.mkdir(parents=True, exist_ok=True)
        for index, segment in enumerate(self._segments):
            segment_key = _get_segment_key(key, index)
            later_count = sum(row_counts[index + 1 :])
            if not isinstance(segment, _SavedSegment) or row_counts[index] < MIN_SIZE_RATIO * later_count:
                state.write_table(segment_key, self._concatenate_segments(index) if index else self._columns)
                return
            segment.save(state.path / f"{segment_key}.parquet")

    @override
    def __getitem__(self, name: str) -> Array:
        return self._columns[name]

    @override
    def __iter__(self) -> Iterator[str]:
        first = self._segments[0]
        return iter(first.column_names if isinstance(first, _SavedSegment) else first)

    @override
    def __len__(self) -> int:
        return sum(1 for _ in self)

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._columns,)

    @cached_property
    def _columns(self) -> Rows:
        rows = self._concatenate_segments(0)
        return self._transform(rows) if self._transform and len(self._segments) > 1 else rows

    def _concatenate_segments(self, start: int) -> Rows:
        parts = [x.read_rows() if isinstance(x, _SavedSegment) else x for x in self._segments[start:]]
        return concatenate_rows(parts) if len(parts) > 1 else parts[0]


def _count_segment_rows(segment: _SavedSegment | Rows) -> int:
    if isinstance(segment, _SavedSegment):
        return segment.row_count
    return count_rows(segment) if segment else 0


def _get_segment_key(key: str, index: int) -> str:
    return f"{key}.{index}" if index else key
