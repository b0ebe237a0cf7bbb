"""The compiled runtime gives onnxruntime's answers, alone and in any batch."""

import os
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import podium
from podium.bundle.runtime import OnnxRuntime, create_session
from podium.compiled.loading import compile_program_kernels
from podium.compiled.runtime import CompiledRuntime
from podium.onnx_graph import Graph
from podium.trees import Forest, Tree, build_search_tree

FEATURE_COUNT = 5
SPECIAL_VALUES = np.array([-np.inf, np.inf, 0.0, -0.0, 5e-324, 1e308, -1e308])
ARCHIVES = sorted((Path(__file__).parents[1] / "released").glob("format-1*.tar.xz"))


def generate_tree(rng, thresholds, leaf_count, shape="random", target=0):
    """Leaves get shuffled numbers, as LightGBM's do."""
    splits, leaf_numbers, level_tests = [], iter(rng.permutation(leaf_count)), {}

    def grow_subtree(size, depth):
        if size == 1:
            return ~next(leaf_numbers)
        test = (rng.integers(FEATURE_COUNT), thresholds[rng.integers(len(thresholds))], rng.integers(2))
        if shape == "symmetric":
            test = level_tests.setdefault(depth, test)
        left_size = rng.integers(1, size) if shape == "random" else size // 2
        index = len(splits)
        splits.append(None)
        splits[index] = (*test, grow_subtree(left_size, depth + 1), grow_subtree(size - left_size, depth + 1))
        return index

    grow_subtree(leaf_count, 0)
    table = np.array(splits, float).reshape(-1, 5).T
    feature, missing_left, left, right = table[[0, 2, 3, 4]].astype(int)
    return Tree(feature, table[1], left, right, missing_left, rng.normal(size=leaf_count), target)


def generate_chain(rng, thresholds):
    """A tree as deep as it has splits, with a reachable leaf at each depth."""
    indices = np.arange(len(thresholds))
    right = np.append(indices[1:], ~len(indices))
    return Tree(
        indices * 0, np.sort(thresholds), ~indices, right, indices * 0, rng.normal(size=len(indices) + 1)
    )


def generate_matrix(rng, thresholds, row_count=600):
    """Values at and beside thresholds, with NaN and infinities."""
    values = np.concatenate([thresholds, np.nextafter(thresholds, np.inf), np.nextafter(thresholds, -np.inf)])
    matrix = rng.choice(values, (row_count, FEATURE_COUNT))
    special = rng.choice([*SPECIAL_VALUES, *[np.nan] * 5], matrix.shape)
    return np.where(rng.random(matrix.shape) < 0.15, special, matrix)


def build_model(emit):
    graph = Graph({"x": np.zeros((1, FEATURE_COUNT))})
    output = emit(graph, graph.input("x"))
    model = graph.finish({"x": (output, np.zeros((1, 1)))})
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def assert_matches_onnxruntime(model, matrix, compiled_node_count=1):
    serialized = model.SerializeToString()
    runtime = CompiledRuntime(model, create_session, min_tree_count=1)
    assert runtime.compiled_node_count == compiled_node_count
    actual = runtime({"x": matrix, "unused": matrix})["x"]
    expected = create_session(serialized).run(None, {"x": matrix})[0]
    np.testing.assert_array_equal(actual, expected, strict=True)
    for size in (1, 7, 8, 37, 257) if compiled_node_count else ():
        parts = [runtime({"x": matrix[start : start + size]})["x"] for start in range(0, len(matrix), size)]
        np.testing.assert_array_equal(np.concatenate(parts), actual)
    return runtime


@pytest.mark.parametrize("threshold_count", [3, 1500])
@pytest.mark.parametrize(
    ("shape", "leaf_counts", "width"),
    [
        ("random", [1], 1),
        ("random", [1, 2, 3], 2),
        ("random", [31, 63], 1),
        ("random", [255, 256, 257], 3),
        ("random", [1, 31, 1000, 2], 4),
        ("symmetric", [2, 4, 64, 256, 512], 2),
        ("symmetric", [3, 6, 63], 1),
        ("balanced", [4, 64], 1),
    ],
)
def test_random_forests_match(shape, leaf_counts, width, threshold_count):
    rng = np.random.default_rng([threshold_count, *leaf_counts])
    thresholds = np.concatenate([rng.normal(size=threshold_count), SPECIAL_VALUES])
    trees = [
        generate_tree(rng, thresholds, leaf_counts[index % len(leaf_counts)], shape, rng.integers(width))
        for index in range(19)
    ]
    assert_matches_onnxruntime(build_model(Forest(trees, width).emit), generate_matrix(rng, thresholds))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.floats(allow_nan=False), min_size=1, max_size=8),
    st.lists(st.integers(1, 70), min_size=1, max_size=4),
    st.integers(0, 2**32),
)
def test_any_thresholds_and_tree_sizes_match(thresholds, leaf_counts, seed):
    rng, thresholds = np.random.default_rng(seed), np.array(thresholds)
    trees = [generate_tree(rng, thresholds, leaf_count) for leaf_count in leaf_counts]
    with np.errstate(over="ignore"):
        matrix = generate_matrix(rng, thresholds, row_count=40)
    assert_matches_onnxruntime(build_model(Forest([*trees, generate_chain(rng, thresholds)]).emit), matrix)


