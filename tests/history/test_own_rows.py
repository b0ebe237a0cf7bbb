"""The training table's own rows and labels as events."""

import numpy as np
import pandas as pd
import pytest

import podium
from podium.effort import Effort
from podium.features import Trying
from podium.task import load_task
from podium_serve.local import serving
from podium_table.domain import TableDomain
from podium_table.history.aggregation.specs import Aggregation, EventGroup
from podium_table.history.aggregation.step import History
from podium_table.history.storage.columns import ColumnRef
from podium_table.history.storage.loading import load_database
from podium_table.history.synthesis.own_rows import build_own_tables
from support import run_quick_task

DAYS = np.arange(20)
DATES = pd.Timestamp("2024-01-01") + pd.to_timedelta(DAYS, unit="D")
FORWARD_FOLDS = [(np.arange(10), np.arange(10, 20))]


def build_database(settings, times=DAYS, folds=FORWARD_FOLDS, time="at"):
    train = pd.DataFrame(
        {"user": ["a", "b"] * 10, "at": times, "x": DAYS / 2, "late": DAYS / 3, "y": DAYS + 0.5}
    )
    task = podium.Task(train=train, target="y", metric="rmse", time=time, ignore="late")
    examples = TableDomain().examples(load_task(task), Effort())
    tables = build_own_tables(examples, Trying(folds, {"own_keys": "user"} | settings, Effort()))
    return examples, load_database(examples, own_tables=tables)


@pytest.mark.parametrize(
    ("times", "label_delay", "lag"),
    [(DAYS, 4, 4), (DAYS, 4.5, 6), (DAYS, 0, 2), (DATES, "4d", 4), (DATES, "97h", 6)],
)
def test_label_is_visible_only_after_label_delay(times, label_delay, lag, tmp_path):
    examples, database = build_database({"label_delay": label_delay}, times)
    aggregations = [
        Aggregation("last", EventGroup(table), ColumnRef(table, column))
        for table, column in [("labels_by_user", "y"), ("rows_by_user", "x")]
    ]
    History(database, "at", {"all": aggregations}).save(tmp_path)
    step = History.load(tmp_path, 2)
    labels, inputs = step.compute_aggregations(examples.columns)
    np.testing.assert_array_equal(labels, np.where(lag <= DAYS, DAYS - lag + 0.5, np.nan))
    np.testing.assert_array_equal(inputs[2:], DAYS[:-2] / 2)

    appended = step.refreshed("labels_by_user", pd.DataFrame({"user": "a", "at": times[[10]], "y": 99}))
    for version in (appended, History(appended.database, "at", step.blocks)):
        assert np.flatnonzero(version.compute_aggregations(examples.columns)[0] == 99).tolist() == [10 + lag]


@pytest.mark.parametrize("keys", [{"group": "user"}, {"ignore": "user"}])
def test_own_key_need_not_be_a_feature(keys):
    train = pd.DataFrame({"user": [7, 8] * 10, "at": DAYS, "y": DAYS + 0.5})
    settings = {"own_keys": "user", "label_delay": 1}
    task = podium.Task(
        train=train, target="y", metric="rmse", time="at", settings={"history": settings}, **keys
    )
    examples = TableDomain().examples(load_task(task), Effort())
    assert examples.roles["user"] == "id"
    assert "labels_by_user" in build_own_tables(examples, Trying(FORWARD_FOLDS, settings, Effort()))


def test_undelayed_table_has_only_input_columns():
    _, database = build_database({})
    assert {name: set(table.columns) for name, table in database.files.items()} == {
        "rows_by_user": {"user", "at", "x"}
    }


@pytest.mark.parametrize(
    ("settings", "keys", "message"),
    [
        ({"own_keys": "usr"}, {}, "Did you mean 'user'"),
        ({"own_keys": [], "label_delay": 1}, {}, "needs `own_keys`"),
        ({}, {"time": None}, "with `time`"),
        ({"label_delay": "4d"}, {}, "a number in the same unit"),
        ({"label_delay": 4}, {"times": DATES}, "a duration"),
        ({"label_delay": "soon"}, {"times": DATES}, "a duration"),
        ({"label_delay": 1}, {"folds": [(DAYS[::2], DAYS[1::2])]}, "later rows"),
    ],
)
def test_invalid_own_row_settings_raise_input_error(settings, keys, message):
    with pytest.raises(podium.InputError, match=message):
        build_database(settings, **keys)


@pytest.mark.slow
def test_run_predicts_random_walk_from_earlier_labels(tmp_path):
    walks = np.random.default_rng(0).normal(size=(16, 60)).cumsum(axis=0)
    frame = pd.DataFrame(
        {"user": np.tile(np.arange(60), 16), "at": DATES[:16].repeat(60), "y": walks.ravel()}
    )
    test = frame[-60:].drop(columns="y")
    task = podium.Task(
        train=frame[:-60],
        test=test,
        target="y",
        metric="rmse",
        time="at",
        settings={
            "history": {"own_keys": "user", "label_delay": "1d"},
            "lightgbm": {"rounds": 60, "learning_rate": 0.15},
        },
    )
    result = run_quick_task(task, tmp_path)
    predictions = pd.read_csv(tmp_path / "submission.csv").y
    assert result.validation_score < 1.3  # A step has a standard deviation of 1.
    assert np.corrcoef(predictions, walks[-1])[0, 1] > 0.9
    with serving(tmp_path) as server:
        np.testing.assert_allclose(server.client().predict(test).y, predictions, rtol=1e-6)
