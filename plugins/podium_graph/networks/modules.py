"""The network architectures. Each embeds the features, passes messages, and classifies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, cast, override

import torch
from torch import Tensor, nn
from torch.nn import functional

from podium.models import Settings
from podium_deep.dropout import apply_dropout
from podium_graph.networks import layers
from podium_graph.networks.message_passing import FullGraph, GraphBatch

ATTENTION_HEADS = 4
SPARSE_EMBEDDING_STD = 0.03
TAGCN_HOPS = 3
GCNII_THETA = 0.5
DROP_NODE_RATE = 0.5
LABEL_INPUT_GAIN = 4.0
"""Scales the neighbors' class fractions, whose variance is far below that of the standardized features."""


class InputEmbedding(nn.Module):
    """One linear map of the sparse, the dense and, if the setting `structure` is on, the structural features.

    Args:
        graph: The graph, which gives the input widths.
        settings: The network's `width`, `input_dropout` and `structure`.
    """

    def __init__(self, graph: FullGraph, settings: Settings) -> None:
        super().__init__()
        width = settings["width"]
        self.dropout_rate = settings["input_dropout"]
        self.bias = nn.Parameter(torch.zeros(width))
        self.table = None
        if (sparse_features := graph.nodes.sparse_features) is not None:
            self.table = nn.Parameter(torch.randn(sparse_features.shape[1], width) * SPARSE_EMBEDDING_STD)
        sizes = {
            "dense": graph.dense.shape[1],
            "structure": graph.structure.shape[1] if settings["structure"] else 0,
        }
        self.projections = nn.ModuleDict(
            {name: nn.Linear(size, width, bias=False) for name, size in sizes.items() if size}
        )

    def forward(self, batch: GraphBatch) -> Tensor:
        """Return the [N, width] embedding of the nodes in `batch`."""
        terms = [projection(getattr(batch, name)) for name, projection in self.projections.items()]
        if self.table is not None:
            terms.append(batch.embed_sparse_features(self.table, self.dropout_rate * self.training))
        return sum(terms, self.bias)


class Network(nn.Module, ABC):
    """Classifies the node states at one depth or, during the depth search, a learned mix of several.

    Args:
        graph: The training graph.
        class_count: The number of classes.
        depths: The numbers of layers or hops whose states are mixed.
        settings: The training settings, from `select_settings`.
    """

    pass_count = 1
    """Stochastic forward passes in each training step."""

    def __init__(self, graph: FullGraph, class_count: int, depths: Sequence[int], settings: Settings) -> None:
        super().__init__()
        self.depths = depths
        self.settings = settings
        self.width = settings["width"]
        self.class_count = class_count
        self.directions = graph.nodes.edges.directions
        self.embedding = InputEmbedding(graph, settings)
        self.register_buffer("depth_logits", torch.zeros(len(depths)))
        self.build_layers()

    @abstractmethod
    def build_layers(self) -> None:
        """Create the message passing layers and the classifier `head`."""

    @abstractmethod
    def compute_states(self, embedded: Tensor, batch: GraphBatch) -> list[Tensor]:
        """Return the [N, D] states at each of `depths`, from the [N, width] `embedded` nodes of `batch`."""

    def compute_logits(self, states: Tensor, batch: GraphBatch) -> Tensor:
        """Return the [N, classes] logits for the [N, D] `states` of the nodes in `batch`."""
        return self.head(self._apply_dropout(states))

    def forward(self, batch: GraphBatch) -> Tensor:
        """Return the [N, classes] logits of the nodes in `batch`."""
        states = self.compute_states(self.embedding(batch), batch)
        mixed = states[0] if len(states) == 1 else torch.stack(states, dim=2) @ self.depth_logits.softmax(0)
        return self.compute_logits(mixed, batch)

    def _apply_dropout(self, states: Tensor) -> Tensor:
        return apply_dropout(states, self.settings["dropout"], self.training)

    def _stack_layers(self, create_layer: Callable[[int], nn.Module]) -> nn.ModuleList:
        return nn.ModuleList(create_layer(index) for index in range(max(self.depths)))


class ResidualNetwork(Network):
    """A stack of `convolutions` with residual connections."""

    @override
    def compute_states(self, embedded: Tensor, batch: GraphBatch) -> list[Tensor]:
        states = [self.convolutions[0](embedded, batch).relu()]
        for convolution in self.convolutions[1:]:
            states.append(states[-1] + convolution(self._apply_dropout(states[-1]), batch).relu())
        return [states[depth - 1] for depth in self.depths]


