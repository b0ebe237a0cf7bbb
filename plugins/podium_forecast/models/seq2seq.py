"""Seq2Seq: an LSTM encodes the history, and a second LSTM decodes the horizon from its covariates."""

import numpy as np
import torch
from torch import Tensor, nn

from podium.arrays import Array, sample_by_stride
from podium.models import Data, Settings
from podium_deep.training import to_tensor
from podium_forecast.data.nan_statistics import fill_nan, nanmean
from podium_forecast.features.columns import FUTURE, ORIGIN_SERIES, PAST
from podium_forecast.models.gated import EMBEDDING_WIDTH, FeatureSplitter
from podium_models.preprocessing.scaling import Preprocessor

MAX_Z_SCORE = 5.0


class ChannelScaler(nn.Module):
    """Standardizes each channel, clips it, and replaces NaN with 0.

    Args:
        sample: [origins, steps, channels] Training sequences, which give each channel's center and spread.
    """

    def __init__(self, sample: Array) -> None:
        super().__init__()
        channels = sample_by_stride(sample, 1000).reshape(-1, sample.shape[-1]).T.astype(np.float64)
        center = fill_nan(nanmean(channels), 0)
        spread = 1.25 * nanmean(abs(channels - center[:, None]))
        self.register_buffer("center", to_tensor(center))
        self.register_buffer("spread", to_tensor(np.where(spread > 0, spread, 1)))

    def forward(self, values: Tensor) -> Tensor:
        """Return `values`, [origins, steps, channels], standardized."""
        return ((torch.where(values.isnan(), self.center, values) - self.center) / self.spread).clamp(
            -MAX_Z_SCORE, MAX_Z_SCORE
        )


class EncoderDecoder(nn.Module):
    """Runs the LSTMs once per origin, and joins each example's decoder state to its features.

    Args:
        preprocessor: The fitted preprocessor.
        train: The training examples.
        settings: "width" and "dropout".
    """

    def __init__(self, preprocessor: Preprocessor, train: Data, settings: Settings) -> None:
        super().__init__()
        width = settings["width"]
        state_width = settings["width"] // 2
        sample = train.examples.feed(sample_by_stride(train.rows, 20_000))
        past = sample[PAST]
        future = sample[FUTURE]
        series_count = int(sample[ORIGIN_SERIES].max()) + 1
        self.inputs = FeatureSplitter(preprocessor, train)
        self.series_count = series_count
        self.past_scaler = ChannelScaler(past)
        self.future_scaler = ChannelScaler(future)
        self.series_embedding = nn.Embedding(
            series_count + 1, EMBEDDING_WIDTH, _weight=torch.zeros(series_count + 1, EMBEDDING_WIDTH)
        )
        self.encoder = nn.LSTM(past.shape[-1], state_width)
        self.decoder = nn.LSTM(future.shape[-1] + EMBEDDING_WIDTH, state_width)
        self.head = nn.Sequential(
            nn.Linear(state_width + sum(self.inputs.sizes), width),
            nn.SiLU(),
            nn.Dropout(settings["dropout"]),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, 1),
        )

    def forward(
        self,
        numbers: Tensor,
        codes: Tensor,
        origin: Tensor,
        position: Tensor,
        past: Tensor,
        future: Tensor,
        series: Tensor,
    ) -> Tensor:
        """Compute the scaled forecasts.

        Args:
            numbers: [N, numbers] Preprocessed numeric features.
            codes: [N, codes] Category codes.
            origin: [N] Indices on the first axis of the sequences.
            position: [N] Indices on the step axis of `future`.
            past: [origins, steps, channels] The history.
            future: [origins, horizon, channels] Profiles, phases and covariates.
            series: [origins] Series indices; -1 if unknown.

        Returns:
            [N, 1] Forecasts.
        """
        _, encoder_state = self.encoder(self.past_scaler(past).transpose(0, 1))
        future = self.future_scaler(future).transpose(0, 1)
        # The last embedding stays at zero, for series that training never saw.
        embedding_indices = torch.where(
            (series >= 0) & (series < self.series_count), series, self.series_count
        )
        embeddings = self.series_embedding(embedding_indices).expand(future.shape[0], -1, -1)
        states, _ = self.decoder(torch.cat([future, embeddings], dim=2), encoder_state)
        state = states.flatten(0, 1).index_select(0, position * past.shape[0] + origin)
        return self.head(torch.cat([state, *self.inputs(numbers, codes)], dim=1))
