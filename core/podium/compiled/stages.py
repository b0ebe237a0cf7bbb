"""Cut an ONNX graph into the parts that run before, between and after its compiled nodes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import onnx

from podium.arrays import Rows


class CompiledStep(Protocol):
    """Evaluates one or more nodes outside onnxruntime.

    Attributes:
        inputs: The tensors that a call reads.
        outputs: The float64 matrices that a call adds.
    """

    inputs: list[str]
    outputs: list[str]

    def __call__(self, tensors: Rows, /) -> None:
        """Add the outputs to `tensors`."""


class UnsupportedRowError(Exception):
    """A row program cannot evaluate these tensors, so onnxruntime must."""


class SessionStep:
    """Adds the outputs of `session`, an `onnxruntime.InferenceSession`, to the tensors that it reads from."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self.inputs = [tensor.name for tensor in session.get_inputs()]
        self._outputs = [tensor.name for tensor in session.get_outputs()]

    def __call__(self, tensors: Rows) -> None:
        outputs = self._session.run(self._outputs, {name: tensors[name] for name in self.inputs})
        tensors.update(zip(self._outputs, outputs, strict=True))


@dataclass
class Stage:
    """Nodes that run in one onnxruntime session, and the compiled steps that run after it."""

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    steps: list[CompiledStep] = field(default_factory=list)
    live_names: set[str] = field(default_factory=set)
    """The tensors that later stages or the graph's outputs need."""


def iterate_inputs(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names that a node reads, including those that its subgraphs capture."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            graph = attribute.g
            local_names = {tensor.name for tensor in (*graph.input, *graph.initializer)}
            for inner in graph.node:
                yield from (name for name in iterate_inputs(inner) if name not in local_names)
                local_names.update(inner.output)


def map_sources(graph: onnx.GraphProto, predicate: Callable[[onnx.NodeProto], bool]) -> dict[str, str]:
    """Map the output of each standard unary node that satisfies `predicate` to its input."""
    return {node.output[0]: node.input[0] for node in graph.node if not node.domain and predicate(node)}


def plan_stages(
    graph: onnx.GraphProto, steps: Mapping[str, CompiledStep], outputs: Iterable[str]
) -> list[Stage]:
    """Assign each node that is needed to the earliest possible stage, which gives the fewest stages.

    Args:
        graph: A graph whose nodes are in topological order.
        steps: For the output of each node that the kernels evaluate, its step.
        outputs: The tensors to compute.
    """
    levels: dict[str, int] = {}
    stages: defaultdict[int, Stage] = defaultdict(Stage)
    for node in graph.node:
        level = max((levels.get(name, 0) for name in iterate_inputs(node)), default=0)
        is_compiled = node.output[0] in steps
        levels.update(dict.fromkeys(node.output, level + is_compiled))
        if not is_compiled:
            stages[level].nodes.append(node)
        elif steps[node.output[0]] not in stages[level].steps:
            stages[level].steps.append(steps[node.output[0]])

    ordered = [stages[level] for level in sorted(stages)]
    needed = set(outputs)
    for stage in reversed(ordered):
        stage.live_names = set(needed)
        needed.update(name for step in stage.steps for name in step.inputs)
        stage.outputs = [name for node in stage.nodes for name in node.output if name in needed]
        used_nodes = []
        for node in reversed(stage.nodes):
            if not needed.isdisjoint(node.output):
                needed.update(iterate_inputs(node))
                used_nodes.append(node)
        stage.nodes = used_nodes[::-1]
    return ordered


def serialize_stage(model: onnx.ModelProto, stage: Stage, inputs: Mapping[str, onnx.ValueInfoProto]) -> bytes:
    """Return a model of the stage's nodes. `inputs` describes the tensors that are computed before it."""
    part = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    names = dict.fromkeys(name for node in stage.nodes for name in iterate_inputs(node))
    part.graph.name = model.graph.name
    part.graph.node.extend(stage.nodes)
    part.graph.initializer.extend(tensor for tensor in model.graph.initializer if tensor.name in names)
    part.graph.input.extend(inputs[name] for name in names if name in inputs)
    # onnxruntime infers the outputs' types.
    part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in stage.outputs)
    return part.SerializeToString()
