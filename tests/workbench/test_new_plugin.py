"""A third-party plugin, from the template to a served prediction."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from podium import Result
from podium_serve.local import serving
from support import COSTLY_OPERATORS, make_customer_task, run_cli, write_task

pytestmark = pytest.mark.slow


def run_python_module(*arguments, **options):
    process = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert process.returncode == 0, process.stdout + process.stderr


def test_generated_plugin_installs_passes_tests_and_serves(tmp_path):
    assert run_cli("new-plugin", "my-geo", cwd=tmp_path).returncode == 0
    directory = tmp_path / "podium-my-geo"
    site = tmp_path / "site"
    run_python_module(
        "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, directory
    )
    env = os.environ | {"PYTHONPATH": str(site)}
    run_python_module("pytest", "tests", cwd=directory, env=env)
    run_python_module("ruff", "check", "--line-length", 110, "--select", "E,F", directory)

    task = make_customer_task(models=["my_geo_ridge"], trials=1, exclude=COSTLY_OPERATORS)
    process = run_cli(
        "run", write_task(task, tmp_path / "task"), "--out", tmp_path / "run", "--cores", 1, env=env
    )
    assert process.returncode == 0, process.stderr
    result = Result.read(tmp_path / "run")
    assert result.leaderboard[0].model == "my_geo_ridge" and "log(age)" in result.features
    with serving(tmp_path / "run") as server:
        served = server.client().predict(task.test)["bought"]
    np.testing.assert_allclose(served, pd.read_csv(tmp_path / "run" / "submission.csv")["bought"], 1e-6)


@pytest.mark.parametrize("name", ["../up", "9lives", "graph"])
def test_invalid_plugin_name_writes_nothing(tmp_path, name):
    assert run_cli("new-plugin", name, cwd=tmp_path).returncode == 2 and not list(tmp_path.iterdir())
