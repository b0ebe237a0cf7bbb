"""The typed rows of one side file, sorted by time."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd

from podium.arrays import Array, RowsView
from podium.parsing import MISSING_SPELLINGS, to_text
from podium.preemption import allow_preemption
from podium.schema import ColumnType, require_columns, to_rows
from podium.segmented_table import SegmentedTable
from podium.state import StateDirectory, stored_as
from podium_table.history.storage import key_hashing
from podium_table.history.storage.clocks import EventClock, are_dates
from podium_table.history.storage.refresh_checks import StoredKeys, check_has_rows, check_new_times

log = logging.getLogger("podium")

MAX_INLINE_LABELS = 1000
"""A column with more labels stores them in a file of their own, which a refresh does not read."""


@dataclass(frozen=True, eq=False)
class StoredColumn:
    """A numeric or categorical column of a side table.

    Attributes:
        array: [N] numbers with NaN for missing or, with `labels`, int32 codes with -1 for missing. Codes
            follow first appearance, so new events never renumber old ones.
    """

    array: Array
    _labels: Array | RowsView | None = None
    _cache: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def labels(self) -> Array | None:
        """The category of each code, or None for numbers. Saved labels are read on their first use."""
        labels = self._labels
        return labels if labels is None or isinstance(labels, np.ndarray) else labels["label"]

    @property
    def is_categorical(self) -> bool:
        """Whether the column has `labels`."""
        return self._labels is not None

    @classmethod
    def from_series(cls, column: pd.Series, order: Array | slice = slice(None)) -> Self:
        """Return the rows `order` of `column`, encoded as a categorical column."""
        allow_preemption()
        values = column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array
        codes, distinct = pd.factorize(values[order])
        # The general conversion takes milliseconds even for one row, which every appended event would pay.
        if (labels := _find_plain_labels(distinct)) is not None:
            return cls(codes.astype(np.int32), labels)
        text = pd.Series(to_text(pd.Series(distinct)), dtype=object)
        merged, labels = pd.factorize(text.mask(text.isin(MISSING_SPELLINGS)))
        return cls(np.append(merged, -1).astype(np.int32)[codes], np.asarray(labels, object))

    @classmethod
    def from_hashed_labels(cls, codes: Array, labels: Array, hashes: Array) -> Self:
        """Return a categorical column of [N] `codes`, whose [L] `labels` have the key `hashes`."""
        return cls(codes, labels, {"hashes": hashes})

    def take_rows(self, indices: Array | slice) -> Self:
        """Return the rows at `indices`, with numbers as float64. The label hashes stay cached."""
        array = self.array[indices]
        return replace(self, array=array if self.is_categorical else array.astype(float, copy=False))

    def get_hashes(self, indices: Array) -> Array:
        """Return the uint64 key hashes at `indices`, [M]. The index -1 gives `NO_KEY`."""
        if not self.is_categorical:
            return key_hashing.hash_column(self.get_numbers(indices))
        return _take_or_fill(self.get_label_hashes(), self.get_codes(indices), key_hashing.NO_KEY)

    def get_label_hashes(self) -> Array:
        """Return the key hash of each label of a categorical column, [L]."""
        if "hashes" not in self._cache:
            allow_preemption()
            self._cache["hashes"] = key_hashing.hash_labels(self.categorize()[1])
            allow_preemption()
        return self._cache["hashes"]

    def get_label_codes(self) -> dict[str, int]:
        """Return the code of each label of a categorical column."""
        if "codes" not in self._cache:
            self._cache["codes"] = {label: code for code, label in enumerate(self.categorize()[1])}
        return self._cache["codes"]

    def get_codes(self, indices: Array) -> Array:
        """Return the category codes at `indices`, [M]. The index -1 gives -1."""
        return _take_or_fill(self.array, indices, -1)

    def get_numbers(self, indices: Array) -> Array:
        """Return the values or codes at `indices` as float64, [M]. The index -1 gives NaN."""
        if not self.is_categorical:
            return _take_or_fill(self.array, indices, np.nan).astype(float, copy=False)
        codes = self.get_codes(indices)
        return np.where(codes < 0, np.nan, codes)

    def categorize(self) -> tuple[Array, Array]:
        """Return [N] codes (-1 for missing) and their labels, also for a numeric column."""
        if self.labels is None:
            return StoredColumn.from_series(pd.Series(self.array)).categorize()
        return self.array, self.labels

    def concatenate(self, *newer: StoredColumn) -> StoredColumn:
        """Return this column followed by the `newer` ones, whose codes are renumbered."""
        if self.labels is None:
            return StoredColumn(np.concatenate([column.array for column in (self, *newer)]))
        parts = [column.categorize() for column in newer]
        codes, labels = pd.factorize(np.concatenate([self.labels, *(part[1] for part in parts)]))
        arrays = [self.array]
        start = len(self.labels)
        for array, part_labels in parts:
            arrays.append(np.append(codes[start : start + len(part_labels)], -1).astype(np.int32)[array])
            start += len(part_labels)
        return StoredColumn(np.concatenate(arrays), labels)


@dataclass(frozen=True, eq=False)
class StoredTable:
    """The rows of one side file.

    Attributes:
        types: The type of every column that training read. `columns` may hold fewer.
        time: The name of the time column, or None.
        columns: The columns by name, each of shape [N].
        fingerprints: [N] a hash of each whole row, by which a refresh detects duplicates.
        clock: The conversion from written to stored times. With None they are equal.
        delay: The time from an event until it is known, which the stored times include.
    """

    types: list[ColumnType]
    time: str | None
    columns: dict[str, StoredColumn]
    fingerprints: Array
    clock: EventClock | None = None
    delay: float = 0.0

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        types: list[ColumnType],
        time: str | None,
        clock: EventClock | None = None,
        delay: float = 0.0,
    ) -> Self:
        """Parse a DataFrame and sort it by time.

        Args:
            frame: The rows as read.
            types: The columns to keep, with their types.
            time: The name of the time column, or None.
            clock: The conversion to apply to the times, or None.
            delay: The time from an event until it is known.
        """
        allow_preemption()
        frame = require_columns(frame, [column.name for column in types])
        allow_preemption()
        numbers = to_rows(frame, [column for column in types if column.is_numeric])
        allow_preemption()
        times = _mask_infinite(numbers[time]) if time else np.zeros(len(frame))
        if time and clock:
            times = clock.compute_known_times(frame[time], times)
        if delay:
            # A row sees events strictly before its time, and one exactly `delay` later must see this one.
            times = np.nextafter(times + delay, -np.inf)
        order = np.argsort(times, kind="stable")
        columns = {
            name: StoredColumn(_mask_infinite(numbers[name][order]))
            if name in numbers
            else StoredColumn.from_series(frame[name], order)
            for name in (column.name for column in types)
        }
        fingerprints = _compute_fingerprints(columns.values())
        if time and (clock or delay):
            columns[time] = StoredColumn(times[order])
        return cls(types, time, columns, fingerprints, clock, delay)

    def parse_newer(self, frame: pd.DataFrame, added_keys: Mapping[str, Set[str]]) -> StoredTable:
        """Return the rows of a refresh, parsed like this table and checked against it.

        Args:
            frame: The rows to add.
            added_keys: For each column that the table is joined on, the keys of earlier refreshes that are
                not in this table yet.

        Raises:
            InputError: The frame has no rows, times in another unit, or keys that match nothing.
        """
        check_has_rows(frame)
        clock = self.clock
        if self.time:
            time_type = next(column for column in self.types if column.name == self.time)
            times = _mask_infinite(to_rows(frame, [time_type])[self.time])
            allow_preemption()
            check_new_times(frame, self.time, times, self.time_range)
            # One midnight may be a clock time, but a file of several, and of nothing else, holds dates.
            if clock and are_dates(times) and np.nanmin(times) < np.nanmax(times):
                clock = replace(clock, has_dates_only=True)
        newer = StoredTable.from_frame(frame, self.types, self.time, clock, self.delay)
        allow_preemption()
        for name, known_keys in added_keys.items():
            if known_keys.isdisjoint(keys := newer.get_keys(name).labels):
                self.get_keys(name).check_new_keys(frame, name, keys)
        return newer

    def get_keys(self, name: str) -> StoredKeys:
        """Return the column `name` as keys."""
        if name not in self.keys_by_column:
            codes, labels = self.columns[name].categorize()
            self.keys_by_column[name] = StoredKeys(labels, codes, self.times)
        return self.keys_by_column[name]

    @cached_property
    def keys_by_column(self) -> dict[str, StoredKeys]:
        """The cache of `get_keys`."""
        return {}

    def get_distinct_hashes(self, names: tuple[str, ...]) -> Array:
        """Return the sorted distinct hashes of the key that consists of the columns `names`."""
        if names not in self.distinct_hashes:
            self.distinct_hashes[names] = np.sort(pd.unique(self.hash_keys(names)))
        return self.distinct_hashes[names]

    @cached_property
    def distinct_hashes(self) -> dict[tuple[str, ...], Array]:
        """The cache of `get_distinct_hashes`."""
        return {}

    @cached_property
    def time_range(self) -> Array:
        """[2] the earliest and the latest time, or NaN."""
        return np.array([extreme.reduce(self.times, initial=np.nan) for extreme in (np.fmin, np.fmax)])

    @cached_property
    def sorted_fingerprints(self) -> Array:
        """[N] the fingerprints in ascending order."""
        return np.sort(self.fingerprints)

    def __len__(self) -> int:
        return len(self.fingerprints)

    @property
    def times(self) -> Array:
        """[N] event times: -inf if the table is undated."""
        return self.columns[self.time].array if self.time else np.full(len(self), -np.inf)

    def select_columns(self, names: Collection[str]) -> Self:
        """Return the table with only the columns in `names` and the time column."""
        return replace(
            self,
            columns={
                name: column for name, column in self.columns.items() if name in names or name == self.time
            },
        )

    def hash_keys(self, names: Iterable[str]) -> Array:
        """Return the [N] uint64 hashes of the key that consists of the columns `names`."""
        rows = np.arange(len(self))
        return key_hashing.combine_hashes([self.columns[name].get_hashes(rows) for name in names])

    def take_rows(self, indices: Array | slice) -> Self:
        """Return the rows at `indices`, in memory."""
        columns = {name: values.take_rows(indices) for name, values in self.columns.items()}
        return replace(self, columns=columns, fingerprints=self.fingerprints[indices])

    def concatenate(self, *newer: StoredTable) -> Self:
        """Return this table followed by the rows of the `newer` ones."""
        columns = {
            name: values.concatenate(*(table.columns[name] for table in newer))
            for name, values in self.columns.items()
        }
        fingerprints = np.concatenate([self.fingerprints, *(table.fingerprints for table in newer)])
        return replace(self, columns=columns, fingerprints=fingerprints)

    def drop_stored_rows(self, stored: StoredTable, added_counts: Counter[int] | None = None) -> Self:
        """Return the multiset difference between these rows and the rows that a model holds.

        Args:
            stored: The model's table.
            added_counts: The number of further rows that it holds, by fingerprint.
        """
        allow_preemption()
        fingerprints = self.fingerprints
        stored_counts = stored.sorted_fingerprints.searchsorted(fingerprints, "right")
        stored_counts -= stored.sorted_fingerprints.searchsorted(fingerprints)
        if added_counts:
            stored_counts += np.array([added_counts.get(value, 0) for value in fingerprints.tolist()], int)
        if not stored_counts.any():
            return self
        is_new = pd.Series(fingerprints).groupby(fingerprints).cumcount().to_numpy() >= stored_counts
        if not is_new.all():
            log.info("Skipping %d rows that the model already holds.", (~is_new).sum())
        return self.take_rows(np.flatnonzero(is_new))

    def save(self, state: StateDirectory, key: str, *, memory_map: bool) -> None:
        """Write the table.

        Args:
            state: The directory to write to.
            key: The prefix of the file names.
            memory_map: Whether to write one `.npy` file per column, instead of one smaller Parquet file.
        """
        arrays = [self.fingerprints, *(column.array for column in self.columns.values())]
        if memory_map:
            for index, array in enumerate(arrays):
                state.write_array(f"{key}-{index}", array)
        else:
            state.write_table(key, {str(index): array for index, array in enumerate(arrays)})
        labels = {
            name: _save_labels(column.labels, state, f"{key}-labels{index}")
            for index, (name, column) in enumerate(self.columns.items())
        }
        state.write_json(key, _TableMetadata(self.types, self.time, labels, self.clock, self.delay))

    @classmethod
    def load(cls, state: StateDirectory, key: str, *, memory_map: bool) -> Self:
        """Return the table that `save` wrote with the same `state`, `key` and `memory_map`."""
        metadata = state.read_json(key, _TableMetadata)
        if memory_map:
            fingerprints, *arrays = (
                state.read_array(f"{key}-{index}", memory_map=True)
                for index in range(1 + len(metadata.labels))
            )
        else:
            fingerprints, *arrays = state.read_table(key).values()
        columns = {
            name: StoredColumn(array, _load_labels(labels, state))
            for (name, labels), array in zip(metadata.labels.items(), arrays, strict=True)
        }
        return cls(metadata.types, metadata.time, columns, fingerprints, metadata.clock, metadata.delay)


@dataclass(frozen=True)
class _TableMetadata:
    types: Annotated[list[ColumnType], stored_as("types")]
    time: Annotated[str | None, stored_as("time")]
    labels: Annotated[dict[str, list[str] | str | None], stored_as("labels")]
    """By column, the labels or the key of their file."""
    clock: Annotated[EventClock | None, stored_as("clock")] = None
    delay: Annotated[float, stored_as("delay")] = 0.0


def _save_labels(labels: Array | None, state: StateDirectory, key: str) -> list[str] | str | None:
    if labels is None or len(labels) <= MAX_INLINE_LABELS:
        return None if labels is None else labels.tolist()
    state.write_table(key, {"label": labels})
    return key


def _load_labels(saved: list[str] | str | None, state: StateDirectory) -> Array | RowsView | None:
    if isinstance(saved, str):
        return SegmentedTable.load(state, saved)
    return None if saved is None else np.array(saved, object)


def _find_plain_labels(distinct: Array) -> Array | None:
    """Return `distinct` as strings if it holds integers, or strings that `to_text` leaves as they are."""
    if distinct.dtype.kind in "iu":
        return np.array(list(map(str, distinct.tolist())), object)
    if distinct.dtype != object or pd.api.types.infer_dtype(distinct) != "string":
        return None
    labels = distinct.tolist()
    is_plain = ".0" not in " ".join(labels) and labels == list(map(str.strip, labels))
    return distinct if is_plain and MISSING_SPELLINGS.isdisjoint(labels) else None


def _take_or_fill(array: Array, indices: Array, missing: float) -> Array:
    taken = array.take(indices) if len(array) else np.empty(len(indices), array.dtype)
    taken[indices < 0] = missing
    return taken


def _mask_infinite(numbers: Array) -> Array:
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _compute_fingerprints(columns: Collection[StoredColumn]) -> Array:
    fingerprints = np.zeros(1, np.uint64)
    for values in columns:
        allow_preemption()
        if values.labels is None:
            hashes = pd.util.hash_array(values.array)
        else:
            hashes = pd.util.hash_array(np.append(values.labels, ""), categorize=False)[values.array]
        fingerprints = fingerprints * np.uint64(1_000_003) + hashes
    return fingerprints
