"""Correct and smooth (Huang et al., 2021): propagate the training residuals, then the training labels."""

from itertools import product

import torch
from torch import Tensor, nn

from podium_graph.networks.message_passing import GraphBatch
from podium_graph.networks.training import TrainingData

PROPAGATION_STEPS = 10
CORRECTION_ALPHA = 0.8
CORRECTION_SCALES = (0.0, 1.0)
SMOOTHING_ALPHAS = (0.0, 0.5, 0.8)
MIN_STANDARD_ERRORS = 1.5
"""The validation gain that a variant needs, since several are compared on few nodes."""


class CorrectAndSmooth(nn.Module):
    """Stores both propagations up to their last step, which `forward` takes without a self-loop.

    Args:
        probabilities: [K, classes] predictions for all known nodes.
        data: The graph and its training labels.
        correction_scale: The multiplier of the propagated residuals. 0 skips the correction.
        smoothing_alpha: The weight of the neighbors in the label propagation. 0 skips the smoothing.
    """

    def __init__(
        self, probabilities: Tensor, data: TrainingData, correction_scale: float, smoothing_alpha: float
    ) -> None:
        super().__init__()
        self.correction_scale = correction_scale
        self.smoothing_alpha = smoothing_alpha
        indices = data.train.node_indices
        targets = data.train.encode_one_hot(data.class_count)
        residuals = torch.zeros_like(probabilities).index_copy(0, indices, targets - probabilities[indices])
        self.residuals = (
            _propagate_values(residuals, CORRECTION_ALPHA, data.graph) if correction_scale else residuals
        )
        labels = self._correct_probabilities(probabilities, data.graph).index_copy(0, indices, targets)
        self.labels = _propagate_values(labels, smoothing_alpha, data.graph) if smoothing_alpha else labels

    def forward(self, probabilities: Tensor, batch: GraphBatch) -> Tensor:
        """Return the [N, classes] `probabilities` of the nodes in `batch`, corrected and smoothed."""
        scores = self._correct_probabilities(probabilities, batch)
        if alpha := self.smoothing_alpha:
            scores = (1 - alpha) * scores + alpha * batch.aggregate_neighbors(self.labels, "symmetric")
        return scores / scores.sum(dim=1, keepdim=True)

    def _correct_probabilities(self, probabilities: Tensor, batch: GraphBatch) -> Tensor:
        if not self.correction_scale:
            return probabilities
        correction = self.correction_scale * batch.aggregate_neighbors(self.residuals, "symmetric")
        return (probabilities + correction).clamp(min=probabilities / 10)


def _propagate_values(initial_values: Tensor, alpha: float, batch: GraphBatch) -> Tensor:
    values = initial_values
    for _ in range(PROPAGATION_STEPS):
        values = (1 - alpha) * initial_values + alpha * batch.aggregate_neighbors(values, "symmetric")
    return values


def select_smoothing(probabilities: Tensor, data: TrainingData) -> CorrectAndSmooth | None:
    """Select the variant of correct-and-smooth with the best validation Brier score.

    Args:
        probabilities: [K, classes] predictions for all known nodes.
        data: The graph, with its training and validation labels.

    Returns:
        The best variant, or None if none improves on `probabilities` by `MIN_STANDARD_ERRORS`.
    """
    if data.valid is None or len(data.valid) < 2:
        return None
    baseline_errors = data.valid.compute_squared_errors(probabilities)
    best_smoothing = None
    best_gain = 0.0
    for correction_scale, smoothing_alpha in filter(any, product(CORRECTION_SCALES, SMOOTHING_ALPHAS)):
        smoothing = CorrectAndSmooth(probabilities, data, correction_scale, smoothing_alpha)
        gains = baseline_errors - data.valid.compute_squared_errors(smoothing(probabilities, data.graph))
        gain = float(gains.mean() - MIN_STANDARD_ERRORS * gains.std() / len(gains) ** 0.5)
        if gain > best_gain:
            best_smoothing = smoothing
            best_gain = gain
    return best_smoothing
