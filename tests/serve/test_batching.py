"""Batches, limits and deadlines. A blocked request keeps the model busy, so no test depends on timing."""

import json
import os
import queue
import signal
import time

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from podium_serve.local import serving
from serve.probing import (
    block_model,
    build_columns,
    build_raw_request,
    get_output,
    get_status,
    open_stub,
    read_metric,
    wait_until,
    write_bundle,
)

pytestmark = pytest.mark.slow


def wait_for_queue_length(server, count):
    wait_until(lambda: read_metric(server, "podium_queue_length") == count)


def send_request(stub, **keys):
    return stub.ModelInfer.future(build_raw_request(build_columns(**keys)))


def test_single_request_has_batch_size_one(stub):
    assert get_output(send_request(stub).result(), "batch") == [1]


def test_queued_requests_form_one_batch(server, stub, tmp_path):
    with block_model(stub, tmp_path / "gate"):
        calls = [send_request(stub, x=[number, -number]) for number in range(10)]
        wait_for_queue_length(server, 11)
    for number, call in enumerate(calls):
        assert get_output(call.result()) == [300 + number, 300 - number]
        assert get_output(call.result(), "batch") == [20, 20]


def test_invalid_request_does_not_fail_its_batch(server, stub, tmp_path):
    orders = ["", "reject", "", "", "crash", "", ""]
    with block_model(stub, tmp_path / "gate"):
        calls = [send_request(stub, x=[number], order=order) for number, order in enumerate(orders)]
        with_list = send_request(stub, extra=[5.0], **{"extra.offsets": [0, 1]})
        wait_for_queue_length(server, 9)
    assert [calls[number].code().name for number in (1, 4)] == ["INVALID_ARGUMENT", "INTERNAL"]
    assert [get_output(calls[number].result()) for number in (0, 2, 3, 5, 6)] == [
        [300],
        [302],
        [303],
        [305],
        [306],
    ]
    assert get_output(with_list.result()) == [306]


def test_stream_requests_are_batched(server, stub, tmp_path):
    with block_model(stub, tmp_path / "gate"):
        responses = stub.ModelStreamInfer(build_raw_request(build_columns([number])) for number in range(8))
        wait_for_queue_length(server, 9)
    assert [get_output(response.infer_response, "batch") for response in responses] == [[8]] * 8


def test_large_request_does_not_block_small_request(server, stub, tmp_path):
    first = tmp_path / "first"
    last = tmp_path / "last"
    last.touch()
    try:
        with block_model(stub, first):
            large = send_request(stub, x=np.arange(2500.0), order=[""] * 2499 + [str(last)])
            wait_for_queue_length(server, 2)
            small = send_request(stub)
            wait_for_queue_length(server, 3)
        assert get_output(small.result(timeout=60)) == [301]
        assert not large.done()
    finally:
        last.unlink()
    assert get_output(large.result()) == list(300 + np.arange(2500))


def test_batch_size_shrinks_for_slow_rows(stub):
    sizes = get_output(send_request(stub, x=np.zeros(1200), order="slow").result(), "batch")
    assert sizes[-1] <= 32


def test_full_queue_sheds_load_and_probes_succeed(server, stub, tmp_path):
    before = read_metric(server, "podium_shed_total", reason="queue")
    with block_model(stub, tmp_path / "gate"):
        calls = [send_request(stub) for _ in range(15)]
        wait_for_queue_length(server, 16)
        assert send_request(stub).code().name == "RESOURCE_EXHAUSTED"
        assert stub.ServerReady(service_pb2.ServerReadyRequest()).ready
    assert [get_output(call.result()) for call in calls] == [[301]] * 15
    assert read_metric(server, "podium_shed_total", reason="queue") == before + 1


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [({"x": np.zeros(3001)}, "at most 3,000"), ({"colour": "x" * 100_000}, "100000")],
)
def test_request_over_row_or_byte_limit_is_rejected(stub, keys, expected_message):
    code, message = get_status(stub.ModelInfer, build_raw_request(build_columns(**keys)))
    assert code == "RESOURCE_EXHAUSTED" and expected_message in message


