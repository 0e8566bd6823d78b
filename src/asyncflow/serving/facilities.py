"""What all of a server's models and requests share."""

import asyncio
import os
import sys
from typing import TYPE_CHECKING

from asyncflow.backends.cores import usable_cores
from asyncflow.errors import Error, needs_extra
from asyncflow.serving import logs
from asyncflow.serving.children import Children
from asyncflow.serving.metrics import Metrics
from asyncflow.serving.settings import Settings
from asyncflow.serving.transport import budget
from asyncflow.serving.transport.budget import Budget
from asyncflow.serving.transport.guest import Guest

if TYPE_CHECKING:
    from asyncflow.serving.spans import Spans

# A child takes about a second to start, so one that has been needed for a request is kept for a good while.
IDLE_CHILD_SECONDS = 900.0
MAX_CHILDREN = 8
_SWITCHES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")


class Facilities:
    def __init__(self, settings: Settings, owns_process: bool = False) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.requests = Budget(settings.max_request_bytes, budget.REQUESTS_AT_ONCE)
        self.replies = Budget(settings.max_reply_bytes, budget.REPLIES_AT_ONCE)
        # They read large requests and write large replies.
        self.children = Children(min(max(2, usable_cores()), MAX_CHILDREN), IDLE_CHILD_SECONDS)
        # Without one, asyncflow runs async kernels on a trio loop of its own, in another thread.
        self.guest: Guest | None = None
        self.spans: Spans | None = None
        self._owns_process = owns_process

    def open(self) -> None:
        self.spans = self.spans or _start_tracing(self._owns_process)

    async def close(self) -> None:
        self.children.close()
        if self.spans is not None:
            await asyncio.to_thread(self.spans.flush)


def _start_tracing(owns_process: bool) -> "Spans | None":
    """With the program's provider if it has set one, or else as OpenTelemetry's variables say."""
    api = sys.modules.get("opentelemetry.trace")
    provider = api.get_tracer_provider() if api else None
    has_provider = hasattr(provider, "add_span_processor")
    is_off = (
        os.getenv("OTEL_SDK_DISABLED", "").lower() == "true" or os.getenv("OTEL_TRACES_EXPORTER") == "none"
    )
    if is_off or not (has_provider or any(map(os.getenv, _SWITCHES))):
        return None
    try:
        with needs_extra("tracing", "Tracing"):
            from asyncflow.serving.spans import Spans  # Only now, as it imports OpenTelemetry.

            return Spans(provider if has_provider else None, owns_process)
    except Error as error:
        # A cluster may set these variables for every program, so they must not stop one.
        logs.warning("tracing is off", error=str(error))
        return None
