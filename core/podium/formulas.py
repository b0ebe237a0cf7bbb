"""Common formulas, composed from the primitives in `podium.expressions`."""

import numpy as np

from podium.arrays import Array
from podium.expressions import Bin, Code, Evaluator, Expr, Lookup, Vocabulary, exp, log, maximum, minimum

DAY = 86_400


def extract_calendar_parts(seconds: Expr) -> dict[str, Expr]:
    """Split a time into its UTC calendar fields.

    Args:
        seconds: The time in seconds since 1970.

    Returns:
        "year", "month", "day" and "day_of_year" (from 1), "weekday" (Monday is 0) and the fractional "hour".
    """
    days = seconds // DAY
    # Years that start on 1 March put the leap day last, and repeat every 400 years of 146,097 days.
    since_year_zero = days + 719_468
    era = since_year_zero // 146_097
    day_of_era = since_year_zero % 146_097
    year_of_era = (day_of_era - day_of_era // 1460 + day_of_era // 36_524 - day_of_era // 146_096) // 365
    since_march = day_of_era - _count_days(year_of_era)
    month_since_march = (5 * since_march + 2) // 153
    year = era * 400 + year_of_era + (month_since_march > 9)
    return {
        "year": year,
        "month": (month_since_march + 2) % 12 + 1,
        "day": since_march - (153 * month_since_march + 2) // 5 + 1,
        "day_of_year": since_year_zero - _count_days(year - 1) - 305,
        "weekday": (days + 3) % 7,
        "hour": seconds % DAY / 3600,
    }


def _count_days(years: Expr) -> Expr:
    return 365 * years + years // 4 - years // 100 + years // 400


def clip(x: Expr, low: float, high: float) -> Expr:
    """Return `x` limited to the interval [`low`, `high`]."""
    return minimum(maximum(x, low), high)


def sigmoid(x: Expr) -> Expr:
    """Return the logistic function of `x`."""
    return 1 / (1 + exp(-x))


def logit(p: Expr) -> Expr:
    """Return the log-odds of the probability `p`, which is clipped to keep the result finite."""
    p = clip(p, 1e-15, 1 - 1e-15)
    return log(p / (1 - p))


def interpolate(x: Expr, xs: Array, ys: Array) -> Expr:
    """Return the piecewise linear function through (`xs`, `ys`) at `x`. `xs` must increase strictly."""
    segment = Bin(x, xs)
    slopes = np.concatenate([[0], np.diff(ys) / np.diff(xs), [0, 0]])
    start_x = np.concatenate([xs[:1], xs, [0]])
    start_y = np.concatenate([ys[:1], ys, [0]])
    offset = clip(x, xs[0], xs[-1]) - Lookup(segment, start_x)
    return Lookup(segment, start_y) + Lookup(segment, slopes) * offset


def cross_codes(first: Code, second: Code, evaluate: Evaluator) -> Vocabulary:
    """Return a code for each pair of `first` and `second` that occurs in the rows of `evaluate`."""
    pair = first * second.levels + second
    return Vocabulary(pair, evaluate(pair))


def apply_box_cox(x: Expr, power: float) -> Expr:
    """Return `(x ** power - 1) / power`, or the logarithm at `power` 0. `x` must be positive."""
    return (x**power - 1) / power if power else log(x)


def invert_box_cox(x: Expr, power: float) -> Expr:
    """Return the inverse of `apply_box_cox`. A value below the range of the transform gives nearly 0."""
    return maximum(x * power + 1, 1e-12) ** (1 / power) if power else exp(x)
