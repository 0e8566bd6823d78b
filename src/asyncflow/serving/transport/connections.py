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
# Up to this size, copying a body costs less than a write of its own.
MAX_JOINED_BYTES = 2**14


class _Joining:
    """A transport that holds small writes until the end of the loop's turn, and then makes one of them.

    A head that goes alone costs a system call and wakes the client twice, and a batch's replies cost less
    back to back. With 32 connections and a tiny model, it is worth a sixth of the rate.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._held = transport, b""
        self._call_soon = asyncio.get_running_loop().call_soon
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if len(self._held) + len(data) > MAX_JOINED_BYTES:
            held, self._held = self._held, b""
            return self._transport.writelines((held, data))
        if not self._held:
            self._call_soon(self.flush)
        self._held += data

    def flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self.is_closing():
            self._transport.write(held)

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._joining = _Joining(transport)
        super().connection_made(self._joining)  # type: ignore[arg-type]
        self._active_at = time.monotonic()
        self._progress = self._unsent = 0
        # None except while a request's headers are arriving.
        self._header_bytes: int | None = None

    def eof_received(self) -> None:
        self._joining.flush()

    def data_received(self, data: bytes) -> None:
        self._progress += len(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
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
        if not self.parser.should_upgrade():
            super().on_headers_complete()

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
