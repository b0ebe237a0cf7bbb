"""Fits a task's `quantiles` to the ensemble's out-of-fold residuals, and adds them to the graph.

    quantile = restore(score + scale(features, score) * (shape(score, scale, segment) + offset[segment]))

`scale` predicts the magnitude of a residual, and each level's `shape` minimizes the pinball loss of the
standardized residuals. The offsets are split-conformal: they come from rows that neither model has seen.

Forward folds validate on a few periods, whose shocks are common to many rows and do not repeat. Their shapes
therefore stop early on the latest rows, and the median residual is not added to a prediction of the median.

A residual comes from one fold's model, but the bundle averages all folds. Its squared error is smaller by the
variance between the folds, so the graph narrows each row's interval by that variance.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from podium.arrays import Array, take_rows
from podium.effort import Effort
from podium.engine.context.split import Split
from podium.engine.context.subsampling import sample_units
from podium.errors import InputError
from podium.examples import SCORE, Examples
from podium.expressions import Bin, Code, Column, Constant, Expr, evaluate, maximum
from podium.features import Feature, FeatureSet, encode_features
from podium.models import Data, Scorer
from podium.onnx_graph import Graph
from podium.quantiles import QuantileLearner
from podium.registry import Registry

MAX_ROWS = 50_000
MAX_FEATURES = 150
MIN_MODEL_ROWS = 300
MIN_MODEL_UNITS = 30
"""With fewer rows or units than these, no model is fitted, and all rows calibrate a constant width. The
residuals of one unit are correlated, and only about a third of the units calibrate a model."""
MIN_SEGMENT_ROWS = 100
"""A segment with fewer calibration rows than this gets the offsets of all segments together."""
TRAIN_FRACTION = 0.5
VALID_FRACTION = 0.15
EARLIER_FRACTION = 0.6
"""With forward folds, the part of the training and early-stopping rows on which the shapes are trained."""
MIN_RELATIVE_RESIDUAL = 1e-4
MIN_VARIANCE_RATIO = 0.5
"""Folds that disagree by more than this allows are extrapolating, which is no reason to narrow further."""
NORMAL_INTERVAL_RADIUS = 1.2816
"""The half-width of a standard normal distribution's 80% interval."""
IMPORT_SECONDS = 1.5
SECONDS_PER_FEATURE_VALUE = 5e-7
SECONDS_PER_QUANTILE_ROW = 8e-6

_SCALE = Column("$quantile_scale")
_FOLD_VARIANCE = Column("$fold_variance")


@dataclass(frozen=True)
class ResidualModels:
    """The exported models of the residual's distribution.

    Attributes:
        scale_features: The columns of the matrix of `scales`.
        scales: Their mean predicts the square root of a residual's magnitude, in `QuantileModel.unit`s.
        shape_features: The columns of the matrix of `shapes`.
        shapes: For each level, predicts that quantile of the standardized residual.
    """

    scale_features: list[Expr]
    scales: list[Scorer]
    shape_features: list[Expr]
    shapes: list[Scorer]

    def emit(self, graph: Graph) -> str:
        """Add the models to `graph`, bind the [N] scales, and return the name of the [Q, N] shapes."""
        x = graph.matrix(self.scale_features)
        roots = graph.op("Concat", *(scale.emit(graph, x) for scale in self.scales), axis=1)
        root = graph.op("ReduceMean", roots, [1], keepdims=0)
        graph.bind(_SCALE, graph.op("Mul", root, root))
        x = graph.matrix(self.shape_features)
        shapes = graph.op("Concat", *(shape.emit(graph, x) for shape in self.shapes), axis=1)
        return graph.op("Transpose", shapes)


@dataclass(frozen=True)
class QuantileModel:
    """Converts the blend's score to Q calibrated quantiles.

    Attributes:
        unit: The mean magnitude of a residual, on the scale of the score.
        models: None if the data was too small for them.
        segments: The code whose levels are calibrated separately.
        offsets: [Q, segment levels] conformal corrections of the standardized quantiles.
        residual_variance: A robust variance of the standardized residuals, times the number of repeats that
            each out-of-fold score averages.
        restore: Converts `SCORE` to the target's units.
        check_rows: [M] indices of the examples on which coverage is reported. With `models`, they do not
            calibrate or train a scale. With forward folds, the earlier ones train the shapes.
        check_quantiles: [M, Q] their quantiles, in the target's units.
    """

    unit: float
    models: ResidualModels | None
    segments: Code
    offsets: Array
    residual_variance: float
    restore: Expr
    check_rows: Array
    check_quantiles: Array

    def emit(self, graph: Graph, fold_variance: str) -> str:
        """Add the quantiles to a graph.

        Args:
            graph: `SCORE` must be bound in it.
            fold_variance: The result of `emit_fold_variance`.

        Returns:
            The name of the [N, Q] quantiles, which ascend in each row.
        """
        residuals = graph.op("Gather", self.offsets, graph.value(self.segments), axis=1)
        scale: Expr = Constant(self.unit)
        if self.models:
            residuals = graph.op("Add", self.models.emit(graph), residuals)
            scale = _SCALE * self.unit
        graph.bind(_FOLD_VARIANCE, fold_variance)
        ratio = 1 - _FOLD_VARIANCE / (scale * scale * self.residual_variance + np.finfo(float).tiny)
        width = graph.value(scale * maximum(ratio, MIN_VARIANCE_RATIO) ** 0.5)
        scores = graph.op("Add", graph.value(SCORE), graph.op("Mul", residuals, width))
        # `graph` has cached `restore` for the point prediction. Here it broadcasts over [Q, N] scores.
        inner = Graph(graph.sample | {SCORE.name: self.offsets})
        model = inner.finish({"restored": (inner.value(self.restore), self.offsets)})
        model.graph.output[0].type.tensor_type.ClearField("shape")
        inputs = [scores if x.name == SCORE.name else graph.input(x.name) for x in model.graph.input]
        values = graph.op("Transpose", graph.embed(model, inputs)[0])
        return graph.ops("TopK", values, graph.constant([len(self.offsets)]), outputs=2, largest=0)[0]


