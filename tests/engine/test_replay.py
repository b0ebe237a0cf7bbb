"""A saved plan gives the same predictions whatever the clock does, here or on a cluster."""

import json
import tarfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest

import podium
from podium.engine.artifacts.plan import SavedPlan
from podium.engine.context.job_limits import JobLimits
from podium.engine.search import fold_launcher, operator_launcher, planner
from podium.testing import sample_tasks
from support import make_customer_task, run_cli, run_quick_task, start_dask_cluster, write_task

pytestmark = pytest.mark.slow


def read_submission(result):
    return (result.folder / "submission.csv").read_text()


def limit_job_seconds(seconds, *others, **options):
    return JobLimits(min(seconds, 0.5), *others, **options)


@pytest.fixture(scope="module")
def time_limited_run(tmp_path_factory):
    """A run with side tables, a feature search and a stack, in which the clock stops every network."""
    task = sample_tasks()["binary"]
    keys = {
        "models": ["lightgbm", "mlp"],
        "settings": {"mlp": {"epochs": 10**6}},
        "stack": 3,
        "trials": 3,
        "folds": 3,
    }
    task = task.with_keys(test=task.train.drop(columns="y")[-50:], exclude=["autocross"], **keys)
    with pytest.MonkeyPatch.context() as patch:
        # Short time limits within a large budget stop the jobs early, and no machine is too slow to finish.
        for module in (planner, fold_launcher, operator_launcher):
            patch.setattr(module, "JobLimits", limit_job_seconds)
        result = podium.run(task, 900, tmp_path_factory.mktemp("run"), cores=2, quiet=True)
    assert "mlp" in {trial["model"] for level in read_plan(result)["levels"] for trial in level}
    return task, result


def read_plan(result, **options):
    return json.loads((result.folder / "plan.json").read_text(), **options)


def test_replay_ignores_the_clock(time_limited_run, tmp_path, caplog):
    task, original = time_limited_run
    replay = podium.run(task, 0.01, tmp_path, cores=1, plan=original.folder, quiet=True)
    assert read_submission(replay) == read_submission(original) and "differs" not in caplog.text
    assert read_plan(replay) == read_plan(original)


def test_replay_needs_only_the_recorded_decisions(time_limited_run, tmp_path, caplog):
    task, original = time_limited_run
    plan = read_plan(
        original, object_hook=lambda fields: fields | {"ticks": []} if "ticks" in fields else fields
    )
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    replay = podium.run(task, out=tmp_path / "replay", cores=1, plan=tmp_path / "plan.json", quiet=True)
    assert read_submission(replay) == read_submission(original) and "differs" not in caplog.text


def test_released_plans_are_read_and_keep_their_keys(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "released" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    paths = list(tmp_path.glob("*/plan.json"))
    assert paths
    for path in paths:
        expected = json.loads(
            path.read_text(),
            object_hook=lambda fields: (
                fields | {"decisions": {}, "max_rows": None} if "ticks" in fields else fields
            ),
        )
        assert json.loads(SavedPlan.read(path).model_dump_json(exclude_unset=True)) == expected


def test_command_replays_its_options_and_refuses_other_data(tmp_path):
    task = write_task(make_customer_task(), tmp_path / "task")
    options = ["--cores", 1, "--out"]
    run_cli(
        "run",
        task,
        "--trials",
        1,
        "--seed",
        5,
        "--exclude",
        "search,autocross,codes",
        *options,
        tmp_path / "first",
    )
    run_cli("run", task, "--plan", tmp_path / "first", *options, tmp_path / "replay")
    assert len({(tmp_path / name / "submission.csv").read_text() for name in ("first", "replay")}) == 1
    pd.read_csv(task / "train.csv")[1:].to_csv(task / "train.csv", index=False)
    assert (
        "other data"
        in run_cli("run", task, "--plan", tmp_path / "first", *options, tmp_path / "other").stderr
    )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dask")
    with ExitStack() as stack:
        address, workers = start_dask_cluster(stack, directory)
        yield address, directory, workers


def test_cluster_replays_to_the_same_predictions(time_limited_run, cluster, tmp_path):
    task, first = time_limited_run
    address, directory, _ = cluster
    replay = podium.run(task, out=tmp_path, plan=first.folder, cluster=address, quiet=True)
    assert read_submission(replay) == read_submission(first) and not list(directory.rglob("podium-*"))


def test_cluster_run_survives_a_killed_worker(cluster, tmp_path):
    address, directory, workers = cluster
    task = make_customer_task(models=["lightgbm"], trials=4, folds=5, exclude=["search", "autocross"])

    def kill_busy_worker():
        while len({path.parent for path in directory.rglob("branch-*")}) < 2:
            time.sleep(0.01)
        workers[0].kill()

    threading.Thread(target=kill_busy_worker, daemon=True).start()
    remote = podium.run(task, 300, tmp_path / "remote", cluster=address, quiet=True)
    assert workers[0].poll() is not None and [row.status for row in remote.leaderboard] == ["done"] * 4
    assert read_submission(remote) == read_submission(
        podium.run(task, out=tmp_path / "local", plan=remote.folder, cores=1)
    )


def test_features_are_cached_across_runs_until_the_data_changes(tmp_path):
    task = sample_tasks()["binary"].with_keys(trials=1, exclude=["search", "autocross"])

    def run_with_cache(name, task, model):
        result = podium.run(
            task.with_keys(models=[model]), 60, tmp_path / name, cores=1, cache=tmp_path / "cache"
        )
        return result.features, {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").iterdir()}

    first = run_with_cache("first", task, "lightgbm")
    assert run_with_cache("second", task, "linear") == first and len(first[1]) == 1
    assert len(run_with_cache("third", task.with_keys(train=task.train[1:]), "linear")[1]) == 2


def test_damaged_job_is_reported_and_the_bundle_is_unchanged(tmp_path):
    expected = read_submission(run_quick_task(make_customer_task(), tmp_path))
    job = next(tmp_path.glob(".work/*/outcome-*"))
    job.write_bytes(job.read_bytes()[:-20])
    task = make_customer_task(models=["lightgbm"], trials=1, folds=3, exclude=["search", "autocross"])
    with pytest.raises(podium.InputError, match=f"{job.name} is damaged"):
        podium.run(task, 300, tmp_path, cores=1, more=True)
    assert podium.load(tmp_path).predict(task.test).to_csv(index=False) == expected
