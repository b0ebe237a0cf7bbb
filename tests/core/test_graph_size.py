"""The size of an exported graph."""

from dataclasses import replace

import numpy as np
import pytest

from podium import onnx_graph
from podium.bundle.runtime import create_runtime
from podium.errors import ExportError
from podium.onnx_graph import Graph
from podium.trees import Forest, build_search_tree

FEED = {"x": np.linspace(-1, 1001, 50)[:, None]}
TREE = build_search_tree(np.arange(999.0))


def build_model(forest):
    graph = Graph(FEED)
    return graph.finish({"y": (forest.emit(graph, graph.input("x")), np.zeros((1, forest.width)))})


@pytest.mark.parametrize(
    "add_part",
    [
        lambda graph, index: graph.constant(np.full(4000, float(index))),
        lambda graph, _: Forest([TREE]).emit(graph, graph.input("x")),
        lambda graph, _: graph.embed(build_model(Forest([TREE])), [graph.input("x")]),
    ],
    ids=["constant", "node", "embedded_model"],
)
def test_graph_refuses_to_exceed_the_size_limit(monkeypatch, add_part):
    monkeypatch.setattr(onnx_graph, "MAX_GRAPH_BYTES", 80_000)
    graph = Graph(FEED)
    for index in range(2):
        add_part(graph, index)
    with pytest.raises(ExportError, match=r"may hold 80,000.*--max-latency"):
        add_part(graph, 2)


def test_equal_leaf_vectors_are_stored_once():
    values = np.eye(30)[np.arange(1000) % 30]
    model = build_model(Forest([replace(TREE, values=values)], 30))
    assert model.ByteSize() < values.nbytes / 4
    expected = values[np.searchsorted(np.arange(999.0), FEED["x"][:, 0])]
    np.testing.assert_array_equal(create_runtime(model.SerializeToString())(FEED)["y"], expected)
