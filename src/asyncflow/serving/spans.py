"""OpenTelemetry spans: a request, and under it its stages, its batch and that batch's kernels.

Requests that share a call belong to different traces, so each gets its own copy of the call's spans. A
kernel's own spans go under the first that is sampled.
"""

import importlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode

from asyncflow.errors import Error
from asyncflow.serving import logs
from asyncflow.serving.refusals import Code

# A loop may call a kernel without end.
MAX_KERNEL_SPANS = 256
FLUSH_MILLISECONDS = 2000

_OTLP_PACKAGES = {"http/protobuf": "http", "grpc": "grpc"}


class Spans:
    def __init__(self, provider: Any, owns_process: bool) -> None:
        if provider is None:
            named = "OTEL_SERVICE_NAME" in os.environ or "service.name" in os.getenv(
                "OTEL_RESOURCE_ATTRIBUTES", ""
            )
            resource = Resource.create({} if named else {"service.name": "asyncflow"})
            provider = TracerProvider(resource=resource)
            for name in (os.getenv("OTEL_TRACES_EXPORTER") or "otlp").split(","):
                provider.add_span_processor(BatchSpanProcessor(_exporter(name.strip())))
            if owns_process:
                trace.set_tracer_provider(provider)
        self._provider, self._tracer = provider, provider.get_tracer("asyncflow")

    def flush(self) -> None:
        self._provider.force_flush(FLUSH_MILLISECONDS)

    def start_request(
        self, model: str, protocol: str, headers: Mapping[Any, Any], ago: float
    ) -> "RequestSpan":
        """Under the span of the app that embeds this one, or else under the caller's `traceparent`."""
        parent = context.get_current()
        if not trace.get_current_span().get_span_context().is_valid:
            parent = propagate.extract({_text(name): _text(value) for name, value in headers.items()})
        attributes = {"asyncflow.protocol": protocol, "asyncflow.request_id": logs.REQUEST.get()}
        attributes["asyncflow.model"] = model
        span = self._tracer.start_span(
            f"request {model}".strip(), parent, SpanKind.SERVER, attributes, start_time=_since(ago)
        )
        return RequestSpan(self._tracer, span, trace.set_span_in_context(span, parent))


class RequestSpan:
    def __init__(self, tracer: trace.Tracer, span: Span, within: context.Context) -> None:
        self.tracer, self.span, self.within = tracer, span, within

    @property
    def trace_id(self) -> str:
        return trace.format_trace_id(self.span.get_span_context().trace_id)

    def add(self, stage: str, seconds: float) -> None:
        """A stage that has just ended."""
        self.tracer.start_span(stage, self.within, start_time=_since(seconds)).end()

    def end(self, version: int | None, code: Code) -> None:
        self.span.set_attributes({"asyncflow.code": code.name, "asyncflow.version": version or 0})
        if code is not Code.OK:
            self.span.set_status(StatusCode.ERROR, code.name)
        self.span.end()

    @staticmethod
    @contextmanager
    def batch(requests: Sequence["RequestSpan"], rows: int) -> Iterator["BatchSpans"]:
        ordered = sorted(requests, key=lambda each: not each.span.is_recording())
        attributes = {"asyncflow.batch.rows": rows, "asyncflow.batch.requests": len(requests)}
        tracer = ordered[0].tracer
        with _under_each(tracer, [each.within for each in ordered], "batch", attributes) as contexts:
            yield BatchSpans(tracer, contexts)


class BatchSpans:
    def __init__(self, tracer: trace.Tracer, contexts: list[context.Context]) -> None:
        self._tracer, self._contexts, self._left = tracer, contexts, MAX_KERNEL_SPANS

    def kernel(self, name: str) -> AbstractContextManager[Any]:
        self._left -= 1
        parents = self._contexts if self._left >= 0 else []
        return _under_each(self._tracer, parents, f"kernel {name}", {"asyncflow.kernel": name})


@contextmanager
def _under_each(
    tracer: trace.Tracer, parents: Sequence[context.Context], name: str, attributes: Mapping[str, Any]
) -> Iterator[list[context.Context]]:
    spans: list[Span] = []
    for parent in parents:
        links = [trace.Link(first.get_span_context()) for first in spans[:1]]
        spans.append(tracer.start_span(name, parent, attributes=attributes, links=links))
    contexts = [*map(trace.set_span_in_context, spans, parents)]
    token = context.attach(contexts[0] if contexts else context.get_current())
    try:
        yield contexts
    except Exception as error:
        # Its message may tell of another caller's row, so that stays in the log.
        for span in spans:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(StatusCode.ERROR, type(error).__name__)
        raise
    finally:
        context.detach(token)
        for span in spans:
            span.end()


def _exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter()
    chosen = (os.getenv(f"OTEL_EXPORTER_OTLP_{part}PROTOCOL") for part in ("TRACES_", ""))
    protocol = next(filter(None, chosen), "http/protobuf")
    if name != "otlp" or protocol not in _OTLP_PACKAGES:
        raise Error(
            f"spans go to the console, or to otlp by http/protobuf or grpc; not to {name} by {protocol}"
        )
    package = _OTLP_PACKAGES[protocol]
    try:
        module = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{package}.trace_exporter")
    except ImportError:
        raise Error(
            f"OTLP by {protocol} needs the package opentelemetry-exporter-otlp-proto-{package}"
        ) from None
    exporter: SpanExporter = module.OTLPSpanExporter()
    return exporter


def _since(seconds: float) -> int:
    return time.time_ns() - int(seconds * 1e9)


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode("latin-1")
