"""The `podium serve` and `podium monitor` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from podium_serve.settings import Access, Limits, Settings, read_token, read_write_token, validate_host

DRIFT_EXIT_CODE = 3


def serve(
    run: Annotated[Path, Argument(help="A run, bundle or ONNX file, or a directory of them.")],
    port: Annotated[int, Option(min=0, max=65535, help="Port for gRPC. 0 selects a free port.")] = 8001,
    http_port: Annotated[int | None, Option(min=0, max=65535, help="Port for REST. Default: none.")] = None,
    name: Annotated[str | None, Option(help="Model name. Default: the directory's name.")] = None,
    host: Annotated[str, Option(help="The IP address to listen on.")] = "127.0.0.1",
    workers: Annotated[int, Option(min=1, help="Number of worker processes.")] = 1,
    threads: Annotated[int, Option(min=1, help="Number of scoring threads per batch.")] = 1,
    max_bytes: Annotated[
        int, Option(min=1024, max=2**31 - 1, help="Maximum request size.")
    ] = Limits.max_bytes,
    max_rows: Annotated[int, Option(min=1, help="Maximum rows per request.")] = Limits.max_rows,
    max_queue: Annotated[int, Option(min=1, help="Maximum queued requests per worker.")] = Limits.max_queue,
    max_streams: Annotated[int, Option(min=1, help="Maximum open streams per worker.")] = Limits.max_streams,
    tls_cert: Annotated[Path | None, Option(help="TLS certificate chain, as PEM.")] = None,
    tls_key: Annotated[Path | None, Option(help="TLS private key, as PEM.")] = None,
    token_file: Annotated[Path | None, Option(help="Bearer token file. Default: $PODIUM_TOKEN.")] = None,
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="Allow a non-loopback --host without a token.")
    ] = False,
    metrics_port: Annotated[int | None, Option(min=0, max=65535, help="Port for Prometheus metrics.")] = None,
    poll_seconds: Annotated[float, Option(min=0.01, help="Interval between scans for new bundles.")] = 1.0,
    drain_seconds: Annotated[float, Option(min=0, help="Grace period for calls after SIGTERM.")] = 25.0,
    log_requests: Annotated[bool, Option("--log-requests", help="Log a line for each request.")] = False,
    accept_events: Annotated[
        bool, Option("--accept-events", help="Let callers with the write token append events.")
    ] = False,
    write_token_file: Annotated[
        Path | None, Option(help="Write token file. Default: $PODIUM_WRITE_TOKEN.")
    ] = None,
    compact_seconds: Annotated[
        float, Option(min=0.1, help="Age at which events are written into their bundle.")
    ] = 60.0,
    prediction_log: Annotated[
        Path | None, Option(metavar="DIR", help="Log inputs and outputs here, as Parquet. Default: no log.")
    ] = None,
    prediction_log_seconds: Annotated[
        float, Option(min=0.01, max=86400, help="Interval between the prediction log's files.")
    ] = 60.0,
    observer: Annotated[
        list[str] | None, Option(metavar="NAME", help="A plugin's request observer to enable. Repeatable.")
    ] = None,
) -> None:
    """Serve models over gRPC and REST with the Open Inference Protocol."""
    from podium_serve.supervisor import run_supervisor

    token = read_token(token_file)
    access = Access(token, tls_cert, tls_key, read_write_token(accept_events, write_token_file, token))
    run_supervisor(
        Settings(
            root=run.absolute(),
            name=name,
            host=validate_host(host, access, allow_unauthenticated),
            port=port,
            http_port=http_port,
            workers=workers,
            threads=threads,
            limits=Limits(max_bytes, max_rows, max_queue, max_streams),
            access=access,
            metrics_port=metrics_port,
            poll_seconds=poll_seconds,
            drain_seconds=drain_seconds,
            log_requests=log_requests,
            compact_seconds=compact_seconds,
            prediction_log=prediction_log and prediction_log.absolute(),
            prediction_log_seconds=prediction_log_seconds,
            observers=tuple(observer or ()),
        )
    )


def monitor(
    run: Annotated[Path, Argument(help="The run or bundle that was served.")],
    log: Annotated[Path, Argument(help="A prediction log's directory with one version of one model.")],
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="True values, by the id column or by request_id and row.")
    ] = None,
    since: Annotated[str | None, Option(metavar="TIME", help="First time, in ISO 8601 and UTC.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="End time, which is excluded.")] = None,
    reference: Annotated[
        Path | None, Option(metavar="FILE", help="Rows to compare with. Default: the training profile.")
    ] = None,
    metric: Annotated[str | None, Option(help="Metric for --labels. Default: the task's.")] = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="ROLE=NAME", help="A column of --labels, such as weight=exposure. Repeatable."),
    ] = None,
    threshold: Annotated[float, Option(min=0, help="Population stability index that counts as drift.")] = 0.2,
    fail_on_drift: Annotated[bool, Option("--fail-on-drift", help="Exit with status 3 on drift.")] = False,
    is_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Compare logged inputs and predictions with training's, and grade them against labels."""
    from podium_serve.monitoring.log_reader import LogReader
    from podium_serve.monitoring.report import build_report

    report = build_report(
        run,
        LogReader(log, since, until),
        labels=labels,
        reference=reference,
        metric=metric,
        label_columns=column or (),
        threshold=threshold,
    )
    print(report.model_dump_json(indent=1) if is_json else report.format_text())
    if fail_on_drift and any(drift.has_drifted for drift in report.columns):
        raise Exit(DRIFT_EXIT_CODE)
