"""The protocol, tested with third-party clients."""

import json
import queue
import shutil
import subprocess
from importlib.resources import files
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_tools import protoc
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2
from tritonclient.utils import serialize_byte_tensor

from podium_serve.wire.messages import SERVICE
from podium_serve.wire.tensors import encode_raw, split_strings
from serve.probing import build_columns, build_raw_request, build_triton_inputs, get_output, get_status

pytestmark = pytest.mark.slow


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def test_packaged_descriptor_matches_proto_file(tmp_path):
    protos = Path(__file__).parents[2] / "protos"
    assert protoc.main(["protoc", f"-I{protos}", f"-o{tmp_path / 'built'}", "inference.proto"]) == 0
    parse = descriptor_pb2.FileDescriptorSet.FromString
    shipped = files("podium_serve").joinpath("inference.binpb").read_bytes()
    assert parse(shipped) == parse((tmp_path / "built").read_bytes())


def test_field_numbers_and_types_match_triton():
    def assert_fields_match(descriptor, triton_descriptor):
        for field in descriptor.fields:
            if field.name != "properties":
                other = triton_descriptor.fields_by_name[field.name]
                assert (field.number, field.type, field.is_repeated) == (
                    other.number,
                    other.type,
                    other.is_repeated,
                )
                if field.message_type:
                    assert_fields_match(field.message_type, other.message_type)

    for method in SERVICE.methods:
        triton_descriptor = service_pb2.DESCRIPTOR.services_by_name[SERVICE.name].methods_by_name[method.name]
        assert_fields_match(method.input_type, triton_descriptor.input_type)
        assert_fields_match(method.output_type, triton_descriptor.output_type)


def test_server_reports_liveness_readiness_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("probe") and client.is_model_ready("probe", "1")
    assert not client.is_model_ready("other") and not client.is_model_ready("probe", "2")
    assert client.get_server_metadata().name == "podium"
    metadata = client.get_model_metadata("probe")
    assert [(tensor.name, tensor.datatype, *tensor.shape) for tensor in metadata.inputs] == [
        ("x", "FP64", -1),
        ("colour", "BYTES", -1),
        ("order", "BYTES", -1),
        ("extra", "FP64", -1),
        ("extra.offsets", "INT64", -1),
        ("tags", "BYTES", -1),
        ("tags.offsets", "INT64", -1),
    ]
    assert (metadata.outputs[0].name, metadata.outputs[0].datatype) == ("prediction", "FP64")
    assert json.loads(client.get_model_config("probe").config.parameters["columns"].string_value) == ["y"]
    assert [(model.name, model.version) for model in client.get_model_repository_index().models] == [
        ("probe", "1")
    ]


def test_tritonclient_receives_expected_outputs(client):
    arrays = build_columns([1.0, 2.0, np.nan, 4.0], ["red", "", "blue", "青"], unused=np.arange(4))
    result = client.infer("probe", build_triton_inputs(arrays), request_id="r1")
    np.testing.assert_array_equal(result.as_numpy("prediction"), [301, 402, np.nan, 504])
    assert [label.decode() for label in result.as_numpy("label")] == ["red", "", "blue", "青"]
    assert (result.get_response().id, result.get_response().model_version) == ("r1", "1")


def test_response_contains_only_requested_outputs(client):
    result = client.infer(
        "probe", build_triton_inputs(build_columns()), outputs=[triton.InferRequestedOutput("label")]
    )
    assert [tensor.name for tensor in result.get_response().outputs] == ["label"]


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
def test_numeric_dtype_converts_to_number_or_category(stub, dtype):
    request = build_raw_request(build_columns(np.array([3, 5], dtype), np.array([7, 8], dtype)))
    assert get_output(stub.ModelInfer(request)) == [103, 505]


