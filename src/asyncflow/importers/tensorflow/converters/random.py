"""Random numbers, from the same generator and by the same formulas as TensorFlow's CPU kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.folding import untraced
from asyncflow.importers.common.operands import cast, integer, product, vector
from asyncflow.importers.common.random_bits import Stream
from asyncflow.importers.tensorflow.conversion import Conversion
from asyncflow.importers.tensorflow.model import Node, Tensor
from asyncflow.importers.tensorflow.operands import checked, integers, like, with_rank
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.importers.tensorflow.resources import Variable
from asyncflow.ir import INT64, DType, TensorType
from asyncflow.ir.dtypes import FLOAT32, FLOAT64, UINT64
from asyncflow.ops.maths.random_bits import entropy

_PHILOX, _AUTOMATIC = 1, 3
_SEED_MIXING_KEY = 0x02461E29_3EC8F720
# A stateful op sets aside this many steps of the counter for each number that it draws.
_STEPS_PER_NUMBER = 256
_MANTISSA_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}


def uniform(stream: Stream, count: Any, dtype: DType) -> Tensor:
    """Random bits as the mantissa of a number in [1, 2), less one."""
    words, one = stream.words(count, dtype, high_first=True), np.ones((), dtype)
    bits = words & like(2 ** _MANTISSA_BITS[dtype.name] - 1, words) | one.view(words.dtype)
    return ops.bitcast(bits, dtype=dtype) - one


def normal(stream: Stream, count: Any, dtype: DType) -> Tensor:
    """The Box-Muller transform."""
    half = (count + 1) // 2
    pairs = ops.reshape(uniform(stream, 2 * half, FLOAT64 if dtype == FLOAT64 else FLOAT32), half, 2)
    radius = np.sqrt(-2 * np.log(np.maximum(pairs[:, :1], 1e-7)))
    angle = 2 * math.pi * pairs[:, 1:]
    both = ops.concatenate(np.sin(angle) * radius, np.cos(angle) * radius, axis=1)
    return cast(ops.slice_axis(ops.reshape(both, -1), 0, count, axis=0, step=1), dtype)


def any_integer(stream: Stream, count: Any, dtype: DType) -> Tensor:
    return cast(stream.words(count, dtype), dtype)


def _between(stream: Stream, sizes: list[Any], low: Tensor, high: Tensor) -> Tensor:
    words = stream.words(product(sizes), low.dtype)
    span = cast(checked(high, low < high, "minval must be less than maxval") - low, words.dtype)
    return ops.reshape(low + cast(words % span, low.dtype), *sizes)


def _sampled(stream: Stream, logits: Tensor, count: Any, dtype: DType) -> Tensor:
    logits = cast(with_rank(logits, 2), FLOAT64)
    logits = np.where(np.isfinite(logits), logits, -np.inf)
    totals = ops.cumsum(np.exp(logits - np.max(logits, axis=1, keepdims=True)), axis=1)
    rows = logits.shape[0]
    targets = ops.reshape(uniform(stream, rows * count, FLOAT64), rows, count) * totals[:, -1:]
    return cast(np.sum(totals[:, None, :] <= targets[:, :, None], axis=2), dtype)


def _of_seed(seed: Tensor) -> Stream:
    first, second = (cast(part, UINT64) for part in integers(seed, 2))
    mixed = Stream(np.array(_SEED_MIXING_KEY, UINT64), first, second).words(2, UINT64)
    return Stream(ops.take(mixed, 0, axis=0), np.array(0, UINT64), ops.take(mixed, 1, axis=0))


def _of_key(key: Tensor, counter: Tensor, algorithm: Tensor) -> Stream:
    key = checked(
        key, (algorithm == _PHILOX) | (algorithm == _AUTOMATIC), "only the Philox generator is supported"
    )
    key, counter = with_rank(key, 1), with_rank(counter, 1)
    return Stream(ops.take(key, 0, axis=0), ops.take(counter, 0, axis=0), ops.take(counter, 1, axis=0))


def _of_node(node: Node, conversion: Conversion, count: Any) -> Stream:
    """A stateful op's counter is a variable. Without a seed it needs none, as each call gets a new key."""
    seeds = [node.attributes.get(name, 0) for name in ("seed", "seed2")]
    if not any(seeds):
        key, high = (cast(word, UINT64) for word in integers(entropy(), 2))
        return Stream(key, np.array(0, UINT64), high)
    if node not in conversion.handles:
        conversion.handles[node] = fresh = Variable(f"{node.name}/counter", TensorType((), UINT64), False)
        with untraced():
            fresh.write(np.array(0, UINT64))
    counter = conversion.handles[node]
    assert isinstance(counter, Variable)
    key, high = np.array(seeds, INT64).astype(UINT64)
    steps = cast(count * _STEPS_PER_NUMBER, UINT64)
    return Stream(np.array(key), counter.write(steps, "add") - steps, np.array(high))


