"""A network that forecasts the whole horizon from a long context, and trains on every window of the history.

The examples hold a sample of origins and leads. A window at each step, with all its leads, gives this network
tens of times as many targets for the same work.
"""

import math
from typing import override

import numpy as np
import torch
from torch import Tensor, nn

from podium.arrays import Array
from podium.effort import Effort
from podium.models import Data, Scorer, Settings
from podium_deep.export import export_module
from podium_deep.training import Plan, get_device, to_tensor, train_module, use_seed
from podium_forecast.data.series_store import SERIES
from podium_forecast.examples import ForecastExamples
from podium_forecast.features.columns import SCALE, TARGET
from podium_forecast.features.context import CONTEXT, standardize_context
from podium_forecast.models.context import ContextModel, ContextScorer, ModuleEmitter, build_lead_index
from podium_forecast.models.losses import resolve_forecast_loss
from podium_models.preprocessing.scaling import normalize_weights

MAX_Z_SCORE = 20.0
MAX_EPOCHS = 12
"""Small data gets fewer updates than the setting "steps", or the network would memorize it."""
MAX_RELATIVE_WEIGHT = 20
PREDICTION_BATCH_SIZE = 1024


class ContextModule(nn.Module):
    """The sum of two networks.

    A dense one reads the last two cycles and each cycle's statistics. The other is shared by all phases of
    the season, and reads a phase's values in every cycle.

    Args:
        length: The context's length, a multiple of `season`.
        season: The season's length in steps.
        cycle_count: The number of cycles to forecast.
        settings: "width" and "dropout".
    """

    def __init__(self, length: int, season: int, cycle_count: int, settings: Settings) -> None:
        super().__init__()
        width, phase_width = settings["width"], settings["width"] // 2
        self.length, self.season, self.step_count = length, season, cycle_count * season
        history_cycles = length // season
        self.recent_length = min(2 * season, length)
        self.encoder = nn.Sequential(
            nn.Linear(self.recent_length + 3 * history_cycles, width),
            nn.ReLU(),
            nn.Dropout(settings["dropout"]),
            nn.Linear(width, width),
            nn.ReLU(),
        )
        self.dense_head = nn.Linear(width, self.step_count)
        self.summary = nn.Linear(width, phase_width)
        self.phase_input = nn.Linear(3 * history_cycles, phase_width)
        self.phase_head = nn.Sequential(
            nn.ReLU(), nn.Linear(phase_width, phase_width), nn.ReLU(), nn.Linear(phase_width, cycle_count)
        )
        self.phase_skip = nn.Linear(3 * history_cycles, cycle_count)
        for layer in (self.dense_head, self.phase_head[-1], self.phase_skip):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)
        # Training starts from the mean profile of the latest cycles.
        recent_count = max(history_cycles // 4, 1)
        nn.init.constant_(
            self.phase_skip.weight[:, history_cycles - recent_count : history_cycles], 1 / recent_count
        )

    def forward(self, context: Tensor) -> Tensor:
        """Map [B, length] standardized histories, with NaN for gaps, to [B, step_count] forecasts."""
        cycles = context.reshape(-1, self.length // self.season, self.season)
        is_gap = cycles.isnan()
        cycles = cycles.masked_fill(is_gap, 0).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)
        means = cycles.mean(dim=2, keepdim=True)
        statistics = [means[..., 0], (cycles - means).abs().mean(dim=2), is_gap.float().mean(dim=2)]
        state = self.encoder(torch.cat([cycles.flatten(1)[:, -self.recent_length :], *statistics], dim=1))
        neighbors = (cycles.roll(1, dims=2) + cycles.roll(-1, dims=2)) / 2
        phases = torch.cat([cycles - means, neighbors - cycles, means.expand_as(cycles)], dim=1).transpose(
            1, 2
        )
        hidden = self.phase_input(phases) + self.summary(state)[:, None]
        by_phase = self.phase_head(hidden) + self.phase_skip(phases)
        return by_phase.transpose(1, 2).flatten(1) + self.dense_head(state)


class WindowSampler:
    """Draws training windows from the history. Only the steps that `train` has are used as targets.

    Args:
        train: The fold's training examples.
        step_count: The number of leads in a window.
        power: 1 for an absolute loss, and 2 for a squared one.
        seed: The seed of the draws.

    Attributes:
        window_count: The number of distinct windows.
    """

    def __init__(self, train: Data, step_count: int, power: int, seed: int) -> None:
        examples = train.examples
        assert isinstance(examples, ForecastExamples) and examples.target_panel is not None
        self._panel = panel = examples.target_panel
        self._config = config = examples.config
        self._power = power
        self._rng = np.random.default_rng(seed)
        self._offsets = np.arange(-config.context_length, step_count)
        self._first_step = int(panel.steps.min())
        self._is_train_step = np.zeros(np.ptp(panel.steps) + 1 + step_count, bool)
        self._is_train_step[examples.step[train.rows] - self._first_step] = True

        # The examples' weights imply the cost of a unit error in each target of each series.
        keys = tuple(examples.columns[name][train.rows].astype(np.int64) for name in (TARGET, SERIES))
        totals, scales = np.zeros((2, len(config.targets), len(panel.lengths)))
        np.add.at(totals, keys, normalize_weights(train))
        np.add.at(scales, keys, examples.columns[SCALE][train.rows] ** power)
        self._costs = totals / np.where(scales > 0, scales, np.inf)
        positions = panel.steps - panel.first_steps[panel.series]
        min_history = np.clip(panel.lengths[panel.series] // 4, 1, 4 * max(config.season, 3))
        last_step = examples.step[train.rows].max()
        is_start = (positions >= min_history) & (panel.steps <= last_step)
        self._cells = np.flatnonzero(is_start & self._costs.any(axis=0)[panel.series])
        self.window_count = len(self._cells) * len(config.targets)

    def draw_batch(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return [size, length] contexts, with [size, step_count] targets and their weights."""
        panel, length = self._panel, self._config.context_length
        # The later of two draws favors recent windows of a series.
        first, second = self._rng.choice(self._cells, (2, size))
        cells = np.where(panel.steps[first] > panel.steps[second], first, second)
        targets = self._rng.integers(len(self._config.targets), size=size)
        series = panel.series[cells]
        steps = panel.steps[cells, None] + self._offsets
        values = panel.values[targets[:, None], panel.find_cells(series[:, None], steps)]
        context, center, spread = standardize_context(values[:, :length], self._config.season)
        with np.errstate(over="ignore"):
            future = (values[:, length:] - center[:, None]) / spread[:, None]
        is_target = ~np.isnan(future) & self._is_train_step[steps[:, length:] - self._first_step]
        weight = np.nan_to_num(self._costs[targets, series] * spread**self._power)
        weight = np.minimum(weight / (weight.mean() or 1), MAX_RELATIVE_WEIGHT)
        future = np.where(is_target, future.clip(-MAX_Z_SCORE, MAX_Z_SCORE), 0)
        return to_tensor(context), to_tensor(future), to_tensor(weight[:, None] * is_target)


class ContextNetwork(ContextModel):
    """Trains a `ContextModule`.

    Args:
        train: The fold's training examples.
        settings: "steps", "width", "dropout", "loss", and the fields of `Plan`.
        effort: The deadline, threads and seed.
    """

    def __init__(self, train: Data, settings: Settings, effort: Effort) -> None:
        assert isinstance(train.examples, ForecastExamples)
        config = train.examples.config
        self._effort = effort
        with use_seed(effort):
            cycle_count = math.ceil(config.horizon / config.season)
            self._module = module = ContextModule(config.context_length, config.season, cycle_count, settings)
        self.lead_index = build_lead_index(config, module.step_count)
        power = 2 if resolve_forecast_loss(train.examples, settings) == "l2" else 1
        sampler = WindowSampler(train, module.step_count, power, effort.seed)
        batch_size = settings["batch_size"]

        def compute_loss(indices: Tensor) -> Tensor:
            context, future, weight = sampler.draw_batch(batch_size)
            return ((module(context) - future).abs() ** power * weight).mean()

        step_count = min(settings["steps"], math.ceil(MAX_EPOCHS * sampler.window_count / batch_size))
        plan = Plan.from_settings({**settings, "epochs": 1, "batch_size": 1})
        if step_count:
            train_module(module, compute_loss, step_count, plan, effort)
        module.to(get_device()).eval()

    @override
    def forecast_contexts(self, context: Array) -> Array:
        batches = to_tensor(context.reshape(-1, context.shape[-1])).split(PREDICTION_BATCH_SIZE)
        with use_seed(self._effort), torch.no_grad():
            forecasts = torch.cat([self._module(batch) for batch in batches])
        return forecasts.cpu().numpy().reshape(*context.shape[:2], -1)

    @override
    def export(self) -> Scorer:
        sample = to_tensor(np.zeros((2, self._module.length)))
        module = export_module(self._module, {CONTEXT: sample})
        return ContextScorer(ModuleEmitter(module, self._module.length), self.lead_index)
