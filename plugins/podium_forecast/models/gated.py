"""The spatio-temporal gated network: a tower of series and time features gates a tower of the others.

History statistics are nearly equal for all leads of an origin. Without the gate they would dominate the few
inputs that distinguish hours and stations.
"""

import numpy as np
import torch
from torch import Tensor, nn

from podium.models import Data, Settings
from podium_deep.layers import CodeEmbedding, LearnedMissing
from podium_forecast.operator import PLACE_AND_TIME
from podium_models.preprocessing.scaling import Preprocessor

EMBEDDING_WIDTH = 8


class FeatureSplitter(nn.Module):
    """Embeds the preprocessed features, and splits them by the tag `PLACE_AND_TIME`.

    Args:
        preprocessor: The fitted preprocessor.
        data: The training examples, for their features' tags.

    Attributes:
        sizes: The widths of the tagged and the untagged output.
    """

    def __init__(self, preprocessor: Preprocessor, data: Data) -> None:
        super().__init__()
        self.missing = LearnedMissing(len(preprocessor.number_columns))
        # Some codes are masked in training, so that an unseen series has an embedding too.
        self.embedding = CodeEmbedding(preprocessor, EMBEDDING_WIDTH, masking=0.03)
        self.has_codes = bool(len(preprocessor.code_columns))
        columns = np.concatenate(
            [preprocessor.number_columns, preprocessor.code_columns.repeat(EMBEDDING_WIDTH)]
        )
        is_context = np.array([PLACE_AND_TIME in data.features[index].tags for index in columns])
        self.register_buffer("order", torch.from_numpy(np.argsort(~is_context, kind="stable")))
        self.sizes = int(is_context.sum()), int((~is_context).sum())

    def forward(self, numbers: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        """Map [N, numbers] floats and [N, codes] integers to [N, sizes[0]] and [N, sizes[1]]."""
        values = self.missing(numbers)
        if self.has_codes:
            values = torch.cat([values, self.embedding(codes).flatten(1)], dim=1)
        values = values.index_select(1, self.order)
        return values[:, : self.sizes[0]], values[:, self.sizes[0] :]


class GatedModule(nn.Module):
    """The two-tower module.

    Args:
        preprocessor: The fitted preprocessor.
        train: The training examples.
        settings: "width" and "dropout".
    """

    def __init__(self, preprocessor: Preprocessor, train: Data, settings: Settings) -> None:
        super().__init__()
        self.inputs = FeatureSplitter(preprocessor, train)
        context_width, other_width = self.inputs.sizes
        width = settings["width"]
        dropout = settings["dropout"]
        self.context_tower = nn.Sequential(nn.Linear(context_width, width // 2), nn.SiLU())
        self.gate = nn.Sequential(nn.Linear(width // 2, width), nn.Sigmoid())
        self.main_tower = nn.Sequential(
            nn.Linear(other_width, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )
        self.head = nn.Sequential(
            nn.Dropout(dropout),
            nn.Linear(width + width // 2, width // 2),
            nn.SiLU(),
            nn.Linear(width // 2, 1),
        )

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        """Map [N, numbers] floats and [N, codes] integers to [N, 1] scaled forecasts."""
        context, others = self.inputs(numbers, codes)
        context_state = self.context_tower(context)
        return self.head(
            torch.cat([self.main_tower(others) * self.gate(context_state), context_state], dim=1)
        )
