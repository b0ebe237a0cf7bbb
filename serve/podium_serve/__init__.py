"""The server and the client for bundles, which implement the Open Inference Protocol.

`supervisor` starts `worker` processes. In each, `rpc` or `rest` accepts a call, `wire` decodes it, `models`
scores it in a batch, and `observability` records it. `monitoring` analyses the prediction log.
"""

from podium import hookimpl, hookspec
from podium.hooks import Registered


class _HookSpecs:
    @hookspec
    def podium_observers(self) -> Registered | None:
        """Return `RequestObserver` classes, by the name used in `podium serve --observer`."""


@hookimpl
def podium_hookspecs() -> list[object]:
    """Declare the `podium_observers` hook."""
    return [_HookSpecs]


@hookimpl
def podium_commands() -> Registered:
    """Register `podium serve` and `podium monitor`."""
    return {"serve": "podium_serve.cli:serve", "monitor": "podium_serve.cli:monitor"}


@hookimpl
def podium_clients() -> Registered:
    """Register the client that `podium predict --server` uses."""
    return {"grpc": "podium_serve.client:Client"}
