"""The Philox 4x32-10 generator of Salmon et al.: random bits as a pure function of a key and a counter."""

import numpy as np

from asyncflow.ir import Array, TensorType, Value, tensor
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require, size_of

_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_LOW = 0xFFFFFFFF


def _philox_type(key: Value, low: Value, high: Value, count: Value) -> TensorType:
    word = TensorType((), np.dtype(np.uint64))
    require(
        key.type == low.type == high.type == word, "the key and the counter's halves must be uint64 scalars"
    )
    return tensor([size_of(count)], np.dtype(np.uint32))


def _philox(key: Array, low: Array, high: Array, count: Array) -> Array:
    require(count >= 0, f"a size can't be negative, as {count} is")
    lows = low + np.arange((int(count) + 3) // 4, dtype=np.uint64)
    highs = high + (lows < low).astype(np.uint64)
    a, b, c, d = lows & _LOW, lows >> 32, highs & _LOW, highs >> 32
    for done in range(_ROUNDS):
        first, second = (
            (half + done * step) & _LOW for half, step in zip((int(key), int(key) >> 32), _KEY_STEPS)
        )
        left, right = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = right >> 32 ^ b ^ first, right & _LOW, left >> 32 ^ d ^ second, left & _LOW
    return np.stack([a, b, c, d], axis=1).astype(np.uint32).ravel()[: int(count)]


# `count` words, four for each step of the 128-bit counter that starts at `(low, high)`.
philox = define("philox", _philox_type, _philox)
