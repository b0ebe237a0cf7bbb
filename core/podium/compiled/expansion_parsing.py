"""Recognizes the `Loop` node of kernel ridge regression or nearest neighbors, and reads it into arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from podium.arrays import Array

MAX_LOG_AMPLITUDE = 700
"""The compiled exponential does not handle overflow."""


class UnsupportedLoopError(Exception):
    """The loop is not a kernel expansion, so onnxruntime must evaluate it."""


@dataclass(frozen=True)
class CellRows:
    """Constant rows of which each cell uses M: `values[indices[cell]]`, or all if `indices` is None."""

    values: Array
    indices: Array | None = None

    def gather_cells(self) -> Array:
        """Return the rows of each cell, [cells, M, ...]. The first axis has length 1 if all share them."""
        return self.values[None] if self.indices is None else self.values[self.indices]


@dataclass(frozen=True)
class ExpansionTerm:
    """A sum over centers of `coefficient * exp(log_amplitude - r)`, times `1 + r` if it is smooth.

    Attributes:
        queries: The name of an [N, K] tensor. `r` is the square root of `query @ center + offset`.
        centers: Rows of K values.
        offsets: One value per center, if there are any.
        coefficients: [cells, M, width], or [1, M, width] if all cells share them.
        log_amplitude: The logarithm of the kernel at distance 0.
        is_smooth: Whether the factor `1 + r` applies.
    """

    queries: str
    centers: CellRows
    offsets: CellRows | None
    coefficients: Array
    log_amplitude: float
    is_smooth: bool


@dataclass(frozen=True)
class NeighborTerm:
    """A sum over the nearest centers of `coefficient * (w - min(w))`, with `w = 1 / (r + distance_offset)`.

    Attributes:
        queries: As in `ExpansionTerm`.
        centers: Rows of K values, which all cells share.
        offsets: One value per center, if there are any.
        coefficients: [1, M, width].
        neighbor_count: The number of centers in the sum.
        distance_offset: Is added to each distance `r`.
    """

    queries: str
    centers: CellRows
    offsets: CellRows | None
    coefficients: Array
    neighbor_count: int
    distance_offset: float


@dataclass(frozen=True)
class Expansion:
    """Adds `terms` to the tensor `initial_scores`. A row's cell is the tensor `cells` modulo `cell_count`."""

    cells: str
    cell_count: int
    initial_scores: str
    terms: Sequence[ExpansionTerm | NeighborTerm]

    @property
    def evaluation_count(self) -> int:
        """The number of kernel values that one row needs."""
        return sum(term.coefficients.shape[1] for term in self.terms)


def parse_expansions(graph: onnx.GraphProto) -> dict[str, Expansion]:
    """Return the kernel expansions of `graph` by output name. Other and malformed loops are left out."""
    expansions = {}
    for node in graph.node:
        if (node.domain, node.op_type) == ("", "Loop"):
            try:
                expansions[node.output[0]] = _LoopParser(graph, node).parse_loop()
            except UnsupportedLoopError, ValueError, TypeError:
                continue
    return expansions


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedLoopError


