"""Reads tables from files into DataFrames, and writes them back."""

import csv
import gzip
import json
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
import pyarrow.dataset
import pyarrow.parquet
import python_calamine

from podium.atomic_write import write_atomically
from podium.errors import InputError
from podium.parsing import NUMBER_STYLE_KEY, infer_file_number_style
from podium.schema import describe_source
from podium.tabular.delimited import read_delimited_cells
from podium.tabular.headers import apply_header, reject_total_row
from podium.tabular.writers import FEATHER_SUFFIXES, JSON_SUFFIXES, PARQUET_SUFFIXES, get_writer

MAX_COLUMNS = 100_000
BATCH_ROWS = 200_000
WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
MAX_ARCHIVE_BYTES = 64 << 30
MAX_COMPRESSION_RATIO = 200
SMALL_ARCHIVE_BYTES = 64 << 20
"""An archive that expands to no more than this may have any compression ratio."""

_table_cache = ContextVar[tuple[Path, dict[bool, pd.DataFrame]] | None]("table_cache", default=None)
"""The path that `cache_table` names, and its frames by `keep_empty_rows`."""


def read_table(source: pd.DataFrame | Path | str, *, keep_empty_rows: bool = False) -> pd.DataFrame:
    """Read a table. Text cells stay text, so that ids and labels keep their spelling for `podium.schema`.

    Args:
        source: A DataFrame; a delimited text, Parquet, Feather, JSON, JSON Lines or workbook file, by its
            suffix; a .zip of one such file; gzipped text; or a directory of Parquet files.
        keep_empty_rows: In text files and workbooks, keep the rows of empty cells that precede a filled row.
            Rows that are answered by position, without an id, need this.

    Returns:
        The table, with its file's name in `attrs["source"]`, and `attrs["is_text"]` if numbers are text.
    """
    if isinstance(source, pd.DataFrame):
        frame = source.rename(columns=str)
        return _validate_columns(frame, describe_source(frame))
    cache = _table_cache.get()
    frames = cache[1] if cache and cache[0] == Path(source) else {}
    if keep_empty_rows not in frames:
        batches = list(_read_file(Path(source), None, keep_empty_rows))
        frame = batches[0] if len(batches) == 1 else pd.concat(batches, ignore_index=True)
        if NUMBER_STYLE_KEY in frame.attrs:
            reject_total_row(frame)
        frames[keep_empty_rows] = frame
    return frames[keep_empty_rows].copy(deep=False)


@contextmanager
def cache_table(source: object) -> Iterator[None]:
    """Make `read_table` read `source` only once in this context, if it is a path."""
    with _table_cache.set((source, {}) if isinstance(source, Path) else None):
        yield


def read_batches(
    path: pd.DataFrame | Path, rows: int = BATCH_ROWS, *, keep_empty_rows: bool = False
) -> Iterator[pd.DataFrame]:
    """Yield the rows of `read_table` in batches, whose index continues from one to the next.

    Args:
        path: Any source that `read_table` accepts.
        rows: The approximate row count of a batch.
        keep_empty_rows: As for `read_table`.
    """
    if isinstance(path, pd.DataFrame):
        yield from (read_table(path[start : start + rows]) for start in range(0, len(path), rows))
    else:
        yield from _read_file(Path(path), rows, keep_empty_rows)


def count_values(source: pd.DataFrame | Path) -> int:
    """Return rows times columns of `source` without reading it; for text, estimated from the file size."""
    if isinstance(source, pd.DataFrame):
        return source.size
    with _wrap_read_errors(source):
        if dataset := _open_dataset(source):
            return int(dataset.count_rows()) * len(dataset.schema)
        return source.stat().st_size // (2 if source.suffix.lower() in (".gz", ".zip") else 7)


def check_output_format(path: Path) -> None:
    """Raise InputError unless the suffix of `path` names a format that `write_table` writes."""
    get_writer(path)


def write_table(frame: pd.DataFrame, path: Path, header: bool = True) -> None:
    """Write a frame atomically.

    Args:
        frame: The table. Its index is not written.
        path: The output file, whose suffix names the format.
        header: Whether a text file or workbook starts with the column names.
    """
    write_batches([frame], path, header)


