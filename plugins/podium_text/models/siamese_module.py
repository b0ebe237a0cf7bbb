"""The PyTorch modules of the "twin" model."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor, nn

from podium.arrays import Array
from podium.models import Data, Settings
from podium_deep.layers import CodeEmbedding, LearnedMissing
from podium_deep.network import Network
from podium_deep.training import to_tensor
from podium_models.losses import build_target_matrix
from podium_models.preprocessing.scaling import Preprocessor
from podium_text.text_columns import SEQUENCE_COLUMNS
from podium_text.tokenization.term_arrays import divide_safely

CODE_EMBEDDING_SIZE = 6
MAX_READOUT_ROWS = 3000
UNKNOWN_WORD_ID = 1
POOL_COUNT = 3
"""`PairEncoder` pools over all words, over the shared words, and over the unshared words."""


class PairEncoder(nn.Module):
    """Encodes both texts with one convolution, and compares them symmetrically.

    Args:
        table: [word ids, word_size] the initial word embeddings.
        settings: Supplies "word_masking" and "filters".
    """

    def __init__(self, table: Array, settings: Settings) -> None:
        super().__init__()
        filter_count = settings["filters"]
        self.masking_rate = settings["word_masking"]
        self.word_embeddings = nn.Parameter(torch.from_numpy(table) + 0.02 * torch.randn(table.shape))
        self.convolution = nn.Linear(3 * (table.shape[1] + 2), filter_count)
        self.comparisons = nn.ModuleList(nn.Linear(2 * filter_count, filter_count) for _ in range(POOL_COUNT))

    def forward(self, ids: Tensor, idf: Tensor, matches: Tensor) -> list[Tensor]:
        """Return `POOL_COUNT` tensors [N, filters] from the `SEQUENCE_COLUMNS`, each [N, 2, words]."""
        word_mask = (ids > 0).float()
        if self.training:
            ids = ids.masked_fill(torch.rand_like(word_mask) < self.masking_rate, UNKNOWN_WORD_ID)
        word_features = torch.stack([idf / 8, matches - 0.5], dim=3)
        embeddings = nn.functional.embedding(ids, self.word_embeddings)
        words = torch.cat([embeddings, word_features], dim=3) * word_mask.unsqueeze(3)
        padding = torch.zeros_like(words[:, :, :1])
        padded = torch.cat([padding, words, padding], dim=2)
        encoded = self.convolution(torch.cat([padded[:, :, :-2], words, padded[:, :, 2:]], dim=3)).relu()
        pool_masks = torch.stack([word_mask, matches, word_mask - matches], dim=2)
        pooled = (pool_masks * (pool_masks.sum(dim=3, keepdim=True) + 1).rsqrt()) @ encoded
        first = pooled[:, 0]
        second = pooled[:, 1]
        symmetric = torch.cat([first + second, (first - second).abs()], dim=2)
        return [layer(symmetric[:, index]).relu() for index, layer in enumerate(self.comparisons)]


class SiameseModule(nn.Module):
    """Combines each pair's encoding with the features in one hidden layer.

    Args:
        preprocessor: Describes the numeric and the categorical features.
        tables: The initial word embeddings of each pair.
        output_count: The number of scores.
        settings: The model's settings.

    Attributes:
        block_sizes: The sizes of the blocks of units that feed the hidden layer.
        readout: Maps those units to the outputs that follow the scores. See `fit_readout`.
    """

    def __init__(
        self, preprocessor: Preprocessor, tables: Sequence[Array], output_count: int, settings: Settings
    ) -> None:
        super().__init__()
        width = settings["width"]
        self.number_count = len(preprocessor.number_columns)
        self.code_count = len(preprocessor.code_columns)
        feature_size = self.number_count + CODE_EMBEDDING_SIZE * self.code_count
        self.dropout = settings["dropout"]
        self.imputer = LearnedMissing(self.number_count)
        self.code_embedding = CodeEmbedding(preprocessor, CODE_EMBEDDING_SIZE, 0.1)
        self.pair_encoders = nn.ModuleList(PairEncoder(table, settings) for table in tables)
        self.feature_layer = nn.Linear(feature_size, width) if feature_size else None
        self.block_sizes = [settings["filters"]] * (POOL_COUNT * len(tables)) + [width] * bool(feature_size)
        self.hidden_layer = nn.Linear(sum(self.block_sizes), width)
        self.head = nn.Linear(width, output_count)
        self.readout = nn.Identity()

    def forward(self, numbers: Tensor, codes: Tensor, *sequences: Tensor) -> Tensor:
        """Return the scores followed by the readout, [N, outputs].

        Args:
            numbers: [N, number_count] scaled features.
            codes: [N, code_count] category codes.
            *sequences: The `SEQUENCE_COLUMNS` of each pair in turn.
        """
        blocks = []
        stride = len(SEQUENCE_COLUMNS)
        for index, encoder in enumerate(self.pair_encoders):
            blocks += encoder(*sequences[index * stride : (index + 1) * stride])
        if self.feature_layer is not None:
            inputs = [self.imputer(numbers)] if self.number_count else []
            inputs += [self.code_embedding(codes).flatten(1)] if self.code_count else []
            blocks.append(nn.functional.silu(self.feature_layer(torch.cat(inputs, dim=1))))
        units = torch.cat(blocks, dim=1)
        hidden = nn.functional.silu(
            self.hidden_layer(nn.functional.dropout(units, self.dropout, self.training))
        )
        return torch.cat([self.head(hidden), self.readout(units)], dim=1)


def fit_readout(network: Network, train: Data) -> None:
    """Replace each block of hidden units in the output by its ridge estimate of the standardized target.

    Hidden units are not comparable between folds, so a stacked model could not use them directly.

    Args:
        network: A trained `SiameseModule`, which is changed in place.
        train: Its training rows.
    """
    sample = train.take(slice(None, None, len(train.y) // MAX_READOUT_ROWS + 1))
    units = network.predict(sample)[:, train.examples.width :]
    targets = build_target_matrix(sample)
    targets = divide_safely(targets - targets.mean(axis=0), targets.std(axis=0))
    center = units.mean(axis=0)
    blocks = np.split(units - center, np.cumsum(network.module.block_sizes)[:-1], axis=1)
    weights = block_diag(*(np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ targets) for x in blocks))
    # On the meta device, creating a layer draws no random numbers.
    readout = nn.Linear(*weights.shape, device="meta")
    readout.weight = nn.Parameter(to_tensor(weights.T))
    readout.bias = nn.Parameter(to_tensor(-center @ weights))
    network.module.readout = readout
