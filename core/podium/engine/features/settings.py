"""Resolves and checks a task's model names, operator names and `[settings.NAME]` tables."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from podium.errors import InputError, suggest_name
from podium.features import FeatureSet
from podium.models import ENGINE_SETTING_TYPES, Model
from podium.registry import Registry
from podium.settings import check_setting_types
from podium.task import Task

BUILT_IN_TAGS = ("date", "stack", "scores", "inherited")
"""Feature tags that are not an operator's name, and may be absent from the first feature set."""


def get_enabled(kind: str, task: Task, registry: Registry) -> dict[str, Any]:
    """Return the models or operators that a task enables, by name.

    Args:
        kind: "models" or "operators".
        task: Names them under the key `kind`, or else takes the defaults and those that have settings.
        registry: The plugins of the run.
    """
    if (names := getattr(task, kind)) is not None:
        return {name: registry.get(kind, name) for name in names if name not in task.exclude}
    return {
        name: component
        for name, component in registry.all(kind, task.kind).items()
        if (component.default or name in task.settings) and name not in task.exclude
    }


def check_names(task: Task, registry: Registry) -> None:
    """Raise InputError if `task` has a name that `registry` lacks, or an invalid setting."""
    registered = [
        *registry.get_names("models"),
        *registry.get_names("operators"),
        *registry.get_names("generators"),
    ]
    for key in ("exclude", "settings"):
        for name in getattr(task, key):
            if name not in registered:
                raise InputError(
                    f"In `{key}`, {name!r} is no model or operator. {suggest_name(name, registered)}"
                )
    for kind in ("models", "operators"):
        for name in getattr(task, kind) or ():
            registry.resolve(kind, name)
    if task.sampler:
        registry.resolve("samplers", task.sampler)
    check_setting_keys(task, registry)


def check_setting_keys(task: Task, registry: Registry) -> None:
    """Check each table's keys and value types. It reads no data.

    Args:
        task: A task whose `settings` name only registered models, operators and generators.
        registry: The plugins of the run.

    Raises:
        InputError: A key is unknown or a value is invalid.
    """
    for name, settings in task.settings.items():
        if not settings:
            continue
        with _prefix_errors(name):
            if name in registry.get_names("models"):
                _check_model_keys(registry.get("models", name), settings)
            elif name not in registry.get_names("operators"):
                check_setting_types(settings, {})
            elif (types := registry.get("operators", name).setting_types) is not None:
                check_setting_types(settings, types)


def check_model_settings(models: Mapping[str, Model], known: FeatureSet, registry: Registry) -> None:
    """Check that each model can honour its settings on these examples.

    Args:
        models: The enabled models, by name.
        known: The first feature set.
        registry: The plugins of the run.

    Raises:
        InputError: A setting does not apply to this problem, or the model's library refuses it.
    """
    examples = known.examples
    for name, model in models.items():
        settings = examples.task.settings.get(name)
        if not settings or model.unsuitable(examples):
            continue
        with _prefix_errors(name):
            inapplicable = "power" if examples.classes else "balance"
            if inapplicable in settings:
                raise InputError(f"{inapplicable} does not apply to a {examples.problem} problem. Remove it.")
            for tag in settings.get("without", ()):
                if tag not in (tags := _list_tags(model, known, registry)):
                    raise InputError(f"without has {tag!r}, which no feature has. {suggest_name(tag, tags)}")
            model.check_settings(model.normalize_settings(settings), examples)


def _check_model_keys(model: Model, settings: Mapping[str, Any]) -> None:
    types = model.setting_types
    # `get_setting_types` may import the model's library, so it is called only for undeclared keys.
    if types is None or not settings.keys() <= {*types, *ENGINE_SETTING_TYPES}:
        types = model.get_setting_types()
    if types is None:
        types = dict.fromkeys(settings, Any)
    check_setting_types(settings, {**types, **ENGINE_SETTING_TYPES})
    key_by_canonical_key: dict[str, str] = {}
    for key, value in settings.items():
        canonical_key = next(iter(model.normalize_settings({key: value})))
        if (other_key := key_by_canonical_key.setdefault(canonical_key, key)) != key:
            raise InputError(f"{other_key} and {key} are names of the same setting. Give only one.")


def _list_tags(model: Model, known: FeatureSet, registry: Registry) -> set[str]:
    recipes = model.portfolio(known.examples)
    return {
        *BUILT_IN_TAGS,
        *registry.get_names("operators"),
        *registry.get_names("generators"),
        *(tag for feature in known.features for tag in feature.tags),
        *(tag for recipe in recipes for tag in recipe.settings.get("without", ())),
    }


@contextmanager
def _prefix_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"[settings.{name}]: {error}") from error
