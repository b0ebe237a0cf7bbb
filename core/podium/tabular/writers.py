"""One writer for each output format, chosen by the file's suffix."""

import json
import math
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
import pyarrow.parquet

from podium.errors import InputError

PARQUET_SUFFIXES = {".parquet", ".pq"}
FEATHER_SUFFIXES = {".feather", ".arrow"}
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
TEXT_SUFFIXES = {"", ".csv", ".tsv", ".txt", ".dat", ".out"}
MIN_FORMATTED_COLUMNS = 20
MAX_WORKBOOK_INTEGER = 10**15
"""Spreadsheets keep 15 digits of a number."""

type Writer = Callable[[Iterable[pd.DataFrame], Path, bool], None]


def get_writer(path: Path) -> Writer:
    """Return the writer for the format that `path` names.

    Raises:
        InputError: No writer has that suffix.
    """
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        return partial(_write_arrow, pyarrow.parquet.ParquetWriter)
    if suffix in FEATHER_SUFFIXES:
        return partial(_write_arrow, pyarrow.ipc.new_file)
    if suffix in JSON_SUFFIXES:
        return _write_json
    if suffix == ".xlsx":
        return _write_workbook
    text_suffix = Path(path.stem).suffix.lower() if suffix in (".gz", ".bz2", ".xz", ".zip") else suffix
    if text_suffix in TEXT_SUFFIXES:
        return partial(
            _write_zip if suffix == ".zip" else _write_text, "\t" if text_suffix == ".tsv" else ","
        )
    raise InputError(
        f"{path}: Podium cannot write {text_suffix} files. End the name with .csv or .tsv (and optionally "
        ".gz or .zip), .parquet, .feather, .json, .jsonl or .xlsx."
    )


def _write_text(separator: str, frames: Iterable[pd.DataFrame], file: Any, header: bool) -> None:
    for index, frame in enumerate(frames):
        _format_floats(frame).to_csv(file, mode="a", index=False, header=header and not index, sep=separator)


def _format_floats(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a wide `frame` with its doubles as exact text, which Arrow produces ten times faster."""
    indexes = [index for index, dtype in enumerate(frame.dtypes) if dtype == "float64"]
    if len(indexes) < MIN_FORMATTED_COLUMNS:
        return frame
    cells = frame.to_numpy(object, copy=True)
    for index in indexes:
        text = pyarrow.array(frame.iloc[:, index]).cast(pyarrow.string())
        cells[:, index] = text.to_numpy(zero_copy_only=False)
    return pd.DataFrame(cells, columns=frame.columns, dtype=object, copy=False)


def _write_zip(separator: str, frames: Iterable[pd.DataFrame], path: Path, header: bool) -> None:
    name = path.stem if Path(path.stem).suffix else f"{path.stem}.csv"
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open(name, "w", force_zip64=True) as member,
    ):
        _write_text(separator, frames, member, header)


def _write_arrow(open_writer: Any, frames: Iterable[pd.DataFrame], path: Path, header: bool) -> None:
    with ExitStack() as stack:
        writer = None
        for frame in frames:
            table = pyarrow.Table.from_pandas(frame, preserve_index=False)
            writer = writer or stack.enter_context(open_writer(path, table.schema))
            writer.write_table(table)


def _iterate_rows(frame: pd.DataFrame) -> Iterator[list[Any]]:
    """Yield rows of Python values, with None for missing ones and text for infinities."""
    for row in frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None):
        yield [str(cell) if isinstance(cell, float) and math.isinf(cell) else cell for cell in row]


def _write_json(frames: Iterable[pd.DataFrame], path: Path, header: bool) -> None:
    """Write an array of objects for .json, else one object a line."""
    start, separator, end = ("[", ",\n", "]\n") if path.suffix.lower() == ".json" else ("", "\n", "\n")
    records = (dict(zip(frame, row, strict=True)) for frame in frames for row in _iterate_rows(frame))
    with path.open("w", encoding="utf-8") as file:
        file.write(start)
        for index, record in enumerate(records):
            file.write((separator if index else "") + json.dumps(record, ensure_ascii=False, default=str))
        file.write(end)


def _write_workbook(frames: Iterable[pd.DataFrame], path: Path, header: bool) -> None:
    import xlsxwriter

    def iterate_all_rows() -> Iterator[list[Any]]:
        for index, frame in enumerate(frames):
            if header and not index:
                yield list(frame)
            yield from _iterate_rows(frame)

    with xlsxwriter.Workbook(path, {"constant_memory": True}) as workbook:
        sheet = workbook.add_worksheet()
        for row_index, row in enumerate(iterate_all_rows()):
            for column_index, cell in enumerate(row):
                if cell is None:
                    continue
                is_number = isinstance(cell, float) or (
                    isinstance(cell, int) and abs(cell) < MAX_WORKBOOK_INTEGER
                )
                # `write` would turn text such as "=1+1" into a formula.
                write, value = (sheet.write, cell) if is_number else (sheet.write_string, str(cell))
                if write(row_index, column_index, value):
                    raise InputError(
                        f"{path.name}: row {row_index + 1:,}, column {column_index + 1:,} exceeds a sheet's "
                        "1,048,576 rows, 16,384 columns or 32,767 characters a cell. Write .csv or .parquet."
                    )
