"""Each primitive gives in ONNX what it gives in NumPy."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from podium import expressions as ex
from podium.bundle.runtime import create_runtime
from podium.expressions import Bin, Column, Evaluator, Lookup, Vocabulary, evaluate
from podium.features import evaluate_matrix
from podium.formulas import clip, cross_codes, extract_calendar_parts, interpolate, logit, sigmoid
from podium.onnx_graph import Graph

A = Column("a")
B = Column("b")
edge_case_floats = st.sampled_from([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e39, 1.0, 2.0]) | st.floats(
    -1e6, 1e6
)
pairs = st.lists(st.tuples(edge_case_floats, edge_case_floats), min_size=1, max_size=20)


def evaluate_in_onnx(exprs, rows):
    graph = Graph(rows)
    model = graph.finish({"x": (graph.matrix(exprs), np.zeros((1, len(exprs)), np.float32))})
    return create_runtime(model.SerializeToString())(rows)["x"]


@pytest.mark.slow
@given(pairs)
def test_formulas_match_onnx_export(values):
    rows = dict(zip("ab", np.array(values).T.copy(), strict=True))
    seen = np.array([0.0, 1.0, 2.0, np.inf])
    edges = np.array([-1.0, 0.0, 2.0])
    exprs = [
        *(A + B, A - B, A * B, A / B, A // 7, A % 7, abs(A) ** 0.5, -A, A < B, A > B, 1 / A, 1 - A),
        *(ex.log(A), ex.exp(A), ex.sqrt(A), ex.maximum(A, B), ex.minimum(A, 1), ex.equal(A, B)),
        *(ex.where(ex.is_missing(A), B, A), sigmoid(A), logit(A), clip(A, 0, 1)),
        *(Vocabulary(A, seen), Bin(A, edges), Bin(A, edges[:0]), Lookup(Bin(A, edges), np.arange(5) * 1.5)),
        cross_codes(Bin(A, edges), Vocabulary(B, seen), Evaluator(rows)),
    ]
    np.testing.assert_allclose(
        evaluate_in_onnx(exprs, rows), evaluate_matrix(exprs, rows), rtol=1e-6, atol=1e-37
    )


@pytest.mark.slow
@given(st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=50))
def test_calendar_parts_match_pandas(seconds):
    times = pd.DatetimeIndex(np.array([*seconds, 951_782_400, 4_107_542_400], "datetime64[s]"))
    rows = {"a": times.asi8.astype(float)}
    parts = extract_calendar_parts(A)
    hour = times.hour + times.minute / 60 + times.second / 3600
    expected = np.column_stack(
        [times.year, times.month, times.day, times.day_of_year, times.day_of_week, hour]
    )
    np.testing.assert_allclose(evaluate_matrix(list(parts.values()), rows), expected, rtol=1e-6)
    np.testing.assert_allclose(evaluate_in_onnx(list(parts.values()), rows), expected, rtol=1e-6)


@given(st.lists(st.floats(-10, 10), min_size=1, max_size=30))
def test_interpolation_matches_numpy(values):
    xs = np.array([-3.0, 0.0, 0.5, 4.0])
    ys = np.array([1.0, 5.0, 5.5, 0.0])
    actual = evaluate(interpolate(A, xs, ys), {"a": np.array(values)})
    np.testing.assert_allclose(actual, np.interp(values, xs, ys), atol=1e-12)


def test_vocabulary_merges_spellings_of_missing_and_true():
    code = Vocabulary(A, np.array(["x", "TRUE", "NA", "北京"], object))
    rows = {"a": np.array(["", "NA", "null", "true", "TRUE", "北京", "never seen"], object)}
    expected = [code.missing] * 3 + [0, 0, 2, code.unseen]
    assert evaluate(code, rows).tolist() == expected == evaluate_in_onnx([code], rows).ravel().tolist()


def test_lookup_rejects_table_of_wrong_length():
    with pytest.raises(ValueError, match="levels=3 entries, got 2"):
        Lookup(Bin(A, np.array([0.0])), np.zeros(2))
