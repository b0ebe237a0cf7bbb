"""Calls that hold no thread, and the batcher's size and failure handling, in this process."""

import sys
import threading
import time
from contextlib import contextmanager
from queue import SimpleQueue

import grpc
import numpy as np
import pytest

from podium.errors import InputError
from podium_serve.models.batching import MIN_BATCH_ROWS, Batcher
from podium_serve.rpc.admission import AdmissionController
from podium_serve.rpc.callback_dispatch import CallbackExecutor, CallbackMethod
from podium_serve.rpc.inference import MAX_INLINE_BYTES, InferenceHandler
from podium_serve.settings import Limits
from podium_serve.wire.messages import InferResponse, StatusError
from serve.probing import get_status

METHOD = "/test.Service/Call"
TIMEOUT_SECONDS = 60


@contextmanager
def serve_method(submit_request, executor):
    """Yield a channel to a loopback server whose only method is `submit_request`."""
    handlers = {"Call": grpc.unary_unary_rpc_method_handler(CallbackMethod(submit_request))}
    server = grpc.server(executor, [grpc.method_handlers_generic_handler("test.Service", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel
    assert server.stop(None).wait(TIMEOUT_SECONDS)


def echo_request(data, context, respond):
    is_invalid = data == b"invalid"
    respond(StatusError(grpc.StatusCode.NOT_FOUND, "café") if is_invalid else InferResponse(id=data))


@pytest.mark.parametrize("path", ["callback", "changed_grpcio", "receive_limit"])
def test_every_dispatch_path_gives_the_same_answers(path, monkeypatch):
    with monkeypatch.context() as patch:
        if path == "changed_grpcio":
            patch.setattr("grpc._server._status", lambda *arguments: None)
        executor = CallbackExecutor(2, max_receiving=0 if path == "receive_limit" else 8)
    assert executor.is_supported == (path != "changed_grpcio")
    with serve_method(echo_request, executor) as channel:
        call = channel.unary_unary(METHOD, response_deserializer=InferResponse.FromString)
        assert [call(data).id for data in (b"first", b"")] == ["first", ""]
        assert get_status(call, b"invalid") == ("NOT_FOUND", "café")
        code, message = get_status(channel.stream_unary(METHOD), iter([]))
        assert code == "UNIMPLEMENTED" and "exactly one request message" in message


def test_large_requests_count_against_the_queue_limit_before_decoding():
    can_decode, results = threading.Event(), SimpleQueue()

    def decode_request(data):
        can_decode.wait(TIMEOUT_SECONDS)
        raise InputError("Not a request.")

    admission = AdmissionController(Limits(max_queue=2))
    handler = InferenceHandler(None, admission, log_requests=False, dispatcher=None)
    for _ in range(5):
        handler.submit_request(bytes(MAX_INLINE_BYTES + 1), None, results.put, decode_request)
    can_decode.set()
    codes = [results.get(timeout=TIMEOUT_SECONDS).code.name for _ in range(5)]
    assert codes == ["RESOURCE_EXHAUSTED"] * 3 + ["INVALID_ARGUMENT"] * 2
    assert admission.request_count == 0


def test_waiting_calls_hold_no_thread_and_survive_a_cancellation():
    pending = SimpleQueue()
    with serve_method(lambda *call: pending.put(call), CallbackExecutor(1, max_receiving=8)) as channel:
        call = channel.unary_unary(METHOD, response_deserializer=InferResponse.FromString)
        futures = [call.future(str(index).encode()) for index in range(5)]
        calls = sorted(pending.get(timeout=TIMEOUT_SECONDS) for _ in futures)
        calls[0][1].add_callback(lambda: pending.put("cancelled"))
        futures[0].cancel()
        assert pending.get(timeout=TIMEOUT_SECONDS) == "cancelled"
        assert [context.is_active() for _, context, _ in calls] == [False, True, True, True, True]
        for arguments in calls:
            echo_request(*arguments)
        assert [future.result().id for future in futures[1:]] == ["1", "2", "3", "4"]


def score_rows(batcher, row_count):
    results = SimpleQueue()
    batcher.submit_rows({"x": np.arange(row_count)}, lambda: True, results.put)
    return results.get(timeout=TIMEOUT_SECONDS)


@pytest.mark.parametrize(("fixed_seconds", "expected_size"), [(0, MIN_BATCH_ROWS), (0.025, 512)])
def test_batches_grow_to_amortize_a_fixed_cost(fixed_seconds, expected_size, monkeypatch):
    sizes = []

    def score(rows):
        sizes.append(len(rows["x"]))
        return rows

    # Each call takes 25 ms on this clock, whatever its size.
    monkeypatch.setattr(time, "perf_counter", lambda: 0.025 * len(sizes))
    outputs = score_rows(Batcher(score, 512, fixed_seconds), 2000)
    assert outputs["x"].tolist() == list(range(2000)) and max(sizes) == expected_size


def test_batcher_survives_an_exit_and_a_failing_callback():
    batcher = Batcher(lambda rows: sys.exit() if len(rows["x"]) == 2 else rows, 100)
    assert "SystemExit" in str(score_rows(batcher, 2))
    batcher.submit_rows({"x": np.arange(3)}, lambda: True, lambda result: 1 / 0)
    assert score_rows(batcher, 3)["x"].tolist() == [0, 1, 2]


def test_releasing_a_request_wakes_a_waiting_thread():
    admission = AdmissionController(Limits())
    admission.admit_request(1)
    observed_counts = SimpleQueue()

    def is_idle():
        observed_counts.put(admission.request_count)
        return not admission.request_count

    threading.Thread(target=admission.wait_until, args=[is_idle, 10 * TIMEOUT_SECONDS], daemon=True).start()
    assert observed_counts.get(timeout=TIMEOUT_SECONDS) == 1
    admission.release_request(1)
    assert observed_counts.get(timeout=TIMEOUT_SECONDS) == 0
