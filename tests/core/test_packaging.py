"""A built wheel, and a git URL, each install outside the checkout and run the main job."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import COSTLY_OPERATORS, make_customer_task, run_cli, write_task

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run_command(*arguments, **options):
    return subprocess.check_output(list(map(str, arguments)), text=True, **options)


def build_wheel(directory):
    run_command(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", directory, ROOT)
    return next(directory.glob("*.whl"))


def create_git_repository(directory):
    for name in ("core", "plugins", "serve"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Podium"]):
        run_command(
            "git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments, cwd=directory
        )
    return f"git+{directory.as_uri()}"


@pytest.mark.parametrize("source", [build_wheel, create_git_repository])
def test_installed_package_runs_table_task(tmp_path, source):
    options = [
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--no-compile",
        "--target",
        tmp_path / "site",
    ]
    run_command(sys.executable, "-m", "pip", "install", *options, source(tmp_path / "source"))
    process_options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert str(tmp_path) in run_command(
        sys.executable, "-c", "import podium_table; print(podium_table.__file__)", **process_options
    )
    task = write_task(
        make_customer_task(models=["lightgbm"], trials=1, folds=2, exclude=COSTLY_OPERATORS), tmp_path / "t"
    )
    process = run_cli("run", task, "--budget", 200, "--cores", 1, **process_options)
    assert process.returncode == 0 and "WARNING" not in process.stderr, process.stderr
    assert (tmp_path / "runs" / "t" / "submission.csv").exists()
