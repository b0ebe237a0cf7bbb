"""The interpreters of row programs. `row_instructions.py` describes their memory.

It allocates nothing, so it is compiled without numba's reference counts, which would cost more than most
instructions. Unsigned indices spare numba its test for negative ones.
"""

from typing import Any

from numba import njit, types, uint64

from podium.arrays import Array
from podium.compiled.row_instructions import (
    COUNT,
    FLOAT32,
    INTEGER,
    LENGTH,
    OPCODE,
    OPERANDS,
    PRODUCT_BLOCK_SIZE,
    RESULT,
    RESULT_TYPE,
    TABLE,
    Opcode,
    apply_operator,
    multiply_lanes,
)
from podium.compiled.vectors import prefetch_element

MAX_EXACT_INTEGER = 2.0**53
CACHE_LINE_BYTES = 64
PREFETCH_ROWS = 6
BLOCK_LANE_COUNT = 32
"""The number of rows of a batch that are evaluated together."""

_compile_helper = njit(cache=True, error_model="numpy", _nrt=False, no_cpython_wrapper=True)


@njit(cache=True, fastmath={"contract"}, _nrt=False, no_cpython_wrapper=True)
def _multiply_row(  # noqa: C901
    instruction: Any, addresses: Array, memory: Array, tables: Array, scratch: Array
) -> None:
    """Do what `multiply_lanes` does, with the same bits, for one row and a matrix of [LENGTH, COUNT]."""
    result, count = uint64(instruction[RESULT]), uint64(instruction[COUNT])
    operands, length = uint64(instruction[OPERANDS]), instruction[LENGTH]
    rows, sums = scratch, scratch[PRODUCT_BLOCK_SIZE:]
    line_size = uint64(CACHE_LINE_BYTES // tables.itemsize)
    for index in range(count):
        memory[result + index] = memory[addresses[operands + uint64(length) + index]]
    for start in range(0, length, PRODUCT_BLOCK_SIZE):
        # Most one-hot and rectified values are 0, and reading the matrix is the bottleneck.
        row_count, first = uint64(0), operands + uint64(start)
        for row in range(uint64(min(PRODUCT_BLOCK_SIZE, length - start))):
            rows[row_count] = row
            row_count += uint64(memory[addresses[first + row]] != 0)
        for index in range(count):
            sums[index] = 0
        matrix = uint64(instruction[TABLE]) + uint64(start) * count
        for position in range(uint64(0), row_count - row_count % uint64(2), uint64(2)):
            row, next_row = uint64(rows[position]), uint64(rows[position + uint64(1)])
            factor = tables.dtype.type(memory[addresses[first + row]])
            next_factor = tables.dtype.type(memory[addresses[first + next_row]])
            offset, next_offset = matrix + row * count, matrix + next_row * count
            for later in range(position + uint64(PREFETCH_ROWS), position + uint64(PREFETCH_ROWS + 2)):
                later_row = uint64(rows[later]) if later < row_count else row + uint64(later - position)
                for index in range(uint64(0), count, line_size):
                    prefetch_element(tables, matrix + later_row * count + index)
            for index in range(count):
                total = sums[index] + factor * tables[offset + index]
                sums[index] = total + next_factor * tables[next_offset + index]
        if row_count % uint64(2):
            row = uint64(rows[row_count - uint64(1)])
            factor = tables.dtype.type(memory[addresses[first + row]])
            for index in range(count):
                sums[index] += factor * tables[matrix + row * count + index]
        for index in range(count):
            memory[result + index] = tables.dtype.type(sums[index] + memory[result + index])


@_compile_helper
def _search_key(tables: Array, start: int, length: int, key: float) -> float:
    """From `start`, `tables` holds `length` sorted keys, their values, the default, and the value of NaN."""
    low, size = start, length
    while size > 0:
        half = size >> 1
        is_below = tables[uint64(low + half)] < key
        low += (size - half) * is_below
        size = half
    if low < start + length and tables[uint64(low)] == key:
        return float(tables[uint64(low + length)])
    return float(tables[start + 2 * length + (key != key)])


@njit(inline="always")
def _read_lane(memory: Array, constant_count: int, address: int, lane: int) -> float:
    return float(memory[address + lane * uint64(address >= constant_count)])


@_compile_helper
def _look_up_values(  # noqa: C901
    lane_count: int,
    instruction: Any,
    constant_count: int,
    addresses: Array,
    memory: Array,
    doubles: Array,
    singles: Array,
) -> bool:
    """Execute a GATHER, SEARCH or WALK, one lane at a time. Return False if an index is out of range."""
    lanes, result, count = uint64(lane_count), uint64(instruction[RESULT]), uint64(instruction[COUNT])
    operands, table, length = uint64(instruction[OPERANDS]), instruction[TABLE], instruction[LENGTH]
    if instruction[OPCODE] == Opcode.GATHER:
        # The operands are the offsets of each value's row and column in a table of `length` values.
        is_single = instruction[RESULT_TYPE] == FLOAT32
        for index in range(count):
            address, column = addresses[operands + index], int(memory[addresses[operands + count + index]])
            for lane in range(lanes):
                row = _read_lane(memory, constant_count, address, lane)
                if not 0 <= row < length:
                    return False
                position = uint64(table + int(row) + column)
                memory[result + index * lanes + lane] = singles[position] if is_single else doubles[position]
    elif instruction[OPCODE] == Opcode.SEARCH:
        for index in range(count):
            for lane in range(lanes):
                key = _read_lane(memory, constant_count, addresses[operands + index], lane)
                memory[result + index * lanes + lane] = _search_key(doubles, table, length, key)
    else:
        # The table holds the offsets of `length` roots, then the nodes. The offset of a leaf is negated. A
        # split is its feature, threshold, direction of NaN and two children. A leaf is its target and weight.
        for index in range(count * lanes):
            memory[result + index] = 0
        for tree in range(length):
            for lane in range(lanes):
                node = int(doubles[table + tree])
                while node > 0:
                    node += table
                    address = addresses[operands + uint64(doubles[uint64(node)])]
                    value = _read_lane(memory, constant_count, address, lane)
                    is_missing_left = (value != value) & (doubles[uint64(node + 2)] != 0)
                    goes_left = (value <= doubles[uint64(node + 1)]) | is_missing_left
                    node = int(doubles[uint64(node + 4 - goes_left)])
                memory[result + uint64(doubles[table - node]) * lanes + lane] += doubles[table - node + 1]
    return True


@njit(inline="always")
def _run_instructions(lane_count: int, first_row: int, batch: Any, workspace: Any, program: Any) -> bool:  # noqa: C901
    """Evaluate `lane_count` rows from `first_row`. Lanes beyond the last row repeat it."""
    row_count, inputs, double_outputs, single_outputs = batch
    memory, double_scratch, single_scratch = workspace
    constant_count, instructions, addresses, doubles, singles = program
    lanes, is_valid = uint64(lane_count), True
    for position in range(len(instructions)):
        fields = instructions[position]
        instruction = (fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6])
        opcode, result, count = instruction[OPCODE], uint64(instruction[RESULT]), instruction[COUNT]
        is_single = instruction[RESULT_TYPE] == FLOAT32
        if opcode <= Opcode.SUM:
            apply_operator(lane_count, instruction, constant_count, addresses, memory)
        elif opcode == Opcode.PRODUCT and lane_count == 1 and is_single:
            _multiply_row(instruction, addresses, memory, singles, single_scratch)
        elif opcode == Opcode.PRODUCT and lane_count == 1:
            _multiply_row(instruction, addresses, memory, doubles, double_scratch)
        elif opcode == Opcode.PRODUCT and is_single:
            multiply_lanes(
                lane_count, instruction, constant_count, addresses, memory, singles, single_scratch
            )
        elif opcode == Opcode.PRODUCT:
            multiply_lanes(
                lane_count, instruction, constant_count, addresses, memory, doubles, double_scratch
            )
        elif opcode == Opcode.LOAD:
            start = instruction[TABLE] * row_count + (len(inputs) if instruction[TABLE] < 0 else 0)
            for index in range(count):
                for lane in range(lane_count):
                    source = uint64(start + min(first_row + lane, row_count - 1) * count + index)
                    memory[result + uint64(index * lane_count + lane)] = inputs[source]
        elif opcode == Opcode.STORE:
            start = instruction[TABLE] * row_count + first_row * count
            for index in range(count):
                address = addresses[uint64(instruction[OPERANDS] + index)]
                for lane in range(min(lane_count, row_count - first_row)):
                    value = _read_lane(memory, constant_count, address, uint64(lane))
                    if is_single:
                        single_outputs[uint64(start + lane * count + index)] = value
                    else:
                        double_outputs[uint64(start + lane * count + index)] = value
        else:
            is_valid = _look_up_values(
                lanes, instruction, constant_count, addresses, memory, doubles, singles
            )
        if instruction[RESULT_TYPE] == INTEGER and opcode != Opcode.STORE:
            for index in range(count * lane_count):
                is_valid &= abs(memory[result + uint64(index)]) < MAX_EXACT_INTEGER
        if not is_valid:
            return False
    return True


