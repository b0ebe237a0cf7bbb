"""CPU time of adding the same new rows to a step of each kind, at two stored sizes.

    python bench/speed/appends.py [--rows 100000 5000000] [--kinds forecast ...]

An append is what a server does for one call. A refresh loads the step, adds the rows and saves it. No model
is trained: each step is built from a small generated task, and is then extended to its size. No
append or refresh reaches a recommender's `refit_fraction`, so the time of that fit is printed separately.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from podium import Task
from podium.arrays import Array, Rows, take_rows
from podium.effort import Effort
from podium.schema import to_rows
from podium.steps import Step
from podium.task import load_task
from podium_ctr.behaviour.fitting import fit_behaviour
from podium_ctr.domain import CtrDomain
from podium_forecast.domain import ForecastDomain
from podium_recommend.data.click_log import ClickLog
from podium_recommend.domain import RecommendDomain
from podium_recommend.task import DEFAULT_REFIT_FRACTION
from podium_table.domain import TableDomain
from podium_table.history.aggregation.specs import Aggregation, EventGroup
from podium_table.history.aggregation.step import History
from podium_table.history.storage import refresh
from podium_table.history.storage.columns import ColumnRef
from podium_table.history.storage.loading import load_database

BATCH_ROWS = 100
APPEND_COUNT = 9
ROWS_PER_KEY = 100
SERIES_COUNT = 100
DURATION = 1e6


@dataclass(frozen=True)
class Workload:
    """A step, one request row, and by table a function from a batch number to new rows."""

    step: Step
    request: Rows
    batches: dict[str, Callable[[int], pd.DataFrame]]


def list_keys(key_count: int) -> Array:
    """Return `key_count` ids of users or items."""
    return np.array([f"k{index:08}" for index in range(key_count)], object)


def generate_events(row_count: int, key_count: int, seed: int, start_time: float = 0) -> pd.DataFrame:
    """Return `row_count` events of `key_count` users and items, from `start_time` on."""
    rng = np.random.default_rng(seed)
    users, items = (
        pd.Categorical.from_codes(codes, list_keys(key_count))
        for codes in rng.integers(key_count, size=(2, row_count))
    )
    times = start_time + rng.uniform(0, DURATION, row_count)
    return pd.DataFrame({"user": users, "item": items, "at": times, "value": rng.normal(size=row_count)})


def generate_new_events(batch_number: int) -> pd.DataFrame:
    """Return batch number `batch_number` of events, which follow the stored ones."""
    events = generate_events(BATCH_ROWS, BATCH_ROWS, batch_number, DURATION)
    return events.astype({"user": str, "item": str})


def build_history(row_count: int, is_on_disk: bool) -> Workload:
    """Return sales of `row_count` rows joined to their items. With `is_on_disk`, they stay on disk."""
    sales = generate_events(row_count, row_count // ROWS_PER_KEY, 0)
    items = pd.DataFrame({"item": sales["item"].unique()}).assign(size=lambda frame: frame.index % 7)
    tables: dict[str, Any] = {
        "sales": {"path": sales, "on": "user", "time": "at"},
        "items": {"path": items, "on": "item", "parent": "sales"},
    }
    train = generate_new_events(0)[["user", "at", "value"]]
    task = load_task(Task(train=train, target="value", metric="rmse", time="at", tables=tables))
    examples = TableDomain().examples(task, Effort())
    aggregations = [
        Aggregation(statistic, EventGroup("sales"), ref)
        for ref in (ColumnRef("sales", "value"), ColumnRef("items", "size"))
        for statistic in ("mean", "median")
    ]
    step = History(load_database(examples, 1 if is_on_disk else np.inf), "at", {"all": aggregations})

    def generate_new_items(batch_number: int) -> pd.DataFrame:
        names = [f"k{row_count + batch_number * BATCH_ROWS + index:08}" for index in range(BATCH_ROWS)]
        return pd.DataFrame({"item": names, "size": 3})

    batches = {"sales": generate_new_events} | ({} if is_on_disk else {"items": generate_new_items})
    return Workload(step, take_rows(examples.columns, slice(1)), batches)


def build_recommender(row_count: int) -> Workload:
    """Return a recommender with `row_count` clicks, and as many views."""
    clicks = generate_events(2000, BATCH_ROWS, 0).drop(columns="value")
    tables: dict[str, Any] = {"views": {"path": clicks[::2], "on": ["user", "item"], "time": "at"}}
    keys: dict[str, Any] = {"tables": tables, "candidate_sources": ["next", "popular", "views"]}
    task = load_task(Task(kind="recommend", train=clicks, test=clicks[["user", "at"]][:9], time="at", **keys))
    step: Any = RecommendDomain().examples(task, Effort()).steps[0]
    ids = list_keys(row_count // ROWS_PER_KEY)
    events = generate_events(row_count, len(ids), 1)
    users, items = (events[name].cat.codes.to_numpy(int) for name in ("user", "item"))
    start_time = time.process_time()
    log = ClickLog.from_arrays(
        users, items, events["at"].to_numpy(), (len(ids),) * 2, DURATION / ROWS_PER_KEY
    )
    index = step.index.refit_graphs(log)
    print(f"recommend, {row_count:,} rows: fit {1000 * (time.process_time() - start_time):.0f} ms")
    views = replace(step.behaviours["views"], users=ids, events=log)
    config = replace(step.config, refit_fraction=DEFAULT_REFIT_FRACTION)
    step = replace(step, config=config, index=index, users=ids, items=ids, behaviours={"views": views})
    request = {"user": np.array(["k00000001"], object), "at": np.array([2 * DURATION])}
    return Workload(step, request, dict.fromkeys(["train", "fresh_clicks", "views"], generate_new_events))


def build_click_model(row_count: int) -> Workload:
    """Return the behaviour step of a CTR task with `row_count` clicks on items that have tags."""

    def generate_items(item_count: int, seed: int) -> pd.DataFrame:
        tags = np.random.default_rng(seed).choice(["new", "used", "new sale"], item_count)
        return pd.DataFrame({"item": list_keys(item_count), "tags": tags})

    key_count = row_count // ROWS_PER_KEY
    clicks = generate_events(2000, BATCH_ROWS, 0)
    tables: dict[str, Any] = {
        "clicks": {"path": clicks, "on": "user", "time": "at"},
        "items": {"path": generate_items(key_count, 0), "on": "item"},
    }
    train = generate_new_events(0).eval("clicked = value > 0").drop(columns="value")
    keys: dict[str, Any] = {"target": "clicked", "time": "at", "categorical": ["user", "item"]}
    examples = CtrDomain().load_examples(
        load_task(Task(kind="ctr", train=train, tables=tables, **keys)), Effort()
    )
    step: Any = fit_behaviour(examples, Effort())
    database = refresh.add_rows(step.database, "clicks", generate_events(row_count, key_count, 1))
    batches = {"clicks": generate_new_events, "items": lambda number: generate_items(BATCH_ROWS, number + 1)}
    return Workload(replace(step, database=database), take_rows(examples.columns, slice(1)), batches)


def build_forecast(row_count: int) -> Workload:
    """Return a forecast with `row_count` observations, in series of a fixed length."""
    days = pd.date_range("2020-01-01", periods=2000)
    stored_days = days[:1000]

    def generate_sales(series_count: int, times: pd.DatetimeIndex) -> pd.DataFrame:
        sales = pd.MultiIndex.from_product([range(series_count), times], names=["s", "t"]).to_frame(False)
        return sales.assign(aisle=sales["s"] % 4, y=np.random.default_rng(0).poisson(9, len(sales)))

    train = generate_sales(SERIES_COUNT, stored_days)
    test = generate_sales(SERIES_COUNT, days[1000:1007]).drop(columns="y")
    keys: dict[str, Any] = {"series": "s", "time": "t", "target": "y", "metric": "rmse", "max_examples": 100}
    task = load_task(Task(kind="forecast", train=train, test=test, **keys))
    step: Any = ForecastDomain().examples(task, Effort()).steps[0]
    if (series_count := row_count // len(stored_days)) > SERIES_COUNT:
        step = step.refreshed("updates", generate_sales(series_count, stored_days)[len(train) - 1 :])
    batches = {"updates": lambda number: generate_sales(BATCH_ROWS, days[1000 + number : 1001 + number])}
    return Workload(step, to_rows(test[-1:], step.config.request_columns), batches)


BUILDERS: dict[str, Callable[[int], Workload]] = {
    "joined": lambda row_count: build_history(row_count, is_on_disk=False),
    "on_disk": lambda row_count: build_history(row_count, is_on_disk=True),
    "recommend": build_recommender,
    "ctr": build_click_model,
    "forecast": build_forecast,
}


def measure_table(workload: Workload, table: str, directory: Path) -> str:
    """Return the figures of `table`, for the step of `workload` that is saved in `directory`."""
    step_type = type(workload.step)
    step: Any = step_type.load(directory, step_type.version)
    step.build_caches()
    step.prepare(workload.request)
    marks = []
    for batch_number in range(APPEND_COUNT):
        frame = workload.batches[table](batch_number)
        start_time = time.process_time()
        step = step.refreshed(table, frame)
        step.build_caches()
        append_time = time.process_time()
        step.prepare(workload.request)
        marks.append([start_time, append_time, time.process_time()])
    append_ms, request_ms = 1000 * np.median(np.diff(marks), axis=0)
    with tempfile.TemporaryDirectory(dir=directory.parent) as output_directory:
        start_time = time.process_time()
        step = step_type.load(directory, step_type.version).refreshed(table, frame)
        step.save(Path(output_directory))
        refresh_ms = 1000 * (time.process_time() - start_time)
    return f"append {append_ms:.1f} ms, next request {request_ms:.1f} ms, refresh {refresh_ms:.0f} ms"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[100_000, 5_000_000], help="at least 100,000")
    parser.add_argument("--kinds", nargs="*", choices=BUILDERS, default=list(BUILDERS))
    options = parser.parse_args()
    for kind in options.kinds:
        for row_count in options.rows:
            workload = BUILDERS[kind](row_count)
            with tempfile.TemporaryDirectory() as root:
                (directory := Path(root) / "step").mkdir()
                workload.step.save(directory)
                for table in workload.batches:
                    figures = measure_table(workload, table, directory)
                    print(f"{kind}, {row_count:,} rows, {BATCH_ROWS} to {table}: {figures}", flush=True)
