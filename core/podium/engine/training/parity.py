"""Compares an exported model with the trained one, and measures its inference cost."""

import time
from collections.abc import Sequence

import numpy as np

from podium.arrays import Array, Rows
from podium.bundle.runtime import Runtime, create_runtime
from podium.engine.training.trial import InferenceCost
from podium.errors import ExportError
from podium.expressions import Expr
from podium.models import Data, Scorer
from podium.onnx_graph import Graph


def create_fold_runtime(scorer: Scorer, feed: Rows, sample: Array) -> Runtime:
    """Return a runtime for one model alone, whose output is "scores".

    Args:
        scorer: The exported model.
        feed: Sample inputs: the float32 matrix "$x" [N, features], and any others that it reads.
        sample: An array with the shape and dtype of the output.
    """
    return create_runtime(_serialize_graph(scorer, feed, sample))


def _serialize_graph(scorer: Scorer, feed: Rows, sample: Array) -> bytes:
    graph = Graph(feed)
    model = graph.finish({"scores": (scorer.emit(graph, graph.input("$x")), sample)})
    return bytes(model.SerializeToString())


def check_parity(exported: Array, expected: Array, tolerance: float) -> None:
    """Check an export's predictions.

    Args:
        exported: The export's predictions.
        expected: The trained model's predictions.
        tolerance: The maximum error, relative to each value's magnitude plus the mean magnitude.

    Raises:
        ExportError: The shapes differ, or an error exceeds `tolerance`.
    """
    if exported.shape != expected.shape:
        raise ExportError(f"The export's predictions have shape {exported.shape}, expected {expected.shape}.")
    errors = np.abs(exported - expected) / (np.abs(expected) + np.abs(expected).mean() + 1e-300)
    if not (errors <= tolerance).all():
        raise ExportError(
            f"The export differs from the trained model by a relative error of {errors.max():.2g}, "
            f"expected at most tolerance={tolerance:g}."
        )


def measure_export(scorer: Scorer, data: Data, expected: Array, tolerance: float) -> InferenceCost:
    """Export a model and time it, so that one that cannot be served fails during the search.

    Args:
        scorer: The exported model.
        data: The parity rows.
        expected: The trained model's predictions for `data`.
        tolerance: See `check_parity`.

    Raises:
        ExportError: The export differs from the trained model.
    """
    batch, single_row = (
        data.examples.feed(data.rows[:count]) | {"$x": np.ascontiguousarray(data.x[:count])}
        for count in (None, 1)
    )
    start_time = time.thread_time()
    serialized = _serialize_graph(scorer, batch, expected)
    runtime = create_runtime(serialized)
    load_seconds = time.thread_time() - start_time
    check_parity(runtime(batch)["scores"], expected, tolerance)
    latency = min(_time_call(runtime, single_row) for _ in range(3))
    if rows_per_call := getattr(scorer, "rows_per_call", None):
        row_seconds = latency / rows_per_call
    else:
        row_seconds = max(_time_call(runtime, batch) - latency, 0) / len(data.rows)
    return InferenceCost(load_seconds, latency, row_seconds, len(serialized))


def measure_feature_seconds(formulas: Sequence[Expr], row: Rows) -> float:
    """Return the time that a graph takes to compute the features `formulas` for one `row` of columns."""
    graph = Graph(row)
    model = graph.finish({"matrix": (graph.matrix(formulas), np.zeros((1, len(formulas)), np.float32))})
    runtime = create_runtime(model.SerializeToString())
    return float(np.median([_time_call(runtime, row) for _ in range(9)]))


def _time_call(runtime: Runtime, feed: Rows) -> float:
    start_time = time.thread_time()
    runtime(feed)
    return time.thread_time() - start_time
