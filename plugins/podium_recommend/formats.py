"""The directory layout and the submission format of the KDD Cup 2020 Debiasing track."""

from pathlib import Path
from typing import Any, override

import pandas as pd

from podium.domains import Format
from podium.errors import InputError
from podium.parsing import to_indices
from podium.reading import read_table
from podium.task import SideTable, Task

USER = "user_id"
ITEM = "item_id"
TIME = "time"
VECTOR_SIZE = 128


class Debiasing(Format):
    """Reads the contest's files with all phases pooled. A click in several phases counts once."""

    header = False

    @override
    def recognise(self, folder: Path) -> Task | None:
        def read_matching(pattern: str, columns: list[str]) -> pd.DataFrame | None:
            paths = sorted(folder.rglob(f"underexpose_{pattern}.csv"))
            return (
                pd.concat([_read_headerless(path, columns) for path in paths], ignore_index=True)
                if paths
                else None
            )

        if (
            not any(folder.glob("underexpose_*"))
            or (test := read_matching("test_qtime-*", [USER, TIME])) is None
        ):
            return None
        if (clicks := read_matching("*_click-*", [USER, ITEM, TIME])) is None:
            raise InputError(
                f"{folder} holds no underexpose_train_click-T.csv. Unpack the contest's clicks there."
            )
        tables = {}
        if (
            values := read_matching(
                "item_feat", [ITEM, *_list_vector_columns("text"), *_list_vector_columns("image")]
            )
        ) is not None:
            tables["items"] = SideTable(path=values, on=[ITEM])
        if (users := read_matching("user_feat", [USER, "age_level", "gender", "city_level"])) is not None:
            tables["users"] = SideTable(path=users.drop_duplicates(USER, keep="last"), on=[USER])
        keys: dict[str, Any] = {"user": USER, "item": ITEM, "time": TIME, "tables": tables}
        train = clicks.drop_duplicates(ignore_index=True)
        return Task(
            kind="recommend", train=train, test=test, metric="ndcg@50_half", format="debiasing", **keys
        )

    @override
    def read(self, source: pd.DataFrame | Path | str) -> pd.DataFrame:
        return read_table(
            source if isinstance(source, pd.DataFrame) else _read_headerless(Path(source), [USER, TIME])
        )

    @override
    def shape(self, answers: pd.DataFrame, rows: pd.DataFrame, layout: dict[str, Any]) -> pd.DataFrame:
        items = answers.iloc[:, 1].str.split(expand=True)
        return pd.concat([answers.iloc[:, :1], items.rename(columns=lambda rank: f"item_{rank + 1}")], axis=1)


def _list_vector_columns(stem: str) -> list[str]:
    return [f"{stem}_{index}" for index in range(VECTOR_SIZE)]


def _read_headerless(path: Path, columns: list[str]) -> pd.DataFrame:
    """Read a CSV file without a header, stripping the brackets around unquoted vectors."""
    numbers = [name for name in columns if name == TIME or name[-1].isdigit()]
    try:
        dtypes = {index: "str" for index, name in enumerate(columns) if name not in numbers}
        frame = pd.read_csv(path, header=None, dtype=dtypes, low_memory=False)
        if frame.shape[1] != len(columns):
            raise ValueError(f"it has {frame.shape[1]} columns")
        frame = frame.set_axis(columns, axis=1).dropna(how="all")
        for name in {USER, ITEM} & set(columns):
            frame[name] = to_indices(frame[name])  # Normalize ids for deduplication.
        for name in frame[numbers].select_dtypes(exclude="number"):
            frame[name] = frame[name].str.strip("[] ").astype(float)
    except (OSError, ValueError) as error:
        expected = (
            ", ".join(columns) if len(columns) < 5 else f"{ITEM} and two vectors of {VECTOR_SIZE} numbers"
        )
        raise InputError(
            f"{path} cannot be read: {error}. Each row must hold {expected}, with no header."
        ) from error
    return frame
