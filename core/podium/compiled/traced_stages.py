"""Steps that evaluate a stage in row programs where they can, and otherwise in its onnxruntime session."""

from collections.abc import Callable
from contextlib import suppress
from threading import Lock
from typing import Any, override

import numpy as np
import onnx

from podium.arrays import Rows, count_rows, take_rows
from podium.compiled.loading import load_cached_program_kernels, load_cached_row_kernel
from podium.compiled.stages import SessionStep, UnsupportedRowError

MAX_BATCH_STEP_COUNT = 3
"""If more programs and sessions would alternate, a batch is faster in the single session."""
CHECKED_ROW_COUNT = 5
REQUIRED_CHECK_COUNT = 4
"""Batches are checked until this many had rows with different outputs. A server's warm-up gives at most 2."""
MAX_CHECK_COUNT = 100
CHECK_TOLERANCE = 1e-3


class RowStage:
    """Evaluates a stage for a single row. The first call traces it, if the kernel is loaded or cached.

    Args:
        model: The stage's serialized graph.
        session: Evaluates the whole stage.
        create_session: Returns an `onnxruntime.InferenceSession` for a serialized model.
        caches_strings: See `trace_row_steps`.
    """

    def __init__(
        self, model: bytes, session: SessionStep, create_session: Callable[[bytes], Any], caches_strings: bool
    ) -> None:
        self._caches_strings = caches_strings
        self._pending_model = model
        self._session = session
        self._create_session = create_session
        self._steps: list[Callable[[Rows], None]] = [session]
        self._lock = Lock()

    def __call__(self, tensors: Rows) -> None:
        try:
            if self._pending_model:
                with self._lock:
                    if self._pending_model and self._load_kernels():
                        self._trace_steps(onnx.load_model_from_string(self._pending_model), tensors)
                    self._pending_model = b""
            for step in self._steps:
                step(tensors)
        except UnsupportedRowError:
            self._session(tensors)

    def _load_kernels(self) -> bool:
        return load_cached_row_kernel()

    def _trace_steps(self, model: onnx.ModelProto, tensors: Rows) -> None:
        from podium.compiled.row_builder import UnsupportedNodeError
        from podium.compiled.row_tracing import trace_row_steps

        # Tracing relies on onnxruntime to reject invalid inputs.
        self._session(dict(tensors))
        with suppress(UnsupportedNodeError):
            self._steps = trace_row_steps(
                model, tensors, self._create_session, caches_strings=self._caches_strings
            )


class BatchStage(RowStage):
    """Evaluates a stage for a batch, with programs that repeat the trace of its first row for each row.

    That needs rows that are independent and lie along the first axis of each tensor, so the programs are
    used only while they reproduce the session's outputs on a sample of each of the first batches.

    Args:
        model: The stage's serialized graph.
        session: Evaluates the whole stage.
        create_session: Returns an `onnxruntime.InferenceSession` for a serialized model.
        min_row_count: A smaller batch always runs in `session`.
    """

    def __init__(
        self, model: bytes, session: SessionStep, create_session: Callable[[bytes], Any], min_row_count: int
    ) -> None:
        super().__init__(model, session, create_session, caches_strings=False)
        self._min_row_count = max(min_row_count, 2)
        self._check_count = self._varied_check_count = 0

    @override
    def __call__(self, tensors: Rows) -> None:
        row_counts = {np.shape(tensors[name])[:1] for name in self._session.inputs}
        if len(row_counts) == 1 and row_counts.pop() >= (self._min_row_count,):
            if self._needs_check():
                self._check_steps(tensors)
            super().__call__(tensors)
        else:
            self._session(tensors)

    @override
    def _load_kernels(self) -> bool:
        return load_cached_program_kernels()

    @override
    def _trace_steps(self, model: onnx.ModelProto, tensors: Rows) -> None:
        from podium.compiled.row_tracing import trace_row_steps

        row = take_rows({name: tensors[name] for name in self._session.inputs}, slice(1))
        try:
            self._session(dict(row))
            steps = trace_row_steps(model, row, self._create_session, is_batch=True)
            if len(steps) <= MAX_BATCH_STEP_COUNT and self._compare_outputs(steps, tensors):
                self._steps = steps
        except Exception:  # onnxruntime's errors have no common base, and the session then reports its own.
            return

    def _needs_check(self) -> bool:
        is_checked = self._varied_check_count >= REQUIRED_CHECK_COUNT or self._check_count >= MAX_CHECK_COUNT
        return not is_checked and self._steps != [self._session]

    def _check_steps(self, tensors: Rows) -> None:
        # An invalid row says nothing about the programs, and the call itself then reports it.
        with suppress(Exception):
            if not self._compare_outputs(self._steps, tensors):
                self._steps = [self._session]

    def _compare_outputs(self, steps: list[Callable[[Rows], None]], tensors: Rows) -> bool:
        """Return whether `steps` match the session on rows from all over `tensors`, and count the check."""
        inputs = {name: tensors[name] for name in self._session.inputs}
        row_count = count_rows(inputs)
        expected = take_rows(
            inputs, np.linspace(0, row_count - 1, min(row_count, CHECKED_ROW_COUNT), dtype=int)
        )
        actual = dict(expected)
        self._session(expected)
        for step in steps:
            step(actual)
        outputs = {name: values for name, values in expected.items() if name not in inputs}
        if not all(_is_close(actual[name], values) for name, values in outputs.items()):
            return False
        self._check_count += 1
        self._varied_check_count += not all(_is_close(x[1:], x[:-1]) for x in outputs.values() if x.ndim)
        return True


def _is_close(actual: Any, expected: Any) -> bool:
    if not isinstance(expected, np.ndarray) or np.shape(actual) != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    scale = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return np.allclose(actual, expected, rtol=0, atol=CHECK_TOLERANCE * scale, equal_nan=True)
