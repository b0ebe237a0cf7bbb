"""Assembles the arrays that the kernels of `row_kernels.py` read."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from podium.arrays import Array
from podium.compiled import row_instructions
from podium.compiled.row_instructions import (
    COUNT,
    LENGTH,
    OPCODE,
    OPERANDS,
    PRODUCT_BLOCK_SIZE,
    RESULT,
    Opcode,
)
from podium.compiled.row_kernels import CACHE_LINE_BYTES, MAX_EXACT_INTEGER

CACHE_LINE_VALUES = CACHE_LINE_BYTES // 8
_RESULT_TYPES = {
    np.dtype(np.float64): row_instructions.FLOAT64,
    np.dtype(bool): row_instructions.FLOAT64,
    np.dtype(np.float32): row_instructions.FLOAT32,
    np.dtype(np.int64): row_instructions.INTEGER,
}


class UnsupportedNodeError(Exception):
    """A row program cannot evaluate the node, so onnxruntime must."""


def require_support(condition: object) -> None:
    """Raise `UnsupportedNodeError` unless `condition` is true."""
    if not condition:
        raise UnsupportedNodeError


@dataclass(frozen=True)
class Variable:
    """A tensor in a program's memory.

    Attributes:
        addresses: The virtual address of each element, in the tensor's shape. That of a constant is negative.
        dtype: The tensor's type in the graph.
    """

    addresses: Array
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape."""
        return self.addresses.shape


type Operand = Variable | Array
"""An array is a constant."""


@dataclass(frozen=True)
class Program:
    """A finished program.

    Attributes:
        arrays: The argument `program` of the kernels.
        constants: The start of the memory.
        memory_size: The number of doubles in the memory.
        scratch_size: The number of doubles that the products need.
    """

    arrays: tuple[Any, ...]
    constants: Array
    memory_size: int
    scratch_size: int

    def create_workspace(self) -> tuple[Array, Array, Array]:
        """Return the argument `workspace` of the kernels, which one thread at a time may use."""
        memory, scratch = map(_allocate_aligned, (self.memory_size, self.scratch_size))
        memory[: len(self.constants)] = self.constants
        return memory, scratch, scratch.view(np.float32)


