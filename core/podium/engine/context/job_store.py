"""Job results, saved under a hash of their inputs, for resuming and for sharing data between processes."""

import mmap
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import cloudpickle

from podium.atomic_write import write_atomically
from podium.errors import InputError

ALIGNMENT = 64
MAX_INLINE_BYTES = 1 << 16
MIN_MAPPED_BYTES = 1 << 22
MATRIX_KEY_PREFIX = "encoded-"
"""Marks encoded folds, which are large and can be recomputed, so they are never transferred or kept."""


@dataclass(frozen=True)
class JobStore:
    """A directory of pickles, whose large arrays are memory-mapped. No bundle depends on it.

    Attributes:
        directory: Holds one file for each key.
    """

    directory: Path

    def __contains__(self, key: str) -> bool:
        return (self.directory / key).exists()

    def list_keys(self, prefix: str = "") -> list[str]:
        """Return the keys that start with `prefix`, oldest first."""
        # A name with a leading dot is a file that is still being written.
        paths = [path for path in self.directory.glob(f"{prefix}*") if not path.name.startswith(".")]
        return [path.name for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns)]

    def read_bytes(self, key: str) -> bytes:
        """Return the serialized value of `key`."""
        return (self.directory / key).read_bytes()

    def write_bytes(self, key: str, contents: bytes) -> None:
        """Save `contents`, a result of `read_bytes`, under `key`."""
        with self._write_atomically(key) as temporary_path:
            temporary_path.write_bytes(contents)

    def put(self, key: str, value: object) -> None:
        """Save `value` under `key` atomically."""
        arrays: list[memoryview] = []

        def should_inline(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes > MAX_INLINE_BYTES:
                arrays.append(buffer.raw())
            return not is_large

        body = cloudpickle.dumps(value, protocol=5, buffer_callback=should_inline)
        with self._write_atomically(key) as temporary_path, temporary_path.open("wb") as file:
            pickle.dump([len(body), *(array.nbytes for array in arrays)], file)
            for part in (body, *arrays):
                file.write(bytes(-file.tell() % ALIGNMENT))
                file.write(part)

    @contextmanager
    def _write_atomically(self, key: str) -> Iterator[Path]:
        try:
            with write_atomically(self.directory / key) as temporary_path:
                yield temporary_path
        except InputError as error:
            # Windows cannot replace an open file. Another worker saved the same key, and is reading it.
            if not (sys.platform == "win32" and isinstance(error.__cause__, PermissionError) and key in self):
                raise

    def get(self, key: str) -> Any:
        """Return the value of `key`. Raise InputError if its file is damaged or cannot be unpickled."""
        try:
            return self._load_file(self.directory / key)
        except (pickle.UnpicklingError, EOFError) as error:
            raise InputError(f"{self.directory / key} is damaged. Delete it, and run again.") from error
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"{self.directory / key} cannot be loaded: {error}. Delete {self.directory}, and run again."
            ) from error

    def _load_file(self, path: Path) -> Any:
        with path.open("rb") as file:
            sizes = pickle.load(file)
            position = file.tell()
            is_small = path.stat().st_size < MIN_MAPPED_BYTES
            # A private map is writable, which libraries expect, and still shares its pages.
            contents = (
                bytearray(path.read_bytes())
                if is_small
                else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            )
        parts = []
        for size in sizes:
            position += -position % ALIGNMENT
            parts.append(memoryview(contents)[position : position + size])
            position += size
        if position > len(contents):
            raise EOFError
        return pickle.loads(parts[0], buffers=parts[1:])

    def get_cached(self, key: str) -> Any:
        """Return the value of `key`, from this process's cache if the file is unchanged."""
        return _load_cached(self, key, (self.directory / key).stat().st_mtime_ns)

    def discard(self, key: str) -> None:
        """Delete the value of `key`, if there is one."""
        # Windows cannot delete a file that a worker has memory-mapped.
        with suppress(PermissionError):
            (self.directory / key).unlink(missing_ok=True)


@lru_cache(maxsize=4)
def _load_cached(store: JobStore, key: str, modification_time: int) -> Any:
    return store.get(key)
