"""The fused distance, exponential and sum of a kernel expansion, and the search for nearest neighbors.

Loops are vectorized over centers, never over rows, so a row's result does not depend on its batch.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from podium.arrays import Array
from podium.compiled.vectors import (
    broadcast_value,
    call_intrinsic,
    count_accumulators,
    emit_exponential,
    emit_prefetch,
    emit_square_root,
    get_vector_pointer,
)

BLOCK_SIZE = 32
"""The number of centers that are evaluated together, in registers."""
CHUNK_BLOCKS = 8
"""A group of rows reads this many blocks while they are in the CPU cache."""
CHUNK_SIZE = CHUNK_BLOCKS * BLOCK_SIZE
PREFETCH_DISTANCE = 24 * BLOCK_SIZE
"""A single row waits for memory, so it requests the coordinates this far ahead."""
MAX_TILE_ROWS = 3
MAX_GROUP_ROWS = 96
"""The number of rows whose queries stay in the CPU cache while all chunks are read."""
SCRATCH_SHAPE = (MAX_TILE_ROWS, CHUNK_SIZE)
_DOUBLES = ir.VectorType(ir.DoubleType(), BLOCK_SIZE)


def _emit_distances(builder: Any, row_count: int, *arrays: Any) -> None:
    """Emit the loops of `_compute_squared_distances` on its `arrays`, for `row_count` rows at once."""
    queries, rows, centers, offsets, values = arrays
    block_count, column_count, _ = cgutils.unpack_tuple(builder, centers.shape)
    integer = block_count.type
    row_indices = [builder.load(builder.gep(rows.data, [integer(index)])) for index in range(row_count)]
    starts = [builder.gep(queries.data, [builder.mul(row, column_count)]) for row in row_indices]
    sums = [cgutils.alloca_once(builder, _DOUBLES) for _ in starts]

    def get_pointer(array: Any, block: Any) -> Any:
        return get_vector_pointer(builder, array.data, builder.mul(block, integer(BLOCK_SIZE)), BLOCK_SIZE)

    with cgutils.for_range(builder, block_count) as block:
        for total in sums:
            builder.store(builder.load(get_pointer(offsets, block.index), align=8), total)
        with cgutils.for_range(builder, column_count) as column:
            index = builder.add(builder.mul(block.index, column_count), column.index)
            coordinates = builder.load(get_pointer(centers, index), align=4)
            if row_count == 1:
                for offset in (PREFETCH_DISTANCE, PREFETCH_DISTANCE + BLOCK_SIZE // 2):
                    position = builder.add(builder.mul(index, integer(BLOCK_SIZE)), integer(offset))
                    emit_prefetch(builder, centers.data, position)
            if coordinates.type != _DOUBLES:
                coordinates = builder.fpext(coordinates, _DOUBLES)
            for start, total in zip(starts, sums, strict=True):
                weight = broadcast_value(builder, builder.load(builder.gep(start, [column.index])), _DOUBLES)
                builder.store(
                    call_intrinsic("fmuladd", builder, weight, coordinates, builder.load(total)), total
                )
        for position, total in enumerate(sums):
            index = builder.add(block.index, integer(position * CHUNK_BLOCKS))
            builder.store(builder.load(total), get_pointer(values, index), align=8)


@intrinsic
def _compute_squared_distances(
    _: Any, queries: Any, rows: Any, centers: Any, offsets: Any, values: Any
) -> Any:
    """Write `queries[row] @ centers + offsets` to `values`, for the first of `rows`, and return their count.

    `centers` is a chunk, [blocks, K, BLOCK_SIZE], and `values` has `SCRATCH_SHAPE`. Rows that are evaluated
    together share the loading and conversion of the centers.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        arrays = [
            context.make_array(array_type)(context, builder, array)
            for array_type, array in zip(signature.args, arguments, strict=True)
        ]
        integer = arrays[1].nitems.type
        tile_rows = min(count_accumulators(context, 8 * BLOCK_SIZE), MAX_TILE_ROWS)
        is_full = builder.icmp_signed(">=", arrays[1].nitems, integer(tile_rows))
        with builder.if_else(is_full) as branches:
            for branch, row_count in zip(branches, (tile_rows, 1), strict=True):
                with branch:
                    _emit_distances(builder, row_count, *arrays)
        return builder.select(is_full, integer(tile_rows), integer(1))

    return types.int64(queries, rows, centers, offsets, values), generate_code


