"""Structured logs: an event and its fields, on the logger `asyncflow.serving`; and the ids of requests."""

import json
import logging
import random
import re
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

# The id of the request that is being answered. In a shared call, those of all its requests.
REQUEST: ContextVar[str] = ContextVar("request id", default="")

_LOGGER = logging.getLogger("asyncflow.serving")
_IDS = random.Random()
_PLAIN_ID = re.compile(r"[\w.:=+/-]{1,128}", re.ASCII)
# At these levels they describe every call that a kernel makes, with its URL.
_TALKATIVE = ("asyncio", "botocore", "aiobotocore", "grpc", "httpcore", "httpx", "s3fs", "fsspec", "urllib3")


def request_id(given: str) -> str:
    """The client's or its proxy's own id, if that is fit for a log and a header."""
    return given if given and _PLAIN_ID.fullmatch(given) else f"{_IDS.getrandbits(64):016x}"


def debug(event: str, **fields: Any) -> None:
    _log(logging.DEBUG, event, fields)


def info(event: str, **fields: Any) -> None:
    _log(logging.INFO, event, fields)


def warning(event: str, cause: BaseException | None = None, **fields: Any) -> None:
    _log(logging.WARNING, event, fields, cause)


def fault(event: str, error: BaseException, **fields: Any) -> None:
    _log(logging.ERROR, event, fields, error)


def _log(level: int, event: str, fields: dict[str, Any], error: BaseException | None = None) -> None:
    if not _LOGGER.isEnabledFor(level):
        return
    fields = fields | _request_field()
    # JSON's quoting keeps a client's text from starting a line of its own.
    text = " ".join([event, *(f"{name}={json.dumps(value, default=str)}" for name, value in fields.items())])
    _LOGGER.log(level, "%s", text, exc_info=error, extra={"event": event, "fields": fields})


def _request_field() -> dict[str, str]:
    return {"request_id": REQUEST.get()} if REQUEST.get() else {}


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
        }
        if record.name == _LOGGER.name and "event" in vars(record):
            line |= {"event": vars(record)["event"], **vars(record)["fields"]}
        else:
            line |= {"event": record.getMessage(), "logger": record.name, **_request_field()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        text = super().formatMessage(record)
        is_foreign = record.name != _LOGGER.name
        return f'{text} request_id="{REQUEST.get()}"' if is_foreign and REQUEST.get() else text


def to_stderr(as_json: bool, level: str) -> None:
    """For the daemon, which owns its process's logging."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        _JsonLines() if as_json else _Text("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S")
    )
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    for name in _TALKATIVE:
        logging.getLogger(name).setLevel(max(logging.WARNING, logging.root.level))
