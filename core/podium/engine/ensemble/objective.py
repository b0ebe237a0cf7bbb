"""The loss that blending and the search minimize."""

import numpy as np

from podium.arrays import Array
from podium.examples import Examples, ScoreFunction

EPSILON = 1e-15


def make_objective(examples: Examples, rows: Array) -> ScoreFunction:
    """Return the loss function for predictions [N, width] of `rows` [N] of `examples`. Lower is better.

    Classifiers use log loss, whatever the metric: it is faster and far less noisy than AUC or accuracy,
    and its best blend is as good for those. Rank correlations use the squared error on the target's ranks,
    for the same reason.
    """
    if uses_log_loss(examples):
        return _make_log_loss(examples, rows)
    if examples.metric.rank_target:
        target = examples.target[rows]
        weight = normalize_weights(examples, rows)
        return lambda prediction: float(weight @ (prediction[:, 0] - target) ** 2)
    score = examples.judge(rows)
    return lambda prediction: float(
        np.nan_to_num(examples.metric.compute_error(score(prediction)), nan=np.inf)
    )


def compute_gain(loss: float, baseline_loss: float) -> float:
    """Return the fraction of `baseline_loss` that `loss` removes. A custom metric's loss may be negative.

    >>> compute_gain(3, 4), compute_gain(-5, -4)
    (0.25, 0.25)
    """
    return (baseline_loss - loss) / (abs(baseline_loss) + 1e-300)


def uses_log_loss(examples: Examples) -> bool:
    """Return whether the objective for `examples` is log loss, and not their own metric."""
    return bool(examples.classes) and examples.metric.takes != "rank"


def normalize_weights(examples: Examples, rows: Array) -> Array:
    """Return the sample weights [N] of `rows` [N] of `examples`, scaled to sum to 1."""
    weight = np.ones(len(rows)) if examples.fit_weight is None else examples.fit_weight[rows]
    return weight / max(weight.sum(), EPSILON)


def _make_log_loss(examples: Examples, rows: Array) -> ScoreFunction:
    target = examples.target[rows].astype(int)
    weight = normalize_weights(examples, rows)
    if examples.width > 1:
        indexes = np.arange(len(rows))
        return lambda prediction: float(-weight @ np.log(prediction[indexes, target] + EPSILON))
    complement = 1.0 - target
    return lambda prediction: float(-weight @ np.log(np.abs(complement - prediction[:, 0]) + EPSILON))
