"""Numba kernels for window aggregates: correct in any row order, linear if sorted by key and time.

No kernel subtracts running totals, so a result depends only on the events in its span: not on the other rows
of the batch, and not on earlier outliers or later events.

Shapes: N rows, E events sorted by key and time, K keys, W windows.
"""

from typing import Any

import numpy as np
from numba import njit

from podium.arrays import Array

MOMENTS = ("count", "sum", "mean", "deviation", "min", "max", "trend")
BOUNDARY_STATISTICS = ("events", "since_first", "since_last", "first", "last")
SUMMARY_STATISTICS = MOMENTS + BOUNDARY_STATISTICS
"""The statistics of `compute_summaries`, in slot order."""

DISTINCT, MODE, QUANTILE = range(3)

_compiled = njit(cache=True, nogil=True, error_model="numpy")

type Moments = Any
"""Count, sum, mean, squared deviations, min, max; then time's mean, squared deviations and co-deviations."""

_EMPTY_MOMENTS = (0.0, 0.0, 0.0, 0.0, np.inf, -np.inf, 0.0, 0.0, 0.0)


def as_read_only(values: Array, dtype: type) -> Array:
    """Return `values` as a contiguous, read-only array of `dtype`.

    Memory maps are read-only, and numba would compile each kernel again for writable arrays.
    """
    view: Array = np.ascontiguousarray(values, dtype).view()
    view.flags.writeable = False
    return view


@_compiled
def counting_sort(keys: Array, order: Array, cursors: Array, sorted_order: Array) -> None:
    """Sort indices stably by key.

    Args:
        keys: [E] non-negative integers.
        order: [E] indices into `keys`, in the order that breaks ties.
        cursors: [K] the first output index of each key. Modified in place.
        sorted_order: [E] receives the result.
    """
    for position in order:
        sorted_order[cursors[keys[position]]] = position
        cursors[keys[position]] += 1


@_compiled
def find_bounds(
    offsets: Array,
    times: Array,
    keys: Array,
    cutoffs: Array,
    lengths: Array,
    counts: Array,
    bounds: Array,
) -> None:
    """Find the range of events in each window of each row.

    Args:
        offsets: [K + 1] the index of each key's first event.
        times: [E] event times.
        keys: [N] each row's key. One outside [0, K) has no events.
        cutoffs: [N] the exclusive upper limits on event times, from which windows are measured back.
        lengths: [W] maximum window lengths, in the unit of `times`.
        counts: [W] maximum event counts.
        bounds: [2 + W, N] receives event indices: the key's first, the exclusive end, and each window's
            start.
    """
    for output_index in range(1, len(bounds)):
        previous_bound = 0
        for row in range(len(keys)):
            key = keys[row]
            limit = cutoffs[row] - lengths[output_index - 2] if output_index > 1 else cutoffs[row]
            low = high = 0
            if 0 <= key < len(offsets) - 1:
                low = offsets[key]
                high = offsets[key + 1]
            if output_index == 1:
                bounds[0, row] = low
            else:
                high = bounds[1, row]
                low = max(low, high - counts[output_index - 2])
            if low < previous_bound <= high and times[previous_bound - 1] < limit:
                low = previous_bound
            # Exponential search from the previous row's bound, then binary search.
            stride = 1
            while low + stride <= high and times[low + stride - 1] < limit:
                low = low + stride
                stride = stride * 2
            high = min(high, low + stride - 1)
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if times[middle] < limit else (low, middle)
            bounds[output_index, row] = previous_bound = low


@_compiled
def _merge_moments(left: Moments, right: Moments) -> Moments:
    """Return the moments of the union of two samples (Chan et al.). `right` is not empty."""
    count = left[0] + right[0]
    fraction = right[0] / count
    value_delta = right[2] - left[2]
    time_delta = right[6] - left[6]
    weight = left[0] * fraction
    return (
        count,
        left[1] + right[1],
        left[2] + value_delta * fraction,
        left[3] + right[3] + value_delta * weight * value_delta,
        left[4] if left[4] < right[4] else right[4],
        left[5] if left[5] > right[5] else right[5],
        left[6] + time_delta * fraction,
        left[7] + right[7] + time_delta * weight * time_delta,
        left[8] + right[8] + time_delta * weight * value_delta,
    )


