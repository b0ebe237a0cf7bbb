"""Detects anomalous seasonal cycles, such as the days of a long holiday."""

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium_forecast.data.nan_statistics import forward_fill, nanmedian
from podium_forecast.data.panel import Panel

NEIGHBORING_CYCLES = 14
SAMPLE_CELLS = 60_000


def find_anomalous_cycles(panel: Panel, season: int, rng: np.random.Generator) -> Array:
    """Find the cycles that the median of their neighbors predicts with an unusually large error.

    Args:
        panel: The transformed targets.
        season: The length of a cycle in steps.
        rng: The source of the sample of cells.

    Returns:
        Cycle indices (`step // season`), ascending.
    """
    cells = rng.choice(len(panel.steps), min(len(panel.steps), SAMPLE_CELLS), replace=False)
    series = panel.series[cells]
    steps = panel.steps[cells]
    offsets = season * np.setdiff1d(np.arange(-NEIGHBORING_CYCLES, NEIGHBORING_CYCLES + 1), 0)
    neighbors = panel.find_cells(series[:, None], steps[:, None] + offsets)
    # Gaps are forward-filled, or a long holiday would set the median wherever normal cycles are held out.
    expected = nanmedian(np.where(neighbors >= 0, forward_fill(panel.values[:, neighbors]), np.nan))
    cell_errors = pd.DataFrame(abs(panel.read_values(series, steps) - expected).T)
    relative_errors = (cell_errors / cell_errors.groupby(series).transform("mean")).mean(axis=1)
    errors = relative_errors.groupby(steps // season).mean().dropna()
    if len(errors) < NEIGHBORING_CYCLES:
        return np.zeros(0, np.int64)
    # The spread is estimated below the median, since a long holiday may fill much of the upper half.
    lower_quartile, median = errors.quantile([0.25, 0.5])
    is_anomalous = errors > max(median + 5 * (median - lower_quartile), 1.5 * median)
    # An anomaly that lasts until the end of the data may be a permanent change.
    return errors.index[is_anomalous & (errors.index < errors.index[~is_anomalous].max())].to_numpy()
