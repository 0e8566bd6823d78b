"""uvicorn's HTTP connection, with the limits that it lacks: on a request's headers, and on stalling."""

import asyncio
import time

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 2**16
# A client that sends less than this in the idle time, and not a whole request either, has stalled.
MIN_PROGRESS_BYTES = 2**12


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._active_at = time.monotonic()
        self._progress = self._unsent = 0
        # None except while a request's headers are arriving.
        self._header_bytes: int | None = None

    def data_received(self, data: bytes) -> None:
        self._progress += len(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes is not None and self._header_bytes > MAX_HEADER_BYTES:
            self.send_400_response(f"The headers are over the limit of {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._progress += MIN_PROGRESS_BYTES
        super().on_headers_complete()

    def close_if_idle(self, seconds: float) -> None:
        """To be called every so often. Waiting for this server's answer is not being idle."""
        unsent, cycle = self.transport.get_write_buffer_size(), self.cycle
        is_waiting = cycle is not None and not (cycle.more_body or cycle.response_complete or unsent)
        if is_waiting or self._progress >= MIN_PROGRESS_BYTES or unsent != self._unsent:
            self._active_at, self._progress, self._unsent = time.monotonic(), 0, unsent
        elif time.monotonic() - self._active_at > seconds:
            self.transport.abort()
