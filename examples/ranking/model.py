"""The whole pipeline as one function: a tokenizer, MiniLM (ONNX), two lookups and a scorer (SavedModel)."""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from kernels import MODEL, article_vectors, click_rate, tokenize

import asyncflow as af

USUAL_CLICK_RATE = np.float32(0.1)

encoder = af.load(hf_hub_download(MODEL, "onnx/model.onnx"))["main"]
scorer = af.load(Path(__file__).parent / "scorer")["serving_default"]


@af.function
def embed(texts):
    ids = tokenize(texts)
    mask = (ids != 0).astype(np.int64)
    tokens = encoder(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    total = (tokens["last_hidden_state"] * mask[:, :, None].astype(np.float32)).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


@af.function
def rank(query, article):
    """One row for each pair. Both lookups are in flight while MiniLM encodes."""
    rates = af.map(lambda one: af.recover(click_rate(one), USUAL_CLICK_RATE), article)
    similarity = (embed(query) * article_vectors(article)).sum(axis=1, keepdims=True)
    return {"score": scorer(similarity=similarity, click_rate=rates[:, None])["click"][:, 0]}


rank.trace(af.Spec(["n"], "string"), af.Spec(["n"], "int64"))
