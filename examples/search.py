"""Ranks help articles for a query: SQLite is read on a thread while MiniLM encodes the query.

    python examples/search.py "my card was charged twice"

The first run downloads the model (90 MB) from Hugging Face.
"""

import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import asyncflow as af

MODEL = "Xenova/all-MiniLM-L6-v2"
WIDTH = 384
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
tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def tokenize(sentences: list[str]) -> tuple[np.ndarray, np.ndarray]:
    rows = [tokenizer.encode(sentence, padding=None).ids for sentence in sentences]
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for at, row in enumerate(rows):
        ids[at, : len(row)] = row
    return ids, (ids != 0).astype(np.int64)


@af.function
def embed(ids, mask):
    tokens = encoder(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))[
        "last_hidden_state"
    ]
    total = (tokens * mask[:, :, None].astype(np.float32)).sum(axis=1)
    return total / np.sqrt((total * total).sum(axis=1, keepdims=True))


def main(query: str, folder: Path) -> None:
    with closing(sqlite3.connect(folder / "articles.db")) as database, database:
        database.execute("create table articles (id integer primary key, vector blob)")
        database.executemany(
            "insert into articles values (?, ?)", enumerate(map(bytes, embed(*tokenize(ARTICLES))))
        )

    @af.op(returns=lambda ids: af.Spec([ids.shape[0], WIDTH], "float32"), blocking=True, per_row=True)
    def article_vectors(ids):
        with closing(sqlite3.connect(folder / "articles.db")) as database:
            rows = [
                database.execute("select vector from articles where id = ?", [i]).fetchone()
                for i in ids.tolist()
            ]
        return np.frombuffer(b"".join(vector for (vector,) in rows), np.float32).reshape(-1, WIDTH)

    @af.function
    def rank(candidates, ids, mask):
        vectors = article_vectors(candidates)  # Neither of these two lines needs the other, so they overlap.
        wanted = embed(ids, mask)[0]
        return {"score": vectors @ wanted}

    tokens = af.Spec([1, "length"], "int64")
    af.save(folder / "search.afb", {"rank": rank.trace(af.Spec(["n"], "int64"), tokens, tokens)})
    loaded = af.load(folder / "search.afb")["rank"]
    print(f"Saved and loaded search.afb ({(folder / 'search.afb').stat().st_size / 1e6:.0f} MB): {loaded}\n")

    arguments = np.arange(len(ARTICLES)), *tokenize([query])
    loaded(*arguments)  # The first call compiles.
    with af.profile() as profile:
        scores = loaded(*arguments)["score"]
    print(f"Query: {query}")
    for at in np.argsort(-scores):
        print(f"  {scores[at]:6.3f}  {ARTICLES[at]}")
    print(f"\n{profile.summary()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(" ".join(sys.argv[1:]) or "my card was charged twice", Path(scratch))
