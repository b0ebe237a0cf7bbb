"""Turns rows of strings, from delimited files and workbooks, into frames that are named by their header."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute

from podium.arrays import Array
from podium.errors import InputError
from podium.parsing import BLANK_SPELLINGS

MAX_TITLE_ROWS = 20
SAMPLE_ROWS = 200
SAMPLE_COLUMNS = 200
MIN_ROWS_BELOW_HEADER = 5
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")
_MARKER = re.compile(r"(?i)n\W?[ad]\W?|unknown|missing|none|null|true|false|-?inf|-+")
# Converting a Python value takes longer than comparing a short column with it.
_EMPTY = pyarrow.scalar("")
_FALSE = pyarrow.scalar(False)
_NULL = pyarrow.scalar(None, pyarrow.string())


def apply_header(
    batches: Iterable[pyarrow.RecordBatch], source: str, keep_empty_rows: bool
) -> Iterator[pd.DataFrame]:
    """Yield frames that are named by the header, without titles, padding and unnamed columns.

    Args:
        batches: Rows of strings, from the top of the file.
        source: The file's name in error messages.
        keep_empty_rows: Keep rows of empty cells that precede a filled row.
    """
    header = None
    read_count = 0
    kept_count = 0
    for batch in batches:
        if header is None:
            header_index, header = _find_header(batch)
            batch = batch.slice(header_index + 1)
        frame = _select_filled_rows(batch, header, source)
        if not read_count:
            _reject_second_header(frame, source)
        frame.index += read_count
        read_count += batch.num_rows
        if keep_empty_rows and len(frame):
            frame = frame.reindex(range(kept_count, frame.index[-1] + 1))
        kept_count += len(frame)
        yield frame


def _find_header(batch: pyarrow.RecordBatch) -> tuple[int, list[str]]:
    """Return the index and cells of the first row that is not a title, which fills few cells."""
    columns = [column.to_pylist() for column in batch.slice(0, MAX_TITLE_ROWS).columns]
    rows = [[(cell or "").strip() for cell in row] for row in zip(*columns, strict=True)]
    counts = np.array([sum(map(bool, row)) for row in rows])
    # A saved index has no name, so its header has one cell fewer than the rows.
    is_indexed = np.array([not row[0] and row[1:2] != [""] and len(row) > 1 for row in rows])
    index = int((counts + (is_indexed & (counts.max() == 2)) > counts.max() / 2).argmax())
    return index, rows[index]


def _select_filled_rows(batch: pyarrow.RecordBatch, header: list[str], source: str) -> pd.DataFrame:
    """Return the named columns of the rows that have a value, indexed by their position in `batch`."""
    named_indices = [index for index, name in enumerate(header) if name]
    is_row, is_ragged = np.zeros((2, batch.num_rows), bool)
    columns = []
    for index, (name, cells) in enumerate(zip(header, batch.columns, strict=True)):
        trimmed = pyarrow.compute.utf8_trim_whitespace(cells)
        is_filled = pyarrow.compute.coalesce(pyarrow.compute.not_equal(trimmed, _EMPTY), _FALSE)
        filled_mask = is_filled.to_numpy(zero_copy_only=False)
        is_row |= filled_mask
        if name:
            if cells.null_count:
                is_ragged |= cells.is_null().to_numpy(zero_copy_only=False)
            is_complete = filled_mask.all()
            columns.append(trimmed if is_complete else pyarrow.compute.if_else(is_filled, trimmed, _NULL))
        elif named_indices and index > named_indices[-1]:
            is_ragged |= filled_mask
    for row_index in np.flatnonzero(is_row & is_ragged)[:1]:
        cells = batch.slice(row_index, 1).to_pylist()[0].values()
        shown_cells = [cell.strip()[:80] for cell in cells if cell is not None][:8]
        raise InputError(
            f"{source}: the row {shown_cells} does not have the header's {len(named_indices)} cells. "
            "Complete or delete it, close its quotes, or quote cells that hold the separator."
        )
    if not named_indices:
        return pd.DataFrame()
    frame = pyarrow.table(columns, names=[str(index) for index in named_indices]).to_pandas()
    frame = frame.set_axis([header[index] for index in named_indices], axis=1)
    return frame if is_row.all() else frame[is_row]


def _reject_second_header(frame: pd.DataFrame, source: str) -> None:
    """Raise InputError if the first row has words, such as units, above columns of numbers."""
    if len(frame) <= MIN_ROWS_BELOW_HEADER:
        return
    first_row, *rows = frame.iloc[:SAMPLE_ROWS, :SAMPLE_COLUMNS].fillna("").to_numpy(object)
    above_numbers = [
        cell
        for cell, column in zip(first_row, zip(*rows, strict=True), strict=True)
        if any(column) and all(_NUMBER.fullmatch(value) for value in column if value)
    ]
    words = [cell for cell in above_numbers if cell not in BLANK_SPELLINGS and not _MARKER.fullmatch(cell)]
    # Above a single column of numbers a word may be a marker, unless the rest of the row is unusual too.
    is_whole_row = len(above_numbers) > 1 or _is_header_like(first_row, rows)
    if is_whole_row and words and not any(re.match(r"\W*\d", cell) for cell in above_numbers):
        raise InputError(
            f"{source}: the row below the header has {words[:8]} above columns of numbers, like units or "
            "a second header. Keep one header row."
        )


def _is_header_like(first_row: Array, rows: list[Array]) -> bool:
    """Return whether `first_row` has no digit, above several columns that each have one in every value."""
    cells = [
        cell
        for cell, column in zip(first_row, zip(*rows, strict=True), strict=True)
        if all(re.search(r"\d", value) for value in column)
    ]
    return len(cells) > 1 and not any(re.search(r"\d", cell) for cell in cells)


def reject_total_row(frame: pd.DataFrame) -> None:
    """Raise InputError if the last row of `frame` is a spreadsheet's total, which is not an example."""
    for name, cell in frame.iloc[-1].dropna().head(1).items() if len(frame) > 2 else ():
        if re.fullmatch(r"(?i)(grand )?(totals?|sum):?", cell) and (frame[name] == cell).sum() == 1:
            raise InputError(f"{frame.attrs['source']} ends with a row {cell!r}. Delete it, or move it up.")
