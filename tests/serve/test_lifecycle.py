"""Model replacement, versions, workers and shutdown."""

import json
import os
import queue
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pandas as pd
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2

from podium import InputError
from podium.bundle.storage import save_background
from podium_serve.local import serving
from serve.probing import (
    block_model,
    build_columns,
    build_json_request,
    build_raw_request,
    call_rest,
    get_output,
    get_status,
    open_stub,
    read_metric,
    wait_until,
    write_bundle,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("site") / "models"
    save_background(write_bundle(root / "plain", has_lists=False), {"x": np.zeros(1)})
    write_bundle(root / "run" / "model", scale=2)
    write_bundle(root / "versioned" / "2", scale=2)
    write_bundle(root / "versioned" / "10" / "model", scale=10)
    write_bundle(root / "broken", broken=True)
    write_bundle(root.parent / "outside")
    return root


@pytest.fixture(scope="module")
def server(models_directory, env):
    with serving(models_directory, "--poll-seconds", 0.05, env=env) as server:
        yield server


def get_scale(stub, model, version=""):
    return get_output(stub.ModelInfer(build_raw_request(build_columns(), model, version)))[0] - 300


def is_ready(stub, model, version=""):
    return stub.ModelReady(service_pb2.ModelReadyRequest(name=model, version=version)).ready


def test_repository_serves_multiple_models_and_versions(stub):
    assert [get_scale(stub, name) for name in ("plain", "run", "versioned")] == [1, 2, 10]
    assert get_scale(stub, "versioned", "2") == 2
    assert stub.ModelMetadata(service_pb2.ModelMetadataRequest(name="versioned")).versions == ["2", "10"]
    assert not is_ready(stub, "broken")


def test_explanation_is_returned_only_on_request(stub):
    request = build_raw_request(build_columns([5.0, 7.0]), "plain")
    assert "contributions" not in [output.name for output in stub.ModelInfer(request).outputs]
    for name in ("base_value", "contributions"):
        request.outputs.add(name=name)
    response = stub.ModelInfer(request)
    totals = get_output(response, "base_value") + np.sum(get_output(response, "contributions"), axis=1)
    np.testing.assert_allclose(totals, [305, 307])


def test_model_name_cannot_traverse_paths(stub, models_directory):
    for name, version in [
        ("../outside", ""),
        (str(models_directory.parent / "outside"), ""),
        ("plain", "../../outside"),
    ]:
        assert get_status(get_scale, stub, name, version)[0] == "NOT_FOUND"


def test_highest_version_is_default_and_removal_rolls_back(stub, models_directory):
    write_bundle(models_directory / "rolling" / "1", scale=1)
    write_bundle(models_directory / "rolling" / "2", scale=2)
    wait_until(lambda: is_ready(stub, "rolling", "1") and get_scale(stub, "rolling") == 2)
    shutil.rmtree(models_directory / "rolling" / "2")
    wait_until(lambda: get_scale(stub, "rolling") == 1)


def test_model_replacement_fails_no_request(stub, models_directory):
    write_bundle(models_directory / "swapped", scale=1)
    wait_until(lambda: is_ready(stub, "swapped"))
    stop_event = threading.Event()

    def collect_scales():
        scales = []
        while not stop_event.wait(0.002):
            scales.append(get_scale(stub, "swapped"))
        return scales

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(collect_scales) for _ in range(3)]
        try:
            for number in range(2, 6):
                write_bundle(models_directory / "swapped", scale=number)
                wait_until(lambda number=number: get_scale(stub, "swapped") == number)
        finally:
            stop_event.set()
    for caller in callers:
        assert caller.result() == sorted(caller.result()) and set(caller.result()) <= {1, 2, 3, 4, 5}


def truncate_graph(directory):
    (directory / "model.onnx").write_bytes(b"half a model")


def write_broken_bundle(directory):
    write_bundle(directory, scale=9, broken=True)


def write_unregistered_step(directory):
    manifest = json.loads((directory / "manifest.json").read_text())
    (directory / "manifest.json").write_text(
        json.dumps(manifest | {"steps": [{"name": "os:getcwd", "version": 1}]})
    )


@pytest.mark.parametrize("damage", [truncate_graph, write_broken_bundle, write_unregistered_step])
def test_invalid_bundle_is_rejected_and_previous_keeps_serving(server, stub, models_directory, damage):
    name = damage.__name__
    write_bundle(models_directory / name, scale=3)
    wait_until(lambda: is_ready(stub, name))
    damage(models_directory / name)
    wait_until(lambda: name in {event["model"] for event in server.get_events("refused")})
    assert get_scale(stub, name) == 3
    write_bundle(models_directory / name, scale=4)
    wait_until(lambda: get_scale(stub, name) == 4)


