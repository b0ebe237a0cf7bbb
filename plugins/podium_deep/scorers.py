"""Exported networks as plain data, which unpickles without PyTorch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from podium.onnx_graph import Graph
from podium_models.preprocessing.scaling import Preprocessor, TargetScale


@dataclass(frozen=True)
class OnnxModule:
    """A traced module. As a `Scorer`, its input "x" is the feature matrix, and any other is a feed column.

    Attributes:
        model: The serialized ONNX model.
    """

    model: bytes

    def emit(self, graph: Graph, x: str) -> str:
        """Add the module's nodes to `graph` with the matrix `x` as input, and return its float64 output."""
        return graph.cast(self.inline(graph, {"x": lambda: x}), np.float64)

    def inline(self, graph: Graph, sources: Mapping[str, Callable[[], str]]) -> str:
        """Add the module's nodes to `graph`, and return its output node.

        Args:
            graph: The bundle's graph.
            sources: By input name, a function that emits the input. It is called only if the module uses
                that input. Other inputs are read from the graph's own.
        """
        model = onnx.load_from_string(self.model)
        inputs = []
        for info in model.graph.input:
            node = sources[info.name]() if info.name in sources else graph.input(info.name)
            inputs.append(graph.op("Cast", node, to=info.type.tensor_type.elem_type))
        return graph.embed(model, inputs)[0]


@dataclass(frozen=True)
class NetworkScorer:
    """The exported form of a `Network`.

    Attributes:
        module: The traced module, with the inputs "$numbers" and "$codes".
        preprocessor: Builds those inputs.
        scale: Maps the module's outputs to raw scores.
    """

    module: OnnxModule
    preprocessor: Preprocessor
    scale: TargetScale

    def emit(self, graph: Graph, x: str) -> str:
        """Add nodes to `graph` that map the matrix `x`, [N, F], to raw scores and any hidden factors."""
        sources = {
            "$numbers": lambda: self.preprocessor.emit_numbers(graph, x),
            "$codes": lambda: self.preprocessor.emit_codes(graph, x),
        }
        return self.scale.emit(graph, self.module.inline(graph, sources))