def test_bool_bf16_column_vector_and_text_convert_to_numbers(stub):
    assert get_output(stub.ModelInfer(build_raw_request(build_columns([True, False])))) == [301, 300]
    assert get_output(stub.ModelInfer(build_raw_request(build_columns([[1.0], [2.0]])))) == [301, 302]
    assert get_output(stub.ModelInfer(build_raw_request(build_columns(["1.5", "2"])))) == [301.5, 302]
    request = build_raw_request(build_columns())
    request.inputs[0].datatype = "BF16"
    request.raw_input_contents[0] = b"\xc0\x3f"
    assert get_output(stub.ModelInfer(request)) == [301.5]


@pytest.mark.parametrize(("colour", "offset"), [(" red ", 300), ("7.0", 100), ("NA", 400), ("7.01", 500)])
def test_category_is_normalized_as_in_files(stub, colour, offset):
    assert get_output(stub.ModelInfer(build_raw_request(build_columns([0.0], colour)))) == [offset]
    assert get_output(stub.ModelInfer(build_raw_request(build_columns([0.0, 0.0], colour)))) == [
        offset,
        offset,
    ]


@pytest.mark.parametrize(
    ("datatype", "field"),
    [
        ("FP64", "fp64"),
        ("FP32", "fp32"),
        ("INT8", "int"),
        ("INT64", "int64"),
        ("UINT16", "uint"),
        ("UINT64", "uint64"),
    ],
)
def test_typed_request_gets_typed_response(stub, datatype, field):
    inputs = [
        {"name": "x", "datatype": datatype, "shape": [2], "contents": {f"{field}_contents": [1, 2]}},
        {"name": "colour", "datatype": "BYTES", "shape": [2], "contents": {"bytes_contents": [b"red", b""]}},
        {"name": "order", "datatype": "BYTES", "shape": [2], "contents": {"bytes_contents": [b"", b""]}},
    ]
    response = stub.ModelInfer(service_pb2.ModelInferRequest(model_name="probe", inputs=inputs))
    assert response.outputs[0].contents.fp64_contents == [301, 402]
    assert response.outputs[1].contents.bytes_contents == [b"red", b""]


def test_list_inputs_decode_from_values_and_offsets(stub):
    lists = {
        "extra": [10.0, 20.0, 30.0],
        "extra.offsets": [0, 2, 2, 3],
        "tags": ["ab"],
        "tags.offsets": [0, 0, 1, 1],
    }
    assert get_output(stub.ModelInfer(build_raw_request(build_columns([0.0, 0.0, 0.0], **lists)))) == [
        330,
        302,
        330,
    ]


def test_empty_request_returns_empty_outputs(stub):
    assert get_output(stub.ModelInfer(build_raw_request(build_columns([])))) == []


def build_altered_request(index, raw=None, **fields):
    request = build_raw_request(build_columns())
    for name, value in fields.items():
        request.inputs[index].ClearField(name)
        request.inputs[index].MergeFrom(type(request.inputs[index])(**{name: value}))
    if raw is not None:
        request.raw_input_contents[index] = raw
    return request


