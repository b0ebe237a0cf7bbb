"""Atomic writes, and the check that an output path is not an input."""

import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from podium.errors import InputError

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Replace a file or directory only if the block succeeds.

    Args:
        target: The path to create or replace. Missing parent directories are created.

    Yields:
        A path on the same file system, which does not exist yet. The block writes a file or directory there.

    Raises:
        InputError: An operating system error prevents the write.
    """
    with wrap_write_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_directory = Path(tempfile.mkdtemp(prefix=f".{target.name[:100]}.", dir=target.parent))
        try:
            temporary_path = temporary_directory / target.name
            yield temporary_path
            if temporary_path.is_dir() and target.is_dir():
                swap_paths(temporary_path, target)
            else:
                temporary_path.replace(target)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)


@contextmanager
def wrap_write_errors(target: Path) -> Iterator[None]:
    """Convert an OSError in the block to an InputError that names `target`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror or error}.") from error


def get_lock_path(directory: Path) -> Path:
    """Return the path of the lock file for `directory`: a sibling, since `directory` itself is replaced."""
    return directory.with_name(f".{directory.name}.lock")


def swap_paths(temporary_path: Path, target: Path) -> None:
    """Exchange the existing paths `temporary_path` and `target`, or raise OSError and change neither.

    The exchange is atomic on Linux. On other systems `target` is absent between two renames.
    """
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = _AT_FDCWD, os.fsencode(temporary_path), _AT_FDCWD, os.fsencode(target)
    if exchange and exchange(*paths, _RENAME_EXCHANGE) == 0:
        return
    backup = target.rename(temporary_path.with_name(f"{temporary_path.name}.old"))
    try:
        temporary_path.rename(target)
    except BaseException:
        backup.rename(target)
        raise
    backup.rename(temporary_path)


def is_within(path: Path, ancestor: Path) -> bool:
    """Return whether `path` is `ancestor` or lies inside it, through links and in any letter case."""
    resolved = path.resolve()
    if resolved.is_relative_to(ancestor.resolve()):
        return True
    for candidate in (resolved, *resolved.parents):
        with suppress(OSError):
            if candidate.samefile(ancestor):
                return True
    return False


def check_no_overlap(output: Path, inputs: Iterable[Path]) -> None:
    """Check that writing `output` changes no input.

    Args:
        output: A file or directory to write or delete. It need not exist.
        inputs: The files and directories to protect.

    Raises:
        InputError: `output` is an input, contains one, or lies inside one.
    """
    for source in inputs:
        links = (path for path in source.rglob("*") if path.is_symlink())
        if any(is_within(path, output) for path in (source, *links)):
            raise InputError(f"Writing {output} would replace the input {source}. Choose another --out.")
        if is_within(output, source):
            raise InputError(f"{output} is inside the input {source}. Choose another --out.")


def check_output_file(output: Path, inputs: Iterable[Path]) -> None:
    """Check, before any work, that `output` can be written as a file and is none of `inputs`.

    Raises:
        InputError: `output` overlaps an input, is a directory or a device, or has no writable parent.
    """
    with wrap_write_errors(output):
        if output.exists() and not output.is_file():
            raise InputError(f"--out {output} is not a regular file. Give a file name, such as answers.csv.")
        check_no_overlap(output, inputs)
        parent = next(path for path in output.absolute().parents if path.exists())
        tempfile.TemporaryFile(dir=parent).close()
