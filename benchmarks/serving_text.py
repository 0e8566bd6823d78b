"""Sentences to MiniLM's embeddings, by OpenAI's route: `python -m benchmarks.serving_text`.

32 connections each send one sentence of 3 to 200 words. The peers are FastAPI with `tokenizers` and ONNX
Runtime: "inline" and "pooled" as in `serving_peers`, and "padding", which batches whatever has queued.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np

from asyncflow.backends.cores import usable_cores
from benchmarks import cpu_models
from benchmarks.harness import REST_SECONDS
from benchmarks.serving import OURS, Result, free_port, running
from benchmarks.serving_load import burst

PATH = "/v1/embeddings"
PEER_STYLES = ("inline", "pooled", "padding")
# Our servers beside the exact one, with the least cosine that each must have with a peer's answers.
NARROW = {"bfloat16": 0.999, "int8": 0.99}
CONNECTIONS, SENTENCES, MAX_LENGTH = 32, 256, 256


def pooled(states: np.ndarray, mask: np.ndarray) -> np.ndarray:
    weights = mask[:, :, None].astype(np.float32)
    return (states * weights).sum(axis=1) / weights.sum(axis=1)


def save_function(model: Path, vocabulary: str, path: Path) -> None:
    import asyncflow as af

    network, tokenizer = af.load(model)["main"], af.Tokenizer(vocabulary, max_length=MAX_LENGTH)

    def encode(**feeds: np.ndarray) -> np.ndarray:
        return pooled(next(iter(network(**feeds).values())), feeds["attention_mask"])

    af.save(path, af.function(lambda text: tokenizer.map(encode, text)).trace(af.Spec(["n"], "string")))


def serve_peer(port: int, model: str, vocabulary: str, style: str, threads: int) -> None:
    import onnxruntime
    import tokenizers
    import uvicorn
    from fastapi import FastAPI
    from pydantic import BaseModel

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1 if style == "pooled" else threads
    session, pool = onnxruntime.InferenceSession(model, options), ThreadPoolExecutor(threads)
    settings = json.loads(Path(vocabulary).read_text()) | {"padding": None, "truncation": None}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    queued: list[tuple[str, asyncio.Future]] = []
    one_batch = asyncio.Lock()

    def embed(texts: list[str]) -> list[tuple[np.ndarray, int]]:
        rows = [each.ids for each in tokenizer.encode_batch(texts)]
        ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
        for padded, row in zip(ids, rows):
            padded[: len(row)] = row
        feeds = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}
        return list(zip(pooled(session.run(None, feeds)[0], feeds["attention_mask"]), map(len, rows)))

    async def embed_one(text: str) -> tuple[np.ndarray, int]:
        loop = asyncio.get_running_loop()
        if style == "inline":
            return embed([text])[0]
        if style == "pooled":
            return (await loop.run_in_executor(pool, embed, [text]))[0]
        queued.append((text, result := loop.create_future()))
        async with one_batch:
            if not result.done():
                batch, queued[:] = queued[:], []
                for (_, each), row in zip(
                    batch, await loop.run_in_executor(pool, embed, [t for t, _ in batch])
                ):
                    each.set_result(row)
        return result.result()

    class Request(BaseModel):
        model: str
        input: str

    app = FastAPI()

    @app.post(PATH)
    async def embeddings(request: Request) -> dict[str, Any]:
        vector, tokens = await embed_one(request.input)
        data = [{"object": "embedding", "index": 0, "embedding": vector.tolist()}]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": request.model, "usage": usage}

    uvicorn.run(app, port=port, loop="uvloop", http="httptools", log_level="warning")


def _bodies(vocabulary: str, spread: str) -> list[bytes]:
    """Each word is one token. In the "skewed" spread, every doubling of the length is as likely."""
    known = json.loads(Path(vocabulary).read_text())["model"]["vocab"]
    words = [word for word in known if word.isascii() and word.isalpha()][:5000]
    random = np.random.default_rng(1)
    lengths = (np.linspace if spread == "even" else np.geomspace)(3, 200, SENTENCES).round().astype(int)
    texts = [" ".join(random.choice(words, length)) for length in random.permutation(lengths)]
    return [json.dumps({"model": "m", "input": text}).encode() for text in texts]


def _answer(port: int, body: bytes) -> list[float]:
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", PATH, body, {"Content-Type": "application/json"})
    reply = json.load(connection.getresponse())
    connection.close()
    return [*reply["data"][0]["embedding"], reply["usage"]["total_tokens"]]


def _check(answers: dict[str, np.ndarray]) -> None:
    for style in PEER_STYLES:
        np.testing.assert_allclose(answers[OURS], answers[style], atol=1e-4)
    unit = {name: x[:, :-1] / np.linalg.norm(x[:, :-1], axis=1, keepdims=True) for name, x in answers.items()}
    for name, least in NARROW.items():
        assert (unit[name] * unit[PEER_STYLES[0]]).sum(axis=1).min() >= least, name


def main() -> None:
    from huggingface_hub import hf_hub_download

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="of each burst")
    parser.add_argument("--spread", choices=["even", "skewed"], default="even", help="of the lengths")
    options = parser.parse_args()
    vocabulary = hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    bodies, threads, ports = _bodies(vocabulary, options.spread), options.threads, {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_function(model := cpu_models.built(cpu_models.minilm, folder), vocabulary, folder / "m.afb")
        for name in (OURS, *NARROW, *PEER_STYLES):
            port = ports[name] = free_port()
            command = ["benchmarks.serving_text", json.dumps([port, str(model), vocabulary, name, threads])]
            if name not in PEER_STYLES:
                flags = f"--http-port {port} --grpc-port off --threads {threads}"
                flags += f" --precision {name}" if name in NARROW else ""
                command = ["asyncflow", "serve", str(folder / "m.afb"), *flags.split()]
            stack.enter_context(running(command, port, threads))
        _check({name: np.array([_answer(port, body) for body in bodies[:8]]) for name, port in ports.items()})
        bursts: dict[str, list[Result]] = {name: [] for name in ports}
        for name in list(ports) * options.rounds:
            time.sleep(REST_SECONDS)
            latencies, elapsed = burst(ports[name], PATH, bodies, CONNECTIONS, options.seconds)
            bursts[name].append(Result(len(latencies) / elapsed, *np.percentile(latencies, [50, 99])))
    results = {name: Result(*map(statistics.median, zip(*each))) for name, each in bursts.items()}
    plain, padding = max(results["inline"].rate, results["pooled"].rate), results["padding"].rate
    print("| Server | Requests/s | p50 | p99 | Over the faster plain peer | Over padding |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, result in results.items():
        print(f"| {name} | {result} | {result.rate / plain:.2f}× | {result.rate / padding:.2f}× |")


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("["):
        serve_peer(*json.loads(sys.argv[1]))
    else:
        main()
