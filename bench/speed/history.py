"""Feature values per second on one thread: Podium's history step, and getML FastProp's transform.

    python bench/speed/history.py TASK [--peer-python PYTHON_WITH_GETML]

Both get the same rows, event tables, numeric columns, windows and aggregates. getML's transform starts from
tables that it has loaded and indexed, and Podium's from sorted ones; a second line counts the sorting too.
Run it on one core: `taskset -c 0`.
"""

import argparse
import json
import subprocess
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from timeit import timeit

import numpy as np
import pandas as pd

from podium.effort import Effort
from podium.task import load_task
from podium_table.domain import TableDomain
from podium_table.history.aggregation.specs import Aggregation, EventGroup, Window
from podium_table.history.aggregation.step import History
from podium_table.history.storage.columns import ColumnRef
from podium_table.history.storage.database import Database
from podium_table.history.storage.loading import load_database
from podium_table.history.synthesis.profiling import TableProfile

AGGREGATES = ("sum", "mean", "min", "max", "deviation", "first", "last", "trend", "median")
REPEATS = 3

type Workload = dict[str, tuple[list[ColumnRef], list[Window]]]


def select_workload(profile: TableProfile) -> Workload:
    """Return the numeric columns of each event table in `profile`, with a short and a long window."""
    workload = {}
    for table in filter(profile.database.is_dated, profile.tables):
        columns = [
            column.ref
            for column in profile.get_columns(table)
            if column.is_number and column.ref.table == table
        ]
        if columns and (windows := profile.get_time_windows(EventGroup(table))[1::2][:2]):
            workload[table] = columns, windows
    return workload


def time_podium(profile: TableProfile, workload: Workload) -> dict[str, tuple[int, float]]:
    """Return the value count and best seconds of `workload`, without and with sorting the events."""
    aggregations = []
    for table, (columns, windows) in workload.items():
        aggregations += [Aggregation("events", EventGroup(table), window=window) for window in windows]
        aggregations += [
            Aggregation(aggregate, EventGroup(table), column, window)
            for aggregate, column, window in product(AGGREGATES, columns, windows)
        ]
    sort_seconds = []
    aggregate_seconds = []
    for _ in range(REPEATS):
        step = History(
            Database(profile.database.joins, profile.database.files), profile.cutoff, {"": aggregations}
        )
        sort_seconds.append(timeit(partial(getattr, step, "indexes"), number=1))
        aggregate_seconds.append(
            timeit(partial(step.compute_aggregations, profile.examples.columns), number=1)
        )
    value_count = len(aggregations) * len(profile.examples)
    return {
        "podium": (value_count, min(aggregate_seconds)),
        "podium, with sorting": (value_count, min(sort_seconds) + min(aggregate_seconds)),
    }


def time_peer(profile: TableProfile, workload: Workload, python: str) -> tuple[int, float]:
    """Return the value count and seconds of `workload` in getML, under the interpreter `python`."""
    database = profile.database
    examples = profile.examples
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        joins = []
        rows = {"when": examples.time, "target": examples.target.astype(float)}
        for table, (columns, windows) in workload.items():
            records = database.get_table(table)
            (key,) = database.joins[table].on
            labels = records.columns[key].labels
            assert labels is not None
            keys = np.append(labels, "")[records.columns[key].array]
            events = {
                key: keys,
                "when": records.times,
                **{ref.column: database.get_column(ref).array for ref in columns},
            }
            pd.DataFrame(events).to_parquet(directory / f"{table}.parquet")
            rows[key] = examples.columns[key]
            joins.append({"table": table, "key": key, "windows": [window.length for window in windows]})
        pd.DataFrame(rows).to_parquet(directory / "rows.parquet")
        (directory / "joins.json").write_text(json.dumps(joins))
        # getML's settings name an analytics address, so it gets a network with nothing but loopback.
        # Its engine ends with the process namespace.
        unshare_command = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
        script = Path(__file__).with_name("history_getml.py")
        subprocess.run([*unshare_command, python, script, directory], check=True, stdout=subprocess.DEVNULL)
        value_count, seconds = json.loads((directory / "result.json").read_text())
    return value_count, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path)
    parser.add_argument("--peer-python", help="an interpreter with getml: see bench/README.md")
    arguments = parser.parse_args()
    examples = TableDomain().load_examples(load_task(arguments.task), Effort())
    profile = TableProfile(examples, load_database(examples))
    workload = select_workload(profile)
    results = time_podium(profile, workload)
    if arguments.peer_python:
        results["getml"] = time_peer(profile, workload, arguments.peer_python)
    for name, (value_count, seconds) in results.items():
        shape = f"{len(examples):,} rows x {value_count // len(examples)} features"
        print(f"{name}: {shape} in {seconds:.2f} s, {value_count / seconds / 1e6:.2f}M values per second")


if __name__ == "__main__":
    main()
