"""The data check for training rows whose windows begin before a side table does."""

from collections.abc import Iterator, Sequence

import numpy as np

from podium.effort import Effort
from podium.examples import Examples
from podium.folds import Fold
from podium.reading import read_batches
from podium.schema import infer_types, require_columns, to_rows
from podium.task import SideTable
from podium_table.history.storage.join_graph import find_reachable_tables, get_source_id
from podium_table.history.synthesis.windows import DURATION_WINDOWS, NUMERIC_WINDOWS

MIN_ROW_FRACTION = 0.05
TYPICAL_WINDOW_FRACTION = 0.25
"""Windows up to this fraction of the latest row's history are the ones that features commonly use."""


def check_history_length(examples: Examples, folds: Sequence[Fold], effort: Effort) -> Iterator[str]:
    """Yield a warning for each event table that starts too late for many training rows.

    Args:
        examples: The training examples.
        folds: Unused; part of the signature of a check.
        effort: The deadline for reading the tables' time columns.
    """
    if examples.time is None or examples.task.time_per:
        return
    start_times: dict[tuple[object, str], tuple[float, bool]] = {}
    for name, table in find_reachable_tables(examples).items():
        if not table.time or (source := (get_source_id(table), table.time)) in start_times:
            continue
        start_time, has_dates = start_times[source] = _read_start_time(table, table.time, examples, effort)
        history_lengths = examples.time - start_time
        max_length = TYPICAL_WINDOW_FRACTION * np.fmax.reduce(history_lengths)
        for window in [
            window
            for window in (DURATION_WINDOWS if has_dates else NUMERIC_WINDOWS)
            if window.limits[0] <= max_length
        ][-1:]:
            if (fraction := np.mean(history_lengths < window.limits[0])) > MIN_ROW_FRACTION:
                yield (
                    f"For {fraction:.0%} of the training rows, table {name!r} does not cover the "
                    f"{window.name}, so their counts and sums are too low. "
                    "Add older events, or leave out the earliest rows."
                )


def _read_start_time(
    table: SideTable, time_column: str, examples: Examples, effort: Effort
) -> tuple[float, bool]:
    """Return the first event's time (NaN on timeout), and whether the column holds dates."""
    start_time = np.nan
    types = None
    for batch in read_batches(table.path):
        if types and effort.should_stop("history_start_scan"):
            return np.nan, False
        times = require_columns(batch, [time_column])[[time_column]]
        types = types or infer_types(times, ordered=[time_column], date_formats=examples.task.date_formats)
        start_time = np.fmin.reduce(to_rows(times, types)[time_column], initial=start_time)
    return start_time, bool(types and types[0].role == "time")
