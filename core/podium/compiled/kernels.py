"""The kernels that score trees. `forest.py` builds their arrays.

A value's *rank* is the number of its feature's thresholds below it, so `x > threshold` is a comparison of
ranks. Feature `f` has two rank columns, which differ only for NaN: `2f` sends it left and `2f + 1` right.

Both kernels add leaves in tree order, so a row's result does not depend on its batch. Unsigned indices spare
numba its test for negative ones.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from podium.arrays import Array
from podium.compiled.vectors import prefetch_element

BLOCK_SIZE = 256
"""The number of rows, or of trees for one row, that are evaluated together."""
VECTOR_SIZE = 64
BYTE_MAX = 255


# A split is 64 bits. From the lowest: rank column, whether each child is a split, the distance to the left
# child, and the threshold's rank. The right child follows the left. A leaf is its float64 weight.
FLAG_SHIFT, OFFSET_SHIFT, RANK_SHIFT = 16, 18, 40
COLUMN_MAX = (1 << FLAG_SHIFT) - 1
OFFSET_MAX = (1 << RANK_SHIFT - OFFSET_SHIFT) - 1
RANK_MAX = (1 << 64 - RANK_SHIFT) - 1

# A walk in progress is 64 bits: its node's address, and above that its index.
WALK_SHIFT = 32
ADDRESS_MAX = (1 << WALK_SHIFT) - 1

# The rows of `trees`, [6, trees]. A tree that is too large for byte tests has a TEST_COUNT of 0.
ROOT, TARGET, FIRST_LEAF, FIRST_TEST, TEST_COUNT, IS_SYMMETRIC = range(6)

TESTS_PER_WALK = 6
"""Walking one row through a tree takes about as long as this many byte tests of a block."""


def _define_byte_tests(is_symmetric: bool) -> Any:
    """Define a function that finds one tree's leaf index for each row of a block.

    Each row holds the index of the first leaf under its current node. Splits are applied in preorder: a row
    that is at the split and exceeds the threshold skips the left child's leaves. In a symmetric tree one test
    applies to every row of a level. The vectors are target-independent: LLVM lowers them to the processor's.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        bins, columns, operands, leaves = (
            context.make_array(array_type)(context, builder, array).data
            for array_type, array in zip(signature.args[:4], arguments, strict=False)
        )
        start, count = arguments[4:]
        vector_type, index_type = ir.VectorType(ir.IntType(8), VECTOR_SIZE), start.type
        zeros, offsets = vector_type(None), range(0, BLOCK_SIZE, VECTOR_SIZE)

        def get_pointer(base: Any, offset: int) -> Any:
            return builder.bitcast(builder.gep(base, [index_type(offset)]), vector_type.as_pointer())

        def broadcast_operand(test: Any, field: int) -> Any:
            index = builder.add(builder.mul(test, index_type(3)), index_type(field))
            first = builder.insert_element(zeros, builder.load(builder.gep(operands, [index])), index_type(0))
            return builder.shuffle_vector(first, zeros, ir.VectorType(ir.IntType(32), VECTOR_SIZE)(None))

        states = [cgutils.alloca_once_value(builder, zeros) for _ in offsets]
        with cgutils.for_range(builder, count) as loop:
            test = builder.add(start, loop.index)
            column = builder.zext(builder.load(builder.gep(columns, [test])), index_type)
            column_bins = builder.gep(bins, [builder.mul(column, index_type(BLOCK_SIZE))])
            threshold, first_leaf, skipped = (broadcast_operand(test, field) for field in range(3))
            for offset, state in zip(offsets, states, strict=True):
                leaf, values = builder.load(state), builder.load(get_pointer(column_bins, offset), align=1)
                goes_right = builder.icmp_unsigned(">", values, threshold)
                if not is_symmetric:
                    goes_right = builder.and_(goes_right, builder.icmp_unsigned("==", leaf, first_leaf))
                builder.store(builder.add(leaf, builder.select(goes_right, skipped, zeros)), state)
        for offset, state in zip(offsets, states, strict=True):
            builder.store(builder.load(state), get_pointer(leaves, offset), align=1)

    @intrinsic
    def apply_tests(
        _: Any, bins: Any, columns: Any, operands: Any, leaves: Any, start: Any, count: Any
    ) -> Any:
        return types.void(bins, columns, operands, leaves, types.int64, types.int64), generate_code

    return apply_tests


_apply_tests = _define_byte_tests(is_symmetric=False)
_apply_symmetric_tests = _define_byte_tests(is_symmetric=True)


