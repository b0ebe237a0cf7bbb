"""Structured logging: one JSON object per line on standard error, never with the contents of a row."""

import json
import logging
import traceback
from datetime import UTC, datetime
from typing import override

_log = logging.getLogger("podium.serve")


class _JsonFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
        }
        if hasattr(record, "fields"):
            return json.dumps(line | {"event": record.msg} | record.fields, default=str)
        # A plugin's or library's message may quote a value, so only its template is kept.
        template = str(record.msg) if record.args else None
        origin = {"event": "message", "logger": record.name, "at": f"{record.filename}:{record.lineno}"}
        return json.dumps(line | origin | {"template": template})


def configure_json_logging() -> None:
    """Send all log records and warnings of this process to standard error as JSON lines."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.getLogger("podium").handlers.clear()
    logging.getLogger("podium").propagate = True
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    _log.setLevel(logging.INFO)


def log_event(event: str, level: int = logging.INFO, **fields: object) -> None:
    """Log a record named `event` at the logging `level`, with `fields` as additional JSON keys."""
    _log.log(level, event, extra={"fields": fields})


def log_failure(event: str, error: BaseException, **fields: object) -> None:
    """Log `event` with `fields` and the traceback of `error`, but not its message, which may quote a row."""
    frames = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
    log_event(event, logging.ERROR, error=type(error).__name__, frames=frames, **fields)