def test_stream_over_limit_is_rejected(stub):
    request_queues = [queue.Queue() for _ in range(2)]
    streams = [stub.ModelStreamInfer(iter(request_queue.get, None)) for request_queue in request_queues]
    for request_queue, stream in zip(request_queues, streams, strict=True):
        request_queue.put(build_raw_request(build_columns()))
        next(stream)
    assert get_status(list, stub.ModelStreamInfer(iter([])))[0] == "RESOURCE_EXHAUSTED"
    for request_queue, stream in zip(request_queues, streams, strict=True):
        stream.cancel()
        request_queue.put(None)
    wait_until(lambda: get_status(list, stub.ModelStreamInfer(iter([])))[0] == "OK")


def test_expired_request_is_not_scored(server, stub, tmp_path):
    before = read_metric(server, "podium_shed_total", reason="expired")
    marker_path = tmp_path / "witness"
    stream_request = build_raw_request(build_columns(order=str(marker_path)))
    stream_request.parameters["timeout"].int64_param = 1000
    with block_model(stub, tmp_path / "gate"):
        expired_call = stub.ModelInfer.future(
            build_raw_request(build_columns(order=str(marker_path))), timeout=2
        )
        responses = stub.ModelStreamInfer(iter([stream_request]))
        wait_for_queue_length(server, 3)
        assert expired_call.code().name == "DEADLINE_EXCEEDED"
        time.sleep(0.1)
    assert [response.error_message.split(":")[0] for response in responses] == ["DEADLINE_EXCEEDED"]
    wait_until(lambda: read_metric(server, "podium_shed_total", reason="expired") == before + 2)
    assert not (tmp_path / "witness.reached").exists()


def test_metrics_count_requests_and_missing_and_unseen_values(server, stub):
    def read_counters():
        return np.array(
            [
                read_metric(server, "podium_requests_total", model="probe", code="OK"),
                read_metric(server, "podium_request_seconds_count", model="probe"),
                read_metric(server, "podium_batch_rows_sum", model="probe"),
                read_metric(server, "podium_input_values_total", input="colour"),
                read_metric(server, "podium_input_missing_total", input="x"),
                read_metric(server, "podium_input_missing_total", input="colour"),
                read_metric(server, "podium_input_unseen_total", input="colour"),
                read_metric(server, "podium_input_values_total", input="extra"),
            ]
        )

    before = read_counters()
    lists = {"extra": [1.0, 2.0], "extra.offsets": [0, 0, 0, 0, 0, 0, 2]}
    send_request(
        stub, x=[np.nan, 1, 1, 1, 1, 1], colour=["red", "", "NA", "teal", "teal", "pink"], **lists
    ).result()
    assert list(read_counters() - before) == [1, 1, 6, 6, 1, 2, 3, 2]


def test_logs_are_json_without_row_contents(server, stub):
    failures = len(server.get_events("scoring_failed"))
    assert send_request(stub, x=["private"]).code().name == "INVALID_ARGUMENT"
    crashed = send_request(stub, colour="private", order="crash")
    assert crashed.code().name == "INTERNAL" and "private" not in crashed.details()
    wait_until(lambda: server.get_events("scoring_failed")[failures:])
    assert server.get_events("scoring_failed")[-1]["error"] == "RuntimeError"
    assert "INVALID_ARGUMENT" in {event["code"] for event in server.get_events("request")}
    assert all("event" in json.loads(line) and "private" not in line for line in server.log)


def test_backlog_overflow_returns_resource_exhausted(tmp_path, env):
    with serving(write_bundle(tmp_path / "probe"), env=env) as server, open_stub(server) as stub:
        request = build_raw_request(build_columns())
        worker = server.get_events("loaded")[0]["pid"]
        stub.ModelInfer(request)
        # While the worker is stopped, more calls accumulate than gRPC's default backlog holds.
        os.kill(worker, signal.SIGSTOP)
        try:
            calls = [stub.ModelInfer.future(request) for _ in range(3500)]
        finally:
            os.kill(worker, signal.SIGCONT)
        assert {call.code().name for call in calls} == {"OK", "RESOURCE_EXHAUSTED"}
        assert get_output(stub.ModelInfer(request)) == [301]


def test_oversized_message_ends_stream(stub):
    responses = stub.ModelStreamInfer(iter([build_raw_request(build_columns(colour="x" * 100_000))]))
    assert get_status(list, responses)[0] == "RESOURCE_EXHAUSTED"
