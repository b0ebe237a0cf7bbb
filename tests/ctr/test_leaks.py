"""Where times compare only within a user, the history may hold the very clicks that rows must predict."""

import numpy as np
import pandas as pd
import pytest

import podium
from support import run_quick_task

pytestmark = pytest.mark.slow


def make_random_click_task(kind, on, users=800, items=300):
    """Every click is on a random item, so only a leak can tell it from the random negatives."""
    rng = np.random.default_rng(0)
    user, step = np.divmod(np.arange(4 * users), 4)
    history = pd.DataFrame({"user": user, "item": rng.integers(items, size=len(user)), "step": step})
    negatives = history.assign(clicked=0, item=rng.integers(items, size=len(user)))
    return podium.Task(
        kind=kind,
        train=pd.concat([history.assign(clicked=1), negatives]).query("step > 0"),
        target="clicked",
        metric="auc",
        time="step",
        time_per="user",
        categorical=["user", "item"],
        tables={"history": {"path": history, "on": on, "time": "step"}},
    )


@pytest.mark.parametrize(("kind", "on"), [("ctr", "user"), ("table", "item")])
def test_excluding_own_click_does_not_leak_target(tmp_path, kind, on):
    settings = {"search": {"max_order": 1}}
    result = run_quick_task(
        make_random_click_task(kind, on), tmp_path, exclude=["autocross"], settings=settings
    )
    assert result.out_of_fold_score == pytest.approx(0.5, abs=0.05)