@njit(cache=True, nogil=True, error_model="numpy", _nrt=False)
def run_row(batch: Any, workspace: Any, program: Any) -> bool:
    """Execute a program of one lane on a batch of one row.

    Args:
        batch: The row count, the inputs, and the arrays that receive the float64 and the float32 outputs. A
            tensor starts at the row count times the TABLE of its LOAD or STORE, from the end if negative.
        workspace: The memory, and a scratch array as float64 and as float32.
        program: The number of constants, the instructions, [I, 7], the addresses of their operands, and the
            float64 and the float32 tables.

    Returns:
        False if an index is out of range, or an integer is too large for a double.
    """
    return _run_instructions(1, 0, batch, workspace, program)


@njit(cache=True, nogil=True, error_model="numpy", _nrt=False)
def run_blocks(batch: Any, workspace: Any, program: Any) -> bool:
    """Do the same for a program of `BLOCK_LANE_COUNT` lanes, on any number of rows."""
    for first_row in range(0, batch[0], BLOCK_LANE_COUNT):
        if not _run_instructions(BLOCK_LANE_COUNT, first_row, batch, workspace, program):
            return False
    return True


_DOUBLES, _SINGLES = types.float64[::1], types.float32[::1]
SIGNATURE = (
    types.Tuple([types.int64, _DOUBLES, _DOUBLES, _SINGLES]),
    types.Tuple([_DOUBLES, _DOUBLES, _SINGLES]),
    types.Tuple([types.int64, types.int64[:, ::1], types.uint32[::1], _DOUBLES, _SINGLES]),
)
