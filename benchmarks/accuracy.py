"""What each precision costs in accuracy, on real text: `python -m benchmarks.accuracy [MODEL ...]`.

The text is the language reference that comes with Python. Exits with 1 if a figure misses its target.
"""

import argparse
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download

import asyncflow as af
from benchmarks import cpu_models as models
from benchmarks.cpu import add_model_options, model_file

PRECISIONS = "bfloat16", "int8", "int4"
LEAST_COSINES = {"bfloat16": 0.999, "int8": 0.99}
MOST_INT8_PERPLEXITY = 1.03
SENTENCES, WINDOWS, WINDOW_TOKENS = 200, 4, 512


def prose() -> list[str]:
    """The distinct paragraphs that aren't code, tables or grammar."""
    paragraphs = (each for name in sorted(topics) for each in topics[name].split("\n\n"))
    return [
        *dict.fromkeys(" ".join(each.split()) for each in paragraphs if re.match(r"[A-Z][^|]{200,}$", each))
    ]


def token_ids(model: str, texts: list[str]) -> list[np.ndarray]:
    tokenizer = af.Tokenizer(hf_hub_download(model, "tokenizer.json"), max_length=2**16)
    return [tokenizer.encode([text])["input_ids"] for text in texts]


def embeddings(path: Path, precision: str | None, rows: list[np.ndarray]) -> np.ndarray:
    """The mean of each sentence's states, at a length of 1."""
    function = af.load(path, precision=precision)["main"]
    states = (function(input_ids=x, attention_mask=np.ones_like(x), token_type_ids=0 * x) for x in rows)
    means = np.array([next(iter(each.values()))[0].mean(0) for each in states])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def report_cosines(title: str, path: Path, least: dict[str, float]) -> bool:
    sentences = [each for paragraph in prose() for each in re.split(r"(?<=\.) (?=[A-Z])", paragraph)]
    rows = token_ids("Xenova/all-MiniLM-L6-v2", sentences[:: len(sentences) // SENTENCES][:SENTENCES])
    exact = embeddings(path, None, rows)
    cosines = {name: (embeddings(path, name, rows) * exact).sum(1) for name in PRECISIONS}
    cells = (f"{each.mean():.5f}, {each.min():.5f}" for each in cosines.values())
    print(f"| {title}: cosine with the exact embedding (mean, least) | 1 | {' | '.join(cells)} |", flush=True)
    return all(cosines[name].min() >= bound for name, bound in least.items())


def perplexity(path: Path, precision: str | None, windows: list[np.ndarray]) -> float:
    function, losses = af.load(path, precision=precision)["main"], []
    for ids in windows:
        logits = function(**models.decoder_feeds(ids[None, :-1], 0))["logits"][0]
        logits -= logits.max(1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[1:]])
    return float(np.exp(np.mean(losses)))


def report_perplexities(options: argparse.Namespace) -> bool:
    ((ids,),) = token_ids("HuggingFaceTB/SmolLM2-135M-Instruct", ["\n\n".join(prose())])
    windows = [part[: WINDOW_TOKENS + 1] for part in np.array_split(ids, WINDOWS)]
    found = {name: perplexity(model_file("smollm2", options), name, windows) for name in (None, *PRECISIONS)}
    plain = perplexity(model_file("smollm2_4bit", options), None, windows)
    cells = [f"{each:.2f} ({each / found[None] - 1:+.1%})" for each in (*found.values(), plain)]
    print(f"| SmolLM2-135M: perplexity | {found[None]:.2f} | {' | '.join(cells[1:-1])} |")
    print(f"\nWith plain rounding to 4 bits in blocks of 32, by ONNX Runtime's tool: {cells[-1]}")
    return found["int8"] <= MOST_INT8_PERPLEXITY * found[None] and found["int4"] <= plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", default=["minilm", "bert", "smollm2"])
    add_model_options(parser)
    options = parser.parse_args()
    reports = {
        "minilm": lambda: report_cosines("MiniLM", model_file(models.minilm, options), LEAST_COSINES),
        "bert": lambda: report_cosines("BERT-base", model_file("bert", options), {}),
        "smollm2": lambda: report_perplexities(options),
    }
    print(f"| Measure | Exact | {' | '.join(PRECISIONS)} |\n|---|--:|--:|--:|--:|")
    met = [reports[name]() for name in options.names]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
