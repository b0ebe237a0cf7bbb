"""The files of a bundle directory: manifest.json, model.onnx, background.parquet and steps/INDEX/."""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from podium.arrays import Rows
from podium.atomic_write import write_atomically
from podium.errors import InputError
from podium.manifest import FORMAT_VERSION, Manifest
from podium.registry import Registry, get_installed_registry
from podium.state import StateDirectory
from podium.steps import Step

BACKGROUND_KEY = "background"
BACKGROUND_FILENAME = f"{BACKGROUND_KEY}.parquet"
GRAPH_FILENAME = "model.onnx"
MANIFEST_FILENAME = "manifest.json"
STATE_LIST_FILENAME = "steps/files.json"
"""Lists the state files that Podium wrote, which are the only ones that a refresh deletes."""
STATE_SUFFIXES = (".json", ".npy", ".parquet", ".onnx")


def find_bundle(path: Path | str) -> Path:
    """Return the bundle directory, given as `path` either that directory or its run directory.

    Raises:
        InputError: Neither directory contains a manifest.
    """
    for directory in (Path(path), Path(path) / "model"):
        if (directory / MANIFEST_FILENAME).is_file():
            return directory
    if (Path(path) / "result.json").is_file():
        raise InputError(
            f"{path} holds no model: its run wrote only a submission, or model/ was deleted. "
            "See the warnings in its result.json."
        )
    raise InputError(
        f"{path} holds no model: expected manifest.json or model/manifest.json. "
        "Give the directory of a finished run, or its model/ directory."
    )


def read_manifest(directory: Path) -> Manifest:
    """Return the manifest of the bundle in `directory`.

    Raises:
        InputError: The file is invalid, or has a newer format version.
    """
    path = directory / MANIFEST_FILENAME
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] <= FORMAT_VERSION:
            return Manifest.model_validate(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}. Copy or export the bundle again.") from error
    raise InputError(
        f"{path} has format_version {fields['format_version']}, from a newer Podium; "
        f"expected at most {FORMAT_VERSION}. Upgrade Podium."
    )


def resolve_step_types(directory: Path, manifest: Manifest, registry: Registry) -> list[type[Step]]:
    """Return the class in `registry` of each step in `manifest`, the manifest of the bundle in `directory`.

    Raises:
        InputError: A step is not registered, or its state is newer than its plugin.
    """
    for entry in manifest.steps:
        registry.require("steps", entry.name, entry.package)
    step_types = [registry.resolve("steps", entry.name) for entry in manifest.steps]
    for step_type, entry in zip(step_types, manifest.steps, strict=True):
        if entry.version > step_type.version:
            raise InputError(
                f"{directory} needs version {entry.version} of step {entry.name!r}, "
                f"but version {step_type.version} is installed. Upgrade its plugin."
            )
    return step_types


def get_step_directory(directory: Path, index: int) -> Path:
    """Return the state directory of step number `index` of the bundle in `directory`."""
    return directory / "steps" / str(index)


def save_state(directory: Path, manifest: Manifest, steps: Sequence[Step]) -> None:
    """Write every file of a bundle except its graph and its background.

    Args:
        directory: An existing directory without step state.
        manifest: The manifest to write. Its `steps` field is replaced.
        steps: The steps to save, in order.
    """
    for index, step in enumerate(steps):
        step_directory = get_step_directory(directory, index)
        step_directory.mkdir(parents=True)
        step.save(step_directory)
    if steps:
        paths = (path for path in directory.glob("steps/**/*") if path.is_file())
        names = sorted(path.relative_to(directory).as_posix() for path in paths)
        (directory / STATE_LIST_FILENAME).write_text(json.dumps(names), encoding="utf-8")
    registry = get_installed_registry()
    entries = [
        {"name": step.name, "version": step.version, "package": registry.get_package("steps", step.name)}
        for step in steps
    ]
    updated = Manifest.model_validate(manifest.model_dump() | {"steps": entries})
    (directory / MANIFEST_FILENAME).write_text(updated.model_dump_json(indent=1), encoding="utf-8")


def copy_linked_files(directory: Path) -> None:
    """Replace each file under `directory` that has another hard link with a copy."""
    for path in [path for path in directory.rglob("*") if path.is_file() and path.stat().st_nlink > 1]:
        with write_atomically(path) as temporary_path:
            shutil.copyfile(path, temporary_path)


def save_background(directory: Path, background: Rows) -> None:
    """Write `background`, unless it has no column, into the bundle `directory`."""
    if background:
        StateDirectory(directory).write_table(BACKGROUND_KEY, background)


def read_background(directory: Path) -> Rows:
    """Return the background of the bundle in `directory`, with no columns if it stores none."""
    is_stored = (directory / BACKGROUND_FILENAME).exists()
    return StateDirectory(directory).read_table(BACKGROUND_KEY) if is_stored else {}


def replace_state(
    directory: Path, manifest: Manifest, steps: Sequence[Step], finish: Callable[[Path], None] | None = None
) -> None:
    """Replace the state of a bundle atomically. The caller must hold the bundle's lock.

    Args:
        directory: The bundle directory. Its graph, background and user files are kept.
        manifest: The manifest to write.
        steps: The steps to save, in order.
        finish: Receives the complete new directory, just before it replaces `directory`.
    """
    with write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        save_state(temporary_path, manifest, steps)
        _copy_except_state(directory, temporary_path)
        if finish:
            finish(temporary_path)


def _copy_except_state(source: Path, destination: Path) -> None:
    """Copy the graph, the background and any user files from the bundle `source` to `destination`."""
    state_list = source / STATE_LIST_FILENAME
    if state_list.exists():
        state_files = {source / name for name in json.loads(state_list.read_bytes())}
    else:
        # Without the list, state is recognized by the file types that `Step.save` allows.
        state_files = {path for path in source.glob("steps/*/**/*") if path.suffix in STATE_SUFFIXES}
    shutil.copymode(source, destination)
    for path in source.rglob("*"):
        copy = destination / path.relative_to(source)
        if path.is_dir(follow_symlinks=False):
            if not path.is_relative_to(source / "steps"):
                copy.mkdir(parents=True, exist_ok=True)
        elif path not in state_files and not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy, follow_symlinks=False)
