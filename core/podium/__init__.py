"""Podium: AutoML that turns competition data and a time budget into a submission and a servable model."""

import os
import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

from podium.errors import BudgetError, InputError, PodiumError, require_training_libraries
from podium.hooks import hookimpl, hookspec
from podium.kernel_cache import ensure_kernel_cache

if TYPE_CHECKING:
    from podium.bundle import Bundle, load
    from podium.engine.blend_runs import blend
    from podium.engine.features.data_checks import check
    from podium.engine.run import run
    from podium.engine.select_features import select_features
    from podium.metrics import Metric
    from podium.results import Result
    from podium.task import Task

__version__ = "0.1.0"
__all__ = [
    "BudgetError",
    "Bundle",
    "InputError",
    "Metric",
    "PodiumError",
    "Result",
    "Task",
    "blend",
    "check",
    "hookimpl",
    "hookspec",
    "load",
    "run",
    "select_features",
]

# onnxruntime reads this when it is imported. Worker processes inherit it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
ensure_kernel_cache()

IMPORTED_AT = time.time()
"""The import time, in seconds since 1970. The command line's budget starts here, so it includes imports."""

# Imported on first use, so that `podium --help` and registering a plugin load no library.
_LAZY_MODULES = {
    "Bundle": "bundle",
    "load": "bundle",
    "blend": "engine.blend_runs",
    "check": "engine.features.data_checks",
    "run": "engine.run",
    "select_features": "engine.select_features",
    "Metric": "metrics",
    "Result": "results",
    "Task": "task",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'podium' has no attribute {name!r}")
    if _LAZY_MODULES[name].startswith("engine."):
        require_training_libraries(name)
    return getattr(import_module(f"podium.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