@_compiled
def _add_value(moments: Moments, value: float, time: float) -> Moments:
    if not abs(value) < np.inf:
        return moments
    return _merge_moments(moments, (1.0, value, value, 0.0, value, value, time, 0.0, 0.0))


@_compiled
def _find_pivot(first: int, start: int, stop: int) -> int:
    """Return the index in [start, stop] whose offset from `first` has the most trailing zero bits."""
    if start == first:
        return first
    differing_bits = (start - first - 1) ^ (stop - first)
    for shift in range(6):
        differing_bits |= differing_bits >> (1 << shift)
    return first + ((stop - first) & ~(differing_bits >> 1))


@_compiled
def _compute_moments(
    values: Array,
    times: Array,
    first: Array,
    start: Array,
    stop: Array,
    rows: Array,
    slots: Array,
    out: Array,
) -> None:
    """Accumulate each span outwards from its pivot. Adjacent spans share a pivot and partial sums."""
    left_moments = np.empty((len(rows), 9))
    begin = 0
    while begin < len(rows):
        pivot = _find_pivot(first[begin], start[begin], stop[begin])
        end = begin + 1
        while (
            end < len(rows)
            and start[end - 1] <= start[end]
            and stop[end - 1] <= stop[end]
            and _find_pivot(first[end], start[end], stop[end]) == pivot
        ):
            end += 1
        moments = _EMPTY_MOMENTS
        index = pivot
        for row in range(end - 1, begin - 1, -1):
            while index > start[row]:
                index -= 1
                moments = _add_value(moments, values[index], times[index])
            for slot in range(9):
                left_moments[row - begin, slot] = moments[slot]
        moments = _EMPTY_MOMENTS
        index = pivot
        for row in range(begin, end):
            while index < stop[row]:
                moments = _add_value(moments, values[index], times[index])
                index += 1
            left = left_moments[row - begin]
            combined = (
                _merge_moments(
                    moments, (left[0], left[1], left[2], left[3], left[4], left[5], left[6], left[7], left[8])
                )
                if left[0]
                else moments
            )
            results = _finalize_moments(combined)
            for slot in range(len(slots)):
                if slots[slot] >= 0:
                    out[slots[slot], rows[row]] = results[slot]
        begin = end


@_compiled
def _finalize_moments(moments: Moments) -> Any:
    count, total, _, squares, low, high, _, time_squares, products = moments
    if not count:
        return 0.0, 0.0, np.nan, np.nan, np.nan, np.nan, np.nan
    return count, total, total / count, np.sqrt(squares / (count - 1)), low, high, products / time_squares


@_compiled
def compute_summaries(
    columns: Array, times: Array, bounds: Array, cutoffs: Array, rows: Array, jobs: Array, out: Array
) -> None:
    """Compute `SUMMARY_STATISTICS` over each row's windows.

    Args:
        columns: [C, E] event values.
        times: [E] event times.
        bounds: [2 + W, N] from `find_bounds`.
        cutoffs: [N] row times.
        rows: [N] the column of `out` for each row.
        jobs: [J, 2 + S] a column index, a window index, and for each statistic its output index or -1.
        out: [outputs, N] receives the results.
    """
    for job in jobs:
        values = columns[job[0]]
        start = bounds[2 + job[1]]
        stop = bounds[1]
        for slot in range(len(MOMENTS)):
            if job[2 + slot] >= 0:
                _compute_moments(values, times, bounds[0], start, stop, rows, job[2 : 2 + len(MOMENTS)], out)
                break
        for slot in range(len(BOUNDARY_STATISTICS)):
            output_index = job[2 + len(MOMENTS) + slot]
            for row in range(len(rows) if output_index >= 0 else 0):
                index = start[row] if slot % 2 else stop[row] - 1
                if slot == 0:
                    out[output_index, rows[row]] = stop[row] - start[row]
                elif start[row] == stop[row]:
                    out[output_index, rows[row]] = np.nan
                else:
                    out[output_index, rows[row]] = cutoffs[row] - times[index] if slot < 3 else values[index]