def emit_fold_variance(graph: Graph, outputs: Mapping[str, list[str]], weights: Mapping[str, float]) -> str:
    """Add the variance between the folds of a blend's weighted members, and return its name: [N].

    Args:
        graph: The graph under construction.
        outputs: For each member, the [N, 1 + hidden factors] output of each exported fold.
        weights: The blend's weight of each member.
    """
    terms = []
    for key, weight in weights.items():
        scores = graph.op("Concat", *(graph.op("Gather", x, [0], axis=1) for x in outputs[key]), axis=1)
        terms.append(graph.op("Mul", scores, float(weight)))
    blends = reduce(partial(graph.op, "Add"), terms)
    deviations = graph.op("Sub", blends, graph.op("ReduceMean", blends, [1]))
    return graph.op("ReduceMean", graph.op("Mul", deviations, deviations), [1], keepdims=0)


def check_quantile_task(examples: Examples) -> None:
    """Raise InputError if the task has `quantiles`, but its predictions are not the values of a number."""
    task = examples.task
    if task.quantiles and (
        examples.problem != "regression"
        or examples.metric.takes != "value"
        or examples.event is not None
        or examples.answer.output != "prediction"
    ):
        raise InputError(
            f"quantiles={task.quantiles} needs a regression or a forecast, but this task has "
            f"kind={task.kind!r} and metric={examples.metric.name!r}. Remove `quantiles`, or predict a "
            "number with a metric such as rmse."
        )


def estimate_quantile_seconds(known: FeatureSet, split: Split) -> float:
    """Return the time to reserve for `fit_quantiles` on the features `known` and the folds of `split`."""
    level_count = len(known.examples.task.quantiles)
    feature_count = min(len(known.features), MAX_FEATURES)
    scale_seconds = SECONDS_PER_FEATURE_VALUE * feature_count * (1 + split.forward)
    row_seconds = scale_seconds + SECONDS_PER_QUANTILE_ROW * level_count
    return IMPORT_SECONDS + row_seconds * min(len(split.validated), MAX_ROWS) if level_count else 0.0


def fit_quantiles(known: FeatureSet, split: Split, scores: Array, effort: Effort) -> QuantileModel:
    """Fit and calibrate the levels in the task's `quantiles`.

    Args:
        known: The N examples, with the features from which the magnitude of a residual is predicted.
        split: The folds that gave `scores`.
        scores: [N] the blend's out-of-fold scores.
        effort: The deadline, thread count and seed.

    Returns:
        The calibrated model.
    """
    examples = known.examples
    levels = examples.task.quantiles
    rows = sample_units(examples, split.validated, MAX_ROWS)
    columns = take_rows(examples.columns, rows) | {SCORE.name: scores[rows]}
    residuals = examples.target[rows] - scores[rows]
    unit = float(np.abs(residuals).mean())
    residuals = residuals / (unit or 1)
    segments = examples.segments or Bin(SCORE, np.array([np.inf]))

    train, valid, calibration = _partition_rows(examples.get_calibration_units()[rows], effort.seed)
    models = None
    scales = np.ones(len(rows))
    shapes = np.zeros((len(rows), len(levels)))
    if unit and len(train):
        weight = None if examples.weight is None else examples.weight[rows]
        time = examples.time[rows] if split.forward and examples.time is not None else None
        sample = replace(examples, columns=columns, target=residuals, fit_weight=weight, time=time)
        models, scales, shapes = _fit_models(sample, known.features, segments, train, valid, effort)

    codes = evaluate(segments, columns)
    errors = (residuals / scales)[:, None] - shapes
    offsets = _calibrate_offsets(errors[calibration], codes[calibration], segments.levels, levels)
    if split.forward and examples.metric.loss == "l1" and not examples.metric.relative:
        standardized = (residuals / scales)[calibration, None]
        offsets -= _calibrate_offsets(standardized, codes[calibration], segments.levels, [0.5])
    restore = maximum(examples.restore, 0) if examples.truth.min() >= 0 else examples.restore
    quantile_scores = scores[rows] + unit * scales * (shapes.T + offsets[:, codes])
    quantiles = np.column_stack([evaluate(restore, columns | {SCORE.name: x}) for x in quantile_scores])
    deviation = np.quantile(np.abs(residuals / scales)[calibration], 0.8) / NORMAL_INTERVAL_RADIUS
    return QuantileModel(
        unit=unit,
        models=models,
        segments=segments,
        offsets=offsets,
        residual_variance=float(deviation**2 * examples.task.repeats),
        restore=restore,
        check_rows=rows[valid],
        check_quantiles=np.sort(quantiles[valid]),
    )