class ProgramBuilder:
    """Collects a program's instructions, constants and tables. Equal constants and tables are stored once.

    A method raises `UnsupportedNodeError` for values that a double does not hold exactly.

    Args:
        lane_count: The number of rows that the program evaluates together.
    """

    def __init__(self, lane_count: int = 1) -> None:
        self.lane_count = lane_count
        self._instructions: list[tuple[int, ...]] = []
        self._addresses: list[Array] = [np.zeros(0, np.int64)]
        self._address_count = self._value_count = 0
        self._constants, self._doubles, self._singles = (
            _Pool(np.float64),
            _Pool(np.float64),
            _Pool(np.float32),
        )

    def store_operand(self, operand: Operand) -> Variable:
        """Return `operand` as a variable. A constant is added to the memory."""
        if isinstance(operand, Variable):
            return operand
        require_support(operand.dtype in _RESULT_TYPES)
        start = self._constants.add_values(operand)
        return Variable((~np.arange(start, start + operand.size)).reshape(operand.shape), operand.dtype)

    def add_instruction(
        self,
        opcode: Opcode,
        operands: list[Array],
        shape: tuple[int, ...],
        dtype: np.dtype,
        table: Array | int = 0,
        length: int = 0,
    ) -> Variable:
        """Add an instruction, and return its result.

        Args:
            opcode: The operation.
            operands: The addresses of each operand.
            shape: The result's shape.
            dtype: The result's type.
            table: The constants that `opcode` reads, or the offset of a LOAD or a STORE.
            length: Its meaning depends on `opcode`.
        """
        start, count = self._value_count, int(np.prod(shape))
        require_support(count and dtype in _RESULT_TYPES)
        if isinstance(table, np.ndarray):
            pool = self._singles if dtype == np.float32 and opcode != Opcode.SEARCH else self._doubles
            table = pool.add_values(table)
        fields = (opcode, _RESULT_TYPES[dtype], start, count, self._address_count, table, length)
        self._instructions.append(fields)
        self._addresses += [addresses.ravel() for addresses in operands]
        self._address_count += sum(addresses.size for addresses in operands)
        self._value_count += count
        return Variable(np.arange(start, start + count).reshape(shape), dtype)

    def apply_operator(self, opcode: Opcode, *operands: Operand | float, dtype: Any = None) -> Variable:
        """Apply `opcode` elementwise to the broadcast `operands`. `dtype` defaults to the first one's."""
        variables = [self.store_operand(np.array(x) if isinstance(x, float) else x) for x in operands]
        addresses = list(np.broadcast_arrays(*(variable.addresses for variable in variables)))
        dtype = np.dtype(dtype or variables[0].dtype)
        return self.add_instruction(opcode, addresses, addresses[0].shape, dtype)

    def build_program(self) -> Program:
        """Map the virtual addresses to a memory that is reused, so that it stays in the CPU cache."""
        instructions = np.array(self._instructions, np.int64).reshape(-1, 7)
        addresses, constants = np.concatenate(self._addresses), self._constants.concatenate_values()
        constant_count = len(constants) + -len(constants) % CACHE_LINE_VALUES
        is_variable, indices = addresses >= 0, np.arange(len(instructions))
        readers = np.repeat(indices, np.diff(instructions[:, OPERANDS], append=len(addresses)))[is_variable]
        writers = np.repeat(indices, instructions[:, COUNT])[addresses[is_variable]]
        last_readers = indices.copy()
        np.maximum.at(last_readers, writers, readers)
        slots, slot_count = _allocate_slots(instructions[:, COUNT].tolist(), last_readers.tolist())
        operand_slots = addresses[is_variable] + (slots - instructions[:, RESULT])[writers]
        addresses = ~addresses
        addresses[is_variable] = constant_count + self.lane_count * operand_slots
        instructions[:, RESULT] = constant_count + self.lane_count * slots

        products = instructions[instructions[:, OPCODE] == Opcode.PRODUCT][:, [COUNT, LENGTH]]
        tables = (pool.concatenate_values() for pool in (self._doubles, self._singles))
        return Program(
            (constant_count, instructions, addresses.astype(np.uint32), *tables),
            constants,
            constant_count + self.lane_count * slot_count,
            PRODUCT_BLOCK_SIZE + self.lane_count * int(products.max(initial=0)),
        )


def _allocate_slots(counts: list[int], last_readers: list[int]) -> tuple[Array, int]:
    """Return the first slot of each instruction's result, and the number of slots.

    Args:
        counts: The number of values in each result.
        last_readers: The index of the instruction after which each result's slots are free.
    """
    sizes = [1 << (count - 1).bit_length() for count in counts]
    free_slots: defaultdict[int, list[int]] = defaultdict(list)
    expiring: defaultdict[int, list[int]] = defaultdict(list)
    slots, slot_count = [], 0
    for index, size in enumerate(sizes):
        if not free_slots[size]:
            free_slots[size].append(slot_count)
            slot_count += size
        slots.append(free_slots[size].pop())
        expiring[last_readers[index]].append(index)
        for writer in expiring.pop(index, ()):
            free_slots[sizes[writer]].append(slots[writer])
    return np.array(slots, np.int64), slot_count


def _allocate_aligned(size: int) -> Array:
    """Return `size` zeros that start at a cache line, since a vector that crosses one costs twice as much."""
    values = np.zeros(size + CACHE_LINE_VALUES)
    start = -values.ctypes.data // values.itemsize % CACHE_LINE_VALUES
    return values[start : start + size]


class _Pool:
    def __init__(self, dtype: type) -> None:
        self._dtype = dtype
        self._offsets: dict[bytes, int] = {}
        self._size = 0

    def add_values(self, values: Array) -> int:
        """Append the flattened `values` unless the pool has them, and return their offset."""
        part: Array = values.astype(self._dtype)
        if values.dtype.kind in "iu" and part.dtype == np.float64:
            require_support(np.abs(part).max(initial=0) < MAX_EXACT_INTEGER)
        if (key := part.tobytes()) not in self._offsets:
            self._offsets[key] = self._size
            self._size += part.size
        return self._offsets[key]

    def concatenate_values(self) -> Array:
        return np.frombuffer(b"".join(self._offsets), self._dtype).copy()
