"""Numba kernels for `csr` and for the co-click graphs.

A matrix is the tuple (offsets, columns, values). The scratch buffers are (totals, touched, scaled), and the
totals are all zero between rows. Unsigned indices avoid numba's check for negative ones.
"""

from typing import Any

import numpy as np
from numba import njit

from podium.arrays import Array

type Arrays = tuple[Array, Array, Array]
_compiled = njit(cache=True, nogil=True, error_model="numpy")

EPSILON = np.float32(1e-30)
"""Added to each term, so that a total that was touched is never zero."""
INFINITY_BITS = 0x7F800000


@_compiled
def _find_threshold(bits: Array, count: int, max_count: int) -> tuple[int, int]:
    """Return the threshold for the top `max_count` values, and how many equal to it to keep.

    Positive floats sort like their bit patterns. Counting compiles to SIMD, so bisection is faster than a
    heap.
    """
    low = 0
    high = INFINITY_BITS
    tie_count = 0
    while count > max_count and high - low > 1:
        middle = np.int32((low + high) // 2)
        above = np.int32(0)
        for index in range(count):
            above = np.int32(above + (bits[index] > middle))
        if above > max_count:
            low = int(middle)
        else:
            high = int(middle)
            tie_count = int(max_count - above)
            low = high if tie_count == 0 else low
    return (high, tie_count) if low else (0, 0)


@_compiled
def _write_top_k(scratch: Arrays, count: int, scale: Array, max_count: int, out: Arrays, row: int) -> None:
    """Move the largest positive totals to a row of `out`, descending. Ties keep first-touch order."""
    totals, touched, scaled = scratch
    for index in range(count):
        column = np.uint64(touched[index])
        scaled[index] = totals[column] * (scale[column] if len(scale) else np.float32(1))
        totals[column] = 0
    bits = scaled.view(np.int32)
    threshold, tie_count = _find_threshold(bits, count, max_count)
    kept = 0
    for index in range(count):
        is_tie = (bits[index] == threshold) & (tie_count > 0)
        is_kept = is_tie | (bits[index] > threshold)
        touched[np.uint64(kept)] = touched[index]
        bits[np.uint64(kept)] = bits[index]
        kept = kept + is_kept
        tie_count = tie_count - is_tie
    offsets, columns, values = out
    for index in range(kept):
        own_bits = bits[index]
        rank = np.int32(0)
        for other in range(kept):
            rank = np.int32(rank + (bits[other] > np.int32(own_bits - (np.int32(other) < np.int32(index)))))
        columns[offsets[row] + rank] = touched[index]
        values[offsets[row] + rank] = scaled[index]
    offsets[row + 1] = offsets[row] + kept


@_compiled
def multiply_top_k(
    rows: Arrays,
    graph: Arrays,
    max_edges: int,
    excluded: Arrays,
    scale: Array,
    max_count: int,
    scratch: Arrays,
    out: Arrays,
) -> None:
    """Write the result of `csr.multiply_top_k`, which documents the inputs, to `out`."""
    starts, sources, weights = rows
    offsets, columns, values = graph
    totals, touched, _ = scratch
    for row in range(len(starts) - 1):
        count = 0
        for index in range(starts[row], starts[row + 1]):
            first = offsets[sources[index]]
            weight = weights[index]
            for edge in range(
                np.uint64(first), np.uint64(min(offsets[sources[index] + 1], first + max_edges))
            ):
                column = np.uint32(columns[edge])
                touched[np.uint64(count)] = column
                count += totals[column] == 0
                totals[column] += weight * values[edge] + EPSILON
        if len(excluded[1]):
            for index in range(excluded[0][row], excluded[0][row + 1]):
                totals[excluded[1][index]] = 0
        _write_top_k(scratch, count, scale, max_count, out, row)


@_compiled
def multiply_at_candidates(
    rows: Arrays, left: Arrays, right: Arrays, candidates: Array, totals: Array, out: Array
) -> None:
    """Write the result of `csr.multiply_at_candidates`, which documents the inputs, to `out`."""
    starts, sources, weights = rows
    offsets, columns, values = left
    for row in range(len(starts) - 1):
        for index in range(starts[row], starts[row + 1]):
            for edge in range(np.uint64(offsets[sources[index]]), np.uint64(offsets[sources[index] + 1])):
                totals[np.uint32(columns[edge])] += weights[index] * values[edge]
        for slot in range(candidates.shape[1]):
            item = candidates[row, slot]
            if item >= 0 and not len(right[0]):
                out[row, slot] = totals[item]
            elif item >= 0:
                total = np.float32(0)
                for edge in range(np.uint64(right[0][item]), np.uint64(right[0][item + 1])):
                    total += totals[np.uint32(right[1][edge])] * right[2][edge]
                out[row, slot] = total
        for index in range(starts[row], starts[row + 1]):
            for edge in range(np.uint64(offsets[sources[index]]), np.uint64(offsets[sources[index] + 1])):
                totals[np.uint32(columns[edge])] = 0


@_compiled
def build_co_click_graph(
    log: Any, by_item: Any, weighting: Any, scale: Array, max_count: int, scratch: Arrays, out: Arrays
) -> None:
    """Sum the weights of nearby clicks for each item, and keep its strongest edges.

    Args:
        log: The user offsets, users, items and times of a `ClickLog`.
        by_item: Its item offsets, and its click indices sorted by item.
        weighting: The weight by click distance, the number of those weights that precede the click, the
            weight by user, the inverse half-life, and the floor of the time decay.
        scale: [items] a factor for each target item.
        max_count: The maximum number of edges per item.
        scratch: The buffers from `csr.get_scratch`.
        out: The buffers from `csr.allocate_output`, which receive the graph.
    """
    offsets, users, items, times = log
    item_offsets, click_indices = by_item
    by_distance, before_count, user_weights, decay_rate, floor = weighting
    totals, touched, _ = scratch
    for item in range(len(item_offsets) - 1):
        count = 0
        for click in range(item_offsets[item], item_offsets[item + 1]):
            index = click_indices[click]
            user = users[index]
            origin = index - before_count
            first = max(offsets[user], origin)
            stop = min(offsets[user + 1], origin + len(by_distance))
            for other in range(np.uint64(first), np.uint64(stop)):
                weight = by_distance[other - np.uint64(origin)] * user_weights[user]
                if decay_rate:
                    weight *= np.float32(
                        floor + (1 - floor) / (1 + abs(times[other] - times[index]) * decay_rate)
                    )
                column = np.uint32(items[other])
                touched[np.uint64(count)] = column
                count += totals[column] == 0
                totals[column] += weight + EPSILON
        totals[item] = 0
        _write_top_k(scratch, count, scale, max_count, out, item)
