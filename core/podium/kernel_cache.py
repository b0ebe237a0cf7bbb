"""A writable directory for numba's compiled kernels."""

import atexit
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path


def ensure_kernel_cache() -> None:
    """Set NUMBA_CACHE_DIR to a temporary directory if the user's cache directory is not writable.

    numba tries the source tree and then the user's cache directory, and raises if both are read-only.
    Child processes inherit the variable. The directory is private, since numba unpickles its files.
    """
    if os.environ.get("NUMBA_CACHE_DIR") or _is_writable(user_cache_path("numba", appauthor=False)):
        return
    # A container with a read-only root file system still mounts /dev/shm.
    for parent in (None, "/dev/shm"):
        with suppress(OSError):
            os.environ["NUMBA_CACHE_DIR"] = directory = tempfile.mkdtemp(prefix="podium-kernels-", dir=parent)
            atexit.register(shutil.rmtree, directory, ignore_errors=True)
            if numba := sys.modules.get("numba"):
                numba.config.reload_config()
            return


def _is_writable(directory: Path) -> bool:
    """Return whether `directory` can be created and written, without creating it."""
    ancestor = next((path for path in (directory, *directory.parents) if os.access(path, os.F_OK)), directory)
    return directory.is_absolute() and ancestor.is_dir() and os.access(ancestor, os.W_OK)