def _define_distribution(name: str, draw: Callable[[Stream, Any, DType], Tensor], default: DType) -> None:
    def shaped(stream: Stream, shape: Tensor, dtype: DType) -> Tensor:
        sizes = integers(shape)
        return ops.reshape(draw(stream, product(sizes), dtype), *sizes)

    @converts(f"StatelessRandom{name}")
    def from_seed(shape: Tensor, seed: Tensor, *, dtype: DType = default) -> Tensor:
        return shaped(_of_seed(seed), shape, dtype)

    @converts(f"StatelessRandom{name}V2")
    def from_key(
        shape: Tensor, key: Tensor, counter: Tensor, algorithm: Tensor, *, dtype: DType = default
    ) -> Tensor:
        return shaped(_of_key(key, counter, algorithm), shape, dtype)


_define_distribution("Uniform", uniform, FLOAT32)
_define_distribution("Normal", normal, FLOAT32)
_define_distribution("UniformFullInt", any_integer, UINT64)


@converts("RandomUniform", "RandomStandardNormal")
def stateful(shape: Tensor, *, dtype: DType, node: Node, conversion: Conversion) -> Tensor:
    sizes, draw = integers(shape), uniform if node.op == "RandomUniform" else normal
    return ops.reshape(draw(_of_node(node, conversion, product(sizes)), product(sizes), dtype), *sizes)


@converts("RandomUniformInt")
def stateful_integers(
    shape: Tensor, low: Tensor, high: Tensor, *, node: Node, conversion: Conversion
) -> Tensor:
    sizes = integers(shape)
    return _between(_of_node(node, conversion, product(sizes)), sizes, low, high)


@converts("StatelessRandomUniformInt")
def integers_from_seed(shape: Tensor, seed: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return _between(_of_seed(seed), integers(shape), low, high)


@converts("StatelessRandomUniformIntV2")
def integers_from_key(
    shape: Tensor, key: Tensor, counter: Tensor, algorithm: Tensor, low: Tensor, high: Tensor
) -> Tensor:
    return _between(_of_key(key, counter, algorithm), integers(shape), low, high)


@converts("Multinomial")
def multinomial(
    logits: Tensor, count: Tensor, *, node: Node, conversion: Conversion, output_dtype: DType = INT64
) -> Tensor:
    logits, samples = with_rank(logits, 2), integer(count)
    reserved = logits.shape[0] * ((samples + 3) // 4 * 4) * (2 if logits.dtype == FLOAT64 else 1)
    return _sampled(_of_node(node, conversion, reserved), logits, samples, output_dtype)


@converts("StatelessMultinomial")
def multinomial_from_seed(
    logits: Tensor, count: Tensor, seed: Tensor, *, output_dtype: DType = INT64
) -> Tensor:
    return _sampled(_of_seed(seed), logits, integer(count), output_dtype)


converts("StatelessRandomGetAlg")(lambda: np.int32(_PHILOX))


@converts("StatelessRandomGetKeyCounter")
def key_and_counter(seed: Tensor) -> dict[str, Tensor]:
    stream = _of_seed(seed)
    return {"key": vector(stream[:1], UINT64), "counter": vector(stream[1:], UINT64)}


converts("StatelessRandomGetKeyCounterAlg")(lambda seed: {**key_and_counter(seed), "alg": np.int32(_PHILOX)})


@converts("RngReadAndSkip", access="write")
def read_and_skip(state: Variable, algorithm: Tensor, count: Tensor) -> Tensor:
    """tf.random.Generator's state is a counter of two words, and a key. The low word doesn't carry over."""
    steps = checked(cast(count, INT64), algorithm == _PHILOX, "only the Philox generator is supported")
    advance = vector([steps * _STEPS_PER_NUMBER, 0, 0])
    return state.write(advance, "add") - advance
