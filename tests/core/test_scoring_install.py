"""The scoring install: its wheel, and bundles in a process that cannot import what it leaves out."""

import ctypes
import email
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pandas as pd
import pytest
import Stemmer
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from podium import InputError
from podium.reading import read_table
from support import extract_released_runs

ROOT = Path(__file__).parents[2]
GROUPS = tomllib.loads((ROOT / "scoring/pyproject.toml").read_text())["tool"]["hatch"]["metadata"]["hooks"][
    "custom"
]
NOT_IN_BASE = GROUPS["training"] + GROUPS["steps"] + GROUPS["csv"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TRAINING_EXTRAS = ["torch", "torch-geometric", "dask", "distributed", "mlflow-skinny", "matplotlib"]
PRUNE_SCRIPT = runpy.run_path(str(ROOT / "scoring/prune.py"))
SCORE_SCRIPT = """
import sys
from pathlib import Path

import pandas as pd

import podium
from podium_serve.models.bundle_model import BundleModel

for run in map(Path, sys.argv[1:]):
    bundle = podium.load(run)
    bundle.describe_explanations()
    bundle.predict(run / "test.parquet").to_csv(run / "actual.csv", index=False)
    actual, expected = (pd.read_csv(run / name) for name in ("actual.csv", "submission.csv"))
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return extract_released_runs(tmp_path_factory.mktemp("released"))


def list_pruned_modules():
    """Return the names of the packages and extension modules that prune.py deletes by name."""
    site_packages = Path(sysconfig.get_path("platlib"))
    patterns = [pattern for pattern in PRUNE_SCRIPT["UNUSED_PATTERNS"] if "**" not in pattern]
    paths = (path.relative_to(site_packages) for pattern in patterns for path in site_packages.glob(pattern))
    return [
        ".".join(part.partition(".")[0] for part in path.parts)
        for path in paths
        if path.suffix in ("", ".so")
    ]


def run_without(distributions, script, *arguments):
    """Run `script` in a process in which the modules of `distributions` and the pruned ones are absent."""
    modules = [
        module
        for module, names in packages_distributions().items()
        if set(map(canonicalize_name, names)) & {*distributions, *TRAINING_EXTRAS}
    ]
    modules += list_pruned_modules()
    assert {"sklearn", "lightgbm", "scipy.stats", "pyarrow._flight"} <= set(modules)
    prelude = f"import sys; sys.modules.update(dict.fromkeys({modules}))\n"
    command = [sys.executable, "-c", prelude + script, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout + process.stderr


@pytest.mark.slow
def test_every_kind_scores_without_training_libraries(runs):
    # A refresh imports these too.
    script = f"{SCORE_SCRIPT}import scipy.linalg, scipy.sparse.csgraph, scipy.sparse.linalg, scipy.spatial"
    run_without(GROUPS["training"] + GROUPS["csv"], script, *sorted(runs.iterdir()))


@pytest.mark.slow
def test_base_install_scores_tables_and_names_the_remedy_for_the_rest(runs):
    script = f"""{SCORE_SCRIPT}
from podium.cli import main

BundleModel("table", "1", run, 1, False)
predict = ["predict", run.parent / "graph", run / "actual.csv", "--out", run / "out.csv"]
for arguments in (["run", "task"], ["check", run], predict):
    sys.argv = ["podium", *map(str, arguments)]
    try:
        main()
    except SystemExit as error:
        assert error.code == 1
"""
    names = ["ctr", "each_target", "multiclass", "table"]
    output = run_without(NOT_IN_BASE, script, *(runs / name for name in names))
    run_error, check_error, step_error = output.splitlines()
    assert "`run` needs the training libraries" in run_error and "`pip install .`" in run_error
    assert "`check` needs the training libraries" in check_error
    assert 'pip install "./scoring[steps]"' in step_error


@pytest.mark.slow
def test_wheel_has_every_module_and_no_training_requirement(tmp_path):
    command = ["-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run([sys.executable, *command], cwd=ROOT / "scoring", check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        files = {Path(name).name: wheel.read(name) for name in names if ".dist-info/" in name}
    for source_root in (ROOT / "core", ROOT / "plugins", ROOT / "serve"):
        assert {path.relative_to(source_root).as_posix() for path in source_root.rglob("*.py")} <= names
    assert "podium_serve/inference.binpb" in names and not any("__pycache__" in name for name in names)
    assert b"serve = podium_serve" in files["entry_points.txt"]
    requirements = map(Requirement, email.message_from_bytes(files["METADATA"]).get_all("Requires-Dist"))
    base_names = {requirement.name for requirement in requirements if not requirement.marker}
    all_names = {Requirement(text).name for text in PROJECT["dependencies"]}
    assert base_names == all_names - set(NOT_IN_BASE)


@pytest.mark.parametrize(
    "text",
    [
        'id,name,x\r\n1,"a, ""b""\r\nc",\r\n\r\n2,C:\\d,3\r\n,,\r\n3,e,4\r\n',
        "Title\nid;name;x\n1;a;1,5\n2;b;\n",
        "x\n1\n\n2\n",
        'id,size,x\n1,"12 inch,2\n2,3,4\n',
    ],
)
def test_csv_reads_the_same_without_duckdb(text, tmp_path, monkeypatch):
    (path := tmp_path / "rows.csv").write_text(text, newline="")
    expected = read_table(path, keep_empty_rows=True)
    monkeypatch.setitem(sys.modules, "duckdb", None)
    pd.testing.assert_frame_equal(read_table(path, keep_empty_rows=True), expected)


def test_long_row_is_refused_without_duckdb(tmp_path, monkeypatch):
    (path := tmp_path / "rows.csv").write_text("a,b,c\n" + "1,2,3\n" * 300 + "1,2,3,,5\n")
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(InputError, match="more cells than the header"):
        read_table(path)


def test_pruning_refuses_a_full_install(tmp_path, monkeypatch):
    (tests := tmp_path / "pandas/tests").mkdir(parents=True)
    (library := tmp_path / "pandas/frame.py").touch()
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    with pytest.raises(SystemExit, match="Nothing was deleted"):
        PRUNE_SCRIPT["main"]()
    assert tests.exists()
    PRUNE_SCRIPT["delete_unused_files"](tmp_path)
    assert library.exists() and not tests.exists()


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("strip"), reason="needs GNU strip")
def test_library_is_stripped_only_if_it_then_loads(tmp_path):
    (tmp_path / "pyarrow").mkdir()
    library = shutil.copy(Stemmer.__file__, tmp_path / "pyarrow/libarrow.so.1")
    (invalid_library := tmp_path / "pyarrow/libparquet.so.1").write_text("not a library")
    PRUNE_SCRIPT["strip_libraries"](tmp_path)
    assert library.stat().st_size < Path(Stemmer.__file__).stat().st_size
    assert ctypes.CDLL(library).PyInit_Stemmer
    assert invalid_library.read_text() == "not a library"
    assert sorted(library.parent.iterdir()) == [library, invalid_library]
