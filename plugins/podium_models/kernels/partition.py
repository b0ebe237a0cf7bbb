"""Partitions rows into cells with a k-d tree, so that a kernel is solved and summed over nearby points."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx

from podium.arrays import Array
from podium.onnx_graph import Graph
from podium.trees import Tree

EXPORT_BATCH_SIZE = 32
"""About how many rows the exported loop scores per iteration, which bounds its memory."""


def build_partition(matrix: Array, column_weights: Array, max_cell_rows: int) -> Tree:
    """Build a k-d tree that splits at the median of the column with the largest weighted deviation.

    Args:
        matrix: The points, [N, F].
        column_weights: Multiplies each column's standard deviation, [F].
        max_cell_rows: A larger cell is split, unless all of its rows are equal.

    Returns:
        A tree whose leaf values are the cell indices.
    """
    splits: list[tuple[int, float, int, int]] = []
    leaf_count = 0

    def build_node(points: Array) -> int:
        nonlocal leaf_count
        deviations = points.std(axis=0) * column_weights * (points.min(axis=0) < points.max(axis=0))
        if len(points) <= max_cell_rows or not deviations.any():
            leaf_count += 1
            return -leaf_count
        column = int(deviations.argmax())
        values, counts = np.unique(points[:, column].astype(np.float64), return_counts=True)
        median_index = np.abs(np.cumsum(counts[:-1]) - len(points) / 2).argmin()
        threshold = values[median_index : median_index + 2].mean()
        goes_left = points[:, column] <= threshold
        node_index = len(splits)
        splits.append((0, 0, 0, 0))  # Reserves the index before the children take theirs.
        splits[node_index] = (
            column,
            threshold,
            build_node(points[goes_left]),
            build_node(points[~goes_left]),
        )
        return node_index

    build_node(matrix)
    table = np.array(splits).reshape(-1, 4)
    feature, left, right = table[:, [0, 2, 3]].astype(int).T
    return Tree(feature, table[:, 1], left, right, np.zeros_like(left), np.arange(leaf_count))


def find_cells(partition: Tree, matrix: Array) -> Array:
    """Return the cell index in `partition`, [N], of each row of `matrix`, [N, F]."""
    nodes = np.full(len(matrix), 0 if len(partition.feature) else -1)
    while len(rows := np.flatnonzero(nodes >= 0)):
        splits = nodes[rows]
        goes_left = matrix[rows, partition.feature[splits]] <= partition.threshold[splits]
        nodes[rows] = np.where(goes_left, partition.left[splits], partition.right[splits])
    return ~nodes


def emit_cell_loop(
    graph: Graph,
    cells: str,
    cell_count: int,
    matrices: Sequence[str],
    initial_scores: str,
    emit_scores: Callable[[Graph, str, list[str]], str],
) -> str:
    """Add an ONNX loop over batches of rows that share a cell.

    Args:
        graph: The outer graph.
        cells: The node of each row's cell index, int64 [N].
        cell_count: The number of cells.
        matrices: Nodes of float64 matrices with N rows.
        initial_scores: The node of the initial sum, float64 [N, width].
        emit_scores: Takes the loop body, the batch's cell index and its rows of `matrices`, and returns the
            node of the batch's scores, [B, width].

    Returns:
        The node of `initial_scores` plus every row's scores.
    """
    row_numbers = graph.op("CumSum", graph.op("Add", graph.op("Mul", cells, 0), 1), 0)
    chunks = graph.op("Div", row_numbers, EXPORT_BATCH_SIZE * cell_count)
    row_keys = graph.op("Add", cells, graph.op("Mul", chunks, cell_count))
    batch_keys = graph.op("Unique", row_keys)

    integers = np.zeros(1, np.int64)
    doubles = np.zeros((1, 1))
    names = [f"matrix {index}" for index in range(len(matrices))]
    loop_inputs = {"iteration": integers[0], "condition": np.True_, "total": doubles}
    body = Graph(
        {**loop_inputs, "row keys": integers, "batch keys": integers, **dict.fromkeys(names, doubles)}
    )
    iteration, condition, total, *_ = map(body.input, body.sample)
    key = body.op("Gather", "batch keys", iteration)
    indices = body.op("Transpose", body.op("NonZero", body.op("Equal", "row keys", key)))
    cell = body.op("Mod", key, cell_count)
    scores = emit_scores(body, cell, [body.op("GatherND", name, indices) for name in names])
    sums = body.op("Add", body.op("GatherND", total, indices), scores)
    new_total = body.op("ScatterND", total, indices, sums)
    model = body.finish({"new condition": (condition, np.ones(1, bool)), "new total": (new_total, doubles)})

    loop_body = _bind_outer_inputs(model.graph, row_keys, [row_keys, batch_keys, *matrices])
    trip_count = graph.op("Size", batch_keys)
    return graph.ops("Loop", trip_count, graph.constant(True), initial_scores, outputs=1, body=loop_body)[0]


def _bind_outer_inputs(body: onnx.GraphProto, prefix: str, outer_nodes: Sequence[str]) -> onnx.GraphProto:
    """Return `body` with its names prefixed, and its last inputs read from `outer_nodes`."""
    body = onnx.compose.add_prefix_graph(body, f"{prefix}/")
    # An Identity node would copy each matrix in every iteration.
    outer_names = {body.input.pop().name: name for name in reversed(outer_nodes)}
    for node in body.node:
        node.input[:] = [outer_names.get(name, name) for name in node.input]
    for output in body.output:  # Each takes the shape of the loop input that it replaces.
        output.type.tensor_type.ClearField("shape")
    return body
