"""Plugin discovery isolates broken plugins, and imports no heavy library."""

import os
import subprocess
import sys

import pytest

from support import run_cli

pytestmark = pytest.mark.slow

HOOK = "import podium\n@podium.hookimpl\ndef {}():\n    return {}\n"
PLUGINS = {
    "good": HOOK.format("podium_metrics", {"mine": "podium_table.metrics:MAE"}),
    "broken": "raise RuntimeError('out of order')",
    "misspelt": HOOK.format("podium_modles", {}),
    "duplicate": HOOK.format("podium_metrics", {"auc": "x:y", "other": "x:y"}),
    "future": "PODIUM_API = 99",
}


def install_plugin(directory, name, source):
    (directory / f"plugin_{name}.py").write_text(source)
    (info := directory / f"acme_{name}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: acme-{name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[podium]\n{name} = plugin_{name}\n")


def test_broken_plugins_are_reported_and_others_load(tmp_path):
    for name, source in PLUGINS.items():
        install_plugin(tmp_path, name, source)
    process = run_cli("plugins", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    errors = {line.split()[2]: line for line in process.stdout.splitlines() if line.startswith("Error in")}
    assert process.returncode == 0 and errors.keys() == PLUGINS.keys() - {"good"}
    assert "good (acme-good 1.0)\n  metrics: mine" in process.stdout and "lightgbm" in process.stdout
    assert "acme-broken" in errors["broken"] and "out of order" in errors["broken"]
    assert "Did you mean 'podium_models'" in errors["misspelt"]
    assert "already has 'auc'" in errors["duplicate"] and "metrics: other" in process.stdout
    assert "PODIUM_API is 99" in errors["future"]


def list_imported_modules(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_help_imports_no_library():
    loaded = list_imported_modules("import podium.cli; podium.cli.get_installed_registry().all('commands')")
    assert not loaded & {"numpy", "pandas", "grpc", "pydantic"}


def test_table_task_planning_imports_no_training_library():
    kinds = ("models", "operators", "validators")
    loaded = list_imported_modules(
        "from podium.registry import get_installed_registry\n"
        f"for kind in {kinds}: get_installed_registry().all(kind, 'table')"
    )
    assert not loaded & {"lightgbm", "xgboost", "catboost", "sklearn", "torch", "numba"}
