"""What `benchmarks.serving` serves: the models, a store to look things up in, and the requests.

The daemon imports this file, and the peers share its pooling and its store.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import asyncflow as af

LOOKUP_SECONDS = 0.005
REQUESTS = 256
# With the two marks at the ends. The lengths vary, as those of real sentences do.
TOKENS = range(8, 21)

_TASTES = np.random.default_rng(0).standard_normal((1000, 384), np.float32)


async def fetch_tastes(user: np.ndarray) -> np.ndarray:
    """Stands for a store across a network, whose client is written for asyncio."""
    await asyncio.sleep(LOOKUP_SECONDS)
    return _TASTES[user]


tastes = af.op(returns=lambda user: af.Spec([user.shape[0], 384], "float32"), loop="asyncio", per_row=True)(
    fetch_tastes
)


def score(taste: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return (taste[:, : vector.shape[1]] * vector).sum(axis=1)


def encoded(run: Callable[..., np.ndarray], is_text: bool, x: np.ndarray) -> np.ndarray:
    """The MLP's outputs, or MiniLM's embedding of a sentence."""
    if not is_text:
        return run(x=x)
    return run(input_ids=x, attention_mask=np.ones_like(x), token_type_ids=np.zeros_like(x)).mean(axis=1)


def save_function(model: Path, is_text: bool, looks_up: bool, path: Path) -> None:
    network = af.load(model)["main"]

    def encode(x: np.ndarray) -> np.ndarray:
        return encoded(lambda **feeds: next(iter(network(**feeds).values())), is_text, x)

    def rank(user: np.ndarray, x: np.ndarray) -> np.ndarray:
        return score(tastes(user), encode(x))

    x = af.Spec(["n", "length"], "int64") if is_text else af.Spec(["n", 32], "float32")
    specs = [af.Spec(["n"], "int64"), x] if looks_up else [x]
    af.save(path, af.function(rank if looks_up else encode).trace(*specs))


def requests(is_text: bool, looks_up: bool) -> list[dict[str, Any]]:
    """Bodies in TF Serving's columnar form, of one row each."""
    random, bodies = np.random.default_rng(1), []
    for user in range(REQUESTS):
        if is_text:
            x = [101, *random.integers(1000, 30000, random.choice(TOKENS) - 2).tolist(), 102]
        else:
            x = random.standard_normal(32).round(6).tolist()
        bodies.append({"inputs": {"x": [x], **({"user": [user]} if looks_up else {})}})
    return bodies
