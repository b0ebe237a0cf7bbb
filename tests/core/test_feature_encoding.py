"""The guarantees of `encode_features` for codes and for large numbers."""

import numpy as np
import pandas as pd
import pytest

import podium
from podium.bundle.runtime import create_runtime
from podium.effort import Effort
from podium.expressions import Column, Vocabulary
from podium.features import Feature, encode_features
from podium.onnx_graph import Graph
from podium.task import load_task
from podium_table.domain import TableDomain
from support import run_quick_task

STEPS = np.arange(200) % 40.0


def encode_column(values, build_source):
    """Fit one feature on all but the last 50 rows. Return it, with the values from NumPy and from ONNX."""
    frame = pd.DataFrame({"x": values, "y": np.arange(len(values))})
    examples = TableDomain().examples(load_task(podium.Task(train=frame, target="y")), Effort())
    feature = Feature("x", build_source(examples.columns["x"]))
    rows = np.arange(len(values))
    exprs, *matrices = encode_features([feature], examples, rows[:-50], rows[-50:])
    matrix = np.vstack(matrices)
    graph = Graph(examples.columns)
    runtime = create_runtime(graph.finish({"matrix": (graph.matrix(exprs), matrix)}).SerializeToString())
    np.testing.assert_array_equal(runtime(examples.columns)["matrix"], matrix)
    return feature, matrix[:, 0]


def test_values_absent_from_the_training_rows_are_unseen():
    values = [f"lot{index:03}" for index in [*range(0, 100, 2), *range(0, 100, 2), *range(49)]] + [None]
    feature, codes = encode_column(values, lambda seen: Vocabulary(Column("x"), seen))
    held_out = codes[-50:-1]
    assert (held_out[1::2] == feature.source.unseen).all()
    assert (held_out[::2] == codes[:25]).all() and len(set(codes[:50])) == 50
    assert codes[-1] == feature.source.missing


@pytest.mark.parametrize(
    "values",
    [
        1.7e9 + STEPS,
        -1.7e15 + STEPS,
        5000 + STEPS * 1e-6,
        np.r_[np.zeros(300), -np.ones(100), np.nan, 1e30, 1.7e9 + STEPS],
        np.r_[1.6e9 + STEPS, 1.7e9 + STEPS],
    ],
    ids=["seconds", "microseconds", "fractions", "sentinels", "two_clusters"],
)
def test_values_that_differ_in_their_last_digits_keep_their_ranks(values):
    _, encoded = encode_column(values, lambda _: Column("x") * 1)
    np.testing.assert_array_equal(pd.Series(encoded).rank(), pd.Series(values).rank())


@pytest.mark.parametrize(
    "values", [2000 + STEPS, np.sin(np.arange(200.0)), STEPS % 7 * 0.1 + STEPS // 7 * 0.1]
)
def test_ordinary_values_are_only_rounded(values):
    np.testing.assert_array_equal(encode_column(values, lambda _: Column("x"))[1], values.astype(np.float32))


@pytest.mark.slow
def test_run_learns_from_epoch_seconds_and_keeps_feature_units(tmp_path):
    frame = pd.DataFrame({"seconds": 1.7e9 + STEPS, "y": STEPS >= 20})
    task = podium.Task(train=frame, target="y", metric="accuracy", operators=["numbers"])
    assert run_quick_task(task, tmp_path).validation_score == 1
    assert podium.load(tmp_path).predict(frame[["seconds"]])["y"].astype(str).equals(frame["y"].astype(str))
    assert podium.select_features(task)["seconds"].equals(frame["seconds"])
