"""Plain ONNX files in the model directory."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from podium_serve.local import serving
from podium_serve.models.discovery import get_single_model_name, list_versions
from serve.probing import (
    build_json_request,
    build_raw_request,
    call_rest,
    get_output,
    get_status,
    wait_until,
    write_bundle,
)


def write_graph(path, op_type="Neg"):
    """Write a graph from a float32 `x` of shape [N, 2] to `y`."""
    if op_type == "ZipMap":
        node = helper.make_node(op_type, ["x"], ["y"], domain="ai.onnx.ml", classlabels_strings=["b", "a"])
    else:
        node = helper.make_node(op_type, ["x"], ["y"])
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["N", 2])]
    graph = helper.make_graph([node], "graph", inputs, [helper.make_empty_tensor_value_info("y")])
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 3)]
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_graph(root / "negate.onnx")
    write_graph(root / "classifier" / "3" / "exported.onnx", "ZipMap")
    write_graph(root / "sequence" / "model.onnx", "SequenceConstruct")
    (root / "damaged.onnx").write_bytes(b"not a graph")
    return root


@pytest.fixture(scope="module")
def server(models_directory, env):
    with serving(models_directory, "--http-port", 0, "--poll-seconds", 0.05, env=env) as server:
        yield server


def call_model(stub, name, x):
    return get_output(stub.ModelInfer(build_raw_request({"x": np.array(x)}, name)), "y")


@pytest.mark.slow
def test_onnx_file_is_served_over_grpc_and_rest(server, stub):
    assert call_model(stub, "negate", [[1.0, 2.0], [3.0, 4.0]]) == [[-1, -2], [-3, -4]]
    assert call_model(stub, "classifier", [[0.25, 0.75]]) == [[0.25, 0.75]]
    metadata = call_rest(server, "/v2/models/negate")[1]
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]
    response = call_rest(server, "/v2/models/negate/infer", build_json_request({"x": np.array([[1, 2]])}))[1]
    assert response["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [1, 2], "data": [-1, -2]}]


@pytest.mark.slow
def test_invalid_request_and_invalid_file_are_reported(server, stub):
    assert get_status(call_model, stub, "negate", [1.0, 2.0]) == (
        "INVALID_ARGUMENT",
        "Input 'x' has shape [2]. Send it as [-1, 2].",
    )
    assert "FP32" in get_status(call_model, stub, "negate", np.array([["1", "2"]], object))[1]
    assert {event["model"] for event in server.get_events("refused")} == {"sequence", "damaged"}


@pytest.mark.slow
def test_onnx_file_is_loaded_replaced_and_unloaded(server, stub, models_directory):
    for op_type, expected in [("Neg", [[-1, 2]]), ("Abs", [[1, 2]])]:
        write_graph(models_directory / ".new.onnx", op_type).replace(models_directory / "added.onnx")
        wait_until(lambda: call_rest(server, "/v2/models/added/ready")[0] == 200)
        wait_until(lambda expected=expected: call_model(stub, "added", [[1.0, -2.0]]) == expected)
    (models_directory / "added.onnx").unlink()
    wait_until(lambda: call_rest(server, "/v2/models/added/ready")[0] == 404)


def test_single_onnx_model_is_named_by_its_file_or_directory(tmp_path):
    assert get_single_model_name(write_graph(tmp_path / "iris.onnx"), None) == "iris"
    assert get_single_model_name(write_graph(tmp_path / "fraud" / "model.onnx").parent, None) == "fraud"


def test_bundle_without_manifest_is_not_served_as_plain_graph(tmp_path):
    (write_bundle(tmp_path / "probe") / "manifest.json").unlink()
    assert list_versions(tmp_path / "probe") == {}