def write_batches(frames: Iterable[pd.DataFrame], path: Path, header: bool = True) -> None:
    """Write frames atomically as one table, holding one frame in memory at a time.

    Args:
        frames: Batches with the same columns.
        path: The output file, whose suffix names the format.
        header: Whether a text file or workbook starts with the column names.

    Raises:
        InputError: The suffix is unknown (checked before any frame is consumed), or there is no frame.
    """
    write = get_writer(path)

    def require_frames() -> Iterator[pd.DataFrame]:
        frame = None
        for frame in frames:
            yield frame
        if frame is None:
            raise InputError(f"There are no rows to write to {path}.")

    with write_atomically(path) as temporary_path:
        write(require_frames(), temporary_path, header)


def _read_file(path: Path, batch_rows: int | None, keep_empty_rows: bool) -> Iterator[pd.DataFrame]:
    """Yield a file's checked frames. Without `batch_rows`, there is at least one."""
    start = 0
    attrs: dict[Any, Any] | None = None
    with _wrap_read_errors(path), _extract_archive(path) as member:
        source = str(path)
        suffix = member.suffix.lower()
        is_text = False
        if dataset := _open_dataset(member):
            frames = _read_dataset(dataset, member, batch_rows)
        elif suffix in JSON_SUFFIXES or (suffix == ".gz" and Path(member.stem).suffix in JSON_SUFFIXES):
            frames = iter([_read_json(member)])
            attrs = {"is_text": True}
        elif suffix in WORKBOOK_SUFFIXES:
            source, cells = _read_workbook(member, source)
            frames = apply_header(cells, source, keep_empty_rows)
            is_text = True
        else:
            cells = read_delimited_cells(member, batch_rows or BATCH_ROWS)
            frames = apply_header(cells, source, keep_empty_rows)
            is_text = True
        for frame in frames:
            if attrs is None:
                attrs = {"is_text": True, NUMBER_STYLE_KEY: infer_file_number_style(frame)} if is_text else {}
            frame.attrs = attrs
            frame.index = pd.RangeIndex(start, start + len(frame))
            start += len(frame)
            yield _validate_columns(frame, source)
    if attrs is None and batch_rows is None:
        raise InputError(f"{path} is empty. Give a table with a header row.")


@contextmanager
def _extract_archive(path: Path) -> Iterator[Path]:
    """Yield the one file in a .zip, extracted to a temporary directory; or any other `path` itself."""
    suffix = path.suffix.lower() if path.is_file() else ""
    if suffix == ".gz":
        # gzip records no reliable size, so the ratio is measured on the start of the file.
        with path.open("rb") as compressed_file, gzip.open(compressed_file) as file:
            _check_expansion(path, file.seek(SMALL_ARCHIVE_BYTES + 1), compressed_file.tell())
    if suffix != ".zip" and not (suffix in WORKBOOK_SUFFIXES and zipfile.is_zipfile(path)):
        yield path
        return
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory(prefix="podium-") as directory:
        _check_expansion(path, sum(entry.file_size for entry in archive.infolist()), path.stat().st_size)
        if suffix != ".zip":
            yield path
            return
        members = [
            entry
            for entry in archive.infolist()
            if not entry.is_dir() and not Path(entry.filename).name.startswith(".")
        ]
        if len(members) != 1 or members[0].filename.lower().endswith(".zip"):
            names = [entry.filename for entry in members[:10]]
            raise InputError(f"{path} holds {names}, not one table. Extract it, and name the table's file.")
        if members[0].flag_bits & 1:
            raise InputError(f"{path} is encrypted. Extract it, and name the table's file.")
        with _extract_archive(Path(archive.extract(members[0], directory))) as member:
            yield member


def _check_expansion(path: Path, expanded_bytes: int, compressed_bytes: int) -> None:
    limit = min(MAX_ARCHIVE_BYTES, max(SMALL_ARCHIVE_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes))
    if expanded_bytes > limit:
        raise InputError(
            f"{path} expands to over {limit >> 20:,} MiB. An archive may expand {MAX_COMPRESSION_RATIO} "
            f"times, up to {MAX_ARCHIVE_BYTES >> 30} GiB. If you trust it, extract it and name the table."
        )


def _open_dataset(path: Path) -> Any:
    """Return the Arrow dataset of a Parquet or Feather file or a Parquet directory, else None."""
    if path.is_dir():
        return pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
    if (suffix := path.suffix.lower()) in PARQUET_SUFFIXES | FEATHER_SUFFIXES:
        return pyarrow.dataset.dataset(path, format="parquet" if suffix in PARQUET_SUFFIXES else "feather")
    return None


