"""Trains networks on the full graph, with the shared training loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from podium.arrays import Array
from podium.effort import Effort
from podium.models import Settings
from podium_deep.losses import compute_weighted_mean, logloss
from podium_deep.training import Plan, TrainingResult, get_device, to_tensor, train_module, use_seed
from podium_graph.data.nodes import Nodes
from podium_graph.examples import NodeExamples
from podium_graph.networks.message_passing import FullGraph
from podium_graph.networks.modules import NETWORKS, GraphMix, Network, ResGNN

EPOCHS_PER_VALIDATION = 8
EARLY_STOPPING_ROUNDS = 5
SOAP_BETAS = (0.9, 0.95)
TARGET_MOMENTUM = 0.7
"""The weight of earlier epochs' predictions in the consistency target."""


@lru_cache(maxsize=1)
def get_full_graph(nodes: Nodes) -> FullGraph:
    """Return the tensors of `nodes`, cached so that all folds and networks in a worker share them."""
    return FullGraph(nodes)


@dataclass(frozen=True)
class Labels:
    """The classes of M of a graph's N nodes.

    Attributes:
        node_indices: [M] indices into the graph.
        classes: [M] class indices.
        weights: [M] sample weights with mean 1, or None.
    """

    node_indices: Tensor
    classes: Tensor
    weights: Tensor | None

    @classmethod
    def from_examples(cls, examples: NodeExamples, rows: Array, node_indices: Array | None = None) -> Labels:
        """Return the labels of some examples.

        Args:
            examples: The labeled nodes.
            rows: [M] indices of the examples.
            node_indices: [M] their indices in a subgraph. None takes their indices in the full graph.
        """
        weights = None if examples.fit_weight is None else examples.fit_weight[rows]
        return cls(
            to_tensor(examples.node_indices[rows] if node_indices is None else node_indices),
            to_tensor(examples.target[rows].astype(np.int64)),
            None if weights is None else to_tensor(weights / (weights.mean() or 1)),
        )

    def __len__(self) -> int:
        return len(self.classes)

    def select_nodes(self, indices: Tensor) -> Labels:
        """Return the labels at `indices` among the M labeled nodes."""
        weights = None if self.weights is None else self.weights[indices]
        return Labels(self.node_indices[indices], self.classes[indices], weights)

    def encode_one_hot(self, class_count: int) -> Tensor:
        """Return the classes as [M, `class_count`] floats."""
        return functional.one_hot(self.classes, class_count).float()

    def compute_squared_errors(self, probabilities: Tensor) -> Tensor:
        """Return the [M] squared error of each labeled node, given [N, classes] `probabilities`."""
        targets = self.encode_one_hot(probabilities.shape[1])
        return (probabilities[self.node_indices] - targets).square().sum(dim=1)

    def compute_brier_score(self, probabilities: Tensor) -> Tensor:
        """Return the weighted Brier score of [N, classes] `probabilities`, as a scalar tensor.

        It has less variance than accuracy, and is less sensitive to outliers than log loss.
        """
        return compute_weighted_mean(self.compute_squared_errors(probabilities), self.weights)

    def compute_accuracy(self, probabilities: Tensor) -> float:
        """Return the weighted accuracy of [N, classes] `probabilities`."""
        is_correct = probabilities[self.node_indices].argmax(dim=1) == self.classes
        return float(compute_weighted_mean(is_correct.float(), self.weights))


