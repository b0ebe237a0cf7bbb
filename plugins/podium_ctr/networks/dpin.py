"""Deep Position-wise Interaction Network: an item tower, a position tower, and a head over both."""

import numpy as np
import torch
from torch import Tensor, nn

from podium.arrays import Array, Rows
from podium.models import Settings
from podium_ctr.behaviour import columns
from podium_ctr.networks.deepfm import FieldEmbedding, build_mlp
from podium_ctr.networks.din import InterestPooling, PackedEvents, compute_attention_weights
from podium_models.preprocessing.scaling import Preprocessor

MAX_POSITIONS = 24
HIDDEN_SIZE = 16


class TransformerBlock(nn.Module):
    """A pre-norm Transformer block with self-attention across positions."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(HIDDEN_SIZE, 3 * HIDDEN_SIZE)
        self.feed_forward = build_mlp(HIDDEN_SIZE, 2 * HIDDEN_SIZE, HIDDEN_SIZE)
        self.attention_norm = nn.LayerNorm(HIDDEN_SIZE)
        self.feed_forward_norm = nn.LayerNorm(HIDDEN_SIZE)

    def forward(self, x: Tensor) -> Tensor:
        """Return the block's output for `x` [N, P, HIDDEN_SIZE], with the same shape."""
        query, key, value = self.project(self.attention_norm(x)).split(HIDDEN_SIZE, 2)
        x = x + (query @ key.transpose(1, 2) / HIDDEN_SIZE**0.5).softmax(2) @ value
        return x + self.feed_forward(self.feed_forward_norm(x))


class PositionTower(nn.Module):
    """Represents each position by its embedding, the request, and the user's clicks at that position.

    Args:
        position_count: P.
        context_width: The width of the request's features.
        click_size: The width of a click's embedding, or 0 without clicks.
    """

    def __init__(self, position_count: int, context_width: int, click_size: int) -> None:
        super().__init__()
        self.vectors = nn.Parameter(0.5 * torch.randn(position_count, HIDDEN_SIZE))
        self.context = nn.Linear(context_width, HIDDEN_SIZE)
        self.block = TransformerBlock()
        if click_size:
            self.unit = build_mlp(click_size + HIDDEN_SIZE, HIDDEN_SIZE, 1)
            self.clicked = nn.Linear(click_size + 1, HIDDEN_SIZE)

    def forward(self, context: Tensor, clicks: Tensor | None, position_mask: Tensor | None) -> Tensor:
        """Return position representations [N, P, HIDDEN_SIZE].

        Args:
            context: The request's features [N, context_width].
            clicks: Click embeddings [N, L, click_size].
            position_mask: [N, L, P], true at the position of each click.
        """
        request = self.context(context)[:, None]
        mixed = self.vectors + request
        if clicks is not None and position_mask is not None:
            scores = self.unit(torch.cat([clicks, request + torch.zeros_like(clicks[:, :, :1])], 2))
            counts = position_mask.float().sum(1)[:, :, None].log1p()
            mixed = mixed + self.clicked(
                torch.cat([compute_attention_weights(scores, position_mask) @ clicks, counts], 2)
            )
        return self.block(mixed)


class DPIN(nn.Module):
    """Scores an item at every position.

    Args:
        preprocessor: Gives the numeric and categorical columns.
        row_positions: The training rows' positions [N].
        is_context: Whether each feature describes the request rather than the item.
        sequences: The training sequence columns, which may be empty.
        settings: Gives `size`, `hidden`, `masking` and `pooling`.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        row_positions: Array,
        is_context: Array,
        sequences: Rows,
        settings: Settings,
    ) -> None:
        super().__init__()
        self.names = list(sequences)
        self.inputs = FieldEmbedding(preprocessor, settings)
        self.interest = InterestPooling(sequences, settings) if sequences else None
        edges = _compute_position_edges(row_positions)
        self.register_buffer("edges", torch.tensor(edges, dtype=torch.float32))
        self.register_buffer("slots", torch.arange(len(edges) + 1))
        context_masks = [
            np.ones(1, bool),
            is_context[preprocessor.number_columns],
            is_context[preprocessor.code_columns].repeat(settings["size"]),
        ]
        self.register_buffer("context", torch.from_numpy(np.flatnonzero(np.concatenate(context_masks))))
        width = self.inputs.get_width() + (self.interest.width if self.interest else 0)
        self.items = build_mlp(width, settings["hidden"], HIDDEN_SIZE + 1)
        click_size = settings["size"] * (columns.POSITIONS in sequences)
        self.positions = PositionTower(len(self.slots), len(self.context), click_size)
        self.bias = nn.Parameter(torch.zeros(len(self.slots)))
        self.head = nn.Sequential(nn.SiLU(), nn.Linear(HIDDEN_SIZE, 1))

    def encode_positions(self, positions: Tensor) -> Tensor:
        """Return `positions` one-hot encoded along a new last axis. NaN is the top position."""
        return (positions.unsqueeze(-1) > self.edges).long().sum(-1, keepdim=True) == self.slots

    def forward(
        self, numbers: Tensor, codes: Tensor, row_positions: Tensor, *sequence_values: Tensor
    ) -> Tensor:
        """Return [N, 1 + P]: the score at `row_positions` [N], and then the score at every position."""
        sequences = dict(zip(self.names, sequence_values, strict=True))
        row = self.inputs.flatten_fields(*self.inputs(numbers, codes))
        context = row.index_select(1, self.context)
        clicks = None
        position_mask = None
        if self.interest:
            row = torch.cat([row, self.interest(sequences)], 1)
        if self.interest and (click_positions := sequences.get(columns.POSITIONS)) is not None:
            events = PackedEvents(sequences[columns.HISTORY])
            clicks = events.unpack_events(
                self.interest.embed_tokens(events.pack_events(sequences[columns.HISTORY]))
            )
            position_mask = self.encode_positions(click_positions) & ~click_positions.isnan()[:, :, None]
        relevance, item = self.items(row).split([1, HIDDEN_SIZE], 1)
        position_scores = (
            self.head(item[:, None] + self.positions(context, clicks, position_mask))[:, :, 0]
            + relevance
            + self.bias
        )
        return torch.cat(
            [(position_scores * self.encode_positions(row_positions)).sum(1, keepdim=True), position_scores],
            1,
        )


def _compute_position_edges(row_positions: Array) -> Array:
    """Return bin edges between the first `MAX_POSITIONS` positions. Later ones share the last bin."""
    positions = np.unique(row_positions[np.isfinite(row_positions)])[:MAX_POSITIONS]
    return (positions[1:] + positions[:-1]) / 2
