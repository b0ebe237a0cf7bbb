"""Checks of the rows that a refresh adds, against the rows that a bundle holds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, override

import numpy as np
import pandas as pd

from podium.arrays import Array, find_sorted
from podium.errors import InputError
from podium.schema import describe_source
from podium.state import StateDirectory, stored_as
from podium_table.history.storage.clocks import MAX_SCALE_RATIO, MIN_EPOCH_SECONDS, check_same_unit

MIN_KEYS_FOR_FORMAT = 3
MIN_KEYS_FOR_RECURRENCE = 20
"""A refresh may hold only new keys. From these counts on, their format, or their number, shows a mismatch."""
RECENT_QUANTILE = 0.9
MIN_RECURRENCE = 0.5
_KEY_SEPARATOR = "\0"


def check_has_rows(frame: pd.DataFrame) -> None:
    """Raise an InputError if `frame` has no rows."""
    if not len(frame):
        raise InputError(
            f"{describe_source(frame)} has no rows. Check that it is complete, or skip the refresh."
        )


def check_new_times(frame: pd.DataFrame, column: str, times: Array, stored_times: Array) -> None:
    """Raise an InputError if the new times are all missing, or in another unit than the stored ones.

    Args:
        frame: The rows to add, whose source the message names.
        column: The name of the time column.
        times: [N] the parsed times of `frame`.
        stored_times: [M] the times in the bundle, or only the earliest and the latest.
    """
    subject = f"{describe_source(frame)}, column {column!r}"
    if np.isnan(times).all():
        raise InputError(f"{subject} is empty. Give each row its time.")
    check_same_unit(times, stored_times, subject, "the model's table")
    earliest = np.nanmin(times)
    stored_earliest = np.fmin.reduce(stored_times, initial=np.inf)
    if max(MIN_EPOCH_SECONDS, MAX_SCALE_RATIO * earliest) < stored_earliest < np.inf:
        raise InputError(
            f"{subject} has the time {earliest:g}, but the model's table starts at {stored_earliest:g} "
            "(dates count as seconds since 1970). Check that the value is complete, and in the same unit."
        )


@dataclass(frozen=True, eq=False)
class StoredKeys:
    """A key column of a table. Its statistics are cached, so that a check reads only the new keys.

    Attributes:
        labels: The distinct keys, as strings.
        codes: [N], each row's index into `labels`, or -1.
        times: [N], each row's time.
    """

    labels: Array
    codes: Array
    times: Array

    @cached_property
    def label_set(self) -> frozenset[str]:
        """The distinct keys."""
        return frozenset(self.labels)

    def check_new_keys(self, frame: pd.DataFrame, column: str, keys: Array) -> None:
        """Raise an InputError where no key of a frame is stored, and new entities do not explain that.

        Args:
            frame: The rows to add, whose source the message names.
            column: The name of the key's column.
            keys: The frame's distinct keys, as strings.
        """
        subject = f"{describe_source(frame)}, column {column!r}"
        if not len(keys):
            raise InputError(f"{subject} is empty, so no row matches a key. Give each row its key.")
        if len(keys) < MIN_KEYS_FOR_FORMAT or not len(self.labels) or self._has_any_key(keys):
            return
        should_recur = len(keys) >= MIN_KEYS_FOR_RECURRENCE and self._recurrence > MIN_RECURRENCE
        if should_recur or not self._has_matching_format(keys):
            raise InputError(
                f"{subject} matches no key of the model's table: it has {keys[0]!r}, and the model has keys "
                f"such as {self.labels[0]!r}. Check that both spell the key alike. If every key is new, "
                "include one row with a key that the model has."
            )

    def save(self, state: StateDirectory) -> None:
        """Write what `check_new_keys` reads to `state`, from which `SavedKeys` loads it."""
        state.write_array("hashes", self._hashes)
        formats = sorted(self._formats)
        state.write_json("keys", _KeyStatistics(self.labels[:1].tolist(), self._recurrence, formats))

    def _has_any_key(self, keys: Array) -> bool:
        return not self.label_set.isdisjoint(keys)

    @cached_property
    def _hashes(self) -> Array:
        return np.sort(_hash_keys(self.labels))

    @cached_property
    def _recurrence(self) -> float:
        """The fraction of recent keys that also occur earlier: near 1 for users, 0 for sessions."""
        is_dated = np.isfinite(self.times)
        if not is_dated.any():
            return 0.0
        is_recent = self.times >= np.quantile(self.times[is_dated], RECENT_QUANTILE)
        return float(np.isin(np.unique(self.codes[is_recent]), self.codes[~is_recent]).mean())

    @cached_property
    def _formats(self) -> set[tuple[str, int]]:
        return _list_formats(self.labels)

    def _has_matching_format(self, keys: Array) -> bool:
        """Return whether some key has the character classes of a stored key, and its length to within one."""
        return any(
            (classes, length + difference) in self._formats
            for classes, length in _list_formats(keys)
            for difference in (-1, 0, 1)
        )


@dataclass(frozen=True)
class _KeyStatistics:
    examples: Annotated[list[str], stored_as("examples")]
    recurrence: Annotated[float, stored_as("recurrence")]
    formats: Annotated[list[tuple[str, int]], stored_as("formats")]


class SavedKeys(StoredKeys):
    """The keys that `StoredKeys.save` wrote to `state`. `labels` holds only the first."""

    def __init__(self, state: StateDirectory) -> None:
        saved = state.read_json("keys", _KeyStatistics)
        super().__init__(np.array(saved.examples, object), np.zeros(0, np.int32), np.zeros(0))
        hashes = state.read_array("hashes", memory_map=True)
        vars(self).update(_hashes=hashes, _recurrence=saved.recurrence, _formats=set(saved.formats))

    @override
    def _has_any_key(self, keys: Array) -> bool:
        return bool((find_sorted(self._hashes, _hash_keys(keys)) >= 0).any())


def _hash_keys(keys: Array) -> Array:
    return pd.util.hash_array(np.asarray(keys, object), categorize=False)


def _list_formats(keys: Array) -> set[tuple[str, int]]:
    """Return each distinct pair of a key's sorted character classes and its length."""
    text = _KEY_SEPARATOR.join(keys)
    classes = {ord(character): _classify_character(character) for character in set(text)}
    masks = set(text.translate(classes).split(_KEY_SEPARATOR))
    return {("".join(sorted(set(mask))), len(mask)) for mask in masks}


def _classify_character(character: str) -> str:
    """Return "0" for a digit, "A" for an ASCII capital, "a" for another letter, or else `character`."""
    if character.isdecimal():
        return "0"
    return "A" if "A" <= character <= "Z" else "a" if character.isalnum() else character
