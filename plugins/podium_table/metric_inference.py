"""Infers a plain function's prediction type, direction and training loss, by calling it on small arrays."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from podium.arrays import Array
from podium.errors import InputError
from podium.metrics import Metric, PredictionType

VALUE_COUNT = 4


def infer_metric(metric: Metric, is_regression: bool, count_classes: Callable[[], int]) -> Metric:
    """Find the first prediction type on which a function tells correct predictions from incorrect ones.

    Args:
        metric: Holds the function and its name.
        is_regression: Whether to try values before probabilities and labels.
        count_classes: Returns the target's class count, or 0 if it cannot be read as classes.

    Returns:
        `metric` with `takes`, `greater_is_better`, `loss` and `postprocess` set.

    Raises:
        InputError: The function raises, or has no direction, for every prediction type.
    """
    failures = []
    prediction_types: list[PredictionType] = ["value", "probability", "label"]
    for takes in prediction_types[not is_regression :]:
        if not (value_count := VALUE_COUNT if takes == "value" else count_classes()):
            break
        try:
            correct_score, incorrect_score = _score_predictions(metric, takes, value_count)
        except Exception as error:
            failures.append(f"raised {error!r} for takes={takes!r}")
            continue
        if correct_score > incorrect_score or correct_score < incorrect_score:
            metric = replace(metric, takes=takes, greater_is_better=bool(correct_score > incorrect_score))
            if takes == "value":
                return infer_quantile_loss(metric)
            is_ordinal = takes == "label" and value_count > 2 and _is_ordinal(metric, value_count)
            return replace(metric, loss="logloss", postprocess="cut_points" if is_ordinal else None)
        failures.append(
            f"returned {correct_score} for correct predictions and {incorrect_score} for incorrect ones "
            f"with takes={takes!r}, expected one to be larger"
        )
    raise InputError(
        f"metric {metric.name} {'; and '.join(failures)}. "
        "Declare it with podium.Metric(function, takes=..., greater_is_better=...)."
    )


def infer_quantile_loss(metric: Metric) -> Metric:
    """Return the regression `metric` with the loss "quantile" or "l1", if its function has that shape.

    That shape is a sum over rows, linear in the error on each side of 0, and independent of the truth.
    """
    truth = np.arange(1.0, 9)

    def compute_cost(*errors: float) -> float:
        return _call_function(metric, truth, truth + np.pad(errors, (0, len(truth) - len(errors))))

    try:
        perfect = compute_cost()
        under, over = compute_cost(-0.25) - perfect, compute_cost(0.25) - perfect
        combined = compute_cost(0.5, -0.75, 0, 0, 0, 0, 0.25, -5) - perfect
    except Exception:  # Such a function depends on more than the errors, so it has another shape.
        return metric
    if not (under * over > 0 and np.isclose(combined, 3 * over + 23 * under, rtol=1e-6, atol=0)):
        return metric
    quantile = round(under / (under + over), 9)
    return (
        replace(metric, loss="l1") if quantile == 0.5 else replace(metric, loss="quantile", quantile=quantile)
    )


def _call_function(metric: Metric, truth: Array, prediction: Array) -> float:
    zeros = np.zeros(len(truth), int)
    function = metric.bind(weight=None, group=zeros, query=zeros, event=np.ones(len(truth)))
    with warnings.catch_warnings(action="ignore"):
        return float(function(truth, prediction))


def _score_predictions(metric: Metric, takes: PredictionType, value_count: int) -> tuple[float, float]:
    """Return the scores of correct and of incorrect predictions."""
    truth = np.tile(np.arange(value_count), 2) + (takes == "value")
    correct: Array = truth
    if takes == "value":
        correct = truth + 0.01  # A function of labels would accept whole numbers.
    elif takes == "probability":
        probabilities = np.eye(value_count)[truth] * 0.9 + 0.1 / value_count
        correct = probabilities[:, 1] if value_count == 2 else probabilities
    return _call_function(metric, truth, correct), _call_function(metric, truth, np.roll(correct, 1, axis=0))


def _is_ordinal(metric: Metric, class_count: int) -> bool:
    """Return whether, in both directions, a distant class scores worse than an adjacent one."""
    truth = np.tile(np.arange(class_count), 2)

    def compute_error(true_class: int, predicted_class: int) -> float:
        prediction = np.where(np.arange(len(truth)) == true_class, predicted_class, truth)
        return round(metric.compute_error(_call_function(metric, truth, prediction)), 12)

    last = class_count - 1
    return compute_error(0, last) > compute_error(0, 1) and compute_error(last, 0) > compute_error(
        last, last - 1
    )
