"""Parses delimited text with the standard library, for the scoring install, which lacks DuckDB."""

import csv
from collections.abc import Iterable, Iterator
from itertools import batched, zip_longest

import pyarrow


def parse_cells(
    lines: Iterable[str], separator: str, quote: str, column_count: int, batch_rows: int
) -> Iterator[pyarrow.RecordBatch]:
    """Yield the batches that `read_delimited_cells` documents.

    Args:
        lines: The file's lines, with their line ends.
        separator: The character between cells.
        quote: The quote character, or "" for none.
        column_count: The number of columns of each batch.
        batch_rows: The maximum row count of a batch.

    Raises:
        csv.Error: A quote is malformed, or a row has over `column_count` cells.
    """
    reader = csv.reader(
        lines, delimiter=separator, quotechar=quote or None, skipinitialspace=True, strict=True
    )
    names = [f"c{index}" for index in range(column_count)]
    for batch in batched(filter(None, reader), batch_rows, strict=False):
        for row in batch:
            if len(row) > column_count:
                raise csv.Error(f"the row {row[:20]} has more cells than the header.")
        columns = [pyarrow.array(cells[1:], pyarrow.string()) for cells in zip_longest(names, *batch)]
        yield pyarrow.record_batch(columns, names)
