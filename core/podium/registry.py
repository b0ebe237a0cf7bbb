"""Plugin discovery, and the registry of the components that plugins provide."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

import pluggy

from podium import hooks
from podium.errors import InputError, InstallationError, MissingPluginError, make_import_error, suggest_name

log = logging.getLogger("podium")


@dataclass(frozen=True)
class Entry:
    """A registered component.

    Attributes:
        target: The component, or its "module:attribute" string.
        origin: The plugin's name with its distribution and version, for messages.
        task_kinds: The plugin's `PODIUM_KINDS`, or None for every kind of task.
        module: The name of the plugin's module.
        package: The name of the plugin's distribution, or None if the plugin was passed in.
    """

    target: object
    origin: str
    task_kinds: tuple[str, ...] | None = None
    module: str | None = None
    package: str | None = None

    @property
    def is_built_in(self) -> bool:
        """Whether the plugin belongs to Podium's own distribution."""
        return " (podium " in self.origin


@dataclass
class Registry:
    """The components that plugins have registered.

    Attributes:
        entries: The entries by kind ("models" for the hook `podium_models`) and then by name.
        errors: A message for each plugin or component that failed and was skipped.
    """

    entries: dict[str, dict[str, Entry]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    def get_names(self, kind: str) -> list[str]:
        """Return the registered names of `kind`, such as "models", in order of registration."""
        return list(self.entries.get(kind, {}))

    def get_package(self, kind: str, name: str) -> str | None:
        """Return the installed distribution that registers `name` of `kind`, or None if there is none."""
        entry = self.entries.get(kind, {}).get(name)
        return entry.package if entry else None

    def describe(self, kind: str, name: str) -> str:
        """Return the subject of a message about `name` of `kind`: "Model 'x' of plugin geo (geo 1.0)"."""
        return f"{kind.removesuffix('s').capitalize()} {name!r} of plugin {self.entries[kind][name].origin}"

    def require(self, kind: str, name: str, package: str | None) -> None:
        """Check that a component that a bundle names is registered.

        Args:
            kind: The registry section, such as "steps".
            name: The registered name.
            package: The distribution that provided it at export, if the bundle records one.

        Raises:
            MissingPluginError: The name is not registered.
        """
        if name in self.entries.get(kind, {}):
            return
        remedy = (
            f"Install the package {package}, in the version that trained the bundle."
            if package
            else "Install its plugin, or pass `registry=podium.registry.discover([plugin])` to `podium.load`."
        )
        raise MissingPluginError(
            f"The bundle needs the {kind.removesuffix('s')} {name!r}, which no installed plugin registers. "
            f"{remedy} `podium plugins` lists the plugins, with any that failed to load."
        )

    def find_name(self, kind: str, component: object) -> str:
        """Return the name under which a third-party plugin registers `component`, or its class, as `kind`.

        Raises:
            InputError: No plugin registers it.
        """
        for name, entry in self.entries.get(kind, {}).items():
            # Another plugin's component may fail to import, which `all` reports.
            with suppress(InputError):
                if not entry.is_built_in and self.resolve(kind, name) in (component, type(component)):
                    return name
        raise InputError(f"{component!r} is not among the {kind}. Register it with `podium_{kind}`.")

    def resolve(self, kind: str, name: str) -> Any:
        """Return the component of `kind` called `name` without instantiating it, importing it if needed.

        Raises:
            InputError: The name is not registered, or a third-party component fails to import.
            InstallationError: A built-in component fails to import.
        """
        entry = self.entries.get(kind, {}).get(name)
        if entry is None:
            raise InputError(f"{name!r} is not among the {kind}. {suggest_name(name, self.get_names(kind))}")
        try:
            return resolve_name(entry.target) if isinstance(entry.target, str) else entry.target
        except Exception as error:
            if entry.is_built_in:
                module = getattr(error, "name", None) or str(entry.target)
                raise make_import_error(f"podium_{kind} {name!r}", module, repr(error)) from error
            raise InputError(f"{entry.origin}: podium_{kind} cannot load {name!r}: {error!r}") from error

    def get(self, kind: str, name: str) -> Any:
        """Return `resolve(kind, name)`, instantiated if it is a class."""
        component = self.resolve(kind, name)
        return component() if isinstance(component, type) else component

    def all(self, kind: str, task_kind: str | None = None) -> dict[str, Any]:
        """Load every component of a kind. A third-party component that fails is logged and skipped.

        Args:
            kind: The registry section, such as "models".
            task_kind: If given, skip plugins whose `PODIUM_KINDS` excludes this kind of task.

        Returns:
            The components by name, with classes instantiated.
        """
        components = {}
        for name, entry in self.entries.get(kind, {}).items():
            if task_kind and entry.task_kinds and task_kind not in entry.task_kinds:
                continue
            try:
                components[name] = self.get(kind, name)
            except InstallationError:
                raise
            except Exception as error:
                if (message := f"{entry.origin}, {name!r}: {error}") not in self.errors:
                    self.errors.append(message)
                    log.warning("Plugin %s", message)
        return components


class _PluginLoader:
    """Loads plugins one by one, since pluggy's own loader stops at the first that is broken."""

    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("podium")
        self.manager.add_hookspecs(hooks)
        self.registry = Registry()
        self.package_by_origin: dict[str, str] = {}

    @contextmanager
    def record_errors(self, origin: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.registry.errors.append(f"{origin}: {type(error).__name__}: {error}")

    def register_plugin(self, plugin: object, origin: str) -> None:
        if (api_version := getattr(plugin, "PODIUM_API", hooks.API_VERSION)) != hooks.API_VERSION:
            raise InputError(f"PODIUM_API is {api_version}, expected {hooks.API_VERSION}. Update the plugin.")
        self.manager.register(plugin, origin)

    def build_registry(self) -> Registry:
        for declaration in self.manager.hook.podium_hookspecs.get_hookimpls():
            with self.record_errors(declaration.plugin_name):
                specs: Any = declaration.function()
                for spec in specs:
                    self.manager.add_hookspecs(spec)
        callers = {caller.name: caller for caller in vars(self.manager.hook).values()}
        declared = [name for name, caller in callers.items() if caller.has_spec()]
        for name, caller in callers.items():
            for implementation in caller.get_hookimpls() if name != "podium_hookspecs" else []:
                with self.record_errors(f"{implementation.plugin_name}, hook {name}"):
                    if name in declared:
                        self.add_entries(name, implementation)
                    elif not implementation.optionalhook:
                        raise InputError(f"unknown hook {name!r}. {suggest_name(name, declared)}")
        return self.registry

    def add_entries(self, hook: str, implementation: pluggy.HookImpl) -> None:
        origin = implementation.plugin_name
        table = self.registry.entries.setdefault(hook.removeprefix("podium_"), {})
        registered: Any = implementation.function() or {}
        task_kinds = getattr(implementation.plugin, "PODIUM_KINDS", None)
        module = getattr(implementation.plugin, "__name__", None)
        for name, target in registered.items():
            if name in table:
                self.registry.errors.append(
                    f"{origin}, hook {hook}: {table[name].origin} already has {name!r}"
                )
            else:
                table[name] = Entry(target, origin, task_kinds, module, self.package_by_origin.get(origin))


def discover(plugins: Iterable[object] = ()) -> Registry:
    """Build a registry. Built-in plugins load first, so they take precedence when names collide.

    Args:
        plugins: Modules or objects with hook implementations, to register after the installed plugins.

    Returns:
        The registry. Installed plugins that fail to load are logged and listed in its `errors`.
    """
    loader = _PluginLoader()
    plugin_points = [
        (entry_point.dist.name if entry_point.dist else "?", entry_point)
        for entry_point in entry_points(group="podium")
    ]
    for distribution, entry_point in sorted(plugin_points, key=lambda pair: pair[0] != "podium"):
        origin = f"{entry_point.name} ({distribution} {entry_point.dist.version if entry_point.dist else ''})"
        loader.package_by_origin[origin] = distribution
        with loader.record_errors(origin):
            loader.register_plugin(entry_point.load(), origin)
    for plugin in plugins:
        loader.register_plugin(plugin, f"{getattr(plugin, '__name__', type(plugin).__name__)} (passed in)")
    registry = loader.build_registry()
    for message in registry.errors:
        log.warning("Plugin %s", message)
    return registry


@cache
def get_installed_registry() -> Registry:
    """Return the registry of the installed plugins, which is built once per process."""
    return discover()
