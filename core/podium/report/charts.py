"""Template filters for tables and SVG charts. A plotting library would take a second of the time budget."""

from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
import pandas as pd

from podium.arrays import Array, sample_by_stride

WIDTH = 520
HEIGHT = 200
MAX_POINTS = 1000
STRIP_HEIGHT = 26


@dataclass(frozen=True)
class Plot:
    """The coordinates of a chart, in pixels from its top left corner.

    Attributes:
        series: The (x, y) points of each series, by name.
        x_ticks: The (x, label) pairs of the horizontal axis.
        y_ticks: The (y, label) pairs of the vertical axis.
        band: The (x, y) corners of the shaded area, or [].
        width: The width of the plot area.
        height: The height of the plot area.
    """

    series: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    band: list[tuple[float, float]]
    width: int = WIDTH
    height: int = HEIGHT


@dataclass(frozen=True)
class StripPlot:
    """The coordinates of a chart with a horizontal strip of points for each label, in pixels.

    Attributes:
        points: Each point's (x, y, shade). The shade is a percentage, or None.
        x_ticks: The (x, label) pairs of the horizontal axis.
        y_ticks: The (y, label) pair of each strip.
        height: The height of the plot area.
        width: The width of the plot area.
    """

    points: list[tuple[float, float, int | None]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    height: int
    width: int = WIDTH


def format_cell(value: object) -> str:
    """Return `value` as the text of a table cell: 4 or more digits for a float, and "" if missing."""
    if value is None or value is pd.NA or (isinstance(value, Real) and np.isnan(float(value))):
        return ""
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, Integral):
        return f"{value:,}"
    if isinstance(value, pd.Timestamp):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, Real) and 1000 <= abs(float(value)) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}" if isinstance(value, Real) else str(value)


def compute_bar_widths(table: pd.DataFrame) -> list[float]:
    """Return each value in the last column of `table` as a percentage of the largest."""
    sizes = np.nan_to_num(pd.to_numeric(table.iloc[:, -1], errors="coerce").to_numpy(float), posinf=0).clip(0)
    return (100 * sizes / max(sizes.max(initial=0), 1e-300)).round(1).tolist()


def build_plot(table: pd.DataFrame, band: tuple[str, str] | None = None) -> Plot:
    """Plot the numeric columns of a table against its first column, which may hold labels or times.

    Args:
        table: The data.
        band: Two columns to draw as the edges of an area, and not as series.
    """
    table = sample_by_stride(table, MAX_POINTS)
    first = table.iloc[:, 0]
    values = table.iloc[:, 1:].select_dtypes("number").astype(float)
    is_numeric = pd.api.types.is_numeric_dtype(first)
    xs, x_ticks = _scale_to_pixels(
        first.to_numpy(float) if is_numeric else np.arange(float(len(first))), WIDTH
    )
    if not is_numeric:
        x_ticks = [
            (float(xs[index]), format_cell(first.iloc[index])[:16])
            for index in np.unique(np.linspace(0, len(xs) - 1, 4).astype(int))
        ]
    ys, y_ticks = _scale_to_pixels(values.to_numpy(), HEIGHT)
    series = {
        str(name): [(x, HEIGHT - y) for x, y in zip(xs, column, strict=True) if np.isfinite(x + y)]
        for name, column in zip(values, ys.T, strict=True)
    }
    corners = series.pop(band[0]) + series.pop(band[1])[::-1] if band else []
    return Plot(series, x_ticks, [(HEIGHT - y, label) for y, label in y_ticks], corners)


def build_strip_plot(table: pd.DataFrame) -> StripPlot:
    """Plot the rows of `table`, whose columns are a strip's label, a position, and a shade in [0, 1]."""
    strips, labels = pd.factorize(table.iloc[:, 0])
    xs, x_ticks = _scale_to_pixels(table.iloc[:, 1].to_numpy(float), WIDTH)
    ys = np.round((strips + np.random.default_rng(0).uniform(0.25, 0.75, len(strips))) * STRIP_HEIGHT)
    shades = [None if np.isnan(shade) else round(100 * shade) for shade in table.iloc[:, 2]]
    y_ticks = [((index + 0.5) * STRIP_HEIGHT, str(label)) for index, label in enumerate(labels)]
    return StripPlot(list(zip(xs, ys, shades, strict=True)), x_ticks, y_ticks, len(labels) * STRIP_HEIGHT)


def _scale_to_pixels(values: Array, length: int) -> tuple[Array, list[tuple[float, str]]]:
    finite = values[np.isfinite(values)]
    low, span = (finite.min(), np.ptp(finite) or 1.0) if len(finite) else (0.0, 1.0)
    # The ticks are multiples of 1, 2 or 5 times a power of ten, which divide the axis into 2 to 6 parts.
    steps = 10 ** np.floor(np.log10(span / 6)) * np.array([1, 2, 5, 10])
    step = steps[np.argmax(span / steps <= 6)]
    first = np.floor(low / step)
    tick_values = (first + np.arange(max(np.ceil((low + span) / step) - first, 1) + 1)) * step
    low, span = tick_values[0], np.ptp(tick_values) or 1.0
    ticks = [(round((value - low) / span * length, 1), f"{value:,.10g}") for value in tick_values]
    return np.round((values - low) / span * length), ticks
