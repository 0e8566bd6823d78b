"""The whole pipeline as one function: a tokenizer, MiniLM (ONNX), two lookups and a scorer (SavedModel)."""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from kernels import USUAL_CLICK_RATE, article_vectors, click_rate

import asyncflow as af

MODEL = "Xenova/all-MiniLM-L6-v2"
tokenizer = af.Tokenizer(hf_hub_download(MODEL, "tokenizer.json"), max_length=256)
encoder = af.load(hf_hub_download(MODEL, "onnx/model.onnx"))["main"]
scorer = af.load(Path(__file__).parent / "scorer")["serving_default"]


def pooled(**tokens):
    mask = tokens["attention_mask"][:, :, None].astype(np.float32)
    total = (encoder(**tokens)["last_hidden_state"] * mask).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


@af.function
def embed(texts):
    return tokenizer.map(pooled, texts)


@af.function
def rank(query, article):
    """One row for each pair. Both lookups are in flight while MiniLM encodes."""
    rates = af.map(lambda one: af.recover(click_rate(one), USUAL_CLICK_RATE), article)
    similarity = (embed(query) * article_vectors(article)).sum(axis=1, keepdims=True)
    return {"score": scorer(similarity=similarity, click_rate=rates[:, None])["click"][:, 0]}


rank.trace(af.Spec(["n"], "string"), af.Spec(["n"], "int64"))
