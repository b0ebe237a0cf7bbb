"""Converts a Chronos-Bolt or Chronos-2 checkpoint to ONNX nodes that forecast the median.

The bundle then needs neither PyTorch nor `transformers`, whose `tokenizers` version conflicts with Podium's.
`bench/speed/forecast_pretrained.py` compares the forecasts with those of `chronos-forecasting`.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, PositiveInt

from podium.arrays import Array
from podium.onnx_graph import Graph
from podium_forecast.models.chronos_layers import TransformerLayers

MASKED_LOGIT = np.float32(-1e30)
MIN_DEVIATION = np.float32(1e-5)
REGISTER_TOKEN = 1
SWAP_TARGETS_AND_TOKENS = [0, 2, 1, 3]


class PatchConfig(BaseModel, frozen=True):
    """The table "chronos_config" of a checkpoint's config.json. Lengths are in steps."""

    context_length: PositiveInt
    input_patch_size: PositiveInt
    quantiles: tuple[float, ...]
    use_reg_token: Literal[True]
    prediction_length: PositiveInt = 64
    max_output_patches: PositiveInt = 64
    use_arcsinh: bool = False
    time_encoding_scale: PositiveInt | None = None


class ChronosConfig(BaseModel, frozen=True):
    """The keys of a checkpoint's config.json that determine the network."""

    chronos_pipeline_class: Literal["ChronosBoltPipeline", "Chronos2Pipeline"]
    chronos_config: PatchConfig
    dense_act_fn: Literal["relu"]
    d_kv: PositiveInt
    num_heads: PositiveInt
    num_layers: PositiveInt
    num_decoder_layers: PositiveInt = 1
    layer_norm_epsilon: float = 1e-6
    relative_attention_max_distance: PositiveInt = 128
    rope_theta: float = 10_000


