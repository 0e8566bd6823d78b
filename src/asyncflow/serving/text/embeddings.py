"""OpenAI's `/v1/embeddings` and `/v1/models`."""

import asyncio
import base64
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from asyncflow.frontend.interface import Port
from asyncflow.ir import STRING, Array
from asyncflow.ir.dtypes import is_float
from asyncflow.serving.models.contract import Ports
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.models.requests import Answering
from asyncflow.serving.refusals import Code, Refusal
from asyncflow.serving.text.choosing import as_input, optional, read_body, suitable, takes_texts
from asyncflow.serving.transport.http import Request, Response, json_response
from asyncflow.serving.transport.json_tensors import dump, string_from_json

# Up to this much text takes less time to tokenise than to hand to a thread.
SHORT_BYTES = 2048
COUNTED_AT_ONCE = 256

_CODES = {Code.NOT_FOUND: "model_not_found", Code.UNAUTHENTICATED: "invalid_api_key"}


class _Asked(NamedTuple):
    texts: Array
    words: int
    as_base64: bool
    dimensions: int | None


def error_body(refusal: Refusal) -> dict[str, Any]:
    type = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": type, "param": None, "code": _CODES.get(refusal.code)}}


async def list_models(repository: Repository, request: Request) -> Response:
    request.require_method("GET")
    listed = [
        {"id": name, "object": "model", "created": int(model.find().loaded_at), "owned_by": "asyncflow"}
        for name, model in sorted(repository.models.items())
        if model.versions
    ]
    return json_response({"object": "list", "data": listed})


async def embed(repository: Repository, request: Request) -> Response:
    name, asked, timing = await read_body(repository, request, _read, _matrix_of)
    with Answering(repository, "openai", request.headers, name, timing=timing) as inference:
        ports, output = suitable(
            inference.version.contract, _matrix_of, "one string input and one matrix out"
        )
        (input,) = ports.required
        vectors = (await inference.run(ports.signature, {input.name: as_input(asked.texts, input)}))[
            output.name
        ]
        if vectors.ndim != 2 or len(vectors) != len(asked.texts):
            raise Refusal(f"model '{name}' gave shape {list(vectors.shape)} for {len(asked.texts)} texts")
        # Only a model that was trained for it can be cut short, and nothing here can tell.
        if asked.dimensions not in (None, vectors.shape[1]):
            raise Refusal(f"model '{name}' gives {vectors.shape[1]} dimensions, and no other number")
        count = inference.version.signatures[ports.signature].interface.count_tokens
        tokens = asked.words if count is None else await timing.within(_tokens(count, asked))
        listed, raw = ([vectors[:, 0]], [vectors]) if asked.as_base64 else ([vectors], [])
        return Response(await inference.write(listed, raw, _write, name, vectors, asked.as_base64, tokens))


async def _tokens(count: Callable[[Array], Array], asked: _Asked) -> int:
    total = 0
    try:
        for at in range(0, len(asked.texts), COUNTED_AT_ONCE):
            texts = asked.texts[at : at + COUNTED_AT_ONCE]
            is_short = len(asked.texts) <= COUNTED_AT_ONCE and sum(map(len, texts)) <= SHORT_BYTES
            total += int((count(texts) if is_short else await asyncio.to_thread(count, texts)).sum())
    except ValueError:  # The function cuts or cleans its text first, and its tokenizer refuses it whole.
        return asked.words
    return total


def _matrix_of(ports: Ports) -> Port | None:
    matrices = [
        port
        for port in ports.outputs.values()
        if is_float(port.spec.dtype) and (port.spec.shape is None or len(port.spec.shape) == 2)
    ]
    takes_one_text = len(ports.required) == 1 and takes_texts(ports.required[0])
    return matrices[0] if takes_one_text and len(matrices) == 1 else None


def _read(fields: dict[str, Any], _: int) -> _Asked:
    given = fields.get("input")
    items = [given] if type(given) is str else given
    if type(items) is not list or not items:
        raise Refusal("'input' must be a text, or a list of at least one")
    if any(type(item) is not str for item in items):
        raise Refusal(
            "'input' must hold text, not token ids: the model has its own tokenizer. "
            "In LangChain, set check_embedding_ctx_length=False"
        )
    if not all(items):
        raise Refusal(f"item {items.index('')} of 'input' is empty")
    format = optional(fields, "encoding_format", str)
    if format not in (None, "float", "base64"):
        raise Refusal("'encoding_format' must be 'float' or 'base64'")
    texts = np.array([string_from_json(item, "input") for item in items], STRING)
    words = sum(len(item.split()) for item in items)
    return _Asked(texts, words, format == "base64", optional(fields, "dimensions", int))


def _write(model: str, vectors: Array, as_base64: bool, tokens: int) -> bytes:
    rows = np.ascontiguousarray(vectors, "<f4")
    data = [
        {
            "object": "embedding",
            "index": at,
            "embedding": base64.b64encode(row.data).decode() if as_base64 else row,
        }
        for at, row in enumerate(rows)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return dump({"object": "list", "data": data, "model": model, "usage": usage})
