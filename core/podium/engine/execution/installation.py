"""Checks before training that the libraries of the enabled models can be imported."""

import sys
import sysconfig
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_cache_path

from podium.arrays import compute_digest
from podium.engine.execution.workers import FOLD_JOB_MODULE, Worker
from podium.errors import make_import_error
from podium.models import Model


@dataclass(frozen=True)
class ImportCheck:
    """Imports that are running in the worker processes.

    Attributes:
        model_by_module: The name of a model that needs each module under check.
        futures: For each worker, the error text by module for the imports that failed.
        has_slow_preloads: Whether the workers preload an extra, which could outlast a job's timeout.
    """

    model_by_module: Mapping[str, str]
    futures: Sequence[Future[dict[str, str]]]
    has_slow_preloads: bool

    def wait_for_imports(self) -> None:
        """Wait for the imports, and record that they succeed in this environment.

        Raises:
            InstallationError: A module failed to import.
        """
        if not (self.model_by_module or self.has_slow_preloads):
            return
        errors = {module: error for future in self.futures for module, error in future.result().items()}
        for module, model in self.model_by_module.items():
            if module in errors:
                raise make_import_error(f"Model {model!r}", module, errors[module])
            # Without a writable cache directory, the next run repeats the check.
            with suppress(OSError):
                marker = _get_marker_path(module)
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()


def start_import_check(
    models: Mapping[str, Model], workers: Sequence[Worker], *, is_full: bool
) -> ImportCheck:
    """Start the workers' preloads, and import each library that has not passed in this environment.

    PyTorch alone takes seconds to import, so a library is checked once for each installation.

    Args:
        models: The enabled models, by registered name.
        workers: Idle workers, which share the imports.
        is_full: Whether to check the libraries. If not, the workers only start the preloads of the models
            that need no extra.

    Returns:
        The running check.
    """
    model_by_module = {
        module: name
        for name, model in models.items()
        for module in [*model.libraries, *filter(find_spec, model.requires)]
        if is_full and not _get_marker_path(module).exists()
    }
    slow_preloads = [
        module
        for model in models.values()
        if is_full and model.requires and all(map(find_spec, model.requires))
        for module in model.preload
    ]
    preload = [
        FOLD_JOB_MODULE,
        *(module for model in models.values() if not model.requires for module in model.preload),
        *slow_preloads,
    ]
    # The extras all import PyTorch, so one worker takes them: the first, which also runs the first operator.
    extras = [module for module, name in model_by_module.items() if module in models[name].requires]
    libraries = [module for module in model_by_module if module not in extras]
    module_lists = [list(preload) for _ in workers]
    module_lists[0] += extras
    module_lists[-1] += libraries
    futures = [worker.preload_modules(modules) for worker, modules in zip(workers, module_lists, strict=True)]
    return ImportCheck(model_by_module, futures, bool(slow_preloads))


def _get_marker_path(module: str) -> Path:
    """Return a cache path that changes when any package is installed or removed, or `module` is replaced."""
    paths = [Path(sysconfig.get_path("purelib"))]
    if (spec := find_spec(module.partition(".")[0])) and spec.has_location and spec.origin:
        paths.append(Path(spec.origin))
    stamps = [f"{path} {path.stat().st_mtime_ns}" for path in paths if path.exists()]
    return user_cache_path("podium") / "imports" / compute_digest(module, sys.version, *stamps)
