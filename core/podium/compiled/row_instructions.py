"""The instruction set of a row program, and the vector code of its arithmetic.

Every value is a double in one array, `memory`. It starts with the constants. Each other value has one element
for each lane, that is, for each of the rows that are evaluated together. An instruction writes `count`
adjacent values, and reads its operands through `addresses`, so reshaping, concatenating and broadcasting need
no instruction.

numba invalidates its cache by a kernel's source file, so a change here needs one in `row_kernels.py` too.
"""

import math
from collections.abc import Callable
from enum import IntEnum, auto
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from podium.compiled.vectors import (
    MAX_EXPONENT,
    broadcast_value,
    call_intrinsic,
    count_accumulators,
    emit_exponential,
    emit_polynomial,
    emit_prefetch,
    get_vector_pointer,
)

PRODUCT_BLOCK_SIZE = 256
"""onnxruntime sums this many products before it adds them to the result, and rounds accordingly."""
_COSINE_COEFFICIENTS = tuple(
    (-1) ** (degree // 2) * math.tau**degree / math.factorial(degree) for degree in range(20, -1, -2)
)


class Opcode(IntEnum):
    """An instruction's operation. A name in mixed case is that of the elementwise ONNX operator."""

    Add = auto()
    Sub = auto()
    Mul = auto()
    Div = auto()
    Max = auto()
    Min = auto()
    Less = auto()
    Greater = auto()
    Equal = auto()
    Pow = auto()
    Where = auto()
    Abs = auto()
    Floor = auto()
    Sqrt = auto()
    Log = auto()
    Exp = auto()
    IsNaN = auto()
    Cos = auto()
    Sigmoid = auto()
    SINGLE_EXP = auto()
    COPY = auto()
    TRUNCATE = auto()
    SUM = auto()
    GATHER = auto()
    SEARCH = auto()
    PRODUCT = auto()
    WALK = auto()
    LOAD = auto()
    STORE = auto()


FLOAT64, FLOAT32, INTEGER = range(3)
"""An instruction's result type. A FLOAT32 instruction reads its table from `singles`."""
OPCODE, RESULT_TYPE, RESULT, COUNT, OPERANDS, TABLE, LENGTH = range(7)
"""An instruction's fields. OPERANDS and TABLE are offsets, and LENGTH's meaning depends on the opcode."""


def _emit_extreme(comparison: str, builder: Any, first: Any, second: Any) -> Any:
    is_second = builder.or_(
        builder.fcmp_ordered(comparison, first, second), builder.fcmp_unordered("uno", second, second)
    )
    return builder.select(is_second, second, first)


def _emit_comparison(comparison: str, builder: Any, first: Any, second: Any) -> Any:
    mask = builder.fcmp_ordered(comparison, first, second)
    return builder.select(mask, *(broadcast_value(builder, value, first.type) for value in (1.0, 0.0)))


def _emit_selection(builder: Any, condition: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_unordered("!=", condition, condition.type(None)), first, second)


def _emit_single_exponential(builder: Any, x: Any) -> Any:
    return emit_exponential(
        builder, _emit_extreme(">", builder, x, broadcast_value(builder, MAX_EXPONENT, x.type))
    )


def _emit_sigmoid(builder: Any, x: Any) -> Any:
    ones = broadcast_value(builder, 1.0, x.type)
    return builder.fdiv(ones, builder.fadd(ones, _emit_single_exponential(builder, builder.fneg(x))))


def _emit_cosine(builder: Any, x: Any) -> Any:
    """Emit the cosine, to the precision of float32."""
    turns = builder.fmul(x, broadcast_value(builder, 1 / math.tau, x.type))
    turns = builder.fsub(turns, call_intrinsic("rint", builder, turns))
    return emit_polynomial(builder, _COSINE_COEFFICIENTS, builder.fmul(turns, turns))


_OPERATORS: dict[Opcode, tuple[int, Callable[..., Any]]] = {
    Opcode.Add: (2, ir.IRBuilder.fadd),
    Opcode.Sub: (2, ir.IRBuilder.fsub),
    Opcode.Mul: (2, ir.IRBuilder.fmul),
    Opcode.Div: (2, ir.IRBuilder.fdiv),
    Opcode.Max: (2, partial(_emit_extreme, "<")),
    Opcode.Min: (2, partial(_emit_extreme, ">")),
    Opcode.Less: (2, partial(_emit_comparison, "<")),
    Opcode.Greater: (2, partial(_emit_comparison, ">")),
    Opcode.Equal: (2, partial(_emit_comparison, "==")),
    Opcode.Pow: (2, partial(call_intrinsic, "pow")),
    Opcode.Where: (3, _emit_selection),
    Opcode.Abs: (1, partial(call_intrinsic, "fabs")),
    Opcode.Floor: (1, partial(call_intrinsic, "floor")),
    Opcode.Sqrt: (1, partial(call_intrinsic, "sqrt")),
    Opcode.Log: (1, partial(call_intrinsic, "log")),
    Opcode.Exp: (1, partial(call_intrinsic, "exp")),
    Opcode.IsNaN: (1, lambda builder, x: builder.uitofp(builder.fcmp_unordered("uno", x, x), x.type)),
    Opcode.Cos: (1, _emit_cosine),
    Opcode.Sigmoid: (1, _emit_sigmoid),
    Opcode.SINGLE_EXP: (1, _emit_single_exponential),
    Opcode.COPY: (1, lambda _, x: x),
    Opcode.TRUNCATE: (1, lambda builder, x: builder.fadd(call_intrinsic("trunc", builder, x), x.type(None))),
}
"""The operand count and the code of each elementwise operation."""


class _InstructionEmitter:
    """Emits the memory accesses of one instruction, given the first arguments of the intrinsics below."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.builder = builder
        self.lane_count = signature.args[0].literal_value
        self.fields = cgutils.unpack_tuple(builder, arguments[1])
        self._constant_count = arguments[2]
        self._addresses, self._memory, *self.other_arrays = (
            context.make_array(array_type)(context, builder, array).data
            for array_type, array in zip(signature.args[3:], arguments[3:], strict=True)
        )
        self.doubles = ir.VectorType(ir.DoubleType(), self.lane_count)

    def load_operand(self, index: Any) -> Any:
        """Return the lanes of the instruction's operand value number `index`."""
        builder = self.builder
        pointer = builder.gep(self._addresses, [builder.add(self.fields[OPERANDS], index)])
        address = builder.zext(builder.load(pointer), index.type)
        if self.lane_count == 1:
            return builder.load(get_vector_pointer(builder, self._memory, address, 1), align=8)
        result = cgutils.alloca_once(builder, self.doubles)
        with builder.if_else(builder.icmp_unsigned("<", address, self._constant_count)) as (
            constant,
            variable,
        ):
            with constant:
                value = builder.load(builder.gep(self._memory, [address]))
                builder.store(broadcast_value(builder, value, self.doubles), result)
            with variable:
                pointer = get_vector_pointer(builder, self._memory, address, self.lane_count)
                builder.store(builder.load(pointer, align=8), result)
        return builder.load(result)

    def get_result_pointer(self, index: Any) -> Any:
        """Return a pointer to the lanes of the instruction's result value number `index`."""
        address = self.builder.add(self.fields[RESULT], self.builder.mul(index, index.type(self.lane_count)))
        return get_vector_pointer(self.builder, self._memory, address, self.lane_count)

    def emit_elementwise_loop(self, operand_count: int, emit_result: Callable[..., Any]) -> None:
        """Emit the loop of an operation whose addresses list each of `operand_count` operands in turn."""
        builder, count = self.builder, self.fields[COUNT]
        is_single = builder.icmp_signed("==", self.fields[RESULT_TYPE], count.type(FLOAT32))
        with cgutils.for_range(builder, count) as loop:
            operands = [
                self.load_operand(builder.add(loop.index, builder.mul(count, count.type(position))))
                for position in range(operand_count)
            ]
            result, pointer = emit_result(builder, *operands), self.get_result_pointer(loop.index)
            with builder.if_else(is_single) as (single, double):
                with single:
                    rounded = builder.fptrunc(result, ir.VectorType(ir.FloatType(), self.lane_count))
                    builder.store(builder.fpext(rounded, self.doubles), pointer, align=8)
                with double:
                    builder.store(result, pointer, align=8)

    def emit_sum_loop(self) -> None:
        """Emit the loop of SUM, whose addresses list the LENGTH terms of each result in turn."""
        builder, length = self.builder, self.fields[LENGTH]
        total = cgutils.alloca_once(builder, self.doubles)
        with cgutils.for_range(builder, self.fields[COUNT]) as loop:
            builder.store(self.doubles(None), total)
            with cgutils.for_range(builder, length) as term:
                operand = self.load_operand(builder.add(builder.mul(loop.index, length), term.index))
                builder.store(builder.fadd(builder.load(total), operand), total)
            builder.store(builder.load(total), self.get_result_pointer(loop.index), align=8)


@intrinsic(prefer_literal=True)
def apply_operator(
    _: Any, lane_count: Any, instruction: Any, constant_count: Any, addresses: Any, memory: Any
) -> Any:
    """Execute `instruction`, whose opcode is at most SUM. `lane_count` must be a compile-time constant."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emitter = _InstructionEmitter(context, builder, signature, arguments)
        loops = {
            opcode: partial(emitter.emit_elementwise_loop, *entry) for opcode, entry in _OPERATORS.items()
        }
        end = builder.append_basic_block()
        switch = builder.switch(emitter.fields[OPCODE], end)
        for opcode, emit_loop in (loops | {Opcode.SUM: emitter.emit_sum_loop}).items():
            builder.position_at_end(block := builder.append_basic_block())
            switch.add_case(int(opcode), block)
            emit_loop()
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(lane_count, instruction, constant_count, addresses, memory), generate_code


@intrinsic(prefer_literal=True)
def multiply_lanes(
    _: Any,
    lane_count: Any,
    instruction: Any,
    constant_count: Any,
    addresses: Any,
    memory: Any,
    tables: Any,
    scratch: Any,
) -> Any:
    """Execute a PRODUCT: LENGTH factors times the matrix, [COUNT, LENGTH], plus COUNT further operands.

    `scratch` has the type of `tables`, and room for the factors.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emitter = _InstructionEmitter(context, builder, signature, arguments)
        (table_data, scratch_data), lanes = emitter.other_arrays, emitter.lane_count
        count, length = emitter.fields[COUNT], emitter.fields[LENGTH]
        vector_type, integer = ir.VectorType(table_data.type.pointee, lanes), count.type
        is_single = vector_type != emitter.doubles

        def load_operand(index: Any) -> Any:
            operand = emitter.load_operand(index)
            return builder.fptrunc(operand, vector_type) if is_single else operand

        def get_factor_pointer(row: Any) -> Any:
            return get_vector_pointer(builder, scratch_data, builder.mul(row, integer(lanes)), lanes)

        def emit_minimum(first: Any, second: Any) -> Any:
            return builder.select(builder.icmp_signed("<", first, second), first, second)

        with cgutils.for_range(builder, length) as loop:
            builder.store(load_operand(loop.index), get_factor_pointer(loop.index), align=4)
        tile = range(count_accumulators(context, lanes * (4 if is_single else 8)))
        sums, totals = ([cgutils.alloca_once(builder, vector_type) for _ in tile] for _ in range(2))
        with cgutils.for_range_slice(builder, integer(0), count, integer(len(tile))) as (first, _):
            # The last tile repeats the last column.
            columns = [
                emit_minimum(builder.add(first, integer(i)), builder.sub(count, integer(1))) for i in tile
            ]
            offsets = [builder.add(emitter.fields[TABLE], builder.mul(column, length)) for column in columns]
            for column, total in zip(columns, totals, strict=True):
                builder.store(load_operand(builder.add(length, column)), total)
            with cgutils.for_range_slice(builder, integer(0), length, integer(PRODUCT_BLOCK_SIZE)) as (
                start,
                _,
            ):
                for partial_sum in sums:
                    builder.store(vector_type(None), partial_sum)
                stop = emit_minimum(builder.add(start, integer(PRODUCT_BLOCK_SIZE)), length)
                with cgutils.for_range(builder, stop, start) as loop:
                    factors = builder.load(get_factor_pointer(loop.index), align=4)
                    # The next tile's weights arrive from memory while this one is multiplied.
                    position = builder.add(length, builder.mul(loop.index, integer(len(tile))))
                    emit_prefetch(builder, table_data, builder.add(offsets[-1], position))
                    for offset, partial_sum in zip(offsets, sums, strict=True):
                        weight = builder.load(builder.gep(table_data, [builder.add(offset, loop.index)]))
                        operands = (
                            factors,
                            broadcast_value(builder, weight, vector_type),
                            builder.load(partial_sum),
                        )
                        builder.store(call_intrinsic("fmuladd", builder, *operands), partial_sum)
                for partial_sum, total in zip(sums, totals, strict=True):
                    builder.store(builder.fadd(builder.load(partial_sum), builder.load(total)), total)
            for column, total in zip(columns, totals, strict=True):
                result = (
                    builder.fpext(builder.load(total), emitter.doubles) if is_single else builder.load(total)
                )
                builder.store(result, emitter.get_result_pointer(column), align=8)

    return types.void(
        lane_count, instruction, constant_count, addresses, memory, tables, scratch
    ), generate_code
