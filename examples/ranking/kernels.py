"""The Python that `rank.afb` calls by name. The daemon and the batch runner load it with `--ops`."""

import os

import numpy as np
from huggingface_hub import hf_hub_download
from stores import open_store
from tokenizers import Tokenizer

import asyncflow as af

MODEL = "Xenova/all-MiniLM-L6-v2"
WIDTH = 384
# A fixed length, so that a row's tokens don't depend on the other rows.
TOKENS = 24

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


@af.op(returns=lambda texts: af.Spec([texts.shape[0], TOKENS], "int64"), per_row=True)
def tokenize(texts):
    rows = np.zeros((len(texts), TOKENS), np.int64)
    for row, text in zip(rows, texts):
        ids = tokenizer.encode(text.decode(), padding=None).ids[:TOKENS]
        row[: len(ids)] = ids
    return rows


@af.op(returns=lambda articles: af.Spec([articles.shape[0], WIDTH], "float32"), blocking=True, per_row=True)
def article_vectors(articles):
    vectors = open_store(os.environ["VECTOR_STORE"]).get(articles.tolist())
    if None in vectors:
        raise KeyError(f"there is no article {articles[vectors.index(None)]}")
    return np.frombuffer(b"".join(vectors), np.float32).reshape(-1, WIDTH)


@af.op(returns=af.Spec([], "float32"), blocking=True, timeout=1)
def click_rate(article):
    (rate,) = open_store(os.environ["CLICK_STORE"]).get([int(article)])
    if rate is None:
        raise KeyError(f"article {article} has no clicks yet")
    return np.float32(rate)
