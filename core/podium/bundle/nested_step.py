"""The step that nests whole bundles in a blend, for members whose steps cannot be part of its graph."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, override

import pandas as pd

from podium.arrays import Array, Rows
from podium.bundle import Bundle, load
from podium.bundle.storage import GRAPH_FILENAME, save_state
from podium.schema import to_rows
from podium.steps import Step


def score_member(bundle: Bundle, rows: Rows) -> Array:
    """Return the `prediction` of `bundle` for `rows`, a blend's request.

    A column whose type differs between the members arrives as text, and is parsed here.
    """
    inputs = bundle.manifest.inputs
    parsed = [c for c in inputs if c.is_numeric and not c.is_list and rows[c.name].dtype == object]
    if parsed:
        rows = rows | to_rows(pd.DataFrame({c.name: rows[c.name] for c in parsed}, dtype="str"), parsed)
    return bundle.score(rows)["prediction"]


@dataclass(frozen=True)
class NestedBundles(Step):
    """Adds the `prediction` of each member bundle as a column.

    Attributes:
        bundles: The members by column name, which is also the name of the member's directory.
    """

    name = "nested"
    bundles: dict[str, Bundle]

    @property
    @override
    def reads(self) -> set[str]:
        return {column.name for bundle in self.bundles.values() for column in bundle.manifest.inputs}

    @override
    def prepare(self, rows: Rows) -> Rows:
        return rows | {name: score_member(bundle, rows) for name, bundle in self.bundles.items()}

    @override
    def refreshed(self, table: str, frame: pd.DataFrame) -> Self | None:
        updated = {
            name: new for name, old in self.bundles.items() if (new := old.add_table_rows(table, frame))
        }
        return replace(self, bundles=self.bundles | updated) if updated else None

    @override
    def preload_state(self) -> None:
        for bundle in self.bundles.values():
            bundle.preload_state()

    @override
    def build_caches(self) -> None:
        for bundle in self.bundles.values():
            bundle.build_caches()

    @override
    def save(self, folder: Path) -> None:
        for name, bundle in self.bundles.items():
            (folder / name).mkdir()
            shutil.copy(bundle.folder / GRAPH_FILENAME, folder / name)
            save_state(folder / name, bundle.manifest, bundle.steps)

    @classmethod
    @override
    def load(cls, folder: Path, version: int) -> Self:
        return cls({directory.name: load(directory, threads=1) for directory in sorted(folder.iterdir())})
