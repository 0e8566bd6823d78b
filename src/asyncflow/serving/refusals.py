"""Why a request failed, in terms that both HTTP and gRPC can say."""

import asyncio
import enum
import hmac
import re
from typing import Any

from asyncflow.errors import Error, SignatureError
from asyncflow.serving import logs

MAX_MESSAGE_LENGTH = 1024
# The folders before the name of a source file.
_SOURCE_FOLDERS = re.compile(r"(?<![^\s('\"])[./]*/[^:\n]*?(?=(?<=/)[^/:\n]+\.(?:py|ipynb)\b)")


class Code(enum.Enum):
    """A gRPC status code's number, and its HTTP status."""

    OK = 0, 200
    CANCELLED = 1, 499
    INVALID_ARGUMENT = 3, 400
    DEADLINE_EXCEEDED = 4, 504
    NOT_FOUND = 5, 404
    PERMISSION_DENIED = 7, 403
    RESOURCE_EXHAUSTED = 8, 429
    FAILED_PRECONDITION = 9, 400
    UNIMPLEMENTED = 12, 501
    INTERNAL = 13, 500
    UNAVAILABLE = 14, 503
    UNAUTHENTICATED = 16, 401

    def __init__(self, number: int, status: int) -> None:
        self.number, self.status = number, status


class Refusal(Error):
    """A failure that the client may be told of. `status` overrides the code's HTTP status."""

    def __init__(self, message: str, code: Code = Code.INVALID_ARGUMENT, status: int | None = None) -> None:
        super().__init__(message[:MAX_MESSAGE_LENGTH].encode(errors="backslashreplace").decode())
        self.code, self.status = code, status or code.status

    def __reduce__(self) -> tuple[Any, ...]:
        return Refusal, (str(self), self.code, self.status)


def withheld(what: str, code: Code = Code.INTERNAL) -> Refusal:
    """For a failure whose cause is no business of the client's."""
    under = f", under request id {logs.REQUEST.get()}" if logs.REQUEST.get() else ""
    return Refusal(f"{what}; the server's log has the cause{under}", code)


def without_source_folders(text: str) -> str:
    return _SOURCE_FOLDERS.sub("", text[: 4 * MAX_MESSAGE_LENGTH])


def late() -> Refusal:
    return Refusal("the request's deadline passed, and its work was cancelled", Code.DEADLINE_EXCEEDED)


def code_of(error: BaseException) -> Code:
    if isinstance(error, Refusal):
        return error.code
    if isinstance(error, SignatureError):
        return Code.INVALID_ARGUMENT
    if isinstance(error, MemoryError):
        return Code.RESOURCE_EXHAUSTED
    return Code.CANCELLED if isinstance(error, asyncio.CancelledError) else Code.INTERNAL


def as_refusal(error: Exception) -> Refusal:
    """What to tell the client. Only the log learns of a fault in the server itself."""
    if isinstance(error, Refusal):
        return error
    code = code_of(error)
    if code is Code.INTERNAL:
        logs.fault("internal error", error)
        return withheld("internal error")
    is_memory = code is Code.RESOURCE_EXHAUSTED
    return Refusal("the server ran out of memory; send less at once" if is_memory else str(error), code)


def too_large(what: str, limit: int, flag: str = "--max-request-bytes") -> Refusal:
    message = f"{what} is over the limit of {limit} bytes. Send less, or raise {flag}"
    return Refusal(message, Code.RESOURCE_EXHAUSTED, 413)


def require_token(token: str, authorization: bytes) -> None:
    scheme, _, given = authorization.partition(b" ")
    if not (scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), token.encode())):
        raise Refusal("send this server's token, as 'Authorization: Bearer TOKEN'", Code.UNAUTHENTICATED)
