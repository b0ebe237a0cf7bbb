"""Translates ONNX nodes, for fixed input shapes, to the instructions of a row program.

onnxruntime has accepted and executed the same nodes, so their shapes and types are consistent.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from podium.arrays import Array
from podium.compiled.parsing import UnsupportedTreesError, parse_tree_ensemble
from podium.compiled.row_builder import (
    Operand,
    ProgramBuilder,
    UnsupportedNodeError,
    Variable,
    require_support,
)
from podium.compiled.row_instructions import Opcode
from podium.compiled.row_kernels import MAX_EXACT_INTEGER, run_row

MAX_OPERAND_SIZE = 20_000
"""onnxruntime's vectorized operators are faster on a larger variable."""


def _reshape_array(values: Array, shape: Array, allowzero: int = 0) -> Array:
    require_support(not allowzero)
    return values.reshape([size or values.shape[axis] for axis, size in enumerate(shape)])


def _slice_array(values: Array, starts: Array, ends: Array, axes: Array, steps: Any = 1) -> Array:
    require_support(np.all(steps == 1))
    slices = [slice(None)] * values.ndim
    for start, end, axis in zip(starts, ends, axes, strict=True):
        slices[axis] = slice(start, end)
    return values[tuple(slices)]


_REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "Identity": lambda values: values,
    "Reshape": _reshape_array,
    "Flatten": lambda values, axis=1: values.reshape(int(np.prod(values.shape[:axis])), -1),
    "Slice": _slice_array,
    "Transpose": lambda values, perm=None: values.transpose(perm),
    "Unsqueeze": lambda values, axes: np.expand_dims(values, tuple(axes.ravel())),
    "Squeeze": lambda values, axes: values.squeeze(tuple(axes)),
    "Expand": lambda values, shape: np.broadcast_to(values, np.broadcast_shapes(values.shape, tuple(shape))),
    "Gather": lambda values, indices, axis=0: values.take(indices, axis),
}
"""The operators that only move elements if all inputs but the first are constant. They apply to addresses."""


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return the attributes of `node` by name, with tensors as arrays."""
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {
        name: numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
        for name, value in values.items()
    }


def translate_node(builder: ProgramBuilder, node: onnx.NodeProto, inputs: list[Operand]) -> Operand:
    """Add `node`, which reads `inputs`, to `builder`, and return its output.

    Raises:
        UnsupportedNodeError: The operator, an attribute or a type is not supported.
    """
    require_support(len(node.output) == 1 and node.domain in ("", "ai.onnx.ml"))
    require_support(all(x.addresses.size <= MAX_OPERAND_SIZE for x in inputs if isinstance(x, Variable)))
    try:
        if node.op_type == "TreeEnsemble":
            return _translate_trees(builder, node, builder.store_operand(inputs[0]))
        if node.op_type in _REARRANGEMENTS and not any(isinstance(x, Variable) for x in inputs[1:]):
            source, *arguments = inputs
            values = source.addresses if isinstance(source, Variable) else source
            result = np.asarray(_REARRANGEMENTS[node.op_type](values, *arguments, **read_attributes(node)))
            return Variable(result, source.dtype) if isinstance(source, Variable) else result
        require_support(node.op_type in _TRANSLATORS)
        return _TRANSLATORS[node.op_type](builder, *inputs, **read_attributes(node))
    except (TypeError, UnsupportedTreesError) as error:
        # A translator's signature lists the inputs and attributes that it supports.
        raise UnsupportedNodeError from error


def _translate_arithmetic(opcode: Opcode, builder: ProgramBuilder, *inputs: Operand) -> Operand:
    require_support(inputs[0].dtype.kind == "f" or opcode not in (Opcode.Div, Opcode.Pow))
    return reduce(partial(builder.apply_operator, opcode), inputs)


def _translate_function(opcode: Opcode, builder: ProgramBuilder, x: Operand) -> Operand:
    # onnxruntime approximates these in float32, with errors of its own.
    require_support(x.dtype == np.float64 or opcode not in (Opcode.Log, Opcode.Exp))
    require_support(x.dtype == np.float32 or opcode not in (Opcode.Cos, Opcode.Sigmoid))
    return builder.apply_operator(opcode, x)


def _translate_selu(
    builder: ProgramBuilder, x: Operand, *, alpha: float = 1.6732632, gamma: float = 1.050701
) -> Operand:
    require_support(x.dtype == np.float32)
    apply = builder.apply_operator
    negative = apply(Opcode.Mul, apply(Opcode.Sub, apply(Opcode.SINGLE_EXP, x), 1.0), alpha)
    return apply(Opcode.Mul, apply(Opcode.Where, apply(Opcode.Greater, x, 0.0), x, negative), gamma)


def _translate_softplus(builder: ProgramBuilder, x: Operand) -> Operand:
    require_support(x.dtype == np.float32)
    apply = partial(builder.apply_operator, dtype=np.float64)
    power = apply(Opcode.SINGLE_EXP, apply(Opcode.Mul, apply(Opcode.Abs, x), -1.0))
    logarithm = apply(Opcode.Log, apply(Opcode.Add, power, 1.0))
    return apply(Opcode.Add, apply(Opcode.Max, x, 0.0), logarithm, dtype=x.dtype)


def _translate_tanh(builder: ProgramBuilder, x: Operand) -> Operand:
    require_support(x.dtype == np.float32)
    apply = partial(builder.apply_operator, dtype=np.float64)
    sigmoid = apply(Opcode.Sigmoid, apply(Opcode.Mul, x, 2.0))
    return apply(Opcode.Sub, apply(Opcode.Mul, sigmoid, 2.0), 1.0, dtype=x.dtype)


def _translate_predicate(opcode: Opcode, builder: ProgramBuilder, *inputs: Operand) -> Operand:
    return builder.apply_operator(opcode, *inputs, dtype=bool)


def _translate_cast(builder: ProgramBuilder, x: Operand, *, to: int) -> Operand:
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(to))
    require_support(dtype.kind in "fib" and x.dtype.kind in "fiub")
    if not isinstance(x, Variable):
        return x.astype(dtype)
    if dtype in (x.dtype, np.float64) or (x.dtype.kind == "b" and dtype in (np.float32, np.int64)):
        return Variable(x.addresses, dtype)
    if dtype.kind == "b":
        return builder.apply_operator(
            Opcode.Equal, builder.apply_operator(Opcode.Equal, x, 0.0), 0.0, dtype=bool
        )
    return builder.apply_operator(Opcode.TRUNCATE if dtype.kind == "i" else Opcode.COPY, x, dtype=dtype)


def _translate_concat(builder: ProgramBuilder, *inputs: Operand, axis: int) -> Operand:
    if len(constants := [x for x in inputs if not isinstance(x, Variable)]) == len(inputs):
        return np.concatenate(constants, axis)
    return Variable(
        np.concatenate([builder.store_operand(x).addresses for x in inputs], axis), inputs[0].dtype
    )


def _translate_clip(builder: ProgramBuilder, x: Operand, low: Operand, high: Operand) -> Operand:
    return builder.apply_operator(Opcode.Min, builder.apply_operator(Opcode.Max, x, low), high)


def _translate_gather(
    builder: ProgramBuilder, table: Operand, indices: Variable, *, axis: int = 0
) -> Operand:
    if isinstance(table, Variable) or axis or table.dtype.kind not in "fib":
        raise UnsupportedNodeError
    row_size = table[0].size
    rows = builder.apply_operator(Opcode.Mul, indices, float(row_size)) if row_size > 1 else indices
    operands = np.broadcast_arrays(
        rows.addresses[..., None], builder.store_operand(np.arange(row_size)).addresses
    )
    shape = indices.shape + table.shape[1:]
    return builder.add_instruction(Opcode.GATHER, list(operands), shape, table.dtype, table, table.size)


def _translate_encoder(
    builder: ProgramBuilder, x: Operand, *, keys_tensor: Array, values_tensor: Array, default_tensor: Array
) -> Operand:
    require_support(keys_tensor.dtype.kind in "fi" and values_tensor.dtype.kind in "fi")
    is_missing = np.isnan(keys_tensor)
    keys, first_indices = np.unique(keys_tensor[~is_missing], return_index=True)
    require_support(len(keys) + is_missing.any() == len(keys_tensor))
    require_support(keys.dtype.kind == "f" or np.abs(keys).max(initial=0) < MAX_EXACT_INTEGER)
    missing_value = values_tensor[is_missing] if is_missing.any() else default_tensor
    parts = [keys, values_tensor[~is_missing][first_indices], default_tensor, missing_value]
    table, operands = np.concatenate(parts, dtype=np.float64), [builder.store_operand(x).addresses]
    return builder.add_instruction(Opcode.SEARCH, operands, x.shape, values_tensor.dtype, table, len(keys))


@cache
def _has_fused_products() -> bool:
    """Return whether the kernel uses fused multiply-add. Only then does it round as onnxruntime does."""
    builder = ProgramBuilder()
    operands = [builder.store_operand(np.array([-1, 1 + 2.0**-30, 0])).addresses]
    matrix = np.array([1, 1 - 2.0**-30])
    result = builder.add_instruction(Opcode.PRODUCT, operands, (), matrix.dtype, matrix, len(matrix))
    builder.add_instruction(Opcode.STORE, [result.addresses], (), result.dtype)
    program, outputs = builder.build_program(), np.zeros(1)
    run_row((1, outputs, outputs, np.zeros(0, np.float32)), program.create_workspace(), program.arrays)
    return bool(outputs[0])


def _translate_product(
    builder: ProgramBuilder, x: Operand, matrix: Operand, bias: Operand | None = None, **attributes: Any
) -> Operand:
    alpha, is_transposed = attributes.pop("alpha", 1.0), attributes.pop("transB", 0)
    if isinstance(matrix, Variable) or matrix.ndim != 2 or matrix.dtype.kind != "f":
        raise UnsupportedNodeError
    require_support(attributes.items() <= {("beta", 1), ("transA", 0)} and (alpha == 1 or bias is None))
    # The kernel skips the rows whose factor is 0, which would hide a product of 0 and infinity.
    require_support(np.prod(x.shape[:-1]) == 1 and np.isfinite(matrix).all())
    matrix = matrix.T if is_transposed else matrix
    shape = (*x.shape[:-1], matrix.shape[1])
    factors = builder.store_operand(x).addresses
    if bias is None and np.count_nonzero(matrix, axis=0).max(initial=0) == 1:
        # The matrix only selects and scales columns. Unlike in a product, a NaN stays in its own column.
        result = Variable(factors[..., (matrix != 0).argmax(axis=0)], x.dtype)
        if ((scales := matrix.sum(axis=0)) != 1).any():
            result = builder.apply_operator(Opcode.Mul, result, scales)
    else:
        require_support(_has_fused_products())
        offsets = builder.store_operand(np.array(0.0) if bias is None else bias).addresses
        operands = [factors, np.broadcast_to(offsets, shape)]
        table = matrix if builder.lane_count == 1 else matrix.T
        result = builder.add_instruction(Opcode.PRODUCT, operands, shape, x.dtype, table, len(matrix))
    return result if alpha == 1 else builder.apply_operator(Opcode.Mul, result, alpha)


def _translate_matrix_product(builder: ProgramBuilder, first: Operand, second: Operand) -> Operand:
    if len(second.shape) < 3:
        return _translate_product(builder, first, second)
    # Each feature of a periodic embedding has a small matrix of its own.
    require_support(first.dtype == np.float32 and len(first.shape) > 1)
    left, right = (builder.store_operand(x).addresses for x in (first, second))
    pairs = np.broadcast_arrays(left[..., None, :], right.swapaxes(-1, -2)[..., None, :, :])
    require_support(pairs[0].size <= MAX_OPERAND_SIZE)
    terms = builder.add_instruction(Opcode.Mul, list(pairs), pairs[0].shape, np.dtype(np.float64))
    sums = _translate_sum(builder, terms, np.array([-1]), keepdims=0)
    return builder.apply_operator(Opcode.COPY, sums, dtype=first.dtype)


def _translate_sum(builder: ProgramBuilder, x: Operand, axes: Operand, *, keepdims: int = 1) -> Operand:
    if isinstance(axes, Variable) or axes.size != 1 or x.dtype == np.float32:
        raise UnsupportedNodeError
    terms = np.moveaxis(builder.store_operand(x).addresses, axes.item(), -1)
    shape = terms.sum(-1).shape
    sums = builder.add_instruction(Opcode.SUM, [terms], shape, x.dtype, length=terms.shape[-1])
    return Variable(np.expand_dims(sums.addresses, axes.item()), x.dtype) if keepdims else sums


def _translate_softmax(builder: ProgramBuilder, x: Operand, *, axis: int = -1) -> Operand:
    require_support(x.dtype == np.float64)
    parts = _split_variable(builder.store_operand(x), axis)
    shifted = builder.apply_operator(Opcode.Sub, x, _translate_arithmetic(Opcode.Max, builder, *parts))
    powers = builder.apply_operator(Opcode.Exp, shifted)
    return builder.apply_operator(Opcode.Div, powers, _translate_sum(builder, powers, np.array([axis])))


def _translate_argmax(builder: ProgramBuilder, x: Operand, *, axis: int = 0, keepdims: int = 1) -> Operand:
    parts = _split_variable(builder.store_operand(x), axis)
    largest, result = parts[0], builder.store_operand(np.zeros(parts[0].shape, np.int64))
    for index, part in enumerate(parts[1:], 1):
        is_larger = builder.apply_operator(Opcode.Greater, part, largest)
        result = builder.apply_operator(Opcode.Where, is_larger, float(index), result, dtype=np.int64)
        largest = builder.apply_operator(Opcode.Where, is_larger, part, largest)
    return result if keepdims else Variable(result.addresses.squeeze(axis), result.dtype)


def _split_variable(x: Variable, axis: int) -> list[Variable]:
    return [Variable(part, x.dtype) for part in np.split(x.addresses, x.shape[axis], axis)]


def _translate_pad(builder: ProgramBuilder, x: Operand, widths: Operand, value: Operand) -> Operand:
    if isinstance(widths, Variable) or widths.min() < 0:
        raise UnsupportedNodeError
    addresses, filler = (builder.store_operand(operand).addresses for operand in (x, value))
    return Variable(np.pad(addresses, widths.reshape(2, -1).T, constant_values=filler.item()), x.dtype)


def _translate_trees(builder: ProgramBuilder, node: onnx.NodeProto, x: Variable) -> Operand:
    trees = parse_tree_ensemble(node)
    require_support(x.dtype == np.float64 and x.shape[0] == 1 and trees.features.max() < x.shape[1])
    first_split = len(trees.roots)
    first_leaf = first_split + 5 * len(trees.features)
    children = np.where(
        trees.children < 0, -first_leaf - 2 * ~trees.children, first_split + 5 * trees.children
    )
    splits = np.column_stack([trees.features, trees.thresholds, trees.missing_left, children])
    leaves = np.column_stack([trees.leaf_targets, trees.leaf_weights])
    table = np.concatenate([first_split + 5 * trees.roots, splits.ravel(), leaves.ravel()])
    shape = (1, trees.target_count)
    return builder.add_instruction(Opcode.WALK, [x.addresses], shape, x.dtype, table, len(trees.roots))


_TRANSLATORS: dict[str, Callable[..., Operand]] = {
    **{
        name: partial(translator, Opcode[name])
        for translator, names in (
            (_translate_arithmetic, ("Add", "Sub", "Mul", "Div", "Max", "Min", "Pow")),
            (_translate_function, ("Abs", "Floor", "Sqrt", "Log", "Exp", "Cos", "Sigmoid")),
            (_translate_predicate, ("Less", "Greater", "Equal", "IsNaN")),
        )
        for name in names
    },
    "ArgMax": _translate_argmax,
    "Cast": _translate_cast,
    "Clip": _translate_clip,
    "Concat": _translate_concat,
    "Constant": lambda _, *, value: value,
    "Gather": _translate_gather,
    "Gemm": _translate_product,
    "LabelEncoder": _translate_encoder,
    "MatMul": _translate_matrix_product,
    "Neg": lambda builder, x: builder.apply_operator(Opcode.Mul, x, -1.0),
    "Pad": _translate_pad,
    "ReduceSum": _translate_sum,
    "ReduceSumSquare": lambda builder, x, axes, **attributes: _translate_sum(
        builder, builder.apply_operator(Opcode.Mul, x, x), axes, **attributes
    ),
    "Relu": lambda builder, x: builder.apply_operator(Opcode.Max, x, 0.0),
    "Shape": lambda _, x, *, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Selu": _translate_selu,
    "Softmax": _translate_softmax,
    "Softplus": _translate_softplus,
    "Tanh": _translate_tanh,
    "Where": lambda builder, mask, x, y: builder.apply_operator(Opcode.Where, mask, x, y, dtype=x.dtype),
}
TRANSLATED_OPERATORS = {"TreeEnsemble", *_REARRANGEMENTS, *_TRANSLATORS}
