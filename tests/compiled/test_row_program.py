"""Row programs give onnxruntime's outputs, for a single row and for a batch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from podium.arrays import take_rows
from podium.bundle.runtime import OnnxRuntime, create_session
from podium.compiled.loading import compile_program_kernels
from podium.compiled.row_operators import _has_fused_products
from podium.compiled.runtime import CompiledRuntime
from podium.compiled.traced_stages import MAX_CHECK_COUNT
from podium.expressions import Apply, Bin, Column, Lookup, Vocabulary, is_missing, where
from podium.onnx_graph import Graph

RNG = np.random.default_rng(0)
VALUES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 2.0, 2.5, -7.25, 1e300, 0.1]
ROWS = {
    "a": np.repeat(VALUES, len(VALUES)),
    "b": np.tile(VALUES, len(VALUES)),
    "city": RNG.choice(["Oslo", "Lima", "", "Rome"], len(VALUES) ** 2).astype(object),
    "code": RNG.integers(4, size=len(VALUES) ** 2),
    "x": np.maximum(RNG.normal(size=(len(VALUES) ** 2, 300)), 0).astype(np.float32),
}
A, B = Column("a"), Column("b")


def create_runtimes(emit, min_program_rows=1000, **options):
    """Return the compiled runtime, onnxruntime, and a list that receives the former's session calls."""
    compile_program_kernels()
    graph, calls = Graph(ROWS), []
    model = graph.finish({"y": (emit(graph), np.zeros(1))})
    model.graph.output[0].ClearField("type")

    def create_recording_session(serialized):
        session = create_session(serialized)
        run = session.run
        session.run = lambda *arguments: calls.append(arguments) or run(*arguments)
        return session

    runtime = CompiledRuntime(model, create_recording_session, min_program_rows=min_program_rows, **options)
    runtime(get_row(0))
    if min_program_rows == 2:
        # The first batches are also checked against onnxruntime.
        for _ in range(MAX_CHECK_COUNT):
            runtime(ROWS)
    calls.clear()
    return runtime, OnnxRuntime(model.SerializeToString()), calls


def get_row(index):
    return take_rows(ROWS, slice(index, index + 1))


def assert_rows_match(emit, session_count=0, tolerance=0):
    """Compare single rows, and batches that end within a block of lanes."""
    runtime, reference, calls = create_runtimes(emit, min_program_rows=2)
    rows = [get_row(index) for index in range(len(ROWS["a"]))]
    with ThreadPoolExecutor(2) as pool:
        actual = np.stack([outputs["y"] for outputs in pool.map(runtime, rows)])
    expected = np.stack([reference(row)["y"] for row in rows])
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
    assert len(calls) == session_count * len(rows)
    for batch in (ROWS, take_rows(ROWS, slice(70, 73))):
        calls.clear()
        actual, expected = runtime(batch)["y"], reference(batch)["y"]
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
        assert len(calls) == session_count or not _has_fused_products()


@pytest.mark.parametrize(
    "expression",
    [
        *(
            Apply(kind, A, B)
            for kind in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Less", "Greater", "Equal")
        ),
        *(Apply(kind, A) for kind in ("Neg", "Abs", "Floor", "Sqrt", "IsNaN")),
        where(A, B, 3.0),
        where(is_missing(A), B, A),
        Lookup(Bin(A, np.array([-1.0, 0.0, 2.0])), np.arange(5.0) ** 2),
        Vocabulary(A, np.array([0.0, 2.5, -1.0])) + 0,
        Lookup(Vocabulary(Column("city"), np.array(["Oslo", "Lima"], object)), np.array([3.0, 5, 7, 11])),
    ],
)
def test_expression_is_exact(expression):
    assert_rows_match(lambda graph: graph.value(expression))


def test_transcendental_functions_match_up_to_rounding():
    expressions = [Apply("Log", A), Apply("Exp", Apply("Max", A, -9.0)), A**B]

    def emit(graph):
        return graph.op("Concat", *(graph.op("Unsqueeze", graph.value(x), [1]) for x in expressions), axis=1)

    assert_rows_match(emit, tolerance=1e-14)


@pytest.mark.parametrize("activation", ["Sigmoid", "Cos", "Selu", "Softplus", "Tanh"])
def test_activation_matches_in_single_precision(activation):
    def emit(graph):
        x = graph.op(
            "Sub", graph.op("Mul", graph.input("x"), np.float32(20)), np.linspace(0, 30, 300, dtype="f")
        )
        return graph.op(activation, x)

    assert_rows_match(emit, tolerance=1e-6)


def test_network_with_a_matrix_for_each_feature_matches():
    weights, selector = RNG.normal(size=(20, 4, 15)).astype(np.float32), np.eye(80, dtype=np.float32)[:, ::-3]

    def emit(graph):
        columns = graph.op("Reshape", graph.op("Transpose", graph.input("x")), [20, 15, -1])
        embeddings = graph.op("Transpose", graph.op("Flatten", graph.op("MatMul", weights, columns), axis=2))
        return graph.op("MatMul", graph.op("MatMul", embeddings, selector), np.diag(np.arange(27, dtype="f")))

    assert_rows_match(emit, tolerance=1e-4)