@njit(inline="always")
def _walk_trees(
    nodes: Array, ranks: Array, addresses: Array, active: Array, count: int, stride: int, step: int
) -> None:
    """Advance `addresses[:count]` from roots to leaves, one level per pass, without data-dependent branches.

    Walk `i` reads rank column `c` at `ranks[c * stride + i * step]`. The walks are independent, so their
    cache misses overlap. Each pass keeps in `active` only those that have not reached a leaf.
    """
    active_count = uint64(count)
    for index in range(active_count):
        active[index] = addresses[index] | index << uint64(WALK_SHIFT)
        prefetch_element(nodes, addresses[index])
    while active_count:
        remaining = uint64(0)
        for index in range(active_count):
            state = active[index]
            node, walk = nodes[state & uint64(ADDRESS_MAX)], state >> uint64(WALK_SHIFT)
            rank = ranks[(node & uint64(COLUMN_MAX)) * uint64(stride) + walk * uint64(step)]
            side = uint64(uint64(rank) > node >> uint64(RANK_SHIFT))
            state += (node >> uint64(OFFSET_SHIFT) & uint64(OFFSET_MAX)) + side
            addresses[walk] = address = state & uint64(ADDRESS_MAX)
            prefetch_element(nodes, address)
            active[remaining] = state
            remaining += node >> side >> uint64(FLAG_SHIFT) & uint64(1)
        active_count = remaining


@intrinsic
def _advance_if_below(_: Any, index: Any, distance: Any, threshold: Any, value: Any) -> Any:
    """Return `index + distance` if `threshold < value`, else `index`, without a branch."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        index, distance, threshold, value = arguments
        is_below = builder.fcmp_ordered("<", threshold, value)
        selected = builder.select(is_below, builder.add(index, distance), index)
        selected.set_metadata("unpredictable", builder.module.add_metadata([]))
        return selected

    return types.uint64(types.uint64, types.uint64, types.float64, types.float64), generate_code


@intrinsic
def _allocate_stack(_: Any, count: Any, number_class: Any) -> Any:
    """Return a pointer to `count` numbers of `number_class`, which last until the kernel returns."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.alloca(context.get_data_type(number_class.dtype), arguments[0])

    return types.CPointer(number_class.dtype)(types.int64, number_class), generate_code


@njit(cache=True, nogil=True, _nrt=False)
def score_rows(
    matrix: Array,
    scores: Array,
    features: Array,
    thresholds: Array,
    nodes: Array,
    weights: Array,
    trees: Array,
) -> None:
    """Add the trees' leaves to `scores`, [rows, targets], walking several trees at once for each row.

    It uses neither the heap nor numba's reference counts, which take as long as a hundred trees.
    """
    ranks = _allocate_stack(2 * len(features), np.uint32)
    addresses, active = _allocate_stack(BLOCK_SIZE, np.uint64), _allocate_stack(BLOCK_SIZE, np.uint64)
    tree_count = trees.shape[1]
    for row in range(len(matrix)):
        for feature in range(len(features)):
            value = matrix[row, uint64(features[feature, 0])]
            start, size = uint64(features[feature, 1]), uint64(features[feature, 2])
            low = start
            while size > uint64(1):
                half = size >> uint64(1)
                low = _advance_if_below(low, half, thresholds[low + half], value)
                size -= half
            rank = low - start + uint64(thresholds[low] < value)
            ranks[2 * feature] = rank
            ranks[2 * feature + 1] = rank | uint64(RANK_MAX * (value != value))
        for first in range(0, tree_count, BLOCK_SIZE):
            count = min(BLOCK_SIZE, tree_count - first)
            for walk in range(uint64(count)):
                addresses[walk] = trees[ROOT, uint64(first) + walk]
            _walk_trees(nodes, ranks, addresses, active, count, 1, 0)
            # The sum stays in a register while the target repeats, since a load would wait for each store.
            target = uint64(trees[TARGET, first])
            total = scores[row, target]
            for walk in range(uint64(count)):
                next_target = uint64(trees[TARGET, uint64(first) + walk])
                if next_target != target:
                    scores[row, target] = total
                    total = scores[row, next_target]
                target = next_target
                total += weights[addresses[walk]]
            scores[row, target] = total


