"""`af.random`: numbers that follow from a seed alone, and so are the same traced or not, and after a load.

A seed is an integer or an array of them, and may be traced. Element `i` of a draw is the SplitMix64 hash of
the seed and `i`, so a draw is elementwise arithmetic. It is not fit for secrets.
"""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import as_strong, as_tuple, astype, check, product
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.tracer import snapshot
from asyncflow.ir import INT64
from asyncflow.ir.dtypes import as_dtype, is_float

__all__ = ["categorical", "integers", "normal", "permutation", "split", "uniform"]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Each kind of draw has a stream of its own, so that two from one seed are independent.
_SPLIT, _UNIFORM, _RADIUS, _ANGLE, _INTEGERS, _PERMUTATION, _CATEGORICAL = range(7)


def _mixed(bits: Any) -> Any:
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def _bits(seed: Any, stream: int, shape: Any) -> Any:
    words, sizes = as_strong(seed), as_tuple(shape)
    if words.dtype.kind not in "iu":
        raise trace_error(f"a seed is an integer or an array of them, not {words.dtype}")
    with np.errstate(over="ignore"):
        key = np.uint64(stream)
        for word in astype(words, np.uint64).reshape(-1):
            key = _mixed((key + 1) * _GOLDEN + word)
        counters = astype(ops.reshape(ops.iota(product(sizes)), *sizes), np.uint64)
        return _mixed(key + (counters + 1) * _GOLDEN)


def _fractions(seed: Any, stream: int, shape: Any, dtype: Any) -> Any:
    """In [0, 1), with as many random bits as the dtype holds exactly."""
    dtype = as_dtype(dtype)
    if not is_float(dtype):
        raise trace_error(f"expected a float dtype, not {dtype}")
    digits = {8: 53, 4: 24}.get(dtype.itemsize, 11 if dtype == np.float16 else 8)
    whole = astype(_bits(seed, stream, shape) >> (64 - digits), INT64)
    return astype(astype(whole, np.float64) * 2.0**-digits, dtype)


def split(seed: Any, count: Any = 2) -> Any:
    """A vector of `count` seeds, independent of `seed` and of each other."""
    return astype(_bits(seed, _SPLIT, count) >> 1, INT64)


def uniform(seed: Any, shape: Any = (), low: Any = 0.0, high: Any = 1.0, dtype: Any = np.float64) -> Any:
    """Evenly spread from `low` up to `high`."""
    low, high = astype(low, dtype), astype(high, dtype)
    return low + (high - low) * _fractions(seed, _UNIFORM, shape, dtype)


def normal(seed: Any, shape: Any = (), loc: Any = 0.0, scale: Any = 1.0, dtype: Any = np.float64) -> Any:
    """Gaussian, with mean `loc` and standard deviation `scale`."""
    wide = np.float32 if is_float(as_dtype(dtype)) and as_dtype(dtype).itemsize < 4 else dtype
    radius = np.sqrt(-2 * np.log1p(-_fractions(seed, _RADIUS, shape, wide)))
    standard = radius * np.cos(2 * np.pi * _fractions(seed, _ANGLE, shape, wide))
    return astype(loc, dtype) + astype(scale, dtype) * astype(standard, dtype)


def integers(seed: Any, shape: Any, low: Any, high: Any, dtype: Any = np.int64) -> Any:
    """From `low` to `high - 1`."""
    low, high = astype(low, INT64), astype(high, INT64)
    check(low < high, "af.random.integers needs low < high")
    with np.errstate(over="ignore"):
        offsets = _bits(seed, _INTEGERS, shape) % astype(high - low, np.uint64)
        return astype(low + astype(offsets, INT64), dtype)


def permutation(seed: Any, x: Any) -> Any:
    """The rows of an array in random order; or, for a number `n`, those of `np.arange(n)`."""
    rows = as_strong(x)
    order = ops.argsort(_bits(seed, _PERMUTATION, rows.shape[0] if rows.ndim else x), axis=0)
    return ops.take(snapshot(rows), order, axis=0) if rows.ndim else order


def categorical(seed: Any, logits: Any) -> Any:
    """An index along the last axis, drawn with probability `softmax(logits)`."""
    logits = as_strong(logits)
    # Half a step up, as the logarithm of zero would rule a choice out.
    fractions = _fractions(seed, _CATEGORICAL, logits.shape, np.float32)
    return np.argmax(logits - np.log(-np.log(astype(fractions, np.float64) + 2.0**-25)), axis=-1)
