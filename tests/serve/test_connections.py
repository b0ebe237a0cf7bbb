"""Restarts, proxies, keepalive pings, and calls that only some platforms have."""

import os
import queue
import signal
import socket
import time

import grpc
import pandas as pd
import pytest
from tritonclient.grpc import service_pb2_grpc

from podium_serve.client import Client
from podium_serve.local import serving
from podium_serve.wire.messages import StatusError
from serve.probing import build_columns, build_raw_request, get_output, write_bundle

pytestmark = pytest.mark.slow

ROWS = pd.DataFrame({"x": [1.0], "colour": ["red"], "order": [""]})


def test_client_retries_while_only_worker_restarts(tmp_path, env):
    # Windows lacks these names, so a server with one worker must start without them.
    (tmp_path / "sitecustomize.py").write_text("import os, socket\ndel os.sched_yield, socket.SO_REUSEPORT\n")
    env = env | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{env['PYTHONPATH']}"}
    with serving(write_bundle(tmp_path / "probe"), env=env) as server, server.client() as client:
        client.predict(ROWS)
        os.kill(server.get_events("loaded")[0]["pid"], signal.SIGKILL)
        assert client.predict(ROWS)["y"].tolist() == [301]
    assert len(server.get_events("loaded")) == 2


def test_client_reports_unavailable_server_within_timeout():
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        with (
            Client(f"127.0.0.1:{closed_port.getsockname()[1]}", timeout=4) as client,
            pytest.raises(StatusError, match=r"UNAVAILABLE|DEADLINE_EXCEEDED"),
        ):
            client.predict(ROWS)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_calls_bypass_the_proxy(server, monkeypatch, host):
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        for name in ("no_proxy", "no_grpc_proxy", "grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        with Client(server.address.replace("127.0.0.1", host), timeout=20) as client:
            assert client.predict(ROWS)["y"].tolist() == [301]


def test_keepalive_pings_do_not_end_an_idle_stream(server):
    options = [
        ("grpc.keepalive_time_ms", 100),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.enable_http_proxy", 0),
    ]
    requests = queue.Queue()
    with grpc.insecure_channel(server.address, options) as channel:
        responses = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(
            iter(requests.get, None)
        )
        # gRPC sends at most one ping a second, and by default disconnects at the fourth.
        time.sleep(6)
        requests.put(build_raw_request(build_columns()))
        requests.put(None)
        assert [get_output(response.infer_response) for response in responses] == [[301]]
