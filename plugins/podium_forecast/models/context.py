"""The base of the models that forecast a whole horizon from each origin's context."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Protocol, override

import numpy as np

from podium.arrays import Array
from podium.expressions import Column, Expr, evaluate, maximum
from podium.formulas import DAY
from podium.models import Data, Trained
from podium.onnx_graph import Graph
from podium_deep.scorers import OnnxModule
from podium_forecast.data.config import ForecastConfig
from podium_forecast.data.series_store import SeriesStore
from podium_forecast.features.columns import BASELINE, LEAD, ORIGIN, SCALE, TARGET
from podium_forecast.features.context import CONTEXT, CONTEXT_CENTER, CONTEXT_COLUMNS, CONTEXT_SPREAD
from podium_forecast.task import ForecastTask

DEFAULT_CONTEXT_LENGTH = 672
"""Four weeks of hours. The task's `lookback` overrides it."""


def select_context_length(task: ForecastTask, store: SeriesStore) -> int:
    """Return the context's length in steps, a multiple of the season, or 0 if no model of `task` reads it."""
    config = store.config
    is_daily = config.grid.unit == "second" and config.grid.size == DAY
    has_network = "long_context" in task.models if task.models else config.has_dates and not is_daily
    if not ((has_network and find_spec("torch")) or task.settings.get("pretrained")):
        return 0
    length = task.lookback or min(max(DEFAULT_CONTEXT_LENGTH, 2 * config.season), store.targets.lengths.max())
    return min(config.season * math.ceil(length / config.season), config.lookback)


def build_lead_index(config: ForecastConfig, step_count: int) -> Expr:
    """Return an example's index among `step_count` forecasts. Later leads repeat the last cycle."""
    period = min(config.season, step_count)
    return Column(LEAD) - period * maximum((Column(LEAD) - step_count) // period + 1, 0)


class HorizonEmitter(Protocol):
    """The exportable form of a `ContextModel`."""

    def emit_forecasts(self, graph: Graph, context: str) -> str:
        """Map the float32 tensor `context`, [origins, targets, steps], to [origins, targets, leads]."""


@dataclass
class ModuleEmitter:
    """A traced module that maps the input `CONTEXT`, [B, length], to [B, leads]."""

    module: OnnxModule
    length: int

    def emit_forecasts(self, graph: Graph, context: str) -> str:
        """Map the float32 tensor `context`, [origins, targets, steps], to [origins, targets, leads]."""
        forecasts = self.module.inline(
            graph, {CONTEXT: lambda: graph.op("Reshape", context, [-1, self.length])}
        )
        return graph.op(
            "Reshape", forecasts, graph.op("Concat", graph.op("Shape", context, end=2), [-1], axis=0)
        )


@dataclass
class ContextScorer:
    """Selects each example's forecast, and converts it to the scaled target.

    Attributes:
        emitter: Adds the model to the graph.
        lead_index: The result of `build_lead_index`.
        rows_per_call: The number of test examples that together cost as much as one, for the cost model.
    """

    emitter: HorizonEmitter
    lead_index: Expr
    rows_per_call: int | None = None

    def emit(self, graph: Graph, x: str) -> str:
        """Add the model to `graph`, and return the [N, 1] score tensor. The features `x` are not read."""
        indices = [graph.input(ORIGIN), graph.value(Column(TARGET)), graph.value(self.lead_index)]
        indices = [graph.op("Unsqueeze", graph.cast(index, np.int64), [1]) for index in indices]
        forecasts = self.emitter.emit_forecasts(graph, graph.input(CONTEXT))
        forecast = graph.op("GatherND", forecasts, graph.op("Concat", *indices, axis=1))
        center, spread = (
            graph.op("GatherND", graph.input(name), graph.op("Concat", *indices[:2], axis=1))
            for name in (CONTEXT_CENTER, CONTEXT_SPREAD)
        )
        deviation = graph.op("Mul", spread, graph.cast(forecast, np.float64))
        difference = graph.op("Add", graph.op("Sub", center, graph.value(Column(BASELINE))), deviation)
        score = graph.op("Div", difference, graph.value(Column(SCALE)))
        return graph.op("Unsqueeze", graph.op("Where", graph.op("IsNaN", score), 0.0, score), [1])


class ContextModel(Trained):
    """A model of the context alone. It predicts the baseline for a history without observations.

    Attributes:
        lead_index: The result of `build_lead_index`.
    """

    tolerance = 1e-4
    lead_index: Expr

    @abstractmethod
    def forecast_contexts(self, context: Array) -> Array:
        """Return [origins, targets, leads] forecasts in the units of [origins, targets, steps] `context`."""

    @override
    def predict(self, data: Data) -> Array:
        feed = data.examples.feed(data.rows)
        cells = feed[ORIGIN], feed[TARGET].astype(np.int64)
        context, center, spread = (feed[name] for name in CONTEXT_COLUMNS)
        forecast = self.forecast_contexts(context)[*cells, evaluate(self.lead_index, feed).astype(np.int64)]
        score = (center[cells] - feed[BASELINE] + spread[cells] * forecast) / feed[SCALE]
        return np.where(np.isnan(score), 0, score)[:, None]
