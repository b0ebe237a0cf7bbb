"""The builder of a bundle's ONNX graph."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from podium.arrays import Array, Rows, compute_digest
from podium.errors import ExportError

# onnx's defaults are newer than onnxruntime accepts.
OPSET = 21
ML_OPSET = 5
IR_VERSION = 10
ML_DOMAIN = "ai.onnx.ml"
ML_OPS = {"LabelEncoder", "TreeEnsemble"}
FLOAT32_MAX = float(np.finfo(np.float32).max)
MAX_GRAPH_BYTES = 2_000_000_000
"""Protobuf cannot serialize 2 GiB. The margin covers the inputs, outputs and length prefixes."""


def get_tensor_type(dtype: Any) -> int:
    """Return the `TensorProto` element type of the NumPy type `dtype`. Object arrays hold strings."""
    return (
        TensorProto.STRING if np.dtype(dtype) == object else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    )


class Emittable(Protocol):
    """The members of `podium.expressions.Expr` that `Graph` uses."""

    key: str
    is_code: bool

    def emit(self, graph: Graph) -> str:
        """Add the expression's nodes to `graph`, and return the name of its result."""


class Graph:
    """Builds an ONNX model node by node. Tensors are referred to by name, and equal nodes are added once.

    A method that would make the model larger than `MAX_GRAPH_BYTES` raises `ExportError`.

    Args:
        sample: An array for each possible input, which gives its type and number of axes.

    Attributes:
        sample: The same arrays.
        inputs: The inputs that have been used so far, by name.

    >>> graph = Graph({"x": np.zeros(1)})
    >>> graph.op("Mul", graph.input("x"), 2.0) == graph.op("Mul", "x", 2.0)
    True
    """

    def __init__(self, sample: Rows) -> None:

        self.sample = sample
        self.inputs: dict[str, onnx.ValueInfoProto] = {}
        self._model = helper.make_model(
            onnx.GraphProto(name="podium"),
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(ML_DOMAIN, ML_OPSET)],
        )
        self._names_by_key: dict[object, str] = {}
        self._name_count = 0
        self._byte_count = 0

    def input(self, name: str) -> str:
        """Declare the column `name` of `sample` as a graph input, and return its tensor name."""
        if name not in self.inputs:
            values = self.sample[name]
            shape = [None] * values.ndim
            self.inputs[name] = helper.make_tensor_value_info(name, get_tensor_type(values.dtype), shape)
        return name

    def constant(self, values: Any) -> str:
        """Add `values` as a constant, and return its name. Python floats become doubles, and ints int64."""
        array = np.asarray(values)
        key = compute_digest(array)
        if key not in self._names_by_key:
            self._reserve_bytes(array.nbytes)
            self._names_by_key[key] = self._create_name()
            self._model.graph.initializer.append(numpy_helper.from_array(array, self._names_by_key[key]))
        return self._names_by_key[key]

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node with one output.

        Args:
            kind: The ONNX operator, such as "Add".
            *inputs: Tensor names. Any value that is not a string is added as a constant.
            **attributes: The node's attributes. An array becomes a tensor attribute.

        Returns:
            The name of the output.
        """
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        if kind in ML_OPS:
            return self.ops(kind, *names, outputs=1, **attributes)[0]
        key = (kind, *names, compute_digest(*attributes, *attributes.values()))
        if key not in self._names_by_key:
            self._names_by_key[key] = self.ops(kind, *names, outputs=1, **attributes)[0]
        return self._names_by_key[key]

    def ops(self, kind: str, *inputs: str, outputs: int, **attributes: Any) -> list[str]:
        """Add a node with several outputs. It is never deduplicated.

        Args:
            kind: The ONNX operator, such as "TopK".
            *inputs: Tensor names.
            outputs: The number of outputs.
            **attributes: The node's attributes. An array becomes a tensor attribute.

        Returns:
            The names of the outputs.
        """
        names = [self._create_name() for _ in range(outputs)]
        node = self._model.graph.node.add(op_type=kind, input=inputs, output=names)
        node.domain = ML_DOMAIN if kind in ML_OPS else ""
        for name, value in attributes.items():
            if isinstance(value, list) and value and type(value[0]) is int:
                # make_attribute checks each item in Python, which takes seconds on a large forest.
                node.attribute.add(name=name, type=onnx.AttributeProto.INTS, ints=value)
            else:
                attribute = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
                node.attribute.append(helper.make_attribute(name, attribute))
        self._reserve_bytes(node.ByteSize())
        return names

    def cast(self, name: str, dtype: Any) -> str:
        """Convert the tensor `name` to the NumPy type `dtype`, and return the name of the result."""
        return self.op("Cast", name, to=get_tensor_type(dtype))

    def value(self, expr: Emittable) -> str:
        """Add the expression `expr` once, and return the name of its [N] values. Codes are int64."""
        if expr.key not in self._names_by_key:
            self._names_by_key[expr.key] = expr.emit(self)
        return self._names_by_key[expr.key]

    def number(self, expr: Emittable) -> str:
        """Return the name of the [N] values of `expr` as doubles, even if they are codes."""
        return self.cast(self.value(expr), np.float64) if expr.is_code else self.value(expr)

    def bind(self, expr: Emittable, name: str) -> None:
        """Use the existing tensor `name` as the value of `expr` from now on."""
        self._names_by_key[expr.key] = name

    def matrix(self, exprs: Sequence[Emittable]) -> str:
        """Return the name of the [N, F] matrix of `exprs`, computed in double and rounded to float32."""
        flat = self.op("Concat", *map(self.number, exprs), axis=0)
        rounded = self.cast(self.op("Clip", flat, -FLOAT32_MAX, FLOAT32_MAX), np.float32)
        return self.op("Transpose", self.op("Reshape", rounded, [len(exprs), -1]))

    def embed(self, model: onnx.ModelProto, inputs: Sequence[str]) -> list[str]:
        """Inline another ONNX model, such as one from skl2onnx or PyTorch.

        Args:
            model: A model for opset `OPSET`.
            inputs: A tensor name for each of its inputs, in order.

        Returns:
            The names of its outputs.
        """
        prefix = self._create_name() + "/"
        graph = onnx.compose.add_prefix_graph(model.graph, prefix)
        self._reserve_bytes(graph.ByteSize())
        for source, graph_input in zip(inputs, graph.input, strict=True):
            self._model.graph.node.add(op_type="Identity", input=[source], output=[graph_input.name])
        self._model.graph.node.extend(graph.node)
        self._model.graph.initializer.extend(graph.initializer)
        return [output.name for output in graph.output]

    def finish(self, outputs: dict[str, tuple[str, Array]]) -> onnx.ModelProto:
        """Declare the outputs and complete the model. Call it once.

        Args:
            outputs: For each output name, its tensor name and a sample array that gives its type and shape.

        Returns:
            The model. An output that has the name of an input gets the prefix "$".
        """
        graph = self._model.graph
        for name, (node, sample) in outputs.items():
            # A user's column may have the same name as an output.
            output_name = f"${name}" if name in self.inputs else name
            graph.node.add(op_type="Identity", input=[node], output=[output_name])
            shape = [None, *sample.shape[1:]]
            graph.output.append(
                helper.make_tensor_value_info(output_name, get_tensor_type(sample.dtype), shape)
            )
        graph.input.extend(self.inputs[name] for name in self.sample if name in self.inputs)
        return self._model

    def _reserve_bytes(self, byte_count: int) -> None:
        self._byte_count += byte_count
        if self._byte_count > MAX_GRAPH_BYTES:
            raise ExportError(
                f"The graph needs at least {self._byte_count:,} bytes, and may hold {MAX_GRAPH_BYTES:,}. "
                "Use fewer or smaller models, or set --max-latency, which exports one model for each member "
                "instead of one for each fold."
            )

    def _create_name(self) -> str:
        self._name_count += 1
        return f"${self._name_count}"
