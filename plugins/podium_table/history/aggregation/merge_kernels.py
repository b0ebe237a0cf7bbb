"""Numba kernels that interleave stored and recent events.

Shapes: N rows sorted by key, K keys, W windows, E stored events, R recent events sorted by key and time, and
M merged events. A source is the index of a stored event, or the complement `~index` of a recent one.
"""

import numpy as np
from numba import njit

from podium.arrays import Array
from podium_table.history.kernels import find_bounds

type MergedEvents = tuple[Array, Array, Array, Array]
"""[K + 1] each key's offset, [M] times, the sources, and [M + 1] the offset of each event's sources."""

GAP_COLUMN = -1
"""In place of a column index: the time since the key's previous event."""

# A call takes microseconds, and after releasing the GIL it would wait for a thread that appends events.
_compiled = njit(cache=True, error_model="numpy")


@_compiled
def _find_key_ranges(bounds: Array, codes: Array) -> tuple[Array, Array]:
    """Return [K] the start and the stop of the stored events that the rows of each key read."""
    starts = np.empty(codes[-1] + 1, np.int64)
    stops = np.empty(codes[-1] + 1, np.int64)
    for row in range(len(codes)):
        key = codes[row]
        if not row or key != codes[row - 1]:
            starts[key] = stops[key] = bounds[1, row]
        stops[key] = max(stops[key], bounds[1, row])
        for bound in range(1, len(bounds)):
            # The event before a window gives the first gap in it.
            starts[key] = min(starts[key], max(bounds[bound, row] - 1, bounds[0, row]))
    return starts, stops


@_compiled
def _merge_times(
    times: Array,
    bounds: Array,
    codes: Array,
    recent_keys: Array,
    recent_times: Array,
    is_kept: Array,
    is_merged: bool,
) -> tuple[MergedEvents, Array]:
    """Merge the stored events in the rows' windows with the recent events of the same keys.

    Args:
        times: [E] stored event times.
        bounds: [2 + W, N] the rows' bounds among the stored events.
        codes: [N] each row's key. Every key from 0 to K - 1 has a row.
        recent_keys: [R] each recent event's key.
        recent_times: [R] their times.
        is_kept: [R] whether to include each.
        is_merged: Whether events with one key and time become one.

    Returns:
        The merged events, and [N] the number of earlier stored events that each row's key omits.
    """
    starts, stops = _find_key_ranges(bounds, codes)
    key_count = len(starts)
    omitted_counts = np.empty(len(codes), np.int64)
    for row in range(len(codes)):
        omitted_counts[row] = starts[codes[row]] - bounds[0, row]
    capacity = len(recent_keys)
    for key in range(key_count):
        capacity += stops[key] - starts[key]
    offsets = np.empty(key_count + 1, np.int64)
    merged_times = np.empty(capacity, np.float64)
    sources = np.empty(capacity, np.int64)
    source_offsets = np.empty(capacity + 1, np.int64)
    event_count = source_count = recent = 0
    for key in range(key_count):
        offsets[key] = event_count
        stored = starts[key]
        while True:
            has_recent = recent < len(recent_keys) and recent_keys[recent] == key
            if stored < stops[key] and not (has_recent and recent_times[recent] < times[stored]):
                source, time = stored, times[stored]
                stored += 1
            elif has_recent:
                source, time = ~recent, recent_times[recent]
                recent += 1
                if not is_kept[~source]:
                    continue
            else:
                break
            if not (is_merged and event_count > offsets[key] and time - merged_times[event_count - 1] == 0):
                merged_times[event_count] = time
                source_offsets[event_count] = source_count
                event_count += 1
            sources[source_count] = source
            source_count += 1
    offsets[key_count] = event_count
    source_offsets[event_count] = source_count
    return (offsets, merged_times[:event_count], sources[:source_count], source_offsets), omitted_counts


