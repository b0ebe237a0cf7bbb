"""Reads the prediction log of one model version, one file at a time."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from podium.arrays import Array, Rows
from podium.errors import InputError
from podium_serve.observability.prediction_log import OUTPUT_PREFIX


class LogReader:
    """The rows that one model version logged within a period.

    Args:
        directory: The version's directory, or a parent that holds no other version.
        since: The first time, in ISO 8601, or None for no limit. A time without a zone is UTC.
        until: The end time, which is excluded.

    Attributes:
        directory: The version's directory.

    Raises:
        InputError: `directory` does not hold exactly one version's files, or a time is invalid.
    """

    def __init__(self, directory: Path, since: str | None = None, until: str | None = None) -> None:
        self._filter = pyarrow.compute.scalar(True)
        if since:
            self._filter &= pyarrow.compute.field("time") >= _parse_time("--since", since)
        if until:
            self._filter &= pyarrow.compute.field("time") < _parse_time("--until", until)
        # A file that is being written is in a directory whose name starts with a dot.
        self._paths = sorted(
            path for path in directory.rglob("*.parquet") if not path.parent.name.startswith(".")
        )
        directories = sorted({path.parent for path in self._paths})
        if not directories:
            raise InputError(f"{directory} holds no .parquet file. Give the server's --prediction-log.")
        if len(directories) > 1:
            raise InputError(
                f"{directory} holds the logs of {len(directories)} model versions. "
                f"Give one of: {', '.join(map(str, directories[:20]))}."
            )
        self.directory = directories[0]

    def iterate_columns(self, names: Sequence[str]) -> Iterator[Rows]:
        """Yield the columns `names` of each file that has rows in the period. Lists become further axes.

        An output that the requests of a file did not select is left out.

        Raises:
            InputError: A file is damaged or lacks a column, or no file has such rows.
        """
        has_rows = False
        for path in self._paths:
            if (table := self._read_table(path, names)).num_rows:
                has_rows = True
                yield {name: _convert_column(table[name].combine_chunks()) for name in table.column_names}
        if not has_rows:
            raise InputError(f"{self.directory} has no row between --since and --until. Widen the period.")

    def _read_table(self, path: Path, names: Sequence[str]) -> pyarrow.Table:
        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                absent_names = sorted(set(names) - set(file.schema_arrow.names))
                table = file.read(list({"time", *names}.difference(absent_names))).filter(self._filter)
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{path} cannot be read: {error}. Remove it from the log.") from error
        for name in absent_names if table.num_rows else []:
            if not name.startswith(OUTPUT_PREFIX):
                raise InputError(
                    f"{path} has no column {name!r}. Give the log of this bundle, or exclude another "
                    "bundle's rows with --since or --until."
                )
        return table


def _parse_time(option: str, text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
    except ValueError as error:
        raise InputError(f"{option} {text!r} is not in ISO 8601. Write it as 2027-01-31T12:00.") from error
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def _convert_column(column: pyarrow.Array) -> Array:
    if pyarrow.types.is_list(column.type):
        values = _convert_column(column.flatten())
        return values.reshape(len(column), len(values) // max(len(column), 1), *values.shape[1:])
    return np.asarray(column.to_numpy(zero_copy_only=False))
