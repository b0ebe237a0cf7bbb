"""Graph nodes that call a plugin's Python code, for computations that have no ONNX form.

A node of an installed plugin holds the component's registered name and its fitted arrays, so it can be
saved. Any other node holds only a token for an object in this process, so its graph is never written.
"""

import io
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from podium.arrays import Array, Rows
from podium.errors import InputError
from podium.registry import Registry, get_installed_registry
from podium.state import StoredModel, stored_as

if TYPE_CHECKING:
    import onnx

    from podium.onnx_graph import Graph
    from podium.steps import Step

CALL_OPERATOR = "PodiumPythonCall"
"""The `op_type` of the nodes. It is a stored name, like the attributes "reference" and "state"."""

NOT_INSTALLED = "its plugin is not an installed package"

_calls_by_token: WeakValueDictionary[str, PythonCall] = WeakValueDictionary()
_calls_by_graph: WeakKeyDictionary[Graph, list[PythonCall]] = WeakKeyDictionary()
"""Keeps each call in `_calls_by_token` for as long as its graph exists. A runtime then holds it."""


class CodeReference(StoredModel):
    """A component of an installed plugin, as a bundle names it.

    Attributes:
        kind: "models" or "operators".
        name: The registered name.
        package: The distribution that provides it.
    """

    kind: Annotated[str, stored_as("kind")]
    name: Annotated[str, stored_as("name")]
    package: Annotated[str, stored_as("package")]

    @classmethod
    def from_registry(cls, kind: str, name: str, registry: Registry) -> Self | None:
        """Return the reference to `name` of `kind` in `registry`, or None if its plugin is not installed."""
        package = registry.get_package(kind, name)
        return cls(kind=kind, name=name, package=package) if package else None

    def load_component(self) -> Any:
        """Return the installed component, or raise `MissingPluginError`."""
        registry = get_installed_registry()
        registry.require(self.kind, self.name, self.package)
        return registry.get(self.kind, self.name)


@dataclass(frozen=True)
class SubmissionOnly:
    """The `Proposal.result` of an operator whose features no bundle can compute.

    Attributes:
        reason: The cause, as a clause.
    """

    reason: str


@dataclass(frozen=True, eq=False)
class PythonCall:
    """A fitted function from arrays with N rows to [N, K] doubles.

    Attributes:
        function: The function.
        reference: The component whose `load_function(state)` rebuilds it, or None if it cannot be saved.
        state: With a `reference`, the fitted numeric or Unicode arrays, by name.
    """

    function: Callable[..., Array]
    reference: CodeReference | None = None
    state: Rows | None = None

    @classmethod
    def from_attributes(cls, attributes: dict[str, bytes]) -> PythonCall:
        """Return the call of the node that has `attributes`."""
        if "token" in attributes:
            if (call := _calls_by_token.get(attributes["token"].decode())) is None:
                raise InputError("The graph calls Python code that was not saved. Repeat the run.")
            return call
        reference = CodeReference.model_validate_json(attributes["reference"])
        with np.load(io.BytesIO(attributes["state"]), allow_pickle=False) as arrays:
            return cls(reference.load_component().load_function(dict(arrays)))

    def emit(self, graph: Graph, *inputs: str) -> str:
        """Add a node to `graph` that calls the function on the tensors `inputs`, and return its output."""
        if self.reference is None or self.state is None:
            token = secrets.token_hex(16)
            _calls_by_token[token] = self
            _calls_by_graph.setdefault(graph, []).append(self)
            return graph.ops(CALL_OPERATOR, *inputs, outputs=1, token=token)[0]
        archive = io.BytesIO()
        np.savez(archive, allow_pickle=False, **self.state)
        reference = self.reference.model_dump_json()
        return graph.ops(CALL_OPERATOR, *inputs, outputs=1, reference=reference, state=archive.getvalue())[0]


def can_save_bundle(steps: Iterable[Step], model: onnx.ModelProto) -> bool:
    """Return whether `steps` and the graph `model` run only code that another process can find by name."""
    calls = (node for node in model.graph.node if node.op_type == CALL_OPERATOR)
    has_tokens = any(attribute.name == "token" for node in calls for attribute in node.attribute)
    return not has_tokens and all(step.can_save for step in steps)
