"""Proposes the task of a Kaggle download: its kind, its keys and its side tables."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

import pandas as pd

from podium.domains import Format
from podium.errors import InputError
from podium.schema import require_columns
from podium.task import Task
from podium_workbench.kaggle.download import Download, InferredKey
from podium_workbench.kaggle.forecast_inference import infer_forecast_keys
from podium_workbench.kaggle.joins import read_leading_rows
from podium_workbench.kaggle.recommend_inference import infer_recommend_keys
from podium_workbench.kaggle.side_tables import MainTable, TableProposal, propose_side_tables
from podium_workbench.kaggle.table_inference import infer_table_keys


@dataclass(frozen=True)
class TaskProposal:
    """The task that a directory implies. `podium init` writes it, and `podium run` runs it.

    Attributes:
        files: The tables that were found by their names, by task key.
        keys: The other keys. The value of `train` or `test` is a path or a DataFrame.
        tables: The proposals for the remaining tables.
    """

    files: dict[str, Path]
    keys: dict[str, InferredKey]
    tables: list[TableProposal]


def propose_task(directory: Path) -> TaskProposal | None:
    """Return the task of the download in `directory`, or None if it has no known shape.

    Raises:
        InputError: Several files match one task key, or a main table is unreadable.
    """
    download = Download.from_directory(directory)
    if keys := infer_recommend_keys(download):
        return _build_proposal(download, keys)
    if "train" not in download.files or download.test.columns.empty:
        return None
    table_keys = infer_table_keys(download)
    keys = infer_forecast_keys(download, table_keys)
    if "test" not in download.files:
        reason = "There is no test table, so the rows to forecast come from the sample submission."
        return (
            _build_proposal(download, {"test": InferredKey(download.test, reason), **keys}) if keys else None
        )
    if keys:
        proposal = _build_proposal(download, keys)
        # A forecast reads side tables as of its origin, so it would miss the events before later test rows.
        if not any(table.is_current_log for table in proposal.tables):
            return proposal
        table_keys["time"] = keys["time"]
    return _build_proposal(download, table_keys)


def _build_proposal(download: Download, keys: dict[str, InferredKey]) -> TaskProposal:
    files = {key: path for key, path in reversed(download.files.items()) if key not in keys}
    values = {key: inferred.value for key, inferred in keys.items()}
    paths = [path for path in download.others if path != values.get("train")]
    if not paths:
        return TaskProposal(files, keys, [])
    if undecided := [key for key in ("train", "item", "time") if key in keys and keys[key].choices]:
        reason = f"Its join depends on the choice of `{undecided[0]}`."
        return TaskProposal(files, keys, [TableProposal(path.stem, path, reason) for path in paths])
    return TaskProposal(files, keys, propose_side_tables(paths, _build_main_table(download, values)))


def _build_main_table(download: Download, values: dict[str, Any]) -> MainTable:
    kind = values.get("kind", "table")
    time = values.get("time")
    if kind == "recommend":
        log, _ = read_leading_rows(values["train"])
        names = list(filter(None, [values["user"], values["item"], time]))
        return MainTable(kind, log[names], pd.DataFrame(), time, [])
    shared = [name for name in download.train if not download.is_missing_from_test(name)]
    names = [*values.get("series", []), time] if kind == "forecast" else shared
    target = values["target"] or [name for name in download.train if name not in shared]
    targets = [target] if isinstance(target, str) else target
    return MainTable(kind, download.train[names], require_columns(download.test, shared), time, targets)


class KaggleFormat(Format):
    """Recognises tables that are named like train and test, or a log with a sample of recommendations."""

    is_fallback = True

    @override
    def recognise(self, folder: Path) -> Task | None:
        if (proposal := propose_task(folder)) is None:
            return None
        for key, inferred in proposal.keys.items():
            if inferred.choices:
                raise InputError(
                    f"{folder}: `{key}` could be {', '.join(inferred.choices)}. {inferred.reason} "
                    f"Run `podium init {folder}`, and choose in the task.toml that it writes."
                )
        notes = [
            f"Assumed {key} = {_describe_value(inferred.value)}. {inferred.reason}"
            for key, inferred in proposal.keys.items()
        ]
        notes += map(_describe_table, proposal.tables)
        keys = {key: inferred.value for key, inferred in proposal.keys.items()}
        if tables := {
            table.name: {"path": table.path, **table.keys} for table in proposal.tables if table.is_used
        }:
            keys["tables"] = tables
        return Task.model_validate({**proposal.files, **keys, "notes": notes})


def _describe_value(value: object) -> str:
    if isinstance(value, pd.DataFrame):
        return f"{len(value):,} rows"
    return repr(value.name if isinstance(value, Path) else value)


def _describe_table(table: TableProposal) -> str:
    if not table.is_used:
        return f"Not used: {table.path.name}. {table.reason}"
    keys = ", ".join(f"{key} = {value!r}" for key, value in table.keys.items())
    return f"Joined {table.path.name} with {keys}. {table.reason}"