@njit(inline="always")
def _rank_block(
    matrix: Array, first: int, count: int, features: Array, thresholds: Array, ranks: Array
) -> None:
    """Fill `ranks`, [2 * features * BLOCK_SIZE], by one interleaved binary search per feature."""
    values, lows = np.empty(BLOCK_SIZE), np.empty(BLOCK_SIZE, np.uint64)
    row_count = uint64(count)
    for feature in range(len(features)):
        column = uint64(features[feature, 0])
        start, size = uint64(features[feature, 1]), uint64(features[feature, 2])
        for row in range(row_count):
            values[row] = matrix[uint64(first) + row, column]
            lows[row] = start
        while size > uint64(1):
            half = size >> uint64(1)
            for row in range(row_count):
                lows[row] = _advance_if_below(lows[row], half, thresholds[lows[row] + half], values[row])
            size -= half
        offset = uint64(2 * feature * BLOCK_SIZE)
        for row in range(row_count):
            rank = lows[row] - start + uint64(thresholds[lows[row]] < values[row])
            ranks[offset + row] = rank
            ranks[offset + uint64(BLOCK_SIZE) + row] = rank | uint64(RANK_MAX * (values[row] != values[row]))


@njit(inline="always")
def _bin_block(ranks: Array, count: int, windows: Array, bins: Array) -> None:
    """Fill each byte column of `bins` with a window of 256 ranks from one rank column."""
    for column in range(len(windows)):
        source, lowest = uint64(windows[column, 0] * BLOCK_SIZE), windows[column, 1]
        destination = uint64(column * BLOCK_SIZE)
        for row in range(uint64(count)):
            bins[destination + row] = min(max(np.int32(ranks[source + row] - lowest), 0), BYTE_MAX)


@njit(cache=True, nogil=True)
def score_blocks(
    matrix: Array,
    scores: Array,
    features: Array,
    thresholds: Array,
    nodes: Array,
    weights: Array,
    trees: Array,
    windows: Array,
    test_columns: Array,
    test_operands: Array,
    leaf_weights: Array,
) -> None:
    """Write the sums of the trees' leaves to `scores`, [rows, targets], for a block of rows at a time."""
    ranks = np.empty(2 * len(features) * BLOCK_SIZE, np.uint32)
    buffer = np.zeros(len(windows) * BLOCK_SIZE + VECTOR_SIZE, np.uint8)
    # A vector load that crosses a cache line costs twice as much.
    bins = buffer[-np.int64(buffer.ctypes.data) % VECTOR_SIZE :]
    addresses, active = np.empty(BLOCK_SIZE, np.uint64), np.empty(BLOCK_SIZE, np.uint64)
    leaves, sums = np.empty(BLOCK_SIZE, np.uint8), np.zeros(scores.shape[1] * BLOCK_SIZE)
    for first in range(0, len(matrix), BLOCK_SIZE):
        count = min(BLOCK_SIZE, len(matrix) - first)
        row_count = uint64(count)
        _rank_block(matrix, first, count, features, thresholds, ranks)
        _bin_block(ranks, count, windows, bins)
        for tree in range(trees.shape[1]):
            offset, first_leaf = uint64(trees[TARGET, tree] * BLOCK_SIZE), uint64(trees[FIRST_LEAF, tree])
            first_test, test_count = trees[FIRST_TEST, tree], trees[TEST_COUNT, tree]
            if 0 < test_count <= TESTS_PER_WALK * count:
                if trees[IS_SYMMETRIC, tree]:
                    _apply_symmetric_tests(bins, test_columns, test_operands, leaves, first_test, test_count)
                else:
                    _apply_tests(bins, test_columns, test_operands, leaves, first_test, test_count)
                for row in range(row_count):
                    sums[offset + row] += leaf_weights[first_leaf + uint64(leaves[row])]
            else:
                addresses.fill(trees[ROOT, tree])
                _walk_trees(nodes, ranks, addresses, active, count, BLOCK_SIZE, 1)
                for row in range(row_count):
                    sums[offset + row] += weights[addresses[row]]
        _move_sums(sums, first, count, scores)


@njit(inline="always")
def _move_sums(sums: Array, first: int, count: int, scores: Array) -> None:
    """Transpose `sums`, [targets * BLOCK_SIZE], into `scores[first : first + count]`, and reset it to 0."""
    for target in range(scores.shape[1]):
        for row in range(count):
            index = uint64(target * BLOCK_SIZE + row)
            scores[uint64(first + row), uint64(target)] = sums[index]
            sums[index] = 0.0


_FLOATS, _TABLE = types.float64[::1], types.int64[:, ::1]
_MATRIX = types.Array(types.float64, 2, "C", readonly=True)
_COMMON = (_MATRIX, types.float64[:, ::1], _TABLE, _FLOATS, types.uint64[::1], _FLOATS, _TABLE)
SIGNATURES = {
    score_rows: _COMMON,
    score_blocks: (*_COMMON, _TABLE, types.uint32[::1], types.uint8[:, ::1], _FLOATS),
}
