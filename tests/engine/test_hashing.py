"""Saved jobs are reused only if every task key that affects them is unchanged."""

import pandas as pd
import pytest

import podium
from podium.adapters import FunctionOperator
from podium.engine.artifacts import hashing
from podium.engine.artifacts.hashing import compute_feature_hash, compute_work_hash
from podium.hooks import make_plugin
from podium.registry import Registry, discover
from support import make_customer_task

ROWS = pd.DataFrame({"user": [1], "y": [0]})


def hash_task(compute_hash, table_keys, **task_keys):
    task = podium.Task(train=ROWS, tables={"events": {"path": ROWS, "on": "user"} | table_keys}, **task_keys)
    return compute_hash(task, "data", 0, Registry())


@pytest.mark.parametrize("compute_hash", [compute_work_hash, compute_feature_hash])
@pytest.mark.parametrize("table_keys", [{"undated": True}, {"time": "day"}, {"on": "shop"}])
def test_hash_covers_every_key_of_a_side_table(compute_hash, table_keys):
    assert hash_task(compute_hash, table_keys) != hash_task(compute_hash, {})


def test_work_hash_ignores_paths_trials_and_budget(tmp_path):
    ROWS.to_csv(tmp_path / "moved.csv")
    expected = hash_task(compute_work_hash, {})
    assert hash_task(compute_work_hash, {"path": tmp_path / "moved.csv"}, trials=3, budget=10) == expected


def test_editing_a_function_in_a_script_invalidates_saved_jobs():
    def compute_hash(factor):
        namespace = {"__name__": "__main__"}
        exec(f"def scale(x): return x * {factor}\ndef derive(frame): return scale(frame)", namespace)
        plugin = make_plugin("mine", operators={"derived": FunctionOperator(namespace["derive"], "age")})
        return hashing.compute_work_hash(make_customer_task(), "data", 0, discover([plugin]))

    assert compute_hash(2) == compute_hash(2) != compute_hash(3)
