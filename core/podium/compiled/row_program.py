"""Passes tensors to and from a traced row program."""

from threading import local
from typing import Any

import numpy as np

from podium.arrays import Array, Rows
from podium.compiled.row_builder import ProgramBuilder, Variable, require_support
from podium.compiled.row_instructions import Opcode
from podium.compiled.row_kernels import SIGNATURE, run_blocks, run_row
from podium.compiled.stages import UnsupportedRowError

type Encoder = tuple[str, dict[str, float], float]
"""The name of a tensor of strings, the code of each string, and the default code."""


class RowProgram:
    """A step that runs a traced program. Several threads may call it at once.

    A call raises `UnsupportedRowError` if the tensors differ in shape or type from the traced ones, or if
    the kernel fails. The outputs of a single row are valid until the thread's next call.

    Args:
        builder: Holds the instructions, and receives those that store the outputs.
        inputs: The numeric tensors that the program loads, by name, in order.
        encoders: The string look-ups whose codes it loads after them.
        outputs: The tensors that a call adds, by name.
    """

    def __init__(
        self,
        builder: ProgramBuilder,
        inputs: dict[str, Variable],
        encoders: list[Encoder],
        outputs: dict[str, Any],
    ) -> None:
        self._is_batch = builder.lane_count > 1
        self._encoders = encoders
        self._input_names = list(inputs)
        self._input_types = [(x.shape[self._is_batch :], x.dtype) for x in inputs.values()]
        self._constants: Rows = {}
        self._integer_types: dict[str, np.dtype] = {}
        self._outputs = []
        self._output_sizes = [0, 0]
        for name, operand in outputs.items():
            if not (self._is_batch or isinstance(operand, Variable)):
                self._constants[name] = operand
                continue
            x = builder.store_operand(operand)
            is_single = x.dtype == np.float32
            start = self._output_sizes[is_single]
            builder.add_instruction(Opcode.STORE, [x.addresses], x.shape, x.dtype, start)
            self._output_sizes[is_single] = stop = start + x.addresses.size
            shape = (-1, *x.shape[1:]) if self._is_batch else x.shape
            self._outputs.append((name, is_single, start, stop, shape))
            if x.dtype.kind != "f":
                self._integer_types[name] = x.dtype
        if self._is_batch:
            require_support(self._input_names or self._encoders)
            require_support(all(x.shape[:1] == (1,) for x in (*inputs.values(), *outputs.values())))
            self._first_name = (self._input_names or self._encoders[0])[0]
        self._program = builder.build_program()
        # Skip numba's type dispatch.
        self._kernel = (run_blocks if self._is_batch else run_row).get_overload(SIGNATURE)
        self._thread_state = local()

    def __call__(self, tensors: Rows) -> None:
        state = self._thread_state
        if not hasattr(state, "workspace"):
            state.workspace, state.row_outputs = self._program.create_workspace(), self._allocate_outputs(1)
        row_count = len(tensors[self._first_name]) if self._is_batch else 1
        buffers, views = self._allocate_outputs(row_count) if self._is_batch else state.row_outputs
        batch = (row_count, self._concatenate_inputs(tensors, row_count), *buffers)
        if not self._kernel(batch, state.workspace, self._program.arrays):
            raise UnsupportedRowError
        tensors.update(views)
        for name, dtype in self._integer_types.items():
            tensors[name] = views[name].astype(dtype)

    def _allocate_outputs(self, row_count: int) -> tuple[tuple[Array, Array], Rows]:
        """Return the kernel's float64 and float32 output arrays, and each tensor as a view of one."""
        double_size, single_size = self._output_sizes
        buffers = np.empty(row_count * double_size), np.empty(row_count * single_size, np.float32)
        return buffers, self._constants | {
            name: buffers[is_single][start * row_count : stop * row_count].reshape(shape)
            for name, is_single, start, stop, shape in self._outputs
        }

    def _concatenate_inputs(self, tensors: Rows, row_count: int) -> Array:
        """Return the flattened inputs, followed by the strings' codes. The kernel checks no bounds."""
        inputs = [tensors[name] for name in self._input_names]
        if [(values.shape[self._is_batch :], values.dtype) for values in inputs] != self._input_types or (
            self._is_batch and any(values.shape[:1] != (row_count,) for values in inputs)
        ):
            raise UnsupportedRowError
        codes = [
            codes_by_key.get(key, default)
            for name, codes_by_key, default in self._encoders
            if tensors[name].shape == (row_count,)
            for key in tensors[name].tolist()
            if isinstance(key, str)
        ]
        if len(codes) != row_count * len(self._encoders):
            raise UnsupportedRowError
        return np.concatenate([*inputs, np.array(codes, np.float64)], axis=None, dtype=np.float64)
