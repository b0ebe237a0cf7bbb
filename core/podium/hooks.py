"""The pluggy hooks by which plugins register their components.

Each hook returns a mapping from a name to a component: an object, a class that takes no arguments, or a
"module:attribute" string for either. Strings are imported on first use, which keeps start-up fast.

A plugin module may set `PODIUM_API` to the `API_VERSION` that it was written for. It may also set
`PODIUM_KINDS`, such as `("graph",)`; runs of other kinds then never import its models, operators or
validators.
"""

from collections.abc import Mapping, Sequence
from types import ModuleType

import pluggy

API_VERSION = 1
"""The version of these hooks. A plugin whose `PODIUM_API` differs is not loaded."""


hookspec = pluggy.HookspecMarker("podium")
hookimpl = pluggy.HookimplMarker("podium")

type Registered = Mapping[str, object]
"""The result of a hook: components by name."""


def make_plugin(name: str, /, **components: Registered) -> ModuleType:
    """Build a plugin for `podium.run(plugins=...)`, as in `make_plugin("mine", models={"knn": Knn})`.

    Args:
        name: The plugin's name in messages.
        **components: The result of each hook, by the hook's name without "podium_".

    Returns:
        A module that implements those hooks.
    """

    def make_hook(registered: Registered) -> object:
        return hookimpl(lambda: registered)

    plugin = ModuleType(name)
    vars(plugin).update({f"podium_{kind}": make_hook(registered) for kind, registered in components.items()})
    return plugin


@hookspec
def podium_hookspecs() -> Sequence[object] | None:
    """Return modules or classes that declare further `podium_NAME` hooks, for `Registry.all(NAME)`."""


@hookspec
def podium_domains() -> Registered | None:
    """Return `podium.domains.Domain` components, by the value of the task's `kind`."""


@hookspec
def podium_operators() -> Registered | None:
    """Return `podium.features.Operator` components, by the name used in the task's `operators`."""


@hookspec
def podium_validators() -> Registered | None:
    """Return `podium.folds.Validator` components, by the value of the task's `validator`."""


@hookspec
def podium_models() -> Registered | None:
    """Return `podium.models.Model` components, by the name used in the task's `models`."""


@hookspec
def podium_metrics() -> Registered | None:
    """Return `podium.metrics.Metric` objects by name. A name such as "ndcg@k" matches any integer k."""


@hookspec
def podium_samplers() -> Registered | None:
    """Return `podium.samplers.Sampler` components, by the value of the task's `sampler`."""


@hookspec
def podium_blends() -> Registered | None:
    """Return `podium.blending.BlendMethod` components, by the value of the task's `blend`."""


@hookspec
def podium_listeners() -> Registered | None:
    """Return `podium.events.Listener` components, by the name used in the task's `listeners`."""


@hookspec
def podium_checks() -> Registered | None:
    """Return `podium.checks.Check` functions by name. Every run calls them on its data."""


@hookspec
def podium_steps() -> Registered | None:
    """Return `podium.steps.Step` classes by `Step.name`, the name that manifests store."""


@hookspec
def podium_formats() -> Registered | None:
    """Return `podium.domains.Format` components, by the value of the task's `format`."""


@hookspec
def podium_clients() -> Registered | None:
    """Return client classes by protocol. `Client(address, name)` must have `manifest` and `predict`."""


@hookspec
def podium_commands() -> Registered | None:
    """Return Typer functions by name, each run as `podium NAME`. Their modules must import quickly."""
