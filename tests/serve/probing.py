"""Small bundles with known predictions, and helpers that call a server with tritonclient's stubs."""

import http.client
import json
import time
import urllib.request
from contextlib import closing, contextmanager

import grpc
import numpy as np
import tritonclient.grpc as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from podium.atomic_write import write_atomically
from podium.bundle import save_state
from podium.expressions import Column, Lookup, Vocabulary
from podium.manifest import Answer, Input, Manifest, Tensor
from podium.onnx_graph import Graph
from serve.plugin.serving_probe import Probe

COLOUR_OFFSETS = {"7": 100, "blue": 200, "red": 300, "": 400, "unseen": 500}


def write_bundle(directory, scale=1.0, column="y", extra_inputs=(), has_lists=True, **probe):
    """Write a bundle that predicts `scale` times the probe's x, plus the colour's offset."""
    graph = Graph({"x": np.zeros(1), "colour": np.array([""], object)})
    colour = Vocabulary(Column("colour"), np.array(["7", "blue", "red"], object))
    prediction = graph.value(Column("x") * scale + Lookup(colour, np.array(list(COLOUR_OFFSETS.values()))))
    outputs = {"prediction": "float64", "label": "object", "batch": "int64", "kernels": "int64"}
    list_inputs = [
        Input(name="extra", role="number", is_list=True),
        Input(name="tags", role="category", is_list=True),
    ]
    manifest = Manifest(
        podium_version="0",
        kind="table",
        metric="rmse",
        classes=[],
        inputs=[
            Input(name="x", role="number"),
            Input(name="colour", role="category"),
            Input(name="order", role="category"),
            *(list_inputs if has_lists else []),
            *(Input(name=name, role="number") for name in extra_inputs),
        ],
        graph_inputs=[],
        outputs=[Tensor(name=name, dtype=dtype, shape=[-1]) for name, dtype in outputs.items()],
        steps=[],
        answer=Answer(id="id", columns=[column]),
        batch_rows=1000,
    )
    with write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        save_state(temporary_path, manifest, [Probe(**probe)])
        model = graph.finish({"prediction": (prediction, np.zeros(1))})
        (temporary_path / "model.onnx").write_bytes(model.SerializeToString())
    return directory


def build_columns(x=(1.0,), colour="red", order="", **extra_arrays):
    """Return the arrays of a request. A single string is repeated for every row."""
    texts = {"colour": colour, "order": order}
    arrays = {name: [text] * len(x) if isinstance(text, str) else text for name, text in texts.items()}
    arrays = {name: np.array(values) for name, values in ({"x": x} | arrays | extra_arrays).items()}
    return {
        name: array.astype(object) if array.dtype.kind == "U" else array for name, array in arrays.items()
    }


def build_triton_inputs(arrays):
    return [
        triton.InferInput(name, values.shape, np_to_triton_dtype(values.dtype)).set_data_from_numpy(values)
        for name, values in arrays.items()
    ]


def build_raw_request(arrays, model="probe", version=""):
    request = service_pb2.ModelInferRequest(model_name=model, model_version=version)
    for name, values in arrays.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(values.dtype), shape=values.shape)
        is_text = values.dtype == object and values.size
        request.raw_input_contents.append(
            serialize_byte_tensor(values).item() if is_text else values.tobytes()
        )
    return request


def build_json_request(arrays):
    inputs = [
        {
            "name": name,
            "datatype": np_to_triton_dtype(values.dtype),
            "shape": values.shape,
            "data": values.tolist(),
        }
        for name, values in arrays.items()
    ]
    return {"inputs": inputs}


def open_http_connection(server, tls=None):
    if tls:
        return closing(http.client.HTTPSConnection(server.http_address, timeout=120, context=tls))
    return closing(http.client.HTTPConnection(server.http_address, timeout=120))


def call_rest(server, path, body=None, headers=None, tls=None):
    """Return the status and the JSON of a GET, or of a POST if there is a `body`."""
    content = json.dumps(body) if isinstance(body, dict) else body
    with open_http_connection(server, tls) as connection:
        connection.request("GET" if body is None else "POST", path, content, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


@contextmanager
def open_stub(server):
    """Yield a stub on a new connection, since each connection stays with one worker."""
    with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def get_output(response, name="prediction"):
    return triton.InferResult(response).as_numpy(name).tolist()


def get_status(call, *arguments, **options):
    """Invoke `call`, and return the name and the details of its gRPC status."""
    try:
        call(*arguments, **options)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    return "OK", ""


def read_metric(server, name, **labels):
    """Return the sum of the samples of the metric `name` that have `labels`."""
    port = server.get_events("serving")[0]["metrics_port"]
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_until(condition, timeout_seconds=120):
    """Poll until `condition` returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} is still false after {timeout_seconds} s"
        time.sleep(0.02)
    return result


@contextmanager
def block_model(stub, gate, model="probe"):
    """Block the model in one request for the duration of a `with` block. Yield that request's future."""
    gate.touch()
    try:
        blocked_call = stub.ModelInfer.future(build_raw_request(build_columns(order=str(gate)), model))
        wait_until(gate.with_name(f"{gate.name}.reached").exists)
        yield blocked_call
    finally:
        gate.unlink()
