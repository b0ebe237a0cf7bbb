"""`podium init`: writes a download's proposed task as a commented task.toml."""

import json
from pathlib import Path

import pandas as pd

from podium.atomic_write import write_atomically
from podium.errors import InputError
from podium.reading import write_table
from podium_workbench.kaggle.download import InferredKey
from podium_workbench.kaggle.side_tables import TableProposal
from podium_workbench.kaggle.task_inference import propose_task

DERIVED_TEST_FILENAME = "test_from_sample.csv"


def write_task_file(directory: Path) -> Path:
    """Write a task.toml for the download in `directory`, and return its path.

    Test rows that are derived from the sample submission are written beside it, as `DERIVED_TEST_FILENAME`.

    Raises:
        InputError: The file exists, or the directory has no known shape.
    """
    if (path := directory / "task.toml").exists(follow_symlinks=False):
        raise InputError(f"{path} already exists. Edit it, or move it away.")
    if not directory.is_dir() or (proposal := propose_task(directory)) is None:
        raise InputError(
            f"{directory} holds no tables named like train and test, and no log with a sample submission "
            "that lists items for each user. Write its task.toml by hand."
        )
    lines = [_format_assignment(key, file) for key, file in proposal.files.items()]
    for key, inferred in proposal.keys.items():
        if isinstance(inferred.value, pd.DataFrame):
            write_table(inferred.value, directory / DERIVED_TEST_FILENAME)
            lines += _format_inferred_key(key, InferredKey(DERIVED_TEST_FILENAME, inferred.reason))
        else:
            lines += _format_inferred_key(key, inferred)
    lines += [line for table in proposal.tables for line in _format_table(table)]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def _format_assignment(key: str, value: object) -> str:
    return f"{key} = {json.dumps(value.name if isinstance(value, Path) else value, ensure_ascii=False)}"


def _format_comment(text: str) -> str:
    return "# " + " ".join(text.split())


def _format_inferred_key(key: str, inferred: InferredKey) -> list[str]:
    if inferred.choices:
        options = [_format_comment(_format_assignment(key, choice)) for choice in inferred.choices]
        return ["", _format_comment(f"Choose one. {inferred.reason}"), *options]
    return ["", _format_comment(inferred.reason), _format_assignment(key, inferred.value)]


def _format_table(table: TableProposal) -> list[str]:
    keys = {"path": table.path, **table.keys}
    section = [f"[tables.{table.name}]", *(_format_assignment(key, value) for key, value in keys.items())]
    if table.is_used:
        return ["", _format_comment(table.reason), *section]
    disabled_section = [f"# {line}" for line in section] if table.keys else []
    return ["", _format_comment(f"Not used: {table.path.name}. {table.reason}"), *disabled_section]
