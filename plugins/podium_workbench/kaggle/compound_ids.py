"""Sample ids that join several test columns, such as "3_12_2012-11-02" for store, dept and date."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import reduce
from typing import TypedDict

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.parsing import to_text
from podium.schema import find_column, require_columns

SEPARATORS = ("__", "_", "-", "|", ":", "/", "#", ".", " ")
MAX_PART_COUNT = 5
PROBE_ROW_COUNT = 50
MIN_PART_OVERLAP = 0.3


class CompoundId(TypedDict):
    """The columns of an id in order, and the text between them. A bundle's manifest stores both keys."""

    columns: list[str]
    separator: str


def join_columns(frame: pd.DataFrame, columns: list[str], separator: str = "\x1f") -> Array:
    """Return [N] strings: the values of `columns` in each row of `frame`, with `separator` between them."""
    frame = require_columns(frame, columns)
    return reduce(lambda left, right: left + separator + right, (to_text(frame[name]) for name in columns))


def find_compound_id(sample: pd.DataFrame, test: pd.DataFrame) -> CompoundId | None:
    """Return the columns of `test` whose joined values are exactly the ids in the first column of `sample`.

    >>> test = pd.DataFrame({"dept": [1, 2], "store": [7, 7]})
    >>> find_compound_id(pd.DataFrame({"Id": ["7_2", "7_1"], "sales": 0}), test)
    {'columns': ['store', 'dept'], 'separator': '_'}
    """
    if sample.shape[1] < 2 or test.empty or len(sample) != len(test) or find_column(test, sample.columns[0]):
        return None
    ids = sorted(to_text(sample[sample.columns[0]]))
    probe = test.iloc[:: max(len(test) // PROBE_ROW_COUNT, 1)]

    def are_prefixes(texts: Array) -> bool:
        return all(ids[min(bisect_left(ids, text), len(ids) - 1)].startswith(text) for text in texts)

    def extend_columns(columns: list[str], separator: str) -> Iterator[CompoundId]:
        for extended in ([*columns, name] for name in test if name not in columns):
            texts = join_columns(probe, extended, separator)
            if len(extended) < MAX_PART_COUNT and are_prefixes(texts + separator):
                yield from extend_columns(extended, separator)
            elif columns and are_prefixes(texts) and sorted(join_columns(test, extended, separator)) == ids:
                yield {"columns": extended, "separator": separator}

    separators = (separator for separator in SEPARATORS if separator in ids[0])
    return next((found for separator in separators for found in extend_columns([], separator)), None)


def split_compound_ids(ids: pd.Series, train: pd.DataFrame, date_names: list[str]) -> pd.DataFrame | None:
    """Split ids into the training columns that they join, for a download without a test table.

    Args:
        ids: [N] The sample submission's ids.
        train: The training columns that may be parts of an id.
        date_names: Those that hold dates, which are matched by their format instead of their values.

    Returns:
        N rows with a column for each part, or None if a part matches no column.

    >>> train = pd.DataFrame({"day": ["2024-01-01"], "shop": ["air_7"]})
    >>> split_compound_ids(pd.Series(["air_7_2024-02-01"]), train, ["day"]).to_dict("list")
    {'shop': ['air_7'], 'day': ['2024-02-01']}
    """

    def collect_values(name: str, column: pd.Series) -> set[str]:
        values = set(to_text(column.dropna().drop_duplicates()))
        return {re.sub(r"\d", "0", value) for value in values} if name in date_names else values

    def compute_jaccard_index(name: str, part: pd.Series) -> float:
        values = collect_values(name, part)
        return len(values & known_values[name]) / len(values | known_values[name])

    known_values = {name: collect_values(name, train[name]) for name in train}
    texts = pd.Series(to_text(ids))
    for separator in (separator for separator in SEPARATORS if separator in texts[0]):
        remainder = texts.str.split(separator, regex=False)
        parts: dict[str, pd.Series] = {}
        while remainder.map(len).any():
            lengths = {
                name: min(values, default="").count(separator) + 1 for name, values in known_values.items()
            }
            options = {name: remainder.str[:length].str.join(separator) for name, length in lengths.items()}
            overlaps = [
                0 if name in parts else compute_jaccard_index(name, part) for name, part in options.items()
            ]
            if max(overlaps, default=0) < MIN_PART_OVERLAP:
                break
            name = list(options)[np.argmax(overlaps)]
            parts[name] = options[name]
            remainder = remainder.str[lengths[name] :]
        else:
            return pd.DataFrame(parts)
    return None
