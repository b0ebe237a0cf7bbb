"""Converts between predicted values and class probabilities, so that runs with either can be blended."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.expressions import Expr
from podium.formulas import interpolate

MIN_PROBABILITY = 1e-3
"""Keeps the log loss of a converted value finite."""


def parse_class_values(classes: list[str]) -> Array:
    """Return the [K] numbers that `classes` spell, with NaN for a label that is no number."""
    return pd.to_numeric(pd.Series(classes), errors="coerce").to_numpy(float)


def convert_scores(scores: Sequence[Expr], classes: list[str], new_classes: list[str]) -> list[Expr]:
    """Express a run's predictions as those of a run with other classes.

    Probabilities become their expected value. A value becomes a distribution on the two nearest classes.

    Args:
        scores: One expression for a regression or for two classes, and otherwise one for each class.
        classes: The labels of `scores`, or [] for a regression.
        new_classes: The labels of the result. If only one of the two lists has labels, they are numbers.

    Returns:
        The expressions for `new_classes`, in the layout of `scores`.
    """
    if classes == new_classes:
        return list(scores)
    if classes:
        probabilities = [1 - scores[0], scores[0]] if len(classes) == 2 else scores
        if not new_classes:
            values = parse_class_values(classes).tolist()
            return [reduce(add, (p * value for p, value in zip(probabilities, values, strict=True)))]
        converted = [probabilities[classes.index(label)] for label in new_classes]
    else:
        knots = parse_class_values(new_classes)
        order = np.argsort(knots)
        peaks = (np.eye(len(knots)) + MIN_PROBABILITY) / (1 + len(knots) * MIN_PROBABILITY)
        converted = [interpolate(scores[0], knots[order], peak[order]) for peak in peaks]
    return converted[1:] if len(new_classes) == 2 else converted
