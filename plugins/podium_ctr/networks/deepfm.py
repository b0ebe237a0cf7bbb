"""DeepFM and Wide & Deep: networks over a row's own fields."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from podium.models import Settings
from podium_deep.layers import CodeEmbedding, LearnedMissing
from podium_deep.training import Plan
from podium_models.preprocessing.scaling import Preprocessor

INIT_SCALE = 0.03


def build_mlp(*sizes: int) -> nn.Sequential:
    """Return an MLP with SiLU activations and a linear last layer, whose layer widths are `sizes`."""
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


class FieldEmbedding(nn.Module):
    """Imputes missing numbers with learned values, and embeds category codes.

    Args:
        preprocessor: Gives the numeric and categorical columns.
        settings: Gives the embedding `size` and the `masking` rate.
    """

    def __init__(self, preprocessor: Preprocessor, settings: Settings) -> None:
        super().__init__()
        self.number_count = len(preprocessor.number_columns)
        self.code_count = len(preprocessor.code_columns)
        self.size = settings["size"]
        self.imputer = LearnedMissing(self.number_count)
        self.embedding = CodeEmbedding(preprocessor, self.size, settings["masking"], INIT_SCALE)

    def get_width(self, code_count: int | None = None) -> int:
        """Return the width of `flatten_fields` for `code_count` categories, by default all."""
        return 1 + self.number_count + self.size * (self.code_count if code_count is None else code_count)

    def forward(self, numbers: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        """Return numbers [N, 1 + D] and vectors [N, C, size] for `numbers` [N, D] and `codes` [N, C].

        The leading column of ones keeps the first result from being empty.
        """
        ones = numbers.new_ones(numbers.shape[0], 1)
        filled = torch.cat([ones, self.imputer(numbers)], 1) if self.number_count else ones
        return filled, self.embedding(codes) if self.code_count else ones.new_zeros(
            ones.shape[0], 0, self.size
        )

    def flatten_fields(self, numbers: Tensor, vectors: Tensor) -> Tensor:
        """Return `numbers` [N, 1 + D] and `vectors` [N, C, size] as one matrix."""
        return torch.cat([numbers, vectors.flatten(1)], 1) if self.code_count else numbers


class WideLinear(nn.Module):
    """A linear model with one weight for each category code and each number."""

    def __init__(self, preprocessor: Preprocessor, inputs: FieldEmbedding, settings: Settings) -> None:
        super().__init__()
        self.table = CodeEmbedding(preprocessor, 1, settings["masking"], 0.0) if inputs.code_count else None
        self.coefficients = nn.Parameter(torch.zeros(inputs.get_width(code_count=0), 1))

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        """Return scores [N, 1] for imputed `numbers` [N, 1 + D] and `codes` [N, C]."""
        return numbers @ self.coefficients + (self.table(codes).sum(1) if self.table else 0)


class DeepFM(nn.Module):
    """A factorisation machine and an MLP that share their embeddings."""

    def __init__(self, preprocessor: Preprocessor, settings: Settings) -> None:
        super().__init__()
        self.inputs = FieldEmbedding(preprocessor, settings)
        self.wide = WideLinear(preprocessor, self.inputs, settings)
        self.number_vectors = nn.Parameter(
            INIT_SCALE * torch.randn(self.inputs.get_width(code_count=0), settings["size"])
        )
        self.deep = build_mlp(self.inputs.get_width(), settings["hidden"], settings["hidden"] // 2, 1)

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        """Return [N, 4] for `numbers` and `codes`: the score, and its linear, FM and deep terms."""
        numbers, vectors = self.inputs(numbers, codes)
        total = numbers @ self.number_vectors
        squares = numbers.square() @ self.number_vectors.square()
        if self.inputs.code_count:
            total = total + vectors.sum(1)
            squares = squares + vectors.square().sum(1)
        interactions = (total.square() - squares).sum(1, keepdim=True) / 2
        return _concatenate_score_and_parts(
            self.wide(numbers, codes), interactions, self.deep(self.inputs.flatten_fields(numbers, vectors))
        )


class WideDeep(nn.Module):
    """A linear model over all codes and crosses, and an MLP over the uncrossed fields.

    Args:
        preprocessor: Gives the numeric and categorical columns.
        is_cross: Whether each categorical column is a feature cross.
        settings: Gives `size`, `hidden` and `masking`.
    """

    def __init__(self, preprocessor: Preprocessor, is_cross: Sequence[bool], settings: Settings) -> None:
        super().__init__()
        self.inputs = FieldEmbedding(preprocessor, settings)
        self.wide = WideLinear(preprocessor, self.inputs, settings)
        self.register_buffer(
            "uncrossed",
            torch.tensor(
                [index for index, is_crossed in enumerate(is_cross) if not is_crossed], dtype=torch.long
            ),
        )
        self.has_uncrossed = not all(is_cross)
        self.deep = build_mlp(
            self.inputs.get_width(len(self.uncrossed)), settings["hidden"], settings["hidden"] // 2, 1
        )

    def parameter_groups(self, plan: Plan) -> list[dict[str, Any]]:
        """Return optimizer groups. Wide weights have sparse gradients, so they get 3 times `plan.rate`."""
        other_parameters = [*self.inputs.parameters(), *self.deep.parameters()]
        return [{"params": self.wide.parameters(), "rate": 3 * plan.rate}, {"params": other_parameters}]

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        """Return [N, 3] for `numbers` and `codes`: the score, and its wide and deep terms."""
        numbers, vectors = self.inputs(numbers, codes)
        uncrossed = (
            self.inputs.flatten_fields(numbers, vectors.index_select(1, self.uncrossed))
            if self.has_uncrossed
            else numbers
        )
        return _concatenate_score_and_parts(self.wide(numbers, codes), self.deep(uncrossed))


def _concatenate_score_and_parts(*parts: Tensor) -> Tensor:
    """Return the sum of `parts`, then each part. Unlike hidden units, they are comparable across folds."""
    return torch.cat([sum(parts[1:], parts[0]), *parts], 1)
