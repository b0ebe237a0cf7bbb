"""Decides by backtests of a linear model whether to down-weight anomalous cycles, and to mask them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.results import Section
from podium_forecast.backtest import compute_backtest_error
from podium_forecast.data.series_store import SeriesStore
from podium_forecast.examples import ForecastExamples

ANOMALY_WEIGHT = 0.05
MAX_ERROR_RATIO = 0.99
"""A treatment is selected only if its backtest error is below this fraction of the simpler one's."""


@dataclass(frozen=True)
class Denoising:
    """The selected treatment of the anomalous cycles.

    Attributes:
        downweighted_cycles: The cycles whose examples get `ANOMALY_WEIGHT`.
        masked_cycles: The cycles to mask in the history of later origins.
        sections: The report's account of the backtests.
    """

    downweighted_cycles: list[int]
    masked_cycles: list[int]
    sections: list[Section]


def select_denoising(
    store: SeriesStore,
    cycles: Array,
    denoise: bool | None,
    build_examples: Callable[[SeriesStore], ForecastExamples],
    rng: np.random.Generator,
) -> Denoising:
    """Backtest three treatments of the anomalous cycles, which always count in the score.

    Args:
        store: The training observations.
        cycles: The indices of the anomalous cycles.
        denoise: The task's key, which overrides the backtests unless it is None.
        build_examples: Builds a small sample of examples from a store.
        rng: Passed to the validator.
    """
    if denoise is False or not len(cycles):
        return Denoising([], [], [])
    indices = cycles.tolist()
    unchanged = build_examples(store)
    masked = build_examples(store.replace_config(anomalous_cycles=indices))
    unchanged_error = compute_backtest_error(unchanged, rng)
    downweighted_error = compute_backtest_error(downweight_cycles(unchanged, indices), rng)
    masked_error = compute_backtest_error(downweight_cycles(masked, indices), rng)
    should_downweight = denoise or min(downweighted_error, masked_error) < MAX_ERROR_RATIO * unchanged_error
    should_mask = should_downweight and masked_error < MAX_ERROR_RATIO * downweighted_error
    treatment = "masked" if should_mask else "down-weighted" if should_downweight else "unchanged"
    text = (
        f"A linear model's backtest error is {unchanged_error:.4g} with these cycles unchanged, "
        f"{downweighted_error:.4g} with them down-weighted, and {masked_error:.4g} with them also masked in "
        f"later origins' history. They are {treatment}."
    )
    config = store.config
    table = pd.DataFrame({"Cycle starting": config.to_dates(config.grid.to_times(cycles * config.season))})
    section = Section("Abnormal periods", text, table)
    return Denoising(indices if should_downweight else [], indices if should_mask else [], [section])


def downweight_cycles(examples: ForecastExamples, cycles: list[int]) -> ForecastExamples:
    """Return `examples` with `ANOMALY_WEIGHT` as a factor in the fit weights of the steps in `cycles`."""
    assert examples.fit_weight is not None
    is_anomalous = np.isin(examples.step // examples.config.season, cycles)
    weight = examples.fit_weight * np.where(is_anomalous, ANOMALY_WEIGHT, 1)
    return replace(examples, fit_weight=weight / weight.mean(), downweighted_cycles=tuple(cycles))
