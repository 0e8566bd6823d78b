"""A closed-loop HTTP load: each connection sends its next request when the last one is answered.

It writes prepared bytes and reads only the status and the length, to leave the cores to the server.
"""

import asyncio
import itertools
import re
import time
from collections.abc import Iterator, Sequence

import uvloop

_HEAD = b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
_LENGTH = re.compile(rb"content-length: (\d+)\r\n(?:.+\r\n)*\r\n", re.IGNORECASE)


class _Connection(asyncio.Protocol):
    def __init__(self, requests: Iterator[bytes], latencies: list[float]) -> None:
        self._requests, self._latencies = requests, latencies
        self._received = b""
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        if not self.done.done():
            self.done.set_exception(ConnectionError("the server closed a connection"))

    def send_until(self, end: float) -> None:
        self._end, self._sent_at = end, time.perf_counter()
        if self._sent_at < end:
            self.transport.write(next(self._requests))
        else:
            self.done.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._received += data
        head = _LENGTH.search(self._received)
        if head is None or len(self._received) < head.end() + int(head[1]):
            return
        if not self._received.startswith(b"HTTP/1.1 200"):
            return self.done.set_exception(RuntimeError(f"a request failed: {self._received[:500]!r}"))
        self._latencies.append(time.perf_counter() - self._sent_at)
        self._received = b""
        self.send_until(self._end)


def burst(
    port: int, path: str, bodies: Sequence[bytes], connections: int, seconds: float
) -> tuple[list[float], float]:
    """Each request's latency, and the time from the first request to the last answer."""

    async def run() -> tuple[list[float], float]:
        requests = itertools.cycle([_HEAD % (path.encode(), len(body)) + body for body in bodies])
        latencies: list[float] = []
        opened = [_Connection(requests, latencies) for _ in range(connections)]
        for each in opened:
            await asyncio.get_running_loop().create_connection(lambda own=each: own, "127.0.0.1", port)
        start = time.perf_counter()
        for each in opened:
            each.send_until(start + seconds)
        await asyncio.gather(*(each.done for each in opened))
        elapsed = time.perf_counter() - start
        for each in opened:
            each.transport.close()
        return latencies, elapsed

    return uvloop.run(run())
