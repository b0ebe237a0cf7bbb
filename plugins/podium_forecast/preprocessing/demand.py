"""Enables the feature families for demand where the series suit them."""

import numpy as np

from podium.arrays import sample_by_stride
from podium.formulas import DAY
from podium_forecast.data.series_store import CODE, SeriesStore
from podium_forecast.task import SMOOTHING_METHODS, ForecastTask

MIN_ZERO_FRACTION = 0.05
MAX_NEGATIVE_FRACTION = 0.02
"""Sales have a few negative values, from returns. With more, ratios between series or years are unstable."""
SAMPLE_ROWS = 100_000
MAX_GROUPS = 3
MIN_SERIES_PER_GROUP = 3


def configure_demand(store: SeriesStore, task: ForecastTask) -> SeriesStore:
    """Set the groups and the launch rule, and drop the unsuitable families unless `features` names them.

    Args:
        store: The training observations, with their seasons.
        task: The task.
    """
    config = store.config
    values = np.array([sample_by_stride(store.observations[x.name], SAMPLE_ROWS) for x in config.targets])
    values = values[np.isfinite(values)]
    has_long_steps = config.grid.unit != "second" or config.grid.size >= DAY
    is_proportional = (values < 0).mean() <= MAX_NEGATIVE_FRACTION and all(
        box_cox.power == 1 for box_cox in config.target_transforms
    )
    is_intermittent = has_long_steps and (values == 0).mean() >= MIN_ZERO_FRACTION
    suitability = {
        "intermittency": is_intermittent,
        "promotions": has_long_steps,
        "groups": has_long_steps and is_proportional,
        "last_year": is_proportional and 0 < 4 / 3 * config.steps_per_year <= np.ptp(store.steps) + 1,
        "smoothing": config.grid.unit == "month" or not set(task.models or ()).isdisjoint(SMOOTHING_METHODS),
    }
    families = task.features or [family for family in config.families if suitability.get(family, True)]
    return store.replace_config(
        families=families,
        groups=_select_groups(store) if "groups" in families else [],
        min_launch_run=config.min_flat_run if has_long_steps else 0,
    )


def _select_groups(store: SeriesStore) -> list[str]:
    """Return the categorical attributes that have several series for each value, the finest first."""
    prefix, suffix = CODE.split("{}")
    counts = {
        name.removeprefix(prefix).removesuffix(suffix): codes.max() + 1
        for name, codes in store.attributes.items()
        if name.startswith(prefix)
    }
    names = [name for name, count in counts.items() if 1 <= count <= len(store.names) / MIN_SERIES_PER_GROUP]
    return sorted(names, key=counts.__getitem__, reverse=True)[:MAX_GROUPS]
