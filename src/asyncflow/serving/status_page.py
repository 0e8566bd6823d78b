"""The status page: three fixed files, and the JSON that they show."""

from functools import cache
from importlib import resources
from typing import Any

from asyncflow.frontend.interface import Port
from asyncflow.ir.dtypes import dtype_name
from asyncflow.serving.models.model import Model
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.refusals import without_source_folders
from asyncflow.serving.transport.http import Response, json_response

FILES = {
    "/": ("index.html", b"text/html; charset=utf-8"),
    "/status.js": ("status.js", b"text/javascript; charset=utf-8"),
    "/status.css": ("status.css", b"text/css; charset=utf-8"),
}
_POLICY = b"default-src 'self'; img-src data:; frame-ancestors 'none'"


def respond(repository: Repository, path: str) -> Response | None:
    if path == "/status.json":
        traffic = repository.facilities.metrics.summary()
        models = [
            _described(model, traffic.get(name, {})) for name, model in sorted(repository.models.items())
        ]
        return json_response(
            {"ready": repository.ready, "models": [each for each in models if each["versions"]]}
        )
    if path not in FILES:
        return None
    name, content_type = FILES[path]
    return Response(_contents(name), 200, content_type, [(b"content-security-policy", _POLICY)])


@cache
def _contents(name: str) -> bytes:
    return (resources.files("asyncflow.serving") / "page" / name).read_bytes()


def _described(model: Model, traffic: dict[str, Any]) -> dict[str, Any]:
    signatures = model.find().signatures if model.versions else {}
    counts = {name: {} for each in signatures.values() for name in each.interface.kernels} | traffic.get(
        "kernels", {}
    )
    return {
        **traffic,
        "name": model.entry.name,
        "kernels": [{"name": name, "failures": 0, "defaults": 0, **counts[name]} for name in sorted(counts)],
        "slowest": model.find().statistics.slowest if model.versions else None,
        "versions": [
            {
                "number": str(status.number),
                "state": status.state,
                "error": status.error,
                "labels": [label for label, number in model.labels.items() if number == status.number],
            }
            for status in model.statuses()
        ],
        "signatures": [
            {
                "name": name,
                "inputs": [
                    _port(port) for port in (batcher.interface.inputs | batcher.interface.overrides).values()
                ],
                "outputs": [_port(port) for port in batcher.interface.outputs.values()],
                "batched": batcher.merges,
                "optimistic": batcher.is_optimistic,
                "obstacle": without_source_folders(batcher.interface.why_not_per_row or "") or None,
            }
            for name, batcher in signatures.items()
        ],
    }


def _port(port: Port) -> dict[str, Any]:
    spec = port.spec
    return {
        "name": port.name,
        "dtype": dtype_name(spec.dtype),
        "shape": spec.shape,
        "optional": port.optional,
    }
