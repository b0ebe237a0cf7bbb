"""The "trend" model: a linear trend over the task's time, with boosted trees on its residuals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from podium.arrays import Array, sample_by_stride
from podium.effort import Effort
from podium.examples import Examples
from podium.expressions import Column, Expr, evaluate, is_missing, where
from podium.models import Data, Knob, Model, Recipe, Scorer, Settings, Trained
from podium.onnx_graph import Graph
from podium.settings import Fraction, NonNegativeInt, SettingTypes

RESIDUAL_MODEL = "lightgbm"
MAX_SAMPLE_ROWS = 20_000
MIN_EXPLAINED_VARIANCE = 0.02
"""The fraction of the target's variance that a line must explain for the model to be scheduled early."""
DOMINANT_EXPLAINED_VARIANCE = 0.5
"""Above this fraction it precedes the baseline, whose trees improve slowly and can use up a short budget."""


class Trend(Model):
    """The "trend" model. Trees predict a constant beyond the training times, whereas the line continues.

    The setting "slope_share" is the most recent fraction of the rows, on which the slope is fitted.
    """

    libraries = ("lightgbm",)
    # It can be a run's first model, and only that one's pilot limits the rows of later trials.
    pilot_settings: Settings = {"rounds": 50, "learning_rate": 0.2, "num_leaves": 31}
    defaults: Settings = {"slope_share": 1.0, "num_leaves": 14, "learning_rate": 0.06}
    setting_types: SettingTypes = {
        "slope_share": Fraction,
        "num_leaves": NonNegativeInt,
        "learning_rate": Fraction,
    }
    knobs = (Knob("slope_share", [0.25, 0.5, 1.0]), Knob("num_leaves", [4, 7, 14, 31, 63]))

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        task = examples.task
        is_timed_table = task.kind == "table" and task.time and not (task.time_per or task.query)
        if not is_timed_table or examples.problem != "regression":
            return "it needs a table regression with `time`, and without `time_per` or `query`"
        if examples.metric.loss in ("poisson", "tweedie"):
            return f"the {examples.metric.loss} loss is undefined for negative residuals"
        return None

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        assert examples.time is not None
        times, target = (sample_by_stride(x, MAX_SAMPLE_ROWS) for x in (examples.time, examples.target))
        center, slope = _fit_line(times, target, None)
        explained_variance = np.var(np.nan_to_num(slope * (times - center)))
        if explained_variance <= MIN_EXPLAINED_VARIANCE * np.var(target):
            return [Recipe({}, 80)]
        is_dominant = explained_variance > DOMINANT_EXPLAINED_VARIANCE * np.var(target)
        return [Recipe({}, -1 if is_dominant else 4, 0.35), Recipe({"slope_share": 0.5}, 30)]

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        examples = train.examples
        assert examples.time is not None
        assert examples.task.time is not None
        times = examples.time[train.rows]
        recent = train.take(~(times < np.nanquantile(times, 1 - settings["slope_share"])))
        center, slope = _fit_line(examples.time[recent.rows], recent.y, recent.weight)
        time = Column(examples.task.time)
        line = where(is_missing(time), 0, (time - center) * slope)

        def subtract_line(data: Data) -> Data:
            return replace(data, y=data.y - _evaluate_line(line, data))

        model = effort.registry.get("models", RESIDUAL_MODEL)
        residual_settings = {**model.defaults, **settings}
        del residual_settings["slope_share"]
        residual_valid = subtract_line(valid) if valid else None
        return _TrainedTrend(line, model.fit(subtract_line(train), residual_valid, residual_settings, effort))


class _TrainedTrend(Trained):
    def __init__(self, line: Expr, residual_model: Trained) -> None:
        self.line = line
        self.residual_model = residual_model
        self.rounds = residual_model.rounds
        self.tolerance = residual_model.tolerance

    @override
    def predict(self, data: Data) -> Array:
        return self.residual_model.predict(data).reshape(-1, 1) + _evaluate_line(self.line, data)[:, None]

    @override
    def export(self) -> Scorer:
        return _TrendScorer(self.line, self.residual_model.export())


@dataclass(frozen=True)
class _TrendScorer(Scorer):
    line: Expr
    residual_scorer: Scorer

    @override
    def emit(self, graph: Graph, x: str) -> str:
        line = graph.op("Unsqueeze", graph.value(self.line), [1])
        return graph.op("Add", self.residual_scorer.emit(graph, x), line)


def _evaluate_line(line: Expr, data: Data) -> Array:
    return evaluate(line, {name: data.examples.columns[name][data.rows] for name in line.columns()})


def _fit_line(times: Array, target: Array, weight: Array | None) -> tuple[float, float]:
    """Return the mean time and the least-squares slope, over the rows that have a time."""
    weight = np.isfinite(times) * (1.0 if weight is None else weight)
    if not weight.any():
        return 0.0, 0.0
    center = float(np.average(np.where(weight, times, 0), weights=weight))
    offsets = np.where(weight, times - center, 0)
    variance = weight @ offsets**2
    covariance = weight @ (offsets * (target - np.average(target, weights=weight)))
    return center, float(covariance / variance) if variance else 0.0
