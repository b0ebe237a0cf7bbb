"""Emits LLVM instructions on vectors of any length, which LLVM lowers to the processor's own.

numba invalidates its cache by a kernel's source file, so a change here needs one in the kernels' files too.
"""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

MAX_EXPONENT = 700.0
_LN2 = math.log(2)
_EXPONENTIAL_COEFFICIENTS = tuple(1 / math.factorial(degree) for degree in range(12, -1, -1))
_EXPONENT_BIAS = 2.0**52 + 1023
"""Adding it rounds a number to an integer, and leaves that integer's biased exponent in the lowest bits."""
_INVERSE_ROOT_BITS = 0x5FE6EB50C7B537A9
"""Subtracting half of a double's bits from these gives its inverse square root within 4%."""
_ACCUMULATOR_REGISTER_COUNT = 12


def count_accumulators(context: Any, vector_bytes: int) -> int:
    """Return how many vectors of `vector_bytes` a loop can keep in registers, which is at least 1."""
    register_bytes = 64 if _has_avx512(context) else 32
    return max(1, _ACCUMULATOR_REGISTER_COUNT * register_bytes // vector_bytes)


def broadcast_value(builder: Any, value: Any, vector_type: Any) -> Any:
    """Return a vector whose elements are all `value`: a Python number or an LLVM scalar."""
    if isinstance(value, float | int):
        return vector_type([value] * vector_type.count)
    first = builder.insert_element(vector_type(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), vector_type.count)(None))


def get_vector_pointer(builder: Any, data: Any, index: Any, length: int) -> Any:
    """Return a pointer to the vector of `length` elements that starts at `data[index]`."""
    return builder.bitcast(builder.gep(data, [index]), ir.VectorType(data.type.pointee, length).as_pointer())


def call_intrinsic(name: str, builder: Any, *operands: Any) -> Any:
    """Call the elementwise LLVM intrinsic `name` on `operands`: vectors of one type, and Python floats."""
    vector_type = next(x.type for x in operands if not isinstance(x, float))
    vectors = [broadcast_value(builder, x, vector_type) if isinstance(x, float) else x for x in operands]
    suffix = f"v{vector_type.count}{vector_type.element.intrinsic_name}"
    signature = ir.FunctionType(vector_type, [vector_type] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, vectors)


def emit_polynomial(builder: Any, coefficients: Sequence[float], x: Any) -> Any:
    """Emit the polynomial of `x` whose `coefficients` start with the highest degree."""
    result: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        result = call_intrinsic("fmuladd", builder, result, x, coefficient)
    return result


def emit_exponential(builder: Any, exponents: Any) -> Any:
    """Emit exp(`exponents`) as a power of 2 times a polynomial, since a library call is not vectorized.

    `exponents` are doubles of at most `MAX_EXPONENT`. Those below its negative are raised to it.
    """
    doubles = exponents.type
    integers = ir.VectorType(ir.IntType(64), doubles.count)
    lowest = broadcast_value(builder, -MAX_EXPONENT, doubles)
    exponents = builder.select(builder.fcmp_ordered("<", exponents, lowest), lowest, exponents)
    biased = call_intrinsic("fmuladd", builder, exponents, 1 / _LN2, _EXPONENT_BIAS)
    powers = builder.fsub(biased, broadcast_value(builder, _EXPONENT_BIAS, doubles))
    remainders = call_intrinsic("fmuladd", builder, powers, -_LN2, exponents)
    scales = builder.shl(builder.bitcast(biased, integers), broadcast_value(builder, 52, integers))
    polynomial = emit_polynomial(builder, _EXPONENTIAL_COEFFICIENTS, remainders)
    return builder.fmul(polynomial, builder.bitcast(scales, doubles))


def emit_square_root(context: Any, builder: Any, x: Any) -> Any:
    """Emit the square root of the absolute value of the finite doubles `x`, up to rounding."""
    x = call_intrinsic("fabs", builder, x)
    if not _has_avx512(context):
        return call_intrinsic("sqrt", builder, x)
    # There, Goldschmidt's iteration is faster than the divider.
    integers = ir.VectorType(ir.IntType(64), x.type.count)
    halved_bits = builder.lshr(builder.bitcast(x, integers), broadcast_value(builder, 1, integers))
    bits = builder.sub(broadcast_value(builder, _INVERSE_ROOT_BITS, integers), halved_bits)
    inverse = builder.bitcast(bits, x.type)
    root, half_inverse = (
        builder.fmul(x, inverse),
        builder.fmul(inverse, broadcast_value(builder, 0.5, x.type)),
    )
    for _ in range(4):
        error = call_intrinsic("fmuladd", builder, builder.fneg(root), half_inverse, 0.5)
        root, half_inverse = (call_intrinsic("fmuladd", builder, y, error, y) for y in (root, half_inverse))
    return root


def emit_prefetch(builder: Any, data: Any, index: Any) -> None:
    """Emit a hint to read `data[index]` into every level of the cache. `index` may be out of range."""
    pointer, word = builder.bitcast(builder.gep(data, [index]), cgutils.voidptr_t), ir.IntType(32)
    function_type = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(function, [pointer, word(0), word(3), word(1)])


@intrinsic
def prefetch_element(_: Any, values: Any, index: Any) -> Any:
    """Call `emit_prefetch` from a kernel, for the array `values`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        emit_prefetch(builder, array.data, arguments[1])

    return types.void(values, types.uint64), generate_code


def _has_avx512(context: Any) -> bool:
    return "+avx512f" in context.codegen().magic_tuple()[2]