class _LoopParser:
    """Follows a loop from its output to its inputs. The kernel checks no bounds, so shapes are checked here.

    A node with an unexpected number of inputs raises ValueError when they are unpacked.
    """

    def __init__(self, graph: onnx.GraphProto, loop: onnx.NodeProto) -> None:
        (attribute,) = loop.attribute
        self._loop = loop
        self._body = body = attribute.g
        self._nodes = {name: node for node in (*graph.node, *body.node) for name in node.output}
        self._constants = {tensor.name: tensor for tensor in (*graph.initializer, *body.initializer)}
        self._body_outputs = {name for node in body.node for name in node.output}
        self._local_names = self._body_outputs | {tensor.name for tensor in (*body.input, *body.initializer)}
        self._rows_by_name: dict[str, CellRows] = {}
        self._cell = self._row_indices = ""
        self._cell_count = 0

    def parse_loop(self) -> Expansion:
        trip_count, initial_condition, initial_scores = self._loop.input
        iteration, condition, total = (tensor.name for tensor in self._body.input)
        new_condition, new_total = (self._resolve_name(tensor.name) for tensor in self._body.output)
        _require(new_condition == condition and self._read_constant(initial_condition).all())
        scattered, self._row_indices, sums = self._get_inputs(new_total, "ScatterND")
        previous, scores = self._get_inputs(sums, "Add")
        _require(scattered == total and self._get_inputs(previous, "GatherND") == [total, self._row_indices])

        (transposed,) = self._get_inputs(self._row_indices, "Transpose")
        (mask,) = self._get_inputs(transposed, "NonZero")
        row_keys, key = self._get_inputs(mask, "Equal")
        batch_keys, key_index = self._get_inputs(key, "Gather")
        _require(key_index == iteration and self._get_inputs(trip_count, "Size") == [batch_keys])
        _require(self._get_inputs(batch_keys, "Unique") == [row_keys])
        cells, chunk_offsets = self._get_inputs(row_keys, "Add")
        _, multiplier = self._get_inputs(chunk_offsets, "Mul")
        self._cell_count = int(self._read_scalar(multiplier))
        (self._cell,) = (node.output[0] for node in self._body.node if node.op_type == "Mod")
        dividend, divisor = self._get_inputs(self._cell, "Mod")
        _require(dividend == key and self._read_scalar(divisor) == self._cell_count > 0)
        _require(cells not in self._constants and initial_scores not in self._constants)
        if self._has_producer(scores, "Squeeze"):
            return Expansion(cells, self._cell_count, initial_scores, [self._parse_neighbors(scores)])
        terms = [self._parse_term(name) for name in self._get_inputs(scores, "Sum")]
        _require(len({term.coefficients.shape[2] for term in terms}) == 1)
        return Expansion(cells, self._cell_count, initial_scores, terms)

    def _parse_term(self, name: str) -> ExpansionTerm:
        values, coefficient_name = self._get_inputs(name, "MatMul")
        factor = None
        if self._has_producer(values, "Mul"):
            values, factor = self._get_inputs(values, "Mul")
        (exponent,) = self._get_inputs(values, "Exp")
        amplitude_name, distances = self._get_inputs(exponent, "Sub")
        if factor:
            operand, one = self._get_inputs(factor, "Add")
            _require(operand == distances and self._read_scalar(one) == 1)
        (squared_distances,) = self._get_inputs(distances, "Sqrt")
        coefficients = self._read_cell_values(coefficient_name)
        operands = self._parse_distances(squared_distances, coefficients)
        log_amplitude = self._read_scalar(amplitude_name)
        _require(log_amplitude < MAX_LOG_AMPLITUDE)
        return ExpansionTerm(*operands, coefficients, log_amplitude, factor is not None)

    def _parse_neighbors(self, name: str) -> NeighborTerm:
        weights, selected = self._get_inputs(self._get_operand_of_axis_1(name, "Squeeze"), "MatMul")
        reciprocals, minimum = self._get_inputs(self._get_operand_of_axis_1(weights, "Unsqueeze"), "Sub")
        _require(self._get_operand_of_axis_1(minimum, "ReduceMin") == reciprocals)
        (denominators,) = self._get_inputs(reciprocals, "Reciprocal")
        distances, offset_name = self._get_inputs(denominators, "Add")
        (smallest,) = self._get_inputs(distances, "Sqrt")
        squared_distances, count_name = self._get_inputs(smallest, "TopK", largest=0)
        coefficient_name, nearest = self._get_inputs(selected, "Gather")
        _require(list(self._nodes[smallest].output) == [smallest, nearest])
        coefficients = self._read_constant(coefficient_name)[None]
        queries, centers, offsets = self._parse_distances(squared_distances, coefficients)
        count, distance_offset = int(self._read_scalar(count_name)), self._read_scalar(offset_name)
        _require(0 < count <= coefficients.shape[1] and distance_offset > 0)
        _require(all(rows is None or rows.indices is None for rows in (centers, offsets)))
        return NeighborTerm(queries, centers, offsets, coefficients, count, distance_offset)

    def _get_operand_of_axis_1(self, name: str, operator: str) -> str:
        operand, axes = self._get_inputs(name, operator)
        _require(self._read_scalar(axes) == 1)
        return operand

    def _parse_distances(self, name: str, coefficients: Array) -> tuple[str, CellRows, CellRows | None]:
        """Return the queries, centers and offsets of squared distances, one for each of `coefficients`."""
        if self._has_producer(name, "MatMul"):
            batch, center_name = self._get_inputs(name, "MatMul")
            centers, offsets = CellRows(self._read_constant(center_name).T), None
        else:
            batch, center_name, *offset_names = self._get_inputs(name, "Gemm", transB=1)
            centers = self._read_rows(center_name)
            offsets = self._read_rows(offset_names[0]) if offset_names else None
        queries, row_indices = self._get_inputs(batch, "GatherND")
        _require(row_indices == self._row_indices and queries not in self._local_names)
        _require(queries not in self._constants)
        _require(coefficients.ndim == 3 and coefficients.size)
        for rows, axis_count in ((centers, 2), (offsets, 1)):
            if rows is not None:
                row_count = len(rows.values) if rows.indices is None else rows.indices.shape[1]
                _require(rows.values.ndim == axis_count and row_count == coefficients.shape[1])
        return queries, centers, offsets

    def _read_rows(self, name: str) -> CellRows:
        """Read a constant, its rows at a cell's indices, or several of those side by side."""
        if name not in self._rows_by_name:
            self._rows_by_name[name] = self._parse_rows(self._skip_cast(name, onnx.TensorProto.DOUBLE))
        return self._rows_by_name[name]

    def _parse_rows(self, name: str) -> CellRows:
        if name in self._constants:
            return CellRows(self._read_constant(name))
        if self._has_producer(name, "Concat"):
            blocks = [self._read_rows(block) for block in self._get_inputs(name, "Concat", axis=1)]
            indices = blocks[0].indices
            _require(all(np.array_equal(block.indices, indices) for block in blocks))  # type: ignore[arg-type]
            return CellRows(np.concatenate([block.values for block in blocks], axis=1), indices)
        table, index_name = self._get_inputs(name, "Gather")
        values = self._read_constant(table)
        indices = self._read_cell_values(self._skip_cast(index_name, onnx.TensorProto.INT64))
        _require(indices.ndim == 2 and indices.dtype.kind in "iu")
        _require(indices.min() >= 0 and indices.max() < len(values))
        return CellRows(values, indices)

    def _read_cell_values(self, name: str) -> Array:
        """Read a constant as [1, ...], or a constant that is indexed by the cell as [cells, ...]."""
        name = self._skip_cast(name, onnx.TensorProto.DOUBLE)
        if name in self._constants:
            return self._read_constant(name)[None]
        table, index = self._get_inputs(name, "Gather")
        values = self._read_constant(table)
        _require(index == self._cell and len(values) == self._cell_count)
        return values

    def _read_scalar(self, name: str) -> float:
        return float(self._read_constant(name).item())

    def _read_constant(self, name: str) -> Array:
        _require(name in self._constants and self._constants[name].data_location == onnx.TensorProto.DEFAULT)
        return numpy_helper.to_array(self._constants[name])

    def _skip_cast(self, name: str, element_type: int) -> str:
        return (
            self._get_inputs(name, "Cast", to=element_type)[0] if self._has_producer(name, "Cast") else name
        )

    def _has_producer(self, name: str, operator: str) -> bool:
        node = self._nodes.get(name)
        return node is not None and (node.domain, node.op_type, node.output[0]) == ("", operator, name)

    def _resolve_name(self, name: str) -> str:
        if name in self._body_outputs and self._has_producer(name, "Identity"):
            (name,) = self._nodes[name].input
        return name

    def _get_inputs(self, name: str, operator: str, **attributes: Any) -> list[str]:
        """Return the inputs of the node of `name`, which must be `operator` with exactly `attributes`."""
        _require(self._has_producer(name, operator))
        node = self._nodes[name]
        _require({item.name: helper.get_attribute_value(item) for item in node.attribute} == attributes)
        return [self._resolve_name(source) for source in node.input]
