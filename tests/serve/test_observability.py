"""Prediction logs, traces and plugins' observers, on one server that is stopped before the assertions."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from podium import InputError
from podium_serve.local import serving
from podium_serve.observability import dispatch
from podium_serve.observability.metrics import REGISTRY
from podium_serve.observability.observers import RequestObserver, RequestRecord
from podium_serve.observability.prediction_log import PredictionLog
from podium_serve.observability.tracing import create_span_observer
from serve.probing import (
    build_columns,
    build_json_request,
    build_raw_request,
    call_rest,
    get_output,
    get_status,
    open_stub,
    write_bundle,
)

TRACE_IDS = {"grpc": "a" * 32, "rest": "b" * 32}
PARENT_ID = "c" * 16


def build_record(**fields):
    return RequestRecord(request_id="r", transport="grpc", trace_headers={}, start_time=0, **fields)


@pytest.fixture(scope="module")
def collector():
    """An OTLP/HTTP collector on loopback, with the spans that it has received."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            spans.extend(span for item in request.resource_spans for span in item.scope_spans[0].spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", spans=spans)
        server.shutdown()


def send_requests(server):
    """Return the responses of calls over each transport, of which two fail."""
    parents = {name: {"traceparent": f"00-{value}-{PARENT_ID}-01"} for name, value in TRACE_IDS.items()}
    with open_stub(server) as stub, server.client() as client:
        request = build_raw_request(build_columns([1.0, np.nan], id=[7, 8]))
        request.id = "first"
        stub.ModelInfer(request, metadata=list(parents["grpc"].items()))
        lists = {"extra": [1.0, 2.0], "extra.offsets": [0, 2]}
        unnamed = stub.ModelInfer(build_raw_request(build_columns([3.0], id=["a", "b"], **lists)))
        assert get_status(stub.ModelInfer, build_raw_request(build_columns(order="reject")))[0] != "OK"
        body = build_json_request(build_columns([4.0], "blue"))
        _, rest = call_rest(server, "/v2/models/probe/infer", body, parents["rest"])
        assert call_rest(server, "/v2/models/absent/infer", body)[0] == 404
        client.predict(pd.DataFrame({"id": [9], "x": [5.0], "colour": ["red"], "order": [""]}))
    return unnamed, rest


@pytest.fixture(scope="module")
def session(tmp_path_factory, env, collector):
    directory = tmp_path_factory.mktemp("observed")
    write_bundle(directory / "models/probe/3")
    (gate := directory / "gate").touch()
    variables = {
        "PROBE_GATE": str(gate),
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "no_proxy": "127.0.0.1",
    }
    options = ["--prediction-log", directory / "log", "--observer", "failing", "--observer", "gated"]
    with serving(directory / "models", "--http-port", 0, *options, env=env | variables) as server:
        unnamed, rest = send_requests(server)
        gate.unlink()
    return SimpleNamespace(directory=directory, server=server, unnamed=unnamed, rest=rest)


@pytest.mark.slow
def test_shutdown_writes_every_answered_row_of_both_transports(session):
    files = (session.directory / "log/probe/3").iterdir()
    log = pd.concat(map(pd.read_parquet, files)).sort_values(["time", "row"])
    assert list(log["request_id"][:4]) == ["first", "first", session.unnamed.id, session.rest["id"]]
    assert list(log["row"]) == [0, 1, 0, 0, 0]
    assert list(log["id"].fillna("absent")) == ["7", "8", "absent", "absent", "9"]
    assert set(log["model"] + "/" + log["version"]) == {"probe/3"}
    np.testing.assert_array_equal(log["input.x"], [1, np.nan, 3, 4, 5])
    np.testing.assert_array_equal(log["output.prediction"], [301, np.nan, 306, 204, 305])
    assert list(log["input.extra"].iloc[2]) == [1, 2]


@pytest.mark.slow
def test_blocked_and_failing_observers_affect_no_answer(session):
    assert get_output(session.unnamed) == [306]
    lines = (session.directory / "gate.jsonl").read_text().splitlines()
    assert [" ".join(json.loads(line)[1:]) for line in lines] == [
        *("grpc OK", "grpc OK", "grpc INVALID_ARGUMENT", "rest OK", "rest NOT_FOUND", "grpc OK")
    ]
    assert {event["observer"] for event in session.server.get_events("observer_failed")} == {"failing"}
    assert "cannot observe" not in "".join(session.server.log)


@pytest.mark.slow
@pytest.mark.parametrize("transport", TRACE_IDS)
def test_spans_continue_the_callers_trace(session, collector, transport):
    spans = {span.name: span for span in collector.spans if span.trace_id.hex() == TRACE_IDS[transport]}
    request, scoring = spans["infer probe"], spans["score"]
    assert (request.parent_span_id.hex(), scoring.parent_span_id) == (PARENT_ID, request.span_id)
    assert request.start_time_unix_nano < scoring.start_time_unix_nano < scoring.end_time_unix_nano
    assert scoring.end_time_unix_nano < request.end_time_unix_nano
    attributes = {item.key: item.value.string_value for item in request.attributes}
    assert (attributes["podium.version"], attributes["podium.transport"]) == ("3", transport)
    assert {span.status.message for span in collector.spans} == {"", "INVALID_ARGUMENT", "NOT_FOUND"}


def test_traces_are_off_unless_configured(monkeypatch, collector):
    for name in ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)
    assert create_span_observer() is None
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    disabling = {
        "OTEL_SDK_DISABLED": "true",
        "OTEL_TRACES_EXPORTER": "none",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "x",
    }
    for name, value in disabling.items():
        with monkeypatch.context() as context:
            context.setenv(name, value)
            assert create_span_observer() is None


def test_full_queue_drops_records_instead_of_blocking():
    has_started, is_released = threading.Event(), threading.Event()

    class BlockedObserver(RequestObserver):
        def observe_requests(self, records):
            has_started.set()
            is_released.wait()

    dispatcher = dispatch.ObserverDispatcher({"blocked": BlockedObserver()})
    for _ in range(5):
        dispatcher.submit_record(build_record(), dispatch.MAX_PENDING_BYTES // 2)
        has_started.wait()
    is_released.set()
    dispatcher.close(time.monotonic() + 60)
    counts = [
        REGISTRY.get_sample_value(
            "podium_observed_requests_total", {"observer": "blocked", "outcome": outcome}
        )
        for outcome in ("observed", "dropped")
    ]
    assert counts == [3, 2]


def test_plain_graph_logs_one_row_for_each_request(tmp_path):
    records = [
        build_record(model="m", version="1", inputs={"x": np.ones(shape)}, outputs={"y": np.array(2.0)})
        for shape in [(1, 2), (2, 1)]
    ]
    PredictionLog(tmp_path, 1).observe_requests(records)
    log = pd.read_parquet(tmp_path / "m/1")
    assert [np.stack(cell).shape for cell in log["input.x"]] == [(1, 2), (2, 1)]
    assert list(log["output.y"]) == [2, 2]


def test_invalid_options_are_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="file"):
        PredictionLog(tmp_path / "file", 1)
    with pytest.raises(InputError, match="--observer absent"):
        dispatch.create_observers(SimpleNamespace(observers=["absent"]))
