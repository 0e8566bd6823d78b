"""Requests and responses over ASGI: bounded bodies, compression, and noticing that a client has gone."""

import asyncio
import time
import zlib
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from asyncflow.serving.alarms import Alarms
from asyncflow.serving.refusals import Code, Refusal, as_refusal, too_large
from asyncflow.serving.transport.budget import Budget
from asyncflow.serving.transport.json_tensors import dump

Event: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Event]]
Send: TypeAlias = Callable[[Event], Awaitable[None]]

# Watching for a disconnect costs a task, which a quick request is spared.
WATCH_AFTER_SECONDS = 0.02
# Above this, zlib runs on a thread.
INLINE_ZLIB_BYTES = 2**16
# A larger body is put together on a thread, and a larger reply is sent in pieces of this size.
PIECE_BYTES = 2**20

_EVENT = b"data: %b\n\n"
# The last keeps nginx from holding events back.
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}


@dataclass(slots=True)
class Response:
    body: bytes
    status: int = 200
    content_type: bytes = b"application/json"
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)

    async def send(self, send: Send) -> None:
        headers = [(b"content-type", self.content_type), (b"content-length", b"%d" % len(self.body))]
        await send({"type": "http.response.start", "status": self.status, "headers": headers + self.headers})
        at = 0
        while len(self.body) - at > PIECE_BYTES:
            await send(
                {"type": "http.response.body", "body": self.body[at : at + PIECE_BYTES], "more_body": True}
            )
            await asyncio.sleep(0)
            at += PIECE_BYTES
        await send({"type": "http.response.body", "body": self.body[at:]})


class EventStream:
    """Server-sent events. `produce` gets a function that sends one, and waits while the client is behind."""

    def __init__(self, produce: Callable[[Callable[[bytes], Awaitable[None]]], Awaitable[None]]) -> None:
        self._produce = produce
        self.has_started = False

    async def send(self, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        """A failure before the first event is raised, so that it can have its own status."""
        start = {"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS + headers}

        async def send_body(body: bytes, more: bool = True) -> None:
            try:
                if not self.has_started:
                    self.has_started = True
                    await send(start)
                await send({"type": "http.response.body", "body": body, "more_body": more})
            except OSError:  # Some servers say so if the client has gone.
                raise _gone() from None

        last = b""
        try:
            await self._produce(lambda data: send_body(_EVENT % data))
        except Exception as error:
            if not self.has_started:
                raise
            last = _EVENT % dump({"error": str(as_refusal(error))})
        await send_body(last, more=False)


def json_response(value: Any, status: int = 200) -> Response:
    return Response(dump(value), status)


def refusal_response(refusal: Refusal, body: Callable[[Refusal], Any] | None) -> Response:
    response = json_response({"error": str(refusal)} if body is None else body(refusal), refusal.status)
    if refusal.code is Code.UNAUTHENTICATED:
        response.headers.append((b"www-authenticate", b"Bearer"))
    elif refusal.code is Code.UNAVAILABLE:
        response.headers.append((b"retry-after", b"1"))
    return response


class Request:
    """Use it in a `with`, which is cancelled if the client goes away after `read`."""

    def __init__(
        self, scope: Event, receive: Receive, limit: int, budget: Budget, watches: "Alarms[Request]"
    ) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")) or "/"
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self._receive, self._limit, self._budget = receive, limit, budget
        self._held = 0
        self._watches = watches
        self._watch: asyncio.Task[None] | None = None
        self._handler: asyncio.Task[Any] | None = None
        self._interrupted: asyncio.Task[Any] | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._budget.give_back(self._held)
        self._watches.cancel(self)
        self._handler = None
        if self._watch is not None:
            self._watch.cancel()
        if self._interrupted is not None and not self._interrupted.uncancel() and error is not None:
            raise _gone() from None

    def require_method(self, method: str) -> None:
        if self.method != method:
            raise Refusal(f"use {method} here, not {self.method}", status=405)

    async def read(self) -> bytes:
        limit, declared = self._limit, self.headers.get(b"content-length", b"")
        if declared.isdigit() and int(declared) > limit:
            raise too_large("the body", limit)
        parts, more = [], True
        while more:
            event = await self._receive()
            if event["type"] == "http.disconnect":
                raise _gone()
            parts.append(event.get("body", b""))
            more = event.get("more_body", False)
            self._hold(len(parts[-1]))
            if self._held > limit:
                raise too_large("the body", limit)
        body = b"".join(parts) if self._held <= PIECE_BYTES else await asyncio.to_thread(b"".join, parts)
        del parts
        if b"content-encoding" in self.headers:
            body = await self._decoded(body)
        self._handler = asyncio.current_task()
        self._watches.set(self, time.monotonic() + WATCH_AFTER_SECONDS)
        return body

    async def compressed(self, response: Response) -> Response:
        """The response, in an encoding that the client has asked for."""
        encoding = _preferred_encoding(self.headers.get(b"accept-encoding", b""))
        if encoding is not None:
            arguments = response.body, 1, _WINDOW_BITS[encoding]
            small = len(response.body) <= INLINE_ZLIB_BYTES
            response.body = (
                zlib.compress(*arguments) if small else await asyncio.to_thread(zlib.compress, *arguments)
            )
            response.headers.append((b"content-encoding", encoding))
        return response

    def _hold(self, size: int) -> None:
        self._budget.take(size)
        self._held += size

    async def _decoded(self, body: bytes) -> bytes:
        encoding = self.headers[b"content-encoding"].strip().lower()
        if encoding in (b"", b"identity"):
            return body
        if encoding not in _WINDOW_BITS:
            raise Refusal("Content-Encoding must be gzip or deflate", status=415)
        # Even a small body may inflate to the limit, so this is always worth a thread.
        inflated = await asyncio.to_thread(_inflate, body, _WINDOW_BITS[encoding], self._limit)
        self._hold(len(inflated))
        return inflated

    def start_watching(self) -> None:
        handler = self._handler

        async def watch() -> None:
            if (await self._receive())["type"] == "http.disconnect" and handler is not None:
                self._interrupted = handler
                handler.cancel()

        self._watch = asyncio.create_task(watch())


def _gone() -> Refusal:
    return Refusal("the client went away", Code.CANCELLED)


def _inflate(body: bytes, window_bits: int, limit: int) -> bytes:
    inflater = zlib.decompressobj(window_bits)
    try:
        inflated = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise Refusal(f"the body is not what its Content-Encoding says: {error}") from None
    if len(inflated) > limit:
        raise too_large("the inflated body", limit)
    if not inflater.eof or inflater.unused_data:
        raise Refusal("the compressed body is cut short, or has bytes after its end")
    return inflated


def _preferred_encoding(accepted: bytes) -> bytes | None:
    for item in accepted.lower().replace(b" ", b"").split(b","):
        name, weighted, weight = item.partition(b";q=")
        if name in _WINDOW_BITS and (not weighted or weight.strip(b"0.")):
            return name
    return None