@pytest.mark.parametrize(
    ("bad_request", "expected_message"),
    [
        (build_altered_request(0, name="y"), "'x' is absent"),
        (build_altered_request(1, name="x"), "'x' is given twice"),
        (build_altered_request(0, datatype="FP65"), "'x'"),
        (build_altered_request(0, shape=[2]), "'x'"),
        (build_altered_request(0, shape=[-1, -1]), "'x'"),
        (build_altered_request(0, shape=[]), "'x'"),
        (build_altered_request(0, raw=b"1234567"), "'x'"),
        (build_altered_request(0, raw=bytes(16)), "'x'"),
        (build_altered_request(0, raw=bytes(16), shape=[1, 2]), "'x'"),
        (build_altered_request(1, raw=b"red"), "'colour'"),
        (build_altered_request(1, raw=b"\xff\xff\xff\xffred"), "'colour'"),
        (build_altered_request(1, raw=b"\x01\0\0\0\xff"), "'colour'"),
        (build_altered_request(1, raw=b"\x01\0\0\0r\x01\0\0\0e"), "'colour'"),
        (build_raw_request(build_columns(["many"])), "'x'"),
        (build_raw_request(build_columns(colour=["red", "blue"])), "'colour' has 2 rows"),
        (build_raw_request(build_columns(order="reject")), "'order'"),
        (build_raw_request(build_columns(extra=[1.0])), "'extra.offsets' is absent"),
        (build_raw_request(build_columns(extra=[1.0], **{"extra.offsets": [0, 2]})), "'extra.offsets'"),
        (build_raw_request(build_columns(extra=[1.0], **{"extra.offsets": [0.0, 1.0]})), "'extra.offsets'"),
        (
            build_raw_request(build_columns(extr=[1.0], **{"extr.offsets": [0, 1]})),
            "Did you mean 'extra.offsets'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_error_names_column(stub, bad_request, expected_message):
    stub.ModelInfer(build_raw_request(build_columns()))
    code, message = get_status(stub.ModelInfer, bad_request)
    assert code == "INVALID_ARGUMENT" and expected_message in message


def test_invalid_output_model_or_payload_returns_error_status(server, stub):
    request = build_raw_request(build_columns())
    request.outputs.add(name="predictoin")
    assert "Did you mean 'prediction'" in get_status(stub.ModelInfer, request)[1]
    request = build_raw_request(build_columns())
    del request.raw_input_contents[0]
    assert get_status(stub.ModelInfer, request)[0] == "INVALID_ARGUMENT"
    assert get_status(stub.ModelInfer, build_raw_request(build_columns(), version="2"))[0] == "NOT_FOUND"
    assert get_status(stub.ModelInfer, build_raw_request(build_columns(), "prob")) == (
        "NOT_FOUND",
        "Unknown model_name 'prob'. Did you mean 'probe'?",
    )
    with grpc.insecure_channel(server.address) as channel:
        assert (
            get_status(channel.unary_unary(f"/{SERVICE.full_name}/ModelInfer"), b"\xff")[0]
            == "INVALID_ARGUMENT"
        )


def test_stream_keeps_order_and_continues_after_invalid_request(client):
    responses = queue.Queue()
    client.start_stream(lambda result, error: responses.put(error or result))
    for x in range(100):
        client.async_stream_infer(
            "probe", build_triton_inputs(build_columns([x], order="reject" if x == 50 else ""))
        )
    results = [responses.get(timeout=60) for _ in range(100)]
    client.stop_stream()
    assert results.pop(50).message().startswith("INVALID_ARGUMENT: Column 'order'")
    assert [result.as_numpy("prediction")[0] - 300 for result in results] == [*range(50), *range(51, 100)]


def test_server_supports_health_and_reflection(server):
    with grpc.insecure_channel(server.address) as channel:
        for service in ("", SERVICE.full_name):
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert reply.status == reply.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE.full_name in database.get_services()
        for service in database.get_services():
            assert database.FindFileContainingSymbol(service).service


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_calls_health_and_inference(server):
    def call_grpcurl(method, body):
        command = ["grpcurl", "-plaintext", "-d", json.dumps(body), server.address, method]
        return json.loads(subprocess.check_output(command))

    assert call_grpcurl("grpc.health.v1.Health/Check", {}) == {"status": "SERVING"}
    inputs = [
        {"name": "x", "datatype": "FP64", "shape": [1], "contents": {"fp64_contents": [2.5]}},
        {"name": "colour", "datatype": "INT32", "shape": [1], "contents": {"int_contents": [7]}},
        {"name": "order", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [""]}},
    ]
    reply = call_grpcurl(f"{SERVICE.full_name}/ModelInfer", {"model_name": "probe", "inputs": inputs})
    assert reply["outputs"][0]["contents"] == {"fp64Contents": [102.5]}


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text(), min_size=1))
def test_raw_strings_agree_with_tritonclient(strings):
    raw = serialize_byte_tensor(np.array([text.encode() for text in strings], object)).item()
    assert encode_raw(np.array(strings, object)) == raw
    assert split_strings(raw) == strings
