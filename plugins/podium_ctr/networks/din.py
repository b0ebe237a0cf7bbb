"""Deep Interest Network: attention over a user's clicks, by similarity to the candidate and by distance."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from podium.arrays import Rows
from podium.models import Settings
from podium_ctr.behaviour import columns
from podium_ctr.networks.deepfm import FieldEmbedding, build_mlp
from podium_models.preprocessing.scaling import Preprocessor

ATTENTION_WIDTHS = (32, 16)
MASKED_SCORE = -1e4


class Dice(nn.Module):
    """The Dice activation: a PReLU with a sigmoid gate on the batch-normalised input of `size` units."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.slope = nn.Parameter(torch.zeros(size))
        self.norm = nn.BatchNorm1d(size, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        """Return the activation of `x` [N, size]."""
        gate = self.norm(x).sigmoid()
        return x * (gate + (1 - gate) * self.slope)


def compute_attention_weights(scores: Tensor, present: Tensor) -> Tensor:
    """Return softmax weights [N, H, L] for `scores` [N, L, H], with zeros where `present` is false."""
    return (torch.where(present, scores, MASKED_SCORE).softmax(1) * present).transpose(1, 2)


class PackedEvents:
    """The E events of `history` [N, L, T] as a flat list, which avoids computing on padding."""

    def __init__(self, history: Tensor) -> None:
        self.present = history.float().sum(2, keepdim=True) > 0
        self.row_count = history.shape[0]
        self.length = history.shape[1]
        # Each row's first slot is always listed, so that the list is never empty.
        is_first = torch.arange(self.length, device=history.device) == 0
        self.indices = (self.present[:, :, 0] | is_first).flatten().nonzero()[:, 0]
        self.rows = self.indices // self.length

    def pack_events(self, values: Tensor) -> Tensor:
        """Return `values` [N, L, D] as [E, D]."""
        return values.flatten(0, 1).index_select(0, self.indices)

    def unpack_events(self, values: Tensor) -> Tensor:
        """Return `values` [E, D] as [N, L, D], with zeros in the padding."""
        padded = values.new_zeros(self.row_count * self.length, values.shape[1]).index_put(
            (self.indices,), values
        )
        return padded.view(self.row_count, self.length, values.shape[1])


class InterestPooling(nn.Module):
    """Pools a user's clicks for one candidate.

    The local activation unit scores a click k for the candidate q from [q, k, q - k, q * k] and their
    relations. With coordinates, two more units score the click's proximity to the request and to the
    candidate. They also read the relations, so that age and similarity modulate distance.

    Args:
        sequences: The training columns of `podium_ctr.behaviour.columns`, which give the shapes.
        settings: Gives the embedding `size` and the `pooling`.
    """

    def __init__(self, sequences: Rows, settings: Settings) -> None:
        super().__init__()
        pooling = settings.get("pooling", "attention")
        size = settings["size"]
        self.token_count = 1 + max(
            int(sequences[name].max()) for name in (columns.HISTORY, columns.CANDIDATE)
        )
        self.table = nn.Parameter(0.1 * torch.randn(self.token_count, size))
        relations = sequences[columns.RELATIONS].shape[-1] if columns.RELATIONS in sequences else 0
        reference_count, proximity_width = (
            sequences[columns.PLACES].shape[-2:] if columns.PLACES in sequences else (0, 0)
        )
        widths = [4 * size + relations, *[size + relations + proximity_width] * reference_count]
        self.units = nn.ModuleList(
            build_mlp(width, *ATTENTION_WIDTHS, 1) for width in widths if pooling != "mean"
        )
        self.width = size + (len(self.units) or 1) * (
            2 * size + relations + reference_count * proximity_width
        )

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Return [N, size] for `tokens` [N, T]: the sum of their vectors over the root of their count."""
        tokens = torch.where(tokens < self.token_count, tokens, 0).long()
        is_used = (tokens > 0).float()
        weights = is_used / is_used.sum(1, keepdim=True).clamp(min=1).sqrt()
        vectors = self.table.index_select(0, tokens.flatten()).view(-1, tokens.shape[1], self.table.shape[1])
        return (weights[:, :, None] * vectors).sum(1)

    def forward(self, sequences: Mapping[str, Tensor]) -> Tensor:
        """Return the candidate's embedding and the pooled clicks, [N, width], for a batch of `sequences`."""
        events = PackedEvents(sequences[columns.HISTORY])
        candidate = self.embed_tokens(sequences[columns.CANDIDATE])
        clicks = self.embed_tokens(events.pack_events(sequences[columns.HISTORY]))
        query = candidate.index_select(0, events.rows)
        match = query * clicks
        relations = (
            [events.pack_events(sequences[columns.RELATIONS])] if columns.RELATIONS in sequences else []
        )
        proximities = [
            events.pack_events(sequences[columns.PLACES][:, :, index])
            for index in (0, 1)
            if columns.PLACES in sequences
        ]
        unit_inputs = [
            [query, clicks, query - clicks, match],
            *([match, proximity] for proximity in proximities),
        ]
        scores = [
            unit(torch.cat(unit_input + relations, 1))
            for unit, unit_input in zip(self.units, unit_inputs, strict=False)
        ]
        weights = compute_attention_weights(
            events.unpack_events(torch.cat(scores, 1)) if scores else events.present.float(), events.present
        )
        pooled = weights @ events.unpack_events(torch.cat([clicks, match, *relations, *proximities], 1))
        return torch.cat([candidate, pooled.flatten(1)], 1)

    def compute_hidden_factors(self, interest: Tensor) -> Tensor:
        """Return the columns of `interest` [N, width] that have the same meaning in every fold.

        They are the dot product of the candidate and the pooled clicks, and the pooled relations and
        proximities, each averaged over the attention units. An embedding's own axes depend on the seed.
        """
        size = self.table.shape[1]
        pooled = torch.stack(interest[:, size:].chunk(len(self.units) or 1, 1)).mean(0)
        return torch.cat([pooled[:, size : 2 * size].sum(1, keepdim=True), pooled[:, 2 * size :]], 1)


class DIN(nn.Module):
    """An MLP over the row's fields and the pooled clicks.

    Args:
        preprocessor: Gives the numeric and categorical columns.
        sequences: The training sequence columns, in the order in which `forward` takes them.
        settings: Gives `size`, `hidden`, `masking` and `pooling`.
    """

    def __init__(self, preprocessor: Preprocessor, sequences: Rows, settings: Settings) -> None:
        super().__init__()
        self.names = list(sequences)
        self.inputs = FieldEmbedding(preprocessor, settings)
        self.interest = InterestPooling(sequences, settings)
        first = settings["hidden"]
        second = settings["hidden"] // 2
        self.head = nn.Sequential(
            nn.Linear(self.inputs.get_width() + self.interest.width, first),
            Dice(first),
            nn.Linear(first, second),
            Dice(second),
            nn.Linear(second, 1),
        )

    def forward(self, numbers: Tensor, codes: Tensor, *sequences: Tensor) -> Tensor:
        """Return scores [N, 1] for `numbers` [N, D], `codes` [N, C] and the `sequences`.

        In eval mode, the hidden factors follow as further columns.
        """
        interest = self.interest(dict(zip(self.names, sequences, strict=True)))
        scores = self.head(torch.cat([self.inputs.flatten_fields(*self.inputs(numbers, codes)), interest], 1))
        if self.training:
            return scores
        return torch.cat([scores, self.interest.compute_hidden_factors(interest)], 1)
