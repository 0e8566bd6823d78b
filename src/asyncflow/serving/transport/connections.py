"""uvicorn's HTTP connection, with what it lacks: limits on headers and on stalling, replies in one write,
and the body of a request that offers to upgrade.
"""

import asyncio
import time
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 2**16
# A client that sends less than this in the idle time, and not a whole request either, has stalled.
MIN_PROGRESS_BYTES = 2**12
# Up to this size, copying a body costs less than a write of two buffers.
MAX_JOINED_BYTES = 2**14


class _OneWrite:
    """The transport for one reply. A head that goes alone costs a system call, and wakes the client twice.

    A small reply waits for the end of the loop's turn, because a batch's writes cost less back to back.
    """

    __slots__ = ("_head", "_reply", "_transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None
        self._reply = b""

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
            return
        self.flush()
        if len(data) <= MAX_JOINED_BYTES:
            self._reply = self._head + data
            asyncio.get_running_loop().call_soon(self.flush)
        else:
            self._transport.writelines((self._head, data))
        self._head = b""

    def flush(self) -> None:
        reply, self._reply = self._reply, b""
        if reply and not self._transport.is_closing():
            self._transport.write(reply)

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._active_at = time.monotonic()
        self._progress = self._unsent = 0
        self._writer: _OneWrite | None = None
        # None except while a request's headers are arriving.
        self._header_bytes: int | None = None

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        self._flush()
        self._writer = cycle.transport if isinstance(cycle.transport, _OneWrite) else None
        super()._start_asgi_task(cycle, app)

    def _flush(self) -> None:
        """A reply that is held back goes before anything else is written, and before the close."""
        if self._writer is not None:
            self._writer.flush()

    def eof_received(self) -> None:
        self._flush()

    def shutdown(self) -> None:
        self._flush()
        super().shutdown()

    def data_received(self, data: bytes) -> None:
        self._flush()
        self._progress += len(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        self._unset_keepalive_if_required()
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            return self.send_400_response("This is not a valid HTTP request.")
        if self._header_bytes is not None and self._header_bytes > MAX_HEADER_BYTES:
            self.send_400_response(f"The headers are over the limit of {MAX_HEADER_BYTES} bytes.")

    def _parse(self, data: bytes) -> bytes:
        """Returns what is left to parse. The parser skips the body of a request that offers to upgrade, as
        those of Java's HttpClient and `curl --http2` do, so such a request starts again without its offer.
        """
        try:
            self.parser.feed_data(data)
            return b""
        except httptools.HttpParserUpgrade as upgrade:
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            if method == b"CONNECT":
                raise httptools.HttpParserError from None
            lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._progress += MIN_PROGRESS_BYTES
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        if self.scope["method"] == "POST" and not self.expect_100_continue:
            writer = _OneWrite(self.transport)
            self.cycle.transport = writer  # type: ignore[assignment]
            if not self.pipeline:
                self._writer = writer

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        """uvicorn sets a timer after each reply, which `close_if_idle` makes needless."""
        self._progress += MIN_PROGRESS_BYTES
        if self.pipeline or self.transport.is_closing():
            return super().on_response_complete()
        self.server_state.total_requests += 1
        self.flow.resume_reading()

    def close_if_idle(self, seconds: float) -> None:
        """To be called every so often. Waiting for this server's answer is not being idle."""
        unsent, cycle = self.transport.get_write_buffer_size(), self.cycle
        is_waiting = cycle is not None and not (cycle.more_body or cycle.response_complete or unsent)
        if is_waiting or self._progress >= MIN_PROGRESS_BYTES or unsent != self._unsent:
            self._active_at, self._progress, self._unsent = time.monotonic(), 0, unsent
        elif time.monotonic() - self._active_at > seconds:
            if unsent or self.transport.is_closing():
                self.transport.abort()
            else:
                self.transport.close()
