"""Loss selection, and losses in NumPy."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from podium.arrays import Array, softmax
from podium.errors import InputError, suggest_name
from podium.examples import Examples
from podium.models import Data

HUBER_DELTA = 0.5
"""In standard deviations of the target."""
PointwiseLoss = Literal["l2", "l1", "huber", "logloss"]
POINTWISE_LOSSES = ("l2", "l1", "huber", "logloss")
DEVIANCE_LOSSES = ("poisson", "tweedie")
BOOSTING_LOSSES = (*POINTWISE_LOSSES, "quantile", *DEVIANCE_LOSSES)
"""The losses of the boosting libraries. "quantile" and "tweedie" take their parameter from the metric."""
_NEAREST_LOSSES = {"quantile": ("l1", "huber"), "l1": ("huber",)}
_LEAF_REFITTING_LOSSES = ("l1", "quantile")
"""For these, the libraries refit each leaf to a quantile of its residuals, which ignores `monotone`."""
_PROBLEMS_BY_LOSS = {
    "logloss": ("binary", "multiclass"),
    "auc": ("binary",),
    "rank": ("regression", "binary"),
}
"""The problems that a loss applies to. Any other loss is for regression."""


def resolve_loss(
    examples: Examples,
    name: str | None,
    supported: Sequence[str] = POINTWISE_LOSSES,
    named_only: Sequence[str] = (),
) -> str:
    """Return the training loss: `name`, or else the supported loss that is nearest to the metric.

    Args:
        examples: The training examples, which give the problem and the metric.
        name: The setting "loss", if it is given.
        supported: The losses that the model implements. The first that applies is the fallback.
        named_only: Further losses, which are never chosen from the metric.

    Returns:
        One of `supported` or `named_only`.

    Raises:
        InputError: `name` is not supported, or does not apply to this problem.
    """
    applicable = [
        loss
        for loss in [*supported, *(named_only if name else ())]
        if examples.problem in _PROBLEMS_BY_LOSS.get(loss, ("regression",))
        and (loss != "rank" or examples.query is not None)
        and (loss not in DEVIANCE_LOSSES or (examples.target.min() >= 0 and examples.target.any()))
        and (loss not in _LEAF_REFITTING_LOSSES or not examples.task.monotone)
    ]
    if name is None:
        preferred = (examples.metric.loss, *_NEAREST_LOSSES.get(examples.metric.loss, ()))
        return next((loss for loss in preferred if loss in applicable), applicable[0])
    if name not in applicable:
        reason = " without a `query`" if name == "rank" and examples.query is None else ""
        reason += " with `monotone`" * bool(name in _LEAF_REFITTING_LOSSES and examples.task.monotone)
        hint = suggest_name(name, applicable)
        raise InputError(f"loss = {name!r} does not apply to a {examples.problem} task{reason}. {hint}")
    return name


def build_target_matrix(data: Data) -> Array:
    """Return the targets of `data` as float64 [N, width]: one-hot for multiclass, otherwise the values."""
    if data.examples.width == 1:
        return data.y.astype(np.float64)[:, None]
    return np.eye(data.examples.width)[data.y.astype(int)]


def compute_probabilities(logits: Array) -> Array:
    """Return the sigmoid of `logits` of shape [N, 1], or the softmax of `logits` of shape [N, K].

    >>> compute_probabilities(np.zeros((1, 4)))
    array([[0.25, 0.25, 0.25, 0.25]])
    """
    if logits.shape[1] == 1:
        return 0.5 + 0.5 * np.tanh(0.5 * logits)
    return softmax(logits)


def compute_log_losses(logits: Array, targets: Array) -> Array:
    """Return each row's log loss, [N], from `logits` and `targets`, which are both [N, width]."""
    if logits.shape[1] == 1:
        return (np.maximum(logits, 0) + np.log(1 + np.exp(-np.abs(logits))) - targets * logits)[:, 0]
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.log(np.exp(shifted).sum(axis=1)) - (shifted * targets).sum(axis=1)


def compute_gradient(loss: str, scores: Array, targets: Array, quantile: float = 0.5) -> Array:
    """Differentiate each row's loss with respect to its scores.

    Args:
        loss: One of `POINTWISE_LOSSES`, or "quantile".
        scores: Logits or standardized values, [N, width].
        targets: [N, width].
        quantile: The level of the "quantile" loss.

    Returns:
        The gradient, [N, width].
    """
    if loss == "logloss":
        return compute_probabilities(scores) - targets
    if loss == "quantile":
        return np.sign(scores - targets) + (1 - 2 * quantile)
    if loss == "huber":
        return np.clip(scores - targets, -HUBER_DELTA, HUBER_DELTA)
    return np.sign(scores - targets) if loss == "l1" else scores - targets


def compute_validation_loss(data: Data, scores: Array) -> float:
    """Compute the loss that is nearest to the metric. It is less noisy than the metric for early stopping.

    Args:
        data: The validation rows.
        scores: Their raw scores, [N, width].

    Returns:
        The weighted mean of the log loss, the pinball loss, the absolute error or the squared error.
    """
    metric = data.examples.metric
    if data.examples.problem == "regression" and metric.loss == "quantile":
        errors = data.y - scores[:, 0]
        losses = np.maximum(metric.quantile_level * errors, (metric.quantile_level - 1) * errors)
    elif data.examples.problem == "regression":
        losses = np.abs(scores[:, 0] - data.y) ** (1 if metric.loss == "l1" else 2)
    else:
        losses = compute_log_losses(scores, build_target_matrix(data))
    return float(np.average(losses, weights=data.weight))
