"""Airbnb's TopBot analysis: each feature's distribution among the top and the bottom rows of a ranking."""

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.results import Section

QUERY_FRACTION = 0.25
OVERALL_FRACTION = 0.1
CHART_COUNT = 4
QUANTILE_LEVELS = (0.1, 0.5, 0.9)
CHART_LEVELS = np.linspace(0.02, 0.98, 49)


def build_top_and_bottom_sections(
    features: pd.DataFrame, scores: Array, query: Array | None
) -> list[Section]:
    """Return a table of all features, and charts of those whose two distributions differ most.

    Args:
        features: The numeric features of N held-out rows.
        scores: Their predictions, [N].
        query: Their query ids, [N]. Rows are then ranked within each query, so that a feature which is
            constant within queries has the same distribution on both sides.
    """
    is_top, is_bottom = _select_top_and_bottom(scores, query)
    samples = {
        name: (values[is_top].dropna(), values[is_bottom].dropna()) for name, values in features.items()
    }
    samples = {name: pair for name, pair in samples.items() if min(map(len, pair))}
    if not samples:
        return []
    table = pd.DataFrame([{"feature": name} | _summarize_samples(*pair) for name, pair in samples.items()])
    table = table.sort_values("distance", ascending=False, kind="stable")
    rows = "tenth of those rows" if query is None else "quarter of each query's rows"
    text = (
        f"Each numeric feature's percentiles in the highest-scored and the lowest-scored {rows}. "
        "The distance is the largest gap between their cumulative distributions: 0 if equal, 1 if disjoint."
    )
    charts = [_build_chart(name, *samples[name]) for name in table["feature"][:CHART_COUNT]]
    return [Section("Top and bottom", text, table), *charts]


def _select_top_and_bottom(scores: Array, query: Array | None) -> tuple[Array, Array]:
    """Return two masks [N], with equally many rows of each query. A query of one row is in neither."""
    # The order of the file, which may follow the target, must not break ties.
    shuffled = pd.Series(scores).sample(frac=1, random_state=0)
    groups = shuffled.groupby(np.zeros(len(scores)) if query is None else query[shuffled.index])
    ranks, sizes = (
        values.sort_index().to_numpy() for values in (groups.rank(method="first"), groups.transform("size"))
    )
    counts = np.minimum(np.ceil(sizes * (OVERALL_FRACTION if query is None else QUERY_FRACTION)), sizes // 2)
    return ranks > sizes - counts, ranks <= counts


def _compute_cumulative_fractions(values: pd.Series, points: Array) -> Array:
    return np.searchsorted(np.sort(values), points, side="right") / len(values)


def _summarize_samples(top: pd.Series, bottom: pd.Series) -> dict[str, float]:
    points = np.concatenate([top, bottom])
    gaps = _compute_cumulative_fractions(top, points) - _compute_cumulative_fractions(bottom, points)
    return {"distance": float(np.abs(gaps).max())} | {
        f"{side} {level:.0%}": values.quantile(level)
        for side, values in (("top", top), ("bottom", bottom))
        for level in QUANTILE_LEVELS
    }


def _build_chart(name: str, top: pd.Series, bottom: pd.Series) -> Section:
    points = np.unique(np.quantile(np.concatenate([top, bottom]), CHART_LEVELS, method="lower"))
    table = pd.DataFrame(
        {
            "value": points,
            "top": _compute_cumulative_fractions(top, points),
            "bottom": _compute_cumulative_fractions(bottom, points),
        }
    )
    return Section(f"Top and bottom: {name}", "The fraction of rows at or below each value.", table, "line")
