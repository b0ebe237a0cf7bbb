"""Compiled kernel expansions match onnxruntime, and other loops are left to it."""

from types import SimpleNamespace

import numpy as np
import pytest
from onnx import numpy_helper

from podium.bundle.runtime import OnnxRuntime, create_session
from podium.compiled.expansion_parsing import parse_expansions
from podium.compiled.runtime import CompiledRuntime
from podium.effort import Effort
from podium.onnx_graph import Graph
from podium_models.kernels.center_table import CenterTable
from podium_models.kernels.components import KernelComponent
from podium_models.kernels.knn import TrainedNeighbors
from podium_models.kernels.solver import KernelSolver, emit_expansions


def build_model(method, width=1):
    """Return a model and a feed with training rows, new rows and a row far from every center."""
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(301, 4)), rng.integers(2, size=(301, 9))]).astype(np.float32)
    y = rng.normal(size=(301, width))
    components = [
        KernelComponent(0.3 * rng.normal(size=(13, 5)), 1.5, True),
        KernelComponent(np.eye(13), 0.2, False),
    ]
    solver = KernelSolver(components, x, np.full(301, 0.5))
    if method == "exact":
        expansions = [solver.solve_exact(y)]
    else:
        expansions = [solver.solve_nystrom(y, 21, Effort()), solver.solve_local(y, 43, Effort())]
    queries = np.vstack([x[:40], x[40:] + np.float32(0.1), x[:1] + 500])
    feed = {"x": queries, "initial": rng.normal(size=(len(queries), width))}
    graph = Graph(feed)
    scores = emit_expansions(graph, expansions, graph.input("x"), graph.input("initial"))
    return graph.finish({"y": (scores, y)}), feed


@pytest.mark.parametrize(("method", "width"), [("exact", 1), ("local", 1), ("local", 3)])
def test_expansion_matches_onnxruntime_with_the_same_bits_in_any_batch(method, width):
    model, feed = build_model(method, width)
    runtime = CompiledRuntime(model, create_session, min_evaluation_count=1)
    assert runtime.compiled_node_count == 1
    actual = runtime(feed)["y"]
    np.testing.assert_allclose(actual, OnnxRuntime(model.SerializeToString())(feed)["y"], rtol=0, atol=1e-10)
    for size in (1, 7):
        parts = [
            runtime({name: values[start : start + size] for name, values in feed.items()})["y"]
            for start in range(0, len(actual), size)
        ]
        np.testing.assert_array_equal(np.concatenate(parts), actual)
    assert runtime({name: values[:0] for name, values in feed.items()})["y"].shape == (0, width)
    with pytest.raises(ValueError, match="expected"):
        runtime(feed | {"initial": feed["initial"][1:]})


class ProjectedCenterTable(CenterTable):
    """Emits the form of released bundles: one MatMul with the projected centers."""

    def emit_queries(self, graph, matrix):
        points = graph.op("MatMul", graph.cast(matrix, np.float64), self.components[0].projection)
        padded = graph.op("Pad", points, [0, 0, 0, 1], 1.0)
        return [graph.op("Concat", padded, graph.op("ReduceSumSquare", points, [1]), axis=1)]

    def emit_squared_distances(self, graph, queries):
        return [graph.op("MatMul", queries[0], self.components[0].project_centers(self.centers).T)]


@pytest.mark.parametrize("table_type", [CenterTable, ProjectedCenterTable])
@pytest.mark.parametrize("neighbor_count", [1, 7, 301])
def test_nearest_neighbors_match_onnxruntime(neighbor_count, table_type):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(301, 4)).astype(np.float32)
    design = SimpleNamespace(emit=lambda graph, name: name)
    table = table_type([KernelComponent(rng.normal(size=(4, 3)), 1.0, False)], x)
    trained = TrainedNeighbors(design, table, rng.random((301, 3)), np.full(3, 1e-3), neighbor_count, 0.01)
    feed = {"x": np.vstack([x[:9], x[:30] + np.float32(0.3), np.zeros((1, 4), np.float32)])}
    graph = Graph(feed)
    model = graph.finish({"y": (trained.emit(graph, graph.input("x")), np.zeros((1, 2)))})
    runtime = CompiledRuntime(model, create_session, min_evaluation_count=1)
    assert runtime.compiled_node_count == 1
    expected = OnnxRuntime(model.SerializeToString())(feed)["y"]
    np.testing.assert_allclose(runtime(feed)["y"], expected, rtol=1e-8)
    np.testing.assert_allclose(runtime({"x": feed["x"][-1:]})["y"], expected[-1:], rtol=1e-8)


def test_small_expansion_stays_in_onnxruntime():
    assert CompiledRuntime(build_model("local")[0], create_session).compiled_node_count == 0


def test_loop_with_another_operator_or_a_malformed_constant_is_not_compiled():
    model, _ = build_model("local")
    body = next(node for node in model.graph.node if node.op_type == "Loop").attribute[0].g
    for node in body.node:
        operator, node.op_type = node.op_type, "Max"
        assert not parse_expansions(model.graph), operator
        node.op_type = operator
    for tensor in body.initializer:
        values = numpy_helper.to_array(tensor)
        if values.ndim:
            tensor.CopyFrom(numpy_helper.from_array(values[:-1], tensor.name))
            assert not parse_expansions(model.graph), values.shape
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    assert parse_expansions(model.graph)
