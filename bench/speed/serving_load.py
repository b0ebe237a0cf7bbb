"""A closed-loop gRPC load generator for loopback.

grpcio's client costs about as much per call as a fast server does, so it would be the bottleneck.
This one writes prebuilt HTTP/2 frames, and reports its own CPU utilization to show that it is not.
"""

import re
import select
import socket
import struct
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

DATA = 0
HEADERS = 1
RESET = 3
SETTINGS = 4
PING = 6
WINDOW_UPDATE = 8
END_STREAM = 1
ACK = 1
END_HEADERS = 4
FRAME_HEADER = struct.Struct(">BHBBI")
WINDOW_SIZE = 2**30
STATUS_PATTERN = re.compile(rb"grpc-status[\x01\x02](\d{1,2})")
INFER = "/inference.GRPCInferenceService/ModelInfer"


def build_frame(frame_type: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    """Return an HTTP/2 frame of `frame_type` on `stream`, with a `payload` of under 64 KiB."""
    return FRAME_HEADER.pack(0, len(payload), frame_type, flags, stream) + payload


def build_header_blocks() -> tuple[bytes, bytes]:
    """Return the HPACK blocks of a connection's first call (literals) and of later calls (table indices)."""
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": INFER,
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
    }
    first = "".join(f"\x40{chr(len(key))}{key}{chr(len(value))}{value}" for key, value in fields.items())
    return first.encode(), bytes(0x80 + 61 + len(fields) - position for position in range(len(fields)))


FIRST_HEADERS, LATER_HEADERS = build_header_blocks()


@dataclass
class LoadResult:
    """The replies received during `seconds`. `latencies` are those of successful calls, in seconds."""

    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)
    statuses: Counter[str] = field(default_factory=Counter)
    """By gRPC status number; "reset" for calls that were cut off."""
    generator_utilization: float = 0.0

    @property
    def rate(self) -> float:
        """Successful calls per second."""
        return len(self.latencies) / self.seconds

    def compute_percentile_ms(self, percent: float) -> float:
        """Return the `percent` percentile of the latencies, in milliseconds."""
        return float(np.percentile(self.latencies, percent)) * 1000


class Connection:
    """One HTTP/2 connection with any number of calls in flight."""

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # With no header table, the server sends each status as a literal, so no HPACK decoder is needed.
        settings = build_frame(SETTINGS, 0, 0, struct.pack(">HIHI", 1, 0, 4, WINDOW_SIZE))
        window_update = build_frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", WINDOW_SIZE))
        self.send_buffer = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", settings, window_update]
        self.receive_buffer = b""
        self.stream = -1
        self.send_window = 65535
        self.queued_calls: list[bytes] = []
        self.calls: dict[int, tuple[int, float]] = {}
        self.replies: dict[int, bytes] = {}

    def start_call(self, message_index: int, message: bytes) -> None:
        """Queue a call that sends `message`. Its reply is reported under `message_index`."""
        self.stream += 2
        self.calls[self.stream] = message_index, time.perf_counter()
        headers = FIRST_HEADERS if self.stream == 1 else LATER_HEADERS
        body = build_frame(DATA, END_STREAM, self.stream, struct.pack(">BI", 0, len(message)) + message)
        self.queued_calls.append(build_frame(HEADERS, END_HEADERS, self.stream, headers) + body)

    def flush(self) -> None:
        """Send the control frames, and the queued calls that fit the flow control window."""
        while self.queued_calls and len(self.queued_calls[0]) <= self.send_window:
            call = self.queued_calls.pop(0)
            self.send_window -= len(call) - 2 * FRAME_HEADER.size - FRAME_HEADER.unpack_from(call)[1]
            self.send_buffer.append(call)
        if self.send_buffer:
            self.socket.sendall(b"".join(self.send_buffer))
            self.send_buffer.clear()

    def receive_replies(self) -> list[tuple[int, float, str, bytes]]:
        """Return each finished call's message index, start time, status and reply."""
        if not (received := self.socket.recv(1 << 20)):
            raise ConnectionError(f"the server closed the connection with {len(self.calls)} calls in flight")
        data = self.receive_buffer + received
        offset = 0
        finished = []
        while offset + FRAME_HEADER.size <= len(data):
            high, low, frame_type, flags, stream = FRAME_HEADER.unpack_from(data, offset)
            if (end := offset + FRAME_HEADER.size + (high << 16) + low) > len(data):
                break
            status = self._handle_frame(frame_type, flags, stream, data[offset + FRAME_HEADER.size : end])
            offset = end
            if status and stream in self.calls:
                finished.append((*self.calls.pop(stream), status, self.replies.pop(stream, b"")[5:]))
        self.receive_buffer = data[offset:]
        return finished

    def _handle_frame(self, frame_type: int, flags: int, stream: int, payload: bytes) -> str | None:
        if frame_type == DATA:
            self.replies[stream] = self.replies.get(stream, b"") + payload
        elif frame_type == HEADERS and flags & END_STREAM:
            return status[1].decode() if (status := STATUS_PATTERN.search(payload)) else "unreadable"
        elif frame_type == RESET:
            return "reset"
        elif frame_type == WINDOW_UPDATE and not stream:
            self.send_window += int.from_bytes(payload)
        elif frame_type in (SETTINGS, PING) and not flags & ACK:
            self.send_buffer.append(build_frame(frame_type, ACK, 0, payload if frame_type == PING else b""))
        return None


def generate_load(
    port: int,
    messages: Sequence[bytes],
    seconds: float,
    *,
    callers: int = 32,
    connections: int | None = None,
    rate: float | None = None,
    on_reply: Callable[[int, bytes], None] = lambda message_index, reply: None,
) -> LoadResult:
    """Send `messages` in rotation to a loopback server.

    Args:
        port: The server's gRPC port.
        messages: Serialized requests.
        seconds: The duration.
        callers: Concurrent callers, which each send their next request on receiving a reply.
        connections: The number of connections. By default, one for each caller.
        rate: Requests per second to send regardless of replies, in place of `callers`.
        on_reply: Called with the message index and the reply of each successful call.

    Returns:
        The latencies and statuses of the calls that finished.
    """
    open_connections = [Connection(port) for _ in range(connections or callers)]
    by_socket = {connection.socket: connection for connection in open_connections}
    result = LoadResult(seconds)
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    sent_count = 0
    due_connections = (
        [] if rate else [open_connections[caller % len(open_connections)] for caller in range(callers)]
    )
    while (now := time.perf_counter()) < start_time + seconds:
        if rate:
            due_connections = [
                open_connections[message_index % len(open_connections)]
                for message_index in range(sent_count, int((now - start_time) * rate))
            ]
        for connection in due_connections:
            connection.start_call(sent_count % len(messages), messages[sent_count % len(messages)])
            sent_count += 1
        for connection in open_connections:
            connection.flush()
        due_connections = []
        for ready in select.select(by_socket, [], [], 0.001)[0]:
            for message_index, call_start_time, status, reply in by_socket[ready].receive_replies():
                due_connections.append(by_socket[ready])
                result.statuses[status] += 1
                if status == "0":
                    result.latencies.append(time.perf_counter() - call_start_time)
                    on_reply(message_index, reply)
    result.generator_utilization = (time.process_time() - start_cpu_time) / seconds
    for connection in open_connections:
        connection.socket.close()
    return result
