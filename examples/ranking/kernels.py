"""The Python that `rank.afb` calls by name. The daemon and the batch runner load it with `--ops`."""

import os

import numpy as np
from stores import open_store

import asyncflow as af

USUAL_CLICK_RATE = 0.1


def vector_store():
    return open_store(os.environ["VECTOR_STORE"])


def click_store():
    return open_store(os.environ["CLICK_STORE"])


@af.op(returns=lambda x: af.Spec([*x.shape, 384], "float32"), needs=vector_store, blocking=True, per_row=True)
def article_vectors(store, ids):
    vectors = store.mget(ids.tolist())
    if None in vectors:
        raise KeyError(f"there is no article {ids[vectors.index(None)]}")
    return np.frombuffer(b"".join(vectors), np.float32).reshape(-1, 384)


@af.op(returns=af.Spec([], "float32"), needs=click_store, blocking=True, timeout=1)
def click_rate(store, article):
    (rate,) = store.mget([int(article)])
    return np.float32(rate or USUAL_CLICK_RATE)  # A new article has none.
