"""Labels without signal must validate at chance, and the test score must agree with the validation score."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score, root_mean_squared_error

import podium
from support import COSTLY_OPERATORS, run_quick_task

MAX_STANDARD_ERRORS = 3.5
"""A correct product exceeds this in about 1 of 2,000 comparisons."""
COPY_COUNT = 3
WORDS = np.array([f"word{letter}{other}" for letter in "abcdefghijklmnop" for other in "abcdefghijklmnop"])


@dataclass(frozen=True)
class Scenario:
    """A task on noise.

    Attributes:
        score_submission: Computes the task's metric from submission.csv and the test's answers.
        chance: The metric's expected value for the best predictor, which ignores every feature.
        deviation: The metric's standard error times the square root of the number of independent labels.
        examples_per_label: How many examples share one independent label.
    """

    task: podium.Task
    score_submission: Callable
    chance: float
    deviation: float
    examples_per_label: float = 1


def generate_texts(rng, row_count):
    return [" ".join(words) for words in rng.choice(WORDS, (row_count, 5))]


def generate_numbers(rng, row_count, column_count):
    return pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix("x")


def build_auc_scenario(train, test, copy_count=1, **keys):
    task = podium.Task(
        train=pd.concat([train] * copy_count, ignore_index=True),
        test=test.drop(columns="y"),
        target="y",
        metric="auc",
        **{"models": ["linear", "lightgbm"], "trials": 2} | keys,
    )
    # The Mann-Whitney statistic of n balanced labels has variance 1 / (3 n).
    return Scenario(
        task, lambda submission: roc_auc_score(test["y"], submission["y"]), 0.5, 3**-0.5, copy_count
    )


def build_table(rng, has_extras):
    row_count = 1600
    frame = generate_numbers(rng, row_count, 4 if has_extras else 100)
    frame["code"] = [f"c{code}" for code in rng.integers(row_count // 2, size=row_count)]
    frame["y"] = rng.integers(2, size=row_count)
    if not has_extras:
        return build_auc_scenario(frame[:1000], frame[1000:])
    frame["note"] = generate_texts(rng, row_count)
    orders = generate_numbers(rng, 4000, 1).assign(code=rng.choice(frame["code"], 4000))
    tables = {"orders": {"path": orders, "on": "code"}}
    return build_auc_scenario(frame[:800], frame[800:], COPY_COUNT, tables=tables)


def build_ctr(rng, has_extras):
    user_count = 600
    item_count = 150
    user, step = np.divmod(np.arange(3 * user_count), 3)
    frame = generate_numbers(rng, len(user), 2 if has_extras else 60)
    frame = frame.assign(user=user, item=rng.integers(item_count, size=len(user)))
    frame["y"] = rng.integers(2, size=len(user))
    keys = {"kind": "ctr", "categorical": ["user", "item"]}
    if not has_extras:
        return build_auc_scenario(frame[step < 2], frame[step == 2], **keys)
    frame["step"] = step
    train = frame[user < 450]
    test = frame[user >= 450]
    items = pd.DataFrame({"item": np.arange(item_count), "title": generate_texts(rng, item_count)})
    # The history holds the clicks that are the rows' targets, with the same timestamps.
    history = frame.loc[frame["y"] == 1, ["user", "item", "step"]]
    tables = {
        "history": {"path": history, "on": "user", "time": "step"},
        "items": {"path": items, "on": "item"},
    }
    return build_auc_scenario(train, test, COPY_COUNT, time="step", time_per="user", tables=tables, **keys)


def build_graph(rng, has_extras):
    node_count = 1600
    labels = pd.DataFrame({"node": np.arange(node_count), "y": rng.integers(2, size=node_count)})
    edges = pd.DataFrame(rng.integers(node_count, size=(4 * node_count, 2)), columns=["source", "target"])
    nodes = generate_numbers(rng, node_count, 4 if has_extras else 100).assign(node=labels["node"])
    if has_extras:
        edges = pd.concat([edges] * COPY_COUNT)
        nodes = nodes.assign(title=generate_texts(rng, node_count), Y=labels["y"])
    keys = {"kind": "graph", "id": "node", "edges": edges, "nodes": nodes}
    return build_auc_scenario(labels[:1000], labels[1000:], **keys)


def build_forecast(rng, has_extras):
    series_count = 80
    day_count = 60
    horizon = 4
    series, day = np.divmod(np.arange(series_count * day_count), day_count)
    frame = pd.DataFrame({"series": series, "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")})
    frame["y"] = rng.normal(20, 1, len(frame))
    train = frame[day < day_count - horizon]
    test = frame[day >= day_count - horizon]
    tables = {}
    if has_extras:
        shops = generate_numbers(rng, series_count, 2).assign(
            series=np.arange(series_count), description=generate_texts(rng, series_count)
        )
        train = pd.concat([train] * COPY_COUNT)
        tables = {"shops": {"path": shops, "on": "series"}}
    keys = {"kind": "forecast", "series": "series", "time": "day", "target": "y", "metric": "rmse"}
    keys |= {"models": ["global_lightgbm", "linear"], "trials": 2, "max_examples": 2000}
    task = podium.Task(train=train, test=test.drop(columns="y"), tables=tables, **keys)
    return Scenario(task, lambda submission: root_mean_squared_error(test["y"], submission["y"]), 1, 0.5**0.5)


def build_recommend(rng, has_extras):
    user_count = 600
    item_count = 40
    click_count = 5
    k = 5
    items = rng.permuted(np.tile(np.arange(item_count), (user_count, 1)), axis=1)[:, :click_count]
    user, step = np.divmod(np.arange(items.size), click_count)
    frame = pd.DataFrame({"user": user, "item": items.ravel(), "time": step * 1000 + rng.random(items.size)})
    train = frame[step < click_count - 1]
    test = frame[step == click_count - 1]
    tables = {}
    if has_extras:
        titles = pd.DataFrame({"item": np.arange(item_count), "title": generate_texts(rng, item_count)})
        train = pd.concat([train] * COPY_COUNT)
        tables = {"items": {"path": titles, "on": "item"}}
    keys = {"kind": "recommend", "time": "time", "metric": f"hit@{k}", "models": ["listwise"]}
    task = podium.Task(train=train, test=test.drop(columns="item"), tables=tables, **keys)

    def score_submission(submission):
        lists = submission["item"].str.split()
        return np.mean([str(item) in items for item, items in zip(test["item"], lists, strict=True)])

    chance = k / (item_count - click_count + 1)
    return Scenario(task, score_submission, chance, (chance * (1 - chance)) ** 0.5, item_count)


BUILDERS = {
    "table": build_table,
    "ctr": build_ctr,
    "graph": build_graph,
    "forecast": build_forecast,
    "recommend": build_recommend,
}


@pytest.mark.slow
@pytest.mark.parametrize("stack", [1, 3], ids=["flat", "stack"])
@pytest.mark.parametrize("has_extras", [False, True], ids=["plain", "tables_text_duplicates"])
@pytest.mark.parametrize("kind", BUILDERS)
def test_noise_validates_at_chance_and_agrees_with_the_test(tmp_path, kind, has_extras, stack):
    scenario = BUILDERS[kind](np.random.default_rng(0), has_extras)
    result = run_quick_task(scenario.task, tmp_path, stack=stack, exclude=[*COSTLY_OPERATORS, "mlp"])
    submission = pd.read_csv(tmp_path / "submission.csv")
    test_score = scenario.score_submission(submission)

    held_out_count = pd.read_parquet(tmp_path / "folds.parquet").query("audit")["row"].nunique()
    validation_error = scenario.deviation / np.sqrt(held_out_count / scenario.examples_per_label)
    difference_error = np.hypot(validation_error, scenario.deviation / np.sqrt(len(submission)))
    assert any(row.weight and row.features == "level 2" for row in result.leaderboard) == (stack == 3)
    assert not [row.name for row in result.leaderboard if row.status == "failed"]
    assert result.validation_score == pytest.approx(
        scenario.chance, abs=MAX_STANDARD_ERRORS * validation_error
    )
    assert test_score == pytest.approx(result.validation_score, abs=MAX_STANDARD_ERRORS * difference_error)
