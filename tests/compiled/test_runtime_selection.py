"""The kernels are loaded or compiled only when the work repays it."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from podium.bundle import runtime as runtime_module
from podium.bundle.runtime import OnnxRuntime, compile_eagerly, create_runtime
from podium.compiled.runtime import CompiledRuntime
from podium.engine.context import tree_kernels
from podium.engine.context.job_store import JobStore
from podium.onnx_graph import Graph
from podium.trees import Forest, build_search_tree

FEED = {"x": np.linspace(-3, 3, 50)[:, None]}


def serialize_forest(tree_count):
    trees = [build_search_tree(np.array([edge])) for edge in np.linspace(-2, 2, tree_count)]
    graph = Graph(FEED)
    return graph.finish({"y": (Forest(trees).emit(graph, graph.input("x")), FEED["x"])}).SerializeToString()


@pytest.fixture
def loader(monkeypatch):
    """Simulates a new process, since this one may have loaded the kernels already."""
    state = SimpleNamespace(calls=[], is_cached=False, is_loaded=False)

    def compile_kernels():
        state.calls.append("compile")
        state.is_loaded = True

    def load_cached_kernels():
        state.calls.append("load")
        state.is_loaded = state.is_cached
        return state.is_loaded

    for module in (runtime_module, tree_kernels):
        monkeypatch.setattr(module, "compile_kernels", compile_kernels)
        monkeypatch.setattr(module, "load_cached_kernels", load_cached_kernels)
    monkeypatch.setattr(runtime_module, "are_kernels_loaded", lambda: state.is_loaded)
    monkeypatch.setattr(runtime_module, "LOAD_TREE_ROWS", 2 * 200 * 50)
    monkeypatch.setattr(runtime_module, "COMPILE_TREE_ROWS", 4 * 200 * 50)
    return state


@pytest.mark.parametrize(
    ("is_cached", "switch_index", "expected_calls"), [(True, 1, ["load"]), (False, 3, ["load", "compile"])]
)
def test_runtime_switches_with_identical_outputs(loader, tmp_path, is_cached, switch_index, expected_calls):
    loader.is_cached = is_cached
    path = tmp_path / "model.onnx"
    path.write_bytes(serialize_forest(200))
    runtime, expected = create_runtime(path), OnnxRuntime(path)(FEED)["y"]
    path.unlink()
    for index in range(6):
        np.testing.assert_array_equal(runtime(FEED)["y"], expected, strict=True)
        assert isinstance(runtime.active, CompiledRuntime) == (index >= switch_index)
    assert loader.calls == expected_calls


def test_forest_that_onnxruntime_loads_slowly_starts_in_cached_kernels(loader, monkeypatch):
    monkeypatch.setattr(runtime_module, "LARGE_MODEL_BYTES", 0)
    loader.is_cached = True
    assert isinstance(create_runtime(serialize_forest(200)).active, OnnxRuntime)
    assert isinstance(create_runtime(serialize_forest(700)), CompiledRuntime)
    assert loader.calls == ["load"]


@pytest.mark.slow
def test_short_prediction_imports_neither_numba_nor_onnx(tmp_path):
    (tmp_path / "model.onnx").write_bytes(serialize_forest(200))
    script = (
        "import sys, pathlib, numpy; from podium.bundle.runtime import create_runtime;"
        "create_runtime(pathlib.Path('model.onnx'))({'x': numpy.zeros((1000, 1))});"
        "assert not {'numba', 'onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_eager_context_compiles_only_graphs_with_many_trees(loader):
    with compile_eagerly():
        assert isinstance(create_runtime(serialize_forest(200)), CompiledRuntime)
        assert isinstance(create_runtime(serialize_forest(20)), OnnxRuntime)
    assert isinstance(create_runtime(serialize_forest(200)).active, OnnxRuntime)


@pytest.mark.parametrize(
    ("budget", "has_latency_limit", "is_cached", "expected_calls"),
    [
        (10, False, True, []),
        (10, True, False, ["load"]),
        (10, True, True, ["load", "load"]),
        (60, False, False, ["compile", "load"]),
    ],
)
def test_only_a_long_run_compiles(loader, tmp_path, budget, has_latency_limit, is_cached, expected_calls):
    loader.is_cached = is_cached
    context = SimpleNamespace(store=JobStore(tmp_path))
    tree_kernels.prepare_run_kernels(context, budget, needs_fast_trees=has_latency_limit)
    tree_kernels.load_run_kernels(context)
    assert loader.calls == expected_calls
