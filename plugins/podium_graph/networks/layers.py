"""Message passing layers, which take a `GraphBatch` in place of an edge list.

Those from torch-geometric keep their parameters and `forward`; only the message passing is replaced. The
library compiles a `propagate` for any class that does not define its own, so a mixin would not work.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from podium_deep.dropout import apply_dropout
from podium_graph.data.adjacency import Normalization
from podium_graph.networks.message_passing import GraphBatch

# The import calls torch.jit.script, whose deprecation warning the user cannot act on.
with warnings.catch_warnings(action="ignore", category=FutureWarning):
    from torch_geometric import nn as geometric

MAX_ATTENTION_LOGIT = 10.0
NEIGHBOR_GAIN = 2.0
"""Scales a mean over neighbors, whose variance is lower than that of one node's state."""


def _propagate_states(layer: object, batch: GraphBatch, x: Tensor, **unused: Any) -> Tensor:
    return batch.propagate_states(x)


class GCNConv(geometric.GCNConv):
    """Graph convolution. Construct it with `normalize=False`, since the batch's weights are normalized."""

    propagate = _propagate_states


class APPNP(geometric.APPNP):
    """Personalized PageRank propagation. Construct it with `normalize=False`."""

    propagate = _propagate_states


class GCN2Conv(geometric.GCN2Conv):
    """Graph convolution with initial residual and identity mapping. Construct it with `normalize=False`."""

    propagate = _propagate_states


class TAGConv(geometric.TAGConv):
    """Topology-adaptive graph convolution. Construct it with `normalize=False`."""

    def propagate(self, batch: GraphBatch, x: Tensor, **unused: Any) -> Tensor:
        """Return the [N, D] states `x` after one hop over `batch`, without self-loops."""
        return batch.aggregate_neighbors(x, "symmetric")


class SAGEConv(geometric.SAGEConv):
    """GraphSAGE convolution over the edges of one direction.

    Args:
        in_channels: The input width.
        out_channels: The output width.
        normalization: The mean to aggregate with, one of `Edges.directions`.
        root_weight: Whether to add a linear map of the node's own state.
    """

    def __init__(
        self, in_channels: int, out_channels: int, normalization: Normalization, root_weight: bool
    ) -> None:
        super().__init__(in_channels, out_channels, root_weight=root_weight)
        self.normalization = normalization

    def propagate(self, batch: GraphBatch, x: tuple[Tensor, Tensor], **unused: Any) -> Tensor:
        """Return the [N, D] mean of the source states `x[0]` over each node's neighbors in `batch`."""
        return batch.aggregate_neighbors(x[0], self.normalization)


class GATConv(geometric.GATConv):
    """Graph attention over the neighbors and the node itself. Construct it with `add_self_loops=False`."""

    def edge_updater(
        self, batch: GraphBatch, alpha: tuple[Tensor, Tensor], **unused: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the attention on the edges [E, heads] of `batch` and on the self-loops [N, heads].

        Args:
            batch: The nodes and their edges.
            alpha: Each node's [N, heads] logit terms as a source and as a target.
            **unused: torch-geometric's other arguments.
        """
        source, target = alpha
        self_logits = functional.leaky_relu(source + target, self.negative_slope)
        edge_logits = functional.leaky_relu(
            batch.gather_senders(source) + batch.gather_receivers(target), self.negative_slope
        )
        # Logits are relative to the self-loop's, so that the softmax needs no maximum over the edges.
        odds = (edge_logits - batch.gather_receivers(self_logits)).clamp(max=MAX_ATTENTION_LOGIT).exp()
        self_attention = 1 / (1 + batch.sum_messages(odds))
        return odds * batch.gather_receivers(self_attention), self_attention

    def propagate(
        self, batch: GraphBatch, x: tuple[Tensor, Tensor], alpha: tuple[Tensor, Tensor], **unused: Any
    ) -> Tensor:
        """Return the [N, heads, D] sum of the states `x[0]` over `batch`, weighted by attention `alpha`."""
        edge_attention, self_attention = (apply_dropout(part, self.dropout, self.training) for part in alpha)
        messages = self.message(batch.gather_senders(x[0]), edge_attention)
        sums = batch.sum_messages(messages.reshape(-1, self.heads * self.out_channels))
        return sums.view(-1, self.heads, self.out_channels) + self.message(x[0], self_attention)


class DNAConv(geometric.DNAConv):
    """Dynamic neighborhood aggregation. Construct it with `normalize=False`."""

    def propagate(self, batch: GraphBatch, x: Tensor, **unused: Any) -> Tensor:
        """Return [N, D] states by attention over the [N, layers, D] states `x` of the nodes in `batch`."""
        messages = self.message(
            batch.gather_receivers(x), batch.gather_senders(x), batch.get_edge_weights("symmetric")
        )
        return batch.sum_messages(messages) + self.message(x, x, batch.self_loop_weights)


def create_batch_norm(width: int) -> nn.Module:
    """Return batch normalization of `width` channels. Each batch is the full graph, so it averages few."""
    return nn.BatchNorm1d(width, momentum=0.5)


class ResidualBlock(nn.Module):
    """Batch normalization, a GraphSAGE convolution whose messages include the senders' labels, and ReLU.

    Args:
        width: The width D of the states.
        class_count: The number of classes.
        directions: The means to aggregate with, from `Edges.directions`.
    """

    def __init__(self, width: int, class_count: int, directions: Sequence[Normalization]) -> None:
        super().__init__()
        self.directions = directions
        self.norm = create_batch_norm(width)
        self.root = nn.Linear(width, width)
        self.label_embedding = nn.Linear(class_count, width, bias=False)
        self.neighbors = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in directions)

    def forward(self, states: Tensor, labels: Tensor, batch: GraphBatch) -> Tensor:
        """Return the [N, D] update of the [N, D] `states` in `batch`, given [K, classes] known `labels`."""
        normalized = self.norm(states)
        messages = batch.add_label_embeddings(normalized, labels, self.label_embedding.weight.T)
        update = self.root(normalized)
        for direction, linear in zip(self.directions, self.neighbors, strict=True):
            means = batch.aggregate_neighbors(messages, direction)
            update = update.addmm(means, linear.weight.T, alpha=NEIGHBOR_GAIN)
        return update.relu_()