def test_client_reloads_metadata_after_model_replacement(server, stub, models_directory):
    frame = pd.DataFrame({"id": ["a"], "x": [1], "colour": ["red"], "order": [None]})
    write_bundle(models_directory / "renamed", column="old")
    wait_until(lambda: is_ready(stub, "renamed"))
    with server.client("renamed") as client:
        assert client.predict(frame).to_dict("list") == {"id": ["a"], "old": [301]}
        write_bundle(models_directory / "renamed", scale=2, column="new")
        wait_until(lambda: get_scale(stub, "renamed") == 2)
        assert client.predict(frame).to_dict("list") == {"id": ["a"], "new": [302]}
    with server.client() as client, pytest.raises(InputError, match="Set it to one of"):
        client.predict(frame)


def test_sigterm_drains_active_calls(tmp_path, env):
    with (
        serving(
            write_bundle(tmp_path / "run"),
            "--name",
            "probe",
            "--drain-seconds",
            600,
            "--metrics-port",
            0,
            "--http-port",
            0,
            env=env,
        ) as server,
        open_stub(server) as stub,
        grpc.insecure_channel(server.address) as channel,
        ThreadPoolExecutor(1) as pool,
    ):
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(health).status == health_pb2.HealthCheckResponse.SERVING
        (request_queue := queue.Queue()).put(build_raw_request(build_columns()))
        next(idle_stream := stub.ModelStreamInfer(iter(request_queue.get, None)))
        with block_model(stub, tmp_path / "gate") as blocked_call:
            rest_call = pool.submit(
                call_rest, server, "/v2/models/probe/infer", build_json_request(build_columns())
            )
            wait_until(lambda: read_metric(server, "podium_queue_length") == 2)
            server.process.terminate()
            assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
            assert get_status(next, idle_stream)[0] == "UNAVAILABLE"
            wait_until(lambda: get_status(stub.ServerLive, service_pb2.ServerLiveRequest())[0] != "OK")
        request_queue.put(None)
        assert get_output(blocked_call.result()) == [301]
        assert rest_call.result()[1]["outputs"][0]["data"] == [301]
        assert server.process.wait(60) == 0


def is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) == 0


def test_workers_share_port_restart_and_exit_with_supervisor(tmp_path, env):
    def have_both_workers_responded_to_rest():
        assert call_rest(server, "/v2/models/absent/infer", build_json_request(build_columns()))[0] == 404
        return all(read_metric(server, "podium_requests_total", worker=number) for number in "01")

    def have_both_workers_responded():
        with open_stub(server) as stub:
            assert get_scale(stub, "probe") == 1
        return all(read_metric(server, "podium_requests_total", code="OK", worker=number) for number in "01")

    with serving(
        write_bundle(tmp_path / "probe"), "--workers", 2, "--metrics-port", 0, "--http-port", 0, env=env
    ) as server:
        wait_until(have_both_workers_responded_to_rest)
        wait_until(have_both_workers_responded)
        os.kill(server.get_events("loaded")[0]["pid"], signal.SIGKILL)
        wait_until(lambda: server.get_events("worker_replaced"))
        wait_until(have_both_workers_responded)
        assert read_metric(server, "podium_worker_restarts_total") == 1
        server.process.kill()
        wait_until(lambda: not is_listening(server.address))


def test_kernels_compile_once_without_writable_cache_directory(tmp_path, env):
    # Root ignores permissions, so simulate a read-only disk: no in-tree cache and no home directory.
    (tmp_path / "file").touch()
    read_only = {
        name: value for name, value in env.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    }
    read_only["NUMBA_CACHE_LOCATOR_CLASSES"] = "UserProvidedCacheLocator,UserWideCacheLocator"
    read_only["HOME"] = str(tmp_path / "file" / "home")
    with (
        serving(write_bundle(tmp_path / "probe", compiled=True), env=read_only) as server,
        open_stub(server) as stub,
    ):
        for x in ([1.0], [1.0], [1, 2], [1.0] * 50):
            assert set(get_output(stub.ModelInfer(build_raw_request(build_columns(x))), "kernels")) == {1}


def test_port_in_use_is_rejected(server, models_directory, env):
    port = server.address.rpartition(":")[2]
    with pytest.raises(InputError, match=f"Port {port} "), serving(models_directory, "--port", port, env=env):
        pass


def test_directory_without_model_is_rejected(tmp_path, env):
    with pytest.raises(InputError, match="holds no model"), serving(tmp_path, env=env):
        pass
