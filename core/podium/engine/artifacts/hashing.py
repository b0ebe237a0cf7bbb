"""Hashes of the data, task and source code that saved jobs and cached features depend on."""

import pickletools
import re
from collections.abc import Iterable, Iterator
from functools import cache
from hashlib import file_digest
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import pandas as pd

import podium
from podium.arrays import compute_digest
from podium.features import Operator
from podium.models import Model
from podium.registry import Registry
from podium.task import Splitter, Task

UNHASHED_KEYS = ("trials", "budget", "notes", "listeners")

_CLASS_TRACKING_ID = re.compile("[0-9a-f]{32}")
"""The random id that cloudpickle gives, in each process, to a class that it pickles by value."""


@cache
def compute_code_hash() -> str:
    """Return a hash of Podium's version and of the source files of its core and the installed plugins.

    Pickles name modules and classes, so they are valid only for the source code that wrote them.
    """
    packages = {"podium", *(point.module.partition(".")[0] for point in entry_points(group="podium"))}
    sources = [
        (package, path.relative_to(root).as_posix(), _hash_source(path))
        for package in sorted(packages)
        if (spec := find_spec(package))
        for root in spec.submodule_search_locations or []
        for path in sorted(Path(root).rglob("*.py"))
        if path.is_file()
    ]
    return compute_digest(podium.__version__, sources)[:8]


def compute_data_hash(task: Task) -> str:
    """Return the hash of the contents of every table that `task` names. plan.json stores it."""
    return compute_digest(*map(_hash_source, task.iterate_sources()))


def _hash_source(source: Path | pd.DataFrame) -> object:
    if isinstance(source, pd.DataFrame):
        frame = source.astype({name: "str" for name, dtype in source.dtypes.items() if dtype == "object"})
        return compute_digest(
            list(source.dtypes.items()), pd.util.hash_pandas_object(frame, index=False).to_numpy()
        )
    if source.is_dir():
        return [_hash_source(path) for path in sorted(source.iterdir())]
    with source.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def compute_work_hash(task: Task, data_hash: str, seed: int, registry: Registry, plan: object = None) -> str:
    """Return the hash of all that saved jobs depend on, except the source code.

    Args:
        task: All of its keys count, except `trials`, `budget`, `notes` and `listeners`.
        data_hash: The result of `compute_data_hash`, which stands for the tables.
        seed: The run's seed.
        registry: The plugins of the run.
        plan: The plan that is replayed, if any.
    """
    keys = {name: _make_hashable(value) for name, value in task if name not in UNHASHED_KEYS}
    keys["tables"] = {
        name: {key: _make_hashable(value) for key, value in table} for name, table in task.tables.items()
    }
    plugins = sorted({entry.origin for entries in registry.entries.values() for entry in entries.values()})
    passed_in = [
        entry.target
        for entries in registry.entries.values()
        for entry in entries.values()
        if not entry.package
    ]
    return compute_digest(data_hash, keys, seed, plugins, plan, *_describe_script_code(passed_in, []))


def _describe_script_code(values: Iterable[Any], visited: list[Any]) -> Iterator[object]:
    """Yield the code in a script or a notebook that `values` use. Saved jobs hold a copy of that code."""
    for value in values:
        if any(value is other for other in visited):
            continue
        visited.append(value)
        if isinstance(value, CodeType):
            yield value.co_code, value.co_names
            yield from (repr(item) for item in value.co_consts if not isinstance(item, CodeType | frozenset))
            yield from _describe_script_code((c for c in value.co_consts if isinstance(c, CodeType)), visited)
        elif isinstance(value, FunctionType) and value.__module__ == "__main__":
            used = [value.__globals__.get(name) for name in value.__code__.co_names]
            definitions = [item for item in used if isinstance(item, type | FunctionType)]
            yield from _describe_script_code([value.__code__, *definitions], visited)
        elif isinstance(value, type):
            if value.__module__ == "__main__":
                yield from _describe_script_code([*value.__bases__, *vars(value).values()], visited)
        elif isinstance(value, Operator | Model):
            yield from _describe_script_code([type(value), *vars(value).values()], visited)
        elif hasattr(value, "get_params"):
            parameters = value.get_params()
            yield type(value).__name__, [p for p in parameters.items() if isinstance(p[1], int | float | str)]
            yield from _describe_script_code([type(value), *parameters.values()], visited)


def compute_feature_hash(task: Task, data_hash: str, seed: int, registry: Registry) -> str:
    """Return `compute_work_hash` of the same arguments, without the keys that only models and blends read."""
    settings = {
        name: keys for name, keys in task.settings.items() if name not in registry.get_names("models")
    }
    feature_task = task.model_copy(
        update={"models": None, "blend": None, "stack": None, "sampler": None, "settings": settings}
    )
    return compute_work_hash(feature_task, data_hash, seed, registry)


def _make_hashable(value: object) -> object:
    """Return a substitute for `value` whose `repr` is the same in every process and directory."""
    if isinstance(value, Path | pd.DataFrame):
        return "a table"
    has_code = callable(value) or (isinstance(value, podium.Metric | Splitter) and not isinstance(value, str))
    return list(_normalize_pickle(cloudpickle.dumps(value))) if has_code else value


def _normalize_pickle(contents: bytes) -> Iterator[object]:
    """Yield a pickle's instructions, without what depends on the process: ids, and string interning."""
    memo: list[object] = []
    token: object = None
    object_count = 0
    for opcode, argument, _ in pickletools.genops(contents):
        if opcode.name == "MEMOIZE":
            object_count += not isinstance(token, str)
            memo.append(token if isinstance(token, str) else object_count)
        elif opcode.name != "FRAME":
            if opcode.name.endswith("BINGET"):
                assert isinstance(argument, int)
                token = memo[argument]
            elif isinstance(argument, str):
                token = "" if _CLASS_TRACKING_ID.fullmatch(argument) else argument
            else:
                token = (opcode.name, argument)
            yield token
