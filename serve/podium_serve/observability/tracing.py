"""Exports requests as OpenTelemetry spans. The SDK is imported only if an OTLP endpoint is configured."""

import logging
import os
from collections.abc import Sequence
from importlib import import_module
from typing import override

import podium
from podium.arrays import count_rows
from podium.errors import format_install_hint
from podium_serve.observability.logging import log_event
from podium_serve.observability.observers import RequestObserver, RequestRecord

_EXPORTER_PACKAGES = {"http/protobuf": "http", "grpc": "grpc"}


def create_span_observer() -> RequestObserver | None:
    """Return the observer that the standard OTEL_* variables configure, or None if they disable traces.

    A platform may set those variables for all of its processes, so an unusable configuration is logged, and
    does not stop the server.
    """
    if (
        not _read_exporter_setting("ENDPOINT")
        or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
        or "otlp" not in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower()
    ):
        return None
    protocol = _read_exporter_setting("PROTOCOL") or "http/protobuf"
    reason = f"The OTLP protocol is {protocol!r}, expected one of {list(_EXPORTER_PACKAGES)}."
    if protocol in _EXPORTER_PACKAGES:
        try:
            return _SpanObserver(_EXPORTER_PACKAGES[protocol])
        except ImportError as error:
            reason = f"Traces need {error.name}: {format_install_hint('tracing')}"
        except Exception as error:
            reason = f"The OTEL_* variables are invalid: {error!r}"
    log_event("tracing_disabled", logging.ERROR, reason=reason)
    return None


def _read_exporter_setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


class _SpanObserver(RequestObserver):
    """Builds the spans from recorded times, so that a request spends no time in the SDK."""

    def __init__(self, exporter_package: str) -> None:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        exporters = import_module(f"opentelemetry.exporter.otlp.proto.{exporter_package}.trace_exporter")
        defaults = Resource.create({"service.name": "podium", "service.version": podium.__version__})
        self._provider = TracerProvider(resource=defaults.merge(OTELResourceDetector().detect()))
        self._provider.add_span_processor(BatchSpanProcessor(exporters.OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("podium_serve", podium.__version__)

    @override
    def observe_requests(self, records: Sequence[RequestRecord]) -> None:
        from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        propagator = TraceContextTextMapPropagator()
        for record in records:
            span = self._tracer.start_span(
                f"infer {record.model}".strip(),
                propagator.extract(record.trace_headers),
                SpanKind.SERVER,
                _build_attributes(record),
                start_time=_compute_timestamp(record, 0),
            )
            if record.scoring_interval:
                start, end = (_compute_timestamp(record, seconds) for seconds in record.scoring_interval)
                self._tracer.start_span("score", set_span_in_context(span), start_time=start).end(end)
            if record.code != "OK":
                span.set_status(StatusCode.ERROR, record.code)
            span.end(_compute_timestamp(record, record.seconds))

    @override
    def close(self) -> None:
        self._provider.shutdown()


def _compute_timestamp(record: RequestRecord, elapsed_seconds: float) -> int:
    return round(record.start_time * 1e9) + round(elapsed_seconds * 1e9)


def _build_attributes(record: RequestRecord) -> dict[str, str | int]:
    attributes: dict[str, str | int] = {
        "podium.request_id": record.request_id,
        "podium.model": record.model,
        "podium.version": record.version,
        "podium.transport": record.transport,
        "podium.code": record.code,
    }
    if record.is_tabular and record.inputs:
        attributes["podium.row_count"] = count_rows(record.inputs)
    return attributes
