"""libffm's text files: a line is a label, and then `field:feature:value` for each feature of the row."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
from pyarrow import compute

from podium.arrays import Array
from podium.errors import InputError
from podium.reading import read_table
from podium_ctr.sparse.hashed_rows import MAX_FIELDS, HashedRows
from podium_ctr.task import CtrTask

LABEL = "label"
FEATURES = "features"
"""The columns of a file's frame. The second holds the rest of the line."""
BLOCK_BYTES = 1 << 24
MAX_ENTRIES = 2_000

_NUMBER = r"[-+]?(?:\d{1,30}\.?\d*|\.\d+)(?:[eE](?:-\d+|\+?0?\d))?"
_ENTRY = rf"\d{{1,6}}:\d{{1,18}}:{_NUMBER}"
_ENTRIES = rf"^\s*(?:{_ENTRY}(?:\s+{_ENTRY})*)?\s*$"


def complete_task(task: CtrTask) -> CtrTask:
    """Return `task` with the target and the multi-valued column of a libffm file."""
    return task.with_keys(target=LABEL, multi_valued=FEATURES)


def is_libffm(path: Path) -> bool:
    """Return whether the file at `path` starts like a libffm file."""
    with path.open("rb") as file:
        start = file.read(200).decode("utf-8-sig", "replace")
    return bool(re.match(rf"\s*({_NUMBER}\s+)?{_ENTRY}\s", start))


def read_frame(source: pd.DataFrame | Path | str) -> pd.DataFrame:
    """Return the libffm file or DataFrame `source` as a frame with the columns `LABEL` and `FEATURES`."""
    if isinstance(source, pd.DataFrame):
        return read_table(source)
    frame = pd.concat([block.to_pandas() for block in read_blocks(Path(source))], ignore_index=True)
    frame.attrs["source"] = str(source)
    return frame


def read_blocks(path: Path) -> Iterator[pyarrow.Table]:
    """Yield the non-blank lines of the file at `path`, in blocks of about `BLOCK_BYTES`.

    Each block has the columns `LABEL` (float64, null where a line has none) and `FEATURES`.

    Raises:
        InputError: A line is invalid, or the file has no rows.
    """
    line_number = 1
    is_empty = True
    for text in _read_lines(path):
        lines = compute.utf8_trim(text, " \t\r\ufeff")
        parts = compute.extract_regex(lines, rf"^(?:(?P<{LABEL}>{_NUMBER})(?:\s+|$))?")
        features = compute.replace_substring_regex(lines, rf"^{_NUMBER}(?:\s+|$)", "", max_replacements=1)
        if (invalid := _find_first_error(features)) is not None:
            raise InputError(f"{path}, line {line_number + invalid[0]}: {invalid[1]}")
        labels = compute.replace_substring_regex(parts.field(LABEL), r"^\+", "")
        labels = compute.if_else(compute.equal(labels, ""), None, labels).cast(pyarrow.float64())
        block = pyarrow.table({LABEL: labels, FEATURES: features}).filter(compute.not_equal(lines, ""))
        line_number = line_number + len(lines)
        is_empty = is_empty and not len(block)
        if len(block):
            yield block
    if is_empty:
        raise InputError(f"{path} holds no rows. Give a file in libffm's format.")


def validate_lines(lines: Array) -> pyarrow.Array:
    """Return a request's `lines` [N] as Arrow strings, or raise InputError for an invalid one."""
    text = pyarrow.array(lines, pyarrow.string())
    if (invalid := _find_first_error(text)) is not None:
        raise InputError(f"Column {FEATURES!r}, row {invalid[0] + 1}: {invalid[1]}")
    return text


def parse_lines(lines: pyarrow.Array) -> HashedRows:
    """Return the sparse rows of `lines`, which are validated and have no label.

    Raises:
        InputError: A field index, a row's entry count or a value exceeds its limit.
    """
    words = compute.ascii_split_whitespace(lines)
    is_word = compute.not_equal(words.flatten(), "")
    rows = words.value_parent_indices().filter(is_word).to_numpy()
    parts = compute.split_pattern(words.flatten().filter(is_word), ":")
    fields, feature_ids, values = (
        compute.list_element(parts, index).cast(dtype).to_numpy()
        for index, dtype in enumerate([pyarrow.int64(), pyarrow.int64(), pyarrow.float32()])
    )
    if fields.max(initial=0) >= MAX_FIELDS:
        raise InputError(
            f"libffm field index must be in [0, {MAX_FIELDS}), got {fields.max()}. Renumber the fields."
        )
    if (count := np.bincount(rows).max(initial=0)) > MAX_ENTRIES:
        raise InputError(f"A libffm row may have {MAX_ENTRIES} features, got {count}. Remove some.")
    if not np.isfinite(values * values).all():
        raise InputError(f"libffm values must be below 1e19, got {np.abs(values).max():g}. Rescale them.")
    return HashedRows.from_coordinates(len(lines), rows, fields, feature_ids, values)


def _find_first_error(features: pyarrow.Array) -> tuple[int, str] | None:
    index = compute.index(compute.match_substring_regex(features, _ENTRIES), False).as_py()
    if index < 0:
        return None
    line = features[index].as_py()
    word = next((word for word in line.split() if not re.fullmatch(_ENTRY, word, re.ASCII)), line)
    return index, f"{word[:60]!r} is not field:feature:value. Write it like 3:1520:0.5."


def _read_lines(path: Path) -> Iterator[pyarrow.Array]:
    try:
        with pyarrow.input_stream(path) as stream:
            remainder = b""
            while chunk := stream.read(BLOCK_BYTES):
                complete_lines, newline, remainder = (remainder + chunk).rpartition(b"\n")
                if newline:
                    yield _split_lines(complete_lines)
            yield _split_lines(remainder)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} cannot be read as UTF-8 text: {error}") from error


def _split_lines(text: bytes) -> pyarrow.Array:
    return compute.split_pattern(pyarrow.array([text]).cast(pyarrow.string()), "\n").flatten()