class FullyConvolutionalNetwork(ResidualNetwork):
    """The embedding is the first convolution's linear map, and a further convolution is the classifier."""

    @abstractmethod
    def create_convolution(self, out_channels: int, is_hidden: bool) -> nn.Module:
        """Return a convolution from `width` to `out_channels`: a hidden layer if `is_hidden`, or the head."""

    @override
    def build_layers(self) -> None:
        self.convolutions = self._stack_layers(lambda _: self.create_convolution(self.width, is_hidden=True))
        self.convolutions[0].lin = nn.Identity()
        self.head = self.create_convolution(self.class_count, is_hidden=False)

    @override
    def compute_logits(self, states: Tensor, batch: GraphBatch) -> Tensor:
        return self.head(self._apply_dropout(states), batch)


class GCN(FullyConvolutionalNetwork):
    """Graph convolutional network (Kipf and Welling, 2017)."""

    @override
    def create_convolution(self, out_channels: int, is_hidden: bool) -> nn.Module:
        return layers.GCNConv(self.width, out_channels, normalize=False)


class GAT(FullyConvolutionalNetwork):
    """Graph attention network (Veličković et al., 2018)."""

    @override
    def create_convolution(self, out_channels: int, is_hidden: bool) -> nn.Module:
        heads = ATTENTION_HEADS if is_hidden and out_channels % ATTENTION_HEADS == 0 else 1
        rate = self.settings["dropout"] / 2
        return layers.GATConv(self.width, out_channels // heads, heads, dropout=rate, add_self_loops=False)


class _ParallelSum(nn.ModuleList):
    def forward(self, *inputs: Any) -> Tensor:
        first, *others = (layer(*inputs) for layer in self)
        return sum(others, first)


class SAGE(ResidualNetwork):
    """GraphSAGE (Hamilton et al., 2017), with separate weights for each edge direction."""

    @override
    def build_layers(self) -> None:
        self.convolutions = self._stack_layers(
            lambda _: _ParallelSum(
                layers.SAGEConv(self.width, self.width, direction, root_weight=index == 0)
                for index, direction in enumerate(self.directions)
            )
        )
        self.head = nn.Linear(self.width, self.class_count)


class TAGCN(ResidualNetwork):
    """Topology-adaptive graph convolutional network (Du et al., 2017)."""

    @override
    def build_layers(self) -> None:
        self.convolutions = self._stack_layers(
            lambda _: layers.TAGConv(self.width, self.width, TAGCN_HOPS, normalize=False)
        )
        self.head = nn.Linear(self.width, self.class_count)


class APPNP(Network):
    """Predicts from each node alone, then propagates the logits by personalized PageRank."""

    @override
    def build_layers(self) -> None:
        self.head = nn.Linear(self.width, self.class_count)
        self.propagations = nn.ModuleList(
            layers.APPNP(depth, self.settings["restart"], normalize=False) for depth in self.depths
        )

    @override
    def compute_states(self, embedded: Tensor, batch: GraphBatch) -> list[Tensor]:
        logits = self.head(self._apply_dropout(embedded.relu()))
        return [propagation(logits, batch) for propagation in self.propagations]

    @override
    def compute_logits(self, states: Tensor, batch: GraphBatch) -> Tensor:
        return states


class GCNII(Network):
    """A deep GCN with initial residual connections and identity mapping (Chen et al., 2020)."""

    @override
    def build_layers(self) -> None:
        restart = self.settings["restart"]
        self.convolutions = self._stack_layers(
            lambda index: layers.GCN2Conv(self.width, restart, GCNII_THETA, index + 1, normalize=False)
        )
        self.head = nn.Linear(self.width, self.class_count)

    @override
    def compute_states(self, embedded: Tensor, batch: GraphBatch) -> list[Tensor]:
        states = [embedded.relu()]
        for convolution in self.convolutions:
            states.append(convolution(self._apply_dropout(states[-1]), states[0], batch).relu())
        return [states[depth] for depth in self.depths]


class DNA(Network):
    """Each layer attends to all of a neighbor's earlier states (Fey, 2019)."""

    @override
    def build_layers(self) -> None:
        self.convolutions = self._stack_layers(lambda _: layers.DNAConv(self.width, normalize=False))
        self.head = nn.Linear(self.width, self.class_count)

    @override
    def compute_states(self, embedded: Tensor, batch: GraphBatch) -> list[Tensor]:
        states = [self._apply_dropout(embedded.relu())]
        for convolution in self.convolutions:
            states.append(convolution(torch.stack(states, dim=1), batch).relu())
        return [states[depth] for depth in self.depths]


class GRAND(Network):
    """Drops whole nodes, averages all propagation orders, and keeps two such passes consistent.

    Propagation is linear, so it runs on the narrow embedding rather than on the features.
    """

    pass_count = 2

    @override
    def build_layers(self) -> None:
        self.head = nn.Linear(self.width, self.class_count)

    @override
    def compute_states(self, embedded: Tensor, batch: GraphBatch) -> list[Tensor]:
        bias = self.embedding.bias
        states = (embedded - bias) * apply_dropout(
            torch.ones_like(batch.self_loop_weights), DROP_NODE_RATE, self.training
        )
        partial_sums = [states]
        for _ in range(max(self.depths)):
            states = batch.propagate_states(states)
            partial_sums.append(partial_sums[-1] + states)
        return [(partial_sums[depth] / (depth + 1) + bias).relu() for depth in self.depths]


class GraphMix(GCN):
    """A GCN that shares its weights with an MLP, which is trained by manifold mixup."""

    def compute_mixup_loss(self, graph: FullGraph, groups: Sequence[tuple[Tensor, Tensor, float]]) -> Tensor:
        """Return the MLP's scalar cross-entropy on random interpolations of nodes within each group.

        Args:
            graph: The training graph.
            groups: Each is [M] node indices, their [M, classes] target probabilities, and a loss weight.
        """
        embedded = self.embedding(graph)
        batch = cast(GraphBatch, _EdgelessBatch())
        losses = []
        for node_indices, targets, weight in groups:
            states = self.compute_states(embedded[node_indices], batch)[-1]
            permutation = torch.randperm(len(node_indices), device=node_indices.device)
            fraction = float(torch.rand(()))
            logits = self.compute_logits(states.lerp(states[permutation], fraction), batch)
            losses.append(
                weight * functional.cross_entropy(logits, targets.lerp(targets[permutation], fraction))
            )
        return torch.stack(losses).sum()


class _EdgelessBatch:
    """The part of `GraphBatch` that a GCN calls, without edges, which turns the GCN into an MLP."""

    def propagate_states(self, states: Tensor) -> Tensor:
        return states


class ResGNN(Network):
    """A deep network of pre-normalized residual blocks (Li et al., 2020), whose messages carry labels.

    Labels enter only through messages, so a node's own label is never its input, and a new node needs none.

    Attributes:
        labels: [K, classes] one-hot labels that the K known nodes send, with zeros for the other nodes.
    """

    labels: Tensor

    def __init__(self, graph: FullGraph, class_count: int, depths: Sequence[int], settings: Settings) -> None:
        super().__init__(graph, class_count, depths, settings)
        self.register_buffer("labels", torch.zeros(len(graph.nodes), class_count), persistent=False)

    @override
    def build_layers(self) -> None:
        self.label_projection = nn.Linear(self.class_count, self.width, bias=False)
        self.blocks = self._stack_layers(
            lambda _: layers.ResidualBlock(self.width, self.class_count, self.directions)
        )
        self.norms = nn.ModuleList(layers.create_batch_norm(self.width) for _ in self.depths)
        self.head = nn.Linear(self.width, self.class_count)

    @override
    def compute_states(self, embedded: Tensor, batch: GraphBatch) -> list[Tensor]:
        class_fractions = batch.aggregate_neighbors(self.labels, "mean")
        states = [embedded + self.label_projection(LABEL_INPUT_GAIN * class_fractions)]
        for block in self.blocks:
            states.append(states[-1] + self._apply_dropout(block(states[-1], self.labels, batch)))
        return [norm(states[depth]) for norm, depth in zip(self.norms, self.depths, strict=True)]

    def predict_without_labels(self, graph: FullGraph, node_indices: Tensor) -> Tensor:
        """Return the [K, classes] logits for `graph`, with the labels of the [M] `node_indices` hidden."""
        labels = self.labels.index_fill(0, node_indices, 0)
        return torch.func.functional_call(self, {"labels": labels}, (graph,))


NETWORKS: dict[str, type[Network]] = {
    "gcn": GCN,
    "gat": GAT,
    "appnp": APPNP,
    "tagcn": TAGCN,
    "dna": DNA,
    "sage": SAGE,
    "graphmix": GraphMix,
    "grand": GRAND,
    "gcnii": GCNII,
    "resgnn": ResGNN,
}
