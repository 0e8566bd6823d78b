"""Transformers exported from JAX, against `jax.jit`: `python -m benchmarks.jax_import`.

Each is exported once, with a symbolic batch and length. JAX compiles for each shape. Both use every core that
the process may run on, as JAX has no other setting.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import Job, compare, duration

VOCABULARY, MAX_LENGTH = 8000, 256


class Model(NamedTuple):
    layers: int
    width: int
    heads: int
    is_causal: bool
    shapes: tuple[tuple[int, int], ...]


MODELS = {
    "Encoder": Model(6, 384, 12, False, ((1, 16), (1, 128), (8, 128))),
    "Decoder": Model(4, 512, 8, True, ((1, 256),)),
    "Small encoder": Model(2, 64, 4, False, ((1, 16), (32, 32))),
}


def _weights(model: Model) -> dict[str, Any]:
    random, width, head = np.random.default_rng(0), model.width, (model.heads, model.width // model.heads)

    def dense(inputs: tuple[int, ...], outputs: tuple[int, ...]) -> tuple[Any, Any]:
        kernel = random.standard_normal((*inputs, *outputs), np.float32) / np.prod(inputs).item() ** 0.5
        return kernel, 0.1 * random.standard_normal(outputs, np.float32)

    def layer() -> dict[str, Any]:
        return {
            **{name: dense((width,), head) for name in ("query", "key", "value")},
            "mix": dense(head, (width,)),
            "up": dense((width,), (4 * width,)),
            "down": dense((4 * width,), (width,)),
            "norms": 1 + 0.1 * random.standard_normal((2, 2, width), np.float32),
        }

    tables = [random.standard_normal((rows, width), np.float32) for rows in (VOCABULARY, MAX_LENGTH)]
    return {"words": tables[0], "places": tables[1], "layers": [layer() for _ in range(model.layers)]}


def _forward(model: Model, weights: dict[str, Any], tokens: Any) -> Any:
    """As Flax's layers compute it. Token 0 is padding."""
    import jax
    import jax.numpy as jnp

    def dense(x: Any, kernel: Any, bias: Any) -> Any:
        return jnp.tensordot(x, kernel, kernel.ndim - bias.ndim) + bias

    places = jnp.arange(tokens.shape[1])
    x = jnp.take(weights["words"], tokens, 0) + jnp.take(weights["places"], places, 0)
    mask = places[:, None] >= places if model.is_causal else (tokens > 0)[:, None, None]
    for layer in weights["layers"]:
        y = jax.nn.standardize(x) * layer["norms"][0, 0] + layer["norms"][0, 1]
        query, key, value = (dense(y, *layer[name]) for name in ("query", "key", "value"))
        scores = jnp.einsum("bqhd,bkhd->bhqk", query / query.shape[-1] ** 0.5, key)
        shares = jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(scores.dtype).min))
        x += dense(jnp.einsum("bhqk,bkhd->bqhd", shares, value), *layer["mix"])
        y = jax.nn.standardize(x) * layer["norms"][1, 0] + layer["norms"][1, 1]
        x += dense(jax.nn.gelu(dense(y, *layer["up"]), approximate=model.is_causal), *layer["down"])
    return x


def _tokens(shape: list[int]) -> Any:
    return np.random.default_rng(0).integers(1, VOCABULARY, shape, np.int32)


def export(name: str, path: Path) -> None:
    import jax

    import asyncflow as af

    function = jax.jit(partial(_forward, MODELS[name], _weights(MODELS[name])))
    exported = jax.export.export(function)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t"), np.int32))
    path.with_suffix(".mlir").write_bytes(exported.mlir_module_serialized)
    af.save(path, af.load(path.with_suffix(".mlir")))


def asyncflow(path: str, shape: list[int]) -> Callable[[], Any]:
    import asyncflow as af

    return partial(af.load(path)["main"], _tokens(shape))


def jax_jit(name: str, shape: list[int], weights_are_constants: bool) -> Callable[[], Any]:
    import jax

    forward, weights, tokens = partial(_forward, MODELS[name]), _weights(MODELS[name]), _tokens(shape)
    function = jax.jit(partial(forward, weights) if weights_are_constants else forward)
    arguments = jax.device_put([tokens] if weights_are_constants else [weights, tokens])
    return lambda: function(*arguments).block_until_ready()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"some of {list(MODELS)}")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print("| Model | Tokens | asyncflow | `jax.jit` | With constant weights | Ratio | Difference |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models or MODELS:
            export(name, path := Path(folder, "model.afb"))
            for shape in MODELS[name].shapes:
                jobs = {
                    "asyncflow": Job("benchmarks.jax_import:asyncflow", (str(path), shape)),
                    "jax": Job("benchmarks.jax_import:jax_jit", (name, shape, False)),
                    "jax, constants": Job("benchmarks.jax_import:jax_jit", (name, shape, True)),
                }
                ours, *theirs = compare(jobs, "jax", 1e-4, options.rounds).values()
                times = " | ".join(duration(timing.median) for timing in (ours, *theirs))
                ratio = ours.median / min(timing.median for timing in theirs)
                print(
                    f"| {name} | {shape[0]}×{shape[1]} | {times} | {ratio:.2f} | {ours.error:.0e} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
