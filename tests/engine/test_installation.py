"""The command's help, a broken installation, and telemetry."""

import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

import podium
from support import COSTLY_OPERATORS, make_customer_task, run_cli, write_task

if TYPE_CHECKING:
    from numpy.typing import NDArray


@pytest.mark.slow
def test_version_and_help_are_complete():
    assert run_cli("--version").stdout == f"podium {podium.__version__}\n"
    help_text = run_cli("-h").stdout
    assert "--install-completion" in help_text
    assert "..." not in help_text.partition("Commands:")[2]
    assert "new-plugin" in help_text


@pytest.mark.slow
def test_shell_completion_lists_commands():
    request = {"_PODIUM_COMPLETE": "complete_bash", "COMP_WORDS": "podium ser", "COMP_CWORD": "1"}
    script = Path(sys.executable).with_name("podium")
    assert subprocess.check_output(script, env=os.environ | request, text=True).split() == ["serve"]


def test_dir_lists_the_public_names():
    assert {"run", "load", "Task", "Bundle"} <= set(dir(podium))
    assert all(hasattr(podium, name) for name in dir(podium))
    assert "time" not in dir(podium)


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_onnxruntime_telemetry_is_off_unless_the_user_sets_it(setting, expected):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    program = (
        "import podium, os, sys; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], env=environment | setting, text=True)
    assert output.split() == [expected, "False"]


def test_metric_may_use_annotations_that_do_not_resolve():
    def compute_total_weight(truth: NDArray, prediction: NDArray, weight: NDArray) -> float:
        return sum(weight)

    assert podium.Metric(compute_total_weight).bind(weight=[1, 2], group=None)([0, 0], [0, 0]) == 3


@pytest.mark.slow
def test_library_that_fails_to_import_stops_the_run_before_training(tmp_path):
    (tmp_path / "skl2onnx.py").write_text("raise ImportError('cannot import name Removed')")
    search_path = os.pathsep.join([str(tmp_path), *sys.path])
    task = make_customer_task(models=["lightgbm", "linear"], trials=1, exclude=COSTLY_OPERATORS)
    arguments = ["run", write_task(task, tmp_path / "task"), "--out", tmp_path / "run", "--cores", 1]
    process = run_cli(*arguments, env=os.environ | {"PYTHONPATH": search_path})
    assert process.returncode == 1
    assert "Model 'linear' cannot import the package skl2onnx" in process.stderr
    assert "pip install" in process.stderr
    assert "lightgbm-1" not in process.stderr
    assert not (tmp_path / "run" / "submission.csv").exists()