@pytest.mark.parametrize("edge_count", [1, 254, 255, 256, 511, 900])
def test_deep_trees_and_search_trees_match_at_every_threshold(edge_count):
    rng = np.random.default_rng(edge_count)
    edges = np.sort(rng.normal(size=edge_count))
    trees = [generate_chain(rng, edges), replace(build_search_tree(edges), target=1)]
    # Stumps are byte tests whatever the number of edges.
    trees += [replace(generate_chain(rng, [edge]), target=2) for edge in edges]
    values = np.concatenate([edges, np.nextafter(edges, np.inf), SPECIAL_VALUES, [np.nan]])
    matrix = np.repeat(values[:, None], FEATURE_COUNT, axis=1)
    assert_matches_onnxruntime(build_model(Forest(trees, 3).emit), matrix)


@pytest.fixture
def forests_and_matrix():
    rng = np.random.default_rng(0)
    thresholds = rng.normal(size=50)
    forests = [
        Forest([generate_tree(rng, thresholds, 9, target=index % width) for index in range(10)], width)
        for width in (2, 3, 1)
    ]
    return forests, generate_matrix(rng, thresholds)


def test_vector_leaves_match(forests_and_matrix):
    rng, matrix = np.random.default_rng(1), forests_and_matrix[1]
    trees = [replace(generate_tree(rng, rng.normal(size=9), 9), values=rng.random((9, 3))) for _ in range(7)]
    assert_matches_onnxruntime(build_model(Forest(trees, 3).emit), matrix)


def test_stacked_forests_match_from_several_threads(forests_and_matrix):
    (first, second, top), matrix = forests_and_matrix

    def emit_stack(graph, x):
        scores = graph.op("Concat", first.emit(graph, x), second.emit(graph, x), axis=1)
        rounded = graph.cast(scores, np.float32)
        return graph.op("Add", top.emit(graph, rounded), graph.op("Mul", scores, 0.5))

    runtime = assert_matches_onnxruntime(build_model(emit_stack), matrix, compiled_node_count=3)
    feeds = [{"x": matrix[start:]} for start in range(0, len(matrix), 13)]
    with ThreadPoolExecutor(4) as pool:
        for feed, actual in zip(feeds, pool.map(runtime, feeds), strict=True):
            np.testing.assert_array_equal(actual["x"], runtime(feed)["x"])


def test_subgraph_reads_tree_output(forests_and_matrix):
    forests, matrix = forests_and_matrix

    def emit_branch(graph, x):
        node = helper.make_node("Add", [forests[0].emit(graph, x), graph.constant(1.0)], ["sum"])
        output = helper.make_tensor_value_info("sum", onnx.TensorProto.DOUBLE, None)
        branch = helper.make_graph([node], "branch", [], [output])
        return graph.ops("If", graph.constant(True), outputs=1, then_branch=branch, else_branch=branch)[0]

    assert_matches_onnxruntime(build_model(emit_branch), matrix)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("post_transform", 1),
        ("aggregate_function", 3),
        ("nodes_modes", numpy_helper.from_array(np.ones(80, np.uint8))),
        ("leaf_targetids", [0, 1] * 45),
    ],
    ids=["softmax", "maximum", "branch_lt", "mixed_targets"],
)
def test_unsupported_node_stays_in_onnxruntime(forests_and_matrix, name, value):
    forests, matrix = forests_and_matrix
    model = build_model(forests[0].emit)
    replace_attribute(model, name, value)
    assert_matches_onnxruntime(model, matrix, compiled_node_count=0)


