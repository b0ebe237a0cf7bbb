"""Runs a pretrained checkpoint on the examples' contexts, without training it."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import override

import numpy as np
from pydantic import ValidationError

from podium.arrays import Array
from podium.bundle.runtime import OnnxRuntime
from podium.effort import Effort
from podium.errors import InputError
from podium.model_files import ModelSource
from podium.models import Scorer, Settings
from podium.onnx_graph import Graph
from podium_forecast.examples import ForecastExamples
from podium_forecast.features.context import CONTEXT
from podium_forecast.models.chronos import ChronosConfig, ChronosEmitter
from podium_forecast.models.context import ContextModel, ContextScorer, build_lead_index

SETTINGS_KEY = "settings.pretrained"
BATCH_STEPS = 20_000
"""The number of context steps in a batch."""


def load_checkpoint(examples: ForecastExamples, settings: Settings, *, is_cached: bool) -> ChronosEmitter:
    """Find the checkpoint that the settings "model" and "revision" name, and download it unless `is_cached`.

    Raises:
        InputError: If a file is unavailable, or is not that of a supported model.
    """
    source = ModelSource(settings["model"], settings.get("revision"), SETTINGS_KEY, "pretrained", is_cached)
    config = examples.config
    shape = config.context_length, len(config.targets), config.horizon
    return read_checkpoint(source.resolve_directory(examples.task), *shape)


def read_checkpoint(
    source: ModelSource, context_length: int, target_count: int, horizon: int
) -> ChronosEmitter:
    """Read the configuration at `source`, for forecasts of the shape that the other arguments give."""
    from safetensors import SafetensorError, safe_open

    try:
        config = ChronosConfig.model_validate_json(source.fetch_file("config.json").read_bytes())
        safe_open(weights_path := source.fetch_file("model.safetensors"), "numpy")
    except (ValidationError, SafetensorError) as error:
        filename = "model.safetensors" if isinstance(error, SafetensorError) else "config.json"
        raise InputError(
            f"model = {source.model!r} has a {filename} that is not of a Chronos-Bolt or Chronos-2 "
            "checkpoint. Name one such as 'amazon/chronos-bolt-small'."
        ) from error
    return ChronosEmitter(config, weights_path, context_length, target_count, horizon)


@lru_cache(maxsize=1)
def create_chronos_runtime(emitter: ChronosEmitter) -> OnnxRuntime:
    """Return a runtime with the input `CONTEXT` and the output "forecasts". A worker's folds share it."""
    graph = Graph({CONTEXT: np.zeros((1, 1, 1), np.float32)})
    forecasts = graph.op("Flatten", emitter.emit_forecasts(graph, graph.input(CONTEXT)), axis=3)
    model = graph.finish({"forecasts": (forecasts, np.zeros((1, 1), np.float32))})
    return OnnxRuntime(model.SerializeToString())


class PretrainedForecaster(ContextModel):
    """A checkpoint as a trained model.

    Args:
        examples: Gives the shapes of the contexts and the horizon.
        settings: "model" and "revision".
        effort: The thread count.
    """

    # Sums over thousands of float32 terms are rounded in an order that depends on the batch.
    tolerance = 1e-3

    def __init__(self, examples: ForecastExamples, settings: Settings, effort: Effort) -> None:
        self._emitter = load_checkpoint(examples, settings, is_cached=True)
        self._thread_count = effort.threads
        self.lead_index = build_lead_index(examples.config, examples.config.horizon)

    @override
    def forecast_contexts(self, context: Array) -> Array:
        runtime = create_chronos_runtime(self._emitter)
        batches = np.array_split(context, min(context.size // BATCH_STEPS + 1, len(context)))
        with ThreadPoolExecutor(self._thread_count) as executor:
            outputs = executor.map(lambda batch: runtime({CONTEXT: batch})["forecasts"], batches)
            return np.concatenate(list(outputs)).reshape(*context.shape[:2], -1)

    @override
    def export(self) -> Scorer:
        emitter = self._emitter
        return ContextScorer(emitter, self.lead_index, emitter.horizon * emitter.target_count)
