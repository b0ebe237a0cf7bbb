"""The libffm file format, and the Outbrain contest's download and submission."""

from pathlib import Path
from typing import Any, override

import numpy as np
import pandas as pd

from podium.domains import Format
from podium.examples import Examples
from podium.parsing import to_text
from podium.schema import require_columns
from podium.task import SideTable, Task
from podium_ctr.sparse import libffm
from podium_ctr.task import CtrTask


class LibffmFormat(Format):
    """Reads libffm's text files, and writes one probability per line, as libffm's predictor does."""

    header = False

    @override
    def recognise(self, folder: Path) -> Task | None:
        files = [path for path in sorted(folder.iterdir()) if path.is_file() and libffm.is_libffm(path)]
        train, test = (
            [path for path in files if split_name in path.name.lower() or f".{split_name[:2]}." in path.name]
            for split_name in ("train", "test")
        )
        if len(train) != 1 or len(test) > 1:
            return None
        return _build_task(format="libffm", train=train[0], test=test[0] if test else None, metric="logloss")

    @override
    def read(self, source: pd.DataFrame | Path | str) -> pd.DataFrame:
        return libffm.read_frame(source)


class OutbrainFormat(Format):
    """Writes one line per display, with its ads in descending order of click probability."""

    @override
    def recognise(self, folder: Path) -> Task | None:
        def find_file(stem: str) -> Path | None:
            return next(
                (path for path in (folder / f"{stem}.csv", folder / f"{stem}.csv.gz") if path.is_file()), None
            )

        if (train := find_file("clicks_train")) is None:
            return None
        joins = {"events": "display_id", "promoted_content": "ad_id"}
        return _build_task(
            format="outbrain",
            train=train,
            test=find_file("clicks_test"),
            target=["clicked"],
            metric="map@12",
            query="display_id",
            categorical=["ad_id"],
            tables={
                name: SideTable(path=path, on=[on]) for name, on in joins.items() if (path := find_file(name))
            },
        )

    @override
    def layout(self, examples: Examples, test: pd.DataFrame | None) -> dict[str, Any]:
        task = examples.task
        return {"query": task.query or "display_id", "item": getattr(task, "item", None) or "ad_id"}

    @override
    def shape(self, answers: pd.DataFrame, rows: pd.DataFrame, layout: dict[str, Any]) -> pd.DataFrame:
        query = layout["query"]
        item = layout["item"]
        rows = require_columns(rows, [query, item])
        slates = pd.DataFrame({name: to_text(rows[name]) for name in (query, item)})
        order = np.lexsort((-answers.iloc[:, -1].to_numpy(), pd.factorize(slates[query])[0]))
        return slates.iloc[order].groupby(query, sort=False)[item].agg(" ".join).reset_index()


def _build_task(**keys: Any) -> Task:
    return CtrTask(kind="ctr", **keys)
