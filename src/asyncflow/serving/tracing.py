"""Whether requests are traced. OpenTelemetry is imported only if they are."""

import os
import sys
from typing import TYPE_CHECKING

from asyncflow.errors import Error, needs_extra
from asyncflow.serving import logs

if TYPE_CHECKING:
    from asyncflow.serving.spans import Spans

_SWITCHES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")


def start_tracing(owns_process: bool) -> "Spans | None":
    """With the program's own provider if it has set one, or else as OpenTelemetry's variables say."""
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
            from asyncflow.serving.spans import Spans

            return Spans(provider if has_provider else None, owns_process)
    except Error as error:
        # A cluster may set these variables for every program, so they must not stop one.
        logs.warning("tracing is off", error=str(error))
        return None
