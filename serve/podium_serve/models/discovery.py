"""The layout of a model directory: where bundles and plain ONNX files are, and their names and versions."""

import os
from pathlib import Path

from podium.bundle import find_bundle
from podium.bundle.storage import BACKGROUND_FILENAME, GRAPH_FILENAME, get_step_directory
from podium.errors import InputError

ONNX_PATTERN = "[!.]*.onnx"


def get_single_model_name(root: Path, name: str | None) -> str | None:
    """Return `name` or a default if `root` holds one model, or None if it is a directory of models.

    Raises:
        InputError: `name` is set for a directory of models.
    """
    if root.is_file():
        return name or root.stem
    model_paths = [path for path in list_model_paths(root).values() if path.name != GRAPH_FILENAME]
    if _is_bundle(root) or _is_partial_bundle(root) or not any(map(list_versions, model_paths)):
        return name or Path(os.path.normpath(root)).name
    if name:
        raise InputError(
            f"--name {name!r} needs a single model, but {root} has a directory for each model. Omit --name."
        )
    return None


def list_model_paths(root: Path) -> dict[str, Path]:
    """Return the directory or ONNX file of each model in `root`, by name. A directory takes precedence."""
    files = {path.stem: path for path in sorted(root.glob(ONNX_PATTERN))}
    return files | {path.name: path for path in _list_subdirectories(root) if not path.name.isdecimal()}


def list_versions(model_path: Path) -> dict[str, Path]:
    """Return the path of each version of the model at `model_path`, by version number."""
    if _is_bundle(model_path):
        return {"1": model_path}
    versions = {
        directory.name: directory
        for directory in _list_subdirectories(model_path)
        if directory.name.isdecimal() and (_is_bundle(directory) or find_onnx_file(directory))
    }
    return versions or ({"1": model_path} if find_onnx_file(model_path) else {})


def find_onnx_file(path: Path) -> Path | None:
    """Return `path` if it is an ONNX file, or else its model.onnx or only ONNX file. A bundle has none."""
    if path.is_file():
        return path if path.suffix == ".onnx" else None
    if _is_bundle(path) or _is_partial_bundle(path):
        return None
    files = list(path.glob(GRAPH_FILENAME)) or list(path.glob(ONNX_PATTERN))
    return files[0] if len(files) == 1 else None


def list_model_files(path: Path) -> list[Path]:
    """Return the files whose change replaces the version at `path`.

    Raises:
        InputError: `path` holds neither a bundle nor an ONNX file.
    """
    if file := find_onnx_file(path):
        return [file]
    return list(find_bundle(path).rglob("*"))


def _is_bundle(directory: Path) -> bool:
    try:
        return bool(find_bundle(directory))
    except InputError, OSError:
        return False


def _is_partial_bundle(directory: Path) -> bool:
    """Return whether `directory` has a bundle's state. Its graph alone would give other answers."""
    return get_step_directory(directory, 0).exists() or (directory / BACKGROUND_FILENAME).exists()


def _list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories of `directory`, except hidden ones, which are still being written."""
    return [path for path in sorted(directory.glob("[!.]*")) if path.is_dir()]
