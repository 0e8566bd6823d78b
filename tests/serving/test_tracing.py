"""Spans, as a collector receives them."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import tritonclient.grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.serving.daemons import daemon

MODEL = """
import asyncflow as af
from opentelemetry import trace

@af.op(returns=lambda x: x, per_row=True)
async def lookup(x):
    with trace.get_tracer("mine").start_as_current_span("query"):
        if x[0] < 0:
            raise KeyError("no such user")
        return x * 2

m = af.function(lambda x: lookup(x)).trace(af.Spec(["n"], "int64"))
"""


@pytest.fixture
def collected(monkeypatch):
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["content-length"]))
            )
            received.extend(span for r in request.resource_spans for s in r.scope_spans for span in s.spans)
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}")
        yield received
        collector.shutdown()


def parent(number, flags="01"):
    return {"traceparent": f"00-{number:032x}-{7:016x}-{flags}"}


def test_each_request_of_a_batch_has_its_spans_in_its_callers_trace(tmp_path, collected):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "batching").write_text("max_batch_size { value: 2 } batch_timeout_micros { value: 20000000 }")
    flags = "--enable_batching", f"--batching_parameters_file={tmp_path}/batching"
    with daemon(f"{tmp_path}/model.py:m", *flags) as server, ThreadPoolExecutor() as threads:

        def post(x, headers):
            return server.http.post("/v1/models/m:predict", json={"inputs": x}, headers=headers)

        over_http = threads.submit(post, [1], parent(1))
        input = tritonclient.grpc.InferInput("x", [1], "INT64").set_data_from_numpy(np.array([2]))
        tritonclient.grpc.InferenceServerClient(server.grpc).infer("m", [input], headers=parent(2))
        assert post([-1, 1], parent(3)).status_code == 500
        assert post([1, 1], parent(4, "00")).status_code == 200
        assert post([1, 1], {"traceparent": "rubbish"}).status_code == 200

    traces = {}
    for span in collected:
        traces.setdefault(int.from_bytes(span.trace_id), {})[span.name] = span
    assert len(traces) == 4 and 4 not in traces
    for spans in (traces[1], traces[2]):
        request, batch = spans["request m"], spans["batch"]
        assert int.from_bytes(request.parent_span_id) == 7
        assert {spans[name].parent_span_id for name in ("read", "wait", "batch", "write")} == {
            request.span_id
        }
        assert spans["kernel lookup"].parent_span_id == batch.span_id
        assert {each.key: each.value.int_value for each in batch.attributes}["asyncflow.batch.requests"] == 2
    (leader,) = (spans for spans in (traces[1], traces[2]) if "query" in spans)
    assert leader["query"].parent_span_id == leader["kernel lookup"].span_id
    assert over_http.result().headers["x-request-id"] in str(traces[1]["request m"].attributes)
    assert [traces[3][name].status.message for name in ("request m", "kernel lookup")] == [
        "INTERNAL",
        "KeyError",
    ]


def test_opentelemetry_is_not_imported_while_tracing_is_off():
    script = """
import asyncio, sys, asyncflow as af
from asyncflow.serving import App
asyncio.run(App({"m": af.function(lambda x: x).trace(af.Spec([], "int64"))}).call("m", x=1))
assert "opentelemetry" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