@intrinsic
def _apply_kernel(_: Any, values: Any, log_amplitude: Any, smoothness: Any) -> Any:
    """Replace the squared distances `values`, whole blocks, by the kernel's values."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        log_amplitudes, smoothnesses = (broadcast_value(builder, value, _DOUBLES) for value in arguments[1:])
        integer = array.nitems.type
        with cgutils.for_range_slice(builder, integer(0), array.nitems, integer(BLOCK_SIZE)) as (start, _):
            pointer = get_vector_pointer(builder, array.data, start, BLOCK_SIZE)
            distances = emit_square_root(context, builder, builder.load(pointer, align=8))
            decays = emit_exponential(builder, builder.fsub(log_amplitudes, distances))
            factors = call_intrinsic("fmuladd", builder, smoothnesses, distances, 1.0)
            builder.store(builder.fmul(decays, factors), pointer, align=8)

    return types.void(values, types.float64, types.float64), generate_code


@njit(cache=True, fastmath={"contract", "reassoc"}, _nrt=False, no_cpython_wrapper=True)
def _sum_products(first: Array, second: Array) -> float:
    """Only this function may reorder additions: that would undo the rounding in `emit_exponential`."""
    total = 0.0
    for index in range(uint64(len(first))):
        total += first[index] * second[index]
    return total


@njit(cache=True, nogil=True, error_model="numpy", _nrt=False)
def add_term(
    queries: Array,
    cells: Array,
    order: Array,
    scores: Array,
    scratch: Array,
    centers: Array,
    offsets: Array,
    coefficients: Array,
    log_amplitude: float,
    smoothness: float,
) -> None:
    """Add one term to `scores`. Each per-cell array has one entry for each cell, or one for all cells.

    Args:
        queries: [N, K].
        cells: [N], taken modulo the number of cells.
        order: The rows, sorted by cell so that a cell's centers stay in the CPU cache.
        scores: [N, width].
        scratch: Has `SCRATCH_SHAPE`.
        centers: [cells, blocks, K, BLOCK_SIZE].
        offsets: [cells, M], where M is blocks times BLOCK_SIZE.
        coefficients: [cells, width, M].
        log_amplitude: The logarithm of the kernel at distance 0.
        smoothness: 1 for the factor `1 + r`, otherwise 0.
    """
    is_shared = len(centers) == len(offsets) == len(coefficients) == 1
    first = 0
    while first < len(order):
        cell, stop = cells[order[first]], first + 1
        while stop < min(len(order), first + MAX_GROUP_ROWS) and (is_shared or cells[order[stop]] == cell):
            stop += 1
        cell_centers, cell_offsets = centers[cell % len(centers)], offsets[cell % len(offsets)]
        cell_coefficients = coefficients[cell % len(coefficients)]
        for block in range(0, len(cell_centers), CHUNK_BLOCKS):
            start, chunk = block * BLOCK_SIZE, cell_centers[block : block + CHUNK_BLOCKS]
            rows = order[first:stop]
            while len(rows):
                count = _compute_squared_distances(queries, rows, chunk, cell_offsets[start:], scratch)
                for index in range(count):
                    values = scratch[index][: len(chunk) * BLOCK_SIZE]
                    _apply_kernel(values, log_amplitude, smoothness)
                    for target in range(scores.shape[1]):
                        scores[rows[index], target] += _sum_products(
                            values, cell_coefficients[target][start:]
                        )
                rows = rows[count:]
        first = stop


@njit(cache=True, nogil=True, error_model="numpy")
def add_neighbors(
    queries: Array,
    cells: Array,
    order: Array,
    scores: Array,
    scratch: Array,
    centers: Array,
    offsets: Array,
    coefficients: Array,
    neighbor_count: int,
    distance_offset: float,
) -> None:
    """Add the weighted coefficients of each row's nearest centers to `scores`, as `NeighborTerm` defines.

    Args:
        queries: [N, K].
        cells: Unused, since all cells share the centers.
        order: The rows, in any order.
        scores: [N, width].
        scratch: Has `SCRATCH_SHAPE`.
        centers: [blocks, K, BLOCK_SIZE].
        offsets: [blocks * BLOCK_SIZE].
        coefficients: [M, width], without the padding of the last block.
        neighbor_count: From 1 to M.
        distance_offset: Is added to each distance.
    """
    smallest = np.full((len(queries), neighbor_count), np.inf)
    nearest = np.zeros((len(queries), neighbor_count), np.int64)
    for block in range(0, len(centers), CHUNK_BLOCKS):
        start, chunk = block * BLOCK_SIZE, centers[block : block + CHUNK_BLOCKS]
        first = stop = 0
        for position, row in enumerate(order):
            if position == stop:
                first = position
                stop += _compute_squared_distances(queries, order[first:], chunk, offsets[start:], scratch)
            values, limit = scratch[position - first], smallest[row, -1]
            for index in range(uint64(min(len(values), len(coefficients) - start))):
                if values[index] < limit:
                    rank = neighbor_count - 1
                    while rank and smallest[row, rank - 1] > values[index]:
                        smallest[row, rank], nearest[row, rank] = (
                            smallest[row, rank - 1],
                            nearest[row, rank - 1],
                        )
                        rank -= 1
                    smallest[row, rank], nearest[row, rank] = values[index], start + np.int64(index)
                    limit = smallest[row, -1]
    for row in range(len(queries)):
        last_weight = 1 / (math.sqrt(smallest[row, -1]) + distance_offset)
        for rank in range(neighbor_count):
            weight = 1 / (math.sqrt(smallest[row, rank]) + distance_offset) - last_weight
            for target in range(scores.shape[1]):
                scores[row, target] += weight * coefficients[nearest[row, rank], target]


_MATRIX, _INDICES = types.float64[:, ::1], types.int64[::1]
_PER_ROW = (types.Array(types.float64, 2, "C", readonly=True), _INDICES, _INDICES, _MATRIX, _MATRIX)
_PER_TERM = (_MATRIX, types.float64[:, :, ::1], types.float64, types.float64)
SIGNATURES = {
    np.dtype(name): (*_PER_ROW, getattr(types, name)[:, :, :, ::1], *_PER_TERM)
    for name in ("float32", "float64")
}
"""The signature of `add_term` for each type of centers."""
NEIGHBOR_SIGNATURES = {
    np.dtype(name): (
        *(*_PER_ROW, getattr(types, name)[:, :, ::1]),
        *(types.float64[::1], _MATRIX, types.int64, types.float64),
    )
    for name in ("float32", "float64")
}
"""The signature of `add_neighbors` for each type of centers."""
