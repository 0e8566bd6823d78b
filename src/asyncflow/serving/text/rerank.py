"""Cohere's `/v1/rerank`."""

from typing import Any, NamedTuple

import numpy as np

from asyncflow.frontend.interface import Port
from asyncflow.ir import STRING, Array
from asyncflow.serving import logs
from asyncflow.serving.models.contract import Ports
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.models.requests import Answering
from asyncflow.serving.refusals import Refusal, too_large
from asyncflow.serving.text.choosing import (
    as_input,
    holds_one_a_row,
    optional,
    read_body,
    suitable,
    takes_texts,
)
from asyncflow.serving.transport.http import Request, Response
from asyncflow.serving.transport.json_tensors import dump, string_from_json


class _Asked(NamedTuple):
    query: bytes
    texts: Array
    top_n: int | None
    # Each document as JSON, if they are to be sent back.
    documents: Array | None


def error_body(refusal: Refusal) -> dict[str, Any]:
    return {"id": logs.REQUEST.get(), "message": str(refusal)}


async def rerank(repository: Repository, request: Request) -> Response:
    name, asked, timing = await read_body(repository, request, _read, _score_of)
    with Answering(repository, "rerank", request.headers, name, timing=timing) as inference:
        ports, output = suitable(inference.version.contract, _score_of, "two string inputs and one score out")
        (query, document), count = _query_first(ports), len(asked.texts)
        queries = np.empty(() if query.spec.shape == () else count, STRING)
        queries.fill(asked.query)
        inputs = {query.name: as_input(queries, query), document.name: as_input(asked.texts, document)}
        scores = (await inference.run(ports.signature, inputs))[output.name]
        if scores.size != count:
            raise Refusal(f"model '{name}' gave shape {list(scores.shape)} for {count} documents")
        listed = [scores, scores, *([] if asked.documents is None else [asked.documents])]
        arguments = logs.REQUEST.get(), scores.ravel(), asked.top_n, asked.documents
        return Response(await inference.write(listed, (), _write, *arguments))


def _query_first(ports: Ports) -> list[Port]:
    """The query is the input without rows, or else the one that is called so, or else the first."""
    return sorted(ports.required, key=lambda port: (port.spec.shape != (), "quer" not in port.name.lower()))


def _score_of(ports: Ports) -> Port | None:
    scores = [port for port in ports.outputs.values() if port.spec.dtype != STRING and holds_one_a_row(port)]
    if len(ports.required) != 2 or len(scores) != 1:
        return None
    query, document = _query_first(ports)
    takes_query = takes_texts(query) or (query.spec.dtype == STRING and query.spec.shape == ())
    return scores[0] if takes_query and takes_texts(document) else None


def _read(fields: dict[str, Any], limit: int) -> _Asked:
    query, given = optional(fields, "query", str), optional(fields, "documents", list)
    if not query or not given:
        raise Refusal("the body needs a 'query', and at least one item in 'documents'")
    if len(query) * len(given) > limit:
        raise too_large("the query, repeated for each document,", limit)
    documents = [each if type(each) is dict else {"text": each} for each in given]
    ranked, texts = optional(fields, "rank_fields", list) or ["text"], []
    for at, document in enumerate(documents):
        parts = [document.get(name) if type(name) is str else None for name in ranked]
        if any(type(part) is not str for part in parts):
            raise Refusal(f"document {at} must be a text, or an object with text in each of {ranked!r:.80}")
        texts.append(string_from_json("\n".join(map(str, parts)), "documents"))
        if (limit := limit - len(texts[-1])) < 0:
            raise Refusal("'rank_fields' repeats the documents' text too often")
    try:
        echoed = (
            np.array([*map(dump, documents)], STRING) if optional(fields, "return_documents", bool) else None
        )
    except TypeError as error:
        raise Refusal(f"a document can't be sent back: {error}") from None
    return _Asked(
        string_from_json(query, "query"), np.array(texts, STRING), optional(fields, "top_n", int), echoed
    )


def _write(id: str, scores: Array, top_n: int | None, documents: Array | None) -> bytes:
    scores = scores if scores.dtype == np.float32 else scores.astype(np.float64)
    results = []
    for at in np.argsort(-scores, kind="stable")[:top_n].tolist():
        result = dump({"index": at, "relevance_score": scores[at]})
        results.append(result if documents is None else b'%b,"document":%b}' % (result[:-1], documents[at]))
    return b'{"id":%b,"results":[%b]}' % (dump(id), b",".join(results))
