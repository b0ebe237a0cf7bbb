"""Infers how a string column is delimited: into fields by index, or into a set of items."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from podium.arrays import Array, sample_by_stride
from podium.parsing import MISSING_SPELLINGS
from podium_table.strings.expressions import LAST_PART, split_string

DELIMITERS = (" | ", "|", ";", ", ", ",", " - ", " / ", "/", "_", "@", ":", "-", " ", ".")
"""In order of precedence."""
LIST_DELIMITERS = ("|", ";", ",", "/", "+", " ")
ITEM_PADDING = " []{}'\""
MAX_SAMPLE_ROWS = 2000
MIN_DISTINCT_VALUES = 25
"""With fewer values, a tree can separate any set of them in a few splits."""
MAX_FIELD_COUNT = 6
MAX_ITEM_COUNT = 32
MIN_ITEM_ROWS = 5
MIN_DELIMITED_FRACTION = 0.8
MIN_ITEM_COVERAGE = 0.5
"""The fraction of a list column's items that its `MAX_ITEM_COUNT` most frequent ones must account for."""
MIN_WORD_COVERAGE = 0.8
"""The same for spaces as delimiters. The most frequent words of prose account for about half of it."""

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


@dataclass(frozen=True)
class Fields:
    """Strings whose parts have a meaning by index, such as "B/12/P".

    Attributes:
        delimiter: The text between parts.
        indices: The parts that vary. If the part count varies, these are the first and `LAST_PART`.
    """

    delimiter: str
    indices: tuple[int, ...]


@dataclass(frozen=True)
class ItemSet:
    """Strings that list items in any order, such as "wifi, pool".

    Attributes:
        delimiter: The character between items.
        items: The most frequent items, without `ITEM_PADDING`.
    """

    delimiter: str
    items: tuple[str, ...]


def infer_layout(column: Array) -> Fields | ItemSet | None:
    """Return the layout of the [N] strings `column`, or None if they have no parts worth reading.

    >>> infer_layout(np.array([f"B/{number}/{number % 2}" for number in range(30)], object))
    Fields(delimiter='/', indices=(1, 2))
    """
    values = [v for v in pd.unique(sample_by_stride(column, MAX_SAMPLE_ROWS)) if v not in MISSING_SPELLINGS]
    if len(values) < MIN_DISTINCT_VALUES:
        return None
    # The short parts of a UUID repeat by chance, and would give features of noise.
    if sum(bool(_UUID.fullmatch(value)) for value in values) >= MIN_DELIMITED_FRACTION * len(values):
        return None
    text = "".join(values)
    for delimiter in LIST_DELIMITERS:
        if delimiter in text and (item_set := _infer_item_set(values, delimiter)):
            return item_set
    for delimiter in DELIMITERS:
        if delimiter in text and (fields := _infer_fields(values, delimiter)):
            return fields
    return None


def _infer_item_set(values: list[str], delimiter: str) -> ItemSet | None:
    lists = [[part.strip(ITEM_PADDING) for part in split_string(value, delimiter)] for value in values]
    counts = Counter(item for items in lists for item in items if item)
    frequent = {item: count for item, count in counts.most_common(MAX_ITEM_COUNT) if count >= MIN_ITEM_ROWS}
    min_coverage = MIN_WORD_COVERAGE if delimiter == " " else MIN_ITEM_COVERAGE
    if len(frequent) < 2 or sum(frequent.values()) < min_coverage * counts.total():
        return None
    # A field's values keep their index, whereas an item's index depends on the other items of its list.
    first_items = {items[0] for items in lists}
    later_items = {item for items in lists for item in items[1:]}
    moves = len(frequent.keys() & first_items & later_items) >= len(frequent) / 2
    has_fixed_length = len(set(map(len, lists))) == 1
    return ItemSet(delimiter, tuple(frequent)) if moves and not has_fixed_length else None


def _infer_fields(values: list[str], delimiter: str) -> Fields | None:
    counts = np.array([value.count(delimiter) + 1 for value in values])
    if (counts > 1).mean() < MIN_DELIMITED_FRACTION or counts.mean() > MAX_FIELD_COUNT:
        return None
    mode = int(np.bincount(counts).argmax())
    if (counts == mode).mean() < MIN_DELIMITED_FRACTION:
        return Fields(delimiter, (0, LAST_PART))
    splits = [value.split(delimiter) for value in values]
    varying = tuple(i for i in range(mode) if len({tuple(parts[i : i + 1]) for parts in splits}) > 1)
    # The only varying part, such as the 17 of "row_17", says no more than the whole string.
    return Fields(delimiter, varying) if len(varying) > 1 else None
