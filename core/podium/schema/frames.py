"""Finds the columns of a table by name, and matches its rows by id."""

import re
from collections.abc import Iterable

import pandas as pd

from podium import parsing
from podium.errors import InputError, suggest_name

SAVED_INDEX_NAME = re.compile(r"__index_level_\d+__|__null_dask_index__")


def describe_source(frame: pd.DataFrame) -> str:
    """Return the name of `frame` in error messages: its file, if it was read from one."""
    return frame.attrs.get("source", "the DataFrame")


def find_column(frame: pd.DataFrame, name: str) -> str | None:
    """Return the column of `frame` named `name`, else the only one that differs in case or padding.

    Returns:
        The column's actual name, or None.
    """
    if name in frame.columns:
        return name
    matches = [
        candidate for candidate in frame.columns if candidate.strip().casefold() == name.strip().casefold()
    ]
    return matches[0] if len(matches) == 1 else None


def require_columns(frame: pd.DataFrame, names: Iterable[str | None]) -> pd.DataFrame:
    """Return a frame in which the required columns have exactly the given names.

    Args:
        frame: A table whose names may differ in letter case or padding.
        names: The required columns. None is skipped.

    Raises:
        InputError: A column is missing.
    """
    renames = {}
    for name in filter(None, names):
        if (actual_name := find_column(frame, name)) is None:
            raise InputError(
                f"{describe_source(frame)} has no column {name!r}. {suggest_name(name, frame.columns)}"
            )
        if actual_name != name:
            renames[actual_name] = name
    return frame.rename(columns=renames) if renames else frame.copy(deep=False)


def align_rows_by_id(frame: pd.DataFrame, reference: pd.DataFrame, key: str | None) -> pd.DataFrame:
    """Return the rows of a frame in the order of a reference.

    Args:
        frame: The table to reorder.
        reference: A table with the same ids.
        key: The id column. With None, only the row counts are compared.

    Raises:
        InputError: The row counts or the ids differ.
    """
    if len(frame) != len(reference):
        raise InputError(
            f"{describe_source(frame)} has {len(frame):,} rows, but "
            f"{describe_source(reference)} has {len(reference):,}. "
            "Give one header row, and one row for each of those."
        )
    if key is None:
        return frame
    actual_ids, expected_ids = (
        pd.Index(parsing.to_text(require_columns(table, [key])[key])) for table in (frame, reference)
    )
    if actual_ids.equals(expected_ids):
        return frame
    for value in actual_ids[actual_ids.duplicated()]:
        raise InputError(f"{describe_source(frame)}, column {key!r} has {value!r} twice. Give each row once.")
    for value in expected_ids.difference(actual_ids):
        raise InputError(
            f"{describe_source(frame)}, column {key!r} lacks {value!r}, which "
            f"{describe_source(reference)} has. Add its row."
        )
    return frame.iloc[actual_ids.get_indexer(expected_ids)]


def drop_saved_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the frame without the columns in which pandas saves an unnamed index."""
    return frame.drop(columns=[name for name in frame if SAVED_INDEX_NAME.fullmatch(name)])
