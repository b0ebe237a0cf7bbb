"""Reads the target column, on the scale that the metric requires."""

import logging
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.errors import InputError
from podium.examples import SCORE, Problem
from podium.expressions import Expr, exp, maximum
from podium.manifest import Answer
from podium.metrics import Metric, find_metric
from podium.parsing import NUMBER_STYLE_KEY, AmbiguousError, UnreadableError, to_numbers
from podium.registry import Registry
from podium.schema import read_numbers
from podium.task import Task
from podium_table.labels import MISSING, Labels, encode_labels
from podium_table.metric_inference import infer_metric, infer_quantile_loss
from podium_table.metric_names import find_task_metric
from podium_table.survival import convert_to_ranks, read_events

log = logging.getLogger("podium")

MAX_CLASSES = 1000
MAX_INFERRED_CLASSES = 2


@dataclass(frozen=True)
class Target:
    """The fields of `Examples` that follow from the target and the metric. `Examples` documents each."""

    problem: Problem
    metric: Metric
    target: Array
    truth: Array
    answer: Answer
    classes: list[str] = field(default_factory=list)
    restore: Expr = SCORE
    fit_weight: Array | None = None
    event: Array | None = None


def choose_metric(task: Task, column: pd.Series, registry: Registry) -> Metric:
    """Resolve `task.metric`.

    Args:
        task: Its `metric` is a name, a `Metric`, a plain function or None.
        column: The target, without missing values. For a function or None, numbers with over two distinct
            values mean regression (rmse by default), and anything else classification (logloss).
        registry: Resolves metric names.

    Returns:
        The metric. The prediction type, direction and loss of a plain function are inferred by calling it.

    Raises:
        InputError: If the name is unknown, or the function raises or has no direction.
    """
    if isinstance(task.metric, str):
        return find_task_metric(task.metric, task, registry)
    if isinstance(task.metric, Metric):
        metric = task.metric
        # The default loss would give an asymmetric function the mean, which is never its optimum.
        inferred = infer_quantile_loss(metric) if (metric.takes, metric.loss) == ("value", "l2") else metric
        return inferred if inferred.loss == "quantile" else metric
    is_regression = _is_continuous(column)
    if task.metric is None:
        return find_metric("rmse" if is_regression else "logloss", registry)
    name = getattr(task.metric, "__name__", "<")
    custom = Metric(task.metric, name="custom" if name.startswith("<") else name)
    return infer_metric(custom, is_regression, cache(partial(_count_classes, column, is_regression)))


def _is_continuous(column: pd.Series) -> bool:
    """Return whether `column` holds only numbers, with over `MAX_INFERRED_CLASSES` distinct values."""
    distinct = column.drop_duplicates()
    try:
        numbers = pd.Series(to_numbers(distinct, column.attrs.get(NUMBER_STYLE_KEY)))
    except AmbiguousError:
        return len(distinct) > MAX_INFERRED_CLASSES
    except UnreadableError:
        return False
    return numbers.nunique() > MAX_INFERRED_CLASSES


def _count_classes(column: pd.Series, is_numeric: bool) -> int:
    """Return the class count of `column`, or 0 if it has too many values, or fractions, to hold classes."""
    classes = encode_labels(column).classes
    has_fractions = is_numeric and (pd.to_numeric(pd.Series(classes), errors="coerce") % 1 != 0).any()
    return 0 if has_fractions or (is_numeric and len(classes) > MAX_CLASSES) else len(classes)


def read_target(frame: pd.DataFrame, name: str, metric: Metric, weight: Array | None, task: Task) -> Target:
    """Parse the target column as numbers or as classes.

    Args:
        frame: N training rows, each with a target value.
        name: The target column.
        metric: Decides between regression and classification.
        weight: [N] the user's row weights.
        task: Supplies `id`, `event` and `positive_label`.

    Returns:
        The target on the scale that models fit.

    Raises:
        InputError: If the values, or the number of classes, do not suit `metric`.
    """
    location = f"{frame.attrs.get('source', 'train')}, column {name!r}"
    answer = Answer(id=task.id, columns=[name])
    if is_regression_target(frame[name], metric):
        if task.positive_label is not None:
            raise InputError(
                f"positive_label needs 2 classes, but metric={metric.name!r} reads {location} as numbers. "
                f"Remove positive_label={task.positive_label!r}."
            )
        target = _build_regression_target(read_numbers(frame, name), metric, weight, answer, location)
        return _apply_ranks(target, frame, task)
    labels = encode_target(frame[name], metric, task)
    classes = labels.classes
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{location} has {len(classes):,} distinct value(s), such as {classes[0]!r}. "
            f"{metric.name} needs 2 to {MAX_CLASSES:,} classes; for numbers, choose a metric such as rmse."
        )
    if metric.takes == "label":
        answer.output = "label"
        answer.label_type = labels.label_type
        _log_class_order(metric, classes)
    elif metric.postprocess == "top_k":
        answer.output = "label"
    elif len(classes) > 2:
        answer.columns = classes
    log_positive_label(labels)
    problem: Problem = "binary" if len(classes) == 2 else "multiclass"
    return Target(problem, metric, labels.codes, labels.codes, answer, classes, SCORE, weight)


