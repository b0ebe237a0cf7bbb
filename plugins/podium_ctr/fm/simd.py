"""Short float32 SIMD vectors for numba, with `+`, `-` and `*`.

LLVM also vectorises a plain loop, but adds overlap and length checks that cost more than the arithmetic
on rows of about 80 floats. Nothing here checks bounds. The first parameter of an intrinsic is numba's
typing context, which callers omit.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_FASTMATH_FLAGS = ("fast",)


class Vector(types.Type):
    """The numba type of a vector of `count` float32 lanes."""

    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Vector({count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: Vector) -> None:
        super().__init__(manager, value_type, ir.VectorType(ir.FloatType(), value_type.count))


def _get_element_pointer(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    """Return a pointer to `array[row, column]`, which are the first three arguments."""
    argument_types = signature.args
    array = context.make_array(argument_types[0])(context, builder, arguments[0])
    index = [
        context.cast(builder, arguments[position], argument_types[position], types.intp)
        for position in (1, 2)
    ]
    return builder.bitcast(
        cgutils.get_item_pointer(context, builder, argument_types[0], array, index), pointee.as_pointer()
    )


def _call_intrinsic(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    value_type = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, value_type, name)
    return builder.call(function, arguments, fastmath=() if result == ir.VoidType() else _FASTMATH_FLAGS)


@intrinsic
def load_vector(typing_context: Any, array: Any, row: Any, column: Any, like: Any) -> Any:
    """Return `array[row, column : column + len(like)]`. The tuple `like` has a compile-time length."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value_type = context.get_value_type(signature.return_type)
        return builder.load(_get_element_pointer(context, builder, signature, arguments, value_type), align=4)

    return Vector(like.count)(array, row, column, like), generate_code


@intrinsic
def store_vector(typing_context: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    """Write `vector` to `array[row]`, starting at `column`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[3],
            _get_element_pointer(context, builder, signature, arguments, arguments[3].type),
            align=4,
        )

    return types.void(array, row, column, vector), generate_code


@intrinsic
def prefetch(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    """Prefetch the cache line of `array[row, column]` for reading."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _get_element_pointer(context, builder, signature, arguments, cgutils.int8_t)
        read_into_cache = map(cgutils.int32_t, (0, 3, 1))
        _call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), address, *read_into_cache)

    return types.void(array, row, column), generate_code


@intrinsic
def sum_lanes(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{vector.count}f32"
        return _call_intrinsic(builder, name, ir.FloatType(), ir.FloatType()(0), arguments[0])

    return types.float32(vector), generate_code


@intrinsic
def divide_by_sqrt(typing_context: Any, numerator: Any, denominator: Any) -> Any:
    """Return `numerator / sqrt(denominator)`, lane by lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        root = _call_intrinsic(builder, f"llvm.sqrt.v{denominator.count}f32", arguments[1].type, arguments[1])
        return builder.fdiv(arguments[0], root, flags=_FASTMATH_FLAGS)

    return numerator(numerator, denominator), generate_code


@intrinsic
def enable_approximate_sqrt(typing_context: Any) -> Any:
    """Make `divide_by_sqrt` use the CPU's estimate within the calling function, as libffm does."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        # llvmlite's own `add` knows only the attributes that are keywords.
        set.add(builder.function.attributes, '"reciprocal-estimates"="vec-sqrtf:0"')

    return types.void(), generate_code


def _define_operator(function: Any, instruction: str) -> None:
    """Overload `function` with an LLVM `instruction`, for a vector and a vector or a scalar."""

    @intrinsic
    def apply_operator(typing_context: Any, left: Any, right: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            first, second = arguments
            if not isinstance(right, Vector):
                number = context.cast(builder, second, right, types.float32)
                second = first
                for lane in range(left.count):
                    second = builder.insert_element(second, number, cgutils.int32_t(lane))
            return getattr(builder, instruction)(first, second, flags=_FASTMATH_FLAGS)

        return left(left, right), generate_code

    overload(function)(lambda a, b: (lambda a, b: apply_operator(a, b)) if isinstance(a, Vector) else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
