"""Query histories, and the data that determines the retrieval plan. No model is trained."""

import json

import numpy as np
import pandas as pd
import pytest

from podium import InputError
from podium.effort import Effort
from podium.task import load_task
from podium_recommend.data.holdout import HoldoutRound
from podium_recommend.data.loading import RecommendData
from podium_recommend.data.schema import IS_REPEAT, ITEM, QUERY
from podium_recommend.domain import RecommendDomain
from podium_recommend.retrieval.step import Retrieval
from podium_recommend.sampling import CandidateSampler
from recommend.click_logs import build_task, generate_walks

CLICKS, ANSWERS = generate_walks(users=120, items=100)
# Each user's clicks share one time.
TIMES = 1_700_000_000.0 + 1000 * np.arange(120)
CLICKS = CLICKS.assign(time=np.repeat(TIMES, 8))
ANSWERS = ANSWERS.assign(time=TIMES)


def build_examples(answers=ANSWERS, **keys):
    task = load_task(build_task(CLICKS, answers, candidates=10, metric="ndcg@5", holdout="last", **keys))
    return RecommendDomain().examples(task, Effort())


@pytest.fixture(scope="module")
def examples():
    return build_examples()


def list_candidates(step):
    prepared = step.prepare({"user": ANSWERS["user"].to_numpy(object), "time": TIMES})
    assert not prepared[IS_REPEAT].any()
    return set(zip(ANSWERS["user"][prepared[QUERY]], step.items[prepared[ITEM]], strict=True)), prepared


def test_clicks_at_the_query_time_are_history_and_are_not_recommended(examples, tmp_path):
    examples.retrieval.save(tmp_path)
    pairs, prepared = list_candidates(Retrieval.load(tmp_path, 1))
    assert set(prepared["clicks(user)"]) == {8}
    assert not pairs & set(zip(CLICKS["user"], CLICKS["item"], strict=True))


def test_bundle_without_query_time_key_reads_strictly_earlier_clicks(examples, tmp_path):
    examples.retrieval.save(tmp_path)
    state = json.loads((tmp_path / "retrieval.json").read_text())
    del state["setup"]["includes_query_time"]
    (tmp_path / "retrieval.json").write_text(json.dumps(state))
    assert set(list_candidates(Retrieval.load(tmp_path, 1))[1]["clicks(user)"]) == {0}


@pytest.mark.slow
def test_validation_splits_tied_clicks_only_if_test_queries_do(examples):
    assert set(examples.columns["clicks(user)"][examples.queries["is_last"][examples.query]]) == {7}
    later = build_examples(ANSWERS.assign(time=TIMES + 1))
    assert set(later.columns["clicks(user)"]) == {0}


def test_quotas_and_rare_limit_are_independent_of_example_labels(examples):
    task = load_task(build_task(CLICKS, ANSWERS, candidates=10))

    def sample_last_clicks(clicks):
        log = RecommendData.read(task.with_keys(train=clicks), task.test)
        sampler = CandidateSampler(task, log, examples.metric, 5, Effort())
        last = log.clicks.user_offsets[1:] - 1
        sampler.sample_round(
            HoldoutRound(np.isin(np.arange(len(clicks)), last), last), np.random.default_rng(0)
        )
        return sampler.config.plan, sampler.parts[0].queries["user"]

    plan, users = sample_last_clicks(CLICKS)
    changed = CLICKS.copy()
    changed.loc[8 * users + 7, "item"] = "unclicked"
    changed_plan, _ = sample_last_clicks(changed)
    assert (changed_plan.quotas, changed_plan.popularity_adjustment) == (
        plan.quotas,
        plan.popularity_adjustment,
    )


@pytest.mark.slow
def test_search_defaults_apply_only_to_unset_task_keys():
    def load_search_task(**keys):
        task = load_task(build_task(CLICKS, ANSWERS, candidates=10, holdout="last", **keys))
        return RecommendDomain().load_examples(task, Effort()).task

    default = load_search_task()
    assert (set(default.models), default.validator) == (
        {"listwise", "lambdarank", "item_pairs", "own_history", "recent_popularity", "item_cf"},
        "last_clicks",
    )
    assert {"search", "autocross"} <= set(default.exclude)
    explicit = load_search_task(models=["lightgbm"], operators=["search"], validator="forward")
    assert (explicit.models, explicit.validator, explicit.exclude) == (["lightgbm"], "forward", ["autocross"])


@pytest.mark.parametrize(
    ("newer", "message"),
    [
        (CLICKS.assign(time=CLICKS["time"] * 1000), "column 'time' reaches"),
        (CLICKS[:0], "has no rows"),
        (CLICKS.assign(user="USER-" + CLICKS["user"]), "column 'user' matches no key"),
        (CLICKS.assign(item=CLICKS["item"] + "x"), "column 'item' matches no key"),
        (pd.DataFrame({"user": ["u1"], "item": ["i 1"], "time": TIMES[:1]}), "'i 1' holds a space"),
    ],
)
def test_invalid_refresh_raises_input_error(examples, newer, message):
    with pytest.raises(InputError, match=message):
        examples.retrieval.refreshed("clicks", newer)
