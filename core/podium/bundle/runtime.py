"""Runtimes: the engines that execute a bundle's ONNX graph.

To add a runtime, implement `Runtime` in a module of this package and select it in `create_runtime`. Loading,
export, blending and serving all get their runtime from that function.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Protocol

import onnxruntime

from podium.arrays import Rows, count_rows
from podium.bundle.python_runtime import PythonRuntime, has_python_calls
from podium.compiled.loading import (
    are_kernels_loaded,
    compile_kernels,
    compile_program_kernels,
    load_cached_kernels,
)

if TYPE_CHECKING:
    import onnx

MIN_TREE_BYTES = 40
"""The size of a serialized tree with one split."""
LARGE_MODEL_BYTES = 5_000_000
"""From this size, onnxruntime can take longer to load a graph's trees than the kernels take to load."""
MIN_COMPILED_TREES = 100
"""With fewer trees in a graph, the kernels make a single row slower."""
MIN_COMPILED_NODES = 50
"""With this many nodes, row programs make a single row faster even if the graph has no trees."""
LOAD_TREE_ROWS = 20_000_000
"""onnxruntime scores this many trees times rows in the second that loading cached kernels takes."""
COMPILE_TREE_ROWS = 400_000_000
"""About 20 seconds in onnxruntime, which is more than twice the time that compiling takes."""

_is_eager = ContextVar("is_eager", default=False)


class Runtime(Protocol):
    """An ONNX graph that is ready to execute. Calls are thread-safe, and each uses one thread."""

    def __call__(self, feed: Rows, /) -> Rows:
        """Execute the graph.

        Args:
            feed: An array for each graph input, by name. Other entries are ignored.

        Returns:
            Each graph output by name, without the "$" prefix that `Graph.finish` may have added.
        """


def create_session(model: Path | bytes) -> onnxruntime.InferenceSession:
    """Return a single-threaded CPU session for `model`: the path of an ONNX file, or its bytes."""
    options = onnxruntime.SessionOptions()
    # Most operators are single-threaded, so `Bundle.score` parallelizes over rows instead.
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    # `Graph` already deduplicates nodes; the optimizer would take seconds and change nothing.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class OnnxRuntime:
    """The `Runtime` that executes any graph with onnxruntime on the CPU.

    Args:
        model: The path of an ONNX file, or its bytes.
    """

    def __init__(self, model: Path | bytes) -> None:
        self._session = create_session(model)
        self._input_names = [tensor.name for tensor in self._session.get_inputs()]
        self._output_names = [tensor.name.removeprefix("$") for tensor in self._session.get_outputs()]

    def __call__(self, feed: Rows, /) -> Rows:
        outputs = self._session.run(None, {name: feed[name] for name in self._input_names})
        return dict(zip(self._output_names, outputs, strict=True))


class AdaptiveRuntime:
    """The `Runtime` that starts with onnxruntime, and switches once the work justifies loading the kernels.

    Args:
        model: A serialized graph. It is kept in memory, since its file may be replaced before the switch.

    Attributes:
        active: The runtime that executes the graph at present.
    """

    def __init__(self, model: bytes) -> None:
        self.active: Runtime = OnnxRuntime(model)
        self._pending_model = model
        self._row_count = 0
        self._lock = Lock()

    def __call__(self, feed: Rows, /) -> Rows:
        with self._lock:
            if self._pending_model and self._prepare_kernels(count_rows(feed)):
                self.active = _compile_model(self._pending_model) or self.active
                self._pending_model = b""
        return self.active(feed)

    @cached_property
    def _tree_count(self) -> int:
        return _parse_model(self._pending_model)[1]

    def _prepare_kernels(self, row_count: int) -> bool:
        """Add `row_count` rows to the work, and return whether the kernels are loaded."""
        self._row_count += row_count
        # The model's size bounds its tree count, so a short command need not import onnx to count them.
        if self._row_count * len(self._pending_model) >= LOAD_TREE_ROWS * MIN_TREE_BYTES:
            previous_count = self._row_count - row_count
            _request_kernels(self._row_count * self._tree_count, previous_count * self._tree_count)
        return are_kernels_loaded()


@contextmanager
def compile_eagerly() -> Iterator[None]:
    """Make each bundle that is loaded in this context use the tree kernels from its first row.

    A long-lived process should use it, since otherwise one later call loads or compiles the kernels.
    """
    with _is_eager.set(True):
        yield


def create_runtime(model: Path | bytes) -> Runtime:
    """Return the runtime for `model`: the path of a bundle's model.onnx, or a serialized graph.

    All runtimes give identical outputs, except for rounding errors in a large kernel model or a single row.
    """
    serialized = model if isinstance(model, bytes) else model.read_bytes()
    if has_python_calls(serialized):
        return PythonRuntime(serialized, OnnxRuntime)
    # The scoring install has numba only with its extra `steps`.
    if not find_spec("numba"):
        return OnnxRuntime(serialized)
    if len(serialized) >= LARGE_MODEL_BYTES and not (are_kernels_loaded() or _is_eager.get()):
        from podium.compiled.runtime import estimate_load_savings

        _request_kernels(estimate_load_savings(_parse_model(serialized)[0]))
    if are_kernels_loaded() or _is_eager.get():
        return _compile_model(serialized) or OnnxRuntime(serialized)
    return AdaptiveRuntime(serialized)


def _request_kernels(tree_rows: int, previous_tree_rows: int = 0) -> None:
    """Load or compile the kernels if `tree_rows` repays it. A cache miss is not repeated as work grows."""
    if tree_rows >= COMPILE_TREE_ROWS:
        compile_kernels()
    elif previous_tree_rows < LOAD_TREE_ROWS <= tree_rows:
        load_cached_kernels()


def _parse_model(model: bytes) -> tuple[onnx.ModelProto, int]:
    """Return the parsed `model` and the number of trees to compile, which is 0 if they are too few."""
    import onnx

    from podium.compiled.runtime import count_compilable_trees

    parsed = onnx.load_model_from_string(model)
    tree_count = count_compilable_trees(parsed)
    return parsed, tree_count if tree_count >= MIN_COMPILED_TREES else 0


def _compile_model(model: bytes) -> Runtime | None:
    """Return the compiled runtime of `model`, or None if it has too few trees and nodes."""
    from podium.compiled.runtime import CompiledRuntime

    parsed, tree_count = _parse_model(model)
    is_large = tree_count or len(parsed.graph.node) >= MIN_COMPILED_NODES
    if is_large and _is_eager.get():
        compile_program_kernels()
        return CompiledRuntime(parsed, create_session, min_program_rows=2, caches_strings=True)
    return CompiledRuntime(parsed, create_session) if is_large else None
