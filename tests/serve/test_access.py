"""TLS, the token, and the guard on listening beyond loopback."""

import shutil
import ssl
import subprocess
import urllib.error
import urllib.request

import grpc
import pandas as pd
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from podium import InputError
from podium_serve.client import Client
from podium_serve.local import serving
from podium_serve.observability.metrics_http import create_tls_context
from podium_serve.settings import Access, read_token, validate_host
from serve.probing import (
    build_columns,
    build_json_request,
    build_raw_request,
    call_rest,
    get_status,
    open_stub,
    write_bundle,
)

pytestmark = pytest.mark.slow

FRAME = pd.DataFrame({"x": [1], "colour": ["red"], "order": [""]})
TOKEN = "made-up-for-this-test"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    directory = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=localhost"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=directory, check=True)
    return directory / "cert.pem"


@pytest.fixture(scope="module")
def secure_server(certificate, env):
    (token := certificate.with_name("token")).write_text(TOKEN + "\n")
    options = [
        "--tls-cert",
        certificate,
        "--tls-key",
        certificate.with_name("key.pem"),
        "--token-file",
        token,
    ]
    with serving(
        write_bundle(certificate.with_name("probe")), *options, "--metrics-port", 0, "--http-port", 0, env=env
    ) as server:
        yield server


def test_server_listens_on_loopback_by_default(server):
    assert server.address.startswith("127.0.0.1:")


def test_client_sends_token_and_trusts_ca(secure_server, certificate, monkeypatch):
    with secure_server.client(token=TOKEN, ca=certificate) as client:
        assert client.predict(FRAME)["y"].tolist() == [301]
    with (
        secure_server.client(token="wrong", ca=certificate) as client,
        pytest.raises(InputError, match="UNAUTH"),
    ):
        client.predict(FRAME)
    monkeypatch.setenv("PODIUM_TOKEN", TOKEN)
    monkeypatch.setenv("PODIUM_CA", str(certificate))
    with Client(f"grpcs://{secure_server.address}") as client:
        assert client.predict(FRAME)["y"].tolist() == [301]
    assert not any(TOKEN in line for line in secure_server.log)


def test_only_health_probes_succeed_without_token(secure_server, certificate):
    with grpc.secure_channel(
        secure_server.address, grpc.ssl_channel_credentials(certificate.read_bytes())
    ) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        request = build_raw_request(build_columns())
        assert get_status(stub.ModelInfer, request)[0] == "UNAUTHENTICATED"
        assert get_status(list, stub.ModelStreamInfer(iter([request])))[0] == "UNAUTHENTICATED"
        assert (
            get_status(stub.ModelMetadata, service_pb2.ModelMetadataRequest(name="probe"))[0]
            == "UNAUTHENTICATED"
        )
        assert stub.ServerReady(service_pb2.ServerReadyRequest()).ready
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1


def test_rest_uses_same_token_and_certificate(secure_server, certificate):
    tls = ssl.create_default_context(cafile=certificate)
    body = build_json_request(build_columns())
    for token, expected_status in [("wrong", 401), (TOKEN, 200)]:
        headers = {"Authorization": f"Bearer {token}"}
        assert call_rest(secure_server, "/v2/models/probe/infer", body, headers, tls)[0] == expected_status
        assert call_rest(secure_server, "/v2/models/probe", None, headers, tls)[0] == expected_status
    assert call_rest(secure_server, "/v2/health/ready", tls=tls) == (200, {"ready": True})
    with pytest.raises(ConnectionError):
        call_rest(secure_server, "/v2/health/ready")


def test_tls_server_rejects_plain_text(secure_server):
    with open_stub(secure_server) as stub:
        assert get_status(stub.ServerLive, service_pb2.ServerLiveRequest())[0] == "UNAVAILABLE"


def test_metrics_endpoint_requires_token(secure_server, certificate):
    url = f"https://127.0.0.1:{secure_server.get_events('serving')[0]['metrics_port']}/metrics"
    tls = ssl.create_default_context(cafile=certificate)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(url, context=tls)
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {TOKEN}"})
    with urllib.request.urlopen(request, context=tls) as page:
        assert b"podium_queue_length" in page.read()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_non_loopback_host_requires_token_or_flag(host):
    # Validation only: no socket is opened.
    with pytest.raises(InputError, match="--allow-unauthenticated"):
        validate_host(host, Access(), allow_unauthenticated=False)
    assert validate_host(host, Access(), allow_unauthenticated=True) == host
    assert validate_host(host, Access(TOKEN), allow_unauthenticated=False) == host


def test_blank_token_and_incomplete_key_pair_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("PODIUM_TOKEN", " ")
    with pytest.raises(InputError, match="PODIUM_TOKEN must hold a token"):
        read_token()
    with pytest.raises(InputError, match="cannot be read"):
        read_token(tmp_path / "absent")
    with pytest.raises(InputError, match="both --tls-cert and --tls-key"):
        create_tls_context(Access(certificate=tmp_path / "cert.pem"))
