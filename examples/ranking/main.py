"""Ranks help articles with one `.afb`, three ways: as a library, from the daemon and from the batch runner.

    python examples/ranking/main.py ["my card was charged twice" [PROFILE.svg]]

The first run downloads MiniLM (90 MB) from Hugging Face.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import numpy as np
from kernels import click_store, vector_store
from model import embed, rank
from picture import draw
from stores import new_store

import asyncflow as af

COMMAND = [sys.executable, "-m", "asyncflow"]
OPS = ["--ops", Path(__file__).parent / "kernels.py"]
# Each article's click rate. A new one has none.
ARTICLES = {
    "Refunds for duplicate payments reach your bank within five days.": 0.21,
    "To reset a forgotten password, choose 'Trouble signing in'.": 0.35,
    "Parcels usually arrive two working days after they leave the warehouse.": 0.18,
    "Invoices for past months are under Billing in your account settings.": None,
    "Shoes that don't fit can be exchanged for another size free of charge.": 0.04,
    "Closing your account deletes your personal data after thirty days.": 0.02,
}
IDS = list(range(len(ARTICLES)))


def from_daemon(file: Path, query: str) -> list[float]:
    command = [*COMMAND, "serve", file, *OPS, "--http-port", "0", "--grpc-port", "off"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            events = (json.loads(line) for line in daemon.stderr if line.startswith("{"))
            address = next(event["http"] for event in events if event["event"] == "listening")
            body = json.dumps({"instances": [{"query": query, "article": article} for article in IDS]})
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"{address}/v1/models/rank:predict", body.encode()) as reply:
                return json.load(reply)["predictions"]
        finally:
            daemon.terminate()
            daemon.communicate()


def from_batch_runner(file: Path, query: str) -> list[float]:
    pairs, scores = file.with_name("pairs.csv"), file.with_name("scores.jsonl")
    with pairs.open("w", newline="", encoding="utf-8") as table:
        csv.writer(table).writerows([("query", "article"), *((query, article) for article in IDS)])
    subprocess.run([*COMMAND, "batch", file, pairs, "-o", scores, *OPS], check=True, stdout=sys.stderr)
    return [json.loads(line)["score"] for line in scores.read_text().splitlines()]


def main(
    folder: Path, vectors, clicks, query: str = "my card was charged twice", picture: str | None = None
) -> None:
    vectors.mset(dict(enumerate(map(bytes, embed(np.array(list(ARTICLES)))))))
    clicks.mset({at: str(rate).encode() for at, rate in enumerate(ARTICLES.values()) if rate is not None})

    af.save(folder / "rank.afb", {"rank": rank})
    loaded = af.load(folder / "rank.afb")["rank"]
    arguments = np.array([query] * len(IDS)), np.array(IDS)
    library = loaded(*arguments)["score"]
    daemon, batch = from_daemon(folder / "rank.afb", query), from_batch_runner(folder / "rank.afb", query)
    np.testing.assert_allclose([daemon, batch], [library, library], rtol=1e-5)

    with af.profile() as profile:
        loaded(*arguments)
    with clicks.stalled():
        stalled = loaded(*arguments)["score"]

    print(f"Query: {query} ({type(clicks).__name__})\nlibrary  daemon   batch  clicks timed out")
    for at in np.argsort(-library):
        scores = " ".join(f"{column[at]:7.4f}" for column in (library, daemon, batch, stalled))
        print(f"{scores}  {list(ARTICLES)[at]}")
    if picture:
        profile.save(folder / "trace.json")
        draw(folder / "trace.json", picture)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        new_store(Path(scratch, "vectors")) as os.environ["VECTOR_STORE"],
        new_store(Path(scratch, "clicks")) as os.environ["CLICK_STORE"],
        vector_store() as vectors,
        click_store() as clicks,
    ):
        main(Path(scratch), vectors, clicks, *sys.argv[1:])
