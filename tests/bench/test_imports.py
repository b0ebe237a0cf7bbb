"""Static checks that the benchmark scripts, which are too slow to run here, are not stale."""

import ast
import symtable
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = sorted((ROOT / "bench").rglob("*.py"))
PEER_SCRIPTS = ["peers/single_table.py", "speed/forecast_mlforecast.py", "speed/history_getml.py"]
PEER_PYTHON_VERSION = (3, 11)


def find_module_path(module):
    """Return the source file of a Podium module, or None. Importing it could load PyTorch."""
    relative = module.replace(".", "/")
    candidates = (
        ROOT / source_root / name
        for source_root in ("core", "plugins", "serve")
        for name in (f"{relative}.py", f"{relative}/__init__.py")
    )
    return next((path for path in candidates if path.is_file()), None)


@cache
def list_global_names(path):
    table = symtable.symtable(path.read_text(encoding="utf-8"), str(path), "exec")
    return {
        symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned() or symbol.is_imported()
    }


def list_podium_imports(script):
    return [
        (node.module, alias.name)
        for node in ast.walk(ast.parse(script.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("podium")
        for alias in node.names
    ]


def is_importable(module, name):
    path = find_module_path(module)
    return path is not None and (
        name in list_global_names(path) or bool(find_module_path(f"{module}.{name}"))
    )


def test_benchmark_imports_resolve():
    imports = [(script.name, *imported) for script in SCRIPTS for imported in list_podium_imports(script)]
    assert ("run.py", "podium.task", "load_task") in imports
    assert not is_importable("podium.task", "undefined_name")
    assert [
        (script, module, name) for script, module, name in imports if not is_importable(module, name)
    ] == []


@pytest.mark.parametrize("name", PEER_SCRIPTS)
def test_peer_script_parses_on_the_peer_python_and_imports_no_podium(name):
    script = ROOT / "bench" / name
    ast.parse(script.read_text(encoding="utf-8"), feature_version=PEER_PYTHON_VERSION)
    assert list_podium_imports(script) == []