def _read_dataset(dataset: Any, path: Path, batch_rows: int | None) -> Iterator[pd.DataFrame]:
    if batch_rows is None:
        batches = [dataset.to_table()]
    elif path.is_file() and path.suffix.lower() in PARQUET_SUFFIXES:
        batches = pyarrow.parquet.ParquetFile(path, pre_buffer=False).iter_batches(batch_rows)
    else:
        batches = dataset.to_batches(batch_size=batch_rows, batch_readahead=1, fragment_readahead=1)
    # pandas stores a named index of consecutive integers, such as an id, in the metadata alone.
    indexes = (dataset.schema.pandas_metadata or {}).get("index_columns", []) if path.is_file() else []
    ranges = [index for index in indexes if isinstance(index, dict) and index["name"] is not None]
    start = 0
    for batch in batches:
        frame = batch.to_pandas(**_TO_PANDAS_OPTIONS)
        for index in (index for index in ranges if str(index["name"]) not in frame):
            values = index["start"] + index["step"] * pd.RangeIndex(start, start + len(frame))
            frame[str(index["name"])] = pd.array(values, "Int64")
        start += len(frame)
        yield frame


def _read_json(path: Path) -> pd.DataFrame:
    """Read an array of objects, or one object a line. Numbers stay text, so that ids keep every digit."""
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        text = file.read().strip()
    # The separators keep each record on its own line, so that an error gives the file's line number.
    lines = (f"{line}," if line.strip() else "" for line in text.split("\n"))
    records = decode(text if text.startswith("[") else f"[{'\n'.join(lines).removesuffix(',')}]")
    if not all(isinstance(record, dict) for record in records):
        raise json.JSONDecodeError("Expecting one object for each row", text, 0)
    return pd.DataFrame(records)


def _read_workbook(path: Path, source: str) -> tuple[str, Iterable[pyarrow.RecordBatch]]:
    """Return the name, for error messages, and the cells of the first sheet with several columns."""

    def format_cell(cell: object) -> str:
        return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)

    with python_calamine.CalamineWorkbook.from_path(path) as workbook:
        names = workbook.sheet_names
        sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names)
        # A cover sheet of notes has a single column.
        sheet = next((sheet for sheet in sheets if sheet.width > 1), None)
        sheet = sheet or workbook.get_sheet_by_index(0, load_merged_cells=False)
        rows = sheet.to_python()
    columns = {
        str(index): list(map(format_cell, cells)) for index, cells in enumerate(zip(*rows, strict=True))
    }
    source = f"{source} (sheet {sheet.name!r})" if names[1:] else source
    return source, [pyarrow.record_batch(columns)] if columns else []


# Whole numbers with a blank would otherwise become floats, which lose ids above 2^53.
_TO_PANDAS_OPTIONS: dict[str, Any] = {
    "ignore_metadata": True,
    "date_as_object": False,
    "types_mapper": {pyarrow.int64(): pd.Int64Dtype(), pyarrow.uint64(): pd.UInt64Dtype()}.get,
}
_READ_ERRORS = (
    csv.Error,
    pyarrow.ArrowException,
    python_calamine.CalamineError,
    json.JSONDecodeError,
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    NotImplementedError,
    OSError,
    RecursionError,
)


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is not a file or a directory. Check the path.")
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text: it has the byte {error.object[error.start]:#x}. "
            "Save it with the UTF-8 encoding, or give it the suffix of its format."
        ) from error
    except _READ_ERRORS as error:
        # DuckDB's expected column count includes the spare column.
        cause = re.sub(r"Expected Number of Columns.*", "has more cells than the header.", str(error))
        cause = " ".join(cause.split("Possible")[0].split())[:400]
        expected = "a directory of Parquet files" if path.is_dir() else f"a {path.suffix or 'text'} table"
        raise InputError(f"{path} cannot be read as {expected}: {cause}") from error


def _validate_columns(frame: pd.DataFrame, source: object) -> pd.DataFrame:
    if not 0 < frame.shape[1] <= MAX_COLUMNS:
        raise InputError(f"{source} has {frame.shape[1]:,} columns. Podium reads 1 to {MAX_COLUMNS:,}.")
    for name in frame.columns[frame.columns.duplicated()]:
        raise InputError(f"{source} has two columns named {name!r}. Rename one, or add a header row.")
    frame.attrs["source"] = str(source)
    return frame
