"""Finds the columns on which two tables join, from their names and values."""

import re
from itertools import combinations
from pathlib import Path

import pandas as pd

from podium.categories import is_boolean
from podium.reading import read_batches
from podium.schema import drop_saved_index, find_column, require_columns
from podium_workbench.kaggle.compound_ids import join_columns
from podium_workbench.kaggle.download import has_fractions

MAX_VALUE_COUNT = 10_000_000
"""The number of a table's cells after which inference stops reading it."""
MIN_KEY_OVERLAP = 0.3
"""The fraction of keys that a side table and its parent must share, relative to the one with fewer."""
MAX_KEY_CANDIDATES = 6
MAX_KEY_LENGTH = 3
KEY_COLUMN_NAME = re.compile(r"(?i)id|key|code|nbr|no$|num")


def read_leading_rows(path: Path) -> tuple[pd.DataFrame, bool]:
    """Return the first rows of a table, up to about `MAX_VALUE_COUNT` cells, and whether they are all."""
    batches: list[pd.DataFrame] = []
    is_complete = True
    for batch in read_batches(path):
        if sum(previous.size for previous in batches) >= MAX_VALUE_COUNT:
            is_complete = False
            break
        batches.append(batch)
    return drop_saved_index(pd.concat(batches or [pd.DataFrame()], ignore_index=True)), is_complete


def compute_key_overlap(keys: pd.DataFrame, parent: pd.DataFrame) -> float:
    """Return the fraction of distinct `keys` that `parent` also has, relative to the one with fewer."""
    names = list(keys)
    own_keys, parent_keys = (
        set(join_columns(require_columns(frame, names)[names].dropna().drop_duplicates(), names))
        for frame in (keys, parent)
    )
    return len(own_keys & parent_keys) / max(min(len(own_keys), len(parent_keys)), 1)


def list_key_candidates(rows: pd.DataFrame, parent: pd.DataFrame) -> list[str]:
    """Return the columns of `parent` that `rows` may join on, the most likely first."""
    distinct_counts = {
        name: rows[found].nunique()
        for name in parent
        if (found := find_column(rows, name))
        and not has_fractions(rows[found])
        and not is_boolean(rows[found].drop_duplicates())
        and compute_key_overlap(rows[[found]], parent) >= MIN_KEY_OVERLAP
    }
    names = sorted(
        distinct_counts, key=lambda name: (not KEY_COLUMN_NAME.search(name), -distinct_counts[name])
    )
    if sum(bool(KEY_COLUMN_NAME.search(name)) for name in names) > 1:
        # Beside a foreign key, "id" numbers the table's own rows.
        names = [name for name in names if name.casefold() != "id"]
    return names[:MAX_KEY_CANDIDATES]


def find_unique_key(
    rows: pd.DataFrame, parent: pd.DataFrame, candidates: list[str], time: str | None = None
) -> list[str] | None:
    """Return the fewest `candidates` that identify a row and also match `parent`, or None.

    Args:
        rows: The side table.
        parent: The table that it joins.
        candidates: Columns of both, the most likely first.
        time: A column of `rows` that helps to identify a row, and is not part of the result.
    """
    for length in range(1, MAX_KEY_LENGTH + 1):
        for names in map(list, combinations(candidates, length)):
            is_unique = not rows.duplicated([*names, *filter(None, [time])]).any()
            if is_unique and compute_key_overlap(rows[names], parent) >= MIN_KEY_OVERLAP:
                return names
    return None
