"""Exports scikit-learn estimators through skl2onnx, and rewrites their tree nodes as Podium's."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from podium.arrays import Array
from podium.errors import ExportError
from podium.onnx_graph import OPSET, Graph
from podium.trees import Forest
from podium_models.tree_nodes import build_tree

DEPRECATED_TREE_OPERATORS = ("TreeEnsembleRegressor", "TreeEnsembleClassifier")
"""onnxruntime rejects these beside `TreeEnsemble`, which the bundle's other trees use."""


@dataclass(frozen=True)
class OnnxEstimator:
    """An estimator as a serialized ONNX `model`, whose last output is its values or class probabilities."""

    model: bytes

    def emit(self, graph: Graph, x: str) -> str:
        """Embed the model in `graph` with the input `x`, and return its last output as float64."""
        return graph.cast(graph.embed(onnx.load_from_string(self.model), [x])[-1], np.float64)


def convert_estimator(estimator: Any, sample: Array) -> OnnxEstimator:
    """Convert a fitted scikit-learn estimator to ONNX.

    Args:
        estimator: A classifier or regressor that skl2onnx supports.
        sample: An input, [1, F], which gives the width and dtype.

    Returns:
        The model, without deprecated tree operators.

    Raises:
        ExportError: Its trees use a split or an aggregation that `Forest` lacks.
    """
    from sklearn.base import is_classifier

    # skl2onnx imports an experimental module of scikit-learn, which warns that it is no longer needed.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        from skl2onnx import to_onnx

    options = {id(estimator): {"zipmap": False}} if is_classifier(estimator) else None
    model = to_onnx(estimator, sample, options=options, target_opset={"": OPSET, "ai.onnx.ml": 3})
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        nodes += (
            _rewrite_tree_node(node, model.graph) if node.op_type in DEPRECATED_TREE_OPERATORS else [node]
        )
    graph = onnx.helper.make_graph(nodes, "estimator", model.graph.input, model.graph.output)
    graph.initializer.extend(model.graph.initializer)
    return OnnxEstimator(onnx.helper.make_model(graph).SerializeToString())


def _rewrite_tree_node(node: onnx.NodeProto, outer_graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return nodes with the inputs and outputs of `node`, and add their constants to `outer_graph`."""
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    graph = Graph({"x": np.zeros((1, 1), np.float32)})
    scores = _build_forest(attributes).emit(graph, graph.input("x"))
    link = attributes.get("post_transform", b"NONE")
    if link != b"NONE":
        scores = graph.op({b"LOGISTIC": "Sigmoid", b"SOFTMAX": "Softmax"}[link], scores)
    outputs = []
    if labels := attributes.get("classlabels_int64s"):
        if len(labels) == 2 and not any(attributes["class_ids"]):  # The only score is the second class's.
            scores = graph.op("Concat", graph.op("Sub", 1.0, scores), scores, axis=1)
        outputs.append(graph.op("Gather", labels, graph.op("ArgMax", scores, axis=1, keepdims=0)))
    outputs.append(graph.cast(scores, np.float32))
    model = graph.finish({f"result {index}": (output, np.zeros(1)) for index, output in enumerate(outputs)})
    subgraph = onnx.compose.add_prefix_graph(model.graph, f"{node.output[0]}/")
    outer_graph.initializer.extend(subgraph.initializer)
    input_node = onnx.helper.make_node("Identity", node.input, [subgraph.input[0].name])
    output_nodes = [
        onnx.helper.make_node("Identity", [output.name], [name])
        for output, name in zip(subgraph.output, node.output, strict=True)
    ]
    return [input_node, *subgraph.node, *output_nodes]


def _build_forest(attributes: dict[str, Any]) -> Forest:
    if modes := set(attributes["nodes_modes"]) - {b"BRANCH_LEQ", b"LEAF"}:
        raise ExportError(f"nodes_modes must be BRANCH_LEQ or LEAF, got {sorted(modes)}.")
    if (aggregation := attributes.get("aggregate_function", b"SUM")) != b"SUM":
        raise ExportError(f"aggregate_function must be SUM, got {aggregation!r}.")
    prefix = "class" if "class_ids" in attributes else "target"
    leaf_targets = np.array(attributes[f"{prefix}_ids"])
    tree_ids = np.array(attributes["nodes_treeids"])
    node_ids = np.array(attributes["nodes_nodeids"])
    stride = node_ids.max() + 1
    keys = tree_ids * stride + node_ids
    order = np.argsort(keys)
    leaf_keys = np.array(attributes[f"{prefix}_treeids"]) * stride + attributes[f"{prefix}_nodeids"]
    values = np.zeros((len(keys), leaf_targets.max() + 1))
    leaf_indices = np.searchsorted(keys[order], leaf_keys)
    np.add.at(values, (leaf_indices, leaf_targets), attributes[f"{prefix}_weights"])
    fields = (
        np.where(np.array(attributes["nodes_modes"]) == b"LEAF", -1, attributes["nodes_truenodeids"]),
        attributes["nodes_falsenodeids"],
        attributes["nodes_featureids"],
        attributes["nodes_values"],
        attributes.get("nodes_missing_value_tracks_true") or np.zeros(len(keys), int),
    )
    sorted_fields = [*(np.array(field)[order] for field in fields), values]
    tree_starts = np.flatnonzero(np.diff(tree_ids[order])) + 1
    trees = list(map(build_tree, *(np.split(field, tree_starts) for field in sorted_fields), strict=True))
    return Forest(trees, values.shape[1], np.array(attributes.get("base_values", [0.0])))