@dataclass(frozen=True)
class TrainingData:
    """One fold of a graph.

    Attributes:
        graph: All nodes, labeled or not.
        class_count: The number of classes.
        train: The labels to fit.
        valid: The labels for early stopping and model selection, if any.
    """

    graph: FullGraph
    class_count: int
    train: Labels
    valid: Labels | None

    def create_network(
        self, family: str, depths: Sequence[int], settings: Settings, effort: Effort
    ) -> Network:
        """Return an untrained network for this graph.

        Args:
            family: A key of `NETWORKS`.
            depths: The numbers of layers or hops whose states it mixes.
            settings: The training settings.
            effort: The seed of the initial weights.
        """
        with use_seed(effort):
            network = NETWORKS[family](self.graph, self.class_count, depths, settings)
        if isinstance(network, ResGNN) and settings["label_dropout"] < 1:
            network.to(get_device())
            network.labels[self.train.node_indices] = self.train.encode_one_hot(self.class_count)
        return network

    def train_network(self, network: Network, effort: Effort) -> TrainingResult:
        """Fit `network` in place within `effort`, and return its best validation round and Brier score."""
        return self.train_jointly(network, [network], lambda: network(self.graph).softmax(dim=1), effort)

    def train_jointly(
        self,
        module: nn.Module,
        networks: Sequence[Network],
        predict_proba: Callable[[], Tensor],
        effort: Effort,
        after_epoch: Callable[[], None] = lambda: None,
    ) -> TrainingResult:
        """Minimize the sum of several networks' losses, for the first network's number of epochs.

        Args:
            module: The owner of all parameters. It is left with its best weights.
            networks: The networks inside `module`.
            predict_proba: Returns the [N, classes] probabilities that early stopping evaluates.
            effort: The deadline, threads and seed.
            after_epoch: Called after each epoch.

        Returns:
            The best validation round and its Brier score.
        """
        objectives = [_Objective(network, self) for network in networks]
        valid = self.valid

        def update_progress(progress: float) -> None:
            for objective in objectives:
                objective.progress = progress
            after_epoch()

        # One batch of the shared loop is a full-graph epoch, so one of its epochs is a validation round.
        round_count = max(networks[0].settings["epochs"] // EPOCHS_PER_VALIDATION, 1)
        return train_module(
            module,
            lambda batch: torch.stack([objective() for objective in objectives]).sum(),
            EPOCHS_PER_VALIDATION,
            Plan(round_count, 1, decoupled=False, patience=EARLY_STOPPING_ROUNDS),
            effort,
            validate=None if valid is None else lambda: float(valid.compute_brier_score(predict_proba())),
            parameters=[group for network in networks for group in _group_parameters(network)],
            after_step=update_progress,
        )


def _group_parameters(network: Network) -> list[dict[str, Any]]:
    """Return the optimizer groups of `network`. SOAP trains a deep one in a fraction of Adam's epochs."""
    group = {name: network.settings[name] for name in ("rate", "decay")}
    parameters = list(network.parameters())
    if not isinstance(network, ResGNN):
        return [group | {"params": parameters}]
    group |= {"betas": SOAP_BETAS, "decoupled": True}
    matrices = [tensor for tensor in parameters if tensor.ndim == 2]
    vectors = [tensor for tensor in parameters if tensor.ndim == 1]
    return [group | {"params": matrices, "optimizer": "soap"}, group | {"params": vectors}]


class _Objective:
    """Cross-entropy on the labeled nodes, plus consistency with sharpened predictions on all nodes."""

    def __init__(self, network: Network, data: TrainingData) -> None:
        self.network = network
        self.data = data
        self.progress = 0.0
        self._moving_average: Tensor | None = None

    def __call__(self) -> Tensor:
        network = self.network
        train = self.data.train
        if isinstance(network, ResGNN):
            # A label returns to its node in two hops, so only nodes with hidden labels give an unbiased loss.
            hidden_count = math.ceil(network.settings["label_dropout"] * len(train))
            train = train.select_nodes(torch.randperm(len(train))[:hidden_count])
            passes = [network.predict_without_labels(self.data.graph, train.node_indices)]
        else:
            passes = [network(self.data.graph) for _ in range(network.pass_count)]
        losses = [logloss(logits[train.node_indices], train.classes, train.weights) for logits in passes]
        loss = torch.stack(losses).mean()
        if not network.settings["consistency"] and not isinstance(network, GraphMix):
            return loss
        consistency_weight = min(2 * self.progress, 1) * network.settings["consistency"]
        # With shape [passes, classes, nodes], the softmax is several times faster.
        probabilities = torch.stack([logits.T for logits in passes]).softmax(dim=1)
        target = self._update_target(probabilities.detach().mean(dim=0))
        if isinstance(network, GraphMix):
            sampled = torch.randint(target.shape[1], train.node_indices.shape, device=target.device)
            groups = [
                (train.node_indices, train.encode_one_hot(len(target)), 1.0),
                (sampled, target.T[sampled], consistency_weight),
            ]
            return loss + network.compute_mixup_loss(self.data.graph, groups)
        return loss + consistency_weight * (probabilities - target).square().sum(dim=1).mean()

    def _update_target(self, probabilities: Tensor) -> Tensor:
        """Add [classes, N] `probabilities` to the moving average, and return the average sharpened."""
        if self._moving_average is not None:
            probabilities = probabilities.lerp(self._moving_average, TARGET_MOMENTUM)
        self._moving_average = probabilities
        squares = probabilities.square()
        return squares / squares.sum(dim=0)