def _apply_ranks(target: Target, frame: pd.DataFrame, task: Task) -> Target:
    """Return `target` with the task's censoring, and as ranks if the metric rewards only the order."""
    event = None if task.event is None else read_events(frame, task.event)
    if event is not None and not event.any():
        raise InputError(
            f"{frame.attrs.get('source', 'train')}, column {task.event!r} marks every row as censored. "
            "The `event` column must be 1 for an observed event."
        )
    # Several targets are standardized instead, since their pooled ranks would mix their scales.
    if not target.metric.rank_target or len(task.target) > 1:
        return replace(target, event=event)
    ranks, restore = convert_to_ranks(target.truth, event)
    return replace(target, target=ranks, restore=restore, event=event)


def _log_class_order(metric: Metric, classes: list[str]) -> None:
    is_text = pd.to_numeric(pd.Series(classes), errors="coerce").isna().any()
    if metric.postprocess == "cut_points" and len(classes) > 2 and is_text:
        log.warning(
            "%s depends on the order of the classes, which is alphabetical: %s. For another order, "
            "replace the labels with numbers.",
            metric.name,
            classes,
        )


def is_regression_target(column: pd.Series, metric: Metric) -> bool:
    """Return whether `metric` reads `column` as numbers. A ranking metric does so with over two grades."""
    return metric.takes == "value" or (metric.takes == "rank" and len(encode_labels(column).classes) > 2)


def encode_target(column: pd.Series, metric: Metric, task: Task) -> Labels:
    """Return the classes of the target `column`, with the positive label that `task` and `metric` imply."""
    return encode_labels(column, task.positive_label, is_ordinal=metric.takes == "rank")


def log_positive_label(labels: Labels) -> None:
    """Log the positive class of `labels`, if only its frequency selected it."""
    if labels.is_positive_by_frequency:
        negative, positive = labels.classes
        log.warning(
            "The positive label is %r, the rarer class. Set `positive_label` to use %r.", positive, negative
        )


def has_target(frame: pd.DataFrame, name: str, is_number: bool) -> Array:
    """Return a mask [N] of the rows of `frame` with a value in column `name`.

    A marker such as "NA" is always missing if `is_number` is set, and may be a class otherwise.
    """
    return ~np.isnan(read_numbers(frame, name)) if is_number else encode_labels(frame[name]).codes != MISSING


def _build_regression_target(
    values: Array, metric: Metric, weight: Array | None, answer: Answer, location: str
) -> Target:
    if len(invalid := values[~(np.abs(values) < 1e30)]):
        raise InputError(
            f"{location} holds {invalid[0]}. A target must be a finite number; correct or empty that cell."
        )
    if (metric.name == "rmsle" or metric.loss in ("poisson", "tweedie")) and values.min() < 0:
        raise InputError(
            f"{location} holds {values.min():g}, but {metric.name} needs targets of 0 or more. Use rmse."
        )
    if metric.relative:
        weight = _compute_relative_weights(values) * (1 if weight is None else weight)
    if metric.log_target and values.min() >= 0:
        return Target("regression", metric, np.log1p(values), values, answer, [], invert_log1p(SCORE), weight)
    return Target("regression", metric, values, values, answer, [], SCORE, weight)


def normalize_user_weights(weight: Array, location: str) -> Array:
    """Return the user's row weights, scaled to mean 1.

    Args:
        weight: [N] row weights.
        location: The file and column, for the error message.

    Raises:
        InputError: If a weight is negative or not finite, or all are 0.
    """
    if len(invalid := weight[~(np.isfinite(weight) & (weight >= 0))] if weight.any() else weight):
        raise InputError(
            f"{location} holds {invalid[0]}. Weights must be 0 or more, not all 0; correct that column."
        )
    return weight / weight.mean()


def invert_log1p(score: Expr) -> Expr:
    """Return exp(`score`) - 1, clipped at 0."""
    return maximum(exp(score) - 1, 0)


def _compute_relative_weights(values: Array) -> Array:
    """Return weights with mean 1 under which absolute error is relative error. A target of 0 gets 0."""
    weights = np.divide(1, np.abs(values), out=np.zeros(len(values)), where=values != 0)
    return weights / weights.mean() if weights.any() else np.ones(len(values))
