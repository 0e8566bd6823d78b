"""OpenAI's and Cohere's routes, against a real daemon."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import asyncflow as af
from tests.serving.apps import serving, under_asyncio
from tests.serving.daemons import adder, daemon, put

WORDS = ["[PAD]", "[UNK]", *["tent", "stove", "cup", "coffee", "camping"]]
TABLE = np.random.default_rng(0).standard_normal((len(WORDS), 4), np.float32)
TEXTS = af.Spec(["n"], "string")


def expected(text):
    return TABLE[[WORDS.index(word) for word in text.replace(",", " [UNK]").split()]].mean(axis=0)


def pooled(input_ids, attention_mask, token_type_ids):
    mask = attention_mask[:, :, None].astype(np.float32)
    return (TABLE[input_ids] * mask).sum(axis=1) / mask.sum(axis=1)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    (folder / "token").write_text("s3cret")
    model = {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(WORDS)}, "unk_token": "[UNK]"}
    settings = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    tokenizer = af.Tokenizer(folder / "tokenizer.json", max_length=64)

    def embed(text):
        return tokenizer.map(pooled, text)

    def score(passage, query):
        return (embed(passage) * embed(query)).sum(axis=1, keepdims=True) + embed(passage)[:, :1]

    put(folder / "models", "embed", 1, af.function(embed).trace(TEXTS))
    put(folder / "models", "rank", 1, af.function(score).trace(TEXTS, TEXTS))
    put(folder / "models", "add", 1, adder(1))
    headers = {"authorization": "Bearer s3cret"}
    with (
        daemon(folder / "models", "--token-file", folder / "token", headers=headers) as running,
        openai.OpenAI(base_url=f"{running.url}/v1", api_key="s3cret", max_retries=0) as running.openai,
    ):
        yield running


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 4, "user": "u"}])
def test_openais_client_gets_embeddings_and_their_usage(texts, options):
    reply = texts.openai.embeddings.create(model="embed", input=["tent, stove", "cup"], **options)
    assert [(each.index, each.object) for each in reply.data] == [(0, "embedding"), (1, "embedding")]
    np.testing.assert_allclose(
        [each.embedding for each in reply.data], [expected("tent, stove"), TABLE[4]], 1e-6
    )
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("embed", 4, 4)
    assert [model.id for model in texts.openai.models.list()] == ["add", "embed", "rank"]


def test_a_row_has_the_same_answer_alone_and_among_strangers_of_any_length(texts):
    sentences = [" ".join(np.random.default_rng(n).choice(WORDS[2:], n)) for n in range(1, 64, 2)]
    with ThreadPoolExecutor(16) as threads:
        replies = threads.map(
            lambda text: texts.openai.embeddings.create(model="embed", input=text), sentences
        )
    np.testing.assert_allclose(
        [each.data[0].embedding for each in replies], [*map(expected, sentences)], atol=1e-6
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "absent"}, openai.NotFoundError, "no model 'absent'"),
        (
            {"model": "add"},
            openai.BadRequestError,
            "one string input and one matrix out, but 'add' has (x: int64",
        ),
        ({"input": [[1, 2]]}, openai.BadRequestError, "not token ids"),
        ({"input": []}, openai.BadRequestError, "at least one"),
        ({"input": ["a", ""]}, openai.BadRequestError, "item 1"),
        ({"dimensions": 2}, openai.BadRequestError, "gives 4 dimensions"),
        ({"encoding_format": "int8"}, openai.BadRequestError, "'float' or 'base64'"),
        ({"extra_headers": {"Authorization": "Bearer x"}}, openai.AuthenticationError, "token"),
    ],
)
def test_errors_have_openais_shape(texts, arguments, error, message):
    with pytest.raises(error) as caught:
        texts.openai.embeddings.create(**{"model": "embed", "input": "tent"} | arguments)
    assert message in caught.value.body["message"] and caught.value.type == "invalid_request_error"
    assert caught.value.request_id


def test_rerank_orders_the_documents(texts):
    documents = ["cup", {"text": "camping stove", "id": 7}, "tent"]
    vectors = np.array([expected(each) for each in ("cup", "camping stove", "tent")])
    scores = vectors @ expected("tent") + vectors[:, 0]
    best = np.argsort(-scores).tolist()
    body = {"query": "tent", "documents": documents}
    results = texts.http.post("/v1/rerank", json=body | {"model": "rank", "top_n": 2}).json()["results"]
    assert results == [{"index": at, "relevance_score": pytest.approx(scores[at], 1e-5)} for at in best[:2]]
    results = texts.http.post("/v1/rerank", json=body | {"return_documents": True, "top_n": 9}).json()[
        "results"
    ]
    assert [each["document"] for each in results] == [
        [{"text": "cup"}, documents[1], {"text": "tent"}][at] for at in best
    ]


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "absent"}, 404, "no model"),
        ({"model": "embed"}, 400, "two string inputs"),
        ({"documents": []}, 400, "at least one"),
        ({"documents": ["a", {"title": "b"}]}, 400, "document 1"),
        ({"query": 1}, 400, "must be text"),
        ({"top_n": 0}, 400, "1 or more"),
    ],
)
def test_errors_have_coheres_shape(texts, fields, status, message):
    reply = texts.http.post("/v1/rerank", json={"model": "rank", "query": "a", "documents": ["b"]} | fields)
    assert reply.status_code == status and message in reply.json()["message"]


@under_asyncio
async def test_each_route_finds_its_signature_whatever_the_shapes_and_sizes():
    length = af.op(
        lambda s: np.float32([[len(each)] for each in s.flat]),
        name="length",
        returns=lambda s: af.Spec([s.shape[0], 1], "float32"),
    )
    signatures = {
        "embed": af.function(lambda text: length(text)).trace(af.Spec(["n", 1], "string")),
        "rank": af.function(lambda a, b: length(a)[:, 0] - length(b[None])[0]).trace(
            TEXTS, af.Spec([], "string")
        ),
    }
    async with serving({"m": signatures}) as client:
        reply = (await client.post("/v1/embeddings", json={"input": ["two words"] * 20_000})).json()
        assert (reply["data"][-1]["embedding"], reply["usage"]["total_tokens"]) == ([9], 40_000)
        reply = await client.post("/v1/rerank", json={"query": "q", "documents": ["ab", "abcd"]})
        assert [tuple(each.values()) for each in reply.json()["results"]] == [(1, 3), (0, 1)]