def replace_attribute(model, name, value):
    node = next(node for node in model.graph.node if node.op_type == "TreeEnsemble")
    attributes = [attribute for attribute in node.attribute if attribute.name != name]
    node.ClearField("attribute")
    node.attribute.extend(attributes if value is None else [*attributes, helper.make_attribute(name, value)])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tree_roots", [3]),
        ("tree_roots", [-1]),
        ("tree_roots", [0, 0]),
        ("nodes_falsenodeids", [1, 9, 3]),
        ("nodes_falsenodeids", [1, 2, 4]),
        ("nodes_falsenodeids", [1, 0, 3]),
        ("nodes_falsenodeids", [2, 1, 3]),
        ("nodes_truenodeids", [0, 1, -2]),
        ("nodes_trueleafs", [1, 1]),
        ("nodes_featureids", [0, -1, 0]),
        ("nodes_featureids", [0, 2**40, 0]),
        ("nodes_featureids", numpy_helper.from_array(np.zeros(3, np.uint8))),
        ("leaf_targetids", [1, 1, 1, 1]),
        ("n_targets", 0),
        ("n_targets", None),
        ("nodes_splits", None),
        ("nodes_splits", numpy_helper.from_array(np.full(3, np.nan))),
        ("leaf_weights", numpy_helper.from_array(np.zeros(3))),
        ("leaf_weights", numpy_helper.from_array(np.zeros(4, np.float32))),
        ("leaf_weights", onnx.TensorProto(data_type=onnx.TensorProto.DOUBLE, dims=[4], raw_data=bytes(8))),
    ],
)
def test_malformed_node_never_reaches_the_kernels(name, value):
    model = build_model(Forest([generate_chain(np.random.default_rng(0), [0.0, 1.0, 2.0])]).emit)
    replace_attribute(model, name, value)

    def refuse_trees(serialized):
        if any(node.op_type == "TreeEnsemble" for node in onnx.load_from_string(serialized).graph.node):
            raise NotImplementedError
        return create_session(serialized)

    with pytest.raises(NotImplementedError):
        CompiledRuntime(model, refuse_trees, min_tree_count=1)


def test_matrix_layouts(forests_and_matrix):
    forests, matrix = forests_and_matrix
    runtime = CompiledRuntime(build_model(forests[0].emit), create_session, min_tree_count=1)
    expected = runtime({"x": matrix})["x"]
    matrix.flags.writeable = False
    for variant in (matrix, np.asfortranarray(matrix)):
        np.testing.assert_array_equal(runtime({"x": variant})["x"], expected)
    assert runtime({"x": matrix[:0]})["x"].shape == (0, 2)
    with pytest.raises(ValueError, match="5 columns"):
        runtime({"x": matrix[:, :4]})


@pytest.mark.slow
@pytest.mark.parametrize("archive_path", ARCHIVES, ids=lambda path: path.name)
def test_released_graphs_match(archive_path, tmp_path):
    with tarfile.open(archive_path) as archive:
        archive.extractall(tmp_path, filter="data")
    compile_program_kernels()
    compared_node_counts = []
    for path in sorted(tmp_path.glob("*/model/model.onnx")):
        bundle, reference = podium.load(path.parent, threads=1), OnnxRuntime(path)
        runtime = CompiledRuntime(onnx.load(path), create_session, min_tree_count=1)
        assert runtime.compiled_node_count == sum(
            n.op_type == "TreeEnsemble" for n in onnx.load(path).graph.node
        )

        traced = CompiledRuntime(onnx.load(path), create_session, min_program_rows=2)

        def compare_outputs(feed, runtime=runtime, reference=reference, traced=traced):
            actual, expected = runtime(feed), reference(feed)
            assert list(actual) == list(expected)
            np.testing.assert_allclose(traced(feed)["prediction"], expected["prediction"], 1e-6, strict=True)
            for name, values in expected.items():
                np.testing.assert_array_equal(actual[name], values, strict=True)
            compared_node_counts.append(runtime.compiled_node_count)
            return actual

        replace(bundle, runtime=compare_outputs).predict(path.parents[1] / "test.parquet")
    assert sum(compared_node_counts) > 0


@pytest.mark.slow
def test_kernels_compile_on_request_and_match_on_a_generic_processor(tmp_path):
    """A generic processor has no AVX, so LLVM lowers the vectors differently."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    imports = "import sys; from podium.compiled.loading import *; assert 'numba' not in sys.modules; "
    cold = imports + "assert not load_cached_kernels(); compile_kernels(); assert load_cached_kernels()"
    cold += "; assert not load_cached_row_kernel(); compile_program_kernels()"
    pytest_arguments = [
        str(Path(__file__).parent),
        "-q",
        "-p",
        "no:cacheprovider",
        "-k",
        "random_forests or deep_trees or any_batch or network",
    ]
    warm = imports + f"assert load_cached_kernels(); import pytest; sys.exit(pytest.main({pytest_arguments}))"
    for script in (cold, warm):
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)