@pytest.mark.parametrize(
    "emit",
    [
        lambda graph: graph.op("Softmax", graph.cast(graph.input("x"), np.float64), axis=0),
        lambda graph: graph.op("Concat", graph.input("a"), graph.input("b"), axis=0),
        lambda graph: graph.op("Mul", graph.input("code"), graph.op("Shape", graph.input("code"))),
    ],
    ids=["dependent_rows", "no_row_axis", "row_count"],
)
def test_batch_that_differs_from_its_single_rows_stays_in_onnxruntime(emit):
    runtime, reference, calls = create_runtimes(emit, min_program_rows=2)
    np.testing.assert_array_equal(runtime(ROWS)["y"], reference(ROWS)["y"], strict=True)
    assert len(calls) == 1


def test_program_that_matches_only_equal_rows_is_dropped_at_the_first_distinct_ones():
    def emit(graph):
        code = graph.cast(graph.input("code"), np.float64)
        return graph.op("Sub", code, graph.op("ReduceSum", code, [0]))

    runtime, reference, _ = create_runtimes(emit, min_program_rows=3)
    equal_rows = take_rows(ROWS, np.full(3, ROWS["code"].argmin()))
    for batch in (*[equal_rows] * 10, ROWS):
        np.testing.assert_array_equal(runtime(batch)["y"], reference(batch)["y"], strict=True)


def test_matrix_is_clipped_and_rounded_to_float32():
    assert_rows_match(lambda graph: graph.op("Gather", graph.matrix([A, B, A * B]), [2, 0], axis=1))


@pytest.mark.parametrize("output", ["Softmax", "ArgMax", "ReduceSumSquare"])
def test_network_matches_up_to_rounding(output):
    weights, bias, table = (RNG.normal(size=size).astype(np.float32) for size in ((7, 300), 7, (4, 7)))

    def emit(graph):
        hidden = graph.op("Gemm", graph.input("x"), weights / 10, bias, transB=1)
        hidden = graph.op("Relu", graph.op("Add", hidden, graph.op("Gather", table, graph.input("code"))))
        padded = graph.op("Pad", graph.cast(hidden, np.float64), [0, 1, 0, 0], 1.0)
        scores = graph.op("Slice", graph.op("MatMul", padded, RNG.normal(size=(8, 5))), [1], [9], [1])
        return (
            graph.op(output, scores, [1]) if output == "ReduceSumSquare" else graph.op(output, scores, axis=1)
        )

    # Without fused multiply-add, each of the two products needs a session.
    assert_rows_match(emit, session_count=0 if _has_fused_products() else 2, tolerance=1e-4)


def test_unsupported_nodes_of_all_branches_share_one_session():
    expression = Apply("Sin", A + 1) * 2 + Apply("Sin", B * 3)
    assert_rows_match(lambda graph: graph.value(expression), session_count=1)


def test_string_nodes_and_their_indices_share_one_cached_session():
    def emit(graph):
        parts, counts = graph.ops("StringSplit", graph.input("city"), outputs=2, delimiter="o")
        indices = graph.op("Mul", counts, 0)
        padded = graph.op("Concat", graph.op("Reshape", parts, [-1]), np.array(["?"], object), axis=0)
        matches = graph.op("RegexFullMatch", graph.op("Gather", padded, indices), pattern="Osl|R")
        return graph.op("Add", graph.cast(matches, np.float64), graph.input("a"))

    assert_rows_match(emit, session_count=1)
    runtime, reference, calls = create_runtimes(emit, caches_strings=True)
    for row in map(get_row, range(len(ROWS["a"]))):
        np.testing.assert_array_equal(runtime(row)["y"], reference(row)["y"], strict=True)
    # The first row's string was cached by the trace.
    assert len(calls) == len(set(ROWS["city"])) - 1


def test_integer_that_a_double_rounds_is_computed_by_onnxruntime():
    runtime, _, _ = create_runtimes(lambda graph: graph.op("Mul", graph.input("code"), 3), 2)
    for code in (2**52 + 1, 2**55 + 1):
        assert runtime({"code": np.array([code])})["y"].tolist() == [3 * code]
        assert runtime({"code": np.array([1, code])})["y"].tolist() == [3, 3 * code]


def test_index_out_of_range_raises():
    runtime, _, _ = create_runtimes(lambda graph: graph.op("Gather", np.arange(4.0), graph.input("code")))
    assert runtime({"code": np.array([-1])})["y"].tolist() == [3]
    with pytest.raises(Fail, match="Out of range"):
        runtime({"code": np.array([4])})


def test_row_of_another_width_is_not_read_with_the_traced_shape():
    runtime, _, _ = create_runtimes(lambda graph: graph.op("Add", graph.input("x"), np.float32(1)))
    assert runtime({"x": np.ones((1, 2), np.float32)})["y"].tolist() == [[2, 2]]


@pytest.mark.parametrize("row_count", [0, 2, 100])
def test_batch_with_replaced_gathers_is_exact(row_count):
    def emit(graph):
        columns = graph.op("Gather", graph.input("x"), [7, -1, 0, 7, 299], axis=1)
        table = np.arange(9, dtype=np.float32) ** 2
        lookups = graph.op("Gather", table, graph.cast(columns, np.int64))
        codes = graph.op("Unsqueeze", graph.op("Gather", table, graph.input("code")), [1])
        return graph.op("Concat", columns, lookups, codes, axis=1)

    runtime, reference, _ = create_runtimes(emit)
    rows = take_rows(ROWS, slice(row_count))
    np.testing.assert_array_equal(runtime(rows)["y"], reference(rows)["y"], strict=True)
