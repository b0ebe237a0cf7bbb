"""The PyTorch module of the "tabm" model."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from podium.models import Data, Settings
from podium_deep.dropout import apply_dropout
from podium_deep.layers import LearnedMissing, OneHotCodes
from podium_deep.training import Plan
from podium_models.neural.optimizers import assign_optimizers
from podium_models.preprocessing.design_matrix import MIN_RAMP_WIDTH
from podium_models.preprocessing.scaling import Preprocessor, TargetScale

MAX_EMBEDDING_COLUMNS = 512
"""On a wide table, the embedding dimension is reduced until all numeric features fit in this width."""


class PiecewiseLinearEmbedding(nn.Module):
    """Embeds each numeric feature as a linear function plus a piecewise-linear one, which starts at zero.

    Args:
        feature_count: The number of features, F.
        bin_count: The linear pieces per feature, between quantiles that `initialize_parameters` sets.
        size: The embedding dimension.
    """

    slopes: Tensor
    intercepts: Tensor

    def __init__(self, feature_count: int, bin_count: int, size: int) -> None:
        super().__init__()
        self.register_buffer("slopes", torch.zeros(feature_count, bin_count, 1))
        self.register_buffer("intercepts", torch.zeros(feature_count, bin_count, 1))
        self.bin_weight = nn.Parameter(torch.zeros(feature_count, size, bin_count))
        self.weight = nn.Parameter(torch.empty(feature_count, size, 1).uniform_(-1, 1) / math.sqrt(size))
        self.bias = nn.Parameter(torch.empty(feature_count, size, 1).uniform_(-1, 1) / math.sqrt(size))

    def initialize_parameters(self, numbers: Tensor) -> None:
        """Set the bins to the quantiles of `numbers`, [N, F]. A bin between equal quantiles is unused."""
        levels = torch.linspace(0, 1, self.slopes.shape[1] + 1, device=numbers.device)
        edges = numbers.nanquantile(levels, dim=0).t().nan_to_num().unsqueeze(2)
        widths = edges.diff(dim=1)
        self.slopes = torch.where(widths > MIN_RAMP_WIDTH, 1 / widths, 0).contiguous()
        self.intercepts = -self.slopes * (edges[:, :-1] + widths / 2)

    def forward(self, numbers: Tensor) -> Tensor:
        """Return the embeddings, [N, F * size], of `numbers`, [N, F], which has no NaN."""
        # Rows are the last axis, so that elementwise kernels run over long contiguous vectors.
        columns = numbers.t().contiguous().unsqueeze(1)
        ramps = torch.addcmul(self.intercepts, self.slopes, columns.detach()).clamp_(-0.5, 0.5)
        linear = torch.addcmul(self.bias, self.weight, columns)
        return (linear + torch.bmm(self.bin_weight, ramps)).flatten(0, 1).t()


class BatchEnsembleLayer(nn.Module):
    """A linear layer whose members share one weight matrix, and each scale its inputs and outputs.

    Args:
        input_scale: Each member's initial input multipliers, [members, 1, input_size].
        output_size: The number of output units.
    """

    def __init__(self, input_scale: Tensor, output_size: int) -> None:
        super().__init__()
        member_count, _, input_size = input_scale.shape
        bound = 1 / math.sqrt(input_size)
        self.weight = nn.Parameter(torch.empty(input_size, output_size).uniform_(-bound, bound))
        self.input_scale = nn.Parameter(input_scale)
        self.output_scale = nn.Parameter(torch.ones(member_count, 1, output_size))
        self.bias = nn.Parameter(torch.empty(output_size).uniform_(-bound, bound).repeat(member_count, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        """Return [members, N, output_size] for `x`: [members, N, input_size], or shared [N, input_size]."""
        if not self.training:
            return (x * self.input_scale) @ self.weight * self.output_scale + self.bias
        # Scaling the weights instead of the activations saves two passes over a batch in each direction.
        weights = self.input_scale.transpose(1, 2) * self.weight * self.output_scale
        return torch.baddbmm(self.bias, x.expand(len(weights), -1, -1), weights)


class TabMModule(nn.Module):
    """An ensemble of ReLU networks that share their embeddings and weight matrices.

    Args:
        preprocessor: Gives the numeric and categorical features.
        train: The training data, which gives the number of outputs and the class frequencies.
        settings: The settings of `TabM`.
    """

    def __init__(self, preprocessor: Preprocessor, train: Data, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.number_count = len(preprocessor.number_columns)
        self.is_regression = train.examples.problem == "regression"
        self.is_multiclass = train.examples.width > 1
        member_count, width = settings["members"], settings["width"]
        size = min(settings["embedding_size"], max(1, MAX_EMBEDDING_COLUMNS // max(self.number_count, 1)))
        self.imputer = LearnedMissing(self.number_count, settings["masking"])
        self.piecewise = PiecewiseLinearEmbedding(self.number_count, settings["ramps"], size)
        self.categories = OneHotCodes(
            preprocessor, settings["one_hot_levels"], settings["code_size"], settings["code_masking"]
        )
        # Members differ at first only by their random input multipliers, one for each numeric feature.
        numeric_scale = torch.randn(member_count, 1, self.number_count).repeat_interleave(size, dim=2)
        first_scale = torch.cat([torch.randn(member_count, 1, self.categories.width), numeric_scale], dim=2)
        scales = [first_scale, *(torch.ones(member_count, 1, width) for _ in range(settings["depth"] - 1))]
        self.hidden = nn.ModuleList(BatchEnsembleLayer(scale, width) for scale in scales)
        head_weight = torch.empty(member_count, width, train.examples.width).uniform_(-1, 1)
        self.head_weight = nn.Parameter(head_weight / math.sqrt(width))
        self.head_bias = nn.Parameter(torch.zeros(member_count, 1, train.examples.width))
        self.register_buffer("prior", torch.tensor(TargetScale.fit(train).centre, dtype=torch.float32))

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        """Return the mean scores, [N, examples.width], for `numbers`, [N, F], and `codes`, [N, C].

        In training mode, return each member's scores, [members, N, examples.width].
        """
        blocks = self.categories(codes)
        if self.number_count:
            blocks.append(self.piecewise(self.imputer(numbers)))
        x = torch.cat(blocks, dim=1).contiguous()
        for layer in self.hidden:
            x = apply_dropout(layer(x).relu_(), self.settings["dropout"], self.training)
        scores = x @ self.head_weight + self.head_bias
        if self.training:
            return scores
        return scores.mean(0) if self.is_regression else self._average_probabilities(scores)

    def initialize_parameters(self, numbers: Tensor, codes: Tensor) -> None:
        """Fit the bins to a sample of the inputs: `numbers`, [N, F], and `codes`, [N, C]."""
        if self.number_count:
            self.piecewise.initialize_parameters(numbers)

    def parameter_groups(self, plan: Plan) -> list[dict[str, Any]]:
        """Return the `parameters` for `train_module`. Biases and the members' multipliers do not decay."""
        names = assign_optimizers(self.settings["optimizer"], len(self.hidden))
        embeddings = [self.piecewise.bin_weight, *self.categories.parameters()]
        vectors = [self.piecewise.weight, self.piecewise.bias, self.imputer.fill, self.head_bias]
        for layer in self.hidden:
            vectors += [layer.input_scale, layer.output_scale, layer.bias]
        return [
            {"params": [*embeddings, self.head_weight]},
            *(
                {"params": [layer.weight], "optimizer": name}
                for layer, name in zip(self.hidden, names, strict=True)
            ),
            {"params": vectors, "decay": 0},
        ]

    def _average_probabilities(self, scores: Tensor) -> Tensor:
        """Return the logits of the members' mean probabilities. Like `scores`, they exclude the prior."""
        logits = scores + self.prior
        if self.is_multiclass:
            return logits.log_softmax(2).logsumexp(0) - self.prior
        pooled = torch.cat([logits, logits * 0], dim=2).log_softmax(2).logsumexp(0)
        return pooled[:, :1] - pooled[:, 1:] - self.prior
