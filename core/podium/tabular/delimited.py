"""Reads a delimited text file as rows of strings: CleverCSV detects the dialect and DuckDB parses."""

import csv
import glob
import gzip
import re
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

import pyarrow

from podium.errors import InputError, make_import_error
from podium.tabular.headers import MAX_TITLE_ROWS
from podium.tabular.standard_csv import parse_cells

MAX_ROW_BYTES = 32 << 20
SAMPLE_LINES = 200
MAX_SAMPLE_CHARACTERS = 1 << 18
DIALECT_CHARACTERS = 1 << 14
_NO_SEPARATOR = "\x1f"
"""The separator of a file with one column: a control character that text does not contain."""


def read_delimited_cells(path: Path, batch_rows: int) -> Iterator[pyarrow.RecordBatch]:
    """Yield every row of a delimited file as strings, with nulls for the cells that a short row lacks.

    Args:
        path: UTF-8 text, which is gzipped if its suffix is .gz.
        batch_rows: The maximum row count of a batch.

    Raises:
        InputError: A quote is still open at the end of the file.
        csv.Error: A row is malformed.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    is_gzip = path.suffix.lower() == ".gz"
    with (gzip.open if is_gzip else open)(path, "rt", encoding="utf-8-sig") as file:
        sample = _read_sample(file)
        if not sample:
            return
        separator, escape = _detect_dialect(sample)
        file.seek(0)
        quote = _scan_quotes(file, path, separator, _count_separators(sample, separator))
        has_mixed_line_ends = isinstance(file.newlines, tuple)
    rows = csv.reader(sample, delimiter=separator, quotechar=quote or None, escapechar=escape or None)
    # The spare column receives the excess of a row that is too long, so that `apply_header` can report it.
    column_count = 1 if separator == _NO_SEPARATOR else max(map(len, rows)) + 1
    if not find_spec("duckdb"):
        if escape:
            raise make_import_error(f"The reader of {path}", "duckdb", "backslash escapes need it")
        with (gzip.open if is_gzip else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield from parse_cells(file, separator, quote, column_count, batch_rows)
        return
    import duckdb

    options: dict[str, Any] = {
        "auto_detect": False,
        "columns": {f"c{index}": "VARCHAR" for index in range(column_count)},
        "header": False,
        "sep": separator,
        "quotechar": quote,
        "escapechar": quote and (escape or quote),
        "compression": "gzip" if is_gzip else "none",
        "hive_partitioning": False,
        "max_line_size": MAX_ROW_BYTES,
        "buffer_size": MAX_ROW_BYTES,
        # Strict mode refuses an unclosed quote, which would swallow rows, but also mixed line ends.
        "strict_mode": not has_mixed_line_ends,
        # No cell is read as null, so that a null marks one which a short row lacks.
        "null_padding": True,
        "parallel": False,
        "na_values": "\0",
        "allow_quoted_nulls": False,
    }
    with duckdb.connect() as connection:
        try:
            relation = connection.read_csv(glob.escape(str(path.absolute())), **options)
            yield from relation.to_arrow_reader(batch_rows)
        except duckdb.Error as error:
            raise csv.Error(str(error)) from error


def _read_sample(lines: Iterable[str]) -> list[str]:
    """Return the first lines that are not blank. Long lines give a sample of fewer lines."""
    sample = []
    character_count = 0
    for line in islice(filter(str.strip, lines), SAMPLE_LINES):
        sample.append(line)
        character_count += len(line)
        if character_count > MAX_SAMPLE_CHARACTERS and len(sample) > MAX_TITLE_ROWS:
            break
    return sample


def _detect_dialect(lines: list[str]) -> tuple[str, str]:
    """Return the separator of `lines`, and a backslash if it escapes their quotes, else ""."""
    # CleverCSV favours more columns. Unrestricted, it splits "1,5;2,5" at the commas, and a single
    # column of text at a rare semicolon.
    fractions = {mark: sum(mark in line for line in lines) / len(lines) for mark in "\t;,|"}
    candidates = [mark for mark in "\t;" if fractions[mark] == 1] or [
        mark for mark, fraction in fractions.items() if mark in lines[0] or fraction >= 0.5
    ]
    if _has_obvious_dialect(lines, candidates):
        return candidates[0], ""
    from clevercsv import Detector

    # CleverCSV raises on a NUL character.
    text = "".join(lines)[:DIALECT_CHARACTERS].replace("\0", "")
    dialect = Detector().detect(text.rpartition("\n")[0] or text, delimiters=candidates)
    if dialect is None:
        return next(iter(candidates), _NO_SEPARATOR), ""
    is_backslash = (dialect.quotechar, dialect.escapechar) == ('"', "\\")
    return dialect.delimiter or _NO_SEPARATOR, "\\" if is_backslash else ""


def _has_obvious_dialect(lines: list[str], candidates: list[str]) -> bool:
    """Return whether the only candidate divides all `lines` equally, which saves CleverCSV's half second."""
    if len(candidates) != 1 or any('\\"' in line for line in lines):
        return False
    counts = {len(row) for row in csv.reader(lines, delimiter=candidates[0])}
    # Two cells may be one column of numbers with a decimal comma.
    return len(counts) == 1 and min(counts) > 2


def _count_separators(lines: list[str], separator: str) -> int:
    """Return the usual number of separators in one of `lines`, without those inside quoted cells."""
    counts = {len(next(csv.reader([line], delimiter=separator))) - 1 for line in lines}
    # Lines that disagree may have unbalanced quotes, so their quotes are not trusted.
    return counts.pop() if len(counts) == 1 else mode(line.count(separator) for line in lines)


def _scan_quotes(lines: Iterable[str], path: Path, separator: str, separator_count: int) -> str:
    """Return the quote character, or "" if every line is a complete row and some quote is unbalanced.

    A sample cannot decide this: one unbalanced quote anywhere in the file would merge the rows after it.
    """
    mark = re.escape(separator)
    unbalanced = re.compile(rf'(?:^|{mark})"(?![^"{mark}]*(?:""[^"{mark}]*)*" *(?:{mark}|$))')
    are_rows_complete = separator_count > 0
    has_unbalanced = False
    last_quoted = ""
    for index, line in enumerate(lines):
        has_quote = '"' in line
        if has_quote:
            last_quoted = line
        if not are_rows_complete:
            continue
        if line.count(separator) == separator_count:
            if has_quote and not has_unbalanced:
                has_unbalanced = bool(unbalanced.search(line.replace('\\"', "")))
        elif line.strip() and (index >= MAX_TITLE_ROWS or has_unbalanced or has_quote):
            are_rows_complete = False
    if are_rows_complete and has_unbalanced:
        return ""
    # With `null_padding`, DuckDB drops the rows that follow a quote which is still open at the end.
    if re.search(rf'(^|{mark})" *[^"\s{mark}][^"]*$', last_quoted):
        raise InputError(
            f"{path}: the quote in {last_quoted.strip()[:200]!r} is never closed. Close or delete it."
        )
    return '"'
