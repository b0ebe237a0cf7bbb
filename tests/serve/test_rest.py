"""The REST interface."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from serve.probing import (
    block_model,
    build_columns,
    build_json_request,
    build_raw_request,
    call_rest,
    get_output,
    open_http_connection,
    read_metric,
    wait_until,
)

pytestmark = pytest.mark.slow

INFER_PATH = "/v2/models/probe/infer"
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"


def get_outputs(response):
    return {output["name"]: output["data"] for output in response["outputs"]}


def replace_first_input(**fields):
    body = build_json_request(build_columns())
    body["inputs"][0] |= fields
    return body


def test_health_and_metadata_routes(server, stub):
    assert call_rest(server, "/v2/health/live") == (200, {"live": True})
    assert call_rest(server, "/v2/models/probe/versions/1/ready") == (200, {"name": "probe", "ready": True})
    assert "binary_tensor_data" in call_rest(server, "/v2")[1]["extensions"]
    assert call_rest(server, "/v2/models/probe")[1]["inputs"][1] == {
        "name": "colour",
        "datatype": "BYTES",
        "shape": [-1],
    }
    assert call_rest(server, "/v2/repository/index", b"")[1][0]["name"] == "probe"
    assert call_rest(server, "/v2/models/probe/config")[1]["input"][1]["data_type"] == "TYPE_STRING"
    config = stub.ModelConfig(service_pb2.ModelConfigRequest(name="probe")).config
    assert [tensor.optional for tensor in config.input] == [False] * 3 + [True] * 4
    assert (config.output[0].name, config.output[0].dims) == ("prediction", [-1])
    for path in ("/v2/models/other/ready", "/v2/models/probe/versions/2", "/v1"):
        status, response = call_rest(server, path)
        assert (status, list(response)) == (404, ["error"])


def test_json_response_equals_grpc_response(server, stub):
    lists = {"extra": [0.1, 0.2], "extra.offsets": [0, 2, 2, 2]}
    arrays = build_columns([1 / 3, 1e-300, 2e15], ["red", " 7.0", "青"], **lists)
    status, response = call_rest(server, INFER_PATH, build_json_request(arrays) | {"id": "r1"})
    assert (status, response["id"], response["model_version"]) == (200, "r1", "1")
    assert get_outputs(response)["prediction"] == get_output(stub.ModelInfer(build_raw_request(arrays)))
    assert get_outputs(response)["label"] == ["red", "7", "青"]


def test_null_is_missing_and_nested_data_is_flattened(server):
    body = build_json_request(build_columns([[1.0], [2.0]]))
    body["inputs"][0]["data"] = [[None], [2]]
    body["inputs"][1]["data"] = ["red", None]
    assert get_outputs(call_rest(server, INFER_PATH, body)[1])["prediction"] == [None, 402]


def test_binary_and_json_tensors_mix_in_both_directions(server):
    body = build_json_request(build_columns([0.0, 0.0]))
    body["inputs"][0] = {"name": "x", "datatype": "FP32", "shape": [2], "parameters": {"binary_data_size": 8}}
    body["parameters"] = {"binary_data_output": True}
    body["outputs"] = [{"name": "label", "parameters": {"binary_data": False}}, {"name": "prediction"}]
    text = json.dumps(body).encode()
    with open_http_connection(server) as connection:
        content = text + np.array([1, 2], "<f4").tobytes()
        connection.request("POST", INFER_PATH, content, {JSON_LENGTH_HEADER: len(text)})
        response = connection.getresponse()
        label, prediction = json.loads(response.read(int(response.headers[JSON_LENGTH_HEADER])))["outputs"]
        assert (label["data"], prediction["parameters"]) == (["red", "red"], {"binary_data_size": 16})
        assert np.frombuffer(response.read()).tolist() == [301, 302]


@pytest.mark.parametrize(
    ("body", "headers", "expected_status", "expected_message"),
    [
        (b"{", {}, 400, "Invalid JSON"),
        ({"instances": []}, {}, 400, "body.inputs"),
        ({"inputs": []}, {}, 400, "'x' is absent"),
        (replace_first_input(shape=[-1]), {}, 400, "inputs.0.shape.0"),
        (replace_first_input(shape=[2]), {}, 400, "shape is [2]"),
        (replace_first_input(datatype="FP6"), {}, 400, "FP64"),
        (replace_first_input(datatype="INT32", data=[1.5]), {}, 400, "'x' holds 1.5"),
        (replace_first_input(datatype="BOOL", data=["false"]), {}, 400, "'x' holds 'false'"),
        (replace_first_input(datatype="BYTES", data=[{}]), {}, 400, "'x' holds {}"),
        (replace_first_input(data=None), {}, 400, "exactly one"),
        (replace_first_input(data=None, parameters={"binary_data_size": 8}), {}, 400, "binary_data_size"),
        (replace_first_input(), {JSON_LENGTH_HEADER: "9999"}, 400, "9999"),
        (replace_first_input(), {"Content-Encoding": "gzip"}, 415, "gzip"),
        (replace_first_input() | {"parameters": {"manifest_digest": "old"}}, {}, 412, "has changed"),
        (replace_first_input() | {"parameters": {"timeout": 1}}, {}, 504, "deadline"),
        (build_json_request(build_columns([1.0] * 3001)), {}, 413, "--max-rows"),
        (build_json_request(build_columns(order="crash")), {}, 500, "RuntimeError"),
    ],
)
def test_failure_has_status_and_message(server, body, headers, expected_status, expected_message):
    status, response = call_rest(server, INFER_PATH, body, headers)
    assert status == expected_status and expected_message in response["error"]


def test_oversized_body_is_rejected_before_it_is_sent(server):
    status, response = call_rest(server, INFER_PATH, b"", {"Content-Length": 10**10})
    assert status == 413 and "--max-bytes" in response["error"]
    chunks = iter([b" " * 60_000] * 2)
    assert call_rest(server, INFER_PATH, chunks)[0] == 413


def test_rest_and_grpc_share_queue_and_batch(server, stub, tmp_path):
    body = build_json_request(build_columns())
    with ThreadPoolExecutor(14) as pool, block_model(stub, tmp_path / "gate"):
        grpc_call = stub.ModelInfer.future(build_raw_request(build_columns()))
        rest_calls = [pool.submit(call_rest, server, INFER_PATH, body) for _ in range(14)]
        wait_until(lambda: read_metric(server, "podium_queue_length") == 16)
        assert call_rest(server, INFER_PATH, body)[0] == 429
    assert get_output(grpc_call.result(), "batch")[0] > 1
    assert {get_outputs(call.result()[1])["prediction"][0] for call in rest_calls} == {301}
