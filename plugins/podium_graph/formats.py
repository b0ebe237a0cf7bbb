"""The data set directory of KDD Cup 2020 AutoGraph."""

import re
from pathlib import Path
from typing import Any, override

import pandas as pd

from podium.domains import Format
from podium.errors import InputError
from podium.parsing import UnreadableError, to_indices
from podium.reading import read_batches, read_table
from podium.schema import ColumnType, find_column, to_rows
from podium.task import Task

ID_COLUMN = "node_index"
LABEL_COLUMN = "label"
FILES = {"train": "train_label.tsv", "test": "test_node_id.txt", "edges": "edge.tsv", "nodes": "feature.tsv"}
MAX_VALIDATED_EDGES = 10_000


class AutoGraph(Format):
    """Reads an AutoGraph directory as a graph task, and writes the contest's `predictions` file."""

    filename = "predictions"

    @override
    def recognise(self, folder: Path) -> Task | None:
        directory = folder / "train.data" if (folder / "train.data").is_dir() else folder
        keys: dict[str, Any] = {
            key: path for key, name in FILES.items() if (path := directory / name).is_file()
        }
        if "train" not in keys or "edges" not in keys:
            return None
        _validate_numbering(keys["train"], keys["edges"])
        if "test" in keys:
            keys["test"] = self.read(keys["test"])
        keys["budget"] = _read_time_budget(directory / "config.yml")
        return Task(
            kind="graph", format="autograph", id=ID_COLUMN, target=[LABEL_COLUMN], metric="accuracy", **keys
        )

    @override
    def read(self, source: pd.DataFrame | Path | str) -> pd.DataFrame:
        """Return the rows of `source`. A .txt file has one node id on each line, and no header."""
        if isinstance(source, pd.DataFrame) or Path(source).suffix.lower() != ".txt":
            return read_table(source)
        frame = pd.DataFrame({ID_COLUMN: _read_text(Path(source)).split()})
        frame.attrs["source"] = str(source)
        _require_indices(frame, ID_COLUMN)
        return frame

    @override
    def shape(self, answers: pd.DataFrame, rows: pd.DataFrame, layout: dict[str, Any]) -> pd.DataFrame:
        return answers.iloc[:, 1:]


def _validate_numbering(train_path: Path, edges_path: Path) -> None:
    """Require numeric nodes and classes, since any other value would be read as an extra node or class."""
    labels = read_table(train_path)
    _require_indices(labels, ID_COLUMN)
    to_rows(labels, [ColumnType(name=LABEL_COLUMN, role="number")])
    _require_indices(
        next(read_batches(edges_path, MAX_VALIDATED_EDGES), pd.DataFrame()), "src_idx", "dst_idx"
    )


def _require_indices(frame: pd.DataFrame, *column_names: str) -> None:
    for name in filter(None, (find_column(frame, name) for name in column_names)):
        try:
            to_indices(frame[name])
        except UnreadableError as error:
            location = f"{frame.attrs['source']}, column {name!r}"
            raise InputError(f"{location}: {error}. Give the node's index, or delete the line.") from error


def _read_time_budget(path: Path) -> float | None:
    match = (
        re.search(r"^time_budget\s*:([^#\n]*)", _read_text(path), re.MULTILINE) if path.is_file() else None
    )
    if match is None:
        return None
    if not re.fullmatch(r"[1-9]\d*(\.\d*)?", seconds := match[1].strip()):
        raise InputError(f"{path}: time_budget is {seconds!r}. Set it to a number of seconds, at least 1.")
    return float(seconds)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read: {error}. Provide a readable UTF-8 text file.") from error
