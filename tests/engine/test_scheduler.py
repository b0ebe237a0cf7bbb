"""A run ends within its budget, survives failing jobs, and resumes after a kill."""

import json
import os
import resource
import signal
import subprocess
import time

import numpy as np
import pandas as pd
import pytest

import podium
from podium.models import Model, Recipe
from podium_models.trees.lightgbm import LightGBM
from support import COSTLY_OPERATORS, build_command, make_customer_task, run_cli, run_quick_task, write_task

pytestmark = pytest.mark.slow


def build_plugin(fit_function):
    class FaultyModel(Model):
        def portfolio(self, examples):
            return [Recipe(rank=1, share=0.02)]

        def fit(self, train, valid, settings, effort):
            fit_function()

    class Plugin:
        @podium.hookimpl
        def podium_models(self):
            return {"faulty": FaultyModel}

    return Plugin()


def get_leaderboard_row(result, name):
    return next(line for line in result.leaderboard if line.name == name)


@pytest.mark.parametrize(
    ("fit_function", "note"), [(lambda: os._exit(3), "crashed"), (lambda: 1 / 0, "ZeroDivision")]
)
def test_run_continues_after_a_model_crashes(tmp_path, fit_function, note):
    keys = {"models": ["lightgbm", "faulty"], "trials": 2}
    result = run_quick_task(make_customer_task(), tmp_path, plugins=[build_plugin(fit_function)], **keys)
    assert (
        note in get_leaderboard_row(result, "faulty-1").note
        and get_leaderboard_row(result, "lightgbm-2").status == "done"
    )


def test_run_ends_within_budget_when_a_model_hangs(tmp_path):
    start_time = time.time()
    keys = {"models": ["lightgbm", "faulty"], "trials": None}
    result = run_quick_task(
        make_customer_task(), tmp_path, budget=20, plugins=[build_plugin(lambda: time.sleep(999))], **keys
    )
    assert time.time() - start_time < 1.1 * 20 + 2
    assert "deadline" in get_leaderboard_row(result, "faulty-1").note and result.validation_score > 0.9


def test_insufficient_budget_is_refused_with_the_required_time(tmp_path):
    with pytest.raises(podium.BudgetError, match=r"at least \d+ s"):
        run_quick_task(make_customer_task(), tmp_path, budget=0.01)


def start_long_run(tmp_path):
    """Return the process and its options, once its first trial has finished."""
    task = write_task(
        make_customer_task(models=["lightgbm"], folds=3, exclude=COSTLY_OPERATORS), tmp_path / "task"
    )
    options = ["run", task, "--budget", 200, "--out", tmp_path / "run", "--cores", 1]
    # A shell's background jobs ignore SIGINT, and their children would inherit that.
    process_options = {
        "start_new_session": True,
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    process = subprocess.Popen(build_command(*options), stderr=subprocess.PIPE, text=True, **process_options)
    assert any("lightgbm-1" in line for line in process.stderr)
    return process, options


def test_sigint_exports_the_finished_trials(tmp_path):
    process, options = start_long_run(tmp_path)
    assert "Another run is writing" in run_cli(*options).stderr
    os.killpg(process.pid, signal.SIGINT)
    process.communicate(timeout=60)
    assert (
        process.returncode == 0 and json.loads((tmp_path / "run" / "result.json").read_text())["interrupted"]
    )
    assert len((tmp_path / "run" / "submission.csv").read_text().splitlines()) == 201


def list_saved_jobs(out):
    return {path: path.stat().st_mtime_ns for path in out.glob(".work/*/outcome-*")}


def test_same_command_resumes_after_a_kill(tmp_path):
    process, options = start_long_run(tmp_path)
    process.kill()
    process.communicate(timeout=60)  # This returns only once the worker, which shares the pipe, has gone too.
    saved = list_saved_jobs(tmp_path / "run")
    completed = run_cli(*options, "--trials", 1)
    assert completed.returncode == 0 and f"Resumed {len(saved)} finished jobs" in completed.stderr
    assert len(saved) >= 3 and saved.items() <= list_saved_jobs(tmp_path / "run").items()


def test_more_reuses_jobs_unless_the_data_changed(tmp_path):
    task = make_customer_task(models=["lightgbm"], folds=3, exclude=COSTLY_OPERATORS, trials=2)
    run_quick_task(task, tmp_path, trials=1, seed=3)
    saved = list_saved_jobs(tmp_path)
    assert len(podium.run(task, 300, tmp_path, cores=1, more=True).leaderboard) == 2
    assert saved.items() < list_saved_jobs(tmp_path).items()
    changed = task.with_keys(train=task.train.assign(noise=-task.train["noise"]))
    with pytest.raises(podium.InputError, match="cannot be continued"):
        podium.run(changed, 300, tmp_path, cores=1, more=True)
    (tmp_path / "result.json").unlink()
    podium.run(changed, 300, tmp_path, cores=1)
    assert not saved.keys() & list_saved_jobs(tmp_path).keys()


def test_full_disk_is_reported_and_the_previous_bundle_is_unchanged(tmp_path):
    task = write_task(
        make_customer_task(models=["lightgbm"], folds=3, exclude=COSTLY_OPERATORS), tmp_path / "task"
    )
    options = ["run", task, "--out", tmp_path / "run", "--cores", 1, "--trials", 1, "--overwrite"]
    run_cli(*options)
    expected = podium.load(tmp_path / "run").predict(task / "test.csv")

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    completed = run_cli(*options, "--seed", 1, preexec_fn=limit_file_size)
    assert (
        completed.returncode == 2
        and "cannot be written" in completed.stderr
        and "Traceback" not in completed.stderr
    )
    assert podium.load(tmp_path / "run").predict(task / "test.csv").equals(expected)


def test_memory_limit_samples_the_rows_of_a_large_matrix(tmp_path):
    count_path = tmp_path / "rows"

    class RowCountingModel(LightGBM):
        def fit(self, train, *others):
            count_path.write_text(str(len(train.y)))
            return super().fit(train, *others)

    class Plugin:
        @podium.hookimpl
        def podium_models(self):
            return {"counting": RowCountingModel}

    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(20_000, 1000)).astype("f4")).add_prefix("x")
    keys = {"models": "counting", "trials": 1, "folds": 2, "operators": "numbers"}
    task = podium.Task(
        train=wide, target="x0", metric="rmse", settings={"counting": {"rounds": 1, "max_bin": 3}}, **keys
    )
    podium.run(task, 300, tmp_path / "run", memory="1GB", plugins=[Plugin()], quiet=True)
    assert 7500 < int(count_path.read_text()) < 8000
    with pytest.raises(podium.InputError, match="at least 1GB"):
        podium.run(make_customer_task(), 300, tmp_path / "other", memory="lots")