@dataclass(frozen=True)
class ChronosEmitter:
    """A checkpoint, with the shapes that it forecasts. The weights are read only by `emit_forecasts`.

    Attributes:
        config: The network's configuration.
        weights_path: The model.safetensors file.
        context_length: The number of steps in a context.
        target_count: The number of targets, which Chronos-2 forecasts jointly.
        horizon: The minimum number of leads to forecast.
    """

    config: ChronosConfig
    weights_path: Path
    context_length: int
    target_count: int
    horizon: int

    def emit_forecasts(self, graph: Graph, context: str) -> str:
        """Map the float32 tensor `context`, [origins, targets, steps], to [origins, targets, leads]."""
        from safetensors.numpy import load_file

        config = self.config
        patches = config.chronos_config
        weights = {
            name: values.astype(np.float32, copy=False)
            for name, values in load_file(self.weights_path).items()
        }
        layers = TransformerLayers(graph, weights, config.num_heads, config.layer_norm_epsilon)
        is_bolt = config.chronos_pipeline_class == "ChronosBoltPipeline"
        max_patch_count = patches.max_output_patches
        step_count = patches.prediction_length if is_bolt else patches.input_patch_size * max_patch_count
        forecasts: list[str] = []
        # A horizon beyond the network's continues from the medians so far.
        for offset in range(0, self.horizon, step_count):
            length = min(self.context_length + offset, patches.context_length)
            history = graph.op(
                "Slice", graph.op("Concat", context, *forecasts, axis=2), [-length], [1 << 30], [2]
            )
            forecasts.append(
                self._emit_pass(layers, history, length, is_bolt, min(self.horizon - offset, step_count))
            )
        return graph.op("Concat", *forecasts, axis=2)

    def _emit_pass(
        self, layers: TransformerLayers, history: str, length: int, is_bolt: bool, horizon: int
    ) -> str:
        """Return at least `horizon` medians after the [origins, targets, `length`] `history`."""
        graph, op = layers.graph, layers.graph.op
        patches = self.config.chronos_config
        size = patches.input_patch_size
        history = op("Pad", history, [-length % size, 0], np.float32(np.nan), [2])
        is_gap = op("IsNaN", history)
        mask = graph.cast(op("Not", is_gap), np.float32)
        count = op("Max", op("ReduceSum", mask, [2]), np.float32(1))

        def emit_mean(values: str) -> str:
            return op("Div", op("ReduceSum", op("Where", is_gap, np.float32(0), values), [2]), count)

        mean = emit_mean(history)
        centered = op("Where", is_gap, np.float32(0), op("Sub", history, mean))
        deviation = op("Max", op("Sqrt", emit_mean(op("Mul", centered, centered))), MIN_DEVIATION)
        values = op("Div", centered, deviation)
        values = op("Asinh", values) if patches.use_arcsinh else values
        values, mask = (op("Reshape", x, [0, 0, -1, size]) for x in (values, mask))
        patch_count = math.ceil(length / size)
        if is_bolt:
            states = self._emit_bolt(layers, values, mask, patch_count)
        else:
            states = self._emit_chronos_2(layers, values, mask, patch_count, math.ceil(horizon / size))
        quantiles = layers.emit_patch_block("output_patch_embedding", states)
        quantiles = op("Reshape", quantiles, [0, 0, 0, len(patches.quantiles), -1])
        median_index = int(abs(np.array(patches.quantiles) - 0.5).argmin())
        medians = op("Reshape", op("Gather", quantiles, median_index, axis=3), [0, 0, -1])
        medians = op("Sinh", medians) if patches.use_arcsinh else medians
        return op("Add", op("Mul", medians, deviation), mean)

    def _emit_bolt(self, layers: TransformerLayers, values: str, mask: str, patch_count: int) -> str:
        """Return the state of the decoder's one token, for [origins, targets, patches, size] inputs."""
        graph, op = layers.graph, layers.graph.op
        x = _emit_embeddings(layers, op("Concat", values, mask, axis=3))
        key_bias = op("Unsqueeze", _emit_key_bias(graph, mask, 1), [2, 3])
        table = layers.weights["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        buckets = _compute_distance_buckets(
            patch_count + 1, len(table), self.config.relative_attention_max_distance
        )
        bias = op("Add", key_bias, np.ascontiguousarray(table[buckets].transpose(2, 0, 1)))
        for index in range(self.config.num_layers):
            x = layers.emit_attention(f"encoder.block.{index}.layer.0.SelfAttention", x, bias)
            x = layers.emit_feed_forward(f"encoder.block.{index}.layer.1.DenseReluDense", x)
        memory = layers.emit_norm("encoder.final_layer_norm", x)
        start_token = graph.constant(layers.weights["shared.weight"][:1])
        x = layers.append_tokens(op("Slice", memory, [0], [0], [2]), start_token)
        for index in range(self.config.num_decoder_layers):
            prefix = f"decoder.block.{index}.layer"
            x = layers.emit_attention(f"{prefix}.0.SelfAttention", x, None)
            x = layers.emit_attention(f"{prefix}.1.EncDecAttention", x, key_bias, memory)
            x = layers.emit_feed_forward(f"{prefix}.2.DenseReluDense", x)
        return layers.emit_norm("decoder.final_layer_norm", x)

    def _emit_chronos_2(
        self, layers: TransformerLayers, values: str, mask: str, patch_count: int, future_count: int
    ) -> str:
        """Return the states of `future_count` patches, for [origins, targets, patches, size] inputs."""
        graph, op = layers.graph, layers.graph.op
        config, patches = self.config, self.config.chronos_config
        size = patches.input_patch_size
        times = np.arange(-patch_count * size, future_count * size, dtype=np.float32).reshape(-1, size)
        times /= patches.time_encoding_scale or patches.context_length
        past_times = op("Expand", times[:patch_count], op("Shape", values))
        x = _emit_embeddings(layers, op("Concat", past_times, values, mask, axis=3))
        future = graph.constant(np.pad(times[patch_count:], ((0, 0), (0, 2 * size))))
        x = layers.append_tokens(x, layers.emit_patch_block("input_patch_embedding", future))
        key_bias = _emit_key_bias(graph, mask, 1 + future_count)
        time_bias = op("Unsqueeze", key_bias, [2, 3])
        target_bias = op("Unsqueeze", op("Transpose", key_bias, perm=[0, 2, 1]), [2, 3])
        frequencies = config.rope_theta ** -(np.arange(0, config.d_kv, 2) / config.d_kv)
        angles = np.outer(np.arange(len(times) + 1), frequencies)
        cosines = np.hstack([np.cos(angles)] * 2).astype(np.float32)
        sines = np.hstack([-np.sin(angles), np.sin(angles)]).astype(np.float32)

        def rotate_heads(heads: str) -> str:
            first, second = graph.ops("Split", heads, outputs=2, axis=-1, num_outputs=2)
            return op(
                "Add", op("Mul", heads, cosines), op("Mul", op("Concat", second, first, axis=-1), sines)
            )

        for index in range(config.num_layers):
            prefix = f"encoder.block.{index}.layer"
            x = layers.emit_attention(f"{prefix}.0.self_attention", x, time_bias, rotate=rotate_heads)
            x = op("Transpose", x, perm=SWAP_TARGETS_AND_TOKENS)
            x = layers.emit_attention(
                f"{prefix}.1.self_attention", x, target_bias if self.target_count > 1 else None
            )
            x = layers.emit_feed_forward(f"{prefix}.2.mlp", op("Transpose", x, perm=SWAP_TARGETS_AND_TOKENS))
        return layers.emit_norm("encoder.final_layer_norm", op("Slice", x, [-future_count], [1 << 30], [2]))


def _emit_embeddings(layers: TransformerLayers, patches: str) -> str:
    """Return the embeddings of [origins, targets, patches, inputs] `patches`, and then the register token."""
    register = layers.graph.constant(layers.weights["shared.weight"][[REGISTER_TOKEN]])
    return layers.append_tokens(layers.emit_patch_block("input_patch_embedding", patches), register)


def _emit_key_bias(graph: Graph, mask: str, extra_count: int) -> str:
    """Return [origins, targets, patches + `extra_count`] logits that hide the patches with no observation."""
    is_empty = graph.op("Sub", np.float32(1), graph.op("ReduceMax", mask, [3], keepdims=0))
    return graph.op("Pad", graph.op("Mul", is_empty, MASKED_LOGIT), [0, extra_count], np.float32(0), [2])


def _compute_distance_buckets(token_count: int, bucket_count: int, max_distance: int) -> Array:
    """Return T5's [queries, keys] buckets, which are exact for short distances and logarithmic beyond."""
    offsets = np.arange(token_count) - np.arange(token_count)[:, None]
    side_count, exact_count = bucket_count // 2, bucket_count // 4
    fractions = np.log2(np.maximum(abs(offsets), 1) / exact_count) / np.log2(max_distance / exact_count)
    far = np.minimum(exact_count + (fractions * (side_count - exact_count)).astype(int), side_count - 1)
    return np.where(abs(offsets) < exact_count, abs(offsets), far) + side_count * (offsets > 0)
