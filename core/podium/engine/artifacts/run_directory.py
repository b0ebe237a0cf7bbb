"""A run's output directory: the lock, the saved jobs, and the commit that publishes all outputs together."""

import re
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from podium.atomic_write import check_no_overlap, get_lock_path, swap_paths, wrap_write_errors
from podium.engine.artifacts.hashing import compute_code_hash
from podium.engine.artifacts.ownership import (
    BUNDLE_DIRECTORY,
    PLAN_FILE,
    RESULT_FILE,
    RunRecord,
    compute_checksum,
)
from podium.engine.context.job_store import JobStore
from podium.errors import InputError

WORK_DIRECTORY = ".work"
LOCK_FILE = "podium.lock"
SCRATCH_DIRECTORY = "podium-scratch"
JOB_DIRECTORY_PATTERN = re.compile(r"[0-9a-f]{8}-[0-9a-f]{20}-[0-9a-f]{8}|[0-9a-f]{20}")
"""CODE_HASH-WORK_HASH-NONCE. A run without a record has the work hash alone."""
SWAPPED_OUTPUTS = (BUNDLE_DIRECTORY, PLAN_FILE)
"""Never absent during a commit: a server watches the bundle, and --more takes its seed from the plan."""


@dataclass
class RunDirectory:
    """The directory of one run or blend. Outputs are written to `staging_directory`, and then committed.

    Attributes:
        path: The user's --out.
        inputs: The files and directories that the run reads.
        job_directory: The name of the directory in .work that `open_store` chose.
    """

    path: Path
    inputs: Collection[Path]
    job_directory: str | None = None

    @property
    def work_directory(self) -> Path:
        """Holds the lock, the saved jobs and the staged outputs."""
        return self.path / WORK_DIRECTORY

    @property
    def staging_directory(self) -> Path:
        """Holds the outputs until `commit`."""
        return self.work_directory / SCRATCH_DIRECTORY / "new"

    @property
    def is_finished(self) -> bool:
        """Whether the directory holds a committed run."""
        return (self.path / RESULT_FILE).exists()

    @contextmanager
    def lock(self, output_names: Collection[str], *, may_replace: bool, remedy: str) -> Iterator[None]:
        """Take exclusive use of the directory. A refusal leaves it unchanged.

        Args:
            output_names: The names that the run may write.
            may_replace: Whether a finished run may be replaced.
            remedy: The options that set `may_replace`, for the error message.

        Raises:
            InputError: An output would replace an input or a file that Podium did not write, the
                directory holds a finished run, or another process holds the lock.
        """
        scratch = self.staging_directory.parent
        with ExitStack() as stack:
            with wrap_write_errors(self.path):
                self._check_ownership(RunRecord.read(self.path), output_names)
                self._check_work_directory()
                self._check_unfinished_run(may_replace, remedy)
                self.work_directory.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(self.work_directory / LOCK_FILE, timeout=0))
                except Timeout as error:
                    raise InputError(
                        f"Another run is writing to {self.path}. Wait for it, or choose another --out."
                    ) from error
                self._check_unfinished_run(may_replace, remedy)  # Another run may have finished meanwhile.
                shutil.rmtree(scratch, ignore_errors=True)
                stack.callback(shutil.rmtree, scratch, ignore_errors=True)
                self.staging_directory.mkdir(parents=True)
            yield

    def has_outdated_jobs(self) -> bool:
        """Return whether .work holds jobs that other source code saved."""
        return any(not name.startswith(f"{compute_code_hash()}-") for name in self._list_job_directories())

    def open_store(self, work_hash: str, *, overwrite: bool) -> JobStore:
        """Return the store for this run's jobs, and delete those of other unfinished runs.

        An unfinished run with the same `work_hash` is resumed. With `overwrite`, the committed run's
        jobs are not used, but stay until the commit.

        Raises:
            InputError: A finished run is to be continued, but its jobs are absent or do not match.
        """
        committed = RunRecord.read(self.path).job_directory
        prefix = f"{compute_code_hash()}-{work_hash}-"
        matching = [name for name in self._list_job_directories() if name.startswith(prefix)]
        if self.is_finished and not overwrite:
            if committed not in matching:
                cause = (
                    "its jobs were saved by another version of Podium or of a plugin"
                    if self.has_outdated_jobs()
                    else f"its data, task, seed or plugins differ, or its {WORK_DIRECTORY} is gone"
                )
                raise InputError(
                    f"{self.path} cannot be continued with --more: {cause}. "
                    "The run and its bundle are unchanged. "
                    "Choose another --out, or replace it with --overwrite."
                )
            candidates = [committed]
        else:
            candidates = [name for name in matching if name != committed] + ([] if overwrite else matching)
        self.job_directory = candidates[0] if candidates else prefix + secrets.token_hex(4)
        self._delete_job_directories(keep=[self.job_directory, committed])
        return JobStore((self.work_directory / self.job_directory).absolute())

    def commit(self) -> None:
        """Replace the previous outputs with those in `staging_directory`.

        An error restores the previous outputs. After a kill, the directory holds outputs of one run
        only (but for plan.json), and has result.json only if they are complete.
        """
        bundle = self.path / BUNDLE_DIRECTORY
        # A `podium refresh` in progress would otherwise write the previous bundle back.
        bundle_lock = FileLock(get_lock_path(bundle)) if bundle.exists() else nullcontext()
        with wrap_write_errors(self.path), bundle_lock:
            record = RunRecord.read(self.path)
            staged = {path.name: compute_checksum(path) or "" for path in self.staging_directory.iterdir()}
            previous = self._check_ownership(record, staged)
            for name, checksum in [*previous.items(), *staged.items()]:
                record.checksums.setdefault(name, []).append(checksum)
            record.write(self.path)
            self._move_outputs(previous, staged)
            self._delete_job_directories(keep=[self.job_directory])
            RunRecord(
                checksums={name: [checksum] for name, checksum in sorted(staged.items())},
                inputs=[path.absolute() for path in self.inputs],
                job_directory=self.job_directory,
            ).write(self.path)

    def _move_outputs(self, previous: Mapping[str, str], staged: Mapping[str, str]) -> None:
        """Remove result.json first and add it last. No old submission is ever beside the new bundle."""
        swapped = {name for name in SWAPPED_OUTPUTS if name in previous and name in staged}
        backup_directory = self.staging_directory.with_name("old")
        backup_directory.mkdir()
        with ExitStack() as rollback:

            def move_path(source: Path, target: Path) -> None:
                source.rename(target)
                rollback.callback(target.rename, source)

            for name in sorted(previous.keys() - swapped, key=lambda name: name != RESULT_FILE):
                move_path(self.path / name, backup_directory / name)
            for name in swapped:
                swap_paths(self.staging_directory / name, self.path / name)
                rollback.callback(swap_paths, self.staging_directory / name, self.path / name)
            for name in sorted(staged.keys() - swapped, key=lambda name: name == RESULT_FILE):
                move_path(self.staging_directory / name, self.path / name)
            rollback.pop_all()

    def _check_ownership(self, record: RunRecord, output_names: Collection[str]) -> dict[str, str]:
        """Return the checksums of the existing outputs, if writing `output_names` replaces nothing else."""
        owned = record.find_owned(self.path)
        for name in sorted({*output_names, *owned, WORK_DIRECTORY}):
            check_no_overlap(self.path / name, self.inputs)
        for name in sorted(set(output_names) - owned.keys()):
            if (self.path / name).exists(follow_symlinks=False):
                raise _make_ownership_error(self.path, name)
        return owned

    def _check_work_directory(self) -> None:
        work = self.work_directory
        if work.is_symlink() or work.is_file():
            raise _make_ownership_error(self.path, WORK_DIRECTORY)
        known_names = {LOCK_FILE, "lock", SCRATCH_DIRECTORY, ".DS_Store", *self._list_job_directories()}
        for name in sorted({path.name for path in work.glob("*")} - known_names):
            raise _make_ownership_error(self.path, f"{WORK_DIRECTORY}/{name}")

    def _check_unfinished_run(self, may_replace: bool, remedy: str) -> None:
        if self.is_finished and not may_replace:
            raise InputError(f"{self.path} holds a finished run. Choose another --out, or add {remedy}.")

    def _list_job_directories(self) -> list[str]:
        paths = sorted(self.work_directory.glob("*/"))
        return [path.name for path in paths if JOB_DIRECTORY_PATTERN.fullmatch(path.name)]

    def _delete_job_directories(self, keep: Collection[str | None]) -> None:
        for name in self._list_job_directories():
            if name not in keep:
                # The rename keeps a partly deleted store from being resumed. Windows refuses it while
                # a file is memory-mapped, and a later run then deletes the directory.
                with suppress(OSError):
                    shutil.rmtree((self.work_directory / name).rename(self.staging_directory.with_name(name)))


def _make_ownership_error(directory: Path, name: str) -> InputError:
    return InputError(
        f"{directory} already holds {name}, which Podium did not write or which has been modified since. "
        "Podium never replaces such a file: move it, or choose another --out."
    )
