"""The tables of a Kaggle download, and the helpers that all inference from them uses."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from podium.errors import InputError
from podium.reading import read_table
from podium.schema import ColumnType, drop_saved_index, find_column, infer_types, to_rows
from podium_workbench.kaggle.compound_ids import split_compound_ids

SUFFIXES = (
    *(text + archive for archive in ("", ".gz", ".zip") for text in (".csv", ".tsv")),
    *(".parquet", ".pq", ".feather", ".jsonl", ".ndjson", ".xlsx"),
    *(".parquet.zip", ".json.zip", ".jsonl.zip", ".xlsx.zip", ".json", ".zip"),
)

ID_COLUMN_NAME = re.compile(r"(?i:(^|[_ .])id)$|[a-z]I[dD]$")
TIME_COLUMN_NAME = re.compile(
    r"(?i:(^|[^a-z])(t|ts|time|timestamp|epoch|date|datetime|day|week|month|year|period|step)($|[^a-z]))"
    r"|[a-z](Time|Date)"
)
MIN_ENCODED_TIME = 1e7
"""Dates as YYYYMMDD and epoch times exceed this, and durations rarely do."""


@dataclass(frozen=True)
class InferredKey:
    """The inferred value of a task key.

    Attributes:
        value: The value, or None if it is ambiguous.
        reason: The evidence, as a sentence.
        choices: The candidates of an ambiguous key.
    """

    value: Any
    reason: str
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Download:
    """The tables in a contest's directory.

    Attributes:
        files: Paths by task key: those of "train", "test" and "sample_submission" that exist.
        others: The remaining tables, which may be side tables.
    """

    files: dict[str, Path]
    others: list[Path]

    @classmethod
    def from_directory(cls, directory: Path) -> Download:
        """Return the download in `directory`.

        Raises:
            InputError: Several files match one task key.
        """
        tables = _list_tables(directory)
        patterns = {"sample_submission": r"submission|^sample$", "train": "train", "test": "test|^queries$"}
        files: dict[str, Path] = {}
        for key, pattern in patterns.items():
            candidates = [
                path
                for path in tables
                if re.search(pattern, get_table_stem(path)) and path not in files.values()
            ]
            candidates = [path for path in candidates if not _may_be_other_data(path)] or candidates
            exact_matches = [
                path for path in candidates if get_table_stem(path).replace("_", "") == key.replace("_", "")
            ] or candidates
            if len(exact_matches) > 1:
                names = ", ".join(path.name for path in exact_matches)
                raise InputError(f"{directory}: `{key}` could be {names}. Write a task.toml that names one.")
            if exact_matches:
                files[key] = exact_matches[0]
        return cls(
            files, [path for path in tables if path not in files.values() and not _may_be_other_data(path)]
        )

    @cached_property
    def train(self) -> pd.DataFrame:
        """The training table."""
        return drop_saved_index(read_table(self.files["train"]))

    @cached_property
    def test(self) -> pd.DataFrame:
        """The test table. Without one, the keys that the sample submission lists, or an empty frame."""
        if "test" in self.files:
            return drop_saved_index(read_table(self.files["test"]))
        if "train" not in self.files or self.sample.shape[1] < 2 or self.sample.empty:
            return pd.DataFrame()
        date_names = [column.name for column in find_date_columns(self.train)]
        keys = self.sample.iloc[:, :-1]
        if not all(find_column(self.train, name) for name in keys):
            names = [name for name in self.train if not has_fractions(self.train[name])]
            parts = split_compound_ids(keys.iloc[:, 0], self.train[names], date_names)
            keys = pd.DataFrame() if parts is None else parts
        # Keys are enough for a forecast, but other tasks would lack their features.
        return keys if any(find_column(keys, name) for name in date_names) else pd.DataFrame()

    @cached_property
    def sample(self) -> pd.DataFrame:
        """The sample submission, or an empty frame."""
        path = self.files.get("sample_submission")
        return drop_saved_index(read_table(path)) if path else pd.DataFrame()

    @property
    def answer_columns(self) -> list[str]:
        """The sample's columns that hold answers."""
        names = list(self.sample)[1:] or list(self.sample)
        return [name for name in names if self.is_missing_from_test(name)]

    def is_missing_from_test(self, name: str) -> bool:
        """Return whether the test has no value in the column `name`."""
        return (found := find_column(self.test, name)) is None or bool(self.test[found].isna().all())


def find_date_columns(frame: pd.DataFrame) -> Iterator[ColumnType]:
    """Yield the time columns of `frame`. Invalid columns are skipped, since the run reports them."""
    return (column for column in _infer_valid_types(frame) if column.role == "time")


def find_time_columns(frame: pd.DataFrame) -> list[ColumnType]:
    """Return the date columns of `frame`, and then its numbers that are named and sized like timestamps."""
    numbers = [
        column
        for column in find_numeric_columns(frame[list(filter(TIME_COLUMN_NAME.search, frame))])
        if pd.Series(to_rows(frame, [column])[column.name]).min() > MIN_ENCODED_TIME
    ]
    return [*find_date_columns(frame), *numbers]


def find_numeric_columns(frame: pd.DataFrame) -> Iterator[ColumnType]:
    """Yield the valid number columns of `frame`."""
    return (column for column in _infer_valid_types(frame) if column.role == "number")


def _infer_valid_types(frame: pd.DataFrame) -> Iterator[ColumnType]:
    for name in frame:
        with suppress(InputError):
            yield from infer_types(frame[[name]])


def has_fractions(column: pd.Series) -> bool:
    """Return whether `column` holds numbers with a fractional part, which are measurements and not keys."""
    return bool(column.dropna().head(1000).astype("str").str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").any())


def _list_tables(directory: Path) -> list[Path]:
    """Return the tables in a directory, without the archives that were extracted beside them."""
    paths = [
        path
        for path in sorted(directory.iterdir())
        if get_table_stem(path)
        and not path.name.startswith((".", "~$"))
        and (path.is_file() or path.suffix == ".parquet")
    ]

    extracted = {get_table_stem(path) for path in paths if path.suffix.lower() != ".zip"}
    return [path for path in paths if path.suffix.lower() != ".zip" or get_table_stem(path) not in extracted]


def _may_be_other_data(path: Path) -> bool:
    """Return whether the suffix is also that of images, metadata or a data dictionary."""
    return path.name.lower().removeprefix(get_table_stem(path)) in (".zip", ".json", ".xlsx")


def get_table_stem(path: Path) -> str:
    """Return the lower-case name of `path` without its table suffix, or "" if it has none."""
    name = path.name.lower()
    return next((name.removesuffix(suffix) for suffix in SUFFIXES if name.endswith(suffix)), "")
