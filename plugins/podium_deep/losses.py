"""Training losses in PyTorch. Each returns a scalar, and expects row weights with a mean near 1."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from podium.examples import Examples
from podium_deep.settings import NETWORK_LOSSES
from podium_models.losses import HUBER_DELTA, resolve_loss

PAIRWISE_WEIGHT = 0.5
MAX_PAIRED_ROWS = 256
"""The maximum number of rows of each class that `mixed_auc` pairs in one batch."""


def compute_weighted_mean(values: Tensor, weight: Tensor | None) -> Tensor:
    """Return the mean of `values` times `weight`, which has their shape. None means equal weights."""
    return values.mean() if weight is None else (values * weight).mean()


def l2(scores: Tensor, y: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return the mean squared error of `scores`, [N, 1], against `y`, [N], with row `weight`, [N]."""
    return compute_weighted_mean((scores[:, 0] - y).square(), weight)


def l1(scores: Tensor, y: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return the mean absolute error of `scores`, [N, 1], against `y`, [N], with row `weight`, [N]."""
    return compute_weighted_mean((scores[:, 0] - y).abs(), weight)


def huber(scores: Tensor, y: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return the smooth L1 loss of `scores`, [N, 1], against standardized `y`, [N], with `weight`, [N]."""
    losses = functional.smooth_l1_loss(scores[:, 0], y, reduction="none", beta=HUBER_DELTA)
    return compute_weighted_mean(losses, weight)


def logloss(scores: Tensor, y: Tensor, weight: Tensor | None = None, label_smoothing: float = 0.0) -> Tensor:
    """Return the mean cross-entropy.

    Args:
        scores: Logits: [N, 1] for two classes, or [N, K].
        y: Class indices, [N].
        weight: Row weights, [N].
        label_smoothing: The fraction of each target that is spread evenly over all classes.
    """
    if scores.shape[1] > 1:
        losses = functional.cross_entropy(scores, y.long(), reduction="none", label_smoothing=label_smoothing)
    else:
        targets = y * (1 - label_smoothing) + label_smoothing / 2 if label_smoothing else y.float()
        losses = functional.binary_cross_entropy_with_logits(scores[:, 0], targets, reduction="none")
    return compute_weighted_mean(losses, weight)


def mixed_auc(scores: Tensor, y: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return a mix of the log loss, which keeps scores calibrated, and a pairwise logistic loss.

    Args:
        scores: Logits, [N, 1].
        y: 0 or 1, [N].
        weight: Row weights, [N]. A positive-negative pair's weight is their product.
    """
    positives = torch.nonzero(y > 0.5)[:MAX_PAIRED_ROWS, 0]
    negatives = torch.nonzero(y < 0.5)[:MAX_PAIRED_ROWS, 0]
    pointwise_loss = (1 - PAIRWISE_WEIGHT) * logloss(scores, y, weight)
    if not len(positives) or not len(negatives):
        return pointwise_loss
    pair_losses = functional.softplus(scores[negatives, 0] - scores[positives])
    pair_weight = None if weight is None else weight[negatives] * weight[positives, None]
    return pointwise_loss + PAIRWISE_WEIGHT * compute_weighted_mean(pair_losses, pair_weight)


def lambdarank(scores: Tensor, y: Tensor, query: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return the mean logistic loss of pairs within queries, weighted by the DCG change of swapping them.

    Args:
        scores: [N, 1]. The ranks come from them, and carry no gradient.
        y: Relevance labels, [N].
        query: Each row's query key, [N]. A query's rows must be adjacent.
        weight: Row weights, [N]. A pair takes the weight of its more relevant row.
    """
    _, sizes = torch.unique_consecutive(query, return_counts=True)
    query_starts = (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
    better, worse = _find_ordered_pairs(y, query_starts, sizes.repeat_interleave(sizes))
    by_score = scores[:, 0].detach().argsort(descending=True, stable=True)
    ranks = by_score[query_starts[by_score].argsort(stable=True)].argsort() - query_starts
    discounts = 1 / torch.log2(2.0 + ranks)
    pair_weight = (discounts[better] - discounts[worse]).abs() * (y[better] - y[worse])
    if weight is not None:
        pair_weight = pair_weight * weight[better]
    pair_losses = pair_weight * functional.softplus(scores[worse, 0] - scores[better, 0])
    return pair_losses.sum() / max(len(better), 1)


def _find_ordered_pairs(y: Tensor, query_starts: Tensor, query_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row indices of all pairs within a query whose first row has the higher label."""
    relevant = torch.nonzero(y > y.min())[:, 0]
    counts = query_sizes[relevant]
    better = relevant.repeat_interleave(counts)
    pair_starts = (counts.cumsum(0) - counts).repeat_interleave(counts)
    worse = query_starts[better] + torch.arange(len(better), device=y.device) - pair_starts
    is_ordered = y[better] > y[worse]
    return better[is_ordered], worse[is_ordered]


_LOSS_FUNCTIONS = {"l2": l2, "l1": l1, "huber": huber, "auc": mixed_auc}


@dataclass(frozen=True)
class Loss:
    """A loss function, selected by name.

    Attributes:
        name: "l2", "l1", "huber", "logloss", "auc" or "rank".
    """

    name: str

    @classmethod
    def following(cls, examples: Examples, name: str | None = None) -> Loss:
        """Return the loss `name`, or else the one that is nearest to the metric of `examples`.

        Raises:
            InputError: `name` does not apply to the problem.
        """
        return cls(resolve_loss(examples, name, NETWORK_LOSSES))

    def __call__(
        self,
        scores: Tensor,
        y: Tensor,
        weight: Tensor | None = None,
        query: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        """Return the scalar loss.

        Args:
            scores: [N, width], or [members, N, width] for the mean loss of an ensemble's members.
            y: The targets, [N].
            weight: Row weights, [N].
            query: Each row's query key, [N]. Only "rank" reads it.
            label_smoothing: Only "logloss" reads it.
        """
        if scores.ndim == 3 and self.name in ("auc", "rank"):  # Rows are paired within one member.
            return torch.stack([self(member, y, weight, query) for member in scores]).mean()
        if scores.ndim == 3:
            y = y.repeat(len(scores))
            weight = None if weight is None else weight.repeat(len(scores))
            scores = scores.flatten(0, 1)
        if self.name == "rank":
            return lambdarank(scores, y, query, weight)
        if self.name == "logloss":
            return logloss(scores, y, weight, label_smoothing)
        return _LOSS_FUNCTIONS[self.name](scores, y, weight)