type CountTree = Any
"""Three levels of counts. An inner node is the sum (for the mode, the maximum) of 2 ** shift children."""


@_compiled
def _update_counts(tree: CountTree, shift: int, codes: Array, increment: int, kind: int) -> int:
    """Add `increment` to the count of each code. Return the change in the distinct count."""
    leaves, branches, top = tree
    change = 0
    for code in codes:
        if code < 0:
            continue
        change += (leaves[code] == 0) - (leaves[code] + increment == 0)
        leaves[code] += increment
        branch = code >> shift
        root = code >> 2 * shift
        if kind == QUANTILE:
            branches[branch] += increment
            top[root] += increment
        elif kind == MODE:
            branches[branch] = _find_max_count(leaves, branch << shift, 1 << shift)
            top[root] = _find_max_count(branches, root << shift, 1 << shift)
    return change


@_compiled
def _find_max_count(level: Array, first: int, width: int) -> int:
    max_count = 0
    for node in range(first, first + width):
        max_count = max(max_count, level[node])
    return max_count


@_compiled
def _search_tree(tree: CountTree, shift: int, target: int, kind: int) -> int:
    """Return the code of rank `target` or, for the mode, the lowest code with count `target`."""
    node = 0
    for level in (tree[2], tree[1], tree[0]):
        node <<= shift
        while level[node] < target if kind == MODE else level[node] <= target:
            node, target = node + 1, target if kind == MODE else target - level[node]
    return node


@_compiled
def compute_order_statistics(
    codes: Array,
    levels: Array,
    start: Array,
    stop: Array,
    rows: Array,
    kind: int,
    quantile: float,
    out: Array,
) -> None:
    """Compute a distinct count, mode or quantile with a sliding tree of counts.

    Args:
        codes: [E] indices into `levels`, or -1 for missing.
        levels: The sorted distinct values.
        start: [N] the first event index of each span.
        stop: [N] the exclusive end of each span.
        rows: [N] the index in `out` for each row.
        kind: `DISTINCT`, `MODE` or `QUANTILE`.
        quantile: The level in [0, 1], for `QUANTILE`.
        out: [N] receives the results.
    """
    shift = np.int64(1)
    while 1 << 3 * shift < len(levels):
        shift += 1
    width = 1 << shift
    tree = np.zeros(len(levels) + width, np.int32), np.zeros(width**2, np.int32), np.zeros(width, np.int32)
    low = high = distinct = 0
    for row in range(len(rows)):
        leaving, entering = (
            (start[row], high) if low <= start[row] <= high <= stop[row] else (high, start[row])
        )
        distinct += _update_counts(tree, shift, codes[low:leaving], np.int64(-1), kind)
        distinct += _update_counts(tree, shift, codes[entering : stop[row]], np.int64(1), kind)
        low = start[row]
        high = stop[row]
        if kind == DISTINCT or not distinct:
            out[rows[row]] = distinct if kind == DISTINCT else np.nan
        elif kind == MODE:
            out[rows[row]] = levels[
                _search_tree(tree, shift, _find_max_count(tree[2], np.int64(0), width), kind)
            ]
        else:
            rank = quantile * (tree[2].sum() - 1)
            below = levels[_search_tree(tree, shift, int(rank), kind)]
            above = levels[_search_tree(tree, shift, int(rank) + 1, kind)] if rank > int(rank) else below
            out[rows[row]] = below + (above - below) * (rank - int(rank))
