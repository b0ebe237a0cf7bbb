"""Input layers for the numbers and codes that a `Preprocessor` gives."""

import numpy as np
import torch
from torch import Tensor, nn

from podium_models.preprocessing.scaling import Preprocessor


class LearnedMissing(nn.Module):
    """Imputes each numeric feature with a learned value.

    Args:
        count: The number of features, F.
        masking: The fraction of known values that are also replaced in training.
    """

    def __init__(self, count: int, masking: float = 0.0) -> None:
        super().__init__()
        self.masking = masking
        self.fill = nn.Parameter(torch.zeros(count))

    def forward(self, numbers: Tensor) -> Tensor:
        """Return `numbers`, [N, F], with NaN replaced."""
        is_missing = numbers.isnan()
        if self.training and self.masking:
            is_missing |= torch.rand_like(numbers) < self.masking
        return torch.where(is_missing, self.fill, numbers)


class OneHotCodes(nn.Module):
    """Encodes categorical features with few levels as one-hot columns, and embeds the others.

    Args:
        preprocessor: Gives each feature's levels.
        max_levels: Features with more levels, not counting the unseen code, are embedded.
        size: The embedding dimension.
        masking: The fraction of embedded codes that are replaced by the unseen code in training.

    Attributes:
        width: The number of output columns.
    """

    def __init__(self, preprocessor: Preprocessor, max_levels: int, size: int, masking: float) -> None:
        super().__init__()
        is_one_hot = preprocessor.sizes <= (max_levels + 1 if max_levels else 0)
        column_by_row = np.repeat(np.arange(len(is_one_hot)), preprocessor.sizes)
        values = np.flatnonzero(is_one_hot[column_by_row])
        self.one_hot_width = len(values)
        self.width = len(values) + size * int((~is_one_hot).sum())
        self.embedding = CodeEmbedding(preprocessor, size, masking)
        self.embedding.unseen = self.embedding.unseen[~is_one_hot]
        self.register_buffer("embedded_columns", torch.from_numpy(np.flatnonzero(~is_one_hot)))
        self.register_buffer("one_hot_columns", torch.from_numpy(column_by_row[values]))
        self.register_buffer("one_hot_values", torch.from_numpy(values))

    def forward(self, codes: Tensor) -> list[Tensor]:
        """Return blocks of columns, [N, width] in all, for `codes`, int64 [N, C]. No block is empty."""
        blocks = []
        if self.one_hot_width:
            blocks.append((codes.index_select(1, self.one_hot_columns) == self.one_hot_values).float())
        if self.width > self.one_hot_width:
            blocks.append(self.embedding(codes.index_select(1, self.embedded_columns)).flatten(1))
        return blocks


class CodeEmbedding(nn.Module):
    """Embeds every categorical feature in one shared table.

    Args:
        preprocessor: Gives each feature's rows of the table.
        size: The embedding dimension.
        masking: The fraction of codes that are replaced by their feature's unseen code in training.
        init_range: Embeddings start uniform in [-init_range, init_range].
    """

    def __init__(
        self, preprocessor: Preprocessor, size: int, masking: float = 0.0, init_range: float = 0.1
    ) -> None:
        super().__init__()
        self.masking = masking
        self.table = nn.Parameter(
            torch.empty(preprocessor.embedding_row_count, size).uniform_(-init_range, init_range)
        )
        self.register_buffer("unseen", torch.from_numpy(np.cumsum(preprocessor.sizes) - preprocessor.sizes))

    def forward(self, codes: Tensor) -> Tensor:
        """Return the embeddings, [N, C, size], of `codes`, int64 [N, C]."""
        if self.training and self.masking:
            is_masked = torch.rand(codes.shape, device=codes.device) < self.masking
            codes = torch.where(is_masked, self.unseen, codes)
        return nn.functional.embedding(codes, self.table)
