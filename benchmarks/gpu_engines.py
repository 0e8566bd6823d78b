"""What `benchmarks.gpu` times, for each engine. Every call ends only when the device has finished.

MiniLM has the published architecture with seeded random weights, which take the same time and need no
download. Products are true float32 on every engine.
"""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

LAYERS, WIDTH, HEADS, INNER, WORDS, POSITIONS = 6, 384, 12, 1536, 30522, 512
# Of a large result, only every so-many-th element is compared.
SAMPLE_STEP = 1021

Weights = dict[str, Any]


def minilm_weights() -> Weights:
    rng = np.random.default_rng(0)
    shapes = {"words": (WORDS, WIDTH), "positions": (POSITIONS, WIDTH), "scale": (WIDTH,), "shift": (WIDTH,)}
    for layer in range(LAYERS):
        sizes = {**dict.fromkeys("qkvo", (WIDTH, WIDTH)), "up": (WIDTH, INNER), "down": (INNER, WIDTH)}
        shapes |= {f"{layer}{name}": shape for name, shape in sizes.items()}
        shapes |= {f"{layer}{name}_bias": shape[1:] for name, shape in sizes.items()}
        shapes |= {f"{layer}{part}{name}": (WIDTH,) for part in "ab" for name in ("scale", "shift")}
    return {
        name: rng.standard_normal(shape, np.float32) / 20 + ("scale" in name)
        for name, shape in shapes.items()
    }


def encoder(w: Weights, ids: Any, mask: Any, norm: Any, attend: Any, gelu: Any, linear: Any) -> Any:
    """The sentences' embeddings, given an engine's best way to do each step."""
    x = norm(w["words"][ids] + w["positions"][: ids.shape[1]], w["scale"], w["shift"])
    bias = ((mask - 1) * 1e4)[:, None, None, :]
    for n in range(LAYERS):
        parts = (linear(x, w[f"{n}{name}"], w[f"{n}{name}_bias"]) for name in "qkv")
        heads = [part.reshape(*ids.shape, HEADS, WIDTH // HEADS).swapaxes(1, 2) for part in parts]
        mixed = attend(*heads, bias).swapaxes(1, 2).reshape(x.shape)
        x = norm(x + linear(mixed, w[f"{n}o"], w[f"{n}o_bias"]), w[f"{n}ascale"], w[f"{n}ashift"])
        inner = gelu(linear(x, w[f"{n}up"], w[f"{n}up_bias"]))
        x = norm(x + linear(inner, w[f"{n}down"], w[f"{n}down_bias"]), w[f"{n}bscale"], w[f"{n}bshift"])
    return (x * mask[:, :, None]).sum(1) / mask.sum(1)[:, None]


def steps_in(xp: Any, erf: Any) -> tuple[Any, ...]:
    """The encoder's steps in NumPy's terms."""

    def norm(x: Any, scale: Any, shift: Any) -> Any:
        centred = x - x.mean(-1, keepdims=True)
        return centred / xp.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-12) * scale + shift

    def attend(q: Any, k: Any, v: Any, bias: Any) -> Any:
        scores = q @ k.swapaxes(2, 3) / math.sqrt(WIDTH // HEADS) + bias
        powers = xp.exp(scores - scores.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True) @ v

    def linear(x: Any, weights: Any, bias: Any) -> Any:
        return (x.reshape(-1, weights.shape[0]) @ weights + bias).reshape(*x.shape[:-1], weights.shape[1])

    return norm, attend, lambda x: x * 0.5 * (1 + erf(x / math.sqrt(2))), linear


def elementwise(xp: Any, x: Any) -> Any:
    y = x * 1.5 + 0.25
    return xp.where(y > 0, y, y * 0.1) * (x * x + 1) - xp.abs(x)


class Sample:
    def __init__(self, array: Any, to_host: Callable[[Any], Any]) -> None:
        self.array, self.to_host = array, to_host

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.asarray(self.to_host(self.array))[::SAMPLE_STEP].copy()


def minilm(engine: str, device: str, batch: int, length: int) -> Callable[[], Any]:
    """From token ids on the host to embeddings on the host."""
    weights, ids = minilm_weights(), np.random.default_rng(1).integers(1000, 30000, (batch, length))
    mask = np.ones((batch, length), np.float32)
    if engine == "asyncflow":
        import asyncflow as af
        from asyncflow.ops import erf

        def embed(ids: Any, mask: Any) -> Any:
            constants = {name: af.constant(array) for name, array in weights.items()}
            return encoder(constants, ids, mask, *steps_in(np, erf))

        compiled = af.function(embed, device=device)
        return lambda: compiled(ids, mask)
    if engine == "torch":
        import torch
        from torch.nn import functional

        torch.set_grad_enabled(False)
        own = {name: torch.from_numpy(array).to(device) for name, array in weights.items()}
        steps = (
            lambda x, scale, shift: functional.layer_norm(x, (WIDTH,), scale, shift, 1e-12),
            functional.scaled_dot_product_attention,
            functional.gelu,
            lambda x, weights, bias: functional.linear(x, weights.T, bias),
        )
        return lambda: (
            encoder(own, *(torch.from_numpy(x).to(device) for x in (ids, mask)), *steps).cpu().numpy()
        )
    if engine == "cupy":
        import cupy
        from cupyx.scipy import special

        own, steps = (
            {name: cupy.asarray(array) for name, array in weights.items()},
            steps_in(cupy, special.erf),
        )
        return lambda: encoder(own, cupy.asarray(ids), cupy.asarray(mask), *steps).get()
    jax = _jax()
    own = jax.device_put(weights)
    jitted = jax.jit(lambda w, ids, mask: encoder(w, ids, mask, *steps_in(jax.numpy, jax.lax.erf)))
    return lambda: np.asarray(jitted(own, ids, mask))


def pipeline(engine: str, device: str, count: int) -> Callable[[], Any]:
    """From an array on the device to another there. The engine `copy` only copies it."""
    data = np.resize(np.random.default_rng(0).standard_normal(2**20 + 7, np.float32), count)
    if engine == "asyncflow":
        import asyncflow as af

        x = af.function(lambda x: x, device=device, keep_on_device=True)(data)
        compiled = af.function(lambda x: elementwise(np, x), device=device, keep_on_device=True)
        return lambda: Sample(compiled(x), np.asarray)
    if engine == "torch":
        import torch

        x = torch.from_numpy(data).to(device)
        finish = torch.get_device_module(x.device).synchronize
        return lambda: (Sample(elementwise(torch, x), torch.Tensor.cpu), finish())[0]
    if engine in ("cupy", "copy"):
        import cupy

        x, finish = cupy.asarray(data), cupy.cuda.Device().synchronize
        if engine == "cupy":
            return lambda: (Sample(elementwise(cupy, x), cupy.asnumpy), finish())[0]
        y = cupy.empty_like(x)
        return lambda: (y.data.copy_from_device_async(x.data, x.nbytes), finish(), Sample(y, cupy.asnumpy))[2]
    jax = _jax()
    x, jitted = jax.device_put(data), jax.jit(lambda x: elementwise(jax.numpy, x))
    return lambda: Sample(jitted(x).block_until_ready(), np.asarray)


def _jax() -> Any:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The other engines need memory too.
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    return jax
