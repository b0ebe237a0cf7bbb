"""The PyTorch module of the "realmlp" model."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from podium.models import Data, Settings
from podium_deep.dropout import apply_dropout
from podium_deep.layers import LearnedMissing, OneHotCodes
from podium_deep.training import Plan, compute_flat_cosine
from podium_models.neural.optimizers import assign_optimizers
from podium_models.preprocessing.scaling import Preprocessor, TargetScale

PERIODIC_EMBEDDING_SIZE = 4
NTK_REFERENCE_FAN_IN = 256
"""With the setting "ntk", the fan-in of a layer whose learning rate is the setting "rate"."""
DROPOUT_STAGE_COUNT = 4
"""A scheduled dropout rate is rounded to this many steps, since each rate has its own cached mask."""
MAX_BIAS_ANCHOR_COUNT = 5


class PeriodicEmbedding(nn.Module):
    """Embeds each numeric feature as a linear map of cosines with learned frequencies.

    Args:
        feature_count: The number of features, F.
        frequency_count: Cosines per feature.
        size: The embedding dimension.
        frequency_std: The standard deviation of the initial frequencies, in cycles per scaled unit.
    """

    def __init__(self, feature_count: int, frequency_count: int, size: int, frequency_std: float) -> None:
        super().__init__()
        shape = (feature_count, 1, frequency_count)
        self.frequency = nn.Parameter(2 * math.pi * frequency_std * torch.randn(shape))
        self.phase = nn.Parameter(2 * math.pi * torch.rand(shape))
        weight = torch.empty(feature_count, frequency_count, size).uniform_(-1, 1)
        self.weight = nn.Parameter(weight / math.sqrt(frequency_count))
        self.bias = nn.Parameter(torch.zeros(feature_count, size, 1))

    def forward(self, numbers: Tensor) -> Tensor:
        """Return the embeddings, [N, F * size], of `numbers`, [N, F]."""
        # Rows are the last axis, so that elementwise kernels run over long contiguous vectors.
        columns = numbers.t().contiguous().unsqueeze(1)
        cosines = torch.addcmul(self.phase.transpose(1, 2), self.frequency.transpose(1, 2), columns).cos()
        return (torch.bmm(self.weight.transpose(1, 2), cosines) + self.bias).flatten(0, 1).t()


class RealMLPModule(nn.Module):
    """Dense layers on numbers, their periodic embeddings and encoded categories, each with a learned scale.

    Args:
        preprocessor: Gives the numeric and categorical features.
        train: The training data, which gives the number of outputs and the target's range.
        settings: The settings of `RealMLP`.
    """

    def __init__(self, preprocessor: Preprocessor, train: Data, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.number_count = len(preprocessor.number_columns)
        self.dropout = settings["dropout"]
        self.activation = getattr(functional, settings["activation"])
        self.imputer = LearnedMissing(self.number_count, settings["masking"])
        self.periodic = PeriodicEmbedding(
            self.number_count, settings["waves"], PERIODIC_EMBEDDING_SIZE, settings["frequency"]
        )
        self.categories = OneHotCodes(
            preprocessor, settings["one_hot_levels"], settings["code_size"], settings["code_masking"]
        )
        input_size = (1 + PERIODIC_EMBEDDING_SIZE) * self.number_count + self.categories.width
        sizes = [input_size, *[settings["width"]] * settings["depth"]]
        self.input_scale = nn.Parameter(torch.ones(input_size))
        self.hidden = nn.ModuleList(nn.Linear(*shape) for shape in pairwise(sizes))
        self.nonlinearity = nn.ParameterList(torch.ones(size) for size in sizes[1:])
        self.head = nn.Linear(sizes[-1], train.examples.width)
        nn.init.zeros_(self.head.bias)
        self.output_range = None
        if settings["clip_output"] and train.examples.problem == "regression":
            extremes = np.array([train.y.min(), train.y.max()])
            self.output_range = TargetScale.fit(train).split_targets(extremes, True)[0].tolist()

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        """Return the scores, [N, examples.width], for `numbers`, [N, F], and `codes`, [N, C]."""
        x = self._embed(numbers, codes)
        for index, layer in enumerate(self.hidden):
            x = apply_dropout(self._activate(layer(x), index), self.dropout, self.training)
        scores = self.head(x)
        return scores.clamp(*self.output_range) if self.output_range and not self.training else scores

    def initialize_parameters(self, numbers: Tensor, codes: Tensor) -> None:
        """With the setting "ntk", fit each hidden layer's initial weights to a sample of the inputs.

        Each unit gets a pre-activation variance of 1, and its zero lies in the convex hull of a few rows.

        Args:
            numbers: [N, F].
            codes: [N, C].
        """
        if not self.settings["ntk"]:
            return
        x = self._embed(numbers, codes)
        for index, layer in enumerate(self.hidden):
            deviations = (x @ layer.weight.normal_().t()).std(0, correction=0)
            layer.weight /= torch.where(deviations > 1e-4, deviations, layer.in_features**0.5)[:, None]
            shape = (MAX_BIAS_ANCHOR_COUNT, layer.out_features)
            anchors = (x @ layer.weight.t()).gather(0, torch.randint(len(x), shape, device=x.device))
            mixture = torch.empty_like(anchors).exponential_()
            layer.bias.copy_(-(anchors * mixture).sum(0) / mixture.sum(0))
            x = self._activate(layer(x), index)

    def set_progress(self, progress: float) -> None:
        """On the "coslog4" schedule, lower the dropout rate to zero as `progress` goes from 0.5 to 1."""
        if self.settings.get("schedule") == "coslog4":
            stage = round(DROPOUT_STAGE_COUNT * compute_flat_cosine(progress))
            self.dropout = self.settings["dropout"] * stage / DROPOUT_STAGE_COUNT

    def parameter_groups(self, plan: Plan) -> list[dict[str, Any]]:
        """Return the `parameters` for `train_module`. Only weight matrices and embeddings decay.

        The input scales select features, so they take a multiple of the learning rate of `plan`.
        """
        layers = [*self.hidden, self.head]
        vectors = [*self.periodic.parameters(), self.imputer.fill, *self.nonlinearity]
        vectors += [layer.bias for layer in layers]
        names = assign_optimizers(self.settings["optimizer"], len(self.hidden))
        groups: list[dict[str, Any]] = [
            {"params": [layer.weight], "optimizer": name}
            for layer, name in zip(layers, [*names, "adam"], strict=True)
        ]
        scale_group = {"params": [self.input_scale], "rate": 3 * plan.rate, "decay": 0}
        vector_group = {"params": vectors, "decay": 0}
        if self.settings["ntk"]:
            # Under Adam, dividing a layer's output by sqrt(fan_in) equals dividing its learning rate.
            for group, layer in zip(groups, layers, strict=True):
                factor = math.sqrt(NTK_REFERENCE_FAN_IN / layer.in_features)
                group |= {"rate": plan.rate * factor, "decay": plan.decay / factor}
            factor = math.sqrt(NTK_REFERENCE_FAN_IN)
            scale_group |= {"rate": 6 * factor * plan.rate, "decay": plan.decay / factor}
            vector_group["rate"] = 0.1 * factor * plan.rate
        return [*groups, {"params": list(self.categories.parameters())}, scale_group, vector_group]

    def _embed(self, numbers: Tensor, codes: Tensor) -> Tensor:
        blocks = self.categories(codes)
        if self.number_count:
            imputed = self.imputer(numbers)
            blocks += [imputed, self.periodic(imputed)]
        return torch.cat(blocks, dim=1) * self.input_scale

    def _activate(self, x: Tensor, layer_index: int) -> Tensor:
        activated = self.activation(x)
        if not self.settings["parametric"]:
            return activated
        return torch.addcmul(x, self.nonlinearity[layer_index], activated - x)
