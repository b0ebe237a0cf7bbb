"""Which events and columns of a side table a row may see, in training and after a refresh."""

import json

import numpy as np
import pandas as pd
import pytest

from podium import InputError, Task
from podium.effort import Effort
from podium.task import load_task
from podium_table.domain import TableDomain
from podium_table.history.aggregation.specs import Aggregation, EventGroup
from podium_table.history.aggregation.step import History
from podium_table.history.storage.columns import ColumnRef
from podium_table.history.storage.loading import load_database

DATES = ["2024-03-08", "2024-03-09", "2024-03-10"]
TOTAL = Aggregation("sum", EventGroup("events"), ColumnRef("events", "value"))
EPOCH = 1_700_000_000
VISITS = pd.DataFrame(
    {"user": np.arange(600) % 30, "at": EPOCH + 1000 * np.arange(600), "value": np.arange(600) % 3}
)


def build_step(row_times, events, *, target="y", table_keys=None, max_in_memory_values=np.inf, **task_keys):
    rows = pd.DataFrame({"user": "1", "at": row_times})
    train = pd.concat([rows] * 10, ignore_index=True)
    train[target] = train.index * 1.5
    table = {"path": events, "on": "user", **({"time": "at"} if table_keys is None else table_keys)}
    task = Task(train=train, target=target, metric="rmse", time="at", tables={"events": table}, **task_keys)
    examples = TableDomain().examples(load_task(task), Effort())
    step = History(load_database(examples, max_in_memory_values), "at", {"total": [TOTAL]})
    return step, {name: column[: len(rows)] for name, column in examples.columns.items()}


def make_events(times):
    return pd.DataFrame({"user": 1, "at": times, "value": 10 ** np.arange(len(times))})


def localize_times(times, zone):
    return pd.to_datetime(times).tz_localize(zone)


CLOCK_TIMES = ["2024-03-09 00:00", "2024-03-09 23:59", "2024-03-10 00:00", "2024-03-11 00:00"]


@pytest.mark.parametrize(
    ("row_times", "event_times", "expected"),
    [
        (CLOCK_TIMES, DATES, [1, 1, 11, 111]),
        (CLOCK_TIMES, pd.to_datetime(DATES), [1, 1, 11, 111]),
        (DATES, DATES, [0, 1, 11]),
        # 10 March has 23 hours in Los Angeles.
        (localize_times(CLOCK_TIMES, "America/Los_Angeles"), DATES, [1, 1, 11, 111]),
        (localize_times(CLOCK_TIMES, "Asia/Tokyo"), localize_times(DATES, "Asia/Tokyo"), [1, 1, 11, 111]),
        ([f"{time}:00-08:00" for time in CLOCK_TIMES], DATES, [1, 1, 11, 111]),
        (localize_times(DATES, "America/Los_Angeles"), DATES, [0, 1, 11]),
        (DATES, [f"{date}T01:00:00+09:00" for date in DATES], [0, 1, 11]),
        (CLOCK_TIMES, ["2024-03-08 12:00", "2024-03-09 00:00", "2024-03-09"], [1, 11, 111, 111]),
    ],
)
@pytest.mark.parametrize("max_in_memory_values", [np.inf, 1])
def test_date_only_event_is_visible_from_end_of_day(row_times, event_times, expected, max_in_memory_values):
    step, rows = build_step(row_times, make_events(event_times), max_in_memory_values=max_in_memory_values)
    assert step.compute_aggregations(rows)[0].tolist() == expected


def to_seconds(times, zone="UTC"):
    return localize_times(times, zone).as_unit("s").asi8.astype(float)


OFFSET_DATES = ["2024-03-09 00:00:00-08:00", "2024-03-10 00:00:00-08:00", "2024-03-11 00:00:00-07:00"]


@pytest.mark.parametrize(
    ("row_times", "event_times", "zone", "expected"),
    [
        (DATES, DATES, "UTC", [1, 1, 11, 111]),
        (localize_times(DATES, "America/Los_Angeles"), DATES, "America/Los_Angeles", [1, 1, 11, 111]),
        (localize_times(DATES, "Asia/Tokyo"), DATES, "Asia/Tokyo", [1, 1, 11, 111]),
        (OFFSET_DATES, DATES, "America/Los_Angeles", [1, 1, 11, 111]),
        (DATES, ["2024-03-08 12:00", "2024-03-09 08:00", "2024-03-09"], "UTC", [1, 11, 111, 111]),
    ],
)
@pytest.mark.parametrize("max_in_memory_values", [np.inf, 1])
def test_clock_time_request_excludes_same_day_dates_after_date_only_training(
    row_times, event_times, zone, expected, max_in_memory_values, tmp_path
):
    step, _ = build_step(row_times, make_events(event_times), max_in_memory_values=max_in_memory_values)
    step.save(tmp_path)
    request = {"user": np.full(5, "1", object), "at": np.append(to_seconds(CLOCK_TIMES, zone), np.nan)}
    for version in (step, History.load(tmp_path, 1)):
        assert version.compute_aggregations(request)[0].tolist() == [*expected, 0]