@_compiled
def _merge_column(
    stored: Array, codes: Array, recent: Array, recent_column: int, events: MergedEvents, out: Array
) -> None:
    """Compute the values of merged events. An event with several sources has the sum of their values.

    Args:
        stored: [E] stored values or, with `codes`, [L] distinct values.
        codes: [E] each stored event's index among the distinct values, or -1. Empty if there are none.
        recent: [R, D] recent values.
        recent_column: The index of the column in `recent`, or `GAP_COLUMN`.
        events: The merged events.
        out: [M] receives the values.
    """
    offsets, times, sources, source_offsets = events
    if recent_column == GAP_COLUMN:
        for key in range(len(offsets) - 1):
            previous_time = np.nan
            for event in range(offsets[key], offsets[key + 1]):
                out[event] = times[event] - previous_time
                previous_time = times[event]
        return
    for event in range(len(times)):
        total = 0.0
        known_count = 0
        for position in range(source_offsets[event], source_offsets[event + 1]):
            source = sources[position]
            if source < 0:
                value = recent[~source, recent_column]
            else:
                index = codes[source] if len(codes) else source
                value = stored[index] if index >= 0 else np.nan
            if not np.isnan(value):
                total += value
                known_count += 1
        out[event] = total if known_count else np.nan


@_compiled
def merge_events(
    stored: tuple[Array, Array, Array],
    recent: tuple[Array, Array, Array, Array],
    rows: tuple[Array, Array, Array, Array],
    filter_index: int,
    recent_columns: Array,
    is_merged: bool,
) -> tuple[MergedEvents, Array, Array]:
    """Merge the stored and recent events of one index, in one call because a call costs more than its work.

    Args:
        stored: [E] times, [C, E] values, and the rows' [2 + W, N] bounds among those events.
        recent: [R] keys, [R] times, [R, F] whether each event passes each filter, and [R, D] values.
        rows: [N] keys and cutoffs, and the [W] window lengths and counts.
        filter_index: The filter that the recent events must pass.
        recent_columns: [C] the index of each column among the recent values, or `GAP_COLUMN`.
        is_merged: Whether events with one key and time become one.

    Returns:
        The merged events, their [C, M] values, and the rows' bounds among them.
    """
    times, columns, bounds = stored
    recent_keys, recent_times, matches, numbers = recent
    codes, cutoffs, lengths, counts = rows
    events, omitted_counts = _merge_times(
        times, bounds, codes, recent_keys, recent_times, matches[:, filter_index], is_merged
    )
    # Jobs on times alone refer to column 0, so there is always one.
    merged = np.empty((max(len(recent_columns), 1), len(events[1])), np.float64)
    no_codes = np.empty(0, np.int32)
    for column in range(len(recent_columns)):
        _merge_column(columns[column], no_codes, numbers, recent_columns[column], events, merged[column])
    merged_bounds = np.empty(bounds.shape, np.int64)
    find_bounds(events[0], events[1], codes, cutoffs, lengths, counts, merged_bounds)
    # The order of summation, and so its rounding, depends on the offset from the key's first event.
    for row in range(len(codes)):
        merged_bounds[0, row] -= omitted_counts[row]
    return events, merged, merged_bounds


@_compiled
def merge_ranked_column(
    levels: Array, codes: Array, recent: Array, recent_column: int, events: MergedEvents
) -> tuple[Array, Array]:
    """Return the [M] values of a column that is stored as `codes` into `levels`, and a copy to sort."""
    values = np.empty(len(events[1]), np.float64)
    _merge_column(levels, codes, recent, recent_column, events, values)
    return values, values.copy()


@_compiled
def rank_numbers(numbers: Array, levels: Array) -> Array:
    """Return the first index of each of [M] `numbers` in `levels`, which is them sorted; -1 if not finite."""
    codes = np.empty(len(numbers), np.int32)
    for event in range(len(numbers)):
        low = 0
        high = len(levels)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if levels[middle] < numbers[event] else (low, middle)
        codes[event] = low if np.isfinite(numbers[event]) else -1
    return codes
