"""The report's sections on a task's `quantiles`."""

import numpy as np
import pandas as pd

from podium.arrays import Array, compute_pinball_losses
from podium.examples import Examples
from podium.results import Section

MAX_PLOTTED_ROWS = 80


def build_interval_sections(examples: Examples, rows: Array, quantiles: Array) -> list[Section]:
    """Tabulate the coverage and the pinball loss by level, and plot the widest interval.

    Args:
        examples: Supplies the levels, the truth and the weights.
        rows: [M] example indices.
        quantiles: [M, Q] their out-of-fold quantiles, in the target's units.
    """
    levels = np.array(examples.task.quantiles)
    truth = examples.truth[rows]
    weight = np.ones(len(rows)) if examples.weight is None else examples.weight[rows]
    errors = truth[:, None] - quantiles
    losses = weight @ compute_pinball_losses(errors, levels)
    table = pd.DataFrame(
        {
            "level": levels,
            "fraction at or below": (errors <= 0).mean(axis=0),
            "pinball loss": losses / (weight.sum() or np.nan),
        }
    )
    wql = 2 * losses.mean() / (weight @ np.abs(truth) or np.nan)
    text = (
        f"On {len(rows):,} validation rows, the mean pinball loss is {table['pinball loss'].mean():.4g} "
        f"and the weighted quantile loss is {wql:.4g}."
    )
    if len(levels) == 1:
        return [Section("Quantile coverage", text, table, chapter="Predictions")]
    coverage = np.mean((errors[:, 0] >= 0) & (errors[:, -1] <= 0))
    text += f" The {100 * np.ptp(levels):.4g}% interval contains {coverage:.1%} of them."
    order = np.argsort(quantiles.mean(axis=1))
    plotted = order[np.unique(np.linspace(0, len(order) - 1, MAX_PLOTTED_ROWS).astype(int))]
    lower, upper = (f"q{level:g}" for level in levels[[0, -1]])
    points = pd.DataFrame(
        {
            "rank": np.arange(1, len(plotted) + 1),
            "actual": truth[plotted],
            lower: quantiles[plotted, 0],
            upper: quantiles[plotted, -1],
        }
    )
    caption = "A sample of those rows, in ascending order of their mean quantile."
    return [
        Section("Quantile coverage", text, table, chapter="Predictions"),
        Section("Prediction intervals", caption, points, "line", band=(lower, upper), chapter="Predictions"),
    ]
