"""The runtime for graphs with nodes that call a plugin's Python code."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from podium.arrays import Rows
from podium.python_calls import CALL_OPERATOR, PythonCall

if TYPE_CHECKING:
    import onnx


def has_python_calls(model: bytes) -> bool:
    """Return whether the serialized graph `model` names the operator of Python calls.

    It does not parse the graph, so that other bundles load without the `onnx` package. A column with the
    operator's name also matches, which is harmless.
    """
    return CALL_OPERATOR.encode() in model


class PythonRuntime:
    """Alternates between the Python calls of a graph and the ONNX subgraphs that compute their arguments.

    Args:
        model: A serialized graph.
        create_runtime: Returns the runtime of a serialized graph that has no Python call.
    """

    def __init__(self, model: bytes, create_runtime: Callable[[bytes], Callable[[Rows], Rows]]) -> None:
        import onnx

        source = onnx.load_model_from_string(model)
        self._stages = []
        for nodes in _group_calls_by_depth(source.graph):
            arguments = list(dict.fromkeys(name for node in nodes for name in node.input))
            calls = [
                (
                    PythonCall.from_attributes({attribute.name: attribute.s for attribute in node.attribute}),
                    [arguments.index(name) for name in node.input],
                    node.output[0],
                )
                for node in nodes
            ]
            self._stages.append((create_runtime(_extract_subgraph(source, arguments)), calls))
        outputs = [output.name for output in source.graph.output]
        self._output_names = [name.removeprefix("$") for name in outputs]
        self._compute_outputs = create_runtime(_extract_subgraph(source, outputs))

    def __call__(self, feed: Rows, /) -> Rows:
        feed = dict(feed)
        for compute_arguments, calls in self._stages:
            arguments = list(compute_arguments(feed).values())
            for call, indexes, output in calls:
                feed[output] = call.function(*(arguments[index] for index in indexes))
        return dict(zip(self._output_names, self._compute_outputs(feed).values(), strict=True))


def _group_calls_by_depth(graph: onnx.GraphProto) -> list[list[onnx.NodeProto]]:
    """Group the Python calls so that each depends only on those of earlier groups."""
    from podium.compiled.stages import iterate_inputs

    depths: dict[str, int] = {}
    groups: dict[int, list[onnx.NodeProto]] = {}
    for node in graph.node:
        depth = max((depths.get(name, 0) for name in iterate_inputs(node)), default=0)
        if node.op_type == CALL_OPERATOR:
            groups.setdefault(depth, []).append(node)
            depth += 1
        depths |= dict.fromkeys(node.output, depth)
    return [groups[depth] for depth in sorted(groups)]


def _extract_subgraph(source: onnx.ModelProto, outputs: list[str]) -> bytes:
    """Return the graph that computes `outputs`, in order, from the inputs and the results of Python calls."""
    import onnx

    from podium.compiled.stages import iterate_inputs

    model = onnx.ModelProto(ir_version=source.ir_version, opset_import=source.opset_import)
    graph = model.graph
    graph.name = source.graph.name
    required = set(outputs)
    nodes = []
    for node in reversed(source.graph.node):
        if required.isdisjoint(node.output):
            continue
        if node.op_type == CALL_OPERATOR:
            graph.input.append(
                onnx.helper.make_tensor_value_info(node.output[0], onnx.TensorProto.DOUBLE, [None, None])
            )
        else:
            nodes.append(node)
            required.update(iterate_inputs(node))
    graph.node.extend(reversed(nodes))
    graph.input.extend(tensor for tensor in source.graph.input if tensor.name in required)
    graph.initializer.extend(tensor for tensor in source.graph.initializer if tensor.name in required)
    for index, name in enumerate(outputs):
        graph.node.add(op_type="Identity", input=[name], output=[f"$result/{index}"])
        graph.output.add(name=f"$result/{index}")
    return model.SerializeToString()