def test_ages_of_date_only_events_are_whole_days_after_date_only_training():
    step, _ = build_step(DATES, make_events(DATES))
    step = History(step.database, "at", {"age": [Aggregation("since_last", EventGroup("events"))]})
    request = {"user": np.full(4, "1", object), "at": to_seconds(CLOCK_TIMES)}
    assert step.prepare(request)["age"].tolist() == [86400] * 4


@pytest.mark.parametrize(
    "trained_times", [["2024-03-01", "2024-03-02"], ["2024-03-01 08:00", "2024-03-02 09:00"]]
)
def test_refreshed_date_only_event_is_visible_from_end_of_day(trained_times, tmp_path):
    step, rows = build_step(CLOCK_TIMES, make_events(trained_times).assign(value=[-1, 1]))
    step.save(tmp_path)
    newer = make_events(pd.to_datetime(DATES))
    step = History.load(tmp_path, 1).refreshed("events", newer).refreshed("events", newer)
    assert step.compute_aggregations(rows)[0].tolist() == [1, 1, 11, 111]


@pytest.mark.parametrize(
    "spelling", ["Prix Pay\u00e9", "PRIX_PAYE\u0301", "prixpay\u00e9", "\uff50rix-pay\u00e9"]
)
def test_target_column_is_excluded_under_any_spelling(spelling):
    users = pd.DataFrame({"user": [1, 2], "value": [1, 2], spelling: [3, 4], "Outcome": [5, 6]})
    step, _ = build_step(DATES, users, target="prix pay\u00e9", table_keys={}, ignore=["events.outcome"])
    assert set(step.database.get_table("events").columns) == {"user", "value"}


@pytest.mark.parametrize(
    ("column", "values", "task_keys"),
    [
        ("day", DATES, {}),
        ("day", DATES, {"ignore": ["events.day"]}),
        ("At", [1, 2, 3], {}),
        ("stamp", [1709900000, 1709950000, 1710000000], {}),
    ],
)
def test_repeated_keys_with_times_require_time_or_undated(column, values, task_keys):
    events = make_events(values).rename(columns={"at": column})
    with pytest.raises(InputError, match=f"'events' has repeated keys and times in column '{column}'"):
        build_step(DATES, events, table_keys={}, **task_keys)
    step, rows = build_step(DATES, events, table_keys={"undated": True}, **task_keys)
    assert step.compute_aggregations(rows)[0].tolist() == [111] * 3


def test_output_is_float64_unless_stored_dtype_is_absent(tmp_path):
    step, rows = build_step([5, 6], make_events([1, 2]).assign(value=[EPOCH, 1]))
    step.save(tmp_path)
    assert History.load(tmp_path, 1).compute_aggregations(rows)[0].tolist() == [EPOCH + 1] * 2
    state = json.loads((tmp_path / "history.json").read_text())
    del state["dtype"]
    (tmp_path / "history.json").write_text(json.dumps(state))
    assert History.load(tmp_path, 1).compute_aggregations(rows).dtype == np.float32


@pytest.mark.parametrize(
    ("newer", "message"),
    [
        (VISITS.assign(at=VISITS["at"] * 1000), "column 'at' reaches 1.7.*e\\+12"),
        (VISITS.assign(at=[*VISITS["at"][:-1], 1700]), "column 'at' has the time 1700"),
        (VISITS.assign(at=np.nan), "column 'at' is empty"),
        (VISITS[:0], "has no rows"),
        (VISITS.assign(user=None), "column 'user' is empty"),
        (VISITS[:3].assign(user=["user-1", "user-2", "user-3"]), "column 'user' matches no key.*'user-1'"),
        (VISITS.assign(user=VISITS["user"] + 50), "column 'user' matches no key"),
    ],
)
@pytest.mark.parametrize("max_in_memory_values", [np.inf, 1])
def test_invalid_refresh_raises_input_error(newer, message, max_in_memory_values):
    step, _ = build_step(VISITS["at"][::100].tolist(), VISITS, max_in_memory_values=max_in_memory_values)
    with pytest.raises(InputError, match=message):
        step.refreshed("events", newer)


def test_refresh_accepts_only_new_keys_if_keys_do_not_recur():
    sessions = VISITS.assign(user=np.arange(600) // 3)
    step, rows = build_step([EPOCH + 10**6], sessions)
    step = step.refreshed("events", sessions.assign(user=sessions["user"] + 200))
    assert step.compute_aggregations(rows | {"user": np.array(["250"], object)}).item() == 3


def test_refresh_reports_truncated_stored_table(tmp_path):
    build_step([EPOCH + 10**6], VISITS)[0].save(tmp_path)
    (tmp_path / "tables" / "0.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match="tables is damaged"):
        History.load(tmp_path, 1).refreshed("events", VISITS)
