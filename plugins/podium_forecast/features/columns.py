"""Converts a history window to model inputs, with one example for each row and target."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from podium.arrays import Array, Rows, concatenate_rows
from podium.onnx_graph import FLOAT32_MAX
from podium_forecast.data.nan_statistics import nanmean
from podium_forecast.data.series_store import SERIES
from podium_forecast.features.context import CONTEXT_COLUMNS, standardize_context
from podium_forecast.features.history_window import HistoryWindow
from podium_forecast.features.lags import FEATURE_FAMILIES

# Bundles' graphs read the columns by these names.
BASELINE = "$centre"
SCALE = "$scale"
TARGET = "$target"
LEAD = "$lead"
TIME = "$time"
ORIGIN = "$origin"
"""An example's index on the first axis of the sequences."""
POSITION = "$position"
"""An example's index on the step axis of `FUTURE`."""
PAST = "$past"
FUTURE = "$future"
ORIGIN_SERIES = "$station"
SEQUENCES = (PAST, FUTURE, ORIGIN_SERIES)
"""The columns that have one entry per origin."""

MAX_SEQUENCE_LENGTH = 96
CHUNK_CELLS = 1 << 18
"""The number of history cells to process at once, which fits in the CPU cache."""


def format_column_name(family: str, name: str) -> str:
    """Return the name of the column that holds feature `name` of `family`.

    >>> format_column_name("lags", "lag_1")
    '$lags/lag_1'
    """
    return f"${family}/{name}"


def compute_example_columns(window: HistoryWindow, with_sequences: bool) -> tuple[Rows, Rows]:
    """Compute the model inputs for a window's rows.

    Args:
        window: The origins and rows.
        with_sequences: Whether to compute the inputs of `seq2seq` too.

    Returns:
        The columns, each [rows * targets] with a row's targets adjacent, and the `SEQUENCES` (or no entries).
    """
    shape = len(window.steps), len(window.config.targets)
    columns: Rows = {}
    sequences = []
    for rows, chunk in _split_into_chunks(window):
        for name, values, dtype in _compute_chunk_columns(chunk):
            if name not in columns:
                columns[name] = np.empty(shape, dtype)
            columns[name][rows] = values.T if values.ndim > 1 else values[:, None]
        if with_sequences:
            sequences.append(_build_sequences(chunk) | _build_context(chunk))
    columns = {name: values.ravel() for name, values in columns.items()}
    if not with_sequences:
        return columns, {}
    indices = {ORIGIN: window.origin_indices, POSITION: np.minimum(window.position, MAX_SEQUENCE_LENGTH - 1)}
    columns |= {name: values.repeat(shape[1]) for name, values in indices.items()}
    return columns, concatenate_rows(sequences)


def _split_into_chunks(window: HistoryWindow) -> Iterator[tuple[Array | slice, HistoryWindow]]:
    """Yield each chunk of origins as its row indices and its window."""
    chunk_size = max(CHUNK_CELLS // (window.config.lookback * len(window.config.targets)), 16)
    order = np.argsort(window.origin_indices, kind="stable")
    chunk_starts = np.arange(0, max(len(window.origins.series), 1), chunk_size)
    chunk_rows = np.split(order, np.searchsorted(window.origin_indices[order], chunk_starts[1:]))
    mask = window.unavailable_steps
    for chunk_start, rows in zip(chunk_starts, chunk_rows, strict=True):
        origin_slice = slice(chunk_start, chunk_start + chunk_size)
        chunk = replace(
            window,
            origins=window.origins.select(origin_slice),
            origin_indices=window.origin_indices[rows] - chunk_start,
            steps=window.steps[rows],
            future_covariates=window.future_covariates[:, origin_slice],
            unavailable_steps=None if mask is None else mask[origin_slice],
        )
        is_contiguous = len(rows) and (np.diff(rows) == 1).all()
        yield slice(rows[0], rows[-1] + 1) if is_contiguous else rows, chunk


def _compute_chunk_columns(window: HistoryWindow) -> Iterator[tuple[str, Array, type]]:
    config = window.config
    store = window.store
    series = window.row_series
    yield BASELINE, window.baseline, np.float64
    yield SCALE, window.row_scale, np.float64
    yield TIME, config.grid.to_times(window.steps), np.float64
    yield TARGET, np.arange(len(config.targets))[:, None], np.float32
    yield LEAD, window.lead, np.float32
    yield SERIES, series, np.float64
    for name in store.attributes:
        if not name.startswith("$"):
            yield format_column_name("attributes", name), store.get_attribute(name, series), np.float64
    for family in config.families:
        for name, values in FEATURE_FAMILIES[family](window):
            yield format_column_name(family, name), values.clip(-FLOAT32_MAX, FLOAT32_MAX), np.float32


def _build_sequences(window: HistoryWindow) -> Rows:
    """Return [origins, steps, channels] arrays before each anchor and over its horizon. Gaps are NaN."""
    config = window.config
    origins = window.origins
    season = window.config.season
    past_length = min(max(2 * season, 16), MAX_SEQUENCE_LENGTH, window.recent_residuals.shape[-1])
    leads = np.arange(min(config.horizon, MAX_SEQUENCE_LENGTH))
    deviations = window.history - window.level[..., None]
    spread = np.fmax(nanmean(abs(deviations)), window.scale)[..., None]
    residuals = window.recent_residuals / window.scale[..., None]
    steps = origins.start[:, None] + leads
    phases = ((steps - origins.anchor[:, None]) % season)[None]
    angle = 2 * np.pi * (steps % season) / season

    past = [deviations[..., -past_length:] / spread, residuals[..., -past_length:]]
    future = [
        np.take_along_axis(window.recent_profile - window.level[..., None], phases, -1) / spread,
        np.take_along_axis(residuals[..., -season:], phases, -1),
        np.array([np.sin(angle), np.cos(angle), np.log1p(steps - origins.anchor[:, None])]),
    ]
    if config.sequence_covariates:
        past.append(window.covariate_sequence[..., : -config.horizon][..., -past_length:])
        future.append(window.covariate_sequence[..., -config.horizon :][..., : len(leads)])

    def stack_channels(parts: list[Array]) -> Array:
        values = np.concatenate(parts).clip(-FLOAT32_MAX, FLOAT32_MAX)
        return np.ascontiguousarray(values.transpose(1, 2, 0), np.float32)

    return {PAST: stack_channels(past), FUTURE: stack_channels(future), ORIGIN_SERIES: origins.series}


def _build_context(window: HistoryWindow) -> Rows:
    """Return the `CONTEXT_COLUMNS`, or no columns if no model reads them."""
    if not (length := window.config.context_length):
        return {}
    history = np.ascontiguousarray(window.history[..., -length:].swapaxes(0, 1))
    return dict(zip(CONTEXT_COLUMNS, standardize_context(history, window.config.season), strict=True))


def select_passthrough_columns(window: HistoryWindow, rows: Rows) -> Rows:
    """Select the request columns that later steps read.

    Args:
        window: The origins and rows.
        rows: The keys and covariates of the window's rows.

    Returns:
        Columns of shape [rows * targets]. The time column holds the cut-off, so no later step can leak.
    """
    config = window.config
    cutoffs = window.origins.cutoff if config.origin else config.grid.compute_cutoffs(window.origins.start)
    rows = window.store.spellings.canonicalize(rows)
    columns = {column.name: rows[column.name] for column in config.keys + config.covariates}
    columns[config.time.name] = cutoffs[window.origin_indices]
    if len(config.targets) == 1:
        return columns
    return {name: values.repeat(len(config.targets)) for name, values in columns.items()}
