"""One server process: loads the models, listens on both ports, and drains when it is told to stop."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-untyped]
import uvicorn

from asyncflow.errors import Error
from asyncflow.serving import logs
from asyncflow.serving.app import App
from asyncflow.serving.facilities import Facilities
from asyncflow.serving.models.loader import Loader
from asyncflow.serving.models.repository import CLOSING_SECONDS, Repository
from asyncflow.serving.models.sources import Functions, Source
from asyncflow.serving.open_inference import rpc as open_inference
from asyncflow.serving.settings import Settings
from asyncflow.serving.tf_serving import rpc as tf_serving
from asyncflow.serving.transport import services
from asyncflow.serving.transport.connections import Connection
from asyncflow.serving.transport.guest import Guest
from asyncflow.serving.transport.listening import (
    Ports,
    address_of,
    descriptor_limit,
    is_loopback,
    raise_descriptor_limit,
)

if sys.platform == "win32":
    from asyncio import run as run_loop
else:
    from uvloop import run as run_loop

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
MAX_CONCURRENT_RPCS = 4096
# How long after its deadline a request may take to be sent, and a thread to notice that it is cancelled.
GRACE_SECONDS = 2.0
# How long the event loop waits for the GIL while a thread runs Python, as a load does. Python's own 5 ms
# would be paid several times by each request.
SWITCH_SECONDS = 0.0002
# With fewer descriptors than this to spare, the log is told.
SPARE_DESCRIPTORS = 64


@dataclass(frozen=True)
class Daemon:
    """All that a process needs in order to serve. It pickles, so that a worker can be handed it."""

    source: Source
    open: Callable[[Path], Functions]
    # The files and modules that define the Python kernels.
    ops: tuple[str, ...]
    settings: Settings
    ports: Ports
    workers: int
    # After a signal to stop, requests have this many seconds to finish.
    drain_timeout: float
    json_logs: bool
    log_level: str
    # One model was named, so there is nothing to do if it doesn't load.
    needs_a_model: bool

    @property
    def longest_exit(self) -> float:
        """The seconds from a signal to stop until the process is gone, whatever it is doing."""
        return self._drain + GRACE_SECONDS + CLOSING_SECONDS

    @property
    def _drain(self) -> float:
        return min(self.drain_timeout, self.settings.timeout + GRACE_SECONDS)

    def run(
        self, shared_metrics: Path | None = None, on_listening: Callable[[], None] = lambda: None
    ) -> None:
        logs.to_stderr(self.json_logs, self.log_level)
        raise_descriptor_limit()
        sys.setswitchinterval(SWITCH_SECONDS)
        facilities = Facilities(self.settings, owns_process=True)
        if shared_metrics is not None:
            facilities.metrics.include_workers(shared_metrics)
        # What is imported stays for good, so the collection after each version's release can skip it.
        gc.freeze()
        loader = Loader(self.open, facilities, self.ops, self.workers)
        loader.try_ops()
        run_loop(self._serve(Repository(self.source, loader), on_listening))

    async def _serve(self, repository: Repository, on_listening: Callable[[], None]) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: _exit_now())  # Until the ports open, there is nothing to drain.
        is_local = self.ports.http is not None and is_loopback(self.ports.http)
        async with Guest() as repository.facilities.guest, App._of(repository, is_local) as app:
            self._require_models(repository)
            rpc = await self._start_grpc(repository, self.workers > 1)
            stop = self._stop_event()
            http = self._start_http(app)
            on_listening()
            self._announce(repository)

            await stop.wait()
            repository.draining = True
            logs.info("draining")
            asyncio.get_running_loop().call_later(self._drain, repository.refuse_all)
            grace = self._drain + GRACE_SECONDS
            await asyncio.gather(*([rpc.stop(grace)] if rpc else []), *([http.stop()] if http else []))
        logs.info("stopped")
        _exit_after(GRACE_SECONDS)

    def _stop_event(self) -> asyncio.Event:
        """The handler is not the loop's, as a kernel may be blocking that. A second Ctrl-C doesn't wait."""
        loop, stop, signals = asyncio.get_running_loop(), asyncio.Event(), list[int]()

        def on_signal(number: int, _: object) -> None:
            if not signals:
                _exit_after(self.longest_exit)
                loop.call_soon_threadsafe(stop.set)
            elif number == signal.SIGINT:
                _exit_now()
            signals.append(number)

        for number in STOP_SIGNALS:
            signal.signal(number, on_signal)
        return stop

    def _require_models(self, repository: Repository) -> None:
        models = repository.models.values()
        if not any(model.versions for model in models):
            failures = [failure for model in models for failure in model.failed.values()]
            if self.needs_a_model and not any(failure.may_pass for failure in failures):
                raise Error(failures[0].detail if failures else "the model can't be read")
            layout = "" if failures else ", as PATH/NAME/VERSION/model.afb"
            logs.warning(f"no model is available yet; waiting for one{layout}")

    async def _start_grpc(self, repository: Repository, is_worker: bool) -> Any:
        if self.ports.grpc is None:
            return None
        options = {
            "grpc.so_reuseport": int(is_worker),
            "grpc.max_receive_message_length": min(self.settings.max_request_bytes, 2**31 - 1),
            "grpc.max_connection_idle_ms": min(int(self.ports.idle_timeout * 1000), 2**31 - 1),
        }
        server = grpc.aio.server(
            handlers=[
                service.handler(repository)
                for service in (*tf_serving.SERVICES, open_inference.SERVICE, services.HEALTH)
            ],
            options=list(options.items()),
            maximum_concurrent_rpcs=MAX_CONCURRENT_RPCS,
        )
        address, tls = address_of(self.ports.grpc), self.ports.tls
        try:
            if tls is None:
                server.add_insecure_port(address)
            else:
                pair = tls.key.read_bytes(), tls.certificate.read_bytes()
                server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        except RuntimeError:
            raise Error(f"can't listen on {address}. Choose another port with --grpc-port") from None
        await server.start()
        return server

    def _start_http(self, app: App) -> "_HttpServer | None":
        if self.ports.http is None:
            return None
        tls = self.ports.tls
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=self.ports.idle_timeout,  # type: ignore[arg-type]
            timeout_graceful_shutdown=self._drain + GRACE_SECONDS,  # type: ignore[arg-type]
            ssl_certfile=tls.certificate if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        server = _HttpServer(config)
        server.start(self.ports.http)
        return server

    def _announce(self, repository: Repository) -> None:
        http, rpc = self.ports.http, self.ports.grpc
        logs.info(
            "listening",
            http=http and f"{'https' if self.ports.tls else 'http'}://{address_of(http)}",
            grpc=rpc and address_of(rpc),
            models=[name for name, model in repository.models.items() if model.versions],
        )


class _HttpServer(uvicorn.Server):
    def start(self, bound: socket.socket) -> None:
        try:
            bound.listen(self.config.backlog)
        except OSError as error:
            raise Error(f"can't listen on {address_of(bound)}: {error.strerror}") from None
        self._task = asyncio.create_task(self.serve([bound]))

    async def stop(self) -> None:
        self.should_exit = True
        await self._task

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The daemon handles them, for both of its servers."""
        yield

    async def on_tick(self, counter: int) -> bool:
        if counter % 100 == 0 and len(self.server_state.connections) > descriptor_limit() - SPARE_DESCRIPTORS:
            logs.warning(
                "new connections are dropped; raise the hard limit on files", limit=descriptor_limit()
            )
        if counter % 5 == 0:
            for connection in list(self.server_state.connections):
                if isinstance(connection, Connection):
                    connection.close_if_idle(self.config.timeout_keep_alive)
        return await super().on_tick(counter)


def _exit_after(seconds: float) -> None:
    """A kernel that blocks, or a load that is under way, is on a thread that can't be cancelled."""
    timer = threading.Timer(seconds, _exit_now)
    timer.daemon = True
    timer.start()


def _exit_now() -> None:
    sys.stdout.flush()
    os._exit(0)
