"""Chats with SmolLM2: an ordinary `while` loop, saved with its weights and tokenizer, streams over HTTP.

    python examples/generate.py "Why is the sky blue?" [--precision int8]

The first run downloads the model (270 MB) from Hugging Face, and converts it with PyTorch, which takes a few
minutes. That leaves one file in `--folder`, and later runs need nothing else.
"""

import argparse
import json
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

import asyncflow as af

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BEFORE = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n"
)
AFTER = "<|im_end|>\n<|im_start|>assistant\n"


def chat(step, tokenizer, empty_cache, end_id, precision=None):
    """`step(ids, cache)` gives the logits for the next token, and the cache with those ids added."""

    @af.function(precision=precision)
    def generate(text_input, max_tokens=200):
        ids = tokenizer.encode(BEFORE + text_input + AFTER)["input_ids"]
        cache, tokens, sent = empty_cache, np.zeros(0, np.int64), 0
        while len(tokens) < max_tokens:
            logits, cache = step(ids, cache)
            ids = logits.argmax(axis=-1)
            if ids[0, 0] == end_id:
                break
            tokens = np.concatenate([tokens, ids[0]])
            text = tokenizer.decode(tokens[sent:])
            # A token may end in the middle of a character, which then waits for the next.
            if not np.strings.endswith(text, "\ufffd"):
                af.emit({"text_output": text})
                sent = len(tokens)
        if sent < len(tokens):
            af.emit({"text_output": tokenizer.decode(tokens[sent:])})
        return {"text_output": tokenizer.decode(tokens), "tokens": tokens}

    return generate.trace(af.Spec([], "string"))


def converted(model):
    """A Transformers model as a `step`, and its empty cache."""
    import torch
    from transformers import DynamicCache

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids, past):
            cache = DynamicCache()
            for layer, (keys, values) in enumerate(past):
                cache.update(keys, values, layer)
            logits = self.model(ids, past_key_values=cache, logits_to_keep=1).logits
            return logits, [(layer.keys, layer.values) for layer in cache.layers]

    heads, size, layers = (
        model.config.num_key_value_heads,
        model.config.head_dim,
        model.config.num_hidden_layers,
    )
    past = af.Spec([1, heads, "past", size], "float32")
    step = af.from_torch(Step(), af.Spec([1, "new"], "int64"), ((past, past),) * layers)
    return step, ((np.zeros((1, heads, 0, size), np.float32),) * 2,) * layers


def build(file: Path, precision: str | None = None) -> None:
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    step, empty_cache = converted(model)
    tokenizer = af.Tokenizer(hf_hub_download(MODEL, "tokenizer.json"))
    file.parent.mkdir(parents=True, exist_ok=True)
    af.save(file, {"generate": chat(step, tokenizer, empty_cache, model.config.eos_token_id, precision)})


@contextmanager
def served(file: Path):
    """Runs `asyncflow serve`, and gives a connection to it."""
    command = [sys.executable, "-m", "asyncflow", "serve", file, "--http-port", "0", "--grpc-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                if '"listening"' in line:
                    yield HTTPConnection(json.loads(line)["http"].removeprefix("http://"))
                    return
                sys.stderr.write(line)
            raise SystemExit("the server didn't start")
        finally:
            server.terminate()


def ask(connection: HTTPConnection, model: str, question: str, max_tokens: int):
    """The answer, piece by piece as it is made."""
    body = json.dumps({"text_input": question, "parameters": {"max_tokens": max_tokens}})
    connection.request("POST", f"/v2/models/{model}/generate_stream", body)
    for line in filter(bytes.strip, connection.getresponse()):
        event = json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            raise SystemExit(event["error"])
        yield event["text_output"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--precision", choices=["bfloat16", "int8", "int4"])
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache" / "asyncflow-examples")
    options = parser.parse_args()
    saved = options.folder / f"smollm2-{options.precision or 'float32'}.afb"
    if not saved.exists():
        build(saved, options.precision)
    with served(saved) as client:
        for piece in ask(client, saved.stem, options.question, options.max_tokens):
            print(piece, end="", flush=True)
        print()
