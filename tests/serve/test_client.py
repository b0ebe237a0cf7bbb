"""Served predictions equal the submission, through Podium's client, `podium predict` and tritonclient."""

import json

import numpy as np
import pandas as pd
import pytest
import tritonclient.grpc as triton

import podium
from podium.bundle import build_request
from podium.manifest import Input
from podium_serve.local import serving
from podium_serve.wire.messages import LazyInferRequest
from podium_serve.wire.signature import Signature
from serve.probing import build_triton_inputs
from support import generate_customers, make_customer_task, run_cli, run_quick_task

pytestmark = pytest.mark.slow

TEST = generate_customers(200, seed=1)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("runs") / "tiers"
    run_quick_task(make_customer_task("tier", "logloss", rows=300), output_directory)
    return output_directory


@pytest.fixture(scope="module")
def trained_server(run_directory):
    with serving(run_directory) as server:
        yield server


def test_client_reproduces_submission(trained_server, run_directory):
    with trained_server.client() as client:
        pd.testing.assert_frame_equal(
            client.predict(TEST), pd.read_csv(run_directory / "submission.csv"), rtol=1e-9
        )
        pd.testing.assert_frame_equal(
            client.predict(TEST[7:8]), podium.load(run_directory).predict(TEST)[7:8], rtol=1e-9
        )
        assert client.predict(TEST[:0]).shape == (0, 4)


def test_tritonclient_reproduces_submission(trained_server, run_directory):
    expected = pd.read_csv(run_directory / "submission.csv", index_col="id")
    with triton.InferenceServerClient(trained_server.address) as client:
        result = client.infer(
            "tiers", build_triton_inputs(build_request(podium.load(run_directory).manifest, TEST))
        )
        parameters = client.get_model_config("tiers").config.parameters
    classes = json.loads(parameters["classes"].string_value)
    output_spec = json.loads(parameters["output_spec"].string_value)
    assert output_spec == {"kind": "probabilities", "columns": classes, "classes": classes}
    np.testing.assert_allclose(result.as_numpy("prediction"), expected[classes], rtol=1e-9)


def test_predict_command_reproduces_submission_through_server(trained_server, run_directory, tmp_path):
    TEST.to_csv(tmp_path / "rows.csv", index=False)
    process = run_cli(
        "predict",
        run_directory,
        tmp_path / "rows.csv",
        "--out",
        tmp_path / "out.csv",
        "--server",
        trained_server.address,
    )
    assert process.returncode == 0, process.stderr
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "out.csv"), pd.read_csv(run_directory / "submission.csv")
    )


def test_client_splits_requests_to_fit_server_limits(server):
    frame = pd.DataFrame({"x": np.arange(7000), "colour": "x" * 60, "order": ""})
    with server.client() as client:
        np.testing.assert_array_equal(client.predict(frame)["y"], 500 + frame["x"])


def test_client_sends_list_inputs(server):
    frame = pd.DataFrame({"x": 0, "colour": "red", "order": "", "extra": [[1, 2], [], None], "tags": "a bc"})
    with server.client() as client:
        assert client.predict(frame)["y"].tolist() == [306, 303, 303]


def test_client_errors_name_column_and_model(server):
    with server.client() as client, pytest.raises(podium.InputError, match="no column 'colour'"):
        client.predict(pd.DataFrame({"x": [1], "order": [""]}))
    with server.client("prob") as client, pytest.raises(podium.InputError, match="Did you mean 'probe'"):
        client.predict(TEST)


def test_both_decoders_restore_training_spelling(run_directory):
    inputs = [Input(name="flag", role="category", style="True/False")]
    signature = Signature(podium.load(run_directory).manifest.model_copy(update={"inputs": inputs}))
    payload = signature.write_request({"flag": np.array(["1", "false", ""], object)}).SerializeToString()
    for _ in range(2):
        rows = signature.read_request(LazyInferRequest.FromString(payload), lambda row_count: None)
        assert rows["flag"].tolist() == ["True", "False", ""]
