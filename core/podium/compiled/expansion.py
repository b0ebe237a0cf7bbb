"""A kernel expansion in the layout that its compiled kernel reads."""

from collections.abc import Callable

import numpy as np

from podium.arrays import Array, Rows
from podium.compiled.expansion_kernels import (
    BLOCK_SIZE,
    NEIGHBOR_SIGNATURES,
    SCRATCH_SHAPE,
    SIGNATURES,
    add_neighbors,
    add_term,
)
from podium.compiled.expansion_parsing import CellRows, Expansion, ExpansionTerm, NeighborTerm
from podium.compiled.loading import compile_kernels

_FIRST_ROW = np.zeros(1, np.int64)


class ExpansionStep:
    """Evaluates a `Loop` node, up to rounding as onnxruntime does. Several threads may call it at once.

    Args:
        output: The name of the node's output.
        expansion: The node, from `parse_expansions`.

    Attributes:
        inputs: The tensors that a call reads.
        outputs: The tensors that a call adds.
    """

    def __init__(self, output: str, expansion: Expansion) -> None:
        compile_kernels()
        self.inputs = [expansion.cells, expansion.initial_scores, *(term.queries for term in expansion.terms)]
        self.outputs = [output]
        self._width = expansion.terms[0].coefficients.shape[2]
        self._terms = []
        # The components of one expansion share their centers.
        tables: dict[int, Array] = {}
        for term in expansion.terms:
            if id(term.centers) not in tables:
                tables[id(term.centers)] = _transpose_centers(term.centers)
            centers = tables[id(term.centers)]
            offsets = term.offsets.gather_cells() if term.offsets else np.zeros(term.coefficients.shape[:2])
            offsets = np.array(_pad_centers(offsets), np.float64, order="C")
            self._terms.append(
                (*_select_kernel(term, centers, offsets), term.queries, term.centers.values.shape[1])
            )

    def __call__(self, tensors: Rows) -> None:
        cells = np.ascontiguousarray(tensors[self.inputs[0]], np.int64)
        scores = np.array(tensors[self.inputs[1]], np.float64, order="C")
        row_count = len(scores)
        _check_shape(self.inputs[0], cells, (row_count,))
        _check_shape(self.inputs[1], scores, (row_count, self._width))
        order, scratch = _FIRST_ROW if row_count == 1 else cells.argsort(), np.empty(SCRATCH_SHAPE)
        for kernel, constants, name, column_count in self._terms:
            queries = np.ascontiguousarray(tensors[name], np.float64)
            _check_shape(name, queries, (row_count, column_count))
            kernel(queries, cells, order, scores, scratch, *constants)
        tensors[self.outputs[0]] = scores


def _select_kernel(
    term: ExpansionTerm | NeighborTerm, centers: Array, offsets: Array
) -> tuple[Callable[..., None], tuple[object, ...]]:
    """Return the kernel that adds `term` to the scores, and its arguments after the first five."""
    # `get_overload` skips numba's type dispatch. `ExpansionStep.__call__` fixes the types.
    if isinstance(term, NeighborTerm):
        # Few graphs have this term, so `compile_kernels` omits its kernel.
        kernel = add_neighbors.compile(NEIGHBOR_SIGNATURES[centers.dtype])
        coefficients = np.array(term.coefficients[0], np.float64, order="C")
        arguments = (centers[0], offsets[0], coefficients, term.neighbor_count, term.distance_offset)
        return kernel, arguments
    kernel = add_term.get_overload(SIGNATURES[centers.dtype])
    coefficients = np.array(_pad_centers(term.coefficients).transpose(0, 2, 1), np.float64, order="C")
    return kernel, (centers, offsets, coefficients, term.log_amplitude, float(term.is_smooth))


def _pad_centers(values: Array) -> Array:
    """Return `values`, [cells, M, ...], with zeros up to a multiple of `BLOCK_SIZE` centers."""
    return np.pad(values, [(0, 0), (0, -values.shape[1] % BLOCK_SIZE), *[(0, 0)] * (values.ndim - 2)])


def _transpose_centers(rows: CellRows) -> Array:
    """Return each cell's centers, [cells, blocks, K, BLOCK_SIZE]."""
    centers = _pad_centers(rows.gather_cells())
    blocks = centers.reshape(len(centers), -1, BLOCK_SIZE, centers.shape[2]).transpose(0, 1, 3, 2)
    return np.array(blocks, np.float32 if centers.dtype == np.float32 else np.float64, order="C")


def _check_shape(name: str, values: Array, expected: tuple[int, ...]) -> None:
    if values.shape != expected:
        raise ValueError(f"Tensor {name!r} has shape {values.shape}, expected {expected}.")
