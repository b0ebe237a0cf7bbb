"""Replaces `Gather` nodes that read single values with `GatherElements`, which gives the same outputs.

onnxruntime's `Gather` copies each value in a call of its own, and takes eight times as long. That is the
largest cost of the look-ups and encoders in a batch.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

MIN_COLUMN_COUNT = 4
"""For fewer columns, the added nodes cost a small batch more than they save."""


def replace_gathers(model: bytes) -> bytes:
    """Return the serialized `model` with its look-ups and column selections as `GatherElements` nodes."""
    if b"Gather" not in model:
        return model
    inferred = onnx.shape_inference.infer_shapes(model)
    graph = inferred.graph
    ranks = {
        tensor.name: len(tensor.type.tensor_type.shape.dim)
        for tensor in (*graph.input, *graph.value_info, *graph.output)
        if tensor.type.tensor_type.HasField("shape")
    }
    constants = {tensor.name: tensor for tensor in graph.initializer}
    ranks |= {name: len(tensor.dims) for name, tensor in constants.items()}
    # onnxruntime sorts the nodes itself, so new ones are appended, and large ones are never copied.
    for node in [node for node in graph.node if (node.domain, node.op_type) == ("", "Gather")]:
        values, indices = node.input
        axis = node.attribute[0].i if node.attribute else 0
        layout = (ranks.get(values), ranks.get(indices), axis)
        if layout == (1, 1, 0):
            node.op_type = "GatherElements"
        elif layout == (1, 2, 0):
            _replace_matrix_lookup(graph, node)
        elif layout == (2, 1, 1) and indices in constants and constants[indices].dims[0] >= MIN_COLUMN_COUNT:
            _replace_column_selection(graph, node, constants[indices].dims[0])
    graph.ClearField("value_info")
    return bytes(inferred.SerializeToString())


def _replace_matrix_lookup(graph: onnx.GraphProto, node: onnx.NodeProto) -> None:
    """Look the flattened indices up, and restore their shape."""
    (table, indices), (output,) = node.input, node.output
    flat_shape, flat_indices, flat_values, shape = (f"{output}/gather{index}" for index in range(4))
    graph.initializer.append(numpy_helper.from_array(np.array([-1], np.int64), flat_shape))
    graph.node.append(helper.make_node("Reshape", [indices, flat_shape], [flat_indices]))
    graph.node.append(helper.make_node("GatherElements", [table, flat_indices], [flat_values]))
    graph.node.append(helper.make_node("Shape", [indices], [shape]))
    node.CopyFrom(helper.make_node("Reshape", [flat_values, shape], [output], allowzero=1))


def _replace_column_selection(graph: onnx.GraphProto, node: onnx.NodeProto, column_count: int) -> None:
    """Repeat the `column_count` column indices for each row."""
    (matrix, columns), (output,) = node.input, node.output
    width, height, shape, indices = (f"{output}/gather{index}" for index in range(4))
    graph.initializer.append(numpy_helper.from_array(np.array([column_count], np.int64), width))
    graph.node.append(helper.make_node("Shape", [matrix], [height], end=1))
    graph.node.append(helper.make_node("Concat", [height, width], [shape], axis=0))
    graph.node.append(helper.make_node("Expand", [columns, shape], [indices]))
    node.CopyFrom(helper.make_node("GatherElements", [matrix, indices], [output], axis=1))
