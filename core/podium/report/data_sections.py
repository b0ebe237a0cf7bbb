"""The "Data" chapter of the report: inferred roles, distributions and correlations."""

import numpy as np
import pandas as pd

from podium.arrays import Array, sample_by_stride
from podium.correlation import compute_rank_correlation
from podium.report.context import ReportContext
from podium.results import Section

MAX_COLUMNS = 200
MAX_PAIRS = 10
MAX_CORRELATION_ROWS = 2000
SPARKLINE_CHARACTERS = "▁▂▃▄▅▆▇█"


def build_data_sections(context: ReportContext) -> list[Section]:
    """Return the sections on the target, the columns and the correlations of the examples in `context`."""
    examples = context.examples
    rows = context.sample
    columns = {
        name: examples.columns[name][rows]
        for name in list(examples.roles)[:MAX_COLUMNS]
        if name in examples.columns and examples.columns[name].ndim == 1
    }
    profiles = pd.DataFrame(
        _profile_column(name, examples.roles[name], values) for name, values in columns.items()
    )
    numbers = {name: values for name, values in columns.items() if values.dtype != object}
    return [
        _build_target_section(context),
        Section("Columns", f"Inferred roles, and statistics of {len(rows):,} rows.", profiles),
        *_build_correlation_sections(numbers | {"(target)": examples.target[rows]}),
    ]


def _build_target_section(context: ReportContext) -> Section:
    examples = context.examples
    if examples.classes:
        labels = examples.classes
        counts = np.bincount(examples.target.astype(int), minlength=len(examples.classes))
    else:
        counts, edges = np.histogram(examples.truth[np.isfinite(examples.truth)], 12)
        labels = [f"from {edge:.4g}" for edge in edges[:-1]]
    text = f"{len(examples):,} examples; the problem is {examples.problem}."
    return Section("Target", text, pd.DataFrame({"target": labels, "examples": counts}), "bar")


def _profile_column(name: str, role: str, values: Array) -> dict[str, object]:
    present = values[values != ""] if values.dtype == object else values[np.isfinite(values)]
    codes, distinct = pd.factorize(present)
    profile = {
        "column": name,
        "role": role,
        "% missing": 100 - 100 * len(present) / len(values),
        "distinct": len(distinct),
    }
    if not len(present):
        return profile
    if values.dtype == object:
        counts = np.bincount(codes)
        most_frequent = np.argsort(-counts)[:12]
        return profile | {
            "histogram": _format_sparkline(counts[most_frequent]),
            "values": ", ".join(x[:30] for x in distinct[most_frequent[:3]]),
        }
    low = float(present.min())
    high = float(present.max())
    bounds = [str(np.datetime64(int(x), "s")) if role == "time" else f"{x:.4g}" for x in (low, high)]
    bins = np.minimum((present.astype(float) - low) / max(high - low, 1e-300) * 12, 11).astype(int)
    return profile | {
        "histogram": _format_sparkline(np.bincount(bins, minlength=12)),
        "values": " to ".join(bounds),
    }


def _format_sparkline(counts: Array) -> str:
    return "".join(SPARKLINE_CHARACTERS[level] for level in np.ceil(counts / counts.max() * 7).astype(int))


def _build_correlation_sections(numbers: dict[str, Array]) -> list[Section]:
    if len(numbers) < 2:
        return []
    x = np.column_stack(list(numbers.values()))
    matrix = compute_rank_correlation(sample_by_stride(x, MAX_CORRELATION_ROWS))
    names = np.array(list(numbers))
    first, second = np.triu_indices(len(names), 1)
    top = np.argsort(-np.abs(matrix[first, second]))[:MAX_PAIRS]
    table = pd.DataFrame(
        {
            "column": names[first[top]],
            "other column": names[second[top]],
            "correlation": matrix[first, second][top],
        }
    )
    return [
        Section("Correlations", "The column pairs with the largest absolute Spearman correlation.", table)
    ]
