"""Read an `ai.onnx.ml` opset 5 `TreeEnsemble` node into arrays."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from podium.arrays import Array

_DEFAULT_ATTRIBUTES = {"aggregate_function": 1, "post_transform": 0}
"""SUM and NONE, the only supported values."""
_BRANCH_LEQ = 0
_TENSOR_TYPES = {
    "nodes_splits": onnx.TensorProto.DOUBLE,
    "leaf_weights": onnx.TensorProto.DOUBLE,
    "nodes_modes": onnx.TensorProto.UINT8,
}
"""Every other array attribute is a list of integers."""


class UnsupportedTreesError(Exception):
    """The kernels cannot evaluate these trees, so onnxruntime must."""


@dataclass(frozen=True)
class TreeEnsemble:
    """Trees whose splits send `x[feature] <= threshold` left. A negative child is the leaf `~child`."""

    roots: Array
    features: Array
    thresholds: Array
    missing_left: Array
    children: Array
    """[splits, 2]: left, then right."""
    leaf_targets: Array
    leaf_weights: Array
    target_count: int


def count_trees(node: onnx.NodeProto) -> int:
    """Return the number of trees in a `TreeEnsemble` node, and 0 for any other node."""
    if (node.domain, node.op_type) != ("ai.onnx.ml", "TreeEnsemble"):
        return 0
    return sum(len(attribute.ints) for attribute in node.attribute if attribute.name == "tree_roots")


def parse_tree_ensemble(node: onnx.NodeProto) -> TreeEnsemble:
    """Read and validate a node. The kernels check no bounds, so every index is checked here.

    Raises:
        UnsupportedTreesError: The node is malformed, or is not a sum of float64 `BRANCH_LEQ` trees.
    """
    attributes = {attribute.name: attribute for attribute in node.attribute}

    def read_array(name: str, length: int | None = None) -> Array:
        _require(name in attributes, f"attribute {name} is absent")
        attribute = attributes[name]
        is_tensor = name in _TENSOR_TYPES
        values = _read_tensor(attribute) if is_tensor else np.array(attribute.ints, np.int64)
        _require(values.ndim == 1 and length in (None, len(values)), f"{name} has shape {values.shape}")
        return values

    for name, default in _DEFAULT_ATTRIBUTES.items():
        _require(name not in attributes or attributes[name].i == default, f"{name} is not {default}")
    _require("n_targets" in attributes, "attribute n_targets is absent")
    thresholds, weights = read_array("nodes_splits"), read_array("leaf_weights")
    split_count, target_count = len(thresholds), attributes["n_targets"].i
    _require(not np.isnan(thresholds).any(), "nodes_splits contains NaN")
    _require((read_array("nodes_modes", split_count) == _BRANCH_LEQ).all(), "a mode is not BRANCH_LEQ")

    children = np.empty((split_count, 2), np.int64)
    for side, branch in enumerate(("true", "false")):
        indices = read_array(f"nodes_{branch}nodeids", split_count)
        is_leaf = read_array(f"nodes_{branch}leafs", split_count) != 0
        _require_range(indices, np.where(is_leaf, len(weights), split_count), f"nodes_{branch}nodeids")
        children[:, side] = np.where(is_leaf, ~indices, indices)
    roots, targets = read_array("tree_roots"), read_array("leaf_targetids", len(weights))
    features = read_array("nodes_featureids", split_count)
    _require_range(roots, split_count, "tree_roots")
    _require_range(targets, target_count, "leaf_targetids")
    _require_range(features, np.iinfo(np.int32).max, "nodes_featureids")
    references = np.bincount(np.concatenate([roots, children[children >= 0]]), minlength=split_count)
    _require((references == 1).all(), "a split is shared or unused")
    missing_name = "nodes_missing_value_tracks_true"
    missing = read_array(missing_name, split_count) if missing_name in attributes else np.zeros(split_count)
    return TreeEnsemble(roots, features, thresholds, missing == 1, children, targets, weights, target_count)


def merge_ensembles(ensembles: list[TreeEnsemble]) -> TreeEnsemble:
    """Return one ensemble whose targets are those of `ensembles`, concatenated in order."""
    if len(ensembles) == 1:
        return ensembles[0]
    parts, split_count, leaf_count, target_count = [], 0, 0, 0
    for ensemble in ensembles:
        parts.append(
            {
                "roots": ensemble.roots + split_count,
                "features": ensemble.features,
                "thresholds": ensemble.thresholds,
                "missing_left": ensemble.missing_left,
                "children": ensemble.children + np.where(ensemble.children < 0, -leaf_count, split_count),
                "leaf_targets": ensemble.leaf_targets + target_count,
                "leaf_weights": ensemble.leaf_weights,
            }
        )
        split_count += len(ensemble.features)
        leaf_count += len(ensemble.leaf_weights)
        target_count += ensemble.target_count
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return TreeEnsemble(**arrays, target_count=target_count)


def _read_tensor(attribute: onnx.AttributeProto) -> Array:
    tensor = attribute.t
    _require(tensor.data_type == _TENSOR_TYPES[attribute.name], f"{attribute.name} has another data type")
    _require(tensor.data_location == tensor.DEFAULT, f"{attribute.name} is stored in another file")
    try:
        return numpy_helper.to_array(tensor)
    except ValueError as error:
        raise UnsupportedTreesError(f"{attribute.name} does not have its declared shape") from error


def _require(condition: bool | np.bool, message: str) -> None:
    if not condition:
        raise UnsupportedTreesError(message)


def _require_range(indices: Array, stop: Array | int, name: str) -> None:
    _require(len(indices) > 0 and ((indices >= 0) & (indices < stop)).all(), f"{name} is out of range")
