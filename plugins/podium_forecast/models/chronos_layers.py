"""The layers of a T5-style transformer, as ONNX nodes that hold a checkpoint's weights.

Hidden states are float32 [origins, targets, tokens, width]. Parameter names are those of the checkpoint.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from podium.arrays import Array
from podium.onnx_graph import Graph

SWAP_TOKENS_AND_HEADS = [0, 1, 3, 2, 4]


@dataclass(frozen=True)
class TransformerLayers:
    """Adds layers to a graph. Each method takes and returns tensor names.

    Attributes:
        graph: The graph under construction.
        weights: The checkpoint's arrays.
        head_count: The number of attention heads.
        epsilon: The constant of the RMS normalization.
    """

    graph: Graph
    weights: Mapping[str, Array]
    head_count: int
    epsilon: float
    _matrices: dict[str, str] = field(default_factory=dict)

    def emit_linear(self, name: str, x: str) -> str:
        """Apply the linear layer `name` to the last axis of `x`."""
        if name not in self._matrices:
            self._matrices[name] = self.graph.constant(np.ascontiguousarray(self.weights[f"{name}.weight"].T))
        output = self.graph.op("MatMul", x, self._matrices[name])
        bias = self.weights.get(f"{name}.bias")
        return output if bias is None else self.graph.op("Add", output, bias)

    def emit_norm(self, name: str, x: str) -> str:
        """Apply the RMS normalization `name` to the last axis of `x`."""
        op = self.graph.op
        variance = op("Add", op("ReduceMean", op("Mul", x, x), [-1]), np.float32(self.epsilon))
        return op("Mul", op("Div", x, op("Sqrt", variance)), self.weights[f"{name}.weight"])

    def emit_patch_block(self, name: str, x: str) -> str:
        """Apply the residual block `name`, which embeds or decodes patches."""
        hidden = self.graph.op("Relu", self.emit_linear(f"{name}.hidden_layer", x))
        output = self.emit_linear(f"{name}.output_layer", hidden)
        return self.graph.op("Add", output, self.emit_linear(f"{name}.residual_layer", x))

    def emit_feed_forward(self, name: str, x: str) -> str:
        """Add to `x` the output of the feed-forward layer `name`."""
        hidden = self.graph.op("Relu", self.emit_linear(f"{name}.wi", self._emit_layer_norm(name, x)))
        return self.graph.op("Add", x, self.emit_linear(f"{name}.wo", hidden))

    def emit_attention(
        self,
        name: str,
        x: str,
        bias: str | None,
        memory: str | None = None,
        rotate: Callable[[str], str] | None = None,
    ) -> str:
        """Add to `x` the output of an attention layer over its third axis.

        Args:
            name: The layer.
            x: The hidden states.
            bias: Added to the [origins, targets, heads, queries, keys] logits. None means that the axis has
                length 1, so each token attends only to itself.
            memory: The states to attend to. The default is the normalized `x`.
            rotate: Encodes positions in [origins, targets, heads, tokens, head width] queries and keys.
        """
        op = self.graph.op
        normalized = self._emit_layer_norm(name, x)

        def project_heads(part: str, states: str) -> str:
            heads = op("Reshape", self.emit_linear(f"{name}.{part}", states), [0, 0, 0, self.head_count, -1])
            return op("Transpose", heads, perm=SWAP_TOKENS_AND_HEADS)

        if bias is None:
            attended = self.emit_linear(f"{name}.v", normalized)
        else:
            queries, keys = project_heads("q", normalized), project_heads("k", memory or normalized)
            if rotate:
                queries, keys = rotate(queries), rotate(keys)
            logits = op("Add", op("MatMul", queries, op("Transpose", keys, perm=[0, 1, 2, 4, 3])), bias)
            heads = op("MatMul", op("Softmax", logits, axis=-1), project_heads("v", memory or normalized))
            attended = op("Reshape", op("Transpose", heads, perm=SWAP_TOKENS_AND_HEADS), [0, 0, 0, -1])
        return op("Add", x, self.emit_linear(f"{name}.o", attended))

    def append_tokens(self, x: str, tokens: str) -> str:
        """Append the same [count, width] `tokens` to every sequence of `x`."""
        op = self.graph.op
        shape = op("Concat", op("Shape", x, end=2), [1, 1], axis=0)
        return op("Concat", x, op("Expand", tokens, shape), axis=2)

    def _emit_layer_norm(self, name: str, x: str) -> str:
        return self.emit_norm(f"{name.rpartition('.')[0]}.layer_norm", x)