def _partition_rows(units: Array, seed: int) -> tuple[Array, Array, Array]:
    """Return the indices in `units` for training, early stopping and calibration. No unit is divided."""
    distinct, inverse = np.unique(units, return_inverse=True)
    if len(units) < MIN_MODEL_ROWS or len(distinct) < MIN_MODEL_UNITS:
        return np.arange(0), np.arange(len(units)), np.arange(len(units))
    positions = np.random.default_rng(seed).permutation(len(distinct))[inverse] / len(distinct)
    parts = np.digitize(positions, [TRAIN_FRACTION, TRAIN_FRACTION + VALID_FRACTION])
    return np.flatnonzero(parts == 0), np.flatnonzero(parts == 1), np.flatnonzero(parts == 2)


def _fit_models(
    sample: Examples,
    features: tuple[Feature, ...],
    segments: Code,
    train: Array,
    valid: Array,
    effort: Effort,
) -> tuple[ResidualModels, Array, Array]:
    """Return the models of `sample.target`, the residuals, with their [N] scales and [N, Q] shapes.

    `sample.time` is None unless the folds are forward.
    """
    learner = _find_learner(effort.registry)
    all_rows = np.arange(len(sample))

    def encode_data(examples: Examples, features: list[Feature]) -> tuple[list[Expr], Data]:
        formulas, _, x = encode_features(features, examples, train, all_rows)
        return formulas, Data.from_examples(examples, features, x, all_rows)

    score = Feature("score", SCORE)
    # A feature that was learned from the target would be refitted to the residuals.
    plain = [x for x in features if isinstance(x.source, Expr)]
    # The square root keeps a few very large residuals from dominating the fit.
    roots = np.sqrt(np.abs(sample.target) + MIN_RELATIVE_RESIDUAL)
    scale_features, data = encode_data(replace(sample, target=roots), [score, *plain[:MAX_FEATURES]])
    scale_models = [learner.fit_scale(data.take(train), data.take(valid), effort.share(0.6))]
    scales = scale_models[0].predict(data)[:, 0] ** 2
    if sample.time is not None:
        # Few periods make one model noisy. The second is only served: `scales` stay valid for calibration.
        other_rows = np.setdiff1d(all_rows, np.union1d(train, valid))
        scale_models.append(learner.fit_scale(data.take(other_rows), data.take(valid), effort.share(0.5)))

    # With all features, a shape would learn the shocks of the validation period, or the other folds' targets.
    shape_features, data = encode_data(
        replace(sample, columns=sample.columns | {_SCALE.name: scales}, target=sample.target / scales),
        [score, Feature("scale", _SCALE), Feature("segment", segments)],
    )
    if sample.time is not None:
        rows = np.union1d(train, valid)
        rows = rows[np.argsort(sample.time[rows], kind="stable")]
        train, valid = np.split(rows, [int(EARLIER_FRACTION * len(rows))])
    fit_shape = partial(learner.fit_quantile, data.take(train), data.take(valid))
    levels = sample.task.quantiles
    shapes = [fit_shape(level, effort.share(1 / (len(levels) - i))) for i, level in enumerate(levels)]
    models = ResidualModels(
        scale_features, [x.export() for x in scale_models], shape_features, [x.export() for x in shapes]
    )
    return models, scales, np.hstack([shape.predict(data) for shape in shapes])


def _find_learner(registry: Registry) -> QuantileLearner:
    for name in registry.get_names("models"):
        if isinstance(model := registry.get("models", name), QuantileLearner):
            return model
    raise InputError("`quantiles` needs a model that is a QuantileLearner, but none is installed.")


def _calibrate_offsets(errors: Array, codes: Array, segment_count: int, levels: list[float]) -> Array:
    """Return [Q, segment_count] offsets from the [N, Q] `errors` of rows with the [N] segment `codes`."""
    offsets = np.empty((len(levels), segment_count))
    for code in range(segment_count):
        is_member = codes == code
        selected = errors[is_member] if is_member.sum() >= MIN_SEGMENT_ROWS else errors
        # Weibull's position (n + 1) * level is the finite-sample correction of split conformal prediction.
        offsets[:, code] = [
            np.quantile(column, level, method="weibull")
            for column, level in zip(selected.T, levels, strict=True)
        ]
    return offsets
