"""The context: a target's standardized history, from which a network forecasts the whole horizon."""

import numpy as np

from podium.arrays import Array
from podium_forecast.data.nan_statistics import nanmean

CONTEXT = "$context"
"""[origins, targets, steps] The history minus `CONTEXT_CENTER`, over `CONTEXT_SPREAD`. Gaps are NaN."""
CONTEXT_CENTER = "$context_center"
CONTEXT_SPREAD = "$context_spread"
"""Like `CONTEXT_CENTER`, [origins, targets]. Both are NaN for a history without observations."""
CONTEXT_COLUMNS = (CONTEXT, CONTEXT_CENTER, CONTEXT_SPREAD)
MIN_RELATIVE_SPREAD = 1e-9


def standardize_context(history: Array, season: int) -> tuple[Array, Array, Array]:
    """Center each history on the mean of its last cycle, and divide it by its mean absolute deviation.

    Args:
        history: [..., steps] Values, with NaN for gaps.
        season: The season's length in steps.

    Returns:
        The float32 [..., steps] context, and its [...] centers and spreads.
    """
    center = nanmean(history[..., -season:])
    if (is_missing := np.isnan(center)).any():
        center[is_missing] = nanmean(history[is_missing])
    deviations = history - center[..., None]
    spread = np.maximum(nanmean(abs(deviations)), MIN_RELATIVE_SPREAD * abs(center) + np.finfo(float).tiny)
    return (deviations / spread[..., None]).astype(np.float32), center, spread
