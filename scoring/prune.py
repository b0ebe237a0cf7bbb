"""Deletes the files and symbols of a scoring install that scoring never loads: `python scoring/prune.py`.

It changes the virtual environment that runs it. Reinstalling a package restores its files.
"""

import importlib
import importlib.metadata
import pkgutil
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

UNUSED_SCIPY_PACKAGES = [
    "cluster",
    "fft",
    "integrate",
    "interpolate",
    "io",
    "ndimage",
    "odr",
    "optimize",
    "signal",
    "stats",
]
LARGE_PACKAGES = ["numba", "numpy", "onnx", "pandas", "pyarrow", "scipy"]
BUILD_SUFFIXES = ["a", "cc", "h", "pxd", "pxi", "pyi", "pyx"]
UNUSED_PATTERNS = [
    # The test suites, type stubs, and C and Cython sources that wheels include.
    *(f"{package}/**/tests" for package in LARGE_PACKAGES),
    *(f"{package}/**/*.{suffix}" for package in LARGE_PACKAGES for suffix in BUILD_SUFFIXES),
    "onnx/backend/test",
    "pyarrow/include",
    # Copies of libarrow_python.so.VERSION, for the linker.
    "pyarrow/libarrow_python*.so",
    "pyarrow/libarrow_python*.so.*.*.*",
    # Steps use SciPy's sparse, linalg, spatial and special, which import none of these.
    *(f"scipy/{name}" for name in UNUSED_SCIPY_PACKAGES),
    # An optional download client of huggingface-hub. A bundle contains its pretrained models.
    "hf_xet",
    "hf_xet-*.dist-info",
    # Arrow Flight and the cloud file systems. pyarrow imports them only on request, or ignores their absence.
    *(f"pyarrow/libarrow_{name}.*" for name in ("flight", "python_flight", "s3", "gcs", "azure")),
    *(f"pyarrow/_{name}.*" for name in ("flight", "s3fs", "gcsfs", "azurefs")),
    # onnxruntime's C library, which its Python extension duplicates, and its model converters.
    "onnxruntime/capi/libonnxruntime.so*",
    "onnxruntime/transformers",
    "onnxruntime/quantization",
    # `compile_imported_modules` writes the bytecode that scoring uses again.
    "**/__pycache__",
]
STRIPPED_PATTERNS = ["llvmlite/binding/libllvmlite.so", "pyarrow/libarrow*.so.*", "pyarrow/libparquet.so.*"]
"""The libraries with large symbol tables, which only a debugger reads."""
COMPILE_OPTION = "--compile"


def delete_unused_files(site_packages: Path) -> None:
    """Delete everything in the directory `site_packages` that matches `UNUSED_PATTERNS`."""
    for pattern in UNUSED_PATTERNS:
        for path in list(site_packages.glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def strip_libraries(site_packages: Path) -> None:
    """Remove the symbol tables of the libraries in `site_packages` that match `STRIPPED_PATTERNS`."""
    if not shutil.which("strip"):
        print("The libraries keep their symbols, because `strip` is not installed.", file=sys.stderr)
        return
    for path in [path for pattern in STRIPPED_PATTERNS for path in site_packages.glob(pattern)]:
        stripped_path = path.with_name(f"{path.name}.stripped")
        commands = [
            ["strip", "--strip-unneeded", "-o", stripped_path, path],
            # Some versions of strip corrupt a library that patchelf has edited.
            [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", stripped_path],
        ]
        if all(subprocess.run(command, capture_output=True).returncode == 0 for command in commands):
            stripped_path.replace(path)
        else:
            print(f"{path} keeps its symbols, because its stripped copy does not load.", file=sys.stderr)
            stripped_path.unlink(missing_ok=True)


def compile_imported_modules() -> None:
    """Import Podium's modules, so that Python writes the bytecode of the libraries that they use."""
    sys.dont_write_bytecode = False
    plugins = importlib.metadata.distribution("podium").entry_points.select(group="podium")
    for name in {"podium", *(plugin.module.partition(".")[0] for plugin in plugins)}:
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            if not module.name.endswith("__main__"):
                # A module for training cannot be imported here.
                with suppress(ImportError):
                    importlib.import_module(module.name)
    with suppress(ImportError):
        # numba imports most of itself when it first compiles or loads a kernel.
        importlib.import_module("numba").njit(lambda: 0)()


def main() -> None:
    """Prune this environment, or exit if it is not a virtual environment with the scoring install."""
    if sys.argv[1:] == [COMPILE_OPTION]:
        compile_imported_modules()
        return
    from podium.errors import is_scoring_install

    if sys.prefix == sys.base_prefix or not is_scoring_install():
        sys.exit(f"{sys.prefix} is not a virtual environment with the scoring install. Nothing was deleted.")
    site_packages = Path(sysconfig.get_path("platlib"))
    delete_unused_files(site_packages)
    strip_libraries(site_packages)
    # A new process, because this one has imported some of the modules already.
    subprocess.run([sys.executable, __file__, COMPILE_OPTION], check=True)


if __name__ == "__main__":
    main()
