"""The record of the files that Podium wrote in a run directory. It deletes or replaces no others."""

from contextlib import suppress
from hashlib import file_digest
from pathlib import Path
from typing import Annotated, Self

from pydantic import ValidationError

from podium.atomic_write import write_atomically
from podium.bundle.profile import PROFILE_FILENAME
from podium.bundle.storage import BACKGROUND_FILENAME, GRAPH_FILENAME
from podium.errors import InputError
from podium.registry import Registry, get_installed_registry
from podium.results import Result
from podium.state import StoredModel, stored_as

RECORD_FILE = ".podium.json"
RESULT_FILE = "result.json"
PLAN_FILE = "plan.json"
TEST_FILE = "test.parquet"
BUNDLE_DIRECTORY = "model"
BUNDLE_ENTRIES = frozenset({"manifest.json", GRAPH_FILENAME, BACKGROUND_FILENAME, PROFILE_FILENAME, "steps"})
STANDARD_OUTPUTS = frozenset(
    {
        RESULT_FILE,
        PLAN_FILE,
        BUNDLE_DIRECTORY,
        "submission.csv",
        "report.html",
        "folds.parquet",
        "oof.parquet",
    }
)
COPY_TOLERANCE_SECONDS = 60
"""The maximum spread of modification times in a run directory that was copied without preserving them."""


class RunRecord(StoredModel):
    """The contents of .podium.json.

    Attributes:
        checksums: The accepted checksums of each output, by name. A commit in progress lists old and new.
        inputs: The absolute paths of the files that the run read.
        job_directory: The name of the directory in .work that holds the committed run's saved jobs.
    """

    checksums: Annotated[dict[str, list[str]], stored_as("checksums")]
    inputs: Annotated[list[Path], stored_as("inputs")] = []
    job_directory: Annotated[str | None, stored_as("job_directory")] = None

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Return the record of `directory`, or infer one from its result.json if it has none."""
        path = directory / RECORD_FILE
        if not path.exists(follow_symlinks=False):
            return cls._infer_from_result(directory)
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            raise InputError(
                f"{path} is not a valid run record. Move it, or choose another --out."
            ) from error

    @classmethod
    def _infer_from_result(cls, directory: Path) -> Self:
        """Accept the standard outputs that are no newer than result.json, which a run writes last."""
        try:
            result = Result.read(directory)
        except InputError:
            return cls(checksums={})
        names = list_output_names(
            result.task.get("format"), get_installed_registry(), stores_test=not result.test_file
        )
        latest_time = (directory / RESULT_FILE).stat().st_mtime + COPY_TOLERANCE_SECONDS
        checksums = {
            name: [checksum]
            for name in sorted(names)
            if (checksum := compute_checksum(directory / name))
            and _get_checked_file(directory / name).stat().st_mtime <= latest_time
        }
        return cls(checksums=checksums, inputs=[Path(result.test_file)] if result.test_file else [])

    def write(self, directory: Path) -> None:
        """Replace the record of `directory` atomically."""
        with write_atomically(directory / RECORD_FILE) as temporary_path:
            temporary_path.write_text(self.model_dump_json(indent=1), encoding="utf-8")

    def find_owned(self, directory: Path) -> dict[str, str]:
        """Return the checksum, by name, of each entry of `directory` that is as Podium wrote it."""
        return {
            path.name: checksum
            for path in directory.glob("*")
            if path.name in self.checksums
            and (checksum := compute_checksum(path))
            and checksum in self.checksums[path.name]
        }


def list_output_names(format_name: str | None, registry: Registry, *, stores_test: bool) -> set[str]:
    """Return the names that a run may write in its directory.

    Args:
        format_name: The task's contest format, which may add a second name for the submission.
        registry: The plugins that register the format.
        stores_test: Whether the test rows come from no file, so that the run stores them.
    """
    names = {*STANDARD_OUTPUTS, *([TEST_FILE] if stores_test else [])}
    if format_name in registry.get_names("formats") and (
        name := registry.get("formats", format_name).filename
    ):
        names.add(name)
    return names


def compute_checksum(path: Path) -> str | None:
    """Return the SHA-256 of a file or a bundle. Return None for a link, another directory or no file."""
    if path.is_symlink():
        return None
    # The macOS Finder writes .DS_Store in each directory that it shows.
    if path.is_dir() and {entry.name for entry in path.iterdir()} - {".DS_Store"} - BUNDLE_ENTRIES:
        return None
    if not (checked_file := _get_checked_file(path)).is_file():
        return None
    with checked_file.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def _get_checked_file(path: Path) -> Path:
    """A bundle is identified by its graph, since `podium refresh` rewrites its steps and manifest."""
    return path / GRAPH_FILENAME if path.is_dir() else path


def list_protected_paths(run: Path) -> list[Path]:
    """Return the outputs and recorded inputs of a run, given its directory or its bundle's."""
    paths = []
    if (run / "manifest.json").is_file():
        paths += [run / name for name in BUNDLE_ENTRIES]
        run = run.resolve().parent
    # A command that only reads the run must not fail on a damaged record.
    with suppress(InputError, OSError):
        record = RunRecord.read(run)
        paths += [run / RECORD_FILE, *(run / name for name in record.checksums), *record.inputs]
    return paths
