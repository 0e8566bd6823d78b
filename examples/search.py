"""Ranks help articles for a query: SQLite is read on a thread while MiniLM encodes the query.

    python examples/search.py "my card was charged twice"

The first run downloads the model (90 MB) from Hugging Face.
"""

import sqlite3
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import asyncflow as af

MODEL = "Xenova/all-MiniLM-L6-v2"
ARTICLES = [
    "Refunds for duplicate payments reach your bank within five days.",
    "To reset a forgotten password, choose 'Trouble signing in' on the login page.",
    "Parcels usually arrive two working days after they leave the warehouse.",
    "You can change the delivery address until the order has been packed.",
    "Invoices for past months are under Billing in your account settings.",
    "Shoes that don't fit can be exchanged for another size free of charge.",
    "Two-factor authentication protects your account with a code from your phone.",
    "Closing your account deletes your personal data after thirty days.",
]

encoder = af.load(hf_hub_download(MODEL, "onnx/model.onnx"))["main"]
tokenizer = af.Tokenizer(hf_hub_download(MODEL, "tokenizer.json"), max_length=256)


def pooled(**tokens):
    mask = tokens["attention_mask"][:, :, None].astype(np.float32)
    total = (encoder(**tokens)["last_hidden_state"] * mask).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


@contextmanager
def articles():
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.execute("create table articles (id integer primary key, vector blob)")
    vectors = af.function(lambda texts: tokenizer.map(pooled, texts))(np.array(ARTICLES))
    database.executemany("insert into articles values (?, ?)", enumerate(map(bytes, vectors)))
    yield database
    database.close()


@af.op(returns=lambda ids: af.Spec([ids.shape[0], 384], "float32"), needs=articles, blocking=True)
def article_vectors(database, ids):
    found = [database.execute("select vector from articles where id = ?", [i]) for i in ids.tolist()]
    return np.array([np.frombuffer(each.fetchone()[0], np.float32) for each in found])


@af.function
def rank(query, candidates):
    vectors = article_vectors(candidates)  # Neither of these two lines needs the other, so they overlap.
    wanted = tokenizer.map(pooled, query)[0]
    return vectors @ wanted


def main(query: str, file: Path) -> None:
    af.save(file, {"rank": rank.trace(af.Spec([], "string"), af.Spec(["n"], "int64"))})
    loaded = af.load(file)["rank"]
    print(f"Saved and loaded {file.name} ({file.stat().st_size / 1e6:.0f} MB): {loaded}\n")

    loaded(query, np.arange(len(ARTICLES)))  # The first call compiles, and opens the database.
    with af.profile() as profile:
        scores = loaded(query, np.arange(len(ARTICLES)))
    print(f"Query: {query}")
    for at in np.argsort(-scores):
        print(f"  {scores[at]:6.3f}  {ARTICLES[at]}")
    print(f"\n{profile.summary()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(" ".join(sys.argv[1:]) or "my card was charged twice", Path(scratch, "search.afb"))
