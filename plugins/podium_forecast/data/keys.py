"""Series keys that differ only in case or Unicode form."""

import unicodedata
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows

type KeyMatching = Literal["exact", "unicode", "caseless"]


@dataclass(frozen=True)
class KeySpellings:
    """The canonical spelling of each value of each key column.

    Attributes:
        matching: The differences to ignore: none, Unicode form, or Unicode form and case.
        by_column: For each key column, a mapping from normalized values to canonical spellings.
    """

    matching: KeyMatching
    by_column: dict[str, dict[str, str]] = field(default_factory=dict)

    def extend(self, keys: Rows) -> Self:
        """Return a copy that also has these columns' new values, each in its first spelling."""
        by_column = dict(self.by_column)
        for name, values in keys.items():
            added = {self._normalize(value): value for value in pd.unique(values)[::-1]}
            by_column[name] = added | by_column.get(name, {})
        return type(self)(self.matching, by_column)

    def canonicalize(self, rows: Rows) -> Rows:
        """Return `rows` with each known key in its canonical spelling. Unknown keys are unchanged."""
        return rows | {
            name: self._canonicalize_column(name, rows[name]) for name in self.by_column.keys() & rows
        }

    def _canonicalize_column(self, name: str, values: Array) -> Array:
        indices, distinct = pd.factorize(values)
        spellings = self.by_column[name]
        canonical = [spellings.get(self._normalize(value), value) for value in distinct]
        return values if canonical == distinct.tolist() else np.array(canonical, object)[indices]

    def _normalize(self, value: str) -> str:
        if self.matching == "exact":
            return value
        if value.isascii():
            return value.lower() if self.matching == "caseless" else value
        value = unicodedata.normalize("NFKC", value)
        return unicodedata.normalize("NFKC", value.casefold()) if self.matching == "caseless" else value


def infer_spellings(keys: Rows, times: Array, max_conflict_rate: float) -> KeySpellings:
    """Select the loosest matching that merges no distinct series.

    Two spellings that are observed at the same times are distinct series, as case-sensitive ids are.

    Args:
        keys: The key columns of the training rows, each [N].
        times: [N] The rows' times.
        max_conflict_rate: The fraction of the respelled rows that may duplicate another spelling's time.

    Returns:
        The spellings of `keys`.
    """

    def count_duplicates(columns: Rows) -> int:
        return int(pd.DataFrame(dict(enumerate([*columns.values(), times]))).duplicated().sum())

    matchings: tuple[KeyMatching, ...] = ("caseless", "unicode")
    for matching in matchings:
        spellings = KeySpellings(matching).extend(keys)
        canonical = spellings.canonicalize(keys)
        respelled_count = np.any(
            [x != keys[name] for name, x in canonical.items() if x is not keys[name]], axis=0
        ).sum()
        if not respelled_count:
            return spellings
        if count_duplicates(canonical) - count_duplicates(keys) <= max(
            max_conflict_rate * respelled_count, 1
        ):
            return spellings
    return KeySpellings("exact").extend(keys)
