"""Structured logs: an event and its fields, on the logger `asyncflow.serving`."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

_LOGGER = logging.getLogger("asyncflow.serving")


def info(event: str, **fields: Any) -> None:
    _log(logging.INFO, event, fields)


def warning(event: str, **fields: Any) -> None:
    _log(logging.WARNING, event, fields)


def fault(event: str, error: BaseException, **fields: Any) -> None:
    _log(logging.ERROR, event, fields, error)


def _log(level: int, event: str, fields: dict[str, Any], error: BaseException | None = None) -> None:
    # JSON's quoting keeps a client's text from starting a line of its own.
    text = " ".join([event, *(f"{name}={json.dumps(value, default=str)}" for name, value in fields.items())])
    _LOGGER.log(level, "%s", text, exc_info=error, extra={"event": event, "fields": fields})


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            "event": getattr(record, "event", None) or record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def to_stderr(as_json: bool) -> None:
    """For the daemon, which owns its process's logging."""
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonLines() if as_json else text)
    logging.basicConfig(handlers=[handler], force=True)
    _LOGGER.setLevel(logging.INFO)
