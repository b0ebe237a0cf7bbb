"""An MLP whose hidden layers are shared by one or more linear heads."""

import torch
from torch import Tensor, nn

from podium.models import Settings
from podium_ctr.networks.deepfm import FieldEmbedding, build_mlp
from podium_models.preprocessing.scaling import Preprocessor


class HeadNetwork(nn.Module):
    """Two hidden layers over a row's numbers and embedded codes, and a linear head for each output.

    Args:
        preprocessor: Gives the numeric and categorical columns.
        settings: Gives `size`, `hidden` and `masking`.
        head_count: The number of outputs. The first is the score.
    """

    def __init__(self, preprocessor: Preprocessor, settings: Settings, head_count: int = 1) -> None:
        super().__init__()
        self.inputs = FieldEmbedding(preprocessor, settings)
        widths = (settings["hidden"], max(settings["hidden"] // 2, 1))
        self.layers = build_mlp(self.inputs.get_width(), *widths, head_count)

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        """Return the heads' outputs [N, head_count] for `numbers` [N, D] and `codes` [N, C]."""
        return self.layers(self.inputs.flatten_fields(*self.inputs(numbers, codes)))


def compute_head_loss(outputs: Tensor, targets: Tensor, is_binary: Tensor, weight: Tensor) -> Tensor:
    """Return the mean loss over rows and heads.

    Args:
        outputs: Logits or standardized values, [B, K].
        targets: Probabilities or standardized values, [B, K]. NaN adds no loss.
        is_binary: [K], true for the log loss and false for the squared error.
        weight: Row weights, [B].
    """
    filled = targets.nan_to_num()
    log_losses = nn.functional.binary_cross_entropy_with_logits(outputs, filled, reduction="none")
    losses = torch.where(is_binary, log_losses, (outputs - filled).square())
    return (losses * ~targets.isnan() * weight[:, None]).mean()
